"""The state that a forward pass changes, saved so that the pass can be undone or repeated.

A measuring pass is watched, which undoes whatever it changes and shows what that is. A real pass runs unwatched,
at full speed. Before it, only what watched passes have changed is saved, along with the small buffers.
"""

from __future__ import annotations

import contextlib
import dataclasses
import random
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from autoprec.backends.choice import backend_of
from autoprec.backends.deepspeed import is_bookkeeping
from autoprec.core import observer
from autoprec.core.tensors import tensors_in
from autoprec.core.trees import accelerators_of
from autoprec.precision.snapshots import generators
from autoprec.precision.snapshots.attributes import Attributes, Slot, held_tensors, plain_names
from autoprec.precision.snapshots.collected import Collected
from autoprec.precision.snapshots.writes import Writes, overwrite, storage_id

Restore = Callable[[], None]

# A buffer or tensor attribute with at most this many elements is saved whether or not it was seen to change.
_SMALL = 4096
# In bytes. A larger tensor outside all modules is the data set, a slice of which a pass has changed.
_LARGEST_OUTSIDE = 2**26
# A loss may make a new generator in each pass.
_MOST_GENERATORS = 16
_SAMPLES = 256
_PARAMETERS = "_parameters"
_WRAPPERS = ("torch.nn.parallel", "torch._dynamo", "deepspeed.runtime.engine")


@dataclasses.dataclass
class _Changing:
    """What to save of one module."""

    attributes: set[str] = dataclasses.field(default_factory=set)
    # The tensors that passes write in place.
    written: set[Slot] = dataclasses.field(default_factory=set)
    # Whether a second call of the module may compute something else than the first.
    has_memory: bool = False


class Snapshots:
    def __init__(self, models: Iterable[nn.Module], extra: Callable[[], Restore] | None = None) -> None:
        """`extra` saves what a front end keeps, such as TRL's metrics."""
        self._extra = extra
        self._changing: weakref.WeakKeyDictionary[nn.Module, _Changing] = weakref.WeakKeyDictionary()
        self._outside: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._generators: dict[int, Any] = {}
        self._may_draw_anywhere = self._hooks_collect = False
        # Whether a training pass has shown what it changes.
        self._knows_training = False
        self._trainable: list[torch.Tensor] = []
        self.set_models(models)

    def set_models(self, models: Iterable[nn.Module]) -> None:
        """Take these as the models of the run. What has been seen to change is kept."""
        models = list(models)
        self._modules = list(dict.fromkeys(module for model in models for module in model.modules()))
        known = set(map(id, self._trainable))
        self._trainable = [w for model in models for w in model.parameters() if w.requires_grad or id(w) in known]
        self._devices = {device for model in models for device in accelerators_of(model)}
        self._weights_move = backend_of(self._modules).moves_weights
        # Too large or too many to save without need. Their version counters show if one is written after all.
        self._constants: list[tuple[nn.Module, Slot, torch.Tensor]] = []
        # Their versions and samples before the first real pass, if none was watched.
        self._before_first_pass: list[tuple[nn.Module, Slot, torch.Tensor, int, torch.Tensor]] | None = None
        # And the plain attributes, such as counters, as they were then.
        self._first_attributes: list[Attributes] = []
        for module in self._modules:
            for slot, tensor in held_tensors({name: vars(module)[name] for name in self._names(module)}):
                if slot[0] != _PARAMETERS:
                    self._of(module).attributes.add(slot[0])
                if not (_is_small(slot, tensor) or tensor.requires_grad or tensor.is_inference()):
                    self._constants.append((module, slot, tensor))

    def before_training_pass(self, run: Callable[[], Any]) -> None:
        """Where no pass was watched, as after a resume, the first real one shows most of what passes change."""
        if self._knows_training:
            return
        if self._before_first_pass is None:
            found = generators.reachable(run, self._modules)
            self._generators |= {generators.identity(generator): generator for generator in found}
            plain = (entry for entry in self._constants if storage_id(entry[2]) is not None)
            self._before_first_pass = [(*entry, entry[2]._version, _sample(entry[2])) for entry in plain]
            self._first_attributes = [Attributes(module, self._plain_names(module)) for module in self._modules]
            return
        for module, slot, tensor, version, sample in self._before_first_pass:
            # A write through `data` gives no new version.
            if tensor._version != version or not torch.equal(_sample(tensor), sample):
                self._note_write(module, slot)
        for attributes in self._first_attributes:
            if changed := attributes.rebound():
                self._of(attributes.module).attributes |= changed
        self._knows_training, self._before_first_pass, self._first_attributes = True, None, []

    def is_repeatable(self, block: nn.Module) -> bool:
        """Whether a second call of `block` gives the same result, for all that watched passes have shown."""
        known = (self._changing.get(module) for module in block.modules())
        return not (self._may_draw_anywhere or any(one.has_memory for one in known if one))

    def every_attribute(self, model: nn.Module) -> list[Attributes]:
        """All that the modules of `model` hold. The state of DDP and torch.compile is their own."""
        return [Attributes(one, self._names(one)) for one in model.modules() if not _is_parallel_or_compiled(one)]

    def note_switches(self, attributes: Attributes) -> None:
        """The script changes these between a module's calls, so each call's state includes them from now on."""
        self._of(attributes.module).attributes |= attributes.names

    def frozen(self) -> list[torch.Tensor]:
        """The weights that have ever been trainable, and are not now."""
        return [weight for weight in self._trainable if not weight.requires_grad]

    def freeze(self, frozen: list[torch.Tensor]) -> None:
        """Go back to what `frozen` gave."""
        ids = set(map(id, frozen))
        for weight in (one for one in self._trainable if one.requires_grad == (id(one) in ids)):
            weight.requires_grad_(id(weight) not in ids)

    def stores(self) -> Callable[[], list[torch.Tensor]]:
        """Reads the places where passes are known by now to leave tensors: attributes, and hooks' containers."""
        fields = [(vars(module), name) for module, one in self._changing.items() for name in one.attributes]
        hooked = self._modules if self._hooks_collect else ()
        return lambda: list(tensors_in([[own.get(name) for own, name in fields], Collected(hooked).containers]))

    def randomness(self, also: torch.Generator | None = None) -> Restore:
        python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        others = [(d, torch.get_device_module(d).get_rng_state(d)) for d in self._devices]
        own = [(one, generators.state_of(one)) for one in (*self._generators.values(), *filter(None, [also]))]

        def restore() -> None:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(cpu)
            for device, state in others:
                torch.get_device_module(device).set_rng_state(state, device)
            for generator, state in own:
                generators.set_state(generator, state)

        return restore

    def state(self) -> Restore:
        """What real passes are known to change in modules and other tensors, and the front end's state."""
        saved = [(Attributes(module, one.attributes), one.written) for module, one in self._changing.items()]
        if self._first_attributes and not self._knows_training:
            saved += [(Attributes(module, self._plain_names(module)), set()) for module in self._modules]
        copies = [
            (tensor, tensor.detach().clone())
            for attributes, written in saved
            for slot, tensor in attributes.tensors
            if (slot in written or _is_small(slot, tensor)) and storage_id(tensor) is not None
        ]
        outside = [(storage, storage.clone()) for storage in self._outside]
        constants, versions = self._constants, [tensor._version for _, _, tensor in self._constants]
        extra = self._extra() if self._extra else None
        collected = Collected(self._modules if self._hooks_collect else ())

        def restore() -> None:
            collected.restore()
            for attributes, _ in saved:
                attributes.restore()
            for tensor, values in copies:
                overwrite(tensor, values)
            for storage, values in outside:
                storage.copy_(values)
            for (module, slot, tensor), version in zip(constants, versions, strict=True):
                if tensor._version != version:
                    self._note_write(module, slot)
            if extra:
                extra()

        return restore

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """For a real pass, which nothing may watch."""
        randomness, state = self.randomness(), self.state()
        try:
            yield
        finally:
            randomness()
            state()

    @contextlib.contextmanager
    def watched(self, run: Callable[[], Any], trains: bool) -> Iterator[None]:
        """For a measuring pass of `run`: undo all that it changes, and save that before real passes from now on."""
        before = {module: Attributes(module, self._names(module)) for module in self._modules}
        self._knows_training |= trains
        names, thread = {module: set(vars(module)) for module in before}, threading.get_ident()

        def meet(called: nn.Module) -> None:
            """Notices other modules, such as one of the loss."""
            if called not in before and threading.get_ident() == thread:
                for module in called.modules():
                    if module not in before and not _is_parallel_or_compiled(module):
                        before[module], names[module] = Attributes(module, self._names(module)), set(vars(module))

        found = [(one, generators.state_of(one)) for one in generators.reachable(run, self._modules)]
        held = (storage_id(tensor) for attributes in before.values() for _, tensor in attributes.tensors)
        writes = Writes(set(held) if self._weights_move else None)
        randomness, extra = self.randomness(), self._extra() if self._extra else None
        collected = Collected(self._modules)
        observer.listen(meet)
        try:
            with writes:
                yield
        finally:
            observer.stop(meet)
            drawn = [pair for pair in found if generators.has_drawn(*pair)]
            writes.undo()
            self._hooks_collect |= collected.restore()
            for generator, state in drawn:
                generators.set_state(generator, state)
            randomness()
            for module, attributes in before.items():
                self._note_changes(attributes, attributes.restore(set(self._names(module)) - names[module]))
            self._note_writes(writes, before.values())
            self._note_draws(writes, [generator for generator, _ in drawn])
            if extra:
                extra()

    def _names(self, module: nn.Module) -> list[str]:
        return [
            name for name in vars(module) if not (self._weights_move and (name == _PARAMETERS or is_bookkeeping(name)))
        ]

    def _plain_names(self, module: nn.Module) -> list[str]:
        return [name for name in plain_names(module) if not (self._weights_move and is_bookkeeping(name))]

    def _of(self, module: nn.Module) -> _Changing:
        return self._changing.setdefault(module, _Changing())

    def _note_changes(self, attributes: Attributes, changed: set[str]) -> None:
        module = attributes.module
        # An offloaded module is given its weights anew for each call.
        changed -= {name for (name, _), tensor in attributes.tensors if tensor.is_meta}
        # A loss that calls `train()` does so in a replay too.
        changed -= {"training"}
        if changed:
            self._of(module).attributes |= changed
            counters = {name for name in changed if type(vars(module).get(name)) in (int, float)}
            self._of(module).has_memory |= bool(counters or changed & {name for (name, _), _ in attributes.tensors})

    def _note_writes(self, writes: Writes, modules: Iterable[Attributes]) -> None:
        outside = dict(writes.written)
        for attributes in modules if outside else ():
            for slot, tensor in attributes.tensors:
                if (storage := storage_id(tensor)) in writes.written:
                    self._note_write(attributes.module, slot)
                    outside.pop(storage, None)
        storages = (tensor.untyped_storage() for tensor in outside.values())
        self._outside.update(storage for storage in storages if storage.nbytes() <= _LARGEST_OUTSIDE)

    def _note_write(self, module: nn.Module, slot: Slot) -> None:
        changing = self._of(module)
        changing.attributes.add(slot[0])
        changing.written.add(slot)
        # In training, batch norm updates its statistics and does not read them.
        changing.has_memory |= not hasattr(module, "running_var")

    def _note_draws(self, writes: Writes, found: list[Any]) -> None:
        unseen = any(not isinstance(generator, torch.Generator) for generator in found)
        self._may_draw_anywhere |= unseen or writes.drew_in_backward
        for generator in (*(generator for generator, _ in writes.drawn_from.values()), *found):
            self._generators.pop(generators.identity(generator), None)
            self._generators[generators.identity(generator)] = generator
        kept = _MOST_GENERATORS + len(writes.drawn_from) + len(found)
        self._generators = dict(list(self._generators.items())[-kept:])


def _is_parallel_or_compiled(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_WRAPPERS)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Some of the bytes of `tensor`, on the host."""
    flat = tensor.data.reshape(-1)
    return flat[:: max(1, len(flat) // _SAMPLES)].clone().cpu().contiguous().view(torch.uint8)


def _is_small(slot: Slot, tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and slot[0] != _PARAMETERS and tensor.numel() <= _SMALL
