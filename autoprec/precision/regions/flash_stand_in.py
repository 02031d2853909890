"""A stand-in for FlashAttention in Hugging Face models, which computes the same function in any dtype.

FlashAttention has no fp32 kernel, and draws its own dropout. transformers' SDPA is another function: it has no soft
cap and no sinks, and it takes padding, packed documents and windows from a mask, where FlashAttention takes them
from its arguments. So the model goes on preparing its arguments for FlashAttention, and only the kernel changes.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

# Models look for "flash" in the name, and then pass the lengths of packed documents.
_NAME = "autoprec_like_flash_attention"
# Where scores must be written out, no more than this many are held at once.
_MOST_SCORES = 2**26


def set_stand_ins(modules: Iterable[nn.Module], wanted: Callable[[nn.Module], bool]) -> None:
    """Put the stand-in on those `wanted` modules that call FlashAttention, and take it off the others."""
    for module in modules:
        config = vars(module).get("config")
        if isinstance(config, _Redirected):
            if not wanted(module):
                vars(module)["config"] = config.original
        elif _is_flash(config) and hasattr(module, "is_causal") and wanted(module):
            vars(module)["config"] = _Redirected(config)


class _Redirected:
    """A model's config as one attention module sees it."""

    def __init__(self, original: Any) -> None:
        # Only a transformers model has such a config, so the library is loaded already.
        sys.modules["transformers"].AttentionInterface.register(_NAME, like_flash_attention)
        self.original = original

    @property
    def _attn_implementation(self) -> Any:
        return _NAME if _is_flash(self.original) else self.original._attn_implementation

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __reduce__(self) -> Any:
        return _Redirected, (self.original,)


def _is_flash(config: Any) -> bool:
    return "flash" in str(getattr(config, "_attn_implementation_internal", ""))


def like_flash_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Takes what transformers' `flash_attention_forward` takes: operands of (rows, heads, tokens, width)."""
    causal = module.is_causal if is_causal is None else is_causal
    window = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window or (-1, -1)
    reach = window[0], 0 if causal else window[1]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attend = functools.partial(_attend, reach=reach, dropout=dropout, scale=scale, softcap=softcap, sinks=s_aux)
    if not torch.is_autocast_enabled(query.device.type):
        key, value = key.to(query.dtype), value.to(query.dtype)
    lengths = None if attention_mask is not None else _documents(query, kwargs)
    if lengths is None:
        output = attend(query, key, value, attention_mask)
        return output.transpose(1, 2).contiguous(), None
    # One at a time: a mask over a whole packed row could fill the device.
    rows = (part.transpose(0, 1).flatten(1, 2).unsqueeze(0) for part in (query, key, value))
    documents = (row.split(sizes, dim=2) for row, sizes in zip(rows, (*lengths, lengths[1]), strict=True))
    output = torch.cat([attend(q, k, v, None) for q, k, v in zip(*documents, strict=True)], dim=2)
    return output[0].transpose(0, 1).unflatten(0, (len(query), -1)).contiguous(), None


def _documents(query: torch.Tensor, kwargs: dict[str, Any]) -> tuple[list[int], list[int]] | None:
    """The number of queries and of keys in each document, if rows are packed."""
    positions = kwargs.get("position_ids")
    if all(kwargs.get(name) is not None for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")):
        return kwargs["cu_seq_lens_q"].diff().tolist(), kwargs["cu_seq_lens_k"].diff().tolist()
    if positions is None or len(query) != 1 or query.shape[2] == 1 or positions.numel() != query.shape[2]:
        return None
    starts = (positions.flatten() == positions.min()).nonzero().flatten().tolist()
    sizes = [end - start for start, end in itertools.pairwise(sorted({0, *starts, query.shape[2]}))]
    return (sizes, sizes) if len(sizes) > 1 else None


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    padding: torch.Tensor | None,
    reach: tuple[int, int],
    dropout: float,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """`reach` is how many tokens a query sees before and after its own, where -1 means all."""
    if padding is not None:
        key, value = key[:, :, : padding.shape[-1]], value[:, :, : padding.shape[-1]]
    queries, keys, groups = query.shape[2], key.shape[2], query.shape[1] // key.shape[1]
    fused, sees_all_before = not softcap and sinks is None, not 0 <= reach[0] < keys - 1
    if fused and padding is None and sees_all_before and (reach[1] < 0 or (reach[1] == 0 and queries == keys)):
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=reach[1] == 0, scale=scale, enable_gqa=groups > 1
        )
    key, value = (part.repeat_interleave(groups, 1) if groups > 1 else part for part in (key, value))
    visible = _visible(queries, keys, padding, reach, query.device)
    # A query that sees nothing, as padding does, gives zeros.
    blind = ~visible.any(-1, keepdim=True)
    if fused:
        output = F.scaled_dot_product_attention(query, key, value, visible | blind, dropout_p=dropout, scale=scale)
    else:
        output = _written_out(query, key, value, visible | blind, dropout, scale, softcap, sinks)
    return output.masked_fill(blind, 0.0)


def _visible(
    queries: int, keys: int, padding: torch.Tensor | None, reach: tuple[int, int], device: torch.device
) -> torch.Tensor:
    """Which keys each query sees. The last query belongs to the last key, and padding takes up no place."""
    if padding is not None and padding.ndim == 4:
        return padding if padding.dtype is torch.bool else padding == 0
    real = torch.ones(1, keys, dtype=torch.bool, device=device) if padding is None else padding.to(device, torch.bool)
    # Cross-attention is given the padding of its keys alone.
    same_tokens = queries == keys or (queries < keys and reach[1] == 0)
    real_queries = real[:, -queries:] if same_tokens else real.new_ones(1, queries)
    of_query, of_key = (flags.cumsum(-1) - flags.sum(-1, keepdim=True) for flags in (real_queries, real))
    visible = real_queries[:, :, None] & real[:, None, :]
    if reach[0] >= 0:
        visible = visible & (of_key[:, None, :] >= of_query[:, :, None] - reach[0])
    if reach[1] >= 0:
        visible = visible & (of_key[:, None, :] <= of_query[:, :, None] + reach[1])
    return visible.unsqueeze(1)


def _written_out(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor,
    dropout: float,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """As the kernel does it: operands in the format of autocast, and scores in fp32."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    query, key, value = (part.to(dtype).float() for part in (query, key, value))

    def some(queries: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        scores = queries @ key.transpose(-2, -1) * scale
        scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill(~seen, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
        return F.dropout(scores.softmax(-1)[..., : key.shape[2]], dropout) @ value

    step = max(1, _MOST_SCORES // key.shape[:3].numel())
    with torch.autocast(device, enabled=False):
        if step >= query.shape[2]:
            return some(query, visible).to(dtype)
        parts = zip(query.split(step, dim=2), visible.split(step, dim=2), strict=True)
        return torch.cat([checkpoint(some, *part, use_reentrant=False) for part in parts], dim=2).to(dtype)
