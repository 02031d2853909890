"""The optimizers that may be shown a few weights at a time, and running one's arithmetic on stand-ins for them."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

# The keys of a state that hold a value for each element, in bf16. Those that are never negative decay slowly.
MOMENTS = frozenset({"exp_avg", "momentum_buffer"})
SQUARES = frozenset({"exp_avg_sq", "max_exp_avg_sq", "square_avg"})
# bitsandbytes scales its state in blocks of this many elements.
BLOCK = 256
# Its keys, and the elements that one of their values stands for.
QUANTIZED = {"state1": 1, "state2": 1, "absmax1": BLOCK, "absmax2": BLOCK}


@dataclasses.dataclass(frozen=True)
class Family:
    """An optimizer whose update of one tensor depends on no other, and on nothing outside `state` and the group."""

    # Whether the same holds for each element, so that a large tensor can be updated in slices.
    elementwise: bool
    quantized: bool = False
    # Whether its update goes by a first moment over the root of a second, as Adam's does.
    has_ratio: bool = False
    # Whether it is torch's Adam or AdamW.
    is_adam: bool = False


_FAMILIES = {
    **{("torch", name): Family(True, has_ratio=True, is_adam=True) for name in ("Adam", "AdamW")},
    ("torch", "NAdam"): Family(True, has_ratio=True),
    **{("torch", name): Family(True) for name in ("RAdam", "RMSprop", "SGD")},
    **{key: Family(False) for key in (("torch", "Muon"), ("torch", "Adafactor"), ("transformers", "Adafactor"))},
    **{("bitsandbytes", name): Family(True, quantized=True) for name in ("Optimizer1State", "Optimizer2State")},
}


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside accelerate's wrappers."""
    while hasattr(optimizer, "gradient_state"):
        optimizer = optimizer.optimizer
    return optimizer


def family_of(optimizer: Any) -> Family | None:
    """None for any other, and for a subclass that has methods of its own."""
    # Centred RMSprop subtracts one moment from another, and in bf16 the difference can be negative.
    if any(group.get("differentiable") or group.get("centered") for group in optimizer.param_groups):
        return None
    for cls in type(optimizer).__mro__:
        if family := _FAMILIES.get((cls.__module__.partition(".")[0], cls.__name__)):
            # LAMB and LARS go by the norm of a tensor's update.
            return dataclasses.replace(family, elementwise=False) if _limits_norm(optimizer, family) else family
        # torch puts the inherited `step` on each class that it instantiates, inside a wrapper for hooks.
        own = (inspect.unwrap(member) for member in vars(cls).values() if inspect.isfunction(member))
        if any(one.__name__ != "__init__" and one is not _inherited(cls, one.__name__) for one in own):
            return None
    return None


def updates_shards(optimizer: Any) -> bool:
    """Whether each rank can run it on its own part of a weight."""
    family = family_of(optimizer)
    return family is not None and family.elementwise and not family.quantized


def begin_state(optimizer: Any, weight: torch.Tensor, position: tuple[int, int]) -> Mapping[str, Any]:
    """Have bitsandbytes make the whole state of `weight`, which may be paged. Returns the weight's own settings."""
    if not optimizer.initialized:
        optimizer.check_overrides()
        optimizer.to_gpu()
        optimizer.initialized = True
    if "state1" not in optimizer.state[weight]:
        optimizer.init_state(optimizer.param_groups[position[0]], weight, *position)
    return {**optimizer.mng.index2config.get(position, {}), **optimizer.mng.pid2config.get(id(weight), {})}


def step_on(
    optimizer: Optimizer,
    group: Mapping[str, Any],
    states: Mapping[torch.Tensor, dict[str, Any]],
    settings: Mapping[int, Mapping[str, Any]],
) -> None:
    """Update the keys of `states` as members of `group`. No hook runs, and `optimizer` stays as it is.

    `settings` has what `begin_state` gave, by the id of each stand-in.
    """
    twin: Any = object.__new__(type(optimizer))
    vars(twin).update(
        vars(optimizer),
        param_groups=[{**group, "params": list(states)}],
        state=collections.defaultdict(dict, states),
        mng=types.SimpleNamespace(index2config={}, pid2config=settings),
    )
    step: Any = type(optimizer).step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    step(twin)


def _inherited(cls: type, name: str) -> Any:
    member = next((getattr(base, name) for base in cls.__mro__[1:] if hasattr(base, name)), None)
    return inspect.unwrap(member) if member else None


def _limits_norm(optimizer: Any, family: Family) -> bool:
    return family.quantized and optimizer.args.max_unorm > 0
