"""Holding a call's outputs against fp32's, where there is no gradient to judge a plan by."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoprec.backends.shards import local
from autoprec.core.own_errors import tolerated
from autoprec.core.plan.plan import Entry, Plan, rounding_reason
from autoprec.core.plan.policy import Policy
from autoprec.core.tensors import HALVES, floats, to_host
from autoprec.precision.planning.isolate import isolate
from autoprec.precision.profiling.probe import Batch, Prober, Reference
from autoprec.precision.tuning.context import Context
from autoprec.precision.tuning.trials import ISOLATING_TRIALS

# The share of the tolerance that outputs may be off by. Healthy bf16 models are off by a percent or two.
_SHARE = {Policy.FP16: 0.2, Policy.BF16: 1.0}
# The share beyond which a run's outputs are in doubt. If stored, their error adds to that of the pass which uses them.
STORED_SHARE = 0.5
# A row of more values than this is an embedding or a vocabulary's logits, and no set of scores.
_MOST_SCORES = 32
# From this logit on, or from its sigmoid, 16 bits merge probabilities whose logits they still tell apart.
_SATURATING = 4.0
# Fewer rows may lie close together by chance.
_FEWEST_ROWS = 4
# Stored logits that are off by this much count as wholly wrong.
_NATS_FOR_ALL = 4.0
# So many values of a row are enough to find a typical one.
_SAMPLES = 1024

Measure = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Gives the error of a tensor against fp32's."""


class Use(enum.Enum):
    """What a call's outputs are for."""

    # The caller of a protected model may rank by them.
    PROTECTED = enum.auto()
    EVALUATED = enum.auto()
    # They are made before the plan is tuned, and a later loss may use them.
    STORED = enum.auto()
    # They are an auxiliary model's, which no gradient judges.
    ASSISTING = enum.auto()


def fit_outputs(context: Context, batch: Batch, use: Use, widens: bool, fast: Policy | None = None) -> float | None:
    """Widen the plan until the forward pass `batch` is within range, and if it `widens`, close to fp32 too.

    `fast` is the format in which it runs, if that is not the plan's.

    Returns None if it cannot be measured. Otherwise 0, or without `widens` the error, as a share of the tolerance.
    """
    prober, tuner, tolerance = context.prober, context.tuner, context.config.target_error
    seen: list[torch.Tensor] = []

    def run() -> Any:
        seen.clear()
        outputs = batch.run()
        seen.extend(judged_outputs(outputs))
        return outputs

    def error(measure: Measure) -> float:
        errors = [measure(a, b) for a, b in zip(seen, exact, strict=False) if a.shape == b.shape]
        return max(prober.ranks.gather(max(to_host(errors), default=0.0)))

    watched, before = dataclasses.replace(batch, run=run), tuner.plan
    # The call itself raises whatever is the caller's to see.
    with tolerated():
        reference, exact = prober.reference(watched), seen.copy()
        if not reference.finite:
            return None
        if use is Use.PROTECTED and tolerance:
            tuner.adopt(prober, tuner.plan.widened(_heads(prober, reference, exact)))
        if tuner.fit(prober, watched, reference, 1.0, calibrate=False).incurable or not tolerance:
            return 0.0
        if not widens:
            return error(_of_stored) / tolerance
        plan, measure = tuner.plan, _of_ranked if use is Use.PROTECTED else _relative
        is_strict = use in (Use.PROTECTED, Use.ASSISTING)
        if is_strict or error(measure) > tolerance:
            limit = tolerance * (_SHARE.get(fast or plan.fast, 1.0) if is_strict else STORED_SHARE)
            plan = _close_to_fp32(prober, watched, reference, plan, limit, lambda: error(measure))
        # After warm-up, the plan's ranges are those of training, which later steps are compared with.
        tuner.adopt(prober, plan if context.progress.warmup_left or plan.policies != before.policies else before)
        return 0.0
    return None


def _close_to_fp32(
    prober: Prober, batch: Batch, reference: Reference, plan: Plan, limit: float, last_error: Callable[[], float]
) -> Plan:
    """`plan`, under which `batch` has just run, widened until `last_error` finds the outputs of a pass close enough."""
    if (error := last_error()) <= limit:
        return plan
    reason, profile = rounding_reason(error, of_outputs=True), reference.profile

    def isolated(for_linear: Policy) -> Plan | None:
        def widened(names: Sequence[str]) -> Plan:
            policies = {name: for_linear if profile[name].linear else Policy.FP32 for name in names}
            return plan.widened(Entry(name, policy, "accuracy", reason) for name, policy in policies.items())

        def passes(names: Sequence[str]) -> bool:
            trial = prober.trial(batch, reference, widened(names).policies, 1.0, traced=False)
            return trial.finite and last_error() <= limit

        needed = isolate(list(profile), passes, ISOLATING_TRIALS)
        return None if needed is None else widened(needed)

    # No plan helps outputs that draw on noise which cannot be rewound.
    return isolated(Policy.FP32_RESULT) or isolated(Policy.FP32) or plan


def judged_outputs(outputs: Any) -> list[torch.Tensor]:
    """With those that plain objects hold, such as the mean of a VAE's latent distribution."""
    tensors = [local(tensor) for tensor in floats(outputs, deep=True)]
    # A loss beside other outputs may be near zero, where a relative error means nothing.
    return [tensor for tensor in tensors if tensor.ndim] or tensors


def saturates(tensor: torch.Tensor) -> bool:
    """Whether `tensor` has a few scores for each row, of which some are a probability near 1 or the logit of one."""
    if _rows(tensor).shape[-1] > _MOST_SCORES or _rows(tensor).ndim > 2:
        return False
    low, high = to_host(torch.aminmax(tensor.detach()))
    return high >= _SATURATING or (low >= 0 and 1 >= high >= 1 / (1 + math.exp(-_SATURATING)))


def _heads(prober: Prober, reference: Reference, exact: Sequence[torch.Tensor]) -> list[Entry]:
    """For the layers that give saturating scores. A single row would not show what rounding does to their order."""
    linear = (name for name in prober.models.modules if name in reference.profile and reference.profile[name].linear)
    last = {getattr(prober.models.modules[name], "out_features", None): name for name in linear}
    widths = {_rows(tensor).shape[-1] for tensor in exact if saturates(tensor)}
    reason = "its scores saturate, and would tie in 16 bits"
    return [Entry(last[width], Policy.FP32_RESULT, "accuracy", reason) for width in widths if width in last]


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, 1) if tensor.ndim < 2 or tensor.shape[-1] == 1 else tensor


def _of_ranked(found: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    if not saturates(exact):
        return _relative(found, exact)
    # The caller's own sigmoid would compute in the dtype of the scores.
    return torch.fmax(_relative(found, exact), _between_rows(found, exact)).clamp(min=float(found.dtype in HALVES))


def _of_stored(found: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    # A healthy model's embeddings have much in common too, so their differences may be twice as far off.
    error = torch.fmax(_relative(found, exact), _between_rows(found, exact) / 2)
    if exact.ndim < 2 or exact.shape[-1] <= _MOST_SCORES:
        return error
    # A ratio of probabilities is off by the logits' absolute error, however large they are.
    apart = (found.float() - exact).nan_to_num(0.0, 0.0, 0.0)
    return torch.fmax(error, (apart - apart.mean(-1, keepdim=True)).square().mean().sqrt() / _NATS_FOR_ALL)


def _between_rows(found: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """The error of what tells the rows apart, which is all that their order or their similarities depend on."""
    found, exact = _rows(found), _rows(exact).float()
    if exact.ndim > 2 or len(exact) < _FEWEST_ROWS:
        return exact.new_zeros(())
    apart, spread = (tensor - tensor.mean(0) for tensor in (found - exact, exact))
    return (apart.norm() / spread.norm().clamp(min=1e-6 * exact.norm())).nan_to_num(0.0, 0.0)


def _relative(found: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    usable = exact.abs() < 1e38
    apart, exact = (found.float() - exact).where(usable, 0.0), exact.float().where(usable, 0.0)
    error = apart.norm() / exact.norm()
    if exact.ndim > 1 and exact.shape[-1] > 1:
        # Logits may share an offset that hides their error, and that a softmax or a norm then takes away.
        centred = [tensor - tensor.mean(-1, keepdim=True) for tensor in (apart, exact)]
        error = torch.fmax(error, centred[0].norm() / centred[1].norm().clamp(min=1e-4 * exact.norm()))
        # A few logits far from the rest, as of a padded vocabulary, hide it too. Typical values are allowed more.
        typical = [_median_deviation(tensor).norm() for tensor in (apart, exact)]
        floor = 1e-4 * exact.norm() / math.sqrt(exact.shape[-1])
        error = torch.fmax(error, typical[0] / typical[1].clamp(min=floor) / 2)
    return error.nan_to_num(0.0, 0.0)


def _median_deviation(tensor: torch.Tensor) -> torch.Tensor:
    """For each row. Sorting, unlike `median`, is allowed under `torch.use_deterministic_algorithms`."""
    some = tensor[..., :: max(1, tensor.shape[-1] // _SAMPLES)]
    middle = slice(some.shape[-1] // 2, some.shape[-1] // 2 + 1)
    return (some - some.sort().values[..., middle]).abs().sort().values[..., middle]
