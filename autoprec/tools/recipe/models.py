"""Loading a model from a Hub name or a folder: the small files first, so that mistakes cost no download."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers

from autoprec.core.console import explained, note
from autoprec.errors import AutoPrecError
from autoprec.tools.data.sources import is_hub_name
from autoprec.tools.recipe.schema import ModelSection, QuantizationSection

_ADVICE = "Check the model's name and the network. For a gated model, accept its licence and run `hf auth login`."


def load_model_config(model: ModelSection) -> Any:
    folder = Path(model.name)
    if not folder.is_dir() and not is_hub_name(model.name):
        raise AutoPrecError(f"the model {model.name} is neither a folder nor a Hub name. Check the path.")
    if folder.is_dir() and not (folder / "config.json").is_file():
        adapter = (folder / "adapter_config.json").is_file()
        advice = "Merge its adapter into the base model first." if adapter else "Check the path."
        raise AutoPrecError(f"{folder} is not a whole model: it has no config.json. {advice}")
    with explained(f"cannot load the model {model.name}", _advice(model)):
        return transformers.AutoConfig.from_pretrained(model.name, **_source(model))


def load_tokenizer(model: ModelSection) -> Any:
    with explained(f"cannot load the tokenizer of {model.name}", _advice(model)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name, **_source(model))
    # With no tokenizer files, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise AutoPrecError(f"{model.name} holds no tokenizer. Add one with tokenizer.save_pretrained(folder).")
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise AutoPrecError(f"the tokenizer of {model.name} has no padding or end token. Give it one.")
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_model(
    model: ModelSection,
    auto_class: str,
    config: Any,
    dtype: torch.dtype,
    **options: Any,
) -> torch.nn.Module:
    """The model with its weights in `dtype`. By default, transformers would keep the dtype they were saved in."""
    note(f"loading {model.name}")
    if model.attn_implementation:
        options["attn_implementation"] = model.attn_implementation
    with explained(f"cannot load the model {model.name}", _advice(model)):
        return getattr(transformers, auto_class).from_pretrained(
            model.name, config=config, dtype=dtype, use_kernels=model.use_kernels, **_source(model), **options
        )


def quantization_options(
    section: QuantizationSection, compute: torch.dtype, device: torch.device, is_sharded: bool = False
) -> dict[str, Any]:
    """`load_model`'s options for a bitsandbytes model."""
    if not transformers.utils.is_bitsandbytes_available():
        raise AutoPrecError("quantization needs bitsandbytes. Install it, or pass quantization=null.")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=section.bits == 4,
        load_in_8bit=section.bits == 8,
        bnb_4bit_quant_type=section.type,
        bnb_4bit_use_double_quant=section.double_quant,
        bnb_4bit_compute_dtype=compute,
        # Only floating-point tensors are sharded.
        bnb_4bit_quant_storage=compute if is_sharded else torch.uint8,
    )
    if transformers.integrations.is_deepspeed_zero3_enabled():
        return {"quantization_config": config}
    # Weights are quantized as they reach a device, so each rank names its own.
    return {"quantization_config": config, "device_map": {"": device}}


def _source(model: ModelSection) -> dict[str, Any]:
    return {"revision": model.revision or "main", "trust_remote_code": model.trust_remote_code}


def _advice(model: ModelSection) -> str:
    return "" if Path(model.name).is_dir() else _ADVICE


def is_causal(config: Any) -> bool:
    """Whether the model looks only at earlier tokens. transformers lists BERT as causal too, though it looks ahead."""
    if config.is_encoder_decoder:
        return False
    return type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_decoder", False)
