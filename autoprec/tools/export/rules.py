"""How each operator passes a power of two on. One that is not listed here lets none through, which is always safe."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from autoprec.core.tensors import floats
from autoprec.tools.export.exponents import UNCHANGED, Exponent
from autoprec.tools.inspection.unrounded import Operation

# Multiplying all operands by one positive number multiplies the result by it, or leaves a comparison as it was.
_PROPORTIONAL = """add sub rsub neg abs relu leaky_relu clamp clamp_min clamp_max hardtanh maximum minimum where
    masked_fill masked_scatter cat stack clone repeat roll flip tril triu constant_pad_nd embedding index index_select
    gather index_put _index_put_impl index_add index_copy scatter scatter_add sum mean cumsum amax amin max min topk
    sort std linalg_vector_norm avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices upsample_nearest2d
    upsample_bilinear2d upsample_bicubic2d gt ge lt le eq ne"""
# The result does not depend on the operand's scale.
_BLIND = """argmax argmin isinf isnan zero fill zeros_like ones_like empty_like full_like
    new_zeros new_ones new_empty new_full"""
# The names under which those operators take a number that stands for a value, and not for a dimension or a slope.
_NUMBERS = ("self", "other", "value", "min", "max", "min_val", "max_val")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "var": 2.0}

LARGEST_EPSILON = 1e-2

PRODUCTS: dict[str, tuple[str, str, str]] = {
    "mm": ("self", "mat2", ""),
    "bmm": ("self", "mat2", ""),
    "addmm": ("mat1", "mat2", "self"),
    "baddbmm": ("batch1", "batch2", "self"),
    "_grouped_mm": ("self", "mat2", "bias"),
    "grouped_mm_fallback": ("input", "weight", ""),
}
"""For each matrix product, the names of its two factors and of what it adds."""


class Reader(Protocol):
    """What a rule can ask of the trace, and tell it."""

    def exponent(self, value: Any) -> Exponent:
        """Of a tensor, or of a number or None, which no folding changes."""

    def is_zero(self, value: Any) -> bool:
        """Whether this is absent, or a constant zero, and so fits any exponent."""

    def equate(self, first: Exponent, second: Exponent) -> None: ...

    def epsilon(self, value: float, variance: torch.Tensor, exponent: Exponent) -> None: ...


def follow(operation: Operation, reader: Reader) -> Exponent:
    """Tell `reader` what the operation demands of its operands, and return the exponent of its result."""
    name = "attention" if operation.name.startswith("_scaled_dot_product") else operation.name
    return _RULES.get(name, _opaque)(operation, reader)


def _shared(reader: Reader, values: Iterable[Any], *known: Exponent) -> Exponent:
    exponents = [*known, *(reader.exponent(value) for value in values if not reader.is_zero(value))]
    for other in exponents[1:]:
        reader.equate(exponents[0], other)
    return exponents[0] if exponents else UNCHANGED


def _operands(operation: Operation) -> list[torch.Tensor]:
    return list(floats({key: value for key, value in operation.arguments.items() if key != "out"}))


def _opaque(operation: Operation, reader: Reader) -> Exponent:
    return _shared(reader, _operands(operation), UNCHANGED)


def _proportional(operation: Operation, reader: Reader) -> Exponent:
    if operation.arguments.get("reduce") is not None:
        return _opaque(operation, reader)
    named = [operation.arguments.get(key) for key in _NUMBERS]
    numbers = [value for value in named if isinstance(value, int | float) and math.isfinite(value)]
    integers = [value for value in named if isinstance(value, torch.Tensor) and not value.is_floating_point()]
    return _shared(reader, [*_operands(operation), *numbers, *integers])


def _add(operation: Operation, reader: Reader) -> Exponent:
    values, number = operation.arguments["self"], operation.arguments["other"]
    if isinstance(number, float) and 0 < number <= LARGEST_EPSILON and values.numel() and values.min() >= 0:
        exponent = reader.exponent(values)
        reader.epsilon(number, values, exponent)
        return exponent
    return _proportional(operation, reader)


def _cast(operation: Operation, reader: Reader) -> Exponent:
    dtype = operation.arguments.get("dtype") or torch.float32
    return (_proportional if dtype.is_floating_point else _opaque)(operation, reader)


def _copy(operation: Operation, reader: Reader) -> Exponent:
    if not operation.arguments["self"].is_floating_point():
        return _opaque(operation, reader)
    return reader.exponent(operation.arguments["src"])


def _blind(operation: Operation, reader: Reader) -> Exponent:
    return reader.exponent(operation.arguments.get("value"))


def _multiply(operation: Operation, reader: Reader) -> Exponent:
    return reader.exponent(operation.arguments["self"]) + reader.exponent(operation.arguments["other"])


def _divide(operation: Operation, reader: Reader) -> Exponent:
    if operation.arguments.get("rounding_mode"):
        return _opaque(operation, reader)
    return reader.exponent(operation.arguments["self"]) - reader.exponent(operation.arguments["other"])


def _power(operation: Operation, reader: Reader) -> Exponent:
    power = operation.arguments.get("exponent", _POWERS.get(operation.name))
    if not isinstance(power, int | float):
        return _opaque(operation, reader)
    return reader.exponent(operation.arguments["self"]) * power


def _product(operation: Operation, reader: Reader) -> Exponent:
    left, right, added = map(operation.arguments.get, PRODUCTS.get(operation.name, ("input", "weight", "bias")))
    return _shared(reader, [added], reader.exponent(left) + reader.exponent(right))


def _attention(operation: Operation, reader: Reader) -> Exponent:
    query, key, value, *others = _operands(operation)
    _shared(reader, others, UNCHANGED, reader.exponent(query) + reader.exponent(key))
    return reader.exponent(value)


def _norm(operation: Operation, reader: Reader) -> Exponent:
    arguments = operation.arguments
    rows = arguments["input"].flatten(-len(arguments["normalized_shape"]))
    variance = rows.var(-1, correction=0) if operation.name == "native_layer_norm" else rows.square().mean(-1)
    epsilon = torch.finfo(torch.float32).eps if arguments.get("eps") is None else arguments["eps"]
    reader.epsilon(epsilon, variance, reader.exponent(arguments["input"]) * 2)
    return _shared(reader, [arguments.get("bias")], reader.exponent(arguments.get("weight")))


_RULES: dict[str, Callable[[Operation, Reader], Exponent]] = {
    **dict.fromkeys(_PROPORTIONAL.split(), _proportional),
    **dict.fromkeys(_BLIND.split(), _blind),
    **dict.fromkeys([*PRODUCTS, "convolution"], _product),
    **dict.fromkeys([*_POWERS, "pow"], _power),
    **dict.fromkeys(["native_layer_norm", "_fused_rms_norm"], _norm),
    "add": _add,
    "_to_copy": _cast,
    "copy": _copy,
    "mul": _multiply,
    "div": _divide,
    "attention": _attention,
}
