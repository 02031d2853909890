"""Linear layers of every kind, and their weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from autoprec.core.wrapper import class_forward, home_of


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
