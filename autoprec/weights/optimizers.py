"""What is known of each optimizer, and running one's own arithmetic on fp32 stand-ins for its weights."""

from __future__ import annotations

import collections
import dataclasses
import gc
import inspect
import logging
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoprec.backends.shards import can_replace
from autoprec.core.tensors import HALVES

# The keys of a state that stock keeps in the weight's dtype. The squares are never negative, and change slowly.
MOMENTS = frozenset({"exp_avg", "momentum_buffer"})
SQUARES = frozenset(
    {"exp_avg_sq", "max_exp_avg_sq", "square_avg", "acc_delta", "exp_inf", "sum", "row_var", "col_var", "variance"}
)
# bitsandbytes scales its state in blocks of this many elements.
BLOCK = 256
# Its keys, and the elements that one of their values stands for.
QUANTIZED = {"state1": 1, "state2": 1, "absmax1": BLOCK, "absmax2": BLOCK}
_TWIN = "_autoprec_twin"


@dataclasses.dataclass(frozen=True)
class Family:
    # Whether its update of one tensor depends on no other, and on nothing outside `state` and the group.
    separable: bool = True
    # Whether the same holds for each element, so that a large tensor can be updated in slices.
    elementwise: bool = True
    # The format of its moments: "bf16", "fp32", or bitsandbytes' "own".
    state: str = "bf16"
    # What its state usually takes for each weight.
    state_bytes: int = 4
    # Whether it is torch's Adam or AdamW.
    is_adam: bool = False


UNKNOWN = Family(separable=False, elementwise=False, state="fp32", state_bytes=8)
_FAMILIES = {
    **{("torch", name): Family(is_adam=True) for name in ("Adam", "AdamW")},
    **{("torch", name): Family() for name in ("Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "SparseAdam")},
    **{("torch", name): Family(state_bytes=2) for name in ("Adagrad", "SGD")},
    ("torch", "Muon"): Family(elementwise=False, state_bytes=2),
    ("torch", "Adafactor"): Family(elementwise=False, state_bytes=0),
    ("transformers", "Adafactor"): Family(elementwise=False, state="fp32", state_bytes=0),
    **{("bitsandbytes", f"Optimizer{count}State"): Family(state="own", state_bytes=count) for count in (1, 2)},
}


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside accelerate's wrappers."""
    while hasattr(optimizer, "gradient_state"):
        optimizer = optimizer.optimizer
    return optimizer


def weights_in(optimizer: Any) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def halves_in(optimizer: Any) -> dict[torch.Tensor, tuple[int, int]]:
    """Each 16-bit weight, with its group's place and its own. A quantized tensor of a class of its own is none."""
    return {
        weight: (number, index)
        for number, group in enumerate(optimizer.param_groups)
        for index, weight in enumerate(group["params"])
        if weight.dtype in HALVES and (type(weight.data) is torch.Tensor or not can_replace(weight))
    }


def is_cast(key: str, value: Any) -> bool:
    """Whether torch gives this part of a state the weight's dtype as it loads."""
    return key != "step" and torch.is_tensor(value) and value.is_floating_point()


def family_of(optimizer: Any) -> Family:
    """A subclass that has methods of its own is unknown."""
    # Centred RMSprop subtracts one moment from another, and in bf16 the difference can be negative.
    if any(group.get("centered") for group in optimizer.param_groups):
        return UNKNOWN
    for cls in type(optimizer).__mro__:
        if family := _FAMILIES.get((cls.__module__.partition(".")[0], cls.__name__)):
            # LAMB and LARS go by the norm of a tensor's update.
            limits_norm = family.state == "own" and optimizer.args.max_unorm > 0
            return dataclasses.replace(family, elementwise=False) if limits_norm else family
        # torch puts the inherited `step` on each class that it instantiates, inside a wrapper for hooks.
        own = (inspect.unwrap(member) for member in vars(cls).values() if inspect.isfunction(member))
        if any(one.__name__ != "__init__" and one is not _inherited(cls, one.__name__) for one in own):
            break
    return UNKNOWN


def updates_shards(optimizer: Any) -> bool:
    """Whether each rank can run it on its own part of a weight."""
    family = family_of(optimizer)
    return family.elementwise and family.state != "own"


def takes_stand_ins(optimizer: Any) -> bool:
    """Whether it reaches its weights only in torch's `step`, and only through its groups."""
    is_hooked = getattr(type(optimizer).step, "hooked", False) and hasattr(optimizer, "_optimizer_step_pre_hooks")
    # A schedule-free optimizer also changes the weights in its `eval`.
    if not is_hooked or hasattr(optimizer, "eval") or any(one.get("differentiable") for one in optimizer.param_groups):
        return False
    if family_of(optimizer).separable:
        return True
    ids, places = set(map(id, weights_in(optimizer))), (vars(optimizer), *optimizer.param_groups)
    held = [value for place in places for key, value in place.items() if key not in ("param_groups", "params", "state")]
    held += [inspect.unwrap(one) for cls in type(optimizer).__mro__ for one in vars(cls).values() if _is_users(one)]
    for _ in range(5):
        if any(isinstance(one, Optimizer | nn.Module) or (one if type(one) is int else id(one)) in ids for one in held):
            return False
        # A scheduler puts a `step` on the optimizer, which leads back to it.
        held = [item for one in held for item in _reached_from(one) if item is not optimizer]
    return True


def _reached_from(value: Any) -> Iterable[Any]:
    """What a container or an object holds, or what a function's code names outside itself."""
    if isinstance(value, dict | list | tuple | set):
        return (*value, *value.values()) if isinstance(value, dict) else value
    if _is_users(value):
        codes = [value.__code__, *filter(inspect.iscode, value.__code__.co_consts)]
        cells = gc.get_referents(*value.__closure__ or ())
        return [*cells, *(value.__globals__.get(name) for code in codes for name in code.co_names)]
    is_plain = not isinstance(value, type | types.ModuleType | types.FunctionType | torch.Tensor | logging.Logger)
    return getattr(value, "__dict__", {}).values() if is_plain else ()


def _is_users(value: Any) -> bool:
    return inspect.isfunction(value) and not str(value.__module__).startswith(("torch.", "autoprec."))


def begin_quantized_state(optimizer: Any, weight: torch.Tensor, position: tuple[int, int]) -> Mapping[str, Any]:
    """Have bitsandbytes make the whole state of `weight`, which may be paged. Returns the weight's own settings."""
    if not optimizer.initialized:
        optimizer.check_overrides()
        optimizer.to_gpu()
        optimizer.initialized = True
    if "state1" not in optimizer.state[weight]:
        optimizer.init_state(optimizer.param_groups[position[0]], weight, *position)
    return {**optimizer.mng.index2config.get(position, {}), **optimizer.mng.pid2config.get(id(weight), {})}


def twin_of(optimizer: Optimizer, groups: Sequence[Mapping[str, Any]], states: Mapping[Any, Any]) -> Any:
    """An optimizer of the same class and settings, with other weights and without the hooks."""
    twin: Any = object.__new__(type(optimizer))
    vars(twin).update(
        vars(optimizer),
        param_groups=groups,
        state=collections.defaultdict(dict, states),
        _optimizer_step_pre_hooks={},
        _optimizer_step_post_hooks={},
        **{_TWIN: True},
    )
    # A scheduler's wrapper, which would step the original.
    vars(twin).pop("step", None)
    return twin


def is_twin(optimizer: Optimizer) -> bool:
    """A subclass that calls its base's `step` runs the global hooks again, with the twin."""
    return _TWIN in vars(optimizer)


def step_on(
    optimizer: Optimizer,
    group: Mapping[str, Any],
    states: Mapping[torch.Tensor, dict[str, Any]],
    settings: Mapping[int, Mapping[str, Any]],
) -> None:
    """Update the keys of `states` as members of `group`. No hook runs, and the separable `optimizer` stays as it is.

    `settings` has what `begin_quantized_state` gave, by the id of each stand-in.
    """
    twin = twin_of(optimizer, [{**group, "params": list(states)}], states)
    twin.mng = types.SimpleNamespace(index2config={}, pid2config=settings)
    step: Any = type(optimizer).step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    step(twin)


def _inherited(cls: type, name: str) -> Any:
    member = next((getattr(base, name) for base in cls.__mro__[1:] if hasattr(base, name)), None)
    return inspect.unwrap(member) if member else None
