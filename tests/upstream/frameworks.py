"""For scripts/test-frameworks: a framework's own command in fp32, in stock fp16, and in fp16 under `autoprec run`."""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cases
import torch
import transformers

from autoprec import Plan

STEPS = 8
SETTINGS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 1,
    "learning_rate": 0.01,
    "lora_dropout": 0.0,
    "logging_steps": 1,
    "save_steps": STEPS,
    "use_cpu": True,
    "bf16": False,
    "dataloader_num_workers": 0,
    "report_to": "none",
}


def llamafactory(folder, settings):
    (folder / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))
    settings |= {"model_name_or_path": "model", "dataset_dir": ".", "dataset": "rows", "template": "default"}
    settings |= {"stage": "sft", "do_train": True, "finetuning_type": "lora"}
    (folder / "run.yaml").write_text(json.dumps(settings))
    return ["llamafactory-cli", "train", "run.yaml"]


def ms_swift(folder, settings):
    settings |= {"model": "model", "model_type": "gemma3_text", "template": "default", "dataset": "rows.json"}
    settings |= {"torch_dtype": "float16" if settings["fp16"] else "float32", "tuner_type": "lora"}
    settings |= {"check_model": False, "add_version": False}
    return ["swift", "sft", *(word for key, value in settings.items() for word in (f"--{key}", str(value)))]


def losses(framework, folder, name, prefix=()):
    # On a CPU, stock has no autocast, and computes in the dtype that the model was saved in.
    cases.gemma3().half().to(torch.float32 if name == "fp32" else torch.float16).save_pretrained(folder / "model")
    command = [*prefix, *framework(folder, {**SETTINGS, "fp16": name != "fp32", "output_dir": name})]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "USE_HF": "1", "AUTOPREC_STRICT": "1"}
    environment |= {"HF_DATASETS_CACHE": str(folder / "cache"), "MODELSCOPE_CACHE": str(folder / "cache")}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout[-3000:]}\n{result.stderr[-6000:]}"
    history = json.loads((folder / name / f"checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]
    found = [entry["loss"] for entry in history if "loss" in entry]
    print(f"  {name:<10}", *(f"{loss:.3f}" for loss in found), flush=True)
    return found


def check(framework, folder):
    cases.tokenizer().save_pretrained(folder / "model")
    rows = [{"instruction": f"w{i} w9 w{i + 20}", "input": "", "output": "w5 w6 w7 w8"} for i in range(3, 35)]
    (folder / "rows.json").write_text(json.dumps(rows))
    exact, stock = losses(framework, folder, "fp32"), losses(framework, folder, "stock")
    found = losses(framework, folder, "autoprec", prefix=["autoprec", "run"])
    # Trainer logs a NaN as 0.
    assert all(loss == 0 or math.isnan(loss) for loss in stock), "stock fp16 does not overflow"
    assert len(found) == STEPS
    assert all(math.isclose(*pair, abs_tol=0.01) for pair in zip(found, exact, strict=True)), "it is not as in fp32"
    assert found[-1] < found[0] - 0.1, "it has not learnt"
    plan = Plan.load(folder / f"autoprec/checkpoint-{STEPS}")
    assert (plan.dtype, bool(plan.entries), plan.share_16bit > 0.5) == ("fp16", True, True), plan
    print(f"  As in fp32, with {plan.share_16bit:.0%} of the work in fp16.")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(f"{sys.argv[1]}: the loss of each step")
    with tempfile.TemporaryDirectory() as scratch:
        check({"llamafactory": llamafactory, "ms-swift": ms_swift}[sys.argv[1]], Path(scratch))
