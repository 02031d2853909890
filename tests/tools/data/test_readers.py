"""Data files as people save them give the clean file's examples, or a message with the place and cause."""

import csv
import gzip
import io
import json
import tracemalloc

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from autoprec import AutoPrecError
from autoprec.tools.data.examples import as_text, read_examples
from autoprec.tools.recipe.messages import as_text_or_messages
from autoprec.tools.recipe.schema import DataSection
from autoprec.tools.recipe.tasks import TASKS
from autoprec.tools.recipe.template import Template

PAIRS = [
    ("The café opened, at last.", "NA"),
    ('He said "no"; she left.\nThen… rain.', "007"),
    ("null", "1.50"),
]
ROWS = [{"text": text, "summary": summary} for text, summary in PAIRS]
COLUMNS = {key: [row[key] for row in ROWS] for key in ROWS[0]}
CLEAN = [{"input": text, "target": summary} for text, summary in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def table(delimiter=",", header=("text", "summary")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return text.getvalue()


def read(source, task="seq2seq", **options):
    convert = as_text_or_messages if task == "sft" else as_text
    return list(read_examples(str(source), TASKS[task].layouts, convert=convert, **options))


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SAME_AS_CLEAN = {
    "clean.csv": table(),
    "upper.CSV": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "old-mac.csv": table().replace("\n", "\r"),
    "utf16.csv": table().encode("utf-16"),
    "utf16-unmarked.csv": table().encode("utf-16-be"),
    "windows.csv": table().encode("cp1252"),
    "utf32.csv": table().encode("utf-32"),
    "late-accent.csv": table().replace("\n", "\n" * 300_000, 1).encode("cp1252"),
    "semicolons.csv": table(";"),
    "excel-hint.csv": "sep=;\n" + table(";"),
    "title.csv": 'Export of "news, March\nText\n\n' + table(),
    "blank-rows.csv": table().replace("NA\n", "NA\n\n,\n  \n") + "\n\n",
    "names.csv": table(header=(" Text ", "SUMMARY")),
    "joined.csv": table().replace("NA\n", "NA\ntext,summary\n"),
    "packed.csv.gz": gzip.compress(table().encode()),
    "tabs.tsv": table("\t"),
    "excel-unicode.txt": table("\t").encode("utf-16"),
    "clean.jsonl": LINES,
    "bom-crlf.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "names.jsonl": LINES.replace('"text"', '"Text "', 1),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({key: dict(enumerate(cells)) for key, cells in COLUMNS.items()}),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_a_file_gives_the_clean_result(tmp_path, name):
    assert read(saved(tmp_path, name, SAME_AS_CLEAN[name])) == CLEAN


REFUSED = {
    "comma.csv": ("text,summary\na,b\nwell, yes,c\n", "line 3: 3 fields under 2"),
    "quote.csv": ('text,summary\n"a\nb",c\n"open,d\ne,f\n', "line 4: the quotes do not pair up"),
    "twice.csv": ("text,summary,text\na,b,c\n", "line 1: two columns are named 'text'"),
    "alike.csv": ("Text,summary,TEXT\na,b,c\n", "line 2: 'Text', 'TEXT' could each be 'text'"),
    "typo.csv": (
        "My export\ntext;sumary\na;b\n",
        "no column 'summary'.*Did you mean 'sumary'.*target_column",
    ),
    "header.csv": ("text,summary\n", "holds no rows"),
    "empty.csv": ("", "holds no rows"),
    "hollow.csv": ("text,summary\na,\n", "every row"),
    "russian.csv": ("text,summary\na,b\nжизнь,щит\n".encode("cp1251"), "line 3: this is not UTF-8"),
    "mixed.csv": ("text,summary\né,b\n".encode() + "é,c\n".encode("cp1252"), "line 3: this is not UTF-8"),
    "late-mix.csv": (("text,summary\n" + "é,b\n" * 60_000).encode() + b"\xe9,c\n", "line 60002: this is not UTF-8"),
    "one-greek-row.csv": (("text,summary\n" + "a long row,b\n" * 99 + "καλημέρα,c\n").encode("cp1253"), "line 101"),
    "cut-utf16.csv": (table().encode("utf-16")[:-1], "Save it as UTF-8"),
    "binary.csv": (bytes(range(256)), "not text"),
    "broken.jsonl": (LINES + '{"text": "a" "summary"}\n' + LINES, "line 4: not valid JSON"),
    "cut.jsonl": (LINES + '{"text": "a', "line 4: not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "ends before its closing"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "lists.json": ('[["a", "b"]]', "line 1: a row must be an object"),
    "nested.jsonl": ('{"text": "a", "summary": ["b"]}', "line 1: 'summary' holds a list"),
    "chat.jsonl": (json.dumps({"text": CHAT, "summary": "a"}), "a task such as sft"),
    "surrogate.jsonl": ('{"text": "\\ud83d", "summary": "b"}', "line 1: the text holds half"),
    "sheet.xlsx": (b"PK", "as an Excel workbook"),
    "sheet.ods": (b"PK", "Save it as .xlsx or CSV"),
    "notes.docx": (b"PK", "cannot tell the format"),
    "fake.parquet": ("text", "as Parquet"),
    "cut.csv.gz": (gzip.compress(table().encode())[:-12], "cannot read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_unclear_file_is_refused_with_its_name_and_cause(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(AutoPrecError, match=cause) as refusal:
        read(saved(tmp_path, name, content))
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "cp1252") for text in ("café", "€5", "„groß“ und «\xa0été\xa0»", "it\u2019s")),
        *((text, "utf-8") for text in ("Ã© as it was scraped", "\x1b[32mgreen\x1b[0m", "+AGEAYgBj-", "東京")),
    ],
)
def test_a_short_text_keeps_its_letters(tmp_path, text, encoding):
    assert read(saved(tmp_path, "rows.txt", text.encode(encoding)), "causal_lm") == [{"input": text}]


def test_a_missing_file_gets_the_nearest_name(tmp_path):
    saved(tmp_path, "train.csv", table())
    with pytest.raises(AutoPrecError, match=r"does not exist\. Did you mean 'train\.csv'"):
        read("trian.csv")


def test_rows_with_an_empty_field_are_counted_and_left_out(tmp_path, capsys):
    hollow = ['{"text": "a"}', '{"text": null, "summary": "b"}', '{"text": " ", "summary": "b"}']
    path = saved(tmp_path, "rows.jsonl", "\n".join([*hollow, '{"text": NaN, "summary": "b"}', LINES]))
    assert read(path) == CLEAN
    assert "skipped 4 rows with an empty or null field: line 1, line 2, line 3, line 4" in capsys.readouterr().err


def test_quotes_in_a_tsv_file_that_does_not_quote_are_text(tmp_path):
    path = saved(tmp_path, "raw.tsv", 'text\tsummary\n"Go" she said\t"open\n')
    assert read(path) == [{"input": '"Go" she said', "target": '"open'}]


@pytest.mark.parametrize(("name", "header"), [("lines.txt", ""), ("column.csv", "text\n")])
def test_one_column_keeps_its_commas(tmp_path, name, header):
    path = saved(tmp_path, name, header + "well, yes; no\r\n\r\n007\r\n")
    assert read(path, "causal_lm") == [{"input": "well, yes; no"}, {"input": "007"}]


def test_parquet_and_saved_datasets(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist([*ROWS, {"text": "a"}]), tmp_path / "rows.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "folder")
    assert read(tmp_path / "rows.parquet") == read(tmp_path / "folder") == CLEAN


def test_a_hub_name_gives_its_split_with_labels_by_name(monkeypatch):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, -1]}, features=features)
    hub = {("someone/reviews", "en"): datasets.DatasetDict(test=rows.select([1]), train=rows)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *key: hub[key])
    assert read("someone/reviews", "classification", subset="en") == [{"input": "a", "target": "good"}]
    with pytest.raises(AutoPrecError, match="Its splits are test, train"):
        read("someone/reviews", "classification", subset="en", splits=["dev"])
    with pytest.raises(AutoPrecError, match="someone/else is not on disk"):
        read("someone/else")


def test_chat_messages_in_their_usual_forms(tmp_path, jsonl):
    sharegpt = [
        {"from": "system", "value": ""},
        {"from": "human", "value": "Hi"},
        {"from": "gpt", "value": "Hello"},
    ]
    forms = [CHAT, sharegpt, json.dumps(CHAT), [CHAT[0], {"role": "assistant", "content": None}]]
    assert read(jsonl([{"messages": form} for form in forms]), "sft") == [{"input": CHAT}] * 3


def test_a_named_column_joins_the_usual_ones(jsonl):
    layouts = Template(DataSection(input_column="Article Body"), "seq2seq").layouts()
    path = jsonl([{"article_body": "a", "summary": "b"}])
    assert list(read_examples(str(path), layouts)) == [{"input": "a", "target": "b"}]


@pytest.mark.parametrize("name", ["big.csv", "big.jsonl", "big.json"])
def test_a_large_file_is_never_whole_in_memory(tmp_path, name):
    row, size = {"text": "word " * 1000, "summary": "short"}, 4000
    content = {
        "big.csv": lambda: "text,summary\n" + f"{row['text']},short\n" * size,
        "big.jsonl": lambda: f"{json.dumps(row)}\n" * size,
        "big.json": lambda: json.dumps([row] * size),
    }
    path = saved(tmp_path, name, content[name]())
    tracemalloc.start()
    try:
        seen = sum(example["input"] == row["text"] for example in read_examples(str(path), TASKS["seq2seq"].layouts))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert seen == size
    assert peak < path.stat().st_size / 4
