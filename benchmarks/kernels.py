"""The kernels that a GPU would launch for a piece of code, listed at torch's dispatcher on any device."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import conv_flop_count, sdpa_backward_flop_count, sdpa_flop_count

aten = torch.ops.aten

_NO_KERNEL = {"_unsafe_view", "set_", "resize_", "record_stream", "lift_fresh", "is_same_size", "promote_types"}
# These take only a shape from their first argument, overwrite it, or read a few of its elements.
_FIRST_NOT_READ = {
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_full"),
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "nll_loss_forward"),
}
_LOOKUPS = {"embedding", "index", "index_select", "gather"}
# The position of a product's left operand.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "gemm_4bit": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    # Read and written.
    bytes: float
    flops: float = 0.0
    # Of a product's operands, whatever its result's.
    dtype: torch.dtype | None = None
    # Whether the host waits for its result.
    syncs: bool = False
    # For a grouped product, the number of plain ones that a card without that kernel makes of it.
    groups: int = 0
    # What a card without flash attention launches in its place, if that is something else.
    without_flash: tuple[Kernel, ...] = ()


@dataclasses.dataclass
class Trace:
    """What a card with all of torch's kernels launches. `Card.launched` gives any other's."""

    kernels: list[Kernel] = dataclasses.field(default_factory=list)
    # What autograd keeps for the backward pass, apart from the weights themselves.
    saved_bytes: float = 0.0
    more_saved_without_flash: float = 0.0

    @property
    def share_in_16_bits(self) -> float:
        """Of the FLOPs of all products: linear layers, experts, convolutions and attention."""
        narrow = sum(kernel.flops for kernel in self.kernels if kernel.dtype is not torch.float32)
        return narrow / (sum(kernel.flops for kernel in self.kernels) or math.nan)


@contextlib.contextmanager
def tracing(weights: Iterable[torch.Tensor] = (), autoprec: bool = False) -> Iterator[Trace]:
    """Lists every operation in the block, views aside. `weights` do not count as saved activations.

    On a GPU, autoprec copies attention's operands where that lets a fused kernel take them. It has no need to on a
    CPU, so `autoprec` says to list those copies.
    """
    recorder = _Recorder(weights)
    with (
        _attention_as_on_cuda(recorder, autoprec),
        mock.patch.object(torch.nn.functional, "dropout", _dropout_as_on_cuda),
        mock.patch.object(torch.Tensor, "tolist", _with_a_sync(recorder, torch.Tensor.tolist)),
        torch.autograd.graph.saved_tensors_hooks(recorder.save, _same),
        recorder,
    ):
        yield recorder.trace


class _Recorder(TorchDispatchMode):
    def __init__(self, weights: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self.trace = Trace()
        self._paused = False
        self._counted = {_address(weight) for weight in weights}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        output = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        passive = func.is_view or torch.Tag.inplace_view in func.tags or func.namespace in ("profiler", "prim")
        if not (self._paused or passive or "empty" in name or name in _NO_KERNEL):
            moved = _traffic(func, args, kwargs or {}, output)
            syncs, groups = _syncs(func, args, output), _groups(name, args)
            self.trace.kernels.append(Kernel(name, moved, *_work(name, args, output), syncs, groups))
        return output

    def save(self, tensor: torch.Tensor) -> torch.Tensor:
        if _address(tensor) not in self._counted:
            self._counted.add(_address(tensor))
            self.trace.saved_bytes += tensor.untyped_storage().nbytes()
        return tensor.detach()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False


def _dropout_as_on_cuda(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """One kernel each way, and a mask of single bytes. A CPU draws, scales and multiplies one after the other."""
    if inplace or not (training and 0 < p < 1):
        return (torch.dropout_ if inplace else torch.dropout)(input, p, training)
    return torch.native_dropout(input, p, True)[0]


def _address(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    return storage._cdata if tensor.is_meta else storage.data_ptr()


def _with_a_sync(recorder: _Recorder, read: Any) -> Any:
    """A CPU reads a tensor's values without telling the dispatcher."""

    def listed(tensor: torch.Tensor) -> Any:
        # Bytes are a random generator's state, which is on the host in a GPU's run too.
        if tensor.is_cpu and tensor.dtype is not torch.uint8 and not recorder._paused:
            recorder.trace.kernels.append(Kernel("tolist", _bytes(tensor), syncs=True))
        return read(tensor)

    return listed


def _syncs(func: Any, args: Any, output: Any) -> bool:
    if func is aten._to_copy.default:
        return args[0].is_cuda and output.is_cpu
    if func is aten.index.Tensor:
        return torch.bool in [index.dtype for index in args[1] if index is not None]
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags)


def _groups(name: str, args: Any) -> int:
    if "grouped_mm" not in name or len(args) < 3 or args[2] is None:
        return 0
    # transformers' own loop finds both gradients in one operation.
    return args[2].numel() * (2 if name == "grouped_mm_fallback_backward" else 1)


def _bytes(*values: Any) -> int:
    """A broadcast dimension is read once. Memory is read in sectors of 32 bytes, with any gaps between the values."""
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    tensors = [tensor._values() if tensor.is_sparse else tensor for tensor in tensors]
    return sum(
        _bytes_for_each(tensor) * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors
    )


def _bytes_for_each(tensor: torch.Tensor) -> int:
    steps = (step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step and n > 1)
    return min(tensor.element_size() * min(steps, default=1), 32)


def _traffic(func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> int:
    name = func.overloadpacket.__name__
    if name in _LOOKUPS:
        return _bytes(args[1:], output, output)
    if name == "scatter_":
        # It writes only the elements that its index names.
        return _bytes(args[2:], args[2:])
    if name == "nll_loss_backward":
        return _bytes(output)
    written = output
    # An operation that changes lists of tensors, as an optimizer's does, returns nothing.
    if output is None:
        declared = zip(args, func._schema.arguments, strict=False)
        written = [value for value, about in declared if about.alias_info and about.alias_info.is_write]
    read = args[1:] if name in _FIRST_NOT_READ else args
    return _bytes(read, [value for key, value in kwargs.items() if key != "out"], written)


def _work(name: str, args: Any, output: Any) -> tuple[float, torch.dtype | None]:
    if (position := _PRODUCTS.get(name.removesuffix("_"))) is not None:
        return 2 * output.numel() * args[position].shape[-1], args[position].dtype
    if name == "grouped_mm_fallback_backward":
        return 4 * args[0].numel() * args[1].shape[-1], args[0].dtype
    if "grouped_mm" in name:
        left, right = args[:2]
        # With two flat operands, the groups divide the dimension that is summed.
        groups = output.shape[0] if left.dim() == right.dim() == 2 else 1
        return 2 * output.numel() * left.shape[-1] / groups, left.dtype
    if name == "convolution":
        return conv_flop_count(args[0].shape, args[1].shape, output.shape, transposed=args[6]), args[1].dtype
    if name == "convolution_backward":
        gradient, inputs, weight, transposed, wanted = *args[:3], args[7], args[10]
        # torch's own formula for the backward pass counts a grouped convolution's weights as if they were dense.
        return conv_flop_count(inputs.shape, weight.shape, gradient.shape, transposed) * sum(wanted[:2]), weight.dtype
    return 0.0, None


@contextlib.contextmanager
def _attention_as_on_cuda(recorder: _Recorder, autoprec: bool) -> Iterator[None]:
    """A CPU picks its attention kernel by other rules: a bias with a gradient, as in T5, sends it to the slow one."""

    def attend(query: Any, key: Any, value: Any, mask: Any = None, *rest: Any, **options: Any) -> torch.Tensor:
        return _Attention.apply(recorder, autoprec and query.is_cpu, rest, options, query, key, value, mask)

    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl("scaled_dot_product_attention", attend, key)
        yield
    finally:
        library._destroy()


def _attention(query: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    """The device's own kernel, which lies below the one that lists it."""
    keys = torch.DispatchKeySet(torch.DispatchKey.CUDA if query.is_cuda else torch.DispatchKey.CPU)
    return aten.scaled_dot_product_attention.default.redispatch(keys, query, *args, **options)


class _Attention(torch.autograd.Function):
    """Computes as the device does, and is listed as the kernels that a GPU would pick."""

    @staticmethod
    def forward(ctx: Any, recorder: _Recorder, may_copy: bool, rest: Any, options: Any, *inputs: Any) -> torch.Tensor:
        with recorder.paused(), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
            ctx.inputs = [x if x is None else x.detach().requires_grad_(x.requires_grad) for x in inputs]
            ctx.output = _attention(*ctx.inputs, *rest, **options)
            with_flash, without = _on_each_card(ctx.inputs, may_copy, rest, options)
        ctx.recorder, output = recorder, ctx.output.detach()
        forward, ctx.kernels = with_flash.forward, with_flash.backward
        if without is not with_flash:
            forward = [dataclasses.replace(*forward, without_flash=tuple(without.forward))]
            ctx.kernels = [dataclasses.replace(one, without_flash=tuple(without.backward)) for one in ctx.kernels]
        recorder.trace.kernels += forward
        ctx.save_for_backward(*inputs, output)
        if any(ctx.needs_input_grad):
            recorder.trace.saved_bytes += with_flash.more_saved
            recorder.trace.more_saved_without_flash += without.more_saved - with_flash.more_saved
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        wanted = [x for x, needed in zip(ctx.inputs, ctx.needs_input_grad[4:], strict=True) if needed]
        with ctx.recorder.paused():
            found = list(torch.autograd.grad(ctx.output, wanted, gradient))
        ctx.recorder.trace.kernels += ctx.kernels
        return *[None] * 4, *(found.pop(0) if needed else None for needed in ctx.needs_input_grad[4:])


@dataclasses.dataclass(frozen=True)
class _Route:
    """The kernels of one call of attention."""

    forward: list[Kernel]
    backward: list[Kernel]
    # Bytes kept for the backward pass, beyond the call's operands and result.
    more_saved: float = 0.0


def _on_each_card(inputs: list[Any], may_copy: bool, rest: Any, options: Any) -> tuple[_Route, _Route]:
    """With flash attention and without, by the rules of torch's `sdp_utils.cpp`."""
    query, key, value, mask = inputs
    causal, widths = len(rest) > 1 and rest[1], (query.shape[-1], value.shape[-1])
    dense = all(x.dim() == 4 and x.stride(-1) == 1 and x.shape[0] == query.shape[0] for x in inputs[:3])
    grouped = dense and key.shape[1] != query.shape[1]
    strided = mask is not None and mask.dim() > 0 and mask.stride(-1) != 1
    efficient = dense and not any(width * query.element_size() % 16 for width in widths)
    if efficient and not (grouped or strided):
        return (_fused(inputs, causal),) * 2
    other = _after_copies(inputs, causal, strided) if efficient and may_copy else _unfused(inputs, rest, options)
    if not (dense and query.element_size() == 2 and mask is None and widths[0] == widths[1] <= 256):
        return other, other
    flash = _fused(inputs, causal)
    # Every card that has bf16 has flash attention.
    return flash, flash if query.dtype is torch.bfloat16 else other


def _fused(inputs: list[Any], causal: bool) -> _Route:
    """One kernel each way that keeps no scores."""
    query, key, value, _ = inputs
    result = query.new_empty(*query.shape[:-1], value.shape[-1], device="meta")
    # Older versions of torch's formulas refuse grouped queries.
    shapes = [(*query.shape[:2], *x.shape[2:]) for x in (query, key, value)]
    # A causal kernel skips the blocks above the diagonal.
    share = 0.5 if causal else 1
    forward, backward = share * sdpa_flop_count(*shapes), share * sdpa_backward_flop_count(result.shape, *shapes)
    found = sum(x.nbytes for x in inputs if x is not None and x.requires_grad)
    return _Route(
        [Kernel("attention", _bytes(inputs, result), forward, query.dtype)],
        [Kernel("attention_backward", _bytes(inputs, result, result) + found, backward, query.dtype)],
    )


def _after_copies(inputs: list[Any], causal: bool, strided: bool) -> _Route:
    """Keys and values repeated for each head of queries, and a contiguous mask."""
    query, key, value, mask = map(_without_values, inputs)
    groups = query.shape[1] // key.shape[1]
    repeated = [x.repeat_interleave(groups, 1) for x in (key, value)]
    copies = [Kernel("clone", _bytes(*pair)) for pair in zip((key, value), repeated, strict=True) if groups > 1]
    sums = [dataclasses.replace(copy, name="sum") for copy in copies]
    copies += [Kernel("clone", _bytes(mask) + mask.nbytes)] if strided else []
    fused = _fused([query, *repeated, mask], causal)
    return _Route(copies + fused.forward, fused.backward + sums, _bytes(repeated) - _bytes(key, value))


def _unfused(inputs: list[Any], rest: Any, options: Any) -> _Route:
    """torch's math kernel, run without values. It is in fp32 throughout, and keeps the scores."""
    query, key, value, mask = map(_without_values, inputs)
    wanted = [x for x in (query, key, value, mask) if x is not None and x.requires_grad]
    with _Recorder() as recorder, torch.autograd.graph.saved_tensors_hooks(recorder.save, _same):
        if mask is not None and mask.dtype is torch.bool:
            mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
        result = aten._scaled_dot_product_attention_math(query, key, value, mask, *rest, **options)[0]
        count = len(recorder.trace.kernels)
        if wanted:
            torch.autograd.grad(result, wanted, torch.empty_like(result))
    kernels = recorder.trace.kernels
    return _Route(kernels[:count], kernels[count:], recorder.trace.saved_bytes - _bytes(query, key, value))


def _without_values(tensor: Any) -> Any:
    if tensor is None:
        return None
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return like.requires_grad_(tensor.requires_grad)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
