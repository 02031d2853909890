"""`DriftMonitor`: the largest output and gradient of each layer in one real step, at the cost of reading them once."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from autoprec._compat.torch_private import in_functorch, is_batch_of_gradients
from autoprec.backends.shards import local, shape_of
from autoprec.core.plan.names import is_adapter
from autoprec.core.plan.plan import Plan
from autoprec.core.plan.policy import FP16_MIN_NORMAL
from autoprec.core.tensors import floats
from autoprec.precision.regions.models import Models

# Outputs under the first size are too small for their growth to matter, as a new LoRA matrix's are. Under the
# second they are fading out of fp16's range.
_ORDINARY, _FADING = 1.0, FP16_MIN_NORMAL * 16
# About how far a tensor's peak lies above its low end.
_SPREAD = 32
# The gradients of at most this many layers are read: only what most of them do matters.
_GRADIENTS_READ = 16
# Elements. Smaller tensors are kept and read together at the end, since a call for each costs the host more than that.
_SMALL = 2**16


class DriftMonitor:
    """Hooks the layers that `plan` has ranges for, until `close`. It sees nothing inside compiled code."""

    def __init__(self, models: Models, plan: Plan) -> None:
        self._models = models
        self._known = {layer.module: layer for layer in plan.layers if layer.module in models.modules}
        # For each layer: a small output itself, or the peak of a large one.
        self._outputs: dict[str, torch.Tensor] = {}
        # Of the outputs in fp16. They carry the loss scale.
        self._gradients: dict[str, torch.Tensor] = {}
        leaves = [name for name in self._known if not models.modules[name]._modules]
        layers = [name for name in leaves if not is_adapter(name)]
        hooks = [(name, functools.partial(self._see, name)) for name in leaves]
        # The base of a fused LoRA layer has no node of its own, and the whole layer's gradient is the same.
        for name in layers[:: max(1, len(layers) // _GRADIENTS_READ)]:
            hooks.append((name.removesuffix(".base_layer"), functools.partial(self._await_gradient, name)))
        self._hooks = [models.modules[name].register_forward_hook(hook) for name, hook in hooks]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def read(self, scale: float, known_offset: float) -> tuple[float, bool]:
        """In one host sync: the largest factor by which an output has outgrown the plan's range or faded below it,
        or `offset_peak` has outgrown the `known_offset`; and whether most gradients have sunk under fp16's range."""
        peaks = iter(_peaks([offset_peak(self._models), *self._outputs.values(), *self._gradients.values()]))
        offset = next(peaks)
        growth = offset / known_offset if known_offset else 1.0
        change = max([growth, *(self._change(name, next(peaks)) for name in self._outputs)])
        sunk = [next(peaks) < min(FP16_MIN_NORMAL, self._known[name].gradient_low * scale) for name in self._gradients]
        return change, 2 * sum(sunk) > len(sunk)

    def _change(self, name: str, peak: float) -> float:
        known = self._known[name]
        # An output that was as faint at the last check has been measured like this.
        faint = min(_FADING, known.activation_low * _SPREAD)
        if 0 < peak < faint and known.activation_peak > _FADING:
            return faint / peak
        return peak / max(known.activation_peak, _ORDINARY) if peak < math.inf else 1.0

    def _see(self, name: str, module: Any, inputs: Any, output: Any) -> None:
        if (result := self._real(output)) is not None:
            self._outputs[name] = result.detach() if result.numel() <= _SMALL else _peak(result)

    def _await_gradient(self, name: str, module: Any, inputs: Any, output: Any) -> None:
        if (result := self._real(output)) is not None and result.dtype is torch.float16 and result.grad_fn is not None:
            result.register_hook(functools.partial(_see_gradient, self._gradients, name))

    def _real(self, output: Any) -> torch.Tensor | None:
        """Its first tensor, if it is one of a real, eager pass."""
        is_other = torch.compiler.is_compiling() or self._models.precision.measuring or in_functorch()
        return None if is_other else next(floats(output), None)


def offset_peak(models: Models) -> torch.Tensor:
    """The largest magnitude in weights that are vectors, and at least 1. A module may add one to its values, and
    cancel it again, where no layer's output shows it."""
    weights = (weight for module in models.names for weight in module._parameters.values() if weight is not None)
    vectors = (weight for weight in weights if len(shape := shape_of(weight)) < 2 or shape.numel() in shape)
    stored = [local(one).detach() for one in vectors if one.is_floating_point() and one.element_size() > 1]
    peak = torch.nn.utils.get_total_norm([one for one in stored if one.numel() and not one.is_meta], math.inf)
    return peak.float().nan_to_num(posinf=0.0).clamp(min=_ORDINARY)


def _see_gradient(peaks: dict[str, torch.Tensor], name: str, gradient: torch.Tensor | None) -> None:
    # Batched gradients must not get out of their `vmap`.
    if gradient is not None and gradient.layout is torch.strided and not _is_batched(gradient):
        # The last of a careful backward's passes is one of zeros.
        peaks[name] = torch.maximum(_peak(gradient), peaks[name]) if name in peaks else _peak(gradient)


def _is_batched(tensor: torch.Tensor) -> bool:
    return in_functorch() or is_batch_of_gradients(tensor)


def _peaks(tensors: list[torch.Tensor]) -> list[float]:
    """The largest magnitude in each, in one transfer and few calls."""
    device = tensors[0].device
    with torch.autocast(device.type, enabled=False):
        found = torch._foreach_norm([one if type(one) is torch.Tensor else local(one) for one in tensors], math.inf)
        return torch.stack([one if one.device == device else one.to(device) for one in found]).tolist()


def _peak(tensor: torch.Tensor) -> torch.Tensor:
    # Autocast would make an fp32 copy first.
    with torch.autocast(tensor.device.type, enabled=False):
        peak: torch.Tensor = torch.linalg.vector_norm(local(tensor.detach()), math.inf)
    return peak
