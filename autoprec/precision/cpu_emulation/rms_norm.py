"""CUDA's kernels for the RMS norm, which a CPU lacks."""

from __future__ import annotations

from typing import Any

import torch

from autoprec._compat.torch_private import has_kernel

_library = torch.library.Library("aten", "IMPL")


def rms_norm(inputs: Any, shape: list[int], weight: Any, epsilon: float | None) -> tuple[Any, Any]:
    """CUDA's one kernel, for rehearsal. A CPU would run its parts, and keep an fp32 copy of the input."""
    wide, dims = inputs.to(torch.promote_types(inputs.dtype, torch.float32)), list(range(-len(shape), 0))
    factors = ((wide * wide).mean(dims, True) + (torch.finfo(wide.dtype).eps if epsilon is None else epsilon)).rsqrt_()
    result = wide * factors
    return (result if weight is None else result.mul_(weight)).to(inputs.dtype), factors


def rms_norm_backward(gradient: Any, inputs: Any, shape: list[int], factors: Any, weight: Any, wanted: Any) -> Any:
    normed, dims, wide = inputs * factors, list(range(-len(shape), 0)), gradient.to(factors.dtype)
    to_weight = (wide * normed).reshape(-1, *shape).sum(0).to(weight.dtype) if wanted[1] else None
    wide = wide if weight is None else wide * weight
    return ((wide - normed * (wide * normed).mean(dims, True)) * factors).to(inputs.dtype), to_weight


def add_rms_norm_backward() -> None:
    """For good, since a backward pass may come after the rehearsal. It replaces nothing."""
    if not has_kernel("aten::_fused_rms_norm_backward", "CPU"):
        _library.impl("_fused_rms_norm_backward", rms_norm_backward, "CPU")
