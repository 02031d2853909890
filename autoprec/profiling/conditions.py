"""The conditions under which an fp32 pass and a 16-bit pass over one batch can be compared."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")


@contextlib.contextmanager
def without_dropout() -> Iterator[None]:
    """CUDA draws other masks for other dtypes and attention kernels, so one seed would not make them equal.

    `model.eval()` is no way to do this: it also changes batch norm and turns checkpointing off.
    """
    attention = F.scaled_dot_product_attention

    def attend(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("dropout_p", None)
        return attention(*args[:4], *([0.0, *args[5:]] if len(args) > 4 else []), **kwargs)

    def keep(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return input

    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(F, "scaled_dot_product_attention", attend))
        for name in _DROPOUTS:
            stack.enter_context(_replaced(F, name, keep))
        yield


@contextlib.contextmanager
def true_fp32(modules: Iterable[nn.Module], device_type: str) -> Iterator[None]:
    """No TF32, which has fp16's mantissa, and no FlashAttention, which has no fp32 kernel."""
    with contextlib.ExitStack() as stack:
        if device_type == "cuda":
            stack.enter_context(_replaced(torch.backends.cuda.matmul, "fp32_precision", "ieee"))
        for module in modules:
            config = vars(module).get("config")
            if "flash" in str(getattr(config, "_attn_implementation_internal", "")):
                stack.enter_context(_replaced(config, "_attn_implementation_internal", "sdpa"))
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
