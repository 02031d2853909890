"""The loss of transformers' causal language models, from 16-bit logits and with no fp32 copy of them.

torch's `linear_cross_entropy` cannot serve: a model has made its logits by the time that it calls its loss.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from autoprec._compat.torch_private import without_autocast
from autoprec.core.plan.fusions import COMPILED
from autoprec.core.tensors import HALVES, with_values
from autoprec.speedups.compiling import call_loss
from autoprec.speedups.fusions.probing import home_of, is_unpatched, needs_plain_backward

_OVERRIDE, _STOCK = "_loss_function", "ForCausalLMLoss"
_HOMES = ("transformers.loss.loss_utils",)
# In fp16 the exponentials are kept times this, so that those of unlikely tokens do not underflow.
_FP16_SHIFT = math.log(2.0**14)
# Logits of such a vocabulary go through fp32 in so many parts.
_LARGE_VOCABULARY, _PARTS = 16384, 8


def find(module: nn.Module) -> tuple[()] | None:
    return () if vars(module).get("loss_type") == "ForCausalLM" and _has_stock_loss(module) else None


def covered(module: nn.Module, form: Any) -> list[nn.Module]:
    return [module]


def run(region: Any, form: Any, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    module = region.module
    if not _has_stock_loss(module):
        return region.call_inner(*args, **kwargs)
    compiles = module.training and COMPILED in region.spec.precision.fusions
    vars(module)[_OVERRIDE] = functools.partial(_causal_loss, module.loss_function, compiles)
    try:
        return region.call_inner(*args, **kwargs)
    finally:
        vars(module).pop(_OVERRIDE, None)


def _has_stock_loss(module: Any) -> bool:
    if _OVERRIDE in vars(module) or _OVERRIDE in module._modules or not hasattr(type(module), "loss_function"):
        return False
    function = module.loss_function
    is_stock = getattr(function, "__name__", "") == _STOCK and is_unpatched(function, _HOMES)
    return is_stock and home_of(F.cross_entropy) == F.__name__


def _causal_loss(
    stock: Any,
    compiles: bool,
    /,
    logits: torch.Tensor,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Any:
    given = labels if shift_labels is None else shift_labels
    if not (type(logits) is torch.Tensor and logits.dtype in HALVES and logits.numel() and given.dtype is torch.int64):
        return stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    targets = given.roll(-1, -1) if shift_labels is None else given
    if shift_labels is None:
        targets[..., -1] = ignore_index
    rows, targets = logits.reshape(-1, vocab_size), targets.reshape(-1, 1).to(logits.device)
    if len(rows) != len(targets):
        return stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    counts = targets != ignore_index
    if compiles and rows.requires_grad:
        # As a batch of one row, so that only the number of tokens may vary.
        total = call_loss(_summed_losses, rows[None], targets.view(1, -1), ignore_index)
    else:
        # A second derivative needs a way back to the logits. This is one that does not keep them in memory.
        link = [with_values(rows, rows.new_empty(()).expand(rows.shape))] if rows.requires_grad else []
        total = _TokenLosses.apply(rows, targets * counts, counts, link).sum()
    divisor = counts.sum() if num_items_in_batch is None else num_items_in_batch
    return total / (divisor.to(total.device) if torch.is_tensor(divisor) else divisor)


def _summed_losses(logits: torch.Tensor, targets: torch.Tensor, ignore_index: int) -> torch.Tensor:
    """A compiler makes of this one pass over the logits in each direction."""
    return F.cross_entropy(logits.squeeze(0).float(), targets.squeeze(0), ignore_index=ignore_index, reduction="sum")


class _TokenLosses(torch.autograd.Function):
    """Keeps the exponentials in 16 bits. The target's is set apart, so that a confident token's gradient is the sum of
    the others, and no difference of two rounded numbers."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor, counts: torch.Tensor, link: Any) -> Any:
        with without_autocast():
            top = logits.amax(1, keepdim=True).float() - _FP16_SHIFT * (logits.dtype is torch.float16)
            others, parts = torch.empty_like(logits), _PARTS if logits.shape[1] >= _LARGE_VOCABULARY else 1
            for part, offset, out in zip(*(one.tensor_split(parts) for one in (logits, top, others)), strict=True):
                torch.exp(part - offset, out=out)
            own = logits.gather(1, targets) - top
            rest = others.scatter_(1, targets, 0).sum(1, keepdim=True, dtype=torch.float32)
            ctx.save_for_backward(others, targets, counts, own, rest)
            ctx.link = link
            return F.softplus(rest.log() - own).where(counts, 0)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        others, targets, counts, own, rest = ctx.saved_tensors
        gradient = gradient.where(counts, 0)
        with without_autocast():
            if needs_plain_backward(gradient):
                logits = with_values(ctx.link[0], others.float().log().scatter_(1, targets, own))
                return gradient * (logits.softmax(1) - torch.zeros_like(logits).scatter_(1, targets, 1)), *[None] * 3
            factor = gradient / (rest + own.exp())
            result = torch.mul(others, factor, out=torch.empty_like(others))
            return result.scatter_(1, targets, (-rest * factor).to(result.dtype)), None, None, None
