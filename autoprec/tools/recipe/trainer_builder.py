"""Builds the trainer for a recipe and its examples. The weights load last, after all else has been checked."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
import transformers

from autoprec.core.config import load_config
from autoprec.core.console import explained, note
from autoprec.core.hardware import Hardware
from autoprec.core.plan.policy import Policy
from autoprec.core.tensors import DTYPES
from autoprec.errors import AutoPrecError
from autoprec.frontends.transformers.trainer import AutoPrecSeq2SeqTrainer, AutoPrecTrainer
from autoprec.tools.recipe.arguments import adapter_config, training_arguments
from autoprec.tools.recipe.labels import find_labels, number_labels
from autoprec.tools.recipe.models import is_causal, load_model, load_model_config, load_tokenizer, quantization_options
from autoprec.tools.recipe.schema import Recipe
from autoprec.tools.recipe.sharding import is_sharded, loading_true_weights
from autoprec.tools.recipe.splits import Splits
from autoprec.tools.recipe.tasks import TASKS
from autoprec.tools.recipe.tokenizing import tokenize
from autoprec.tools.recipe.trl_trainers import TrlJob

_MODEL_KINDS = {
    "AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "AutoModelForSequenceClassification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
}


def build_trainer(recipe: Recipe, splits: Splits) -> Any:
    args = training_arguments(recipe, evaluates=splits.eval is not None)
    _check_batches(args, splits)
    adapter = adapter_config(recipe)
    labels = find_labels(splits, recipe.data.name) if recipe.task == "classification" else []

    config = load_model_config(recipe.model)
    _check_model_kind(recipe, config)
    tokenizer = load_tokenizer(recipe.model)
    if type(tokenizer) is transformers.PreTrainedTokenizerFast and is_causal(config):
        # In transformers 4, one of no model's own class gives these, and a decoder refuses them.
        tokenizer.model_input_names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
    recipe = _within_positions(recipe, config, tokenizer)
    if TASKS[recipe.task].auto_model == "AutoModelForSequenceClassification":
        _set_head(config, tokenizer, number_labels(labels, config.label2id) if labels else {"LABEL_0": 0})
    if hasattr(args, "max_length"):
        args.max_length = recipe.data.max_length
    with args.main_process_first():
        job = TrlJob(recipe, args, adapter, tokenizer, splits) if TASKS[recipe.task].trl_prefix else None
        splits = job.splits if job else tokenize(splits, recipe, tokenizer, config.label2id)

    # New heads and adapters are drawn at random before Trainer seeds anything.
    transformers.set_seed(args.seed)
    with loading_true_weights(args, recipe.model, config):
        model = _load_weights(recipe, config, args)
    common = {
        "model": model,
        "args": args,
        "train_dataset": splits.train,
        "eval_dataset": splits.eval,
        "processing_class": tokenizer,
        "autoprec": recipe.autoprec,
    }
    with explained("cannot set up training"):
        return job.trainer(common) if job else _transformers_trainer(recipe, adapter, common)


def _check_batches(args: Any, splits: Splits) -> None:
    sizes = (
        ("training", splits.train, args.train_batch_size),
        ("evaluation", splits.eval, args.eval_batch_size),
    )
    for name, rows, size in sizes:
        if args.dataloader_drop_last and rows is not None and len(rows) < size * args.world_size:
            raise AutoPrecError(
                f"the {len(rows)} {name} rows do not fill one batch, and training.dataloader_drop_last drops "
                "a short one. Turn it off, or lower the batch size."
            )


def _check_model_kind(recipe: Recipe, config: Any) -> None:
    def fits(task: str) -> bool:
        auto_model = TASKS[task].auto_model
        if auto_model == "AutoModelForCausalLM" and not is_causal(config):
            return False
        return type(config) in _MODEL_KINDS[auto_model] or auto_model in getattr(config, "auto_map", {})

    if not fits(recipe.task):
        others = ", ".join(filter(fits, TASKS))
        raise AutoPrecError(
            f"{recipe.model.name} is a {config.model_type} model, which cannot do the task {recipe.task}. "
            + (f"It can do: {others}." if others else "Choose a text model.")
        )


def _within_positions(recipe: Recipe, config: Any, tokenizer: Any) -> Recipe:
    """The recipe, with its maximum lengths lowered to the longest sequence that the model can take."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    # RoBERTa counts two positions that no token can take, and its tokenizer knows that.
    if positions - 2 == tokenizer.model_max_length:
        positions -= 2
    if not 0 < positions < recipe.data.max_length:
        return recipe
    note(f"{recipe.model.name} has {positions:,} positions, so data.max_length is lowered to that")
    target_length = min(recipe.data.max_target_length, positions)
    data = dataclasses.replace(recipe.data, max_length=positions, max_target_length=target_length)
    return dataclasses.replace(recipe, data=data)


def _set_head(config: Any, tokenizer: Any, labels: dict[str, int]) -> None:
    config.id2label = {number: label for label, number in labels.items()}
    config.label2id = labels
    config.problem_type = "single_label_classification" if len(labels) > 1 else None
    # A decoder classifies from its last token, which it finds by the padding.
    config.get_text_config().pad_token_id = tokenizer.pad_token_id


def _load_weights(recipe: Recipe, config: Any, args: Any) -> torch.nn.Module:
    fast = _fast_dtype(recipe, args)
    auto_model = TASKS[recipe.task].auto_model
    options: dict[str, Any] = {}
    if recipe.quantization is not None:
        options = quantization_options(recipe.quantization, fast, args.device, is_sharded(args))
    if auto_model == "AutoModelForSequenceClassification":
        options["ignore_mismatched_sizes"] = True
    # Weights that train end up in fp32, so loading them in 16 bits would only round them.
    by_default = torch.float32 if recipe.peft is None else fast
    dtype = by_default if recipe.model.dtype == "auto" else DTYPES[Policy(recipe.model.dtype)]
    if args.deepspeed:
        # It keeps all weights in one dtype, and makes its master weights from that.
        dtype = fast if (args.fp16 or args.bf16) and "torch_autocast" not in args.deepspeed else torch.float32
    return load_model(recipe.model, auto_model, config, dtype, **options)


def _fast_dtype(recipe: Recipe, args: Any) -> torch.dtype:
    """The format that the engine will choose, which is not always the one asked for."""
    requested = "fp16" if args.fp16 else "bf16" if args.bf16 else load_config(recipe.autoprec).dtype
    return DTYPES[Policy(Hardware.detect(args.device).fast_format(requested)[0])]


def _transformers_trainer(recipe: Recipe, adapter: Any, common: dict[str, Any]) -> Any:
    # Padding on the left, which suits generation, would shift positions. The saved tokenizer keeps its side.
    model, padder = common["model"], copy.copy(common["processing_class"])
    padder.padding_side = "right"
    if adapter is not None:
        import peft

        common["model"] = peft.get_peft_model(model, adapter)
    if recipe.task == "classification":
        scoring = {"compute_metrics": _accuracy, "preprocess_logits_for_metrics": _best_class}
        return AutoPrecTrainer(data_collator=transformers.DataCollatorWithPadding(padder), **scoring, **common)
    if recipe.task == "seq2seq":
        return AutoPrecSeq2SeqTrainer(data_collator=transformers.DataCollatorForSeq2Seq(padder, model), **common)
    # This collator pads the labels that are there. The one for language models would mask every end token
    # of a tokenizer that pads with it.
    return AutoPrecTrainer(data_collator=transformers.DataCollatorForSeq2Seq(padder), **common)


def _best_class(logits: Any, labels: torch.Tensor) -> torch.Tensor:
    return (logits[0] if isinstance(logits, tuple) else logits).argmax(dim=-1)


def _accuracy(prediction: Any) -> dict[str, float]:
    return {"accuracy": float((prediction.predictions == prediction.label_ids).mean())}
