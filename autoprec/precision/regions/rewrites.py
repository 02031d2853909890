"""Better forms of two calls that a module makes itself: fused attention, and the grouped products of experts."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any, cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autoprec._compat.torch_private import SDPA
from autoprec.backends.shards import shape_of
from autoprec.core.plan.policy import Policy
from autoprec.core.plan.remedies import REMEDIES
from autoprec.core.tensors import HALVES
from autoprec.precision.regions.fused_attention import attend_fused

_NAME = "scaled_dot_product_attention"
# torch's function, and the operator that transformers falls back to on older cards and under torch.compile.
_GROUPED = ("_grouped_mm", "grouped_mm_fallback")
# The grouped kernel wants rows of a multiple of 16 bytes.
_ALIGNMENT = 8


def calls_attention(module: nn.Module) -> bool:
    """Whether `module` is one of transformers' attention modules, or its code names the fused kernel."""
    return hasattr(module, "is_causal") or bool(_attending_functions(cast(type, type(module))))


def imports_attention(module: nn.Module) -> bool:
    """Whether its code has the kernel under a name of its own, which a patch of `torch.nn.functional` would miss."""
    return any(_NAME in function.__globals__ for function in _attending_functions(cast(type, type(module))))


@functools.lru_cache(maxsize=1024)
def _attending_functions(kind: type) -> list[types.FunctionType]:
    """Among the methods of `kind`, and the functions of their files that they name, those that call SDPA."""
    members = (member for base in kind.__mro__ if base is not nn.Module for member in vars(base).values())
    methods = [inspect.unwrap(member) for member in members if type(member) is types.FunctionType]
    methods = [method for method in methods if type(method) is types.FunctionType]
    named = (method.__globals__.get(name) for method in methods for name in method.__code__.co_names)
    functions = [*methods, *(one for one in named if type(one) is types.FunctionType)]
    return [function for function in functions if _NAME in function.__code__.co_names]


def holds_experts(module: nn.Module) -> bool:
    """Whether `module` has a stack of weight matrices, as a grouped product takes."""
    weights: list[Any] = [*module.parameters(recurse=False)]
    # PEFT adapts such a stack through a parametrization, which moves the weight away.
    weights += [getattr(item, "original", None) for item in getattr(module, "parametrizations", {}).values()]
    stacks = any(len(shape := shape_of(weight)) == 3 and min(shape) > 1 for weight in weights if weight is not None)
    return stacks and not hasattr(module, "kernel_size")


class Rewrites(TorchFunctionMode):
    """Active for one call of one module. Checkpointing calls the module again, and so enters this again."""

    def __init__(self, remedy: Policy | None) -> None:
        super().__init__()
        self._rewrite = REMEDIES[remedy].rewrite if remedy else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is SDPA:
            return self._attend(*args, **kwargs)
        if getattr(func, "__name__", "") in _GROUPED and len(args) >= 2:
            args = (*_as_under_autocast(args[0], args[1]), *args[2:])
        return func(*args, **kwargs)

    def _attend(self, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if self._rewrite is not None:
            query, key = self._rewrite(query, key)
        return attend_fused(SDPA, query, key, value, *args, **kwargs)


def _as_under_autocast(left: torch.Tensor, right: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """torch has no autocast rule for a grouped product, so with master weights it would run in fp32."""
    device = left.device.type
    floating = all(operand.dtype in (torch.float32, *HALVES) for operand in (left, right))
    if not (floating and torch.is_autocast_enabled(device)) or any(size % _ALIGNMENT for size in right.shape[-2:]):
        return left, right
    dtype = torch.get_autocast_dtype(device)
    return left.to(dtype), right.to(dtype)
