"""`CallGuard`: the wrapper through which a run sees the calls that outside code makes to a model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_compiler import needs_one_graph, skip_code
from autoprec._compat.torch_private import set_compiler
from autoprec.core.wrapper import Wrapper

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class _Thread(threading.local):
    # The `Models` of the run whose repeatable pass this thread is in. Whoever runs that pass checks it as a whole.
    run: Any = None
    # The owners of the guards that this thread has come through. Their other guards let its calls pass.
    inside: tuple[object, ...] = ()
    # Where guards put the largest magnitude of each output, for whoever will check them. None if nobody will.
    peaks: list[torch.Tensor] | None = None
    # Whether the pass only looks for auxiliary models.
    dry_run = False
    # The model of whose outputs the caller keeps only the loss, so that the logits need no fp32 copy.
    only_loss_of: nn.Module | None = None
    # The kinds of skipping that the caller cannot notice, since a library's own loss is all that reads the outputs.
    unread: tuple[str, ...] = ()
    # Where the shortcuts that a pass takes note their kind, if anybody asks.
    taken: set[str] | None = None
    # Whether attention gets its mask even where that hides nothing from the tokens that count.
    keeps_masks: bool = False
    # The file and line from which the operation that it is replaying was recorded.
    replayed_line: tuple[str, int] | None = None


this_thread = _Thread()


@contextlib.contextmanager
def for_this_thread(**values: Any) -> Iterator[None]:
    before = {name: getattr(this_thread, name) for name in values}
    vars(this_thread).update(values)
    try:
        yield
    finally:
        vars(this_thread).update(before)


def inside(owner: object) -> contextlib.AbstractContextManager[None]:
    return for_this_thread(inside=(*this_thread.inside, owner))


@dataclasses.dataclass(frozen=True)
class GuardedCall:
    """One call that has come to a guard."""

    guard: CallGuard
    inputs: Inputs
    # torch.compile's hook, if the call came from compiled code.
    compiler: Any = None

    @property
    def module(self) -> nn.Module:
        return self.guard.module

    @property
    def arguments(self) -> list[Any]:
        return [*self.inputs[0], *self.inputs[1].values()]

    def run(self) -> Any:
        """Make the call as the caller would have."""
        args, kwargs = self.inputs
        set_compiler(self.compiler)
        try:
            return self.guard.call_inner(*args, **kwargs)
        finally:
            set_compiler(None)

    def with_inputs(self, inputs: Inputs) -> GuardedCall:
        """A repeat, which is not compiled."""
        return GuardedCall(self.guard, inputs)


Handler = Callable[[GuardedCall], Any]


class CallGuard(Wrapper):
    """Gives each call of `module`, or of its `method`, to `handler`, which makes it and returns its outputs.

    It wraps the whole call, hooks included, so that FSDP sees each repeat as a forward pass of its own.
    """

    # Whether it sees a call from the middle of compiled code, at the price of a graph break.
    breaks_graph = True

    def __init__(self, module: nn.Module, handler: Handler, method: str | None = None) -> None:
        # After `module.compile()`, another method runs the whole call.
        super().__init__(module, method or ("_compiled_call_impl" if module._compiled_call_impl else "_call_impl"))
        self.handler: Handler | None = handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not self.breaks_graph or _graph_stays_whole():
                return self.call_inner(*args, **kwargs)
        elif torch.compiler.is_exporting() or torch.jit.is_tracing():
            self.note_tracing()
            return self.call_inner(*args, **kwargs)
        return self._handle(*args, **kwargs)

    def __reduce__(self) -> Any:
        # It belongs to a run, so a copy of the model gets a plain pass-through in its place.
        return self.reduced_to(Wrapper)

    @property
    def is_method(self) -> bool:
        return not self.method.endswith("_call_impl")

    def note_tracing(self) -> None:
        """The call is being exported, with no check."""

    def remove(self) -> None:
        # One that another library has since wrapped stays, and passes calls through.
        self.handler = None
        super().remove()

    # Under torch.compile, only the model's own call is compiled.
    @torch.compiler.disable(recursive=False)
    def _handle(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.handler is None:
            return self.call_inner(*args, **kwargs)
        compiler = set_compiler(None)
        try:
            return self.handler(GuardedCall(self, (args, kwargs), compiler))
        finally:
            set_compiler(compiler)


# A compiled call that starts here runs this frame as it is, so that even `fullgraph` leaves room for the guard.
skip_code(CallGuard.__call__.__code__)


@torch.compiler.assume_constant_result
def _graph_stays_whole() -> bool:
    """For a guard in the middle of a graph. Breaking that is worth it only for a call from outside."""
    covered = this_thread.inside or this_thread.run is not None
    return bool(covered or torch.compiler.is_exporting() or needs_one_graph())


class Handlers:
    """Makes the handlers of a run's guards, through which its models keep the run alive until `release`."""

    def __init__(self) -> None:
        self._held: list[Handler] = []

    def make(self, method: Handler) -> Handler:
        self._held.append(method)
        return functools.partial(self._handle, weakref.WeakMethod(method))

    def release(self) -> None:
        self._held.clear()

    def _handle(self, reference: Callable[[], Handler | None], call: GuardedCall) -> Any:
        handler = reference()
        return handler(call) if handler else call.run()
