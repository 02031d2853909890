"""What earlier releases of TRL lack, so that a recipe trains on the same tokens with each."""

from __future__ import annotations

import importlib
import inspect
import json
import re
from typing import Any

import datasets

from autoprec.tools.data.examples import Example
from autoprec.tools.recipe.rendering import shared_start, template_options
from autoprec.tools.recipe.splits import PACKED

_MARKS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_SIDES = ("chosen", "rejected")


def is_before(major: int, minor: int) -> bool:
    """For changes in behaviour, which no name shows."""
    return [int(part) for part in importlib.import_module("trl").__version__.split(".")[:2]] < [major, minor]


def marked_template(tokenizer: Any) -> str | None:
    """A chat template that marks the assistant's turns, or None for the tokenizer's own."""
    try:
        from trl.chat_template_utils import get_training_chat_template as marked
    except ImportError:
        marked = None
    if marked and "require_prefix_preservation" in inspect.signature(marked).parameters:
        return marked(tokenizer, require_prefix_preservation=False)
    if _MARKS.search(str(tokenizer.chat_template)):
        return None
    if marked and _MARKS.search(template := marked(tokenizer) or ""):
        return template
    raise ValueError(
        "the chat template has no {% generation %} marks, and this TRL cannot add them. "
        "Upgrade TRL, or give data.chat_template one that has them."
    )


def taking_tokens(trainer: type) -> type:
    """The trainer's class, for rows from `tokenize_pairs`."""
    return type(trainer.__name__, (trainer,), {"_prepare_dataset": lambda self, dataset, *args, **kwargs: dataset})


def tokenize_pairs(rows: datasets.Dataset, task: str, tokenizer: Any, args: Any) -> datasets.Dataset:
    """The tokens that TRL makes for `dpo` and `reward` from 1.0 on, without the rows that it drops.

    Before that, it would replace the transform that decodes the rows, or leave out their tools.
    """
    suffix = "input_ids" if is_before(0, 29) else "ids"
    limit, keeps_end = args.max_length, task == "dpo" and args.truncation_mode == "keep_end"

    def encode(packed: str) -> dict[str, list[int]]:
        return {f"{key}_{suffix}": ids for key, ids in _pair(json.loads(packed), tokenizer, task == "dpo").items()}

    def fits(row: Example) -> bool:
        if task == "reward":
            return max(map(len, row.values())) <= limit
        return keeps_end or len(row[f"prompt_{suffix}"]) < limit

    return rows.map(encode, input_columns=PACKED, remove_columns=rows.column_names).filter(fits)


def _pair(row: Example, tokenizer: Any, splits_prompt: bool) -> dict[str, list[int]]:
    def encode(value: Any, **more: Any) -> list[int]:
        if isinstance(value, str):
            return list(tokenizer(value, verbose=False)["input_ids"])
        return list(tokenizer.apply_chat_template(value, return_dict=False, **template_options(row), **more))

    is_text, end = isinstance(row["chosen"], str), tokenizer.eos_token or ""
    prompt = row.get("prompt", "" if is_text else [])
    whole = {key: encode(prompt + (row[key].removesuffix(end) + end if is_text else row[key])) for key in _SIDES}
    if not splits_prompt:
        return whole
    # Without a prompt, it is what both replies start with.
    start = encode(prompt, add_generation_prompt=True) if prompt else whole["chosen"][:-1]
    count = min(shared_start(start, ids) for ids in whole.values())
    return {"prompt": start[:count], **{key: ids[count:] for key, ids in whole.items()}}
