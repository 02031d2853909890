"""The fp32 pass's recorder: magnitudes at every site, forward and backward, by module."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from autoprec.backends.shards import gathered, local, shape_of
from autoprec.core.layers import linear_kind
from autoprec.core.plan.centred_keys import is_reflected
from autoprec.core.plan.profile import INPUT, OUTPUT, ModuleProfile, Profile, Range, Site, Work
from autoprec.core.tensors import HALVES, floats
from autoprec.precision.profiling.fp32 import InFp32, computes, run_in_fp32
from autoprec.precision.profiling.meter import is_fused_attention, product_flops
from autoprec.precision.profiling.stats_buffer import StatsBuffer
from autoprec.precision.profiling.tracker import Call, Tracker
from autoprec.precision.profiling.transforms import unwrapped


@dataclasses.dataclass
class _Record:
    """One module's tickets in the stats."""

    module: nn.Module
    caller: str | None
    leaf: bool = True
    flops: float = 0.0
    # The counts that make up its `Work`.
    work: Counter[str] = dataclasses.field(default_factory=Counter)
    # Under reentrant checkpointing a module has a graph only when it runs again.
    ran_without_graph: bool = False
    ranges: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    sensitivities: list[int] = dataclasses.field(default_factory=list)


class RangeRecorder(InFp32, Tracker):
    """Runs a pass in fp32 and builds its profile. `sensitivity` adds the scores that a search ranks by."""

    def __init__(self, sensitivity: bool = False) -> None:
        InFp32.__init__(self)
        Tracker.__init__(self)
        self.stats = StatsBuffer()
        self.in_forward = True
        self._sensitivity = sensitivity
        self._records: dict[str, _Record] = {}
        self._sites: list[tuple[Site, int]] = []
        # By the id of a weight.
        self._weight_gradients: dict[int, list[int]] = {}
        # Under `device_map`, each device's backward pass has a thread of its own.
        self._thread = threading.local()

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(self._thread, "measuring", False):
            return func(*args, **kwargs)
        output = run_in_fp32(func, args, kwargs)
        if self.in_forward and self.stack and computes(func):
            call = self.stack[-1]
            site = call.site(func)
            self._records[call.name].work["operations"] += 1
            result = next(floats(output), None)
            if result is not None:
                record = self._records[call.name]
                record.flops += product_flops(func, args, result)
                record.work.update(_attention_work(*args[:2]) if is_fused_attention(func) else {}, moved=result.numel())
                if not linear_kind(call.module):
                    self._sites.append(((call.name, site), self.stats.add_extent(result)))
        return output

    def entered(self, call: Call) -> None:
        caller = next((c.name for c in reversed(self.stack) if c.name != call.name), None)
        if call.name not in self._records:
            self._records[call.name] = _Record(call.module, caller)
            weight = getattr(call.module, "weight", None) if linear_kind(call.module) else None
            # An offloaded weight has no values until its module is called.
            if weight is not None and weight.dtype in (torch.float32, torch.bfloat16) and _has_values(weight):
                with self._aside():
                    self._add(call.name, "weight", self.stats.add_range(_stored(weight), sample_only=True))
        if caller is not None and self.in_forward:
            self._records[caller].leaf = False

    def left(self, call: Call, output: Any) -> None:
        record, result = self._records[call.name], next(floats(output), None)
        if result is None:
            return
        weighted = record.leaf and bool(record.flops or call.module._parameters)
        first = next(floats((call.args, call.kwargs)), None)
        source = first if weighted and record.flops else None
        if self.in_forward:
            record.work.update(calls=1, inputs=0 if first is None else first.numel(), outputs=result.numel())
            record.work["rows"] = max(record.work["rows"], math.prod(result.shape[:-1]))
        with self._aside():
            if self.in_forward:
                record.ran_without_graph |= not torch.is_grad_enabled()
                if source is not None:
                    self._sites.append(((call.name, INPUT), self.stats.add_extent(source)))
                ticket = self.stats.add_range(result) if weighted else self.stats.add_extent(result)
                self._sites.append(((call.name, OUTPUT), ticket))
                if weighted:
                    self._add(call.name, "output", ticket)
            if weighted and result.requires_grad and (self.in_forward or record.ran_without_graph):
                shape = _Marginals(result) if self._sensitivity and result.ndim > 1 else None
                result.register_hook(functools.partial(self._on_gradient, call.name, "gradient", shape))
                # A hook on a leaf, such as an input of the user's, would outlive this pass.
                if source is not None and source.grad_fn is not None:
                    source.register_hook(functools.partial(self._on_gradient, call.name, "input_gradient", None))

    def add_weight_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        with self._aside():
            tickets = [self.stats.add_extent(one) for one in floats(local(gradient))]
        self._weight_gradients.setdefault(id(weight), []).extend(tickets)

    def profile(self) -> Profile:
        """After the stats is settled."""
        peaks: dict[str, dict[str, float]] = {name: {} for name in self._records}
        nonfinite: dict[str, set[str]] = {name: set() for name in self._records}
        for (name, site), ticket in self._sites:
            extent = self.stats.extent(ticket)
            peaks[name][site] = max(peaks[name].get(site, 0.0), extent.peak)
            if not extent.high < math.inf:
                nonfinite[name].add(site)
        return {name: self._summary(r, peaks[name], nonfinite[name]) for name, r in self._records.items()}

    def _summary(self, record: _Record, peaks: dict[str, float], nonfinite: set[str]) -> ModuleProfile:
        ranges: dict[str, Any] = {
            field: functools.reduce(Range.merge, map(self.stats.range, tickets))
            for field, tickets in record.ranges.items()
        }
        scores = [self.stats.value(ticket) for ticket in record.sensitivities]
        weights = list(record.module.parameters(recurse=False))
        gradients = [one for weight in weights if record.flops for one in self._weight_gradients.get(id(weight), ())]
        trained = any(weight.requires_grad for weight in weights)
        return ModuleProfile(
            caller=record.caller,
            linear=linear_kind(record.module) is not None,
            leaf=record.leaf,
            has_16bit_weights=any(gathered(w).dtype in HALVES for w in weights),
            work=Work(**record.work, weights=sum(shape_of(weight).numel() for weight in weights), trained=trained),
            flops=record.flops,
            peaks=peaks,
            nonfinite=frozenset(nonfinite),
            weight_gradient_peak=max((self.stats.extent(t).peak for t in gradients), default=0.0),
            sensitivity=math.hypot(*(score for score in scores if math.isfinite(score))),
            **ranges,
        )

    def _on_gradient(self, name: str, field: str, output: _Marginals | None, gradient: torch.Tensor) -> None:
        if next(floats(gradient), None) is None:
            return
        with self._aside():
            self._add(name, field, self.stats.add_range(gradient))
            if output is not None:
                self._records[name].sensitivities.append(self.stats.add(output.times(_Marginals(gradient))))

    def _add(self, name: str, field: str, ticket: int) -> None:
        self._records[name].ranges.setdefault(field, []).append(ticket)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        self._thread.measuring = True
        try:
            yield
        finally:
            self._thread.measuring = False


def _has_values(weight: torch.Tensor) -> bool:
    return weight.numel() > 0 and not weight.is_meta


def _stored(weight: torch.Tensor) -> torch.Tensor:
    """`functional_call` may have put a transform's tensor in the weight's place."""
    return local(unwrapped(weight.detach()))


class _Marginals:
    """A tensor's norms by token and by feature. Keeping these until backward costs next to no memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        tensor = tensor.detach()
        self.tokens = torch.linalg.vector_norm(tensor, dim=-1).flatten()
        self.features = torch.linalg.vector_norm(tensor, dim=tuple(range(tensor.ndim - 1)))
        self.norm = torch.linalg.vector_norm(self.features)

    def times(self, other: _Marginals) -> torch.Tensor:
        """The norm of the elementwise product, if each tensor's magnitudes were token times feature."""
        tokens = torch.linalg.vector_norm(self.tokens / self.norm * other.tokens)
        result: torch.Tensor = tokens * torch.linalg.vector_norm(self.features * (other.features / other.norm))
        return result


def _attention_work(query: torch.Tensor, key: torch.Tensor) -> dict[str, int]:
    reflected = query.numel() + key.numel() if is_reflected(query.shape) else 0
    return {"keys": key.numel(), "reflected": reflected, "reflection_flops": 2 * reflected * query.shape[-1]}
