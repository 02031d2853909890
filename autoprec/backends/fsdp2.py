"""The backend for FSDP2, which is torch's `fully_shard`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from autoprec.backends.base import Backend
from autoprec.backends.shards import can_replace, gathered, is_gathered, note_gathered


class Fsdp2(Backend):
    accumulates_in_weight_dtype = shards_gradients = moves_weights = expects_backward = True

    def __init__(self, roots: list[Any]) -> None:
        self._roots = roots

    @property
    def calls_need_all_ranks(self) -> bool:
        return True

    @property
    def can_abandon_a_pass(self) -> bool:
        """Older releases of torch cannot."""
        return hasattr(self._roots[0], "reset_iter_state")

    def prepare(self) -> None:
        for root in self._roots:
            _find_gathered(root, again=False)

    def before_backward(self) -> None:
        for root in self._roots:
            root.set_requires_gradient_sync(True)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """After a forward pass alone some groups stay gathered, and `parameters()` would hide their gradients."""
        at_rest = [root for root in self._roots if not any(map(is_gathered, root.parameters()))]
        with super().measuring():
            yield
        for root in at_rest:
            _reshard(root)

    def after_failed_pass(self, is_real: bool) -> None:
        for root in self._roots if self.can_abandon_a_pass and not is_real else ():
            root.reset_iter_state()


def is_fully_sharded(module: nn.Module) -> bool:
    return hasattr(module, "set_requires_gradient_sync")


def upcast_trainable_shards(root: Any) -> None:
    """On all ranks. Each stays the same parameter, and is gathered in the same dtype if FSDP has a policy for that."""
    _reshard(root)
    root._apply(lambda one: one.float() if isinstance(one, nn.Parameter) and one.requires_grad else one)
    _find_gathered(root, again=True)


def _reshard(root: Any) -> None:
    for group in filter(is_fully_sharded, root.modules()):
        group.reshard()


def _find_gathered(root: Any, again: bool) -> None:
    """FSDP keeps one plain parameter for each sharded one, and shows it only while that is gathered.

    Gathering a group is also what has FSDP read its dtypes.
    """
    places = [(module._parameters, name) for module in root.modules() for name in module._parameters]
    if not again and any(is_gathered(gathered(table[name])) for table, name in places):
        return
    groups: list[Any] = [module for module in root.modules() if is_fully_sharded(module)]
    _reshard(root)
    waiting = [(table, name, table[name]) for table, name in places if not can_replace(table[name])]
    for group in groups if not any(weight.is_meta for *_, weight in waiting) else ():
        with torch.inference_mode(False), torch.no_grad():
            group.unshard()
        for weight, plain in ((weight, table[name]) for table, name, weight in waiting if table[name] is not weight):
            note_gathered(weight, plain)
        group.reshard()
