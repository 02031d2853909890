"""Measuring the shortcuts on a batch: skipping tokens, and compiling layers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from autoprec._compat.patching import patched
from autoprec.core.guard import for_this_thread
from autoprec.core.own_errors import raise_if_own
from autoprec.core.plan.fusions import COMPILED, FUSIONS, PADDING, SHORTCUTS, SPEEDUPS, UNLABELLED, Fusion
from autoprec.core.tensors import floats
from autoprec.errors import AutoPrecError
from autoprec.precision.profiling.probe import Batch, Prober
from autoprec.precision.regions.models import Role
from autoprec.precision.tuning.fusing import fault_of, is_compiled
from autoprec.precision.tuning.trials import Fit, Trials
from autoprec.speedups import choosing, compiling, shortcuts, skipping
from autoprec.speedups.choosing import Kinds

_Found = TypeVar("_Found")

# A batch with a smaller share to skip proves too little, and would not show the gain.
_LEAST_SKIPPED = 0.05
# In fp32, tokens that meet only in attention come out alike to this share of the largest value.
_ALIKE = 1e-4
_NOT_TAKEN = {
    PADDING: "the model has hooks or eager attention, or its padding has labels",
    UNLABELLED: "the model has hooks, or another loss than the next token's",
    COMPILED: "the layers have hooks, a cache or a reentrant checkpoint. Pass use_cache=False, or use_reentrant=False",
}


def with_shortcuts(trials: Trials, fit: Fit, limit: float, compiles: bool, must_compile: bool) -> Fit:
    """`fit` has its fusions, and may be off by `limit`. A kind that has been dropped stays so.

    Both sorts draw other dropout masks than the fp32 pass, so they are held against one without dropout.
    """
    prober, plan = trials.prober, fit.plan
    if is_compiled(prober.models) or not prober.models.backend.can_abandon_a_pass:
        return fit
    known = {one.kind: one for one in plan.fusions if one.kind in SHORTCUTS}
    counts = _candidates(trials, compiles)
    dropped = {kind: one.dropped for kind, one in known.items() if one.dropped}
    fused, new = tuple(kind for kind in plan.fused if kind in FUSIONS), counts.keys() - known.keys()

    def left() -> Kinds:
        return tuple(kind for kind in SHORTCUTS if kind in counts and kind not in dropped)

    with _without_dropout(prober) as has_dropout:
        if PADDING in new and (fault := _mixing(prober, trials.batch)):
            dropped[PADDING] = fault
        exact = trials.against_new_reference() if has_dropout and left() else trials

        taken: set[str] = set()

        @functools.cache
        def tried(kinds: Kinds) -> Fit:
            return exact.unwatched(fit, fused + kinds)

        def fault_with(kinds: Kinds) -> str | None:
            with for_this_thread(taken=taken):
                found = _or_its_fault(lambda: tried(kinds))
            if isinstance(found, str):
                return found
            if unused := next((kind for kind in kinds if not any(prober.ranks.gather(kind in taken))), None):
                return _NOT_TAKEN[unused]
            return fault_of(exact, found, tried(()) if has_dropout else fit, limit)

        dropped |= choosing.inexact(left(), fault_with)
    for group in ((PADDING, UNLABELLED), (COMPILED,) * (not must_compile)) if trials.can_be_timed else ():
        timed = tuple(kind for kind in left() if kind in group and kind in new)
        others = fused + tuple(kind for kind in left() if kind not in timed and (kind != COMPILED or COMPILED in group))
        dropped |= _slower(trials, fit, timed, others)
    # A reason may name one rank's error.
    dropped = prober.ranks.gather(dropped)[0] if dropped.keys() - known.keys() else dropped
    # What this batch could not show stays as it was.
    found = known | {kind: Fusion(kind, count, dropped.get(kind)) for kind, count in counts.items()}
    fusions = (
        *(one for one in plan.fusions if one.kind in FUSIONS),
        *(found[one] for one in SHORTCUTS if one in found),
    )
    timing = plan.timing if fusions == plan.fusions else None
    return dataclasses.replace(fit, plan=dataclasses.replace(plan, fusions=fusions, timing=timing))


def _candidates(trials: Trials, compiles: bool) -> dict[str, int]:
    """For each kind that this batch can put to the test, the number of layers that it is about."""
    prober, counts = trials.prober, dict[str, int]()
    models = prober.models.having(Role.TRAINED)
    if compiles and (layers := sum(1 for model in models for _ in compiling.repeated_layers(model))):
        counts[COMPILED] = layers
    if trials.batch.unread and (layers := sum(len(shortcuts.skipping_in(model)[1]) for model in models)):
        shares = skipping.shares_to_skip(trials.batch.inputs)
        for kind, share in zip(shares, prober.ranks.largest(list(shares.values())), strict=True):
            if share >= _LEAST_SKIPPED and kind in trials.batch.unread:
                counts[kind] = layers if kind == PADDING else 1
    return counts


def _slower(trials: Trials, fit: Fit, kinds: Kinds, others: Kinds) -> dict[str, str]:
    def seconds_of(some: Kinds) -> float:
        return trials.time_again(fit.plan.policies, fit.scale, tuple(k for k in SPEEDUPS if k in others + some))

    found = _or_its_fault(lambda: choosing.slower(kinds, seconds_of))
    return dict.fromkeys(kinds, found) if isinstance(found, str) else found


def _mixing(prober: Prober, batch: Batch) -> str | None:
    """Why padding cannot be skipped, if it cannot. In 16 bits, rounding could hide a little mixing of tokens."""
    last = [stack[-1] for model in prober.models.having(Role.TRAINED) if (stack := shortcuts.skipping_in(model)[1])]
    seen: list[torch.Tensor] = []

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        seen.append(next(floats(output)).detach())

    def outputs(kinds: Kinds) -> torch.Tensor:
        seen.clear()
        # Later batches may need the mask that this one does not, and the other trials leave it out.
        with last[0].register_forward_hook(note), for_this_thread(keeps_masks=True):
            prober.forward_in_fp32(batch, kinds)
        return seen[0]

    if isinstance(found := _or_its_fault(lambda: (outputs(()), outputs((PADDING,)))), str):
        return found
    whole, packed = found
    whole = whole * packed.any(-1, keepdim=True) if whole.shape == packed.shape else torch.zeros(())
    differs = bool(((packed - whole).abs() > _ALIKE * whole.abs().amax(-1, keepdim=True)).any())
    return "the model mixes tokens outside attention" if any(prober.ranks.gather(differs)) else None


def _or_its_fault(measure: Callable[[], _Found]) -> _Found | str:
    """The same passes have run without the shortcut, so it is to blame for an exception, a lack of memory included."""
    try:
        return measure()
    except AutoPrecError:
        raise
    except Exception as error:
        raise_if_own(error)
        return f"a pass with that raised {compiling.reason_for(error)}"


@contextlib.contextmanager
def _without_dropout(prober: Prober) -> Iterator[bool]:
    """Gives whether there was any. What this misses makes a pass inexact, and so costs only the shortcut."""
    rates = [
        (module, name)
        for module in prober.models.names
        for name, value in vars(module).items()
        if type(value) is float
        and value
        and ("dropout" in name or (name == "p" and "Dropout" in type(module).__name__))
    ]
    with contextlib.ExitStack() as stack:
        for module, name in rates:
            stack.enter_context(patched(module, name, 0.0))
        yield bool(rates)
