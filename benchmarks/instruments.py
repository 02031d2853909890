"""Measurements that take nothing from autoprec's own estimates."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_PRODUCTS = {aten.mm: 0, aten.addmm: 1, aten.addmm_: 1}
_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def gradients(model: nn.Module, scale: float = 1.0) -> dict[str, torch.Tensor]:
    return {name: w.grad.float() / scale for name, w in model.named_parameters() if w.grad is not None}


def gradient_error(found: Mapping[str, torch.Tensor], exact: Mapping[str, torch.Tensor]) -> float:
    """|g - g32| / |g32| over all parameters, and infinite if `found` is not finite."""
    distance = sum(
        float((found.get(k, 0.0) - g.to(found.get(k, g).device)).double().square().sum()) for k, g in exact.items()
    )
    error = math.sqrt(distance / sum(float(g.double().square().sum()) for g in exact.values()))
    return error if math.isfinite(error) else math.inf


class LinearFlops(TorchDispatchMode):
    """The FLOPs of two-dimensional matrix products, forward and backward, by the dtype of their operands."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented
        output = func(*args, **(kwargs or {}))
        position = 0 if "gemm_4bit" in func.name() else _PRODUCTS.get(func.overloadpacket)
        if position is not None:
            self.flops[_NAMES[args[position].dtype]] += 2 * output.numel() * args[position].shape[-1]
        return output

    def shares(self) -> dict[str, float]:
        return {name: self.flops[name] / self.flops.total() for name in _NAMES.values()}


class HostSyncs:
    """Counts the calls that make the host wait for a device, on a CPU too."""

    _METHODS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__")

    def __init__(self) -> None:
        self.count = 0

    def __enter__(self) -> HostSyncs:
        self._own = {name: vars(torch.Tensor)[name] for name in self._METHODS if name in vars(torch.Tensor)}
        for name in self._METHODS:
            setattr(torch.Tensor, name, self._counted(getattr(torch.Tensor, name)))
        return self

    def __exit__(self, *error: object) -> None:
        for name in self._METHODS:
            if name in self._own:
                setattr(torch.Tensor, name, self._own[name])
            else:
                delattr(torch.Tensor, name)

    def _counted(self, method: Any) -> Any:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.count += 1
            return method(*args, **kwargs)

        return counted


def syncs_in(run: Callable[[], object], device: str) -> int:
    """How often `run` makes the host wait. CUDA's debug mode also sees the waits inside torch's kernels."""
    if device != "cuda":
        with HostSyncs() as syncs:
            run()
        return syncs.count
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing CUDA operation" in str(warning.message) for warning in caught)


def now() -> float:
    """The time once the device has finished its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class PeakBytes(TorchDispatchMode):
    """The most bytes held in tensors at once, counting those in `held` and all made inside the block."""

    def __init__(self, held: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known: set[int] = set()
        for tensor in held:
            self._note(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided:
                self._note(tensor)
        return output

    def _note(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._known:
            self._known.add(id(storage))
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._forget, id(storage), storage.nbytes())

    def _forget(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.now -= size


def exact_attention() -> contextlib.AbstractContextManager[Any]:
    """For an fp32 reference. CUDA's fused fp32 kernel is several percent off where the keys share a large offset."""
    return sdpa_kernel(SDPBackend.MATH) if torch.cuda.is_available() else contextlib.nullcontext()
