"""`MasterWeights`: drives `weights/` for a run, decides which weights are upcast, and puts the outcome in the plan."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoprec._compat.patching import patched
from autoprec.backends.shards import can_replace
from autoprec.core.clock import has_clock, now
from autoprec.core.config import AutoPrecConfig
from autoprec.core.figures import percent
from autoprec.core.plan.policy import Policy
from autoprec.core.plan.summary import ENOUGH_KEPT
from autoprec.core.plan.weight_storage import ADAPTERS, ASKED_FOR, MOST_SUMMED, Storage, Updates, reason_for_fp32
from autoprec.core.tensors import DTYPES, HALVES
from autoprec.precision.tuning.context import Context
from autoprec.weights import measuring, saving, upcasting, update
from autoprec.weights.formats import LEAST_LARGE
from autoprec.weights.optimizers import family_of, halves_in, unwrapped, weights_in
from autoprec.weights.options import Figures, Options
from autoprec.weights.upcasting import upcast_from

_POLICIES = {dtype: policy for policy, dtype in DTYPES.items()}
_WIDTHS = {0: "there is no room for more bits", 8: "it is large", 16: "it is small"}


class MasterWeights:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._until_removed = contextlib.ExitStack()
        self._notes_loads = False
        self._hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._described: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._passes = 0
        # Whether a step has summed more gradients than 16 bits can.
        self._sums_many = False
        # The update error, if this step has measured it.
        self._error: float | None = None

    @property
    def kept(self) -> list[torch.Tensor]:
        """The trainable weights that are in 16 bits."""
        return [weight for weight in self._context.gradients.weights if weight.requires_grad and weight.dtype in HALVES]

    def prepare(self) -> None:
        """Get ready for a checkpoint to be loaded. No dtype changes."""
        kept, gradients = set(self.kept), self._context.gradients
        if self._context.models.backend.has_engine:
            return
        if kept and not self._notes_loads:
            self._notes_loads, patches = True, contextlib.ExitStack()
            # A run that was dropped can be collected in the middle of a load.
            alive = weakref.ref(gradients)
            patches.enter_context(saving.noting_loads(lambda weight: (own := alive()) is not None and own.has(weight)))
            self._until_removed.callback(weakref.finalize(self, patches.close))
        for optimizer in gradients.optimizers:
            if not kept.isdisjoint(weights_in(optimizer)) and not update.why_unsupported(optimizer):
                update.attach(optimizer)
            has_hooks = hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks") and optimizer not in self._hooked
            if has_hooks and any(_loaded_as(weight) in HALVES for weight in weights_in(optimizer)):
                self._hooked.add(optimizer)
                handle = optimizer.register_load_state_dict_pre_hook(upcasting.before_loading_state, prepend=True)
                self._until_removed.callback(handle.remove)

    def upcast_where_needed(self) -> None:
        """Upcast what cannot stay in 16 bits."""
        context, optimizers, kept = self._context, self._context.gradients.optimizers, self.kept
        if context.models.backend.has_engine:
            return
        names: dict[Any, str] = {weight: name for name, weight in context.models.named_parameters().items()}
        unsupported = {
            w: why for one in optimizers if kept and (why := update.why_unsupported(one)) for w in weights_in(one)
        }
        reasons = {
            weight: reason_for_fp32(names.get(weight, "") if can_replace(weight) else "", context.config)
            or unsupported.get(weight)
            or self._why_not_in_16_bits(weight)
            for weight in kept
        }
        upcasting.upcast(reasons, optimizers)
        self.prepare()
        for optimizer in optimizers:
            if optimizer in update.attached and not any(weight.dtype in HALVES for weight in weights_in(optimizer)):
                update.attached[optimizer].detach(optimizer)
        # A run that is resumed sums as it did before.
        storage = context.tuner.plan.storage
        self._sums_many |= any(one.gradient is Policy.FP32 and one.weight is not Policy.FP32 for one in storage)
        self._set_gradient_dtypes()
        context.models.backend.after_upcasting(upcast_from)

    def count_pass(self, is_first: bool) -> None:
        self._passes = 1 if is_first else self._passes + 1

    def widen_sums(self) -> bool:
        """Before a pass: sum in fp32 if the step has had many. True if weights may then need upcasting."""
        context = self._context
        if self._passes != MOST_SUMMED or self._sums_many or not self.kept:
            return False
        self._sums_many = True
        self._set_gradient_dtypes()
        if context.models.backend.accumulates_in_weight_dtype and not all(map(can_replace, self.kept)):
            context.journal.once(
                "storage",
                f"a step sums more than {MOST_SUMMED} batches, and FSDP sums 16-bit weights' gradients in 16 bits, "
                "which drops some of them. Convert the model to fp32 before `fully_shard`, or use larger batches.",
                logging.WARNING,
            )
        return True

    @contextlib.contextmanager
    def updating(self, optimizer: Optimizer) -> Iterator[Callable[[], None]]:
        """Surrounds `optimizer.step()`. Call the block's function when a closure returns: its time is no update's."""
        tuner, device = self._context.tuner, self._context.ranks.device
        if (before := tuner.plan.timing) is None or before.update or not has_clock(device):
            with self._updating(optimizer, None):
                yield lambda: None
            return
        starts, times = [now(device)], list[float]()
        with self._updating(optimizer, lambda *both: times.extend(both)):
            yield lambda: starts.append(now(device))
        # A first step also makes the optimizer's state, which only the update of 16-bit weights can leave out.
        own, stock = times or [now(device) - starts[-1]] * 2
        # A closure may have changed the plan.
        if (timing := tuner.plan.timing) is not None:
            tuner.note(timing=dataclasses.replace(timing, update=own, stock_update=stock, batches=self._passes))

    @contextlib.contextmanager
    def _updating(self, optimizer: Optimizer, on_times: Callable[[float, float], None] | None) -> Iterator[None]:
        context, updates = self._context, self._context.tuner.plan.updates
        # A closure makes the run's first pass, and so fills in the plan, only within the step.
        is_known = updates.kept is not None if updates else context.progress.steps > 0
        if optimizer not in update.attached and any(weight.requires_grad for weight in halves_in(optimizer)):
            # It has come, or got these weights, since the run was last checked over.
            self.upcast_where_needed()
        if optimizer in update.attached:
            say = functools.partial(context.journal.once, "storage")
            options = Options(
                context.config.compile_update, context.from_replicas, say, self._note_figures, is_known, on_times
            )
            with patched(update.attach(optimizer), "options", options):
                yield
            if optimizer not in self._described:
                # Only the first update shows whether the extra bits have room.
                self._described.add(optimizer)
                self.describe()
        elif not is_known:
            weights = (w for group in optimizer.param_groups if measuring.rate_is_up(group) for w in group["params"])
            measure = measuring.follow_fp32([(one, upcast_from[one].dtype) for one in weights if one in upcast_from])
            yield
            self._note_figures(measure())
        else:
            yield

    def close_step(self) -> float | None:
        """The update error, if this step has measured it."""
        error, self._error = self._error, None
        return error

    def describe(self) -> None:
        """Put the formats in the plan."""
        context, tuner = self._context, self._context.tuner
        names: dict[Any, str] = {weight: name for name, weight in context.models.named_parameters().items()}
        holders = {weight: one for one in context.gradients.optimizers for weight in weights_in(one)}
        weights = [one for one in holders if one.requires_grad and _loaded_as(one) in HALVES]
        weights = [] if context.models.backend.has_engine else weights
        storage = [_storage(names.get(one, "a weight of the loss"), one, holders[one]) for one in weights]
        updates, count = tuner.plan.updates, sum(map(torch.numel, weights))
        if weights and (updates is None or updates.weights != count):
            updates = Updates(_POLICIES[_loaded_as(max(weights, key=torch.numel))], count)
        tuner.note(storage=tuple(storage), updates=updates)
        # The summary has no room for these reasons.
        for reason in {one.reason for one in storage if one.weight is Policy.FP32} - {ADAPTERS, ASKED_FOR}:
            context.journal.say(f"weights train in fp32, which doubles their memory: {reason}.")

    def remove(self) -> None:
        self._until_removed.close()
        self._hooked.clear()
        self._notes_loads = False
        for optimizer in self._context.gradients.optimizers:
            if optimizer in update.attached:
                update.attached[optimizer].detach(optimizer)
        for weight in self._context.gradients.weights:
            if weight.dtype in HALVES and weight.is_leaf and weight.grad_dtype not in (weight.dtype, None):
                upcasting.convert(weight, weight.data)

    def _why_not_in_16_bits(self, weight: torch.Tensor) -> str | None:
        """Why the gradient of `weight` cannot be had in 16 bits in this run."""
        context = self._context
        if weight.dtype is torch.float16 and (context.models.backend.replicates or not can_replace(weight)):
            return "DDP and FSDP would keep their gradients in fp16, where small ones are lost"
        if weight.dtype is torch.float16 and context.tuner.plan.dtype is not Policy.FP16:
            return "their fp16 gradients would need a loss scale"
        if self._sums_many and context.models.backend.replicates:
            return f"DDP would sum more than {MOST_SUMMED} batches' gradients in 16 bits"
        return None

    def _set_gradient_dtypes(self) -> None:
        """Without its loss scale a gradient is below fp16's range, so those of fp16 weights are kept in bf16."""
        for weight in (
            () if self._context.models.backend.accumulates_in_weight_dtype else self._context.gradients.weights
        ):
            if weight.requires_grad and weight.dtype in HALVES:
                upcasting.set_gradient_dtype(weight, torch.float32 if self._sums_many else torch.bfloat16)
            elif weight.is_leaf and weight.dtype is torch.float32 and weight.grad_dtype in HALVES:
                # The user has cast it.
                upcasting.convert(weight, weight.data)

    def _note_figures(self, figures: Figures) -> None:
        context, journal, before = self._context, self._context.journal, self._context.tuner.plan
        tuner, tolerance = context.tuner, context.config.target_error
        if figures.kept is not None and before.updates is not None:
            tuner.note(updates=dataclasses.replace(before.updates, kept=round(figures.kept, 4)))
        if figures.error is not None and tolerance is not None:
            self._error = figures.error
            tuner.note(update_error=figures.error)
            message = f"the update error against fp32 is {percent(figures.error)}."
            journal.record("update", message=message, error=figures.error)
            if figures.error > tolerance + figures.noise:
                advice = f"{message} Rounding does not explain that. If memory allows, set storage to fp32."
                journal.once("inexact", advice, logging.WARNING, key="update error")
        # In warm-up, the summary is still to come.
        if (plan := tuner.plan) is not before and not context.progress.warmup_left:
            journal.save_plan(plan)
            if _loses_updates(plan.updates) and not _loses_updates(before.updates) and plan.verdict:
                journal.say(f"step {journal.step}: {plan.verdict}")


def upcast_early(model: nn.Module, optimizers: Iterable[Any], config: AutoPrecConfig, of_all: str = "") -> None:
    """Before a library wraps `model`: upcast what is sure to be, or with a reason `of_all`, every trainable weight."""
    weights = ((name, weight) for name, weight in model.named_parameters() if can_replace(weight))
    reasons = {weight: reason_for_fp32(name, config) or of_all for name, weight in weights}
    upcasting.upcast(reasons, list(map(unwrapped, optimizers)))


def _loses_updates(updates: Updates | None) -> bool:
    return updates is not None and updates.kept is not None and updates.kept < ENOUGH_KEPT


def _loaded_as(weight: torch.Tensor) -> torch.dtype:
    return upcast_from[weight].dtype if weight in upcast_from else weight.dtype


def _storage(name: str, weight: torch.Tensor, optimizer: Optimizer) -> Storage:
    state = family_of(optimizer).state
    if weight.dtype not in HALVES:
        state = "fp32" if state == "bf16" else state
        return Storage(name, weight.numel(), Policy.FP32, 0, Policy.FP32, state, upcast_from[weight].reason)
    bits = update.attached[optimizer].bits.of(weight) if optimizer in update.attached else None
    width = 0 if bits and not bits.width else 8 if weight.numel() >= LEAST_LARGE else 16
    gradient = _POLICIES[weight.grad_dtype or weight.dtype]
    return Storage(name, weight.numel(), _POLICIES[weight.dtype], width, gradient, state, _WIDTHS[width])
