import numpy as np
import pytest

import feedline as fl
from tests.batching.test_like_samples import batches_of, ids_of, make, run
from tests.support import flat, numbers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def measured(lengths):
    return numbers(len(lengths)).measure(lengths)


def never(sample):
    raise AssertionError("this map must not run")


@pytest.mark.parametrize("limit", [100, 600])
def test_speech_is_barely_padded_and_ranks_get_like_work(limit):
    seconds = np.random.default_rng(0).uniform(1, 35, 5000)
    loader = fl.Loader(measured(seconds).shuffle(), batch_tokens=limit, count_padding=True, workers=0)
    first, second = list(loader), list(loader)
    work = np.array([len(batch) * seconds[batch].max() for batch in first])
    assert work.max() <= limit < work.mean() / 0.85 and seconds.sum() > 0.97 * work.sum()
    steps = work[: len(work) // 8 * 8].reshape(-1, 8)
    assert steps.mean() > 0.95 * steps.max(axis=1).mean()
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.1 * len(first)


def test_without_count_padding_the_order_is_cut_as_it_is():
    steps, _ = run(measured([4, 6, 1, 9, 2, 0, 7, 10]), batch_tokens=10, world_size=3)
    assert [step.batches for step in steps] == [[[0, 1], [2, 3], [4, 5, 6]], [[7], [], []]]


@pytest.mark.parametrize(("tail", "last"), [("drop", [[0], [1], [2]]), ("pad", [[3, 4], [3], [4]])])
def test_tail_applies_to_a_last_step_of_too_few_batches(tail, last):
    steps, _ = run(measured([9, 9, 9, 4, 5]), batch_tokens=10, world_size=3, tail=tail)
    assert steps[-1].loaded == last and len(ids_of(steps)) == (3 if tail == "drop" else 5)


@pytest.mark.parametrize("count_padding", [False, True])
def test_steps_run_on_from_one_pool_into_the_next(count_padding):
    data = measured(np.random.default_rng(0).integers(1, 100, 3500)).shuffle()
    options = {"batch_tokens": 100, "count_padding": count_padding}
    expected = batches_of(run(data, **options)[0])
    (loader := make(data, accumulate=7, **options)).skip(200)
    state = loader.state_dict()
    assert state["position"] > 0
    steps, _ = run(data, None, state, accumulate=11, tail="drop", **options)
    assert batches_of(steps) == expected[1400:][: (len(expected) - 1400) // 11 * 11]


def test_a_step_may_span_the_old_and_the_new_weights_of_a_mix():
    parts = {"a": measured([1] * 999), "b": measured([1] * 999)}
    _, state = run(fl.mix(parts, weights={"a": 1, "b": 0}), 1, batch_tokens=2, count_padding=True, accumulate=998)
    changed = fl.mix(parts, weights={"a": 0, "b": 1})
    options = {"batch_tokens": 2, "count_padding": True, "accumulate": 3}
    steps, later = run(changed, 1, state, **options)
    assert [sum(sample < 999 for sample in batch) for batch in steps[0].batches] == [2, 0, 0]
    assert run(changed, 1, later, **options)[0] == run(changed, 2, state, **options)[0][1:]


def test_fractions_never_round_past_the_limit_and_may_equal_it():
    assert batches_of(run(measured([35.1, 35.1, 1e-30]), batch_tokens=35.1)[0]) == [[0], [1], [2]]
    assert batches_of(run(measured([0.5, 0.5, 0.5, 0.5 + 2**-50]), batch_tokens=1)[0]) == [[0, 1], [2], [3]]


def test_measure_takes_a_column_an_array_or_a_function_of_fractions():
    seconds = [1.5, 2.0, 0.25, 3.75, 4]
    stored = fl.from_arrays(duration=seconds, audio=list("abcde"))
    by_function = [stored.measure(lambda row: row["duration"], cache_key="seconds") for _ in range(2)]
    for data in (stored.measure("duration"), stored.measure(np.float32(seconds)), *by_function):
        assert batches_of(run(data, batch_tokens=4)[0]) == [[0, 1, 2], [3], [4]]
    assert len(make(stored.map(never).measure("duration"), batch_tokens=4)) == 3


def test_a_measured_column_of_counts_serves_pack():
    documents = fl.from_sequence([{"count": 3, "text": "abc"}, {"count": 1, "text": "d"}]).measure("count")
    [row] = documents.map(lambda row: {"tokens": list(row["text"].encode())}).pack(4)
    assert bytes(row["tokens"].tolist()) == b"abcd"


def test_a_sample_over_the_limit_is_named_when_the_loader_is_made(tmp_path):
    (path := tmp_path / "manifest.jsonl").write_text('{"duration": 3.5}\n{"duration": 40.25}\n')
    with pytest.raises(fl.ConfigError, match=r"manifest\.jsonl.* has length 40\.25, more than batch_tokens=40"):
        fl.Loader(fl.read_jsonl(path).measure("duration").shuffle().map(never), batch_tokens=40)


def test_a_map_that_adds_even_one_token_is_an_error():
    data = fl.from_sequence([{"tokens": [1] * 5}] * 4).measure([5] * 4).map(lambda ids: [*ids, 0], field="tokens")
    with pytest.raises(fl.SampleError, match="has 6 values in 'tokens', but batch_tokens counted it as 5"):
        list(make(data, batch_tokens=10))


@pytest.mark.parametrize("count_padding", [False, True])
def test_many_empty_files_are_replaced_by_others_that_fit(count_padding):
    lengths = np.array([0] * 12 + [1, 1, 3, 3])
    data = measured(lengths).map(lambda sample: np.ones(int(lengths[sample]) ** 2 // int(lengths[sample])))
    options = {"batch_tokens": 9, "count_padding": count_padding, "collate": list, "on_error": "replace"}
    batches = [list(map(len, batch)) for batch, _ in make(data, **options)]
    assert len(flat(batches)) == 16 and max(map(sum, batches)) <= 9


def test_a_padded_batch_keeps_its_shape_where_a_replacement_is_equally_long():
    lengths = np.repeat(np.arange(5, 25), 3)

    def shapes(bad):
        data = measured(lengths).shuffle().map(lambda sample: np.ones(lengths[sample] * (1 // (sample not in bad))))
        options = {"count_padding": True, "collate": fl.pad_collate(), "on_error": "replace"}
        return [batch.shape for batch, _ in make(data, batch_tokens=100, **options)]

    assert shapes(range(0, 60, 2)) == shapes(())


def test_changed_lengths_and_another_kind_of_budget_are_refused_inside_a_pool():
    _, state = run(measured([1.5, 2, 3, 4]), 1, batch_tokens=4)
    with pytest.raises(fl.StateError, match="lengths have changed"):
        make(measured([1.25, 2, 3, 4]), state, batch_tokens=4)
    _, state = run(measured([1, 2, 3, 4]), 1, global_batch_tokens=4)
    with pytest.raises(fl.StateError, match="saved with global_batch_tokens"):
        make(measured([1, 2, 3, 4]), state, batch_tokens=4)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: measured([1, -2.5]), "got -2.5 for sample 1"),
        (lambda: measured(np.array([np.nan])), "got nan for sample 0"),
        (lambda: measured([1, None]), "got None for sample 1"),
        (lambda: fl.from_arrays(tokens=[[1], [2, 3]]).measure("tokens"), "To count the items of a field"),
        (lambda: numbers(3).measure([1, 2]), "2 lengths for 3 samples"),
        (lambda: numbers(3).measure(7), "a function, a column's name or an array"),
        (lambda: measured([1.5]).pack(4), "pack counts whole tokens"),
        (lambda: len(fl.Loader(measured([1.5]), global_batch_tokens=4)), "use batch_tokens"),
        (lambda: fl.Loader(numbers(3), batch_tokens=4), "needs each sample's length"),
        (lambda: fl.Loader(measured([1]), batch_tokens=0), "above 0"),
        (lambda: fl.Loader(measured([1]), 4, batch_tokens=4), "exactly one"),
        (lambda: fl.Loader(measured([1]), 4, count_padding=True), "give batch_tokens"),
        (lambda: fl.Loader(fl.from_iterable(lambda: iter([1])), batch_tokens=4), "which a stream cannot tell"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(fl.ConfigError, match=message):
        attempt()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"collate": fl.pad_collate()}, "pass count_padding=True"),
        ({"collate": fl.pad_collate(multiple_of=8), "count_padding": True}, "round the lengths up"),
        ({"collate": fl.pad_collate(length=8), "count_padding": True}, "round the lengths up"),
        ({"accumulate": 2}, "some batches will have zero rows"),
    ],
)
def test_padding_past_the_limit_and_empty_batches_get_a_warning(options, message):
    with pytest.warns(UserWarning, match=message):
        len(make(measured([3, 8]), batch_tokens=16, **options))


@pytest.mark.parametrize("side", ["left", "right"])
def test_audio_is_padded_on_its_last_axis_beside_text_and_fields_that_do_not_stack(side):
    frames = [3, 5, 2, 2]
    rows = [
        {"audio": np.ones((2, n), np.float32), "text": [7] * (6 - n), "words": np.ones(n), "path": "a", "rate": 16}
        for n in frames
    ]
    masks = {"audio": "audio_mask", "text": "text_mask"}
    collate = fl.pad_collate(fields={"audio": -1, "text": 0}, mask=masks, side=side)
    options = {"batch_tokens": 10, "count_padding": True, "collate": collate, "world_size": 3}
    data = fl.from_sequence(rows).measure(frames)
    ragged, tied, empty = (next(iter(make(data, **options, rank=rank)))[0] for rank in range(3))
    assert [batch["audio"].shape[:2] for batch in (ragged, tied, empty)] == [(2, 2), (2, 2), (0, 2)]
    assert ragged["audio"].dtype == np.float32 and np.array_equal(ragged["audio"][:, 1], ragged["audio_mask"])
    assert ragged["audio_mask"][1].tolist() == [True, True, True, False, False][:: 1 if side == "right" else -1]
    assert np.array_equal(ragged["text"] == 7, ragged["text_mask"]) and ragged["text_mask"].sum(1).tolist() == [1, 3]
    assert type(ragged["words"]) is type(tied["words"]) is list and tied["rate"].tolist() == [16, 16]


def test_a_length_that_is_itself_rounded_up_gets_a_warning():
    with pytest.warns(UserWarning, match="round the lengths up"):
        len(make(measured([4]), batch_tokens=16, count_padding=True, collate=fl.pad_collate(length=4, multiple_of=8)))


@pytest.mark.parametrize("lengths", [np.ma.array([1, 2], mask=[False, True]), np.ones(2, "m8[s]")])
def test_gaps_and_time_spans_are_no_lengths(lengths):
    with pytest.raises(fl.ConfigError, match=r"for sample \d; a length is a number"):
        measured(lengths)


@pytest.mark.parametrize("build", [lambda ds, fn: ds.map(fn).measure("s"), lambda ds, fn: ds.measure("s").map(fn)])
def test_a_map_that_raises_the_measured_column_gets_a_warning_and_one_that_lowers_it_none(build, recwarn):
    data = fl.from_arrays(s=np.full(4, 1.5))
    list(make(build(data, lambda sample: {"s": sample["s"] / 2}), batch_tokens=3))
    assert not recwarn
    with pytest.warns(UserWarning, match=r"raised a sample's 's' to 3\.0, but batch_tokens counted it as 1\.5"):
        list(make(build(data, lambda sample: {"s": sample["s"] * 2}), batch_tokens=3))


def test_a_trainer_that_asks_for_each_length_and_keeps_the_first_gets_a_warning():
    data = measured([1] * 12)
    loader = make(data, run(data, 1, batch_tokens=6)[1], batch_tokens=2)
    assert len(loader) == 4 and len(list(loader)) == 3 and len(loader) == 6
    list(zip(range(4), loader, strict=False))
    with pytest.warns(UserWarning, match="epoch 1 stopped after the 4 steps"):
        loader.sampler.set_epoch(2)
