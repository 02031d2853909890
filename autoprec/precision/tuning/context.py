"""`Context`: the long-lived parts of a session, which each step and each call works with."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from autoprec.core.config import AutoPrecConfig
from autoprec.core.journal import Journal
from autoprec.core.plan.plan import Plan
from autoprec.core.progress import Progress
from autoprec.core.ranks import Ranks
from autoprec.precision.gradients import Gradients
from autoprec.precision.planning.loss_scale import LossScale
from autoprec.precision.profiling.probe import Prober
from autoprec.precision.regions.models import Models
from autoprec.precision.tuning.tuner import Tuner


@dataclasses.dataclass(frozen=True)
class Reading:
    """What one host sync tells about some backward passes, as the mean over the ranks."""

    # The sum of their losses, and their number.
    loss: float
    passes: float
    overflowed: bool
    # The size of the gradients. It is read only while the loss scale is pushed down.
    size: float | None
    figures: list[float]

    @property
    def loss_is_finite(self) -> bool:
        return math.isfinite(self.loss)

    @property
    def failed(self) -> bool:
        return self.overflowed or not self.loss_is_finite


@dataclasses.dataclass(frozen=True)
class Context:
    config: AutoPrecConfig
    journal: Journal
    prober: Prober
    tuner: Tuner
    scale: LossScale

    @property
    def models(self) -> Models:
        return self.prober.models

    @property
    def gradients(self) -> Gradients:
        return self.prober.gradients

    @property
    def progress(self) -> Progress:
        return self.tuner.progress

    @property
    def ranks(self) -> Ranks:
        return self.prober.ranks

    @property
    def conditions(self) -> object:
        """All that a pass's gradients depend on, apart from its batch and the weights."""
        return self.tuner.policies, self.models.precision.fusions, self.scale.get_scale()

    def alone(self) -> Context:
        """For work that the other ranks need not be doing. It may widen this rank's plan, until the next `read`
        that all make together, and must leave the loss scale as it found it."""
        if self.ranks.size == 1 or self.models.backend.calls_need_all_ranks:
            return self
        ranks = dataclasses.replace(self.ranks, together=False)
        return dataclasses.replace(self, prober=dataclasses.replace(self.prober, ranks=ranks))

    def adopt_alone(self, plan: Plan) -> None:
        """Put in force what this rank has found by itself, also under FSDP. The next common `read` tells the others."""
        ranks = dataclasses.replace(self.ranks, together=False) if self.ranks.size > 1 else self.ranks
        self.tuner.adopt(dataclasses.replace(self.prober, ranks=ranks), plan)

    def for_batch(self) -> Context:
        """Under DDP's `no_sync`, ranks may run different numbers of batches."""
        return self.alone() if self.models.backend.ranks_may_differ else self

    def from_replicas(self, value: Any) -> list[Any]:
        """`value` from each rank that holds the same weights as this one. They must all store and round them alike."""
        return self.ranks.gather(value) if self.models.backend.replicates else [value]

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """`loss`, ready for a backward pass. Gradients that are already there get the same factor."""
        factor = self.scale.get_scale()
        self.gradients.rescale(factor)
        return loss.float() * factor if self.scale.scaling else loss

    def read(self, losses: Sequence[torch.Tensor], figures: Sequence[float] = (), again: bool = False) -> Reading:
        """Unscale and check the gradients, in one host sync. `figures` are the host's, and come back as means."""
        ranks, flags = self.ranks, self.gradients.unscale(again)
        # Ranks may hold different numbers of flags and losses.
        found, loss = (_total(values, ranks.device) for values in (flags, losses))
        has_size = ranks.together and self.scale.is_pushed_down and not self.models.backend.has_engine
        sizes = [self.gradients.size(ranks.device)] if has_size else []
        own = [self.tuner.diverged, len(losses), *figures]
        shared = [found.new_full((), value) for value in own] if ranks.size > 1 else []
        overflows, total, *values = ranks.mean([found, loss, *sizes, *shared])
        diverged, passes, *means = values[len(sizes) :] if shared else own
        if shared and diverged:
            self.tuner.join(self.prober)
        return Reading(total, passes, overflows > 0, values[0] if sizes else None, means)


def _total(values: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    return sum((value.to(device) for value in values), torch.zeros((), device=device))
