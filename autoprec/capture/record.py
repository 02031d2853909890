"""`Record`: the tensor operations that led to a loss, which can be run again without the code that asked for them.

A call of a model is one node, so a replay runs it under whatever plan is in force then. All that the code decided is
replayed as it was: its branches, its Python numbers, its integer and boolean tensors, and its random constants.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from autoprec._compat.torch_private import (
    custom_function_of,
    graph_nodes,
    result_dtypes,
    without_dispatch_modes,
)
from autoprec.core.code import outside_code
from autoprec.core.guard import this_thread
from autoprec.core.sizes import Sizes, largest
from autoprec.core.tensors import DTYPES, HALVES, map_tensors, tensors_in
from autoprec.precision.regions.models import Models

# Stands for each tensor in a node's stored arguments.
_HOLE = torch.zeros(1, device="cpu")


class Result(NamedTuple):
    """A tensor that a node has made, or written: its position among the node's inputs followed by its outputs."""

    node: Node
    position: int


@dataclasses.dataclass(eq=False)
class Constant:
    """A copy of a tensor that does not depend on the plan."""

    tensor: torch.Tensor


Source = Result | Constant | torch.Tensor
"""Where a node gets a tensor from. A tensor itself is a weight, or has a graph that the record knows nothing of."""


@dataclasses.dataclass(eq=False)
class Node:
    """One operation, custom autograd function, or call of a model."""

    # Takes the arguments and the keywords, and returns the outputs.
    run: Callable[[Any, Any], Any]
    name: str
    # Its turn in the recording.
    order: int
    arguments: Any
    sources: list[Source]
    # Writes to the memory of its inputs, made through other views of it.
    after: list[Node]
    grad_enabled: bool
    autocast: torch.dtype | None
    # The file and line that asked for it, for messages.
    place: tuple[str, int] | None = None
    # For a call of a model: a weak reference to the module.
    module: Callable[[], nn.Module | None] | None = None
    # Whether it follows the run from one 16-bit format to the other.
    follows_run: bool = False
    # Whether it runs as it was written, even if the loss code is in fp32.
    as_written: bool = False
    # For a call of a model: those of its inputs.
    sizes: Sizes = dataclasses.field(default_factory=dict)

    @property
    def earlier(self) -> list[Node]:
        return [*(source.node for source in self.sources if isinstance(source, Result)), *self.after]


def without_tensors(arguments: Any) -> Any:
    """A copy of `arguments` that holds no tensor, for `Node.arguments`."""
    return map_tensors(lambda tensor: _HOLE, arguments, deep=True)


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """`nodes` and all that they depend on, in the order in which they ran."""
    found = list(nodes)
    seen = set(found)
    for node in found:
        for earlier in node.earlier:
            if earlier not in seen:
                seen.add(earlier)
                found.append(earlier)
    return sorted(seen, key=lambda node: node.order)


class Record:
    """The nodes that `loss` depends on. `writes` are the latest to its memory."""

    def __init__(self, models: Models, loss: Source, writes: Sequence[Node] = ()) -> None:
        self._models, self._loss = models, loss
        self.nodes = ancestors([*([loss.node] if isinstance(loss, Result) else []), *writes])
        self._sources = [loss, *(source for node in self.nodes for source in node.sources)]
        # The tensors that were computed out of the recorder's sight. A replay goes backward through their real graph.
        self.unseen = [one for one in self._sources if isinstance(one, torch.Tensor) and one.grad_fn is not None]

    @property
    def calls(self) -> list[Node]:
        return [node for node in self.nodes if node.module is not None]

    @functools.cached_property
    def sizes(self) -> Sizes:
        return largest(node.sizes for node in self.calls)

    @property
    def kind(self) -> frozenset[Any]:
        """The same for two batches under one loss, and different for a generator's loss and a critic's."""
        return frozenset((node.module, node.name, node.grad_enabled) for node in self.nodes)

    @property
    def unseen_has_16_bits(self) -> bool:
        return any(dtype in HALVES for node in self._unseen_graph for dtype in result_dtypes(node))

    @property
    def unseen_can_repeat(self) -> bool:
        """A fused or compiled function may overwrite what it has saved, and so go wrong in a second backward pass."""
        functions = filter(None, map(custom_function_of, self._unseen_graph))
        return all(function.__module__.startswith("autoprec.") for function in functions)

    def replay(self) -> torch.Tensor:
        """The loss, computed anew under the plan that is in force."""
        made: dict[Node, list[torch.Tensor]] = {}
        constants = functools.cache(self._fresh)

        def fetch(source: Source) -> torch.Tensor:
            if isinstance(source, Result):
                return made[source.node][source.position]
            return constants(source) if isinstance(source, Constant) else source

        # Inside a script's autocast block, the cache holds weights that were cast for the real pass.
        torch.clear_autocast_cache()
        try:
            for node in self.nodes:
                this_thread.replayed_line, inputs = node.place, list(map(fetch, node.sources))
                made[node] = [*inputs, *tensors_in(self._run(node, inputs), deep=True)]
            return fetch(self._loss)
        finally:
            this_thread.replayed_line = None
            torch.clear_autocast_cache()

    @functools.cached_property
    def _unseen_graph(self) -> list[Any]:
        return list(graph_nodes(self.unseen))

    def _fresh(self, constant: Constant) -> torch.Tensor:
        """A copy, since a node may write to it. No profile should take that for an operation of the loss."""
        tensor = constant.tensor
        with without_dispatch_modes(), outside_code():
            wide = tensor.dtype in HALVES and self._models.precision.is_reference
            return tensor.float() if wide else tensor.clone()

    def _run(self, node: Node, inputs: list[torch.Tensor]) -> Any:
        precision, remaining = self._models.precision, iter(inputs)
        dtype = DTYPES[precision.fast] if node.follows_run or precision.is_reference else node.autocast
        lowers = node.autocast is not None and dtype is not torch.float32
        with (
            outside_code() if node.as_written else contextlib.nullcontext(),
            torch.set_grad_enabled(node.grad_enabled and torch.is_grad_enabled()),
            torch.autocast(precision.device_type, dtype if lowers else None, lowers),
        ):
            return node.run(*map_tensors(lambda hole: next(remaining), node.arguments, deep=True))
