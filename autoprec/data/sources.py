"""Rows from a file, a `datasets` folder or the Hub, each with its place for messages."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autoprec.console import explained
from autoprec.data.columns import Layout
from autoprec.data.encoding import detect_encoding, open_text
from autoprec.data.json_rows import json_rows
from autoprec.data.tables import table_rows
from autoprec.errors import AutoPrecError, did_you_mean

Rows = Iterator[tuple[str, dict[str, Any]]]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def is_hub_name(name: str) -> bool:
    """Whether a name that is not on disk could be a Hub repository, rather than a mistyped file."""
    return bool(_HUB_NAME.fullmatch(name)) and _suffix(Path(name)) not in (*_READERS, *_SPREADSHEETS)


def source_rows(source: str, layouts: Sequence[Layout], splits: Sequence[str], subset: str | None) -> Rows:
    """The rows of `source`. Of a dataset with splits, the first of `splits` that it has, or its only one."""
    path = Path(source).expanduser()
    with explained(f"cannot read {source}", kinds=(OSError, EOFError, UnicodeError, zlib.error)):
        if path.is_file():
            yield from _file_rows(path, layouts)
        elif path.is_dir() or is_hub_name(source):
            yield from _dataset_rows(_choose_split(_load_dataset(source, path, subset), source, splits))
        elif path.exists():
            raise AutoPrecError(f"{source} is a pipe or a device, and data is read twice. Save it to a file.")
        else:
            nearby = [file.name for file in path.parent.glob("*") if _suffix(file) in _READERS]
            raise AutoPrecError(f"the data file {source} does not exist.{did_you_mean(path.name, nearby)}")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file_rows(path: Path, layouts: Sequence[Layout]) -> Rows:
    if _suffix(path) in _SPREADSHEETS:
        raise AutoPrecError(f"{path} is a spreadsheet. Save the sheet as CSV and pass that file.")
    if _suffix(path) not in _READERS:
        raise AutoPrecError(f"cannot tell the format of {path}. Its name must end in {', '.join(_READERS)}.")
    return _READERS[_suffix(path)](path, layouts)


def _text_rows(path: Path, layouts: Sequence[Layout]) -> Rows:
    # Excel saves its "Unicode Text" tables as .txt, and a task that needs two columns can mean nothing else.
    if all(len(layout) > 1 for layout in layouts):
        yield from table_rows(path, layouts)
        return
    with open_text(path, detect_encoding(path)) as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                yield f"line {number}", {"text": line.rstrip()}


def _parquet_rows(path: Path, layouts: Sequence[Layout]) -> Rows:
    import pyarrow
    from pyarrow import parquet

    with explained(f"cannot read {path} as Parquet", kinds=(pyarrow.ArrowException,)):
        batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield f"row {number}", row


def _load_dataset(source: str, path: Path, subset: str | None) -> Any:
    import datasets

    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        with explained(f"cannot load the dataset in {source}"):
            return datasets.load_from_disk(str(path))
    if path.is_dir():
        # load_dataset would read a folder's CSV files through pandas, which turns "NA" and "007" into others.
        typed = sorted(file for file in path.rglob("*") if _suffix(file) in (".csv", ".tsv"))
        if typed:
            raise AutoPrecError(f"{source} is a folder of tables. Pass one of its files, such as {typed[0]}.")
    what = f"cannot load the dataset in {source}" if path.is_dir() else f"{source} is not on disk, and the Hub says"
    with explained(what, "Check data.path. A dataset with several subsets needs data.subset=NAME."):
        return datasets.load_dataset(str(path) if path.is_dir() else source, subset)


def _choose_split(dataset: Any, source: str, splits: Sequence[str]) -> Any:
    if not isinstance(dataset, dict):
        return dataset
    for split in splits:
        if split in dataset:
            return dataset[split]
    if len(dataset) == 1:
        return next(iter(dataset.values()))
    raise AutoPrecError(
        f"{source} has no split {' or '.join(map(repr, splits))}. Its splits are {', '.join(dataset)}. "
        "Choose the one to train on with data.split=NAME."
    )


def _dataset_rows(dataset: Any) -> Rows:
    import datasets

    labels = {key: kind.names for key, kind in dataset.features.items() if isinstance(kind, datasets.ClassLabel)}
    # Arrow's own rows leave images and audio undecoded, which is all that an unused column needs.
    batches = dataset.with_format("arrow").iter(batch_size=256)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
        for key, names in labels.items():
            # Unlabelled rows hold -1.
            row[key] = None if row[key] is None or row[key] < 0 else names[row[key]]
        yield f"row {number}", row


_READERS = {
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".json": json_rows,
    ".csv": table_rows,
    ".tsv": table_rows,
    ".parquet": _parquet_rows,
    ".txt": _text_rows,
}
