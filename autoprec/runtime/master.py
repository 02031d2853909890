"""Upcasting trainable weights to fp32: those that need it anyway, and those that are given fp32 values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from autoprec.config import AutoPrecConfig
from autoprec.errors import AutoPrecError
from autoprec.planning.figures import size
from autoprec.planning.names import is_adapter
from autoprec.planning.weight_storage import ASKED_FOR, LEAST_LARGE, LOADED, SMALL
from autoprec.runtime import extra_bits, piecewise
from autoprec.runtime.optimizers import family_of, unwrapped, updates_shards
from autoprec.runtime.packed_state import unpack
from autoprec.runtime.piecewise import saved_weights
from autoprec.runtime.stored_weight import BITS_KEY, OWN_KEYS
from autoprec.runtime.tensors import HALVES, cast, local


class Upcast(NamedTuple):
    dtype: torch.dtype
    reason: str


_loaded = WeakIdKeyDictionary()
# An `Upcast` for each weight that has had one.
upcast_from = WeakIdKeyDictionary()


def may_stay(weight: torch.Tensor) -> bool:
    """Whether `weight` is large. One that is sharded cannot be upcast at all."""
    return hasattr(weight, "to_local") or (weight.ndim > 1 and weight.numel() >= LEAST_LARGE)


def reason_for_fp32(name: str, weight: torch.Tensor, config: AutoPrecConfig, holders: Iterable[Any]) -> str | None:
    """Why a trainable weight, which the optimizers `holders` update, cannot stay in 16 bits in any run."""
    if config.storage == "fp32" or config.dtype == "fp32":
        return ASKED_FOR
    if not may_stay(weight) or (is_adapter(name) and not hasattr(weight, "to_local")):
        return SMALL
    if not local(weight).is_contiguous():
        return "they are not contiguous in memory"
    for optimizer in holders:
        if not (updates_shards(optimizer) if hasattr(weight, "to_local") else family_of(optimizer)):
            return f"{type(optimizer).__name__}, as it is set up, is not known to work on 16-bit weights"
    return None


def upcast_early(model: nn.Module, optimizers: Sequence[Optimizer], config: AutoPrecConfig, of_all: str = "") -> None:
    """Before a library wraps `model`: upcast what is sure to be, or with a reason `of_all`, every trainable weight."""
    optimizers = list(map(unwrapped, optimizers))
    held = [
        (optimizer, {id(w) for group in optimizer.param_groups for w in group["params"]}) for optimizer in optimizers
    ]
    reasons = {
        weight: reason_for_fp32(name, weight, config, (one for one, ids in held if id(weight) in ids)) or of_all
        for name, weight in model.named_parameters()
        if weight.requires_grad and weight.dtype in HALVES and not hasattr(weight, "to_local")
    }
    upcast(reasons, optimizers)


def upcast(reasons: Mapping[Any, str | None], optimizers: Sequence[Optimizer]) -> None:
    """Upcast the weights that have a reason. That is done in place, which keeps identity, ties and optimizer state."""
    narrow = {w: reason for w, reason in reasons.items() if reason and w.dtype in HALVES and w.requires_grad}
    if sharded := next((reason for weight, reason in narrow.items() if hasattr(weight, "to_local")), None):
        raise AutoPrecError(
            f"trainable parameters were sharded in a 16-bit format, and cannot be upcast afterwards, but {sharded}. "
            "Convert them to fp32 before `fully_shard`."
        )
    _check_memory(list(narrow))
    for weight, reason in narrow.items():
        upcast_from[weight] = Upcast(weight.dtype, reason)
        states = [unpack(optimizer.state, weight) for optimizer in optimizers if weight in optimizer.state]
        convert(weight, _unrounded(weight, states))
        for state in states:
            for key in OWN_KEYS:
                state.pop(key, None)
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


def undo_upcasts(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """With their optimizer state. Adapters and batch norms stay in fp32, since they take any input."""
    for name, module in model.named_modules():
        for own, weight in () if hasattr(module, "running_var") else module.named_parameters(name, recurse=False):
            if weight in upcast_from and not is_adapter(own):
                convert(weight, weight.data.to(upcast_from[weight].dtype))
                for optimizer in (one for one in optimizers if weight in one.state):
                    piecewise.follow_dtype(optimizer, weight)


def stored_dtype(model: nn.Module) -> torch.dtype | None:
    """That of the model's large weights, if they train in 16 bits while its first weight has been upcast."""
    if (first := next(model.parameters(), None)) is None or first not in upcast_from:
        return None
    return next(
        (weight.dtype for weight in model.parameters() if weight.requires_grad and weight.dtype in HALVES), None
    )


def unrounded_in(model: nn.Module, state: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The trainable weights of `model` that would round their values in `state`, each with those."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        values: Any = state.get(name)
        is_narrower = weight.dtype in HALVES and weight.requires_grad and not hasattr(weight, "to_local")
        if is_narrower and _are_fp32(values, weight) and not torch.equal(values.to(weight.dtype).float(), values):
            yield weight, values.detach()


def load_again(model: nn.Module, state: Mapping[str, Any], optimizers: Sequence[Optimizer]) -> None:
    """`state` was loaded into `model` before any upcast. Give its trainable weights the bits that this has lost."""
    upcast({weight: loaded_reason(weight) for weight, _ in unrounded_in(model, state)}, optimizers)
    for name, weight in model.named_parameters():
        if weight in upcast_from and _are_fp32(state.get(name), weight):
            weight.data.copy_(state[name])


def note_loaded(values: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Keep the values that loading has rounded, each with its weight, in case those weights are upcast."""
    _loaded.update(values)


def forget_loaded(weights: Iterable[torch.Tensor]) -> None:
    for weight in weights:
        _loaded.pop(weight, None)


def before_loading_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """A state that was made for an fp32 weight goes on with one. torch would round it to the weight's dtype.

    A weight that has been upcast takes in the extra bits of a state that was made for it in 16 bits.
    """
    reasons, state_dict["state"] = {}, dict(state_dict["state"])
    for key, weight in saved_weights(optimizer, state_dict):
        state = state_dict["state"].get(key, {})
        if BITS_KEY in state and weight.dtype is torch.float32 and weight in upcast_from:
            weight.data.copy_(_joined(weight.data.to(upcast_from[weight].dtype), state[BITS_KEY]))
            state_dict["state"][key] = {name: value for name, value in state.items() if name not in OWN_KEYS}
        wide = (_are_fp32(values, weight) for values in state.values())
        # bitsandbytes' state is not in the weight's dtype in stock either.
        if any(wide) and not (state.keys() & {BITS_KEY, "state1"} or hasattr(weight, "to_local")):
            reasons[weight] = loaded_reason(weight)
    upcast(reasons, [optimizer])


def before_resuming(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """For a state that autoprec has saved, and that a script loads before its run has begun."""
    if not any(BITS_KEY in state for state in state_dict["state"].values()):
        weights = (weight for _, weight in saved_weights(optimizer, state_dict) if not hasattr(weight, "to_local"))
        return upcast({weight: loaded_reason(weight) for weight in weights}, [optimizer])
    before_loading_state(optimizer, state_dict)
    piecewise.install(optimizer)


def loaded_reason(weight: torch.Tensor) -> str:
    return LOADED if may_stay(weight) else SMALL


def _are_fp32(values: Any, weight: torch.Tensor) -> bool:
    return type(values) in (torch.Tensor, nn.Parameter) and (values.dtype, values.shape) == (
        torch.float32,
        weight.shape,
    )


def _unrounded(weight: torch.Tensor, states: Sequence[Mapping[str, Any]]) -> torch.Tensor:
    values = _loaded.pop(weight, None)
    if values is not None and torch.equal(values.to(weight.device, weight.dtype), weight.data):
        return values.to(weight.device, copy=True)
    if (extra := next((state[BITS_KEY] for state in states if BITS_KEY in state), None)) is None:
        return weight.data.float()
    return _joined(weight.data, extra)


def _joined(high: torch.Tensor, extra: torch.Tensor) -> torch.Tensor:
    return extra_bits.join(high.reshape(-1), extra_bits.words(extra.to(high.device, torch.int8))).view(high.shape)


def upcast_statistics(model: nn.Module) -> None:
    """Batch norm wants its weights and running statistics in one dtype, and updates the latter in place."""
    for module in model.modules():
        if getattr(getattr(module, "running_var", None), "dtype", None) in HALVES:
            module.float()


def free_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(psutil.virtual_memory().available) if device.type == "cpu" else None


def _check_memory(weights: Sequence[torch.Tensor]) -> None:
    sizes: dict[torch.device, list[int]] = defaultdict(list)
    for weight in weights:
        sizes[weight.device].append(local(weight).numel())
    for device, counts in sizes.items():
        # Each tensor doubles, and exists in both formats while it is converted.
        needed, free = 2 * (sum(counts) + max(counts)), free_memory(device)
        if free is not None and needed > free:
            raise AutoPrecError(
                f"the {sum(counts):,} trainable parameters on {device} do not fit in memory as fp32: they grow "
                f"from {size(2 * sum(counts))} to {size(4 * sum(counts))}, which needs {size(needed)} more, "
                f"and {size(free)} is free. Nothing was changed. Train fewer parameters, as LoRA does."
            )
