"""The script that a user would write for a job. Each run calls it in a process of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers as tf
from trl import DPOConfig, DPOTrainer, ModelConfig, SFTConfig, SFTTrainer, get_peft_config

from benchmarks import output
from benchmarks.jobs import rows
from benchmarks.jobs.definitions import Run, load_model
from benchmarks.jobs.meters import ResidentPeak, StepTimes

_TRAINERS = {"sft": SFTTrainer, "seq2seq": tf.Seq2SeqTrainer, "dpo": DPOTrainer}


def train(run: Run, folder: Path) -> dict[str, Any]:
    """Leaves in `folder` the model `saved`, where there is one the model `merged`, and the held-out batches."""
    trainer = _prepare(run, folder)()
    if run.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = StepTimes()
    trainer.add_callback(times)
    trainer.train()

    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    result = {
        "machine": output.machine(run.device),
        "steps": times.steps,
        "peak_bytes": torch.cuda.max_memory_allocated() if run.device == "cuda" else None,
        "training_losses": [entry["loss"] for entry in logs],
        "lost_steps": sum(not math.isfinite(entry.get("grad_norm", math.nan)) for entry in logs),
    }
    if run.method == "autoprec":
        plan = trainer.autoprec.plan
        result |= {"share_16bit": plan.share_16bit, "plan_entries": len(plan.entries), "plan": str(plan)}
    result["live"] = trainer.evaluate()["eval_loss"]
    # So that the scorer sees the very tokens and labels that the trainer has evaluated.
    batches = [{key: value.cpu() for key, value in batch.items()} for batch in trainer.get_eval_dataloader()]
    torch.save(batches, folder / "held_out.pt")
    trainer.save_model(str(folder / "saved"))
    if run.job.lora and not run.job.quantized:
        trainer.model.merge_and_unload().save_pretrained(folder / "merged")
    return result


def resident_peak(run: Run, folder: Path) -> dict[str, Any]:
    """Takes the run's first steps, for their peak memory on a CPU."""
    make_trainer = _prepare(run, folder)
    peak = ResidentPeak()
    trainer = make_trainer()
    trainer.add_callback(peak)
    peak.reset()
    trainer.train()
    return {"peak_bytes": peak.bytes}


def _prepare(run: Run, folder: Path) -> Callable[[], Any]:
    """Does all that comes before the model is loaded, and returns the function that loads it and makes the trainer."""
    output.start()
    datasets.disable_progress_bars()
    kind = _trainer_class(run)
    if run.method == "autoprec":
        # Only here, since the process that scores a saved model may share this module.
        import autoprec

        autoprec.enable({"compile": run.job.compile})
    tokenizer = rows.load_tokenizer(run.job.model)
    training, held_out = rows.split(run, tokenizer)

    def make_trainer() -> Any:
        tf.set_seed(run.seed)
        data = {"train_dataset": training, "eval_dataset": held_out, "processing_class": tokenizer}
        trainer = kind(model=_model(run), **data, **_options(run, tokenizer, folder))
        trainer.remove_callback(tf.PrinterCallback)
        return trainer

    return make_trainer


def _trainer_class(run: Run) -> type:
    kind = _TRAINERS[run.job.trainer]
    if (run.method, run.job.precision, run.device) != ("stock", "fp16", "cpu"):
        return kind
    # Only here, since it imports autoprec for the CPU's rehearsal of CUDA.
    from benchmarks.stock import StockFp16

    return type(kind.__name__, (StockFp16, kind), {})


def _model(run: Run) -> Any:
    return load_model(run.job, run.job.model, run.device, run.job.dtype, upcast=run.method == "fp32")


def _options(run: Run, tokenizer: Any, folder: Path) -> dict[str, Any]:
    """The trainer's other arguments. What is not named here is the library's default."""
    job, mixed = run.job, run.method != "fp32"
    settings = {
        "output_dir": str(folder / "run"),
        "use_cpu": run.device == "cpu",
        "seed": run.seed,
        "bf16": mixed and job.precision == "bf16",
        "fp16": mixed and job.precision == "fp16",
        "learning_rate": job.learning_rate,
        "max_steps": job.steps,
        "per_device_train_batch_size": job.batch_size,
        "per_device_eval_batch_size": 1,
        "include_num_input_tokens_seen": "all",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    if job.trainer == "seq2seq":
        return {"args": tf.Seq2SeqTrainingArguments(**settings), "data_collator": tf.DataCollatorForSeq2Seq(tokenizer)}
    if job.trainer == "dpo":
        # TRL would load the reference itself, but neither upcast for fp32 nor off the mapped checkpoint.
        return {"args": DPOConfig(max_length=job.length, **settings), "ref_model": _model(run)}
    adapter = get_peft_config(ModelConfig(use_peft=job.lora, lora_dropout=job.lora_dropout))
    return {"args": SFTConfig(max_length=job.length, **settings), "peft_config": adapter}
