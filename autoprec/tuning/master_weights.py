"""`MasterWeights`: for each trainable weight of a run in 16 bits, whether it stays so or is upcast to fp32."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoprec._compat.patching import intercepted
from autoprec._compat.torch_private import rebuild_reducer
from autoprec.planning.policy import Policy
from autoprec.planning.weight_storage import MOST_SUMMED, Storage, Updates
from autoprec.runtime import master, piecewise
from autoprec.runtime.optimizers import family_of
from autoprec.runtime.packed_state import PACKS_KEY
from autoprec.runtime.stored_weight import BITS_KEY, width_of
from autoprec.runtime.tensors import DTYPES, HALVES
from autoprec.tuning.context import Context

_POLICIES = {dtype: policy for policy, dtype in DTYPES.items()}
_WIDTHS = {8: "its update is large enough for 8 more bits", 16: "its update is too small for 8 more bits"}


class MasterWeights:
    """Large ones keep their dtype where the optimizer can update them piece by piece, with extra bits in its state."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._until_removed = contextlib.ExitStack()
        self._watches_loading = False
        self._hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Whether fp32 values have been loaded into weights that stay in 16 bits, since the last pass.
        self._has_noted_values = False
        self._passes = 0
        # Whether a step has summed more gradients than 16 bits can.
        self._sums_many = False
        # For each DDP wrapper, the dtypes that its reducer is known to be made for.
        self._reduced: dict[nn.Module, list[torch.dtype]] = {}

    @property
    def kept(self) -> list[torch.Tensor]:
        """The trainable weights that are in 16 bits."""
        return [weight for weight in self._context.gradients.weights if weight.requires_grad and weight.dtype in HALVES]

    def prepare(self) -> None:
        """Get ready for a checkpoint to be loaded. No dtype changes."""
        kept = set(map(id, self.kept))
        if kept and not self._watches_loading:
            self._watches_loading, patches = True, contextlib.ExitStack()
            patches.enter_context(intercepted(nn.Module, "load_state_dict", _loading(weakref.ref(self))))
            self._until_removed.callback(weakref.finalize(self, patches.close))
        for optimizer in self._context.gradients.optimizers:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if any(id(one) in kept and master.may_stay(one) for one in weights):
                piecewise.install(optimizer)
            if (
                optimizer not in self._hooked
                and family_of(optimizer)
                and any(_loaded_as(one) in HALVES for one in weights)
            ):
                self._hooked.add(optimizer)
                handle = optimizer.register_load_state_dict_pre_hook(master.before_loading_state, prepend=True)
                self._until_removed.callback(handle.remove)

    def settle(self, is_final: bool) -> bool:
        """Upcast what cannot stay, and say if there was any. Until it `is_final`, an optimizer may be to come."""
        context = self._context
        optimizers, holders = context.gradients.optimizers, self._holders()
        names = {id(weight): name for name, weight in context.models.named_parameters().items()}
        reasons = {
            weight: master.reason_for_fp32(
                names.get(id(weight), ""), weight, context.config, holders.get(id(weight), ())
            )
            or self._obstacle(weight, is_unheld=is_final and id(weight) not in holders)
            for weight in self.kept
        }
        master.upcast(reasons, optimizers)
        self.prepare()
        updated = {optimizer for weight in self.kept for optimizer in holders.get(id(weight), ())}
        for optimizer in (one for one in optimizers if one in piecewise.installed and one not in updated):
            piecewise.installed[optimizer].remove(optimizer)
        if is_final:
            master.forget_loaded(self.kept)
        # A run that is resumed sums as it did before.
        self._sums_many |= any(one.extra_bits and one.gradient is Policy.FP32 for one in context.tuner.plan.storage)
        self._set_gradient_dtypes()
        self._reconnect()
        return any(reasons.values())

    def has_changed(self) -> bool:
        """Whether a state has been loaded since the last step. It is in its formats afterwards."""
        found = ((piecewise.installed.get(one), one) for one in self._context.gradients.optimizers)
        return sum(update.adopt_state(optimizer) for update, optimizer in found if update is not None) > 0

    def count_pass(self, is_first: bool) -> None:
        self._passes = 1 if is_first else self._passes + 1
        if self._has_noted_values:
            self._has_noted_values = False
            master.forget_loaded(self.kept)

    def widen_sums(self) -> bool:
        """Before a pass: sum in fp32 if the step has had many. True if the next step must then `settle` again."""
        context = self._context
        if self._passes != MOST_SUMMED or self._sums_many or not self.kept:
            return False
        self._sums_many = True
        self._set_gradient_dtypes()
        if context.models.sharded:
            context.journal.once(
                "storage",
                f"a step sums more than {MOST_SUMMED} batches, and FSDP sums 16-bit weights' gradients in 16 bits, "
                "which drops some of them. Convert the model to fp32 before `fully_shard`, or use larger batches.",
                logging.WARNING,
            )
        return True

    def describe(self) -> None:
        """Put the formats in the plan."""
        tuner, holders = self._context.tuner, self._holders()
        names = {id(weight): name for name, weight in self._context.models.named_parameters().items()}
        weights = [one for one in self._context.gradients.held if one.requires_grad and _loaded_as(one) in HALVES]
        storage = [_storage(names.get(id(one), "a weight of the loss"), one, holders[id(one)][0]) for one in weights]
        updates, count = tuner.plan.updates, sum(map(torch.numel, weights))
        if weights and (updates is None or updates.weights != count):
            updates = Updates(_POLICIES[_loaded_as(max(weights, key=torch.numel))], count)
        tuner.plan = dataclasses.replace(tuner.plan, storage=tuple(storage), updates=updates)

    def remove(self) -> None:
        """Beside weights in 16 bits, the upcast ones go back to that dtype: outside autocast, a mix would not run."""
        context, optimizers = self._context, self._context.gradients.optimizers
        self._until_removed.close()
        self._hooked.clear()
        self._watches_loading = False
        if not (updated := [optimizer for optimizer in optimizers if optimizer in piecewise.installed]):
            return
        for optimizer in updated:
            piecewise.installed[optimizer].remove(optimizer)
        stored = {*self.kept, *filter(self._has_bits, context.gradients.held)}
        for weight in stored:
            master.convert(weight, weight.data)
        for model in context.models.roots:
            if not stored.isdisjoint(model.parameters()):
                master.undo_upcasts(model, optimizers)
        self._reconnect()

    def _has_bits(self, weight: torch.Tensor) -> bool:
        return any(BITS_KEY in optimizer.state.get(weight, ()) for optimizer in self._context.gradients.optimizers)

    def _obstacle(self, weight: torch.Tensor, is_unheld: bool) -> str | None:
        """Why `weight` cannot stay in 16 bits in this run."""
        context, is_sharded = self._context, hasattr(weight, "to_local")
        if is_unheld and not is_sharded:
            return "no optimizer was known to hold them"
        if weight.dtype is torch.float16 and (context.models.ddp or is_sharded):
            return "DDP and FSDP would keep their gradients in fp16, where small ones are lost"
        if weight.dtype is torch.float16 and context.tuner.plan.dtype is not Policy.FP16:
            return "their fp16 gradients would need a loss scale"
        if self._sums_many and context.models.ddp:
            return f"DDP would sum more than {MOST_SUMMED} batches' gradients in 16 bits"
        return None

    def _holders(self) -> dict[int, list[Optimizer]]:
        holders: dict[int, list[Optimizer]] = {}
        for optimizer in self._context.gradients.optimizers:
            for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
                holders.setdefault(id(weight), []).append(optimizer)
        return holders

    def _set_gradient_dtypes(self) -> None:
        """Without its loss scale a gradient is below fp16's range, so those of fp16 weights are kept in bf16."""
        models = self._context.models
        for weight in () if models.ddp or models.sharded else self._context.gradients.held:
            if weight.requires_grad and weight.dtype in HALVES:
                master.set_gradient_dtype(weight, torch.float32 if self._sums_many else torch.bfloat16)
            elif weight.is_leaf and weight.dtype is torch.float32 and weight.grad_dtype in HALVES:
                # The user has cast it.
                master.convert(weight, weight.data)

    def _reconnect(self) -> None:
        """A weight whose dtype changes loses DDP's hook, without a word, and ranks would no longer share gradients."""
        for wrapper in self._context.models.ddp:
            weights = list(wrapper.parameters())
            dtypes = [weight.dtype for weight in weights]
            if self._reduced.get(wrapper) != dtypes and any(weight in master.upcast_from for weight in weights):
                rebuild_reducer(wrapper)
            self._reduced[wrapper] = dtypes

    def _before_loading(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        gradients = self._context.gradients
        found = [(weight, values) for weight, values in master.unrounded_in(module, state) if gradients.has(weight)]
        if any(self._has_bits(weight) for weight, _ in found):
            # In mid-run, this is an average that is swapped in, unless an optimizer's fp32 state follows.
            self._has_noted_values = True
            master.note_loaded(found)
        else:
            master.upcast({weight: master.loaded_reason(weight) for weight, _ in found}, gradients.optimizers)


def _loading(reference: Callable[[], MasterWeights | None]) -> Callable[..., Any]:
    """Weights that are given fp32 values are upcast first. So a run that stored them in fp32 resumes whole."""

    def load(stock: Callable[..., Any], module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if (owner := reference()) is not None and isinstance(state_dict, Mapping):
            owner._before_loading(module, state_dict)
        return stock(module, state_dict, *args, **kwargs)

    return load


def _loaded_as(weight: torch.Tensor) -> torch.dtype:
    return master.upcast_from[weight].dtype if weight in master.upcast_from else weight.dtype


def _storage(name: str, weight: torch.Tensor, optimizer: Optimizer) -> Storage:
    family = family_of(optimizer)
    own = "own" if family is None or family.quantized else None
    if weight.dtype not in HALVES:
        reason = master.upcast_from[weight].reason
        return Storage(name, weight.numel(), Policy.FP32, 0, Policy.FP32, own or "fp32", reason)
    is_sharded, gradient = hasattr(weight, "to_local"), _POLICIES[weight.grad_dtype or weight.dtype]
    state = optimizer.state.get(weight, {})
    width, moments = 16 if is_sharded else width_of(state), "int8, bf16" if state.get(PACKS_KEY, 0) > 0 else "bf16"
    reason = "it is sharded" if is_sharded else _WIDTHS[width]
    return Storage(name, weight.numel(), _POLICIES[weight.dtype], width, gradient, own or moments, reason)
