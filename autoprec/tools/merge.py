"""`autoprec merge`: a saved LoRA adapter and its base become one plain model, whose effect is then measured."""

from __future__ import annotations

import gc
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from autoprec.core.console import explained, note
from autoprec.core.plan.policy import Policy
from autoprec.core.tensors import DTYPES, HALVES, cast
from autoprec.errors import AutoPrecError, name_some
from autoprec.tools.export.exporter import save_model
from autoprec.tools.export.folder import check_folder, draft_of
from autoprec.tools.export.job import save_preprocessing, share_padding, with_end_token
from autoprec.tools.inspection.batches import Keywords
from autoprec.tools.inspection.inference import answers
from autoprec.tools.inspection.kinds import find_inputs
from autoprec.tools.inspection.loading import CPU, check_memory, count_weights, fit_vocabulary, merged, unpack
from autoprec.tools.inspection.sample import rows_of
from autoprec.tools.inspection.source import Source, find_source
from autoprec.tools.inspection.text import BUILT_IN
from autoprec.tools.recipe.models import load_model, quantization_options
from autoprec.tools.recipe.schema import QuantizationSection
from autoprec.weights import merging

Upcast = dict[torch.Tensor, torch.dtype]
"""The 16-bit weights that an adapter replaces whole, held in fp32 for now, and their dtypes."""

_ROWS, _MAX_TOKENS = 4, 64
_QUANTIZATIONS = {
    "unquantized": None,
    "int8": QuantizationSection(8),
    **{kind: QuantizationSection(4, kind, double_quant=False) for kind in ("nf4", "fp4")},
    **{f"{kind}-double": QuantizationSection(4, kind, double_quant=True) for kind in ("nf4", "fp4")},
}
_WRAPPERS = (".modules_to_save.", ".original_module.", ".token_adapter.")
_MISMATCH = "Check that base_model_name_or_path in its config is the model that it was trained on."


def run_merge(
    name: str, out: Path, overwrite: bool = False, trained_over: str | None = None, dtype: str | None = None
) -> str:
    """Write the merged model, and return the summary. The arguments are those of the command."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    source = find_source(name)
    check_folder(out, overwrite, [source.base.name, source.adapter or ""])
    shapes = _check_adapter(source)
    stored = DTYPES[Policy(dtype)] if dtype else source.config.dtype or torch.float32
    model_class = source.saved_class or "AutoModel"
    needed = stored.itemsize * count_weights(source, model_class)[0]
    check_memory(source, needed, "its weights", "Use a larger machine.")
    options, base = _base_options(source, trained_over, stored)

    def load() -> tuple[Any, Upcast]:
        # PEFT's models have cycles, and only one may be in memory. A head that the checkpoint lacks is drawn at random.
        gc.collect()
        torch.manual_seed(0)
        model = unpack(load_model(source.base, model_class, source.config, stored, **options), stored)
        return _with_adapter(model, str(source.adapter), shapes)

    lines = [f"Merged {name} into {base}, in {str(stored).removeprefix('torch.')}."]
    with draft_of(out) as draft, explained(f"cannot merge {name}"):
        batches = _prepare_inputs(source, draft)
        references = _references(*load(), batches) if batches else None
        save_model(with_end_token(_merged_without_bias(*load()), draft), draft)
        if references:
            gc.collect()
            result = getattr(transformers, model_class).from_pretrained(draft, dtype=stored, use_kernels=False)
            lines += _comparison(_outputs(result, batches), *references)
        # Minutes have passed, and something else may have written there.
        check_folder(out, overwrite, [])
    return "\n".join([*lines, f"Wrote {out}. It needs neither autoprec nor PEFT."])


def _check_adapter(source: Source) -> dict[str, torch.Size]:
    """Before the base is loaded. Returns the shapes of the adapter's weights."""
    if source.adapter is None:
        raise AutoPrecError(f"{source.name} is a whole model: it has no adapter_config.json. Give an adapter's folder.")
    with explained(f"cannot read the adapter {source.adapter}", "A file is missing or damaged. Save or copy it again."):
        config = peft.PeftConfig.from_pretrained(source.adapter)
        if not isinstance(config, peft.LoraConfig):
            raise AutoPrecError(f"{source.adapter} has a {type(config).__name__}, and this command merges only LoRA.")
        # PEFT would take a folder without weights for a name on the Hub.
        weights = peft.load_peft_weights(source.adapter, device="cpu", local_files_only=Path(source.adapter).is_dir())
    if broken := [key for key, weight in weights.items() if not weight.isfinite().all()]:
        raise AutoPrecError(f"the adapter holds NaN or infinity, in {name_some(broken)}. Merge an earlier checkpoint.")
    return {key: weight.shape for key, weight in weights.items()}


def _base_options(source: Source, trained_over: str | None, dtype: torch.dtype) -> tuple[dict[str, Any], str]:
    """How to load the weights that the adapter was trained over, and those in words."""
    name = source.base.name
    if source.quantization:
        if trained_over:
            raise AutoPrecError(f"{name} is saved quantized, which settles its weights. Leave out --trained-over.")
        return {"device_map": {"": CPU}}, f"the dequantized weights of {name}"
    section = _QUANTIZATIONS[trained_over] if trained_over else source.quantization_in_recipe
    if section is None:
        if not (trained_over or source.has_recipe):
            note("if this adapter was trained over a 4-bit or 8-bit base, as in QLoRA, say so with --trained-over")
        return {}, f"the unquantized weights of {name}"
    return quantization_options(section, dtype, CPU), f"the dequantized {section.bits}-bit weights of {name}"


def _prepare_inputs(source: Source, folder: Path) -> list[Keywords]:
    """Save the tokenizer or processor, and make the batches to measure on. A merge needs neither."""
    try:
        inputs = find_inputs(source, _MAX_TOKENS)
        share_padding(inputs)
        save_preprocessing(inputs, folder)
        return [inputs.for_inference([row]) for row in rows_of(BUILT_IN[:_ROWS])]
    except AutoPrecError as error:
        note(f"the result will not be measured, and may lack a tokenizer: {str(error).splitlines()[0]}")
        return []


def _with_adapter(model: Any, adapter: str, shapes: dict[str, torch.Size]) -> tuple[Any, Upcast]:
    fit_vocabulary(model, shapes)
    options: dict[str, Any] = {"is_trainable": True, "torch_device": "cpu", "strict_adapter_check": "ignore"}
    with explained(f"the adapter {adapter} does not fit its base model", _MISMATCH):
        model = peft.PeftModel.from_pretrained(model, adapter, **options)
        # That has rounded whole layers to nearest, which loses small updates just as a merge does.
        upcast = {one: one.dtype for one in model.parameters() if one.requires_grad and one.dtype in HALVES}
        for weight in upcast:
            weight.data = weight.data.float()
        loaded = model.load_adapter(adapter, "default", **options)
        # PEFT saves some embeddings a second time, under the names of its wrappers.
        spare = [key for key in loaded.unexpected_keys if not any(wrapper in key for wrapper in _WRAPPERS)]
        for keys, fault in ((loaded.missing_keys, "it lacks"), (spare, "the model has no place for")):
            if keys:
                raise ValueError(f"{fault} {name_some(keys)}.")
    return model.eval(), upcast


def _merged_without_bias(model: Any, upcast: Upcast) -> Any:
    merging.install(model)
    model = merged(model)
    for weight, dtype in upcast.items():
        exact, weight.data = weight.data, weight.data.to(dtype)
        merging.round_into(weight, exact)
    return model


class _InFp32(torch.overrides.TorchFunctionMode):
    """Upcasts one operation's weights at a time. The noise of a 16-bit pass would hide a small effect."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*cast(args, torch.float32), **cast(kwargs or {}, torch.float32))


def _outputs(model: Any, batches: list[Keywords]) -> torch.Tensor:
    with _InFp32():
        found = answers(model, batches)
    if not found.finite:
        raise AutoPrecError("the model gives infinities or NaN, even in fp32. Check its weights, or try --dtype bf16.")
    # Some models rule tokens out with the lowest float. A shift of all logits changes no prediction, and is noisy.
    parts = [part.where(part > torch.finfo(part.dtype).min, 0) for parts in found.values.values() for part in parts]
    return torch.cat([(part - part.mean(1, keepdim=True) if part.shape[1] > 1 else part).flatten() for part in parts])


def _references(model: Any, upcast: Upcast, batches: list[Keywords]) -> tuple[torch.Tensor, ...]:
    """The outputs with the adapter, without its low-rank part, and after PEFT's own merge."""
    note("measuring the adapter, and a merge that rounds to nearest")
    adapted = _outputs(model, batches)
    # Trained heads stay on: beside a head that was random, any merge would look perfect.
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.enable_adapters(False)
    base = _outputs(model, batches)
    model.enable_adapter_layers()
    for weight, dtype in upcast.items():
        weight.data = weight.data.to(dtype)
    return adapted, base, _outputs(merged(model), batches)


def _comparison(result: torch.Tensor, adapted: torch.Tensor, base: torch.Tensor, nearest: torch.Tensor) -> list[str]:
    effect = (adapted - base).double()
    if not effect.any():
        return ["The adapter changes none of the outputs that were measured. It may never have been trained."]
    lines = [f"Against the adapter's effect on the outputs, in fp32 arithmetic on {_ROWS} built-in rows:"]
    for label, outputs in (("this result, reloaded", result), ("rounded to nearest", nearest)):
        share = (outputs - base).double().dot(effect) / effect.dot(effect)
        distance = (outputs - adapted).double().norm() / effect.norm()
        lines.append(f"  {label:<22}{share:7.1%} kept, error {distance:.0%}")
    return lines
