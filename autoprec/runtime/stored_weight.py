"""`StoredWeight`: a 16-bit weight with its optimizer state, which is loaded in fp32 and stored again piece by piece."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from autoprec.runtime import extra_bits, optimizers, packed_moment, packed_state
from autoprec.runtime.optimizers import BLOCK, MOMENTS, QUANTIZED, SQUARES, Family
from autoprec.runtime.packed_moment import Packed
from autoprec.runtime.packed_state import FIRST, NEVER, PACKS_KEY, SECOND
from autoprec.runtime.tensors import HALVES, local

# autoprec's keys in a weight's optimizer state, where any checkpoint of the optimizer takes them along. The rate is the
# learning rate at which the update was last measured.
BITS_KEY, STEPS_KEY, RATE_KEY = "autoprec_bits_v1", "autoprec_steps", "autoprec_rate"
# In a `state_dict`, how many of the bits count. It has 16, since a distributed checkpoint is read into the tensors of a
# new optimizer.
WIDTH_KEY = "autoprec_width"
OWN_KEYS = BITS_KEY, STEPS_KEY, RATE_KEY, PACKS_KEY, WIDTH_KEY
_SAMPLED_BLOCKS = 8
# At a multiple of this, a span of every part of the state begins at an address that a kernel can read in vectors.
_ALIGNED = 4 * BLOCK
# Updates that are large enough for 8 extra bits have spread the weights over a rounding step by then.
_SPREAD_AFTER = 64


@dataclasses.dataclass(frozen=True)
class Span:
    """The elements from `start` to `stop` of a flattened tensor, or only one block in every `every`."""

    start: int
    stop: int
    every: int = 1

    def of(self, tensor: torch.Tensor, each: int = 1) -> torch.Tensor:
        """A view, unless blocks are left out. Each value of `tensor` stands for `each` elements."""
        values = local(tensor).reshape(-1)[self.start // each : -(-self.stop // each)]
        return values if self.every == 1 else values.view(-1, BLOCK // each)[:: self.every].reshape(-1)


@dataclasses.dataclass(frozen=True)
class Piece:
    """A span of a weight as the optimizer gets to see it."""

    owner: StoredWeight
    span: Span
    # In fp32, with its gradient.
    values: torch.Tensor
    state: dict[str, Any]


class StoredWeight:
    """Lasts for one step. The optimizer never sees the weight itself, whose dtype DDP and autograd rely on."""

    def __init__(self, optimizer: Optimizer, family: Family, position: tuple[int, int]) -> None:
        self.optimizer, self.family, self.group = optimizer, family, optimizer.param_groups[position[0]]
        weight = self.weight = self.group["params"][position[1]]
        # The user's code may have given it other memory, and a span of that would be a copy.
        if not local(weight).is_contiguous():
            weight.data = weight.data.contiguous()
        self.settings = optimizers.begin_state(optimizer, weight, position) if family.quantized else {}
        self._take_state()
        if BITS_KEY not in self.state:
            # A sharded checkpoint is read into tensors that exist beforehand, so their size must not vary.
            self.state[BITS_KEY] = extra_bits.zeros(weight, 16 if hasattr(weight, "to_local") else 8)
        self.steps: int = self.state.setdefault(STEPS_KEY, 0)
        self.state.setdefault(RATE_KEY, 0.0)
        self.state.setdefault(PACKS_KEY, 0.0)
        show_bits(weight, self.state)
        self._high = local(weight.detach())
        self._gradient = weight.grad.to_dense() if weight.grad.is_sparse else weight.grad

    @property
    def width(self) -> int:
        """How many extra bits it has."""
        return width_of(self.state)

    @property
    def sample(self) -> Span:
        """The least that the optimizer can update by itself and that stands for the whole."""
        blocks, count = self._high.numel() // BLOCK, self._high.numel()
        if not self.family.elementwise or blocks <= _SAMPLED_BLOCKS:
            return Span(0, count)
        # An odd stride does not stay in one column.
        return Span(0, blocks * BLOCK, blocks // _SAMPLED_BLOCKS | 1)

    @property
    def can_pack(self) -> bool:
        """Whether its first moment has a form in 8 bits."""
        has_blocks = self._high.numel() % packed_moment.BLOCK == 0 and not hasattr(self.weight, "to_local")
        return self.family.has_ratio and has_blocks and self.state[PACKS_KEY] != NEVER

    @property
    def is_packed(self) -> bool:
        return bool(self.state[PACKS_KEY] > 0)

    def spans(self, most: int) -> Iterator[Span]:
        """All of it, in spans of `most` elements if the optimizer allows."""
        count = self._high.numel()
        size = most // _ALIGNED * _ALIGNED if self.family.elementwise else count
        # A rank's shard may be empty, and still needs its state.
        return (Span(start, min(start + size, count)) for start in range(0, count or 1, size or 1))

    def widen(self) -> None:
        if self.width == 8:
            self.state[BITS_KEY] = extra_bits.widened(self.state[BITS_KEY])
            show_bits(self.weight, self.state)

    def is_state_kept(self) -> bool:
        self._drop_state()
        is_kept = packed_state.is_kept(self.optimizer.state, self.weight)
        self._take_state()
        return is_kept

    def set_packed(self, packs: bool, for_good: bool = False) -> bool:
        """True if that may be a change."""
        if changes := packs != self.is_packed:
            # In the first steps, Adam's second moment is still well under what it stands for.
            least_root = max(float(self.group["eps"]) / 4, 2.0**-64)
            self.state[PACKS_KEY] = least_root if packs else NEVER if for_good else 0.0
            self._take_state(rounds=True)
        return changes

    def values(self, span: Span, step: int | None = None) -> torch.Tensor:
        return extra_bits.join(span.of(self._high), span.of(extra_bits.words(self.state[BITS_KEY])), step)

    def load(self, span: Span) -> Piece:
        """For the real update, which `store` ends."""
        return self._piece(span, self.steps, self._state_of(span, self.steps))

    def load_copy(self, span: Span, state: dict[str, Any] | None = None) -> Piece:
        """For an update that leaves the run alone. It has a copy of the state, unless it is given one."""
        if state is None:
            found = self._state_of(span, None).items()
            state = {key: self._copied(key, value) if torch.is_tensor(value) else value for key, value in found}
        return self._piece(span, None, state)

    def store(self, piece: Piece) -> None:
        span, state, piece.values.grad = piece.span, self.state, None
        low = span.of(extra_bits.words(state[BITS_KEY]))
        extra_bits.split(piece.values.view(-1), span.of(self._high), low)
        for key, value in piece.state.items():
            if key == FIRST and self.is_packed:
                state[key] = state.get(key) or Packed.like(self.weight, state[PACKS_KEY])
            elif key in MOMENTS | SQUARES and value is not None:
                if state.get(key) is None:
                    state[key] = torch.zeros_like(self.weight, dtype=torch.bfloat16)
                target, values = span.of(state[key]), value.reshape(-1)
                extra_bits.truncate(values, target) if key in SQUARES else target.copy_(values)
            elif key not in QUANTIZED:
                state[key] = value
        if self.is_packed:
            state[FIRST].store(span.of, state[SECOND], piece.state[FIRST], self.steps)
        self.count_step()

    def count_step(self) -> None:
        self.state[STEPS_KEY] = self.steps + 1
        if self.state[STEPS_KEY] == _SPREAD_AFTER:
            show_bits(self.weight, self.state)

    def _drop_state(self) -> None:
        """Or these would count as other code's references."""
        self.state: dict[str, Any] = {}
        self._before: dict[str, Any] = {}

    def _take_state(self, rounds: bool = False) -> None:
        self._drop_state()
        self.state = packed_state.settle(self.optimizer.state, self.weight, rounds=rounds)
        # Each piece starts from this, though an earlier one has been stored.
        self._before = {key: value for key, value in self.state.items() if key not in OWN_KEYS}

    def _piece(self, span: Span, step: int | None, state: dict[str, Any]) -> Piece:
        values = self._shaped(self.values(span, step))
        # A copy even of an fp32 gradient, which some optimizers change.
        values.grad = self._shaped(span.of(self._gradient).to(torch.float32, copy=True))
        return Piece(self, span, values, state)

    def _state_of(self, span: Span, step: int | None) -> dict[str, Any]:
        state = dict(self._before)
        for key, value in self._before.items():
            if isinstance(value, Packed):
                state[key] = value.load(span.of, self._before[SECOND])
            elif not torch.is_tensor(value):
                continue
            elif key in SQUARES:
                state[key] = self._shaped(extra_bits.dithered(span.of(value), step))
            elif key in MOMENTS:
                state[key] = self._shaped(span.of(value).float())
            elif key in QUANTIZED:
                state[key] = span.of(value, QUANTIZED[key])
                # bitsandbytes knows paged memory by its attributes.
                vars(state[key]).update(vars(value))
            elif value.dtype in HALVES:
                state[key] = value.float()
            elif value.ndim == 0 and span.stop < self._high.numel():
                # The optimizer counts its steps in place, and only the last piece may do that.
                state[key] = value.clone()
        return state

    def _copied(self, key: str, value: torch.Tensor) -> torch.Tensor:
        return value.to(self._high.device if key in QUANTIZED else value.device, copy=True)

    def _shaped(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.family.elementwise else values.view(self._high.shape)


def update(pieces: Sequence[Piece], **changes: Any) -> None:
    """Run the optimizer on pieces from one group, with `changes` to the group's settings."""
    first, settings = pieces[0].owner, {id(piece.values): piece.owner.settings for piece in pieces}
    optimizers.step_on(first.optimizer, {**first.group, **changes}, {one.values: one.state for one in pieces}, settings)


def show_bits(weight: torch.Tensor, state: Mapping[str, Any]) -> None:
    """Let fp32 passes and wide modules see the extra bits, so that the weight's rounding is checked and can be cured.

    Until the weights have spread, rounding holds them all back alike. That passes by itself, and is worth no remedy.
    """
    if width_of(state) == 16 or state.get(STEPS_KEY, 0) >= _SPREAD_AFTER:
        extra_bits.register(weight, state[BITS_KEY])


def width_of(state: Mapping[str, Any]) -> int:
    return 8 * int(state[BITS_KEY].shape[-1]) if BITS_KEY in state else 8
