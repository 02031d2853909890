"""Running any model in fp32, whatever its weights' dtype, without an fp32 copy of it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from autoprec._compat.torch_private import in_backward
from autoprec.backends.shards import LocalMode
from autoprec.core.tensors import HALVES, cast

aten = torch.ops.aten
_LOOKUPS = {aten.embedding.default, aten.index_select.default, aten.index.Tensor}
_PRODUCTS = {aten.mm.default, aten.addmm.default}
# The operations in place whose operands must all have one dtype.
_STRICT = ("index_", "_index_put", "masked_scatter", "scatter", "put_", "lerp_", "addmm_", "addmv_", "baddbmm_")
# Elements of a weight that are upcast at once.
_CHUNK = 2**22


class _Thread(threading.local):
    as_written = False


_this_thread = _Thread()


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """Within an fp32 pass: operations keep the dtypes that their code asks for."""
    before, _this_thread.as_written = _this_thread.as_written, True
    try:
        yield
    finally:
        _this_thread.as_written = before


def runs_as_written() -> bool:
    return _this_thread.as_written


class InFp32(LocalMode):
    """No operation gives a 16-bit result.

    This works below autograd, which therefore saves the original weights: each is upcast for one
    operation, in the forward pass and again in the backward pass.
    """

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return run_in_fp32(func, args, kwargs)


class NudgedFp32(InFp32):
    """Each product is a few of fp32's last bits larger. A gradient that notices is no more than rounding noise."""

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output = run_in_fp32(func, args, kwargs)
        is_product = func in _PRODUCTS or func is aten.convolution.default
        return output.mul_(1 + 2**-22) if is_product and output.dtype is torch.float32 else output


@functools.cache
def computes(func: Any) -> bool:
    """Whether an operator makes values, as opposed to views, empty storage or communication."""
    name = func.overloadpacket.__name__
    passive = "empty" in name or name in ("_unsafe_view", "set_", "resize_", "record_stream", "_efficientzerotensor")
    return not (func.is_view or passive or func.namespace in ("c10d", "_c10d_functional", "fsdp", "profiler"))


def run_in_fp32(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not computes(func) or func.namespace == "bitsandbytes" or _this_thread.as_written:
        return func(*args, **kwargs)
    if func._schema.is_mutable:
        return func(*_like_destination(func, args, kwargs), **kwargs)
    if func is aten._to_copy.default and _only_moves(args[0], kwargs):
        return func(*args, **kwargs)
    if kwargs.get("dtype") in HALVES:
        # Autograd insists that a 16-bit input gets a 16-bit gradient.
        if in_backward() and not torch.is_grad_enabled():
            return func(*args, **kwargs)
        kwargs = {**kwargs, "dtype": torch.float32}
    if func in _LOOKUPS or func is aten._to_copy.default:
        return cast(func(*args, **kwargs), torch.float32)
    if func in _PRODUCTS and args[-1].dtype in HALVES and args[-1].numel() > _CHUNK:
        return _chunked(func, args, kwargs)
    if func is aten.add.Tensor and _are_large_halves(*args[:2]):
        # The two gradients of a tied embedding. One copy in fp32 serves, in place of three.
        return args[0].float().add_(args[1], **kwargs)
    return func(*cast(args, torch.float32), **cast(kwargs, torch.float32))


def _are_large_halves(left: Any, right: Any) -> bool:
    pair = [one for one in (left, right) if torch.is_tensor(one) and one.layout is torch.strided]
    return sum(one.dtype in HALVES and one.numel() > _CHUNK for one in pair) == 2 and left.shape == right.shape


def _like_destination(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments of an operation in place. Its destination keeps its dtype, which the sources must match."""
    if not isinstance(args[0], torch.Tensor) or kwargs.get("out", args[0]) is not args[0]:
        return args
    if args[0].dtype is torch.float32:
        return cast(args, torch.float32)
    # Elementwise operations take any mix, and round only their result.
    if args[0].dtype in HALVES and func.namespace == "aten" and func.overloadpacket.__name__.startswith(_STRICT):
        return cast(args, args[0].dtype, only=[torch.float32])
    return args


def _only_moves(tensor: Any, kwargs: dict[str, Any]) -> bool:
    """Offloading moves weights to their device and away again, and keeps the dtype that comes back."""
    elsewhere = isinstance(tensor, torch.Tensor) and kwargs.get("device") not in (None, tensor.device)
    return elsewhere and kwargs.get("dtype") in (None, tensor.dtype)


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
