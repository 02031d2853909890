"""The page's charts, as inline SVG whose size does not grow with the model or the run."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from autoprec.core.figures import number, percent
from autoprec.core.plan.policy import FP16_MAX, FP16_MIN_NORMAL, FP16_MIN_SUBNORMAL
from autoprec.tools.reporting.history import Event
from autoprec.tools.reporting.markup import Markup, tag

T = TypeVar("T")

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 1000, 62, 118, 8, 22
# Past these counts, neighbours share a mark. It keeps their extremes, so no outlier is lost.
_MAX_BARS = 410
_MAX_POINTS = 400
_LIMITS = {
    FP16_MAX: "fp16 ends: 65,504",
    FP16_MIN_NORMAL: "loses digits: 6e-05",
    FP16_MIN_SUBNORMAL: "zero: 6e-08",
}
# The decades that a range chart always shows, and those that it never goes beyond.
_USUAL_DECADES, _ALL_DECADES = (-8, 6), (-16, 16)


class Bar(NamedTuple):
    """The magnitudes in one module. `policy` is None for the run's own format."""

    module: str
    low: float
    peak: float
    policy: str | None


@dataclasses.dataclass(frozen=True)
class _Frame:
    """A plot area, and the values at its edges."""

    height: int
    left: float
    right: float
    low: float
    high: float

    def x(self, value: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * (value - self.left) / (self.right - self.left or 1)

    def y(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low or 1)
        return _TOP + (self.height - _TOP - _BOTTOM) * (1 - share)

    def rule(self, value: float, kind: str) -> Markup:
        return tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=self.y(value), y2=self.y(value), class_=kind)

    def y_tick(self, value: float, label: str) -> list[Markup]:
        return [
            self.rule(value, "grid"),
            tag("text", label, x=_LEFT - 6, y=self.y(value) + 4, text_anchor="end"),
        ]

    def x_tick(self, value: float, label: str, anchor: str) -> list[Markup]:
        x, y = self.x(value), self.height - _BOTTOM
        mark = tag("line", x1=x, x2=x, y1=y, y2=y + 5, class_="axis")
        return [mark, tag("text", label, x=x, y=y + 17, text_anchor=anchor)]

    def zone(self, low: float, high: float, kind: str) -> Markup:
        top, width = self.y(high), _WIDTH - _LEFT - _RIGHT
        return tag("rect", x=_LEFT, y=top, width=width, height=self.y(low) - top, class_=kind)

    def svg(self, label: str, parts: Sequence[Markup]) -> Markup:
        return tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {self.height}", role="img", aria_label=label)


def range_chart(label: str, bars: Sequence[Bar]) -> Markup:
    """A bar for each module on a logarithmic axis, against fp16's limits. Peaks must be above zero."""
    decades = [_decade(value) for bar in bars for value in (bar.low or bar.peak, bar.peak)]
    low, high = min(_USUAL_DECADES[0], *decades), max(_USUAL_DECADES[1], max(decades) + 0.5)
    frame = _Frame(220, 0, len(bars), low, high)
    parts = [
        frame.zone(_decade(FP16_MAX), high, "lost"),
        frame.zone(_decade(FP16_MIN_SUBNORMAL), _decade(FP16_MIN_NORMAL), "fading"),
        frame.zone(low, _decade(FP16_MIN_SUBNORMAL), "lost"),
    ]
    for decade in range(math.ceil(low / 3) * 3, math.floor(high) + 1, 3):
        parts += frame.y_tick(decade, f"1e{decade}" if decade else "1")
    for limit, name in _LIMITS.items():
        caption = tag("text", name, x=_WIDTH - _RIGHT + 6, y=frame.y(_decade(limit)) + 4, class_="limit")
        parts += [frame.rule(_decade(limit), "limit"), caption]
    for index in sorted({len(bars) * part // 5 for part in range(5)}):
        parts += frame.x_tick(index, _block(bars[index].module), "start")
    groups = list(_chunks(bars, _MAX_BARS))
    # Widened modules go last, so that their dots lie on top.
    for start, members in sorted(groups, key=lambda group: any(bar.policy for bar in group[1])):
        parts.append(_bar(frame, start, members))
    return frame.svg(label, parts)


def _bar(frame: _Frame, start: int, members: Sequence[Bar]) -> Markup:
    top = max(members, key=lambda bar: bar.peak)
    low = min(min(bar.low or bar.peak, bar.peak) for bar in members)
    slot = frame.x(start + len(members)) - frame.x(start)
    width, middle, y = min(slot * 0.8, 14.0), frame.x(start) + slot / 2, frame.y(_decade(top.peak))
    height = max(frame.y(_decade(low)) - y, 1.5)
    marks = [tag("rect", x=middle - width / 2, y=y, width=width, height=height, class_=top.policy or "fast")]
    # A bar may be two pixels wide, and a widened module should stand out even so.
    if widened := max((bar for bar in members if bar.policy), key=lambda bar: bar.peak, default=None):
        marks.append(tag("circle", cx=middle, cy=frame.y(_decade(widened.peak)), r=3, class_=widened.policy))
    others = f" and {len(members) - 1} beside it" if len(members) > 1 else ""
    return tag("g", tag("title", f"{top.module}{others}: {number(low)} to {number(top.peak)}"), *marks)


def loss_chart(values: Sequence[tuple[int, float]], events: Sequence[Event], steps: range) -> Markup:
    low, high = min(value for _, value in values), max(value for _, value in values)
    margin = (high - low) * 0.08 or abs(high) * 0.1 or 1.0
    frame = _Frame(180, steps[0], steps[-1], low - margin, high + margin)
    parts = [part for tick in _ticks(frame.low, frame.high, 6) for part in frame.y_tick(tick, f"{tick:.4g}")]
    return frame.svg("Loss by step", [*parts, *_timeline(frame, events), *_curve(frame, values)])


def scale_chart(values: Sequence[tuple[int, float]], events: Sequence[Event], steps: range) -> Markup:
    powers = [(step, math.log2(scale)) for step, scale in values]
    low, high = math.floor(min(p for _, p in powers)) - 1, math.ceil(max(p for _, p in powers)) + 1
    frame = _Frame(110, steps[0], steps[-1], low, high)
    ticks = range(low, high + 1, math.ceil((high - low) / 4))
    parts = [part for p in ticks for part in frame.y_tick(p, number(2.0**p) if 0 <= p < 20 else f"2^{p}")]
    # A scale holds until it is changed, so it moves in stairs.
    stairs = [powers[0]]
    for step, power in powers[1:]:
        stairs += [(step, stairs[-1][1]), (step, power)]
    return frame.svg("Loss scale by step", [*parts, *_timeline(frame, events), *_curve(frame, stairs)])


def error_chart(values: Sequence[tuple[int, float]], events: Sequence[Event], steps: range) -> Markup:
    """On a logarithmic axis, with a dot for each check."""
    decades = [(step, _decade(max(error, 1e-5))) for step, error in values]
    low, high = math.floor(min(-2, *(d for _, d in decades))), math.ceil(max(-1, *(d for _, d in decades)))
    frame = _Frame(140, steps[0], steps[-1], low, high)
    ticks = range(low, high + 1, math.ceil((high - low) / 5))
    parts = [part for decade in ticks for part in frame.y_tick(decade, f"{10.0 ** (decade + 2):g}%")]
    for _, members in _chunks(list(zip(values, decades, strict=True)), _MAX_POINTS):
        (step, error), (_, decade) = max(members, key=lambda member: member[0][1])
        title = tag("title", f"step {step:,}: {percent(error)}")
        parts.append(tag("circle", title, cx=frame.x(step), cy=frame.y(decade), r=3, class_="end"))
    return frame.svg("Gradient error by step", [*parts, *_timeline(frame, events), *_curve(frame, decades)])


def _timeline(frame: _Frame, events: Sequence[Event]) -> list[Markup]:
    ticks = [tick for tick in _ticks(frame.left, frame.right, 8) if tick == int(tick)]
    parts = [part for tick in ticks for part in frame.x_tick(tick, f"{tick:,.0f}", "middle")]
    # One mark of a kind for every few pixels.
    marks = {(round(frame.x(event.step) / 3), event.kind): event for event in events}
    for event in marks.values():
        x, title = frame.x(event.step), tag("title", f"step {event.step:,}: {event.kind}")
        parts.append(tag("line", title, x1=x, x2=x, y1=_TOP, y2=frame.height - _BOTTOM, class_=event.kind))
    return parts


def _curve(frame: _Frame, values: Sequence[tuple[int, float]]) -> list[Markup]:
    kept = []
    for _, members in _chunks(values, _MAX_POINTS):
        order = sorted(range(len(members)), key=[value for _, value in members].__getitem__)
        kept += [members[index] for index in sorted({order[0], order[-1]})]
    line = " ".join(f"{frame.x(step):.1f},{frame.y(value):.1f}" for step, value in kept)
    end = tag("circle", cx=frame.x(values[-1][0]), cy=frame.y(values[-1][1]), r=3, class_="end")
    return [tag("polyline", points=line), end]


def _chunks(items: Sequence[T], limit: int) -> Iterator[tuple[int, Sequence[T]]]:
    size = math.ceil(len(items) / limit)
    return ((start, items[start : start + size]) for start in range(0, len(items), size))


def _ticks(low: float, high: float, most: int) -> list[float]:
    """Round values between `low` and `high`."""
    rough = (high - low) / most
    if rough < 1e-30:
        return [low]
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [gap * index for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _decade(value: float) -> float:
    return math.log10(min(max(value, 10.0 ** _ALL_DECADES[0]), 10.0 ** _ALL_DECADES[1]))


def _block(name: str) -> str:
    """A name up to its layer number, short enough for an axis."""
    parts = name.split(".")
    before = list(itertools.takewhile(lambda part: not part.isdigit(), parts))
    tails = (".".join(parts[start : len(before) + 1]) for start in range(len(before) + 1))
    return next((tail for tail in tails if len(tail) <= 24), "")
