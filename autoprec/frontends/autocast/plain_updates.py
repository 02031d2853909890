"""`PlainUpdates`: fp32's update for the 16-bit weights of any optimizer that no run has taken."""

from __future__ import annotations

import functools
import gc
import weakref
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from autoprec._compat.torch_private import is_joining
from autoprec.core import registry
from autoprec.core.config import config_from_environment
from autoprec.core.journal import Journal
from autoprec.core.ranks import Ranks
from autoprec.weights import update
from autoprec.weights.optimizers import halves_in
from autoprec.weights.options import Options


class PlainUpdates:
    """Nothing is upcast here: outside autocast, the script's 16-bit inputs would not go with fp32 weights."""

    def __init__(self) -> None:
        # Why it cannot be served, or None, for each optimizer that has been found to hold 16-bit weights.
        self.unsupported_by: weakref.WeakKeyDictionary[Optimizer, str | None] = weakref.WeakKeyDictionary()

    def serve(self, optimizer: Optimizer) -> None:
        """Before each step, and before a state is loaded."""
        if optimizer in update.attached:
            update.attach(optimizer)
            return
        weights = [weight for weight in halves_in(optimizer) if weight.requires_grad]
        if not weights or self.unsupported_by.get(optimizer) or any(map(registry.is_left_alone, weights)):
            return
        # FSDP1 takes each tensor in a `state_dict` for a moment of its flat weight.
        is_flattened = any(hasattr(weight, "_fsdp_flattened") for weight in weights)
        self.unsupported_by[optimizer] = (
            "FSDP1 has flattened them" if is_flattened else update.why_unsupported(optimizer)
        )
        if self.unsupported_by[optimizer] is None:
            from_replicas = functools.partial(_from_replicas, weights[0])
            say = functools.partial(Journal(Ranks(weights[0].device).is_first, None).once, "storage")
            update.attach(optimizer, Options(config_from_environment().compile_update, from_replicas, say))

    def end(self) -> None:
        for optimizer in (one for one in list(self.unsupported_by) if one in update.attached):
            update.attached[optimizer].detach(optimizer)


def _from_replicas(weight: Any, value: Any) -> list[Any]:
    """Only under DDP is it known which ranks step together. This is asked a few times in a run."""
    found = gc.get_objects() if Ranks(weight.device).size > 1 else []
    for wrapper in (one for one in found if issubclass(type(one), nn.parallel.DistributedDataParallel)):
        if any(one is weight for one in wrapper.parameters()) and not is_joining(wrapper):
            is_everyone = dist.get_world_size(wrapper.process_group) == dist.get_world_size()
            return Ranks(weight.device, together=is_everyone).gather(value)
    return [value]
