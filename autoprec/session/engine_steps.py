"""`EngineSteps`: the steps of a run whose engine has the master weights and the gradients, as DeepSpeed's does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from autoprec.backends.deepspeed import Engine
from autoprec.core.guard import CallGuard, GuardedCall
from autoprec.core.plan.policy import Policy
from autoprec.core.tensors import HALVES
from autoprec.errors import AutoPrecError
from autoprec.precision.tuning.context import Context
from autoprec.session.step import Step
from autoprec.weights.masters import scatter

Begin = Callable[[torch.Tensor], tuple[Step, torch.Tensor]]
End = Callable[[bool], object]


class EngineSteps:
    """Stands in the engine's `backward` and `step`, whoever calls them, until `remove`.

    `begin` gets each loss, and gives the step with the loss that is to be differentiated. `end` hears whether the
    engine has applied a step.
    """

    def __init__(self, context: Context, engine: Engine, begin: Begin, end: End) -> None:
        if engine.weight_dtype is torch.float16 and (dtype := context.tuner.plan.dtype) is not Policy.FP16:
            raise AutoPrecError(
                f"DeepSpeed's settings have the weights in fp16, and autoprec's ask for {dtype}. Leave out `dtype`."
            )
        self.engine, self._context, self._begin, self._end = engine, context, begin, end
        self._has_stepped = False
        context.scale.growth_interval = engine.growth_interval or context.scale.growth_interval
        self._installed: contextlib.ExitStack = engine.checking_steps()
        self._installed.enter_context(CallGuard(engine.module, self._backward, "backward"))
        self._installed.enter_context(CallGuard(engine.module, self._step, "step"))
        self._hand_over_scale()

    def remove(self) -> None:
        self._installed.close()

    def _backward(self, call: GuardedCall) -> Any:
        args, kwargs = call.inputs[0], dict(call.inputs[1])
        step, loss = self._begin(args[0] if args else kwargs.pop("loss"))
        if not step.has_passes:
            self._hand_over_scale()
        # An infinite loss can have finite gradients, and the engine skips a step for no other reason than theirs.
        loss = loss.float() * torch.where(loss.isinf(), torch.nan, 1.0)
        with self._context.models.in_a_pass():
            weighted = call.with_inputs(((loss, *args[1:]), kwargs)).run()
        step.count_pass(weighted)
        return weighted

    def _step(self, call: GuardedCall) -> Any:
        engine = self.engine
        if not engine.ends_step:
            return call.run()
        if not self._has_stepped and engine.weight_dtype in HALVES:
            # Only now, since loading a checkpoint replaces them.
            scatter(engine.masters, engine.weight_dtype)
        self._has_stepped = True
        torch.clear_autocast_cache()
        result = call.run()
        self._end(engine.has_applied_step)
        self._hand_over_scale()
        return result

    def _hand_over_scale(self) -> None:
        self.engine.set_loss_scale(self._context.scale.get_scale())
