"""`AuxiliaryGuard`: the place where outside code calls an auxiliary model, and where its outputs are read."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_private import in_backward
from autoprec.backends.shards import local
from autoprec.core.code import autocast_dtype
from autoprec.core.guard import CallGuard, GuardedCall, Handler, inside, this_thread
from autoprec.core.tensors import cast, floats
from autoprec.core.trees import is_entry_point, unwrap
from autoprec.core.wrapper import Wrapper
from autoprec.precision.regions.auxiliary import AuxiliaryModel, CopiedGuard
from autoprec.precision.regions.resolver import RunPrecision
from autoprec.precision.snapshots.snapshot import Snapshots


class GuardedModel(AuxiliaryModel):
    """An auxiliary model with its guards, by module and method."""

    def __init__(self, root: nn.Module, prefix: str, run: RunPrecision, prepared: bool) -> None:
        super().__init__(root, prefix, run, prepared)
        self.guards: dict[tuple[nn.Module, str | None], AuxiliaryGuard] = {}
        # Says whether the method in which the model was found, and which needs fp32, is still running.
        self.in_wide_method: Callable[[], bool] | None = None
        self.snapshots = Snapshots([root])

    def guard(self, handler: Handler, module: nn.Module, method: str | None = None) -> AuxiliaryGuard:
        guard = self.guards[module, method] = AuxiliaryGuard(self, module, handler, method)
        return guard

    def remove_guards(self) -> None:
        while self.guards:
            self.guards.popitem()[1].remove()

    def guarded_modules(self) -> list[nn.Module]:
        return [module for module, method in self.guards if method is None]

    def has_wide_caller(self) -> bool:
        if self.in_wide_method is not None and not self.in_wide_method():
            self.in_wide_method = None
        return self.in_wide_method is not None


class AuxiliaryGuard(CallGuard):
    """On one module of an auxiliary model, or with `method` on that method."""

    breaks_graph, takes_any_method = False, True

    def __init__(self, model: GuardedModel, module: nn.Module, handler: Handler, method: str | None) -> None:
        super().__init__(module, handler, method)
        self.model = model
        self.name, self._output_cast, self._code = model.entry_for(module, method)
        self.has_own_autocast = model.prepared and not method and is_entry_point(unwrap(module), model.root)
        # What its calls have shown so far.
        self.is_known = self.masks = self.changes_inputs = False
        self.checks, self.checked_at, self.failures = 0, -1, 0
        self._came_from_outside = False
        self._weights = self._kind_of_weights()

    def __reduce__(self) -> Any:
        model = self.model
        if not (model.widened and model.own_dtype) or self.is_method:
            return self.reduced_to(Wrapper)
        dtype = None if self._output_cast.wide or self.has_own_autocast else model.own_dtype
        return self.reduced_to(CopiedGuard, precision=model.precision, dtype=dtype)

    def is_called_from_outside(self) -> bool:
        # Checkpointing repeats a call in the backward pass, where nothing tells what it was made from.
        if not in_backward():
            self._came_from_outside = self.model.root not in this_thread.inside
        return self._came_from_outside and self.model.root not in this_thread.inside

    def has_moved(self) -> bool:
        """Whether the weights behind it have another dtype or device than when this was last asked."""
        before, self._weights = self._weights, self._kind_of_weights()
        return before != self._weights

    @property
    def is_wide_method(self) -> bool:
        return self._code is not None and self._code.wide

    @property
    def in_16_bits(self) -> bool:
        """Whether a call that is made now could overflow."""
        model = self.model
        widened = model.widened and model.prepared
        return bool(model.own_dtype or widened or self.has_own_autocast or autocast_dtype(model.device.type))

    def run(self, call: GuardedCall) -> Any:
        """The call itself, in the precision that is in force."""
        model, wide_caller = self.model, self.model.has_wide_caller()
        if self._code is not None:
            outputs = self._code.forward(call.run, model.device.type)
            outputs = model.leave(outputs, self._output_cast, rounds=self._code.wide)
        else:
            with inside(model.root), model.computing():
                outputs = call.run()
            outputs = model.leave(outputs, self._output_cast, rounds=not (wide_caller or self.has_own_autocast))
        if this_thread.peaks is not None and not in_backward():
            this_thread.peaks += self._peaks(outputs)
        return cast(outputs, torch.float32) if wide_caller else outputs

    def _kind_of_weights(self) -> tuple[torch.dtype, torch.device] | None:
        return next(((weight.dtype, weight.device) for weight in self.module.parameters()), None)

    def _peaks(self, outputs: Any) -> list[torch.Tensor]:
        """For each tensor, in one kernel, a value that is finite only if all of its own are."""
        tensors = [local(tensor.detach()) for tensor in floats(outputs)]
        if self.model.precision.is_reference and not self.masks:
            # What is lowest in fp32 too is a mask, and no overflow.
            self.masks = any(tensor.ndim and bool(tensor.min() < -1e38) for tensor in tensors)
        if self.masks:
            return [tensor.max() for tensor in tensors]
        # In fp32, or a profile would take this for the caller's own arithmetic in 16 bits.
        return [torch.linalg.vector_norm(tensor, math.inf, dtype=torch.float32) for tensor in tensors]
