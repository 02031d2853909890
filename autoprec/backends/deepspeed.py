"""The backend for DeepSpeed's ZeRO. Its engine keeps the master weights, the gradients and the step."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from autoprec._compat.patching import intercepted, patched
from autoprec.backends.base import Backend
from autoprec.backends.shards import is_partitioned, is_unwatched, unwatched

_OFFLOAD = "deepspeed.runtime.zero.parameter_offload"
_STAND_INS = "_autoprec_stand_ins"
_GATHERS = [f"{when}_sub_module_{way}_function" for when in ("pre", "post") for way in ("forward", "backward")]
# The sections of its settings under which it splits a layer, rewrites a pass, or steps in its own time.
_NOT_COVERED = {
    "tensor parallelism": ("tensor_parallel", "autotp_size"),
    "expert parallelism": ("expert_parallel", "enabled"),
    "hybrid engine": ("hybrid_engine", "enabled"),
    "DeepCompile": ("compile", "deepcompile"),
    "ZenFlow": ("zero_optimization", "zenflow"),
    "Reflow": ("zero_optimization", "reflow"),
    "SuperOffload": ("zero_optimization", "offload_optimizer", "super_offload"),
}


class DeepSpeed(Backend):
    """A real backward pass goes straight into the engine's partitions, and cannot be taken back."""

    replicates = accumulates_in_weight_dtype = shards_gradients = has_engine = True

    def __init__(self, engines: list[Any], partitioned: list[nn.Module]) -> None:
        """`partitioned` are the models under ZeRO-3, whose engines need not be known."""
        self._engines, self._partitioned = engines, partitioned
        self.moves_weights = self.expects_backward = bool(partitioned)

    @property
    def calls_need_all_ranks(self) -> bool:
        return any(map(has_own_gather, self._partitioned))

    @property
    def engine(self) -> Engine | None:
        return next((Engine(one) for one in self._engines if hasattr(one.optimizer, "loss_scaler")), None)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """The engine hooks a model's outputs, and would take any backward pass through them for a real one."""
        with contextlib.ExitStack() as stack:
            for engine in self._engines:
                stack.enter_context(patched(engine, "_backward_prologue", lambda: None))
                stack.enter_context(patched(engine, "gradient_accumulation_steps", lambda: 1))
                for handle in getattr(engine.optimizer, "_leaf_module_hooks", ()):
                    hooks = handle.hooks_dict_ref()
                    stack.callback(hooks.__setitem__, handle.id, hooks[handle.id])
                    hooks[handle.id] = lambda *args: None
            stack.callback(self._forget_pass)
            yield

    def _forget_pass(self) -> None:
        """ZeRO-3 prefetches by the order of the last pass. One that has raised also leaves weights gathered."""
        for engine in (one for one in self._engines if has_own_gather(one.module)):
            offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
            if not offload.param_coordinator.is_invalid_trace():
                offload.param_coordinator._invalidate_trace()
            for weight in engine.module.parameters():
                # Its gather was cut short by another rank's failure.
                if weight.ds_status.name == "INFLIGHT" and weight not in engine.module.ds_inflight_param_registry:
                    weight.ds_status = type(weight.ds_status).AVAILABLE
            offload.release_backward_leftovers()
            offload.partition_all_parameters()
        for table in (module._parameters for model in self._partitioned for module in model.modules()):
            getattr(table, "__dict__", {})["_in_forward"] = False


@dataclasses.dataclass(frozen=True)
class Engine:
    """One that trains. It also stands in for its optimizer, whose own groups hold flat partitions in fp32."""

    module: Any

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        optimizer = self.module.optimizer
        groups = optimizer.fp16_groups if self._is_stage_3 else optimizer.bit16_groups
        return [{"params": list(group)} for group in groups]

    @property
    def masters(self) -> list[torch.Tensor]:
        """This rank's. Those that are swapped out to a disk are empty."""
        optimizer = self.module.optimizer
        found = (
            optimizer.fp32_partitioned_groups_flat if self._is_stage_3 else optimizer.single_partition_of_fp32_groups
        )
        return [one.data for one in found if one.dtype is torch.float32]

    @property
    def weight_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.module.get_data_types()[0]
        return dtype

    @property
    def growth_interval(self) -> int | None:
        """Of the loss scale, if its settings have one."""
        scaler = self.module.optimizer.loss_scaler
        return getattr(scaler, "scale_window", sys.maxsize) if self.module.fp16_enabled() else None

    @property
    def has_applied_step(self) -> bool:
        return bool(self.module.was_step_applied())

    @property
    def ends_step(self) -> bool:
        """Whether its `step` would now update the weights."""
        return not self.module.managed_gradient_accumulation() or self.module.is_gradient_accumulation_boundary()

    def set_loss_scale(self, value: float) -> None:
        """Only between steps, since the gradients that have accumulated carry the old one."""
        optimizer = self.module.optimizer
        if self.module.fp16_enabled():
            optimizer.loss_scaler.cur_scale = value
        else:
            optimizer.external_loss_scale, optimizer.custom_loss_scaler = value, value != 1

    def checking_steps(self) -> contextlib.ExitStack:
        """Until the result is closed, it skips any step whose gradients are not finite, and clips true gradients.

        Under `torch_autocast` it would do neither: it looks at them while they carry the factor of torch's scaler.
        """
        stack, optimizer = contextlib.ExitStack(), self.module.optimizer
        wanted = {"check_grad_overflow": True, "torch_autocast_gradscaler": None, "custom_loss_scaler": False}
        for name in wanted.keys() & vars(optimizer).keys():
            stack.callback(setattr, optimizer, name, getattr(optimizer, name))
            setattr(optimizer, name, wanted[name])
        return stack

    @property
    def _is_stage_3(self) -> bool:
        return bool(self.module.zero_optimization_partition_weights())


def partitioned_among(models: Iterable[nn.Module]) -> list[nn.Module]:
    return (
        [model for model in models if any(map(is_partitioned, model.parameters()))] if _OFFLOAD in sys.modules else []
    )


def beside_gathers() -> contextlib.ExitStack:
    """Until the result is closed, ZeRO-3 gathers `unwatched`, and a module's weights are read through `stand_ins`."""

    def gather(stock: Any, *args: Any) -> Any:
        with unwatched():
            return stock(*args)

    def read(stock: Any, table: Any, name: str) -> Any:
        # Whoever looks at a weight from outside the pass may be doing so on one rank alone.
        if is_unwatched():
            return dict.__getitem__(table, name)
        weight = gather(stock, table, name)
        if (stand_in := vars(table).get(_STAND_INS, {}).get(name)) is None:
            return weight
        # The reader may mean to gather it, which it cannot do through a stand-in. The step's end releases it.
        if is_partitioned(weight) and weight.ds_status.name == "NOT_AVAILABLE":
            gather(weight.all_gather)
        return stand_in(weight)

    patches = contextlib.ExitStack()
    if (offload := sys.modules.get(_OFFLOAD)) is not None:
        for name in _GATHERS:
            patches.enter_context(intercepted(offload.DeepSpeedZeRoOffload, name, gather))
        patches.enter_context(intercepted(offload.ZeROOrderedDict, "__getitem__", read))
    return patches


def stand_ins(module: nn.Module) -> dict[str, Any] | None:
    """Under ZeRO-3: by a weight's name, a function that makes what is read in its place, or None.

    It cannot be made beforehand: reading a weight is what has it gathered, and the hooks need to find the real one.
    """
    table = module._parameters
    return vars(table).setdefault(_STAND_INS, {}) if type(table).__name__ == "ZeROOrderedDict" else None


def is_bookkeeping(name: str) -> bool:
    """Whether a module's attribute of this name is one in which ZeRO-3 keeps track of a pass."""
    own = ("applied_pre_backward_ref_cnt", "_external_params", "_original_parameters")
    return _OFFLOAD in sys.modules and (name in own or name.startswith("ds_"))


def format_in(settings: Mapping[str, Any]) -> str | None:
    """The 16-bit format that DeepSpeed's `settings` ask for, if they do."""
    if _setting(settings, "torch_autocast", "enabled"):
        return "bf16" if "bf" in str(_setting(settings, "torch_autocast", "dtype")) else "fp16"
    return next((name for name in ("fp16", "bf16") if _setting(settings, name, "enabled") is True), None)


def not_covered_in(settings: Mapping[str, Any]) -> str | None:
    """The part of DeepSpeed that its `settings` turn on, and that this backend does not work with."""
    stage, sums = _setting(settings, "zero_optimization", "stage"), _setting(settings, "data_types", "grad_accum_dtype")
    if not stage:
        return "DeepSpeed without ZeRO"
    if (stage, sums, format_in(settings)) == (1, "fp32", "bf16"):
        return "DeepSpeed's bf16 optimizer"
    values = {name: _setting(settings, *path) for name, path in _NOT_COVERED.items()}
    is_on = {name: value > 1 if type(value) is int else value not in (None, False) for name, value in values.items()}
    return next((f"DeepSpeed's {name}" for name in is_on if is_on[name]), None)


def _setting(settings: Any, *path: str) -> Any:
    for key in path:
        settings = settings.get(key) if isinstance(settings, Mapping) else None
    return settings


def has_own_gather(model: nn.Module) -> bool:
    """Whether ZeRO-3's hooks are on `model`. TRL takes them off to generate, and each rank then goes its own way."""
    return any(
        getattr(hook, "__name__", "") == "_pre_forward_module_hook" for hook in model._forward_pre_hooks.values()
    )
