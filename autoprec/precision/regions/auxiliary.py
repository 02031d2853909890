"""`AuxiliaryModel`: a model that runs in the step without being trained, and the precision that is in force on it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from autoprec.core.code import Code, autocast_dtype
from autoprec.core.plan.names import EXIT, OTHER_MODEL
from autoprec.core.plan.policy import EVERYWHERE, FORMATS, Policy
from autoprec.core.tensors import DTYPES, HALVES, map_tensors
from autoprec.core.trees import device_of, half_dtype, named_modules, unwrap
from autoprec.core.wrapper import Wrapper
from autoprec.precision.regions import regions
from autoprec.precision.regions.resolver import RunPrecision


class OutputCast(nn.Module):
    """Rounds what a widened model returns to the dtype that its caller has always got.

    To a plan this is a module like any other, so it gets an entry, and stops rounding, if the values do not fit.
    """

    wide = False

    def forward(self, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
        rounds = dtype is not None and not self.wide and tensor.dtype in (torch.float32, *HALVES)
        return tensor.to(dtype) if rounds else tensor


class AuxiliaryModel:
    """Until the plan has an entry for it, nothing is put on it that could change its results.

    A `prepared` one always runs under autocast and returns fp32, as accelerate would have it.
    """

    def __init__(self, root: nn.Module, prefix: str, run: RunPrecision, prepared: bool) -> None:
        self.root, self.prefix, self.prepared = root, prefix, prepared
        self.device = device_of(root)
        # The dtype in which it computes without autocast, if that has 16 bits.
        self.own_dtype = half_dtype(root)
        # The format in which its caller runs it, where that need not be the run's.
        self._format: Policy | None = None
        self._called = False
        self.precision = self.under(run)
        # Whether it is called inside a pass that the run measures, and so is part of the run's profiles.
        self.in_step = False
        self.widened = False
        # The run's own model of which it is a frozen part, if any. That one's plan and regions cover it.
        self.host: nn.Module | None = None
        self.members = set(root.modules())
        # By their names inside the model: an output cast for each way in, and the code of each method that is one.
        self.parts: dict[str, OutputCast | Code] = {}
        self._names = {module: name for name, module in named_modules(root).items()}

    def __str__(self) -> str:
        return type(self.root).__name__

    def named(self) -> dict[str, nn.Module]:
        """Its modules and parts, by their names in a plan."""
        inside = {**named_modules(self.root), **self.parts}
        return {_joined(self.prefix, name): module for name, module in inside.items()}

    def entry_for(self, module: nn.Module, method: str | None) -> tuple[str, OutputCast, Code | None]:
        """For a module that is called from outside, or a method of one: its name inside the model and its parts."""
        name = _joined(self._names.get(unwrap(module), ""), f"{method}()" if method else "")
        output_cast: Any = self.parts.setdefault(_joined(name, EXIT), OutputCast())
        code: Any = self.parts.setdefault(name, Code()) if method else None
        return name, output_cast, code

    def has(self, name: str, within: str = "") -> bool:
        """Whether a plan's `name` is that of one of its modules, or with `within` of that one or one inside it."""
        start = _joined(self.prefix, within)
        return f"{name}.".startswith(f"{start}.") if start else not name.startswith((OTHER_MODEL, EVERYWHERE))

    @property
    def is_training(self) -> bool:
        return self.root.training

    def under(self, run: RunPrecision) -> RunPrecision:
        """The precision of a `run` as it holds for this model."""
        own = dataclasses.replace(run, device_type=self.device.type, fp32_outputs=run.fp32_outputs and self.prepared)
        return own if self._format is None else dataclasses.replace(own, fast=self._format, requested=None)

    def note_format(self, run: RunPrecision, own_autocast: bool) -> bool:
        """Learn from its first call in which format its caller runs it. True if that is not the `run`'s own.

        With `own_autocast` the call has come to a module that puts on the run's autocast by itself.
        """
        if self._called:
            return False
        self._called, ambient = True, autocast_dtype(self.device.type)
        if not own_autocast and ambient is not DTYPES[run.fast]:
            self._format = next((one for one in FORMATS if DTYPES[one] is (ambient or self.own_dtype)), None)
        return self._format is not None

    def note_move(self) -> None:
        """The script has cast or moved it, as a diffusion pipeline does with its VAE. Its next call is a first one."""
        self.device, self.own_dtype = device_of(self.root), half_dtype(self.root)
        self._format, self._called = None, False

    @property
    def is_left_in_fp32(self) -> bool:
        """Whether stock would make a call that comes now in fp32."""
        return not (self.own_dtype or self.prepared or autocast_dtype(self.device.type))

    def follow(self, policies: Mapping[nn.Module, Policy], precision: RunPrecision) -> None:
        """Take note of what has been put in force on its modules, and put it in force on its parts."""
        # The regions of a prepared one widen the modules whose weights are in the other 16-bit format.
        foreign = self.prepared and self.own_dtype not in (None, DTYPES[precision.fast])
        self.precision = precision
        self.widened = foreign or any(one in policies for one in (*self.members, *self.parts.values()))
        for part in self.parts.values():
            part.wide = part in policies

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Surrounds a call from outside. In a widened model, fp32 values meet 16-bit weights, which needs autocast."""
        if not self.widened:
            yield
        elif self.is_left_in_fp32:
            with regions.idle(self.root):
                yield
        else:
            regions.restore(self.root)
            with regions.conditions(self.precision), regions.autocast(self.precision, self.precision.fast):
                yield

    def leave(self, outputs: Any, output_cast: OutputCast, rounds: bool) -> Any:
        """`outputs` as the caller gets them. Under autocast, the caller can use any dtype."""
        rounds &= self.widened and self.host is None and not self.precision.is_reference
        dtype = self.own_dtype if rounds and not autocast_dtype(self.device.type) else None
        return map_tensors(lambda x: output_cast.forward(x, dtype) if x.ndim and x.is_floating_point() else x, outputs)


class CopiedGuard(Wrapper):
    """What a copy or a pickle of a widened model has where it is called. Its regions need autocast with no run too."""

    precision: RunPrecision
    # What it rounds its outputs to, outside autocast.
    dtype: torch.dtype | None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dtype = None if autocast_dtype(self.precision.device_type) else self.dtype
        with regions.conditions(self.precision), regions.autocast(self.precision, self.precision.fast):
            outputs = self.call_inner(*args, **kwargs)
        return map_tensors(lambda x: x.to(dtype) if dtype and x.ndim and x.dtype is torch.float32 else x, outputs)


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))
