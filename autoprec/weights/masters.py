"""Master weights in fp32 that another library has made from 16-bit ones, and rounds to nearest after each step."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from autoprec.weights import formats

_PIECE = 2**22


@torch.no_grad()
def scatter(masters: Sequence[torch.Tensor], dtype: torch.dtype) -> None:
    """Move each value to a random place among those that round to it, as extra bits start. See `formats.scattered`.

    A tensor that has more bits than `dtype` has been trained or loaded in fp32, and stays as it is.
    """
    for pieces in (master.view(-1).split(_PIECE) for master in masters if master.numel()):
        for piece in pieces if all(torch.equal(one, one.to(dtype).float()) for one in pieces) else ():
            high = piece.to(dtype)
            moved = formats.join(high, formats.scattered(high, torch.int16, high))
            # Not so a tie, or an infinity.
            piece.copy_(moved.where(moved.to(dtype) == high, piece))
