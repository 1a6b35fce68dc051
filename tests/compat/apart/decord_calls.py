"""`ShardedDataLoader` over decord's own reader, which is opened for each sample as in decord's datasets."""

import av
import decord
import numpy as np
import pytest

from feedline.compat import ShardedDataLoader, cpu, gpu


class Clips:
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 5

    def __getitem__(self, key):
        index, ctx = key
        return decord.VideoReader(self.path, width=64, height=32, ctx=ctx).get_batch([index, index + 1]), index


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Frame i has the brightness 40 i."""
    path = str(tmp_path_factory.mktemp("videos") / "ramp.mp4")
    with av.open(path, "w") as file:
        stream = file.add_stream("mpeg4", rate=10, width=32, height=32)
        for index in range(6):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 40 * index, np.uint8))))
        file.mux(stream.encode())
    return Clips(path)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("contexts", "labels"),
    [
        ({}, [[[0, 1, 2, 3]], [[4]]]),
        ({"ctx_list": [cpu(0), cpu(1)]}, [[[0, 1], [2, 3]], [[4]]]),
        ({"ctx_list": [decord.cpu(0), decord.cpu(1)]}, [[[0, 1], [2, 3]], [[4]]]),
    ],
    ids=["default", "ours", "decords"],
)
def test_a_video_reader_takes_the_contexts_and_its_frames_are_collated(clips, contexts, labels, workers):
    steps = list(ShardedDataLoader(clips, 4, num_workers=workers, **contexts))
    assert [[indices.tolist() for _, indices in step] for step in steps] == labels
    for frames, indices in (shard for step in steps for shard in step):
        assert frames.shape == (len(indices), 2, 32, 64, 3)
        np.testing.assert_allclose(frames.mean((2, 3, 4)), 40 * (indices[:, None] + [0, 1]), atol=6)


def test_the_contexts_are_decords_own():
    assert [cpu(1), gpu(2)] == [decord.cpu(1), decord.gpu(2)]
