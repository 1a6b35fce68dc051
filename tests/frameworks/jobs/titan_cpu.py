"""Lets torchtitan 0.4.0, which is written for GPUs and PyTorch 2.15, train on CPUs. Import it before torchtitan.

As a script it is `torchtitan.train`. docs/torchtitan.md lists what is replaced here.
"""

import itertools
from types import SimpleNamespace

import torch
import torch.distributed.pipelining
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.nn.functional import scaled_dot_product_attention


def do_nothing(*args, **kwargs):
    pass


def attend_within_documents(query, key, value, offsets, *args, scale, enable_gqa=False, **kwargs):
    """Causal attention within the bounds that torchtitan found in the positions."""
    parts = [
        scaled_dot_product_attention(
            *(heads[start:stop].transpose(0, 1).float() for heads in (query, key, value)),
            is_causal=True,
            scale=scale,
            enable_gqa=enable_gqa,
        )
        for start, stop in itertools.pairwise(offsets.tolist())
        if start < stop
    ]
    return torch.cat(parts, dim=1).transpose(0, 1)


def sum_gradients(model):
    """Gloo has no reduction that also scales, which FSDP would use for a factor of 1."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def add_names_of_newer_pytorch():
    # Nothing here uses the first two, and the others only guard against faults.
    torch.distributed.pipelining.analyze_pipeline_activation_liveness = None
    torch.distributed.pipelining.PipelineStageInfo = object
    torch.distributed.set_timeout = do_nothing
    torch._C._set_storage_data_ptr_access_error_msg = do_nothing


def replace_what_needs_a_gpu():
    from torchtitan.tools import utils

    utils.device_type = "cpu"
    utils.get_local_device = lambda: torch.device("cpu")
    utils.device_module = SimpleNamespace(
        **dict.fromkeys(["set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"], do_nothing),
        current_device=lambda: 0,
        get_device_name=lambda device: "CPU",
        get_device_properties=lambda device: SimpleNamespace(total_memory=1),
        memory_stats=lambda device: {},
    )

    from torchtitan.distributed import fsdp
    from torchtitan.models.common.attention import attention

    fsdp.disable_fsdp_gradient_division = sum_gradients
    attention._varlen_attn = attend_within_documents


def use_older_fsdp():
    from torchtitan.distributed import fsdp

    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **options: MixedPrecisionPolicy(**options)
    fsdp.resolve_fsdp_mesh = lambda context: (context.get_mesh("loss" if context.cp_enabled else "dp_shard"), None)


if is_old := torch.__version__ < "2.15":
    add_names_of_newer_pytorch()
replace_what_needs_a_gpu()
if is_old:
    use_older_fsdp()

if __name__ == "__main__":
    from torchtitan.train import main

    main()
