"""What autoprec cannot manage runs as it is written, and one line says so."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from autoprec._compat.features import Feature, lacking
from autoprec._compat.torch_private import gradient_hooks, is_joining
from autoprec.backends.deepspeed import not_covered_in
from autoprec.backends.shards import can_replace
from autoprec.core.journal import logger
from autoprec.core.ranks import Ranks
from autoprec.core.references import references
from autoprec.core.tensors import HALVES
from autoprec.weights.optimizers import updates_shards

T = TypeVar("T", bound=type)

# They cast, scale or replicate by themselves.
_FOREIGN_WRAPPERS = {
    "FullyShardedDataParallel": "FSDP1",
    "PipelineModule": "DeepSpeed's pipeline",
    "MOELayer": "DeepSpeed's mixture of experts",
}
STEPS_IN_BACKWARD = "its optimizer steps during the backward pass, before an overflow can be seen"
JOINS = "under DDP's join(), the ranks cannot check their steps together"
LAZY = "its model has lazy modules, whose weights do not exist yet. Run one forward pass through it first"


def foreign(name: str) -> str:
    return f"{name} does its own casting, scaling or stepping. One device, device_map, DDP, FSDP2 and ZeRO work"


def why_not_under_deepspeed(settings: Mapping[str, Any]) -> str | None:
    return foreign(part) if (part := not_covered_in(settings)) else lacking(Feature.DEEPSPEED)


def tell(reason: str) -> None:
    if Ranks(torch.device("cpu")).is_first:
        logger.warning(f"autoprec: this run trains as it is written, without autoprec: {reason}.")


def why_unsupported(
    model: nn.Module, optimizers: Sequence[Any] = (), expects_plain_optimizer: bool = False
) -> str | None:
    """Why `model` cannot be managed, if it cannot. `optimizers` are those that are known to hold it."""
    if reason := lacking(Feature.CORE) or (lacking(Feature.DDP) if Ranks(torch.device("cpu")).size > 1 else None):
        return reason
    parts, weights = list(model.modules()), list(model.parameters())
    if any(isinstance(part, nn.DataParallel) and len(part.device_ids) > 1 for part in parts):
        return "the replicas of nn.DataParallel cannot carry a plan. Use one GPU, or DDP through torchrun"
    for cls in {cls for part in parts for cls in type(part).__mro__}:
        if cls.__name__ in _FOREIGN_WRAPPERS:
            return foreign(_FOREIGN_WRAPPERS[cls.__name__])
    if any(map(nn.parameter.is_lazy, weights)):
        return LAZY
    if any(map(_steps_in_backward, weights)):
        return STEPS_IN_BACKWARD
    sharded = {weight.dtype for weight in weights if weight.requires_grad and not can_replace(weight)}
    is_served = all(map(updates_shards, optimizers)) if optimizers else expects_plain_optimizer
    may_stay = torch.float16 not in sharded and is_served
    if not (sharded.isdisjoint(HALVES) or may_stay):
        return "its weights were 16-bit when FSDP sharded them, and cannot be upcast. Convert them to fp32 first"
    return JOINS if any(map(is_joining, parts)) else None


class _Unannounced:
    def __init_subclass__(cls, /, **keywords: Any) -> None:
        if _Unannounced not in cls.__bases__:
            super().__init_subclass__(**keywords)


def subclass(name: str, *bases: type, module: str) -> Any:
    """A class of which no base's `__init_subclass__` hears. That may need keywords, or keep a registry."""
    return type(name, (_Unannounced, *bases), {"__module__": module})


def while_managed(cls: T) -> T:
    """Once an instance has an `_unsupported`, each method of `cls` gives way to the one that it overrides."""

    def optional(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            stock = getattr(super(cls, self), name, None) if self._unsupported is not None else None
            return stock(*args, **kwargs) if stock else method(self, *args, **kwargs)

        return call

    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("__"):
            setattr(cls, name, optional(name, method))
    return cls


def _steps_in_backward(weight: torch.Tensor) -> bool:
    """Whether a hook on `weight` that names a method `step` can get at an optimizer, or torch has put one on it."""
    hooks = gradient_hooks(weight)[1].values()
    nearest = [one for one in hooks if "step" in getattr(getattr(_function(one), "__code__", None), "co_names", ())]
    for _ in range(4 if nearest else 0):
        # A script has an optimizer for each weight.
        nearest = [next(iter(one.values()), None) if type(one) is dict else one for one in nearest] + [
            further for one in nearest for further in references(one)
        ]
        if any(hasattr(type(one), "zero_grad") and hasattr(type(one), "step") for one in nearest):
            return True
    return hasattr(weight, "_in_backward_optimizers")


def _function(hook: Any) -> Any:
    return getattr(hook, "func", hook)
