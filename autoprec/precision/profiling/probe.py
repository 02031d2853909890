"""The passes that measure a batch: the fp32 reference, and trials of a plan against it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from autoprec._compat.features import Feature, lacking
from autoprec.backends.shards import local, shape_of
from autoprec.core.clock import now, without_collecting
from autoprec.core.memory import is_out_of_memory
from autoprec.core.own_errors import raise_if_own
from autoprec.core.plan.fusions import COMPILED
from autoprec.core.plan.policy import Policy
from autoprec.core.plan.profile import Profile, Site, merge_profiles
from autoprec.core.ranks import Ranks
from autoprec.core.sizes import Sizes
from autoprec.core.tensors import DTYPES, floats, is_overflow_error, to_host
from autoprec.errors import AutoPrecError
from autoprec.precision.gradient_hooks import without_hooks
from autoprec.precision.gradients import Gradients
from autoprec.precision.planning.cost import Costs, Usage
from autoprec.precision.planning.parts import Part
from autoprec.precision.profiling.agreement import failing_together
from autoprec.precision.profiling.conditions import alike_in_any_dtype, true_fp32
from autoprec.precision.profiling.fallbacks import FallbackRunner, Fallbacks, MemoryMode
from autoprec.precision.profiling.flex import dense_flex_attention
from autoprec.precision.profiling.fp32 import InFp32, NudgedFp32
from autoprec.precision.profiling.meter import Meter
from autoprec.precision.profiling.nan_source import NanSource, NanTracer
from autoprec.precision.profiling.paging import Paging
from autoprec.precision.profiling.ranges import RangeRecorder
from autoprec.precision.profiling.sketch import Sketches, distance, row_distances
from autoprec.precision.profiling.trace import Trace
from autoprec.precision.profiling.tracker import Tracker
from autoprec.precision.regions.models import Models
from autoprec.precision.snapshots.snapshot import Snapshots

_NUDGE = 1.00001

OutputKey = tuple[int, int]
"""One tensor of a call's outputs: its position among them, and their number."""


@dataclasses.dataclass(frozen=True)
class Batch:
    """A forward pass that can be repeated."""

    run: Callable[[], Any]
    # Whether `run` gives a loss to differentiate. Otherwise it gives any outputs.
    trains: bool = True
    inputs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Whether all its passes share a part of their graph, which no backward pass may free.
    shares_graph: bool = False
    # Of what it gives the models. A closure's are known once it has run.
    sizes: Sizes = dataclasses.field(default_factory=dict)
    # The kinds of skipping that its loss cannot notice.
    unread: tuple[str, ...] = ()

    def forward_only(self) -> Batch:
        """The same pass without a graph."""

        def run() -> Any:
            # Inference mode would hide the single operations from the profiler.
            with torch.inference_mode(False), torch.no_grad():
                return self.run()

        return dataclasses.replace(self, run=run, trains=False)


@dataclasses.dataclass(frozen=True)
class Reference:
    """A batch in fp32. All but `gradients` and `masked` is the same on every rank."""

    profile: Profile
    finite: bool
    gradients: torch.Tensor
    without_gradient: frozenset[int]
    # Whether any gradient is other than zero.
    has_gradient: bool = True
    # The outputs that hold a mask's -inf in fp32 too.
    masked: frozenset[OutputKey] = frozenset()
    # The modules that ran in 16 bits here too, because they fail in fp32.
    unverified: tuple[str, ...] = ()
    has_finite_gradients: bool = True
    # The loss's magnitude, as the mean over ranks. 0 for a batch that does not train.
    loss: float = 0.0


@dataclasses.dataclass(frozen=True)
class Trial:
    """A batch under a plan, the same on every rank."""

    finite: bool
    error: float
    in_fp16: Sequence[Site] = ()
    usage: Usage | None = None
    # Whether the loss or the outputs were finite, so that any fault lies in the backward pass.
    forward_is_finite: bool = True
    # The exception that ended the pass, as text.
    raised: str | None = None
    # As in `Reference`.
    loss: float = 0.0
    # This rank's sketch, if the pass was finite.
    gradients: torch.Tensor | None = dataclasses.field(default=None, compare=False, repr=False)


def is_broken(outputs: Any, device: torch.device, masked: Collection[OutputKey] | None = None) -> torch.Tensor:
    """1 if there is a NaN or an infinity in `outputs`, else 0. A mask's -inf may be in those that are `masked`,
    and with None in any that is no scalar."""
    broken, tensors = torch.zeros((), dtype=torch.bool, device=device), list(floats(outputs))
    for index, tensor in enumerate(tensors):
        low, high = torch.aminmax(tensor.detach())
        may_mask = tensor.ndim and (masked is None or (index, len(tensors)) in masked)
        broken = broken | ~((high if may_mask else torch.maximum(high, -low)) < math.inf).to(device)
    return broken


def _masked(outputs: Any) -> frozenset[OutputKey]:
    tensors = list(floats(outputs))
    lows = to_host([tensor.detach().min() for tensor in tensors]) if any(t.ndim for t in tensors) else []
    return frozenset((index, len(tensors)) for index, low in enumerate(lows) if low < -1e38)


@dataclasses.dataclass(frozen=True)
class Prober:
    models: Models
    snapshots: Snapshots
    ranks: Ranks
    gradients: Gradients
    fallbacks: Fallbacks = dataclasses.field(default_factory=Fallbacks)

    def reference(self, batch: Batch, sensitivity: bool = False) -> Reference:
        return self._runner.run(lambda memory: self._reference(batch, sensitivity, memory))

    def gradients_in_fp32(self, batch: Batch, nudged: bool = False) -> torch.Tensor:
        """The `gradients` of a `reference` alone. If `nudged`, fp32's last bits round otherwise in both passes."""
        mode, factor = (NudgedFp32, _NUDGE) if nudged else (InFp32, 1.0)

        def attempt(memory: MemoryMode) -> torch.Tensor:
            with self._quietly_in_fp32(batch, memory.offload) as sketches:
                with memory.running(self.models, Tracker()), mode():
                    self._backward(batch, batch.run(), factor)
                return sketches.rows() / factor

        return self._runner.run(attempt)

    def parts(self, batch: Batch, gradients: torch.Tensor, reference: Reference) -> list[Part]:
        """Each trained tensor in the sketch `gradients`, over all ranks. One that no optimizer holds is left out."""
        names = {id(weight): name for name, weight in self.models.named_parameters().items()}
        held = set(map(id, self.gradients.held or self.gradients.weights))
        rows = zip(self._trained(batch), *self.ranks.gather(row_distances(gradients, reference.gradients)), strict=True)
        return [
            Part(
                names.get(id(weight), "a weight of the loss"),
                shape_of(weight).numel(),
                *map(sum, zip(*norms, strict=True)),
            )
            for weight, *norms in rows
            if id(weight) in held
        ]

    def trial(
        self,
        batch: Batch,
        reference: Reference,
        policies: Mapping[str, Policy],
        scale: float,
        traced: bool,
        costs: Costs | None = None,
        fusions: tuple[str, ...] = (),
    ) -> Trial:
        """`traced` notes the sites that run in fp16. With `costs`, the pass's kernels are added up too."""
        trace, raised = Trace(), None
        meter = Meter(costs, self.models.every_weight().values()) if costs else None
        try:
            with self._quietly(batch) as sketches, self.models.trying(policies, measuring=True, fusions=fusions):
                with meter.running() if meter else _NOTHING:
                    with trace.tracking(self.models) if traced else _NOTHING, trace if traced else _NOTHING:
                        outputs = batch.run()
                    self._backward(batch, outputs, scale)
                broken = is_broken(outputs, self.ranks.device, reference.masked) | bool(trace.refused)
                gradients = sketches.rows() / scale
                loss = self._magnitude(batch, outputs)
        except Exception as error:
            if not self.may_be_precision(error):
                raise
            broken, raised = torch.ones((), device=self.ranks.device), f"{type(error).__name__}: {error}"
            gradients, loss = reference.gradients, broken
        failed, mean_loss, apart, size = self.ranks.mean([broken, loss, *distance(gradients, reference.gradients)])
        finite = not failed and math.isfinite(apart)
        in_fp16 = self._union(list(trace.in_fp16)) if traced else ()
        usage = self.ranks.gather(meter.usage)[0] if meter else None
        raised = next(filter(None, self.ranks.gather(raised)), None) if failed else None
        relative = (math.sqrt(apart / size) if size else 0.0) if finite else math.inf
        return Trial(finite, relative, in_fp16, usage, not failed, raised, mean_loss, gradients if finite else None)

    def may_be_precision(self, error: BaseException) -> bool:
        """Whether a wider plan could cure the exception of a 16-bit pass. Only a pass in fp32 can tell for sure."""
        raise_if_own(error)
        # A rank that has left such a pass early would keep the others waiting.
        if self.models.backend.calls_need_all_ranks:
            return is_overflow_error(error)
        return isinstance(error, Exception) and not (is_out_of_memory(error) or isinstance(error, AutoPrecError))

    def origin(self, batch: Batch) -> NanSource | None:
        """Where this rank's infinity or NaN arises, for a batch that fails in fp32."""
        origins = NanTracer()
        found_in: list[NanSource | None] = []
        with self._quietly_in_fp32(batch) as sketches:
            sketches.listener = lambda weight, gradient: found_in.append(origins.of([gradient]))
            with InFp32(), origins.tracking(self.models), origins:
                outputs = batch.run()
                # Only a mask's -inf would be no fault of the outputs.
                found = origins.of(outputs) if is_broken(outputs, self.ranks.device) else None
                self._backward(batch, outputs, 1.0)
            sketches.rows()
            return next(filter(None, (found, *found_in)), None)

    def sites_in_fp16(self, batch: Batch, policies: Mapping[str, Policy]) -> list[Site]:
        return self._union(list(self._traced(batch, policies, Trace()).in_fp16))

    def faults(self, batch: Batch, profile: Profile, policies: Mapping[str, Policy]) -> list[Site]:
        """The forward sites that overflow under `policies`, with noise from the run's own kernels."""
        found = self._union(self._traced(batch, policies, Trace(profile), own_noise=True).faults())
        if found or not (fusions := self.models.precision.fusions):
            return found
        # An entry for such a module also takes its fusion off.
        return self._union(self._traced(batch, policies, Trace(profile), own_noise=True, fusions=fusions).faults())

    def seconds(self, batch: Batch, policies: Mapping[str, Policy], scale: float, fusions: tuple[str, ...]) -> float:
        """How long a pass takes that nothing watches."""
        with self._as_a_real_pass(batch, policies, fusions) as sketches, without_collecting():
            sketches.are_wanted = False
            start = now(self.ranks.device)
            self._backward(batch, batch.run(), scale)
            seconds = now(self.ranks.device) - start
        return max(self.ranks.gather(seconds))

    def unwatched(
        self, batch: Batch, reference: Reference, policies: Mapping[str, Policy], scale: float, fusions: tuple[str, ...]
    ) -> Trial:
        """A `trial` that nothing watches, so that its layers can be compiled. It has no figure but its error."""
        with self._as_a_real_pass(batch, policies, fusions) as sketches:
            self._backward(batch, batch.run(), scale)
            gradients = sketches.rows() / scale
        apart, size = self.ranks.mean(distance(gradients, reference.gradients))
        error = (math.sqrt(apart / size) if size else 0.0) if math.isfinite(apart) else math.inf
        return Trial(math.isfinite(apart), error, gradients=gradients)

    def forward_in_fp32(self, batch: Batch, fusions: tuple[str, ...]) -> None:
        with self._quietly(batch := batch.forward_only()), self.in_fp32(fusions), InFp32():
            batch.run()

    @property
    def device_name(self) -> str:
        return "CPU" if self.ranks.device.type == "cpu" else torch.cuda.get_device_name(self.ranks.device)

    def dry_run(self, batch: Batch) -> None:
        """Run `batch` forward under the plan that is in force, and leave no trace of it."""
        with self._quietly(batch), torch.no_grad() if self.models.backend.expects_backward else _NOTHING:
            batch.run()

    def rehearse(self, batch: Batch, scale: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of `batch` and its sketch, just as a real pass would give them."""
        with self._quietly(batch, own_noise=True) as sketches:
            self._backward(batch, loss := batch.run(), scale)
            return loss.detach().float().sum(), sketches.rows() / scale

    def track(self, batch: Batch, tracker: Tracker) -> None:
        """Run `batch` forward for `tracker` to see, in fp32, where no precision can be at fault."""
        with self._quietly_in_fp32(batch), InFp32(), tracker.tracking(self.models):
            outputs = batch.run()
            if self.models.backend.expects_backward:
                self._backward(batch, outputs, 1.0)

    @contextlib.contextmanager
    def in_fp32(self, fusions: tuple[str, ...] = ()) -> Iterator[None]:
        """All that an fp32 pass needs apart from its dispatch mode."""
        models, dtype = self.models, DTYPES[self.models.precision.fast]
        with (
            models.trying({}, fast=Policy.FP32, measuring=True, fusions=fusions),
            self.fallbacks.half_only.in_16_bits(models, dtype),
            dense_flex_attention(),
            true_fp32(models.precision.device_type),
            torch.compiler.set_stance("force_eager"),
        ):
            yield

    @property
    def _runner(self) -> FallbackRunner:
        return FallbackRunner(self.models, self.snapshots, self.ranks, self.fallbacks)

    def _reference(self, batch: Batch, sensitivity: bool, memory: MemoryMode) -> Reference:
        recorder, parameters = RangeRecorder(sensitivity), self._trained(batch)
        with self._quietly_in_fp32(batch, memory.offload) as sketches:
            sketches.listener = recorder.add_weight_gradient
            with memory.running(self.models, recorder), recorder:
                outputs = batch.run()
                recorder.in_forward = False
                self._backward(batch, outputs, 1.0)
            gradients, missing = sketches.rows(), sketches.missing()
            broken = recorder.stats.add(is_broken(outputs, self.ranks.device))
            spoilt = recorder.stats.add(~gradients.square().sum().isfinite())
            nonzero = recorder.stats.add(gradients.any())
            loss = recorder.stats.add(self._magnitude(batch, outputs))
            recorder.stats.fetch()
        # No plan may widen these, and their figures are not fp32's.
        half_only = self.fallbacks.half_only.with_their_parts(self.models)
        own = {name: module for name, module in recorder.profile().items() if name not in half_only}
        figures = map(recorder.stats.value, (broken, spoilt, nonzero, loss))
        gathered = self.ranks.gather((own, missing, *figures))
        profiles, idle, failed, failed_backward, has_gradient, losses = zip(*gathered, strict=True)
        return Reference(
            profile=merge_profiles(list(profiles)),
            finite=not any((*failed, *failed_backward)),
            has_finite_gradients=not any(failed_backward),
            gradients=gradients,
            without_gradient=frozenset(id(parameters[i]) for i in set.intersection(*idle)),
            has_gradient=any(has_gradient),
            masked=_masked(outputs),
            unverified=tuple(self.fallbacks.half_only.names(self.models)),
            loss=sum(losses) / len(losses),
        )

    @contextlib.contextmanager
    def _quietly_in_fp32(self, batch: Batch, offload: bool = False) -> Iterator[Sketches]:
        """On a full device, such a pass pages what it does not need."""
        can_page = not (self.models.backend.moves_weights or lacking(Feature.RECORDS))
        paging = Paging().running() if (offload or self.fallbacks.offload) and can_page else _NOTHING
        with paging, self._quietly(batch, in_fp32=True) as sketches, self.in_fp32():
            yield sketches

    @contextlib.contextmanager
    def _as_a_real_pass(
        self, batch: Batch, policies: Mapping[str, Policy], fusions: tuple[str, ...]
    ) -> Iterator[Sketches]:
        """An earlier pass has shown what has to be undone."""
        with (
            self._quietly(batch, is_timed=True) as sketches,
            self.models.trying(policies, fusions=fusions),
            torch.compiler.set_stance("default" if COMPILED in fusions else "force_eager"),
        ):
            yield sketches

    def _traced(
        self,
        batch: Batch,
        policies: Mapping[str, Policy],
        trace: Trace,
        own_noise: bool = False,
        fusions: tuple[str, ...] = (),
    ) -> Trace:
        # The loss may need a graph, as a penalty does.
        graph = torch.no_grad() if self.models.backend.expects_backward else _NOTHING
        trying = self.models.trying(policies, measuring=True, fusions=fusions)
        try:
            with self._quietly(batch, own_noise), trying, trace.tracking(self.models), graph, trace:
                batch.run()
        except Exception as error:
            if not self.may_be_precision(error):
                raise
            if trace.raised:
                trace.note_exception()
        return trace

    def _trained(self, batch: Batch) -> list[torch.Tensor]:
        return [weight for weight in self.gradients.weights if weight.requires_grad] if batch.trains else []

    def _magnitude(self, batch: Batch, loss: Any) -> torch.Tensor:
        return local(loss.detach()).float().mean().abs() if batch.trains else torch.zeros((), device=self.ranks.device)

    def _backward(self, batch: Batch, loss: Any, scale: float) -> None:
        torch.clear_autocast_cache()
        if batch.trains and loss.requires_grad:
            self.gradients.trial_backward(loss.float().mean() * scale, retain_graph=batch.shares_graph)

    def _union(self, sites: list[Site]) -> list[Site]:
        return list(dict.fromkeys(site for found in self.ranks.gather(sites) for site in found))

    @contextlib.contextmanager
    def _quietly(
        self, batch: Batch, own_noise: bool = False, is_timed: bool = False, in_fp32: bool = False
    ) -> Iterator[Sketches]:
        """Nothing that `batch` does in here reaches the run, or compiles. An exception leaves it on every rank."""
        with contextlib.ExitStack() as stack:
            stack.push(self._after_pass)
            stack.enter_context(failing_together(self.ranks))
            stack.enter_context(self.models.backend.measuring())
            stack.enter_context(
                self.snapshots.undone() if is_timed else self.snapshots.watched(batch.run, batch.trains)
            )
            stack.enter_context(self.gradients.set_aside())
            stack.enter_context(without_hooks(self.gradients.weights))
            sketches = Sketches(self._trained(batch), self.ranks.device)
            stack.enter_context(sketches.taking(self.models.backend.shards_gradients, in_fp32))
            stack.enter_context(_NOTHING if own_noise or is_timed else alike_in_any_dtype())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(dense_flex_attention())
            stack.enter_context(self.models.in_a_pass())
            stack.enter_context(self.models.no_autocast())
            # Inside a user's autocast block, cast weights would be cached from one pass to the next.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            yield sketches

    def _after_pass(self, failure: type[BaseException] | None, *details: Any) -> None:
        if failure:
            self.models.backend.after_failed_pass(is_real=False)


_NOTHING = contextlib.nullcontext()
