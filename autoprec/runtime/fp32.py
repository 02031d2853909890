"""Running any model in fp32, whatever its weights' dtype, without an fp32 copy of it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autoprec.runtime.tensors import HALVES, cast

aten = torch.ops.aten
_LOOKUPS = {aten.embedding.default, aten.index_select.default, aten.index.Tensor}
_PRODUCTS = {aten.mm.default, aten.addmm.default}
# Elements of a weight that are upcast at once.
_CHUNK = 2**22


class InFp32(TorchDispatchMode):
    """No operation gives a 16-bit result.

    This works below autograd, which therefore saves the original weights: each is upcast for one
    operation, in the forward pass and again in the backward pass.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_sharded(types):
            return NotImplemented
        return run_in_fp32(func, args, kwargs or {})


def is_sharded(types: Any) -> bool:
    """Whether a mode should let the operation become local ones first."""
    return any(hasattr(kind, "to_local") for kind in types)


@functools.cache
def computes(func: Any) -> bool:
    """Whether an operator makes values, as opposed to views, empty storage or communication."""
    name = func.overloadpacket.__name__
    passive = "empty" in name or name in ("_unsafe_view", "set_", "resize_", "record_stream")
    return not (func.is_view or passive or func.namespace in ("c10d", "_c10d_functional", "fsdp", "profiler"))


def run_in_fp32(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not computes(func) or func.namespace == "bitsandbytes":
        return func(*args, **kwargs)
    if func._schema.is_mutable:
        # The destination keeps its dtype. Only an fp32 one needs its other operands to match.
        if isinstance(args[0], torch.Tensor) and kwargs.get("out", args[0]) is args[0]:
            args = cast(args, torch.float32) if args[0].dtype is torch.float32 else args
        return func(*args, **kwargs)
    if kwargs.get("dtype") in HALVES:
        # Autograd insists that a 16-bit input gets a 16-bit gradient.
        if torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled():
            return func(*args, **kwargs)
        kwargs = {**kwargs, "dtype": torch.float32}
    if func in _LOOKUPS or func is aten._to_copy.default:
        return cast(func(*args, **kwargs), torch.float32)
    if func in _PRODUCTS and args[-1].dtype in HALVES and args[-1].numel() > _CHUNK:
        return _chunked(func, args, kwargs)
    return func(*cast(args, torch.float32), **cast(kwargs, torch.float32))


def _chunked(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    *bias, left, weight = args
    left = left.float()
    output = left.new_empty(left.shape[0], weight.shape[1])
    step = max(1, _CHUNK // weight.shape[0])
    for start in range(0, weight.shape[1], step):
        columns = slice(start, start + step)
        addend = [value.expand(output.shape)[:, columns].float() for value in bias]
        output[:, columns] = func(*addend, left, weight[:, columns].float(), **kwargs)
    return output
