"""examples/torchtitan_loader.py inside torchtitan's own trainer."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.frameworks.launch import EXAMPLES, JOBS, torchrun

INSTALLED = Path(sys.prefix) / "torchtitan"
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not (INSTALLED / "installed").exists(), reason="`make test-heavy` installs torchtitan"),
]

BOS, EOS, LENGTH = 1, 2, 128
# Each counts up from a token of its own. Some are empty, and some are longer than a row.
DOCUMENTS = [list(range(3 + n, 3 + n + (300 if n % 25 == 1 else n * 37 % 90))) for n in range(1600)]


def write_inputs(folder):
    (folder / "corpus").mkdir()
    for shard in range(8):
        texts = [" ".join(map(str, document)) for document in DOCUMENTS[shard::8]]
        pq.write_table(pa.table({"text": texts}), folder / "corpus" / f"{shard}.parquet")
    words = ["<unk>", "<s>", "</s>", *map(str, range(3, 2048))]
    model = {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(words)}, "unk_token": "<unk>"}
    definition = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))


def launch(folder, ranks, script, *arguments):
    torchrun(
        ranks,
        JOBS / script,
        *arguments,
        PYTHONPATH=os.pathsep.join(map(str, [INSTALLED, EXAMPLES])),
        CORPUS=str(folder / "corpus"),
        TOKENIZER=str(folder),
        FEEDLINE_CACHE=str(folder / "cache"),
        TORCHDYNAMO_DISABLE="1",
    )


def read(folder, name, rank=0):
    return [json.loads(line) for line in (folder / f"{name}-{rank}.jsonl").read_text().splitlines()]


def load_checkpoint(path):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(path, path / "whole.pt")
    return torch.load(path / "whole.pt")


def rows_by_step(folder, name, ranks):
    steps = {}
    for microbatch in itertools.chain.from_iterable(read(folder, name, rank) for rank in range(ranks)):
        fields = [np.reshape(microbatch[field], (-1, LENGTH)) for field in ("input", "labels", "positions")]
        steps.setdefault(microbatch["step"], []).extend(np.hstack(fields).tolist())
    return {step: sorted(rows) for step, rows in steps.items()}


def check_microbatches(microbatches, tokens, bos=(BOS,)):
    """Every stretch of positions that counts from 0 is padding or a piece of a document. Returns the padding's size."""
    framed = [[*bos, *document, EOS] for document in DOCUMENTS]
    texts = "".join("".join(map(chr, document)) + "\0" for document in framed)
    whole, padded = 0, 0
    for microbatch in microbatches:
        columns = np.array([microbatch[field] for field in ("input", "labels", "positions", "padding_mask")])
        assert columns.shape == (4, tokens) and not columns[2, ::LENGTH].any()
        assert microbatch["loss_token_counts"] == tokens - columns[3].sum()
        for inputs, labels, positions, padding in np.split(columns, np.flatnonzero(columns[2] == 0)[1:], axis=1):
            assert positions.tolist() == list(range(len(positions)))
            if padding.any():
                assert padding.all() and (labels == -100).all()
                padded += len(padding)
                continue
            piece = [inputs[0], *labels]
            assert inputs.tolist() == piece[:-1] and "".join(map(chr, piece)) in texts
            if piece[0] == BOS and piece[-1] == EOS:
                assert piece in framed
            whole += piece in framed
        assert ((columns[2] == 0) & (columns[3] == 1)).sum() <= tokens // LENGTH
    assert whole > 50
    return padded


def check_batches(folder):
    for rank in range(2):
        assert check_microbatches(read(folder, "unbroken", rank), 256) == 0
    assert check_microbatches(read(folder, "best_fit"), 512) > 0
    check_microbatches(read(folder, "no_bos"), 512, bos=())
    first = read(folder, "multi_token")[0]
    assert first["loss_token_counts"] == [512, 512 - first["positions"].count(0)]


def check_refusals(folder):
    *given, refusal = read(folder, "crowded")
    counts = [microbatch["positions"].count(0) for microbatch in read(folder, "multi_token")]
    assert max(counts[: len(given)], default=0) <= 10
    assert f"holds {counts[len(given)]} documents, more than max_num_documents=10; raise that" in refusal
    assert "which is 200, to a multiple of max_context_length=128" in read(folder, "partial_row")[0]


def check_peers(folder):
    for name in ("tensor_parallel", "context_parallel"):
        assert read(folder, name, 0) == read(folder, name, 1)
        assert rows_by_step(folder, name, 1) == {1: rows_by_step(folder, "unbroken", 2)[1]}


def check_resume(folder):
    """From 2 ranks that accumulate 4 microbatches of 2 rows, to 1 rank that accumulates 4 of 4 rows."""
    saved = load_checkpoint(folder / "unbroken/checkpoint/step-5")["dataloader"]
    assert [lane for lane, *_ in saved["bookmarks"][0][2]] == list(range(8))  # each rank read four

    shutil.copytree(folder / "unbroken/checkpoint/step-5", folder / "resumed/checkpoint/step-5")
    launch(folder, 1, "titan_cpu.py", "--module=titan_runs", "--config=resumed")
    unbroken = rows_by_step(folder, "unbroken", 2)
    assert len({tuple(row) for rows in unbroken.values() for row in rows}) == 10 * 16
    assert rows_by_step(folder, "resumed", 1) == {step: unbroken[step] for step in range(6, 11)}

    losses = read(folder, "unbroken-losses")
    assert losses[-1] < losses[0]
    assert read(folder, "resumed-losses") == pytest.approx(losses[5:], abs=2e-5)
    expected, weights = (load_checkpoint(folder / name / "checkpoint/step-10") for name in ("unbroken", "resumed"))
    assert weights.keys() == expected.keys()
    for name in weights:
        np.testing.assert_allclose(weights[name], expected[name], atol=2e-5, err_msg=name)


def test_the_trainer_gets_its_batches_and_resumes_exactly_on_another_data_parallel_degree(tmp_path):
    """One test, since importing torchtitan takes most of the time of a launch."""
    write_inputs(tmp_path)
    launch(tmp_path, 2, "titan_runs.py")
    check_batches(tmp_path)
    check_refusals(tmp_path)
    check_peers(tmp_path)
    check_resume(tmp_path)
