"""`CallReplay`: making one call of a model again, from the state in which the real call found it."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from autoprec._compat.torch_private import without_dispatch_modes
from autoprec.core.code import outside_code
from autoprec.core.guard import GuardedCall
from autoprec.precision.snapshots.snapshot import Snapshots


class CallReplay:
    """Made just before the real call.

    The script may switch the model between its calls, as `disable_adapter` and `eval()` do. Such switches are
    found by saving every attribute. `snapshots` then saves those attributes before each later call. Without
    `snapshots` the model has no state, and nothing here keeps it alive.
    """

    def __init__(self, call: GuardedCall, run: Snapshots, snapshots: Snapshots | None) -> None:
        module = call.module
        self._module, self._device = weakref.ref(module), _device(module)
        self._method = call.guard.method if call.guard.is_method else None
        self._rewind, self._snapshots = run.randomness(), snapshots
        self._restore = snapshots.state() if snapshots else None
        self._switches = snapshots.every_attribute(module) if snapshots else []
        self._frozen = snapshots.frozen() if snapshots else []
        self._read_stores = snapshots.stores() if snapshots else list
        self._stored = self._read_stores()

    @property
    def can_run(self) -> bool:
        """False once the script has freed the model or moved it away, as it does with an encoder that is done."""
        return (module := self._module()) is not None and _device(module) == self._device

    def keep_only_changes(self) -> None:
        """At the end of the recording: keep only the attributes that have changed since the call."""
        self._switches = [one for attributes in self._switches if (one := attributes.only(attributes.rebound()))]
        for attributes in self._switches if self._snapshots else ():
            self._snapshots.note_switches(attributes)  # type: ignore[union-attr]

    def all_outputs(self, outputs: Any, inputs: Any) -> Any:
        """With the tensors that the call has left elsewhere: in its inputs, in a module, or in a hook's list."""
        known, self._stored = set(map(id, self._stored)), []
        return outputs, inputs, [tensor for tensor in self._read_stores() if id(tensor) not in known]

    def __call__(self, args: Any, kwargs: Any) -> Any:
        with self._as_it_was():
            module: Any = self._module()
            # Past a subclass's own `__call__`, which the record has seen from the inside.
            call = getattr(module, self._method) if self._method else functools.partial(nn.Module.__call__, module)
            outputs = call(*args, **kwargs)
            with outside_code():
                return self.all_outputs(outputs, (args, kwargs))

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        snapshots = self._snapshots
        if snapshots is None or self._restore is None:
            self._rewind()
            yield
            return
        with without_dispatch_modes(), outside_code():
            present, frozen = snapshots.state(), snapshots.frozen()
            self._restore()
            for attributes in self._switches:
                attributes.restore()
            snapshots.freeze(self._frozen)
            self._stored = self._read_stores()
            self._rewind()
        try:
            yield
        finally:
            with without_dispatch_modes(), outside_code():
                snapshots.freeze(frozen)
                present()


def _device(module: nn.Module) -> object:
    return next((weight.device for weight in module.parameters()), None)
