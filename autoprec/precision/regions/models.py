"""The models of a run: their modules by plan name, and the precision that is in force on them."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from autoprec.backends.base import Backend
from autoprec.backends.choice import Wrappers
from autoprec.backends.shards import shape_of, unwatched
from autoprec.core import registry
from autoprec.core.code import Code
from autoprec.core.layers import linear_kind
from autoprec.core.plan.names import LOSS, OTHER_MODEL, bare, is_adapter
from autoprec.core.plan.plan import ModelId, Plan
from autoprec.core.plan.policy import EVERYWHERE, Policy, fast_format, width
from autoprec.core.plan.remedies import PRODUCTS, operand_format, uses_fp32
from autoprec.core.trees import named_modules, unwrap
from autoprec.errors import AutoPrecError, did_you_mean
from autoprec.precision.regions import regions
from autoprec.precision.regions.auxiliary import AuxiliaryModel
from autoprec.precision.regions.flash_stand_in import set_stand_ins
from autoprec.precision.regions.resolver import RunPrecision
from autoprec.weights import fp32_copies
from autoprec.weights.fp32_copies import is_copy


class Role(enum.Enum):
    """What a model is to its run."""

    TRAINED = "trained"
    # Runs in the step, and no optimizer holds it: a teacher, an encoder, a reward model.
    AUXILIARY = "auxiliary"
    # A reference copy of the first model, which follows that one's plan under its names.
    TWIN = "twin"


class Models:
    """The first of `roots` is the one that a plan is about. The modules of the others are named with a prefix."""

    def __init__(self, model: nn.Module | None, precision: RunPrecision) -> None:
        self.precision = precision
        # Whether a plan is on the models; whether their run is set up for training and has not finished; whether
        # it is looking for auxiliary models; and whether the script's calls of these models are guarded.
        self.in_force = self.is_training = self.is_searching = self.is_guarded = False
        # The session, for whoever finds these in the registry.
        self.owner: Any = None
        # In the order of arrival. None for a model whose role follows from the optimizers.
        self._given: dict[nn.Module, Role | None] = {}
        self._roles: dict[nn.Module, Role] = {}
        self._wrappers, self.backend = Wrappers(), Backend()
        # What torch.compile has put around the models.
        self.compiled: list[nn.Module] = []
        self.modules: dict[str, nn.Module] = {}
        self.names: dict[nn.Module, str] = {}
        self._weight_tables: list[dict[str, Any]] = []
        self.policies: Mapping[str, Policy] = {}
        # The arithmetic of the loss that lies outside every module.
        self.loss = Code()
        # How many plans are on trial, one inside the other.
        self.trials = 0
        # Held weakly, so that a script can free an encoder that it has finished with.
        self._auxiliaries: weakref.WeakKeyDictionary[AuxiliaryModel, None] = weakref.WeakKeyDictionary()
        self._by_module: weakref.WeakKeyDictionary[nn.Module, Policy] = weakref.WeakKeyDictionary()
        # The open blocks of `in_a_pass`, outermost first.
        self._blocks: list[contextlib.ExitStack] = []
        if model is not None:
            self.add(model, Role.TRAINED)

    def add(self, model: nn.Module, role: Role | None) -> None:
        """Take in a model, or a wrapper around one that is already here."""
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise AutoPrecError(
                "nn.DataParallel is not supported: its replicas would call the original modules. "
                "Pass the model itself, or use DDP through `torchrun` or `accelerate launch`."
            )
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise AutoPrecError("the model has lazy modules without weights. Run one forward pass through it first.")
        self._wrappers.add(model)
        self.compiled += [model] if "_orig_mod" in model._modules and model not in self.compiled else []
        self._given.setdefault(unwrap(model), role)
        self._roles.setdefault(unwrap(model), role or Role.AUXILIARY)
        self.scan()

    def add_auxiliary(self, auxiliary: AuxiliaryModel) -> None:
        """Take in an auxiliary model: one of the `roots`, or a model that was never handed over."""
        self._auxiliaries[auxiliary] = None

    def drop_auxiliary(self, auxiliary: AuxiliaryModel) -> None:
        del self._auxiliaries[auxiliary]
        if auxiliary.root not in self._roles and auxiliary.host is None:
            self._give_up(auxiliary.root)
        self.scan()

    @property
    def auxiliaries(self) -> list[AuxiliaryModel]:
        return list(self._auxiliaries)

    def has(self, model: nn.Module) -> bool:
        return model in self._roles or any(auxiliary.root is model for auxiliary in self._auxiliaries)

    def every_weight(self) -> dict[str, nn.Parameter]:
        """`named_parameters`, and those of the auxiliary models in the passes which the run measures."""
        found = [auxiliary for auxiliary in self._auxiliaries if auxiliary.in_step]
        return {**{k: w for one in found for k, w in one.root.named_parameters(one.prefix)}, **self.named_parameters()}

    def every_module(self) -> dict[str, nn.Module]:
        """`modules`, and those of the auxiliary models that are called outside the passes which the run measures."""
        return {
            **{name: one for auxiliary in self._auxiliaries for name, one in auxiliary.named().items()},
            **self.modules,
        }

    def assign_roles(self, held: Iterable[torch.Tensor]) -> None:
        """A model is trained if it has a weight that is `held` by an optimizer, or failing that a trainable one."""
        ids = set(map(id, held))
        trained = [model for model in self._given if not ids.isdisjoint(map(id, model.parameters()))]
        trained = trained or [model for model in self._given if any(w.requires_grad for w in model.parameters())]
        for model, role in self._given.items():
            self._roles[model] = role or (Role.TRAINED if model in trained else Role.AUXILIARY)
        self.scan()

    @property
    def first_is_certain(self) -> bool:
        """False while another model could still turn out to be the one that trains."""
        return Role.TRAINED in self._given.values()

    def having(self, role: Role) -> list[nn.Module]:
        return [model for model, own in self._roles.items() if own is role]

    @property
    def roots(self) -> list[nn.Module]:
        return self.having(Role.TRAINED) + self.having(Role.AUXILIARY)

    @property
    def all(self) -> list[nn.Module]:
        return self.roots + self.having(Role.TWIN)

    @property
    def prefixes(self) -> dict[nn.Module, str]:
        return {root: f"{OTHER_MODEL}{index}" if index else "" for index, root in enumerate(self.roots)}

    def scan(self) -> None:
        """Read the module trees again, which the user may have changed."""
        self.modules, prefixes, self.backend = {}, self.prefixes, self._wrappers.backend(self.all)
        for root, prefix in prefixes.items():
            self.modules.update(named_modules(root, prefix))
        self.names = {module: name for name, module in self.modules.items()}
        others: dict[str, nn.Module] = {LOSS: self.loss}
        for auxiliary in self._auxiliaries:
            auxiliary.prefix = self.names.get(auxiliary.root, auxiliary.prefix)
            others.update(auxiliary.named() if auxiliary.in_step or auxiliary.root in self.names else {})
        for name, module in others.items():
            if self.names.setdefault(module, name) == name:
                self.modules[name] = module
        self._weight_tables = [module._parameters for module in self.names if module._parameters]
        innermost = self._innermost()
        for twin in self.having(Role.TWIN):
            for name, module in named_modules(twin).items():
                if bare(name) in innermost:
                    self.names.setdefault(module, innermost[bare(name)])

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {
            name: weight for root, prefix in self.prefixes.items() for name, weight in root.named_parameters(prefix)
        }

    @property
    def has_borrowed_weights(self) -> bool:
        """Whether plain tensors stand in for some weights, as in `functional_call`."""
        plain = [weight for table in self._weight_tables for weight in table.values() if type(weight) is torch.Tensor]
        return not all(map(is_copy, plain))

    def apply(self, policies: Mapping[str, Policy], briefly: bool = False) -> None:
        before, self.policies = self.precision, policies
        self.precision = _under(before, policies)
        if self._blocks and not briefly and self.precision != before:
            # The backward pass of the step under way needs the new plan's conditions too.
            self._blocks[0].enter_context(regions.conditions(self.precision))
        by_module = {module: policies[name] for module, name in self.names.items() if name in policies}
        for auxiliary in self._auxiliaries:
            by_module.update({one: policies[name] for name, one in auxiliary.named().items() if name in policies})
        self._by_module = weakref.WeakKeyDictionary(by_module)
        self.loss.wide = self.loss in by_module
        if not self.in_force:
            self.in_force = True
            registry.register(self)
        with unwatched():
            for model in self._everyone():
                self._install(model, briefly)

    def fuse(self, kinds: tuple[str, ...]) -> None:
        if kinds != self.precision.fusions:
            self.precision = dataclasses.replace(self.precision, fusions=kinds)
            self.apply(self.policies)

    @contextlib.contextmanager
    def trying(self, policies: Mapping[str, Policy], **changes: Any) -> Iterator[None]:
        """`changes` are to the precision. Unless they name fusions, there are none."""
        before, precision = self.policies, self.precision
        self.trials += 1
        try:
            self.precision = dataclasses.replace(precision, **{"fusions": (), **changes})
            self.apply(policies, briefly=True)
            # A plan on trial may bring another format than the one in force.
            with regions.conditions(self.precision) if policies else contextlib.nullcontext():
                yield
        finally:
            self.precision, self.trials = precision, self.trials - 1
            self.apply(before)

    def remove(self) -> None:
        self.in_force = False
        for model in self._everyone():
            self._give_up(model)

    def restore_regions(self) -> None:
        """Call before a pass, since other code may have replaced a `forward`."""
        for model in self._everyone():
            regions.restore(model)

    def autocast(self) -> torch.autocast:
        return regions.autocast(self.precision, self.precision.fast)

    def no_autocast(self) -> torch.autocast:
        return regions.autocast(self.precision, Policy.FP32)

    @contextlib.contextmanager
    def in_a_pass(self) -> Iterator[None]:
        """Surrounds passes with the process-wide settings that they need, even if the plan changes meanwhile."""
        with contextlib.ExitStack() as block:
            block.enter_context(regions.conditions(self.precision))
            self._blocks.append(block)
            try:
                yield
            finally:
                self._blocks.remove(block)

    @property
    def in_pass(self) -> bool:
        """Whether a block of `in_a_pass` is open."""
        return bool(self._blocks)

    def identity(self) -> ModelId:
        """The same for a model with and without adapters, quantization or a resized vocabulary."""
        widths = {
            bare(name): getattr(module, "in_features", None) or shape_of(module.get_parameter("weight"))[0]
            for name, module in named_modules(self.roots[0]).items()
            if linear_kind(module) and not is_adapter(name)
        }
        digest = hashlib.sha256(repr(sorted(widths.items())).encode()).hexdigest()[:16]
        return ModelId(type(self.modules[self._innermost()[""]]).__name__, len(widths), digest)

    def adopt(self, plan: Plan) -> Plan:
        """`plan` under the module names of this run. Raises if it was made for another model."""
        innermost, identity = self._innermost(), self.identity()
        entries = {}
        for entry in sorted(plan.entries, key=lambda entry: entry.module.count(".")):
            # The second release gave each line of a loop's loss an entry of its own.
            name = LOSS if entry.module.startswith(f"{LOSS}.") else entry.module
            if name not in self.modules or entry.policy in PRODUCTS:
                name = innermost.get(bare(name), name)
            # Brackets mark a method or the outputs of an auxiliary model, which are named only once it has been called.
            if name in self.modules or name == EVERYWHERE or name.startswith(OTHER_MODEL) or name.endswith(")"):
                entries[name] = dataclasses.replace(entry, module=name)
            elif not is_adapter(name):
                raise AutoPrecError(
                    f"the plan is for another model ({plan.model.name}): this one has no module {name!r}."
                    f"{did_you_mean(name, self.modules)} Leave out `plan` to make a new one."
                )
        if identity.digest != plan.model.digest:
            raise AutoPrecError(
                f"the plan is for another model: a {plan.model.name} with {plan.model.linear_layers} linear "
                f"layers. This {identity.name} has {identity.linear_layers}, with other names or sizes. "
                "Leave out `plan` to make a new one."
            )
        if entries.keys() == plan.policies.keys():
            return plan
        layers = [dataclasses.replace(x, module=innermost.get(bare(x.module), x.module)) for x in plan.layers]
        return dataclasses.replace(plan, entries=tuple(entries.values()), layers=tuple(layers))

    def _everyone(self) -> list[nn.Module]:
        """The run's own models come last, so that theirs are the regions on a layer which an auxiliary model shares."""
        apart = (
            auxiliary
            for auxiliary in self._auxiliaries
            if self._roles.keys().isdisjoint((auxiliary.root, auxiliary.host))
        )
        return [*(auxiliary.root for auxiliary in apart), *self.all]

    def _install(self, model: nn.Module, briefly: bool) -> None:
        """A model that is trained in one run and helps in another gets the widest of their policies."""
        hosts = [auxiliary.host for auxiliary in self._auxiliaries if auxiliary.root is model]
        model = next((own for own in self._roles if own in hosts), model)
        others = [run for run in registry.in_force() if run is not self and run.has(model)]
        # A second run that trains the same model replaces the first.
        runs = [self, *(run for run in others if not (model in run._roles and model in self._roles))]
        auxiliaries = [
            auxiliary for run in runs for auxiliary in run._auxiliaries if model in (auxiliary.root, auxiliary.host)
        ]
        owner = self if self.precision.is_reference else next((run for run in runs if model in run._roles), None)
        precision = (owner or self).precision
        if auxiliaries and not precision.is_reference and (owner is None or owner._roles[model] is Role.AUXILIARY):
            precision = dataclasses.replace(auxiliaries[0].under(precision), fusions=())
        policies: dict[nn.Module, Policy] = {}
        members = {*model.modules(), *(part for auxiliary in auxiliaries for part in auxiliary.parts.values())}
        for run in () if self.precision.is_reference else runs:
            for module, policy in run._by_module.items():
                old = policies.get(module)
                if module in members and (old is None or width(policy, precision.fast) > width(old, precision.fast)):
                    policies[module] = policy
        for auxiliary in auxiliaries:
            auxiliary.follow(policies, precision)
        if policies and owner is None:
            # A batch norm may now be handed fp32.
            fp32_copies.upcast_statistics(model)
        if owner or policies or auxiliaries[0].prepared:
            regions.install(model, policies, precision, briefly)
        else:
            regions.remove(model)
        everywhere = self.precision.measuring or precision.fast is Policy.FP32
        set_stand_ins(model.modules(), lambda one: everywhere or uses_fp32(policies.get(one)))

    def _give_up(self, model: nn.Module) -> None:
        """Leave `model` to the other runs that it is part of, if there are any."""
        regions.remove(model)
        set_stand_ins(model.modules(), lambda module: False)
        for run in registry.in_force():
            if run is not self and run.has(model) and not (model in run._roles and model in self._roles):
                run._install(model, briefly=False)

    def _innermost(self) -> dict[str, str]:
        """For each bare name, the module that does its work: a PEFT layer's base layer, say."""
        return {bare(name): name for name in self.modules}


def _under(precision: RunPrecision, policies: Mapping[str, Policy]) -> RunPrecision:
    """`precision` with the fast format that `policies` call for. An fp32 pass stays one."""
    if precision.fast is Policy.FP32:
        return precision
    requested = precision.requested or precision.fast
    fast = fast_format(policies, requested)
    return dataclasses.replace(
        precision,
        fast=fast,
        requested=None if fast is requested else requested,
        has_fp32_modules=any(map(uses_fp32, policies.values())),
        has_fp16_modules=any(operand_format(one, fast) is Policy.FP16 for one in policies.values()),
    )
