"""`autoprec run`: an unchanged script, with autoprec's classes standing where it imports the stock ones."""

from __future__ import annotations

import contextlib
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import transformers

from autoprec.config import config_from_environment
from autoprec.errors import AutoPrecError
from autoprec.integrations.accelerate import AutoPrecAccelerator
from autoprec.integrations.managed import ManagedAccelerator
from autoprec.integrations.trainer import with_autoprec
from autoprec.session.journal import logger


def run_script(script: str, args: list[str]) -> None:
    """Run `script` as `python script args` would."""
    path = Path(script)
    if not path.exists():
        raise AutoPrecError(f"there is no script {script}. Usage: autoprec run SCRIPT [args ...]")
    config_from_environment()
    sys.argv = [script, *args]
    sys.path.insert(0, str(path.resolve().parent))
    with _patched() as made:
        runpy.run_path(script, run_name="__main__")
    if not made:
        logger.warning(
            f"autoprec: {script} made no Trainer or Accelerator, so it ran without autoprec. "
            "For a plain PyTorch loop, use autoprec.AutoPrec."
        )


@contextlib.contextmanager
def _patched() -> Iterator[list[type]]:
    """Patch construction, not names: that reaches every subclass, however and whenever it is imported."""
    made: list[type] = []

    def new_trainer(cls: type, *args: Any, **kwargs: Any) -> Any:
        made.append(cls)
        return object.__new__(with_autoprec(cls))

    def new_accelerator(cls: type, *args: Any, **kwargs: Any) -> Any:
        # A Trainer takes over the accelerator that it makes for itself.
        if issubclass(cls, ManagedAccelerator) or sys._getframe(1).f_globals["__name__"] == "transformers.trainer":
            return object.__new__(cls)
        made.append(cls)
        own = (
            AutoPrecAccelerator if cls is accelerate.Accelerator else type(cls.__name__, (cls, AutoPrecAccelerator), {})
        )
        return object.__new__(own)

    transformers.Trainer.__new__ = staticmethod(new_trainer)
    accelerate.Accelerator.__new__ = staticmethod(new_accelerator)
    try:
        yield made
    finally:
        # CPython cannot undo a `__new__` by deleting it.
        for cls in (transformers.Trainer, accelerate.Accelerator):
            cls.__new__ = staticmethod(lambda cls, *args, **kwargs: object.__new__(cls))
