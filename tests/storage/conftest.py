import pytest

from tests.servers import serve_s3


@pytest.fixture(scope="session")
def s3():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with serve_s3() as server:
        yield server
