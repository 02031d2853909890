"""Keeping SDPA in a fused kernel on CUDA, where the model's own arguments would send it to the math kernel.

The math kernel computes in fp32 and stores every score. The flash kernel takes grouped queries, but it needs 16 bits,
an Ampere card and no mask. The efficient kernel runs on any card, but wants a bias whose rows are contiguous and,
before torch 2.14 or on AMD's cards, a head of keys for each head of queries.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

_WIDEST_FLASH_HEAD = 256
EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14" and not torch.version.hip


def attend_fused(
    attention: Callable[..., torch.Tensor],
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """Call `attention`, which is SDPA, with equivalent arguments that a fused kernel takes."""
    may_repeat = options.get("enable_gqa") and query.ndim > 2 and not EFFICIENT_TAKES_GROUPS
    if may_repeat and _lacks_flash(query, key, attn_mask, is_causal):
        key, value = (_repeated(part, query.shape[-3]) for part in (key, value))
        options["enable_gqa"] = False
    if query.is_cuda and attn_mask is not None and attn_mask.stride(-1) != 1:
        attn_mask = attn_mask.clone(memory_format=torch.contiguous_format)
    return attention(query, key, value, attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, **options)


def _lacks_flash(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, is_causal: bool) -> bool:
    """A CPU's own kernel takes grouped queries. In fp32 it is given what CUDA would be, for the estimate."""
    if query.dtype is torch.float32 and not torch.is_autocast_enabled(query.device.type):
        return True
    if not query.is_cuda:
        return False
    takes_shape = query.shape[-1] <= _WIDEST_FLASH_HEAD and not (is_causal and query.shape[-2] != key.shape[-2])
    return not (mask is None and takes_shape and _has_flash(query.device))


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    return _capability(device) >= (8, 0) and bool(torch.backends.cuda.flash_sdp_enabled())


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def _repeated(heads: torch.Tensor, count: int) -> torch.Tensor:
    return heads if heads.shape[-3] == count else heads.repeat_interleave(count // heads.shape[-3], -3)


class _Patch:
    """Routes `F.scaled_dot_product_attention` through `attend_fused` while any thread is inside the block.

    A function mode would do the same, but costs the host a Python call for every operation of the module.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stock = F.scaled_dot_product_attention
                F.scaled_dot_product_attention = functools.partial(attend_fused, self._stock)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                F.scaled_dot_product_attention = self._stock


patched_attention = _Patch()
