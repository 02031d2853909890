"""Examples as token ids, for the tasks that run on transformers' own trainers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import datasets
import pyarrow.compute

from autoprec.core.console import count, note
from autoprec.errors import AutoPrecError
from autoprec.tools.recipe.schema import DataSection, Recipe
from autoprec.tools.recipe.splits import Splits

IGNORED = -100

Columns = Mapping[str, list[Any]]


def tokenize(splits: Splits, recipe: Recipe, tokenizer: Any, labels: Mapping[str, int]) -> Splits:
    encoders: dict[str, Callable[..., Columns]] = {
        "seq2seq": _seq2seq,
        "causal_lm": _causal_lm,
        "classification": functools.partial(_classification, labels=labels),
    }
    encode = functools.partial(encoders[recipe.task], tokenizer=tokenizer, data=recipe.data)

    def convert(rows: datasets.Dataset, name: str) -> datasets.Dataset:
        tokens = rows.map(encode, batched=True, remove_columns=rows.column_names, desc=f"Tokenizing {name} rows")
        report_dropped(len(rows), len(tokens), name, recipe.data)
        if cut := pyarrow.compute.sum(tokens.data["cut"]).as_py():
            limits = f"data.max_length={recipe.data.max_length}"
            if recipe.task == "seq2seq":
                limits += f" or data.max_target_length={recipe.data.max_target_length}"
            note(f"{cut:,} of {count(len(tokens), f'{name} row')} cut short at {limits} tokens")
        return tokens.remove_columns("cut")

    return splits.apply(convert)


def report_dropped(before: int, after: int, name: str, data: DataSection) -> None:
    """Say how many rows were dropped because their prompt alone fills `data.max_length`."""
    limit = f"data.max_length={data.max_length}"
    if not after:
        raise AutoPrecError(f"no {name} row fits in {limit} tokens with anything left to learn. Raise it.")
    if after < before:
        note(f"dropped {before - after:,} of {count(before, f'{name} row')}: they do not fit in {limit} tokens")


def _truncated(tokenizer: Any, limit: int, **texts: list[str]) -> tuple[dict[str, list[Any]], list[bool]]:
    """The tokenizer's own truncation, which keeps the closing special tokens, and which rows it cut."""
    lengths = [len(ids) for ids in tokenizer(**texts, verbose=False)["input_ids"]]
    return dict(tokenizer(**texts, truncation=True, max_length=limit)), [length > limit for length in lengths]


def _seq2seq(batch: Columns, tokenizer: Any, data: DataSection) -> Columns:
    inputs, inputs_cut = _truncated(tokenizer, data.max_length, text=batch["input"])
    targets, targets_cut = _truncated(tokenizer, data.max_target_length, text_target=batch["target"])
    inputs.pop("token_type_ids", None)
    cut = [one or other for one, other in zip(inputs_cut, targets_cut, strict=True)]
    return {**inputs, "labels": targets["input_ids"], "cut": cut}


def _classification(batch: Columns, tokenizer: Any, data: DataSection, labels: Mapping[str, int]) -> Columns:
    inputs, cut = _truncated(tokenizer, data.max_length, text=batch["input"])
    return {**inputs, "labels": [labels[label.strip()] for label in batch["target"]], "cut": cut}


def _causal_lm(batch: Columns, tokenizer: Any, data: DataSection) -> Columns:
    """Each row as one sequence. Where a row has a target, only the target's tokens count in the loss."""
    separator = batch["separator"][0] if "separator" in batch else ""
    starts = tokenizer([text + separator for text in batch["input"]], verbose=False)["input_ids"]
    paired = "target" in batch
    ends = tokenizer(batch["target"], add_special_tokens=False, verbose=False)["input_ids"] if paired else None
    end_token = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    rows: dict[str, list[Any]] = {"input_ids": [], "attention_mask": [], "labels": [], "cut": []}
    for index, start in enumerate(starts):
        # Some tokenizers close every text with the end token, which belongs after the target.
        start = start[:-1] if start[-1:] == end_token else start
        whole = start + (ends[index] if ends else []) + end_token
        ids, masked = whole[: data.max_length], len(start) if paired else 0
        if len(ids) > max(masked, 1):
            rows["input_ids"].append(ids)
            rows["attention_mask"].append([1] * len(ids))
            rows["labels"].append([IGNORED] * masked + ids[masked:])
            rows["cut"].append(len(whole) > len(ids))
    return rows
