"""A recipe's `training` and `peft` sections as the libraries' own config objects."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from typing import Any

import torch
import transformers

from autoprec.core.config import load_config
from autoprec.core.console import explained
from autoprec.errors import AutoPrecError, did_you_mean
from autoprec.tools.recipe.fields import fit_fields, guess
from autoprec.tools.recipe.schema import Recipe
from autoprec.tools.recipe.sharding import sharding_values
from autoprec.tools.recipe.tasks import TASKS

# Trainer accepts other values for these, and then fails far from the cause or trains nothing.
_POSITIVE = (
    "learning_rate",
    "num_train_epochs",
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
)
# TRL's own ways to say what a recipe says in another section.
_SAID_ELSEWHERE = {
    "max_length": "data.max_length",
    "dataset_text_field": "data.input_column",
    "model_init_kwargs": "the model section",
    "trust_remote_code": "model.trust_remote_code",
}


def trl_class(task: str, suffix: str) -> type:
    """TRL's `Config` or `Trainer` class for a task."""
    try:
        trl = importlib.import_module("trl")
    except ImportError:
        raise AutoPrecError(f"the task {task} needs TRL. Install it with: pip install 'trl>=0.24,<2'") from None
    # TRL imports each on first use, and 0.24 cannot import all under transformers 5.
    with explained(f"the task {task} needs a TRL that fits this transformers", "Upgrade TRL.", (RuntimeError,)):
        return getattr(trl, f"{TASKS[task].trl_prefix}{suffix}")


def training_arguments(recipe: Recipe, evaluates: bool) -> transformers.TrainingArguments:
    for key, home in _SAID_ELSEWHERE.items():
        if key in recipe.training:
            raise AutoPrecError(f"a recipe does not take training.{key}. Use {home}.")
    values: dict[str, Any] = {}
    if TASKS[recipe.task].trl_prefix:
        owner = trl_class(recipe.task, "Config")
    elif recipe.task == "seq2seq":
        owner = transformers.Seq2SeqTrainingArguments
    else:
        owner = transformers.TrainingArguments
    if not torch.accelerator.is_available():
        # Without this, TrainingArguments refuses bf16 on a CPU.
        values["use_cpu"] = True
    values |= fit_fields(_for_older_libraries(recipe, owner), owner, "training")
    if recipe.task == "grpo":
        # An evaluation batch must hold whole groups.
        values.setdefault("per_device_eval_batch_size", values.get("num_generations") or 8)
    elif TASKS[recipe.task].trl_prefix:
        values["max_length"] = recipe.data.max_length
    values |= _precision_flags(values, load_config(recipe.autoprec).dtype)
    values |= sharding_values(values)
    _check_values(values, evaluates)
    with explained("the recipe's training section is not valid"):
        args = owner(**values)
        _try_optimizer(args)
    return args


def _for_older_libraries(recipe: Recipe, owner: type) -> dict[str, Any]:
    """The training section, so that it means to earlier releases what it means to the latest."""
    values, fields = dict(recipe.training), {field.name: field for field in dataclasses.fields(owner)}
    if guess(values.get("fsdp")) and not hasattr(owner, "_process_fsdp_args"):
        raise AutoPrecError("training.fsdp needs transformers 5, as this one would use FSDP1. Upgrade transformers.")
    warmup = guess(values.get("warmup_steps"))
    if fields["warmup_steps"].type is int and isinstance(warmup, float) and 0 < warmup < 1:
        values["warmup_ratio"] = values.pop("warmup_steps")
    # These would cut each prompt at 512 tokens, and a pair at its start.
    if getattr(owner, "max_prompt_length", None):
        values.setdefault("max_prompt_length", recipe.data.max_length)
    if recipe.task == "dpo":
        values.setdefault("truncation_mode", "keep_start")
    return values


def _try_optimizer(args: transformers.TrainingArguments) -> None:
    """Fail now if the optimizer lacks a package or the scheduler an option. Trainer would fail after the download."""
    # Some optimizers cannot be named without the model, and say so with a ValueError.
    with contextlib.suppress(ValueError):
        transformers.Trainer.get_optimizer_cls_and_kwargs(args)
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    transformers.get_scheduler(args.lr_scheduler_type, stand_in, 1, 1_000_000, args.lr_scheduler_kwargs)


def _precision_flags(values: dict[str, Any], dtype: str) -> dict[str, bool]:
    """Values for both `fp16` and `bf16`. Left unset, TRL would turn bf16 on wherever fp16 is off."""
    return {name: bool(values.get(name)) if dtype == "auto" else dtype == name for name in ("fp16", "bf16")}


def _check_values(values: dict[str, Any], evaluates: bool) -> None:
    for key in _POSITIVE:
        if values.get(key, 1) <= 0:
            raise AutoPrecError(f"training.{key} is {values[key]}; it must be above 0.")
    if values.get("max_steps") == 0:
        raise AutoPrecError("training.max_steps is 0; use a number of steps, or -1 to go by num_train_epochs.")
    if not 0 <= values.get("seed", 0) < 2**32:
        raise AutoPrecError(f"training.seed is {values['seed']}; use a number from 0 to {2**32 - 1}.")
    if not evaluates and (values.get("eval_strategy", "no") != "no" or values.get("eval_on_start")):
        raise AutoPrecError("the training section asks for evaluation, but data.eval_size is 0. Change one.")


def adapter_config(recipe: Recipe) -> Any:
    """The PEFT config, or None for full fine-tuning."""
    if recipe.peft is None:
        return None

    import peft

    values = dict(recipe.peft)
    methods = {kind.value.lower(): owner for kind, owner in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    method = str(values.pop("method", "lora")).strip().lower()
    if method not in methods:
        hint = did_you_mean(method, methods)
        raise AutoPrecError(f"peft.method is {method!r}; use one of PEFT's, such as lora or ia3.{hint}")
    values = {"task_type": TASKS[recipe.task].peft_task, **fit_fields(values, methods[method], "peft")}
    if "r" in values and values["r"] < 1:
        raise AutoPrecError(f"peft.r is {values['r']}; it must be above 0.")
    with explained("the recipe's peft section is not valid"):
        return methods[method](**values)
