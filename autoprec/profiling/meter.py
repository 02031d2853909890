"""Adding up what a pass would take on a GPU, from the kernels that it launches and their real dtypes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from autoprec.planning.cost import A100, CAST_BYTES, Costs, Usage, card_of
from autoprec.planning.profile import Profile
from autoprec.runtime import casts
from autoprec.runtime.fp32 import computes, is_sharded
from autoprec.runtime.patching import replaced
from autoprec.runtime.tensors import HALVES, floats

# The position of each product's left operand.
_LEFT = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "gemm_4bit": 0, "grouped_mm_fallback": 0}
# These read only a few elements of their first argument, or none.
_SPARSE_READS = {"embedding", "index", "index_select", "gather", "nll_loss_forward", "copy_", "fill_", "zero_"}
# Fused attention's backward pass has five products to its forward pass's two.
_ATTENTION_BACKWARD = 2.5
_PART_OF_ATTENTION = "autoprec_attention"


def costs_on(device: torch.device, profile: Profile) -> Costs:
    """The cost model for `device`. An A100 stands in for a GPU of another make."""
    if device.type == "cpu":
        return Costs.in_rehearsal(profile)
    nvidia = device.type == "cuda" and not torch.version.hip
    return Costs(card_of(torch.cuda.get_device_capability(device)) if nvidia else A100, profile)


def is_fused_attention(func: Any) -> bool:
    name: str = func.overloadpacket.__name__
    return name.startswith("_scaled_dot_product")


def product_flops(func: Any, args: Any, output: torch.Tensor) -> float:
    """The FLOPs of an operation that is a matrix product, a convolution or attention, and 0 for any other."""
    name = func.overloadpacket.__name__
    if name in _LEFT:
        return 2.0 * output.numel() * int(args[_LEFT[name]].shape[-1])
    if name == "_grouped_mm":
        # With two flat operands, the groups divide the dimension that is summed.
        return 2.0 * math.prod(output.shape[-2:] if args[1].ndim == 2 else output.shape) * int(args[0].shape[-1])
    if name == "grouped_mm_fallback_backward":
        return 4.0 * int(args[0].numel() * args[1].shape[-1])
    if name == "convolution":
        return 2.0 * output.numel() * math.prod(args[1].shape[1:])
    if name == "convolution_backward":
        return 2.0 * int(args[0].numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2]))
    if is_fused_attention(func):
        backward = "backward" in name
        query, key = args[backward : backward + 2]
        # A causal kernel skips the scores above the diagonal.
        names = [argument.name for argument in func._schema.arguments]
        causal = dict(zip(names, args, strict=False)).get("is_causal", False)
        return _attention_flops(query, key) * (_ATTENTION_BACKWARD if backward else 1) * (0.5 if causal else 1)
    return 0.0


class Meter(TorchDispatchMode):
    """Sees every kernel of a pass, forward and backward, and changes none."""

    def __init__(self, costs: Costs, weights: Collection[torch.Tensor]) -> None:
        super().__init__()
        self._card, self._growth = costs.card, costs.growth
        # A tensor of one of these shapes is a weight, its copy or its gradient, and no larger in a larger batch.
        self._fixed = {_sides(weight) for weight in weights}
        self._fp32_stacks = {_sides(w) for w in weights if w.ndim == 3 and w.dtype is torch.float32}
        self._sums: dict[str, float] = defaultdict(float)
        self._paused = self._has_grouped = False

    @property
    def usage(self) -> Usage:
        return Usage(**{field.name: float(self._sums[field.name]) for field in dataclasses.fields(Usage)})

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        attend = self._as_on_a_gpu(F.scaled_dot_product_attention)
        with casts.reporting(self._spare), replaced(F, "scaled_dot_product_attention", attend), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_sharded(types):
            return NotImplemented
        output = func(*args, **(kwargs or {}))
        node: Any = torch._C._current_autograd_node()
        if self._paused or not computes(func) or (node is not None and _PART_OF_ATTENTION in node.metadata):
            return output
        name, results = func.overloadpacket.__name__, list(floats(output))
        operands = list(floats(args[name in _SPARSE_READS or name.endswith("_like") or name.startswith("new_") :]))
        flops = product_flops(func, args, results[0]) if results else 0.0
        dtype = args[_LEFT.get(name, 0)].dtype if flops else None
        tensors = [*operands, *results]
        seconds, in_fp32 = self._add(tensors, flops, dtype, is_cast=name == "_to_copy")
        # Stock multiplies fp32 experts as they are: slowly, but without a cast.
        if self._fp32_stacks and not self._fp32_stacks.isdisjoint(map(_sides, tensors)):
            if "grouped_mm" in name and dtype in HALVES:
                self._sums["spared_seconds"] += in_fp32 - seconds
                self._has_grouped = True
            elif name == "_to_copy" and self._has_grouped:
                self._sums["spared_seconds"] -= seconds
        return output

    def _add(
        self, tensors: list[torch.Tensor], flops: float, dtype: torch.dtype | None, is_cast: bool = False
    ) -> tuple[float, float]:
        """Count one kernel. Returns its time, and its time in fp32."""
        sizes, flops = [self._elements(tensor) for tensor in tensors], flops * self._growth
        moved = sum(size * tensor.element_size() for size, tensor in zip(sizes, tensors, strict=True))
        seconds = self._card.seconds(moved, flops, fp32=dtype not in HALVES)
        in_fp32 = self._card.seconds(4 * sum(sizes), flops, fp32=True)
        self._sums["seconds"] += seconds
        if not is_cast:
            self._sums["fp32_seconds"] += in_fp32
        if flops and dtype not in HALVES:
            # Autocast makes about one cast for each product, of an operand or of a gradient.
            cast = self._card.seconds(CAST_BYTES * sum(sizes) / len(sizes))
            self._sums["fp32_excess"] += seconds - self._card.seconds(2 * sum(sizes), flops) - cast
        self._sums["flops"] += flops
        self._sums["flops_16bit"] += flops * (dtype in HALVES)
        return seconds, in_fp32

    def _elements(self, tensor: torch.Tensor) -> float:
        """In a real batch. A broadcast dimension is read once."""
        stored = math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        return stored * (1.0 if _sides(tensor) in self._fixed else self._growth)

    def _spare(self, tensor: torch.Tensor, count: int) -> None:
        self._sums["spared_seconds"] += count * self._card.seconds(CAST_BYTES * self._elements(tensor))

    def _as_on_a_gpu(self, attention: Any) -> Any:
        """Given a bias that trains, as in T5, a CPU takes attention apart into fp32 products. A GPU does not."""

        def attend(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
            if query.device.type != "cpu" or not getattr(attn_mask, "requires_grad", False):
                return attention(query, key, value, attn_mask, *args, **kwargs)
            with replaced(self, "_paused", True):
                output = attention(query, key, value, attn_mask, *args, **kwargs)
            inputs, flops, dtype = [query, key, value, attn_mask], _attention_flops(query, key), output.dtype
            self._add([*inputs, output], flops, dtype)
            if output.requires_grad:
                self._add([*inputs, output] * 2, flops * _ATTENTION_BACKWARD, dtype)
                _mark(output.grad_fn, until=[tensor.grad_fn for tensor in inputs])
            return output

        return attend


def _sides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The same for a tensor and its transpose."""
    return tuple(sorted(tensor.shape))


def _attention_flops(query: torch.Tensor, key: torch.Tensor) -> float:
    return 4.0 * query.numel() * int(key.shape[-2])


def _mark(node: Any, until: list[Any]) -> None:
    """Label the part of autograd's graph from `node` back to the nodes in `until`."""
    if node is not None and node not in until and _PART_OF_ATTENTION not in node.metadata:
        node.metadata[_PART_OF_ATTENTION] = True
        for earlier, _ in node.next_functions:
            _mark(earlier, until)
