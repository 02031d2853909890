"""`AutoPrecAccelerator`: autoprec in an accelerate loop that is otherwise unchanged."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
from torch import nn

from autoprec.config import AutoPrecConfig, ConfigSource, config_from_environment, load_config
from autoprec.engine import AutoPrec, Host
from autoprec.errors import AutoPrecError
from autoprec.integrations.calls import CallGuard, guard_generation
from autoprec.integrations.managed import ManagedAccelerator, following, is_set, refuse, shard_on_cpu


class AutoPrecPlugin:
    """autoprec's settings for an accelerator. With no argument, those in the file AUTOPREC_CONFIG names."""

    def __init__(self, config: ConfigSource = None) -> None:
        self.config: AutoPrecConfig = config_from_environment() if config is None else load_config(config)


class AutoPrecAccelerator(ManagedAccelerator):
    """Takes every argument of `Accelerator`. Plan and events are written to `project_dir`, if it is set."""

    def __init__(self, *args: Any, autoprec_plugin: AutoPrecPlugin | None = None, **kwargs: Any) -> None:
        if not isinstance(autoprec_plugin, AutoPrecPlugin | None):
            raise AutoPrecError("autoprec_plugin takes an AutoPrecPlugin: AutoPrecPlugin(config).")
        if kwargs.get("deepspeed_plugin") or kwargs.get("deepspeed_plugins") or is_set("ACCELERATE_USE_DEEPSPEED"):
            raise refuse("DeepSpeed")
        if getattr(kwargs.get("fsdp_plugin"), "fsdp_version", 2) != 2:
            raise refuse("FSDP1")
        plugin = autoprec_plugin or AutoPrecPlugin()
        super().__init__(*args, **kwargs)
        shard_on_cpu(self, kwargs.get("fsdp_plugin"))
        self.take_over()
        self._autoprec_config = following(plugin.config, self.mixed_precision)
        self._autoprec_models: list[nn.Module] = []
        self._autoprec_guards = contextlib.ExitStack()
        # Warm-up runs backward twice through one graph, which torch.compile refuses for donated buffers.
        torch._functorch.config.donated_buffer = False

    @property
    def autoprec(self) -> AutoPrec:
        """The engine. It is made on first use, when the loop has prepared what it needs."""
        engine = self._autoprec_engine
        if engine is None:
            if not self._autoprec_models:
                raise AutoPrecError("no model is prepared yet. Pass it through accelerator.prepare(...) first.")
            held = set(self.scaler.parameters())
            # The model that trains comes first, so that the saved plan applies to it.
            first, *others = sorted(self._autoprec_models, key=lambda m: held.isdisjoint(m.parameters()))
            host = Host(self.scaler, others)
            engine = AutoPrec(first, None, self._autoprec_config, output_dir=self.project_dir, _host=host)
            self._autoprec_engine = engine
            engine.prepare(training=False)
        return engine

    def engine(self) -> AutoPrec | None:
        return self.autoprec if self._autoprec_models else None

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        # Under FSDP2 a model does not pass through `prepare_model`.
        for model in prepared if len(args) > 1 else [prepared]:
            if isinstance(model, nn.Module):
                self._guard(model)
        return prepared

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        prepared = super().prepare_model(model, *args, **kwargs)
        self._guard(prepared)
        return prepared

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        # FSDP would keep a trial's gradients where they cannot be discarded.
        with contextlib.nullcontext() if self.is_fsdp2 else super().no_sync(model):
            yield

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        engine = self.autoprec
        hook = self.register_save_state_pre_hook(lambda models, weights, folder: engine.save(folder))
        try:
            with self._scaler_hidden(unless=self.scaler.scaling):
                return super().save_state(output_dir, *args, **kwargs)
        finally:
            hook.remove()

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        engine = self.autoprec
        engine.audit()
        engine.prepare(training=True)
        hook = self.register_load_state_pre_hook(lambda models, folder: engine.resume(Path(folder)))
        try:
            with self._scaler_hidden():
                super().load_state(input_dir, *args, **kwargs)
        finally:
            hook.remove()

    def free_memory(self, *objects: Any) -> Any:
        """Also ends the run: what is prepared next starts a new one."""
        self._autoprec_engine, self._autoprec_models = None, []
        self._autoprec_guards.close()
        self.take_over()
        return super().free_memory(*objects)

    @contextlib.contextmanager
    def _scaler_hidden(self, unless: bool = False) -> Iterator[None]:
        # autoprec's own file holds the scaler. `scaler.pt` is there for a stock fp16 run to resume from.
        scaler = self.scaler
        self.__dict__["scaler"] = scaler if unless else None
        try:
            yield
        finally:
            self.scaler = scaler

    def _guard(self, model: nn.Module) -> None:
        if model in self._autoprec_models:
            return
        self._autoprec_models.append(model)
        self._autoprec_guards.enter_context(CallGuard(model, lambda: self.autoprec))
        self._autoprec_guards.enter_context(guard_generation(model, lambda: self.autoprec))
        engine = self._autoprec_engine
        if engine is not None:
            engine.add_model(model)
            engine.prepare(training=False)
