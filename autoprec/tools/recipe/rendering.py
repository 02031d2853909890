"""What a chat template makes of a row: which parts it leaves out, and where in the text each message stands."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from autoprec.core.console import note
from autoprec.tools.data.examples import Example
from autoprec.tools.recipe.messages import Message, Messages, calls_of

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
"""The columns that TRL passes to the template beside the messages."""

# Each try renders a whole row once more.
_TRIES = 200
# For private use, so that no message starts with it.
_PROBE = "\ue000"


def template_options(row: Example) -> dict[str, Any]:
    return {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}


def render(tokenizer: Any, messages: Messages, **options: Any) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    # A template is a program, and can raise anything.
    except Exception as error:
        start = next((str(one["content"]) for one in messages if one["role"] != "system"), "")[:60]
        raise ValueError(f"the chat template refuses the row that starts {start!r}: {error}") from error


def shared_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many items two sequences have in common at their start."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


def span_of(tokenizer: Any, messages: Messages, index: int, **options: Any) -> tuple[int, int]:
    """The characters from where a message's own text starts to where the next one's does.

    Rendering only the earlier messages would not tell, since many templates treat the last ones differently.
    """
    text = render(tokenizer, messages, **options)

    def start(index: int) -> int:
        message, rest = messages[index], messages[index + 1 :]
        if calls_of(message):
            # Some templates refuse a tool's answer without the call.
            rest = list(itertools.dropwhile(lambda later: later["role"] != "user", rest))
        probe = {key: value for key, value in message.items() if key == "role" or message["role"] == "tool"}
        probed = render(tokenizer, [*messages[:index], probe | {"content": _PROBE}, *rest], **options)
        return shared_start(text, probed)

    later = (place for place in map(start, range(index + 1, len(messages))) if place < len(text))
    return start(index), next(later, len(text))


class Survey:
    """Renders each row, and finds what does not reach the model: a part without which the text is the same."""

    def __init__(self, tokenizer: Any, task: str, options: dict[str, Any]) -> None:
        self.tokenizer, self.task, self.options = tokenizer, task, options
        self.tried, self.lost = Counter[str](), Counter[str]()

    def add(self, row: Example, example: Example) -> None:
        """`row` is what TRL gets for `example`."""
        turns = {key: row[key] for key in ("prompt", "messages", "completion", "chosen") if key in row}
        messages = [turn for value in turns.values() if isinstance(value, list) for turn in value]
        if "system" in example:
            self._count("the column 'system'", not messages or messages[0]["content"] != example["system"])
        own = template_options(row) if messages and self.task != "grpo" else {}
        options = {**self.options, **own, "add_generation_prompt": self.task == "grpo"}
        text = render(self.tokenizer, messages, **options) if messages else ""
        for key in example.keys() & set(TEMPLATE_COLUMNS):
            if self.tried[part := f"the column {key!r}"] < _TRIES:
                others = {name: value for name, value in options.items() if name not in (key, *row.get(key, ()))}
                self._count(part, not own or self._is_same(text, messages, others))
        for index, message in enumerate(messages):
            for key in message:
                self._try_without(key, messages, index, text, options)
        if messages and "rejected" in row:
            render(self.tokenizer, row.get("prompt", []) + row["rejected"], **options)

    def report(self) -> None:
        parts = [
            part if lost == self.tried[part] else f"{part} ({lost} of {self.tried[part]} tried)"
            for part, lost in self.lost.items()
            if lost
        ]
        if parts:
            note(f"not used, since it does not reach the text that the model sees: {'; '.join(parts)}")

    def _try_without(self, key: str, messages: Messages, index: int, text: str, options: dict[str, Any]) -> None:
        message = messages[index]
        part = f"{key!r} of {message['role']} messages"
        is_weight = key == "weight" and (self.task == "sft" or message[key] == 1)
        if key == "role" or is_weight or message[key] in ("", [], {}) or self.tried[part] >= _TRIES:
            return

        def is_lost(*keys: str) -> bool:
            bare: Message = {"content": ""} | {name: value for name, value in message.items() if name not in keys}
            return self._is_same(text, [*messages[:index], bare, *messages[index + 1 :]], options)

        self._count(part, lost := is_lost(key))
        if lost and not message["content"] and key in calls_of(message) and is_lost(*calls_of(message)):
            raise ValueError(
                f"the chat template leaves out {part}, so the model would learn to answer with nothing. "
                "Set data.chat_template to one that prints them."
            )

    def _is_same(self, text: str, messages: Messages, options: dict[str, Any]) -> bool:
        try:
            return render(self.tokenizer, messages, **options) == text
        except ValueError:
            return False

    def _count(self, part: str, lost: bool) -> None:
        self.tried[part] += 1
        self.lost[part] += lost
