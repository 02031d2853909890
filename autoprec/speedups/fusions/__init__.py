"""Fusions: a module's own arithmetic in fewer of torch's kernels, with less kept for the backward pass.

Each kind is a file with three functions. `find(module)` gives plain values that describe what the module computes, or
None. `covered(module, form)` lists the modules whose arithmetic it takes over. `run(region, form, ...)` computes, and
leaves to `region.call_inner` any call that it does not cover.
"""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import Any

from torch import nn

from autoprec.backends.deepspeed import has_own_gather
from autoprec.speedups.fusions import cross_entropy, gated, lora, norm, rotary

# `planning.fusions` has the words for each.
KINDS: dict[str, Any] = {"lora": lora, "norm": norm, "gated": gated, "rotary": rotary, "cross-entropy": cross_entropy}

Fused = tuple[str, tuple[Any, ...]]
"""A kind, and the form that it has found."""


def find(module: nn.Module, kinds: Collection[str], planned: Container[nn.Module]) -> Fused | None:
    """The fusion for `module`, unless it would skip a module that is `planned` to have a policy of its own."""
    for kind in filter(KINDS.__contains__, kinds):
        if (form := KINDS[kind].find(module)) is not None:
            covered = list(KINDS[kind].covered(module, form))
            is_free = not any(one in planned or (one is not module and has_own_gather(one)) for one in covered)
            return (kind, form) if is_free else None
    return None
