"""A row past the limits is refused while it is still text, and only as much of it as the limit allows."""

import gzip
import json
import tracemalloc

import pyarrow.parquet
import pytest

from autoprec import AutoPrecError
from autoprec.tools.data import json_rows, limits
from autoprec.tools.data.examples import read_examples
from autoprec.tools.recipe import messages
from autoprec.tools.recipe.tasks import TASKS

CHARACTERS, VALUES = 400_000, 20_000
LONG = 50 * CHARACTERS


@pytest.fixture(autouse=True)
def _low_limits(monkeypatch):
    for module in (limits, json_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", CHARACTERS)
    for module in (limits, messages):
        monkeypatch.setattr(module, "MAX_ROW_VALUES", VALUES)


def read(path):
    return list(read_examples(str(path), TASKS["sft"].layouts, convert=messages.as_text_or_messages))


TOO_LARGE = {
    "line.txt": (lambda: "a\n" + "a" * LONG, "line 2: .* 400,000 characters"),
    "line.csv": (lambda: "text,id\n" + "a" * LONG, "line 2: .* 400,000 characters"),
    "line.tsv": (lambda: "text\tid\na\t1\n" + "a" * LONG, "line 3: .* 400,000 characters"),
    "line.jsonl": (lambda: '{"text": "' + "a" * LONG, "line 1: .* 400,000 characters"),
    "cells.csv": (lambda: "text,id\na" + "," * 300_000, "line 2: .* 20,000 values"),
    "lines-of-a-cell.csv": (lambda: 'text,id\n"' + "ab\n" * (LONG // 3), "line 2: .* 20,000 values"),
    "lists.jsonl": (
        lambda: '{"text": "a"}\n{"text": "a", "x": [' + "[]," * 130_000 + "[]]}",
        "line 2: .* 20,000 values",
    ),
    "lists-in-a-cell.csv": (lambda: "id;messages\n1;[" + "[]," * 130_000 + "[]]", "line 2: .* 20,000 values"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_row_past_the_limit_is_refused_before_it_is_in_memory(tmp_path, name):
    content, cause = TOO_LARGE[name]
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(content().encode(), 1))
    (tmp_path / "imports.txt").write_text("a")
    read(tmp_path / "imports.txt")
    tracemalloc.start()
    try:
        with pytest.raises(AutoPrecError, match=cause):
            read(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < LONG


def test_parquet_rows_past_the_limit_are_refused(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 5 * CHARACTERS]}), tmp_path / "rows.parquet")
    with pytest.raises(AutoPrecError, match="400,000 characters"):
        read(tmp_path / "rows.parquet")


def test_only_a_rows_own_values_count_and_not_the_marks_in_its_text(tmp_path):
    rows = [{"text": '[{,"\\' * 30_000}, *[{"text": "a", "x": [[]] * 50}] * 1000]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    assert read(tmp_path / "rows.json") == [{"input": row["text"]} for row in rows]
