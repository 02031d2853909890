"""A file that can be read two ways gives the rows that all of it supports, or a message with the line."""

import json
import re

import pytest

from autoprec import AutoPrecError
from autoprec.tools.data.examples import read_examples
from autoprec.tools.recipe.tasks import TASKS

MARKDOWN = "See:\n| question | answer | id |\n|---|---|---|\n| x | y | 1 |"
EXPORT = '\ufeff"question","answer"\n"{}","{}"\n'
AB = [{"text": "a"}, {"text": "b"}]
STRAY = 'question\tanswer\n"a\t1\nb\t2\nc\t3\nd"\t4\ne\t5\n'


@pytest.fixture
def read(tmp_path):
    def rows(name, content, **options):
        (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        examples = read_examples(str(tmp_path / name), TASKS["causal_lm"].layouts, **options)
        return [tuple(example.values()) for example in examples]

    return rows


# A file's content, its rows, and the note that it gets.
READ = {
    "markdown-cell.csv": (f'question,answer\na,"{MARKDOWN}"\nb,c\n', [("a", MARKDOWN), ("b", "c")], ""),
    "csv-cell.csv": (
        'question,answer\na,"See:\nquestion,answer\nx,y"\n',
        [("a", "See:\nquestion,answer\nx,y")],
        "line 2: a quote joins lines 2 to 4",
    ),
    "wider-row.csv": ("question,answer\na,b\nc,x|text|y\n", [("a", "b"), ("c", "x|text|y")], ""),
    "joined.csv": (EXPORT.format("a", "b") + EXPORT.format("c", "d"), [("a", "b"), ("c", "d")], "line 3: passed over"),
    "joined-case.csv": ("question,answer\na,b\nQuestion,Answer\n", [("a", "b")], "line 3: passed over 1 repeat"),
    "joined.txt": ("a\n\ufeffb\n", [("a",), ("b",)], ""),
    "title-word.csv": ("Text\n\nid,text\n1,a\n", [("a",)], "header is line 3. Passed over a title of 1 line"),
    "title-words.csv": ("Question, answer\nquestion;answer\na;b\n", [("a", "b")], "header is line 2"),
    "title-quote.csv": ('"Export\nquestion,answer\na,"b, c"\n', [("a", "b, c")], "header is line 2"),
    "header-break.csv": ('"the\nid",text\n1,a\n', [("a",)], ""),
    "markdown.csv": ("|question|answer|\n|---|---|\n|a|b|\n", [("a", "b")], ""),
    "stray-and-bare.tsv": (
        'question\tanswer\n"a\t1\nb"\t2\nc\t5" nail\n',
        [('"a', "1"), ('b"', "2"), ("c", '5" nail')],
        "",
    ),
    "stray-across.tsv": ('question\tanswer\n"a\t1\nb\t2"\n', [('"a', "1"), ("b", '2"')], ""),
    "quotation.tsv": ('question\tanswer\n"Go"\t1\nb\t2\n', [('"Go"', "1"), ("b", "2")], ""),
    "excel.tsv": ('question\tanswer\n"a, b"\t1\nc\t2\n', [("a, b", "1"), ("c", "2")], "line 2: the quotes around"),
    "code.tsv": ('question\tanswer\na\t"if x:\n\ty\n\tz\nend"\n', [("a", "if x:\n\ty\n\tz\nend")], ""),
    "quoted-header.tsv": ('"question"\t"answer"\n"a\t1\nb"\t2\n', [("a\t1\nb", "2")], ""),
    "titled.json": ({"text": "my dataset v1", "data": AB}, [("a",), ("b",)], "the rows under 'data'"),
    "titled-texts.json": ({"text": "title", "rows": ["a", "b"]}, [("a",), ("b",)], "the rows under 'rows'"),
    "titled-columns.json": ({"text": "title", "data": {"text": ["a", "b"]}}, [("a",), ("b",)], "under 'data'"),
    "nested.json": ({"info": {"text": "title"}, "data": {"train": AB, "test": AB[:1]}}, [("a",), ("b",)], "data.train"),
    "keyed.json": (dict(enumerate(AB)), [("a",), ("b",)], ""),
    "one-row.json": ({"text": "a", "tags": [{"name": "x"}]}, [("a",)], ""),
}


@pytest.mark.parametrize("name", READ)
def test_the_reading_that_the_whole_file_supports_is_taken(read, capsys, name):
    content, rows, remark = READ[name]
    assert read(name, content) == rows
    notes = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("autoprec: read ")]
    assert [remark in note for note in notes] == [True] * bool(remark)


REFUSED = {
    "stray.tsv": (STRAY, "line 2: a quote here joins lines 2 to 5"),
    "stray-pipes.csv": (STRAY.replace("\t", "|"), "line 2: a quote here joins lines 2 to 5"),
    "stray-ragged.tsv": (STRAY + "f\n", "line 2: a quote here joins lines 2 to 5"),
    "stray.csv": (STRAY.replace("\t", ",") + 'f,5" nail\n', "line 2: a quote here joins lines 2 to 5"),
    "cut.tsv": ('question\tanswer\n"a ""b"""\t1\nc\t"d', "line 3: the quotes do not pair up"),
    "markdown-only.csv": (f'q,a\nx,"{MARKDOWN}"\n', "no column .* Its columns are 'q', 'a'"),
    "header-words.csv": ("id,body\n1,a\n2,text\n3,b\n", "line 3: this names the columns, but line 2"),
    "sorted.csv": ("a,b\nquestion,answer\nx,y\n", "line 2: this names the columns, but line 1"),
    "two-headers.csv": ("text\nid;text\n1;a\n", "line 1: the header could be .* in line 2"),
    "reordered.csv": ("question,answer\na,b\nanswer,question\nd,c\n", "line 3: this looks like a second header"),
    "other-delimiter.csv": ("question,answer\na,b\nquestion;answer\nc, d;e\n", "line 3: this looks like a second"),
    "wider-export.csv": ("question,answer\na,b\n\nid,question,answer\n1,c,d\n", "line 4: this looks like a second"),
    "comments.json": ({"text": "a post", "comments": AB}, "one row, or the rows under 'comments'"),
    "two-lists.json": ({"old": AB, "new": AB}, "each of 'old', 'new'. Choose with data.split"),
    "other-columns.json": ({"text": "title", "data": [{"body": "a"}]}, "Its columns are 'body'"),
    "joined.json": (json.dumps({"text": "title", "data": AB}) * 2, "line 1: this is one of several objects"),
    "key-twice.json": ('{"data": [{"text": "a"}], "data": [{"text": "b"}]}', "line 1: an object has the key 'data'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_supports_two_readings_is_refused(read, name):
    content, cause = REFUSED[name]
    with pytest.raises(AutoPrecError, match=f"{re.escape(name)}.*{cause}"):
        read(name, content)


@pytest.mark.parametrize("others", [{"text": "a post"}, {"old": AB[:1]}])
def test_the_split_chooses_among_the_lists_of_a_json_file(read, others):
    assert read("rows.json", {**others, "new": AB}, splits=["new"]) == [("a",), ("b",)]
