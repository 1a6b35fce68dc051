"""Runs prepared loaders under Accelerate: `accelerate_loops.py FOLDER`, first on 2 processes and then on 1 or 3."""

import itertools
import json
import os
import random
import sys
import warnings
from pathlib import Path

import accelerate
import datasets
import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from farewell import leave_group
from torch.distributed.device_mesh import init_device_mesh

import feedline as fl
from feedline.torch import DataLoader, DistributedSampler, prepare

FOLDER = Path(sys.argv[1])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEP = 6  # rows in an optimizer step


def make(accumulation=1, **configuration):
    return Accelerator(
        cpu=True, gradient_accumulation_steps=accumulation, dataloader_config=DataLoaderConfiguration(**configuration)
    )


class Stream(torch.utils.data.IterableDataset):
    """Numbers in an order that depends on the epoch. Workers take them in turn."""

    def __init__(self, count, shuffle=False):
        self.count, self.shuffle, self.epoch = count, shuffle, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        numbers = random.Random(self.epoch).sample(range(self.count), self.count) if self.shuffle else range(self.count)
        worker = torch.utils.data.get_worker_info()
        return iter(numbers[worker.id :: worker.num_workers] if worker else numbers)


class Wrapped(torch.utils.data.IterableDataset):
    def __iter__(self):
        for batch in fl.Loader(range(16), 2, workers=0):
            yield from batch


class RankSeeded(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(random.Random(RANK).sample(range(12), 12))


def outcome(run):
    """What `run` returns or raises, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = run()
        except fl.FeedlineError as error:
            result = f"{type(error).__name__}: {error}"
    return {"result": result, "warnings": [str(warning.message) for warning in caught]}


def numbers(rows):
    return torch.tensor([row["n"] for row in rows])


def listed(loader):
    return [batch.tolist() for batch in loader]


def epochs(loader):
    return [len(loader), *([[batch.tolist(), loader.end_of_dataloader] for batch in loader] for _ in range(2))]


def parity():
    """The cases in which the drop-in's batches are not those of Accelerate's own loader, and the number of cases."""
    differing, flags = [], (False, True)
    kinds = ("plain", "shuffled", "generator", "seedable", "ragged", "subclass")
    cases = list(itertools.product(kinds, (1, 13, 21, 36) if RANKS == 2 else (5, 25), flags, flags, flags))
    cases = [case for case in cases if not (case[0] == "ragged" and (case[2] or case[3]))]
    subclass = type("Subclass", (torch.utils.data.BatchSampler,), {})
    for case in cases:
        kind, count, drop_last, split, even = case
        results = []
        for cls in (torch.utils.data.DataLoader, DataLoader):
            torch.manual_seed(5 if kind == "seedable" else RANK)
            accelerator = make(split_batches=split, even_batches=even, use_seedable_sampler=kind == "seedable")
            options = {"batch_size": 6, "drop_last": drop_last, "shuffle": kind != "plain"}
            if kind == "generator":
                options["generator"] = torch.Generator().manual_seed(RANK)
            elif kind == "ragged":
                options = {"batch_sampler": [list(range(start, start + 1 + start % 3)) for start in range(count)]}
            elif kind == "subclass":
                options = {"batch_sampler": subclass(range(count), 6, drop_last)}
            loader = cls(range(40 if kind == "ragged" else count), **options)
            results.append(epochs(prepare(accelerator, loader) if cls is DataLoader else accelerator.prepare(loader)))
        theirs, ours = results
        if ours[1:] != theirs[1:] or ours[0] not in (theirs[0], len(ours[1])):
            differing.append([case, theirs, ours])
    return {"differing": differing, "cases": len(cases)}


def stream_parity():
    results = []
    for dispatch, split, workers in [(None, False, 0), (None, True, 1), (False, False, 2), (False, True, 0)]:
        accelerator, options = make(dispatch_batches=dispatch, split_batches=split), {"num_workers": workers}
        theirs = accelerator.prepare(torch.utils.data.DataLoader(Stream(72, True), 6, **options))
        ours = prepare(accelerator, DataLoader(Stream(72, True), 6, **options))
        results.append([[listed(loader), listed(loader)] for loader in (theirs, ours)])
    return results


def evaluated():
    """21 samples, in loaders whose last steps leave a process a short batch, filler or nothing."""
    padded, torch_sampler = {"tail": "pad", "with_info": True}, torch.utils.data.DistributedSampler
    for size in (2, 4, 5):
        yield f"keep {size}", {}, fl.Loader(range(21), size)
        yield f"pad {size}", {}, fl.Loader(range(21), size, **padded)
        yield f"drop-in {size}", {}, DataLoader(range(21), size)
        yield f"stream {size}", {}, DataLoader(Stream(21), size)
        yield f"undispatched stream {size}", {"dispatch_batches": False}, DataLoader(Stream(21), size)
        for name, cls in [("torch", torch_sampler), ("feedline", DistributedSampler)]:
            yield f"{name} sampler {size}", {}, DataLoader(range(21), size, sampler=cls(range(21), shuffle=False))
    yield "uneven global", {}, fl.Loader(range(21), global_batch_size=5)
    yield "finite stream", {}, fl.Loader(fl.from_iterable(lambda: range(21)), 5)
    yield "unsharded", {}, fl.Loader(range(21), 4, rank=0, world_size=1)
    yield "split", {"split_batches": True}, DataLoader(range(21), 6, num_workers=1)
    yield "own batches", {}, DataLoader(range(21), batch_sampler=np.split(np.arange(21), [1, 5, 7, 14]))


def metrics():
    results = {}
    for name, configuration, loader in evaluated():
        accelerator = make(**configuration)
        prepared, gather = prepare(accelerator, loader), accelerator.gather_for_metrics
        found = {key: [] for key in ("tensor", "nested", "text", "dict", "ragged", "loss")}
        for batch in prepared:
            rows = batch[0] if isinstance(batch, tuple) else batch
            found["tensor"] += gather(torch.tensor(rows.tolist())).tolist()  # float if it is empty
            found["nested"] += gather(({"x": rows[:, None].expand(-1, 2)}, rows))[0]["x"][:, 1].tolist()
            found["text"] += map(int, gather([str(row) for row in rows.tolist()]))
            found["dict"] += gather({"row": rows.tolist()})["row"]
            found["ragged"] += map(len, gather([torch.zeros(row) for row in rows.tolist()], use_gather_object=True))
            found["loss"] += gather(torch.tensor(1.0).repeat(prepared.batch_size or len(rows))).tolist()
        results[name] = found
    return results


def syncs():
    """Which of 5 batches sync gradients under an accumulation of 3, in two epochs."""
    results = {}
    loaders = {
        "accelerate": torch.utils.data.DataLoader(range(10 * RANKS), 2),
        "loader": fl.Loader(range(10 * RANKS), 2),
        "finite stream": fl.Loader(fl.from_iterable(lambda: range(10 * RANKS)), 2),
        "endless": fl.Loader(range(7), 2, steps_per_epoch=5),
        "drop-in": DataLoader(range(10 * RANKS), 2, num_workers=1),
        "stream": DataLoader(Stream(10 * RANKS), 2),
    }
    for name, loader in loaders.items():
        accelerator, results[name] = make(3), []
        loader = accelerator.prepare(loader) if name == "accelerate" else prepare(accelerator, loader)
        for _ in itertools.chain(loader, loader):
            with accelerator.accumulate():
                results[name].append(accelerator.sync_gradients)
    return results


def skips():
    results = {}
    for name, loader in [
        ("accelerate", torch.utils.data.DataLoader(range(21), 2)),
        ("loader", fl.Loader(range(21), 2)),
        ("drop-in", DataLoader(range(21), 2)),
        ("stream", DataLoader(Stream(21), 2)),
    ]:
        accelerator = make()
        loader = accelerator.prepare(loader) if name == "accelerate" else prepare(accelerator, loader)
        results[name] = [
            [row for batch in skip(loader, 2) for row in accelerator.gather_for_metrics(batch).tolist()]
            for skip in (accelerator.skip_first_batches, accelerate.skip_first_batches)
        ]
    return results


def hazards():
    def own(loader, **configuration):
        return outcome(lambda: listed(make(**configuration).prepare(loader)))

    def ours(loader, **options):
        return outcome(lambda: listed(prepare(make(), loader, **options)))

    def state_of_the_original():
        loader = DataLoader(range(16), 2)
        next(iter(make().prepare(loader)))
        loader.state_dict()

    def scheduled(**configuration):
        accelerator, optimizer = make(**configuration), torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
        loader = prepare(accelerator, fl.Loader(range(16), global_batch_size=4))
        accelerator.prepare(optimizer, torch.optim.lr_scheduler.LinearLR(optimizer))
        return listed(loader)

    def unlike_shapes():
        accelerator = make()
        for batch in prepare(accelerator, fl.Loader(range(4), 2)):
            accelerator.gather_for_metrics(torch.zeros(len(batch), 1 + RANK))

    def measured():
        loader = fl.Loader(range(16), 4)
        return [len(loader), len(prepare(make(split_batches=True), loader))]

    def padded(dim):
        accelerator, found = make(), []
        for batch in prepare(accelerator, fl.Loader(range(13), 4)):
            ragged = batch[:, None].expand(-1, 1 + RANK * dim)
            found += accelerator.gather_for_metrics(accelerator.pad_across_processes(ragged, dim))[:, 0].tolist()
        return found

    data, plain = range(16), torch.utils.data.DataLoader
    return {
        "sampler": own(DataLoader(data, 2, sampler=DistributedSampler(data))),
        "torch's sampler": own(DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data))),
        "torch's loader": own(plain(data, 2, sampler=DistributedSampler(data))),
        "dispatched wrapper": own(DataLoader(Wrapped(), 2)),
        "sharded wrapper": own(plain(Wrapped(), 2), dispatch_batches=False),
        "our wrapper": ours(DataLoader(Wrapped(), 2)),
        "own plain": own(DataLoader(data, 2)),
        "our sampler": ours(DataLoader(data, 2, sampler=DistributedSampler(data))),
        "our unsharded wrapper": ours(DataLoader(Wrapped(), 2), shard=False),
        "loader": own(fl.Loader(data, 2)),
        "original": outcome(state_of_the_original),
        "rank seeded": ours(DataLoader(data, 2, sampler=RankSeeded())),
        "foreign sampler": ours(DataLoader(data, 2, sampler=DistributedSampler(data, 4, RANK))),
        "scheduler": outcome(scheduled),
        "split scheduler": outcome(lambda: scheduled(split_batches=True)),
        "unlike shapes": outcome(unlike_shapes),
        "measured": outcome(measured),
        "padded batches": outcome(lambda: padded(0)),
        "padded rows": outcome(lambda: padded(1)),
    }


def peers():
    """Both processes as one tensor-parallel group."""

    def run(loader):
        loader = prepare(accelerator, loader)
        return [[batch.tolist(), accelerator.gather_for_metrics(batch).tolist()] for batch in loader]

    accelerator = make()
    accelerator.state.device_mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    loaders = [fl.Loader(range(5), 2), DataLoader(range(5), 2), DataLoader(Stream(5), 2)]
    results = [outcome(lambda loader=loader: run(loader))["result"] for loader in loaders]
    results.append(outcome(lambda: run(fl.Loader(range(5), 2, rank=RANK, world_size=2)))["result"])
    accelerator.state.device_mesh = None
    return results


def uneven_end():
    """A state from where process 1 has had its last batch, and process 0 has one to come."""
    accelerator = make(even_batches=False)
    loader = prepare(accelerator, DataLoader(range(10), 2))
    list(itertools.islice(loader, 2))
    accelerator.save_state(FOLDER / "uneven")
    accelerator.wait_for_everyone()
    accelerator.load_state(FOLDER / "uneven")
    return [listed(loader), listed(loader)]


def trained(name):
    """The accumulation, the configuration and a loader of 30 samples, such that a step has STEP rows."""
    data, accumulation = range(30), 2 if RANKS == 1 else 1
    size = STEP // RANKS // accumulation
    if name == "loader":
        loader = fl.Loader(fl.from_sequence(data).shuffle(), global_batch_size=STEP, accumulate=accumulation)
        return accumulation, {"split_batches": True}, loader
    if name == "streamed file":
        rows = fl.read_jsonl(FOLDER / "rows.jsonl", stream=True).shuffle().filter(lambda row: row["n"] < 30)
        loader = fl.Loader(rows.map(lambda row: row["n"]), global_batch_size=STEP, steps_per_epoch=5, workers=0)
        return 1, {"split_batches": True}, loader
    if name == "drop-in":
        return accumulation, {}, DataLoader(data, size, shuffle=True, num_workers=1)
    if name == "seedable":
        configuration = {"split_batches": True, "use_seedable_sampler": True, "data_seed": 3}
        return 1, configuration, DataLoader(data, STEP, shuffle=True)
    if name.endswith("sampler"):
        cls = DistributedSampler if name == "sampler" else torch.utils.data.DistributedSampler
        return 1, {}, DataLoader(data, STEP // RANKS, sampler=cls(data))
    if name == "hugging face":
        stream = datasets.Dataset.from_dict({"n": list(data)}).to_iterable_dataset(3)
        return 1, {}, DataLoader(stream, STEP // RANKS, collate_fn=numbers, num_workers=1)
    dispatch = name == "stream"
    return 1, {"dispatch_batches": dispatch}, DataLoader(Stream(30, True), STEP // RANKS, num_workers=int(dispatch))


def train(name):
    """Three epochs. On 2 processes it saves at step 7, and on any other number it goes on from there."""
    torch.manual_seed(RANK + 10 * RANKS)
    accumulation, configuration, loader = trained(name)
    accelerator, model = make(accumulation, **configuration), torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9 if accelerator.split_batches else 1)
    loader = prepare(accelerator, loader)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    if RANKS != 2:
        accelerator.load_state(FOLDER / name)
    steps, rows = [], []
    for _ in range(loader.epoch, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                inputs = torch.stack([batch.sin(), batch.cos()], 1).float()
                accelerator.backward(((model(inputs)[:, 0] - batch / 30) ** 2).mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            rows += accelerator.gather_for_metrics(batch).tolist()
            if accelerator.sync_gradients:
                steps.append(sorted(rows))
                rows = []
                if RANKS == 2 and len(steps) == 7 and (RANK == 0 or name != "drop-in"):
                    accelerator.save_state(FOLDER / name)
    return {"steps": steps, "weights": torch.nn.utils.parameters_to_vector(model.parameters()).tolist()}


def own_shards():
    """A Hugging Face stream whose shards are divided among the processes: what is left after 2 batches."""
    accelerator = make(dispatch_batches=False)
    stream = datasets.Dataset.from_dict({"n": list(range(24))}).to_iterable_dataset(6)
    loader = prepare(accelerator, DataLoader(stream, 3, collate_fn=numbers))
    if RANKS == 2:
        list(itertools.islice(loader, 2))
        accelerator.save_state(FOLDER / "shards")
        accelerator.wait_for_everyone()
    return outcome(lambda: accelerator.load_state(FOLDER / "shards") or listed(loader))["result"]


def accumulation_phase():
    """Whether each batch syncs, after a resume from the middle of an accumulation."""
    accelerator, found = make(2), []
    loader = prepare(accelerator, DataLoader(range(60), 2))
    if RANKS != 2:
        accelerator.load_state(FOLDER / "phase")
    for _ in itertools.islice(loader, 3):
        with accelerator.accumulate():
            found.append(accelerator.sync_gradients)
    if RANKS == 2:
        accelerator.save_state(FOLDER / "phase")
    return found


RUNS = ["loader", "streamed file", "drop-in", "seedable", "sampler", "torch's sampler"]
RUNS += ["stream", "undispatched stream", "hugging face"]
warnings.simplefilter("ignore")
make()  # starts the process group
report = {"train": {name: outcome(lambda name=name: train(name))["result"] for name in RUNS}}
checks = {
    1: [metrics],
    2: [metrics, parity, stream_parity, syncs, skips, hazards, peers, uneven_end],
    3: [metrics, parity],
}
report |= {check.__name__: check() for check in [accumulation_phase, own_shards, *checks[RANKS]]}
(FOLDER / f"on{RANKS}").mkdir(exist_ok=True)
(FOLDER / f"on{RANKS}" / f"rank{RANK}.json").write_text(json.dumps(report))
if RANKS > 1:
    leave_group()
