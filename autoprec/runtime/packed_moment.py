"""Adam's first moment in 8 bits, which pays for a weight's second byte of extra bits.

The update is the first moment over the root of the second, so that ratio is what is stored, with a scale for each
block. Every factor is a power of two. The moment is thus exact in bf16, and packing it again loses nothing.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from autoprec._compat.torch_private import version
from autoprec.runtime.extra_bits import constant, dither

FIRST, SECOND = "exp_avg", "exp_avg_sq"
# Above 0 if the state is packed while autoprec updates the weight: the least root by which the first moment is divided.
# Below 0 if it is never to be packed again.
PACKS_KEY, NEVER = "autoprec_packs", -1.0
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
        codes, scales = (
            tensor.new_zeros(count, dtype=torch.int8),
            tensor.new_zeros(count // BLOCK, dtype=torch.bfloat16),
        )
        return cls(codes, scales, floor)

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


class PackedState(collections.UserDict[str, Any], dict[str, Any]):  # type: ignore[misc]
    """A weight's optimizer state whose `data` may hold a `Packed`. All other code finds stock's tensor in its place."""

    # The first moment as a `state_dict` has it, until the next step. Each moment's version shows whether it is edited.
    _lent: tuple[torch.Tensor, int, int] | None = None

    def __getitem__(self, key: str) -> Any:
        self._unpack_for(key)
        return self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._unpack_for(key)
        self.data[key] = value

    def __delitem__(self, key: str) -> None:
        self._unpack_for(key)
        del self.data[key]

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}

    def __reduce__(self) -> Any:
        # `torch.load` takes this class, and not a call of `dict`.
        return collections.OrderedDict, (), None, None, iter(self._plain().items())

    def lend(self) -> dict[str, Any]:
        """For a `state_dict`. The first moment is on the host, so that saving takes none of the device's memory."""
        plain = self._plain("cpu")
        if self._lent is None and isinstance(self.data.get(FIRST), Packed):
            self._lent = plain[FIRST], version(plain[FIRST]), version(plain[SECOND])
        return plain

    def take_back(self) -> None:
        """Before a step. Stock's `state_dict` has the optimizer's own tensors, so an edit of it has to count."""
        if self._lent and self._lent[1:] != (version(self._lent[0]), version(self.data[SECOND])):
            self._unpack_for(FIRST)
        self._lent = None

    def _plain(self, device: str | None = None) -> dict[str, Any]:
        if not isinstance(first := self.data.get(FIRST), Packed):
            return dict(self.data)
        place = device or first.codes.device
        with torch.inference_mode(False):
            values = self._lent[0].to(place) if self._lent else first.whole(self.data[SECOND], place)
        return {**self.data, FIRST: values}

    def _unpack_for(self, key: str) -> None:
        # The codes mean something else once the second moment has changed.
        if key in (FIRST, SECOND) and isinstance(self.data.get(FIRST), Packed):
            self.data[FIRST], self._lent = self._plain()[FIRST], None


def unpack(states: dict[Any, Any], weight: torch.Tensor) -> dict[str, Any]:
    """Make the state of `weight` a plain one."""
    if isinstance(state := states[weight], PackedState):
        state._unpack_for(FIRST)
        states[weight] = state.data
    return states[weight]


def settle(states: dict[Any, Any], weight: torch.Tensor, is_loaded: bool = False, rounds: bool = False) -> Any:
    """Pack or unpack the state of `weight`, as it asks. Returns what it then holds.

    It stops asking if other code has kept the state or a moment, which would no longer be the optimizer's. Unless it
    `rounds`, so it does if packing would lose anything, as after an edit. A state that `is_loaded` is nobody else's.
    """
    if states[weight].get(PACKS_KEY, 0) <= 0:
        return unpack(states, weight)
    if not isinstance(states[weight], PackedState):
        unshared: dict[int, Any] = {0: {}}
        if not is_loaded and sys.getrefcount(states[weight]) > sys.getrefcount(unshared[0]):
            states[weight][PACKS_KEY] = 0.0
            return states[weight]
        state = PackedState()
        state.data, states[weight] = states[weight], state
    states[weight].take_back()
    data = states[weight].data
    if torch.is_tensor(data.get(FIRST)):
        packed = _packed(data, rounds) if is_loaded or not (_is_kept(data, FIRST) or _is_kept(data, SECOND)) else None
        data.update({FIRST: packed} if packed else {PACKS_KEY: 0.0})
    return data


def _packed(data: dict[str, Any], rounds: bool) -> Packed | None:
    first, second = data[FIRST], data[SECOND]
    packed = Packed.like(first, data[PACKS_KEY])
    for part in _parts(first):
        packed.store(part, second, part(first, 1), 0)
    return packed if rounds or torch.equal(packed.whole(second, first.device), first) else None


def _is_kept(data: dict[str, Any], key: str) -> bool:
    """Whether other code has the tensor's memory: if so, that outlives its replacement by a copy, and is put back."""
    memory, offset, strides = weakref.ref(data[key].untyped_storage()), data[key].storage_offset(), data[key].stride()
    data[key] = data[key].clone()
    if (kept := memory()) is not None:
        data[key].set_(kept, offset, data[key].shape, strides)
    return kept is not None


def _parts(tensor: torch.Tensor) -> list[Part]:
    def part(start: int) -> Part:
        return lambda values, each: values.reshape(-1)[start // each : (start + _AT_ONCE) // each]

    return [part(start) for start in range(0, tensor.numel(), _AT_ONCE)]
