"""`EarlyModels`: guards a script's frozen 16-bit models until its run begins.

A run begins with a Trainer, an Accelerator or a model's call under autocast. An encoder is often called before that.
"""

from __future__ import annotations

import dataclasses

from torch import nn

from autoprec.core import observer
from autoprec.core.config import config_from_environment
from autoprec.core.trees import device_of, half_dtype
from autoprec.session.session import Session, active_session, sessions


class EarlyModels:
    """Keeps them in a session of its own, which is made only if there is such a model."""

    def __init__(self) -> None:
        self._session: Session | None = None

    def search(self) -> None:
        if self._session is None:
            observer.listen(self._meet)

    def end(self) -> list[nn.Module]:
        """Take the guards off, and return the models that had them."""
        observer.stop(self._meet)
        session, self._session = self._session, None
        if session is None:
            return []
        found = session.status.auxiliary_models
        session.remove()
        return found

    def stop_searching(self) -> None:
        """For a script that trains outside autoprec's care. The models that were found stay guarded."""
        observer.stop(self._meet)
        if self._session is not None:
            self._session.finish()

    def _meet(self, module: nn.Module) -> None:
        if any(run.status.in_force and run.status.has(module) for run in sessions()) or not half_dtype(module):
            return
        observer.stop(self._meet)
        if active_session() is None:
            # The model computes in its own format, whatever the run's will be.
            config = dataclasses.replace(config_from_environment(), dtype="fp16", plan=None, overrides={})
            self._session = Session(config, device_of(module), expects_training=True)
