"""The host's time for a step against stock's, under Trainer and in an autocast loop, on a CPU.

The two runs take turns step by step, each in a process of its own, so that the machine's drift meets both alike.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
import transformers as tf

import autoprec
from benchmarks.host import tiny_llama
from benchmarks.stock import StockTrainer

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_BATCH = dict.fromkeys(("input_ids", "labels"), torch.arange(4)[None])
# Warm-up, and the steps in which a run still looks for auxiliary models.
_UNTIMED = 5


def autocast_loop(dtype: str, enabled: bool, steps: int, lap: Callable[[], None]) -> None:
    if enabled:
        autoprec.enable()
    model = tiny_llama(_DTYPES[dtype])
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.0, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=dtype == "fp16")
    for _ in range(steps):
        with torch.autocast("cpu", _DTYPES[dtype]) if dtype != "fp32" else contextlib.nullcontext():
            loss = model(**_BATCH).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        lap()


def trainer(dtype: str, enabled: bool, steps: int, lap: Callable[[], None], own_loss: bool = False) -> None:
    def compute_loss(self: Any, model: Any, inputs: Any, **kwargs: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(inputs["input_ids"]).logits[0], inputs["labels"][0])

    base = StockTrainer if dtype == "fp16" and not enabled else tf.Trainer
    kind = type("Own", (base,), {"compute_loss": compute_loss, "__module__": __name__}) if own_loss else base
    callback = type("Laps", (tf.TrainerCallback,), {"on_step_end": lambda *args, **kwargs: lap()})()
    with tempfile.TemporaryDirectory() as folder:
        formats = {name: name == dtype for name in ("fp16", "bf16")}
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        args = tf.TrainingArguments(folder, 1, max_steps=steps, learning_rate=0.0, use_cpu=True, **formats, **quiet)
        kind = autoprec.with_autoprec(kind) if enabled else kind
        own = kind(tiny_llama(_DTYPES[dtype]), args, lambda rows: dict(_BATCH), [0] * steps, callbacks=[callback])
        own.remove_callback(tf.PrinterCallback)
        own.train()


FRONT_ENDS: dict[str, Callable[..., None]] = {
    "Trainer": trainer,
    "Trainer with its own loss": lambda *args: trainer(*args, own_loss=True),
    "autocast loop": autocast_loop,
}


def _worker(front_end: str, dtype: str, enabled: bool, steps: int, pipe: Connection) -> None:
    start = 0.0

    def lap() -> None:
        nonlocal start
        pipe.send(time.process_time() - start)
        pipe.recv()
        start = time.process_time()

    logging.getLogger("autoprec").setLevel(logging.ERROR)
    # The rehearsal's kernels are Python. A GPU runs none of them.
    with mock.patch("autoprec.precision.cpu_emulation.rehearsal._holding", contextlib.nullcontext):
        FRONT_ENDS[front_end](dtype, enabled, steps, lap)


# CPython keeps frames in blocks of 16 KB, and maps a new one for each call that crosses a block's end. Where that falls
# in a hot function, which is a matter of chance on either side, a step takes up to twice as long. A frame of this size
# gets a block with room for all the calls under it.
_worker.__code__ = _worker.__code__.replace(co_stacksize=2**15)


def time_over_stock(front_end: str, dtype: str, rounds: int) -> tuple[float, float]:
    """The median ratio of the pairs, and stock's median seconds."""
    pipes = [multiprocessing.Pipe() for _ in range(2)]
    workers = [
        multiprocessing.get_context("fork").Process(target=_worker, args=(front_end, dtype, on, _UNTIMED + rounds, far))
        for on, (_, far) in zip((True, False), pipes, strict=True)
    ]
    for worker, (near, far) in zip(workers, pipes, strict=True):
        worker.start()
        far.close()
        near.recv()
    seconds: list[list[float]] = [[], []]
    for index in range(_UNTIMED + rounds - 1):
        for side in (index % 2, 1 - index % 2):
            pipes[side][0].send(None)
            seconds[side].append(pipes[side][0].recv())
    for worker, (near, _) in zip(workers, pipes, strict=True):
        near.send(None)
        worker.join()
    own, stock = (values[-rounds:] for values in seconds)
    return statistics.median(a / b for a, b in zip(own, stock, strict=True)), statistics.median(stock)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_front_ends", description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="pairs of steps")
    parser.add_argument("--front-ends", nargs="+", choices=FRONT_ENDS, default=list(FRONT_ENDS))
    parser.add_argument("--dtypes", nargs="+", choices=_DTYPES, default=list(_DTYPES))
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name, format_name in itertools.product(options.front_ends, options.dtypes):
        ratio, stock_seconds = time_over_stock(name, format_name, options.rounds)
        print(f"{name}, {format_name}: {ratio:.3f} times stock's {1e3 * stock_seconds:.0f} ms", flush=True)
