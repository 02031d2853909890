"""`autoprec export` from a model's name to its folder: the inputs, the files beside the weights, and the summary."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from autoprec.core.console import count, explained
from autoprec.core.figures import number, percent
from autoprec.tools.export.exporter import Outcome, export_model
from autoprec.tools.export.first_tokens import Coverage, Frame
from autoprec.tools.export.folder import check_folder, draft_of
from autoprec.tools.export.folding import HEADROOM, listed
from autoprec.tools.export.text import EXTREMES, HELD_OUT
from autoprec.tools.inspection.batches import Keywords
from autoprec.tools.inspection.inference import TOLERANCE
from autoprec.tools.inspection.kinds import PROCESSOR_FILES, TOKENIZER_FILES, Inputs, find_inputs
from autoprec.tools.inspection.loading import check_memory, count_weights, load_unpacked, merged
from autoprec.tools.inspection.sample import Row, UserData, rows_of
from autoprec.tools.inspection.source import Source, find_source
from autoprec.tools.inspection.text import BUILT_IN
from autoprec.tools.recipe.chat_template import stop_at_end_token

_MAX_TOKENS = 256
_HOLD_OUT_EVERY = 4
_BYTES_PER_WEIGHT = 6


def run_export(name: str, out: Path, data: UserData | None, overwrite: bool, seconds: float) -> str:
    """Export the model, and return the summary."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    source = find_source(name)
    check_folder(out, overwrite, [source.base.name, source.adapter or ""])
    inputs = find_inputs(source, _MAX_TOKENS)
    model_class = source.saved_class or str(inputs.kind.auto_class)
    needed = _BYTES_PER_WEIGHT * count_weights(source, model_class)[0]
    check_memory(source, needed, "its fp32 weights", "Use a larger machine, or call autoprec.protect(model).")

    seen, unseen = _rows(inputs, data)
    batches = inputs.for_checks(seen)
    if inputs.kind.media is None:
        batches.append(_scrambled(max(batches, key=lambda batch: batch["input_ids"].shape[1]), inputs))
    share_padding(inputs)
    held_out = inputs.for_checks(unseen)
    with draft_of(out) as draft, explained(f"cannot export {name}"):
        save_preprocessing(inputs, draft)
        load = functools.partial(load_unpacked, source, model_class)
        frame = _frame(inputs.feeder.tokenizer) if "input_ids" in held_out[0] else None
        merge = (lambda model: with_end_token(merged(model), draft)) if source.adapter else merged
        outcome = export_model(load, batches, held_out, draft, merge, frame, seconds)
        # Minutes have passed, and something else may have written there.
        check_folder(out, overwrite, [])
    return _summary(source, out, outcome, len(unseen))


def _rows(inputs: Inputs, data: UserData | None) -> tuple[list[Row], list[Row]]:
    """Those for the ranges, and those for the check. A user's rows come on top of the built-in ones."""
    kind = inputs.kind
    seen = rows_of([*BUILT_IN, *(() if kind.media else EXTREMES)])
    unseen = rows_of(HELD_OUT, first_seed=len(seen))
    for index, row in enumerate(data.rows(kind.media, kind.reads_text, BUILT_IN) if data else (), start=1):
        (seen if index % _HOLD_OUT_EVERY else unseen).append(row)
    return seen, unseen


def _scrambled(batch: Keywords, inputs: Inputs) -> Keywords:
    """The batch with random tokens for its ordinary ones. Text alone tries only a corner of the vocabulary."""
    tokenizer, generator = inputs.feeder.tokenizer, torch.Generator().manual_seed(0)
    special = torch.tensor([*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder])
    size = min(len(tokenizer), getattr(inputs.source.config.get_text_config(), "vocab_size", len(tokenizer)))
    scrambled = dict(batch)
    for key in sorted(batch.keys() & {"input_ids", "decoder_input_ids"}):
        drawn = torch.randint(size, batch[key].shape, generator=generator)
        scrambled[key] = torch.where(torch.isin(batch[key], special) | torch.isin(drawn, special), batch[key], drawn)
    return scrambled


def _frame(tokenizer: Any) -> Frame:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    text = [place for place, added in enumerate(encoded["special_tokens_mask"]) if not added] or [0]
    return encoded["input_ids"][: text[0]], encoded["input_ids"][text[-1] + 1 :]


def share_padding(inputs: Inputs) -> None:
    """A decoder that classifies finds each row's last token by the padding, which an adapter's base may not know."""
    text, tokenizer = inputs.source.config.get_text_config(), inputs.feeder.tokenizer
    if "SequenceClassification" in str(inputs.source.saved_class) and tokenizer and text.pad_token_id is None:
        text.pad_token_id = tokenizer.pad_token_id


def save_preprocessing(inputs: Inputs, folder: Path) -> None:
    """Loaded afresh, since those that make the batches have had their settings changed."""
    source, feeder = inputs.source, inputs.feeder
    holders = [
        (feeder.processor, source.holder_of(*PROCESSOR_FILES)),
        (feeder.tokenizer, source.holder_of(*TOKENIZER_FILES)),
    ]
    for used, holder in holders:
        if used is not None:
            type(used).from_pretrained(holder.name, revision=holder.revision or "main").save_pretrained(folder)


def with_end_token(model: Any, folder: Path) -> Any:
    """An adapter is saved without generation settings, and the chat template in `folder` may end replies otherwise."""
    if (folder / "chat_template.jinja").exists():
        stop_at_end_token(model, transformers.AutoTokenizer.from_pretrained(folder))
    return model


def _summary(source: Source, out: Path, outcome: Outcome, rows: int) -> str:
    folding, after = outcome.folding, outcome.after
    before = folding.before
    peak = f"largest activation is {number(before.peak)}, in {listed([before.module])}, and fp16 ends at 65,504"
    if folding.weights:
        state = "overflows in fp16" if before.overflowing else "comes close to fp16's limit"
        scaled = " and ".join([count(len(folding.weights), "weight"), *folding.settings])
        lines = [f"{source.name} {state}: its {peak}.", f"Folded powers of two into {scaled}."]
    else:
        lines = [f"{source.name} is already safe in fp16, so nothing was folded: its {peak}."]
    tops = "" if outcome.same_top is None else f", with {outcome.same_top:.1%} of the same top predictions"
    lines += [
        f"Reloaded from disk, against the original in fp32, on {count(rows, 'row')} not used for the ranges:",
        f"  error in fp32   {_fine(outcome.fp32_error)}",
        f"  error in fp16   {_fine(outcome.fp16_error)}{tops}",
        f"  headroom        {after.headroom:,.1f}x: the largest activation is {number(after.peak)}",
    ]
    if after.headroom < HEADROOM / 2:
        lines.append("That is little room, so other inputs may overflow. autoprec.protect(model) catches those.")
    if stress := outcome.stress:
        lines.append(f"On {count(stress.positions, 'position')} of shuffled tokens, fp16 is {stress.error:.2%} off.")
        if stress.error > TOLERANCE:
            lines.append(f"That comes from {stress.off:,} of them, where rounding alone changes the model's answer.")
    if outcome.first:
        lines += _coverage(outcome.first)
    merged_note = ", with the adapter merged" if source.adapter else ""
    return "\n".join([*lines, f"Wrote {out}{merged_note}. Load it with dtype=torch.float16; it needs no autoprec."])


def _coverage(first: Coverage) -> list[str]:
    # Rounded down, so that 100% means all.
    share = f"{1000 * first.tried // first.vocabulary / 10:g}%"
    tried = f"As a text's first, {first.tried:,} of {count(first.vocabulary, 'token')} ({share}) were tried"
    lines = [f"{tried}, and fp16 is {first.stress.error:.2%} off." if first.stress else f"{tried}."]
    if first.stress and first.stress.off:
        lines.append(f"At {count(first.stress.off, 'position')} of those, it is over {percent(TOLERANCE)} off.")
    if first.tried < first.vocabulary:
        lines.append("The others may overflow there. A higher --seconds tries more of them.")
    return lines


def _fine(error: float) -> str:
    return f"{error:.2%}" if error >= 1e-4 else "under 0.01%"
