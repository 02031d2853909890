"""Agreement between the processes of a run."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from autoprec.core.tensors import to_host

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order, so branch only on what these return."""

    device: torch.device
    # False for a decision that this process makes alone.
    together: bool = True

    @property
    def size(self) -> int:
        return dist.get_world_size() if self.together and dist.is_available() and dist.is_initialized() else 1

    @property
    def is_first(self) -> bool:
        return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        _linger_at_exit()
        # NCCL sends objects through the current device. A script that never set it has every rank on the first.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            dist.all_gather_object(values, value)
        return values

    def mean(self, values: Sequence[torch.Tensor]) -> list[float]:
        """The mean over ranks of each one-element tensor, in one host sync. A NaN on any rank shows."""
        if self.size == 1:
            return to_host(values)
        stacked = torch.stack([v.detach().reshape(()).to(self.device, torch.float32) for v in values])
        self.reduce(stacked)
        return (stacked / self.size).tolist()

    def largest(self, values: Sequence[float]) -> list[float]:
        """Of each of the host's `values` over all ranks. Unlike a `gather`, this does not grow with their number."""
        if self.size == 1:
            return list(values)
        stacked = torch.tensor(values, dtype=torch.float32, device=self.device)
        self.reduce(stacked, "MAX")
        return stacked.tolist()

    def average(self, tensor: torch.Tensor) -> None:
        self.reduce(tensor.div_(self.size))

    def reduce(self, tensor: torch.Tensor, operation: Literal["SUM", "MAX"] = "SUM") -> None:
        """In place."""
        _linger_at_exit()
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))


@functools.cache
def _linger_at_exit() -> None:
    """gloo's threads free a collective's tensors after the call has returned, and need the GIL for that.

    One that is still waiting for it when Python shuts down aborts the process. torch has no way to wait for them,
    short of ending a group that the script or its DDP model may still hold.
    """
    atexit.register(time.sleep, 0.25)
