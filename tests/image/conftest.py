import pytest

from feedline._native import image as native
from feedline.image import _batch


@pytest.fixture
def own_decoder(monkeypatch):
    """Keeps even small JPEGs from going to libjpeg-turbo."""
    monkeypatch.setattr(_batch, "_FEW_BYTES", 0)


@pytest.fixture(params=["native", "own", "pillow"])
def jpeg_path(request, monkeypatch):
    """Runs a test as users would, then with no JPEG left to libjpeg-turbo for being small, then through Pillow."""
    if request.param == "own":
        request.getfixturevalue("own_decoder")
    if request.param == "pillow":
        monkeypatch.setattr(native, "decode", lambda recipe, files, *rest: (None, list(range(len(files))), {}))
    return request.param
