"""Examples in the forms that TRL's trainers take: all plain text, or all chat messages."""

from __future__ import annotations

import functools
from typing import Any

from autoprec.core.console import explained
from autoprec.errors import AutoPrecError
from autoprec.tools.data.examples import Example, Messages
from autoprec.tools.recipe.schema import Recipe
from autoprec.tools.recipe.splits import Splits

_REPLIES = {"target": "completion", "chosen": "chosen", "rejected": "rejected"}


def shape_for_trl(splits: Splits, recipe: Recipe, tokenizer: Any) -> Splits:
    first = splits.train[0]
    has_messages = any(isinstance(value, list) for value in first.values())
    has_prompt = "input" in first and len(first) > 1
    if has_messages and recipe.data.chat is False:
        raise AutoPrecError(f"{recipe.data.path} holds chat messages, but data.chat is false. Remove that.")
    wanted = bool(tokenizer.chat_template) if recipe.data.chat is None else recipe.data.chat
    chat = has_messages or (has_prompt and wanted)
    if chat and not (tokenizer.chat_template or recipe.training.get("chat_template_path")):
        raise AutoPrecError(
            f"the data is to be trained on as chat, but {recipe.model.name} has no chat template. "
            "Use the model's instruction-tuned variant, or plain text."
        )
    shape = functools.partial(_shape, chat=chat)
    with explained(f"cannot prepare the rows of {recipe.data.path}", kinds=(ValueError,)):
        return splits.apply(
            lambda rows, name: rows.map(shape, remove_columns=rows.column_names, desc=f"Preparing {name} rows")
        )


def _shape(example: Example, chat: bool) -> Example:
    prompt = example.get("input")
    replies = {key: example[role] for role, key in _REPLIES.items() if role in example}
    if prompt is None:
        return replies
    if not replies:
        return {"messages" if chat else "text": prompt}
    if not chat:
        return {"prompt": f"{prompt}{example.get('separator', '')}", **replies}
    turns = {key: _turns(reply, "assistant") for key, reply in replies.items()}
    first = next(iter(turns.values()))
    # Many preference sets repeat the prompt at the start of each reply, which then holds the whole dialogue.
    if len(first) > 1 and first[0]["role"] != "assistant":
        if any(reply[:-1] != first[:-1] for reply in turns.values()):
            raise ValueError(f"two replies differ before their last message, after {first[0]['content'][:60]!r}")
        return {"prompt": first[:-1], **{key: reply[-1:] for key, reply in turns.items()}}
    return {"prompt": _turns(prompt, "user"), **turns}


def _turns(value: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value
