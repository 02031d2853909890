"""Fitting a recipe's values to the fields of a dataclass, such as TrainingArguments."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

from autoprec.core.files import Untyped, as_typed
from autoprec.errors import AutoPrecError, did_you_mean

_NUMBER = re.compile(r"[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d+)([eE][-+]?\d+)?|0x[\da-fA-F]+")
# People quote such numbers, because other YAML readers take 1e-4 for text anyway.
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")
_NAMES = re.compile(r"[\w.]+(\s*,\s*[\w.]+)*")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SWITCHES = {**_TRUTHS, "y": True, "1": True, "n": False, "0": False}
_WORDS = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "text"}


def check_key(key: object, known: Collection[str], section: str = "", remark: str = "") -> None:
    if key not in known:
        prefix = f"{section}." if section else ""
        hint = did_you_mean(str(key).lower(), known)
        listing = f" The keys are {', '.join(known)}." if len(known) < 20 else ""
        raise AutoPrecError(f"unknown recipe key '{prefix}{key}'.{hint}{listing}{remark}")


def fit_fields(values: Mapping[str, Any], owner: type, section: str) -> dict[str, Any]:
    """`values` with each key checked against `owner`'s fields and each value of its field's type."""
    annotations = {field.name: field.type for field in dataclasses.fields(owner) if field.init}
    library = sys.modules[owner.__module__.partition(".")[0]]
    remark = f" {library.__name__} {library.__version__} has no such setting." * (library.__name__ != "autoprec")
    for key in values:
        check_key(key, annotations, section, remark)
    return {key: _fit(value, annotations[key], f"{section}.{key}".lstrip(".")) for key, value in values.items()}


def guess(value: Any) -> Any:
    """A value whose key has no type to go by: unquoted numbers and truth values are that, and the rest is text."""
    if isinstance(value, dict):
        return {str(key) if isinstance(key, str) else key: guess(item) for key, item in value.items()}
    if isinstance(value, list):
        return [guess(item) for item in value]
    if not isinstance(value, str):
        return value
    if isinstance(value, Untyped) or _EXPONENT.fullmatch(value):
        number = _number(value)
        return _TRUTHS.get(value.lower(), str(value)) if number is None else number
    return value


def _number(text: str) -> int | float | None:
    """The number that `text` spells. Leading zeros do not make it octal."""
    if text.lower().lstrip("+-") == ".inf":
        return float(text.replace(".", ""))
    if _NUMBER.fullmatch(text):
        with contextlib.suppress(ValueError):
            return int(text, 16 if text.startswith("0x") else 10)
        with contextlib.suppress(ValueError):
            return float(text)
    return None


def _fit(value: Any, annotation: Any, key: str) -> Any:
    kinds = _outer_types(annotation)
    if isinstance(value, dict | list):
        if kinds <= {*_WORDS, "none"}:
            raise _wrong(key, value, kinds)
        return _items(value, annotation) if isinstance(value, list) else guess(value)
    text = as_typed(value)
    word = text.strip().lower()
    if value is None or (word == "none" and "none" in kinds and "str" not in kinds):
        if "none" not in kinds:
            raise _wrong(key, value, kinds)
        return None
    if "bool" in kinds and word in _SWITCHES:
        return _SWITCHES[word]
    number = _number(word)
    if number is not None and abs(number) < 1e308:
        if "int" in kinds and number == int(number):
            return int(number)
        if "float" in kinds:
            return float(number)
    # PEFT takes one string for a pattern of whole names, which `q_proj,v_proj` is never meant as.
    if "list" in kinds and key.startswith("peft.") and _NAMES.fullmatch(text):
        return _items([Untyped(name.strip()) for name in text.split(",")], annotation)
    if kinds & {"str", "literal"}:
        # A YAML library that rewrites a recipe turns `save_strategy: no` into `false`.
        return "no" if key.endswith("_strategy") and _TRUTHS.get(word) is False else text
    if "list" in kinds:
        return _items([value], annotation)
    if kinds <= {*_WORDS, "none"}:
        raise _wrong(key, value, kinds)
    return guess(value)


def _items(items: list[Any], annotation: Any) -> list[Any]:
    holds_text = re.findall(r"(?i)\blist\[(\w+)", str(annotation)) == ["str"]
    return [as_typed(item) if holds_text and isinstance(item, str | int | float) else guess(item) for item in items]


def _outer_types(annotation: Any) -> set[str]:
    """{'list', 'str', 'none'} for `list[int] | str | None`.

    It reads the annotation as text, because upstream's name classes that exist only for type checkers.
    """
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    text = re.sub(r"(?i)\b(list|dict|tuple|literal)\[[^\[\]]*(\[[^\]]*\][^\[\]]*)*\]", r"\1", text)
    names = {name.rpartition(".")[2].lower() for name in re.findall(r"[\w.]+", text)}
    return {"none" if name in ("nonetype", "optional") else name for name in names} - {"union"}


def _wrong(key: str, value: Any, kinds: set[str]) -> AutoPrecError:
    wanted = " or ".join(words for kind, words in _WORDS.items() if kind in kinds) or "a value"
    return AutoPrecError(f"{key} is {'empty' if value is None else repr(value)[:200]}; it takes {wanted}.")
