"""An `Accelerator` whose mixed precision is autoprec's: the part that Trainer and accelerate's own loops share."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType, convert_outputs_to_fp32, get_mixed_precision_context_manager
from torch import nn

from autoprec._compat.features import Feature, lacking
from autoprec._compat.patching import patched
from autoprec.backends.deepspeed import format_in
from autoprec.core import registry
from autoprec.core.config import AutoPrecConfig
from autoprec.core.plan.policy import Policy
from autoprec.core.trees import unwrap
from autoprec.frontends import unmanaged
from autoprec.frontends.accelerate import sharding
from autoprec.session.session import Exported, Session, upcast_early
from autoprec.weights.optimizers import unwrapped, updates_shards
from autoprec.weights.upcasting import upcast_shards

# Stock upcasts them too, under mixed precision.
_SHARDED_IN_FP32 = "accelerate shards its weights in fp32"


def following(config: AutoPrecConfig, mixed_precision: str | None) -> AutoPrecConfig:
    """`config` with `auto` replaced by the format that the stock arguments ask for."""
    asked = config.dtype == "auto" and mixed_precision in ("fp16", "bf16")
    return dataclasses.replace(config, dtype=str(mixed_precision)) if asked else config


def why_unsupported_on(accelerator: Accelerator) -> str | None:
    """Why a run on `accelerator` cannot be managed, if it cannot."""
    kind, layout = accelerator.distributed_type, accelerator.parallelism_config
    if kind in (DistributedType.MEGATRON_LM, DistributedType.XLA):
        return unmanaged.foreign(kind.value)
    if layout is not None and (layout.tp_enabled or layout.cp_enabled or getattr(layout, "sp_enabled", False)):
        return unmanaged.foreign("tensor, context or sequence parallelism")
    if kind == DistributedType.DEEPSPEED and (
        reason := unmanaged.why_not_under_deepspeed(accelerator.deepspeed_plugin.deepspeed_config)
    ):
        return reason
    if getattr(getattr(accelerator.state, "fsdp_plugin", None), "fsdp_version", 2) != 2:
        return unmanaged.foreign("FSDP1")
    return unmanaged.foreign("fp8") if accelerator.mixed_precision == "fp8" else lacking(Feature.CORE)


@unmanaged.while_managed
class ManagedAccelerator(Accelerator):
    """Autocast comes from the model's regions, and the scaler is autoprec's."""

    _session: Session
    native_amp: bool
    scaler: Any
    # What `native_amp` and `scaler` were before it took over.
    _stock: tuple[bool, Any] | None = None
    # Why it works as a stock one does, if it does. Empty if that needs no word.
    _unsupported: str | None = None
    # Whether the optimizer that a Trainer is yet to make can update a shard by itself.
    expects_plain_optimizer = False
    # The models whose shards it has left in bf16.
    _autoprec_shards: tuple[weakref.ref[nn.Module], ...] = ()

    def __reduce__(self) -> Any:
        # A copy belongs to no run.
        own = ("_session", "_stock", "_unsupported", "_autoprec", "expects_plain")
        state = {name: value for name, value in vars(self).items() if not name.startswith(own)}
        stock = next(cls for cls in type(self).__mro__ if not issubclass(cls, ManagedAccelerator))
        native_amp, scaler = self._stock or (self.native_amp, self.scaler)
        return object.__new__, (stock,), {**state, "native_amp": native_amp, "scaler": scaler}

    @property
    def has_engine(self) -> bool:
        """Whether DeepSpeed casts, scales and steps. The accelerator's own parts for that then stay as in stock."""
        return bool(self.distributed_type == DistributedType.DEEPSPEED)

    def take_over(self, config: AutoPrecConfig, folder: Any, snapshot: Any = None) -> None:
        """Begin a new session. Call before any `prepare`: a prepared optimizer keeps the scaler that it finds."""
        if self.has_engine:
            config = following(config, format_in(self.deepspeed_plugin.deepspeed_config) or self.mixed_precision)
            self._stock = self.native_amp, self.scaler
            self._session = Session(
                config, self.device, folder, False, snapshot, expects_training=True, exported="plain"
            )
            return
        if self._stock is None:
            self._stock = self.native_amp, self.scaler
            # Made now, since a script may have reset accelerate's state by the time that this is needed.
            self._stock_autocast = get_mixed_precision_context_manager(self.native_amp, self.autocast_handler)
        config = following(config, self.mixed_precision)
        exported: Exported = "plain" if self.mixed_precision == "no" else "autocast"
        self._session = Session(config, self.device, folder, True, snapshot, expects_training=True, exported=exported)
        self.native_amp, self.scaler = True, self._session.scaler
        if (plugin := getattr(self.state, "fsdp_plugin", None)) is not None:
            sharding.set_policy(plugin, self._session.plan.dtype, self.mixed_precision)
        if self.scaler_handler is not None:
            handler = self.scaler_handler
            scale = self._session.plan.loss_scale or handler.init_scale
            self.scaler.load_state_dict({**dataclasses.asdict(handler), "scale": scale})

    def stand_aside(self, reason: str, autocast_on: Iterable[nn.Module] = ()) -> None:
        """Be a stock accelerator from now on. The prepared models `autocast_on` get the wrapper that it would give."""
        if self._unsupported is None and reason:
            unmanaged.tell(reason)
        was_managed, self._unsupported = self._unsupported is None, reason
        for model in self._models if reason else ():
            registry.leave_alone(model)
        if not (was_managed and self._stock):
            return
        session = self._session
        session.remove()
        self.native_amp, self.scaler = self._stock
        if self.scaler is not None and session.status.scales_loss and session.status.tally.steps:
            self.scaler.load_state_dict(session.scaler.state_dict())
        for optimizer in self._optimizers:
            optimizer.scaler = self.scaler
        for model in map(unwrap, autocast_on) if self.native_amp else ():
            vars(model)["_original_forward"] = model.forward
            model.forward = convert_outputs_to_fp32(self._stock_autocast(model.forward))

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        # accelerate's wrapper would hold autocast on through the fp32 reference, and cannot be pickled.
        with patched(self, "native_amp", False):
            prepared: nn.Module = super().prepare_model(model, *args, **kwargs)
        self._take_in(prepared)
        return prepared

    def _take_in(self, model: nn.Module) -> None:
        """A Trainer's own model is in the run by now. Any other that it prepares is a teacher or a reward model."""
        if self.mixed_precision != "no" and self._unsupported is None:
            self._session.add_auxiliary(model, prepared=True)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        shards = self.distributed_type == DistributedType.FSDP and self.is_fsdp2
        models = [one for one in args if isinstance(one, nn.Module)]
        optimizers = [one for one in args if isinstance(one, torch.optim.Optimizer)] + self._session.status.optimizers
        with contextlib.ExitStack() as stack:
            for model in () if self.has_engine else models:
                stays = shards and self._can_shard_in_bf16(model, optimizers)
                upcast_early(model, optimizers, self._session.config, _SHARDED_IN_FP32 * (shards and not stays))
                if shards:
                    stack.enter_context(sharding.sharding(self, model, stays))
                if stays:
                    self._autoprec_shards = (*self._autoprec_shards, weakref.ref(model))
            prepared = super().prepare(*args, **kwargs)
        # A Trainer's model is in the run already, which has to know before any pass that its weights now move.
        for model in self._models if models and (shards or self.has_engine) else ():
            if unwrap(model) in self._session.status.models:
                self._session.add(model)
                self._session.start(training=False)
        return prepared

    def _can_shard_in_bf16(self, model: nn.Module, optimizers: list[Any]) -> bool:
        is_served = (
            all(updates_shards(unwrapped(one)) for one in optimizers) if optimizers else self.expects_plain_optimizer
        )
        is_bf16 = self._session.plan.dtype is Policy.BF16
        return is_served and is_bf16 and sharding.can_stay_in_bf16(model, self._session.config)

    def before_loading(self, folder: Path) -> None:
        """A checkpoint of stock's, or of a run that had its shards in fp32, goes on in fp32."""
        models = [model for reference in self._autoprec_shards if (model := reference()) is not None]
        if models and not self._session.state.has_extra_bits(folder):
            self._autoprec_shards = ()
            for model in models:
                upcast_shards(model, self._session.status.optimizers)

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, *args: Any, **kwargs: Any) -> Any:
        """Without its fp32 wrapper a model is plain, as in stock. A Trainer's next step puts the plan back."""
        if not keep_fp32_wrapper and unwrap(model) in self._session.status.models:
            self._session.remove(merging=True)
        return super().unwrap_model(model, keep_fp32_wrapper, *args, **kwargs)

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._session.add_optimizer(optimizer)
        return super().prepare_optimizer(optimizer, *args, **kwargs)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if self.has_engine:
            return super().backward(loss, **kwargs)
        # A loop that did not ask for fp16 expects no scale on its gradients.
        self._session.backward(loss / self.gradient_accumulation_steps, self.mixed_precision == "fp16", **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if not self.has_engine:
            self.scaler.unscale_()

    def autocast(self, autocast_handler: Any = None) -> contextlib.AbstractContextManager[None]:
        return self._session.computing(None if self.has_engine else getattr(autocast_handler, "enabled", True))
