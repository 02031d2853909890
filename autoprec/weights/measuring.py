"""Measuring real updates: how much of them stock's 16-bit weights would keep, and how far ours are from fp32's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoprec.backends.shards import local
from autoprec.core.clock import now
from autoprec.core.tensors import to_host
from autoprec.weights.formats import LEAST_LARGE, sample_of
from autoprec.weights.optimizers import step_on
from autoprec.weights.options import Figures
from autoprec.weights.stored import ExtraBits, Part, StoredWeight, update

_TENSORS, _ELEMENTS = 8, 1024
# Rounding is new in each step, while momentum carries an update over some tens. Fewer steps overstate the error.
_FOLLOWED_STEPS, _LONGEST_GAP = 32, 1024
# The elements of the tensor on which stock's step is timed, and those in each of its rows.
_TIMED, _TIMED_WIDTH = 2**22, 1024


@dataclasses.dataclass
class _Shadow:
    """A part of one weight that the optimizer also updates in fp32, with a state of its own."""

    part: Part
    bits: ExtraBits
    is_flat: bool
    state: dict[str, Any] | None = None
    # Sums over the steps: of its updates, of the stored weight's, and of the variance that rounding may add.
    exact: Any = 0.0
    found: Any = 0.0
    noise: Any = 0.0


class Shadows:
    """Follows a sample of one optimizer's weights for some steps: at first, and then ever less often."""

    def __init__(self) -> None:
        self._shadows: dict[torch.Tensor, _Shadow] = {}
        self._steps_left = 0

    def follow(self, weights: Sequence[StoredWeight], is_urgent: bool) -> Callable[[], Figures | None]:
        """Call before the update, and the result after it. A step that gives figures syncs with the GPU twice.

        That is the last of the steps that are followed, or each one while it `is_urgent`.
        """
        is_due = weights and (is_urgent or _is_followed_from(weights[0].steps)) and rate_is_up(weights[0].group)
        if is_due and not self._shadows:
            self._shadows = {one.weight: _Shadow(_middle(one), one.bits, one.is_flat) for one in _picked(weights)}
            self._steps_left = _FOLLOWED_STEPS
        if not self._shadows:
            return lambda: None
        pairs = [(one, self._shadows[one.weight]) for one in weights if one.weight in self._shadows]
        # A weight has other bits once it has been resized, or a checkpoint has been loaded.
        pairs = [(one, shadow) for one, shadow in pairs if one.bits is shadow.bits and one.is_flat == shadow.is_flat]
        moves = [(*_step(weight, shadow), weight.weight.dtype, weight.weight.numel()) for weight, shadow in pairs]

        def finish() -> Figures | None:
            for (weight, shadow), (before, *_) in zip(pairs, moves, strict=True):
                shadow.found += sample_of(weight.values(shadow.part)) - before
            self._steps_left -= 1
            if not self._steps_left:
                self._shadows = {}
            elif not is_urgent:
                return None
            return Figures(share_kept(moves), *_errors([(shadow, one.weight.numel()) for one, shadow in pairs]))

        return finish


def follow_fp32(weights: Sequence[tuple[torch.Tensor, torch.dtype]]) -> Callable[[], Figures]:
    """For fp32 weights, each with the dtype that it has in stock. Call before the update, and the result after it."""
    some = [(local(one.detach()), dtype) for one, dtype in weights[:: len(weights) // (4 * _TENSORS) + 1]]
    picked = [(one, sample_of(one).clone(), dtype) for one, dtype in some]
    return lambda: Figures(share_kept([(before, sample_of(one), dtype, one.numel()) for one, before, dtype in picked]))


def share_kept(moves: Sequence[tuple[torch.Tensor, torch.Tensor, torch.dtype, int]]) -> float | None:
    """From samples in fp32 before and after an update, each with stock's dtype and the weights that it stands for."""
    sums = []
    for before, after, dtype, count in moves:
        change, start = after - before, before.to(dtype).float()
        kept = (start + change).to(dtype).float() - start
        sums += [(one * change).sum() * (count / max(len(change), 1)) for one in (kept, change)]
    figures = to_host(sums)
    along, whole = sum(figures[::2]), sum(figures[1::2])
    return min(max(along / whole, 0.0), 1.0) if whole > 0 and math.isfinite(along + whole) else None


def rate_is_up(group: dict[str, Any]) -> bool:
    """Whether the learning rate is half of its schedule's highest, or more."""
    rate, highest = group.get("lr"), max(float(group.get(key) or 0.0) for key in ("initial_lr", "max_lr"))
    # Adafactor's may be None, and reading a tensor's would take a sync in each step.
    return not isinstance(rate, int | float) or 0 < 2 * rate >= highest


def _is_followed_from(step: int) -> bool:
    """It depends on the count of updates alone, so a resumed run measures the same steps."""
    return step > _FOLLOWED_STEPS and (step % _LONGEST_GAP == 0 or step.bit_count() == 1)


def _picked(weights: Sequence[StoredWeight]) -> Sequence[StoredWeight]:
    dense = [one for one in weights if not one.is_sparse]
    dense = [one for one in dense if one.weight.numel() >= LEAST_LARGE] or dense
    if dense and not dense[0].family.elementwise:
        # Such an optimizer needs a whole tensor, so shadow only the smallest.
        return [min(dense, key=lambda one: one.weight.numel())]
    return dense[:: len(dense) // _TENSORS + 1]


def _middle(weight: StoredWeight) -> Part:
    parts = weight.parts(_ELEMENTS)
    return parts[(len(parts) - 1) // 2]


def _step(weight: StoredWeight, shadow: _Shadow) -> tuple[torch.Tensor, torch.Tensor]:
    """It starts from the weight as it is, which the user's code may have changed. Returns samples, before and after."""
    piece = weight.load_copy(shadow.part, shadow.state)
    before, shadow.state = sample_of(piece.values).clone(), piece.state
    update([piece])
    after = sample_of(piece.values).clone()
    last_place = before.abs() * (torch.finfo(weight.weight.dtype).eps / 2**weight.bits.width)
    shadow.exact += after - before
    shadow.noise += (last_place * torch.minimum((after - before).abs(), last_place)).sum()
    return before, after


def _errors(shadows: Sequence[tuple[_Shadow, int]]) -> tuple[float | None, float]:
    sums = [
        values.sum() * (count / max(len(one.exact), 1))
        for one, count in shadows
        for values in ((one.found - one.exact).square(), one.exact.square(), one.noise)
    ]
    figures = to_host(sums)
    apart, whole, noise = (sum(figures[start::3]) for start in range(3))
    if not whole > 0:
        return None, 0.0
    # A single dither is not yet the mean of many, so allow twice the expected noise.
    return math.sqrt(apart / whole) if math.isfinite(apart + whole) else None, 2 * math.sqrt(noise / whole)


def stock_seconds(weights: Sequence[StoredWeight]) -> float:
    """What the optimizer's own step would take on `weights`, from its second step on a made-up tensor."""
    largest = max(weights, key=lambda one: one.size_of(...))
    total, rows = sum(one.size_of(...) for one in weights), max(min(largest.size_of(...), _TIMED) // _TIMED_WIDTH, 1)
    sample = torch.ones(rows, _TIMED_WIDTH, dtype=largest.weight.dtype, device=largest.weight.device)
    sample.grad, states = torch.ones_like(sample), {sample: dict[str, Any]()}
    if largest.is_sparse:
        return 0.0
    for _ in range(2):
        start = now(sample.device)
        step_on(largest.optimizer, largest.group, states, {id(sample): largest.settings})
    return (now(sample.device) - start) * total / sample.numel()
