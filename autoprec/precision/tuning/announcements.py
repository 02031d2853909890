"""What a run says about its plan: before warm-up, at its end, and at each later change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autoprec.core.config import AutoPrecConfig
from autoprec.core.figures import percent
from autoprec.core.journal import Journal
from autoprec.core.plan.plan import Entry, Plan
from autoprec.core.plan.policy import GROSS_ERROR
from autoprec.core.plan.summary import describe, text
from autoprec.core.progress import Progress

_NO_CURE = (
    "and no choice of modules in fp32 cures it. Training goes on with the best plan found. Look for an override, or "
    "for a cast to 16 bits in the model or the loss."
)


def announce(journal: Journal, plan: Plan, progress: Progress, config: AutoPrecConfig) -> None:
    """Before a run's first pass: say why it will be slow to start, or show the saved plan that spares it that."""
    if progress.warmup_left and not progress.calibrated:
        journal.say(
            "warming up: it compares your first batches with fp32. That takes as long as 10 to 20 ordinary steps, "
            "and more if it has to search, so a progress bar's first estimate is too long."
        )
    elif config.plan is not None and not progress.steps:
        journal.say(text(plan, is_saved=True))


def show_plan(journal: Journal, plan: Plan, progress: Progress, config: AutoPrecConfig, allowed: float) -> None:
    """Print and save the plan, and warn if it is slow, or if its error is more than is `allowed`."""
    error = plan.gradient_error
    journal.note("plan", str(plan), gradient_error=error, share_16bit=plan.share_16bit)
    journal.save_plan(plan)
    # A loss that is verified in part has an error too, which the plan does not claim.
    worst = error if error is not None else progress.out_of_reach
    if worst > allowed and not progress.unconfirmed:
        warn_inexact(journal, worst, config)
    if plan.estimate and plan.estimate.fp32_is_as_fast:
        advice = "If memory allows, set dtype to fp32."
        journal.warn("slow", f"fp32 would be about as fast as this plan. {plan.estimate} {advice}")


def tell_of_widening(journal: Journal, added: Sequence[Entry]) -> None:
    lines = "".join(f"\n  {line}" for line in describe(added))
    journal.note("plan_change", f"step {journal.step}: widened{lines}", modules=[entry.module for entry in added])


def tell_of_dropped_fusions(journal: Journal, before: Plan, after: Plan) -> None:
    for fusion in after.fusions:
        if fusion.dropped and fusion.kind in before.fused:
            journal.note("fusion", f"step {journal.step}: no longer fused: {fusion}, as {fusion.dropped}.")


def tell_of_waiting(journal: Journal, unconfirmed: Mapping[str, float], is_in_fp32: bool) -> None:
    what, error = list(unconfirmed.items())[-1]
    whose = "the gradient of a part of the model" if what.startswith("part") else "the gradient"
    meanwhile = "This step runs in fp32, and the" if is_in_fp32 else "The"
    message = f"step {journal.step}: {whose} is {percent(error)} off. {meanwhile} next such batch decides on a plan."
    journal.note("search", message, error=error)


def warn_inexact(journal: Journal, error: float, config: AutoPrecConfig) -> None:
    aim = percent(config.target_error or 0.0)
    if config.demands_tolerance or error > GROSS_ERROR:
        message = (
            f"the search could not reach the tolerance of {aim}: the gradient error is {percent(error)}, {_NO_CURE}"
        )
    else:
        message = (
            f"the gradient error is {percent(error)}. That is too small to change what a run learns, and no remedy "
            f"that is nearly free brings it under {aim}, so training goes on. To pay for that, set tolerance."
        )
    journal.warn("inexact", message, error=error)


def warn_of_part(journal: Journal, name: str, error: float, limit: float) -> None:
    found = f"the search could not reach the tolerance of {percent(limit)}: the gradient error of {name} is"
    journal.warn("inexact", f"{found} {percent(error)}, {_NO_CURE}", error=error)
