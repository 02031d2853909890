"""Casts that stock mixed precision makes and does not need. Leaving them out changes no bit of any gradient."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_private import is_transformed_or_traced
from autoprec.runtime.linear import linear_kind
from autoprec.runtime.tensors import with_values
from autoprec.runtime.wrapper import Wrapper

_PEFT_CAST = "_cast_input_dtype"
# A narrower tensor is cast in less time than it takes Python to find out that it need not be.
_MIN_SHARED_WIDTH = 256

Listener = Callable[[torch.Tensor, int], None]
"""Is told of a tensor, and of how many casts of its size a step is spared."""

_listeners: list[Listener] = []
# The last tensor that `shared_cast` converted, its version, and the result.
_last: list[tuple[weakref.ref[torch.Tensor], int, torch.Tensor]] = []


@contextlib.contextmanager
def reporting(listener: Listener) -> Iterator[None]:
    """Tell `listener` of the casts that are left out in this block, for an estimate of stock's time."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def set_round_trips(module: nn.Module, skipped: bool) -> None:
    """Have `module`, if it is a LoRA layer, skip its round trip through fp32 or make it again."""
    wrapper = vars(module).get(_PEFT_CAST)
    if isinstance(wrapper, _NoRoundTrip) and not skipped:
        wrapper.remove()
    elif wrapper is None and skipped and hasattr(type(module), _PEFT_CAST) and _is_plain_lora(module):
        _NoRoundTrip(module, _PEFT_CAST)


class _NoRoundTrip(Wrapper):
    """PEFT casts a LoRA layer's input to its adapter's fp32, and autocast casts it straight back.

    PEFT's own switch for this would also hold outside autocast, where the cast is needed.
    """

    def __call__(self, /, x: Any, dtype: torch.dtype) -> Any:
        # This runs for each adapter in each pass, so it must take the host less time than the cast that it saves.
        if x is None or (narrow := x.dtype) is dtype:
            return x
        layer: Any = self.module
        dropouts = layer._modules["lora_dropout"]._modules
        # Variants such as DoRA do more with the input. Several adapters share one cast, and add up in its fp32.
        needed = layer.lora_variant or len(dropouts) > 1 or dtype is not torch.float32
        for dropout in dropouts.values():
            # It draws and rounds otherwise in 16 bits.
            needed = needed or (dropout.training and type(dropout) is not nn.Identity)
        if needed or not _is_autocast_to(narrow, x):
            return self.call_inner(x, dtype)
        if _listeners:
            _report(x, 4 if x.requires_grad else 2)
        return x


def _is_plain_lora(module: nn.Module) -> bool:
    return type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "Linear"


def sharing_inputs(parent: nn.Module) -> list[nn.Module]:
    """The linear layers in `parent` that may read one fp32 tensor, as those for queries, keys and values do."""
    layers = [layer for child in parent.children() for layer in _readers(child)]
    widths = Counter(layer.in_features for layer in layers)
    return [layer for layer in layers if widths[layer.in_features] > 1 and layer.in_features >= _MIN_SHARED_WIDTH]


def _readers(module: Any) -> list[Any]:
    adapted = _is_plain_lora(module)
    layers = [module.base_layer, *module.lora_A.values()] if adapted else [module]
    # Between 16-bit layers the activations are in 16 bits already.
    return layers if all(linear_kind(x) == "dense" and x.weight.dtype is torch.float32 for x in layers) else []


def shared_cast(tensor: Any, dtype: torch.dtype) -> Any:
    """`tensor` as autocast would cast it for a product, but converted and stored once for consecutive layers.

    Each layer still has its own way back to `tensor`, so their gradients add up in fp32, in stock's order.
    """
    # A leaf may live on, and be changed through `.data` without a new version.
    if type(tensor) is not torch.Tensor or tensor.dtype is not torch.float32 or tensor.grad_fn is None:
        return tensor
    if not _is_autocast_to(dtype, tensor) or is_transformed_or_traced():
        return tensor
    for source, version, values in _last[:]:
        if source() is tensor and version == tensor._version and values.dtype is dtype:
            _report(tensor, 1)
            return with_values(tensor, values)
    result = tensor.to(dtype)
    _last[:] = [(weakref.ref(tensor, lambda _: _last.clear()), tensor._version, result.detach())]
    return result


def _is_autocast_to(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    # The flags are several times quicker to read than the device.
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is dtype


def _report(tensor: torch.Tensor, casts: int) -> None:
    for listener in () if torch.compiler.is_compiling() else _listeners:
        listener(tensor, casts)
