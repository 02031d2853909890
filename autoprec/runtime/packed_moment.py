"""Adam's first moment in 8 bits, which pays for a weight's second byte of extra bits.

The update is the first moment over the root of the second, so that ratio is what is stored, with a scale for each
block. Every factor is a power of two. The moment is thus exact in bf16, and packing it again loses nothing.
"""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch

from autoprec.runtime.extra_bits import constant, dither

FIRST, SECOND = "exp_avg", "exp_avg_sq"
# Whether the state is packed while autoprec updates the weight.
PACKS_KEY = "autoprec_packs"
BLOCK = 64
_AT_ONCE = 2**18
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

    @classmethod
    def like(cls, tensor: torch.Tensor) -> Packed:
        count = tensor.numel()
        return cls(tensor.new_zeros(count, dtype=torch.int8), tensor.new_zeros(count // BLOCK, dtype=torch.bfloat16))

    def load(self, part: Part, second: torch.Tensor) -> torch.Tensor:
        """In fp32. `second` is the second moment as it was when this part was stored."""
        ratios = (part(self.codes, 1).view(-1, BLOCK) * part(self.scales, BLOCK)[:, None]).view(-1)
        return torch.mul(ratios, _root(part(second, 1)), out=torch.empty_like(ratios, dtype=torch.float32))

    def store(self, part: Part, second: torch.Tensor, values: torch.Tensor, step: int) -> None:
        """Dithered by `step`. Rounded to nearest, a small moment beside a large one would never decay."""
        ratios = _root(part(second, 1))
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


class PackedState(collections.UserDict[str, Any]):
    """A weight's optimizer state whose `data` may hold a `Packed`. All other code finds stock's tensor in its place."""

    def __getitem__(self, key: str) -> Any:
        self._unpack_for(key)
        return self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._unpack_for(key)
        self.data[key] = value

    def __delitem__(self, key: str) -> None:
        self._unpack_for(key)
        del self.data[key]

    def __reduce__(self) -> Any:
        return dict, (self.plain(),)

    def plain(self, device: str | None = None) -> dict[str, Any]:
        """As stock has it, with any new tensor on `device`. The state stays packed."""
        if not isinstance(first := self.data.get(FIRST), Packed):
            return dict(self.data)
        return {**self.data, FIRST: first.whole(self.data[SECOND], device or first.codes.device)}

    def _unpack_for(self, key: str) -> None:
        # The codes mean something else once the second moment has changed.
        if key in (FIRST, SECOND) and isinstance(self.data.get(FIRST), Packed):
            self.data.update(self.plain())


def unpack(states: dict[Any, Any], weight: torch.Tensor) -> dict[str, Any]:
    """Make the state of `weight` a plain one."""
    if isinstance(state := states[weight], PackedState):
        state.data.update(state.plain())
        states[weight] = state.data
    return states[weight]


def settle(states: dict[Any, Any], weight: torch.Tensor, is_loaded: bool = False) -> dict[str, Any]:
    """Pack or unpack the state of `weight`, as it asks. Returns what it then holds."""
    if not states[weight].get(PACKS_KEY):
        return unpack(states, weight)
    if not isinstance(plain := states[weight], PackedState):
        states[weight] = PackedState()
        states[weight].data = plain
    data = states[weight].data
    if torch.is_tensor(first := data.get(FIRST)):
        data[FIRST] = Packed.like(first)
        for part in _parts(first):
            data[FIRST].store(part, data[SECOND], part(first, 1), 0)
        memory, layout = weakref.ref(first.untyped_storage()), (first.storage_offset(), first.shape, first.stride())
        first = first.new_empty(0)
        # Code that has kept the tensor would otherwise be left with one that no longer counts.
        if not is_loaded and (held := memory()) is not None:
            data[FIRST], data[PACKS_KEY] = first.set_(held, *layout), False
    return data


def _parts(tensor: torch.Tensor) -> list[Part]:
    def part(start: int) -> Part:
        return lambda values, each: values.reshape(-1)[start // each : (start + _AT_ONCE) // each]

    return [part(start) for start in range(0, tensor.numel(), _AT_ONCE)]


def _root(second: torch.Tensor) -> torch.Tensor:
    """A power of two near the root, and never 0: the upper byte of a bf16 square is half its exponent."""
    upper = second.bfloat16().view(torch.uint8)[1::2]
    return torch.add(constant(63 * _TWICE, torch.int16, second.device), upper, alpha=_TWICE).view(torch.bfloat16)
