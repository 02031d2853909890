"""`AuxiliaryModels`: the auxiliary models that a run has, their names in its plan, and their guards."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Iterable

import torch
from torch import nn

from autoprec.capture.other_models.guard import GuardedModel
from autoprec.core.guard import Handler
from autoprec.core.plan.names import LOSS, OTHER_MODEL, is_found
from autoprec.core.plan.plan import Entry
from autoprec.core.trees import has_weights, outer_modules, unwrap
from autoprec.precision.regions.models import Role
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.placement import Placement


class AuxiliaryModels:
    """One that was found is named for its class. One that was handed over keeps its number."""

    def __init__(self, context: Context, placement: Placement, handler: Handler) -> None:
        self._context, self._models, self._placement, self._handler = context, context.models, placement, handler
        # Only a model's own guards keep it alive.
        self._known: weakref.WeakKeyDictionary[GuardedModel, None] = weakref.WeakKeyDictionary()
        self._prefixes = {LOSS}

    def add(self, model: nn.Module, prepared: bool = False, entries: Iterable[Entry] = ()) -> GuardedModel | None:
        """Take in `model`, unless it is one of the run's own, or is around one.

        A part of one stays under that one's plan, and is guarded where outside code calls it. `entries` are from a
        plan of the model's own. For `prepared`, see `AuxiliaryModel`.
        """
        root, tuner, models = unwrap(model), self._context.tuner, self._models
        found, members = self.holding(root), set(root.modules())
        host = next((own for own in models.all if root in own.modules()), None)
        if found is None and (not members.isdisjoint(models.all) or not has_weights(root)):
            return None
        if found is None and host is not None:
            found = self._guard(root, models.names[root], prepared=False)
            found.host = host
            models.scan()
        elif found is None:
            self.give_up(root)
            names = (f"{OTHER_MODEL}{type(root).__name__}{f'#{count}' * (count > 1)}" for count in itertools.count(1))
            found = self._guard(root, next(name for name in names if name not in self._prefixes), prepared)
            self._prefixes.add(found.prefix)
            if any(map(is_found, self._context.config.overrides)):
                tuner.replace_plan(self._placement.place(tuner.plan, models, training=False))
        models.apply(tuner.policies)
        if entries and found.root is root:
            named = [dataclasses.replace(one, module=f"{found.prefix}.{one.module}".strip(".")) for one in entries]
            self._context.adopt_alone(tuner.plan.widened(named))
        return found

    def guard_part(self, model: GuardedModel, module: nn.Module) -> None:
        """For a module that turns out to be called from outside."""
        if (module, None) not in model.guards:
            model.guard(self._handler, module)
            self._models.scan()
            self._models.apply(self._models.policies)

    def give_up(self, model: nn.Module) -> None:
        """Before `model` gets a name of its own: it, or a part of it, may have been taken for an auxiliary one."""
        members, tuner = set(model.modules()), self._context.tuner
        for known in list(self._known):
            overlaps = known.root in members or unwrap(model) in known.members
            if overlaps and known.host is None and known.root not in self._models.all:
                self._release(known)
                self._prefixes.discard(known.prefix)
                entries = tuple(entry for entry in tuner.plan.entries if not known.has(entry.module))
                layers = tuple(layer for layer in tuner.plan.layers if not known.has(layer.module))
                tuner.replace_plan(dataclasses.replace(tuner.plan, entries=entries, layers=layers))

    def refresh(self) -> None:
        """Follow the roles of the run's own models: those that no optimizer trains are auxiliary too."""
        models, idle = self._models, self._models.having(Role.AUXILIARY)
        for known in list(self._known):
            if known.root in models.all and known.root not in idle:
                self._release(known)
        for model in idle:
            if not self.holding(model):
                self._guard(model, models.prefixes[model], prepared=True)
        models.scan()
        snapshot_auxiliaries(self._context)

    def clear(self) -> None:
        for known in list(self._known):
            self._release(known)
        self._prefixes = {LOSS}

    def holding(self, module: nn.Module) -> GuardedModel | None:
        return next((known for known in self._known if module in known.members), None)

    def guards(self, module: nn.Module) -> bool:
        """Whether a call of `module`, which is in one of the run's own models, is left to an `AuxiliaryGuard`."""
        return self.holding(unwrap(module)) is not None and only_assists(module, self._context)

    def _guard(self, root: nn.Module, prefix: str, prepared: bool) -> GuardedModel:
        model = GuardedModel(root, prefix, self._models.precision, prepared)
        for module in outer_modules(root):
            if root in self._models.names or module not in self._models.names:
                model.guard(self._handler, module)
        self._known[model] = None
        self._models.add_auxiliary(model)
        return model

    def _release(self, model: GuardedModel) -> None:
        model.remove_guards()
        del self._known[model]
        self._models.drop_auxiliary(model)


def snapshot_auxiliaries(context: Context) -> None:
    """Have the run's snapshots cover its auxiliary models. In evaluation mode, a pass changes none of their buffers."""
    changing = [one.root for one in context.models.auxiliaries if one.in_step and one.is_training]
    context.prober.snapshots.set_models([*context.models.all, *changing])


def only_assists(model: nn.Module, context: Context) -> bool:
    """Whether this call of `model` needs no gradient for its weights, while another model trains."""
    frozen = not (torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters()))
    return frozen and any(weight.requires_grad for weight in context.gradients.held)
