"""Adding up what a pass would take on a GPU, from the kernels that it launches and their real dtypes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import conv_flop_count

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import running_node
from autoprec.backends.shards import LocalMode, shape_of
from autoprec.core.plan.profile import Profile
from autoprec.core.tensors import HALVES, floats
from autoprec.precision.planning.cost import A100, CAST_BYTES, SYNC_SECONDS, Card, Costs, Usage, card_of
from autoprec.precision.profiling.fp32 import computes
from autoprec.precision.regions.fused_attention import EFFICIENT_TAKES_GROUPS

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
        return float(conv_flop_count(args[0].shape, args[1].shape, [*output.shape], args[6]))
    if name == "convolution_backward":
        # torch's own formula for the backward pass counts a grouped convolution's weights as if they were dense.
        return float(conv_flop_count(args[1].shape, args[2].shape, args[0].shape, args[7]) * sum(args[-1][:2]))
    if is_fused_attention(func):
        backward = "backward" in name
        names = [argument.name for argument in func._schema.arguments]
        causal = dict(zip(names, args, strict=False)).get("is_causal", False)
        return _fused_flops(args[backward : backward + 3], causal, backward)
    return 0.0


class Meter(LocalMode):
    """Sees every kernel of a pass, forward and backward, and changes none."""

    def __init__(self, costs: Costs, weights: Collection[torch.Tensor]) -> None:
        super().__init__()
        self._card, self._growth = costs.card, costs.growth
        # A tensor of one of these shapes is a weight, its copy or its gradient, and no larger in a larger batch.
        self._fixed = {_sides(weight) for weight in weights}
        # Unless it is known to be an activation: a batch may have as many tokens as a weight has rows.
        self._activations: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._fp32_stacks = {_sides(w) for w in weights if len(shape_of(w)) == 3 and w.dtype is torch.float32}
        self._sums: dict[str, float] = defaultdict(float)
        self._paused = self._has_grouped = False
        # How many heads the keys had in the last fused attention.
        self._fused_heads = 0

    @property
    def usage(self) -> Usage:
        return Usage(**{field.name: float(self._sums[field.name]) for field in dataclasses.fields(Usage)})

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        attend = self._as_on_the_card(F.scaled_dot_product_attention)
        with patched(F, "scaled_dot_product_attention", attend), self:
            yield

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output = func(*args, **kwargs)
        node = running_node()
        if self._paused or not computes(func) or (node is not None and _PART_OF_ATTENTION in node.metadata):
            return output
        name, results = func.overloadpacket.__name__, list(floats(output))
        operands = list(floats(args[name in _SPARSE_READS or name.endswith("_like") or name.startswith("new_") :]))
        flops = product_flops(func, args, results[0]) if results else 0.0
        dtype = args[_LEFT.get(name, 0)].dtype if flops else None
        # This writes only a few elements.
        tensors = operands[1:] if name == "scatter_" else [*operands, *results]
        if self._growth > 1:
            self._note_activations(operands, results, is_product=bool(flops))
        seconds, in_fp32 = self._add(tensors, flops, dtype, name, _groups(name, args))
        if _waits(func, args):
            self._add_seconds(SYNC_SECONDS)
        if is_fused_attention(func):
            self._fused_heads = args[1].shape[-3]
        # Stock multiplies fp32 experts as they are: slowly, but without a cast.
        if self._fp32_stacks and not self._fp32_stacks.isdisjoint(map(_sides, tensors)):
            if "grouped_mm" in name and dtype in HALVES:
                self._sums["spared_seconds"] += in_fp32 - seconds
                self._has_grouped = True
            elif name == "_to_copy" and self._has_grouped:
                self._sums["spared_seconds"] -= seconds
        return output

    def _add(
        self, tensors: list[torch.Tensor], flops: float, dtype: torch.dtype | None, name: str = "", groups: int = 0
    ) -> tuple[float, float]:
        """Count one operation. Returns its time, and its time in fp32."""
        sizes, flops = [self._elements(tensor) for tensor in tensors], flops * self._growth
        moved = sum(size * tensor.element_size() for size, tensor in zip(sizes, tensors, strict=True))
        time = functools.partial(self._card.loop_seconds, groups) if groups else self._card.seconds
        at_once = name == "_grouped_mm" and dtype is torch.bfloat16 and self._card.has_grouped_bf16
        seconds = (self._card.seconds if at_once else time)(moved, flops, dtype not in HALVES)
        in_fp32 = time(4 * sum(sizes), flops, True)
        self._sums["seconds"] += seconds
        if name != "_to_copy":
            self._sums["fp32_seconds"] += in_fp32
        if flops and dtype not in HALVES:
            # Autocast makes about one cast for each product, of an operand or of a gradient.
            cast = self._card.seconds(CAST_BYTES * sum(sizes) / len(sizes))
            self._sums["fp32_excess"] += seconds - time(2 * sum(sizes), flops, False) - cast
        self._sums["flops"] += flops
        self._sums["flops_16bit"] += flops * (dtype in HALVES)
        return seconds, in_fp32

    def _add_seconds(self, seconds: float) -> None:
        """Count time that is the same in fp32."""
        self._sums["seconds"] += seconds
        self._sums["fp32_seconds"] += seconds

    def _elements(self, tensor: torch.Tensor) -> float:
        """In a real batch. A broadcast dimension is read once."""
        stored = math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        return stored * (self._growth if self._growth > 1 and self._grows(tensor) else 1.0)

    def _grows(self, tensor: torch.Tensor) -> bool:
        return _sides(tensor) not in self._fixed or tensor.untyped_storage() in self._activations

    def _note_activations(self, operands: list[torch.Tensor], results: list[torch.Tensor], is_product: bool) -> None:
        sizes = [operand.numel() for operand in operands if operand.ndim > 1 and self._grows(operand)]
        for result in results:
            # A product of two activations, if it has a weight's shape, is that weight's gradient.
            inherits = len(sizes) == 1 if is_product else result.numel() in sizes
            if result.ndim > 1 and (inherits or self._grows(result)):
                self._activations.add(result.untyped_storage())

    def _as_on_the_card(self, attention: Any) -> Any:
        """A CPU picks its attention kernel by other rules than a GPU, and stock may get another than autoprec."""

        def attend(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
            inputs = [tensor for tensor in (query, key, value, attn_mask) if tensor is not None]
            copies = _copies_for_fusing(self._card, inputs)
            # A CPU has no fused kernel for a bias that trains, as in T5, or for values of another width.
            unfused = getattr(attn_mask, "requires_grad", False) or query.shape[-1] != value.shape[-1]
            hidden, self._fused_heads = query.is_cpu and (unfused or copies is None), 0
            with patched(self, "_paused", hidden):
                output = attention(query, key, value, attn_mask, *args, **kwargs)
            # Did a fused kernel get keys for every head? A GPU that made no copies has run stock's own kernel.
            reached = bool(copies) and self._fused_heads == query.shape[1]
            if hidden or reached or (copies and query.is_cpu):
                causal = args[1] if len(args) > 1 else kwargs.get("is_causal", False)
                copied = reached and (not query.is_cpu or key.shape[1] != query.shape[1])
                # Without values, so that no memory is held until the backward pass.
                shapes = [
                    torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (*inputs, output)
                ]
                count = functools.partial(self._add_attention, shapes, copies, causal, hidden, copied)
                count(backward=False)
                if output.requires_grad:
                    # Under checkpointing, two calls have one backward pass between them.
                    output.register_hook(lambda _: count(backward=True))
            if hidden:
                _mark(output.grad_fn, until=[tensor.grad_fn for tensor in inputs])
            return output

        return attend

    def _add_attention(
        self, tensors: list[Any], copies: list[float] | None, causal: bool, hidden: bool, copied: bool, backward: bool
    ) -> None:
        """Count the kernels of a call that were `hidden` or not run here, and what stock would take on top."""
        card, growth, (query, key, *_) = self._card, self._growth, tensors
        scores = math.prod(query.shape[:-1]) * key.shape[-2] * growth
        all_flops = _fused_flops(tensors, False, False) * growth * (1 + backward)
        unfused = card.math_attention_seconds(query.numel() * growth, scores, all_flops, backward)
        if copies is None:
            self._add_seconds(unfused)
            self._sums["flops"] += all_flops
            return
        tensors, flops = tensors * (1 + backward), _fused_flops(tensors, causal, backward)
        if hidden:
            self._add(tensors, flops, tensors[-1].dtype)
        if copies:
            # A copy is written, and the kernel reads it again.
            copying = sum(card.seconds(4 * elements * growth) for elements in copies)
            self._add_seconds(0.0 if copied else copying)
            fused = card.seconds(2 * sum(map(self._elements, tensors)), flops * growth)
            self._sums["spared_seconds"] += unfused - fused - copying


def _sides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The same for a tensor and its transpose."""
    return tuple(sorted(tensor.shape))


def _groups(name: str, args: Any) -> int:
    """How many products a grouped one consists of. 0 for any other operation."""
    offsets = args[2] if "grouped_mm" in name and len(args) > 2 else None
    return 0 if offsets is None else len(offsets) * (2 if name.endswith("backward") else 1)


def _waits(func: Any, args: Any) -> bool:
    """Whether the host needs a tensor's values, for themselves or for the shape of the result."""
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _copies_for_fusing(card: Card, inputs: list[torch.Tensor]) -> list[float] | None:
    """The copies that fused attention needs on `card`, in elements. None if only the math kernel will do."""
    query, key, value, *masks = inputs
    if any(part.ndim != 4 or part.stride(-1) != 1 or len(part) != len(query) for part in inputs[:3]):
        return None
    # A CPU that rehearses bf16 stands in for a card that has it.
    in_bf16 = torch.bfloat16 in (query.dtype, value.dtype)
    if (card.has_flash or in_bf16) and not masks and query.shape[-1] == value.shape[-1] <= 256:
        return []
    if query.shape[-1] % 8 or value.shape[-1] % 8:
        return None
    # The efficient kernel takes no mask whose rows have gaps, and not every version of it takes grouped queries.
    groups = query.shape[1] / key.shape[1]
    repeats = [part.numel() * groups for part in (key, value) if groups > 1 and not EFFICIENT_TAKES_GROUPS]
    return repeats + [mask.numel() for mask in masks if mask.ndim and mask.stride(-1) != 1]


def _fused_flops(operands: Any, causal: bool, backward: bool) -> float:
    query, key, value = operands[:3]
    flops: float = 2.0 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    # A causal kernel skips the scores above the diagonal.
    return flops * (_ATTENTION_BACKWARD if backward else 1) * (0.5 if causal else 1)


def _mark(node: Any, until: list[Any]) -> None:
    """Label the part of autograd's graph from `node` back to the nodes in `until`."""
    if node is not None and node not in until and _PART_OF_ATTENTION not in node.metadata:
        node.metadata[_PART_OF_ATTENTION] = True
        for earlier, _ in node.next_functions:
            _mark(earlier, until)
