"""`PiecewiseUpdate`: the hooks through which an optimizer gives its 16-bit weights fp32's update."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from autoprec.runtime import extra_bits, packed_state
from autoprec.runtime.optimizers import MOMENTS, SQUARES, Family, family_of
from autoprec.runtime.packed_state import PackedState
from autoprec.runtime.stored_weight import BITS_KEY, WIDTH_KEY, Piece, Span, StoredWeight, show_bits, update, width_of
from autoprec.runtime.tensors import HALVES, local

# An element takes 16 bytes or more while it is updated, so this share of them adds 0.13 bytes for each weight.
_SHARE_AT_ONCE, _LEAST_AT_ONCE, _MOST_AT_ONCE = 128, 2**15, 2**24

Shortcut = Callable[[StoredWeight, int], Iterable[Span]]
"""May update a weight by itself, so many elements at a time. It returns the spans that it leaves to the optimizer."""

Watcher = Callable[[list[StoredWeight]], contextlib.AbstractContextManager[Shortcut]]

installed: weakref.WeakKeyDictionary[Optimizer, PiecewiseUpdate] = weakref.WeakKeyDictionary()


class PiecewiseUpdate:
    """`step` is still called once, and its hooks see every gradient before it and every weight after it.

    The work is done in the closure, which an optimizer calls between the two. The step's own arithmetic then finds
    gradients only on the fp32 weights.
    """

    def __init__(self, optimizer: Optimizer, family: Family) -> None:
        # Surrounds each update.
        self.watcher: Watcher = lambda weights: contextlib.nullcontext(StoredWeight.spans)
        self._family = family
        self._hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._loading: list[tuple[torch.Tensor, dict[str, Any]]] = []
        # Loading replaces this mapping, also in an optimizer that runs no hooks then.
        self._state: Any = None
        after = optimizer.register_step_post_hook(self._after_step)
        hooks: Any = after.hooks_dict_ref()
        hooks.move_to_end(after.id, last=False)
        self._handles = [
            after,
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_state_dict_post_hook(_as_saved, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._before_loading),
            optimizer.register_load_state_dict_post_hook(self._after_loading, prepend=True),
        ]

    def remove(self, optimizer: Optimizer) -> None:
        """The extra bits stay in the state, for a checkpoint or a later run."""
        for weight in optimizer.state:
            packed_state.unpack(optimizer.state, weight)
        # In fp16, Adam's second moment would be 0 and the next step would ruin the weights. So those keep the hooks.
        if any(_states(optimizer, [torch.float16])):
            self._state = None
            return
        del installed[optimizer]
        for handle in self._handles:
            handle.remove()
        for weight, _ in _states(optimizer, HALVES):
            follow_dtype(optimizer, weight)

    def adopt_state(self, optimizer: Optimizer) -> bool:
        """Bring a state that has been loaded, or that stock steps have made, into its formats. True if it is new."""
        is_new, self._state = optimizer.state is not self._state, optimizer.state
        for weight, state in _states(optimizer, HALVES):
            if is_new:
                _adopt(weight, state)
            # Other code may have looked at a moment, which unpacks it.
            if is_new or isinstance(state, PackedState):
                packed_state.settle(optimizer.state, weight, is_loaded=is_new)
        return is_new

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        given = args[1] if len(args) > 1 else kwargs.get("closure")

        @torch.compiler.disable
        def closure() -> Any:
            loss = given() if given else None
            with torch.no_grad():
                self._update(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": closure}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        hidden, self._hidden = self._hidden, []
        for weight, gradient in hidden:
            weight.grad = gradient

    def _update(self, optimizer: Optimizer) -> None:
        self.adopt_state(optimizer)
        weights = [
            StoredWeight(optimizer, self._family, (number, index))
            for number, group in enumerate(optimizer.param_groups)
            for index, weight in enumerate(group["params"])
            if weight.dtype in HALVES and weight.grad is not None
        ]
        most = sum(local(one.weight).numel() for one in weights) // _SHARE_AT_ONCE
        with self.watcher(weights) as shortcut:
            for _, members in itertools.groupby(weights, lambda one: id(one.group)):
                _update_group(members, min(max(most, _LEAST_AT_ONCE), _MOST_AT_ONCE), shortcut)
        self._hidden = [(one.weight, one.weight.grad) for one in weights]
        for weight, _ in self._hidden:
            weight.grad = None

    def _before_loading(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        """torch would cast each state to its weight's dtype, so those with extra bits go past it."""
        self._loading, others = [], dict(state_dict["state"])
        for key, weight in saved_weights(optimizer, state_dict):
            if weight.dtype in HALVES and BITS_KEY in others.get(key, ()):
                state = others[key]
                own = {name: one for name, one in state.items() if name == BITS_KEY or _follows(name, one)}
                self._loading.append((weight, own))
                # Scalars go both ways, since NAdam looks for its own while it loads.
                others[key] = {name: value for name, value in state.items() if name not in own or not value.ndim}
        state_dict["state"] = others

    def _after_loading(self, optimizer: Optimizer) -> None:
        loading, self._loading = self._loading, []
        for weight, state in loading:
            optimizer.state[weight].update({key: value.to(weight.device) for key, value in state.items()})
        self.adopt_state(optimizer)


def install(optimizer: Optimizer) -> None:
    """Unless it has the hooks already, or cannot update weights piece by piece."""
    if optimizer not in installed and (family := family_of(optimizer)):
        installed[optimizer] = PiecewiseUpdate(optimizer, family)


def follow_dtype(optimizer: Optimizer, weight: torch.Tensor) -> None:
    """Give the state of `weight` the dtype that stock steps expect, unless the hooks will take those steps."""
    state = optimizer.state[weight]
    if "state1" not in state and optimizer not in installed:
        state.update(
            {key: value.to(weight.dtype) for key, value in state.items() if _follows(key, value) and value.ndim}
        )


def saved_weights(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[tuple[Any, torch.Tensor]]:
    """Each weight with its key in `state_dict`. If they do not match, the optimizer has its own error."""
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=False):
        yield from zip(saved["params"], group["params"], strict=False)


def _adopt(weight: torch.Tensor, state: dict[str, Any]) -> None:
    if getattr(state.get("exp_avg_sq"), "dtype", None) is torch.float16 and "exp_avg" in state:
        # In fp16 it has mostly become 0, and the update would be the first moment over epsilon.
        state["exp_avg_sq"] = torch.maximum(state["exp_avg_sq"].bfloat16(), state["exp_avg"].bfloat16() ** 2)
    for key in state.keys() & (MOMENTS | SQUARES):
        state[key] = state[key] if state[key] is None else state[key].to_dense().bfloat16().contiguous()
    if BITS_KEY in state:
        bits = state[BITS_KEY][..., -1:].contiguous() if state.pop(WIDTH_KEY, 16) == 8 else state[BITS_KEY]
        state[BITS_KEY] = bits.to(weight.device, torch.int8)
        show_bits(weight, state)


def _as_saved(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Stock's first moment, and extra bits of one size."""
    states = state_dict["state"]
    for key, state in states.items():
        if BITS_KEY in state and not hasattr(bits := state[BITS_KEY], "to_local"):
            width, states[key] = width_of(state), state.lend() if isinstance(state, PackedState) else dict(state)
            states[key].update({WIDTH_KEY: width, BITS_KEY: extra_bits.widened(bits.cpu()) if width == 8 else bits})


def _update_group(weights: Iterable[StoredWeight], most: int, shortcut: Shortcut) -> None:
    pieces: list[Piece] = []

    def flush() -> None:
        if pieces:
            update(pieces)
        while pieces:
            pieces[0].owner.store(pieces.pop(0))

    size = 0
    for weight in weights:
        for span in shortcut(weight, most):
            if (size := size + span.stop - span.start) > most:
                flush()
                size = span.stop - span.start
            pieces.append(weight.load(span))
    flush()


def _states(optimizer: Optimizer, dtypes: Any) -> Iterator[tuple[torch.Tensor, dict[str, Any]]]:
    return ((weight, state) for weight, state in optimizer.state.items() if getattr(weight, "dtype", None) in dtypes)


def _follows(key: str, value: Any) -> bool:
    """Whether torch keeps this part of a state in the weight's dtype."""
    return key != "step" and torch.is_tensor(value) and value.is_floating_point()
