"""Adam's first moment in 8 bits, which pays for a weight's second byte of extra bits.

The update is the first moment over the root of the second, so that ratio is what is stored, with a scale for each
block. Every factor is a power of two. The moment is thus exact in bf16, and packing it again loses nothing.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import torch

from autoprec.runtime.extra_bits import constant, dither

BLOCK = 64
_AT_ONCE = 2**20
# bf16's bit patterns: its exponent, a factor of two, and the least scale, at which a moment is still a normal number.
_EXPONENT, _TWICE, _LEAST_SCALE = 0x7F80, 1 << 7, (127 - 40) << 7
# Near this number fp16 holds integers alone, and the low byte of its pattern is their distance from it.
_INTEGERS = 1536.0

# Takes a part of a flattened tensor, whose values each stand for so many elements.
Part = Callable[[torch.Tensor, int], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Packed:
    codes: torch.Tensor
    scales: torch.Tensor
    # The upper byte of the least second moment that counts. Under Adam's epsilon, a large ratio is no large update.
    floor: int

    @classmethod
    def like(cls, tensor: torch.Tensor, least_root: float) -> Packed:
        count, floor = tensor.numel(), max(math.floor(math.log2(least_root)) + 64, 0)
        scales = tensor.new_zeros(count // BLOCK, dtype=torch.bfloat16)
        return cls(tensor.new_zeros(count, dtype=torch.int8), scales, floor)

    @classmethod
    def of(cls, first: torch.Tensor, second: torch.Tensor, least_root: float) -> Packed:
        packed = cls.like(first, least_root)
        for part in _parts(first):
            packed.store(part, second, part(first, 1), 0)
        return packed

    def load(self, part: Part, second: torch.Tensor) -> torch.Tensor:
        """In fp32. `second` is the second moment as it was when this part was stored."""
        ratios = (part(self.codes, 1).view(-1, BLOCK) * part(self.scales, BLOCK)[:, None]).view(-1)
        return torch.mul(ratios, self._root(part(second, 1)), out=torch.empty_like(ratios, dtype=torch.float32))

    def store(self, part: Part, second: torch.Tensor, values: torch.Tensor, step: int) -> None:
        """Dithered by `step`. Rounded to nearest, a small moment beside a large one would never decay."""
        ratios = self._root(part(second, 1))
        ratios = torch.div(values, ratios, out=ratios).view(-1, BLOCK)
        # One place more, so that no code is over 127.
        peaks = torch.linalg.vector_norm(ratios, torch.inf, 1).view(torch.int16).add_(1).bitwise_and_(_EXPONENT)
        scales = part(self.scales, BLOCK)
        torch.clamp(peaks.sub_(6 * _TWICE), min=_LEAST_SCALE, out=scales.view(torch.int16))
        offset = constant(_INTEGERS + 0.999 * (dither(step) - 0.5), torch.float32, ratios.device)
        codes = torch.addcdiv(offset, ratios, scales[:, None], out=torch.empty_like(ratios, dtype=torch.float16))
        part(self.codes, 1).copy_(codes.view(-1).view(torch.int16))

    def whole(self, second: torch.Tensor, device: torch.device | str) -> torch.Tensor:
        values = torch.empty(second.shape, dtype=torch.bfloat16, device=device)
        for part in _parts(second):
            part(values, 1).copy_(self.load(part, second))
        return values

    def _root(self, second: torch.Tensor) -> torch.Tensor:
        """A power of two near the root: the upper byte of a bf16 square is half its exponent."""
        upper = second.bfloat16().view(torch.uint8)[1::2].clamp(min=self.floor)
        return torch.add(constant(63 * _TWICE, torch.int16, second.device), upper, alpha=_TWICE).view(torch.bfloat16)


def _parts(tensor: torch.Tensor) -> list[Part]:
    def part(start: int) -> Part:
        return lambda values, each: values.reshape(-1)[start // each : (start + _AT_ONCE) // each]

    return [part(start) for start in range(0, tensor.numel(), _AT_ONCE)]
