"""`PackedState`: hiding a packed first moment from other code, and packing it only where that can be done unseen."""

from __future__ import annotations

import collections
import sys
import weakref
from typing import Any

import torch

from autoprec._compat.torch_private import version
from autoprec.runtime.packed_moment import Packed

FIRST, SECOND = "exp_avg", "exp_avg_sq"
# Above 0 if the state is packed while autoprec updates the weight: the least root by which the first moment is divided.
# Below 0 if it is never to be packed again.
PACKS_KEY, NEVER = "autoprec_packs", -1.0


class PackedState(collections.UserDict[str, Any], dict[str, Any]):  # type: ignore[misc]
    """A weight's optimizer state whose `data` may hold a `Packed`. All other code finds stock's tensor in its place."""

    # The first moment as a `state_dict` has it, until the next step. Each moment's version shows whether it is edited.
    _lent: tuple[torch.Tensor, int, int] | None = None

    def __getitem__(self, key: str) -> Any:
        self._unpack_for(key)
        return self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._unpack_for(key)
        self.data[key] = value

    def __delitem__(self, key: str) -> None:
        self._unpack_for(key)
        del self.data[key]

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}

    def __reduce__(self) -> Any:
        # `torch.load` takes this class, and not a call of `dict`.
        return collections.OrderedDict, (), None, None, iter(self._plain().items())

    def lend(self) -> dict[str, Any]:
        """For a `state_dict`. The first moment is on the host, so that saving takes none of the device's memory."""
        plain = self._plain("cpu")
        if self._lent is None and isinstance(self.data.get(FIRST), Packed):
            self._lent = plain[FIRST], version(plain[FIRST]), version(plain[SECOND])
        return plain

    def take_back(self) -> None:
        """Before a step. Stock's `state_dict` has the optimizer's own tensors, so an edit of it has to count."""
        if self._lent and self._lent[1:] != (version(self._lent[0]), version(self.data[SECOND])):
            self._unpack_for(FIRST)
        self._lent = None

    def _plain(self, device: str | None = None) -> dict[str, Any]:
        if not isinstance(first := self.data.get(FIRST), Packed):
            return dict(self.data)
        place = device or first.codes.device
        with torch.inference_mode(False):
            values = self._lent[0].to(place) if self._lent else first.whole(self.data[SECOND], place)
        return {**self.data, FIRST: values}

    def _unpack_for(self, key: str) -> None:
        # The codes mean something else once the second moment has changed.
        if key in (FIRST, SECOND) and isinstance(self.data.get(FIRST), Packed):
            self.data[FIRST], self._lent = self._plain()[FIRST], None


def unpack(states: dict[Any, Any], weight: torch.Tensor) -> dict[str, Any]:
    """Make the state of `weight` a plain one."""
    if isinstance(state := states[weight], PackedState):
        state._unpack_for(FIRST)
        states[weight] = state.data
    return states[weight]


def settle(states: dict[Any, Any], weight: torch.Tensor, is_loaded: bool = False, rounds: bool = False) -> Any:
    """Pack or unpack the state of `weight`, as it asks. Returns what it then holds.

    It stops asking if other code has kept the state or a moment, which would no longer be the optimizer's. Unless it
    `rounds`, so it does if packing would lose anything, as after an edit. A state that `is_loaded` is nobody else's.
    """
    if states[weight].get(PACKS_KEY, 0) <= 0:
        return unpack(states, weight)
    if isinstance(states[weight], PackedState):
        states[weight].take_back()
    if not is_loaded and is_kept(states, weight):
        states[weight][PACKS_KEY] = 0.0
        return unpack(states, weight)
    if not isinstance(states[weight], PackedState):
        state = PackedState()
        state.data, states[weight] = states[weight], state
    data = states[weight].data
    if torch.is_tensor(first := data.get(FIRST)):
        packed = Packed.of(first, data[SECOND], data[PACKS_KEY])
        is_sound = rounds or torch.equal(packed.whole(data[SECOND], first.device), first)
        data.update({FIRST: packed} if is_sound else {PACKS_KEY: 0.0})
    return data


def is_kept(states: dict[Any, Any], weight: torch.Tensor) -> bool:
    """Whether other code has a reference through which packing would show: to a plain state, or to a moment."""
    unshared: dict[int, Any] = {0: {}}
    if type(states[weight]) is not PackedState and sys.getrefcount(states[weight]) > sys.getrefcount(unshared[0]):
        return True
    data = getattr(states[weight], "data", states[weight])
    return torch.is_tensor(data.get(FIRST)) and (_has_holder(data, FIRST) or _has_holder(data, SECOND))


def _has_holder(data: dict[str, Any], key: str) -> bool:
    """Whether other code has the tensor's memory: if so, that outlives its replacement by a copy, and is put back."""
    memory, offset, strides = weakref.ref(data[key].untyped_storage()), data[key].storage_offset(), data[key].stride()
    data[key] = data[key].clone()
    if (kept := memory()) is not None:
        data[key].set_(kept, offset, data[key].shape, strides)
    return kept is not None
