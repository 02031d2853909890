"""Tensors inside the nested values that modules and operators take and return."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from autoprec.planning.policy import Policy

HALVES = (torch.float16, torch.bfloat16)
DTYPES = {
    Policy.FP16: torch.float16,
    Policy.BF16: torch.bfloat16,
    Policy.FP32: torch.float32,
}


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with each tensor mapped. A container in which nothing changes is returned as it is."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if not isinstance(value, (tuple, list, dict)):
        if _is_record(value) and (fields := map_tensors(function, vars(value))) is not vars(value):
            value = copy.copy(value)
            vars(value).update(fields)
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [map_tensors(function, item) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        return type(value)(dict(zip(value.keys(), new, strict=True)))
    return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)


def copied(value: Any) -> Any:
    """Inputs that a pass may change in place: new containers, and clones of the tensors."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = copied(item)
        return result
    return type(value)(map(copied, value)) if type(value) in (list, tuple) else map_tensors(torch.clone, value)


def cast(value: Any, dtype: torch.dtype, only: Sequence[torch.dtype] = HALVES) -> Any:
    """`value` with its tensors of the dtypes `only` converted to `dtype`."""
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.dtype in only else tensor, value)


def floats(value: Any) -> Iterator[torch.Tensor]:
    """The dense, floating-point tensors in `value` that hold any values."""
    if isinstance(value, torch.Tensor):
        if (
            value.dtype in (torch.float32, *HALVES)
            and value.layout is torch.strided
            and not (value.is_nested or value.is_meta)
            and value.numel()
        ):
            yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from floats(item)
    elif _is_record(value):
        yield from floats(vars(value))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The stored values: this rank's shard of a sharded tensor, or a sparse tensor's nonzeros."""
    if tensor.is_sparse:
        return tensor._values()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def to_host(tensors: Sequence[torch.Tensor]) -> list[float]:
    """The values of one-element tensors, from any devices, in a single transfer."""
    if not tensors:
        return []
    device = next((t.device for t in tensors if t.device.type != "cpu"), tensors[0].device)
    return torch.stack([t.detach().reshape(()).to(device, torch.float32) for t in tensors]).tolist()


def with_values(source: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A tensor that holds `values` and hands its gradient to `source`. It launches no kernel."""
    result: torch.Tensor = _WithValues.apply(source, values)
    return result


class _WithValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None


def is_transformed() -> bool:
    """Whether `vmap`, `jacrev`, forward-mode differentiation or the like is at work. They need plain operations."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _is_record(value: Any) -> bool:
    # torch 2.10 cannot compile `hasattr` on the type of None.
    if value is None:
        return False
    kinds = (types.SimpleNamespace, torch.distributions.Distribution)
    record = isinstance(value, kinds) or (
        hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Mapping)
    )
    return record and hasattr(value, "__dict__")
