"""Every private name of torch that the drop-in imports. When a new release breaks it, look here first."""

import torch
from torch.utils.data._utils import worker as _worker
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _get_distributed_settings, _sharding_worker_init_fn

__all__ = [
    "BaseDataLoaderIter",
    "collate",
    "collate_tensor_fn",
    "default_collate_fn_map",
    "get_distributed_settings",
    "numpy_worker_seed",
    "pin_memory",
    "profiler_enabled",
    "set_worker_info",
    "sharding_worker_init_fn",
]

BaseDataLoaderIter = _BaseDataLoaderIter
get_distributed_settings = _get_distributed_settings
sharding_worker_init_fn = _sharding_worker_init_fn
numpy_worker_seed = _worker._generate_state
profiler_enabled = torch.autograd._profiler_enabled


def set_worker_info(**fields: object) -> None:
    """Sets what `torch.utils.data.get_worker_info` returns."""
    _worker._worker_info = _worker.WorkerInfo(**fields)
