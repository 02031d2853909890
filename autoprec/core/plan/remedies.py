"""The table of remedies: for each policy, all that the search, the estimate and the regions need to know of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from autoprec.core.plan import centred_keys
from autoprec.core.plan.policy import FORMATS, Policy
from autoprec.core.plan.profile import ModuleProfile


@dataclasses.dataclass(frozen=True)
class Remedy:
    # A "linear" remedy replaces a layer's product, and an "attention" one changes the operands of SDPA. A "module"
    # one runs all of a module's own arithmetic in its format.
    target: Literal["linear", "attention", "module"]
    # The format in which it multiplies. None for the run's fast one.
    operands: Policy | None
    # For the summary, where the policy's name does not say it.
    meaning: str = ""
    # Whether a search for accuracy tries it, and whether that tries all such remedies together before any other.
    is_searched: bool = False
    is_cheap: bool = False
    # Whether it multiplies anything in fp32. TF32 must then be off, and FlashAttention cannot serve it.
    uses_fp32: bool = False
    # For a linear layer: whether each operand is scaled to fit, so that any magnitude will do. The result is fp32.
    rescales: bool = False
    # For attention: the new queries and keys, and the seconds that this adds, from a `Costs` and the module's `Work`.
    rewrite: Callable[[Any, Any], tuple[Any, Any]] | None = None
    seconds: Callable[[Any, Any], float] | None = None

    def suits(self, module: ModuleProfile) -> bool:
        attends = bool(module.work.keys) and not module.linear
        return {"linear": module.linear, "attention": attends, "module": True}[self.target]


REMEDIES = {
    Policy.FP16: Remedy("module", Policy.FP16),
    Policy.FP32_RESULT: Remedy(
        "linear", None, "multiplies in 16 bits, and keeps the result in fp32", is_searched=True, is_cheap=True
    ),
    Policy.CENTRED: Remedy(
        "attention",
        None,
        "subtracts the mean key, which changes no result, and attends in 16 bits",
        is_searched=True,
        is_cheap=True,
        uses_fp32=True,
        rewrite=centred_keys.rewrite,
        seconds=centred_keys.seconds,
    ),
    Policy.RESCALED: Remedy(
        "linear", Policy.FP16, "scales its operands to fit, and multiplies in fp16", is_searched=True, rescales=True
    ),
    Policy.BF16: Remedy("module", Policy.BF16),
    Policy.FP32: Remedy("module", Policy.FP32, is_searched=True, uses_fp32=True),
}
# The policies that only a linear layer can have.
PRODUCTS = tuple(policy for policy, remedy in REMEDIES.items() if remedy.target == "linear")


def operand_format(policy: Policy, fast: Policy) -> Policy:
    """The format in which a module under `policy` multiplies."""
    return REMEDIES[policy].operands or fast


def rounds_result(policy: Policy) -> bool:
    """False where only a product's operands are rounded to 16 bits."""
    return policy in FORMATS


def uses_fp32(policy: Policy | None) -> bool:
    return policy is not None and REMEDIES[policy].uses_fp32
