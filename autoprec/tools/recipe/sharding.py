"""What a recipe needs that has `training.deepspeed` or `training.fsdp`."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import safetensors
import torch
from transformers.integrations import deepspeed
from transformers.utils import cached_file

from autoprec.backends.deepspeed import format_in
from autoprec.core.console import note
from autoprec.core.files import Untyped, read_json
from autoprec.errors import AutoPrecError
from autoprec.tools.recipe.fields import guess
from autoprec.tools.recipe.schema import ModelSection

# Trainer fills these in from the training section.
_FROM_TRAINER = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
_HEAD = "lm_head.weight"


def sharding_values(values: dict[str, Any]) -> dict[str, Any]:
    """What to change in the training section's `values`. Mistakes show here, before any download."""
    # Trainer's field for it is declared as text, and takes a truth value.
    changes: dict[str, Any] = {"fsdp": guess(Untyped(values["fsdp"]))} if isinstance(values.get("fsdp"), str) else {}
    keys = [key for key in ("deepspeed", "fsdp") if (values | changes).get(key)]
    if len(keys) > 1:
        raise AutoPrecError("training.deepspeed and training.fsdp do not go together. Pass null for one of them.")
    if keys == ["deepspeed"] and importlib.util.find_spec("deepspeed") is None:
        raise AutoPrecError("training.deepspeed needs DeepSpeed. Install it with: pip install deepspeed")
    settings = _completed(values["deepspeed"]) if keys == ["deepspeed"] else {}
    if keys and "LOCAL_RANK" not in os.environ:
        raise AutoPrecError(
            f"training.{keys[0]} needs a process for each GPU. Start it with `torchrun --nproc-per-node 2 -m autoprec "
            f"train ...`, or pass training.{keys[0]}=null to train in this one."
        )
    if (dtype := format_in(settings)) and "torch_autocast" not in settings:
        if values["bf16" if dtype == "fp16" else "fp16"]:
            raise AutoPrecError(f"training.deepspeed turns {dtype} on, and the recipe the other format. Choose one.")
        changes[dtype] = True
    return changes | ({"deepspeed": settings} if settings else {})


def is_sharded(args: Any) -> bool:
    return bool(args.deepspeed or args.fsdp)


@contextlib.contextmanager
def loading_true_weights(args: Any, model: ModelSection, config: Any) -> Iterator[None]:
    """Surrounds `from_pretrained`, which under ZeRO-3 partitions a model as it loads it.

    It then ties the head to the embedding if the config says so, even where the checkpoint has another, as flan-t5's.
    """
    ties = deepspeed.is_deepspeed_zero3_enabled() and getattr(config, "tie_word_embeddings", False)
    if not (ties and _may_store_head(model)):
        yield
        return
    note("the model's files may have a head of their own, so it is loaded whole, and partitioned afterwards")
    deepspeed.unset_hf_deepspeed_config()
    yield
    deepspeed.set_hf_deepspeed_config(args.hf_deepspeed_config)


def gather_when_saving(trainer: Any) -> None:
    """Checkpoints may be sharded, but the model at the end must load anywhere."""
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")


def end_sharded_run() -> None:
    """On all ranks. A model that is loaded from here on, as for merging, is whole."""
    deepspeed.unset_hf_deepspeed_config()
    # While there is a group, transformers may load a model as for FSDP.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def _may_store_head(model: ModelSection) -> bool:
    def find(name: str) -> str | None:
        found: str | None = cached_file(
            model.name, name, revision=model.revision, _raise_exceptions_for_missing_entries=False
        )
        return found

    if index := find("model.safetensors.index.json"):
        return _HEAD in read_json(index, "index")["weight_map"]
    if (weights := find("model.safetensors")) is None:
        return True
    with safetensors.safe_open(weights, "pt") as stored:
        return _HEAD in stored.keys()  # noqa: SIM118


def _completed(given: Any) -> dict[str, Any]:
    settings = read_json(given, "DeepSpeed's settings") if isinstance(given, str) else given
    if not isinstance(settings, dict) or not isinstance(zero := settings.get("zero_optimization"), dict):
        raise AutoPrecError(
            "training.deepspeed has no zero_optimization section. It takes DeepSpeed's JSON file, or the same keys "
            "in place, such as {zero_optimization: {stage: 3}}."
        )
    if zero.get("stage") not in (0, 1, 2, 3):
        raise AutoPrecError(f"the stage in training.deepspeed is {zero.get('stage')!r}; use 1, 2 or 3.")
    formats = {} if "torch_autocast" in settings else {name: {"enabled": "auto"} for name in ("fp16", "bf16")}
    # Without this, ZeRO-3 saves no model.
    zero = {**zero, "stage3_gather_16bit_weights_on_model_save": True}
    return {**dict.fromkeys(_FROM_TRAINER, "auto"), **formats, **settings, "zero_optimization": zero}
