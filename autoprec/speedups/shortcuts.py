"""Shortcuts: the speed-ups that are about a whole stack of layers, and each module's part in them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from autoprec.core.plan.fusions import COMPILED, PADDING, UNLABELLED
from autoprec.speedups import compiling, skipping

Parts = tuple[str, ...]
"""For a model, the kinds of skipping, and whether it is causal. For its backbone and its layers, some of the words
below, and `COMPILED`."""

_BACKBONE, _SKIPS, _FIRST, _LAST = "backbone", "skips", "first", "last"


def parts_in(model: nn.Module, kinds: Collection[str]) -> dict[nn.Module, Parts]:
    parts: dict[nn.Module, Parts] = {}
    if skips := tuple(kind for kind in (PADDING, UNLABELLED) if kind in kinds):
        inner, stack = skipping_in(model)
        skips += (skipping.CAUSAL,) * bool(stack and skipping.is_causal(inner, stack))
        parts |= dict.fromkeys(stack, (_SKIPS,)) | ({inner.base_model: (_BACKBONE,), inner: skips} if stack else {})
        for layer, place in zip(stack[:1] + stack[-1:], (_FIRST, _LAST), strict=False):
            parts[layer] += (place,)
    for layer in compiling.repeated_layers(model) if COMPILED in kinds else ():
        parts[layer] = (*parts.get(layer, ()), COMPILED)
    return parts


def skipping_in(model: nn.Module) -> tuple[Any, list[nn.Module]]:
    """transformers' model inside `model`, and the layers that could skip tokens."""
    inner = next((one for one in model.modules() if hasattr(type(one), "main_input_name")), model)
    return inner, skipping.stack_of(inner)


def call(module: nn.Module, parts: Parts, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`run` computes the module under the plan."""
    if _BACKBONE in parts:
        return skipping.call_backbone(run, args, kwargs)
    if COMPILED in parts:
        run = functools.partial(compiling.call_layer, module, run)
    if _SKIPS in parts:
        return skipping.call_layer(_FIRST in parts, _LAST in parts, run, args, kwargs)
    return run(*args, **kwargs) if COMPILED in parts else skipping.call_model(module, parts, run, args, kwargs)
