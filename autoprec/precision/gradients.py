"""`Gradients`: the only code that sets aside, scales, checks, averages or clears a `.grad`."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from autoprec._compat.features import Feature, lacking
from autoprec._compat.torch_private import by_device_and_dtype, graph_nodes, nodes_made, unscale_and_check
from autoprec.backends.shards import local

Taken = list[tuple[torch.Tensor, torch.Tensor]]
"""Weights, each with a true (unscaled) gradient that is held apart from it."""

# `size` reads this many gradients, and this many values of each.
_SAMPLED, _SAMPLE_LENGTH = 8, 2**20
# A graph of this many nodes is walked in half a millisecond.
_SMALL_GRAPH = 512
_GRADIENT = operator.attrgetter("grad")
_PLAIN = {(torch.Tensor, torch.strided, torch.float32)}


class Gradients:
    """The gradients of a run's weights, and the factor that they carry.

    The lists are kept between steps, since making them anew costs milliseconds of host time.
    """

    def __init__(self, weights: Iterable[torch.Tensor] = ()) -> None:
        self.optimizers: list[torch.optim.Optimizer] = []
        # The optimizers' parameters.
        self.held: list[torch.Tensor] = []
        # Those and the models'. One that no optimizer holds still counts when gradients are clipped.
        self.weights: list[torch.Tensor] = []
        self._group_sizes: list[int] = []
        # Other leaves of the loss, such as an input, while their gradients carry the factor too.
        self._other_leaves: list[torch.Tensor] = []
        self._has_had_other_leaves, self._plain_graphs, self._nodes_made = False, set[int](), 0
        # What the innermost `set_aside` will put back.
        self._saved: Taken = []
        # The factor that the gradients carry now.
        self._factor = 1.0
        # On the device: whether a gradient is not finite. None until they are unscaled.
        self._flags: list[torch.Tensor] | None = None
        self.set_weights(weights)

    def set_weights(self, weights: Iterable[torch.Tensor]) -> None:
        """Take `weights` as the models' parameters, and read the optimizers' again."""
        self._of_models = list(weights)
        groups = [group["params"] for optimizer in self.optimizers for group in optimizer.param_groups]
        self._group_sizes = [len(group) for group in groups]
        self.held = _unique(weight for group in groups for weight in group)
        self.weights = _unique((*self._of_models, *self.held))
        self._ids = set(map(id, self.weights))

    def refresh(self) -> None:
        """Notice parameters that were added to an optimizer."""
        if self._group_sizes != [len(group["params"]) for one in self.optimizers for group in one.param_groups]:
            self.set_weights(self._of_models)

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.append(optimizer)
        self.set_weights(self._of_models)
        self._other_leaves = [leaf for leaf in self._other_leaves if not self.has(leaf)]

    def has(self, weight: object) -> bool:
        return id(weight) in self._ids

    @property
    def exist(self) -> bool:
        """Whether an optimizer has anything to apply."""
        return any(weight.grad is not None for weight in self.held)

    def versions(self) -> list[tuple[int, int]]:
        """A value that changes whenever one of the optimizers' gradients does."""
        return [(id(found), found._version) for found in map(_GRADIENT, self.held) if found is not None]

    def rescale(self, factor: float) -> None:
        """Bring the gradients to `factor` times their true values, so that those of a scaled loss add to them."""
        if factor != self._factor and (gradients := _stored(self._all())):
            with torch.no_grad():
                torch._foreach_mul_(gradients, factor / self._factor)
        self._factor, self._flags = factor, None

    def unscale(self, again: bool = False) -> list[torch.Tensor]:
        """Make the gradients true, and return flags that are nonzero if one is not finite. Nothing syncs.

        Until the next backward pass, a further call changes nothing, and checks anew only with `again`.
        """
        if self._flags is None or again:
            self._flags = _unscale(_stored(self._all()), self._factor)
            self._factor = 1.0
        return self._flags

    def size(self, device: torch.device) -> torch.Tensor:
        """The norm of a sample of the gradients: enough to tell that they have shrunk by orders of magnitude."""
        found = _stored(self.held)
        sample = [one.flatten()[:_SAMPLE_LENGTH] for one in found[:: max(1, len(found) // _SAMPLED)]]
        return torch.nn.utils.get_total_norm(sample).to(device)

    def are_zero(self) -> bool:
        """As after `zero_grad(set_to_none=False)`. This syncs, unless there are none."""
        found = _stored(self.weights)
        return not found or not torch.nn.utils.get_total_norm(found, math.inf)

    def clear(self) -> None:
        for weight in self._all():
            weight.grad = None
        self._factor, self._flags = 1.0, None

    def skip(self, optimizer: torch.optim.Optimizer) -> None:
        """Clear them, except for those of other optimizers, which may be adding up batches for a later step."""
        own = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        others = _take(weight for weight in self.held if id(weight) not in own)
        self.clear()
        self.give_back(others)

    def take(self) -> Taken:
        """Remove the gradients from their weights, those of other leaves too, as true ones."""
        self.rescale(1.0)
        return _take(self._all())

    def copies(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The true gradients as they are now, out of an overflow's reach."""
        return ((weight, found / self._factor) for weight in self._all() if (found := weight.grad) is not None)

    def give_back(self, taken: Taken, copy: bool = False) -> None:
        """Add `taken` to the gradients that are there, which become true ones."""
        if taken:
            self.rescale(1.0)
        for weight, gradient in taken:
            gradient = gradient.to(weight.device, copy=copy)
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)

    def track_other_leaves(self, loss: torch.Tensor, is_certain: bool = True) -> Taken:
        """Treat the other leaves of `loss` as weights until `forget_other_leaves`. Returns copies of their gradients.

        Walking a large graph takes a twentieth of a step's host time. So unless it has to be certain, the walk is
        skipped if a graph of this size had no such leaf, for as long as the run has never met one.
        """
        nodes, self._nodes_made = nodes_made() - self._nodes_made, nodes_made()
        if nodes > _SMALL_GRAPH and nodes in self._plain_graphs and not (self._has_had_other_leaves or is_certain):
            return []
        self._plain_graphs.add(nodes)
        earlier = self._admit(loss)
        self.give_back(earlier, copy=True)
        return earlier

    def forget_other_leaves(self) -> None:
        self._other_leaves = []

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Start from no gradients, and leave everything as it was, also in the leaves that are found meanwhile."""
        before = self._factor, self._flags, self._other_leaves, self._saved
        self._saved = _take(self._all())
        self._factor, self._flags, self._other_leaves = 1.0, None, list(self._other_leaves)
        try:
            yield
        finally:
            self.clear()
            for weight, gradient in self._saved:
                weight.grad = gradient
            self._factor, self._flags, self._other_leaves, self._saved = before

    def trial_backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """A backward pass inside `set_aside`, which then leaves nothing in any leaf of `loss`."""
        self._saved += self._admit(loss)
        loss.backward(**kwargs)

    def _all(self) -> list[torch.Tensor]:
        return self.weights + self._other_leaves if self._other_leaves else self.weights

    def _admit(self, loss: torch.Tensor) -> Taken:
        """Track the leaves of `loss` that are none of the weights, and take their gradients."""
        known = self._ids | set(map(id, self._other_leaves))
        leaves = (getattr(node, "variable", None) for node in graph_nodes([loss]) if not node.next_functions)
        leaves_found = [leaf for leaf in leaves if leaf is not None and id(leaf) not in known]
        self._has_had_other_leaves |= bool(leaves_found)
        self._other_leaves += leaves_found
        return _take(leaves_found)


def on_host(gradients: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Taken:
    return [(weight, one.cpu() if type(one) is torch.Tensor else one) for weight, one in gradients]


def _unique(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(weight): weight for weight in weights}.values())


def _take(weights: Iterable[torch.Tensor]) -> Taken:
    taken = [(weight, found) for weight in weights if (found := weight.grad) is not None]
    for weight, _ in taken:
        weight.grad = None
    return taken


@torch.no_grad()
def _stored(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The gradients' values on this rank, as real, dense tensors."""
    found = [gradient for gradient in map(_GRADIENT, weights) if gradient is not None]
    if {(type(one), one.layout, one.dtype) for one in found} <= _PLAIN:
        return found
    found = list(map(local, found))
    return [torch.view_as_real(one) if one.is_complex() else one for one in found]


@torch.no_grad()
def _unscale(gradients: Sequence[torch.Tensor], factor: float) -> list[torch.Tensor]:
    flags = []
    for (device, dtype), group in by_device_and_dtype(gradients).items():
        # CUDA's fused check has no kernel for bf16.
        if factor != 1 and dtype is not torch.bfloat16 and not lacking(Feature.FUSED_CHECK):
            flags.append(torch.zeros((), dtype=torch.float32, device=device))
            inverse = torch.full((), 1 / factor, dtype=torch.float32, device=device)
            unscale_and_check(group, flags[-1], inverse)
            continue
        if factor != 1:
            torch._foreach_mul_(group, 1 / factor)
        # The norm also catches a gradient whose square would ruin Adam's state.
        flags.append(~torch.stack(torch._foreach_norm(group)).norm().isfinite())
    return flags
