"""A second check, on far more tokens than the held-out text has.

Some models all but jump where a value crosses zero, or where a router is near a tie. Rounding then ruins one
position in a thousand and leaves the rest exact, so a few rows of text pass or fail by luck.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from autoprec.tools.inspection.batches import Keywords
from autoprec.tools.inspection.inference import TOLERANCE, Answers, answers

RARE = 1e-3
"""Up to this share of positions may be off. They are reported, and stop an export only if they are not finite."""

KEPT_COLUMNS = 128

_TOKENS = 2**16
# Tokens times weights, which holds a large model's check to about 20 seconds on one core.
_WORK = 10**11
# Fewer positions would add only noise to what the held-out text has shown.
_FEWEST = 200
_LOGITS_PER_BATCH = 2**20
_TOKEN_KEYS = ("input_ids", "decoder_input_ids")


@dataclasses.dataclass(frozen=True)
class Stress:
    """How the fp16 model's logits compare with fp32's."""

    positions: int
    off: int
    """The positions that are beyond the tolerance by themselves."""
    error: float

    @property
    def failed(self) -> bool:
        return self.error > TOLERANCE and self.off > RARE * self.positions


class StressTest:
    """Made from the fp32 model, whose answers it keeps. It applies to models that turn text alone into logits."""

    def __init__(self, model: Any, batches: Sequence[Keywords]) -> None:
        is_text = all("input_ids" in batch and batch.keys() <= {*_TOKEN_KEYS, "attention_mask"} for batch in batches)
        tokens = min(_TOKENS, _WORK // model.num_parameters())
        vocabulary = getattr(model.config.get_text_config(), "vocab_size", _LOGITS_PER_BATCH)
        applies = is_text and tokens >= _FEWEST
        self._batches = _shuffled(batches, tokens, _LOGITS_PER_BATCH // vocabulary) if applies else []
        self._exact = answers(model, self._batches, columns=KEPT_COLUMNS)

    def run(self, half: Any) -> Stress | None:
        if self._exact.top is None or len(self._exact.top) < _FEWEST or not self._exact.finite:
            return None
        return compare([(answers(half, self._batches, torch.float16, KEPT_COLUMNS), self._exact)])


def compare(pairs: Sequence[tuple[Answers, Answers]]) -> Stress:
    """Each pair has the answers in fp16 and in fp32. A model's first output stands for the others."""
    errors = torch.cat([found.position_errors(exact, next(iter(exact.values))) for found, exact in pairs])
    error = float(errors.square().mean().sqrt()) if all(found.finite for found, _ in pairs) else math.inf
    return Stress(len(errors), int((~(errors <= TOLERANCE)).sum()), error)


def _shuffled(batches: Sequence[Keywords], tokens: int, tokens_per_batch: int) -> list[Keywords]:
    """Copies of the batches, with up to this many tokens in all, drawn at random from those that they hold."""
    generator, made = torch.Generator().manual_seed(0), list[Keywords]()
    pool = torch.cat([batch["input_ids"][_inner(batch, "input_ids")] for batch in batches])
    for batch in itertools.cycle(batches if len(pool) else ()):
        size = batch["input_ids"].numel()
        copies = min(max(tokens_per_batch // size, 1), tokens // size)
        if not copies:
            break
        tokens -= copies * size
        made.append({key: tensor.repeat(copies, 1) for key, tensor in batch.items()})
        for key in (key for key in _TOKEN_KEYS if key in batch):
            inner = _inner(made[-1], key)
            made[-1][key][inner] = pool[torch.randint(len(pool), (int(inner.sum()),), generator=generator)]
    return made


def _inner(batch: Keywords, key: str) -> torch.Tensor:
    """All but padding, and each row's first and last token, which are often special ones that the model needs."""
    mask = batch.get("attention_mask") if key == "input_ids" else None
    real = torch.ones_like(batch[key]) if mask is None else mask
    places = real.cumsum(-1)
    return real.bool() & (places > 1) & (places < places[:, -1:])
