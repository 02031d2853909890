"""`enable` and `disable`: autoprec in code that does not mention it, in this process and in those it starts.

Every child process imports this file as it starts, so all that is heavy is imported where it is needed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from autoprec._compat.patching import intercepted
from autoprec.frontends.launch.import_hooks import when_imported

if TYPE_CHECKING:
    from autoprec.core.config import ConfigSource

BOOTSTRAP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")

_patches: contextlib.ExitStack | None = None
_environment = contextlib.ExitStack()


def enable(config: ConfigSource = None) -> None:
    """From now on, manage each Trainer, Accelerator, Lightning Trainer, DeepSpeed engine and `torch.autocast` loop.

    Calling it again only changes the settings, for the runs that begin afterwards.

    Args:
        config: An `AutoPrecConfig`, a dict of its fields, or the path of a YAML file with them. With None, the file
            that AUTOPREC_CONFIG names.
    """
    reach_children(config)
    enable_here()


def disable() -> None:
    """Undo `enable`. The runs that it began go on as stock ones, and their models are plain again."""
    global _patches
    patches, _patches = _patches, None
    _environment.close()
    if patches is not None:
        patches.close()


def enable_here() -> None:
    """Patch this process, each library as it is imported."""
    global _patches
    if _patches is not None:
        return
    patches = _patches = contextlib.ExitStack()
    patchers: dict[str, Callable[[ModuleType], contextlib.AbstractContextManager[Any]]] = {
        "torch": _plain_loops,
        "transformers.trainer": lambda module: _constructed_as(module.Trainer, _trainer_class),
        "accelerate.accelerator": lambda module: _constructed_as(module.Accelerator, _accelerator_class),
        "lightning.pytorch.trainer.connectors.accelerator_connector": _lightning,
        "pytorch_lightning.trainer.connectors.accelerator_connector": _lightning,
        "peft.tuners.tuners_utils": _merges,
        "deepspeed": _engines,
    }
    patches.enter_context(
        when_imported(dict.fromkeys(patchers, lambda module: patches.enter_context(patchers[module.__name__](module))))
    )


def reach_children(config: ConfigSource = None) -> None:
    """Set the environment through which this process and its children find autoprec and its settings."""
    from autoprec.core.config import CONFIG_VARIABLE, load_config

    # A mistake in the settings must leave an earlier `enable` as it is.
    given = None if config is None else load_config(config)
    _environment.close()
    if given is not None:
        _environment.enter_context(_variable(CONFIG_VARIABLE, _environment.enter_context(_saved(given))))
    elif path := os.environ.get(CONFIG_VARIABLE):
        load_config(path)
        # A script may change its working folder.
        _environment.enter_context(_variable(CONFIG_VARIABLE, os.path.abspath(os.path.expanduser(path))))
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != BOOTSTRAP]
    _environment.enter_context(_variable("PYTHONPATH", os.pathsep.join([BOOTSTRAP, *entries]).rstrip(os.pathsep)))


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    yield
    if os.environ.get(name) == value:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


@contextlib.contextmanager
def _saved(config: Any) -> Iterator[str]:
    """The path of a file that holds `config`."""
    import json
    import tempfile

    with tempfile.TemporaryDirectory(prefix="autoprec-") as folder:
        settings, path = {**vars(config), "overrides": dict(config.overrides)}, os.path.join(folder, "config.yaml")
        if hasattr(config.plan, "entries"):
            settings["plan"] = os.path.join(folder, "plan.json")
            config.plan.save(settings["plan"])
        elif config.plan is not None:
            settings["plan"] = os.path.abspath(os.path.expanduser(config.plan))
        with open(path, "w", encoding="utf-8") as file:
            json.dump(settings, file, ensure_ascii=False)
        yield path


@contextlib.contextmanager
def _constructed_as(base: Any, choose: Callable[[Any], type]) -> Iterator[None]:
    """Patch construction, not names: that reaches every subclass, however and whenever it is imported."""
    adopted: weakref.WeakSet[Any] = weakref.WeakSet()
    is_on = True

    # With the constructor's signature, which is then the class's.
    @functools.wraps(base.__init__)
    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        made: Any = object.__new__(choose(cls) if is_on else cls)
        if type(made) is not cls:
            adopted.add(made)
        return made

    # It stays for good, since CPython cannot undo a `__new__` by deleting it.
    base.__new__ = staticmethod(new)
    yield
    is_on = False
    for made in list(adopted):
        made.take_off()


def _trainer_class(cls: type) -> type:
    from autoprec.frontends.transformers.trainer import with_autoprec

    return with_autoprec(cls)


def _accelerator_class(cls: type) -> type:
    from accelerate import Accelerator

    from autoprec.frontends.accelerate.accelerator import AutoPrecAccelerator
    from autoprec.frontends.accelerate.managed import ManagedAccelerator
    from autoprec.frontends.unmanaged import subclass

    # A Trainer takes over the accelerator that it makes for itself. The frame between is `__new__`'s.
    if issubclass(cls, ManagedAccelerator) or sys._getframe(2).f_globals["__name__"] == "transformers.trainer":
        return cls
    if cls is Accelerator:
        return AutoPrecAccelerator
    own: type = subclass(cls.__name__, cls, AutoPrecAccelerator, module=cls.__module__)
    return own


def _lightning(module: ModuleType) -> contextlib.AbstractContextManager[None]:
    def choose(stock: Callable[[Any], Any], connector: Any) -> Any:
        from autoprec.frontends.lightning import precision_for

        return precision_for(connector) or stock(connector)

    return intercepted(module._AcceleratorConnector, "_check_and_init_precision", choose)


def _engines(module: ModuleType) -> contextlib.AbstractContextManager[Any]:
    from autoprec.frontends.deepspeed import managing_engines

    return managing_engines(module)


def _merges(module: ModuleType) -> contextlib.AbstractContextManager[None]:
    from autoprec.weights.merging import installed_on_class

    return installed_on_class(module.BaseTuner)


def _plain_loops(torch: ModuleType) -> contextlib.AbstractContextManager[Any]:
    from autoprec._compat.features import Feature, lacking

    if reason := lacking(Feature.CORE):
        from autoprec.frontends.unmanaged import tell

        tell(reason)
        return contextlib.nullcontext()
    from autoprec.frontends.autocast.detector import LoopDetector

    return LoopDetector().detecting()
