"""A template takes any of a row's columns, leaves other braces alone, and never trains on a name that it missed."""

import pytest

from autoprec import AutoPrecError
from autoprec.tools.recipe.conversations import unpacked
from autoprec.tools.recipe.schema import DataSection
from autoprec.tools.recipe.splits import load_splits

ROW = {"question": "Why {title}?", "Title": "Tides", "Body (en)": "High", "2020": "7", "answer": "So."}
ALPACA = "instruction,input,output\nAdd.,1 2,3\nGreet.,,Hi\n,,lost\nStop.,,\n"


def examples(path, task="causal_lm", **keys):
    data = DataSection(path=str(path), eval_size=0, **keys)
    rows = load_splits(data, task).train
    return list(unpacked(rows)) if task == "sft" else rows.to_list()


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{title}: {input}", "Tides: Why {title}?"),
        ("{ TITLE }, {body (en)}, {2020}", "Tides, High, 7"),
        ("{2020}", "7"),
        ('{"a": {"b": {input}}} {} {1, 2} \\frac{1}{2} }{', '{"a": {"b": Why {title}?}} {} {1, 2} \\frac{1}{2} }{'),
        ("{title} \\boxed{{answer}} {{{title}}}", "Tides \\boxed{answer} {Tides}"),
        ("{{input}}", "{Why {title}?}"),
        ("{title}\nA: {answer}\n", "Tides\nA: "),
    ],
)
def test_a_template_is_filled_from_the_rows_columns(jsonl, template, text):
    assert examples(jsonl([ROW]), template=template) == [{"input": text, "target": "So."}]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{titel} {input}", r"no column 'titel'. Its columns are 'question', 'Title', .*'answer'.*\{\{name\}\}"),
        ("{titel}", "no column 'titel'"),
        ("{question} {input}", "no column 'input'"),
        ("{{title}} {{input}}", "in single braces"),
        ("\\boxed{answer} {input}", "what the model is to learn"),
    ],
)
def test_a_template_that_would_train_on_the_wrong_text_is_refused(jsonl, template, cause):
    with pytest.raises(AutoPrecError, match=cause):
        examples(jsonl([ROW]), template=template)


@pytest.mark.parametrize("task", ["seq2seq", "causal_lm", "sft"])
@pytest.mark.parametrize(
    ("keys", "inputs"),
    [
        ({}, ["Add.\n\n1 2", "Greet."]),
        ({"target_column": "output"}, ["Add.\n\n1 2", "Greet."]),
        ({"template": "Q: {input}"}, ["Q: Add.\n\n1 2", "Q: Greet."]),
        ({"template": "{instruction}\n{input}"}, ["Add.\n1 2", "Greet.\n"]),
        ({"template": "{instruction}|{input}", "input_column": "instruction"}, ["Add.|1 2", "Greet.|"]),
        (
            {"template": "{instruction}|{input}", "input_column": "input", "target_column": "output"},
            ["Add.|1 2", "Greet.|"],
        ),
    ],
)
def test_an_alpaca_table_keeps_its_rows_with_empty_inputs(tmp_path, task, keys, inputs):
    (tmp_path / "rows.csv").write_text(ALPACA)
    rows = examples(tmp_path / "rows.csv", task, **keys)
    assert [(row["input"], row["target"]) for row in rows] == list(zip(inputs, ["3", "Hi"], strict=True))


def test_an_alpaca_table_with_whole_texts_is_read_by_those_unless_the_template_says_otherwise(jsonl):
    path = jsonl([{"instruction": "a", "input": "b", "output": "c", "text": "a b c"}])
    assert examples(path) == examples(path, input_column="text") == [{"input": "a b c"}]
    assert examples(path, template="{instruction} {input}") == [{"input": "a b", "target": "c"}]


def test_columns_with_no_target_among_them_are_plain_text(jsonl):
    assert examples(jsonl([{"title": "a", "body": "b"}]), template="{title}: {body}") == [{"input": "a: b"}]


def test_text_among_chat_messages_is_refused(jsonl):
    path = jsonl([{"messages": cell} for cell in ([{"role": "user", "content": "Hi"}], '**[{"role": "user"}]')])
    with pytest.raises(AutoPrecError, match="line 2: 'messages' holds text in some rows and chat messages"):
        examples(path, "sft")


def test_chat_messages_are_left_alone_and_never_lose_a_column(jsonl):
    chat = [{"role": "user", "content": "Hi"}]
    path = jsonl([{"messages": chat, "title": "a"}])
    assert examples(path, "sft", template="Q: {input}") == [{"input": chat}]
    with pytest.raises(AutoPrecError, match="cannot be joined"):
        examples(path, "sft", template="{title} {input}")
