"""The ways to wrap a model for a run, on one device: DDP, FSDP2 with and without offload, the compiler and Liger."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

DISTRIBUTED = ("DDP", "FSDP2", "FSDP2 with offload")


@contextlib.contextmanager
def one_rank(device: str) -> Iterator[None]:
    """A process group of this process alone, on loopback: NCCL on a GPU, and gloo for tensors on the CPU."""
    if os.path.exists("/sys/class/net/lo"):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def wrapped(model: nn.Module, setup: str, device: str) -> nn.Module:
    """`setup` is one of DISTRIBUTED, a backend of torch.compile, or empty."""
    if setup not in DISTRIBUTED:
        return torch.compile(model, backend=setup) if setup else model
    if setup == "DDP":
        return nn.parallel.DistributedDataParallel(model)
    offload = CPUOffloadPolicy(pin_memory=device == "cuda") if setup.endswith("offload") else OffloadPolicy()
    mesh = init_device_mesh(device, (1,))
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    for part in (*layers, model):
        fully_shard(part, mesh=mesh, offload_policy=offload)
    return model


def peers(device: str, tiny: bool) -> dict[str, Callable[[Any], contextlib.AbstractContextManager[nn.Module]]]:
    """Other ways to speed up a Llama under LoRA. Each surrounds the steps of the model that it gives."""
    found: dict[str, Any] = {}
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        found["Liger"] = _under_liger
    # Tracing even a tiny model would take a rehearsal longer than all else.
    found["torch.compile"] = lambda model: contextlib.nullcontext(torch.compile(model, disable=tiny))
    return found


@contextlib.contextmanager
def _under_liger(model: Any) -> Iterator[nn.Module]:
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    # It patches that file for the whole process.
    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=model.get_base_model())
        yield model


def whole_gradients(model: nn.Module) -> dict[str, torch.Tensor]:
    """By position, since wrappers change the names. A single rank's shard is the whole tensor."""
    found = {str(index): weight.grad for index, weight in enumerate(model.parameters()) if weight.grad is not None}
    return {key: getattr(gradient, "to_local", gradient.detach)().float() for key, gradient in found.items()}
