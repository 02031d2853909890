"""Telling which model a module belongs to, and which method of that model has called it.

A script holds an auxiliary model in a variable of its own, and calls whatever part it likes. Nothing but the garbage
collector and the stack can lead from that part to the whole, so both are read here, once for each such model.
"""

from __future__ import annotations

import gc
import inspect
import types
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from autoprec.core.tensors import floats
from autoprec.core.trees import running_modules, unwrap


def whole_model(module: nn.Module, known: Collection[nn.Module]) -> nn.Module:
    """The largest model that has all the weights of `module`, and none of the `known` models inside it.

    `vae.encode(x)` calls only parts of the VAE, and a style loss may loop over a slice of a network's layers.
    A module does not know its parents, so only the collector's objects lead to them. Those that `gc.freeze()` has
    hidden are found through the methods that are running.
    """
    parents: dict[int, list[nn.Module]] = {}
    for other in (*gc.get_objects(), *(part for one, _ in running_modules() for part in one.modules())):
        if issubclass(type(other), nn.Module):
            for child in vars(other).get("_modules", {}).values():
                parents.setdefault(id(child), []).append(other)
    needed, best, size = set(module.parameters()), module, (0, 0)
    pending, seen = [next(one for one in module.modules() if one._parameters)], set[int]()
    while pending:
        candidate = pending.pop()
        members = list(candidate.modules())
        if id(candidate) in seen or any(one in known for one in members):
            continue
        seen.add(id(candidate))
        pending += parents.get(id(candidate), [])
        weights = set(candidate.parameters())
        if needed <= weights and (len(weights), len(members)) > size:
            best, size = candidate, (len(weights), len(members))
    return unwrap(best)


def are_optimized(weights: Collection[torch.Tensor]) -> bool:
    """Whether any optimizer in the process holds one of `weights`."""
    optimizers = (one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer))
    groups = (group for one in optimizers for group in vars(one).get("param_groups", ()))
    return not set(weights).isdisjoint(weight for group in groups for weight in group["params"])


def running_method(owners: Collection[nn.Module]) -> tuple[nn.Module, types.FrameType] | None:
    """The outermost method of one of the `owners` that this thread is in, if it was given a tensor.

    Only the stack can tell: no hook sees a method other than `forward`.
    """
    kinds, found, frame = {type(owner) for owner in owners}, None, inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        # Generation is too long to repeat. Each of its calls of the model is guarded instead.
        usable = code.co_argcount and code.co_name != "generate" and not hasattr(nn.Module, code.co_name)
        if code.co_argcount and any(inspect.isfunction(getattr(kind, code.co_name, None)) for kind in kinds):
            if code.co_name == "generate":
                return None
            owner = frame.f_locals.get(code.co_varnames[0]) if usable else None
            if any(owner is one for one in owners) and next(floats(arguments_of(frame)), None) is not None:
                found = owner, frame
        frame = frame.f_back
    return found  # type: ignore[return-value]


def arguments_of(frame: types.FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a method that is running, with the values that they have by now."""
    names, star, keywords, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount
    args = (*(values.get(name) for name in names[1:count]), *values.get(star or "", ()))
    return args, {**{name: values.get(name) for name in names[count:]}, **values.get(keywords or "", {})}


def is_running(frame: types.FrameType) -> bool:
    """Whether this thread is inside `frame`."""
    current = inspect.currentframe()
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None
