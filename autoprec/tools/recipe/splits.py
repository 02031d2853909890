"""A recipe's training and evaluation examples, kept on disk so that their size is not bound by memory."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import datasets
import numpy
import pyarrow

from autoprec.core.console import count, explained
from autoprec.errors import AutoPrecError
from autoprec.tools.data.examples import Example, as_text, read_examples
from autoprec.tools.recipe.messages import as_text_or_messages
from autoprec.tools.recipe.schema import DataSection
from autoprec.tools.recipe.tasks import TASKS
from autoprec.tools.recipe.template import Template

DEFAULT_EVAL_SHARE = 0.1
DEFAULT_EVAL_LIMIT = 500
PACKED = "example"

_HELD = ("validation", "test")


@dataclasses.dataclass(frozen=True)
class Splits:
    train: datasets.Dataset
    eval: datasets.Dataset | None
    first: int = 0
    """Where in `train` the row is that comes first in the data."""

    def apply(self, change: Callable[[datasets.Dataset, str], datasets.Dataset]) -> Splits:
        """Both splits after `change(rows, name of the split)`."""
        train = change(self.train, "training")
        return Splits(train, None if self.eval is None else change(self.eval, "evaluation"), self.first)


def load_splits(data: DataSection, task: str) -> Splits:
    """The training and evaluation examples, with a column for each role, or packed for TRL's tasks."""

    def load(part: DataSection, splits: Sequence[str]) -> datasets.Dataset:
        template, chat = Template(part, task), TASKS[task].trl_prefix is not None
        convert = as_text_or_messages if chat else as_text
        examples = read_examples(
            str(part.path),
            template.layouts(),
            splits=splits,
            subset=part.subset,
            convert=convert,
            make=template.example,
        )
        return store(map(pack, examples) if chat else examples)

    train = datasets.concatenate_datasets([load(part, [part.split or "train"]) for part in data.parts(data.path)])
    if data.eval_size == 0:
        return Splits(train, None)
    if data.eval_path is None:
        return _hold_out(train, data)
    # The section's own `split` is the one to train on.
    parts = dataclasses.replace(data, split=None).parts(data.eval_path)
    held = datasets.concatenate_datasets([load(part, [part.split] if part.split else _HELD) for part in parts])
    if not set(held.column_names) <= set(train.column_names):
        raise AutoPrecError(f"{parts[0].path} and {data.name} hold different columns. Give both the same.")
    size = len(held) if data.eval_size is None else _rows(data.eval_size, len(held))
    return Splits(train, held.select(range(min(size, len(held)))))


def pack(example: Example) -> Example:
    """The example as one cell of JSON, since chat rows differ in their keys and Arrow's rows cannot."""
    return {PACKED: json.dumps(example, default=str)}


def store(examples: Iterator[Example]) -> datasets.Dataset:
    """The examples in the `datasets` cache, under a name made from their content.

    The same rows then share one folder and what `map` has cached there: between ranks, which TRL relies on,
    and between a run and its resumption. An edited file can never be mistaken for its old self.
    """
    cache = Path(datasets.config.HF_DATASETS_CACHE, "autoprec")
    with explained(f"cannot write to {cache}", "Set HF_DATASETS_CACHE to a folder with room.", (OSError,)):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, "examples.arrow")
            stored = cache / _write(examples, draft) / draft.name
            stored.parent.mkdir(exist_ok=True)
            if not stored.exists():
                draft.replace(stored)
    return datasets.Dataset.from_file(str(stored))


def _write(examples: Iterator[Example], path: Path) -> str:
    """Write the examples a batch at a time, and return their digest."""
    digest = hashlib.blake2b(digest_size=12)
    batch = [next(examples)]
    schema = pyarrow.Table.from_pylist(batch).schema
    with pyarrow.OSFile(str(path), "wb") as file, pyarrow.ipc.new_stream(file, schema) as writer:
        while batch:
            digest.update(json.dumps(batch).encode())
            writer.write_table(pyarrow.Table.from_pylist(batch, schema=schema))
            batch = list(itertools.islice(examples, 1000))
    return digest.hexdigest()


def _hold_out(rows: datasets.Dataset, data: DataSection) -> Splits:
    if data.eval_size is None:
        size = min(_rows(DEFAULT_EVAL_SHARE, len(rows)), DEFAULT_EVAL_LIMIT)
    else:
        size = _rows(data.eval_size, len(rows))
    if size >= len(rows):
        raise AutoPrecError(
            f"{data.name} has {count(len(rows), 'row')}, and holding out {size:,} for evaluation leaves "
            "none to train on. Add rows, or lower data.eval_size (0 turns evaluation off)."
        )
    # A seed of its own, so that runs with any training.seed are measured on the same rows.
    order = numpy.random.default_rng(0).permutation(len(rows))
    return Splits(rows.select(order[size:]), rows.select(order[:size]), first=int(order[size:].argmin()))


def _rows(size: float, total: int) -> int:
    return max(1, round(size * total)) if size < 1 else int(size)
