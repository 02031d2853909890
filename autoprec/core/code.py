"""`Code`: arithmetic outside every module, such as a loss, as one more thing that a plan can put in fp32."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autoprec._compat.torch_private import function_modes, set_function_modes, without_autocast
from autoprec.core.tensors import HALVES, cast

_FUNCTIONAL = ("torch.nn.functional", "torch.functional", "torch._C._linalg", "torch._C._fft", "torch._C._special")
CASTS = (torch.Tensor.to, torch.Tensor.type, torch.Tensor.type_as, torch.Tensor.half, torch.Tensor.bfloat16)


class Code(nn.Module):
    """Stands for a function's own arithmetic, so that profiles and plans can treat it as a module."""

    wide = False

    def forward(self, function: Callable[[], Any], device_type: str) -> Any:
        """Run `function`. If that is in fp32, the models that it calls through `call_out` keep their formats."""
        if not self.wide:
            return function()
        with _WideMode(device_type), torch.autocast(device_type, enabled=False):
            return function()


class CodeMode(TorchFunctionMode):
    """Sees the operations of code outside the models, and none of theirs."""

    # Whether that code runs in fp32, and the autocast that was turned off for it: a device type and a dtype.
    is_wide = False
    ambient: tuple[str, torch.dtype] | None = None


class _WideMode(CodeMode):
    is_wide = True

    def __init__(self, device_type: str) -> None:
        super().__init__()
        if dtype := autocast_dtype(device_type):
            self.ambient = device_type, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return widened(func, args, kwargs or {})


@contextlib.contextmanager
def outside_code() -> Iterator[list[CodeMode]]:
    """No `CodeMode` sees what happens in here. Gives those that were on."""
    modes = function_modes()
    if own := [mode for mode in modes if isinstance(mode, CodeMode)]:
        set_function_modes([mode for mode in modes if mode not in own])
    try:
        yield own
    finally:
        if own:
            set_function_modes(modes)


def call_out(module: nn.Module, call: Callable[[], Any]) -> Any:
    """Make a `call` of `module` in the module's own precision, whatever that of the code around it is."""
    with outside_code() as modes:
        if not any(mode.is_wide for mode in modes):
            return call()
        # 16-bit weights may now be handed fp32 inputs.
        halves = ((weight.device.type, weight.dtype) for weight in module.parameters() if weight.dtype in HALVES)
        needed = modes[-1].ambient or next(halves, None)
        if needed is None or torch.is_autocast_enabled(needed[0]):
            return cast(call(), torch.float32)
        with torch.autocast(*needed, cache_enabled=False):
            return cast(call(), torch.float32)


def suspends_autocast() -> bool:
    """Whether autocast would be on now, if the code that is running were not in fp32."""
    return any(isinstance(mode, CodeMode) and mode.ambient for mode in function_modes())


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def widened(func: Any, args: Any, kwargs: Any) -> Any:
    """One operation of code that runs in fp32, whatever its operands' dtypes and any autocast block around it."""
    if func is torch.Tensor.__setitem__ and isinstance(args[2], torch.Tensor) and args[0].dtype in HALVES:
        args = (*args[:2], cast(args[2], args[0].dtype, only=(torch.float32,)))
    if func in CASTS and args[0].dtype is torch.float32:
        # As in `pixels.to(vae.dtype)`. The fp32 pass does not round there either.
        result = func(*args, **kwargs)
        return args[0].to(result.device, copy=True) if getattr(result, "dtype", None) in HALVES else result
    if not makes_values(func, kwargs):
        return func(*args, **kwargs)
    with without_autocast():
        return func(*cast(args, torch.float32), **cast(kwargs, torch.float32))


def makes_values(func: Any, kwargs: Any) -> bool:
    """Whether `func` computes new tensors, as opposed to views, changes in place, or facts about a tensor."""
    name = getattr(func, "__name__", "")
    if kwargs.get("inplace") or kwargs.get("out") is not None:
        return False
    if getattr(func, "__module__", None) in _FUNCTIONAL and not name.endswith("_"):
        return True
    if name.startswith("__"):
        # As in `__matmul__` and `__rsub__`.
        return _is_arithmetic(name.strip("_").removeprefix("r").replace("truediv", "div"))
    return _is_arithmetic(name)


@functools.cache
def _is_arithmetic(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.endswith("_") else None
    if packet is None or not hasattr(packet, "overloads"):
        return False
    schemas = [getattr(packet, overload) for overload in packet.overloads()]
    gives_tensors = any("Tensor" in str(one.type) for schema in schemas for one in schema._schema.returns)
    return gives_tensors and name not in ("type_as", "cpu", "cuda") and not any(one.is_view for one in schemas)
