"""`Recorder`: sees the user's loss code as it runs, once, and makes a `Record` of it.

It also holds that code to the plan. If the plan has `@loss` in fp32, it runs each operation so. Otherwise it checks
each result in fp16, and repeats one that has overflowed in fp32 before the code sees it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from autoprec._compat import torch_private
from autoprec._compat.torch_private import function_modes, never_compiled, set_function_modes, version
from autoprec.capture.call_replay import CallReplay
from autoprec.capture.record import Constant, Node, Record, Result, Source, ancestors, without_tensors
from autoprec.core.code import (
    CASTS,
    CodeMode,
    autocast_dtype,
    call_out,
    makes_values,
    outside_code,
    widened,
)
from autoprec.core.figures import number
from autoprec.core.guard import GuardedCall
from autoprec.core.plan.policy import FP16_MAX
from autoprec.core.sizes import sizes_of
from autoprec.core.tensors import DTYPES, HALVES, floats, is_overflow_error, tensors_in
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.precision.regions.models import Models
from autoprec.precision.snapshots.snapshot import Snapshots
from autoprec.precision.snapshots.writes import storage_id

# Each check of an fp16 result is a host sync. Code with more is left to the step's own check, and to a replay.
_CHECKS = 32
# After so many calls with no backward pass, the script may be evaluating or encoding, and not be in a step.
_IDLE_CALLS = 32
# In elements. A larger tensor that the code writes to is the script's state.
_LARGEST_WRITE = 2**22
_TENSOR_PROPERTIES = {"T", "mT", "H", "mH", "data", "real", "imag"}
_IN_PLACE = {f"__i{name}__" for name in ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"]}
_PLUMBING = ("torch.", "autoprec.", "contextlib")


class Recorder:
    """`on_overflow` gets the reason and the peak for which the loss code needs fp32, and puts that in force."""

    def __init__(self, models: Models, snapshots: Snapshots, on_overflow: Callable[[str, float], None]) -> None:
        self._models, self._snapshots, self._on_overflow = models, snapshots, on_overflow
        self._mode: _Mode | None = None
        self._while_on = contextlib.ExitStack()
        # A node lives as long as a tensor that depends on it, as in autograd.
        self._results = WeakIdKeyDictionary()
        self._last_writes: weakref.WeakKeyDictionary[torch.UntypedStorage, Node] = weakref.WeakKeyDictionary()
        # By input: the results of custom functions that have returned it as it is.
        self._passed_on = WeakIdKeyDictionary()
        self._order = itertools.count()
        self._new_calls: weakref.WeakSet[CallReplay] = weakref.WeakSet()
        # Whether every operation is the loss's. Until then, only those on a model's outputs or on weights are.
        self._in_loss = self._records = False
        self._checks_left = self._idle_calls = 0

    @property
    def is_on(self) -> bool:
        return self._mode is not None

    def start(self, records: bool, in_loss: bool) -> None:
        """See the code from now on, unless this thread is inside a recorded call. Unless it `records`, that code is
        only held to the plan."""
        if self._mode is None:
            for other in filter(None, [mode.recorder() for mode in function_modes() if isinstance(mode, _Mode)]):
                other.stop()
            self._mode, self._checks_left, self._idle_calls, self._in_loss = _Mode(self), _CHECKS, 0, False
            # At the bottom, since each of the script's own modes pops the top of the stack when it ends.
            set_function_modes([self._mode, *_other_modes()])
            precision = self._models.precision
            self._while_on.enter_context(torch_private.on_custom_functions(_record_function))
            self._while_on.enter_context(rehearsal(precision.device_type, DTYPES[precision.fast]))
        if in_loss and not self._in_loss:
            self._checks_left = _CHECKS
            self._forget_calls(lambda node: not node.run.can_run)  # type: ignore[attr-defined]
        self._records, self._in_loss = records, self._in_loss or in_loss

    def stop(self) -> None:
        """What has no graph becomes a constant. The rest may still go into another loss, as a GAN's samples do."""
        if self._mode is None:
            return
        self._mode = None
        set_function_modes(_other_modes())
        self._while_on.close()
        self._forget_constants()
        self._last_writes.clear()
        self._passed_on.clear()

    def forget(self, weights: Iterable[torch.Tensor] | None = None) -> None:
        """Stop, and forget what came from `weights`, which are about to change. None stands for all."""
        self.stop()
        # A backward pass that came through the mode has put it back on the stack.
        set_function_modes([mode for mode in function_modes() if not isinstance(mode, _Mode) or mode.is_current])
        if weights is None:
            self._results.clear()
        elif self._results:
            ids = set(map(id, weights))
            self._forget_calls(lambda node: not ids.isdisjoint(map(id, _weights_of(node))), lone_too=True)

    def record_of(self, loss: torch.Tensor) -> Record:
        with outside_code():
            for replay in list(self._new_calls):
                replay.keep_only_changes()
            self._new_calls.clear()
            return Record(self._models, self._source(loss), self._writes_to([loss]))

    def call(self, call: GuardedCall, run: Callable[[], Any], snapshots: Snapshots | None) -> Any:
        """Make a model's call through `run`, as one node. `snapshots` cover the state that such calls change."""
        if not self._records or self._mode is None or self._mode not in function_modes():
            return call_out(call.module, run)
        self._idle_calls += 1
        if self._idle_calls > _IDLE_CALLS:
            self._forget_constants()
            self._idle_calls = 0
        with outside_code():
            replay = CallReplay(call, self._snapshots, snapshots)
            self._new_calls.add(replay)
            inputs = list(tensors_in(call.inputs, deep=True))
            node, versions = self._node(replay, call.guard.method, call.inputs, inputs), list(map(version, inputs))
            node.module, node.sizes = weakref.ref(call.module), sizes_of(call.module, call.inputs)
            node.follows_run = node.autocast is DTYPES[self._models.precision.fast]
        outputs = call_out(call.module, run)
        with outside_code():
            written = [tensor for tensor, old in zip(inputs, versions, strict=True) if version(tensor) != old]
            self._register(node, inputs, written, replay.all_outputs(outputs, call.inputs))
        return outputs

    # The mode calls these.

    def operation(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if name == "view_as" and args[0] is args[-1] and self._passed_on.get(args[0]) and not torch.is_grad_enabled():
            # Autograd makes this view of an input that a custom function has returned, and gives that to the caller.
            self._results[view := func(*args, **kwargs)] = self._passed_on[args[0]].pop(0)
            return view
        inputs = list(tensors_in((args, kwargs), deep=True))
        tracked = any(tensor in self._results for tensor in inputs)
        derived = tracked or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs))
        if not (derived or self._in_loss):
            # It may prepare a target, or have nothing to do with the run. Only an overflow is reason to touch it.
            return self._checked(func, args, kwargs)[0]
        if not self._records:
            return self._compute(func, args, kwargs)
        if func is torch.Tensor.register_hook and tracked:
            return self._hook(*args, **kwargs)
        if name in ("requires_grad_", "detach_", "__set__") or _is_collective(func):
            # What these leave behind is a constant, or a new leaf whose gradient the script will read.
            outputs = func(*args, **kwargs)
            for tensor in (one for one in inputs if one.grad_fn is None and (one.requires_grad or name != "__set__")):
                self._results.pop(tensor, None)
            return outputs
        if written := _written(name, args, kwargs):
            return self._write(func, args, kwargs, inputs, written, derived)
        rewind = self._snapshots.randomness(kwargs.get("generator")) if derived and _draws(name) else None
        outputs = self._compute(func, args, kwargs)
        made = [one for one in tensors_in(outputs) if _is_continuous(one) and not _is_among(one, inputs)]
        rounds = any(one.dtype in HALVES for one in made) and inputs and (func in CASTS or makes_values(func, kwargs))
        if any(one.requires_grad for one in made) or (made and not _draws(name) and (tracked or rounds)):
            node = self._node(_Operation(func, rewind), name, (args, kwargs), inputs)
            self._register(node, inputs, [], outputs)
        return outputs

    @never_compiled
    def custom_function(self, ctx: Any, grad_enabled: bool, forward: Callable[..., Any], *args: Any) -> Any:
        """Runs `forward`. Its outputs get their place in the graph only afterwards."""
        cls: Any = torch_private.custom_function_of(ctx)
        with outside_code():
            # A compiled graph takes only the dtypes that it was compiled for.
            if cls.__module__.startswith("torch._functorch") or not self._records:
                return forward(*args)
            inputs, rewind = list(tensors_in(args, deep=True)), self._snapshots.randomness()
            node = self._node(_Operation(cls.apply, rewind), cls.__name__, (args, {}), inputs)
            node.as_written, node.grad_enabled, versions = True, grad_enabled, list(map(version, inputs))
            outputs = forward(*args)
            written = [tensor for tensor, old in zip(inputs, versions, strict=True) if version(tensor) != old]
            dirty = ctx.dirty_tensors or ()
            self._register(node, inputs, [*written, *dirty], None)
            for position, tensor in enumerate(tensors_in(outputs, deep=True), len(inputs)):
                if _is_continuous(tensor) and not _is_among(tensor, inputs):
                    self._results[tensor] = Result(node, position)
                elif _is_continuous(tensor) and not _is_among(tensor, dirty):
                    self._passed_on.setdefault(tensor, []).append(Result(node, position))
            return outputs

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._models.loss.wide and not torch_private.in_checkpoint():
            return widened(func, args, kwargs)
        outputs, peak = self._checked(func, args, kwargs)
        if peak:
            name = getattr(func, "__name__", "").strip("_")
            self._on_overflow(f"`{name}` reaches {number(peak)}, and fp16 ends at {number(FP16_MAX)}", peak)
        return outputs

    def _checked(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, float]:
        """The outputs, in fp32 if they overflow fp16, and in that case their peak."""
        # A checkpointed function runs again in the backward pass, out of sight, and must do the same then.
        if torch_private.in_checkpoint():
            return func(*args, **kwargs), 0.0
        try:
            outputs = func(*args, **kwargs)
        except RuntimeError as error:
            if not (is_overflow_error(error) and makes_values(func, kwargs)):
                raise
            wide = widened(func, args, kwargs)
            return wide, max([FP16_MAX, *map(_finite_peak, floats(wide))])
        result = outputs if type(outputs) is torch.Tensor else None
        if result is None or result.dtype is not torch.float16 or not (self._checks_left and args) or result is args[0]:
            return outputs, 0.0
        if not (makes_values(func, kwargs) or (func in CASTS and args[0].dtype is torch.float32)):
            return outputs, 0.0
        # An empty tensor holds whatever was in its memory.
        if "empty" in getattr(func, "__name__", "") or next(floats(result), None) is None:
            return outputs, 0.0
        self._checks_left -= 1
        if (finite := result.isfinite()).all():
            return outputs, 0.0
        wide = widened(func, args, kwargs)
        # What fp32 does not hold either is a mask, or the batch's own fault.
        peak = _finite_peak(wide[~finite])
        return wide if peak else outputs, peak

    def _write(self, func: Any, args: Any, kwargs: Any, inputs: list[Any], written: list[Any], derived: bool) -> Any:
        # A weight or a large buffer is the script's state. The real pass has changed it, and no replay should.
        is_state = any(isinstance(one, nn.Parameter) or (one.requires_grad and one.is_leaf) for one in written)
        has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        is_state |= not has_graph and any(one not in self._results and one.numel() > _LARGEST_WRITE for one in written)
        if is_state or not derived:
            return self._compute(func, args, kwargs)
        name = getattr(func, "__name__", "")
        rewind = self._snapshots.randomness(kwargs.get("generator")) if _draws(name) else None
        node = self._node(_Operation(func, rewind), name, (args, kwargs), inputs)
        outputs = self._compute(func, args, kwargs)
        self._register(node, inputs, written, outputs)
        return outputs

    def _hook(self, tensor: torch.Tensor, hook: Callable[[torch.Tensor], Any]) -> Any:
        """A hook that changes the gradient is part of the loss. One that only looks sees the real pass alone."""
        changes = False

        def watched(gradient: torch.Tensor) -> Any:
            nonlocal changes
            before, result = version(gradient), hook(gradient)
            changes = result is not None or version(gradient) != before
            return result

        def replay(args: Any, kwargs: Any) -> None:
            if changes and args[0].requires_grad:
                args[0].register_hook(hook)

        self._register(self._node(replay, "register_hook", ((tensor,), {}), [tensor]), [tensor], [tensor], None)
        return tensor.register_hook(watched)

    # Nodes.

    def _node(self, run: Any, name: str, arguments: Any, inputs: list[torch.Tensor]) -> Node:
        sources = list(map(self._source, inputs))
        return Node(
            run,
            name,
            next(self._order),
            without_tensors(arguments),
            sources,
            self._writes_to(inputs),
            torch.is_grad_enabled(),
            autocast_dtype(self._models.precision.device_type),
            _place(),
            as_written=torch_private.in_checkpoint(),
        )

    def _source(self, tensor: torch.Tensor) -> Source:
        if (result := self._results.get(tensor)) is not None:
            return result
        if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
            return tensor
        return Constant(tensor.detach().clone())

    def _register(self, node: Node, inputs: list[torch.Tensor], written: list[torch.Tensor], outputs: Any) -> None:
        """From now on the `written` inputs and the new `outputs` come from `node`."""
        for position, tensor in enumerate([*inputs, *tensors_in(outputs, deep=True)]):
            is_written = _is_among(tensor, written)
            is_new = position >= len(inputs) and not _is_among(tensor, inputs)
            is_weight = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
            if (is_new or (is_written and position < len(inputs))) and _is_continuous(tensor) and not is_weight:
                self._results[tensor] = Result(node, position)
                if is_written and storage_id(tensor) is not None:
                    self._last_writes[tensor.untyped_storage()] = node

    def _writes_to(self, tensors: list[torch.Tensor]) -> list[Node]:
        known = (one for one in tensors if self._last_writes and one in self._results and storage_id(one) is not None)
        return [node for tensor in known if (node := self._last_writes.get(tensor.untyped_storage())) is not None]

    def _forget_constants(self) -> None:
        """A tensor without a graph would otherwise keep all the inputs that it came from."""
        for tensor in [tensor for tensor in self._results if not tensor.requires_grad]:
            del self._results[tensor]

    def _forget_calls(self, is_stale: Callable[[Node], bool], lone_too: bool = False) -> None:
        """Forget the tensors that came from a stale call, and with `lone_too` those that came from no call."""
        stale, called = set[Node](), set[Node]()
        for node in ancestors(result.node for result in self._results.values()):
            if node.module is not None or not called.isdisjoint(node.earlier):
                called.add(node)
            if (node.module is not None and is_stale(node)) or not stale.isdisjoint(node.earlier):
                stale.add(node)
        for tensor, (node, _) in list(self._results.items()):
            if node in stale or (lone_too and node not in called):
                del self._results[tensor]


class _Mode(CodeMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        # A script may drop its run in the middle of a step.
        self.recorder = weakref.ref(recorder)

    @property
    def is_current(self) -> bool:
        return (recorder := self.recorder()) is not None and recorder._mode is self

    @property
    def is_wide(self) -> bool:  # type: ignore[override]
        return self.is_current and self.recorder()._models.loss.wide  # type: ignore[union-attr]

    @property
    def sees(self) -> bool:
        return self.is_current and not (torch_private.in_backward() or torch_private.is_transformed())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        is_property = getattr(func, "__name__", "") == "__get__"
        is_fact = is_property and getattr(func.__self__, "__name__", "") not in _TENSOR_PROPERTIES
        if is_fact or func is torch.Tensor.backward or not self.sees:
            return func(*args, **(kwargs or {}))
        return self.recorder().operation(func, args, kwargs or {})  # type: ignore[union-attr]


class _Operation:
    """Runs `func` again, with the random numbers that it drew."""

    def __init__(self, func: Any, rewind: Callable[[], None] | None) -> None:
        self._func, self._rewind = func, rewind

    def __call__(self, args: Any, kwargs: Any) -> Any:
        if self._rewind is None:
            return self._func(*args, **kwargs)
        self._rewind()
        # A measuring pass draws its dropout in fp32, under the same name.
        is_functional = getattr(self._func, "__module__", None) in (F.__name__, "torch._C._nn")
        return (getattr(F, self._func.__name__, self._func) if is_functional else self._func)(*args, **kwargs)


@never_compiled
def _record_function(ctx: Any) -> None:
    for mode in function_modes():
        if isinstance(mode, _Mode) and mode.sees:
            record = mode.recorder().custom_function  # type: ignore[union-attr]
            torch_private.intercept_forward(ctx, functools.partial(record, ctx, torch.is_grad_enabled()))


def _is_among(tensor: torch.Tensor, tensors: Iterable[torch.Tensor]) -> bool:
    return any(tensor is one for one in tensors)


def _other_modes() -> list[Any]:
    return [mode for mode in function_modes() if not isinstance(mode, _Mode)]


def _written(name: str, args: Any, kwargs: Any) -> list[torch.Tensor]:
    in_place = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or name in _IN_PLACE
    return list(tensors_in(args[:1] if in_place or kwargs.get("inplace") else kwargs.get("out")))


def _finite_peak(tensor: torch.Tensor) -> float:
    return float(tensor.detach().nan_to_num(0.0, 0.0, 0.0).abs().max())


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_collective(func: Any) -> bool:
    return str(getattr(func, "__module__", None)).startswith("torch.distributed")


@functools.cache
def _draws(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("__") else None
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    tagged = any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
    return tagged or "dropout" in name or name in ("gumbel_softmax", "multi_head_attention_forward")


def _weights_of(node: Node) -> Any:
    module = node.module and node.module()
    return module.parameters() if module is not None else ()


def _place() -> tuple[str, int] | None:
    """Only the stack knows which line has asked for an operation. Nothing but a message depends on it."""
    frame: Any = sys._getframe(3)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)
