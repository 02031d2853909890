"""Trainer callbacks for a person at a terminal: short progress lines, and a Ctrl-C that saves."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from transformers import ProgressCallback, TrainerCallback

from autoprec.core.ranks import Ranks

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SHOWN = {
    "loss": "loss",
    "eval_loss": "eval loss",
    "eval_accuracy": "eval accuracy",
    "rewards/accuracies": "chosen wins",
    "reward": "reward",
    "eval_reward": "eval reward",
    "grad_norm": "gradient norm",
    "learning_rate": "learning rate",
}


class Progress(ProgressCallback):
    """Trainer's bar, with a few figures a line in place of a dict. trainer_state.json keeps them all."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        figures = [f"{name} {logs[key]:.4g}" for key, name in _SHOWN.items() if logs.get(key) is not None]
        if figures and self.training_bar is not None:
            self.training_bar.write(f"step {state.global_step}: {', '.join(figures)}")


class AtFirstEvaluation(TrainerCallback):
    """Hands over the metrics from before the first step."""

    def __init__(self, listener: Callable[[dict[str, float]], None]) -> None:
        self._listener = listener

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        if not state.global_step:
            self._listener(metrics)


class SaveOnSignal(TrainerCallback):
    """Ends training with a checkpoint at the end of the step in which Ctrl-C or SIGTERM arrives."""

    def __init__(self) -> None:
        self.received = 0
        self.stopped_by = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        # Python lets only the main thread set handlers.
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: object) -> None:
        # A launcher passes on the Ctrl-C that the terminal has sent already, so there a repeat means nothing.
        if self.received and number == signal.SIGINT and "RANK" not in os.environ:
            raise KeyboardInterrupt
        self.received = number
        again = "" if "RANK" in os.environ else " Ctrl-C again stops at once."
        # Not print: the signal may have arrived in the middle of one.
        os.write(2, f"\nautoprec: stopping after this step, to save a checkpoint.{again}\n".encode())

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Ranks get a signal at different moments, and one that stopped alone would hang the others.
        received = int(Ranks(args.device).largest([self.received])[0])
        if received and state.global_step < state.max_steps:
            self.stopped_by = received
            control.should_save = control.should_training_stop = True
