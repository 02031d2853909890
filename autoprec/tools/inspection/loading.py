"""Loading a `Source` in fp32: to measure it as it would train, or to merge it into one plain model."""

from __future__ import annotations

import contextlib
import copy
import os
from typing import Any

import psutil
import torch
import transformers
from torch import nn

from autoprec.core.console import explained, note
from autoprec.core.layers import is_quantized, linear_kind, weight_of
from autoprec.errors import AutoPrecError
from autoprec.precision.regions.linear import keep_trainable_layout
from autoprec.tools.inspection.inference import cast_weights, compute_in
from autoprec.tools.inspection.source import Source
from autoprec.tools.recipe.models import load_model

CPU = torch.device("cpu")


def count_weights(source: Source, model_class: str) -> tuple[int, int]:
    """All weights, and those of them that are quantized. From the config, so that it costs no download."""
    maker = getattr(transformers, model_class)
    with explained(f"cannot build the model {source.name}"), torch.device("meta"):
        outline = getattr(maker, "from_config", maker)(copy.deepcopy(source.config))
    packed = [layer for layer in outline.modules() if isinstance(layer, nn.Linear)] if source.quantization else []
    head = outline.get_output_embeddings()
    return outline.num_parameters(), sum(layer.weight.numel() for layer in packed if layer is not head)


def check_memory(source: Source, needed: float, purpose: str, advice: str) -> None:
    """A model that is too large would be downloaded, and the process then killed."""
    memory = psutil.virtual_memory().total
    if needed > memory:
        raise AutoPrecError(
            f"{source.name} needs about {needed / 1e9:,.0f} GB for {purpose}, and this machine "
            f"has {memory / 1e9:,.0f} GB. {advice}"
        )


def load_trainable(source: Source, model_class: str, device: torch.device) -> Any:
    """With its adapter trainable. Quantized weights stay packed, and get a new LoRA adapter if they have none."""
    model = _load_base(source, model_class, device)
    if source.adapter:
        return _with_adapter(model, source.adapter, is_trainable=True).eval()
    if source.quantization:
        import peft

        note("quantized weights cannot be trained, so a new LoRA adapter on each linear layer is measured")
        with explained(f"cannot add a LoRA adapter to {source.name}"):
            return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).eval()
    return model


def load_unpacked(source: Source, model_class: str) -> Any:
    """On the CPU, with every weight in fp32. An adapter is attached, and `merged` removes it."""
    model = unpack(_load_base(source, model_class, CPU), torch.float32)
    return _with_adapter(model, source.adapter, is_trainable=False).eval() if source.adapter else model


def unpack(model: Any, dtype: torch.dtype) -> Any:
    """Dequantize it. transformers' own way keeps every packed weight to the end, and transposes GPT-2's layers."""
    if not getattr(model, "is_quantized", False):
        return model
    note("unpacking the quantized weights")
    for name in [name for name, layer in model.named_modules() if is_quantized(layer)]:
        packed = model.get_submodule(name)
        weight = weight_of(packed, str(linear_kind(packed)))().to(dtype)
        weight = weight.t().contiguous() if packed.source_cls is transformers.Conv1D else weight
        with torch.device("meta"):
            plain = packed.source_cls(*reversed(weight.shape))
        plain.weight, plain.bias = nn.Parameter(weight), packed.bias
        model.set_submodule(name, plain)
    model.hf_quantizer.remove_quantization_config(model)
    # Earlier releases of transformers 5 keep these, and saving then tries to reverse the quantizer's.
    vars(model).pop("_weight_conversions", None)
    return model


def merged(model: Any) -> Any:
    if not hasattr(model, "peft_config"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise AutoPrecError(
            "this adapter adds virtual tokens, which cannot be merged into weights. Export its base model, or load "
            "both and call autoprec.protect(model)."
        )
    note("merging the adapter")
    tied = getattr(model.config, "tie_word_embeddings", False)
    # An adapter on one of two tied layers would otherwise be merged into both.
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if tied else ():
        if "base_layer" in getattr(layer, "_modules", ()):
            base = layer.get_base_layer()
            base.weight = nn.Parameter(base.weight.detach().clone(), requires_grad=False)
    with explained("cannot merge the adapter"):
        model = model.merge_and_unload()
    head = model.get_output_embeddings() if tied else None
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def fit_vocabulary(model: Any, shapes: dict[str, torch.Size]) -> None:
    """Resize the embeddings to those among an adapter's weights, of which these are the shapes."""
    # If tokens were added, PEFT has saved the whole table.
    with contextlib.suppress(NotImplementedError):
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        names = [f".{name}." for name, one in model.named_modules() if one in tables]
        whole = [key for key in shapes if key.endswith(".weight") and "lora_" not in key]
        rows = max((shapes[key][0] for key in whole if any(name in key for name in names)), default=None)
        if rows and isinstance(tables[0], torch.nn.Embedding) and rows != tables[0].num_embeddings:
            model.resize_token_embeddings(rows, mean_resizing=False)


def _load_base(source: Source, model_class: str, device: torch.device) -> Any:
    # A head that the checkpoint lacks is drawn at random.
    torch.manual_seed(0)
    if not source.quantization:
        return load_model(source.base, model_class, source.config, torch.float32).to(device)
    model = load_model(source.base, model_class, source.config, torch.float32, device_map={"": device})
    for layer in filter(is_quantized, model.modules()):
        keep_trainable_layout(layer)
    # transformers keeps the dtype that a quantized checkpoint's other weights were saved in.
    cast_weights(model, torch.float32)
    compute_in(model, torch.float16)
    return model


def _with_adapter(model: Any, adapter: str, is_trainable: bool) -> Any:
    import peft

    with explained(f"cannot load the adapter {adapter}"):
        weights = peft.load_peft_weights(adapter, device="cpu", local_files_only=os.path.isdir(adapter))
        fit_vocabulary(model, {key: weight.shape for key, weight in weights.items()})
        return peft.PeftModel.from_pretrained(model, adapter, is_trainable=is_trainable, torch_device=str(model.device))
