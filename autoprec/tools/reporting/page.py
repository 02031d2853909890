"""A run or a diagnosis as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources

from autoprec.core.figures import number, percent
from autoprec.core.plan.names import abbreviate, role
from autoprec.core.plan.plan import Entry, Layer, Plan
from autoprec.core.plan.policy import FP16_MAX, Policy
from autoprec.core.plan.summary import fusion_lines, glossary, headline, storage_lines
from autoprec.tools.reporting.charts import Bar, error_chart, loss_chart, range_chart, scale_chart
from autoprec.tools.reporting.findings import Diagnosis, Finding, InferenceFinding
from autoprec.tools.reporting.history import History
from autoprec.tools.reporting.markup import Markup, details, joined, table, tag
from autoprec.tools.reporting.wording import abbreviated, module_name, range_facts, run_facts

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
# A longer table folds its remaining rows away.
_OPEN_ROWS = 15
_MAX_EVENTS = 500
# The kinds of event that the charts mark. The rest tell how the run was set up.
_MARKED = ("plan_change", "scale", "fp32_step", "bad_batch", "skip", "resume", "stop")


def run_page(history: History) -> str:
    plan = history.plan
    parts = [tag("p", plan.verdict, class_="verdict")] if plan and plan.verdict else []
    parts += [_cards(run_facts(history)), *(tag("p", note, class_="note") for note in history.notes)]
    if history.events and history.events[-1].kind == "stop":
        parts.append(tag("p", f"The run stopped: {history.events[-1].message}", class_="note"))
    if plan is not None:
        parts += [*_ranges(plan), tag("h2", "Plan"), *_plan(plan)]
    parts += [*_training(history), *_events(history)]
    return _page(history.name, "autoprec report" + (f" on a {plan.model.name}" if plan else ""), parts)


def diagnosis_page(diagnosis: Diagnosis) -> str:
    cards = [_verdict(f"{finding.dtype}: {finding.verdict.value}", finding) for finding in diagnosis.findings]
    if inference := diagnosis.inference:
        cards.append(_verdict(inference.headline, inference, inference.advice))
    parts = [tag("div", *cards, class_="cards verdicts")]
    if storage := diagnosis.storage:
        parts += [tag("h2", storage.headline), *(tag("p", line) for line in storage.lines)]
    # The ranges are fp32's, and so the same in every plan.
    if first := next((finding.plan for finding in diagnosis.findings if finding.plan), None):
        parts += [_cards(range_facts(first)), *_ranges(first)]
    for finding in diagnosis.findings:
        if finding.advice:
            parts += [tag("h2", f"Plan for {finding.dtype}"), tag("p", finding.advice)]
            parts += _plan(finding.plan) if finding.plan else ()
    return _page(diagnosis.model, f"autoprec doctor. {diagnosis.conditions}", parts)


def _page(title: str, subtitle: str, parts: Iterable[Markup]) -> str:
    style = Markup(resources.files("autoprec.tools.reporting").joinpath("page.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"autoprec: {title}"), tag("style", style))
    body = tag("body", tag("h1", title), tag("p", subtitle, class_="soft"), *parts)
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _cards(facts: Mapping[str, str]) -> Markup:
    return tag("dl", *(tag("div", tag("dt", key), tag("dd", text)) for key, text in facts.items()), class_="cards")


def _verdict(title: str, finding: Finding | InferenceFinding, advice: str | None = None) -> Markup:
    guilty = [tag("div", tag("code", name)) for name in abbreviated(finding.guilty, limit=6)]
    return tag(
        "div",
        tag("h2", title, class_=finding.verdict.value),
        tag("p", finding.explanation),
        *([tag("p", "Guilty modules:", class_="soft"), *guilty] if guilty else ()),
        *([tag("p", advice)] if advice else ()),
    )


def _key(kind: str, label: str | None = None) -> Markup:
    return tag("span", label or kind, class_=f"key {kind}")


def _ranges(plan: Plan) -> Iterator[Markup]:
    yield tag("h2", "Ranges by layer")
    if not plan.layers:
        yield tag("p", "This plan holds no ranges: no batch was profiled.", class_="soft")
        return
    widened = {name: policy.value for name, policy in plan.policies.items() if policy is not plan.fast}
    keys = [_key("fast", plan.fast.value), *(_key(p.value) for p in Policy if p.value in widened.values())]
    meaning = "Modules in running order. A bar spans the 10th percentile to the peak magnitude, in fp32."
    yield tag("p", *keys, meaning, class_="soft")
    scale = plan.loss_scale or 1.0
    beyond = sum(layer.activation_peak > FP16_MAX for layer in plan.layers)
    charts = {
        f"Activations: {beyond:,} of {len(plan.layers):,} modules exceed fp16's range": [
            (x.module, x.activation_low, x.activation_peak) for x in plan.layers
        ],
        "Gradients" + f" × loss scale {number(scale)}" * (scale != 1): [
            (x.module, x.gradient_low * scale, x.gradient_peak * scale) for x in plan.layers
        ],
    }
    for title, rows in charts.items():
        if bars := [Bar(module_name(name), low, peak, widened.get(name)) for name, low, peak in rows if peak]:
            yield from (tag("h3", title), range_chart(title, bars))
    yield details("The figures, by kind of module, largest activation first", _range_table(plan.layers))


def _range_table(layers: Sequence[Layer]) -> Markup:
    groups: dict[str, list[Layer]] = {}
    for layer in sorted(layers, key=lambda layer: layer.activation_peak, reverse=True):
        groups.setdefault(role(layer.module), []).append(layer)
    rows = [
        (
            tag("code", *abbreviate(layer.module for layer in members)),
            number(min(layer.activation_low for layer in members)),
            number(members[0].activation_peak),
            number(min(layer.gradient_low for layer in members)),
            number(max(layer.gradient_peak for layer in members)),
        )
        for members in groups.values()
    ]
    return table(("Modules", "Activation, low", "peak", "Unscaled gradient, low", "peak"), rows, "ranges")


def _plan(plan: Plan) -> Iterator[Markup]:
    error = "" if plan.gradient_error is None else f" Gradient error against fp32: {percent(plan.gradient_error)}."
    yield tag("p", f"{headline(plan)}.{error}")
    if plan.unverified is not None:
        yield tag("p", f"Not verified: {plan.unverified}", class_="note")
    yield from (tag("p", f"{line[0].upper()}{line[1:]}.") for line in (*fusion_lines(plan), *storage_lines(plan)))
    if plan.timing is not None:
        yield tag("p", str(plan.timing))
    if plan.measured is not None:
        yield tag("p", f"As {plan.measured}.")
    if plan.estimate is not None:
        yield tag("p", str(plan.estimate), class_="soft")
    groups: dict[tuple[str, Policy, str], list[Entry]] = {}
    # The entry with the largest figure speaks for its group.
    for entry in sorted(plan.entries, key=lambda entry: max(entry.figures.values(), default=0.0), reverse=True):
        groups.setdefault((role(entry.module), entry.policy, entry.cause), []).append(entry)
    rows = [
        (
            tag("code", *abbreviate(entry.module for entry in members)),
            _key(members[0].policy.value),
            _reasons(members),
        )
        for members in groups.values()
    ]
    yield from _long_table(("Modules", "Policy", "Reason"), rows, "plan")
    yield from (tag("p", line, class_="soft") for line in glossary(plan))


def _reasons(members: Sequence[Entry]) -> object:
    if len({entry.reason for entry in members}) == 1:
        return members[0].reason
    each = (tag("p", tag("code", entry.module), f": {entry.reason}", class_="soft") for entry in members)
    return details(members[0].reason, *each)


def _training(history: History) -> Iterator[Markup]:
    points = history.points
    losses = [(point.step, point.loss) for point in points if point.loss is not None]
    scales = [(point.step, scale) for point in points if (scale := point.loss_scale or 0.0) > 0]
    scaled = any(scale != 1 for _, scale in scales)
    if not (losses or scaled):
        return
    marked = [event for event in history.events if event.kind in _MARKED]
    ends = [points[0].step, points[-1].step, *(event.step for event in marked)]
    steps = range(min(ends), max(ends) + 1)
    yield tag("h2", "Training")
    if marked:
        yield tag("p", *map(_key, dict.fromkeys(event.kind for event in marked)), class_="soft")
    if losses:
        yield from (tag("h3", "Loss by step"), loss_chart(losses, marked, steps))
    if errors := history.errors():
        yield from (tag("h3", "Gradient error against fp32 by step"), error_chart(errors, marked, steps))
    if scaled:
        yield from (tag("h3", "Loss scale by step"), scale_chart(scales, marked, steps))


def _events(history: History) -> Iterator[Markup]:
    episodes = history.episodes()
    if not episodes:
        return
    yield tag("h2", "Events")
    if len(episodes) > _MAX_EVENTS:
        yield tag("p", f"The last {_MAX_EVENTS} of {len(episodes):,}. The event log has all.", class_="soft")
    rows = [
        (steps, _key(event.kind if event.kind in _MARKED else "other", event.kind), _message(event.message))
        for steps, event in episodes[-_MAX_EVENTS:]
    ]
    yield from _long_table(("Step", "Kind", "Message"), rows, "events")


def _message(text: str) -> Markup:
    first, *rest = text.split("\n")
    return details(first, *(tag("div", tag("code", line)) for line in rest)) if rest else joined([first])


def _long_table(headings: Sequence[str], rows: Sequence[Sequence[object]], kind: str) -> Iterator[Markup]:
    if rows:
        yield table(headings, rows[:_OPEN_ROWS], kind)
    if rest := rows[_OPEN_ROWS:]:
        yield details(f"{len(rest):,} more", table(headings, rest, kind))
