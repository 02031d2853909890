"""`UpdateChecks`: measures updates against the rounding of 16-bit weights, and holds them against fp32's."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from autoprec._compat.patching import patched
from autoprec.config import DEFAULT_TOLERANCE
from autoprec.planning.figures import percent, size
from autoprec.planning.summary import ENOUGH_KEPT
from autoprec.planning.weight_storage import NOISE_MARGIN, is_looked_at, judged_rate, packing_error, rounding_error
from autoprec.runtime import extra_bits, master, piecewise
from autoprec.runtime.memory import has_room
from autoprec.runtime.rounding import Figures, figures_of, sample_of
from autoprec.runtime.stored_weight import BITS_KEY, RATE_KEY, StoredWeight, update
from autoprec.runtime.tensors import local, to_host
from autoprec.tuning.compiling import CompiledUpdates
from autoprec.tuning.context import Context
from autoprec.tuning.master_weights import MasterWeights

_TENSORS, _SHADOWS = 32, 5
# Rounding is new in each step, while momentum carries an update over some tens. Fewer steps overstate the error.
_FAIR_STEPS = 32


@dataclasses.dataclass
class _Shadow:
    """A sample of one weight that the optimizer also updates in fp32, with a state of its own."""

    # The steps that it has yet to follow before its error counts.
    waits: int
    state: dict[str, Any] | None = None
    # The sums of its updates, and of the stored weight's.
    exact: Any = 0.0
    found: Any = 0.0


class UpdateChecks:
    """A step that looks takes two host syncs. What it decides follows from the optimizer's state alone."""

    def __init__(self, context: Context, masters: MasterWeights) -> None:
        self._context, self._masters, self._compiled = context, masters, CompiledUpdates(context)
        # By the id of a weight.
        self._shadows: weakref.WeakKeyDictionary[Optimizer, dict[int, _Shadow]] = weakref.WeakKeyDictionary()
        self._last_rates: weakref.WeakKeyDictionary[Optimizer, float] = weakref.WeakKeyDictionary()
        self._error: float | None = None

    def measuring(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        """Surrounds `optimizer.step()`."""
        plan = self._context.tuner.plan
        if (hooks := piecewise.installed.get(optimizer)) is not None and self._masters.kept:
            return patched(hooks, "watcher", self._watching)
        # A closure makes the run's first pass, and so fills in the plan, only within the step.
        is_wanted = plan.updates.kept is None if plan.updates else not self._context.progress.steps
        return self._of_upcast(optimizer) if is_wanted else contextlib.nullcontext()

    def start_over(self) -> None:
        """After a state has been loaded."""
        self._shadows.clear()

    def close_step(self) -> float | None:
        """The update error, if this step has measured it."""
        error, self._error = self._error, None
        return error

    @contextlib.contextmanager
    def _of_upcast(self, optimizer: Optimizer) -> Iterator[None]:
        """What stock would keep of the first real update whose learning rate is up."""
        groups = filter(_rate_is_up, optimizer.param_groups)
        weights = [one for group in groups for one in group["params"] if one in master.upcast_from]
        weights = weights[:: len(weights) // _TENSORS + 1]
        before = [sample_of(weight).clone() for weight in weights]
        yield
        if weights:
            dtypes = (master.upcast_from[weight].dtype for weight in weights)
            self._note_kept(weights, _read(list(map(figures_of, before, map(sample_of, weights), dtypes))))

    @contextlib.contextmanager
    def _watching(self, weights: list[StoredWeight]) -> Iterator[piecewise.Shortcut]:
        if due := [weight for weight in weights if is_looked_at(weight.steps)]:
            self._look(due)
        shadowed = self._shadowed(weights)
        before = [_step_shadow(weight, shadow) for weight, shadow in shadowed]
        yield self._compiled.shortcut(weights)
        for (weight, shadow), start in zip(shadowed, before, strict=True):
            shadow.found += sample_of(weight.values(weight.sample)) - start
            shadow.waits -= 1
        is_ripe = shadowed and shadowed[0][1].waits <= 0 and (due or self._context.tuner.plan.update_error is None)
        if is_ripe and self._is_inexact([shadow for _, shadow in shadowed]) and _rate_is_up(shadowed[0][0].group):
            self._remedy(weights)

    def _look(self, weights: Sequence[StoredWeight]) -> None:
        """Try the update on a sample of each, and give 16 extra bits to those for which 8 are too few."""
        context = self._context
        figures = context.from_replicas(_read([_tried(weight) for weight in weights]))[0]
        self._note_kept([local(weight.weight) for weight in weights], figures)
        # A tensor that hardly moves, as an embedding's unused rows do, is judged against those that do.
        usual = sum(one.square for one in figures) / len(figures)
        limit = NOISE_MARGIN * (context.config.tolerance or DEFAULT_TOLERANCE)
        coarse = [
            weight
            for weight, one in zip(weights, figures, strict=True)
            if rounding_error(one.noise, max(one.square, usual), _momentum(weight.group), weight.steps) > limit
        ]
        growing = [weight for weight in coarse if weight.width == 8]
        packable = self._packable([*growing, *(weight for weight in weights if weight.width == 16)], limit)
        widened = self._widen(growing, packable)
        if sum(weight.set_packed(weight in packable) for weight in weights) or widened:
            self._masters.describe()
        # A model that is sensitive to rounding should start from exactly the weights that it was given.
        if not any(entry.cause in ("accuracy", "ties") for entry in context.tuner.plan.entries):
            for weight in coarse:
                if not weight.steps and weight.width == 16:
                    extra_bits.scatter(weight.weight, weight.state[BITS_KEY])

    def _packable(self, weights: Sequence[StoredWeight], limit: float) -> set[StoredWeight]:
        """Those whose first moment may have 8 bits. A checkpoint in a variable of one rank rules that out for all."""
        own = [
            one.can_pack and packing_error(*map(float, one.group["betas"])) <= limit and not one.is_state_kept()
            for one in weights
        ]
        answers = self._context.from_replicas(own)
        return {weight for weight, *found in zip(weights, *answers, strict=True) if all(found)}

    def _widen(self, weights: Sequence[StoredWeight], packable: set[StoredWeight]) -> bool:
        """A `packable` one takes the byte from its first moment, and the others need room. True if any is widened."""
        context, growing = self._context, [weight for weight in weights if weight not in packable]
        if growing and not self._has_room_for(growing):
            count = sum(weight.weight.numel() for weight in growing)
            message = (
                f"the updates of {count:,} weights are too small for their 8 extra bits, and 16 would take "
                f"{size(count)} that the device may not have. No update is lost, but each is noisier than in fp32."
            )
            context.journal.once("storage", message, logging.WARNING, key="no room for bits")
            weights = [weight for weight in weights if weight in packable]
        for weight in weights:
            weight.set_packed(weight in packable)
            weight.widen()
        if weights and not context.progress.warmup_left:
            count = sum(weight.weight.numel() for weight in weights)
            message = f"step {context.journal.step}: {count:,} weights get 16 extra bits, as their updates are small."
            context.journal.note("storage", message)
        return bool(weights)

    def _shadowed(self, weights: Sequence[StoredWeight]) -> list[tuple[StoredWeight, _Shadow]]:
        """They are picked once the learning rate has risen. A whole tensor is dear, so then it is only the smallest."""
        if not weights or self._context.config.tolerance is None:
            return []
        first = weights[0]
        if first.optimizer not in self._shadows and self._has_risen(first):
            every = len(weights) // _SHADOWS + 1
            smallest = min(weights, key=lambda one: one.weight.numel())
            picked = weights[every // 2 :: every] if first.family.elementwise else [smallest]
            self._shadows[first.optimizer] = {
                id(one.weight): _Shadow(min(one.steps + 1, _FAIR_STEPS)) for one in picked
            }
        shadows = self._shadows.get(first.optimizer, {})
        return [(one, shadows[id(one.weight)]) for one in weights if id(one.weight) in shadows]

    def _has_risen(self, weight: StoredWeight) -> bool:
        if not isinstance(rate := weight.group.get("lr"), int | float):
            return True
        last, self._last_rates[weight.optimizer] = self._last_rates.get(weight.optimizer, 0.0), rate
        return rate > 0 and not last < rate < _full_rate(weight.group)

    def _is_inexact(self, shadows: Sequence[_Shadow]) -> bool:
        """Also reports the error."""
        context = self._context
        figures = to_host([one.square().sum() for s in shadows for one in (s.found - s.exact, s.exact)])
        sums = [(sum(figures[::2]), sum(figures[1::2]))]
        apart, whole = map(sum, zip(*(context.ranks.gather(sums[0]) if context.models.sharded else sums), strict=True))
        if not (whole > 0 and math.isfinite(apart + whole)):
            return False
        error = self._error = math.sqrt(apart / whole)
        context.tuner.plan = dataclasses.replace(context.tuner.plan, update_error=error)
        message = f"the update error against fp32 is {percent(error)}."
        context.journal.record("update", message=message, error=error)
        context.journal.save_plan(context.tuner.plan)
        return error > (context.config.tolerance or math.inf)

    def _remedy(self, weights: Sequence[StoredWeight]) -> None:
        """Give packed moments their bits back, and measure anew. Beyond that, only fp32 helps."""
        context, packed = self._context, [weight for weight in weights if weight.is_packed]
        message = f"the update error against fp32 is {percent(self._error or 0.0)}."
        if not (packed and self._has_room_for(packed)):
            advice = f"{message} If memory allows, set storage to fp32."
            return context.journal.once("inexact", advice, logging.WARNING, key="update error")
        for weight in packed:
            weight.set_packed(False, for_good=True)
        del self._shadows[packed[0].optimizer]
        self._masters.describe()
        context.journal.note("storage", f"step {context.journal.step}: {message} First moments go back to bf16.")

    def _has_room_for(self, weights: Sequence[StoredWeight]) -> bool:
        """For a further byte each."""
        fits = has_room(weights[0].weight.device, sum(weight.weight.numel() for weight in weights))
        return all(self._context.from_replicas(fits))

    def _note_kept(self, weights: Sequence[torch.Tensor], figures: Sequence[Figures]) -> None:
        context, known = self._context, self._context.tuner.plan.updates
        kept = sum(one.kept * weight.numel() for weight, one in zip(weights, figures, strict=True))
        whole = sum(one.square * weight.numel() for weight, one in zip(weights, figures, strict=True))
        if known is None or not (0 < whole < math.inf and math.isfinite(kept)):
            return
        share = round(min(max(kept / whole, 0.0), 1.0), 4)
        plan = context.tuner.plan = dataclasses.replace(
            context.tuner.plan, updates=dataclasses.replace(known, kept=share)
        )
        # Otherwise the summary is still to come.
        if not context.progress.warmup_left:
            context.journal.save_plan(plan)
            if share < ENOUGH_KEPT <= (1.0 if known.kept is None else known.kept) and plan.verdict:
                context.journal.say(f"step {context.journal.step}: {plan.verdict}")


def _tried(weight: StoredWeight) -> Figures:
    """From an update of a copy, at the learning rate that counts."""
    piece, group, changes = weight.load_copy(weight.sample), weight.group, {}
    before = sample_of(piece.values).clone()
    # Adafactor may choose its own.
    if (rate := group.get("lr")) is not None:
        judged = judged_rate(float(rate), weight.state[RATE_KEY], _full_rate(group))
        changes["lr"] = torch.full_like(rate, judged) if torch.is_tensor(rate) else judged
        weight.state[RATE_KEY] = float(rate)
    update([piece], **changes)
    return figures_of(before, sample_of(piece.values), weight.weight.dtype)


def _step_shadow(weight: StoredWeight, shadow: _Shadow) -> torch.Tensor:
    """It starts from the weight as it is, which the user's code may have changed. Returns a sample of that."""
    piece = weight.load_copy(weight.sample, shadow.state)
    before, shadow.state = sample_of(piece.values).clone(), piece.state
    update([piece])
    shadow.exact += sample_of(piece.values) - before
    return before


def _read(figures: Sequence[Figures]) -> list[Figures]:
    values = to_host([value for one in figures for value in one])
    return [Figures(*values[start : start + 3]) for start in range(0, len(values), 3)]


def _full_rate(group: dict[str, Any]) -> float:
    """Schedulers keep it in the group."""
    return max(float(group.get(key) or 0.0) for key in ("initial_lr", "max_lr"))


def _rate_is_up(group: dict[str, Any]) -> bool:
    rate = group.get("lr")
    # Adafactor's may be None, and reading a tensor's would take a sync in each step.
    return not isinstance(rate, int | float) or 0 < 2 * rate >= _full_rate(group)


def _momentum(group: dict[str, Any]) -> float:
    return float(next(iter(group.get("betas", ())), None) or group.get("momentum") or group.get("beta1") or 0.0)
