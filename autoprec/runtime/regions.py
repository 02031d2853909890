"""Regions: the wrappers that make the modules of a plan run in their policy."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from autoprec.planning.policy import Policy
from autoprec.runtime import upcast
from autoprec.runtime.linear import is_quantized, keep_trainable_layout, linear, linear_kind
from autoprec.runtime.rehearsal import rehearsal
from autoprec.runtime.tensors import DTYPES, HALVES, cast, map_tensors
from autoprec.runtime.wrapper import Wrapper

_REGION = "_autoprec_region"
_COLLECTIONS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
# A wide module sees its children's weights in fp32, as it may use them or cast to their dtype.
# A larger one is a vocabulary table, whose copy could fill the device.
_MAX_SHOWN = 2**27


@dataclasses.dataclass(frozen=True)
class RunPrecision:
    """What all regions of a run share."""

    device_type: str
    fast: Policy
    # Whether the model returns fp32, as under accelerate.
    fp32_outputs: bool = False
    # Quantized layers multiply their dequantized weights, so that a pass measures precision alone.
    measuring: bool = False


@dataclasses.dataclass(frozen=True)
class RegionSpec:
    """How one module computes."""

    precision: RunPrecision
    policy: Policy
    # Whether inputs and weights are upcast.
    wide: bool
    fp32_outputs: bool
    # A module that users and `generate` call directly, outside any autocast.
    entry_point: bool = False
    # The kind of linear layer, where autoprec's product replaces its forward.
    product: str | None = None
    # A wide region shows these weights in fp32. A fast one takes back the originals.
    weights: tuple[upcast.Slot, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"precision" if key == "setting" else key: value for key, value in state.items()})


# The names under which models pickled by the first release refer to these classes.
Setting, Spec = RunPrecision, RegionSpec


class Region(Wrapper):
    spec: RegionSpec | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        spec = self.spec
        if spec is None:
            return self.call_inner(*args, **kwargs)
        if spec.entry_point and spec.precision.device_type == "cpu" and not torch.compiler.is_compiling():
            with rehearsal("cpu", DTYPES[spec.precision.fast]):
                return self._run(spec, args, kwargs)
        return self._run(spec, args, kwargs)

    def _run(self, spec: RegionSpec, args: Any, kwargs: Any) -> Any:
        if spec.wide:
            args = tuple(_widen(value) for value in args)
            kwargs = {key: _widen(value) for key, value in kwargs.items()}
        # A layer that checkpoints itself runs again outside this region, and must see the same weights then.
        slots = () if self.module.training and _checkpoints_itself(self.module) else spec.weights
        swapped = upcast.show_in_fp32(slots) if spec.wide else upcast.show_originals(slots)
        try:
            with upcast.saving_originals() if spec.wide and swapped else contextlib.nullcontext():
                output = self._compute(spec, args, kwargs)
        finally:
            upcast.swap_back(swapped)
        return cast(output, torch.float32) if spec.fp32_outputs else output

    def _compute(self, spec: RegionSpec, args: Any, kwargs: Any) -> Any:
        if spec.product:
            return linear(self.module, spec.product, args[0] if args else [*kwargs.values()][-1], spec.policy)
        with autocast(spec.precision, spec.policy):
            return self.call_inner(*args, **kwargs)


def autocast(precision: RunPrecision, policy: Policy) -> torch.autocast:
    if policy is Policy.FP32:
        return torch.autocast(precision.device_type, enabled=False)
    # The weight cache ignores dtype, so only one format may use it.
    return torch.autocast(precision.device_type, DTYPES[policy], cache_enabled=policy is precision.fast)


def install(model: nn.Module, policies: Mapping[nn.Module, Policy], precision: RunPrecision, briefly: bool) -> None:
    """Make the regions of `model` those that `policies` call for.

    `briefly` leaves needless regions in place, idle: torch.compile drops its graphs when one is replaced.
    """
    specs = _Resolver(policies, precision).resolve(model)
    for module in model.modules():
        keep_trainable_layout(module)
        _set(module, specs.get(module), briefly)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        _set(module, None, briefly=False)


def is_collection(module: nn.Module) -> bool:
    """Whether `module` only holds others, and is never called."""
    return isinstance(module, _COLLECTIONS) and type(module).forward is nn.Module.forward


def _set(module: nn.Module, spec: RegionSpec | None, briefly: bool) -> None:
    region = vars(module).get(_REGION)
    if region is not None:
        if region.is_outermost and (spec is not None or briefly):
            region.spec = spec
            return
        # A region that another library has since wrapped stays, and passes calls through.
        region.spec = None
        region.remove()
        del vars(module)[_REGION]
    if spec is not None:
        region = vars(module)[_REGION] = Region(module)
        region.spec = spec


class _Resolver:
    """A policy covers a module's own arithmetic and its children without weight matrices."""

    def __init__(self, policies: Mapping[nn.Module, Policy], precision: RunPrecision) -> None:
        self.policies = policies
        self.precision = precision
        self.specs: dict[nn.Module, RegionSpec] = {}

    def resolve(self, model: nn.Module) -> dict[nn.Module, RegionSpec]:
        self._visit(model, self.precision.fast, root=True)
        return self.specs

    def _visit(self, module: nn.Module, outer: Policy, root: bool = False) -> None:
        fast = self.precision.fast
        kind = linear_kind(module) if _has_own_forward(module) else None
        policy = self._policy(module, kind, outer)
        product = kind if self._needs_own_product(module, kind, policy) else None
        wide = product is None and (policy is not fast or fast is Policy.FP32)
        weights = _shown(module) if wide else _slots(*_with_base(module)) if outer is not fast else ()
        if self.precision.measuring and fast is Policy.FP32:
            # The reference pass upcasts operation by operation, but a convolution checks its bias before.
            weights = tuple(slot for slot in weights if slot[1] == "bias")
        # Transformers gives each model and sub-model (encoder, backbone, vision tower) this attribute.
        entry_point = root or hasattr(type(module), "main_input_name")
        looks_up = wide and isinstance(module, nn.Embedding)
        if entry_point or product or policy is not outer or (wide and _dtypes(weights) & {*HALVES}) or looks_up:
            fp32_outputs = wide or policy is not fast or outer is not fast or (root and self.precision.fp32_outputs)
            self.specs[module] = RegionSpec(self.precision, policy, wide, fp32_outputs, entry_point, product, weights)
        for child in _children(module):
            self._visit(child, policy)

    def _needs_own_product(self, module: nn.Module, kind: str | None, policy: Policy) -> bool:
        if not is_quantized(module):
            return policy is Policy.RESCALED
        compute = getattr(module, "compute_dtype", None)
        return (
            module in self.policies
            or policy is Policy.FP32
            or (compute in HALVES and compute is not DTYPES[policy])
            or (kind == "8bit" and self.precision.measuring)
            # bitsandbytes would round a trainable bias in place.
            or getattr(module.bias, "requires_grad", False)
        )

    def _policy(self, module: nn.Module, kind: str | None, outer: Policy) -> Policy:
        fast = self.precision.fast
        policy = self.policies.get(module)
        if policy is not None:
            return Policy.FP32 if policy is Policy.RESCALED and kind is None else policy
        # Weights in the other 16-bit format would leak it into operations that refuse the mix.
        if kind is None and _dtypes(_slots(module)) & {*HALVES} - {DTYPES[fast]}:
            return Policy.FP32
        if outer is fast or any(weight.ndim > 1 for weight in module.parameters()):
            return fast
        return outer


def _checkpoints_itself(module: nn.Module) -> bool:
    return getattr(module, "gradient_checkpointing", False) is True and not hasattr(type(module), "main_input_name")


def _children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if is_collection(child):
            yield from _children(child)
        else:
            yield child


def _has_own_forward(module: nn.Module) -> bool:
    """Whether calling `module` still ends in its class's forward."""
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    while isinstance(forward, Wrapper):
        forward = forward.inner
    return forward is None or getattr(forward, "__func__", None) is type(module).forward


def _slots(*modules: nn.Module) -> tuple[upcast.Slot, ...]:
    """fp32 weights too, which the user may cast once the plan is in force."""
    return tuple(
        (module, name)
        for module in modules
        if not is_quantized(module)
        for name, weight in module.named_parameters(recurse=False)
        if weight.is_floating_point()
    )


def _dtypes(slots: Iterable[upcast.Slot]) -> set[torch.dtype]:
    return {getattr(*slot).dtype for slot in slots}


def _with_base(module: nn.Module) -> list[nn.Module]:
    # A PEFT layer's `weight` is that of its base layer.
    return [module, *(child for name, child in module.named_children() if name == "base_layer")]


def _shown(module: nn.Module) -> tuple[upcast.Slot, ...]:
    # A lookup rounds nothing, so it is enough to widen its result.
    own = () if isinstance(module, nn.Embedding) else _slots(module)
    children = _slots(*(owner for child in module.children() for owner in _with_base(child)))
    return own + tuple(slot for slot in children if getattr(*slot).numel() <= _MAX_SHOWN)


def _widen(value: Any) -> Any:
    # Lists and dicts stay as they are: a module may be meant to change them.
    return map_tensors(_widen_tensor, value) if isinstance(value, (torch.Tensor, tuple)) else value


def _widen_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.float16 and tensor.ndim == 4 and not tensor.requires_grad:
        # An attention mask must still outweigh the scores, which may now exceed fp16's range.
        lowest = torch.finfo(torch.float32).min
        return torch.where(tensor == torch.finfo(torch.float16).min, lowest, tensor.float())
    return tensor.float() if tensor.dtype in HALVES else tensor
