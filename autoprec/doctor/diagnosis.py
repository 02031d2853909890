"""The doctor's model: which kind it is, where it fits, and batches that give it a loss."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
import transformers

from autoprec.console import count, explained, note
from autoprec.doctor.checkup import check_up
from autoprec.doctor.text import Pair
from autoprec.errors import AutoPrecError
from autoprec.hardware import Hardware
from autoprec.recipe.models import is_causal, load_model, load_model_config, load_tokenizer
from autoprec.recipe.schema import ModelSection
from autoprec.reporting.findings import Diagnosis

_ROWS_PER_BATCH = 2
_MAX_TOKENS = 128
_MAX_TARGET_TOKENS = 48
_MASK_EVERY = 6
# fp32 weights and gradients, autocast's 16-bit copies, and a little for activations.
_BYTES_PER_WEIGHT = 11
_NO_LOSS = -100

_OTHER_WAY = "For any other model, run a few steps of its own training under autoprec, which prints the plan."

_Inputs = dict[str, torch.Tensor]
_Feeder = Callable[[Sequence[Pair], Any, Any], _Inputs]


def diagnose(name: str, texts: Sequence[Pair], source: str) -> Diagnosis:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    section = ModelSection(name)
    config = load_model_config(section)
    auto_class, feed = _kind(name, config)
    tokenizer = load_tokenizer(section)
    tokenizer.padding_side = "right"
    _configure(config, tokenizer)
    device = _device_with_room(name, auto_class, config)
    hardware = Hardware.detect(device)
    with explained(f"cannot make batches for {name}", _OTHER_WAY):
        starts = range(0, len(texts), _ROWS_PER_BATCH)
        batches = [feed(texts[start : start + _ROWS_PER_BATCH], tokenizer, config) for start in starts]

    # A head that the checkpoint lacks is drawn at random.
    torch.manual_seed(0)
    model = load_model(section, auto_class, config, torch.float32).to(device)
    losses = [functools.partial(_loss, model, batch, device) for batch in batches]
    with explained(f"cannot run {name} on text", _OTHER_WAY):
        findings = check_up(model, losses, note)
    return Diagnosis(name, f"{count(len(texts), 'row')} of {source}", hardware.name, findings)


def _loss(model: torch.nn.Module, batch: _Inputs, device: torch.device) -> torch.Tensor:
    return model(**{key: value.to(device) for key, value in batch.items()}).loss


def _kind(name: str, config: Any) -> tuple[str, _Feeder]:
    """The class that loads the model with a loss, and the function that makes its batches."""
    if getattr(config, "quantization_config", None):
        raise AutoPrecError(f"{name} is quantized, and doctor needs fp32 weights. Give it the original model.")
    kind = type(config)
    classifies = any(saved.endswith("ForSequenceClassification") for saved in config.architectures or ())
    if classifies and kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return "AutoModelForSequenceClassification", _classifier_batch
    if config.is_encoder_decoder:
        if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return "AutoModelForSeq2SeqLM", _seq2seq_batch
    elif not is_causal(config):
        return "AutoModelForMaskedLM", _masked_batch
    elif kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return "AutoModelForCausalLM", _causal_batch
    raise AutoPrecError(
        f"{name} is a {config.model_type} model, which doctor cannot feed: it makes batches of text, for "
        f"seq2seq, causal, masked and sequence classification models. {_OTHER_WAY}"
    )


def _configure(config: Any, tokenizer: Any) -> None:
    text = config.get_text_config()
    # A decoder that classifies finds its last token by the padding.
    if getattr(text, "pad_token_id", None) is None:
        text.pad_token_id = tokenizer.pad_token_id
    # As in training: a cache would change the dtypes of keys and values.
    text.use_cache = False
    config.problem_type = "single_label_classification" if config.num_labels > 1 else "regression"


def _device_with_room(name: str, auto_class: str, config: Any) -> torch.device:
    """Found from the config, since a model that is too large would be downloaded and then killed."""
    with explained(f"cannot build the model {name}"), torch.device("meta"):
        outline = getattr(transformers, auto_class).from_config(copy.deepcopy(config))
    needed = _BYTES_PER_WEIGHT * outline.num_parameters()
    if torch.cuda.is_available() and needed < torch.cuda.mem_get_info()[0]:
        return torch.device("cuda")
    memory = psutil.virtual_memory().total
    if needed > memory:
        raise AutoPrecError(
            f"{name} needs about {needed / 1e9:,.0f} GB for its fp32 weights and gradients, and this machine "
            f"has {memory / 1e9:,.0f} GB. Use a larger machine, or start a LoRA or QLoRA run under autoprec, "
            "whose warm-up finds a plan without an fp32 copy."
        )
    return torch.device("cpu")


def _encode(tokenizer: Any, config: Any, limit: int = _MAX_TOKENS, **texts: list[str]) -> _Inputs:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    # Some encoders keep two positions for themselves.
    limit = min(limit, positions - 2) if positions > 2 else limit
    options = {"return_tensors": "pt", "return_attention_mask": True, "return_token_type_ids": False}
    return dict(tokenizer(**texts, padding=True, truncation=True, max_length=limit, **options))


def _whole_texts(rows: Sequence[Pair], tokenizer: Any, config: Any) -> _Inputs:
    return _encode(tokenizer, config, text=[" ".join(row).strip() for row in rows])


def _labels(encoded: _Inputs) -> torch.Tensor:
    return encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, _NO_LOSS)


def _seq2seq_batch(rows: Sequence[Pair], tokenizer: Any, config: Any) -> _Inputs:
    # A text with no target is to be continued from its middle.
    pairs = [(text, target) if target else (text[: len(text) // 2], text[len(text) // 2 :]) for text, target in rows]
    targets = _encode(tokenizer, config, _MAX_TARGET_TOKENS, text_target=[target for _, target in pairs])
    return {**_encode(tokenizer, config, text=[text for text, _ in pairs]), "labels": _labels(targets)}


def _causal_batch(rows: Sequence[Pair], tokenizer: Any, config: Any) -> _Inputs:
    inputs = _whole_texts(rows, tokenizer, config)
    return {**inputs, "labels": _labels(inputs)}


def _masked_batch(rows: Sequence[Pair], tokenizer: Any, config: Any) -> _Inputs:
    if tokenizer.mask_token_id is None:
        raise ValueError("it is a masked language model, and its tokenizer has no mask token.")
    inputs = _causal_batch(rows, tokenizer, config)
    hidden = torch.zeros_like(inputs["labels"], dtype=torch.bool)
    hidden[:, 1::_MASK_EVERY] = True
    inputs["input_ids"].masked_fill_(hidden & (inputs["labels"] != _NO_LOSS), tokenizer.mask_token_id)
    inputs["labels"].masked_fill_(~hidden, _NO_LOSS)
    return inputs


def _classifier_batch(rows: Sequence[Pair], tokenizer: Any, config: Any) -> _Inputs:
    # Any labels will do, as both sides of the comparison get the same. Unlike ones could cancel out.
    labels = torch.zeros(len(rows), dtype=torch.long if config.num_labels > 1 else torch.float32)
    return {**_whole_texts(rows, tokenizer, config), "labels": labels}
