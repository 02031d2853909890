"""How accelerate is to shard a model with FSDP2: at stock's cost, and so that fp32 regions work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.state import PartialState
from accelerate.utils import DistributedType
from torch import nn

from autoprec._compat.patching import patched
from autoprec.core.config import AutoPrecConfig
from autoprec.core.layers import is_quantized
from autoprec.core.plan.policy import FP16_MAX, Policy
from autoprec.core.plan.weight_storage import reason_for_fp32
from autoprec.core.tensors import DTYPES


def set_policy(plugin: Any, dtype: Policy, mixed_precision: str) -> None:
    """Gather and reduce in the run's format. Stock's policy would also round what passes from layer to layer."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    given = getattr(plugin.mixed_precision_policy, "reduce_dtype", None)
    # Gradients in fp16 need a loss scale, which only a run that has asked for fp16 is sure to keep.
    half = DTYPES[dtype] if dtype is Policy.BF16 or (dtype is Policy.FP16 and mixed_precision == "fp16") else None
    reduced = given if given is torch.float32 else half
    plugin.mixed_precision_policy = MixedPrecisionPolicy(half, reduced, cast_forward_inputs=False)


def can_stay_in_bf16(model: nn.Module, config: AutoPrecConfig) -> bool:
    """FSDP wants one dtype for all the weights that train."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return bool(trained) and all(
        weight.dtype is torch.bfloat16 and not reason_for_fp32(name, config) for name, weight in trained.items()
    )


@contextlib.contextmanager
def sharding(accelerator: Accelerator, model: nn.Module, stays_in_bf16: bool) -> Iterator[None]:
    """Surrounds `prepare`."""
    plugin = accelerator.state.fsdp_plugin
    with contextlib.ExitStack() as stack:
        stack.enter_context(_ties_kept(model))
        if stays_in_bf16:
            # accelerate upcasts them under any mixed precision.
            stack.enter_context(patched(accelerator.state, "_mixed_precision", "no"))
        if not _survives_cast(accelerator, model, plugin.mixed_precision_policy.param_dtype):
            stack.enter_context(patched(plugin, "mixed_precision_policy", None))
        yield


def shard_on_cpu(accelerator: Accelerator, plugin: Any) -> bool:
    """accelerate drops an FSDP plugin on a CPU, where FSDP2 itself runs. Put it back, and say if it did."""
    if plugin is None and os.environ.get("ACCELERATE_USE_FSDP", "").lower() in ("1", "true", "yes"):
        plugin = FullyShardedDataParallelPlugin()
    on_cpus = accelerator.device.type == "cpu" and accelerator.num_processes > 1
    if plugin is None or not on_cpus or getattr(accelerator.state, "fsdp_plugin", None) is not None:
        return False
    PartialState().distributed_type = accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin
    return True


def _survives_cast(accelerator: Accelerator, model: nn.Module, dtype: torch.dtype | None) -> bool:
    """Not so 4-bit codes that are stored as another float, or a weight beyond fp16's range."""
    packed = {module.weight for module in model.modules() if is_quantized(module)}
    cast = [one for one in model.parameters() if dtype and one.is_floating_point() and one.dtype is not dtype]
    if not packed.isdisjoint(cast):
        return False
    if dtype is not torch.float16:
        return True
    # The other ranks may have loaded no values.
    values = [one.detach() for one in cast if accelerator.is_main_process and not one.is_meta]
    is_over = FP16_MAX < float(nn.utils.get_total_norm(values, torch.inf)) < torch.inf
    return not accelerator.reduce(torch.tensor(float(is_over), device=accelerator.device))


@contextlib.contextmanager
def _ties_kept(model: nn.Module) -> Iterator[None]:
    """accelerate shards the input embedding apart, which unties the copies in an encoder and a decoder.

    Where it finds no embeddings, they all fall to the root's group and stay one parameter.
    """
    getters = ("get_input_embeddings", "get_output_embeddings")
    ends = [getattr(model, name, lambda: None)() for name in getters]
    table = getattr(ends[0], "weight", None)
    holders = [module for module in model.modules() if table is not None and module._parameters.get("weight") is table]
    hidden = getters if any(module not in ends for module in holders) else ()
    vars(model).update({name: lambda: None for name in hidden})
    try:
        yield
    finally:
        for name in hidden:
            del vars(model)[name]
