"""CUDA's autocast rules, as kernels that a CPU rehearsal puts in torch's dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoprec._compat.torch_private import has_kernel, operator_names
from autoprec.core.tensors import HALVES, cast

# CUDA's lists in ATen/autocast_mode.h, less `NORMS` and the operations that a CPU already treats alike.
IN_FP32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus native_layer_norm rms_norm cosine_similarity
    dist pdist renorm logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d norm.Scalar norm.ScalarOpt_dim
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa frobenius_norm.dim nuclear_norm nuclear_norm.dim"""
IN_FP32_UNLESS_TYPED = """softmax.int log_softmax.int cumprod cumsum sum sum.dim_IntList linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord"""
IN_FAST_FORMAT = """einsum mv addmv addr convolution _convolution chain_matmul linalg_multi_dot gru_cell lstm_cell
    rnn_tanh_cell rnn_relu_cell"""
IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add grid_sampler"
# These have a rule in bf16 too. Both formats can be rehearsed at once, and an operator takes only one kernel.
NORMS = "layer_norm group_norm"
# CUDA has no rule for these, and the CPU's raises on a mix of fp16 and bf16.
WITHOUT_RULE = "cat stack index_copy"
# CUDA has no rule for this either, and has an fp16 kernel that a CPU lacks.
NO_FP16_ON_A_CPU = "avg_pool3d"


def operators(names: str) -> Iterator[Any]:
    for name in names.split():
        packet, _, overload = name.partition(".")
        yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def cuda_rules(library: torch.library.Library) -> None:
    rules = {
        IN_FP32: _fp32,
        # A CPU has no fp16 kernel for its fused LSTM.
        "mkldnn_rnn_layer": _fp32,
        IN_FP32_UNLESS_TYPED: _fp32_unless_typed,
        IN_FAST_FORMAT: _fast_format,
        IN_WIDEST: _widest,
    }
    for names, rule in rules.items():
        _install_rule(library, names, rule)
    _install_rule(library, "binary_cross_entropy", _refused)
    for operator in _ruled_on_a_cpu_alone():
        kernel: Callable[..., Any] = torch.library.fallthrough_kernel
        if operator.name().startswith(("aten::fft_", "aten::stft")):
            kernel = functools.partial(_fourier, operator)
        elif operator in operators(NO_FP16_ON_A_CPU):
            kernel = functools.partial(_rounded, operator)
        library.impl(operator, kernel, "AutocastCPU")


def norm_rules(library: torch.library.Library) -> None:
    _install_rule(library, NORMS, _norm)


def _install_rule(library: torch.library.Library, names: str, rule: Callable[..., Any]) -> None:
    for operator in operators(names):
        # CUDA's lists grow with torch's version.
        if _has_rule(operator.name(), "CUDA") or _has_rule(operator.name(), "CPU"):
            library.impl(operator, functools.partial(_autocast, operator, rule), "AutocastCPU")


def _has_rule(name: str, device: str) -> bool:
    return has_kernel(name, f"Autocast{device}")


@functools.cache
def _ruled_on_a_cpu_alone() -> list[Any]:
    """A CPU widens these, and CUDA leaves them in fp16: cross-entropy, FFTs, SVD and the like, and some pooling."""
    names = [name for name in operator_names() if name.startswith("aten::")]
    alone = {name.removeprefix("aten::") for name in names if _has_rule(name, "CPU") and not _has_rule(name, "CUDA")}
    # CUDA's kernel for `trace` is a `sum`, whose rule widens it.
    return list(operators(" ".join(alone - {"mkldnn_rnn_layer", "trace", *WITHOUT_RULE.split()})))


def _rounded(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return _autocast(operator, _fp32, *args, **kwargs).to(args[0].dtype)


def _fourier(operator: Any, signal: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A CPU has no FFT in fp16. cuFFT has one, for sizes that are powers of two."""
    wider = {torch.float16: torch.float32, torch.complex32: torch.complex64}
    wide = cast((signal, *args), torch.float32) if signal.dtype in wider else (signal, *args)
    with torch.autocast("cpu", enabled=False):
        result: torch.Tensor = operator(wide[0].to(wider.get(signal.dtype, signal.dtype)), *wide[1:], **kwargs)
    if signal.dtype not in wider:
        return result
    declared = operator._schema.arguments[1:]
    given = {one.name: one.default_value for one in declared} | dict(
        zip((one.name for one in declared), args, strict=False)
    )
    sizes = given.get("n_fft") or given.get("n") or given.get("s")
    if not sizes:
        dims = range(signal.dim()) if given["dim"] is None else _listed(given["dim"])
        # A transform between real and complex numbers has the size of its real side.
        sizes = [(signal if result.is_complex() else result).shape[dim] for dim in dims]
    if any(size & (size - 1) for size in _listed(sizes) if size > 0):
        raise RuntimeError(f"in fp16, CUDA's FFT takes only sizes that are powers of two, not {sizes}. Pass it fp32.")
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


def _listed(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value)


def _autocast(operator: Any, rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    torch.set_autocast_enabled("cpu", False)
    try:
        return operator(*rule(args, kwargs), **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", True)


def _fp32(args: Any, kwargs: Any) -> Any:
    return cast(args, torch.float32)


def _fp32_unless_typed(args: Any, kwargs: Any) -> Any:
    typed = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return args if typed else cast(args, torch.float32)


def _norm(args: Any, kwargs: Any) -> Any:
    # bf16 keeps the CPU's rule, except that a CPU refuses an fp32 input with 16-bit weights, as after a wide region.
    is_wide = torch.get_autocast_dtype("cpu") is torch.float16 or args[0].dtype is torch.float32
    return cast(args, torch.float32) if is_wide else args


def _fast_format(args: Any, kwargs: Any) -> Any:
    return cast(args, torch.get_autocast_dtype("cpu"), only=(*HALVES, torch.float32))


def _widest(args: Any, kwargs: Any) -> Any:
    mixed = any(isinstance(value, torch.Tensor) and value.dtype is torch.float32 for value in args)
    return cast(args, torch.float32) if mixed else args


def _refused(args: Any, kwargs: Any) -> Any:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, on the values before the sigmoid."
    )
