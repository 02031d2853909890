"""Comparing two sets of gradients while holding only one of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from autoprec.backends.shards import can_replace, local
from autoprec.core.tensors import HALVES
from autoprec.weights.formats import LEAST_LARGE

# Prime, so that a bucket never lines up with a column of a weight matrix.
_BUCKETS = 1021
_FEWEST_ROWS = 32


@torch.no_grad()
def sketch(parameters: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Each gradient folded into a row of buckets under fixed random signs.

    The fold is linear and keeps squared norms in expectation, so the distance between two sketches is
    that between the gradients, to about 2% of itself. A non-finite gradient gives a non-finite sketch.
    """
    rows = torch.zeros(len(parameters), _BUCKETS, dtype=torch.float32, device=device)
    for row, weight in zip(rows, parameters, strict=True):
        if weight.grad is not None:
            row.copy_(_sketched(weight.grad))
    return rows


class EarlySketch:
    """Folds the gradient of each large 16-bit weight as it arrives, and frees it.

    An fp32 pass makes each one in fp32 first. On top of all the others, that would be the run's peak.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], listener: Callable[[torch.Tensor], None]) -> None:
        """`listener` gets each such weight while it has its gradient."""
        self._parameters, self._listener = parameters, listener
        # By the index of a weight.
        self.rows: dict[int, torch.Tensor] = {}

    @contextlib.contextmanager
    def sketching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for index, weight in enumerate(self._parameters):
                if weight.dtype in HALVES and weight.numel() >= LEAST_LARGE and can_replace(weight):
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(functools.partial(self._add, index)))
            yield

    def added_to(self, rows: torch.Tensor) -> torch.Tensor:
        """`rows` is the `sketch` of the gradients that are left."""
        for index, row in self.rows.items():
            rows[index] += row.to(rows.device)
        return rows

    def _add(self, index: int, weight: torch.Tensor) -> None:
        if weight.grad is not None:
            self._listener(weight)
            self.rows[index], weight.grad = self.rows.get(index, 0) + _sketched(weight.grad), None


@torch.no_grad()
def _sketched(gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient.to_dense() if gradient.is_sparse else local(gradient)
    flat = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).reshape(-1)
    count, rest = divmod(flat.numel(), _BUCKETS)
    signs, table = _signs(count, flat.device), flat[: count * _BUCKETS].view(count, _BUCKETS)
    # A 16-bit gradient is upcast a part at a time.
    step = max(count, 1) if flat.dtype is torch.float32 else max(count // 16, _FEWEST_ROWS)
    parts = zip(signs.split(step), table.split(step), strict=True)
    folded = functools.reduce(torch.add, (some @ part.float() for some, part in parts))
    folded[:rest] += flat[count * _BUCKETS :]
    return folded


def distance(found: torch.Tensor, expected: torch.Tensor) -> list[torch.Tensor]:
    """The squared norms of `found - expected` and of `expected`, in a common unit that keeps them within fp32."""
    unit = expected.abs().max().clamp(min=1e-30) if expected.numel() else 1.0
    return [(values / unit).square().sum() for values in (found - expected, expected)]


def row_distances(found: torch.Tensor, expected: torch.Tensor) -> list[list[float]]:
    """The same for each tensor. They may lie further apart than fp32's range, so this is done on the host."""
    found, expected = found.cpu().double(), expected.cpu().double()
    return torch.stack([values.square().sum(1) for values in (found - expected, expected)], 1).tolist()


@functools.lru_cache(maxsize=32)
def _signs(count: int, device: torch.device) -> torch.Tensor:
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (bits * 2 - 1).to(device, torch.float32)
