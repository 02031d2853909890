"""The models of a run: their modules by plan name, and the precision that is in force on them."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from autoprec.errors import AutoPrecError, did_you_mean
from autoprec.planning.names import OTHER_MODEL, bare, is_adapter
from autoprec.planning.plan import ModelId, Plan
from autoprec.planning.policy import EVERYWHERE, PRODUCTS, Policy, fast_format
from autoprec.runtime import regions
from autoprec.runtime.attention import set_stand_ins
from autoprec.runtime.linear import linear_kind
from autoprec.runtime.resolver import is_collection

# torch.compile and checkpoint wrappers come and go, so their part of a name is left out.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}


class Role(enum.Enum):
    """What a model is to its run."""

    TRAINED = "trained"
    # Runs in the step, and no optimizer holds it: a teacher, an encoder, a reward model.
    HELPER = "helper"
    # A reference copy of the first model, which follows that one's plan under its names.
    TWIN = "twin"


def device_of(model: nn.Module) -> torch.device:
    """Where the model's work runs. Under offload, that is not where its weights rest."""
    for weight in model.parameters():
        if weight.device.type not in ("cpu", "meta"):
            return weight.device
        # FSDP2's shards rest on the CPU, and their mesh names the accelerator.
        if (mesh := getattr(weight, "device_mesh", None)) is not None and mesh.device_type != "cpu":
            return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())
    # accelerate's hooks bring offloaded weights to a device for each call.
    places = (getattr(getattr(module, "_hf_hook", None), "execution_device", None) for module in model.modules())
    devices = (torch.device(place) for place in places if place is not None)
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile and DDP."""
    while True:
        if "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        elif isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        else:
            return model


def named_modules(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    return {
        ".".join(part for part in name.split(".") if part not in _WRAPPERS): module
        for name, module in model.named_modules(prefix=prefix)
        if module is model or not is_collection(module)
    }


class Models:
    """The first of `roots` is the one that a plan is about. The modules of the others are named with a prefix."""

    def __init__(self, model: nn.Module | None, precision: regions.RunPrecision) -> None:
        self.precision = precision
        # In the order of arrival. None for a model whose role follows from the optimizers.
        self._given: dict[nn.Module, Role | None] = {}
        self._roles: dict[nn.Module, Role] = {}
        self.ddp: list[nn.parallel.DistributedDataParallel] = []
        self.modules: dict[str, nn.Module] = {}
        self.names: dict[nn.Module, str] = {}
        self.policies: Mapping[str, Policy] = {}
        # The open blocks of `rehearsal`, outermost first.
        self._blocks: list[contextlib.ExitStack] = []
        if model is not None:
            self.add(model, Role.TRAINED)

    def add(self, model: nn.Module, role: Role | None) -> None:
        """Take in a model, or a wrapper around one that is already here."""
        if isinstance(model, nn.DataParallel):
            raise AutoPrecError(
                "nn.DataParallel is not supported: its replicas would call the original modules. "
                "Pass the model itself, or use DDP through `torchrun` or `accelerate launch`."
            )
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise AutoPrecError("the model has lazy modules without weights. Run one forward pass through it first.")
        for wrapper in (model, getattr(model, "_orig_mod", None)):
            if isinstance(wrapper, nn.parallel.DistributedDataParallel) and wrapper not in self.ddp:
                self.ddp.append(wrapper)
        self._given.setdefault(unwrap(model), role)
        self._roles.setdefault(unwrap(model), role or Role.HELPER)
        self.scan()

    def assign_roles(self, held: Iterable[torch.Tensor]) -> None:
        """A model is trained if it has a weight that is `held` by an optimizer, or failing that a trainable one."""
        ids = set(map(id, held))
        trained = [model for model in self._given if not ids.isdisjoint(map(id, model.parameters()))]
        trained = trained or [model for model in self._given if any(w.requires_grad for w in model.parameters())]
        for model, role in self._given.items():
            self._roles[model] = role or (Role.TRAINED if model in trained else Role.HELPER)
        self.scan()

    @property
    def first_is_certain(self) -> bool:
        """False while another model could still turn out to be the one that trains."""
        return Role.TRAINED in self._given.values()

    def having(self, role: Role) -> list[nn.Module]:
        return [model for model, own in self._roles.items() if own is role]

    @property
    def roots(self) -> list[nn.Module]:
        return self.having(Role.TRAINED) + self.having(Role.HELPER)

    @property
    def all(self) -> list[nn.Module]:
        return self.roots + self.having(Role.TWIN)

    @property
    def prefixes(self) -> dict[nn.Module, str]:
        return {root: f"{OTHER_MODEL}{index}" if index else "" for index, root in enumerate(self.roots)}

    def scan(self) -> None:
        """Read the module trees again, which the user may have changed."""
        self.modules = {}
        for root, prefix in self.prefixes.items():
            self.modules.update(named_modules(root, prefix))
        self.names = {module: name for name, module in self.modules.items()}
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
    def sharded(self) -> bool:
        return any(hasattr(root, "set_requires_gradient_sync") for root in self.roots)

    def reduce_every_backward(self) -> None:
        """End FSDP's `no_sync`, under which gradients gather where nothing can check or discard them."""
        for root in self.roots:
            getattr(root, "set_requires_gradient_sync", bool)(True)

    def apply(self, policies: Mapping[str, Policy], briefly: bool = False) -> None:
        before, self.policies = self.precision, policies
        self.precision = _under(before, policies)
        if self._blocks and not briefly and self.precision != before:
            # The backward pass of the step under way needs the new plan's conditions too.
            self._blocks[0].enter_context(regions.conditions(self.precision))
        by_module = {module: policies[name] for module, name in self.names.items() if name in policies}
        for model in self.all:
            regions.install(model, by_module, self.precision, briefly)
        everywhere = self.precision.measuring or self.precision.fast is Policy.FP32
        set_stand_ins(self.names, lambda module: everywhere or by_module.get(module) in (Policy.FP32, Policy.CENTRED))

    @contextlib.contextmanager
    def trying(self, policies: Mapping[str, Policy], **changes: Any) -> Iterator[None]:
        before, precision = self.policies, self.precision
        try:
            self.precision = dataclasses.replace(precision, **changes)
            self.apply(policies, briefly=True)
            # A plan on trial may bring another format than the one in force.
            with regions.conditions(self.precision) if policies else contextlib.nullcontext():
                yield
        finally:
            self.precision = precision
            self.apply(before)

    def remove(self) -> None:
        for model in self.all:
            regions.remove(model)
        set_stand_ins(self.names, lambda module: False)

    def autocast(self) -> torch.autocast:
        return regions.autocast(self.precision, self.precision.fast)

    def no_autocast(self) -> torch.autocast:
        return regions.autocast(self.precision, Policy.FP32)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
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
        """Whether a block of `rehearsal` is open."""
        return bool(self._blocks)

    def identity(self) -> ModelId:
        """The same for a model with and without adapters, quantization or a resized vocabulary."""
        widths = {
            bare(name): getattr(module, "in_features", None) or module.get_parameter("weight").shape[0]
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
            name = entry.module
            if name not in self.modules or entry.policy in PRODUCTS:
                name = innermost.get(bare(name), name)
            if name in self.modules or name == EVERYWHERE or name.startswith(OTHER_MODEL):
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

    def _innermost(self) -> dict[str, str]:
        """For each bare name, the module that does its work: a PEFT layer's base layer, say."""
        return {bare(name): name for name in self.modules}


def _under(precision: regions.RunPrecision, policies: Mapping[str, Policy]) -> regions.RunPrecision:
    """`precision` with the fast format that `policies` call for. An fp32 pass stays one."""
    if precision.fast is Policy.FP32:
        return precision
    requested = precision.requested or precision.fast
    fast = fast_format(policies, requested)
    return dataclasses.replace(
        precision,
        fast=fast,
        requested=None if fast is requested else requested,
        has_fp32_modules=Policy.FP32 in policies.values(),
    )
