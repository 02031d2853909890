"""A linear layer's arithmetic, forward and backward, where autocast's will not do."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from autoprec._compat.torch_private import is_batch_of_gradients, is_transformed
from autoprec.backends.shards import is_gathered
from autoprec.core.tensors import with_values
from autoprec.precision.regions.kernels import mm_fp32

# Rescaling brings a tensor's largest magnitude to this, the last power of two that fp16 holds.
_PEAK = 2.0**15
# Keeps a tensor of zeros from being divided by zero.
_LEAST_UNIT = 2.0**-120

Load = Callable[[], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """How a product is computed."""

    operands: torch.dtype
    # Whether the sums stay in fp32. Otherwise they are rounded to the operands' dtype.
    fp32_result: bool
    # Whether each operand is first scaled into fp16's range, gradients too.
    rescaled: bool


def product(
    inputs: torch.Tensor, weight: torch.Tensor | Load, bias: torch.Tensor | None, how: Arithmetic
) -> torch.Tensor:
    """`inputs @ weight.T + bias`. A `weight` that is a function is frozen, and is loaded for each use."""
    matrix, load = (weight, None) if isinstance(weight, torch.Tensor) else (None, weight)
    with torch.autocast(inputs.device.type, enabled=False):
        compiling = torch.compiler.is_compiling()
        if not compiling and is_transformed():
            # The kernels below have no rule for a batch of gradients or for tangents.
            exact = F.linear(inputs.float(), _matrix(matrix, load).float(), None if bias is None else bias.float())
            return exact if how.fp32_result else exact.to(how.operands)
        link, is_shard = None, not compiling and matrix is not None and any(map(is_gathered, (matrix, matrix._base)))
        if not compiling and torch.is_grad_enabled() and inputs.requires_grad and _is_trained(matrix):
            # A second derivative needs a way back to `inputs`. This is one that does not keep them in memory.
            link = with_values(inputs, inputs.new_empty(()).expand(inputs.shape))
        output: torch.Tensor = _Product.apply(inputs, matrix, bias, _Extras(how, load, link, is_shard))
        return output


@dataclasses.dataclass(frozen=True)
class _Extras:
    """The arguments of a product that autograd need not track."""

    how: Arithmetic
    load: Load | None
    link: torch.Tensor | None
    is_gathered: bool


class _Operand(NamedTuple):
    """A matrix as it is multiplied. Its true values are `values * unit`."""

    values: torch.Tensor
    unit: torch.Tensor | None

    def transposed(self) -> _Operand:
        return _Operand(self.values.t(), self.unit)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Any, weight: Any, bias: Any, extras: _Extras) -> Any:
        how = extras.how
        matrix, trained = _matrix(weight, extras.load), ctx.needs_input_grad[1]
        left, right = _operand(inputs, how), _operand(matrix, how)
        # Backward converts a frozen weight again. Keeping the copies would hold the model twice.
        kept = (left.values, left.unit, None if extras.is_gathered else right.values) if trained else (None, None, None)
        ctx.save_for_backward(weight, right.unit, *kept)
        ctx.how, ctx.load, ctx.link = how, extras.load, extras.link
        ctx.fp32_inputs = inputs.dtype is torch.float32
        return _multiply(left, right.transposed(), how.fp32_result, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        # A graph is being built for a second derivative, or there is a batch of gradients.
        plain = not torch.compiler.is_compiling() and (
            torch.is_grad_enabled() or is_transformed() or is_batch_of_gradients(gradient)
        )
        with torch.autocast(gradient.device.type, enabled=False):
            to_inputs, to_weight = _plain_gradients(ctx, gradient) if plain else _gradients(ctx, gradient)
            to_bias = gradient.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return to_inputs, to_weight, to_bias, None


def _gradients(ctx: Any, gradient: torch.Tensor) -> tuple[Any, Any]:
    weight, right_unit, left, left_unit, right = ctx.saved_tensors
    how, to_inputs, to_weight = ctx.how, None, None
    operand = _operand(gradient, how)
    if ctx.needs_input_grad[0]:
        converted = (
            _operand(_matrix(weight, ctx.load), how, right_unit) if right is None else _Operand(right, right_unit)
        )
        # An fp32 input gets its gradient without a rounding and a cast.
        to_inputs = _multiply(operand, converted, how.rescaled or (how.fp32_result and ctx.fp32_inputs))
    if ctx.needs_input_grad[1]:
        to_weight = _multiply(operand.transposed(), _Operand(left, left_unit), how.fp32_result)
    return to_inputs, to_weight


def _plain_gradients(ctx: Any, gradient: torch.Tensor) -> tuple[Any, Any]:
    """The same in ordinary fp32 operations, which autograd can differentiate again at any magnitude."""
    weight, _, left, left_unit, _ = ctx.saved_tensors
    gradient, to_inputs, to_weight = gradient.float(), None, None
    if ctx.needs_input_grad[0]:
        to_inputs = gradient @ _matrix(weight, ctx.load).float()
    if ctx.needs_input_grad[1]:
        inputs = left.float() if left_unit is None else left * left_unit
        linked = ctx.link is not None and torch.is_grad_enabled()
        to_weight = gradient.t() @ (with_values(ctx.link, inputs.detach()) if linked else inputs.detach())
    return to_inputs, to_weight


def _operand(tensor: torch.Tensor, how: Arithmetic, unit: torch.Tensor | None = None) -> _Operand:
    if not how.rescaled or tensor.dtype is torch.float16 or not tensor.numel():
        return _Operand(tensor.to(how.operands), None)
    if unit is None:
        # The unit comes from the tensor itself, on its device: no batch can outgrow it, and nothing syncs.
        # It has dimensions, as a scalar would not promote a bf16 tensor to fp32.
        peak = torch.linalg.vector_norm(tensor, math.inf, dim=(0, 1), keepdim=True, dtype=torch.float32)
        # peak / _PEAK + _LEAST_UNIT, in one kernel.
        unit = torch.rsub(peak, _LEAST_UNIT, alpha=-1 / _PEAK)
    if torch.compiler.is_compiling():
        return _Operand((tensor / unit).half(), unit)
    return _Operand(torch.div(tensor, unit, out=torch.empty_like(tensor, dtype=torch.float16)), unit)


def _multiply(left: _Operand, right: _Operand, fp32_result: bool, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not fp32_result:
        if bias is None:
            return torch.mm(left.values, right.values)
        return torch.addmm(bias.to(left.values.dtype), left.values, right.values)
    units = [unit for unit in (left.unit, right.unit) if unit is not None]
    if not units:
        return mm_fp32(left.values, right.values, bias)
    result, unit = mm_fp32(left.values, right.values), units[0] * units[1] if len(units) == 2 else units[0]
    if torch.compiler.is_compiling():
        # Not in place: torch 2.11 compiles a wrong gradient for a result that aliases an intermediate one.
        return result * unit if bias is None else result * unit + bias
    return result.mul_(unit) if bias is None else torch.addcmul(bias, result, unit, out=result)


def _matrix(weight: torch.Tensor | None, load: Any) -> torch.Tensor:
    return load() if weight is None else weight


def _is_trained(weight: torch.Tensor | None) -> bool:
    return weight is not None and weight.requires_grad
