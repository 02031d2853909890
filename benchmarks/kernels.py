"""The kernels that a GPU would launch for a piece of code, listed at torch's dispatcher on any device."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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


@dataclasses.dataclass
class Trace:
    kernels: list[Kernel] = dataclasses.field(default_factory=list)
    # What autograd keeps for the backward pass, apart from the weights themselves.
    saved_bytes: float = 0.0

    @property
    def share_in_16_bits(self) -> float:
        """Of the FLOPs of all products: linear layers, experts, convolutions and attention."""
        narrow = sum(kernel.flops for kernel in self.kernels if kernel.dtype is not torch.float32)
        return narrow / (sum(kernel.flops for kernel in self.kernels) or math.nan)


@contextlib.contextmanager
def tracing(weights: Iterable[torch.Tensor] = ()) -> Iterator[Trace]:
    """Lists every operation in the block, views aside. `weights` do not count as saved activations."""
    recorder = _Recorder()
    counted = {weight.untyped_storage().data_ptr() for weight in weights}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in counted:
            counted.add(storage.data_ptr())
            recorder.trace.saved_bytes += storage.nbytes()
        return tensor.detach()

    with _attention_as_on_cuda(recorder), torch.autograd.graph.saved_tensors_hooks(pack, _same), recorder:
        yield recorder.trace


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()
        self._paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        output = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        passive = func.is_view or torch.Tag.inplace_view in func.tags or func.namespace in ("profiler", "prim")
        if not (self._paused or passive or "empty" in name or name in _NO_KERNEL):
            moved = _traffic(func, args, kwargs or {}, output)
            self.trace.kernels.append(Kernel(name, moved, *_work(name, args, output)))
        return output

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False


def _bytes(*values: Any) -> int:
    """A broadcast dimension is read once."""
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    tensors = [tensor._values() if tensor.is_sparse else tensor for tensor in tensors]
    return sum(
        tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors
    )


def _traffic(func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> int:
    name = func.overloadpacket.__name__
    if name in _LOOKUPS:
        return _bytes(args[1:], output, output)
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
    if "grouped_mm" in name:
        left, right = args[:2]
        # With two flat operands, the groups divide the dimension that is summed.
        groups = output.shape[0] if left.dim() == right.dim() == 2 else 1
        return 2 * output.numel() * left.shape[-1] / groups, left.dtype
    if name == "convolution":
        inputs, weight, transposed = args[0], args[1], args[6]
        return 2 * (inputs if transposed else output).numel() * weight[0].numel(), weight.dtype
    if name == "convolution_backward":
        gradient, inputs, weight, transposed, wanted = *args[:3], args[7], args[10]
        return 2 * (inputs if transposed else gradient).numel() * weight[0].numel() * sum(wanted[:2]), weight.dtype
    return 0.0, None


@contextlib.contextmanager
def _attention_as_on_cuda(recorder: _Recorder) -> Iterator[None]:
    """A CPU picks its attention kernel by other rules: a bias with a gradient, as in T5, sends it to the slow one."""

    def attend(query: Any, key: Any, value: Any, mask: Any = None, *rest: Any, **options: Any) -> torch.Tensor:
        # CUDA's one fused kernel for fp32 does not take grouped queries.
        if query.dtype is torch.float32 and options.get("enable_gqa") and query.shape[-3] != key.shape[-3]:
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                return _attention(query, key, value, mask, *rest, **options)
        return _FusedAttention.apply(recorder, rest, options, query, key, value, mask)

    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl("scaled_dot_product_attention", attend, key)
        yield
    finally:
        library._destroy()


def _attention(*args: Any, **options: Any) -> torch.Tensor:
    return aten.scaled_dot_product_attention.default._op_dk(
        torch._C.DispatchKey.CompositeImplicitAutograd, *args, **options
    )


class _FusedAttention(torch.autograd.Function):
    """Computes as the device does, and is listed as one kernel each way that keeps no scores."""

    @staticmethod
    def forward(ctx: Any, recorder: _Recorder, rest: Any, options: Any, *inputs: Any) -> torch.Tensor:
        query, key, value, _ = inputs
        with recorder.paused(), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
            ctx.inputs = [x if x is None else x.detach().requires_grad_(x.requires_grad) for x in inputs]
            ctx.output = _attention(*ctx.inputs, *rest, **options)
        output = ctx.output.detach()
        ctx.save_for_backward(*inputs, output)
        # A causal kernel skips the blocks above the diagonal.
        scores = math.prod(query.shape[:-1]) * key.shape[-2] * (0.5 if len(rest) > 1 and rest[1] else 1)
        ctx.recorder, ctx.flops = recorder, 2 * scores * (query.shape[-1] + value.shape[-1])
        recorder.trace.kernels.append(Kernel("attention", _bytes(inputs, output), ctx.flops, query.dtype))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        wanted = [x for x, needed in zip(ctx.inputs, ctx.needs_input_grad[3:], strict=True) if needed]
        with ctx.recorder.paused():
            found = list(torch.autograd.grad(ctx.output, wanted, gradient))
        # Five products to the forward pass's two, since it computes the scores again.
        moved = _bytes(ctx.saved_tensors, gradient, found)
        ctx.recorder.trace.kernels.append(Kernel("attention_backward", moved, 2.5 * ctx.flops, gradient.dtype))
        return None, None, None, *(found.pop(0) if needed else None for needed in ctx.needs_input_grad[3:])


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
