"""`LoopFinder`: decides what a module that the script calls under autocast is to autoprec."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoprec._compat.patching import added
from autoprec.core import registry
from autoprec.core.trees import device_of, has_weights, running_modules, unwrap
from autoprec.core.wrapper import has_wrappers, without_wrappers
from autoprec.frontends import unmanaged
from autoprec.frontends.autocast import gradients
from autoprec.frontends.autocast.loop import Loop
from autoprec.frontends.autocast.script import Script
from autoprec.frontends.backward import routing_backward
from autoprec.session.session import PROTECTION, Session, active_session

_FORMATS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class LoopFinder:
    """There is one loop at a time. A new optimizer, as in the next fold or a cell that runs again, begins another."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._called_before: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        script.patches.enter_context(registry.on_new_model(self._hand_over))
        script.intercept(nn.Module, "__getstate__", self._state_for_a_copy)
        script.patches.enter_context(added(nn.Module, "__prepare_scriptable__", _for_torchscript))
        script.patches.enter_context(routing_backward(functools.partial(gradients.backward, script)))
        for name, handler in gradients.SCALER_METHODS.items():
            script.intercept(torch.amp.GradScaler, name, functools.partial(handler, script))

    @torch.compiler.disable
    def meet(self, module: nn.Module, device_type: str) -> bool:
        """Give `module` to the loop, if it belongs there. False if the modules inside it may, and it does not."""
        script, loop = self._script, self._script.loop
        if loop is not None and (loop.is_busy or loop.has_met(module)):
            return True
        only_passes_on = isinstance(module, nn.DataParallel) and len(module.device_ids) < 2
        if only_passes_on or not has_weights(module) or not torch.is_autocast_enabled(device_type):
            return False
        model = _owner(module)
        inner, device, asked = unwrap(model), device_of(model), _FORMATS[torch.get_autocast_dtype(device_type)]
        optimizers = gradients.holders(script, model.parameters())
        # A loop takes a model that it trains over from `protect`, but from no other front end.
        claimed = any(session.status.in_force and session.status.has(inner) for session in script.other_sessions())
        if device.type != device_type or (claimed and not (optimizers and PROTECTION in vars(inner))):
            return True
        if self._is_barred(model, optimizers):
            return True
        if loop is not None and optimizers and loop.is_over_for(optimizers, asked, device):
            loop.end()
            loop = None
        known = loop is not None and loop.session.status.has(inner)
        is_new = not (known or optimizers)
        if is_new and (registry.REGION in vars(inner) or (loop is None and self._may_help_another_run(inner))):
            return True
        if loop is not None and not known and any(map(loop.session.status.has, inner.modules())):
            return False
        if loop is None:
            loop = script.loop = Loop(script, asked, device)
        loop.take(model, module, optimizers)
        return True

    def _may_help_another_run(self, model: nn.Module) -> bool:
        """Whether another front end is in the middle of training, so that `model` may be a part of its step."""
        # Only the first call of a model pays for the garbage collection that rules out a run that was dropped.
        run = active_session(certain=model not in self._called_before)
        self._called_before.add(model)
        return run is not None

    def _is_barred(self, model: nn.Module, optimizers: list[Optimizer]) -> bool:
        """What cannot be managed runs as it does in stock, and the first optimizer step says why."""
        infos = [self._script.optimizers[optimizer] for optimizer in optimizers]
        scripted = "a TorchScript model cannot carry a plan. Train the module itself, or use torch.compile"
        unsupported = (
            scripted if isinstance(model, torch.jit.ScriptModule) else unmanaged.why_unsupported(model, optimizers)
        )
        for info in infos if unsupported else ():
            # A lazy module has weights after its first call, and is taken then.
            if unsupported == unmanaged.LAZY:
                info.is_judged = True
            else:
                info.unsupported = unsupported
        is_left = any(map(registry.is_left_alone, model.parameters()))
        return is_left or bool(unsupported) or any(info.unsupported for info in infos)

    def _hand_over(self, session: Session, model: nn.Module) -> None:
        """A model that goes on to a Trainer, say, leaves the loop first."""
        loop = self._script.loop
        if loop and session is not loop.session and any(map(loop.session.status.has, model.modules())):
            loop.end()

    def _state_for_a_copy(self, stock: Callable[[nn.Module], dict[str, Any]], module: nn.Module) -> dict[str, Any]:
        """A copy or a pickle that the script makes, of its best model say, is the one that it would get in stock."""
        state, loop = stock(module), self._script.loop
        if loop is not None and any(map(loop.session.status.has, module.modules())):
            return without_wrappers(state)
        return state


def _for_torchscript(module: nn.Module) -> nn.Module:
    """A plain twin with the same weights. `torch.jit.script` goes on to replace the children of what this returns."""
    if PROTECTION in vars(module) or not any(map(has_wrappers, module.modules())):
        return module
    twin = object.__new__(type(module))
    vars(twin).update(without_wrappers(vars(module)), _modules=dict(module._modules))
    return twin


def _owner(module: nn.Module) -> nn.Module:
    """The model whose method, such as `generate` or `loss`, has called `module`. Otherwise `module` itself.

    Modules do not know their parents, and only the stack tells whether a method or the script has made the call.
    """
    owner = module
    for caller, method in running_modules():
        if caller is not module:
            # A model that was itself called, outside autocast, has chosen which of its parts to run in 16 bits.
            if method == "_call_impl":
                return module
            if any(part is owner for part in caller.modules()) and not hasattr(caller, "training_step"):
                owner = caller
    return owner
