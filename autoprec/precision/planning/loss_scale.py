"""`LossScale`: the factor that keeps fp16's gradients in range."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from autoprec.core.plan.policy import STOCK_SCALE
from autoprec.precision.planning.scale import MAX_SCALE, MIN_SCALE

# A scale this far under its usual level has been pushed down, and is watched for its chance to return.
_PUSHED = 32
# A first scale under this is more likely an outlier's than the model's.
_DOUBTFUL = 256
# Scaled gradients of this size fit in any model.
_LIGHT_LOAD = 16.0


@dataclasses.dataclass
class LossScale:
    """It lives on the host, where each step's fate has to be known anyway, so that the scheduler can wait."""

    # False in a run without fp16, whose gradients need the check but no scale.
    scaling: bool = True
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    _value: float = STOCK_SCALE
    good_steps: int = 0
    # The highest scale that the run has settled on.
    _usual: float = STOCK_SCALE
    # The largest size of the scaled gradients that has fitted since the scale last fell.
    _load: float = 0.0

    def get_scale(self) -> float:
        return self._value if self.scaling else 1.0

    def set_scale(self, value: float) -> None:
        if value != self._value:
            self._load = self._load if value > self._value else 0.0
            self._value, self.good_steps = min(max(value, MIN_SCALE), MAX_SCALE), 0
            self._usual = max(self._usual, self._value)

    def calibrate(self, value: float) -> None:
        """Start from a measured scale."""
        self.set_scale(value)
        self._usual = self._value if self._value >= _DOUBTFUL else STOCK_SCALE

    def back_off(self) -> None:
        self.set_scale(self._value * self.backoff_factor)

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps >= self.growth_interval:
            self.set_scale(self._value * self.growth_factor)

    @property
    def is_pushed_down(self) -> bool:
        return self.scaling and self._value * _PUSHED <= self._usual

    def rise_for(self, size: float) -> bool:
        """Note the `size` of a pass's true gradients. If they have shrunk far, as after outliers, follow them up."""
        self._load = max(self._load, size * self._value, _LIGHT_LOAD)
        fitting = min(self._usual, 2.0 ** math.floor(math.log2(self._load / size)) if size else math.inf)
        rises = fitting >= self._value * _PUSHED
        if rises:
            self.set_scale(fitting)
        return rises

    def state_dict(self) -> dict[str, Any]:
        """With the keys of torch's `GradScaler`, which can load it."""
        settings = {key: getattr(self, key) for key in ("growth_factor", "backoff_factor", "growth_interval")}
        own = {"usual_scale": self._usual, "load": self._load}
        return {"scale": self.get_scale(), **settings, "_growth_tracker": self.good_steps, **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Ignores a state that `is_usable` rejects."""
        if is_usable(state):
            self.calibrate(float(state["scale"]))
            self.good_steps = int(state.get("_growth_tracker", 0))
            self._usual, self._load = state.get("usual_scale", self._usual), state.get("load", 0.0)
            for key in ("growth_factor", "backoff_factor", "growth_interval"):
                setattr(self, key, state.get(key, getattr(self, key)))


def is_usable(state: Any) -> bool:
    """False for the empty state of a disabled scaler, and for a scale that has drained away."""
    scale = state.get("scale") if isinstance(state, dict) else None
    return isinstance(scale, int | float) and math.isfinite(scale) and scale >= MIN_SCALE
