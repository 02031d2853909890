"""Examples in the forms that TRL's trainers take: plain text, or chat messages with all their keys."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any

import datasets

from autoprec.core.console import explained
from autoprec.errors import AutoPrecError
from autoprec.tools.data.examples import Example
from autoprec.tools.recipe.messages import Messages
from autoprec.tools.recipe.rendering import TEMPLATE_COLUMNS, Survey
from autoprec.tools.recipe.schema import Recipe
from autoprec.tools.recipe.splits import PACKED, Splits, pack, store

_REPLIES = {"target": "completion", "chosen": "chosen", "rejected": "rejected"}
_TEXTS = ("prompt", "messages", "text", *_REPLIES.values())


def shape_for_trl(splits: Splits, recipe: Recipe, tokenizer: Any, options: dict[str, Any]) -> Splits:
    """Each example as TRL would have it, still packed. The chat template has been tried on all, with `options`."""
    survey, forms = Survey(tokenizer, recipe.task, options), dict[tuple[Any, ...], None]()

    def shaped(rows: datasets.Dataset) -> Iterator[Example]:
        for example in unpacked(rows):
            row = _shape(example, _is_chat(example, recipe, tokenizer), recipe.task)
            forms[tuple((key, isinstance(row[key], list)) for key in _TEXTS if key in row)] = None
            survey.add(row, example)
            yield pack(row)

    with explained(f"cannot prepare the rows of {recipe.data.name}", kinds=(ValueError,)):
        splits = splits.apply(lambda rows, _: store(shaped(rows)))
    # Only `sft` is tokenized a row at a time. TRL's other trainers go by the first row.
    if len(forms) > 1 and recipe.task != "sft":
        found = [", ".join(f"{key} as {'messages' if chat else 'text'}" for key, chat in form) for form in forms]
        raise AutoPrecError(f"some rows hold {found[0]}, and others {found[1]}. Give all the same form.")
    survey.report()
    return splits


def unpacked(rows: datasets.Dataset) -> Iterator[Example]:
    return (json.loads(text) for batch in rows.iter(batch_size=256) for text in batch[PACKED])


def as_columns(rows: datasets.Dataset, keys: list[str]) -> datasets.Dataset:
    """Packed rows with a column for each key. The cells stay JSON until they are read.

    In Arrow's own types, each message and each call's arguments would gain the keys of all the others, and
    `datasets.Json` reads 0.3 back as 0.30000000000000004.
    """
    if all(isinstance(row.get(key), str) for row in unpacked(rows) for key in keys):
        return store({key: row[key] for key in keys} for row in unpacked(rows))
    empty = {"chat_template_kwargs": {}}  # type: ignore[var-annotated]
    cells = store({key: json.dumps(row.get(key, empty.get(key))) for key in keys} for row in unpacked(rows))
    return cells.with_transform(functools.partial(_decoded, keys=keys))


def keys_of(splits: Splits) -> list[str]:
    parts = filter(None, (splits.train, splits.eval))
    return list(dict.fromkeys(key for rows in parts for row in unpacked(rows) for key in row))


def _decoded(batch: dict[str, list[Any]], keys: list[str]) -> dict[str, list[Any]]:
    return {key: [json.loads(cell) for cell in cells] if key in keys else cells for key, cells in batch.items()}


def _is_chat(example: Example, recipe: Recipe, tokenizer: Any) -> bool:
    has_messages = any(isinstance(example.get(role), list) for role in ("input", *_REPLIES))
    has_prompt = "input" in example and (recipe.task == "grpo" or bool(example.keys() & _REPLIES.keys()))
    if has_messages and recipe.data.chat is False:
        raise AutoPrecError(f"{recipe.data.name} holds chat messages, but data.chat is false. Remove that.")
    wanted = bool(tokenizer.chat_template) if recipe.data.chat is None else recipe.data.chat
    chat = has_messages or (has_prompt and wanted)
    if chat and not tokenizer.chat_template:
        raise AutoPrecError(
            f"the data is to be trained on as chat, but {recipe.model.name} has no chat template. Give it one with "
            "data.chat_template, or use the model's instruction-tuned variant."
        )
    return chat


def _shape(example: Example, chat: bool, task: str) -> Example:
    prompt, columns = example.get("input"), example.get("columns", {})
    replies = {key: example[role] for role, key in _REPLIES.items() if role in example}
    whole = "prompt" if replies or task == "grpo" else "messages" if chat else "text"
    if not chat:
        separator = example.get("separator", "")
        return replies if prompt is None else {**columns, whole: f"{prompt}{separator}", **replies}
    turns = _turns(prompt or [], "user")
    replies = {key: _turns(reply, "assistant") for key, reply in replies.items()}
    first, *others = list(replies.values()) or [[]]
    # Many preference sets repeat the prompt at the start of each reply, which then holds the whole dialogue.
    if len(first) > 1 and first[0]["role"] != "assistant":
        shared = min(map(len, replies.values())) - 1
        shared = next((i for i in range(shared) if any(other[i] != first[i] for other in others)), shared)
        if not shared and task != "reward":
            raise ValueError(f"two replies start with different prompts, one of them {str(first[0]['content'])[:60]!r}")
        turns, replies = first[:shared], {key: reply[shared:] for key, reply in replies.items()}
    while task == "grpo" and len(turns) > 1 and turns[-1]["role"] == "assistant":
        turns = turns[:-1]
    if "system" in example and not (turns and turns[0]["role"] == "system"):
        turns = [{"role": "system", "content": example["system"]}, *turns]
    passed = {key: example[key] for key in TEMPLATE_COLUMNS if key in example and task != "grpo"}
    if task == "reward":
        return {key: turns + reply for key, reply in replies.items()} | passed
    if not turns:
        raise ValueError(f"a row has replies and no prompt, one of them {str(first[0]['content'])[:60]!r}")
    return {**columns, whole: turns, **replies, **passed}


def _turns(value: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value
