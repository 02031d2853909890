"""What rounding to 16 bits does to an update, on a sample of a weight."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

_VALUES = 4096


class Figures(NamedTuple):
    """Means over the sample."""

    # Of the update.
    square: Any
    # The part along the update that plain 16-bit weights would keep, times the update.
    kept: Any
    # The variance that rounding to 8 extra bits would add.
    noise: Any


def sample_of(values: torch.Tensor) -> torch.Tensor:
    # An odd stride does not stay in one column.
    return values.detach().flatten()[:: values.numel() // _VALUES | 1]


def figures_of(before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype) -> Figures:
    change, start = after - before, before.to(dtype).float()
    kept = (start + change).to(dtype).float() - start
    # The power of two under each value, times the format's precision, over the extra bits' range.
    unit = (start.view(torch.int32) & 0x7F800000).view(torch.float32) * (torch.finfo(dtype).eps / 2**8)
    noise = unit * torch.minimum(change.abs(), unit / 6)
    return Figures(*(one.sum() / max(len(change), 1) for one in (change * change, kept * change, noise)))
