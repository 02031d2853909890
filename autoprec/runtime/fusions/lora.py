"""A LoRA layer whose dropout stays in 16 bits, and whose scale and sums are part of its products.

The base layer is called as it is, so it may be quantized, and its hooks fire.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_private import outside_vmap
from autoprec.runtime.casts import shared_cast
from autoprec.runtime.fusions.probing import is_watched, needs_plain_backward
from autoprec.runtime.linear import is_quantized, linear_kind
from autoprec.runtime.wrapper import class_forward, has_own_forward

_FORWARDS = {
    ("peft.tuners.lora.layer", "Linear.forward"),
    ("peft.tuners.lora.bnb", "Linear4bit.forward"),
    ("peft.tuners.lora.bnb", "Linear8bitLt.forward"),
}
_PARTS = ("lora_dropout", "lora_A", "lora_B")


def find(module: Any) -> tuple[bool] | None:
    """Whether the base is quantized, and so returns the dtype that it was given."""
    forward = class_forward(module)
    if (forward.__module__, getattr(forward, "__qualname__", "")) not in _FORWARDS or module.lora_variant:
        return None
    for part in (one for name in _PARTS for one in getattr(module, name).values()):
        # accelerate's hook moves a part's weights or its input to another device.
        is_plain = type(part) in (nn.Dropout, nn.Identity) or (type(part) is nn.Linear and part.bias is None)
        if not (is_plain and has_own_forward(part)) or "_hf_hook" in vars(part):
            return None
    base = module.base_layer
    return (is_quantized(base),) if linear_kind(base) and has_own_forward(base) else None


def covered(module: nn.Module, form: Any) -> Iterator[nn.Module]:
    return module.modules()


def run(region: Any, form: tuple[bool], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    layer, parts = region.module, region.module._modules
    names = layer.active_adapters
    is_plain = len(args) == len(names) == 1 and not (kwargs or layer.disable_adapters or layer.merged_adapters)
    if not is_plain or names[0] not in parts["lora_A"]._modules or layer.lora_variant:
        return region.call_inner(*args, **kwargs)
    inputs, scale, base = args[0], layer.scaling[names[0]], parts["base_layer"]
    dropout, down, up = (parts[name]._modules[names[0]] for name in _PARTS)
    rate = dropout.p if dropout.training and type(dropout) is nn.Dropout else 0.0
    down_weight, up_weight = down._parameters.get("weight"), up._parameters.get("weight")
    # A hook on the base could keep its result, which is about to be added to.
    is_plain = type(down_weight) is type(up_weight) is nn.Parameter and not is_watched(
        region, (dropout, down, up, base)
    )
    if not (is_plain and type(inputs) is torch.Tensor and isinstance(scale, float | int) and rate < 1):
        return region.call_inner(*args)
    if inputs.is_nested or inputs.device != down_weight.device or not inputs.numel():
        return region.call_inner(*args)
    narrow = inputs if inputs.dtype is dtype else shared_cast(inputs, dtype).to(dtype)
    passed_on, low_rank = _Down.apply(narrow, down_weight, rate, region.spec.precision.measuring)
    result = _Up.apply(base(passed_on), low_rank, up_weight, scale)
    return result.to(inputs.dtype) if form[0] else result


class _Down(torch.autograd.Function):
    """Also hands its input on to the base layer, to whose gradient it can then add its own in place.

    It keeps only that input, which its neighbours may share. As a checkpoint does, it draws its mask again from the
    generator's state.
    """

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, rate: float, is_measured: bool) -> Any:
        rows, passed_on, mask = inputs.reshape(-1, inputs.shape[-1]), inputs.detach(), None
        narrow, ctx.rate, ctx.is_measured = weight.to(inputs.dtype), rate, is_measured
        if rate:
            generator = ctx.generator = _generator_for(rows)
            ctx.state = None if generator is None else generator.get_state()
            rows, mask = _dropped(rows, rate, is_measured)
        ctx.save_for_backward(inputs, weight, narrow, mask if rate and generator is None else None)
        ctx.set_materialize_grads(False)
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(passed_on)
        return passed_on, torch.mm(rows, narrow.t())

    @staticmethod
    def backward(ctx: Any, from_base: Any, gradient: Any) -> Any:
        if gradient is None:
            return from_base, None, None, None
        (inputs, weight, narrow, mask), factor, to_inputs = ctx.saved_tensors, 1 / (1 - ctx.rate), None
        rows = inputs.reshape(-1, inputs.shape[-1])
        if mask is not None:
            rows = rows * mask * factor
        elif ctx.rate:
            now = ctx.generator.get_state()
            ctx.generator.set_state(ctx.state)
            try:
                with outside_vmap():
                    rows, mask = _dropped(rows, ctx.rate, ctx.is_measured)
            finally:
                ctx.generator.set_state(now)
        to_weight = torch.mm(gradient.t(), rows) if ctx.needs_input_grad[1] else None
        if ctx.needs_input_grad[0] and (from_base is None or needs_plain_backward(gradient)):
            own = torch.mm(gradient, weight.to(gradient.dtype))
            own = (own if mask is None else own * mask * factor).view(inputs.shape)
            to_inputs = own if from_base is None else from_base + own
        elif ctx.needs_input_grad[0]:
            to_inputs = from_base.contiguous()
            if mask is None:
                to_inputs.view(rows.shape).addmm_(gradient, narrow)
            else:
                to_inputs.view(rows.shape).addcmul_(torch.mm(gradient, narrow), mask, value=factor)
        return to_inputs, to_weight, None, None


def _dropped(rows: torch.Tensor, rate: float, is_measured: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if not is_measured or rows.is_cpu:
        return torch.native_dropout(rows, rate, True)
    # The mask of the fp32 pass. On a GPU it depends on the dtype.
    wide, mask = torch.native_dropout(rows.float(), rate, True)
    return wide.to(rows.dtype), mask


def _generator_for(rows: torch.Tensor) -> torch.Generator | None:
    """None where the mask has to be kept."""
    if rows.is_cpu:
        return torch.default_generator
    # CUDA's mask depends on the input's alignment too, which a copy that was offloaded would not have.
    if not rows.is_cuda or rows.data_ptr() % 16 or torch.cuda.is_current_stream_capturing():
        return None
    return torch.cuda.default_generators[rows.get_device()]


class _Up(torch.autograd.Function):
    """Adds to the base layer's result in its memory, which nothing else has seen."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, low_rank: torch.Tensor, weight: torch.Tensor, scale: float) -> Any:
        narrow, ctx.scale = weight.to(low_rank.dtype), scale
        ctx.save_for_backward(low_rank, weight, narrow)
        # Through `data`, so that autograd does not copy a result that is a view.
        total = result.data.to(low_rank.dtype).contiguous()
        total.view(-1, total.shape[-1]).addmm_(low_rank, narrow.t(), alpha=scale)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (low_rank, weight, narrow), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.shape[-1])
        if needs_plain_backward(gradient):
            return gradient, rows @ weight.to(rows.dtype) * ctx.scale, rows.t() @ low_rank * ctx.scale, None
        # With a beta of 0, the first operand only gives the shape.
        to_low_rank = torch.addmm(low_rank, rows, narrow, beta=0, alpha=ctx.scale)
        to_weight = torch.addmm(narrow, rows.t(), low_rank, beta=0, alpha=ctx.scale)
        return gradient, to_low_rank, to_weight, None
