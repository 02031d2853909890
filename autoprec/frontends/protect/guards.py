"""The ways into a protected model: its own call, `generate`, and the parts that its other methods call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import nn

from autoprec.core.guard import CallGuard, GuardedCall
from autoprec.core.trees import outer_modules
from autoprec.core.wrapper import Wrapper
from autoprec.weights import fp32_copies


class Protector(Protocol):
    model: nn.Module

    def handle(self, call: GuardedCall) -> Any: ...

    def note_tracing(self, guard: CallGuard) -> None: ...

    def follow(self) -> None: ...


class _Attached(Wrapper):
    """Belongs to the model, so a copy of the model is protected too."""

    protector: Protector | None = None

    def __reduce__(self) -> Any:
        return self.reduced_to(type(self), protector=self.protector)

    def remove(self) -> None:
        # One that another library has since wrapped stays, and passes calls through.
        self.protector = None
        super().remove()


class ProtectedGuard(_Attached, CallGuard):
    """The guard on one way into a protected model."""

    def handler(self, call: GuardedCall) -> Any:
        return self.protector.handle(call) if self.protector else call.run()

    def __init__(self, module: nn.Module, method: str | None = None) -> None:
        super().__init__(module, self.handler, method)

    def note_tracing(self) -> None:
        if self.protector is not None and self.module is self.protector.model:
            self.protector.note_tracing(self)


class MoveHook(_Attached):
    """Sees `to`, `half` and `cuda`, since a compiled or exported call that follows them may pass no guard."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.call_inner(*args, **kwargs)
        if self.protector is not None:
            self.protector.follow()
        return result


class CpuNorm(_Attached):
    """A traced graph runs without rehearsal, and a CPU's own norms refuse an fp32 input with 16-bit weights."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mixed = torch.compiler.is_compiling() and args and args[0].is_cpu and args[0].dtype is torch.float32
        swapped = fp32_copies.expose_in_fp32([(self.module, "weight"), (self.module, "bias")]) if mixed else []
        try:
            return self.call_inner(*args, **kwargs)
        finally:
            fp32_copies.swap_back(swapped)


def put_guards_on(model: nn.Module, protector: Protector, present: Sequence[Wrapper]) -> list[Any]:
    """The wrappers that `model` needs beyond those that are `present`, put in place."""
    taken = {(one.module, one.method.removeprefix("_compiled")) for one in present if not isinstance(one, CpuNorm)}
    norms = (module for module in model.modules() if isinstance(module, nn.LayerNorm | nn.GroupNorm))
    made: list[Any] = [] if present else [CpuNorm(module, "_call_impl") for module in norms]
    for module in dict.fromkeys([model, *outer_modules(model)]):
        if (module, "_call_impl") not in taken:
            made.append(ProtectedGuard(module))
        if hasattr(type(module), "generate") and (module, "generate") not in taken:
            made.append(ProtectedGuard(module, "generate"))
    if (protector.model, "_apply") not in taken:
        made.append(MoveHook(protector.model, "_apply"))
    for wrapper in made:
        wrapper.protector = protector
    return made
