"""The kinds of model that can be fed: which class gives each a loss, and what prepares its inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import transformers

from autoprec.core.console import explained, note
from autoprec.errors import AutoPrecError
from autoprec.tools.inspection.batches import NO_LOSS, Feeder, Keywords
from autoprec.tools.inspection.media import AUDIO, IMAGE, image
from autoprec.tools.inspection.sample import Row
from autoprec.tools.inspection.source import Source
from autoprec.tools.recipe.models import is_causal, load_tokenizer

OTHER_WAY = "For any other model, run a few steps of its own training under autoprec, which prints the plan."

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclasses.dataclass(frozen=True)
class Kind:
    auto_class: str | None
    """None where the class that the weights were saved from is used, with no loss of its own."""
    feed: Callable[[Feeder, Sequence[Row]], Keywords]
    media: str | None = None
    reads_text: bool = True
    rows_per_batch: int = 2
    """One where rows are long, or their processor pads them only when asked."""


_SEQ2SEQ = Kind("AutoModelForSeq2SeqLM", Feeder.seq2seq)
_CAUSAL = Kind("AutoModelForCausalLM", Feeder.causal)
_MASKED = Kind("AutoModelForMaskedLM", Feeder.masked)
_TEXT_CLASSIFIER = Kind("AutoModelForSequenceClassification", Feeder.text_classifier)
_IMAGE_CLASSIFIER = Kind("AutoModelForImageClassification", Feeder.image_classifier, IMAGE, reads_text=False)
_IMAGE_AND_CAPTION = Kind("AutoModelForZeroShotImageClassification", Feeder.image_and_caption, IMAGE)
_IMAGE_TO_TEXT = Kind("AutoModelForImageTextToText", Feeder.image_to_text, IMAGE, rows_per_batch=1)
_IMAGE_IN_TEXT = Kind("AutoModelForImageTextToText", Feeder.image_in_text, IMAGE, rows_per_batch=1)
_AUDIO_CLASSIFIER = Kind("AutoModelForAudioClassification", Feeder.audio_classifier, AUDIO, False, rows_per_batch=1)
_SPEECH_TO_TEXT = Kind("AutoModelForSpeechSeq2Seq", Feeder.speech_to_text, AUDIO, rows_per_batch=1)
_SPEECH_TO_LETTERS = Kind("AutoModelForCTC", Feeder.speech_to_letters, AUDIO, rows_per_batch=1)
_BY_MAIN_INPUT = {
    "input_ids": Kind(None, Feeder.text_only),
    "pixel_values": Kind(None, Feeder.image_only, IMAGE, reads_text=False, rows_per_batch=1),
    **dict.fromkeys(("input_values", "input_features"), Kind(None, Feeder.audio_only, AUDIO, False, rows_per_batch=1)),
}


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Makes the batches for one model."""

    source: Source
    kind: Kind
    feeder: Feeder

    def for_training(self, rows: Sequence[Row]) -> Keywords:
        with explained(f"cannot make batches for {self.source.name}", OTHER_WAY):
            return self.kind.feed(self.feeder, rows)

    def for_inference(self, rows: Sequence[Row]) -> Keywords:
        """With no labels. A decoder reads the targets, as if it had written them itself."""
        batch = self.for_training(rows)
        batch.pop("return_loss", None)
        labels = batch.pop("labels", None)
        if self.kind in (_SEQ2SEQ, _SPEECH_TO_TEXT, _IMAGE_TO_TEXT):
            shifted = labels.masked_fill(labels == NO_LOSS, self.feeder.tokenizer.pad_token_id).roll(1, dims=1)
            shifted[:, 0] = self.start_token
            batch["decoder_input_ids"] = shifted
        return batch

    def for_checks(self, rows: Sequence[Row]) -> list[Keywords]:
        """Each row by itself, and for text the shortest padded beside a longer one: masks can fail in fp16 too."""
        groups = [[row] for row in rows]
        if self.kind.reads_text and self.kind.rows_per_batch > 1 and len(rows) > 1:
            by_length = sorted(rows, key=lambda row: len(row.text))
            groups.append([by_length[0], by_length[len(rows) // 2]])
        return [self.for_inference(group) for group in groups]

    @property
    def start_token(self) -> int:
        config = self.source.config
        found = (getattr(each, "decoder_start_token_id", None) for each in (config, config.get_text_config()))
        return next((token for token in found if token is not None), self.feeder.tokenizer.pad_token_id)


def find_inputs(source: Source, max_tokens: int) -> Inputs:
    kind = _find_kind(source)
    try:
        processor = _load_processor(source, kind)
    except AutoPrecError as error:
        if kind is not _IMAGE_IN_TEXT or type(source.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise
        note(f"measuring on text alone: {str(error).splitlines()[0]}")
        kind, processor = _CAUSAL, None
    tokenizer = None
    if kind.reads_text:
        tokenizer = load_tokenizer(source.holder_of(*TOKENIZER_FILES))
        tokenizer.padding_side = "right"
        if kind is _IMAGE_IN_TEXT:
            processor.tokenizer.pad_token = processor.tokenizer.pad_token or tokenizer.pad_token
    return Inputs(source, kind, Feeder(source.config, max_tokens, tokenizer, processor))


def _find_kind(source: Source) -> Kind:
    config, saved = source.config, source.saved_class or ""

    def offers(head: str) -> bool:
        return type(config) in getattr(transformers, f"MODEL_FOR_{head}_MAPPING")

    if saved.endswith(("ForSequenceClassification", "ForAudioClassification")):
        if offers("AUDIO_CLASSIFICATION"):
            return _AUDIO_CLASSIFIER
        if offers("SEQUENCE_CLASSIFICATION"):
            return _TEXT_CLASSIFIER
    choices = [
        (_SEQ2SEQ, config.is_encoder_decoder and offers("SEQ_TO_SEQ_CAUSAL_LM")),
        (_IMAGE_TO_TEXT, config.is_encoder_decoder and offers("IMAGE_TEXT_TO_TEXT")),
        (_IMAGE_IN_TEXT, offers("IMAGE_TEXT_TO_TEXT")),
        (_SPEECH_TO_TEXT, offers("SPEECH_SEQ_2_SEQ")),
        (_SPEECH_TO_LETTERS, offers("CTC") and saved.endswith("ForCTC")),
        (_AUDIO_CLASSIFIER, offers("AUDIO_CLASSIFICATION")),
        (_IMAGE_AND_CAPTION, offers("ZERO_SHOT_IMAGE_CLASSIFICATION") and not saved.endswith("ImageClassification")),
        (_IMAGE_CLASSIFIER, offers("IMAGE_CLASSIFICATION")),
        (_MASKED, not config.is_encoder_decoder and not is_causal(config)),
        (_CAUSAL, is_causal(config) and offers("CAUSAL_LM")),
    ]
    main_input = getattr(transformers, saved).main_input_name if saved else None
    if kind := next((kind for kind, fits in choices if fits), None) or _BY_MAIN_INPUT.get(str(main_input)):
        return kind
    raise AutoPrecError(
        f"{source.name} is a {config.model_type} model, which autoprec cannot feed: it makes batches of text, "
        f"images and audio. {OTHER_WAY}"
    )


def _load_processor(source: Source, kind: Kind) -> Any:
    if kind.media is None:
        return None
    loader = transformers.AutoFeatureExtractor
    if kind.media == IMAGE:
        # Without pillow, transformers' own message names torchvision, which is not needed.
        image(None, seed=0)
        loader = transformers.AutoProcessor if kind is _IMAGE_IN_TEXT else transformers.AutoImageProcessor
    holder = source.holder_of(*PROCESSOR_FILES)
    with explained(f"cannot load the processor of {holder.name}", "Add one with processor.save_pretrained(folder)."):
        processor = loader.from_pretrained(holder.name, revision=holder.revision or "main")
        if kind is _IMAGE_IN_TEXT and not hasattr(processor, "image_processor"):
            raise ValueError("it has no image processor.")
    # Cutting an image into a dozen tiles multiplies the time, and shows the model the same kind of input.
    if getattr(images := getattr(processor, "image_processor", processor), "do_image_splitting", False):
        images.do_image_splitting = False
    return processor
