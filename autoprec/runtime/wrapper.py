"""A picklable callable that stands in for one method of one module."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn


class Wrapper:
    """Installs itself on `module` and chains to what was there.

    Hooks that enter and leave autocast break torch.compile and leak on Ctrl-C, a closure breaks pickle
    and deepcopy, and a swapped class is shadowed by the instance `forward` that other libraries set.
    """

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self.module = module
        self.method = method
        # Under `device_map`, go inside accelerate's hook, which first brings the weights to the device.
        self.slot = "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method
        self.inner = vars(module).get(self.slot)
        vars(module)[self.slot] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_inner(*args, **kwargs)

    def call_inner(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    @property
    def is_outermost(self) -> bool:
        return vars(self.module).get(self.slot) is self

    def remove(self) -> None:
        """Take this wrapper off, unless something else has wrapped it since."""
        if not self.is_outermost:
            return
        if self.inner is None:
            del vars(self.module)[self.slot]
        else:
            vars(self.module)[self.slot] = self.inner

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
    def __name__(self) -> str:
        return self.method
