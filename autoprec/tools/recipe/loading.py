"""Reading a recipe and its `key=value` overrides into a checked `Recipe`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autoprec.core.config import format_name, load_config
from autoprec.core.files import Untyped, as_typed, parse_yaml, read_json, read_yaml
from autoprec.errors import AutoPrecError, did_you_mean
from autoprec.tools.data.sources import is_hub_name
from autoprec.tools.recipe.bundled import find_recipe
from autoprec.tools.recipe.fields import check_key, fit_fields, guess
from autoprec.tools.recipe.references import missing_key, resolve_references
from autoprec.tools.recipe.schema import ROLES, DataSection, ModelSection, QuantizationSection, Recipe, is_jinja
from autoprec.tools.recipe.tasks import TASKS
from autoprec.tools.recipe.template import Template

_KEYS = [field.name for field in dataclasses.fields(Recipe)]
_TYPED_SECTIONS = {"model": ModelSection, "data": DataSection, "quantization": QuantizationSection}
_PLAIN_KEYS = ("task", "reward_funcs", "merge")
_DATASETS = ("data.path", "data.eval_path")
_INPUT_PATHS = (*_DATASETS, "data.chat_template", "model.name", "autoprec.plan")
_DATASET_KEYS = ("path", "subset", "split", "template", *(f"{role}_column" for role in ROLES))
# Keys that take only text, so that a bracket starts no list: `training.pad_token=[PAD]`.
_TEXT_KEYS = re.compile(r"(model|data)\..*|(training|peft)\.\w+_(name|dir|path|token|text)")


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """The recipe of that path or bundled name. It imports no torch, so that mistakes show at once."""
    path = find_recipe(name)
    values = read_yaml(path, "recipe")
    if isinstance(values.get("model"), str | int | float):
        values["model"] = {"name": values["model"]}
    overridden = {_override(values, word) for word in overrides}
    values = resolve_references(values, name)
    if key := missing_key(values):
        raise AutoPrecError(f"the recipe {name} needs a value for {key}.")
    for key in _INPUT_PATHS:
        section, leaf = key.split(".")
        if isinstance(values.get(section), dict) and leaf in values[section]:
            values[section][leaf] = _resolved(values[section][leaf], key, Path() if key in overridden else path.parent)
    recipe = _structure(values, name)
    base = Path() if "reward_funcs" in overridden else path.parent
    recipe.reward_funcs = [_reward_function(each, base) for each in recipe.reward_funcs]
    folder = recipe.training.get("output_dir")
    if isinstance(folder, dict | list):
        raise AutoPrecError(f"training.output_dir is {folder!r}; it takes text. Put it in quotes.")
    recipe.training["output_dir"] = as_typed(Path("runs", path.stem) if folder in (None, "") else folder)
    _check_task(recipe)
    _check_data(recipe)
    _check_merge(recipe)
    _check_model(recipe)
    plan = load_config(recipe.autoprec).plan
    if plan is not None:
        read_json(plan, "plan")
    return recipe


def _override(values: dict[str, Any], word: str) -> str:
    """Apply one `key=value`, and return the key."""
    key, equals, text = word.partition("=")
    if not equals:
        raise AutoPrecError(f"{word!r} is not a key=value override, such as training.max_steps=100.")
    # The module globs under autoprec.overrides have dots of their own.
    *parents, leaf = ("model.name" if key == "model" else key).split(".", 2 if key.startswith("autoprec.") else -1)
    holder = values
    for depth, parent in enumerate(parents):
        if depth and isinstance(holder.get(parent), str):
            raise AutoPrecError(f"{key} cannot be set, since {parent} is {holder[parent]}. Change it there.")
        if not isinstance(holder.get(parent), dict):
            holder[parent] = {}
        holder = holder[parent]
    # Plain values stay text until their field's type is known, so that a column named 007 keeps its name.
    is_yaml = len(parents) >= 2 or (text.startswith(("[", "{")) and not _TEXT_KEYS.fullmatch(key))
    is_yaml |= key in _DATASETS and text.startswith("[") and text.endswith("]")
    value = parse_yaml(text, key, "override") if is_yaml or text in ("", "null") else Untyped(text)
    # autoprec.tolerance gives null a meaning of its own.
    if value is None and leaf in holder and key != "autoprec.tolerance":
        del holder[leaf]
    else:
        holder[leaf] = value
    # Asking for one 16-bit format replaces the recipe's choice of the other.
    other = {"training.fp16": "bf16", "training.bf16": "fp16"}.get(key)
    if other and text.lower() in ("true", "yes", "y", "on", "1"):
        holder.pop(other, None)
    return ".".join([*parents, leaf])


def _resolved(value: Any, key: str, base: Path) -> Any:
    """The value of a key that names files, with each as a whole path."""
    if key in _DATASETS and isinstance(value, list | dict):
        if not value:
            raise AutoPrecError(f"{key} is an empty list. Name a dataset.")
        return [_dataset(entry, key, base) for entry in (value if isinstance(value, list) else [value])]
    if not isinstance(value, str | int | float) or (key == "data.chat_template" and is_jinja(str(value))):
        return value
    written = as_typed(value)
    path = (base / Path(written).expanduser()).absolute()
    if not path.exists():
        if Path(written).exists():
            raise AutoPrecError(
                f"{key} is {written}, and a path in a recipe starts at the recipe's folder, but {path} does "
                f"not exist. For the one in the current folder, pass {key}={written} on the command line."
            )
        if key not in ("autoprec.plan", "reward_funcs") and is_hub_name(written):
            return value
    return str(path)


def _dataset(entry: Any, key: str, base: Path) -> dict[str, Any]:
    """One of a list of datasets: a path, or a path with keys of its own."""
    entry = entry if isinstance(entry, dict) else {"path": entry}
    for name in entry:
        check_key(name, _DATASET_KEYS, f"{key}[]")
    if not isinstance(entry.get("path"), str | int | float):
        raise AutoPrecError(f"each entry of {key} needs a path, and one is {repr(entry)[:200]}.")
    return fit_fields({**entry, "path": _resolved(entry["path"], key, base)}, DataSection, f"{key}[]")


def _reward_function(name: Any, base: Path) -> str:
    file, _, function = (part.strip() for part in str(name).rpartition(":"))
    if not (file.endswith(".py") and function.isidentifier()):
        raise AutoPrecError(f"reward_funcs holds {repr(name)[:200]}. Write each as file.py:function, with no space.")
    path = _resolved(file, "reward_funcs", base)
    if not Path(path).is_file():
        raise AutoPrecError(f"reward_funcs names {path}, which does not exist. Check the path.")
    return f"{path}:{function}"


def _structure(values: dict[str, Any], name: str) -> Recipe:
    given: dict[str, Any] = {}
    for key, value in values.items():
        _check_top_key(key)
        if value is None or (key in ("peft", "quantization") and str(guess(value)).lower() in ("none", "false")):
            continue
        if key in _PLAIN_KEYS:
            given |= fit_fields({key: value}, Recipe, "")
        elif key == "data" and isinstance(value, list):
            raise AutoPrecError("data is a section. For several datasets, put the list under data.path.")
        elif not isinstance(value, dict):
            raise AutoPrecError(f"{key} is {value!r}, but it is a section: it holds `key: value` lines.")
        elif section := _TYPED_SECTIONS.get(key):
            given[key] = section(**fit_fields(value, section, key))
        else:
            given[key] = value
    recipe = Recipe(**given)
    if missing := missing_key(dataclasses.asdict(recipe)):
        raise AutoPrecError(f"the recipe {name} needs a value for {missing}.")
    return recipe


def _check_top_key(key: str) -> None:
    if key not in _KEYS and not did_you_mean(str(key), _KEYS):
        raise AutoPrecError(
            f"unknown recipe key {key!r}. A setting goes in a section, as in training.max_steps. "
            f"The top level holds {', '.join(_KEYS)}."
        )
    check_key(key, _KEYS)


def _check_task(recipe: Recipe) -> None:
    recipe.task = re.sub(r"[-\s]", "_", recipe.task.strip().lower())
    if recipe.task not in TASKS:
        hint = did_you_mean(recipe.task, TASKS)
        raise AutoPrecError(f"unknown task {recipe.task!r}.{hint} The tasks are {', '.join(TASKS)}.")
    task = TASKS[recipe.task]
    parts = [*recipe.data.parts(recipe.data.path), *recipe.data.parts(recipe.data.eval_path)]
    for part in parts:
        Template(part, recipe.task)
    for role in {role for part in parts for role in part.named_columns()}:
        if not any(role in layout for layout in task.layouts):
            raise AutoPrecError(f"the task {recipe.task} has no use for data.{role}_column. Remove it.")
    for key in ("chat", "chat_template"):
        if getattr(recipe.data, key) and not task.trl_prefix:
            raise AutoPrecError(f"data.{key} is for the tasks sft, dpo, grpo and reward, not {recipe.task}. Remove it.")
    if recipe.task == "grpo" and not recipe.reward_funcs:
        raise AutoPrecError("the task grpo needs reward_funcs, a list of entries such as rewards.py:is_correct.")
    if recipe.task != "grpo" and recipe.reward_funcs:
        raise AutoPrecError(f"reward_funcs is for the task grpo, not {recipe.task}. Remove it.")


def _check_merge(recipe: Recipe) -> None:
    if recipe.merge and (recipe.peft is None or str(recipe.peft.get("method", "lora")).strip().lower() != "lora"):
        raise AutoPrecError("merge is for a LoRA adapter, and this recipe trains none. Pass merge=false.")
    if recipe.merge and recipe.model.trust_remote_code:
        raise AutoPrecError(
            "merge does not run a model's own code. Pass merge=false, or model.trust_remote_code=false."
        )


def _check_data(recipe: Recipe) -> None:
    data = recipe.data
    if data.chat_template and recipe.training.get("chat_template_path"):
        raise AutoPrecError("the recipe has both data.chat_template and training.chat_template_path. Keep the first.")
    for key in ("max_length", "max_target_length"):
        if getattr(data, key) < 2:
            raise AutoPrecError(f"data.{key} is {getattr(data, key)}; use a number of tokens, 2 or more.")
    size = data.eval_size
    if size is not None and (size < 0 or (size > 1 and not size.is_integer())):
        raise AutoPrecError(f"data.eval_size is {size:g}; use a fraction below 1, a number of rows, or 0.")


def _check_model(recipe: Recipe) -> None:
    dtype = recipe.model.dtype.strip().lower()
    recipe.model.dtype = dtype if dtype == "auto" else format_name(dtype, "model.dtype")
    quantization = recipe.quantization
    if quantization is None:
        return
    quantization.type = quantization.type.lower()
    if quantization.bits not in (4, 8):
        raise AutoPrecError(f"quantization.bits is {quantization.bits}; use 4 or 8.")
    if quantization.type not in ("nf4", "fp4"):
        raise AutoPrecError(f"quantization.type is {quantization.type!r}; use nf4 or fp4.")
    if recipe.peft is None:
        raise AutoPrecError(
            "the recipe has quantization but no peft section, and quantized weights cannot be trained. "
            "Add peft.method=lora, or pass quantization=null."
        )
