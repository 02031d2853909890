"""`Paging`: fitting an fp32 pass into the memory that a 16-bit pass needs, by moving idle tensors to the host.

Recomputing layers is not always enough: one layer's fp32 activations are still twice the run's own. With paging, the
device has to hold little more than the operands of one operation.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoprec._compat import torch_private
from autoprec._compat.patching import intercepted, patched
from autoprec._compat.torch_private import FunctionNode, pytree, without_dispatch_modes
from autoprec.backends.shards import LocalMode
from autoprec.core.memory import is_out_of_memory
from autoprec.precision.snapshots.writes import storage_id

Storage = torch.UntypedStorage
# Their custom functions reach a tensor's memory only through the dispatcher.
_DISPATCHING = ("torch.", "autoprec.", "bitsandbytes.")


class Paging(LocalMode):
    """When an operation runs out of memory, moves the least recently used tensors out and tries it again.

    Only tensors that the pass has made are moved, so nothing of the user's can be lost. A kernel that is launched
    past the dispatcher would find no memory behind a moved tensor. So a tensor stays on the device for good once its
    address is asked for, or a custom autograd function has had it.
    """

    def __init__(self) -> None:
        super().__init__()
        # Oldest use first.
        self._resident: weakref.WeakKeyDictionary[Storage, None] = weakref.WeakKeyDictionary()
        self._on_host: weakref.WeakKeyDictionary[Storage, torch.Tensor] = weakref.WeakKeyDictionary()
        self._in_custom_function = False
        # Each device's backward pass has a thread of its own.
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def forward(node: Any) -> None:
            torch_private.intercept_forward(node, functools.partial(self._pinned, node))

        def backward(stock: Callable[..., Any], node: Any, *gradients: Any) -> Any:
            return self._pinned(node, functools.partial(stock, node), *gradients)

        def address(stock: Callable[..., int], tensor: torch.Tensor) -> int:
            self._pin(tensor)
            return stock(tensor)

        try:
            with contextlib.ExitStack() as patches, torch_private.on_custom_functions(forward), self:
                patches.enter_context(intercepted(torch.Tensor, "data_ptr", address))
                # Newer versions call the second for a function that takes its gradients in a list.
                for name in {"apply", "apply_boxed"} & vars(FunctionNode).keys():
                    patches.enter_context(intercepted(FunctionNode, name, backward))
                yield
        except Exception as error:
            # These frames hold the pass's tensors, which need not come back.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            for storage in list(self._on_host):
                _move_in(storage, self._on_host.pop(storage))

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = _storages((args, kwargs))
        with self._lock:
            self._fetch(operands)
            output = self._with_room(lambda: func(*args, **kwargs), operands)
            if not self._in_custom_function:
                self._resident.update(dict.fromkeys(one for one in _storages(output) if one not in operands))
        return output

    def _pinned(self, node: Any, run: Callable[..., Any], *given: Any) -> Any:
        """What a pass of a custom function is `given`, and what it makes, stays on the device."""
        if torch_private.custom_function_of(node).__module__.startswith(_DISPATCHING):
            return run(*given)
        self._pin(given)
        with patched(self, "_in_custom_function", True):
            return run(*given)

    def _pin(self, value: Any) -> None:
        with self._lock:
            self._fetch(storages := _storages(value))
            for storage in storages:
                self._resident.pop(storage, None)

    def _fetch(self, storages: list[Storage]) -> None:
        for storage in storages:
            if storage in self._on_host:
                self._with_room(lambda one=storage: _move_in(one, self._on_host[one]), storages)
                del self._on_host[storage]
            elif self._resident.pop(storage, self) is self:
                continue
            self._resident[storage] = None

    def _with_room(self, allocate: Any, needed: list[Storage]) -> Any:
        while True:
            try:
                return allocate()
            except Exception as error:
                if not (is_out_of_memory(error) and self._evict(needed)):
                    raise

    def _evict(self, needed: list[Storage]) -> bool:
        """Free a quarter of what can be freed. A failed allocation is slow, as it empties the allocator's cache."""
        idle = [storage for storage in self._resident if storage not in needed and storage.nbytes()]
        left = sum(storage.nbytes() for storage in idle) / 4
        for storage in idle:
            if left > 0:
                left -= storage.nbytes()
                self._on_host[storage] = _move_out(storage)
                del self._resident[storage]
        return bool(idle)


def _storages(value: Any) -> list[Storage]:
    tensors = (leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor) and not leaf.is_cpu)
    return [tensor.untyped_storage() for tensor in tensors if storage_id(tensor) is not None]


def _bytes(storage: Storage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _move_out(storage: Storage) -> torch.Tensor:
    with without_dispatch_modes():
        values = _bytes(storage).cpu()
        # The newer way also works where Python cannot resize a device's storage.
        if hasattr(storage, "_swap_data_ptr_"):
            storage._swap_data_ptr_(torch.empty(0, device=storage.device).untyped_storage())
        else:
            storage.resize_(0)
    return values


def _move_in(storage: Storage, values: torch.Tensor) -> None:
    with without_dispatch_modes():
        _bytes(storage).resize_(len(values)).copy_(values)
