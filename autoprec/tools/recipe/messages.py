"""Cells that hold chat messages or other JSON, in the form that chat templates take. No key is dropped."""

from __future__ import annotations

import json
import unicodedata
from typing import Any

from autoprec.core.files import Untyped
from autoprec.tools.data.columns import normalized
from autoprec.tools.data.examples import as_text
from autoprec.tools.data.limits import MAX_ROW_VALUES, json_values

Message = dict[str, Any]
Messages = list[Message]

CHAT_COLUMNS = ("messages", "conversations")

# ShareGPT's names.
_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_MEDIA = ("image", "audio", "video", "file")
_WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


def as_data(cell: Any, column: str) -> Any:
    """The cell with JSON's own types. The reader keeps numbers as they were typed, for where they are text."""
    if isinstance(cell, dict):
        return {key: as_data(item, column) for key, item in cell.items()}
    if isinstance(cell, list):
        return [as_data(item, column) for item in cell]
    if isinstance(cell, Untyped):
        return json.loads(cell)
    return cell if isinstance(cell, int | float | None) else as_text(cell, column) or cell


def as_json(cell: Any, column: str) -> Any:
    """A list or an object, which a table's cell holds as JSON text."""
    if not isinstance(cell, list | dict):
        if (text := as_text(cell, column)) is None:
            return None
        if json_values(text) > MAX_ROW_VALUES:
            raise ValueError(f"{column!r} is larger than the limit of {MAX_ROW_VALUES:,} values.")
        try:
            cell = json.loads(text)
        except ValueError as error:
            raise ValueError(f"{column!r} is not valid JSON: {error}.") from None
    return as_data(cell, column) or None


def as_text_or_messages(cell: Any, column: str) -> str | Messages | None:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = _messages_in(cell, column)
    # ShareGPT's preference sets give each reply as one message.
    cell = [cell] if _is_chat([cell]) else cell
    if not _is_chat(cell):
        return as_text(cell, column)
    messages = [as_data(_message(turn, column), column) for turn in cell]
    # Exports often hold a system turn with nothing in it.
    messages = [turn for turn in messages if not _is_empty(turn) or turn["role"] != "system"]
    return messages if messages and not any(map(_is_empty, messages)) else None


def calls_of(message: Message) -> list[str]:
    """The keys that hold something other than words, such as `tool_calls`."""
    return [key for key, value in message.items() if key != "content" and isinstance(value, list | dict) and value]


def _is_empty(message: Message) -> bool:
    return not message["content"] and not calls_of(message) and message["role"] != "tool"


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in cell)


def _messages_in(text: str, column: str) -> Any:
    """The messages that a table's cell holds as JSON. In other columns than the usual ones, it may be just text."""
    expected = normalized(column) in CHAT_COLUMNS
    try:
        value = as_json(text, column)
    except (ValueError, RecursionError):
        if expected:
            raise
        return text
    return value if expected or _is_chat(value) else text


def _message(turn: Message, column: str) -> Message:
    given = {key: value for key, value in turn.items() if value is not None}
    message = {key if _KEYS.get(key) in given else _KEYS.get(key, key): value for key, value in given.items()}
    role = unicodedata.normalize("NFKC", as_text(message.get("role"), column) or "").strip().rstrip(".:").lower()
    if not role:
        raise ValueError(f"a message of {column!r} has no role.")
    message |= {"role": _ROLES.get(role, role), "content": _content(message.get("content"), column)}
    if role == "function_call":
        calls = as_json(message["content"], role)
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        message |= {"role": "assistant", "content": "", "tool_calls": calls}
    if "weight" in message:
        if (weight := str(message["weight"]).strip().lower()) not in _WEIGHTS:
            raise ValueError(
                f"a message of {column!r} has the weight {weight[:40]}. Use 1, or 0 to take no loss on it."
            )
        message["weight"] = _WEIGHTS[weight]
    return message


def _content(content: Any, column: str) -> Any:
    if not isinstance(content, list | dict):
        return as_text(content, column) or ""
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in content]
    if any(medium in kind for kind in kinds for medium in _MEDIA):
        raise ValueError(f"a message of {column!r} holds an image or another file, and recipes train on text alone.")
    # The templates of text models print such a list as Python does, or leave it out.
    return "".join(str(part.get("text") or "") for part in content) if set(kinds) == {"text"} else content
