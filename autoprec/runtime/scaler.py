"""A GradScaler that checks every step, unscales once, and keeps its scale above zero."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from autoprec.errors import AutoPrecError
from autoprec.planning.scale import MAX_SCALE, MIN_SCALE, STOCK_SCALE
from autoprec.runtime.ranks import Ranks
from autoprec.runtime.tensors import local


@dataclasses.dataclass
class _Round:
    """What is known about the gradients since the last backward pass."""

    checks: list[torch.Tensor] | None = None
    skip: bool | None = None
    stepped: set[int] = dataclasses.field(default_factory=set)
    closed: bool = False


class LossScaler(torch.amp.GradScaler):
    """Stands wherever torch's scaler does, and reads and writes its state.

    All optimizers are checked together and step or skip together: joint clipping would carry one's NaN
    into the others. The scale lives on the host, so the check is the only sync.
    """

    def __init__(self, ranks: Ranks, scaling: bool = True) -> None:
        super().__init__("cpu")
        self.ranks = ranks
        # False in a bf16 or fp32 run, which needs the check but no scale.
        self.scaling = scaling
        self.optimizers: list[torch.optim.Optimizer] = []
        # The models' parameters. One that no optimizer holds still counts when gradients are clipped.
        self.weights: list[torch.Tensor] = []
        # Called before the check of a step that nobody has checked yet, and after each step with its fate.
        self.before_step: Callable[[], object] = self.overflowed
        self.after_step: Callable[[bool], None] = lambda stepped: None
        self._value = STOCK_SCALE
        self._good_steps = 0
        # The factor that the present gradients carry, and the one that the last backward pass used.
        self._carried = self._used = 1.0
        self._round = _Round()

    def track(self, optimizer: Any) -> None:
        # accelerate's wrapper calls this scaler with the optimizer inside it.
        while hasattr(optimizer, "gradient_state"):
            optimizer = optimizer.optimizer
        if optimizer in self.optimizers:
            return
        known = set(self.everything())
        self.optimizers.append(optimizer)
        if self._round.checks is not None:
            self._round.checks += _unscale(_gradients(w for w in self.parameters() if w not in known), self._used)
            self._round.skip = self._round.skip or None

    def parameters(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(_parameters(self.optimizers)))

    def everything(self) -> list[torch.Tensor]:
        return list({id(weight): weight for weight in (*self.weights, *_parameters(self.optimizers))}.values())

    def get_scale(self) -> float:
        return self._value if self.scaling else 1.0

    def set_scale(self, value: float) -> None:
        if value != self._value:
            self._value, self._good_steps = min(max(value, MIN_SCALE), MAX_SCALE), 0

    def scale(self, outputs: Any) -> Any:
        """Scale a loss. Gradients that are already there get the same factor, so that they add up."""
        value = self.get_scale()
        self.carry(value)
        self._used = value
        if isinstance(outputs, torch.Tensor):
            return outputs.float() * value if self.scaling else outputs
        return type(outputs)(output * value for output in outputs)

    def carry(self, factor: float) -> None:
        """Bring the present gradients to `factor` times their true values. They count as unchecked."""
        if factor != self._carried and (gradients := _gradients(self.everything())):
            with torch.no_grad():
                torch._foreach_mul_(gradients, factor / self._carried)
        self._carried, self._round = factor, _Round()

    def unscale_(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Unscale and check the gradients of all optimizers. A second call changes nothing."""
        if optimizer is not None:
            self.track(optimizer)
        if self._round.checks is None:
            self._round.checks = _unscale(_gradients(self.everything()), self._carried)
            self._carried = 1.0

    def overflowed(self) -> bool:
        if self._round.skip is None:
            self.check()
        return bool(self._round.skip)

    def check(self, also: Sequence[torch.Tensor] = ()) -> list[float]:
        """Decide whether the gradients are finite on every rank. The means of `also` ride along."""
        self.unscale_()
        device = self.ranks.device
        found = sum((flag.to(device) for flag in self._round.checks or ()), torch.zeros((), device=device))
        count, *values = self.ranks.mean([found, *also])
        self._round.skip = count > 0
        return values

    def reset_round(self) -> None:
        """Declare the present gradients unscaled and unchecked."""
        self._carried = 1.0
        self._round = _Round()

    def decide(self, skip: bool) -> None:
        """Settle the coming step, for gradients that are unscaled."""
        self._carried = 1.0
        self._round = _Round(checks=[], skip=skip)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if any(map(callable, (*args, *kwargs.values()))):
            raise AutoPrecError(
                "an optimizer that steps through a closure, as LBFGS does, uses gradients before they can be "
                "checked. Choose another optimizer."
            )
        self.track(optimizer)
        if id(optimizer) in self._round.stepped:
            self._round = _Round()
        if self._round.skip is None:
            self.before_step()
        self._round.stepped.add(id(optimizer))
        # A fused optimizer could skip by itself, but nobody would learn of it and the scheduler would move.
        if not self.overflowed():
            return optimizer.step(*args, **kwargs)
        for weight in self.everything():
            weight.grad = None
        return None

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Close the step. The engine lowers the scale, since only it knows whether precision was at fault."""
        if self._round.stepped and not self._round.closed:
            self._round.closed = True
            stepped = not self._round.skip
            self._good_steps += stepped
            self.after_step(stepped)
            if self._good_steps >= self.get_growth_interval():
                self.set_scale(self._value * self.get_growth_factor())
        if new_scale is not None:
            self.set_scale(float(new_scale))

    def back_off(self) -> None:
        self.set_scale(self._value * self.get_backoff_factor())

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "scale": self.get_scale(), "_growth_tracker": self._good_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Ignores a state that `is_usable` rejects."""
        if is_usable(state_dict):
            self._value = float(state_dict["scale"])
            self._good_steps = int(state_dict.get("_growth_tracker", 0))
            self.set_growth_factor(state_dict.get("growth_factor", self.get_growth_factor()))
            self.set_backoff_factor(state_dict.get("backoff_factor", self.get_backoff_factor()))
            self.set_growth_interval(state_dict.get("growth_interval", self.get_growth_interval()))


def is_usable(state: Any) -> bool:
    """False for the empty state of a disabled scaler, and for a scale that has drained away."""
    scale = state.get("scale") if isinstance(state, dict) else None
    return isinstance(scale, int | float) and math.isfinite(scale) and scale >= MIN_SCALE


def _parameters(optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[torch.Tensor]:
    return (weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"])


@torch.no_grad()
def _gradients(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [local(weight.grad) for weight in weights if weight.grad is not None]


@torch.no_grad()
def _unscale(gradients: Sequence[torch.Tensor], scale: float) -> list[torch.Tensor]:
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
    for gradient in gradients:
        real = torch.view_as_real(gradient) if gradient.is_complex() else gradient
        groups[real.device, real.dtype].append(real)
    checks = []
    for (device, _), group in groups.items():
        if scale == 1:
            # Nothing to unscale. The norm also catches a gradient whose square would ruin Adam's state.
            checks.append(~torch.nn.utils.get_total_norm(group).isfinite())
            continue
        found = torch.zeros((), dtype=torch.float32, device=device)
        inverse = torch.full((), 1 / scale, dtype=torch.float32, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(group, found, inverse)
        checks.append(found)
    return checks
