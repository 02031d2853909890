"""One export: fold a model, save it, and judge the folder as a user would load it."""

from __future__ import annotations

import dataclasses
import gc
import math
import shutil
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from autoprec.core.console import explained, note
from autoprec.core.figures import number, percent
from autoprec.tools.export.first_tokens import Coverage, FirstTokens, Frame
from autoprec.tools.export.flow import saved_weights
from autoprec.tools.export.folding import Folding, Refusal, fold_model, listed
from autoprec.tools.export.stress import Stress, StressTest
from autoprec.tools.inspection.batches import Keywords
from autoprec.tools.inspection.inference import (
    TOLERANCE,
    Ranges,
    answers,
    cast_weights,
    exact_answers,
    half_answers,
    measure_ranges,
)

# A folding is meant to be exact, so in fp32 it may use up only a part of the tolerance.
FP32_TOLERANCE = 0.005
_CHUNK = 2**20
_SMALLEST_SHARD = 400_000_000


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What was done, and how the reloaded folder compares with the original in fp32 on unseen inputs."""

    folding: Folding
    fp32_error: float
    fp16_error: float
    same_top: float | None
    after: Ranges
    stress: Stress | None
    first: Coverage | None


def export_model(
    load: Callable[[], Any],
    seen: Sequence[Keywords],
    unseen: Sequence[Keywords],
    folder: Path,
    merge: Callable[[Any], Any] = lambda model: model,
    frame: Frame | None = None,
    seconds: float = math.inf,
) -> Outcome:
    """Write the model that `load` gives, in fp32, to `folder`. Ranges come from `seen`, and the verdict from `unseen`.

    Only one model is in memory at a time, which is why this takes a function. `merge` removes its adapters. With a
    `frame`, the vocabulary's tokens are tried in first place, for up to `seconds`.
    """
    model = load()
    note("running the original in fp32")
    # Before the merge, so that a merge which changes the model is caught too.
    exact, stress_test = exact_answers(model, unseen), StressTest(model, unseen)
    model = merge(model)
    first_tokens = FirstTokens(model, unseen[0], frame, seconds) if frame else None
    worst = first_tokens.worst if first_tokens else []
    folding, model_class = fold_model(model, [*seen, *worst]), type(model)
    note("saving")
    with explained("cannot save the model"):
        _to_fp16(model)
        save_model(model, folder)
    original = weakref.ref(model)
    del model
    if original() is not None:
        gc.collect()

    note("reloading the folder, to check it in fp32")
    model = model_class.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    fp32_error, after = answers(model, unseen).error(exact), measure_ranges(model, [*unseen, *worst])
    note("checking it in fp16")
    half = half_answers(model, unseen)
    stress = stress_test.run(model) if half.finite else None
    first = first_tokens.run(model) if first_tokens and half.finite else None
    outcome = Outcome(folding, fp32_error, half.error(exact), half.same_top(exact), after, stress, first)
    _judge(outcome)
    return outcome


def save_model(model: Any, folder: Path) -> None:
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        # Many published settings load and work, yet fail the stricter check that saving makes.
        model.generation_config = type(generation)()
    # A file stays in memory until its last weight is cast, so a single one would lie there beside the whole fp16 model.
    model.save_pretrained(folder, max_shard_size=max(model.get_memory_footprint() // 4, _SMALLEST_SHARD))
    if generation is not None:
        generation.to_json_file(folder / "generation_config.json")
    for file in folder.glob("*.safetensors"):
        # safetensors lets only the owner read them.
        shutil.copymode(folder / "config.json", file)


def _to_fp16(model: Any) -> None:
    """Put the weights in a 16-bit dtype if it holds every one of them exactly, as it does for many checkpoints."""
    weights = [weight.detach().view(-1) for weight in saved_weights(model).values()]
    for dtype in (torch.float16, torch.bfloat16):
        if all(torch.equal(chunk.to(dtype).float(), chunk) for weight in weights for chunk in weight.split(_CHUNK)):
            del weights
            cast_weights(model, dtype)
            return


def _judge(outcome: Outcome) -> None:
    folding, after = outcome.folding, outcome.after
    if not outcome.fp32_error <= FP32_TOLERANCE:
        off = f"the saved model is {_off(outcome.fp32_error)} in fp32"
        if folding.lagging:
            raise Refusal(
                f"no exact folding exists. To fit the values in {listed(folding.before.overflowing)}, the inputs of "
                f"{listed(folding.lagging)} must shrink, and the config cannot scale their epsilon to match: {off}."
            )
        raise Refusal(f"{off}, so it depends on something that merging, folding or saving it does not keep.")
    if after.overflowing:
        raise Refusal(
            f"on inputs that were not used for the ranges, values in {listed(after.overflowing)} still overflow, and "
            f"reach {number(after.peak)}. Try --data with more varied inputs."
        )
    if not math.isfinite(outcome.fp16_error):
        raise Refusal(
            "every weight and activation fits fp16, yet the model gives NaN or an overflow error there. Its code "
            "holds a constant that fp16 cannot, such as a mask of -1e9 or a tiny epsilon, and no weight changes that."
        )
    folded = f" after folding those in {listed(folding.before.overflowing)}" * bool(folding.before.overflowing)
    if outcome.fp16_error > TOLERANCE:
        raise Refusal(
            f"every value fits fp16{folded}, yet the outputs are {_off(outcome.fp16_error)}, and the tolerance is "
            f"{percent(TOLERANCE)}. The cause is rounding, which no power of two changes. The largest activation "
            f"is {number(after.peak)}, in {listed([after.module])}."
        )
    # Rounding in first place is only reported: the tokens tried are the oddest, and how many depends on the machine.
    tests = {"shuffled tokens": outcome.stress, "tokens in first place": outcome.first and outcome.first.stress}
    for inputs, found in tests.items():
        if found and not math.isfinite(found.error):
            raise Refusal(f"on {inputs}, the model still overflows in fp16{folded}. Try --data with more inputs.")
    if (stress := outcome.stress) and stress.failed:
        raise Refusal(
            f"every value fits fp16{folded}, yet on shuffled tokens the outputs are {_off(stress.error)}, and the "
            f"tolerance is {percent(TOLERANCE)}. The model is too sensitive for fp16 at {stress.off:,} of "
            f"{stress.positions:,} positions, as where a large value changes its sign or a router is near a tie."
        )


def _off(error: float) -> str:
    return f"{percent(error)} off" if math.isfinite(error) else "not finite"
