"""The observer of module calls: tells its listeners of each one in the process, just before it is made.

A listener may put a guard on the module, which that very call then goes through. torch's global hooks would come too
late for that. While nobody listens, torch's own `__call__` is in place.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import is_forced_eager

Listener = Callable[[nn.Module], None]

_listeners: list[Listener] = []
_lock = threading.RLock()
_patch = contextlib.ExitStack()
_torchs_call: Any = None
_compiled_calls = 0


def listen(listener: Listener) -> None:
    """Tell `listener` of each call until `stop`, ahead of the earlier listeners."""
    with _lock:
        _listeners[:] = [listener, *(one for one in _listeners if one != listener)]
        _refresh()


def stop(listener: Listener) -> None:
    with _lock:
        _listeners[:] = [one for one in _listeners if one != listener]
        _refresh()


def _refresh() -> None:
    global _torchs_call
    if not _listeners or _compiled_calls:
        _patch.close()
    elif nn.Module.__call__ is not _observed_call:
        _torchs_call = nn.Module.__call__
        _patch.enter_context(patched(nn.Module, "__call__", _observed_call))


def _observed_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _torchs_call(module, *args, **kwargs)
    # One listener may bring in another.
    told: list[Listener] = []
    while (listener := next((one for one in _listeners if one not in told), None)) is not None:
        told.append(listener)
        listener(module)
    is_compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    if not is_compiled or is_forced_eager():
        return _torchs_call(module, *args, **kwargs)
    # What torch.compile traced with the observer in place, it would compile again once that is gone.
    _count_compiled_call(1)
    try:
        return _torchs_call(module, *args, **kwargs)
    finally:
        _count_compiled_call(-1)


def _count_compiled_call(change: int) -> None:
    global _compiled_calls
    with _lock:
        _compiled_calls += change
        _refresh()
