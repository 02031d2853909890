"""Modules whose kernel takes only 16-bit inputs, as those of GPTQ, AWQ and flash-attn do.

An fp32 pass runs them as the real pass does. All around them is measured, and they themselves are not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from autoprec.core.tensors import HALVES, cast, floats, map_tensors
from autoprec.core.wrapper import Wrapper
from autoprec.precision.profiling.fp32 import as_written, runs_as_written
from autoprec.precision.regions import regions
from autoprec.precision.regions.models import Models


class HalfOnlyModules:
    """They are known by class, and found by failing in fp32."""

    def __init__(self) -> None:
        # For each class, whether all its inputs are rounded. Otherwise only the first is, as others may be angles.
        self.classes: dict[type, bool] = {}

    def admit(self, modules: Iterable[nn.Module]) -> bool:
        """These have raised in an fp32 pass. False if there is nothing left to try for them."""
        kinds = {type(module) for module in modules}
        untried = [kind for kind in kinds if not self.classes.get(kind)]
        self.classes.update({kind: kind in self.classes for kind in untried})
        return bool(untried)

    def names(self, models: Models) -> list[str]:
        return [name for name, module in models.modules.items() if type(module) in self.classes]

    def with_their_parts(self, models: Models) -> set[str]:
        parts = (part for name in self.names(models) for part in models.modules[name].modules())
        return {models.names[part] for part in parts if part in models.names}

    @contextlib.contextmanager
    def in_16_bits(self, models: Models, dtype: torch.dtype) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in models.names if self.classes else ():
                if type(module) in self.classes:
                    autocast = models.precision.device_type, dtype if dtype in HALVES else torch.float16
                    stack.enter_context(_In16Bits(module, *autocast, self.classes[type(module)]))
            yield


class _In16Bits(Wrapper):
    def __init__(self, module: nn.Module, device_type: str, dtype: torch.dtype, rounds_all: bool) -> None:
        super().__init__(module)
        self.device_type, self.dtype, self.rounds_all = device_type, dtype, rounds_all

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if runs_as_written():
            return self.call_inner(*args, **kwargs)
        # The call gets a graph of its own, so that its backward pass too can run as written.
        sources = [weight for weight in self.module.parameters() if weight.requires_grad]
        leaves: list[torch.Tensor] = list(sources)
        rounds = True

        def hand_in(tensor: Any) -> Any:
            nonlocal rounds
            if tensor.requires_grad:
                sources.append(tensor)
                leaves.append(tensor.detach().requires_grad_())
                tensor = leaves[-1].clone()
            if rounds and tensor.dtype is torch.float32:
                rounds, tensor = self.rounds_all, tensor.to(self.dtype)
            return tensor

        # A checkpoint around this call would otherwise run it again from within that backward pass.
        keeping = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
        with as_written(), regions.idle(self.module), torch.autocast(self.device_type, self.dtype), keeping:
            args, kwargs = map_tensors(hand_in, (args, kwargs))
            output = self.call_inner(*args, **kwargs)
        results = [tensor for tensor in floats(output) if tensor.requires_grad]
        if results:
            joined = dict(zip(map(id, results), _Bridge.apply((results, leaves), *sources), strict=True))
            output = map_tensors(lambda tensor: joined.get(id(tensor), tensor), output)
        return cast(output, torch.float32)


class _Bridge(torch.autograd.Function):
    """Joins the graph of a 16-bit call, from its leaves to its results, to the fp32 graph around it."""

    @staticmethod
    def forward(ctx: Any, graph: tuple[list[torch.Tensor], list[torch.Tensor]], *sources: torch.Tensor) -> Any:
        ctx.graph = graph
        return tuple(result.detach().to(torch.float32, copy=True) for result in graph[0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        results, leaves = ctx.graph
        # The fp32 pass has no loss scale, so its gradients would underflow in here.
        unit = torch.stack([one.abs().max().to(gradients[0].device) for one in gradients]).max().clamp(min=1e-30)
        with as_written():
            seeds = [(one / unit.to(one.device)).to(out.dtype) for one, out in zip(gradients, results, strict=True)]
            found = torch.autograd.grad(results, leaves, seeds, retain_graph=True, allow_unused=True)
        return None, *(None if one is None else one.float() * unit.to(one.device) for one in found)
