"""A rough measure of how much a relative error in each tensor moves the model's outputs.

Where fp16 is too narrow for everything, this tells which values may lose their precision: those that are added
to something far larger.
"""

from __future__ import annotations

import dataclasses
import math

import torch
from torch.utils.weak import WeakIdKeyDictionary

from autoprec.core.tensors import floats
from autoprec.tools.inspection.unrounded import Operation

_SAMPLE = 2048
# A prime, so that the sample does not fall on a few channels.
_SAMPLE_STRIDE = 1_000_003
# A later layer may pick a small term out of a sum again, so a term counts in full until it is this much smaller.
_NEGLIGIBLE = 100


@dataclasses.dataclass(eq=False)
class Node:
    """The values in one storage, and those that they were computed from, each with the share that it passes on."""

    sources: list[tuple[Node, float]] = dataclasses.field(default_factory=list)
    share: float = 0.0

    @property
    def influence(self) -> float:
        """From 0 to 1. It is known once the pass has ended."""
        return min(1.0, _NEGLIGIBLE * self.share)


class Influence:
    def __init__(self) -> None:
        self._nodes = WeakIdKeyDictionary()
        self._computed: list[Node] = []
        self._next = Node()

    def of(self, tensor: torch.Tensor) -> Node:
        return self._nodes.setdefault(tensor.untyped_storage(), Node())

    def before(self, operation: Operation) -> None:
        operands = list(floats(operation.arguments))
        sizes = list(map(typical, operands)) if operation.name == "add" else []
        shares = [size / max(sizes) for size in sizes] if sizes and all(sizes) else [1.0] * len(operands)
        self._next = Node(list(zip(map(self.of, operands), shares, strict=True)))

    def after(self, result: torch.Tensor) -> None:
        self._nodes[result.untyped_storage()] = self._next
        self._computed.append(self._next)

    def returned(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self.of(tensor).share = 1.0
        while self._computed:
            node = self._computed.pop()
            for source, share in node.sources:
                source.share = max(source.share, node.share * share)
            node.sources = []


def typical(values: torch.Tensor) -> float:
    """The upper quartile of the nonzero magnitudes in a sample, which a few outliers do not move. 0 if none."""
    places = torch.arange(min(values.numel(), _SAMPLE), device=values.device) * _SAMPLE_STRIDE % values.numel()
    sample = values.take(places).abs()
    sample = sample[sample > 0]
    return float(sample.kthvalue(math.ceil(0.75 * len(sample))).values) if len(sample) else 0.0
