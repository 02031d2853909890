"""The held-out loss of what a run has saved, in a process that never imports autoprec.

Weights are loaded in the dtype in which the run loaded them, and are then upcast. So the rounding of the weights
counts, while the arithmetic is fp32's for every method: a bf16 forward pass can move a loss by more than training does.
"""

from __future__ import annotations

import hashlib
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch.nn import functional

from benchmarks import output
from benchmarks.jobs.definitions import Run, load_model

Batch = dict[str, torch.Tensor]
# For each batch, the log-probability of each sequence's labels.
LogProbs = list[list[float]]
_IGNORED = -100
# TRL's default.
_DPO_BETA = 0.1


def score(run: Run, folder: Path, cache: Path) -> dict[str, float]:
    """Scores what `train` has left in `folder`."""
    output.start()
    job, batches = run.job, torch.load(folder / "held_out.pt")
    dtype = "float32" if run.method == "fp32" else job.dtype
    start = _untrained(run, batches, cache)

    def loss(name: str, upcast: bool = True) -> float:
        if job.lora and name == "saved":
            base = load_model(job, job.model, run.device, job.dtype, upcast)
            model = PeftModel.from_pretrained(base, folder / name)
        else:
            model = load_model(job, folder / name, run.device, dtype, upcast)
        return _loss(run, batches, _log_probs(run, model, batches), start)

    losses = {"before": _loss(run, batches, start, start), "saved": loss("saved")}
    if (folder / "merged").exists():
        losses["merged"] = loss("merged")
    # DPO's loss would need a reference in the same arithmetic.
    if dtype == "bfloat16" and job.trainer != "dpo":
        losses["saved_in_bf16"] = loss("saved", upcast=False)
    if "autoprec" in sys.modules:
        raise RuntimeError("autoprec was imported in the process that scores a saved model, and may have changed it.")
    return losses


def _untrained(run: Run, batches: list[Batch], cache: Path) -> LogProbs:
    """All methods and seeds start from one model, so it is scored once."""
    job = run.job
    tokens = [{key: value.tolist() for key, value in batch.items()} for batch in batches]
    key = json.dumps([job.model, job.dtype, job.quantized, run.device, tokens], sort_keys=True)
    path = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        model = load_model(job, job.model, run.device, job.dtype, upcast=True)
        found = _log_probs(run, model, batches)
        cache.mkdir(exist_ok=True)
        path.write_text(json.dumps(found))
    return json.loads(path.read_text())


@torch.no_grad()
def _log_probs(run: Run, model: Any, batches: list[Batch]) -> LogProbs:
    model.eval()
    found = []
    for batch in batches:
        inputs = {key: batch[key].to(run.device) for key in ("input_ids", "attention_mask") if key in batch}
        labels = _labels(run, batch).to(run.device)
        if run.job.trainer == "seq2seq":
            logits = model(**inputs, labels=labels, use_cache=False).logits
        else:
            logits = model(**inputs, use_cache=False).logits[:, :-1]
        losses = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
        found.append((-losses.view_as(labels).sum(1)).tolist())
    return found


def _labels(run: Run, batch: Batch) -> torch.Tensor:
    """The tokens to predict, one for each position of the logits."""
    if run.job.trainer == "dpo":
        return batch["input_ids"].masked_fill(batch["completion_mask"] == 0, _IGNORED)[:, 1:]
    return batch["labels"] if run.job.trainer == "seq2seq" else batch["labels"][:, 1:]


def _loss(run: Run, batches: list[Batch], found: LogProbs, start: LogProbs) -> float:
    """The mean of the rows' losses, which is what a trainer reports for batches of one row."""
    if run.job.trainer == "dpo":
        chosen, rejected = (torch.tensor(found) - torch.tensor(start)).unbind(1)
        return -functional.logsigmoid(_DPO_BETA * (chosen - rejected)).mean().item()
    counts = [int((_labels(run, batch) != _IGNORED).sum()) for batch in batches]
    return statistics.fmean(-total / count for (total,), count in zip(found, counts, strict=True))
