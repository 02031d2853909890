"""Tensors inside the nested values that modules and operators take and return."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch

from autoprec.core.plan.policy import Policy

HALVES = (torch.float16, torch.bfloat16)
DTYPES = {
    Policy.FP16: torch.float16,
    Policy.BF16: torch.bfloat16,
    Policy.FP32: torch.float32,
}
_RECORDS = (types.SimpleNamespace, torch.distributions.Distribution)


def tensors_in(value: Any, deep: bool = False) -> Iterator[torch.Tensor]:
    """The tensors in `value`, in the order in which `map_tensors` meets them."""
    if isinstance(value, torch.Tensor):
        yield value
    else:
        for item in _items(value, deep) or ():
            yield from tensors_in(item, deep)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any, deep: bool = False) -> Any:
    """`value` with each tensor mapped. A container in which nothing changes is returned as it is.

    With `deep`, any object that holds tensors counts as a container, and every container is a new one. That suits the
    inputs and outputs of a whole model. torch's own tree walk opens only the types that were registered with it.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if (old := _items(value, deep)) is None:
        return value
    new = [map_tensors(function, item, deep) for item in old]
    return _refilled(value, new) if deep or any(a is not b for a, b in zip(old, new, strict=True)) else value


def copied(value: Any) -> Any:
    """Inputs that a pass may change in place: new containers, and clones of the tensors."""
    return map_tensors(torch.clone, value, deep=True)


def is_cache(value: Any) -> bool:
    """Whether `value` is one of transformers' key-value caches, which a call adds to."""
    return hasattr(type(value), "get_seq_length")


def cast(value: Any, dtype: torch.dtype, only: Sequence[torch.dtype] = HALVES) -> Any:
    """`value` with its tensors of the dtypes `only` converted to `dtype`."""
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.dtype in only else tensor, value)


def floats(value: Any, deep: bool = False) -> Iterator[torch.Tensor]:
    """The dense, floating-point tensors in `value` that hold any values."""
    for tensor in (value,) if isinstance(value, torch.Tensor) else tensors_in(value, deep):
        dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
        if tensor.dtype in (torch.float32, *HALVES) and dense and tensor.numel():
            yield tensor


def to_host(tensors: Sequence[torch.Tensor]) -> list[float]:
    """The values of one-element tensors, from any devices, in a single transfer."""
    if not tensors:
        return []
    device = next((t.device for t in tensors if t.device.type != "cpu"), tensors[0].device)
    return torch.stack([t.detach().reshape(()).to(device, torch.float32) for t in tensors]).tolist()


def is_overflow_error(error: BaseException) -> bool:
    """Whether torch refused a constant, such as a mask's -1e9, that the tensor's dtype cannot hold."""
    text = str(error)
    return isinstance(error, RuntimeError) and "cannot be converted to type" in text and "overflow" in text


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


def _items(value: Any, deep: bool) -> Sequence[Any] | None:
    """What a container holds. None for any other value."""
    # torch 2.10 cannot compile `hasattr` on the type of None.
    if value is None or isinstance(value, (int, float, str, torch.Size)):
        return None
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, (dict, MutableMapping)):
        return list(value.values())
    is_record = isinstance(value, _RECORDS) or hasattr(type(value), "__dataclass_fields__")
    if not ((is_record or deep) and hasattr(value, "__dict__")):
        return None
    fields = list(vars(value).values())
    return fields if is_record or _holds_tensors(value, fields) else None


def _holds_tensors(value: Any, fields: list[Any]) -> bool:
    if callable(value) or is_cache(value) or isinstance(value, (types.ModuleType, torch.optim.Optimizer)):
        return False
    # A graph of PyTorch Geometric keeps them in a store of its own.
    return hasattr(type(value), "__copy__") or next(tensors_in(fields), None) is not None


def _refilled(container: Any, items: list[Any]) -> Any:
    """A container like this one, with `items`. A subclass's constructor may take anything, so it is avoided."""
    kind = type(container)
    if isinstance(container, tuple):
        if hasattr(kind, "_fields"):
            return kind(*items)
        # torch's named results, such as that of `max`, are built in C.
        return kind(items) if kind is tuple or hasattr(kind, "n_fields") else tuple.__new__(kind, items)
    if kind is list:
        return items
    # torch.compile cannot copy one of transformers' outputs, which is a dataclass and a dict.
    if kind is dict or (isinstance(container, dict) and hasattr(kind, "__dataclass_fields__")):
        return kind(dict(zip(container.keys(), items, strict=True)))
    result = copy.copy(container)
    if isinstance(container, list):
        result[:] = items
    elif isinstance(container, (dict, MutableMapping)):
        for key, item in zip(container.keys(), items, strict=True):
            result[key] = item
    else:
        vars(result).update(zip(vars(container), items, strict=True))
    return result
