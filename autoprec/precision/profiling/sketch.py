"""Comparing two sets of gradients while holding only one of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from autoprec.backends.shards import gathered, local, unwatched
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


class Sketches:
    """The `sketch` of one pass. A gradient that there is no room for is folded as it arrives, and freed."""

    def __init__(self, parameters: Sequence[torch.Tensor], device: torch.device) -> None:
        self._parameters, self._device = parameters, device
        # Gets each weight with its gradient.
        self.listener: Callable[[torch.Tensor, torch.Tensor], None] = lambda weight, gradient: None
        # Whether anybody wants the result.
        self.are_wanted = True
        # By the index of a weight.
        self._early: dict[int, torch.Tensor] = {}

    @contextlib.contextmanager
    def taking(self, of_shards: bool, in_fp32: bool) -> Iterator[None]:
        """Surrounds the pass. That of a backend which shards gradients is left with none to reduce.

        An fp32 pass makes each gradient of a 16-bit weight in fp32 first. With all the others, that would be the peak.
        """
        with contextlib.ExitStack() as stack:
            for index, weight in enumerate(map(gathered, self._parameters)):
                if of_shards or (in_fp32 and weight.dtype in HALVES and weight.numel() >= LEAST_LARGE):
                    stack.enter_context(weight.register_post_accumulate_grad_hook(functools.partial(self._add, index)))
                # It has no loss scale, and a backend's weight has no other dtype for its gradient.
                if of_shards and in_fp32 and weight.dtype is torch.float16:
                    stack.callback(setattr, weight, "grad_dtype", weight.grad_dtype)
                    weight.grad_dtype = torch.float32
            yield

    def rows(self) -> torch.Tensor:
        """Call it once, while the weights still have the gradients that are left."""
        for weight in self._parameters:
            if weight.grad is not None:
                self.listener(weight, weight.grad)
        rows = sketch(self._parameters, self._device)
        for index, row in self._early.items():
            rows[index] += row.to(rows.device)
        return rows

    def missing(self) -> set[int]:
        """The indices of the weights that have had no gradient."""
        return {index for index, weight in enumerate(self._parameters) if weight.grad is None} - self._early.keys()

    def _add(self, index: int, weight: torch.Tensor) -> None:
        gradient, weight.grad = weight.grad, None
        if gradient is not None and self.are_wanted:
            with unwatched():
                self.listener(self._parameters[index], gradient)
                self._early[index] = self._early.get(index, 0) + _sketched(gradient)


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
