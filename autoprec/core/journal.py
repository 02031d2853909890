"""What a run tells its user: messages on the log, and events in the run's folder."""

from __future__ import annotations

import json
import logging
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from autoprec.core.plan.plan import PLAN_FILE, Plan
from autoprec.core.progress import Outcome
from autoprec.errors import AutoPrecError

EVENTS_FILE = "autoprec_events.jsonl"
EVENTS_VERSION = 1
# Every step up to this one is recorded for the report, and then every tenth.
_RECORD_ALL = 1000

logger = logging.getLogger("autoprec")


class _Console(logging.Handler):
    """Writes around progress bars, and only if the program has not set up logging for itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logger.handlers == [self]:
            tqdm.write(record.getMessage(), file=sys.stderr)


logger.addHandler(_Console())
logger.setLevel(logger.level or logging.INFO)


class Journal:
    """Tells the user. A file that it cannot write never ends the run."""

    def __init__(self, active: bool, folder: Path | None) -> None:
        """Only the journal of rank 0 is active."""
        self.active = active
        self.folder = folder
        # The optimizer step that is under way, counted from 1.
        self.step = 1
        self._said: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._write_failed = False
        self._waiting = ""

    def note(self, kind: str, message: str, level: int = logging.INFO, **figures: Any) -> None:
        if self.active:
            logger.log(level, message if message.startswith("autoprec:") else f"autoprec: {message}")
        self.record(kind, message=message.removeprefix("autoprec: "), **figures)

    def say(self, message: str) -> None:
        """Once, and on the log alone."""
        if self.active and message not in self._said:
            self._said.add(message)
            logger.info(f"autoprec: {message.removeprefix('autoprec: ')}")

    def warn(self, kind: str, message: str, **figures: Any) -> None:
        self.note(kind, message, logging.WARNING, **figures)

    def warn_counted(self, kind: str, message: str, key: str) -> None:
        """Each is an event. Of those with one `key`, the log gets the first, the tenth, the hundredth and so on."""
        self._counts[key] += 1
        if (count := self._counts[key]) == 1:
            return self.warn(kind, message)
        self.record(kind, message=message)
        if self.active and count == 10 ** len(str(count)) // 10:
            logger.warning(f"autoprec: for the {count:,}th time, {message}")

    def once(self, kind: str, message: str, level: int = logging.INFO, key: str | None = None) -> None:
        """Messages with the same `key` count as one."""
        if (key or message) not in self._said:
            self._said.add(key or message)
            self.note(kind, message, level)

    def stop(self, message: str) -> AutoPrecError:
        """The error to raise. The event log keeps its message for a user who was not watching."""
        self.record("stop", message=message)
        return AutoPrecError(message)

    def record(self, kind: str, **fields: Any) -> None:
        if not (self.active and self.folder):
            return
        # JSON has no NaN, and null would pass for a missing value.
        plain = {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
        self._waiting += json.dumps({"version": EVENTS_VERSION, "step": self.step, "kind": kind, **plain}) + "\n"
        # That is said as a run is made, when the folder may still be an earlier run's. It goes with the next event.
        if kind == "format" and self.step == 1:
            return
        lines, self._waiting = self._waiting, ""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / EVENTS_FILE).open("a+b") as file:
                # A killed run may have left half a line.
                file.seek(max(file.tell() - 1, 0))
                file.write((b"" if file.read(1) in (b"", b"\n") else b"\n") + lines.encode())
        except OSError as error:
            self._cannot_write(f"cannot write {self.folder / EVENTS_FILE}: {error.strerror or error}.")

    def record_step(self, outcome: Outcome, loss_scale: float) -> None:
        if not outcome.applied:
            self.record("skip", message=outcome.cause)
        if self.step <= _RECORD_ALL or self.step % 10 == 0:
            self.record("step", loss=outcome.loss, loss_scale=loss_scale)

    def save_plan(self, plan: Plan) -> None:
        if self.active and self.folder:
            try:
                plan.save(self.folder / PLAN_FILE)
            except AutoPrecError as error:
                self._cannot_write(str(error))

    def progress(self, description: str, total: int) -> Any:
        quiet = not (self.active and logger.isEnabledFor(logging.INFO))
        return tqdm(desc=f"autoprec: {description}", total=total, unit="trial", leave=False, disable=quiet)

    def _cannot_write(self, problem: str) -> None:
        if not self._write_failed:
            self._write_failed = True
            logger.warning(f"autoprec: {problem} Training goes on, and the run's report may have gaps.")
