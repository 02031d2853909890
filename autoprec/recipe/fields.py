"""Fitting a recipe's values to the fields of a dataclass, such as TrainingArguments."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import BooleanNode, ValidationError

from autoprec.errors import AutoPrecError, did_you_mean

# YAML 1.1 reads 1e-4 as text, because it has no dot.
_EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")
_NAMES = re.compile(r"[\w.]+(\s*,\s*[\w.]+)*")
_WORDS = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "text"}


def check_key(key: object, known: Collection[str], section: str = "") -> None:
    if key not in known:
        prefix = f"{section}." if section else ""
        hint = did_you_mean(str(key).lower(), known)
        listing = f" The keys are {', '.join(known)}." if len(known) < 20 else ""
        raise AutoPrecError(f"unknown recipe key '{prefix}{key}'.{hint}{listing}")


def fit_fields(values: Mapping[str, Any], owner: type, section: str) -> dict[str, Any]:
    """`values` with each key checked against `owner`'s fields and each value of its field's type."""
    annotations = {field.name: field.type for field in dataclasses.fields(owner) if field.init}
    for key in values:
        check_key(key, annotations, section)
    return {key: _fit(value, annotations[key], f"{section}.{key}") for key, value in values.items()}


def _fit(value: Any, annotation: Any, key: str) -> Any:
    kinds = _outer_types(annotation)
    if isinstance(value, dict | list):
        if kinds <= {*_WORDS, "none"}:
            raise _wrong(key, value, kinds)
        return _with_numbers(value)
    word = str(value).strip().lower()
    if value is None or (word == "none" and "none" in kinds and "str" not in kinds):
        if "none" not in kinds:
            raise _wrong(key, value, kinds)
        return None
    if "bool" in kinds and (isinstance(value, bool) or word in ("0", "1") or word.isalpha()):
        with contextlib.suppress(ValidationError):
            return BooleanNode().validate_and_convert(word)
    if kinds & {"int", "float"}:
        with contextlib.suppress(ValueError):
            number = float(word)
            if "int" in kinds and number.is_integer():
                return int(word) if word.isdigit() else int(number)
            if "float" in kinds and math.isfinite(number):
                return number
    # PEFT takes one string for a pattern of whole names, which `q_proj,v_proj` is never meant as.
    if "list" in kinds and key.startswith("peft.") and _NAMES.fullmatch(str(value)):
        return [int(name) if name.isdigit() else name for name in re.split(r"\s*,\s*", str(value))]
    if kinds & {"str", "literal"}:
        # YAML reads the `no` of `save_strategy: no` as False.
        return "no" if value is False else str(value)
    if "list" in kinds:
        return [value]
    if kinds <= {*_WORDS, "none"}:
        raise _wrong(key, value, kinds)
    return value


def _outer_types(annotation: Any) -> set[str]:
    """{'list', 'str', 'none'} for `list[int] | str | None`.

    It reads the annotation as text, because upstream's name classes that exist only for type checkers.
    """
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    text = re.sub(r"(?i)\b(list|dict|tuple|literal)\[[^\[\]]*(\[[^\]]*\][^\[\]]*)*\]", r"\1", text)
    names = {name.rpartition(".")[2].lower() for name in re.findall(r"[\w.]+", text)}
    return {"none" if name in ("nonetype", "optional") else name for name in names} - {"union"}


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def _wrong(key: str, value: Any, kinds: set[str]) -> AutoPrecError:
    wanted = " or ".join(words for kind, words in _WORDS.items() if kind in kinds) or "a value"
    return AutoPrecError(f"{key} is {'empty' if value is None else repr(value)}; it takes {wanted}.")
