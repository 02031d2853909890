"""A run's folder, read back: its plan, and what its event log says happened."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autoprec.core.journal import EVENTS_FILE, EVENTS_VERSION
from autoprec.core.plan.plan import PLAN_FILE, Plan
from autoprec.errors import AutoPrecError, name_some

_MAX_STEP = 10**12
_MAX_MESSAGE = 2000


@dataclasses.dataclass(frozen=True)
class Point:
    """A recorded step. A value that is missing or not finite is None."""

    step: int
    loss: float | None
    loss_scale: float | None


@dataclasses.dataclass(frozen=True)
class Event:
    step: int
    kind: str
    message: str
    # The error that a check against fp32 has found, or that a search starts from.
    error: float | None = None


@dataclasses.dataclass(frozen=True)
class History:
    name: str
    plan: Plan | None
    points: tuple[Point, ...] = ()
    events: tuple[Event, ...] = ()
    # What the reader should know about missing or damaged files.
    notes: tuple[str, ...] = ()

    def steps_with(self, kind: str) -> int:
        return len({event.step for event in self.events if event.kind == kind})

    def errors(self) -> list[tuple[int, float]]:
        """The measured gradient errors, by step. A step with a search has one from before it and one from after."""
        return [(e.step, e.error) for e in self.events if e.kind in ("verify", "search") and e.error is not None]

    def episodes(self) -> list[tuple[str, Event]]:
        """The events under their steps, with each repetition of one kind folded into its last."""
        groups: list[list[Event]] = []
        # A check that found a figure is in a chart, or among the run's figures.
        for event in (one for one in self.events if one.kind not in ("verify", "update") or one.error is None):
            # A failing stretch alternates two kinds, such as bad_batch and skip.
            recent = [g for g in groups[-2:] if g[-1].kind == event.kind and event.step - g[-1].step == 1]
            if recent and event.kind != "plan_change":
                recent[-1].append(event)
            else:
                groups.append([event])
        return [(f"{g[0].step:,}" + f"-{g[-1].step:,}" * (len(g) > 1), g[-1]) for g in groups]


def read_run(path: Path) -> History:
    """The history in a run's folder. A plan's file gives a history with no steps."""
    if path.is_file() and path.name != EVENTS_FILE:
        return History(str(path), Plan.load(path))
    if not path.exists():
        raise AutoPrecError(f"the run folder {path} does not exist. Check the path.")
    folder = path.parent if path.is_file() else path
    has_plan, has_events = (folder / PLAN_FILE).exists(), (folder / EVENTS_FILE).exists()
    if not (has_plan or has_events):
        inside = sorted(str(found.parent) for found in folder.glob(f"*/{PLAN_FILE}"))
        advice = f"Runs inside it: {name_some(inside)}." if inside else "Give the output folder of a run."
        raise AutoPrecError(f"{folder} holds no autoprec run: it has no {PLAN_FILE} or {EVENTS_FILE}. {advice}")

    log = _Log()
    if not has_plan:
        log.notes.append(f"There is no {PLAN_FILE}, so the plan and the ranges are not shown.")
    if has_events:
        log.read(folder / EVENTS_FILE)
    else:
        log.notes.append(f"There is no {EVENTS_FILE}, so the loss and the events are not shown.")
    plan = Plan.load(folder) if has_plan else None
    return History(str(folder), plan, tuple(log.points), tuple(log.events), tuple(log.notes))


class _Log:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self.events: list[Event] = []
        self.notes: list[str] = []
        # The events since the last recorded step, which a rewind must spare.
        self._pending: list[Event] = []

    def read(self, path: Path) -> None:
        try:
            for record in self._records(path):
                self._add(record)
        except OSError as error:
            self.notes.append(f"{EVENTS_FILE} cannot be read: {error.strerror}.")
        self.events += self._pending
        if not self.points:
            self.notes.append("No step has been recorded.")

    def _records(self, path: Path) -> Iterator[dict[str, Any]]:
        damaged = []
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, start=1):
                if (record := _parse(line, path)) is not None:
                    yield record
                elif line.strip():
                    damaged.append(f"line {number:,}")
        if damaged:
            self.notes.append(f"Damaged lines of {EVENTS_FILE} are left out: {name_some(damaged)}.")

    def _add(self, record: dict[str, Any]) -> None:
        step = record["step"]
        if record["kind"] != "step":
            message = str(record.get("message", "")).removeprefix(f"step {step}: ")
            self._pending.append(Event(step, record["kind"][:40], message[:_MAX_MESSAGE], _finite(record.get("error"))))
            return
        if self.points and step <= self.points[-1].step:
            self._rewind(step)
        self.points.append(Point(step, _finite(record.get("loss")), _finite(record.get("loss_scale"))))
        self.events += self._pending
        self._pending = []

    def _rewind(self, step: int) -> None:
        """A resumed run repeats the steps since its checkpoint, and only the repeat reached the weights."""
        while self.points and self.points[-1].step >= step:
            self.points.pop()
        while self.events and self.events[-1].step >= step:
            self.events.pop()
        if (note := "Some steps ran again after a restart. The last attempt is shown.") not in self.notes:
            self.notes.append(note)


def _parse(line: str, path: Path) -> dict[str, Any] | None:
    """None for a damaged line."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or type(record.get("version")) is not int:
        return None
    if record["version"] > EVENTS_VERSION:
        raise AutoPrecError(
            f"{path} has format version {record['version']}, and this autoprec reads version "
            f"{EVENTS_VERSION}. Upgrade autoprec to see this run."
        )
    step = record.get("step")
    return record if type(step) is int and 0 <= step < _MAX_STEP and isinstance(record.get("kind"), str) else None


def _finite(value: object) -> float | None:
    # A run's figures come from fp32, and anything far beyond it would overflow a chart's arithmetic.
    return float(value) if isinstance(value, int | float) and -1e100 < value < 1e100 else None
