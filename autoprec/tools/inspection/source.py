"""What a command's MODEL stands for: a whole model or an adapter on one, on the Hub, in a folder or in a run's."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import safetensors
import transformers

from autoprec.core.console import explained, note
from autoprec.core.files import read_json, read_yaml
from autoprec.errors import AutoPrecError
from autoprec.tools.data.sources import is_hub_name
from autoprec.tools.recipe.fields import fit_fields
from autoprec.tools.recipe.model_swap import LABELS_FILE
from autoprec.tools.recipe.models import load_model_config
from autoprec.tools.recipe.run_folder import is_unfinished
from autoprec.tools.recipe.schema import ModelSection, QuantizationSection

_CONFIG, _ADAPTER_CONFIG, _RECIPE = "config.json", "adapter_config.json", "autoprec_recipe.yaml"
_HEADS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    """As the user gave it."""
    base: ModelSection
    config: Any
    """With an adapter, its `architectures` and labels are those of the head that the adapter was trained with."""
    adapter: str | None = None

    @property
    def saved_class(self) -> str | None:
        """The class that the weights were saved from, if transformers has it."""
        return next((name for name in self.config.architectures or () if hasattr(transformers, name)), None)

    @property
    def quantization(self) -> dict[str, Any]:
        return dict(getattr(self.config, "quantization_config", None) or {})

    @property
    def quantization_in_recipe(self) -> QuantizationSection | None:
        """How `autoprec train` quantized the base as it loaded it. PEFT does not record that."""
        section = _recipe_section(str(self.adapter), "quantization")
        return QuantizationSection(**fit_fields(section, QuantizationSection, "quantization")) if section else None

    @property
    def has_recipe(self) -> bool:
        return _run_file(str(self.adapter), _RECIPE) is not None

    def holder_of(self, *files: str) -> ModelSection:
        """The adapter's folder if it has one of these files, as a run's has its tokenizer. Otherwise the base."""
        if self.adapter and any(_find_file(self.adapter, file) for file in files):
            return ModelSection(self.adapter)
        return self.base


def find_source(name: str) -> Source:
    """Reads only small files, so that a mistake costs no download."""
    place = _saved_part(os.path.expanduser(name))
    if os.path.isfile(place):
        raise AutoPrecError(f"{name} is a file. Give the folder that holds the model's config and weights.")
    if (Path(place).is_dir() or is_hub_name(place)) and (file := _find_file(place, _ADAPTER_CONFIG)):
        source = _adapted(name, place, read_json(file, "adapter config"))
    else:
        source = Source(name, ModelSection(place), load_model_config(ModelSection(place)))
    quantization = source.quantization
    if quantization and quantization.get("quant_method") != "bitsandbytes":
        raise AutoPrecError(
            f"{source.base.name} is quantized with {quantization.get('quant_method')}, and autoprec reads only "
            "bitsandbytes' formats. Give it the original model."
        )
    return source


def _saved_part(place: str) -> str:
    """The last checkpoint, for a run that has not saved its model yet."""
    folder = Path(place)
    if not folder.is_dir() or (_holds_model(folder) and not is_unfinished(folder)):
        return place
    steps = {int(step): path for path in folder.glob("checkpoint-*") if (step := path.name[11:]).isdecimal()}
    # Trainer writes its state last, so a checkpoint without it was cut short.
    whole = [step for step, path in steps.items() if _holds_model(path) and (path / "trainer_state.json").is_file()]
    if not whole:
        return place
    note(f"{place} holds a run with no final model, so this uses its last checkpoint, {steps[max(whole)].name}")
    return str(steps[max(whole)])


def _holds_model(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() or (folder / _ADAPTER_CONFIG).is_file()


def _find_file(place: str, file: str) -> str | None:
    try:
        return transformers.utils.cached_file(place, file)
    except (OSError, ValueError):
        # If the place itself is wrong, loading its config says so.
        return None


def _adapted(name: str, place: str, settings: Any) -> Source:
    base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
    if not isinstance(base, str) or not base:
        raise AutoPrecError(f"the adapter {place} names no base model. Set base_model_name_or_path in its config.")
    # PEFT does not record which revision of the base model it was given.
    revision = settings.get("revision") or _recipe_section(place, "model").get("revision")
    section = ModelSection(base, str(revision) if revision else None)
    try:
        config = load_model_config(section)
    except AutoPrecError as error:
        advice = f"That is the base model of {place}. If it has moved, change base_model_name_or_path in its config."
        raise AutoPrecError(f"{error}\n{advice}") from error
    heads = getattr(transformers, _HEADS.get(settings.get("task_type"), ""), {})
    if head := (settings.get("auto_mapping") or {}).get("base_model_class"):
        config.architectures = [head]
    elif type(config) in heads:
        config.architectures = [heads[type(config)].__name__]
    if "Classification" in "".join(config.architectures or ()):
        _set_labels(config, place)
    return Source(name, section, config, place)


def _run_file(place: str, name: str) -> Path | None:
    """A file of the run whose folder or checkpoint this is."""
    folder = Path(place).absolute()
    folders = [folder, folder.parent] if folder.name.startswith("checkpoint-") else [folder]
    return next((each / name for each in folders if (each / name).is_file()), None)


def _recipe_section(place: str, name: str) -> dict[str, Any]:
    file = _run_file(place, _RECIPE)
    section = read_yaml(file, "recipe").get(name) if file else None
    return section if isinstance(section, dict) else {}


def _set_labels(config: Any, place: str) -> None:
    """An adapter is saved without the model's config, which would say how many classes its head has."""
    file = _run_file(place, LABELS_FILE)
    if file and (file.parent == Path(place).absolute() or not is_unfinished(file.parent)):
        with explained(f"{file} must give the label for each number"):
            config.id2label = {int(number): label for number, label in read_json(file, "list of labels").items()}
        config.label2id = {label: number for number, label in config.id2label.items()}
    elif weights := _find_file(place, "adapter_model.safetensors"):
        with explained(f"cannot read the adapter {place}"), safetensors.safe_open(weights, "pt") as saved:
            shapes = [saved.get_slice(key).get_shape() for key in saved.keys() if "lora_" not in key]  # noqa: SIM118
        # Of the matrices that were saved whole, the classifier is the narrowest.
        if sizes := [shape[0] for shape in shapes if len(shape) == 2]:
            config.num_labels = min(sizes)
