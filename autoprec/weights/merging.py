"""Merging PEFT's adapters into 16-bit weights without losing them.

Rounding to nearest drops every change under half a step, which is much of an adapter. So PEFT merges into an fp32 copy
of one layer at a time, and the result is rounded stochastically.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch import nn

from autoprec._compat.patching import intercepted
from autoprec.core.tensors import HALVES
from autoprec.core.wrapper import Wrapper

Slot = tuple[nn.Module, str]

_CHUNK = 2**20
_METHODS = ("merge_and_unload", "merge_adapter")
_NOT_PLAIN = (
    "the adapter sits on quantized or sharded weights, so PEFT rounds the merged ones to nearest. That can lose much "
    "of the adapter, and unmerging does not restore them. Save the adapter, and run `autoprec merge FOLDER --out DIR`."
)
_NO_ROOM = (
    "the frozen weights are offloaded, or there is no host memory for a copy, so merge_adapter() rounds to nearest. "
    "Each merge and unmerge changes some of them for good. Where possible, use the adapter unmerged."
)
_patched_classes: list[type] = []
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def install(model: nn.Module) -> None:
    """Make `merge_and_unload()` and `merge_adapter()` keep the adapters of `model`, until `remove`."""
    for module in model.modules():
        if all(hasattr(type(module), name) for name in _METHODS) and not isinstance(module, tuple(_patched_classes)):
            for name in (name for name in _METHODS if name not in vars(module)):
                Merger(module, name)


def remove(model: nn.Module) -> None:
    for merger in [vars(module).get(name) for module in model.modules() for name in _METHODS]:
        if isinstance(merger, Merger):
            merger.remove()


@contextlib.contextmanager
def installed_on_class(tuner: type) -> Iterator[None]:
    """As `install`, for every model. Scripts often load the saved adapter again to merge it."""
    with contextlib.ExitStack() as stack:
        for name in _METHODS:
            stack.enter_context(intercepted(tuner, name, functools.partial(_merge_on_class, name)))
        _patched_classes.append(tuner)
        stack.callback(_patched_classes.remove, tuner)
        yield


class Merger(Wrapper):
    """Stands in for a method of PEFT's tuner that merges each layer."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _unbiased(self.module, self.method):
            return self.call_inner(*args, **kwargs)


class Unmerger(Wrapper):
    """Stands in for `unmerge` on a merged layer. Subtracting the adapter cannot undo the rounding, and a copy can."""

    copies: dict[Slot, torch.Tensor]

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self.call_inner(*args, **kwargs)
        for slot, copy in self.copies.items():
            getattr(*slot).data.copy_(copy)
        # DoRA unmerges for a moment while it merges a further adapter.
        if "merge" not in vars(self.module):
            self.remove()


def round_into(weight: torch.Tensor, exact: torch.Tensor) -> None:
    """Write the fp32 values `exact` into a 16-bit `weight`, each rounded up or down so that it is right on average."""
    weight, exact = torch.atleast_1d(weight.detach()), torch.atleast_1d(exact.detach())
    rows, generator = max(_CHUNK // weight[0].numel(), 1), torch.Generator(weight.device)
    for number, (old, new) in enumerate(zip(weight.split(rows), exact.split(rows), strict=True)):
        # The old bits are the same on every rank, and differ from layer to layer and from one merge to the next.
        generator.manual_seed(int(old.view(torch.int16).sum()) + number)
        nearest = new.to(old.dtype)
        # Adding 1 to a float's bits gives its neighbour further from zero.
        step = (new.abs() - nearest.float().abs()).sign().to(torch.int16)
        other = (nearest.view(torch.int16) + step).view(old.dtype)
        chance = (new - nearest.float()) / (other.float() - nearest.float())
        drawn = torch.rand(old.shape, generator=generator, device=old.device, dtype=torch.float32)
        # Adding a zero may have changed the sign of a zero.
        old.copy_(torch.where(new == old.float(), old, torch.where(drawn < chance, other, nearest)))


def _merge_on_class(method: str, stock: Callable[..., Any], tuner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with _unbiased(tuner, method):
        return stock(tuner, *args, **kwargs)


def _unbiased(tuner: nn.Module, method: str) -> contextlib.ExitStack:
    """Take over the `merge` of each layer, unless an outer call has."""
    every = [one for one in tuner.modules() if hasattr(type(one), "merge") and hasattr(one, "merged_adapters")]
    plain = [layer for layer in every if all(map(_is_plain, layer.parameters()))]
    layers = [layer for layer in plain if "merge" not in vars(layer)]
    copies = _copy_frozen_weights(layers) if method == "merge_adapter" else {}
    if (copies is None or plain != every) and tuner not in _warned:
        _warned.add(tuner)
        logging.getLogger("autoprec").warning(f"autoprec: {_NO_ROOM if copies is None else _NOT_PLAIN}")
    stack = contextlib.ExitStack()
    if copies is not None:
        for layer in layers:
            stack.enter_context(intercepted(layer, "merge", functools.partial(_merge, layer, copies)))
    return stack


def _merge(layer: Any, copies: dict[Any, torch.Tensor], stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    earlier = len(layer.merged_adapters)
    with _exposed_in_fp32(layer) as weights, contextlib.ExitStack() as stack:
        for device in {weight.device.type for weight in weights.values()}:
            stack.enter_context(torch.autocast(device, enabled=False))
        stock(*args, **kwargs)
        exact = {weight: getattr(*slot) for slot, weight in weights.items()}
    # PEFT has checked the fp32 values, which may still be too large for fp16.
    if kwargs.get("safe_merge") and not all(new.to(old.dtype).isfinite().all() for old, new in exact.items()):
        del layer.merged_adapters[earlier:]
        raise ValueError("the merged weights are too large for fp16. Load the model in bf16 or fp32.")
    for weight, values in exact.items():
        round_into(weight, values)
    own = {slot: copies[_key(weight)] for slot, weight in weights.items() if _key(weight) in copies}
    if own and layer.merged and not earlier:
        Unmerger(layer, "unmerge").copies = own


@contextlib.contextmanager
def _exposed_in_fp32(layer: nn.Module) -> Iterator[dict[Slot, nn.Parameter]]:
    """Puts fp32 copies in the place of the layer's 16-bit weights, and gives the originals."""
    weights = _halves(layer)
    try:
        for (module, name), weight in weights.items():
            module._parameters[name] = nn.Parameter(weight.detach().float(), requires_grad=False)
        yield weights
    finally:
        for (module, name), weight in weights.items():
            # PEFT leaves plain tensors on a MultiheadAttention that it has merged into.
            vars(module).pop(name, None)
            module._parameters[name] = weight


def _copy_frozen_weights(layers: list[Any]) -> dict[Any, torch.Tensor] | None:
    """In host memory, by `_key`. None if there is no room. A tied weight may have a copy from an earlier merge."""
    unmergers = [one for layer in layers if isinstance(one := vars(layer).get("unmerge"), Unmerger)]
    copies = {_key(getattr(*slot)): copy for one in unmergers for slot, copy in one.copies.items()}
    weights = {one for layer in layers if not layer.merged for one in _halves(layer.get_base_layer()).values()}
    frozen = [weight for weight in weights if not (weight.requires_grad or _key(weight) in copies)]
    # Each process on this machine makes its own.
    needed = sum(weight.nbytes for weight in frozen) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    is_offloaded = any(weight.is_meta for layer in layers for weight in layer.parameters())
    if is_offloaded or needed > psutil.virtual_memory().available / 2:
        return None
    return copies | {_key(weight): weight.detach().to("cpu", copy=True) for weight in frozen}


def _key(weight: torch.Tensor) -> tuple[int, torch.Size]:
    """PEFT 0.18 puts new parameters around a MultiheadAttention's tensors whenever it lists the modules."""
    return weight.data_ptr(), weight.shape


def _halves(layer: nn.Module) -> dict[Slot, nn.Parameter]:
    found = {(one, name): weight for one in layer.modules() for name, weight in one.named_parameters(recurse=False)}
    return {slot: weight for slot, weight in found.items() if weight.dtype in HALVES and not weight.is_meta}


def _is_plain(weight: torch.Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_floating_point()
