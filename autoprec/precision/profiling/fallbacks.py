"""Finding a way in which an fp32 pass can run: within memory, and past kernels that have no fp32 form."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn

from autoprec.core.memory import is_out_of_memory
from autoprec.core.own_errors import raise_if_own
from autoprec.core.ranks import Ranks
from autoprec.core.tensors import HALVES
from autoprec.precision.profiling.half_only import HalfOnlyModules
from autoprec.precision.profiling.tracker import Tracker, repeated_blocks
from autoprec.precision.regions.models import Models, Role
from autoprec.precision.snapshots.snapshot import Snapshots

T = TypeVar("T")


@dataclasses.dataclass
class MemoryMode:
    """How one attempt at a pass saves memory.

    Never by slicing the batch: a closure cannot be sliced, and the rows of some batches belong together, as DPO's do.
    """

    # These blocks keep no activations, and run again in the backward pass.
    recomputed: set[nn.Module]
    # Whether the other activations wait on the host.
    offload: bool
    # The module in which the attempt raised.
    raised_in: str | None = None

    @contextlib.contextmanager
    def running(self, models: Models, tracker: Tracker) -> Iterator[None]:
        """Surrounds the forward and the backward pass."""
        saving = torch.autograd.graph.save_on_cpu() if self.offload else contextlib.nullcontext()
        try:
            with tracker.tracking(models, self.recomputed), saving:
                yield
        except Exception as error:
            self.raised_in = tracker.raised[1] if tracker.raised and tracker.raised[0] == id(error) else None
            raise


@dataclasses.dataclass
class Fallbacks:
    """What earlier fp32 passes of a run have needed, so that the next does not fail in the same way first."""

    half_only: HalfOnlyModules = dataclasses.field(default_factory=HalfOnlyModules)
    offload: bool = False
    may_recompute: bool = True


@dataclasses.dataclass(frozen=True)
class FallbackRunner:
    models: Models
    snapshots: Snapshots
    ranks: Ranks
    fallbacks: Fallbacks

    def run(self, attempt: Callable[[MemoryMode], T]) -> T:
        """The result of the first `attempt` that works. One that fails must fail on every rank."""
        known = dict(self.fallbacks.half_only.classes)
        try:
            return self._run(attempt)
        except BaseException:
            # So those modules failed for another reason than their dtype.
            self.fallbacks.half_only.classes = known
            raise

    def _run(self, attempt: Callable[[MemoryMode], T]) -> T:
        # fp32 activations are twice the run's own. Over a frozen base they would set the run's peak.
        has_small_weights = any(
            w.dtype in HALVES or not w.is_floating_point() for w in self.models.every_weight().values()
        )
        offload, may_recompute, has_raised, errors = self.fallbacks.offload, self.fallbacks.may_recompute, False, []
        while True:
            recompute = may_recompute and (has_small_weights or offload)
            blocks = repeated_blocks(self.models) if recompute else set()
            memory = MemoryMode(set(filter(self.snapshots.is_repeatable, blocks)), offload)
            try:
                result = attempt(memory)
            except Exception as error:
                raise_if_own(error)
                if not self.models.backend.can_abandon_a_pass or (offload and is_out_of_memory(error)):
                    raise
                if is_out_of_memory(error):
                    offload = may_recompute = True
                elif recompute or not has_raised:
                    # Before a module is blamed, chance is ruled out, and code that cannot run under a checkpoint.
                    may_recompute, has_raised = not recompute, True
                else:
                    errors.append(error)
                    may_recompute = True
                    if not self._admit_half_only(memory):
                        break
                # These frames hold the failed pass's tensors.
                traceback.clear_frames(error.__traceback__)
            else:
                # This pass may have been the first to show that a block does not give the same result twice.
                faithful = all(map(self.snapshots.is_repeatable, memory.recomputed))
                if not recompute or all(self.ranks.gather(faithful)):
                    self.fallbacks.offload, self.fallbacks.may_recompute = offload, may_recompute
                    return result
        raise errors[0]

    def _admit_half_only(self, memory: MemoryMode) -> bool:
        names = [name for name in self.ranks.gather(memory.raised_in) if name is not None]
        modules = {self.models.modules[name] for name in names}
        # With a whole model in 16 bits, nothing would be verified.
        return modules.isdisjoint(self.models.having(Role.TRAINED)) and self.fallbacks.half_only.admit(modules)
