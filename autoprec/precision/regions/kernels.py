"""A matrix product of 16-bit operands whose fp32 sums are not rounded.

A tensor core sums in fp32 and then rounds to 16 bits. `out_dtype=torch.float32` skips that rounding at no
cost. Which devices and versions of torch have it varies, so each device is tried once.
"""

from __future__ import annotations

from typing import Any

import torch

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import has_kernel, without_dispatch_modes
from autoprec.core.memory import is_out_of_memory

_library = torch.library.Library("aten", "IMPL")
# Whether the kernel works, by device, dtype and whether there is a bias.
_tried: dict[tuple[torch.device, torch.dtype, bool], bool] = {}


def mm_fp32(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`left @ right + bias` in fp32, for operands of one dtype. Autocast must be off, and there is no derivative."""
    if torch.compiler.is_compiling():
        product: torch.Tensor = _compiled_mm(left, right)
        return product if bias is None else product + bias
    if not has_fp32_results(left.device, left.dtype):
        product = torch.mm(left.float(), right.float())
    elif left.is_cuda and torch.backends.cuda.matmul.allow_fp16_accumulation:
        # cuBLAS refuses an fp32 result while it may sum in fp16.
        with patched(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):
            return mm_fp32(left, right, bias)
    elif bias is not None and _adds_bias(left.device, left.dtype):
        return torch.addmm(bias.float(), left, right, out_dtype=torch.float32)
    else:
        product = torch.mm(left, right, out_dtype=torch.float32)
    return product if bias is None else product.add_(bias)


def has_fp32_results(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `device` has the kernel. If not, as for bf16 before Ampere, the product runs at fp32's speed."""
    return dtype is not torch.float32 and _works(device, dtype, with_bias=False)


def _adds_bias(device: torch.device, dtype: torch.dtype) -> bool:
    """Early versions refuse an fp32 bias, and some have added it wrongly."""
    return _works(device, dtype, with_bias=True)


def _works(device: torch.device, dtype: torch.dtype, with_bias: bool) -> bool:
    key = device, dtype, with_bias
    if key not in _tried:
        try:
            _tried[key] = _gives_the_right_sum(*key)
        except RuntimeError as error:
            # A full device says nothing about the kernel, so the next product tries again.
            if not is_out_of_memory(error):
                _tried[key] = False
    return _tried.get(key, False)


def _gives_the_right_sum(device: torch.device, dtype: torch.dtype, with_bias: bool) -> bool:
    if device.type == "cpu":
        _add_cpu_kernels()
    # A pass that is being measured must not see this.
    with (
        without_dispatch_modes(),
        torch.autocast(device.type, enabled=False),
        patched(torch.backends.cuda.matmul, "allow_fp16_accumulation", False),
    ):
        operand = torch.full((32, 32), 64.0, dtype=dtype, device=device)
        bias = torch.arange(32, dtype=torch.float32, device=device) * with_bias
        operands = (bias, operand, operand) if with_bias else (operand, operand)
        product: Any = torch.addmm if with_bias else torch.mm
        return bool((product(*operands, out_dtype=torch.float32) == 32 * 64 * 64 + bias).all())


def _add_cpu_kernels() -> None:
    """For rehearsal. They replace nothing, and unlike a plain upcast they show a dispatch mode 16-bit operands."""

    def mm(left: Any, right: Any, out_dtype: torch.dtype) -> Any:
        return torch.mm(left.float(), right.float()).to(out_dtype)

    def addmm(bias: Any, left: Any, right: Any, out_dtype: torch.dtype, **factors: Any) -> Any:
        return torch.addmm(bias.float(), left.float(), right.float(), **factors).to(out_dtype)

    for name, kernel in (("mm.dtype", mm), ("addmm.dtype", addmm)):
        if not has_kernel(f"aten::{name}", "CPU"):
            _library.impl(name, kernel, "CPU")


# Inductor lowers `out_dtype` only for some devices and versions. It calls an operator of ours as it is.
@torch.library.custom_op("autoprec::mm_fp32", mutates_args=())
def _compiled_mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return mm_fp32(left, right)


@_compiled_mm.register_fake
def _(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32)
