"""Keeping an overflow away from the CUDA kernels that answer a NaN by killing the process."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import is_transformed, script_as, without_dispatch_modes
from autoprec.core import registry
from autoprec.core.plan.policy import Policy

_ASSERTING = ((torch, "multinomial bernoulli poisson"), (torch.Tensor, "multinomial bernoulli"))


def checked_sampling() -> contextlib.ExitStack:
    """Until the result is closed, a draw in an fp16 pass raises if its probabilities are not finite, as on a CPU.

    A run answers that exception as it does any other: it widens the plan, and repeats the pass.
    """
    patches = contextlib.ExitStack()
    for owner, names in _ASSERTING:
        for name in names.split():
            patches.enter_context(patched(owner, name, _checked(name, inspect.unwrap(getattr(owner, name)))))
    return patches


@functools.cache
def _checked(name: str, draw: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(draw)
    def checked(*args: Any, **kwargs: Any) -> Any:
        # `x.bernoulli(0.5)` takes only the shape of `x`.
        reads_values = name != "bernoulli" or not (len(args) > 1 or "p" in kwargs)
        if reads_values and not (torch.compiler.is_compiling() or is_transformed()) and _in_fp16_pass():
            with without_dispatch_modes():
                if not (args[0] if args else kwargs["input"]).isfinite().all():
                    raise RuntimeError(f"the probabilities given to {name} hold an `inf` or a `nan`")
        return draw(*args, **kwargs)

    script_as(checked, f"aten::{name}")
    return checked


def _in_fp16_pass() -> bool:
    return any(run.in_pass and run.precision.fast is Policy.FP16 for run in registry.in_force())
