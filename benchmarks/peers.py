"""A steady step of LoRA: in stock, under torch.compile, Liger and packing, and under autoprec, alone and beside those.

Times are CPU time on a CPU, and wall time on a GPU.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import gc
import importlib.util
import itertools
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model

from autoprec import AutoPrecAccelerator, AutoPrecPlugin, with_autoprec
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
}
METHODS |= {f"autoprec+{name}": ({}, METHODS[name][1]) for name in ("torch.compile", "liger", "packing")}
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
        problems, examples = itertools.cycle(pairs), []
        for _ in range(rows):
            *shots, last = itertools.islice(problems, options.shots + 1)
            prompt = "".join(f"{one['question']}\n{one['answer']}\n\n" for one in shots)
            examples.append({"prompt": f"{prompt}{last['question']}\n", "completion": last["answer"]})
    adapter = LoraConfig(r=16, target_modules="all-linear", lora_dropout=options.dropout)
    parts = {"train_dataset": Dataset.from_list(examples), "processing_class": tokenizer, "peft_config": adapter}
    return trl.SFTTrainer, {"model": model, "args": trl.SFTConfig(max_length=options.max_length, **settings), **parts}


def _random(options: argparse.Namespace, device: str, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    case = RANDOM[options.model]
    if options.rehearse:
        case = dataclasses.replace(case, sizes={**planted.TINY, "vocab_size": 4096}, length=25)
    batch = llama_steps.random_batch(options.steps * options.batch_size, case.length, "cpu", case.is_padded)
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    model = case.load(device, options.dtype)
    return tf.Trainer, {"model": model, "args": tf.TrainingArguments(**settings), "train_dataset": rows}


def _loop(make: Callable[[], Any], config: dict[str, Any] | None, clock: Any) -> tuple[float, Any]:
    """A trainer's batches, in a loop of one's own under accelerate. Gives the mean loss, and the accelerator."""
    kind, parts = make()
    args, losses = parts["args"], []
    batches = list(itertools.islice(kind(**parts).get_train_dataloader(), args.max_steps))
    # A trainer changes the model that it is given.
    parts = make()[1]
    model = get_peft_model(parts["model"], parts["peft_config"]) if "peft_config" in parts else parts["model"]
    AcceleratorState._reset_state(True)
    settings = {"cpu": args.use_cpu, "mixed_precision": "bf16" if args.bf16 else "fp16"}
    settings |= {} if config is None else {"autoprec_plugin": AutoPrecPlugin(config)}
    accelerator = (Accelerator if config is None else AutoPrecAccelerator)(**settings)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    model, optimizer = accelerator.prepare(model.train(), torch.optim.AdamW(weights, args.learning_rate, fused=True))
    model = torch.compile(model) if args.torch_compile else model
    for batch in batches:
        clock.on_step_begin()
        accelerator.backward(loss := model(**batch, use_cache=False).loss)
        accelerator.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        clock.on_step_end()
    return statistics.mean(losses), accelerator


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
        make = functools.partial(_random if options.model in RANDOM else _sft, options, device, settings)
        if options.loop:
            loss, owner = _loop(make, config, Clock())
        else:
            kind, parts = make()
            parts["callbacks"] = [Clock()]
            owner = kind(**parts) if config is None else with_autoprec(kind)(**parts, autoprec=config)
            loss = owner.train().training_loss
    return laps, loss, "" if config is None else ", ".join(owner.autoprec.plan.fused)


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
    add("--shots", type=int, default=0, help="solved problems in each prompt, for long rows")
    add("--max-length", type=int, default=2048, help="of a row, and so the size of a packed one")
    add("--loop", action="store_true", help="under accelerate, in place of a trainer")
    options, device = parser.parse_args(), output.start()
    options.dtype = torch.bfloat16 if Hardware.detect(torch.device(device)).runs_bf16 else torch.float16
    options.methods = ["autoprec"] if options.rehearse else options.methods
    has_liger = device != "cpu" and importlib.util.find_spec("liger_kernel") is not None
    stock: list[float] = []
    print("| Method | Step | / stock | Start-up | In stock's steps | Mean loss | In use |\n" + "|---" * 7 + "|")
    for method in ["stock", *(one for one in options.methods if "liger" not in one or has_liger)]:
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
