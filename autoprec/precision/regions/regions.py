"""Regions: the wrappers that make the modules of a plan run in their policy.

A region is wide if its module gets its inputs and weights in fp32, as under the policies fp32 and, in an fp16
run, bf16. `resolver` decides which modules need a region, and this file runs them.

A model's entry points are regions too, which turn autocast on. accelerate's wrapper would not do: `generate` and PEFT
call sub-models directly, and the fp32 pass must be able to turn autocast off.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_private import has_hooks, is_transformed_or_traced
from autoprec.backends.deepspeed import stand_ins
from autoprec.core.guard import this_thread
from autoprec.core.plan.policy import Policy
from autoprec.core.registry import REGION
from autoprec.core.tensors import DTYPES, cast, map_tensors
from autoprec.core.wrapper import Wrapper, forward_slot
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.precision.regions.arguments import WideArguments
from autoprec.precision.regions.fused_attention import patched_attention
from autoprec.precision.regions.linear import keep_trainable_layout, linear
from autoprec.precision.regions.resolver import RegionSpec, RunPrecision, around_foreign_forward, resolve
from autoprec.precision.regions.rewrites import Rewrites
from autoprec.precision.regions.tf32 import without_tf32
from autoprec.speedups import fusions, shortcuts
from autoprec.weights import fp32_copies


class Region(Wrapper):
    """Stands in for one module's forward, and runs it as `spec` says. Without a spec it passes calls through."""

    spec: RegionSpec | None = None
    # For an entry point: the modules inside it that have regions.
    inside: tuple[nn.Module, ...] = ()
    # How many autograd nodes had been made when a module that its fusion would skip first had hooks.
    hooked_at: int | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (spec := self.spec) is None:
            return self.call_inner(*args, **kwargs)
        # Most regions are there for a fusion alone.
        if spec.fused and spec.follows_caller and not (spec.rewrites or spec.shortcut):
            return self._own_arithmetic(spec, args, kwargs)
        if spec.shortcut and not torch.compiler.is_compiling():
            return shortcuts.call(self.module, spec.shortcut, functools.partial(self._planned, spec), args, kwargs)
        return self._planned(spec, *args, **kwargs)

    def _planned(self, spec: RegionSpec, /, *args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        if spec.precision.exported != "plan" and (_is_exporting() if compiling else torch.jit.is_tracing()):
            return self._as_in_stock(spec, args, kwargs)
        if spec.follows_input and args and args[0].dtype is self.module.running_var.dtype:
            return self.call_inner(*args, **kwargs)
        if spec.follows_caller:
            return self._call(spec, args, kwargs)
        if spec.entry_point and not compiling:
            _restore(self.inside)
            with conditions(spec.precision):
                return self._run(spec, args, kwargs)
        return self._run(spec, args, kwargs)

    def _as_in_stock(self, spec: RegionSpec, args: Any, kwargs: Any) -> Any:
        precision = spec.precision
        if not (spec.is_root and precision.exported == "autocast"):
            return self.call_inner(*args, **kwargs)
        with autocast(precision, precision.requested or precision.fast):
            outputs = self.call_inner(*args, **kwargs)
        return cast(outputs, torch.float32)

    def _run(self, spec: RegionSpec, args: Any, kwargs: Any) -> Any:
        wide = WideArguments(args, kwargs) if spec.wide else None
        if wide is not None:
            args, kwargs = wide.args, wide.kwargs
        # A layer that checkpoints itself runs again outside this region, and must see the same weights then.
        slots = () if self.module.training and _checkpoints_itself(self.module) else spec.weights
        swapped = fp32_copies.expose_in_fp32(slots) if spec.wide else fp32_copies.expose_originals(slots)
        try:
            # The reference mostly shows only biases, whose copies are small.
            drops_copies = spec.wide and any(
                name != "bias" or not spec.precision.is_reference for _, name, _ in swapped
            )
            # A fused loss asks the head's saved weight whether ZeRO-3 has gathered it, and only the copy can tell.
            drops_copies &= not (spec.entry_point and stand_ins(self.module) is not None)
            is_norm = spec.wide and fp32_copies.has_half_statistics(self.module)
            with (
                fp32_copies.saving_originals() if drops_copies else contextlib.nullcontext(),
                fp32_copies.statistics_in_fp32(self.module) if is_norm else contextlib.nullcontext(),
            ):
                output = self._compute(spec, args, kwargs)
        finally:
            fp32_copies.swap_back(swapped)
        if wide is not None:
            wide.write_back()
        if spec.fp32_outputs and spec.entry_point and self._is_unread():
            return map_tensors(lambda one: cast(one, torch.float32) if one.ndim < 2 else one, output)
        return cast(output, torch.float32) if spec.fp32_outputs else output

    def _is_unread(self) -> bool:
        return (
            not torch.compiler.is_compiling()
            and this_thread.only_loss_of is self.module
            and not has_hooks([self.module])
        )

    def _compute(self, spec: RegionSpec, args: Any, kwargs: Any) -> Any:
        if spec.product:
            inputs = args[0] if args else [*kwargs.values()][-1]
            output = linear(self.module, spec.product, inputs, spec.policy, spec.precision.fast)
            # As bitsandbytes does, whose layers return the dtype that they were given.
            return output.float() if spec.product == "4bit" and inputs.dtype is torch.float32 else output
        with autocast(spec.precision, spec.policy):
            return self._call(spec, args, kwargs)

    def _call(self, spec: RegionSpec, args: Any, kwargs: Any) -> Any:
        if not spec.rewrites:
            return self._own_arithmetic(spec, args, kwargs)
        # A trial's meter must see the call as the model makes it, and the compiler cannot trace a patch.
        is_trial = spec.precision.measuring and not spec.precision.is_reference
        patches = spec.only_attends and not (is_trial or torch.compiler.is_compiling())
        with patched_attention if patches else Rewrites(spec.attention):
            return self._own_arithmetic(spec, args, kwargs)

    def _own_arithmetic(self, spec: RegionSpec, args: Any, kwargs: Any) -> Any:
        # A compiler fuses by itself, and a transform or a tracer needs plain operations.
        if spec.fused and not (torch.compiler.is_compiling() or is_transformed_or_traced()):
            (kind, form), dtype, device = spec.fused, DTYPES[spec.policy], spec.precision.device_type
            if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is dtype:
                return fusions.KINDS[kind].run(self, form, dtype, *args, **kwargs)
        return self.call_inner(*args, **kwargs)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Some releases of the compiler would take `is_exporting` for true in all that they trace."""
    return torch.compiler.is_exporting()


@contextlib.contextmanager
def conditions(precision: RunPrecision) -> Iterator[None]:
    """The process-wide settings that passes need, forward and backward: rehearsal on a CPU, and true fp32."""
    exact = without_tf32(precision.device_type) if precision.has_fp32_modules else contextlib.nullcontext()
    with rehearsal(precision.device_type, DTYPES[precision.fast], precision.has_fp16_modules), exact:
        yield


def autocast(precision: RunPrecision, policy: Policy) -> torch.autocast:
    """The autocast block for `policy`, which is a plain format."""
    if policy is Policy.FP32:
        return torch.autocast(precision.device_type, enabled=False)
    # The weight cache ignores dtype, so only one format may use it.
    return torch.autocast(precision.device_type, DTYPES[policy], cache_enabled=policy is precision.fast)


def install(model: nn.Module, policies: Mapping[nn.Module, Policy], precision: RunPrecision, briefly: bool) -> None:
    """Make the regions of `model` those that `policies` call for.

    `briefly` leaves needless regions in place, idle: torch.compile drops its graphs when one is replaced.
    """
    specs = resolve(model, policies, precision)
    for module in model.modules():
        keep_trainable_layout(module)
        _set(module, specs.get(module), briefly)
    for module, spec in specs.items():
        if spec.entry_point:
            vars(module)[REGION].inside = tuple(one for one in module.modules() if one in specs and one is not module)


def restore(model: nn.Module) -> None:
    """Put back the regions of `model` that other code has displaced by replacing or deleting a `forward`.

    transformers does that on each `train()` and `eval()`. Nothing announces it, so this runs before each pass. An
    entry point also does it for itself, except in compiled code.
    """
    if (region := vars(model).get(REGION)) is not None:
        _restore((model, *region.inside))


def _restore(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        fields = module.__dict__
        region = fields.get(REGION)
        # The usual case, in a tenth of the time: this runs several times a pass.
        if fields.get("forward") is region and "_old_forward" not in fields:
            continue
        if region is not None and region.spec is not None and not region.is_reached:
            inside = region.inside
            _set(module, around_foreign_forward(region.spec, module), briefly=False)
            vars(module)[REGION].inside = inside


def remove(model: nn.Module) -> None:
    """Take all that `install` put on `model` off again."""
    for module in model.modules():
        _set(module, None, briefly=False)


@contextlib.contextmanager
def idle(model: nn.Module) -> Iterator[None]:
    """The regions of `model` and its parts pass calls through."""
    found = [(region, region.spec) for module in model.modules() if (region := vars(module).get(REGION))]
    for region, _ in found:
        region.spec = None
    try:
        yield
    finally:
        for region, spec in found:
            region.spec = spec


def _set(module: nn.Module, spec: RegionSpec | None, briefly: bool) -> None:
    region = vars(module).get(REGION)
    if region is not None:
        if spec is not None and region.slot == forward_slot(module) and region.slot not in vars(module):
            # It was deleted. The same object goes back, so that torch.compile keeps its graphs.
            region.inner, vars(module)[region.slot] = None, region
        if region.is_reached and (spec is not None or briefly):
            region.spec = spec
            return
        # A region that another library has since wrapped stays, and passes calls through.
        region.spec, region.inside = None, ()
        region.remove()
        del vars(module)[REGION]
    if spec is not None:
        # A library that wraps `forward` for a while then puts back the region that it found there.
        found = vars(module).get(forward_slot(module))
        if not (isinstance(found, Region) and found.module is module and found.slot == forward_slot(module)):
            found = Region(module)
        found.spec, vars(module)[REGION] = spec, found


def _checkpoints_itself(module: nn.Module) -> bool:
    return getattr(module, "gradient_checkpointing", False) is True and not hasattr(type(module), "main_input_name")


def fused_in(model: nn.Module) -> list[str]:
    """The kind of each fusion on `model`."""
    found = (vars(module).get(REGION) for module in model.modules())
    return [region.spec.fused[0] for region in found if region and region.spec and region.spec.fused]
