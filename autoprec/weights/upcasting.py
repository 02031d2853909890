"""Upcasting trainable weights to fp32: adapters, those that cannot stay in 16 bits, and those of an fp32 checkpoint."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from autoprec.backends.fsdp2 import upcast_trainable_shards
from autoprec.backends.shards import can_replace
from autoprec.core.figures import size
from autoprec.core.memory import free_memory
from autoprec.core.tensors import HALVES, cast
from autoprec.errors import AutoPrecError
from autoprec.weights import formats, saving
from autoprec.weights.optimizers import family_of
from autoprec.weights.update import attached

LOADED = "they were loaded from a checkpoint that has them in fp32"


class Upcast(NamedTuple):
    dtype: torch.dtype
    reason: str


# An `Upcast` for each weight that has had one.
upcast_from = WeakIdKeyDictionary()


def upcast(reasons: Mapping[Any, str | None], optimizers: Sequence[Optimizer]) -> None:
    """Upcast the weights that have a reason. That is done in place, which keeps identity, ties and optimizer state."""
    halves = {w: reason for w, reason in reasons.items() if reason and w.dtype in HALVES and w.requires_grad}
    if sharded := next((reason for weight, reason in halves.items() if not can_replace(weight)), None):
        raise AutoPrecError(
            f"trainable parameters were sharded in a 16-bit format, and cannot be upcast afterwards, but {sharded}. "
            "Convert them to fp32 before `fully_shard`."
        )
    _check_memory(list(halves))
    for weight, reason in halves.items():
        upcast_from[weight] = Upcast(weight.dtype, reason)
        convert(weight, _with_all_bits(weight, optimizers))
        for state in (optimizer.state[weight] for optimizer in optimizers if weight in optimizer.state):
            state.update(cast(state, torch.float32))
    saving.forget_unrounded(halves)


def upcast_shards(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Before a checkpoint in fp32 is loaded into a model that FSDP2 has sharded."""
    halves = {weight: weight.dtype for weight in model.parameters() if weight.requires_grad and weight.dtype in HALVES}
    upcast_trainable_shards(model)
    for weight, dtype in halves.items():
        upcast_from[weight] = Upcast(dtype, LOADED)
        for state in (optimizer.state[weight] for optimizer in optimizers if weight in optimizer.state):
            state.update(cast(state, torch.float32))


def convert(weight: torch.Tensor, values: torch.Tensor) -> None:
    """Give `weight` these values, and its gradient their dtype."""
    gradient, weight.grad = weight.grad, None
    weight.data = values
    if weight.grad_dtype not in (values.dtype, None):
        weight.grad_dtype = None
    weight.grad = gradient if gradient is None else gradient.to(values.dtype)


def set_gradient_dtype(weight: torch.Tensor, dtype: torch.dtype) -> None:
    if weight.grad_dtype is not dtype:
        gradient, weight.grad = weight.grad, None
        weight.grad_dtype = dtype
        weight.grad = gradient if gradient is None else gradient.to(dtype)


def before_loading_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """A run that had all its weights in fp32 goes on so. A weight that has been upcast takes in its saved bits."""
    states = state_dict["state"] = {key: copy.copy(state) for key, state in state_dict["state"].items()}
    pairs = [(weight, states.get(key, {})) for key, weight in saving.saved_weights(optimizer, state_dict)]
    if with_bits := [(weight, state) for weight, state in pairs if saving.BITS_KEY in state]:
        for weight, state in with_bits:
            if weight.dtype is torch.float32 and weight in upcast_from:
                high = weight.data.to(upcast_from[weight].dtype)
                weight.data.copy_(_joined(high, saving.take_saved(state).values))
        return
    halves = {weight: state for weight, state in pairs if weight.dtype in HALVES and can_replace(weight)}
    # Other optimizers' states are in fp32 beside 16-bit weights too.
    moments = ((one, weight) for weight, state in halves.items() for one in state.values() if weight.ndim)
    has_fp32_moments = family_of(optimizer).state == "bf16" and any(saving.is_fp32_like(*pair) for pair in moments)
    # accelerate loads an optimizer's own empty state, to move it. Plain SGD has no other.
    has_stepped = any(halves.values()) or isinstance(optimizer, torch.optim.SGD)
    large = (weight for weight in halves if weight.numel() >= formats.LEAST_LARGE)
    if has_fp32_moments or (has_stepped and any(saving.unrounded(weight) is not None for weight in large)):
        upcast(dict.fromkeys(halves, LOADED), [optimizer])


def load_again(model: nn.Module, state: Mapping[str, Any]) -> None:
    """`state` was loaded into `model` before its run began. Give its trainable weights the bits that this has lost."""
    saving.note_loaded(model, state)
    for name, weight in model.named_parameters():
        if weight in upcast_from and saving.is_fp32_like(state.get(name), weight):
            weight.data.copy_(state[name])


def _with_all_bits(weight: torch.Tensor, optimizers: Sequence[Optimizer]) -> torch.Tensor:
    found = (attached[optimizer].bits.of(weight) for optimizer in optimizers if optimizer in attached)
    values = saving.unrounded(weight)
    if values is None:
        values = _joined(weight.data, next((bits.values for bits in found if bits), None))
    return torch.empty_like(weight.data, dtype=torch.float32).copy_(values)


def _joined(high: torch.Tensor, low: torch.Tensor | None) -> torch.Tensor:
    return high if low is None else formats.join(high, low.to(high.device))


def _check_memory(weights: Sequence[torch.Tensor]) -> None:
    sizes: dict[torch.device, list[int]] = defaultdict(list)
    for weight in weights:
        sizes[weight.device].append(weight.numel())
    for device, counts in sizes.items():
        # Each tensor doubles, and exists in both formats while it is converted.
        needed, free = 2 * (sum(counts) + max(counts)), free_memory(device)
        if free is not None and needed > free:
            raise AutoPrecError(
                f"the {sum(counts):,} trainable parameters on {device} do not fit in memory as fp32: they grow "
                f"from {size(2 * sum(counts))} to {size(4 * sum(counts))}, which needs {size(needed)} more, "
                f"and {size(free)} is free. Nothing was changed. Train fewer parameters, as LoRA does."
            )
