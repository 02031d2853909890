"""`AutoPrec`: the front end for a plain PyTorch loop, and the public face of every other one."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from autoprec.core.config import AutoPrecConfig, ConfigSource, load_config
from autoprec.core.plan.plan import Plan
from autoprec.core.trees import device_of, is_engine
from autoprec.errors import AutoPrecError
from autoprec.session.session import Batch, Role, Session


class AutoPrec:
    """Mixed precision for a plain PyTorch loop: call `backward` for each batch, and then `step`.

    Args:
        model: On its device, and inside DDP or FSDP2 if it is to be.
        optimizer: One, or a list of them. With None, this only puts a plan in force, for inference.
        config: An `AutoPrecConfig`, a dict of its fields, or the path of a YAML file with them.
        output_dir: Where the plan and the events are written. With None, nothing is.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        config: ConfigSource = None,
        *,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer] if optimizer else []
        if not isinstance(model, nn.Module) or not all(hasattr(one, "param_groups") for one in optimizers):
            raise AutoPrecError("AutoPrec takes a torch module, then its optimizer or None, then the config.")
        if is_engine(model):
            raise AutoPrecError("AutoPrec cannot step DeepSpeed's engine. Call autoprec.enable() before initialize().")
        self._session = Session(load_config(config), device_of(model), output_dir, shows_scale=False)
        self._session.add(model, Role.TRAINED)
        for one in optimizers:
            self._session.add_optimizer(one)
        self._session.start(training=bool(optimizers))

    @property
    def plan(self) -> Plan:
        """The plan that is in force."""
        return self._session.plan

    @property
    def config(self) -> AutoPrecConfig:
        return self._session.config

    @property
    def scaler(self) -> torch.amp.GradScaler:
        """For `get_scale()` and the growth settings."""
        return self._session.scaler

    def backward(self, closure: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Add the gradients of the loss that `closure` computes, and return that loss, detached.

        The closure may run several times, so it must not fetch data. Afterwards `grad` holds true,
        unscaled gradients. A batch that fails in fp32 too adds nothing, and its loss is NaN.
        """
        session = self._session
        if not callable(closure):
            raise AutoPrecError("backward takes a function that computes the loss: `lambda: model(**batch).loss`.")
        if not (session.status.in_force and session.status.optimizers):
            raise AutoPrecError("this AutoPrec was removed or has no optimizer. Make a new one with an optimizer.")

        def run() -> torch.Tensor:
            with session.computing(autocast=True):
                loss = closure()
            # Inside another autocast block the cached 16-bit weights would stay through backward.
            torch.clear_autocast_cache()
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
                raise AutoPrecError(f"the closure must return the loss as a tensor of one element, not {found}.")
            return loss

        # The closure's variables may change after this call, so each call is checked by itself.
        with session.computing(autocast=False):
            loss = session.backward(session.forward(Batch(run), by_itself=True), scaled=False)
        assert loss is not None
        return loss

    def step(self, max_grad_norm: float | None = None) -> bool:
        """Clip the gradients to `max_grad_norm`, update the weights and clear the gradients.

        Returns False if the step was skipped, in which case a scheduler should wait.
        """
        session = self._session
        if not session.status.has_passes:
            raise AutoPrecError("step() has no gradients to apply. Call backward(closure) first.")
        # A second sync only if the user has changed the gradients since `backward` checked them.
        session.check()
        optimizers = session.status.optimizers
        if max_grad_norm:
            groups = (group for optimizer in optimizers for group in optimizer.param_groups)
            nn.utils.clip_grad_norm_({id(w): w for group in groups for w in group["params"]}.values(), max_grad_norm)
        for optimizer in optimizers:
            session.update(optimizer)
        outcome = session.close_step(clear=True)
        return outcome is not None and outcome.applied

    def state_dict(self) -> dict[str, Any]:
        """The plan, the scaler and the run's progress, as plain values."""
        return self._session.state.as_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`, of this release or an earlier one."""
        self._session.state.resume(state, strict=True)

    def remove(self) -> None:
        """Take the plan off the model. Upcast weights stay in fp32."""
        self._session.remove(merging=True)


def engine_over(session: Session) -> AutoPrec:
    """The `AutoPrec` that another front end shows for its session."""
    engine = object.__new__(AutoPrec)
    engine._session = session
    return engine
