"""Fine-tuning runs through Trainer in fp32, in stock 16 bits and under autoprec, and the picture of their losses."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from accelerate.state import AcceleratorState

from autoprec import AutoPrecTrainer
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from benchmarks.workloads import encode

HELD_OUT = 48
# For fp32, stock and autoprec: a colour and a width.
_STYLES = (("#b4bcc6", 5.0), ("#d1495b", 2.0), ("#14538c", 1.4))


class StockFp16:
    """Goes in front of a Trainer class, and gives it on a CPU the fp16 path that it takes on CUDA."""

    initial_scale = 65536.0

    def create_accelerator_and_postprocess(self: Any) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.native_amp = True
        self.accelerator.scaler = torch.amp.GradScaler(self.args.device.type, init_scale=self.initial_scale)

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        with rehearsal(self.args.device.type, torch.float16):
            return super().train(*args, **kwargs)

    def evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with rehearsal(self.args.device.type, torch.float16):
            return super().evaluate(*args, **kwargs)


class StockTrainer(StockFp16, tf.Trainer):
    pass


def fine_tune(name: str, pairs: list[tuple[str, str]], steps: int, length: int) -> dict[str, Any]:
    held_out = min(HELD_OUT, len(pairs) // 4)
    encoded = encode(tf.AutoTokenizer.from_pretrained(name), pairs, length, seq2seq=True)
    rows = [{key: value[index] for key, value in encoded.items()} for index in range(len(pairs))]
    results = {}
    for label, kind in (
        ("fp32", tf.Trainer),
        ("stock fp16", StockTrainer),
        ("autoprec fp16", AutoPrecTrainer),
    ):
        AcceleratorState._reset_state(True)
        model = tf.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
        initial = model.lm_head.weight.detach().clone()
        with tempfile.TemporaryDirectory() as folder:
            settings = {"max_steps": steps, "per_device_train_batch_size": 4, "learning_rate": 1e-4}
            quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
            args = tf.TrainingArguments(folder, fp16=label != "fp32", **settings, **quiet)
            trainer = kind(model=model, args=args, train_dataset=rows[held_out:], eval_dataset=rows[:held_out])
            trainer.remove_callback(tf.PrinterCallback)
            before = trainer.evaluate()["eval_loss"]
            trainer.train()
            history = [entry for entry in trainer.state.log_history if "loss" in entry]
            results[label] = {
                "eval_loss_before": before,
                "eval_loss": trainer.evaluate()["eval_loss"],
                "lost_steps": sum(not math.isfinite(entry["grad_norm"]) for entry in history),
                "weights_moved": not torch.equal(initial, model.lm_head.weight.detach().cpu()),
                "losses": [entry["loss"] for entry in history],
            }
    return results


def draw(results: dict[str, Any], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.1), layout="constrained")
    axes = figure.subplots()
    for (label, result), (colour, width) in zip(results.items(), _STYLES, strict=True):
        end = "NaN" if math.isnan(result["eval_loss"]) else f"{result['eval_loss']:.3f}"
        steps = range(1, len(result["losses"]) + 1)
        axes.plot(steps, result["losses"], color=colour, linewidth=width, label=f"{label}: eval loss {end}")
    axes.set(xlabel="step", ylabel="logged training loss", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.07))
    figure.savefig(path, dpi=110)
