"""`SessionScaler`: a session behind the interface of torch's `GradScaler`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from autoprec.session.session import Session


def _setting(name: str) -> Any:
    """torch's getters and setters use attributes of these names."""
    return property(
        lambda self: getattr(self._session.scale, name), lambda self, value: setattr(self._session.scale, name, value)
    )


class SessionScaler(torch.amp.GradScaler):
    """Stands wherever torch's scaler does. It holds no state of its own, and forwards each call."""

    _growth_factor = _setting("growth_factor")
    _backoff_factor = _setting("backoff_factor")
    _growth_interval = _setting("growth_interval")

    def __init__(self, session: Session) -> None:
        self._session = session
        super().__init__("cpu")

    def scale(self, outputs: Any) -> Any:
        if isinstance(outputs, torch.Tensor):
            return self._session.scale_loss(outputs)
        return type(outputs)(map(self.scale, outputs))

    def unscale_(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Unscales for all optimizers, since joint clipping mixes their gradients. A second call changes nothing."""
        if optimizer is not None:
            self._session.add_optimizer(optimizer)
        self._session.gradients.unscale()

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return self._session.update(optimizer, *args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        self._session.close_step()
        if new_scale is not None:
            self._session.scale.set_scale(float(new_scale))

    def get_scale(self) -> float:
        return self._session.scale.get_scale()

    def state_dict(self) -> dict[str, Any]:
        return self._session.scale.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._session.scale.load_state_dict(state_dict)
