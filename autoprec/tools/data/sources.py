"""Rows from a file, a `datasets` folder or the Hub, each with its place for messages."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autoprec.core.console import explained, note
from autoprec.core.decoding import TextFile
from autoprec.errors import AutoPrecError, did_you_mean
from autoprec.tools.data.columns import BYTE_ORDER_MARK, Layout, find_layout
from autoprec.tools.data.json_rows import json_rows
from autoprec.tools.data.limits import check_row, limited_lines
from autoprec.tools.data.spreadsheets import spreadsheet_rows
from autoprec.tools.data.tables import table_rows

Rows = Iterator[tuple[str, dict[str, Any]]]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WORKBOOKS = (".xlsx", ".xlsm")
_TABLES = (".csv", ".tsv")
_JSON = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (*_JSON, *_TABLES, *_WORKBOOKS, ".parquet", ".txt")
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


def is_hub_name(name: str) -> bool:
    """Whether a name that is not on disk could be a Hub repository, rather than a mistyped file."""
    return bool(_HUB_NAME.fullmatch(name)) and _suffix(Path(name)) not in (*_SUFFIXES, *_OTHER_SPREADSHEETS)


def source_rows(source: str, layouts: Sequence[Layout], splits: Sequence[str], subset: str | None) -> Rows:
    """The rows of `source`. Of a dataset with splits, the first of `splits` that it has, or its only one."""
    path = Path(source).expanduser()
    with explained(f"cannot read {source}", kinds=(OSError, EOFError, UnicodeError, zlib.error)):
        if path.is_file():
            yield from _file_rows(path, layouts, splits)
        elif path.is_dir() or is_hub_name(source):
            yield from _dataset_rows(_choose_split(_load_dataset(source, path, subset), source, splits))
        elif path.exists():
            raise AutoPrecError(f"{source} is a pipe or a device, and data is read twice. Save it to a file.")
        else:
            nearby = [file.name for file in path.parent.glob("*") if _suffix(file) in _SUFFIXES]
            raise AutoPrecError(f"the data file {source} does not exist.{did_you_mean(path.name, nearby)}")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file_rows(path: Path, layouts: Sequence[Layout], splits: Sequence[str]) -> Rows:
    suffix = _suffix(path)
    if suffix in _JSON:
        return json_rows(path, layouts, splits)
    if suffix in _WORKBOOKS:
        return spreadsheet_rows(path, layouts, splits)
    # Excel saves its "Unicode Text" tables as .txt, and a task that needs two columns can mean nothing else.
    if suffix in _TABLES or (suffix == ".txt" and all(len(layout) > 1 for layout in layouts)):
        return table_rows(path, layouts)
    if suffix == ".txt":
        return _text_rows(path, layouts)
    if suffix == ".parquet":
        return _parquet_rows(path)
    if suffix in _OTHER_SPREADSHEETS:
        raise AutoPrecError(f"{path} is a kind of spreadsheet that autoprec cannot read. Save it as .xlsx or CSV.")
    raise AutoPrecError(f"cannot tell the format of {path}. Its name must end in {', '.join(_SUFFIXES)}.")


def _text_rows(path: Path, layouts: Sequence[Layout]) -> Rows:
    with TextFile(path).open() as file:
        for number, line in enumerate(limited_lines(file, path), start=1):
            if number == 1 and "\t" in line and find_layout(layouts, line[:10_000].replace('"', "").split("\t")):
                note(f"{path} starts like a table, but each line is read as one text. For a table, name it .tsv")
            if text := line.lstrip(BYTE_ORDER_MARK).rstrip():
                yield f"line {number}", {"text": text}


def _parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    with explained(f"cannot read {path} as Parquet", kinds=(pyarrow.ArrowException,)):
        file = pyarrow.parquet.ParquetFile(path)
        # Only a group's size is known before it is read, and a character takes up to four bytes.
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            check_row(str(path), group.total_byte_size // max(4 * group.num_rows, 1))
        yield from _arrow_rows(file.iter_batches(batch_size=256))


def _load_dataset(source: str, path: Path, subset: str | None) -> Any:
    import datasets

    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        with explained(f"cannot load the dataset in {source}"):
            return datasets.load_from_disk(str(path))
    if path.is_dir():
        # load_dataset would read a folder's CSV files through pandas, which turns "NA" and "007" into others.
        typed = sorted(file for file in path.rglob("*") if _suffix(file) in (*_TABLES, *_WORKBOOKS))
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
    for place, row in _arrow_rows(dataset.with_format("arrow").iter(batch_size=256)):
        for key, names in labels.items():
            # Unlabelled rows hold -1.
            row[key] = None if row[key] is None or row[key] < 0 else names[row[key]]
        yield place, row


def _arrow_rows(batches: Iterator[Any]) -> Rows:
    rows = ((row, batch.schema) for batch in batches for row in batch.to_pylist())
    for number, (row, schema) in enumerate(rows, start=1):
        yield f"row {number}", {field.name: _as_written(row[field.name], field.type) for field in schema}


def _as_written(cell: Any, kind: Any) -> Any:
    """Arrow gives each object the keys of all the others, as nulls, or else holds it as JSON text."""
    if isinstance(cell, dict):
        return {key: _as_written(item, kind[key].type) for key, item in cell.items() if item is not None}
    if isinstance(cell, list) and cell and isinstance(cell[0], dict | str) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in cell]
    return json.loads(cell) if cell and getattr(kind, "extension_name", "") == "arrow.json" else cell
