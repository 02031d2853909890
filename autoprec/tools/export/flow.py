"""Follows a model's data flow, to learn which weights can be multiplied together without changing its outputs."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from autoprec.core.plan.policy import FP16_MIN_SUBNORMAL
from autoprec.tools.export.exponents import UNCHANGED, Demands, Epsilon, Exponent, Magnitudes, Part, Place, Stored
from autoprec.tools.export.influence import Influence, Node, typical
from autoprec.tools.export.rules import PRODUCTS, follow
from autoprec.tools.inspection.inference import largest
from autoprec.tools.inspection.unrounded import Activation, Operation, UnroundedPass

_FP16_STEP_BELOW_ONE = 2.0**-11


@dataclasses.dataclass(frozen=True)
class _Weight:
    """A weight or a cast of it. Its first real use tells whether the model adds an offset to it."""

    name: str


@dataclasses.dataclass(frozen=True)
class _Projection:
    """A linear layer's output. Each use tells which of its channels belong together, as a fused layer's values do."""

    source: Exponent
    weight: str
    dim: int
    bias: str | None
    activation: Activation | None = None


class Flow(UnroundedPass):
    """Run it on some batches, then take `finish()`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.weights = saved_weights(model)
        self._demands = Demands()
        self._parts: dict[Part, Exponent] = {}
        self._place = Place("", "")
        self._influence = Influence()
        self._activations_found: list[tuple[Activation, Exponent, Magnitudes, Node]] = []
        # What each storage holds, unless no folding changes it. Views share their storage, and so its exponent.
        self._contents = WeakIdKeyDictionary()
        for name, weight in self.weights.items():
            if not (_fills_storage(weight) and weight.is_contiguous()):
                weight.data = weight.data.clone(memory_format=torch.contiguous_format)
            self._contents[weight.untyped_storage()] = _Weight(name)

    def finish(self) -> Demands:
        by_weight: dict[str, list[Part]] = {}
        for part in self._parts:
            by_weight.setdefault(part.weight, []).append(part)
            self._measure_weight(part)
        for name, parts in by_weight.items():
            self._place = Place(_owner(name), "a weight that is used in two ways")
            for first, second in itertools.combinations(parts, 2):
                if first.overlaps(second):
                    self.equate(self._parts[first], self._parts[second])
                    if first.offset != second.offset:
                        self.equate(self._parts[first], UNCHANGED)
        return self._demands

    def idle_modules(self) -> list[str]:
        """The modules with a matrix that no batch has used. Nothing is known of their place in the flow."""
        used = {part.weight for part in self._parts}
        idle = [name for name, weight in self.weights.items() if name not in used and weight.squeeze().dim() > 1]
        return list(dict.fromkeys(map(_owner, idle)))

    def before(self, operation: Operation) -> _Weight | _Projection | Exponent:
        self._influence.before(operation)
        self._place = Place(operation.module, operation.name)
        target = operation.target
        if target is None:
            return self._deferred(operation) or follow(operation, self)
        exponent = follow(operation, self)
        if _fills_storage(target) or (self._content(target) is None and not _whole_storage(target).any()):
            return exponent
        # The rest of the storage keeps its exponent, so the new values must have the same.
        self.equate(exponent, self.exponent(target))
        return self._content(target) or UNCHANGED

    def after(self, operation: Operation, noted: Any, result: torch.Tensor, activation: Activation | None) -> None:
        self._influence.after(result)
        if isinstance(noted, _Projection) and operation.target is None:
            noted = dataclasses.replace(noted, activation=activation)
        elif activation and not isinstance(noted, _Weight | _Projection):
            self._measure(activation, noted, result, activation.peak)
        if noted:
            self._contents[result.untyped_storage()] = noted
        else:
            self._contents.pop(result.untyped_storage(), None)

    def returned(self, tensors: list[torch.Tensor]) -> None:
        self._place = Place("", "the model's output")
        for tensor in tensors:
            self.equate(self.exponent(tensor), UNCHANGED)
        self._influence.returned(tensors)
        for activation, exponent, magnitudes, node in self._activations_found:
            if activation.matters:
                self._demands.store(Stored(activation.module, exponent, is_weight=False), magnitudes, node.influence)
        self._activations_found.clear()

    def exponent(self, value: Any) -> Exponent:
        content = self._content(value)
        if isinstance(content, _Weight):
            return self._unknown(Part(content.name))
        if isinstance(content, _Projection):
            return self._read_projection(content, value)
        return content or UNCHANGED

    def is_zero(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return self._content(value) is None and not value.any()
        return not value

    def equate(self, first: Exponent, second: Exponent) -> None:
        self._demands.equate(first, second, self._place)

    def epsilon(self, value: float, variance: torch.Tensor, exponent: Exponent) -> None:
        # A row of zeros comes out the same with any epsilon.
        shares = value / (variance[variance > 0] + value)
        share = float(shares.double().square().mean().sqrt()) if shares.numel() else 0.0
        key = Epsilon(self._place.module, value, exponent)
        self._demands.epsilons[key] = max(share, self._demands.epsilons.get(key, 0.0))

    def _content(self, value: Any) -> Any:
        return self._contents.get(value.untyped_storage()) if isinstance(value, torch.Tensor) else None

    def _deferred(self, operation: Operation) -> _Weight | _Projection | Exponent | None:
        """The result of an operation that takes a weight as it is stored, where that tells more than a rule."""
        arguments = operation.arguments
        if operation.name in PRODUCTS:
            return self._projection(*map(arguments.get, PRODUCTS[operation.name]))
        if isinstance(weight := self._content(arguments.get("self")), _Weight):
            if operation.name == "_to_copy" and arguments.get("dtype") is torch.float32:
                return weight
            if operation.name == "add" and isinstance(number := arguments["other"], int | float):
                return self._unknown(Part(weight.name, offset=number * arguments.get("alpha", 1)))
        return None

    def _projection(self, rows: Any, matrix: Any, bias: Any) -> _Projection | None:
        dim = self._channel_dim(matrix)
        if dim is None or not (bias is None or (bias.dim() == 1 and self._channel_dim(bias) == 0)):
            return None
        bias_name = None if bias is None else self._content(bias).name
        return _Projection(self.exponent(rows), self._content(matrix).name, dim, bias_name)

    def _channel_dim(self, view: torch.Tensor) -> int | None:
        """The dimension of a weight that is the last one of this view of it."""
        content = self._content(view)
        weight = self.weights[content.name] if isinstance(content, _Weight) else None
        if weight is None or weight.untyped_storage() is not view.untyped_storage():
            return None
        last = (view.shape[-1], view.stride(-1))
        dims = [dim for dim in range(weight.dim()) if (weight.shape[dim], weight.stride(dim)) == last]
        return dims[0] if dims and view.storage_offset() // last[1] % last[0] == 0 else None

    def _read_projection(self, projection: _Projection, view: torch.Tensor) -> Exponent:
        channels = _channels(view, self.weights[projection.weight].shape[projection.dim])
        part = Part(projection.weight, projection.dim, channels) if channels else Part(projection.weight)
        exponent = projection.source + self._unknown(part)
        if projection.bias is not None:
            self.equate(exponent, self._unknown(Part(projection.bias, 0, channels)))
        if projection.activation and view.numel():
            self._measure(projection.activation, exponent, view, largest(view))
        return exponent

    def _unknown(self, part: Part) -> Exponent:
        return self._parts.setdefault(part, Exponent.of(part))

    def _measure_weight(self, part: Part) -> None:
        values = weight = self.weights[part.weight].detach()
        if part.channels is not None:
            values = values.index_select(part.dim, flags(part.channels).nonzero().flatten().to(values.device))
        values = values + part.offset if part.offset else values
        # The stored value lies near minus the offset when the sum is small, and fp16 is coarse there.
        step = max(FP16_MIN_SUBNORMAL, abs(part.offset) * _FP16_STEP_BELOW_ONE)
        magnitudes = Magnitudes(largest(values), step / (typical(values) or math.inf))
        key = Stored(_owner(part.weight), self._parts[part], is_weight=True)
        self._demands.store(key, magnitudes, self._influence.of(weight).influence)

    def _measure(self, activation: Activation, exponent: Exponent, values: torch.Tensor, peak: float) -> None:
        magnitudes = Magnitudes(peak, FP16_MIN_SUBNORMAL / (typical(values) or math.inf))
        self._activations_found.append((activation, exponent, magnitudes, self._influence.of(values)))


def saved_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that a saved model keeps, and that can therefore be folded. A tied one has its first name."""
    dropped = getattr(model, "_keys_to_ignore_on_save", None) or ()
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and tensor.dtype is torch.float32 and name not in dropped:
            found.setdefault(tensor.data_ptr(), (name, tensor))
    return {name: tensor for name, tensor in found.values() if tensor.numel()}


def flags(channels: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(channels), dtype=torch.bool)


def _owner(weight: str) -> str:
    return weight.rpartition(".")[0]


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _channels(view: torch.Tensor, width: int) -> bytes | None:
    """Flags for the columns that a view touches in rows of this width. None if it touches all."""
    columns = torch.tensor([view.storage_offset() % width])
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if stride % width:
            columns = ((columns[:, None] + torch.arange(min(size, width)) * stride) % width).unique()
    if len(columns) in (0, width):
        return None
    return torch.zeros(width, dtype=torch.bool).index_fill_(0, columns, True).numpy().tobytes()
