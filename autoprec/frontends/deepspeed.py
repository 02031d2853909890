"""A script's own DeepSpeed loop: `deepspeed.initialize`, and then the engine's `backward` and `step`."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from autoprec._compat.patching import intercepted
from autoprec.backends.deepspeed import format_in
from autoprec.core import registry
from autoprec.core.config import config_from_environment
from autoprec.core.guard import CallGuard, GuardedCall
from autoprec.core.trees import is_engine
from autoprec.frontends import unmanaged
from autoprec.session.session import Role, Session

# These have front ends of their own, which take an engine in or leave it alone.
_LIBRARIES = ("accelerate.", "transformers.", "trl.", "lightning.", "pytorch_lightning.", "lightning_fabric.")


@contextlib.contextmanager
def managing_engines(deepspeed: ModuleType) -> Iterator[None]:
    loops: weakref.WeakSet[_Loop] = weakref.WeakSet()

    def initialize(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine, *rest = stock(*args, **kwargs)
        # The frame between is the patch's.
        is_scripts = not sys._getframe(2).f_globals.get("__name__", "").startswith(_LIBRARIES)
        if getattr(engine, "basic_optimizer", None) is None:
            return engine, *rest
        # No autocast loop may take it.
        registry.leave_alone(engine)
        if is_scripts and (reason := _why_unsupported(engine)):
            unmanaged.tell(reason)
        elif is_scripts:
            loops.add(_Loop(engine))
        return engine, *rest

    with intercepted(deepspeed, "initialize", initialize):
        yield
    for loop in list(loops):
        loop.end()


def _why_unsupported(engine: Any) -> str | None:
    is_split = not is_engine(engine) or engine.mpu is not None
    split = unmanaged.foreign("DeepSpeed's model parallelism") if is_split else None
    return unmanaged.why_unsupported(engine) or unmanaged.why_not_under_deepspeed(engine.config) or split


class _Loop:
    """The engine keeps it alive. Its state goes into the folders of the engine's checkpoints."""

    def __init__(self, engine: Any) -> None:
        config = config_from_environment()
        if config.dtype == "auto":
            config = dataclasses.replace(config, dtype=format_in(engine.config) or "auto")
        self._session = session = Session(config, engine.device, expects_training=True, exported="plain")
        session.add(engine, Role.TRAINED)
        session.start(training=True)
        session.guard(engine)
        self._guards = (
            CallGuard(engine, self._save, "save_checkpoint"),
            CallGuard(engine, self._load, "load_checkpoint"),
        )

    def end(self) -> None:
        self._session.remove(merging=True)
        for guard in self._guards:
            guard.remove()

    def _save(self, call: GuardedCall) -> Any:
        result = call.run()
        self._session.state.save(_folder_of(call))
        return result

    def _load(self, call: GuardedCall) -> Any:
        path, script_state = call.run()
        if path is not None:
            self._session.state.resume(Path(path).parent)
        return path, script_state


def _folder_of(call: GuardedCall) -> Path:
    given = dict(zip(("save_dir", "tag"), call.inputs[0], strict=False)) | call.inputs[1]
    tag = given.get("tag")
    return Path(given["save_dir"], f"global_step{call.module.global_steps}" if tag is None else str(tag))
