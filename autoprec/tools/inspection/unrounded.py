"""The forward pass that `model.half()` would take, computed in fp32 and reported one operation at a time.

A real fp16 pass shows which tensors are fp16, but its values end at the first overflow. An fp32 pass has the
values, but skips the casts and the branches that a model keeps for fp16. This pass has both, and copies no weight.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from autoprec._compat.torch_private import (
    TorchDispatchMode,
    no_torch_function,
    without_dispatch,
    without_fused_encoders,
)
from autoprec.core.plan.policy import FP16_MAX
from autoprec.core.tensors import floats, map_tensors

# Attention masks are filled with this or less.
_MASK = -1e4
# A clamp this wide is there to hide an overflow, and the fp32 model does not have it.
_GUARD = 6e4
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "hardtanh")
# These give the same for an infinity as for a large number. The usual GELU cubes its input on the way to a tanh,
# which overflows from 41 on and does no harm. So a peak counts only once something else uses what came of it.
_SATURATING = ("tanh", "sigmoid", "erf")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow")
# On CUDA, their last argument may ask for an fp32 result from fp16 operands, and is then refused for fp32 ones.
_SOFTMAXES = (torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default)


@dataclasses.dataclass(frozen=True)
class Operation:
    """One call of an operator, with fp32 tensors in place of fp16 ones."""

    name: str
    """The operator, without its overload and the underscore of an in-place form."""
    arguments: dict[str, Any]
    """By their names in the operator's schema, in its order."""
    target: torch.Tensor | None
    """The tensor that it overwrites, if any."""
    module: str


@dataclasses.dataclass(eq=False)
class Activation:
    """A tensor that the fp16 model computes in fp16."""

    module: str
    peak: float
    starts_overflow: bool
    """Whether it is beyond fp16's range, and not just because an operand already was."""
    matters: bool = False
    """Whether an overflow here would reach the outputs. That is settled when the pass ends."""


@dataclasses.dataclass
class _Learned:
    """What is known of a storage whose values come from weights."""

    masked: bool = False
    overflowed: bool = False
    pending: set[Activation] = dataclasses.field(default_factory=set)

    def mark_pending(self) -> None:
        while self.pending:
            self.pending.pop().matters = True


class _Half(torch.Tensor):
    """Says that it is fp16, and holds fp32."""

    exact: torch.Tensor

    @staticmethod
    def __new__(cls, exact: torch.Tensor) -> _Half:
        layout = {"strides": exact.stride(), "storage_offset": exact.storage_offset(), "device": exact.device}
        self = torch.Tensor._make_wrapper_subclass(cls, exact.shape, dtype=torch.float16, **layout)  # type: ignore[arg-type]
        self.exact = exact
        return self

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("the model kept a tensor from a pass that only measured it")


class UnroundedPass(TorchDispatchMode):
    """Runs an fp32 model as if it were fp16. `peaks` has the largest fp16 value that each module computes,
    and `overflowing` the modules where an overflow starts, in running order.

    A subclass can follow the data flow through `before`, `after` and `returned`.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.peaks: dict[str, float] = {}
        self.overflowing: dict[str, None] = {}
        self._modules = [""]
        self._activations: list[Activation] = []
        self._learned = WeakIdKeyDictionary()

    def run(self, batch: Mapping[str, Any]) -> None:
        with torch.no_grad(), without_fused_encoders(), _attention_for_fp32(self.model), self._as_half():
            inputs = map_tensors(_as_half, dict(batch))
            with self:
                output = self.model(**inputs)
        tensors = [_exact(tensor) for tensor in outputs(output).values()]
        for source in self._sources(tensors):
            source.mark_pending()
        for activation in self._activations:
            if activation.matters:
                self.peaks[activation.module] = max(activation.peak, self.peaks.get(activation.module, 0.0))
                if activation.starts_overflow:
                    self.overflowing[activation.module] = None
        self._activations.clear()
        self.returned(tensors)

    def before(self, operation: Operation) -> Any:
        """Called for each operation but views. What it returns is passed to `after`."""

    def after(self, operation: Operation, noted: Any, result: torch.Tensor, activation: Activation | None) -> None:
        """`result` is the first floating-point one. It is no activation if it is fp32, a constant or masked."""

    def returned(self, tensors: list[torch.Tensor]) -> None:
        """Called with the model's outputs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        half = _gives_half(func, args, kwargs)
        exact_args, exact_kwargs = _widened(args), dict(zip(kwargs, _widened(kwargs.values()), strict=True))
        if func in _SOFTMAXES and args[2]:
            half, exact_args[2] = False, False
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], _Half):
            func(*exact_args, **exact_kwargs)
            with without_dispatch():
                return func(*args, **kwargs)
        if func.is_view or func is torch.ops.aten._unsafe_view.default:
            result = func(*exact_args, **exact_kwargs)
        else:
            result = self._compute(func, exact_args, exact_kwargs, half)
        if func._schema.is_mutable and (target := _target(func, args, kwargs)) is not None:
            return target
        return map_tensors(_as_half, result) if half else result

    def _compute(self, func: Any, args: list[Any], kwargs: dict[str, Any], half: bool) -> Any:
        arguments = {spec.name: value for spec, value in zip(func._schema.arguments, args, strict=False)} | kwargs
        name, target = func.overloadpacket.__name__.removesuffix("_"), _target(func, args, kwargs)
        if half and name in _CLAMPS and _is_guard(list(arguments.values())[1:]):
            return args[0] if target is not None else self._compute(torch.ops.aten.clone.default, args[:1], {}, half)
        operation = Operation(name, arguments, target, self._modules[-1])
        sources, activation = self._sources(arguments), None
        if name not in (*_SATURATING, *_ARITHMETIC):
            for source in sources:
                source.mark_pending()
        masking = bool(sources) and any(map(self._is_mask, (*arguments.values(), *floats(arguments))))
        noted = self.before(operation)
        result = func(*args, **kwargs)
        if (first := next(floats(result), None)) is None:
            return result
        if "empty" in name:
            first.zero_()
        elif sources:
            low, high = map(float, first.aminmax())
            learned = self._learned[first.untyped_storage()] = _Learned(masked=masking and low <= _MASK)
            peak, inherited = max(-low, high), any(source.overflowed for source in sources)
            learned.overflowed = peak > FP16_MAX and not learned.masked and (half or inherited)
            if name in _ARITHMETIC:
                learned.pending.update(*(source.pending for source in sources))
            if half and not learned.masked:
                activation = Activation(operation.module, peak, learned.overflowed and not inherited)
                learned.pending.add(activation)
                self._activations.append(activation)
        self.after(operation, noted, first, activation)
        return result

    def _sources(self, values: Any) -> list[_Learned]:
        return [found for tensor in floats(values) if (found := self._learned.get(tensor.untyped_storage()))]

    def _is_mask(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return isinstance(value, int | float) and value <= _MASK
        learned = self._learned.get(value.untyped_storage())
        return learned.masked if learned else bool(value.numel() and value.min() <= _MASK)

    @contextlib.contextmanager
    def _as_half(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for name, module in self.model.named_modules():
                undo.enter_context(module.register_forward_pre_hook(functools.partial(self._enter, name)))
                undo.enter_context(module.register_forward_hook(self._leave, always_call=True))
                tables: tuple[Any, Any] = (module._parameters, module._buffers)
                for table in tables:
                    for key, tensor in table.items():
                        if tensor is not None and tensor.dtype is torch.float32 and not is_packed(tensor):
                            if isinstance(tensor, nn.Parameter):
                                self._learned[tensor.untyped_storage()] = _Learned()
                            undo.callback(table.__setitem__, key, tensor)
                            table[key] = _Half(tensor.detach())
            yield

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._modules.append(name)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._modules.pop()


def outputs(output: Any) -> dict[str, torch.Tensor]:
    """The floating-point tensors at the top level of what a model returns, by name."""
    values = output if isinstance(output, Mapping) else {"output": output}
    return {key: v for key, v in values.items() if isinstance(v, torch.Tensor) and v.is_floating_point()}


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether this holds 4-bit weights, which may be stored under any dtype."""
    return hasattr(tensor, "quant_state")


def _attention_for_fp32(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Torch picks the kernel by the dtype that a tensor says it has, and CUDA's others take only 16 bits."""
    on_cuda = any(weight.is_cuda for weight in model.parameters())
    return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if on_cuda else contextlib.nullcontext()


def _as_half(tensor: torch.Tensor) -> torch.Tensor:
    return _Half(tensor) if tensor.dtype is torch.float32 else tensor


def _exact(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, _Half):
        return tensor.exact
    return tensor.float() if tensor.dtype is torch.float16 else tensor


def _widened(values: Any) -> list[Any]:
    return [torch.float32 if value is torch.float16 else map_tensors(_exact, value) for value in values]


def _target(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    first = func._schema.arguments[0].alias_info if func._schema.arguments else None
    return args[0] if first is not None and first.is_write else kwargs.get("out")


def _gives_half(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if (target := _target(func, args, kwargs)) is not None:
        return target.dtype is torch.float16
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.dtype):
            return value is torch.float16
    tensors = list(_float_tensors([*args, *kwargs.values()]))
    if torch.Tag.pointwise in func.tags or func is torch.ops.aten.cat.default:
        # By torch's rules of promotion, a tensor with no dimensions yields to one that has some.
        tensors = [tensor for tensor in tensors if tensor.dim()] or tensors
        return bool(tensors) and all(tensor.dtype is torch.float16 for tensor in tensors)
    return bool(tensors) and tensors[0].dtype is torch.float16


def _float_tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _float_tensors(value)
        elif isinstance(value, torch.Tensor) and value.is_floating_point():
            yield value


def _is_guard(bounds: list[Any]) -> bool:
    return all(torch.as_tensor(bound).abs().min() >= _GUARD for bound in bounds if bound is not None)
