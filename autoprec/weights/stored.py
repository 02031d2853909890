"""`StoredWeight`: a 16-bit weight with its extra bits and optimizer state, loaded in fp32 and stored in pieces."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from autoprec.backends.shards import local
from autoprec.core.tensors import HALVES
from autoprec.weights import formats, optimizers
from autoprec.weights.optimizers import BLOCK, MOMENTS, QUANTIZED, SQUARES, Family

# At a multiple of this, a slice of every part of the state begins at an address that a kernel can read in vectors.
_ALIGNED = 4 * BLOCK
# An element takes 16 bytes or more while it is updated, so this share of them adds 0.13 bytes for each weight.
_SHARE_AT_ONCE, _LEAST_AT_ONCE, _MOST_AT_ONCE = 128, 2**15, 2**24

Part = Any
"""An index into a weight's first dimension: a slice, the rows that a sparse gradient has, or `...` for all."""


@dataclasses.dataclass
class ExtraBits:
    # In the shape of this rank's part of the weight. None where there is no room: it is then rounded stochastically.
    values: torch.Tensor | None
    # How many updates the weight has had, which picks the dither.
    steps: int = 0

    @property
    def width(self) -> int:
        return 0 if self.values is None else 8 * self.values.element_size()


@dataclasses.dataclass(frozen=True)
class Piece:
    """A part of a weight as the optimizer gets to see it."""

    owner: StoredWeight
    part: Part
    # In fp32, with its gradient.
    values: torch.Tensor
    state: dict[str, Any]


class StoredWeight:
    """Lasts for one step. The optimizer never sees the weight itself, whose dtype DDP and autograd rely on."""

    def __init__(self, optimizer: Optimizer, family: Family, position: tuple[int, int], bits: ExtraBits) -> None:
        self.optimizer, self.family, self.bits, self.steps = optimizer, family, bits, bits.steps
        self.group, self._number = optimizer.param_groups[position[0]], position[1]
        weight = self.weight = self.group["params"][position[1]]
        self.settings = optimizers.begin_quantized_state(optimizer, weight, position) if family.state == "own" else {}
        state = optimizer.state.get(weight, {})
        if family.state == "bf16":
            narrow_moments(state)
        # Each piece starts from this, though an earlier one has been stored.
        self._state = dict(state)
        alike = [value for key, value in state.items() if torch.is_tensor(value) and _is_per_element(key)]
        # If the weight has been resized and its state has not, the optimizer has its own error.
        self._has_parts = family.elementwise and all(one.shape == weight.shape for one in alike)
        self.is_sparse = weight.grad is not None and weight.grad.is_sparse
        is_contiguous = all(not one.is_sparse and local(one).is_contiguous() for one in (weight, *alike))
        self.is_flat = self._has_parts and is_contiguous and not self.is_sparse
        self._high = self.view(weight.detach())
        self._gradient = weight.grad if weight.grad is None or self.is_sparse else self.view(weight.grad)

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """What a `Part` indexes. A flat tensor can be cut anywhere, and one of any other layout between its rows."""
        return local(tensor).reshape(-1) if self.is_flat else local(tensor)

    def parts(self, most: int) -> list[Part]:
        """All that a step changes, in parts of about `most` elements if the optimizer allows."""
        momentum = self._state.get("momentum_buffer")
        if self._has_parts and self.is_sparse and (momentum is None or momentum.is_sparse):
            moving = [one.coalesce().indices()[0] for one in (self._gradient, momentum) if one is not None]
            return [torch.cat(moving).unique()]
        if self.is_flat:
            size = most // _ALIGNED * _ALIGNED
        elif self._has_parts and not self.is_sparse and self.family.state != "own":
            size = max(most * len(self._high) // max(self._high.numel(), 1), 1)
        else:
            return [...]
        # A rank's shard may be empty, and still needs its state.
        return [slice(start, start + size) for start in range(0, len(self._high) or 1, size)]

    def size_of(self, part: Part) -> int:
        return self._high[part if isinstance(part, slice) else ...].numel()

    def low(self, part: Part) -> torch.Tensor:
        """The extra bits. If it has none, they are drawn for this step alone."""
        if self.bits.values is not None:
            return self.view(self.bits.values)[part]
        high, gradient = self._high[part], self._gradient_of(part)
        return formats.scattered(high, torch.int16, high if gradient is None else local(gradient), self.steps)

    def dither(self, part: Part, bits: int) -> torch.Tensor:
        """Each piece has its own. Were all to favour the same steps, a short run at a low rate would learn less."""
        index = part.start // (part.stop - part.start) if isinstance(part, slice) else 0
        return formats.dither(self.steps + self._number + index, bits, self._high.device)

    def values(self, part: Part) -> torch.Tensor:
        """In fp32, with all the bits that are kept."""
        high = self._high[part].contiguous()
        return high.float() if self.bits.values is None else formats.join(high, self.low(part))

    def load(self, part: Part) -> Piece:
        """For the real update, which `store` ends."""
        high, low = self._high[part].contiguous(), self.low(part)
        unstored = formats.unstored_bits(high, low)
        dither = self.dither(part, unstored) if unstored > 0 else None
        return self._piece(part, formats.join(high, low, dither), self._state_of(part, is_copy=False))

    def load_copy(self, part: Part, state: dict[str, Any] | None = None) -> Piece:
        """For an update that leaves the run alone. It has a copy of the state, unless it is given one."""
        return self._piece(part, self.values(part), self._state_of(part, is_copy=True) if state is None else state)

    def store_values(self, part: Part, values: torch.Tensor) -> None:
        if self.bits.values is None:
            self._high[part] = values.to(self._high.dtype)
            return
        with self._writing(self.weight.detach(), part) as high, self._writing(self.bits.values, part) as low:
            formats.split(values, high, low)

    def store(self, piece: Piece) -> None:
        part, piece.values.grad = piece.part, None
        self.store_values(part, piece.values.detach())
        for key, value in piece.state.items():
            state = self.optimizer.state[self.weight]
            if self.family.state == "bf16" and key in MOMENTS | SQUARES and value is not None:
                state[key] = self._stored_moment(key, state.get(key), part, value)
            elif not (self.family.state == "own" and key in QUANTIZED):
                state[key] = value
        self.bits.steps = self.steps + 1

    def _piece(self, part: Part, values: torch.Tensor, state: dict[str, Any]) -> Piece:
        if (gradient := self._gradient_of(part)) is not None:
            # A copy even of an fp32 gradient, which some optimizers change.
            layout = torch.preserve_format if gradient.is_sparse else torch.contiguous_format
            values.grad = gradient.to(torch.float32, copy=True, memory_format=layout)
        return Piece(self, part, values, state)

    def _gradient_of(self, part: Part) -> torch.Tensor | None:
        if self._gradient is None:
            return None
        return _rows_of(self._gradient, part) if self.is_sparse else self._gradient[part]

    def _state_of(self, part: Part, is_copy: bool) -> dict[str, Any]:
        state, device = dict(self._state), self._high.device
        for key, value in self._state.items():
            if not torch.is_tensor(value):
                continue
            if value.is_sparse:
                value = _rows_of(value, part)
            elif self.family.state == "bf16" and key in MOMENTS | SQUARES:
                dither = self.dither(part, 16) if key in SQUARES and not is_copy else None
                value = formats.widen(self.view(value)[part].contiguous(), dither)
            elif self.family.state == "own" and key in QUANTIZED and self.is_flat:
                whole, each = value, QUANTIZED[key]
                value = whole.view(-1)[part.start // each : part.stop // each]
                # bitsandbytes knows paged memory by its attributes.
                vars(value).update(vars(whole))
            elif value.dtype in HALVES:
                value = value.float()
            elif value.ndim == 0 and isinstance(part, slice) and part.stop < len(self._high):
                # The optimizer counts its steps in place, and only the last piece may do that.
                value = value.clone()
            state[key] = value.to(device if key in QUANTIZED else value.device, copy=True) if is_copy else value
        return state

    def _stored_moment(self, key: str, moment: torch.Tensor | None, part: Part, values: torch.Tensor) -> torch.Tensor:
        if values.is_sparse:
            return _among_rows(values, part, len(self._high)).bfloat16()
        if moment is None:
            is_alike = self.family.elementwise or values.shape == self.weight.shape
            moment = torch.zeros_like(self.weight if is_alike else values, dtype=torch.bfloat16)
        with self._writing(moment, part) as target:
            (formats.truncate_into if key in SQUARES else formats.round_into)(values, target)
        return moment

    @contextlib.contextmanager
    def _writing(self, tensor: torch.Tensor, part: Part) -> Iterator[torch.Tensor]:
        target = self.view(tensor)[part]
        yield target
        # Indexing with rows has made a copy.
        if torch.is_tensor(part):
            self.view(tensor)[part] = target


def update(pieces: Sequence[Piece]) -> None:
    """Run the optimizer on pieces from one group."""
    first, settings = pieces[0].owner, {id(piece.values): piece.owner.settings for piece in pieces}
    optimizers.step_on(first.optimizer, first.group, {piece.values: piece.state for piece in pieces}, settings)


def update_in_pieces(
    weights: Sequence[StoredWeight], parts_left: Callable[[StoredWeight, int], Iterable[Part]] = StoredWeight.parts
) -> None:
    """One step of a separable optimizer. `parts_left` may update some of a weight itself, and returns the rest."""
    most = sum(one.size_of(...) for one in weights) // _SHARE_AT_ONCE
    most = min(max(most, _LEAST_AT_ONCE), _MOST_AT_ONCE)
    pieces: list[Piece] = []

    def flush() -> None:
        if pieces:
            update(pieces)
        while pieces:
            pieces[0].owner.store(pieces.pop(0))

    for _, members in itertools.groupby(weights, lambda one: id(one.group)):
        size = 0
        for weight in members:
            for part in parts_left(weight, most):
                if (size := size + weight.size_of(part)) > most:
                    flush()
                    size = weight.size_of(part)
                pieces.append(weight.load(part))
        flush()


def narrow_moments(state: dict[str, Any]) -> None:
    """Bring the moments that were loaded, or that stock steps have made, into bf16."""
    if getattr(state.get("exp_avg_sq"), "dtype", None) is torch.float16 and "exp_avg" in state:
        # In fp16 it has mostly become 0, and the update would be the first moment over epsilon.
        state["exp_avg_sq"] = torch.maximum(state["exp_avg_sq"].bfloat16(), state["exp_avg"].bfloat16() ** 2)
    for key, value in state.items():
        if key in MOMENTS | SQUARES and value is not None and value.dtype is not torch.bfloat16:
            state[key] = value.bfloat16()


def _is_per_element(key: str) -> bool:
    return key in MOMENTS or key in SQUARES or QUANTIZED.get(key) == 1


def _rows_of(sparse: torch.Tensor, rows: Part) -> torch.Tensor:
    """In fp32. It has no values outside those rows."""
    sparse = sparse.float().coalesce()
    if not torch.is_tensor(rows):
        return sparse
    return _renumbered(sparse, torch.searchsorted(rows, sparse.indices()[0]), len(rows))


def _among_rows(sparse: torch.Tensor, rows: Part, count: int) -> torch.Tensor:
    """Undoes `_rows_of`, for a tensor of `count` rows."""
    sparse = sparse.coalesce()
    return _renumbered(sparse, rows[sparse.indices()[0]], count) if torch.is_tensor(rows) else sparse


def _renumbered(sparse: torch.Tensor, rows: torch.Tensor, count: int) -> torch.Tensor:
    indices, shape = torch.cat([rows[None], sparse.indices()[1:]]), (count, *sparse.shape[1:])
    return torch.sparse_coo_tensor(indices, sparse.values(), shape, check_invariants=False, is_coalesced=True)
