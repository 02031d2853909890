"""`Pass`: one batch that can be run again, until the call of `backward` that it belongs to returns.

After that the script has had control, and may have changed gradients, weights or adapters in ways that no replay could
follow. So a pass is checked, and if need be recovered, before then.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

import torch

from autoprec.errors import AutoPrecError
from autoprec.precision.gradients import on_host
from autoprec.precision.profiling.probe import Batch
from autoprec.precision.tuning.context import Context, Reading


class Pass:
    """Of a closure, which it runs itself, or of a record of code that the user has run."""

    def __init__(
        self, context: Context, batch: Batch, is_first: bool, is_record: bool, by_itself: bool = False
    ) -> None:
        """`is_first` if no pass of the step came before. For `by_itself`, see `Session.forward`."""
        self.context, self.batch, self.is_record, self.by_itself = context, batch, is_record, by_itself
        self.loss = torch.zeros(())
        # The factor between the batch's loss and what was differentiated, such as 1 / accumulation steps.
        self.weight: torch.Tensor | float = 1.0
        self.replayed = self.dropped = False
        # Whether it has no loss to speak of, and still finite gradients, as when all its labels are masked.
        self.is_empty = False
        # Whether DDP has averaged its gradients.
        self.is_synced = False
        # A record brings the state and the random numbers of each of its calls with it.
        snapshots = context.prober.snapshots
        self._restores = [] if is_record else [snapshots.randomness(), snapshots.state()]
        # The gradients from before, with which a replay starts. Unless every batch has them, they wait on the host.
        earlier = () if is_first and context.gradients.are_zero() else context.gradients.copies()
        self._earlier = list(earlier) if by_itself else on_host(earlier)

    @property
    def losses(self) -> list[torch.Tensor]:
        """What it adds to the step's loss, if anything."""
        return [] if self.dropped or self.is_empty else [self._weighted(self.loss)]

    def run(self, cure: Callable[[torch.Tensor | Exception], bool]) -> torch.Tensor:
        """Run a closure forward, and return its loss for the front end to differentiate.

        `cure` sees an exception, or a loss without a graph, and says whether running again will now go better.
        """
        try:
            loss = self._forward()
            again = not loss.requires_grad and cure(loss)
        except Exception as error:
            if not (again := cure(error)):
                raise
        if again:
            self.restore()
            loss = self._forward()
        loss, scale = differentiable(loss), self.context.scale
        loss.register_hook(lambda seed: setattr(self, "weight", seed / scale.get_scale()))
        return loss

    def take(self, loss: torch.Tensor) -> None:
        """Before the backward pass of `loss`. Copied, since CUDA graphs overwrite their outputs."""
        self.loss = loss.detach().float().clone()
        if self.is_record or self.by_itself:
            self._earlier += self.context.gradients.track_other_leaves(loss)

    def restore(self) -> None:
        """Put the models' state and the random generators back to where the pass began."""
        for restore in self._restores:
            restore()

    def rewind(self) -> None:
        """And the gradients too."""
        self.replayed = True
        self.restore()
        self.context.gradients.clear()
        self.context.gradients.give_back(self._earlier, copy=True)

    def keeping_state(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds replays. That of a closure replaces the real pass. That of a record leaves the state alone."""
        return self.context.prober.snapshots.undone() if self.is_record else contextlib.nullcontext()

    def rerun(self) -> None:
        """Run it again, under the plan and the loss scale as they are now."""
        context = self.context
        self.rewind()
        # A record may not go through DDP at all.
        with context.models.backend.replaying(), context.models.no_autocast(), torch.enable_grad():
            # The gradient of a weight that an earlier pass has cast would reach FSDP after its reduction.
            torch.clear_autocast_cache()
            if not self.dropped and (loss := self._forward()).requires_grad:
                context.scaled(self._weighted(loss)).backward(retain_graph=self.batch.shares_graph)
        context.gradients.rescale(context.scale.get_scale())
        self.synchronize()

    def synchronize(self) -> None:
        """After a pass that DDP has not seen."""
        if self.is_synced:
            self.context.models.backend.average(dataclasses.replace(self.context.ranks, together=True))

    def replay(self) -> Reading:
        self.rerun()
        return self.context.read(self.losses)

    def _forward(self) -> torch.Tensor:
        self.take(loss := checked_loss(self.batch.run()))
        return loss

    def _weighted(self, loss: torch.Tensor) -> torch.Tensor:
        return (loss * self.weight).sum()


def checked_loss(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or not loss.is_floating_point():
        raise AutoPrecError(
            f"the loss must be a floating-point tensor, not {type(loss).__name__}. "
            "A transformers model gives one as `.loss` when its batch has labels."
        )
    return loss.float()


def differentiable(loss: torch.Tensor) -> torch.Tensor:
    """A copy with an autograd node of its own. The front end may divide it in place."""
    return loss.clone() if loss.requires_grad else loss.clone().requires_grad_().clone()
