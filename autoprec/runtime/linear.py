"""Linear layers of every kind, and a product for them that runs in any policy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoprec.planning.policy import Policy
from autoprec.runtime.tensors import DTYPES

# No element of a product exceeds the product of its operands' norms, and 250 * 250 fits fp16.
_NORM = 250.0


def linear_kind(module: nn.Module) -> str | None:
    """ "dense", "transposed" (GPT-2's Conv1D), "4bit" or "8bit", if its forward is just that product."""
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return "dense"
    library = getattr(forward, "__module__", "").partition(".")[0]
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


def linear(module: Any, kind: str, inputs: torch.Tensor, policy: Policy) -> torch.Tensor:
    """The layer's output under `policy`, in fp32 unless that is plain fp16 or bf16.

    bitsandbytes' own forward cannot follow a policy: it casts the input, and the bias in place.
    """
    dense = kind in ("dense", "transposed")
    weight = (module.weight.t() if kind == "transposed" else module.weight) if dense else None
    load = None if dense else _Dequantize(module, kind)
    with torch.autocast(inputs.device.type, enabled=False):
        output = _Product.apply(inputs.reshape(-1, inputs.shape[-1]), weight, load, policy)
        if module.bias is not None:
            output = output + module.bias.to(output.dtype)
    return output.reshape(*inputs.shape[:-1], output.shape[-1])


class _Dequantize:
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


class _Product(torch.autograd.Function):
    """`inputs @ weight.T`. Backward converts the weight again, so that no copy of it is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor | None,
        load: Callable[[], torch.Tensor],
        policy: Policy,
    ) -> torch.Tensor:
        left, left_unit = _operand(inputs, policy)
        right, right_unit = _operand(load() if weight is None else weight, policy)
        ctx.save_for_backward(weight, *((left, left_unit) if ctx.needs_input_grad[1] else (None, None)))
        ctx.load, ctx.policy = load, policy
        return _multiply(left, right.t(), left_unit, right_unit)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        weight, inputs, inputs_unit = ctx.saved_tensors
        to_inputs = to_weight = None
        with torch.autocast(gradient.device.type, enabled=False):
            gradient, unit = _operand(gradient, ctx.policy)
            if ctx.needs_input_grad[0]:
                right, right_unit = _operand(ctx.load() if weight is None else weight, ctx.policy)
                to_inputs = _multiply(gradient, right, unit, right_unit)
            if ctx.needs_input_grad[1]:
                to_weight = _multiply(gradient.t(), inputs, unit, inputs_unit)
        return to_inputs, to_weight, None, None


def _operand(tensor: torch.Tensor, policy: Policy) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`tensor` in the policy's dtype, and the unit that it is then counted in if it was rescaled."""
    if policy is not Policy.RESCALED:
        return tensor.to(DTYPES[policy]), None
    tensor = tensor.float()
    # The unit comes from the tensor itself, on its device: no batch can outgrow it, and nothing syncs.
    # A power of two changes only the exponent, so the scaling is exact.
    norm = torch.linalg.vector_norm(tensor)
    unit = torch.exp2(torch.log2(norm / _NORM).ceil().clamp(-60, 60))
    return (tensor / unit).half(), unit


def _multiply(
    left: torch.Tensor, right: torch.Tensor, left_unit: torch.Tensor | None, right_unit: torch.Tensor | None
) -> torch.Tensor:
    product = torch.mm(left, right)
    # Not in place: torch 2.11 compiles a wrong gradient for a result that aliases an intermediate one.
    return product if left_unit is None or right_unit is None else product.float() * (left_unit * right_unit)
