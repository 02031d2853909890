"""`SessionScaler`: a session behind the interface of torch's `GradScaler`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autoprec.precision.planning.loss_scale import LossScale


def _setting(name: str) -> Any:
    """torch's getters and setters use attributes of these names."""
    return property(
        lambda self: getattr(self._loss_scale, name), lambda self, value: setattr(self._loss_scale, name, value)
    )


class SessionScaler(torch.amp.GradScaler):
    """Stands wherever torch's scaler does. It holds no state of its own, and forwards each call."""

    _growth_factor = _setting("growth_factor")
    _backoff_factor = _setting("backoff_factor")
    _growth_interval = _setting("growth_interval")

    def __init__(self, session: Any, device_type: str, scale: LossScale, scaled: Callable[[torch.Tensor], Any]) -> None:
        self._device_type = device_type
        self._session, self._loss_scale, self._scaled = session, scale, scaled
        super().__init__("cpu")

    def __reduce__(self) -> Any:
        # A copy belongs to no run.
        settings = self.get_scale(), self._growth_factor, self._backoff_factor, self._growth_interval
        return torch.amp.GradScaler, (self._device_type, *settings, self._loss_scale.scaling)

    def scale(self, outputs: Any) -> Any:
        if isinstance(outputs, torch.Tensor):
            return self._scaled(outputs)
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Unscales and checks for all optimizers, since joint clipping mixes their gradients."""
        if optimizer is not None:
            self._session.add_optimizer(optimizer)
        self._session.check()

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if any(map(callable, (*args, *kwargs.values()))):
            # The optimizer may use the gradients that are there before it evaluates its closure, as SAM does.
            self.unscale_(optimizer)
        return self._session.update(optimizer, *args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        self._session.close_step()
        if new_scale is not None:
            self._loss_scale.set_scale(float(new_scale))

    def get_scale(self) -> float:
        return self._loss_scale.get_scale()

    def state_dict(self) -> dict[str, Any]:
        return self._loss_scale.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loss_scale.load_state_dict(state_dict)
