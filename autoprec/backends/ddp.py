"""The backend for `DistributedDataParallel`."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import is_joining, rebuild_reducer
from autoprec.backends.base import Backend
from autoprec.core.ranks import Ranks


class Ddp(Backend):
    replicates = accumulates_in_weight_dtype = True

    def __init__(self, wrappers: dict[DistributedDataParallel, list[torch.dtype]]) -> None:
        # Each with the dtypes that its reducer is known to be made for.
        self._wrappers = wrappers

    @property
    def averages_this_pass(self) -> bool:
        return any(wrapper.require_backward_grad_sync for wrapper in self._wrappers)

    @property
    def ranks_may_differ(self) -> bool:
        return not self.averages_this_pass

    @property
    def unsupported(self) -> str | None:
        if not any(map(is_joining, self._wrappers)):
            return None
        return (
            "DDP's join() is not supported: all ranks check each step together, and one that has run out of "
            "batches would not come. Give every rank the same number of steps, as DistributedSampler does."
        )

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """DDP neither averages gradients nor broadcasts buffers."""
        with contextlib.ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(wrapper.no_sync())
                stack.enter_context(patched(wrapper, "require_forward_param_sync", False))
            stack.enter_context(super().replaying())
            yield

    def average(self, ranks: Ranks) -> None:
        for wrapper in self._wrappers:
            weights = [weight for weight in wrapper.parameters() if weight.requires_grad]
            own = {index for index, weight in enumerate(weights) if weight.grad is not None}
            used = set().union(*ranks.gather(own))
            if wrapper.find_unused_parameters and not wrapper.static_graph:
                # DDP remembers which weights a pass has used until it next averages, and then wants their gradients.
                with torch.enable_grad():
                    zero = torch.stack([weight.sum().to(ranks.device, torch.float32) for weight in weights]).sum() * 0
                wrapper.reducer.prepare_for_backward([zero])
                zero.backward()
                for index in set(range(len(weights))) - used:
                    weights[index].grad = None
                continue
            for weight in (weights[index] for index in sorted(used)):
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                ranks.average(weight.grad)

    def after_failed_pass(self, is_real: bool) -> None:
        super().after_failed_pass(is_real)
        for wrapper in self._wrappers if is_real else ():
            # That pass has had its broadcast of buffers. The other ranks do not expect another.
            wrapper.require_forward_param_sync = False

    def after_upcasting(self, upcast: Container[torch.Tensor]) -> None:
        """A weight whose dtype changes loses DDP's hook, without a word, and ranks would no longer share gradients."""
        for wrapper, known in self._wrappers.items():
            dtypes = [weight.dtype for weight in wrapper.parameters()]
            if dtypes != known and any(weight in upcast for weight in wrapper.parameters()):
                rebuild_reducer(wrapper)
            known[:] = dtypes


def has_collectives(module: nn.Module) -> bool:
    """Whether all ranks must make a call of `module` that trains. They may make different numbers of any other."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_distributed and any(isinstance(m, DistributedDataParallel | nn.SyncBatchNorm) for m in module.modules())
