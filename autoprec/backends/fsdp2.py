"""The backend for FSDP2, which is torch's `fully_shard`."""

from __future__ import annotations

from typing import Any

from torch import nn

from autoprec.backends.base import Backend


class Fsdp2(Backend):
    accumulates_in_weight_dtype = moves_weights = expects_backward = True

    def __init__(self, roots: list[Any]) -> None:
        self._roots = roots

    @property
    def calls_need_all_ranks(self) -> bool:
        return True

    @property
    def can_abandon_a_pass(self) -> bool:
        """Older releases of torch cannot."""
        return hasattr(self._roots[0], "reset_iter_state")

    def before_backward(self) -> None:
        for root in self._roots:
            root.set_requires_gradient_sync(True)

    def after_failed_pass(self, is_real: bool) -> None:
        for root in self._roots if self.can_abandon_a_pass and not is_real else ():
            root.reset_iter_state()


def is_fully_sharded(module: nn.Module) -> bool:
    return hasattr(module, "set_requires_gradient_sync")
