"""Batches with labels for each kind of model, made through the model's own tokenizer and processor."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from autoprec.tools.inspection.media import image, sound
from autoprec.tools.inspection.sample import Row

Keywords = dict[str, Any]

NO_LOSS = -100
_MAX_TARGET_TOKENS = 48
_MASK_EVERY = 6
# Cutting the tokens of a prompt with an image could cut the image's, so its text is cut by characters.
_CHARACTERS_PER_TOKEN = 4
# A transcript must be shorter than the frames of its recording, of which there are 25 or more a second.
_TRANSCRIPT_TOKENS_PER_SECOND = 8


@dataclasses.dataclass(frozen=True)
class Feeder:
    """Each public method makes a batch for one kind of model."""

    config: Any
    max_tokens: int
    tokenizer: Any = None
    processor: Any = None
    """An image processor or a feature extractor, or a processor that joins an image processor and a tokenizer."""

    def causal(self, rows: Sequence[Row]) -> Keywords:
        inputs = self._whole_texts(rows)
        return {**inputs, "labels": _labels(inputs)}

    def seq2seq(self, rows: Sequence[Row]) -> Keywords:
        # A text with no target is to be continued from its middle.
        pairs = [(row.text, row.target) if row.target else _halves(row.text) for row in rows]
        inputs = self._encode(self.max_tokens, text=[text for text, _ in pairs])
        return {**inputs, "labels": self._targets([target for _, target in pairs])}

    def masked(self, rows: Sequence[Row]) -> Keywords:
        if self.tokenizer.mask_token_id is None:
            raise ValueError("it is a masked language model, and its tokenizer has no mask token.")
        inputs = self.causal(rows)
        hidden = torch.zeros_like(inputs["labels"], dtype=torch.bool)
        hidden[:, 1::_MASK_EVERY] = True
        inputs["input_ids"].masked_fill_(hidden & (inputs["labels"] != NO_LOSS), self.tokenizer.mask_token_id)
        inputs["labels"].masked_fill_(~hidden, NO_LOSS)
        return inputs

    def text_classifier(self, rows: Sequence[Row]) -> Keywords:
        return {**self._whole_texts(rows), "labels": self._classes(rows)}

    def text_only(self, rows: Sequence[Row]) -> Keywords:
        return self._whole_texts(rows)

    def image_only(self, rows: Sequence[Row]) -> Keywords:
        return dict(self.processor(images=_images(rows), return_tensors="pt"))

    def image_classifier(self, rows: Sequence[Row]) -> Keywords:
        return {**self.image_only(rows), "labels": self._classes(rows)}

    def image_to_text(self, rows: Sequence[Row]) -> Keywords:
        return {**self.image_only(rows), "labels": self._targets([row.target or row.text for row in rows])}

    def image_and_caption(self, rows: Sequence[Row]) -> Keywords:
        captions = self._encode(self.max_tokens, text=[row.target or row.text for row in rows])
        return {**self.image_only(rows), **captions, "return_loss": True}

    def image_in_text(self, rows: Sequence[Row]) -> Keywords:
        prompts, images = [self._prompt(row) for row in rows], [[each] for each in _images(rows)]
        # A chat template writes the start token itself.
        special = not (self.tokenizer.bos_token and prompts[0].startswith(self.tokenizer.bos_token))
        options = {"padding": True, "return_tensors": "pt", "add_special_tokens": special}
        inputs = dict(self.processor(text=prompts, images=images, **options))
        labels = _labels(inputs)
        if (placeholder := getattr(self.config, "image_token_id", None)) is not None:
            labels[labels == placeholder] = NO_LOSS
        return {**inputs, "labels": labels}

    def audio_only(self, rows: Sequence[Row]) -> Keywords:
        return self._features(self._sounds(rows))

    def audio_classifier(self, rows: Sequence[Row]) -> Keywords:
        return {**self.audio_only(rows), "labels": self._classes(rows)}

    def speech_to_text(self, rows: Sequence[Row]) -> Keywords:
        return {**self.audio_only(rows), "labels": self._targets([row.target or row.text for row in rows])}

    def speech_to_letters(self, rows: Sequence[Row]) -> Keywords:
        sounds, texts = self._sounds(rows), [row.target or row.text for row in rows]
        # Many of these models know only capitals.
        if "E" in (letters := self.tokenizer.get_vocab()) and "e" not in letters:
            texts = [text.upper() for text in texts]
        limit = min(map(len, sounds)) * _TRANSCRIPT_TOKENS_PER_SECOND // self.processor.sampling_rate
        return {**self._features(sounds), "labels": _labels(self._encode(max(limit, 1), text=texts))}

    def _sounds(self, rows: Sequence[Row]) -> list[Any]:
        return [sound(row.media, row.seed, self.processor.sampling_rate) for row in rows]

    def _features(self, sounds: list[Any]) -> Keywords:
        return dict(self.processor(sounds, sampling_rate=self.processor.sampling_rate, return_tensors="pt"))

    def _prompt(self, row: Row) -> str:
        text, target = (part[: self.max_tokens * _CHARACTERS_PER_TOKEN // 2] for part in (row.text, row.target))
        if getattr(self.processor, "chat_template", None):
            text, target = (text, target) if target else ("Describe the image.", text)
            turns = [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]},
                {"role": "assistant", "content": [{"type": "text", "text": target}]},
            ]
            return self.processor.apply_chat_template(turns, tokenize=False)
        marker = getattr(self.processor, "boi_token", None) or getattr(self.processor, "image_token", "")
        return f"{marker} {text} {target}".strip()

    def _whole_texts(self, rows: Sequence[Row]) -> Keywords:
        return self._encode(self.max_tokens, text=[f"{row.text} {row.target}".strip() for row in rows])

    def _targets(self, texts: list[str]) -> torch.Tensor:
        positions = getattr(self.config, "max_target_positions", None) or _MAX_TARGET_TOKENS
        return _labels(self._encode(min(positions, _MAX_TARGET_TOKENS), text_target=texts))

    def _encode(self, limit: int, **texts: list[str]) -> Keywords:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        # Some encoders keep two positions for themselves.
        limit = min(limit, positions - 2) if positions > 2 else limit
        options = {"return_tensors": "pt", "return_attention_mask": True, "return_token_type_ids": False}
        return dict(self.tokenizer(**texts, padding=True, truncation=True, max_length=limit, **options))

    def _classes(self, rows: Sequence[Row]) -> torch.Tensor:
        # Any labels will do, as both sides of the comparison get the same. Unlike ones could cancel out.
        return torch.zeros(len(rows), dtype=torch.long if self.config.num_labels > 1 else torch.float32)


def _halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]


def _images(rows: Sequence[Row]) -> list[Any]:
    return [image(row.media, row.seed) for row in rows]


def _labels(encoded: Keywords) -> torch.Tensor:
    return encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, NO_LOSS)
