"""A hand-written RMS norm as torch's one kernel, which reads and writes 16 bits and computes in fp32."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from autoprec._compat.torch_private import without_autocast
from autoprec.backends.shards import can_replace, shape_of
from autoprec.core.tensors import HALVES
from autoprec.speedups.fusions.probing import by_settings, names_read, operations_of

_OPERATIONS = {"_to_copy", "detach", "pow", "mul", "mean", "add", "rsqrt", "sqrt", "div", "reciprocal"}
_DTYPES = (torch.float32, *HALVES)


def find(module: nn.Module) -> tuple[Any, ...] | None:
    """The names of its weight and its epsilon, what it adds to the weight, and its result's dtype for each pair."""
    weights = [weight for weight in module._parameters.values() if weight is not None]
    is_candidate = len(weights) == 1 and len(shape_of(weights[0])) == 1 and not (module._modules or module._buffers)
    found: tuple[Any, ...] | None = _probe(module) if is_candidate else None
    return found


def covered(module: nn.Module, form: Any) -> list[nn.Module]:
    return [module]


@by_settings
def _probe(module: Any) -> tuple[Any, ...] | None:
    name, size = next((name, shape_of(weight)[0]) for name, weight in module._parameters.items() if weight is not None)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(size, generator=generator, device="cpu", dtype=torch.float32)
    # From rows in which epsilon is all of the denominator to rows in which it is none. Their mean is not zero.
    sizes = torch.logspace(-8, 3, 12, device="cpu", dtype=torch.float32).view(2, 6, 1)
    inputs = (torch.randn(2, 6, size, generator=generator, device="cpu", dtype=torch.float32) + 1) * sizes

    def result(of_inputs: torch.dtype, of_weight: torch.dtype) -> Any:
        output, operations = operations_of(module, inputs.to(of_inputs), **{name: weight.to(of_weight)})
        return output if {operation for operation, _ in operations} <= _OPERATIONS else None

    if not torch.is_tensor(found := result(torch.float32, torch.float32)):
        return None
    numbers = [one for one in names_read(module) if type(vars(module).get(one)) is float]
    for epsilon, offset in itertools.product(numbers, (0, 1)):
        expected = inputs * torch.rsqrt(inputs.square().mean(-1, True) + getattr(module, epsilon)) * (weight + offset)
        if found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-5, atol=0):
            dtypes = {pair: result(*pair).dtype for pair in itertools.product(_DTYPES, _DTYPES)}
            return name, epsilon, offset, dtypes
    return None


def run(region: Any, form: tuple[Any, ...], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    (name, epsilon, offset, dtypes), module = form, region.module
    inputs = args[0] if len(args) == 1 and not kwargs and find(module) == form else None
    # The kernel's result is contiguous, and the model may rely on its input's strides.
    if type(inputs) is not torch.Tensor or inputs.is_nested or not inputs.is_contiguous():
        return region.call_inner(*args, **kwargs)
    weight = module._parameters[name]
    pair, shape = (inputs.dtype, weight.dtype), weight.shape
    if pair not in dtypes or inputs.shape[-1:] != shape or not inputs.numel() or not can_replace(weight):
        return region.call_inner(*args)
    result = dtypes[pair]
    common = torch.promote_types(inputs.dtype, result)
    # Autocast would upcast the input first.
    with without_autocast():
        if not offset and inputs.dtype is weight.dtype is result:
            return F.rms_norm(inputs, shape, weight, getattr(module, epsilon))
        weight = weight.to(common) + offset if offset else weight.to(common)
        return F.rms_norm(inputs.to(common), shape, weight, getattr(module, epsilon)).to(result)
