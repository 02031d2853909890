"""Comparing two sets of gradients while holding only one of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from autoprec.runtime.tensors import local

# Prime, so that a bucket never lines up with a column of a weight matrix.
_BUCKETS = 1021
_ROWS_AT_ONCE = 2048


@torch.no_grad()
def sketch(parameters: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Each gradient folded into a row of buckets under fixed random signs.

    The fold is linear and keeps squared norms in expectation, so the distance between two sketches is
    that between the gradients, to about 2% of itself. A non-finite gradient gives a non-finite sketch.
    """
    rows = torch.zeros(len(parameters), _BUCKETS, dtype=torch.float32, device=device)
    for row, weight in zip(rows, parameters, strict=True):
        if weight.grad is not None:
            gradient = weight.grad.to_dense() if weight.grad.is_sparse else local(weight.grad)
            flat = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).reshape(-1)
            count, rest = divmod(flat.numel(), _BUCKETS)
            signs, table = _signs(count, flat.device), flat[: count * _BUCKETS].view(count, _BUCKETS)
            # A 16-bit gradient is upcast a part at a time.
            step = max(count, 1) if flat.dtype is torch.float32 else _ROWS_AT_ONCE
            parts = zip(signs.split(step), table.split(step), strict=True)
            folded = functools.reduce(torch.add, (some @ part.float() for some, part in parts))
            folded[:rest] += flat[count * _BUCKETS :]
            row.copy_(folded)
    return rows


def distance(found: torch.Tensor, expected: torch.Tensor) -> list[torch.Tensor]:
    """The squared norms of `found - expected` and of `expected`, in a common unit that keeps them within fp32."""
    unit = expected.abs().max().clamp(min=1e-30) if expected.numel() else 1.0
    return [(values / unit).square().sum() for values in (found - expected, expected)]


def row_distances(found: torch.Tensor, expected: torch.Tensor) -> list[list[float]]:
    """The same for each tensor. They may lie further apart than fp32's range, so this is done on the host."""
    found, expected = found.cpu().double(), expected.cpu().double()
    return torch.stack([values.square().sum(1) for values in (found - expected, expected)], 1).tolist()


@functools.lru_cache(maxsize=32)
def _signs(count: int, device: torch.device) -> torch.Tensor:
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (bits * 2 - 1).to(device, torch.float32)
