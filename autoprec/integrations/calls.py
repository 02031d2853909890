"""Guards on the calls that a user's own code makes to a model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from autoprec.engine import AutoPrec
from autoprec.profiling.probe import Batch, is_broken
from autoprec.runtime.models import unwrap
from autoprec.runtime.patching import replaced
from autoprec.runtime.tensors import copied, map_tensors, to_host
from autoprec.runtime.wrapper import Wrapper
from autoprec.session.forward import Forward, attempt
from autoprec.session.open_loop import StandInLoss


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

    def _unguarded(self, args: Any, kwargs: Any) -> Any:
        with replaced(_Guard, "busy", True):
            return self.call_inner(*args, **kwargs)

    def _applies(self, args: Any, kwargs: Any) -> bool:
        if _Guard.busy or self.engine().removed:
            return False
        # A call that fills a cache cannot be repeated.
        return not any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))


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
        forward, inputs, rehearsal = entered
        with rehearsal:
            try:
                outputs = self.call_inner(*args, **kwargs)
            except RuntimeError as error:
                outputs = error
            return self._leave(forward, outputs, inputs)

    @torch.compiler.disable
    def _enter(self, args: Any, kwargs: Any) -> tuple[Forward, Any, Any] | None:
        if not self._applies(args, kwargs):
            return None
        # The model may change its inputs in place.
        engine, inputs = self.engine(), copied((args, kwargs))

        def call() -> Any:
            # A probe's backward pass must not run into, and free, the graph that made these inputs.
            return self._unguarded(*copied(map_tensors(_cut_off, inputs)))

        training = torch.is_grad_enabled() and engine.trains(self.module)
        if training:
            loss = StandInLoss(kwargs.get("attention_mask"))
            engine.begin(Batch(lambda: loss(call())), self.module, lambda: loss.is_models_own)
        first, self._called = not self._called, True
        return engine.guard(Batch(call), training, training, first), inputs, engine.models.rehearsal()

    @torch.compiler.disable
    def _leave(self, forward: Forward, outputs: Any, inputs: Any) -> Any:
        outputs = forward.finish(outputs, lambda: self._unguarded(*copied(inputs)))
        if forward.training:
            self.engine().open_loop.bad_batch = forward.bad
        return outputs


class GenerateGuard(_Guard):
    """Generates again, under a wider plan, if the prediction of any token overflows."""

    def __init__(self, module: nn.Module, engine: Callable[[], AutoPrec]) -> None:
        super().__init__(module, "generate", engine)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._applies(args, kwargs):
            return self.call_inner(*args, **kwargs)
        engine, unstreamed = self.engine(), {key: value for key, value in kwargs.items() if key != "streamer"}
        result, needed = None, 1

        def generate() -> torch.Tensor:
            nonlocal result, needed
            result, broken = self._generate(args, kwargs, math.inf)
            needed = broken.index(1) + 1 if any(broken) else needed
            return torch.tensor(math.nan if any(broken) else 0.0)

        def probe() -> torch.Tensor:
            # Only as far as the first token that failed.
            return torch.tensor(math.nan if any(self._generate(args, unstreamed, needed)[1]) else 0.0)

        with engine.models.rehearsal():
            engine.guard(Batch(probe), together=False).finish(attempt(generate), generate)
        return result

    def _generate(self, args: Any, kwargs: Any, limit: float) -> tuple[Any, list[float]]:
        """The result, and for each prediction up to `limit` whether it was broken."""
        flags: list[torch.Tensor] = []

        def check(module: nn.Module, inputs: Any, output: Any) -> None:
            logits = output.get("logits") if isinstance(output, Mapping) else None
            if logits is not None:
                flags.append(is_broken(logits, logits.device))
                # Sampling from a NaN would kill a CUDA process.
                output["logits"] = logits.nan_to_num(0.0, 0.0, -math.inf)
            if len(flags) >= limit:
                raise _Enough

        result = None
        predictor = getattr(self.module, "get_base_model", lambda: self.module)()
        with predictor.register_forward_hook(check), contextlib.suppress(_Enough):
            result = self._unguarded(args, kwargs)
        return result, to_host(flags)


def guard_generation(model: nn.Module, engine: Callable[[], AutoPrec]) -> contextlib.AbstractContextManager[None]:
    """Guards `generate`, if the model has it, until the returned context is left."""
    model = unwrap(model)
    return GenerateGuard(model, engine) if hasattr(type(model), "generate") else contextlib.nullcontext()


def _cut_off(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


class _Enough(Exception):
    pass
