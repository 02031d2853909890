"""`Loop`: the models and optimizers of a script's own `torch.autocast` loop, in one session."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoprec._compat.torch_private import is_joining
from autoprec.core import registry
from autoprec.core.config import config_from_environment
from autoprec.core.guard import inside, this_thread
from autoprec.core.hardware import Hardware
from autoprec.core.tensors import HALVES, floats
from autoprec.core.trees import unwrap
from autoprec.frontends import unmanaged
from autoprec.frontends.autocast.script import STATE_KEY, Script, weights_of
from autoprec.session.session import Session

# In the metadata of an autograd node: it made an output of a model of the loop.
OUTPUT = "autoprec_output"


class Loop:
    """As under accelerate, calls of its models are guarded, and the rest is the script's."""

    def __init__(self, script: Script, asked: str, device: torch.device) -> None:
        config = config_from_environment()
        config = dataclasses.replace(config, dtype=asked) if config.dtype == "auto" else config
        # Outputs keep stock's dtype, unless the run computes in another format than the script expects.
        has_other_format = Hardware.detect(device).fast_format(config.dtype)[0] != asked
        self.session = Session(config, device, fp32_outputs=has_other_format, exported="plain")
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.scalers: weakref.WeakSet[torch.amp.GradScaler] = weakref.WeakSet()
        self._script, self._asked, self._device_type = script, asked, device.type
        self._until_end = contextlib.ExitStack()
        # For each module that the script calls, the newest optimizer that there was when it was last looked at.
        self._met: dict[nn.Module, int] = {}
        # Optimizers with a higher number came after the first step.
        self._first_step: int | None = None
        self._between_steps = False

    @property
    def is_busy(self) -> bool:
        """Whether this thread is in a guarded call, a backward pass or a step, and so not in the script's code."""
        return bool(this_thread.inside) or self.session.status.in_pass

    @property
    def is_searching(self) -> bool:
        """Whether a model or an optimizer may still be missing."""
        infos, status = self._script.optimizers.items(), self.session.status
        waiting = any(optimizer not in self.optimizers or one.state is not None for optimizer, one in infos)
        return not self.is_busy and (waiting or not status.tally.steps or status.progress.warmup_left > 0)

    def has_met(self, module: nn.Module) -> bool:
        return self._met.get(module) == self._newest()

    def is_over_for(self, optimizers: list[Optimizer], asked: str, device: torch.device) -> bool:
        """Whether a model with these `optimizers` begins a new run, with a warm-up of its own."""
        if not self.optimizers:
            return (asked, device.type) != (self._asked, self._device_type)
        fresh = [one.number for one in map(self._script.optimizers.__getitem__, optimizers) if not one.has_served]
        if not fresh or self._first_step is None:
            return False
        return max(fresh) > self._first_step or (self._between_steps and not self.session.status.progress.warmup_left)

    def take(self, model: nn.Module, called: nn.Module, optimizers: list[Optimizer]) -> None:
        """`called` is `model`, or the part of it that one of its methods calls."""
        session, inner = self.session, unwrap(model)
        if inner in session.status.models or not session.status.has(inner):
            session.add(model)
        self.take_optimizers(optimizers)
        session.start(training=False)
        for module in dict.fromkeys((model, called)):
            session.guard(module, around=self._call)
        for info in (self._script.optimizers[optimizer] for optimizer in optimizers):
            state, info.state = info.state, None
            if state is not None and not session.status.tally.steps:
                session.state.resume(state)
        self._met[called] = self._newest()

    def take_optimizers(self, optimizers: list[Optimizer]) -> None:
        """`optimizers` come newest first. One whose weights a newer one holds is most likely left over from an
        earlier run, and joins only if it steps."""
        for optimizer in optimizers:
            self._script.optimizers[optimizer].has_served = True
            if optimizer not in self.optimizers:
                self.optimizers.add(optimizer)
                self._until_end.callback(_take_over(optimizer, weakref.ref(self)))
                if weights_of(optimizer).keys() - {
                    key for one in self.session.status.optimizers for key in weights_of(one)
                }:
                    self.session.add_optimizer(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Step `optimizer` if the gradients are finite, and end the step. Further optimizers follow its verdict."""
        with self.busy():
            result = self.session.update(optimizer, *args, **kwargs)
        if self._first_step is None:
            self._first_step = next(self._script.numbers)
        self._between_steps = True
        self.session.close_step()
        return result

    def busy(self) -> contextlib.AbstractContextManager[None]:
        return inside(self)

    def end(self) -> None:
        self._until_end.close()
        self.session.remove()

    def _newest(self) -> int:
        return max((info.number for info in self._script.optimizers.values()), default=-1)

    def _call(self, module: nn.Module, checked: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        if is_joining(module):
            unmanaged.tell(unmanaged.JOINS)
            registry.leave_alone(module)
            self.end()
            return plain()
        if torch.is_autocast_enabled(self._device_type) or any(w.dtype in HALVES for w in module.parameters()):
            # The run's format need not be the script's: the card may only emulate that one.
            with self.session.computing(autocast=True):
                outputs = checked()
        else:
            # Outside autocast the script has asked for fp32, as many do to evaluate.
            with self.session.computing(in_fp32=True):
                outputs = plain()
        nodes: list[Any] = [tensor.grad_fn for tensor in floats(outputs) if tensor.grad_fn is not None]
        for node in nodes:
            node.metadata[OUTPUT], self._between_steps = True, False
        return outputs


def _take_over(optimizer: Optimizer, loop_ref: Callable[[], Loop | None]) -> Callable[[], None]:
    """Route `optimizer.step()` to the loop, and put the loop's state in its checkpoints. Returns the undoing.

    Nothing here keeps the optimizer or the loop alive.
    """
    # A scheduler puts a `step` of its own on the instance: before this one, or around it.
    earlier, optimizer_ref = vars(optimizer).get("step"), weakref.ref(optimizer)
    stock = earlier or type(optimizer).step

    def live_loop() -> Loop | None:
        loop = loop_ref()
        return loop if loop is not None and loop.session.status.in_force else None

    @torch.compiler.disable
    @functools.wraps(stock)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        loop = live_loop()
        if loop is not None and not loop.is_busy:
            if any(map(callable, (*args, *kwargs.values()))):
                loop.end()
            # Scripts step once without gradients, to quiet a scheduler's warning.
            elif loop.session.status.has_passes or loop.session.status.has_gradients:
                return loop.step(self, *args, **kwargs)
        return earlier(*args, **kwargs) if earlier else type(self).step(self, *args, **kwargs)

    def add_state(self: Optimizer, state: dict[str, Any]) -> None:
        if loop := live_loop():
            state[STATE_KEY] = loop.session.state.as_dict()

    hook = optimizer.register_state_dict_post_hook(add_state)
    vars(optimizer)["step"] = types.MethodType(step, optimizer)

    def undo() -> None:
        hook.remove()
        own = vars(alive) if (alive := optimizer_ref()) is not None else {}
        if getattr(own.get("step"), "__func__", None) is step:
            del own["step"]
            own.update({"step": earlier} if earlier else {})

    return undo
