"""Runs and diagnoses as text for a terminal."""

from __future__ import annotations

import dataclasses

from autoprec.core.plan.plan import Plan
from autoprec.core.plan.summary import describe, figure_lines, glossary, headline
from autoprec.tools.reporting.findings import Diagnosis, Finding
from autoprec.tools.reporting.history import History
from autoprec.tools.reporting.wording import abbreviated, printable, run_facts, shortened

_MAX_PLAN_LINES = 25
_MAX_GUILTY_LINES = 8
_MAX_EVENTS = 12


def run_text(history: History) -> str:
    model = f" ({history.plan.model.name})" if history.plan else ""
    facts = run_facts(history)
    width = max(map(len, facts), default=0)
    lines = [f"{history.name}{model}", *filter(None, [history.plan and history.plan.verdict])]
    lines += [f"  {key:<{width}}   {value}" for key, value in facts.items()]
    if history.plan is not None:
        lines += ["", *_plan_lines(history.plan)]
    # The plan is shown above, with the latest times.
    episodes = [(steps, event) for steps, event in history.episodes() if event.kind not in ("plan", "measured")]
    if episodes:
        lines += [
            "",
            "events" + f", the last {_MAX_EVENTS} of {len(episodes):,}" * (len(episodes) > _MAX_EVENTS),
        ]
    for steps, event in episodes[-_MAX_EVENTS:]:
        first, *rest = shortened(event.message.split("\n"), 4, "lines")
        lines += [f"  step {steps}, {event.kind}: {first}", *(f"    {line.strip()}" for line in rest)]
    if history.notes:
        lines += ["", *history.notes]
    return "\n".join(map(printable, lines))


def diagnosis_text(diagnosis: Diagnosis) -> str:
    lines = [diagnosis.model, diagnosis.conditions]
    for finding in diagnosis.findings:
        lines += [
            "",
            f"{finding.dtype}: {finding.verdict.value}",
            *(f"  {x}" for x in _finding_lines(finding)),
        ]
    if storage := diagnosis.storage:
        lines += ["", storage.headline, *(f"  {line}" for line in storage.lines)]
    if inference := diagnosis.inference:
        remarks = [inference.explanation, *_guilty_lines(inference.guilty), *filter(None, [inference.advice])]
        lines += ["", inference.headline, *(f"  {line}" for line in remarks)]
    return "\n".join(map(printable, lines))


def _guilty_lines(names: tuple[str, ...]) -> list[str]:
    return ["Guilty modules:", *(f"  {name}" for name in abbreviated(names, _MAX_GUILTY_LINES))] if names else []


def _finding_lines(finding: Finding) -> list[str]:
    lines = [finding.explanation, *_guilty_lines(finding.guilty)]
    if finding.advice:
        lines += [
            finding.advice,
            *(f"  {line}" for line in (_plan_lines(finding.plan) if finding.plan else ())),
        ]
    return lines


def _plan_lines(plan: Plan) -> list[str]:
    # Before the layout is made, or a line break in a name would pass for one of its own.
    entries = [dataclasses.replace(e, module=printable(e.module), reason=printable(e.reason)) for e in plan.entries]
    rows = shortened(describe(entries), _MAX_PLAN_LINES, "groups of modules; --html shows all")
    return [headline(plan), *(f"  {row}" for row in (*rows, *figure_lines(plan), *glossary(plan)))]
