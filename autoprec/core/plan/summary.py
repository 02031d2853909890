"""A plan in words: how stock would have fared, what autoprec has changed, and what that costs."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any

from autoprec.core.config import DEFAULT_TOLERANCE
from autoprec.core.figures import against_stock, number, percent
from autoprec.core.plan.fusions import COMPILED, FUSIONS, PADDING, UNLABELLED
from autoprec.core.plan.names import LOSS, abbreviate, is_adapter, role
from autoprec.core.plan.policy import EVERYWHERE, FP16_MAX, HEALTHY_BF16, STOCK_SCALE, Policy
from autoprec.core.plan.remedies import REMEDIES, operand_format
from autoprec.core.plan.weight_storage import ADAPTERS, Updates

if TYPE_CHECKING:
    from autoprec.core.plan.plan import Entry, Plan

# Stock counts as fine only if its weights keep this share of an update.
ENOUGH_KEPT = 0.95
_LINES, _COLUMNS = 12, 80


def verdict(plan: Plan) -> str | None:
    """It follows from the measurements behind the plan's entries, so a plan of any version has one."""
    if (found := _fate_of_gradients(plan)) is None:
        return None
    (fate, is_fine), updates = found, plan.updates
    if updates is None or (updates.kept or 0.0) >= ENOUGH_KEPT:
        return f"Stock {plan.dtype} {fate}."
    lead = "would have had sound gradients, but" if is_fine else f"{fate}; and"
    return f"Stock {plan.dtype} {lead} {_lost_updates(updates)}."


def _lost_updates(updates: Updates) -> str:
    if updates.kept is None:
        return f"its {updates.dtype} weights may lose updates, which is measured once the learning rate is up"
    return f"its {updates.dtype} weights would keep {updates.kept:.0%} of each update"


def text(plan: Plan, is_saved: bool = False) -> str:
    """The summary. It fits a terminal, and the entries get the lines that are left."""
    top = _wrapped(verdict(plan), 3, "autoprec: ")
    top += _wrapped(headline(plan), 2, "  " if top else "autoprec: ")
    more = "as measured when the saved plan was made" if is_saved else "`autoprec report` and `plan.details` have more"
    kept = _speedups(plan) + _stored(plan, briefly=True)[:1]
    bottom = [line for one in (*_error_lines(plan)[-1:], _pace(plan)) for line in _wrapped(one, 2)]
    bottom = [*(line for one in kept for line in _wrapped(one, 1)), *bottom, f"  ({more})"]
    rows, room = [(policy, label) for label, policy, _ in _rows(plan.entries)], _LINES - len(top) - len(bottom)
    while room < bool(rows):
        bottom, room = bottom[1:], room + 1
    width = max((len(policy) for policy, _ in rows), default=0)
    entries = [f"  {policy:<{width}}  {_end_of(label, _COLUMNS - width - 4)}" for policy, label in rows]
    if len(entries) > room:
        counts = Counter(str(entry.policy) for entry in plan.entries).most_common()
        entries = [*entries[: room - 1], *_wrapped(f"in all: {', '.join(f'{n} {name}' for name, n in counts)}", 1)]
    return "\n".join([*top, *entries, *bottom])


def details(plan: Plan) -> str:
    lines = [verdict(plan), headline(plan), *describe(plan.entries), *figure_lines(plan), *glossary(plan)]
    return "\n  ".join(filter(None, lines))


def _wrapped(sentence: str | None, most: int, start: str = "  ") -> list[str]:
    settings: dict[str, Any] = {"max_lines": most, "placeholder": " ...", "break_on_hyphens": False}
    return textwrap.wrap(sentence or "", _COLUMNS, initial_indent=start, subsequent_indent="    ", **settings)


def _end_of(name: str, most: int) -> str:
    return name if len(name) <= most else f"...{name[3 - most :]}"


def _pace(plan: Plan) -> str | None:
    """A pass that was too short to time has an estimate, which leaves out the optimizer."""
    if plan.timing or not plan.estimate:
        return str(plan.timing) if plan.timing else None
    return f"A pass takes {against_stock(plan.estimate.cost)} stock's (estimated for the {plan.estimate.card})."


def html(plan: Plan) -> str:
    """For a notebook, whose own style sheet it leaves the looks to."""

    def row(kind: str, cells: Iterable[str]) -> str:
        style = "text-align:left;padding-right:1em"
        return "<tr>" + "".join(f'<{kind} style="{style}">{escape(cell)}</{kind}>' for cell in cells) + "</tr>"

    def lines(parts: Iterable[str]) -> str:
        return "<br>".join(map(escape, parts))

    body = "".join(row("td", cells) for cells in _rows(plan.entries))
    table = f"<table><thead>{row('th', ('Modules', 'Policy', 'Reason'))}</thead><tbody>{body}</tbody></table>"
    top = f"<p><b>{escape(verdict(plan) or 'autoprec')}</b><br>{escape(headline(plan))}</p>"
    bottom = f"<p>{lines(figure_lines(plan))}</p><small>{lines(glossary(plan))}</small>"
    return f"<div>{top}{table if body else ''}{bottom}</div>"


def headline(plan: Plan) -> str:
    if plan.share_16bit is None:
        return f"{plan.dtype}" + ("" if plan.dtype is Policy.FP32 else ", not profiled")
    policies, fast = plan.policies, plan.fast
    linears = [layer for layer in plan.layers if layer.linear]
    # An adapter's matrices are part of the layer that they adapt.
    linears = [layer for layer in linears if not is_adapter(layer.module)] or linears
    kept = sum(operand_format(policies.get(layer.module, fast), fast) is fast for layer in linears)
    scale = f", loss scale {number(plan.loss_scale)}" if plan.loss_scale else ""
    work = f"{math.floor(100 * plan.share_16bit + 1e-9)}% of the work in 16 bits"
    if kept == len(linears) and plan.share_16bit < 0.99:
        work += "; the rest is other products, as in attention or a loss"
    name = str(fast) if fast is plan.dtype else f"{fast} in place of {plan.dtype}"
    return f"{name} for {kept} of {len(linears)} linear layers ({work}){scale}"


def describe(entries: Iterable[Entry]) -> list[str]:
    """A line for each group of alike entries, with the reason of its worst member."""
    rows = _rows(entries)
    left, middle = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    return [
        f"{label:<{left}}   {policy:<{middle}}   {'likewise' if index and reason == rows[index - 1][2] else reason}"
        for index, (label, policy, reason) in enumerate(rows)
    ]


def figure_lines(plan: Plan) -> list[str]:
    """The lines under the entries: the error, and the cost in memory and time."""
    times = [str(figures) for figures in (plan.timing, plan.measured, plan.estimate) if figures is not None]
    return [*_error_lines(plan), *fusion_lines(plan), *storage_lines(plan), *times]


def _error_lines(plan: Plan) -> list[str]:
    error = [] if plan.gradient_error is None else [f"gradient error against fp32: {percent(plan.gradient_error)}"]
    return error + [f"not verified: {plan.unverified}"] * (plan.unverified is not None)


def fusion_lines(plan: Plan) -> list[str]:
    fused = ", ".join(str(fusion) for fusion in plan.fusions if fusion.dropped is None)
    dropped = [f"not fused: {fusion}, as {fusion.dropped}" for fusion in plan.fusions if fusion.dropped is not None]
    return [f"fused, to save time and memory: {fused}"] * bool(fused) + dropped


def storage_lines(plan: Plan) -> list[str]:
    """What has become of the trainable weights that were loaded in 16 bits."""
    lines = _stored(plan, briefly=False)
    if plan.update_error is not None:
        noise = ", with the noise of rounding, which averages out" * (plan.update_error > DEFAULT_TOLERANCE)
        lines.append(
            f"update error against fp32, before a pass or a save rounds it: {percent(plan.update_error)}{noise}"
        )
    return lines


def _speedups(plan: Plan) -> list[str]:
    fused = [kind for kind in plan.fused if kind in FUSIONS]
    skipped = [words for kind, words in ((PADDING, "padding"), (UNLABELLED, "unlabelled tokens")) if kind in plan.fused]
    shortcuts = [f"skipped: {', '.join(skipped)}"] * bool(skipped) + ["layers compiled"] * (COMPILED in plan.fused)
    return [f"fused: {', '.join(fused)}"] * bool(fused) + ["; ".join(shortcuts)] * bool(shortcuts)


def _stored(plan: Plan, briefly: bool) -> list[str]:
    upcast, kept = Counter[str](), Counter[tuple[Policy, bool]]()
    for one in plan.storage:
        if one.weight is not Policy.FP32:
            kept[one.weight, one.extra_bits > 0] += one.elements
        else:
            upcast[one.reason] += one.elements
    lines = [
        f"{count:,} weights stay in {dtype}, and "
        + ("the optimizer keeps more bits of each" if has_bits else "are rounded stochastically")
        for (dtype, has_bits), count in kept.most_common()
    ]
    for reason, count in upcast.most_common():
        cost = (
            ""
            if briefly or (reason == ADAPTERS and kept)
            else ", which doubles their memory, with gradients and optimizer state"
        )
        lines.append(f"{count:,} weights train in fp32{cost}: {reason}")
    return lines


def glossary(plan: Plan) -> list[str]:
    """The words of the summary that are autoprec's own."""
    meanings = {str(policy): REMEDIES[policy].meaning for policy in plan.policies.values()}
    if plan.gradient_error is not None or plan.unverified is not None:
        scaler = " with a GradScaler" if plan.dtype is Policy.FP16 else ""
        meanings["stock"] = f"the same run under plain {plan.dtype} autocast{scaler}"
    return [f"({word}: {meaning})" for word, meaning in meanings.items() if meaning]


def _fate_of_gradients(plan: Plan) -> tuple[str, bool] | None:
    """What stock would have done, and whether that is fine. The gravest finding speaks for all."""
    entries = [entry for entry in plan.entries if entry.cause != "override"]
    inexact = [entry for entry in entries if entry.cause == "accuracy"]
    overflows = [entry for entry in entries if entry.cause == "overflow" and _peak(entry) > FP16_MAX]
    # Once a bf16 run has gone over to fp16, its ranges say nothing about stock.
    if overflows and plan.fast is plan.dtype:
        return f"would have overflowed: {_finding(max(overflows, key=_peak))}", False
    if inexact:
        # The first search has started from the plan that was nearest to stock.
        first = next((entry for entry in inexact if entry.module == EVERYWHERE), inexact[0])
        return f"would have been inexact: {first.reason.rpartition('; ')[2]}", False
    if entries:
        return f"would have been at risk: {_finding(max(entries, key=lambda one: one.figures.get('peak', 0.0)))}", False
    if plan.unverified is not None:
        return "could not be judged, because this run is not verified", False
    if plan.gradient_error is None:
        return None
    if plan.entries:
        return "was not measured, because your overrides were in force", False
    if plan.gradient_error > DEFAULT_TOLERANCE * (HEALTHY_BF16 if plan.dtype is Policy.BF16 else 1):
        return f"would have been inexact, as this run is: the gradient error is {percent(plan.gradient_error)}", False
    if (plan.loss_scale or 0) > STOCK_SCALE:
        return (
            f"would have been at risk: small gradients fade under its first loss scale of {number(STOCK_SCALE)}",
            False,
        )
    return "would have been fine, so no module needs another format", True


def _peak(entry: Entry) -> float:
    """An entry for a fault has no peak, since it gave an infinity. One for a gradient depends on the loss scale."""
    return 0.0 if "gradient_peak" in entry.figures else entry.figures.get("peak", FP16_MAX + 1)


def _finding(entry: Entry) -> str:
    if entry.cause == "ties":
        return "its attention is so sharp that rounding would change which tokens it picks"
    return f"in {'the loss' if entry.module == LOSS else entry.module or 'the model'}, {entry.reason}"


def _rows(entries: Iterable[Entry]) -> list[tuple[str, str, str]]:
    groups: dict[tuple[str, Policy, str], list[Entry]] = {}
    for entry in entries:
        alike = entry.reason if entry.cause in ("override", "ties") else role(entry.module)
        groups.setdefault((alike, entry.policy, entry.cause), []).append(entry)
    rows = []
    for (_, policy, cause), members in groups.items():
        names = abbreviate(entry.module for entry in members)
        label = names[0] if len(names) == 1 else f"{names[0]} and all inside or alike"
        label = f"{len(members)} modules" if cause == "ties" else label
        worst = max(members, key=lambda entry: max(entry.figures.values(), default=0.0))
        rows.append((label, str(policy), worst.reason))
    return rows
