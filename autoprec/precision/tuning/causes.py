"""Naming the likely cause of a failure that is no matter of precision."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from autoprec.backends.shards import local
from autoprec.core.code import Code
from autoprec.core.journal import logger
from autoprec.core.layers import is_quantized
from autoprec.core.own_errors import is_own, raise_if_own
from autoprec.core.tensors import floats, to_host
from autoprec.core.wrapper import class_forward
from autoprec.errors import name_some
from autoprec.precision.profiling.nan_source import NanSource
from autoprec.precision.profiling.probe import Batch, Prober
from autoprec.precision.profiling.tracker import Call, Tracker
from autoprec.precision.regions.models import Models

_IGNORED_LABEL = -100

# Like the results of `explain` and `not_examined`, these go on from "a batch of step 7".
IN_FP32_TOO = "fails in fp32 too, so precision is not the cause: "
NOT_EXAMINED = (
    "has a loss that is not finite. Look for labels that are all -100, the log of zero, a division by zero, a CTC "
    "target longer than its frames, or an overflow outside the model. The next steps are measured, to name the cause."
)
# Why a loss is not verified. These go on from "because".
NO_MODEL_CALL = (
    "no call of a model that trains led to the loss. Call the model outside any compiled function, and under "
    "accelerate, prepare it with its optimizer and use accelerator.backward"
)
CALLS_IN_BACKWARD = (
    "the loss calls the model again from inside its backward pass, as a cached contrastive loss does, and that pass "
    "cannot be repeated in fp32"
)
NOT_RECORDED = (
    "a part of the loss cannot be recorded. It is computed in a compiled function, under torch.func, in a call that is "
    "given a cache or an iterator, or before the step's first call of a model"
)
NOT_REPRODUCED = (
    "a replay of the loss does not give its gradients. It depends on something that changes before the backward pass, "
    "such as weights that are swapped in for one call"
)


def cannot_measure(error: Exception) -> str:
    """The reason to give for a measuring pass that has raised `error`. Its traceback goes to the debug log."""
    raise_if_own(error)
    logger.debug("autoprec: a measuring pass raised.", exc_info=error)
    if isinstance(error, torch.OutOfMemoryError):
        return "a pass in fp32 does not fit in memory."
    source = "a bug in autoprec, and nothing in your model," if is_own(error) else "a measuring pass"
    return f"{source} raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def not_examined(reason: str) -> str:
    return f"is not finite, and cannot be run in fp32 to find out why: {reason.rstrip('.')}."


def going_on(reason: str) -> str:
    return (
        f"the gradients cannot be verified against fp32, because {reason.rstrip('.')}. Training goes on with master "
        "weights, the loss scale and recovery from overflow, but a loss of accuracy would go unnoticed."
    )


def explain(prober: Prober, batch: Batch) -> str:
    """Why `batch` is not finite in fp32. With several ranks, the one that knows most speaks."""
    return IN_FP32_TOO + _cause(prober, batch)


def _cause(prober: Prober, batch: Batch) -> str:
    inputs = model_inputs(prober, batch)
    certain = _nonfinite_input(inputs) or without_labels(inputs) or broken_weights(prober.models)
    if cause := next(filter(None, prober.ranks.gather(certain)), None):
        return cause
    origin = next(filter(None, prober.ranks.gather(prober.origin(batch))), None)
    if origin is None:
        return "its gradient is finite, but too large for an optimizer to square. Check its labels and inputs."
    return _from(origin)


def model_inputs(prober: Prober, batch: Batch) -> dict[str, Any]:
    capture = _Inputs()
    prober.track(batch, capture)
    return {**batch.inputs, **capture.inputs}


def without_labels(inputs: Mapping[str, Any]) -> str | None:
    for key, value in inputs.items():
        if "label" in key and isinstance(value, torch.Tensor) and bool((value == _IGNORED_LABEL).all()):
            length = f" (these rows have {value.shape[-1]} tokens)" if value.ndim > 1 else ""
            return (
                f"all {key} in it are {_IGNORED_LABEL}, so there is nothing to learn. Truncation has probably "
                f"cut the targets off: raise the length limit, max_length{length}, or drop such rows."
            )
    return None


def broken_weights(models: Models) -> str | None:
    # Packed 4-bit weights may be stored under a floating-point dtype.
    packed = {id(module.weight) for module in models.every_module().values() if is_quantized(module)}
    weights = {
        name: stored
        for name, weight in models.every_weight().items()
        if not weight.is_meta and id(weight) not in packed
        for stored in floats(local(weight).detach())
    }
    ends = to_host([end for weight in weights.values() for end in torch.aminmax(weight)])
    sizes = (abs(low) + abs(high) for low, high in zip(ends[::2], ends[1::2], strict=True))
    broken = [name for name, size in zip(weights, sizes, strict=True) if not size < float("inf")]
    if not broken:
        return None
    return (
        f"the weight {name_some(broken)} holds an infinity or a NaN. A checkpoint with values above 65,504 "
        "gets these when it is loaded as fp16: load it with dtype=torch.bfloat16 or dtype=torch.float32. "
        "Otherwise the checkpoint is damaged, or training has diverged."
    )


def _nonfinite_input(inputs: Mapping[str, Any]) -> str | None:
    for key, tensor in _leaves(inputs):
        # An additive mask holds -inf by design.
        if not bool((tensor < float("inf") if "mask" in key else tensor.isfinite()).all()):
            return f"its input {key!r} holds a NaN or an infinity. Clean or drop those rows."
    return None


def _leaves(inputs: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in inputs.items():
        if isinstance(value, Mapping):
            yield from _leaves({f"{key}.{inner}": item for inner, item in value.items()})
        else:
            yield from ((key, tensor) for tensor in floats(value))


def _from(origin: NanSource) -> str:
    if "ctc" in origin.operation:
        return (
            f"{origin} is infinite, as it is when a CTC target is longer than its input frames. Drop such rows, "
            "or set ctc_zero_infinity."
        )
    if "nll_loss" in origin.operation:
        return f"{origin} is not finite, as it is when all labels are {_IGNORED_LABEL}. Check this batch's labels."
    return f"the first value that is not finite comes from {origin}. Check what it is given in this batch."


class _Inputs(Tracker):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[str, Any] = {}

    def entered(self, call: Call) -> None:
        outermost = [one for one in self.stack if not isinstance(one.module, Code)][:1]
        if outermost and outermost[0] is call and not self.inputs:
            names = list(inspect.signature(class_forward(call.module)).parameters)[1:]
            names += [f"argument {index}" for index in range(len(names), len(call.args))]
            self.inputs = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
