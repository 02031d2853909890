"""Inference in plain fp16: how far its outputs lie from fp32's, and how close its values come to the limit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import nn

from autoprec.core.layers import linear_kind
from autoprec.core.plan.names import bare
from autoprec.core.plan.policy import FP16_MAX
from autoprec.core.tensors import cast
from autoprec.errors import AutoPrecError
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.tools.inspection.batches import Keywords
from autoprec.tools.inspection.unrounded import UnroundedPass, is_packed, outputs
from autoprec.tools.reporting.findings import InferenceFinding

TOLERANCE = 0.02
"""The largest error of the outputs against fp32 that counts as right."""

# Whole logits over a large vocabulary can take as much memory as the model.
_KEPT_COLUMNS = 4096


@dataclasses.dataclass(frozen=True)
class Answers:
    """A model's outputs on some batches: its logits if it has any, and otherwise all that it returns."""

    values: dict[str, list[torch.Tensor]]
    """By name, a matrix for each batch, with a row for each position."""
    top: torch.Tensor | None
    """The index of the largest logit at each position."""
    finite: bool

    def error(self, exact: Answers) -> float:
        """The distance from `exact` as a share of its length, for the output where that is largest."""
        if not self.finite:
            return math.inf
        return max(float(self.position_errors(exact, key).square().mean().sqrt()) for key in exact.values)

    def position_errors(self, exact: Answers, key: str) -> torch.Tensor:
        """Each position's distance from `exact` in one output, as a share of a typical position's length."""
        distances, lengths = [], []
        for found, wanted in zip(self.values[key], exact.values[key], strict=True):
            # Some models rule tokens out with the lowest number that their dtype has.
            real = wanted > torch.finfo(torch.float32).min
            distances.append((found - wanted).where(real, 0).double().norm(dim=1))
            lengths.append(wanted.where(real, 0).double().norm(dim=1))
        return torch.cat(distances) / torch.cat(lengths).square().mean().sqrt().clamp_min(1e-30)

    def same_top(self, exact: Answers) -> float | None:
        return None if self.top is None or exact.top is None else float((self.top == exact.top).float().mean())


def check_inference(model: nn.Module, batches: Sequence[Keywords]) -> InferenceFinding:
    """How an fp32 model fares after `.half()`. It is left in fp16."""
    exact, ranges = exact_answers(model, batches), measure_ranges(model, batches)
    half = half_answers(model, batches)
    error, same_top = (half.error(exact), half.same_top(exact)) if half.finite else (None, None)
    return InferenceFinding(error, same_top, ranges.peak, ranges.overflowing, TOLERANCE)


def half_answers(model: nn.Module, batches: Sequence[Keywords]) -> Answers:
    """The outputs after `.half()`, with no autocast. The model is left in fp16."""
    cast_weights(model, torch.float16)
    try:
        return answers(model, batches, torch.float16)
    except RuntimeError as error:
        # The model's code holds a constant that fp16 cannot.
        if "without overflow" not in str(error):
            raise
        return Answers({}, None, finite=False)


def answers(
    model: nn.Module, batches: Sequence[Keywords], dtype: torch.dtype = torch.float32, columns: int = _KEPT_COLUMNS
) -> Answers:
    """The outputs of a model whose weights are in `dtype`, in at most this many evenly spaced columns."""
    compute_in(model, dtype)
    values: dict[str, list[torch.Tensor]] = {}
    tops, finite = [], True
    # Some models draw at random even in evaluation, as a masked autoencoder does.
    torch.manual_seed(0)
    with torch.no_grad(), rehearsal(next(model.parameters()).device.type, dtype):
        for batch in batches:
            found = outputs(model(**cast(dict(batch), dtype, only=(torch.float32,))))
            if "logits" in found:
                found = {"logits": found["logits"]}
                tops.append(found["logits"].argmax(-1).flatten().cpu())
            for key, tensor in found.items():
                tensor = torch.atleast_1d(tensor)
                finite = finite and bool(tensor.max().isfinite())
                kept = tensor[..., :: math.ceil(tensor.shape[-1] / columns)]
                values.setdefault(key, []).append(kept.reshape(-1, kept.shape[-1]).to("cpu", torch.float32, copy=True))
    return Answers(values, torch.cat(tops) if tops else None, finite)


def exact_answers(model: nn.Module, batches: Sequence[Keywords]) -> Answers:
    """`answers` for the fp32 model that others are compared with."""
    exact = answers(model, batches)
    if not exact.finite:
        raise AutoPrecError(
            "the model gives infinities or NaN in fp32 too, so precision is not the cause. "
            "Check its weights and the data."
        )
    return exact


@dataclasses.dataclass(frozen=True)
class Ranges:
    """How the values that a model would hold in fp16 compare with fp16's limit."""

    peak: float
    """The largest activation."""
    module: str
    """Where that is."""
    overflowing: tuple[str, ...]
    """The modules where an activation first passes the limit, in running order, and those with a weight beyond it."""
    peaks: dict[str, float] = dataclasses.field(default_factory=dict)
    """The largest activation of each module."""

    @property
    def headroom(self) -> float:
        return FP16_MAX / max(self.peak, 1e-30)

    @classmethod
    def of(cls, finished: UnroundedPass) -> Ranges:
        peaks = finished.peaks
        beyond = list(finished.overflowing)
        for name, weight in finished.model.named_parameters():
            if (
                weight.dtype is torch.float32
                and weight.numel()
                and not is_packed(weight)
                and largest(weight) > FP16_MAX
            ):
                beyond.append(name.rpartition(".")[0])
        module = max(peaks, key=peaks.__getitem__, default="")
        return cls(peaks.get(module, 0.0), module, tuple(dict.fromkeys(map(bare, beyond))), peaks)


def measure_ranges(model: nn.Module, batches: Sequence[Keywords]) -> Ranges:
    compute_in(model, torch.float16)
    measuring = UnroundedPass(model)
    for batch in batches:
        measuring.run(batch)
    return Ranges.of(measuring)


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """What `model.to(dtype)` does, which transformers refuses for a quantized model."""
    # In order of address, so that each mapped file is let go before the next one is begun.
    for tensor in sorted((*model.parameters(), *model.buffers()), key=torch.Tensor.data_ptr):
        if tensor.is_floating_point() and not is_packed(tensor):
            tensor.data = tensor.data.to(dtype)


def compute_in(model: nn.Module, dtype: torch.dtype) -> None:
    """Set the dtype that 4-bit layers multiply in, which does not follow that of the other weights."""
    for layer in model.modules():
        if linear_kind(layer) == "4bit":
            vars(layer).update(compute_dtype=dtype, compute_type_is_set=True)


def largest(tensor: torch.Tensor) -> float:
    """The largest magnitude, found without a copy."""
    low, high = tensor.detach().aminmax()
    return max(-float(low), float(high))
