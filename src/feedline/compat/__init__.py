"""Replacements for five other loaders, with their names and arguments. Importing this imports no framework."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.compat.basicsr import EnlargedSampler
    from feedline.compat.datapipes import (
        DataPipeBehindQueues,
        EmptyQueue,
        EnsureNonBlockingDataPipe,
        GetNextRequest,
        GetNextResponse,
        InvalidStateResetRequired,
        InvalidStateResponse,
        IterDataPipeQueueProtocolClient,
        IterDataPipeQueueProtocolServer,
        NonBlocking,
        NotAvailable,
        QueueWrapper,
        ResetIteratorRequest,
        ResetIteratorResponse,
        StopIterationResponse,
        TerminateRequest,
        TerminateResponse,
        default_not_available_hook,
    )
    from feedline.compat.decord import ShardedDataLoader, cpu, gpu
    from feedline.compat.paddle import (
        DistributedDataLoader,
        DistributedDataLoaderBase,
        DistributedDataLoaderFromGenerator,
    )
    from feedline.compat.timm import ReaderHfids

__all__ = [
    "DataPipeBehindQueues",
    "DistributedDataLoader",
    "DistributedDataLoaderBase",
    "DistributedDataLoaderFromGenerator",
    "EmptyQueue",
    "EnlargedSampler",
    "EnsureNonBlockingDataPipe",
    "GetNextRequest",
    "GetNextResponse",
    "InvalidStateResetRequired",
    "InvalidStateResponse",
    "IterDataPipeQueueProtocolClient",
    "IterDataPipeQueueProtocolServer",
    "NonBlocking",
    "NotAvailable",
    "QueueWrapper",
    "ReaderHfids",
    "ResetIteratorRequest",
    "ResetIteratorResponse",
    "ShardedDataLoader",
    "StopIterationResponse",
    "TerminateRequest",
    "TerminateResponse",
    "cpu",
    "default_not_available_hook",
    "gpu",
]

# Names load on first use, so that a user of one replacement does not wait for the imports of the others.
_HOMES = dict.fromkeys(__all__, "datapipes") | {
    "EnlargedSampler": "basicsr",
    "ShardedDataLoader": "decord",
    "cpu": "decord",
    "gpu": "decord",
    "DistributedDataLoader": "paddle",
    "DistributedDataLoaderBase": "paddle",
    "DistributedDataLoaderFromGenerator": "paddle",
    "ReaderHfids": "timm",
}


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'feedline.compat' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"feedline.compat.{_HOMES[name]}"), name)
        return value
