"""Linear layers of every kind, and running one under any policy."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from autoprec.planning.policy import Policy
from autoprec.planning.remedies import PRODUCTS, REMEDIES, operand_format
from autoprec.runtime.product import Arithmetic, product
from autoprec.runtime.tensors import DTYPES
from autoprec.runtime.wrapper import class_forward, home_of


def linear_kind(module: nn.Module) -> str | None:
    """Which linear layer `module` is: "dense", "transposed" (GPT-2's Conv1D), "4bit" or "8bit".

    None for any other module, and for a subclass whose forward does more than the product.
    """
    forward = class_forward(module)
    if forward is nn.Linear.forward:
        return "dense"
    library = home_of(forward).partition(".")[0]
    return {
        ("transformers", "Conv1D.forward"): "transposed",
        ("bitsandbytes", "Linear4bit.forward"): "4bit",
        ("bitsandbytes", "Linear8bitLt.forward"): "8bit",
    }.get((library, getattr(forward, "__qualname__", "")))


def is_quantized(module: nn.Module) -> bool:
    return linear_kind(module) in ("4bit", "8bit")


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


def weight_of(module: Any, kind: str) -> Any:
    """The matrix, with a row for each output. For a quantized layer, a function that makes it."""
    if kind in ("4bit", "8bit"):
        return _Dequantize(module, kind)
    return module.weight.t() if kind == "transposed" else module.weight


class _Dequantize:
    """Gives a quantized layer's weight as a floating-point matrix, anew at each call."""

    def __init__(self, module: Any, kind: str) -> None:
        self.module = module
        self.kind = kind

    def __call__(self) -> torch.Tensor:
        weight = self.module.weight
        if self.kind == "4bit":
            from bitsandbytes.functional import dequantize_4bit

            state = getattr(weight, "quant_state", None) or self.module.quant_state
            result: torch.Tensor = dequantize_4bit(weight.data.view(torch.uint8).view(-1, 1), state)
            return result
        # The row scales move from the weight to the layer's state in its first forward.
        rows = weight.SCB if getattr(weight, "SCB", None) is not None else self.module.state.SCB
        return weight.data if weight.is_floating_point() else weight.data * (rows / 127).unsqueeze(1)
