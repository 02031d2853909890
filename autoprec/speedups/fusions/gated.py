"""The gated product of a feed-forward block, which makes its activation again in place of keeping it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_private import applied, with_fast_path
from autoprec.core.wrapper import class_forward, has_own_forward
from autoprec.speedups.fusions.probing import (
    by_settings,
    has_had_hooks,
    needs_plain_backward,
    only_computes,
    operations_of,
)

aten = torch.ops.aten
_ACTIVATIONS = {
    "silu": (aten.silu.default, aten.silu_backward.default),
    "gelu": (aten.gelu.default, aten.gelu_backward.default),
}


def find(module: Any) -> tuple[Any, ...] | None:
    """The names of the three layers in the order of their calls, which of the first two is the gate, the activation
    with its keywords, and the names of the modules that are skipped."""
    if not 3 <= len(module._modules) <= 4 or module._parameters or module._buffers:
        return None
    form: tuple[Any, ...] | None = _probe(module)
    return form if form and all(has_own_forward(module._modules[name]) for name in form[4]) else None


def covered(module: Any, form: tuple[Any, ...]) -> list[nn.Module]:
    return [module, *(module._modules[name] for name in form[4])]


@by_settings
def _probe(module: nn.Module) -> tuple[Any, ...] | None:
    generator = torch.Generator().manual_seed(0)
    inputs, *results = torch.randn(4, 2, 3, 8, generator=generator, device="cpu", dtype=torch.float32)
    calls: dict[str, torch.Tensor] = {}

    def layer(name: str, given: torch.Tensor) -> torch.Tensor:
        calls[name] = given
        return results[list(calls).index(name) % 3]

    members: dict[str, Any] = {}
    for name, child in module.named_children():
        if next(child.parameters(), None) is not None:
            members[name] = functools.partial(layer, name)
        elif not (child._modules or child._buffers) and only_computes(child, class_forward(child)):
            members[name] = functools.partial(class_forward(child), child)
        else:
            return None
    output, operations = operations_of(module, inputs, **members)
    if len(operations) != 2 or len(calls) != 3 or operations[0][0] not in _ACTIVATIONS:
        return None
    ((activation, options), (product, _)), (first, second, last) = operations, calls.values()
    if product != "mul" or output is not results[2] or first is not inputs or second is not inputs:
        return None
    for gate in (0, 1):
        if torch.equal(last, _ACTIVATIONS[activation][0](results[gate], **options) * results[1 - gate]):
            return tuple(calls), gate, activation, options, tuple(members.keys() - calls.keys())
    return None


def run(region: Any, form: tuple[Any, ...], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    ((first, second, last), gate, activation, options, skipped), parts = form, region.module._modules
    if (
        len(args) != 1
        or kwargs
        or find(region.module) != form
        or has_had_hooks(region, [parts[name] for name in skipped])
    ):
        return region.call_inner(*args, **kwargs)
    results = parts[first](args[0]), parts[second](args[0])
    return parts[last](applied(_Gated, results[gate], results[1 - gate], activation, options))


@with_fast_path
class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, values: torch.Tensor, activation: str, options: Any) -> Any:
        (ctx.activate, ctx.derive), ctx.options = _ACTIVATIONS[activation], options
        ctx.save_for_backward(gate, values)
        return ctx.activate(gate, **options) * values

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (gate, values), to_gate = ctx.saved_tensors, None
        activated = ctx.activate(gate, **ctx.options)
        to_values = gradient * activated if ctx.needs_input_grad[1] else None
        if ctx.needs_input_grad[0] and activated.requires_grad and needs_plain_backward(gradient):
            (to_gate,) = torch.autograd.grad(activated, gate, gradient * values, create_graph=True)
        elif ctx.needs_input_grad[0]:
            del activated
            to_gate = ctx.derive((gradient * values).to(gate.dtype), gate, **ctx.options)
        return to_gate, to_values, None, None
