"""From a plan's policies to a spec for each module that has to be wrapped."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import nn

from autoprec._compat.pickles import Pickled, current_region_fields
from autoprec.backends.shards import gathered, is_gathered, shape_of
from autoprec.core.layers import is_quantized, linear_kind
from autoprec.core.plan.fusions import COMPILED
from autoprec.core.plan.policy import Policy
from autoprec.core.plan.remedies import PRODUCTS, REMEDIES, operand_format
from autoprec.core.tensors import DTYPES, HALVES
from autoprec.core.trees import is_collection, layers_of
from autoprec.core.wrapper import has_own_forward
from autoprec.precision.regions.rewrites import calls_attention, holds_experts, imports_attention
from autoprec.speedups import fusions, shortcuts
from autoprec.weights import fp32_copies

# A wide module sees its children's weights in fp32, as it may use them or cast to their dtype.
# A larger one is a vocabulary table, whose copy could fill the device.
_MAX_EXPOSED = 2**27

Exported = Literal["plan", "autocast", "plain"]


@dataclasses.dataclass(frozen=True)
class RunPrecision(Pickled):
    """What all regions of a run share."""

    device_type: str
    fast: Policy
    # Whether the model returns fp32, as under accelerate.
    fp32_outputs: bool = False
    # Whether the pass only measures.
    measuring: bool = False
    # The format that the run asked for, where its plan has replaced that by `fast`.
    requested: Policy | None = None
    # Whether a 16-bit run's plan has any module multiply in fp32, as the reflection of centred keys does too.
    has_fp32_modules: bool = False
    has_fp16_modules: bool = False
    # The kinds of fusion that are in force.
    fusions: tuple[str, ...] = ()
    # What `torch.export` and `jit.trace` record: the plan, accelerate's autocast around the model, or the plain model.
    exported: Exported = "plan"

    @property
    def is_reference(self) -> bool:
        """Whether this is a pass in fp32 throughout, as opposed to a run that has asked for fp32."""
        return self.measuring and self.fast is Policy.FP32


@dataclasses.dataclass(frozen=True)
class RegionSpec(Pickled):
    """How one module computes."""

    precision: RunPrecision
    # A plain format, unless there is a `product`.
    policy: Policy
    # Whether inputs and weights are upcast.
    wide: bool
    fp32_outputs: bool
    # A module that users and `generate` call directly, outside any autocast.
    entry_point: bool = False
    # The kind of linear layer, where autoprec's product replaces its forward.
    product: str | None = None
    # A wide region shows these weights in fp32. A fast one takes back the originals.
    weights: tuple[fp32_copies.Slot, ...] = ()
    # Whether the module's calls of attention and of grouped products go through `Rewrites`.
    rewrites: bool = False
    # The remedy for its attention, if it has one.
    attention: Policy | None = None
    # Whether all that `rewrites` has to do is choose SDPA's kernel, for which a cheaper patch is enough.
    only_attends: bool = False
    # The module computes in whatever way its caller does, as in stock. The region is only there for its
    # `rewrites` or its fusion.
    follows_caller: bool = False
    # For a batch norm in 16 bits, which refuses an input in fp32: it is wide only for an input in another dtype.
    follows_input: bool = False
    # What replaces the module's own arithmetic.
    fused: fusions.Fused | None = None
    # Whether the module is the whole model.
    is_root: bool = False
    # Its part in skipping tokens or compiling.
    shortcut: shortcuts.Parts = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(current_region_fields(state))


def resolve(
    model: nn.Module, policies: Mapping[nn.Module, Policy], precision: RunPrecision
) -> dict[nn.Module, RegionSpec]:
    """The modules of `model` that need a region, each with its spec."""
    resolver, parts_of = _Resolver(policies, precision), shortcuts.parts_in(model, precision.fusions)
    resolver.compiled = {one for layer, parts in parts_of.items() if COMPILED in parts for one in layer.modules()}
    resolver.visit(model, precision.fast, root=True)
    for module, parts in parts_of.items():
        resolver.specs[module] = dataclasses.replace(resolver.specs.get(module) or resolver.following(), shortcut=parts)
    return resolver.specs


def around_foreign_forward(spec: RegionSpec, module: nn.Module) -> RegionSpec:
    """`spec` for a module whose `forward` has been replaced. autoprec's product or fusion would skip the new one."""
    if has_own_forward(module):
        return spec
    if spec.product is None:
        return dataclasses.replace(spec, fused=None)
    changes: dict[str, Any] = {"policy": Policy.FP32, "wide": True, "fp32_outputs": True, "weights": _exposed(module)}
    return dataclasses.replace(spec, product=None, **changes)


class _Resolver:
    """A policy covers a module's own arithmetic and its children without weight matrices."""

    def __init__(self, policies: Mapping[nn.Module, Policy], precision: RunPrecision) -> None:
        self.policies = policies
        self.precision = precision
        self.specs: dict[nn.Module, RegionSpec] = {}
        # The compiler fuses these by itself.
        self.compiled: set[nn.Module] = set()

    def visit(self, module: nn.Module, outer: Policy, root: bool = False) -> None:
        """Resolve `module`, whose caller multiplies in the format `outer`, and all inside it."""
        fast = self.precision.fast
        kind = linear_kind(module) if has_own_forward(module) else None
        policy = self._policy(module, kind, outer)
        product = kind if self._needs_own_product(module, kind, policy) else None
        wide = product is None and (policy is not fast or fast is Policy.FP32)
        weights = _exposed(module) if wide else _slots(*_with_base(module)) if outer is not fast else ()
        if self.precision.is_reference and not fp32_copies.has_half_statistics(module):
            # The reference pass upcasts operation by operation, but a convolution checks its bias before.
            # And the gradient of a trainable fp16 weight would be rounded to fp16 on its way, without a loss scale.
            weights = tuple(slot for slot in weights if slot[1] == "bias" or _trains_in_fp16(getattr(*slot)))
        # Transformers gives each model and sub-model (encoder, backbone, vision tower) this attribute.
        entry_point = root or hasattr(type(module), "main_input_name")
        upcasts = wide and (isinstance(module, nn.Embedding) or bool(_dtypes(weights) & {*HALVES}))
        remedy = None if wide else _for_attention(self.policies.get(module))
        experts = policy is not Policy.FP32 and holds_experts(module)
        attends = (policy is Policy.FP32 or self.precision.device_type == "cuda") and calls_attention(module)
        rewriting: dict[str, Any] = {
            "rewrites": remedy is not None or experts or attends,
            "attention": remedy,
            "only_attends": attends and not (remedy or experts or imports_attention(module)),
        }
        if entry_point or product or policy is not outer or upcasts or (attends and wide and policy is not fast):
            returns_fp32 = root and (self.precision.fp32_outputs or self.precision.requested is not None)
            fp32_outputs = wide or policy is not fast or outer is not fast or returns_fp32
            self.specs[module] = RegionSpec(
                self.precision, policy, wide, fp32_outputs, entry_point, product, weights, is_root=root, **rewriting
            )
        elif rewriting["rewrites"]:
            self.specs[module] = self.following(**rewriting)
        elif fp32_copies.has_half_statistics(module):
            self.specs[module] = RegionSpec(
                self.precision, policy, True, False, weights=_slots(module), follows_input=not wide
            )
        may_fuse = self.precision.fusions and not wide and has_own_forward(module) and module not in self.compiled
        if may_fuse and (fused := fusions.find(module, self.precision.fusions, self.policies)):
            self.specs[module] = dataclasses.replace(self.specs.get(module) or self.following(), fused=fused)
        for child in layers_of(module):
            self.visit(child, operand_format(policy, fast))

    def following(self, **rewriting: Any) -> RegionSpec:
        precision = self.precision
        return RegionSpec(precision, precision.fast, wide=False, fp32_outputs=False, follows_caller=True, **rewriting)

    def _needs_own_product(self, module: Any, kind: str | None, policy: Policy) -> bool:
        """Whether autoprec's product has to replace the layer's own forward."""
        if kind is None or policy in PRODUCTS:
            return kind is not None
        if not is_quantized(module):
            # Autocast would keep a converted copy of each such weight until backward, which stock did not, and
            # which would undo FSDP's sharding.
            if policy is not self.precision.fast or policy is Policy.FP32:
                return False
            replaced, weight = self.precision.requested, gathered(module.weight)
            is_cast_shard = is_gathered(weight) and weight.dtype is not DTYPES[policy]
            return is_cast_shard or (replaced is not None and weight.dtype is DTYPES[replaced])
        return (
            module in self.policies
            or policy is Policy.FP32
            # With a `compute_dtype` of fp32, what bitsandbytes does depends on whether a pass is being measured.
            or (kind == "4bit" and module.compute_dtype is not DTYPES[policy])
            # bitsandbytes would round a trainable bias in place.
            or getattr(module.bias, "requires_grad", False)
        )

    def _policy(self, module: nn.Module, kind: str | None, outer: Policy) -> Policy:
        """The module's entry if it can follow it, or else the format that it takes from its place in the model."""
        fast = self.precision.fast
        policy = self.policies.get(module)
        if policy is not None and not _for_attention(policy):
            return Policy.FP32 if policy in PRODUCTS and kind is None else policy
        # Weights in the other 16-bit format would leak it into operations that refuse the mix.
        if kind is None and _dtypes(_slots(module)) & {*HALVES} - {DTYPES[fast]}:
            return Policy.FP32
        if _for_attention(policy) or outer is fast or any(len(shape_of(weight)) > 1 for weight in module.parameters()):
            return fast
        return outer


def _trains_in_fp16(weight: torch.Tensor) -> bool:
    return weight.requires_grad and gathered(weight).dtype is torch.float16


def _for_attention(policy: Policy | None) -> Policy | None:
    return policy if policy is not None and REMEDIES[policy].target == "attention" else None


def _slots(*modules: nn.Module) -> tuple[fp32_copies.Slot, ...]:
    """The modules' own floating-point weights: fp32 ones too, which the user may cast once the plan is in force."""
    return tuple(
        (module, name)
        for module in modules
        if not is_quantized(module)
        for name, weight in module.named_parameters(recurse=False)
        if weight.is_floating_point()
    )


def _dtypes(slots: Iterable[fp32_copies.Slot]) -> set[torch.dtype]:
    return {gathered(getattr(*slot)).dtype for slot in slots}


def _with_base(module: nn.Module) -> list[nn.Module]:
    # A PEFT layer's `weight` is that of its base layer.
    return [module, *(child for name, child in module.named_children() if name == "base_layer")]


def _layers_in(child: nn.Module) -> list[nn.Module]:
    """`child`, and if it is a container, its first member."""
    first = next(child.children(), None) if isinstance(child, nn.Sequential) or is_collection(child) else None
    return [child] if first is None else [child, *_layers_in(first)]


def _exposed(module: nn.Module) -> tuple[fp32_copies.Slot, ...]:
    """The weights that a wide module sees in fp32."""
    # A lookup rounds nothing, so it is enough to widen its result.
    own = () if isinstance(module, nn.Embedding) else _slots(module)
    # A module often casts its inputs to the dtype of a layer that it reaches through a container.
    layers = (layer for child in module.children() for layer in _layers_in(child))
    children = _slots(*(owner for layer in layers for owner in _with_base(layer)))
    return own + tuple(slot for slot in children if shape_of(getattr(*slot)).numel() <= _MAX_EXPOSED)
