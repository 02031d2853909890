"""A steady step of LoRA under TRL: in stock, under torch.compile and Liger, and under autoprec, compiled and not.

Times are CPU time on a CPU, and wall time on a GPU.
"""

from __future__ import annotations

import argparse
import gc
import importlib.util
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as tf
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig

from autoprec import with_autoprec
from autoprec.core.clock import now
from benchmarks import output

NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 24, "num_attention_heads": 2}
METHODS: dict[str, tuple[dict[str, Any] | None, dict[str, Any]]] = {
    "stock": (None, {}),
    "torch.compile": (None, {"torch_compile": True}),
    "liger": (None, {"use_liger_kernel": True}),
    "autoprec": ({}, {}),
    "compiled": ({"compile": True}, {}),
    "autoprec-packing": ({}, {"packing": True}),
    "packing": (None, {"packing": True}),
}
_UNSTEADY = 3


def _workload(name: str, data: Path, rows: int) -> tuple[Any, Dataset, Any]:
    torch.manual_seed(0)
    tokenizer = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M" if name == "narrow" else name)
    if name == "narrow":
        model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=256, **NARROW)).bfloat16()
        return model, Dataset.from_dict({"input_ids": torch.randint(3, 256, (rows, 4)).tolist()}), tokenizer
    pairs = [json.loads(line) for line in data.read_text().splitlines()]
    examples = [{"prompt": one["question"] + "\n", "completion": one["answer"]} for one in (pairs * rows)[:rows]]
    return tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16), Dataset.from_list(examples), tokenizer


def run(method: str, options: argparse.Namespace, device: str) -> tuple[list[float], float, str]:
    """Each step's seconds, the mean loss, and what autoprec has used."""
    AcceleratorState._reset_state(True)
    gc.collect()
    (config, changes), laps = METHODS[method], list[float]()
    model, data, tokenizer = _workload(options.model, options.data, options.steps * options.batch_size)

    class Clock(tf.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            laps.append(-now(torch.device(device)))

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            laps[-1] += now(torch.device(device))

    with tempfile.TemporaryDirectory() as folder:
        args = trl.SFTConfig(
            folder,
            **{"per_device_train_batch_size": options.batch_size, "max_steps": options.steps, "learning_rate": 2e-4},
            **{"use_cpu": device == "cpu", "gradient_checkpointing": options.checkpointing, "bf16": True, **changes},
            **{"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True},
        )
        adapter = LoraConfig(r=16, target_modules="all-linear", lora_dropout=options.dropout)
        kind, extra = (trl.SFTTrainer, {}) if config is None else (with_autoprec(trl.SFTTrainer), {"autoprec": config})
        trainer = kind(model, args, None, data, None, tokenizer, callbacks=[Clock()], peft_config=adapter, **extra)
        loss = trainer.train().training_loss
    return laps, loss, "" if config is None else ", ".join(trainer.autoprec.plan.fused)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="or `narrow`: 24 layers whose arithmetic takes no time")
    add("--data", type=Path, default=Path(__file__).parents[1] / "recipes/samples/questions.jsonl")
    add("--methods", nargs="+", choices=METHODS, default=["torch.compile", "liger", "autoprec", "compiled"])
    add("--steps", type=int, default=8)
    add("--batch-size", type=int, default=8)
    add("--dropout", type=float, default=0.0)
    add("--checkpointing", action="store_true")
    options, device = parser.parse_args(), output.start()
    has_liger = device != "cpu" and importlib.util.find_spec("liger_kernel") is not None
    stock: list[float] = []
    print("| Method | Step | / stock | Start-up | In stock's steps | Mean loss | In use |\n" + "|---" * 7 + "|")
    for method in ["stock", *(one for one in options.methods if one != "liger" or has_liger)]:
        laps, loss, used = run(method, options, device)
        stock = stock or laps
        # The batches differ in size, and each method has the same ones.
        ratio = statistics.median(own / other for own, other in zip(laps[_UNSTEADY:], stock[_UNSTEADY:], strict=True))
        start = sum(laps[:_UNSTEADY]) - ratio * sum(stock[:_UNSTEADY])
        step = statistics.median(stock[_UNSTEADY:])
        cells = [
            method,
            f"{ratio * step:.3f} s",
            f"{ratio:.2f}",
            f"{start:.0f} s",
            f"{start / step:.0f}",
            f"{loss:.4f}",
        ]
        print(f"| {' | '.join(cells)} | {used} |", flush=True)


if __name__ == "__main__":
    main()
