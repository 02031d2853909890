"""`AutoPrecAccelerator`: autoprec in an accelerate loop that is otherwise unchanged."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import is_joining
from autoprec.core import registry
from autoprec.core.config import AutoPrecConfig, ConfigSource, config_from_environment, load_config
from autoprec.core.trees import unwrap
from autoprec.errors import AutoPrecError
from autoprec.frontends import unmanaged
from autoprec.frontends.accelerate.checkpoints import SavedStates
from autoprec.frontends.accelerate.managed import ManagedAccelerator, why_unsupported_on
from autoprec.frontends.accelerate.sharding import shard_on_cpu
from autoprec.frontends.pytorch import AutoPrec, engine_over
from autoprec.session.session import Session


class AutoPrecPlugin:
    """autoprec's settings for an accelerator.

    Args:
        config: An `AutoPrecConfig`, a dict of its fields, or the path of a YAML file with them. With None, the file
            that AUTOPREC_CONFIG names.
    """

    def __init__(self, config: ConfigSource = None) -> None:
        self.config: AutoPrecConfig = config_from_environment() if config is None else load_config(config)


@unmanaged.while_managed
class AutoPrecAccelerator(ManagedAccelerator):
    """An `Accelerator` that trains under autoprec. Plan and events are written to `project_dir`, if it is set.

    Args:
        autoprec_plugin: The settings. With None, those in the file that AUTOPREC_CONFIG names.
        *args, **kwargs: All that `Accelerator` takes.
    """

    def __init__(self, *args: Any, autoprec_plugin: AutoPrecPlugin | None = None, **kwargs: Any) -> None:
        if not isinstance(autoprec_plugin, AutoPrecPlugin | None):
            raise AutoPrecError("autoprec_plugin takes an AutoPrecPlugin: AutoPrecPlugin(config).")
        self._autoprec_config = (autoprec_plugin or AutoPrecPlugin()).config
        self._autoprec_states = SavedStates(self, lambda message: self._session.journal.warn("resume", message))
        self._autoprec_models: list[nn.Module] = []
        # After `free_memory`: the optimizers of the earlier run, which the script may still be using.
        self._autoprec_released: weakref.WeakSet[Any] | None = None
        super().__init__(*args, **kwargs)
        if getattr(kwargs.get("fsdp_plugin"), "fsdp_version", 2) == 2:
            shard_on_cpu(self, kwargs.get("fsdp_plugin"))
        if unsupported := why_unsupported_on(self):
            self.stand_aside(unsupported)
        else:
            self._begin_run()

    @property
    def autoprec(self) -> AutoPrec:
        """The engine, once a model is prepared."""
        if self._unsupported is not None:
            raise AutoPrecError(f"this run is without autoprec: {self._unsupported or 'it was taken off'}.")
        if not self._session.status.models:
            raise AutoPrecError("no model is prepared yet. Pass it through accelerator.prepare(...) first.")
        return engine_over(self._session)

    @property
    def _session(self) -> Session:
        """After `free_memory` only the script's own optimizer keeps a run alive."""
        if self._autoprec_run() is None:
            self._begin_run()
        session: Session = self._autoprec_run()
        return session

    @_session.setter
    def _session(self, session: Session) -> None:
        self._autoprec_run: Callable[[], Any] = lambda: session

    @property
    def scaler(self) -> Any:
        is_released = self._autoprec_released is not None and self._unsupported is None and not self.has_engine
        return vars(self)["scaler"] if "scaler" in vars(self) or not is_released else self._session.scaler

    @scaler.setter
    def scaler(self, scaler: Any) -> None:
        self.__dict__["scaler"] = scaler

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        self._before_preparing(one for one in args if isinstance(one, nn.Module))
        prepared = super().prepare(*args, **kwargs)
        # Under FSDP2 a model does not pass through `prepare_model`.
        for model in prepared if len(args) != 1 else [prepared]:
            if isinstance(model, nn.Module):
                self._take_in(model)
        return prepared

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        self._before_preparing([model])
        return super().prepare_model(model, *args, **kwargs)

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, *args: Any, **kwargs: Any) -> Any:
        """Without its fp32 wrapper a model is plain, as in stock, and so the run goes on without autoprec."""
        others = [one for one in self._autoprec_models if unwrap(one) is not unwrap(model)]
        if not keep_fp32_wrapper and len(others) < len(self._autoprec_models):
            self.stand_aside("", autocast_on=others)
        return super().unwrap_model(model, keep_fp32_wrapper, *args, **kwargs)

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        if self.num_processes > 1:
            self.stand_aside(unmanaged.JOINS, self._autoprec_models)
        return super().join_uneven_inputs(*args, **kwargs)

    def save_model(self, model: nn.Module, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        super().save_model(model, save_directory, *args, **kwargs)
        self._session.state.save_plan(save_directory, model)

    def save(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """If `obj` is a model's state dict, the plan goes in the same folder."""
        super().save(obj, f, *args, **kwargs)
        for model in self._autoprec_models if isinstance(obj, Mapping) and isinstance(f, str | os.PathLike) else ():
            if any(obj.keys() == one.state_dict().keys() for one in (model, unwrap(model))):
                self._session.state.save_plan(Path(f).parent, model)
                return

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        hook = self.register_save_state_pre_hook(lambda models, weights, folder: session.state.save(folder))
        try:
            with self._autoprec_states.saving(output_dir), self._scaler_hidden(unless=session.status.scales_loss):
                return super().save_state(output_dir, *args, **kwargs)
        finally:
            hook.remove()

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        session, input_dir = self._session, self._autoprec_states.choose(input_dir)
        if input_dir is not None and Path(input_dir).is_dir():
            self.before_loading(Path(input_dir))
        session.start(training=True, audit=True)
        hook = self.register_load_state_pre_hook(lambda models, folder: session.state.resume(Path(folder)))
        try:
            with self._scaler_hidden():
                super().load_state(input_dir, *args, **kwargs)
        finally:
            hook.remove()

    def free_memory(self, *objects: Any) -> Any:
        """The run goes on while the script keeps its optimizer. The next model that is prepared starts a new one."""
        if self._autoprec_models:
            self._session.release()
            self._autoprec_run, self._autoprec_models = weakref.ref(self._session), []
            self._autoprec_released = weakref.WeakSet(self._optimizers)
            if not self.has_engine:
                del self.__dict__["scaler"]
        return super().free_memory(*objects)

    def take_off(self) -> None:
        """For `autoprec.disable`."""
        self.stand_aside("", self._autoprec_models)

    def _begin_run(self) -> None:
        self.take_over(self._autoprec_config, self.project_dir)
        released, self._autoprec_released = self._autoprec_released, None
        for optimizer in () if self.has_engine else released or ():
            optimizer.scaler = self.scaler

    def _before_preparing(self, models: Iterable[nn.Module]) -> None:
        for model in models:
            if self._autoprec_released is not None:
                if (earlier := self._autoprec_run()) is not None:
                    # Its models keep their regions, as in stock they keep their autocast.
                    earlier.guard(earlier.status.models[0], calls=False).close()
                    earlier.finish(earlier.status.tally)
                self._begin_run()
            if unsupported := unmanaged.why_unsupported(model):
                self.stand_aside(unsupported, self._autoprec_models)
                registry.leave_alone(model)

    @contextlib.contextmanager
    def _scaler_hidden(self, unless: bool = False) -> Iterator[None]:
        # autoprec's own file holds the scaler. `scaler.pt` is there for a stock fp16 run to resume from.
        with patched(self, "scaler", self.scaler if unless else None):
            yield

    def _take_in(self, model: nn.Module) -> None:
        if self._unsupported is not None or model in self._autoprec_models:
            return
        session = self._session
        self._autoprec_models.append(model)
        # A script may have set its project's folder since it made the accelerator.
        session.journal.folder = Path(self.project_dir) if self.project_dir else None
        session.add(model)
        session.start(training=False)
        session.guard(model, around=self._around_call)

    def _around_call(self, module: nn.Module, checked: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        """A script may put hooks on its weights, or enter `join()`, after it has prepared the model."""
        if torch.is_grad_enabled() and module in self._autoprec_models:
            status = self._session.status
            is_first_pass = not (status.tally.steps or status.has_passes)
            is_unknown = is_first_pass or is_joining(module)
            if unsupported := is_unknown and unmanaged.why_unsupported(module, status.optimizers):
                self.stand_aside(unsupported, self._autoprec_models)
                return plain()
        return checked()
