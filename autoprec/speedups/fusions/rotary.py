"""The rotary embedding in three kernels each way, with no negated or swapped copy of the queries and keys."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any

import torch
from torch import nn

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import applied, with_fast_path
from autoprec.core.own_errors import tolerated
from autoprec.core.wrapper import class_forward
from autoprec.speedups.fusions.probing import is_unpatched, undisturbed


def find(module: nn.Module) -> tuple[str, str] | None:
    """The file of one of transformers' attention modules, and the name there of the function that rotates."""
    config = getattr(module, "config", None)
    # In transformers 4, the settings are attributes of the config itself.
    settings = getattr(config, "rope_parameters", None) or getattr(config, "__dict__", {})
    rotates_all = hasattr(module, "is_causal") and settings.get("partial_rotary_factor", 1) == 1
    return _function_of(class_forward(module)) if rotates_all else None


def covered(module: nn.Module, form: Any) -> list[nn.Module]:
    return [module]


@functools.lru_cache(maxsize=256)
def _function_of(forward: Any) -> tuple[str, str] | None:
    forward = inspect.unwrap(forward)
    home = str(getattr(forward, "__module__", ""))
    # Only these are tried, as a call of any other could have effects.
    names = [name for name in forward.__code__.co_names if "rotary" in name] if home.startswith("transformers.") else []
    return next(((home, name) for name in names if _rotates_halves(vars(sys.modules[home]).get(name))), None)


def _rotates_halves(function: Any) -> bool:
    if not _is_stock(function):
        return False
    # Some take the positions too.
    with tolerated(), undisturbed(), contextlib.suppress(TypeError):
        generator = torch.Generator().manual_seed(0)
        query, key, cos, sin = torch.randn(4, 2, 3, 5, 8, generator=generator, device="cpu", dtype=torch.float32)
        found = getattr(function, "forward", function)(query, key, cos[:, 0], sin[:, 0])
        expected = _rotated(query, key, cos[:, :1], sin[:, :1], False)
        return all(torch.allclose(a, b, atol=1e-5) for a, b in zip(found, expected, strict=True))
    return False


def _is_stock(function: Any) -> bool:
    """For a kernel from the Hub, transformers makes the function a module and replaces its `forward`."""
    code = getattr(function, "forward", function)
    is_replaced = isinstance(function, nn.Module) and getattr(code, "__func__", None) is not type(function).forward
    return not is_replaced and is_unpatched(code, ("transformers.", "kernels."))


def run(region: Any, form: tuple[str, str], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    home, name = sys.modules[form[0]], form[1]
    if not _is_stock(stock := getattr(home, name)):
        return region.call_inner(*args, **kwargs)
    with patched(home, name, functools.partial(_rotate_both, stock)):
        return region.call_inner(*args, **kwargs)


def _rotate_both(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or any(type(one) is not torch.Tensor for one in args):
        return stock(*args, **kwargs)
    query, key, cos, sin = args
    is_whole = query.ndim == key.ndim == cos.ndim + 1 == 4 and query.shape[-1] == key.shape[-1] == cos.shape[-1]
    if not is_whole or cos.shape[-1] % 2 or cos.requires_grad or sin.requires_grad:
        return stock(*args)
    return applied(_Rotation, query, key, cos.unsqueeze(1), sin.unsqueeze(1), False)


def _rotated(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, transposed: bool) -> Any:
    (first, second), results = sin.chunk(2, -1), (query * cos, key * cos)
    for values, result in zip((query, key), results, strict=True):
        (left, right), (low, high) = values.chunk(2, -1), result.chunk(2, -1)
        low.addcmul_(right, second if transposed else first, value=1 if transposed else -1)
        high.addcmul_(left, first if transposed else second, value=-1 if transposed else 1)
    return results


@with_fast_path
class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, cos: torch.Tensor, sin: torch.Tensor, transposed: bool) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.transposed, results = transposed, _rotated(query, key, cos, sin, transposed)
        ctx.mark_non_differentiable(
            *(one for one, needed in zip(results, ctx.needs_input_grad, strict=False) if not needed)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        rotate: Any = _Rotation.apply if torch.is_grad_enabled() else _rotated
        return *rotate(*gradients, *ctx.saved_tensors, not ctx.transposed), None, None, None
