"""Gives each operator its CUDA kernel: the CPU's, or a Python function where CUDA can do more than the CPU."""

import enum
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch._ops import OpOverload

from simulated_cuda.cards import CARD
from simulated_cuda.library import native

aten = torch.ops.aten
ATEN = torch.library.Library("aten", "IMPL")
_OWN = torch.library.Library("simulated_cuda", "DEF")


class Trait(enum.IntFlag):
    """How an operator differs from the rest. native/kernel.h has the same values."""

    NONE = 0
    VIEW = 1
    ALLOCATES = 2
    COPIES = 4
    INDEXES = 8
    SYNCS = 16
    SUMS_IN_FP32 = 32
    ROUNDS_SCALARS = 64


_TRAITS = {
    name: trait
    for trait, names in {
        Trait.VIEW: "set_ resize_ is_set_to",
        Trait.ALLOCATES: "empty empty_strided",
        Trait.COPIES: "copy_",
        Trait.INDEXES: "index _index_put_impl_",
        Trait.SYNCS: "_local_scalar_dense equal nonzero masked_select bincount _unique2 unique_dim unique_consecutive",
        Trait.SUMS_IN_FP32: "mm addmm bmm baddbmm convolution convolution_backward avg_pool3d trace",
        Trait.ROUNDS_SCALARS: "mul mul_ div div_",
    }.items()
    for name in names.split()
}
# torch has one kernel of these for all devices, which would look for CUDA's own code.
_DEVICE_SWITCHES = ("aten::copy_", "aten::convolution", "aten::convolution_backward")


def install() -> None:
    for op in (aten._softmax, aten._log_softmax):
        implement(op.default, functools.partial(_softmax, op))
    for op in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        implement(op.default, functools.partial(_softmax_backward, op))
    for op in (aten.mm, aten.addmm, aten.bmm):
        implement(op.dtype, functools.partial(_product_with_out_dtype, op))
        implement(op.dtype_out, functools.partial(_product_into, op))
    for op in (aten._fft_r2c, aten._fft_c2c, aten._fft_c2r):
        implement(op.default, functools.partial(_fft, op))
    for op in (aten.bitwise_left_shift, aten.bitwise_right_shift):
        ATEN.impl(op.Tensor_out, functools.partial(_shift_into, op), "CUDA")
    implement(aten.histc.default, _histogram)
    implement(aten._fused_rms_norm.default, _rms_norm)
    implement(aten._fused_rms_norm_backward.default, _rms_norm_backward)
    if CARD.capability == (9, 0):
        fused = _kernel(aten._grouped_mm.default, aten._grouped_mm)
        ATEN.impl("_grouped_mm", functools.partial(_grouped_product, fused), "CUDA")
    # CTC asks whether cuDNN would take it, and newer versions of torch ask about AMD's MIOpen too.
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        for overload in (name, f"{name}.Tensor") if hasattr(aten, name) else ():
            ATEN.impl(overload, lambda *arguments: False, "CUDA")
    ATEN.impl("record_stream", lambda tensor, stream: None, "CUDA")

    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        runs_on_cpu = has_kernel(name, "CPU") or name in _DEVICE_SWITCHES
        if name.startswith("aten::") and runs_on_cpu and not has_kernel(name, "CUDA"):
            _use_cpu_kernel(name.removeprefix("aten::"))


def implement(op: OpOverload, function: Callable) -> None:
    """Makes `function` the CUDA kernel of `op`. It gets and returns CPU tensors."""
    ATEN.impl(op, _kernel(op, function), "CUDA")


def _kernel(op: OpOverload, function: Callable) -> OpOverload:
    """An operator like `op` that runs `function`. It is one launch, and its temporaries take no device memory."""
    name = op.__name__.replace(".", "_")
    _OWN.define(name + "(" + str(op._schema).partition("(")[2], tags=op.tags)
    _OWN.impl(name, function, "CPU")
    native().register_kernel(b"simulated_cuda", name.encode(), Trait.NONE)
    return getattr(torch.ops.simulated_cuda, name).default


def _use_cpu_kernel(name: str) -> None:
    base, _, overload = name.partition(".")
    is_view = getattr(getattr(aten, base), overload or "default").is_view
    native().register_kernel(b"aten", name.encode(), Trait.VIEW if is_view else _TRAITS.get(base, Trait.NONE))


def _rms_norm(inputs: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    squares = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    factors = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * factors * (1 if weight is None else weight)).to(inputs.dtype).contiguous(), factors


def _rms_norm_backward(*arguments: object) -> tuple[Tensor, Tensor]:
    return torch._decomp.decompositions._fused_rms_norm_backward(*arguments)


def _softmax(op: Callable, scores: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return op(scores.float() if half_to_float else scores, dim, False)


def _softmax_backward(op: Callable, gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return op(gradient, output, dim, output.dtype).to(input_dtype)


def _product_with_out_dtype(op: Callable, *arguments: Tensor | torch.dtype, **factors: float) -> Tensor:
    *operands, out_dtype = arguments
    left, right = operands[-2:]
    if left.dtype is not right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if left.dtype is torch.bfloat16 and out_dtype is torch.float32 and not CARD.has_bf16:
        raise RuntimeError("BFloat16 input and Float output need compute capability 8.0 or higher")
    return op(*(operand.float() for operand in operands), **factors).to(out_dtype)


def _product_into(op: Callable, *arguments: Tensor | torch.dtype, out: Tensor, **factors: float) -> Tensor:
    result = _product_with_out_dtype(op, *arguments, **factors)
    return out.resize_(result.shape).copy_(result)


def _shift_into(op: Callable, values: Tensor, places: Tensor | int, *, out: Tensor) -> Tensor:
    """CUDA casts the operands to the dtype of `out` and then shifts. A CPU shifts and then casts."""
    result = op(values.to(out.dtype), places.to(out.dtype) if torch.is_tensor(places) else places)
    return out.resize_(result.shape).copy_(result)


def _grouped_product(fused: Callable, left: Tensor, *rest: object) -> Tensor:
    """Only bf16 has a kernel. Other dtypes get torch's portable code, which reads the offsets and loops."""
    if left.dtype is torch.bfloat16:
        return fused(left, *rest)
    return aten._grouped_mm.default.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), left, *rest)


def _fft(op: Callable, signal: Tensor, dims: list[int], normalization: int, last: int | bool) -> Tensor:
    if signal.dtype not in (torch.float16, torch.complex32):
        return op(signal, dims, normalization, last)
    result = op(signal.to(torch.complex64 if signal.is_complex() else torch.float32), dims, normalization, last)
    # The real side has the whole length, and the complex side may have only half of it.
    sizes = [(result if signal.is_complex() else signal).shape[dim] for dim in dims]
    if any(size.bit_count() > 1 for size in sizes):
        raise RuntimeError(f"cuFFT in half precision supports only sizes that are powers of two, but got {sizes}")
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


def _histogram(values: Tensor, *bins_and_range: float) -> Tensor:
    """CUDA's also takes integers, which is how transformers counts each expert's tokens."""
    return torch.histc(values.double(), *bins_and_range).to(values.dtype)
