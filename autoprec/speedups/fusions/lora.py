"""A LoRA layer as one autograd node: its dropout stays in 16 bits, and its scale and sums are part of its products.

The frozen base layer makes its own result, so it may be quantized.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_private import applied, with_fast_path
from autoprec.core.layers import linear_kind, weight_of
from autoprec.core.wrapper import class_forward, has_own_forward, home_of
from autoprec.speedups.fusions.probing import has_had_hooks, needs_plain_backward

_FORWARDS = {
    ("peft.tuners.lora.layer", "Linear.forward"),
    ("peft.tuners.lora.bnb", "Linear4bit.forward"),
    ("peft.tuners.lora.bnb", "Linear8bitLt.forward"),
}
_PARTS = ("lora_dropout", "lora_A", "lora_B")


def find(module: Any) -> tuple[str] | None:
    """The kind of its base layer."""
    if not _is_pefts(class_forward(module)) or module.lora_variant:
        return None
    if not all(_is_plain(part) for name in _PARTS for part in getattr(module, name).values()):
        return None
    return (kind,) if (kind := _kind_of(module.base_layer)) else None


def covered(module: nn.Module, form: Any) -> Iterator[nn.Module]:
    return module.modules()


def run(region: Any, form: tuple[str], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    layer, parts = region.module, region.module._modules
    names = layer.active_adapters
    is_plain = len(args) == len(names) == 1 and not (kwargs or layer.disable_adapters or layer.merged_adapters)
    if not is_plain or names[0] not in parts["lora_A"]._modules or layer.lora_variant:
        return region.call_inner(*args, **kwargs)
    inputs, scale, base = args[0], layer.scaling[names[0]], parts["base_layer"]
    dropout = parts["lora_dropout"]._modules[names[0]]
    down, up = parts["lora_A"]._modules[names[0]], parts["lora_B"]._modules[names[0]]
    # The user's code may have changed any of them since `find`.
    is_plain = _is_plain(dropout) and _is_plain(down) and _is_plain(up) and _is_pefts(type(layer).forward)
    # A hook on the base could keep its result, which is about to be added to.
    if not is_plain or has_had_hooks(region, (dropout, down, up, base)):
        return region.call_inner(*args)
    rate = dropout.p if dropout.training and type(dropout) is nn.Dropout else 0.0
    down_weight, up_weight = down._parameters.get("weight"), up._parameters.get("weight")
    is_plain = type(down_weight) is type(up_weight) is nn.Parameter and _kind_of(base) == form[0]
    if not (is_plain and type(inputs) is torch.Tensor and isinstance(scale, float | int) and rate < 1):
        return region.call_inner(*args)
    # An offloaded weight would be gone by the backward pass.
    weight = base._parameters["weight"]
    is_near = inputs.device == down_weight.device == weight.device
    if not is_near or inputs.is_nested or inputs.ndim < 2 or not inputs.numel():
        return region.call_inner(*args)
    half_inputs = inputs if inputs.dtype is dtype else inputs.to(dtype)
    matrix = weight if form[0] == "dense" else weight_of(base, form[0])
    settings = base, matrix, scale, rate, region.spec.precision.measuring
    result = applied(_Lora, half_inputs, down_weight, up_weight, settings)
    # As bitsandbytes does, whose layers return the dtype that they were given.
    return result.to(inputs.dtype) if form[0] in ("4bit", "8bit") else result


@functools.lru_cache(maxsize=256)
def _is_pefts(forward: Any) -> bool:
    return (home_of(forward), getattr(forward, "__qualname__", "")) in _FORWARDS


def _is_plain(part: nn.Module) -> bool:
    cls, fields = type(part), part.__dict__
    is_known = fields["_parameters"].get("bias") is None if cls is nn.Linear else cls in (nn.Dropout, nn.Identity)
    # accelerate's hook moves a part's weights or its input to another device.
    return is_known and "_hf_hook" not in fields and has_own_forward(part)


def _kind_of(base: nn.Module) -> str | None:
    """None unless it is frozen, and computes what its class does."""
    weight, bias = base._parameters.get("weight"), base._parameters.get("bias")
    is_frozen = weight is not None and not weight.requires_grad and (bias is None or not bias.requires_grad)
    return linear_kind(base) if is_frozen and has_own_forward(base) else None


@with_fast_path
class _Lora(torch.autograd.Function):
    """It keeps only its input, which its neighbours may share, its dropout mask and the low-rank values."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, down: torch.Tensor, up: torch.Tensor, settings: Any) -> torch.Tensor:
        base, ctx.base_weight, ctx.scale, ctx.rate, is_measured = settings
        rows, dtype, mask = inputs.flatten(0, -2), inputs.dtype, None
        # Through `data`, so that autograd does not take the result for a view. Nothing else has kept it.
        total: torch.Tensor = base(inputs).data
        if total.dtype is not dtype or not total.is_contiguous():
            total = total.to(dtype).contiguous()
        if ctx.rate:
            rows, mask = _dropped(rows, ctx.rate, is_measured)
            # A CPU multiplies by bytes four times as fast as by booleans.
            mask = mask.view(torch.uint8)
        half_down, half_up = down.to(dtype), up.to(dtype)
        low_rank = torch.mm(rows, half_down.t())
        total.view(-1, up.shape[0]).addmm_(low_rank, half_up.t(), alpha=ctx.scale)
        ctx.save_for_backward(inputs, down, up, half_down, half_up, low_rank, mask)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        inputs, down, up, half_down, half_up, low_rank, mask = ctx.saved_tensors
        is_plain, factor, to_inputs = needs_plain_backward(gradient), 1 / (1 - ctx.rate), None
        gradient, rows = gradient.reshape(-1, up.shape[0]), inputs.flatten(0, -2)
        rows = rows if mask is None else rows * mask
        if is_plain:
            # What the forward pass has made has no graph.
            half_down, half_up = down.to(rows.dtype), up.to(rows.dtype)
            to_low_rank = gradient @ half_up * ctx.scale
            to_up = gradient.t() @ (rows @ half_down.t()) * (ctx.scale * factor)
        else:
            # With a beta of 0, the first operand only gives the shape.
            to_low_rank = torch.addmm(low_rank, gradient, half_up, beta=0, alpha=ctx.scale)
            to_up = torch.addmm(half_up, gradient.t(), low_rank, beta=0, alpha=ctx.scale)
        to_down = torch.addmm(half_down, to_low_rank.t(), rows, beta=0, alpha=factor)
        if ctx.needs_input_grad[0]:
            del rows
            weight = ctx.base_weight if isinstance(ctx.base_weight, torch.Tensor) else ctx.base_weight()
            weight = weight if weight.dtype is gradient.dtype else weight.to(gradient.dtype)
            to_inputs = torch.mm(to_low_rank, half_down)
            if is_plain:
                to_inputs = torch.addmm(to_inputs if mask is None else to_inputs * mask, gradient, weight, beta=factor)
            else:
                # The large product waits for its arithmetic and not for memory, so it takes the sum along for free.
                (to_inputs if mask is None else to_inputs.mul_(mask)).addmm_(gradient, weight, beta=factor)
            to_inputs = to_inputs.view(inputs.shape)
        return to_inputs, to_down, to_up, None


def _dropped(rows: torch.Tensor, rate: float, is_measured: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if not is_measured or rows.is_cpu:
        return torch.native_dropout(rows, rate, True)
    # The mask of the fp32 pass. On a GPU it depends on the dtype.
    wide, mask = torch.native_dropout(rows.float(), rate, True)
    return wide.to(rows.dtype), mask
