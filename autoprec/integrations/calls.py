"""Guards on the calls that a user's own code makes to a model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoprec.engine import AutoPrec
from autoprec.guard.forward import Forward
from autoprec.guard.open_loop import StandInLoss
from autoprec.profiling.probe import Batch
from autoprec.runtime.models import unwrap
from autoprec.runtime.tensors import map_tensors
from autoprec.runtime.wrapper import Wrapper


class _Guard(Wrapper):
    """Belongs to a run, so a copy of the model gets a plain pass-through in its place."""

    # Shared: while a guard profiles, or generates, the calls inside are not guarded again.
    busy = False

    def __init__(self, module: nn.Module, method: str, engine: Callable[[], AutoPrec]) -> None:
        super().__init__(module, method)
        self.engine = engine

    def __reduce__(self) -> Any:
        state = {key: vars(self)[key] for key in ("module", "method", "slot", "inner")}
        return object.__new__, (Wrapper,), state

    def _unguarded(self, function: Callable[[], Any]) -> Any:
        before, _Guard.busy = _Guard.busy, True
        try:
            return function()
        finally:
            _Guard.busy = before


class CallGuard(_Guard):
    """Warms up before a call and replays it if it overflows.

    It wraps the whole call, hooks included, so that FSDP sees each probe as a forward pass of its own.
    """

    def __init__(self, module: nn.Module, engine: Callable[[], AutoPrec]) -> None:
        super().__init__(module, "_call_impl", engine)
        self._called = False

    # Under a torch.compile applied afterwards, only the model's own call is compiled.
    @torch.compiler.disable(recursive=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entered = self._enter(args, kwargs)
        if entered is None:
            return self.call_inner(*args, **kwargs)
        forward, rehearsal = entered
        with rehearsal:
            try:
                outputs = self.call_inner(*args, **kwargs)
            except RuntimeError as error:
                outputs = error
            return self._leave(forward, outputs, args, kwargs)

    @torch.compiler.disable
    def _enter(self, args: Any, kwargs: Any) -> tuple[Forward, Any] | None:
        if _Guard.busy:
            return None
        engine = self.engine()
        # A call that fills a cache cannot be repeated.
        if any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values())):
            return None

        def call() -> Any:
            # A probe's backward pass must not run into, and free, the graph that made these inputs.
            own_args, own_kwargs = map_tensors(_cut_off, (args, kwargs))
            return self._unguarded(lambda: self.call_inner(*own_args, **own_kwargs))

        training = torch.is_grad_enabled() and engine.trains(self.module)
        if training:
            loss = StandInLoss(kwargs.get("attention_mask"))
            engine.begin(Batch(lambda: loss(call())), self.module, lambda: loss.is_models_own)
        first, self._called = not self._called, True
        return engine.guard(Batch(call), training, training, first), engine.models.rehearsal()

    @torch.compiler.disable
    def _leave(self, forward: Forward, outputs: Any, args: Any, kwargs: Any) -> Any:
        outputs = forward.finish(outputs, lambda: self.call_inner(*args, **kwargs))
        self.engine().open_loop.bad_batch |= forward.bad and forward.training
        return outputs


class GenerateGuard(_Guard):
    """Checks the prompts with one token first. Sampling from a NaN would kill a CUDA process."""

    def __init__(self, module: nn.Module, engine: Callable[[], AutoPrec]) -> None:
        super().__init__(module, "generate", engine)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _Guard.busy:
            return self.call_inner(*args, **kwargs)
        engine = self.engine()
        if not any(hasattr(value, "get_seq_length") for value in kwargs.values()):
            with engine.undone():
                self._unguarded(lambda: engine.infer(lambda: self._first_logits(args, kwargs), together=False))
        with engine.models.rehearsal():
            return self._unguarded(lambda: self.call_inner(*args, **kwargs))

    def _first_logits(self, args: Any, kwargs: Any) -> list[Any]:
        """Runs `generate` up to its first prediction, whatever the model's way of preparing for that."""
        outputs: list[Any] = []

        def stop(module: nn.Module, inputs: Any, output: Any) -> None:
            outputs.append(output)
            raise _Predicted

        predictor = getattr(self.module, "get_base_model", lambda: self.module)()
        hook = predictor.register_forward_hook(stop)
        try:
            self.call_inner(*args, **{key: value for key, value in kwargs.items() if key != "streamer"})
        except _Predicted:
            pass
        finally:
            hook.remove()
        return outputs


def guard_generation(model: nn.Module, engine: Callable[[], AutoPrec]) -> contextlib.AbstractContextManager[None]:
    """Guards `generate`, if the model has it, until the returned context is left."""
    model = unwrap(model)
    return GenerateGuard(model, engine) if hasattr(type(model), "generate") else contextlib.nullcontext()


def _cut_off(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_().clone() if tensor.requires_grad else tensor


class _Predicted(Exception):
    pass
