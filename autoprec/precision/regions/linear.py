"""Running a linear layer of any kind under any policy."""

from __future__ import annotations

from typing import Any

import torch

from autoprec.core.layers import weight_of
from autoprec.core.plan.policy import Policy
from autoprec.core.plan.remedies import PRODUCTS, REMEDIES, operand_format
from autoprec.core.tensors import DTYPES
from autoprec.precision.regions.product import Arithmetic, product


def keep_trainable_layout(module: Any) -> None:
    """On some CPUs, evaluation repacks 4-bit weights into a layout that passes no gradient."""
    if getattr(module, "support_avx512bf16_for_cpu", False):
        module.support_avx512bf16_for_cpu = False


def linear(module: Any, kind: str, inputs: torch.Tensor, policy: Policy, fast: Policy = Policy.FP16) -> torch.Tensor:
    """The layer's output under `policy`, in fp32 unless that is plain fp16 or bf16.

    bitsandbytes' own forward cannot follow a policy: it casts the input, and the bias in place.
    """
    arithmetic = Arithmetic(
        operands=DTYPES[operand_format(policy, fast)],
        fp32_result=policy in PRODUCTS,
        rescaled=REMEDIES[policy].rescales,
    )
    output = product(inputs.reshape(-1, inputs.shape[-1]), weight_of(module, kind), module.bias, arithmetic)
    # Without a bias, as in most heads, torch's result is no view either. FSDP warns of a model that returns one.
    reshape = torch.ops.aten._unsafe_view if module.bias is None else torch.reshape
    shaped: torch.Tensor = reshape(output, (*inputs.shape[:-1], output.shape[-1]))
    return shaped
