"""Telling a run's backend from its models and the wrappers around them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autoprec.backends.base import Backend
from autoprec.backends.ddp import Ddp
from autoprec.backends.deepspeed import DeepSpeed, partitioned_among
from autoprec.backends.fsdp2 import Fsdp2, is_fully_sharded
from autoprec.core.trees import is_engine, unwrap


class Wrappers:
    """Those of a run's models that a backend has to know of."""

    def __init__(self) -> None:
        self._ddp: dict[DistributedDataParallel, list[torch.dtype]] = {}
        # The latest around each model.
        self._engines: dict[nn.Module, nn.Module] = {}

    def add(self, model: nn.Module) -> None:
        for wrapper in (model, getattr(model, "_orig_mod", None)):
            if isinstance(wrapper, DistributedDataParallel):
                self._ddp.setdefault(wrapper, [])
            elif wrapper is not None and is_engine(wrapper):
                self._engines[unwrap(wrapper)] = wrapper

    def backend(self, models: Iterable[nn.Module]) -> Backend:
        models = list(models)
        if (partitioned := partitioned_among(models)) or self._engines:
            return DeepSpeed(list(self._engines.values()), partitioned)
        if not (sharded := list(filter(is_fully_sharded, models))):
            return Ddp(self._ddp) if self._ddp else Backend()
        return _DdpBesideFsdp2(self._ddp, sharded) if self._ddp else Fsdp2(sharded)


def backend_of(modules: Iterable[nn.Module]) -> Backend:
    """For modules by themselves, whatever run they are part of. DDP wraps from outside, so it is not seen."""
    return Wrappers().backend(modules)


class _DdpBesideFsdp2(Ddp, Fsdp2):
    """As for a student under DDP with a sharded teacher."""

    def __init__(self, wrappers: dict[DistributedDataParallel, list[torch.dtype]], roots: list[nn.Module]) -> None:
        self._wrappers, self._roots = wrappers, roots
