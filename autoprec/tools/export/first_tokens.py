"""Tries the vocabulary's tokens as a text's first, for as long as the time allows.

The first token can attend only to itself, and many models give it values far above any others. Which token it is
decides how far, and a few rows of text try only a few.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autoprec.core.console import note
from autoprec.tools.export.stress import KEPT_COLUMNS, Stress, compare
from autoprec.tools.inspection.batches import Keywords
from autoprec.tools.inspection.inference import Answers, answers, measure_ranges

Frame = tuple[Sequence[int], Sequence[int]]
"""The tokens that a tokenizer puts before and after a text."""

_ROWS = 256
# Tokens times weights, and logits, in one batch. They keep it to a few seconds and a few hundred megabytes.
_WORK, _LOGITS = 10**11, 2**24
_WORST_BATCHES = 8
_ODD_SHARE = 0.01


@dataclasses.dataclass(frozen=True)
class Coverage:
    """How many tokens were tried in the original and in the export, and how fp16 fared on them."""

    tried: int
    vocabulary: int
    stress: Stress | None


class FirstTokens:
    """Made from the fp32 model, in half of the time. `worst` has the batches in which some module's values peaked."""

    def __init__(self, model: Any, like: Keywords, frame: Frame, seconds: float) -> None:
        self._seconds = seconds / 2
        self._groups: list[tuple[list[Keywords], Answers]] = []
        order = _order(model.get_input_embeddings().weight.detach())
        self._vocabulary, peaks = len(order), dict[str, tuple[float, list[Keywords]]]()
        rows = max(1, min(_ROWS, _WORK // model.num_parameters(), _LOGITS // len(order)))
        # Some models count their end tokens, and refuse a batch whose rows differ in that.
        own = torch.isin(order, torch.tensor([*frame[0], *frame[1]], dtype=torch.long))
        note(f"trying tokens in first place, for up to {seconds:g} seconds in all")
        for tokens in _within(self._seconds, [*order[~own].split(rows), *order[own].view(-1, 1)]):
            batches = _batches(tokens, frame, like)
            # What a model refuses, as one that needs an image does, counts as not tried.
            with contextlib.suppress(RuntimeError, ValueError, IndexError, TypeError, AttributeError):
                ranges, exact = measure_ranges(model, batches), answers(model, batches, columns=KEPT_COLUMNS)
                if exact.finite:
                    self._groups.append((batches, exact))
                    peaks |= {name: (peak, batches) for name, peak in ranges.peaks.items() if peak > _of(peaks, name)}
        highest = {id(batches): batches for _, batches in sorted(peaks.values(), key=lambda found: -found[0])}
        self.worst = [batch for batches in list(highest.values())[:_WORST_BATCHES] for batch in batches]
        # If fp16 is slower and does not get through all, these must be among those that it does.
        self._groups.sort(key=lambda group: id(group[0]) not in highest)

    def run(self, half: Any) -> Coverage:
        groups = _within(self._seconds, self._groups)
        found = [(answers(half, batches, torch.float16, KEPT_COLUMNS), exact) for batches, exact in groups]
        tried = sum(len(batches[0]["input_ids"]) for batches, _ in self._groups[: len(found)])
        return Coverage(tried, self._vocabulary, compare(found) if found else None)


def _of(peaks: dict[str, tuple[float, list[Keywords]]], name: str) -> float:
    return peaks[name][0] if name in peaks else 0.0


def _within(seconds: float, items: Sequence[Any]) -> Iterator[Any]:
    end = time.monotonic() + seconds
    return (item for item in items if time.monotonic() < end)


def _order(embeddings: torch.Tensor) -> torch.Tensor:
    """The tokens with the most unusual embeddings, and then the others by number, which puts common ones early."""
    sizes = embeddings.norm(dim=1).clamp_min(1e-30).log()
    is_odd = torch.zeros(len(sizes), dtype=torch.bool)
    is_odd[(sizes - sizes.median()).abs().topk(int(_ODD_SHARE * len(sizes))).indices] = True
    return (~is_odd).int().argsort(stable=True)


def _batches(tokens: torch.Tensor, frame: Frame, like: Keywords) -> list[Keywords]:
    """Each token as a whole text, and with no start token too. A decoder gets it after its own start token."""
    batches = []
    for before in dict.fromkeys([tuple(frame[0]), ()]):
        ids = torch.tensor([[*before, token, *frame[1]] for token in tokens.tolist()])
        batches.append({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        if "decoder_input_ids" in like:
            start = like["decoder_input_ids"][0, 0].expand_as(tokens)
            batches[-1]["decoder_input_ids"] = torch.stack([start, tokens], dim=1)
    return batches
