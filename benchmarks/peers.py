"""A steady step of LoRA under a trainer: in stock, under torch.compile and Liger, and under autoprec, compiled and not.

Times are CPU time on a CPU, and wall time on a GPU.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import importlib.util
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from accelerate.state import AcceleratorState
from peft import LoraConfig

from autoprec import with_autoprec
from autoprec.core.clock import now
from autoprec.core.hardware import Hardware
from benchmarks import llama_steps, output, planted

NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 24, "num_attention_heads": 2}
METHODS: dict[str, tuple[dict[str, Any] | None, dict[str, Any]]] = {
    "stock": (None, {}),
    "torch.compile": (None, {"torch_compile": True}),
    "liger": (None, {"use_liger_kernel": True}),
    "autoprec": ({}, {}),
    "compiled": ({"compile": True}, {}),
    "packing": (None, {"packing": True}),
    "autoprec-packing": ({}, {"packing": True}),
}
# These need no download, and no TRL.
RANDOM = {"dense": llama_steps.CASES["lora"], "padded": llama_steps.CASES["lora-padded"]}
_UNSTEADY = 3


def _sft(options: argparse.Namespace, device: str, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A trainer's class, and what it takes."""
    import trl
    from datasets import Dataset

    name, rows = options.model, options.steps * options.batch_size
    tokenizer = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M" if name == "narrow" else name)
    if name == "narrow":
        model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=256, **NARROW)).to(options.dtype)
        examples: list[Any] = [{"input_ids": row} for row in torch.randint(3, 256, (rows, 4)).tolist()]
    else:
        model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype)
        pairs = [json.loads(line) for line in options.data.read_text().splitlines()]
        examples = [{"prompt": one["question"] + "\n", "completion": one["answer"]} for one in (pairs * rows)[:rows]]
    adapter = LoraConfig(r=16, target_modules="all-linear", lora_dropout=options.dropout)
    parts = {"train_dataset": Dataset.from_list(examples), "processing_class": tokenizer, "peft_config": adapter}
    return trl.SFTTrainer, {"model": model, "args": trl.SFTConfig(**settings), **parts}


def _random(options: argparse.Namespace, device: str, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    case = RANDOM[options.model]
    if options.rehearse:
        case = dataclasses.replace(case, sizes={**planted.TINY, "vocab_size": 4096}, length=25)
    batch = llama_steps.random_batch(options.steps * options.batch_size, case.length, "cpu", case.is_padded)
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    model = case.load(device, options.dtype)
    return tf.Trainer, {"model": model, "args": tf.TrainingArguments(**settings), "train_dataset": rows}


def run(method: str, options: argparse.Namespace, device: str) -> tuple[list[float], float, str]:
    """Each step's seconds, the mean loss, and what autoprec has used."""
    AcceleratorState._reset_state(True)
    gc.collect()
    (config, changes), laps = METHODS[method], list[float]()
    torch.manual_seed(0)

    class Clock(tf.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            laps.append(-now(torch.device(device)))

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            laps[-1] += now(torch.device(device))

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            **{"per_device_train_batch_size": options.batch_size, "max_steps": options.steps, "learning_rate": 2e-4},
            **{"use_cpu": device == "cpu", "gradient_checkpointing": options.checkpointing, "output_dir": folder},
            **{"bf16": options.dtype is torch.bfloat16, "fp16": options.dtype is torch.float16, **changes},
            **{"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True},
        }
        kind, parts = (_random if options.model in RANDOM else _sft)(options, device, settings)
        parts["callbacks"] = [Clock()]
        trainer = kind(**parts) if config is None else with_autoprec(kind)(**parts, autoprec=config)
        loss = trainer.train().training_loss
    return laps, loss, "" if config is None else ", ".join(trainer.autoprec.plan.fused)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    others = "or `narrow`: 24 layers whose arithmetic takes no time; or `dense`, `padded`: a random 1B Llama"
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help=others)
    add("--rehearse", action="store_true", help=argparse.SUPPRESS)
    add("--data", type=Path, default=Path(__file__).parents[1] / "recipes/samples/questions.jsonl")
    add("--methods", nargs="+", choices=METHODS, default=["torch.compile", "liger", "autoprec", "compiled"])
    add("--steps", type=int, default=8)
    add("--batch-size", type=int, default=8)
    add("--dropout", type=float, default=0.0)
    add("--checkpointing", action="store_true")
    options, device = parser.parse_args(), output.start()
    options.dtype = torch.bfloat16 if Hardware.detect(torch.device(device)).runs_bf16 else torch.float16
    options.methods = ["autoprec"] if options.rehearse else options.methods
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
