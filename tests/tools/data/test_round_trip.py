"""Random rows, written in each format and dialect, come back the same or with a message about a line."""

import csv
import io
import json
import random
import re

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from autoprec import AutoPrecError
from autoprec.tools.data.examples import read_examples
from autoprec.tools.recipe.tasks import TASKS

FILES = 300
PIECES = [
    *["a", "b c", "é", "007", "NA", " ", '"', '"', '""', "'", "\\", ",", ", ", ";", "\t", "|", "\n", "\n", "\n\n"],
    *["question", "answer", "text", "question,answer", "question;answer", "question\tanswer", '"question","answer"'],
    *["\nquestion,answer\n", "\n| question | answer | id |\n|---|---|---|\n", "\ntext\n", '{"text": "a"}', "sep=;"],
]
COLUMNS = [["question", "answer"], ["answer", "question"], ["id", "question", "answer"], ["text"], ["text", "id"]]
ROLES = {"question": "input", "text": "input", "answer": "target"}


def quoted(delimiter, quoting=csv.QUOTE_MINIMAL, end="\n", encoding="utf-8", title=""):
    def write(path, table):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=end).writerows(table)
        path.write_bytes((title + text.getvalue()).encode(encoding))

    return write


def unquoted(delimiter):
    return lambda path, table: path.write_bytes("".join(delimiter.join(row) + "\n" for row in table).encode())


def joined(path, table):
    parts = []
    for rows in (table[1:2], table[2:]):
        quoted(",", csv.QUOTE_ALL, encoding="utf-8-sig")(path, [table[0], *rows])
        parts.append(path.read_bytes())
    path.write_bytes(b"".join(parts))


def objects(table):
    return [dict(zip(table[0], row, strict=True)) for row in table[1:]]


def columns(table):
    return {name: cells for name, *cells in zip(*table, strict=True)}


def as_json(shape):
    return lambda path, table: path.write_text(json.dumps(shape(table)))


def workbook(path, table):
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in table:
        sheet.append(row)
    book.save(path)


WRITERS = {
    "commas.csv": quoted(","),
    "excel.csv": quoted(",", end="\r\n", encoding="utf-8-sig"),
    "all-quoted.csv": quoted(",", csv.QUOTE_ALL),
    "semicolons.csv": quoted(";", encoding="cp1252"),
    "pipes.csv": quoted("|"),
    "titled.csv": quoted(",", title='Questions, "answers" and more\n\n'),
    "joined.csv": joined,
    "quoted.tsv": quoted("\t", end="\r\n", encoding="utf-16"),
    "unquoted.tsv": unquoted("\t"),
    "unquoted-pipes.csv": unquoted("|"),
    "lines.jsonl": lambda path, table: path.write_text("\n".join(map(json.dumps, objects(table)))),
    "array.json": as_json(objects),
    "wrapped.json": as_json(lambda table: {**dict.fromkeys(table[0], "a title"), "data": objects(table)}),
    "columns.json": as_json(columns),
    "pandas.json": as_json(lambda table: {name: dict(enumerate(cells)) for name, cells in columns(table).items()}),
    "rows.parquet": lambda path, table: parquet.write_table(pyarrow.table(columns(table)), path),
    "sheet.xlsx": workbook,
}


def random_table(rng, name):
    # Few kinds of piece in a file make it likely that it fits two readings.
    pieces = ["a", *rng.sample(PIECES, rng.choice([2, 4, 12]))]
    header = rng.choice(COLUMNS)
    if name.startswith("unquoted"):
        header = rng.choice([names for names in COLUMNS if len(names) > 1])
        pieces = ['"', *(piece for piece in pieces if not set(piece) & set("\n\t|"))]

    def cell():
        text = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        return text if text.strip() else cell()

    return [header, *([cell() for _ in header] for _ in range(rng.randint(1, 6)))]


@pytest.mark.parametrize("name", WRITERS)
def test_random_rows_come_back_the_same_or_with_a_message(name, tmp_path, capsys):
    rng, path, same = random.Random(name), tmp_path / name, 0
    files = FILES if name.endswith((".csv", ".tsv")) else FILES // 8
    for _ in range(files):
        table = random_table(rng, name)
        WRITERS[name](path, table)
        written = [{ROLES[key]: cell for key, cell in row.items() if key in ROLES} for row in objects(table)]
        try:
            found, said = list(read_examples(str(path), TASKS["causal_lm"].layouts)), capsys.readouterr().err
        except AutoPrecError as error:
            found, said = None, str(error)
        same += found == written
        if found is None:
            assert re.search(r"(line|row) \d+:|holds no rows|every row", said), (table, said)
        elif found != written:
            # Two things that no file can tell apart are read the usual way, with a note.
            rest = [row for row, cells in zip(written, table[1:], strict=True) if not is_header(cells, table[0])]
            if found == rest:
                assert re.search(r"(line|row) \d+: passed over \d+ repeat", said), (table, said)
            else:
                assert name.startswith("unquoted"), (table, found)
                assert re.search(r"line \d+: the quotes around a cell", said), (table, found)
                assert len(found) <= len(written)
                assert all(letters(row) in map(letters, written) for row in found), (table, found)
    assert same > 0.9 * files


def is_header(cells, names):
    return [cell.strip() for cell in cells] == names


def letters(row):
    return {role: text.replace('"', "") for role, text in row.items()}
