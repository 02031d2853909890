"""One visit to the doctor: load a model, feed it, and measure its training and its inference."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from autoprec.core.console import count, explained, note
from autoprec.core.hardware import Hardware
from autoprec.core.tensors import map_tensors
from autoprec.errors import AutoPrecError
from autoprec.tools.doctor.checkup import check_up
from autoprec.tools.doctor.updates import STOCK_BYTES, check_storage
from autoprec.tools.inspection.batches import Keywords
from autoprec.tools.inspection.inference import check_inference
from autoprec.tools.inspection.kinds import OTHER_WAY, Inputs, find_inputs
from autoprec.tools.inspection.loading import CPU, check_memory, count_weights, load_trainable, unpack
from autoprec.tools.inspection.media import AUDIO, IMAGE
from autoprec.tools.inspection.sample import Row, UserData, rows_of
from autoprec.tools.inspection.source import Source, find_source
from autoprec.tools.inspection.text import BUILT_IN
from autoprec.tools.inspection.unrounded import outputs
from autoprec.tools.reporting.findings import Diagnosis, InferenceFinding, cards_for

_BATCHES = 3
_MAX_TOKENS = 128
# fp32 weights and gradients, autocast's 16-bit copies, and a little for activations.
_BYTES_PER_WEIGHT = 11
_BYTES_PER_FROZEN_WEIGHT = 7
_BYTES_PER_PACKED_WEIGHT = 1.5
_BUILT_IN = {None: "built-in text", IMAGE: "built-in images", AUDIO: "built-in sound"}


def diagnose(name: str, data: UserData | None, learning_rate: float) -> Diagnosis:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    source = find_source(name)
    inputs = find_inputs(source, _MAX_TOKENS)
    kind = inputs.kind
    _configure(inputs)
    # An adapter fits only the class that it was trained in.
    model_class = (source.adapter and source.saved_class) or kind.auto_class or str(source.saved_class)
    device = _device_with_room(source, model_class)
    hardware = Hardware.detect(device)
    rows = data.rows(kind.media, kind.reads_text, BUILT_IN) if data else rows_of(BUILT_IN)
    rows = rows[: _BATCHES * kind.rows_per_batch]
    own_loss = _has_own_loss(inputs, model_class)
    feed = inputs.for_training if own_loss else inputs.for_inference
    batches = [_moved(feed(part), device) for part in _parts(rows, kind.rows_per_batch)]
    unlabelled = [_moved(batch, device) for batch in inputs.for_checks(rows)]

    model = load_trainable(source, model_class, device)
    losses = [functools.partial(_own_loss if own_loss else _made_up_loss, model, batch) for batch in batches]
    with explained(f"cannot run {name}", OTHER_WAY):
        findings = check_up(model, losses, note)
        storage = check_storage(model, losses[0], learning_rate)
    inference = _inference(source, model, unlabelled)
    sample = f"{count(len(rows), 'row')} of {data.source if data else _BUILT_IN[kind.media]}"
    return Diagnosis(name, sample, hardware.name, findings, inference, storage)


def _inference(source: Source, model: Any, batches: Sequence[Keywords]) -> InferenceFinding | None:
    """None if it cannot be measured, which must not cost the verdicts on training."""
    note("measuring inference in plain fp16")
    try:
        with explained("cannot measure inference in plain fp16"):
            if _is_8bit(source):
                # These layers cast their inputs to fp16 whatever the model's dtype, so they give no fp32 reference.
                unpack(model.get_base_model(), torch.float32)
            return check_inference(model, batches)
    except AutoPrecError as error:
        note(str(error))
        return None


def _parts(rows: Sequence[Row], size: int) -> list[Sequence[Row]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _moved(batch: Keywords, device: torch.device) -> Keywords:
    return map_tensors(lambda tensor: tensor.to(device), batch)


def _has_own_loss(inputs: Inputs, model_class: str) -> bool:
    """Whether this class takes the labels that are made for its kind."""
    auto_class = inputs.kind.auto_class
    if auto_class in (None, model_class):
        return auto_class is not None
    return getattr(transformers, str(auto_class))._model_mapping[type(inputs.source.config)].__name__ == model_class


def _own_loss(model: Any, batch: Keywords) -> torch.Tensor:
    return model(**batch).loss


def _made_up_loss(model: Any, batch: Keywords) -> torch.Tensor:
    """The outputs along a fixed random direction, for a head whose labels cannot be made up."""
    found = outputs(model(**batch))
    generator, total = torch.Generator().manual_seed(0), 0
    for tensor in [found["logits"]] if "logits" in found else found.values():
        direction = torch.randn(tensor.shape, generator=generator).to(tensor.device)
        total = total + (tensor.float() * direction).sum() / tensor.numel() ** 0.5
    return torch.as_tensor(total)


def _configure(inputs: Inputs) -> None:
    config, tokenizer = inputs.source.config, inputs.feeder.tokenizer
    text = config.get_text_config()
    if tokenizer is not None:
        # A decoder that classifies finds its last token by the padding, and one that follows an encoder shifts labels.
        for each in (text, config) if config.is_encoder_decoder else (text,):
            if getattr(each, "pad_token_id", None) is None:
                each.pad_token_id = tokenizer.pad_token_id
        if config.is_encoder_decoder:
            config.decoder_start_token_id = inputs.start_token
    # As in training: a cache would change the dtypes of keys and values.
    text.use_cache = False
    config.problem_type = "single_label_classification" if config.num_labels > 1 else "regression"


def _is_8bit(source: Source) -> bool:
    return bool(source.quantization.get("load_in_8bit"))


def _device_with_room(source: Source, model_class: str) -> torch.device:
    weights, packed = count_weights(source, model_class)
    each = _BYTES_PER_FROZEN_WEIGHT if source.adapter or packed else _BYTES_PER_WEIGHT
    packed = 0 if _is_8bit(source) else packed
    needed = each * (weights - packed) + _BYTES_PER_PACKED_WEIGHT * packed
    if torch.cuda.is_available() and needed < torch.cuda.mem_get_info()[0]:
        return torch.device("cuda")
    advice = (
        "Use a larger machine, or start a LoRA or QLoRA run under autoprec, "
        "whose warm-up finds a plan without an fp32 copy."
    )
    if not (source.adapter or source.quantization):
        training = weights * (STOCK_BYTES + 2)
        advice += f" Training all its weights in bf16 takes up to {training / 2**30:,.0f} GB, before activations."
        advice += f" {cards_for(training)}"
    check_memory(source, needed, "its fp32 weights and gradients", advice)
    return CPU
