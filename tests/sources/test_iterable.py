import itertools
import threading

import numpy as np
import pytest

import feedline as fl
from tests.support import check, epoch, flat, job, loader, take

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def plain(count):
    return fl.from_iterable(lambda: iter(range(count)))


def shard(number):
    return range(100 * number, 100 * number + 5 + number % 2)


def unlucky(value):
    return 1 // (value % 7) * 0 + value


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (plain(20), {}),
        (plain(18), {"tail": "drop"}),
        (plain(19).shuffle(window=5), {"tail": "drop", "accumulate": 2}),
        (plain(19).shuffle(window=50).repeat(2), {"tail": "pad", "with_info": True}),
        (plain(5).shuffle().random_map(lambda value, rng: value + rng.random()), {"steps_per_epoch": 3}),
        (plain(20).map(unlucky), {"on_error": "replace"}),
        (fl.from_iterable(shard, shards=range(5)), {}),
        (fl.from_iterable(shard, shards=range(9)).shuffle(lanes=4, window=3).map(unlucky), {"on_error": "replace"}),
    ],
)
def test_streams_keep_the_guarantees(data, options):
    check(data, backend="thread", **options)


def test_a_shuffled_stream_resumes_with_nothing_lost_or_repeated_and_transforms_no_skipped_item():
    seen = []
    data = plain(200).shuffle(window=50).map(lambda value: seen.append(value) or value)
    before, state = job(data, 10, 2, 2)
    after, _ = job(data, 10, 5, 18, state)
    assert sorted(flat(before + after)) == sorted(seen) == list(range(200)) != flat(before + after)


def test_a_stream_is_read_on_a_thread_and_each_epoch_afresh():
    threads = set()

    def make():
        threads.add(threading.current_thread())
        return range(9)

    source = loader(fl.from_iterable(make).shuffle(), 3, workers=1)
    assert [source.epoch for _ in source] == [0, 0, 1]
    assert epoch(source) != epoch(source)
    assert threads and threading.current_thread() not in threads
    with pytest.raises(TypeError, match="steps_per_epoch"):
        len(source)


def test_a_rank_opens_only_its_own_shards_and_each_lane_cycles():
    opened = [set() for _ in range(4)]
    for rank, mine in enumerate(opened):
        data = fl.from_iterable(lambda number, mine=mine: mine.add(number) or shard(2 * number), shards=range(8))
        rows = flat(take(loader(data.shuffle(window=2), 8, rank=rank, world_size=4), 10))
        assert sorted(rows) == sorted([row for number in mine for row in shard(2 * number)] * 2)
    assert sorted(itertools.chain(*opened)) == list(range(8))


def test_skip_and_batch_at_work_on_a_stream():
    source = loader(plain(10), 4)
    assert source.batch_at(1, 2).tolist() == [8, 9]
    source.skip(4)
    assert (source.epoch, epoch(source)) == (1, [[4, 5, 6, 7], [8, 9]])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failure_in_the_stream_is_not_its_end(workers):
    def make():
        yield from range(11)
        raise ValueError("bad line")

    batches = iter(loader(fl.from_iterable(make), 3, workers=workers, on_error="replace"))
    assert take(batches, 2) == [[0, 1, 2], [3, 4, 5]]
    for _ in range(2):
        with pytest.raises(fl.SourceError, match="failed at item 11: ValueError: bad line"):
            next(batches)


def test_a_lost_connection_is_reopened_where_it_was():
    faults = [ConnectionResetError()]

    def make():
        for value in range(6):
            if value == 4 and faults:
                raise faults.pop()
            yield value

    assert epoch(loader(fl.from_iterable(make), 6)) == [list(range(6))]


def test_each_item_of_a_stream_gets_four_tries():
    failures = []

    def make():
        for value in range(6):
            if value == 4 or (value == 2 and not failures):
                failures.append(value)
                raise ConnectionResetError("gone")
            yield value

    with pytest.raises(fl.SourceError, match="failed at item 4: ConnectionResetError: gone"):
        epoch(loader(fl.from_iterable(make), 6, workers=0))
    assert failures == [2, 4, 4, 4, 4]


def test_a_stream_that_stalls_times_out():
    release = threading.Event()

    def make():
        yield 0
        release.wait()

    source = loader(fl.from_iterable(make), 3, workers=1, timeout=0.2)
    with pytest.raises(fl.WorkerError, match="sample 1 of the stream timed out"):
        epoch(source)
    release.set()


def test_a_stream_that_is_used_up_is_an_error():
    once = iter(range(4))
    source = loader(fl.from_iterable(lambda: once), 4)
    epoch(source)
    with pytest.raises(fl.SourceError, match="fresh iterator"):
        epoch(source)


def test_a_hugging_face_iterable_dataset_serves_plain_and_sharded():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"n": list(range(12))}).to_iterable_dataset(num_shards=4)
    assert flat(batch["n"].tolist() for batch in loader(fl.from_iterable(stream), 5, workers=1)) == list(range(12))
    sharded = fl.from_iterable(lambda index: stream.shard(4, index), shards=range(4))
    assert sorted(take(loader(sharded, 12, rank=1, world_size=2), 1)[0]["n"]) == list(range(6, 12))


@pytest.mark.parametrize(
    "attempt",
    [len, lambda ds: ds[0], lambda ds: ds.select([0]), lambda ds: ds.filter(bool), lambda ds: fl.mix({"a": ds})],
)
def test_operations_that_need_random_access_are_refused(attempt):
    with pytest.raises(fl.ConfigError, match="random access"):
        attempt(plain(3))


def test_an_iterator_is_refused():
    with pytest.raises(fl.ConfigError, match="only once"):
        fl.from_iterable(iter([1]))


def test_a_resume_whose_rest_is_dropped_ends_the_epoch():
    first, second = loader(fl.from_iterable(range(10)), 3), loader(fl.from_iterable(range(10)), 5, tail="drop")
    take(first, 2)
    second.load_state_dict(first.state_dict())
    assert (epoch(second), second.epoch) == ([], 1)
    assert (flat(epoch(second)), second.epoch) == (list(range(10)), 2)


def test_an_iterator_may_fill_the_same_sample_again():
    def refill():
        sample = {"x": np.zeros(1, int)}
        for sample["x"][0] in range(6):
            yield sample

    assert [batch["x"].ravel().tolist() for batch in loader(fl.from_iterable(refill), 4)] == [[0, 1, 2, 3], [4, 5]]


def test_a_path_is_not_read_as_a_stream_of_letters():
    with pytest.raises(fl.ConfigError, match="a path is not a stream"):
        fl.from_iterable("data.txt")
