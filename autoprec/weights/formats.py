"""fp32 values kept as a 16-bit tensor, with 8 or 16 further bits of their mantissa beside it.

The 16-bit part is the value rounded to nearest. The extra bits are a signed integer to add to its bit pattern, so bits
that are left over from another value move a weight by less than its rounding.

An int16 tensor in the place of a 16-bit one holds bf16's bit patterns. Compiled code takes those, since the compiler
has no bf16 for a card as old as the T4.
"""

from __future__ import annotations

import functools
import math

import torch

# From this many elements on, a tensor gets 8 extra bits. For a smaller one, the second byte costs next to nothing.
LEAST_LARGE = 2**14
# How many bits of fp32's mantissa each format lacks.
_LACKING = {torch.bfloat16: 16, torch.int16: 16, torch.float16: 13}
_GOLDEN = (math.sqrt(5) - 1) / 2
# Prime, so that it lines up with no column of a matrix.
_PERIOD = 32749
_SAMPLED = 4096
_LEVELS = 1024


def join(high: torch.Tensor, low: torch.Tensor, dither: torch.Tensor | None = None) -> torch.Tensor:
    """The values in fp32. With a `dither` below `low`, a change that is too small for `split` is kept on average."""
    shift = unstored_bits(high, low)
    low = low >> -shift if shift < 0 else low
    # Below the pattern of zero lies that of a NaN, and the user's code may have set a weight to zero.
    is_nonzero = (high << 1 if high.dtype is torch.int16 else high).bool()
    bits, unit = widen(high, dither).view(torch.int32), 1 << max(shift, 0)
    if torch.compiler.is_compiling():
        # Inductor would take `addcmul_` on this view for a sum of floats.
        return (bits + low.int() * is_nonzero * unit).view(torch.float32)
    return bits.addcmul_(low, is_nonzero, value=unit).view(torch.float32)


def split(values: torch.Tensor, high: torch.Tensor, low: torch.Tensor) -> None:
    """Store `values` in `high` and `low`. This changes their last bit."""
    bits = values.view(torch.int32)
    _copy_bits(bits, unstored_bits(high, low), low)
    # Ties must round away from zero, as the sign of the extra bits assumes.
    bits.bitwise_or_(1)
    round_into(values, high)


def widen(high: torch.Tensor, dither: torch.Tensor | None = None) -> torch.Tensor:
    """A copy in fp32, with `dither` in its lowest bits."""
    if dither is None:
        return (high.int() << 16).view(torch.float32) if high.dtype is torch.int16 else high.float()
    if high.dtype is torch.float16:
        return high.float().view(torch.int32).add_(dither).view(torch.float32)
    # The cast and the sum in one kernel.
    return torch.add(dither, high.view(torch.int16), alpha=2**16).view(torch.float32)


def round_into(values: torch.Tensor, high: torch.Tensor) -> None:
    if high.dtype is torch.int16:
        values = torch.where(values.isnan(), 0x7FC0, values.view(torch.int32) + 2**15 >> 16)
    high.copy_(values)


def truncate_into(values: torch.Tensor, high: torch.Tensor) -> None:
    """For bf16 values that were widened with a dither. Rounded to nearest, they could not decay by 0.999."""
    _copy_bits(values.view(torch.int32), 16, high.view(torch.int16))


def unstored_bits(high: torch.Tensor, low: torch.Tensor) -> int:
    """How many of fp32's bits neither part holds. Negative where `low` has more than are lacking."""
    return _LACKING[high.dtype] - 8 * low.element_size()


def dither(number: int, bits: int, device: torch.device) -> torch.Tensor:
    """An integer of so many `bits`, for the values of one piece. It has a dimension, so that it promotes others.

    The golden ratio spreads it evenly over successive `number`s, so no generator is needed, every rank agrees, and a
    resumed run repeats it.
    """
    level = 2 + int((number + 1) * _GOLDEN % 1 * _LEVELS)
    return _dithers(bits, device)[level : level + 1]


def scattered(high: torch.Tensor, dtype: torch.dtype, gradient: torch.Tensor, step: int = 0) -> torch.Tensor:
    """Extra bits that put each value at a random place among those that round to it.

    Loaded weights all sit in the middle of their interval, where rounding hides every change of under half a step.
    Scattered, the right share of them changes from the first update on. Scattering them anew before each update is
    stochastic rounding.

    The draw follows from the arguments, so replicas agree, and a new optimizer does not push the same weights again.
    """
    pattern = _pattern(high.device)
    sample = torch.cat([sample_of(high).float(), sample_of(gradient).float()]).view(torch.int32) >> 13
    offset = (sample * pattern[: len(sample)]).sum() + int(step * _GOLDEN % 1 * 2**16)
    pattern = pattern[: high.numel()] + offset.to(torch.int16)
    pattern = pattern if dtype is torch.int16 else pattern >> 8
    low = torch.empty(high.numel(), dtype=dtype, device=high.device)
    count, rest = divmod(len(low), _PERIOD)
    if count:
        low[: count * _PERIOD].view(count, _PERIOD).copy_(pattern)
    low[count * _PERIOD :].copy_(pattern[:rest])
    return low.view(high.shape)


def sample_of(values: torch.Tensor) -> torch.Tensor:
    """Up to some thousand values, from all over the tensor."""
    # An odd stride does not stay in one column.
    return values.detach().flatten()[:: values.numel() // _SAMPLED | 1]


def _copy_bits(bits: torch.Tensor, lowest: int, target: torch.Tensor) -> None:
    """Fill `target` from bit number `lowest` up. Never shift with `out=target`: CUDA would cast first, then shift."""
    index, rest = divmod(lowest, 8 * target.element_size())
    if rest or torch.compiler.is_compiling():
        target.copy_(bits >> lowest if lowest > 0 else bits << -lowest)
    else:
        # Whole bytes need no shift, and so no second pass over the values.
        target.copy_(bits.unsqueeze(-1).view(target.dtype)[..., index])


@functools.cache
def _dithers(bits: int, device: torch.device) -> torch.Tensor:
    """A slice of these launches no kernel. The first two are spare: the compiler would start anew at their offsets."""
    return torch.arange(-3, 2 * _LEVELS, 2, dtype=torch.int32, device=device) * 2**bits // (2 * _LEVELS)


@functools.cache
def _pattern(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**15), 2**15, (_PERIOD,), dtype=torch.int16, generator=generator, device="cpu").to(device)
