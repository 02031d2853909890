"""A picklable callable that stands in for one method of one module."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn

from autoprec._compat.patches import check_listed
from autoprec._compat.pickles import Pickled, reduced


def class_forward(module: nn.Module) -> Any:
    """The `forward` of the module's class. A TorchScript module's class has none to show, and gets `nn.Module`'s."""
    return nn.Module.forward if isinstance(module, torch.jit.ScriptModule) else type(module).forward


def home_of(function: Any) -> str:
    """The file that has the function's code. `functools.wraps` does not hide that."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def forward_slot(module: nn.Module) -> str:
    """The attribute to wrap so as to see every call of `module`.

    Under `device_map`, accelerate's hook brings the weights to the device and then calls `_old_forward`.
    That is the better place, unless another library has since put its own `forward` in front of the hook.
    """
    hooked = "_old_forward" in vars(module) and isinstance(vars(module).get("forward"), functools.partial)
    return "_old_forward" if hooked else "forward"


class Wrapper(Pickled):
    """Installs itself on `module` and chains to what was there.

    Hooks that enter and leave autocast break torch.compile and leak on Ctrl-C, a closure breaks pickle
    and deepcopy, and a swapped class is shadowed by the instance `forward` that other libraries set.
    """

    # Whether it may stand in for a method of the user's own, which no table of patches can name.
    takes_any_method = False

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        if not self.takes_any_method:
            check_listed(method)
        self.module = module
        self.method = method
        self.slot = forward_slot(module) if method == "forward" else method
        scripted = self.slot == "forward" and isinstance(module, torch.jit.ScriptModule)
        self.inner = getattr(module, "forward", None) if scripted else vars(module).get(self.slot)
        vars(module)[self.slot] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_inner(*args, **kwargs)

    def call_inner(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call what the method was before this wrapper."""
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    @property
    def is_reached(self) -> bool:
        """Whether every call of the method still comes here, past none but autoprec's own wrappers."""
        outer = vars(self.module).get(self.slot)
        while outer is not self and isinstance(outer, Wrapper):
            outer = outer.inner
        return outer is self and (self.method != "forward" or self.slot == forward_slot(self.module))

    def remove(self) -> None:
        """Take this wrapper off, unless another library has wrapped it since."""
        outer = vars(self.module).get(self.slot)
        if outer is not self:
            while isinstance(outer, Wrapper) and outer.inner is not self:
                outer = outer.inner
            if isinstance(outer, Wrapper):
                outer.inner = self.inner
            return
        if self.inner is None:
            del vars(self.module)[self.slot]
        else:
            vars(self.module)[self.slot] = self.inner

    def reduced_to(self, kind: type[Wrapper], **state: Any) -> Any:
        """For the `__reduce__` of a wrapper that belongs to a run: a copy of the model gets a `kind` in its place."""
        chain = {key: vars(self)[key] for key in ("module", "method", "slot", "inner")}
        return reduced(kind, {**chain, **state})

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.remove()

    @property
    def __wrapped__(self) -> Any:
        return self.inner or getattr(type(self.module), self.method).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        # Trainer and `generate` read the signature to decide which arguments to pass.
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> Any:
        # torch.export reads the file and line of a model's `forward`.
        return inspect.unwrap(self.__wrapped__).__code__

    @property
    def __name__(self) -> str:
        return self.method


def has_own_forward(module: nn.Module) -> bool:
    """Whether calling `module` still ends in its class's forward."""
    if "forward" not in module.__dict__:
        return True
    forward = vars(module).get(forward_slot(module))
    while isinstance(forward, Wrapper):
        forward = forward.inner
    return forward is None or getattr(forward, "__func__", None) is class_forward(module)


def has_wrappers(module: nn.Module) -> bool:
    return any(isinstance(value, Wrapper) for value in vars(module).values())


def without_wrappers(fields: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes as they would be without autoprec."""
    plain = {}
    for name, value in fields.items():
        is_wrapper = isinstance(value, Wrapper)
        while isinstance(value, Wrapper):
            value = value.inner if value.slot == name else None
        if not (is_wrapper and value is None):
            plain[name] = value
    return plain
