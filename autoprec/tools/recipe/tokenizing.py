"""Examples as token ids and labels, for `sft` and the tasks that run on transformers' own trainers."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Mapping
from typing import Any

import datasets
import pyarrow.compute

from autoprec.core.console import count, explained, note
from autoprec.errors import AutoPrecError
from autoprec.tools.data.examples import Example
from autoprec.tools.recipe.rendering import render, shared_start, span_of, template_options
from autoprec.tools.recipe.schema import DataSection, Recipe
from autoprec.tools.recipe.splits import PACKED, Splits

IGNORED = -100

_OPTIONAL = ("separator", "target")

Columns = Mapping[str, list[Any]]


def tokenize(splits: Splits, recipe: Recipe, tokenizer: Any, labels: Mapping[str, int]) -> Splits:
    encoders: dict[str, Callable[..., Columns]] = {
        "seq2seq": _seq2seq,
        "causal_lm": _causal_lm,
        "classification": functools.partial(_classification, labels=labels),
    }
    return _encoded(splits, recipe, functools.partial(encoders[recipe.task], tokenizer=tokenizer, data=recipe.data))


def tokenize_sft(splits: Splits, recipe: Recipe, tokenizer: Any, args: Any, options: dict[str, Any]) -> Splits:
    """The tokens and masks that SFTTrainer would make, with no loss on a message of weight 0. It cuts and packs."""
    losses = {"completion_only": args.completion_only_loss is not False, "assistant_only": args.assistant_only_loss}
    row = functools.partial(_sft_row, tokenizer=tokenizer, options=options, **losses)
    splits_rows = args.packing and args.packing_strategy != "bfd"
    limit = recipe.data.max_length
    keeps_end = getattr(args, "truncation_mode", None) == "keep_end"
    kept = slice(None) if splits_rows else slice(-limit, None) if keeps_end else slice(limit)
    with explained(f"cannot prepare the rows of {recipe.data.name}", kinds=(ValueError,)):
        return _encoded(splits, recipe, functools.partial(_sft, encode=row, kept=kept))


def _encoded(splits: Splits, recipe: Recipe, encode: Callable[[Columns], Columns]) -> Splits:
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
    """Say how many rows were dropped because nothing to learn lies within `data.max_length`."""
    limit = f"data.max_length={data.max_length}"
    if not after:
        raise AutoPrecError(f"no {name} row fits in {limit} tokens with anything left to learn. Raise it.")
    if after < before:
        note(f"dropped {before - after:,} of {count(before, f'{name} row')}: nothing to learn within {limit} tokens")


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
    # In a list of datasets, only some may have these.
    separators, targets = ([cell or "" for cell in batch.get(key, [""] * len(batch["input"]))] for key in _OPTIONAL)
    starts = tokenizer(list(map(operator.add, batch["input"], separators)), verbose=False)["input_ids"]
    ends = tokenizer(targets, add_special_tokens=False, verbose=False)["input_ids"]
    end_token = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    rows: dict[str, list[Any]] = {"input_ids": [], "attention_mask": [], "labels": [], "cut": []}
    for index, start in enumerate(starts):
        # Some tokenizers close every text with the end token, which belongs after the target.
        start = start[:-1] if start[-1:] == end_token else start
        whole = start + ends[index] + end_token
        ids, masked = whole[: data.max_length], len(start) if targets[index] else 0
        if len(ids) > max(masked, 1):
            rows["input_ids"].append(ids)
            rows["attention_mask"].append([1] * len(ids))
            rows["labels"].append([IGNORED] * masked + ids[masked:])
            rows["cut"].append(len(whole) > len(ids))
    return rows


def _sft(batch: Columns, encode: Callable[[Example], tuple[list[int], list[int]]], kept: slice) -> Columns:
    rows = [encode(json.loads(text)) for text in batch[PACKED]]
    rows = [(ids, learnt) for ids, learnt in rows if any(learnt[kept])]
    cut = [len(ids[kept]) < len(ids) for ids, _ in rows]
    # Every TRL takes the labels from this column. Earlier ones lose a column of labels when they pack.
    return {"input_ids": [ids for ids, _ in rows], "assistant_masks": [learnt for _, learnt in rows], "cut": cut}


def _sft_row(
    row: Example, tokenizer: Any, options: dict[str, Any], completion_only: bool, assistant_only: bool
) -> tuple[list[int], list[int]]:
    prompt, end = row.get("prompt"), tokenizer.eos_token or ""
    whole = prompt + row["completion"] if prompt else row.get("messages") or row["text"]
    options = {**options, **template_options(row)}

    def encode(value: Any, **more: Any) -> Any:
        if isinstance(value, str):
            return tokenizer(value, verbose=False, **more)
        return tokenizer.apply_chat_template(value, return_dict=True, **options, **more)

    def tokens_in(start: Any) -> int:
        # Tokens can merge across the boundary, so the count is of those that the whole row has too.
        return shared_start(start["input_ids"], ids)

    chat = isinstance(whole, list)
    found = (
        encode(whole, return_assistant_tokens_mask=assistant_only) if chat else encode(whole.removesuffix(end) + end)
    )
    ids = found["input_ids"]
    learnt = list(found.get("assistant_masks") or [1] * len(ids))
    if prompt and completion_only:
        count = tokens_in(encode(prompt, add_generation_prompt=True) if chat else encode(prompt))
        learnt[:count] = [0] * count
    for index in [index for index, message in enumerate(whole) if message.get("weight") == 0] if chat else ():
        text, span = render(tokenizer, whole, **options), span_of(tokenizer, whole, index, **options)
        first, last = (tokens_in(encode(text[:place], add_special_tokens=False)) for place in span)
        learnt[first:last] = [0] * (last - first)
    return ids, learnt
