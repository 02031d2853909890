"""CPU rehearsal: CUDA's autocast rules and usable fp16 products on a CPU, for the length of a `with`.

Both are kernels in torch's dispatcher. A torch function mode would not survive checkpoint recomputation,
and a dispatch mode that counts work by dtype must still see fp16 operands.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoprec._compat.torch_private import without_fused_encoders
from autoprec.core.tensors import HALVES, cast
from autoprec.precision.cpu_emulation.autocast_rules import WITHOUT_RULE, cuda_rules, norm_rules, operators
from autoprec.precision.cpu_emulation.rms_norm import add_rms_norm_backward, rms_norm

PRODUCTS = """mm mm.out addmm addmm.out addmm_ bmm baddbmm convolution convolution_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"""

# A T4 works on 40 tiles of a product at once. With fewer, cuBLAS may split a long sum to keep it busy.
_TILE, _TILES_AT_ONCE, _SHORTEST_PART = 128, 40, 1024
_FEW_MULTIPLICATIONS = 2**16
_MATRICES = frozenset(operators("mm mm.out addmm addmm.out addmm_"))

_Install = Callable[[torch.library.Library], None]
_lock = threading.Lock()
_installed: dict[_Install, tuple[torch.library.Library, int]] = {}


@contextlib.contextmanager
def rehearsal(device_type: str, fast: torch.dtype, has_fp16: bool = False) -> Iterator[None]:
    """Does nothing on a GPU or in an fp32 run. A bf16 run keeps the CPU's own rules, as stock does, and its own
    products too, unless they are slow or some module `has_fp16`."""
    if device_type != "cpu" or fast is torch.float32:
        yield
        return
    rules = _holding(cuda_rules) if fast is torch.float16 else contextlib.nullcontext()
    products = _holding(_products) if has_fp16 or fast in _slow_dtypes() else contextlib.nullcontext()
    with products, _holding(_either_format), rules, without_fused_encoders():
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


def _products(library: torch.library.Library) -> None:
    for operator in operators(PRODUCTS):
        native = torch.library.get_kernel(operator, "CPU")
        library.impl(operator, functools.partial(_product, operator, native), "CPU", with_keyset=True)


def _either_format(library: torch.library.Library) -> None:
    for operator in operators(WITHOUT_RULE):
        library.impl(operator, torch.library.fallthrough_kernel, "AutocastCPU")
    library.impl("_fused_rms_norm", rms_norm, "CPU")
    add_rms_norm_backward()
    norm_rules(library)


@functools.cache
def _slow_dtypes() -> tuple[torch.dtype, ...]:
    fast_bf16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return (torch.float16,) if fast_bf16 else HALVES


def _product(operator: Any, native: Any, keyset: Any, *args: Any, **kwargs: Any) -> Any:
    """16-bit operands, fp32 sums and a 16-bit result: a tensor core's arithmetic."""
    dtype = args[0].dtype
    if dtype not in _slow_dtypes() or args[1].dtype is not dtype or _is_small_in_bf16(operator, args):
        return native.call_boxed(keyset, *args, **kwargs)
    in_place = operator is torch.ops.aten.addmm_.default
    target = args[0] if in_place else kwargs.pop("out", None)
    wide = {key: cast(value, torch.float32) for key, value in kwargs.items()}
    plain = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not kwargs
    if plain and (parts := _parts_of_the_sum(*args[-2:])) > 1:
        return _split_product(parts, *args)
    result = operator.overloadpacket(*cast(args, torch.float32), **wide)
    if target is not None:
        return target.resize_(result.shape).copy_(result)
    if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
        # The second result is the log of the softmax's denominator, which the kernel keeps in fp32.
        return result[0].to(dtype), result[1]
    return cast(result, dtype, only=(torch.float32,))


def _is_small_in_bf16(operator: Any, args: tuple[Any, ...]) -> bool:
    """Widening the operands would then take longer than the CPU's own slow product."""
    if operator not in _MATRICES or args[0].dtype is not torch.bfloat16:
        return False
    left, right = args[-2:]
    return left.numel() * right.shape[1:].numel() <= _FEW_MULTIPLICATIONS


def _parts_of_the_sum(left: torch.Tensor, right: torch.Tensor) -> int:
    """A model of cuBLAS's split-K. Its real choice is unpublished, and differs from card to card."""
    if left.dtype is not torch.float16 or not torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction:
        return 1
    tiles = math.ceil(left.shape[0] / _TILE) * math.ceil(right.shape[-1] / _TILE)
    return min(left.shape[-1] // _SHORTEST_PART, _TILES_AT_ONCE // max(tiles, 1))


def _split_product(parts: int, *args: torch.Tensor) -> torch.Tensor:
    """Each part of the sum is rounded to fp16, so it can overflow where the whole would not."""
    *bias, left, right = cast(args, torch.float32)
    pieces = zip(left.chunk(parts, 1), right.chunk(parts, 0), strict=True)
    total = torch.stack([torch.mm(*piece).half() for piece in pieces]).sum(0, dtype=torch.float32)
    return (total + bias[0] if bias else total).half()
