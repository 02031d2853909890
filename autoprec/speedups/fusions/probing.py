"""Finding out what a module computes, by running a copy of it on a few made-up numbers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from autoprec._compat.torch_private import (
    TorchDispatchMode,
    function_modes,
    has_hooks,
    is_batch_of_gradients,
    is_transformed,
    node_being_recomputed,
    nodes_made,
    set_function_modes,
    without_autocast,
    without_dispatch_modes,
)
from autoprec.core.wrapper import class_forward, home_of

_TORCH = (torch, torch.Tensor, nn, F)
_PLAIN = (type(None), int, float, str)
_MOST_KNOWN = 1024


def by_settings(probe: Callable[[nn.Module], Any]) -> Callable[[nn.Module], Any]:
    """Probe once for modules that are alike, and only those whose code does nothing but call torch and its layers.

    Asking again is cheap, so each call does, in case the user's code has changed the module.
    """
    known: dict[Any, Any] = {}

    @functools.wraps(probe)
    def find(module: nn.Module) -> Any:
        leaves = [
            one is not None and not (one._modules or one._parameters) and _settings(one)
            for one in module._modules.values()
        ]
        key = _settings(module), *module._modules, *leaves
        if key not in known:
            if len(known) > _MOST_KNOWN:
                known.clear()
            known[key] = None
            # It may take other arguments, or need a GPU.
            with contextlib.suppress(Exception), undisturbed():
                known[key] = probe(module) if only_computes(module, class_forward(module)) else None
        return known[key]

    return find


def only_computes(module: nn.Module, function: Any) -> bool:
    """Whether `function`, a method of `module`, names nothing but torch and the module's layers and settings."""
    if type(function) is not types.FunctionType or function.__code__.co_freevars:
        return False
    return all(_is_harmless(module, name, function.__globals__) for name in function.__code__.co_names)


def operations_of(module: nn.Module, inputs: torch.Tensor, **members: Any) -> tuple[Any, list[tuple[str, Any]]]:
    """The result of a copy of `module` that has these `members`, and its operations with their keywords.

    There is neither if they differ between training and evaluation, or if the call sets an attribute.
    """
    # It must reach none of the real layers or weights, as a `Sequential` would by iterating.
    members |= {"_modules": {name: members[name] for name in module._modules}, "_parameters": {}}
    found = []
    for training in (True, False):
        copy = object.__new__(type(module))
        vars(copy).update(vars(module), training=training, **members)
        before = dict(vars(copy))
        with _Operations() as operations:
            result = class_forward(module)(copy, inputs)
        if any(value is not before.get(name, copy) for name, value in vars(copy).items()):
            return None, []
        found.append(operations.seen)
    return (result, found[0]) if found[0] == found[1] else (None, [])


def has_had_hooks(region: Any, modules: Iterable[nn.Module]) -> bool:
    """Whether anyone has had hooks on these. A checkpoint must repeat a pass as it was, before they came too."""
    if region.hooked_at is None and not has_hooks(modules):
        return False
    if (repeated := node_being_recomputed()) is not None:
        return region.hooked_at is not None and repeated >= region.hooked_at
    # A copy of the model may be in a process that has made fewer nodes.
    region.hooked_at = nodes_made() if region.hooked_at is None else min(region.hooked_at, nodes_made())
    return True


def is_unpatched(function: Any, homes: tuple[str, ...]) -> bool:
    """Whether `function`, and all that it may call by name, is from files whose names start with one of `homes`."""
    found = [function]
    for one in found:
        if not home_of(one).startswith(homes):
            return False
        named = (*map(one.__globals__.get, one.__code__.co_names), *(c.cell_contents for c in one.__closure__ or ()))
        found += [other for other in named if callable(other) and not (isinstance(other, type) or other in found)]
    return True


def names_read(module: Any) -> tuple[str, ...]:
    """All names in the module's `forward`, and in the methods that it may call."""
    return _names_in(class_forward(module), module.__class__)


@functools.lru_cache(maxsize=_MOST_KNOWN)
def _names_in(function: Any, cls: Any) -> tuple[str, ...]:
    names = list(getattr(getattr(function, "__code__", None), "co_names", ()))
    for name in names:
        if inspect.isfunction(method := getattr(cls, name, None)) and not hasattr(nn.Module, name):
            names += [one for one in method.__code__.co_names if one not in names]
    return tuple(names)


def needs_plain_backward(gradient: torch.Tensor) -> bool:
    """Whether a graph is being built for a second derivative, or `gradient` stands for a batch of them."""
    return torch.is_grad_enabled() or is_batch_of_gradients(gradient) or is_transformed()


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append((func.overloadpacket.__name__, kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """No mode of a pass that is under way sees these operations, or changes them. They use up no random numbers."""
    modes = function_modes()
    set_function_modes([])
    try:
        with (
            without_dispatch_modes(),
            without_autocast(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
        ):
            yield
    finally:
        set_function_modes(modes)


def _settings(module: Any) -> tuple[Any, ...]:
    """All that its code can read and that a probe's result depends on."""
    fields = vars(module)
    read = [_setting(fields[name]) if name in fields else None for name in names_read(module)]
    return type(module), class_forward(module), *read, *module._parameters, *module._buffers


def _setting(value: Any) -> Any:
    if isinstance(value, _PLAIN) or inspect.isroutine(value):
        return value
    if isinstance(value, functools.partial):
        return _setting((value.func, value.args, *value.keywords.items()))
    return tuple(map(_setting, value)) if isinstance(value, tuple) else type(value)


def _is_harmless(module: nn.Module, name: str, variables: dict[str, Any]) -> bool:
    """Whether this name is that of a layer, a setting, a method that only computes, or something of torch's."""
    if name in variables:
        # It may be meant as an attribute: transformers has a global `silu` beside `nn.functional.silu`.
        value = variables[name]
        home = value.__name__ if inspect.ismodule(value) else str(getattr(value, "__module__", ""))
        is_torchs = any(value is one or hasattr(one, name) for one in _TORCH)
        return is_torchs and home.partition(".")[0] in ("torch", "transformers")
    if name in module._modules or name in module._parameters:
        return True
    if name in vars(module):
        value = getattr(vars(module)[name], "func", vars(module)[name])
        is_torchs = inspect.isroutine(value) and str(value.__module__).partition(".")[0] == "torch"
        values = value if isinstance(value, tuple) else (value,)
        return is_torchs or all(isinstance(one, _PLAIN) for one in values)
    if not hasattr(nn.Module, name) and hasattr(type(module), name):
        return only_computes(module, getattr(type(module), name))
    return any(hasattr(one, name) for one in _TORCH)
