"""`AutoPrecPrecision`: autoprec as a precision plugin of Lightning's Trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from autoprec._compat.patching import intercepted, patched
from autoprec.core import registry
from autoprec.core.config import ConfigSource, config_from_environment, load_config
from autoprec.core.tensors import cast
from autoprec.core.trees import has_weights, layers_of, unwrap
from autoprec.errors import AutoPrecError
from autoprec.frontends import unmanaged
from autoprec.frontends.backward import routing_backward
from autoprec.frontends.pytorch import AutoPrec, engine_over
from autoprec.session.session import Role, Session, upcast_early
from autoprec.weights import update
from autoprec.weights.upcasting import load_again

_FORMATS = {"16-mixed": "fp16", "bf16-mixed": "bf16", "16-true": "fp16"}
_OLD_SPELLINGS = {"16": "16-mixed", "bf16": "bf16-mixed"}
# Lightning comes under two names, each with classes of its own.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# These do their own casting, scaling or stepping.
_REFUSED = {"DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"}


class AutoPrecPrecision:
    """Goes in a Lightning Trainer's `plugins`, in place of its `precision` argument.

    Each instance is a `Precision` of the Lightning that the program has imported.

    Args:
        precision: "16-mixed", "bf16-mixed", or "16-true", which keeps frozen weights in fp16.
        config: An `AutoPrecConfig`, a dict of its fields, or the path of a YAML file with them.
    """

    # As on Lightning's own plugin.
    device = "cuda"

    def __new__(cls, *args: Any, **kwargs: Any) -> AutoPrecPrecision:
        return _blank(cls, _packages_in_use())

    def __init__(self, precision: str = "16-mixed", config: ConfigSource = None) -> None:
        self.precision = _OLD_SPELLINGS.get(str(precision), str(precision))
        if self.precision not in _FORMATS:
            raise AutoPrecError(f"precision is {precision!r}; use '16-mixed', 'bf16-mixed' or '16-true'.")
        settings = config_from_environment() if config is None else load_config(config)
        asked = settings.dtype == "auto"
        self._config = dataclasses.replace(settings, dtype=_FORMATS[self.precision]) if asked else settings
        self._run: _Run | None = None
        # Some strategies refuse any plugin but their own, before this one has heard of them.
        patches = contextlib.ExitStack()
        for package in _packages_in_use():
            connector = importlib.import_module(f"{package}.trainer.connectors.accelerator_connector")
            patches.enter_context(intercepted(connector._AcceleratorConnector, "_check_and_init_precision", _give_way))
        weakref.finalize(self, patches.close)

    def __reduce__(self) -> Any:
        # Under ddp_spawn, each process gets a copy and begins its own run.
        return _blank, self._made_from, {**vars(self), "_run": None}  # type: ignore[attr-defined]

    @property
    def autoprec(self) -> AutoPrec:
        """The engine, once the Trainer has run."""
        return engine_over(self._begun.session)

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """As Lightning's own plugin has it."""
        if self.precision == "bf16-mixed":
            return None
        return self._run.session.scaler if self._run else torch.amp.GradScaler("cpu")

    @property
    def _begun(self) -> _Run:
        if self._run is None:
            raise AutoPrecError("there is no engine yet. Call trainer.fit(...) first.")
        return self._run

    # Setting up, for each `fit`, `validate`, `test` and `predict`.

    def convert_module(self, module: Any) -> Any:
        trainer = module.trainer
        if self._stands_aside(module):
            return trainer.strategy.precision_plugin.convert_module(module)
        self.device = trainer.strategy.root_device.type
        if self.precision == "16-true":
            _halve_frozen_weights(module)
        if trainer.state.fn == "fit":
            upcast_early(module, (), self._config)
        return module

    def connect(self, model: nn.Module, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        module: Any = unwrap(model)
        trainer, before = module.trainer, self._run
        # Lightning's stand-in for "no optimizer" has no `step` of torch's.
        real = [one for one in optimizers if type(one).__name__ != "_MockOptimizer" and trainer.state.fn == "fit"]
        # `configure_optimizers` has run by now, and may have put hooks on the weights.
        if self._stands_aside(module, "it has no optimizer" if trainer.state.fn == "fit" and not real else None):
            return model, optimizers, lr_schedulers
        folder = trainer.log_dir
        folder = None if "://" in str(folder) else folder
        session = Session(self._config, trainer.strategy.root_device, folder, exported="plain")
        session.add(model, Role.TRAINED)
        for optimizer in real:
            session.add_optimizer(optimizer)
        session.start(training=bool(real))
        for part in _frozen_models_in(module) if real else ():
            session.add_auxiliary(part)
        if before is not None and before.module is module:
            session.state.resume(before.session.state.as_dict(), strict=True)
        run = self._run = _Run(module, session)
        session.guard(module, parts=True, around=run.call)
        return model, optimizers, lr_schedulers

    def _stands_aside(self, module: Any, unsupported: str | None = None) -> bool:
        """Puts Lightning's own plugin in this one's place, for a module that cannot be managed."""
        if (unsupported := unsupported or unmanaged.why_unsupported(module)) is None:
            return False
        unmanaged.tell(unsupported)
        registry.leave_alone(module)
        strategy, plugins = module.trainer.strategy, _package_of(module).plugins
        device = strategy.root_device.type
        # On a CPU, Lightning has no mixed precision but bf16.
        mixed = plugins.MixedPrecision(
            "bf16-mixed" if device == "cpu" else self.precision.replace("true", "mixed"), device
        )
        strategy.precision_plugin = plugins.HalfPrecision("16-true") if self.precision == "16-true" else mixed
        return True

    def teardown(self) -> None:
        """Lightning moves the model to the CPU now, and in stock it then runs in fp32."""
        if self._run is None or not self._run.session.status.in_force:
            return
        session = self._run.session
        updates = [one for one in session.status.optimizers if one in update.attached]
        try:
            # Lightning also comes here after an exception, which must stay the one that the user sees.
            if self._run.module.trainer.state.status != "interrupted":
                session.finish()
        finally:
            session.remove()
            # A checkpoint that is saved after `fit` needs the extra bits too.
            for optimizer in updates:
                update.attach(optimizer)

    # A step.

    def train_step_context(self) -> contextlib.AbstractContextManager[Any]:
        return self._guarding("training_step")

    def val_step_context(self) -> contextlib.AbstractContextManager[Any]:
        return self._guarding("validation_step")

    def test_step_context(self) -> contextlib.AbstractContextManager[Any]:
        return self._guarding("test_step")

    def predict_step_context(self) -> contextlib.AbstractContextManager[Any]:
        return self._guarding("predict_step")

    def forward_context(self) -> contextlib.AbstractContextManager[None]:
        return self._begun.session.computing(autocast=True)

    def backward(self, tensor: torch.Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Through the module's own `backward`, which may be overridden. It leaves true gradients."""
        session, is_busy = self._begun.session, False

        def differentiate(loss: torch.Tensor, options: dict[str, Any]) -> bool:
            nonlocal is_busy
            if is_busy:
                return False
            is_busy = True
            try:
                session.backward(loss, scaled=False, **options)
            finally:
                is_busy = False
            return True

        with routing_backward(differentiate):
            model.backward(tensor, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        session = self._begun.session

        def evaluate() -> Any:
            loss = closure()
            # Under manual optimization, all this happens inside `training_step` and its autocast block.
            with session.computing(autocast=False):
                session.check()
                _package_of(model).plugins.Precision._after_closure(self, model, optimizer)
            return loss

        # Lightning gives the optimizer its closure unless there is a scaler in between.
        if self.precision != "16-mixed" or isinstance(optimizer, torch.optim.LBFGS):
            loss = session.update(optimizer, closure=evaluate, **kwargs)
        else:
            loss = evaluate()
            # `training_step` may return None, to skip its batch.
            if session.status.has_passes or (session.status.has_gradients and not model.automatic_optimization):
                session.update(optimizer, **kwargs)
        session.close_step()
        return loss

    def _clip_gradients(self, model: Any, *args: Any, **kwargs: Any) -> None:
        # Each package's own version does nothing for a module of the other.
        _package_of(model).plugins.Precision._clip_gradients(self, model, *args, **kwargs)

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        return self._run.session.state.as_dict() if self._run else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._begun.session.state.resume(state_dict)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning has loaded the weights before the run began, and may have rounded them."""
        if self._begun.session.status.optimizers:
            load_again(self._begun.module, checkpoint.get("state_dict", {}))
        if self._begun.session.status.optimizers and "global_step" in checkpoint:
            self._begun.session.state.count_from(checkpoint["global_step"])

    @contextlib.contextmanager
    def _guarding(self, method: str) -> Iterator[None]:
        run, step = self._begun, getattr(self._begun.module, method)

        # Only inside the step are calls checked, since DDP reaches the step through a call of the module.
        def guarded(*args: Any, **kwargs: Any) -> Any:
            trains = method == "training_step"
            with patched(run, "in_step", True), run.session.user_code(args[0] if args else None, trains) as stop:
                outputs = step(*args, **kwargs)
                loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
                if loss is None or not run.module.automatic_optimization:
                    stop()
            return outputs

        with self.forward_context(), patched(run.module, method, guarded):
            yield


@dataclasses.dataclass
class _Run:
    """One `fit`, `validate`, `test` or `predict`."""

    module: Any
    session: Session
    in_step: bool = False

    def call(self, part: nn.Module, checked: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        if not self.in_step:
            return plain()
        # An evaluation sums its errors over many batches, which 16 bits would not hold.
        return checked() if self.module.trainer.training else cast(checked(), torch.float32)


def precision_for(connector: Any) -> AutoPrecPrecision | None:
    """The plugin for a Trainer that is being made under `enable`, if stock would use plain mixed precision."""
    given = connector._precision_plugin_flag
    if given is not None and type(given).__name__ != "MixedPrecision":
        return None
    precision = connector._precision_flag if given is None else given.precision
    if precision in _FORMATS and _refused(connector) == "DeepSpeedStrategy":
        # Under the others, the optimizer's first step says so.
        unmanaged.tell(unmanaged.foreign("Lightning's DeepSpeedStrategy"))
    if precision not in _FORMATS or _refused(connector):
        return None
    plugin = AutoPrecPrecision(precision)
    plugin.device = given.device if given else "cpu" if connector._accelerator_flag == "cpu" else "cuda"
    return plugin


def _give_way(stock: Callable[[Any], Any], connector: Any) -> Any:
    """Has Lightning make its own plugin for a strategy that autoprec cannot work with."""
    if isinstance(given := connector._precision_plugin_flag, AutoPrecPrecision) and (refused := _refused(connector)):
        unmanaged.tell(unmanaged.foreign(f"Lightning's {refused}"))
        connector._precision_plugin_flag, connector._precision_flag = None, given.precision
    return stock(connector)


def _refused(connector: Any) -> str | None:
    return next((cls.__name__ for cls in type(connector.strategy).__mro__ if cls.__name__ in _REFUSED), None)


def _frozen_models_in(module: nn.Module) -> list[nn.Module]:
    """Such as a VAE or a teacher. A metric of torchmetrics may hold a network of its own, and is none."""
    parts = [part for part in layers_of(module) if has_weights(part) and "_update_count" not in vars(part)]
    return [part for part in parts if not any(weight.requires_grad for weight in part.parameters())]


def _package_of(module: Any) -> Any:
    packages = [sys.modules[name] for name in _PACKAGES if name in sys.modules]
    return next(one for one in packages if isinstance(module, one.LightningModule))


def _halve_frozen_weights(module: nn.Module) -> None:
    """Adam's epsilon is 0 in fp16, so the weights that train stay in fp32."""
    for weight in module.parameters():
        if weight.is_floating_point() and not weight.requires_grad:
            weight.data = weight.data.half()


def _packages_in_use() -> tuple[str, ...]:
    imported = tuple(name for name in _PACKAGES if name in sys.modules)
    installed = tuple(name for name in _PACKAGES if imported or importlib.util.find_spec(name.partition(".")[0]))
    if not installed:
        raise AutoPrecError("AutoPrecPrecision needs Lightning, which is not installed: pip install lightning")
    return imported or installed


def _blank(cls: type, packages: tuple[str, ...]) -> Any:
    return object.__new__(cls if hasattr(cls, "_made_from") else _joined(cls, packages))


@functools.cache
def _joined(cls: type, packages: tuple[str, ...]) -> type:
    bases = [importlib.import_module(f"{package}.plugins").Precision for package in packages]
    # The name is the plugin's key in a checkpoint.
    return type(cls.__name__, (cls, *bases), {"__module__": cls.__module__, "_made_from": (cls, packages)})
