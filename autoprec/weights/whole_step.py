"""`WholeStep`: one step of an optimizer of which nothing is known, with all its 16-bit weights in fp32 at once."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from autoprec.weights.optimizers import twin_of
from autoprec.weights.stored import StoredWeight


class WholeStep:
    """The step runs on `twin`, whose weights are stand-ins. If it raises, the real optimizer needs no mending."""

    def __init__(self, optimizer: Optimizer, weights: Sequence[StoredWeight]) -> None:
        self.pieces = [weight.load(...) for weight in weights]
        stand_ins = {piece.owner.weight: piece.values.requires_grad_() for piece in self.pieces}
        for weight, stand_in in stand_ins.items():
            # Some optimizers take settings from a weight's attributes.
            vars(stand_in).update(vars(weight))
        self._groups = [
            collections.ChainMap({"params": [stand_ins.get(weight, weight) for weight in group["params"]]}, group)
            for group in optimizer.param_groups
        ]
        states = {key: state for key, state in optimizer.state.items() if key not in stand_ins}
        self.twin = twin_of(
            optimizer, self._groups, states | {one.values: one.state for one in self.pieces if one.state}
        )
        self._attributes = dict(vars(self.twin))

    def around(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """`closure` calls the model, so it must find the weights where the optimizer has moved them by then."""

        def evaluate() -> Any:
            with torch.no_grad():
                self._hand_back_gradients()
                for piece in self.pieces:
                    piece.owner.store_values(..., piece.values.clone())
            loss = closure()
            for piece in self.pieces:
                gradient = piece.owner.weight.grad
                piece.values.grad = None if gradient is None else gradient.detach().to(torch.float32, copy=True)
            return loss

        return evaluate

    def finish(self, optimizer: Optimizer) -> None:
        """Give `optimizer` all that the step has changed in its twin."""
        self._hand_back_gradients()
        states = dict(self.twin.state)
        for piece in self.pieces:
            weight, state = piece.owner.weight, states.pop(piece.values, None)
            piece.state.clear() if state is None else piece.state.update(state)
            for key in optimizer.state.get(weight, {}).keys() - piece.state.keys():
                del optimizer.state[weight][key]
            piece.owner.store(piece)
        optimizer.state.update(states)
        for changes, group in (one.maps for one in self._groups):
            group.update({key: value for key, value in changes.items() if key != "params"})
        before = self._attributes
        vars(optimizer).update({key: one for key, one in vars(self.twin).items() if one is not before.get(key, self)})

    def _hand_back_gradients(self) -> None:
        """The optimizer may have cleared or changed them."""
        for piece in self.pieces:
            weight, gradient = piece.owner.weight, piece.values.grad
            if gradient is None:
                weight.grad = None
            elif weight.grad is not None and not gradient.is_sparse:
                weight.grad.copy_(gradient)
