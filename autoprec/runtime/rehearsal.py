"""CPU rehearsal: CUDA's autocast rules and usable fp16 products on a CPU, for the length of a `with`.

Both are kernels in torch's dispatcher. A torch function mode would not survive checkpoint recomputation,
and a dispatch mode that counts work by dtype must still see fp16 operands.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoprec.runtime.patching import without_fused_encoders
from autoprec.runtime.tensors import HALVES, cast

# CUDA's lists in ATen/autocast_mode.h, less the operations that a CPU already treats alike.
IN_FP32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm cosine_similarity
    dist pdist renorm logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d norm.Scalar norm.ScalarOpt_dim"""
IN_FP32_UNLESS_TYPED = """softmax.int log_softmax.int cumprod cumsum sum sum.dim_IntList linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord"""
IN_FAST_FORMAT = "einsum mv addmv addr convolution linalg_multi_dot gru_cell lstm_cell"
IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add"
# CUDA has no rule for these, and the CPU's raises on a mix of fp16 and bf16.
WITHOUT_RULE = "cat stack index_copy"

PRODUCTS = """mm mm.out addmm addmm.out addmm_ bmm baddbmm convolution convolution_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"""

_AUTOCAST_KEYS = ("AutocastCUDA", "AutocastCPU")

_Install = Callable[[torch.library.Library], None]
_lock = threading.Lock()
_installed: dict[_Install, tuple[torch.library.Library, int]] = {}


@contextlib.contextmanager
def rehearsal(device_type: str, fast: torch.dtype) -> Iterator[None]:
    """Does nothing on a GPU or in an fp32 run. A bf16 run keeps the CPU's own rules, as stock does."""
    if device_type != "cpu" or fast is torch.float32:
        yield
        return
    rules = _cuda_rules if fast is torch.float16 else _mixed_norms
    with _holding(_either_format), _holding(rules), without_fused_encoders():
        yield


@contextlib.contextmanager
def _holding(install: _Install) -> Iterator[None]:
    with _lock:
        if install not in _installed:
            library = torch.library.Library("aten", "IMPL")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                install(library)
            _installed[install] = (library, 0)
        library, users = _installed[install]
        _installed[install] = (library, users + 1)
    try:
        yield
    finally:
        with _lock:
            library, users = _installed.pop(install)
            if users > 1:
                _installed[install] = (library, users - 1)
            else:
                library._destroy()


def _operators(names: str) -> Iterator[Any]:
    for name in names.split():
        packet, _, overload = name.partition(".")
        yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def _either_format(library: torch.library.Library) -> None:
    for operator in _operators(PRODUCTS):
        native = torch.library.get_kernel(operator, "CPU")
        library.impl(operator, functools.partial(_product, operator, native), "CPU", with_keyset=True)
    for operator in _operators(WITHOUT_RULE):
        library.impl(operator, torch.library.fallthrough_kernel, "AutocastCPU")


@functools.cache
def _slow_dtypes() -> tuple[torch.dtype, ...]:
    fast_bf16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return (torch.float16,) if fast_bf16 else HALVES


def _product(operator: Any, native: Any, keyset: Any, *args: Any, **kwargs: Any) -> Any:
    """16-bit operands, fp32 sums and a 16-bit result: a tensor core's arithmetic."""
    dtype = args[0].dtype
    if dtype not in _slow_dtypes() or args[1].dtype is not dtype:
        return native.call_boxed(keyset, *args, **kwargs)
    in_place = operator is torch.ops.aten.addmm_.default
    target = args[0] if in_place else kwargs.pop("out", None)
    wide = {key: cast(value, torch.float32) for key, value in kwargs.items()}
    result = operator.overloadpacket(*cast(args, torch.float32), **wide)
    if target is not None:
        return target.resize_(result.shape).copy_(result)
    if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
        # The second result is the log of the softmax's denominator, which the kernel keeps in fp32.
        return result[0].to(dtype), result[1]
    return cast(result, dtype, only=(torch.float32,))


def _cuda_rules(library: torch.library.Library) -> None:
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


def _mixed_norms(library: torch.library.Library) -> None:
    # A CPU refuses an fp32 input with 16-bit weights, which is what a norm gets after a wide region.
    _install_rule(library, "layer_norm group_norm", _fp32_if_input_is)


def _install_rule(library: torch.library.Library, names: str, rule: Callable[..., Any]) -> None:
    for operator in _operators(names):
        # CUDA's lists grow with torch's version.
        if any(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key) for key in _AUTOCAST_KEYS):
            library.impl(operator, functools.partial(_autocast, operator, rule), "AutocastCPU")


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


def _fp32_if_input_is(args: Any, kwargs: Any) -> Any:
    return cast(args, torch.float32) if args[0].dtype is torch.float32 else args


def _fast_format(args: Any, kwargs: Any) -> Any:
    return cast(args, torch.get_autocast_dtype("cpu"), only=(*HALVES, torch.float32))


def _widest(args: Any, kwargs: Any) -> Any:
    mixed = any(isinstance(value, torch.Tensor) and value.dtype is torch.float32 for value in args)
    return cast(args, torch.float32) if mixed else args
