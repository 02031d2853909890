"""What a run says about its plan: before warm-up, at its end, and at each later change."""

from __future__ import annotations

from collections.abc import Sequence

from autoprec.core.config import AutoPrecConfig
from autoprec.core.figures import percent
from autoprec.core.journal import Journal
from autoprec.core.plan.plan import Entry, Plan
from autoprec.core.plan.summary import describe
from autoprec.core.progress import Progress


def announce(journal: Journal, plan: Plan, progress: Progress, config: AutoPrecConfig) -> None:
    """Before a run's first pass: say why it will be slow to start, or show the saved plan that spares it that."""
    if progress.warmup_left and not progress.calibrated:
        journal.say(
            "warming up: it holds your first batches against fp32. That takes as long as 5 to 30 ordinary steps, "
            "and more if it has to search, so a progress bar's first estimate is too long."
        )
    elif config.plan is not None and not progress.steps:
        journal.say(f"{plan}\n  (all as measured when the saved plan was made)")


def show_plan(journal: Journal, plan: Plan, progress: Progress, config: AutoPrecConfig) -> None:
    """Print and save the plan, and warn if it is inexact or slow."""
    error, tolerance = plan.gradient_error, config.tolerance
    journal.note("plan", str(plan), gradient_error=error, share_16bit=plan.share_16bit)
    journal.save_plan(plan)
    # A loss that is verified in part has an error too, which the plan does not claim.
    worst = error if error is not None else progress.out_of_reach
    if tolerance is not None and worst > tolerance:
        warn_inexact(journal, worst, tolerance)
    if plan.estimate and plan.estimate.fp32_is_as_fast:
        advice = "If memory allows, set dtype to fp32."
        journal.warn("slow", f"fp32 would be about as fast as this plan. The {plan.estimate}. {advice}")


def tell_of_widening(journal: Journal, added: Sequence[Entry]) -> None:
    lines = "".join(f"\n  {line}" for line in describe(added))
    journal.note("plan_change", f"step {journal.step}: widened{lines}", modules=[entry.module for entry in added])


def tell_of_dropped_fusions(journal: Journal, before: Plan, after: Plan) -> None:
    for fusion in after.fusions:
        if fusion.dropped and fusion.kind in before.fused:
            journal.note("fusion", f"step {journal.step}: no longer fused: {fusion}, as {fusion.dropped}.")


def warn_inexact(journal: Journal, error: float, tolerance: float, whose: str = "") -> None:
    journal.warn(
        "inexact",
        f"the search could not reach the tolerance of {percent(tolerance)}: the gradient error{whose} is "
        f"{percent(error)}, and no choice of modules in fp32 cures it. Training goes on with the best plan found. "
        "Look for an override, or for a cast to 16 bits in the model or the loss.",
        error=error,
    )
