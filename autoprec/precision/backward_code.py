"""`BackwardCode`: whether the user has code in the backward pass, to which a loss scale would show."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import custom_function_of, has_backward_hooks, on_custom_functions

# Their functions are linear in the gradient, and keep it to themselves. The last two are flash-attn's.
_LIBRARIES = {"torch", "autoprec", "transformers", "trl", "peft", "bitsandbytes", "flash_attn", "flash"}
# torch makes the function of a custom operator, and puts this before the operator's namespace.
_OPERATOR = "GeneratedBackwardFor_"

_register_hook, _retain_grad = torch.Tensor.register_hook, torch.Tensor.retain_grad
# How often such code has been met in this process.
_sightings = 0


class BackwardCode:
    """A graph does not tell which of its tensors have hooks, and walking it is slow. So they are seen being added."""

    def __init__(self) -> None:
        self._earlier = _sightings

    def detect(self) -> contextlib.ExitStack:
        """Until the result is closed."""
        self._earlier, patches = _sightings, contextlib.ExitStack()
        patches.enter_context(patched(torch.Tensor, "register_hook", _noting_hook))
        patches.enter_context(patched(torch.Tensor, "retain_grad", _noting_retention))
        patches.enter_context(on_custom_functions(_note_function))
        return patches

    def exists(self, modules: Iterable[nn.Module]) -> bool:
        return _sightings > self._earlier or has_backward_hooks(modules)


def _note(is_users: bool) -> None:
    global _sightings
    _sightings += is_users


@functools.wraps(_register_hook)
def _noting_hook(self: torch.Tensor, hook: Any) -> Any:
    home = str(getattr(getattr(hook, "func", hook), "__module__", None))
    _note(not home.startswith(("autoprec.", "torch.distributed.")))
    return _register_hook(self, hook)


@functools.wraps(_retain_grad)
def _noting_retention(self: torch.Tensor) -> None:
    _note(True)
    _retain_grad(self)


def _note_function(node: Any) -> None:
    _note(_is_users(custom_function_of(node)))


@functools.lru_cache(maxsize=256)
def _is_users(function: type | None) -> bool:
    if function is None:
        return False
    name, home = function.__name__, function.__module__.partition(".")[0]
    home = name.removeprefix(_OPERATOR).partition("_")[0] if name.startswith(_OPERATOR) else home
    # That one calls a module's hooks.
    return home not in _LIBRARIES or name == "BackwardHookFunction"
