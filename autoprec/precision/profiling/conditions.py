"""The conditions under which an fp32 pass and a 16-bit pass over one batch can be compared."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import without_dispatch_modes, without_fused_encoders
from autoprec.core.tensors import HALVES
from autoprec.precision.regions.fused_attention import attend_fused
from autoprec.precision.regions.tf32 import without_tf32

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")


@contextlib.contextmanager
def alike_in_any_dtype() -> Iterator[None]:
    """Dropout masks and other noise are drawn in fp32: one seed gives other numbers for another dtype or kernel."""
    attend = functools.partial(_attend_with_dropout, F.scaled_dot_product_attention, F.dropout)
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(F, "scaled_dot_product_attention", attend))
        for name in _DROPOUTS:
            stack.enter_context(patched(F, name, _dropping_in_fp32(getattr(F, name))))
        for owner, names in ((torch.Tensor, ("uniform_", "normal_")), (torch, ("rand_like", "randn_like"))):
            for name in names:
                stack.enter_context(patched(owner, name, _drawing_in_fp32(getattr(owner, name), name.endswith("_"))))
        for name in ("rand", "randn"):
            stack.enter_context(patched(torch, name, _making_in_fp32(getattr(torch, name))))
        yield


@contextlib.contextmanager
def true_fp32(device_type: str) -> Iterator[None]:
    """Every module runs, and every product has fp32's whole mantissa."""
    # In the math kernel, the scores alone could fill the device.
    attend = functools.partial(attend_fused, functools.partial(_attend_centred, F.scaled_dot_product_attention))
    with without_fused_encoders(), without_tf32(device_type), patched(F, "scaled_dot_product_attention", attend):
        yield


def _attend_centred(
    attention: Callable[..., torch.Tensor], query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Where the keys share a large offset, the gradient from CUDA's fused fp32 kernel is several percent off.
    The softmax ignores that offset."""
    if key.is_cuda and key.dtype is torch.float32 and not key.is_nested:
        # It is no operation of the model's, so the profile must not see it.
        with without_dispatch_modes():
            key = key - key.detach().mean(-2, keepdim=True)
    return attention(query, key, *args, **kwargs)


def _dropping_in_fp32(drop: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def dropped(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
        if not (p and training and input.dtype in (torch.float32, *HALVES)) or input.is_nested:
            return drop(input, p, training, inplace)
        # CUDA's masks also depend on the alignment and the strides, in which two kernels' results may differ.
        wide = input.to(torch.float32, copy=True, memory_format=torch.contiguous_format) if input.is_cuda else input
        values = drop(wide.float(), p, training)
        return input.copy_(values) if inplace else values.to(input.dtype)

    return dropped


def _attend_with_dropout(
    attention: Callable[..., torch.Tensor],
    drop: Callable[..., torch.Tensor],
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """SDPA in a fused kernel, under a dropout mask that the kernel has not drawn itself."""
    if not dropout_p or query.is_nested:
        return attention(query, key, value, attn_mask, 0.0, is_causal, **options)
    if not query.is_cpu:
        # Each kernel has its own masks, and one for all scores could fill the device. So a head's queries share theirs.
        if options.get("enable_gqa"):
            # The fp32 pass has repeated them already.
            key, value = (one.repeat_interleave(query.shape[-3] // one.shape[-3], -3) for one in (key, value))
        factors = drop(value.new_ones((*value.shape[:-1], 1), dtype=torch.float32), dropout_p)
        return attention(query, key, (value * factors).to(value.dtype), attn_mask, 0.0, is_causal, **options)
    # The very mask of the real pass. A dropped score goes to a copy of its key that has no value, and so still counts
    # in the softmax's sum.
    with without_dispatch_modes():
        kept = drop(query.new_ones((*query.shape[:-1], key.shape[-2]), dtype=torch.float32), dropout_p) > 0
        visible = torch.ones_like(kept).tril() if is_causal else torch.ones_like(kept)
        mask = torch.cat([visible & kept, visible & ~kept], -1)
    if attn_mask is not None:
        given = torch.cat([attn_mask.expand(*attn_mask.shape[:-1], key.shape[-2])] * 2, -1)
        mask = mask & given if given.dtype is torch.bool else given.masked_fill(~mask, -torch.inf)
    key, value = torch.cat([key, key], -2), torch.cat([value, torch.zeros_like(value)], -2)
    return attention(query, key, value, mask, 0.0, False, **options) * (1 / (1 - dropout_p) if dropout_p < 1 else 0.0)


def _making_in_fp32(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def made(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("dtype") not in HALVES or "out" in kwargs:
            return make(*args, **kwargs)
        return make(*args, **{**kwargs, "dtype": torch.float32}).to(kwargs["dtype"])

    return made


def _drawing_in_fp32(draw: Callable[..., torch.Tensor], in_place: bool) -> Callable[..., torch.Tensor]:
    def drawn(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if input.dtype not in HALVES or "dtype" in kwargs:
            return draw(input, *args, **kwargs)
        values = draw(torch.empty_like(input, dtype=torch.float32), *args, **kwargs)
        return input.copy_(values) if in_place else values.to(input.dtype)

    return drawn
