"""`Status`: what a front end may read of its session."""

from __future__ import annotations

import dataclasses

import torch
from torch import nn

from autoprec.core.progress import Outcome, Progress, Tally
from autoprec.precision.tuning.context import Context
from autoprec.session.step import Step


@dataclasses.dataclass
class Status:
    """Only the session changes it."""

    _context: Context
    _step: Step
    # Of the steps that this session has made, and of the last of them.
    tally: Tally = dataclasses.field(default_factory=Tally)
    outcome: Outcome | None = None

    @property
    def progress(self) -> Progress:
        return self._context.progress

    @property
    def in_force(self) -> bool:
        return self._context.models.in_force

    @property
    def in_pass(self) -> bool:
        return self._context.models.in_pass

    @property
    def is_searching(self) -> bool:
        """Whether the run is looking for auxiliary models."""
        return self._context.models.is_searching

    @property
    def scales_loss(self) -> bool:
        return self._context.scale.scaling

    @property
    def has_passes(self) -> bool:
        """Whether a loss has been differentiated for the step under way."""
        return self._step.has_passes

    @property
    def has_gradients(self) -> bool:
        return self._context.gradients.exist

    @property
    def loss_was_a_closures(self) -> bool:
        """Whether the last loss came through `forward`, with no other terms."""
        return self._step.is_of_closures

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._context.gradients.optimizers)

    @property
    def models(self) -> list[nn.Module]:
        """Those that were handed over. The one that the plan is about comes first."""
        return self._context.models.all

    @property
    def auxiliary_models(self) -> list[nn.Module]:
        return [one.root for one in self._context.models.auxiliaries]

    def has(self, part: object) -> bool:
        """Whether `part` is one of the run's modules or weights."""
        return part in self._context.models.names if isinstance(part, nn.Module) else self._context.gradients.has(part)
