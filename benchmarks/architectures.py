"""Tiny transformers models from configs, a batch for each, and a way to plant outliers in any of them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf
from torch import nn

from benchmarks.instruments import gradient_error, gradients
from benchmarks.workloads import Batch

_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = {**_LAYERS, **_TOKENS}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = {**_DECODER, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SIDES = {
    "d_model": 32,
    **{f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
    **_TOKENS,
    "decoder_start_token_id": 1,
}
_T5 = {
    "d_model": 32,
    "d_kv": 16,
    "d_ff": 64,
    "num_layers": 2,
    "num_heads": 2,
    **_TOKENS,
    "decoder_start_token_id": 0,
}
_IMAGES = {**_LAYERS, "image_size": 16, "patch_size": 8}
_WAVES = {
    **_TEXT,
    **{"conv_dim": (16, 16), "conv_stride": (4, 4), "conv_kernel": (8, 8)},
    **{"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
}
_IMAGE_TOKEN = 62


def _text(generator: torch.Generator) -> Batch:
    ids = torch.randint(3, 60, (4, 16), generator=generator)
    mask = torch.ones_like(ids)
    ids[0, -3:] = mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _images(generator: torch.Generator, size: int = 16) -> Batch:
    pixels = torch.randn(4, 3, size, size, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(2, (4,), generator=generator)}


def _waves(generator: torch.Generator) -> Batch:
    labels = torch.randint(3, 60, (4, 4), generator=generator)
    return {"input_values": torch.randn(4, 400, generator=generator), "labels": labels}


def _speech(generator: torch.Generator, frames: int = 32) -> Batch:
    labels = torch.randint(3, 60, (2, 8), generator=generator)
    return {"input_features": torch.randn(2, 80, frames, generator=generator), "labels": labels}


def _text_with_images(generator: torch.Generator) -> Batch:
    batch = _text(generator)
    batch["input_ids"][:, 1:5], batch["labels"][:, :5] = _IMAGE_TOKEN, -100
    return {**batch, "pixel_values": _images(generator)["pixel_values"]}


def _typed_text_with_images(generator: torch.Generator) -> Batch:
    batch = _text_with_images(generator)
    return {**batch, "token_type_ids": (batch["input_ids"] == _IMAGE_TOKEN).long()}


def _captions(generator: torch.Generator) -> Batch:
    ids, pixels = _text(generator)["input_ids"], _images(generator)["pixel_values"]
    return {"input_ids": ids, "pixel_values": pixels, "return_loss": torch.tensor(True)}


@dataclasses.dataclass(frozen=True)
class Architecture:
    family: str
    auto_class: Any
    batch: Callable[[torch.Generator], Batch]
    settings: dict[str, Any]
    # A Hub name, for a pretrained model.
    source: str | None = None


def _decoder(settings: dict[str, Any] = _DECODER, family: str = "decoder", **changes: Any) -> Architecture:
    return Architecture(family, tf.AutoModelForCausalLM, _text, {**settings, **changes})


def _experts(**changes: Any) -> Architecture:
    return _decoder(_EXPERTS, "mixture of experts", **changes)


def _state_space(**changes: Any) -> Architecture:
    return _decoder({"hidden_size": 32, "num_hidden_layers": 2, **_TOKENS}, "state space", **changes)


def _encoder(**changes: Any) -> Architecture:
    return Architecture("encoder", tf.AutoModelForMaskedLM, _text, {**_TEXT, **changes})


def _seq2seq(settings: dict[str, Any]) -> Architecture:
    return Architecture("encoder-decoder", tf.AutoModelForSeq2SeqLM, _text, settings)


def _vision(settings: dict[str, Any]) -> Architecture:
    return Architecture("vision", tf.AutoModelForImageClassification, _images, settings)


def _vision_language(batch: Callable[[torch.Generator], Batch], **settings: Any) -> Architecture:
    towers = {"text_config": _DECODER, "vision_config": _IMAGES, "image_token_index": _IMAGE_TOKEN}
    return Architecture("vision-language", tf.AutoModelForImageTextToText, batch, {**towers, **settings})


TINY = {
    **{name: _decoder() for name in ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")},
    **{name: _decoder() for name in ("phi", "phi3", "olmo2", "granite", "cohere", "starcoder2")},
    **{name: _decoder(_TEXT) for name in ("gpt2", "gpt_neox", "bloom", "falcon")},
    "gptj": _decoder(_TEXT, rotary_dim=8),
    "opt": _decoder(_TEXT, ffn_dim=64, word_embed_proj_dim=32),
    "mixtral": _experts(num_local_experts=4),
    "qwen3_moe": _experts(num_experts=4),
    "gpt_oss": _experts(num_local_experts=4),
    "mamba": _state_space(state_size=4),
    "mamba2": _state_space(state_size=4, num_heads=4, head_dim=16, n_groups=1, chunk_size=8),
    **{name: _encoder() for name in ("bert", "roberta", "deberta", "deberta-v2")},
    **{name: _encoder(embedding_size=16) for name in ("electra", "albert")},
    "distilbert": _encoder(hidden_dim=64),
    "modernbert": _encoder(cls_token_id=1, sep_token_id=2),
    **{name: _seq2seq(_T5) for name in ("t5", "mt5")},
    **{name: _seq2seq(_SIDES) for name in ("bart", "pegasus")},
    **{name: _vision(_IMAGES) for name in ("vit", "dinov2")},
    "swin": _vision(
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 2],
            "window_size": 2,
        }
    ),
    "resnet": _vision({"embedding_size": 16, "hidden_sizes": [32, 32], "depths": [1, 1], "layer_type": "basic"}),
    "convnext": _vision({"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_scale_init_value": 0.1}),
    **{name: Architecture("audio", tf.AutoModelForCTC, _waves, _WAVES) for name in ("wav2vec2", "hubert")},
    "whisper": Architecture("audio", tf.AutoModelForSpeechSeq2Seq, _speech, {**_SIDES, "max_source_positions": 16}),
    "llava": _vision_language(_text_with_images, vision_feature_layer=-1),
    "gemma3": _vision_language(_typed_text_with_images, mm_tokens_per_image=4),
    "clip": Architecture("vision-language", tf.AutoModel, _captions, {"text_config": _TEXT, "vision_config": _IMAGES}),
}


def _words(generator: torch.Generator) -> Batch:
    ids = torch.randint(1000, 5000, (2, 32), generator=generator)
    return {"input_ids": ids, "labels": ids}


def _photos(generator: torch.Generator) -> Batch:
    return {key: value[:1] for key, value in _images(generator, 224).items()}


def _recordings(generator: torch.Generator) -> Batch:
    return {key: value[:1] for key, value in _speech(generator, 3000).items()}


PRETRAINED = {
    source.partition("/")[2] + " (pretrained)": Architecture(family, auto_class, batch, {}, source)
    for source, family, auto_class, batch in [
        ("google-bert/bert-base-uncased", "encoder", tf.AutoModelForMaskedLM, _words),
        ("openai-community/gpt2", "decoder", tf.AutoModelForCausalLM, _words),
        ("google/vit-base-patch16-224", "vision", tf.AutoModelForImageClassification, _photos),
        ("openai/whisper-tiny", "audio", tf.AutoModelForSpeechSeq2Seq, _recordings),
    ]
}


def build(name: str, attention: str) -> nn.Module | None:
    """In evaluation mode, which turns dropout off. None if the model does not offer this attention."""
    architecture = {**TINY, **PRETRAINED}[name]
    torch.manual_seed(0)
    options = {"attn_implementation": attention, "dtype": torch.float32}
    try:
        if architecture.source:
            return architecture.auto_class.from_pretrained(architecture.source, **options).eval()
        settings = {key: dict(v) if isinstance(v, dict) else v for key, v in architecture.settings.items()}
        return architecture.auto_class.from_config(tf.AutoConfig.for_model(name, **settings), **options).eval()
    except ValueError as error:
        if attention == "eager" or "scaled_dot_product_attention" not in str(error):
            raise
        return None


def is_product(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Conv2d | tf.pytorch_utils.Conv1D)


def plant(
    model: nn.Module, batch: Batch, in_attention: bool = True, inside: nn.Module | None = None, steady: bool = False
) -> None:
    """Scale the weights of one layer until its output reaches 200,000.

    The layer is the first, from a third of the way through the model, with which fp32 itself stays usable.
    With `inside`, only that part of the model counts. With `steady`, fp32's own gradient must also be one that noise
    in the weights' last bits hardly moves.
    """
    peaks: dict[nn.Module, float] = {}

    def note(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        peaks[module] = max(peaks.get(module, 0.0), float(output.abs().max()))

    layers = [m for m in (inside or model).modules() if is_product(m)]
    if not in_attention:
        attention = {layer for m in model.modules() if "Attention" in type(m).__name__ for layer in m.modules()}
        layers = [layer for layer in layers if layer not in attention]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    with torch.no_grad():
        loss = float(model(**batch).loss)
    for hook in hooks:
        hook.remove()
    order = [layer for layer, peak in peaks.items() if peak]
    for layer in order[len(order) // 3 :] + order[: len(order) // 3]:
        saved = {name: weight.detach().clone() for name, weight in layer.named_parameters()}
        for weight in layer.parameters():
            weight.data.mul_(2e5 / peaks[layer])
        if _is_usable(model, batch, loss) and (not steady or _is_steady(model, batch)):
            return
        layer.load_state_dict(saved)
    raise ValueError("no layer can take an outlier")


def _is_usable(model: nn.Module, batch: Batch, healthy_loss: float) -> bool:
    loss = model(**batch).loss
    loss.backward()
    norm = float(nn.utils.get_total_norm([w.grad for w in model.parameters() if w.grad is not None]))
    model.zero_grad()
    return float(loss.detach()) < 1e6 * healthy_loss and 0 < norm < 1e12


def _is_steady(model: nn.Module, batch: Batch) -> bool:
    found, generator = [], torch.Generator().manual_seed(0)
    for noise in (0.0, 1e-6):
        other = copy.deepcopy(model)
        for weight in other.parameters():
            weight.data *= 1 + noise * torch.randn(weight.shape, generator=generator).to(weight.device)
        other(**batch).loss.backward()
        found.append(gradients(other))
    return gradient_error(*found) < 0.05
