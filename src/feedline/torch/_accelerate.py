"""Runs Accelerate on a feedline loader."""

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.data

from feedline._checks import check_flag
from feedline.errors import ConfigError
from feedline.loader._loader import Loader
from feedline.torch._checkpoints import LoaderCheckpoints
from feedline.torch._dataloader import DataLoader
from feedline.torch._prepared import PreparedLoader, PreparedLoop
from feedline.trainers._accelerate_feed import AccelerateFeed
from feedline.trainers._gather import gather_rows
from feedline.trainers._loader_feed import LoaderFeed


def prepare(accelerator: Any, loader: Loader | DataLoader[Any], *, shard: bool = True) -> PreparedLoader:
    """Takes the place of `accelerator.prepare(loader)`, and keeps feedline's workers.

    The result gives this process's batches on its device, and serves the accelerator's `accumulate`,
    `gather_for_metrics`, `skip_first_batches`, `save_state` and `load_state`. Pass `shard=False` for a DataLoader
    whose dataset or sampler picks this process's share by itself.
    """
    if not hasattr(accelerator, "gradient_state"):
        raise ConfigError(f"prepare takes an Accelerator and then a loader; got a {type(accelerator).__name__} first")
    if accelerator.distributed_type == "MEGATRON_LM":
        raise ConfigError("prepare does not know Megatron-LM's groups; use a fl.Loader with mesh=, unprepared")
    check_flag("shard", shard)
    if isinstance(loader, PreparedLoader):
        prepared = loader
    else:
        prepared = PreparedLoader(accelerator, _make_feed(accelerator, loader, shard=shard))
    if "_feedline_checkpoints" not in vars(accelerator):
        accelerator._feedline_checkpoints = LoaderCheckpoints(accelerator)
        # Accelerate has no hook for these. With any other loader they do as before.
        accelerator.gather_for_metrics = functools.partial(_gather, accelerator, accelerator.gather_for_metrics)
        accelerator.skip_first_batches = functools.partial(_skip, accelerator.skip_first_batches)
    accelerator.prepare_data_loader(prepared)
    return prepared


def _make_feed(accelerator: Any, loader: Any, *, shard: bool) -> AccelerateFeed:
    if isinstance(loader, Loader):
        if not shard:
            raise ConfigError("shard=False is for a DataLoader; to read all rows, give a Loader rank=0, world_size=1")
        return LoaderFeed(accelerator, loader)
    if not isinstance(loader, DataLoader):
        kind = f"{type(loader).__module__}.{type(loader).__name__}"
        raise ConfigError(
            f"prepare takes a fl.Loader or a feedline.torch.DataLoader, not a {kind}; "
            "give models, optimizers and other loaders to accelerator.prepare"
        )
    from feedline.torch._drop_in_feeds import IndexFeed, StreamFeed  # these import Accelerate

    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    feed = StreamFeed(accelerator, loader, shard=shard) if is_stream else IndexFeed(accelerator, loader, shard=shard)
    feed.reader._stand_in, loader._stand_in = None, "the loader that feedline.torch.prepare returned"
    return feed


def _gather(accelerator: Any, gather: Callable[..., Any], input_data: Any, use_gather_object: bool = False) -> Any:
    loop = accelerator.gradient_state.active_dataloader
    if not isinstance(loop, PreparedLoop) or loop.rows is None:
        return gather(input_data, use_gather_object)
    return gather_rows(accelerator, input_data, loop.rows, as_objects=use_gather_object)


def _skip(skip: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    if isinstance(dataloader, Loader):
        raise ConfigError("skip_first_batches takes what feedline.torch.prepare returns; a Loader has skip(steps)")
    return (
        dataloader._skipping(num_batches) if isinstance(dataloader, PreparedLoader) else skip(dataloader, num_batches)
    )
