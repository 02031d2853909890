"""Chat rows reach the model whole, as TRL would have them, and whatever does not is named."""

import csv
import json
import shutil
from pathlib import Path

import datasets
import pytest
import transformers
from older_libraries import is_before, since

from autoprec import AutoPrecError
from autoprec.tools.recipe.bundled import RECIPES
from autoprec.tools.recipe.first_row import show_first_row
from autoprec.tools.recipe.loading import load_recipe
from autoprec.tools.recipe.splits import load_splits
from autoprec.tools.recipe.trainer_builder import build_trainer

trl = pytest.importorskip("trl")

TEMPLATE = RECIPES / "samples/chat.jinja"
# It prints reasoning only after the user's last message, so earlier turns change as a dialogue grows.
QWEN = Path(trl.__file__).parent / "chat_templates/qwen3.jinja"
IN_ORDER = since("datasets", "4.7", "a dataset that keeps the order of keys")


def turn(role, content, **keys):
    return {"role": role, "content": content, **keys}


def call(name, **arguments):
    return [{"type": "function", "function": {"name": name, "arguments": arguments}}]


TOOLS = [{"type": "function", "function": {"name": "scale", "parameters": {"by": {"type": "number"}}}}]
ASK, REPLY = turn("user", "Why?"), turn("assistant", "So.")
CALLS = [
    {
        "tools": TOOLS,
        "messages": [ASK, turn("assistant", "", tool_calls=call("scale", by=0.3)), turn("tool", "7"), REPLY],
    },
    {"messages": [ASK, turn("assistant", "", reasoning_content="Hm.", tool_calls=call("find", word="7", all=True))]},
]


@pytest.fixture
def build(tiny):
    def trainer(path, *overrides, task="sft", template=TEMPLATE):
        Path("r.yaml").write_text(f"task: {task}\nmodel: {tiny('llama')}\ndata: {{path: {path}, eval_size: 0}}")
        recipe = load_recipe("r.yaml", [*([f"data.chat_template={template}"] if template else []), *overrides])
        return build_trainer(recipe, load_splits(recipe.data, task))

    return trainer


def texts(trainer, key="input_ids"):
    """As the model gets them. Earlier TRL makes the labels in its collator."""
    rows = [trainer.data_collator([row])[key][0].tolist() for row in trainer.train_dataset]
    return [trainer.processing_class.decode([i for i in row if i != -100]) for row in rows]


def rendered(trainer, row):
    return trainer.processing_class.apply_chat_template(row["messages"], tools=row.get("tools"), tokenize=False)


def test_every_key_of_a_message_reaches_the_template(build, jsonl):
    row = {"messages": [ASK, turn("assistant", "So.", mood="calm")], "chat_template_kwargs": {"sign": "!"}}
    trainer = build(jsonl([row]), template="{% for m in messages %}{{ m.mood }}{{ m.content }}{% endfor %}{{ sign }}")
    assert texts(trainer) == ["Why?calmSo.!"]


@pytest.mark.parametrize("form", ["jsonl", "csv", pytest.param("dataset", marks=IN_ORDER)])
def test_tool_calls_and_reasoning_keep_their_keys_and_types(build, jsonl, capsys, form):
    path = jsonl(CALLS)
    if form == "csv":
        with open(path := "rows.csv", "w", newline="") as file:
            rows = [[json.dumps(row["messages"]), json.dumps(row["tools"]) if "tools" in row else ""] for row in CALLS]
            csv.writer(file).writerows([["Messages", "Tools"], *rows])
    elif form == "dataset":
        datasets.Dataset.from_list(CALLS).save_to_disk(path := "folder")
    trainer = build(path)
    assert texts(trainer) == [rendered(trainer, row) for row in CALLS]
    assert all(part in "".join(texts(trainer)) for part in ('"by": {"type"', '{"by": 0.3}', '"7", "all": true', "Hm."))
    assert "not used" not in capsys.readouterr().err.lower()


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        pytest.param(CALLS[0], {}, marks=IN_ORDER),
        pytest.param(CALLS[0], {"assistant_only_loss": True}, marks=IN_ORDER),
        ({"messages": [ASK, REPLY, ASK, REPLY]}, {"assistant_only_loss": True}),
        ({"prompt": [ASK], "completion": [turn("assistant", "So.", reasoning_content="Hm.")], "tools": TOOLS}, {}),
        ({"prompt": [ASK], "completion": [REPLY]}, {"completion_only_loss": False}),
        ({"text": "The tide."}, {"eos_token": "<turn>"}),
    ],
)
def test_tokens_and_labels_are_those_that_trl_makes(build, tiny, jsonl, row, settings):
    ours = build(jsonl([row]), *(f"training.{key}={value}" for key, value in settings.items()))
    args = trl.SFTConfig("stock", use_cpu=True, chat_template_path=str(TEMPLATE), **settings)
    stock = trl.SFTTrainer(
        str(tiny("llama")),
        args,
        train_dataset=datasets.Dataset.from_list([row], on_mixed_types="use_json")
        if "messages" in row and not is_before("datasets", "4.7")
        else datasets.Dataset.from_list([row]),
    )
    for key in ("input_ids", "labels"):
        assert texts(ours, key) == [text.replace("0.30000000000000004", "0.3") for text in texts(stock, key)]


@pytest.mark.parametrize(
    "template",
    [None, TEMPLATE, pytest.param(QWEN, marks=since("trl", "1.20", "its copy of Qwen's template"))],
    ids=["plain", "tools", "reasoning"],
)
@pytest.mark.parametrize("weights", [(0, 1, 1), (1, 0, 1), (1, 1, "0"), (False, 0.0, 1)])
def test_a_reply_of_weight_0_is_read_but_not_learnt(build, jsonl, template, weights):
    words = ["Tide", "Moon", "Wind"]
    replies = [
        turn("assistant", word, weight=weight, reasoning_content="Hm")
        for word, weight in zip(words, weights, strict=True)
    ]
    trainer = build(jsonl([{"messages": [one for reply in replies for one in (ASK, reply)]}]), template=template)
    (seen,), (learnt,) = texts(trainer), texts(trainer, "labels")
    assert all(word in seen for word in words)
    assert [word in learnt for word in words] == [weight == 1 for weight in weights]
    assert learnt.count("Why?") == 3
    # A masked reply's closing mark goes with it.
    end = "<|im_end|>" if template == QWEN else "</s>"
    assert seen.count(end) - learnt.count(end) == sum(weight != 1 for weight in weights)


def test_a_call_of_weight_0_is_masked_from_its_first_mark(build, jsonl):
    messages = [ASK, turn("assistant", None, weight=0, tool_calls=call("scale", by=2)), turn("tool", "7"), REPLY]
    assert texts(build(jsonl([{"messages": messages}]), "training.assistant_only_loss=true"), "labels") == ["So.</s>"]


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_packing_keeps_the_loss_off_the_prompt(build, jsonl, strategy):
    rows = jsonl([{"prompt": [ASK], "completion": [REPLY]}] * 3)
    trainer = build(rows, "training.packing=true", f"training.packing_strategy={strategy}", template=None)
    assert texts(trainer, "labels") == ["So.</s>" * 3]


def test_a_template_without_marks_cannot_limit_the_loss_to_the_assistant(build, jsonl):
    with pytest.raises(AutoPrecError, match=r"assistant_only_loss cannot be used.*generation %}"):
        build(jsonl([{"messages": [ASK, REPLY]}]), "training.assistant_only_loss=true", template=None)


@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.parametrize(
    ("chat", "form"),
    [(True, "<turn>user\n{}</s><turn>assistant\n{}</s>"), (False, "{}{}</s>")],
    ids=["chat", "text"],
)
def test_a_long_pair_is_whole_and_one_beyond_the_limit_is_dropped(build, jsonl, capsys, task, chat, form):
    prompts = ["~" * 600, "~" * 900]
    rows = jsonl([{"prompt": prompt, "chosen": "So.", "rejected": "No."} for prompt in prompts])
    show_first_row(build(rows, "data.max_length=800", f"data.chat={chat}", task=task, template=None), task, 0)
    said = capsys.readouterr().err
    assert all(repr(form.format(prompts[0], reply)) in said for reply in ("So.", "No."))
    assert "dropped 1 of 2 training rows" in said


SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]


@pytest.mark.parametrize(
    "row",
    [
        {"System": "Be brief.", "conversations": SHAREGPT},
        {"system": "Be brief.", "question": "Why?", "answer": "So."},
        {"system": "", "messages": [turn("system", [{"type": "text", "text": "Be brief."}]), ASK, REPLY]},
    ],
)
def test_a_system_column_opens_the_dialogue(build, jsonl, row):
    trainer = build(jsonl([row]), template=None)
    assert texts(trainer) == ["<turn>system\nBe brief.</s><turn>user\nWhy?</s><turn>assistant\nSo.</s>"]


def test_sharegpts_calls_are_tool_calls(build, jsonl):
    asked = {"from": "function_call", "value": json.dumps(call("scale", by=0.3)[0]["function"])}
    row = {"conversations": [SHAREGPT[0], asked, {"from": "observation", "value": 7}, SHAREGPT[1]]}
    trainer = build(jsonl([{**row, "tools": json.dumps(TOOLS)}]))
    assert texts(trainer) == [rendered(trainer, CALLS[0])]


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_preferences_take_tools_and_a_system_column_too(build, jsonl, capsys, task):
    rows = [
        {"system": "Be brief.", "tools": TOOLS, "prompt": "Why?", "chosen": [row["messages"][1]], "rejected": "No."}
        for row in CALLS
    ]
    trainer = build(jsonl(rows), task=task)
    key = "chosen_input_ids" if is_before("trl", "0.29") else "chosen_ids"
    for text, row in zip(map(trainer.processing_class.decode, trainer.train_dataset[key]), CALLS, strict=True):
        assert json.dumps(row["messages"][1]["tool_calls"][0]["function"]) in text
    show_first_row(trainer, task, 0)
    said = capsys.readouterr().err
    assert (said.count("Be brief."), said.count("### tools")) == (2, 2)


def test_what_is_not_used_is_named_once_and_the_preview_shows_the_rest(build, jsonl, capsys):
    messages = [
        turn("system", "Own."),
        ASK,
        turn("assistant", "No.", weight=0),
        ASK,
        turn("assistant", "So.", mood="a"),
    ]
    rows = [{"messages": messages, "system": "Other.", "tools": TOOLS, "blank": None}] * 150
    path = jsonl([*rows, {**rows[0], "late": 1}])
    # The second time, the tokens come from the cache.
    for _ in range(2):
        show_first_row(build(path, template=None), "sft", 0)
        said = capsys.readouterr().err
        assert [said.count(name) for name in ("'late'", "'mood' of assistant", "'system'", "'tools'")] == [1] * 4
        assert not any(name in said for name in ("'blank'", "'weight'", "'content'"))
        assert "Why?</s><turn>assistant\\n' and 'Why?</s><turn>assistant\\nSo.</s>'" in said


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (CALLS[0], "leaves out 'tool_calls' of assistant messages"),
        (
            {"messages": [ASK, turn("assistant", "So.", weight=0.5)]},
            "line 1: a message of 'messages' has the weight 0.5",
        ),
        (
            {"messages": [turn("user", [{"type": "image_url"}]), REPLY]},
            "line 1: a message of 'messages' holds an image",
        ),
        ({"messages": [ASK, REPLY], "tools": "[{'name': 'a'}]"}, "line 1: 'tools' is not valid JSON"),
        ({"messages": [ASK, REPLY], "tools": ["a"]}, "refuses the row that starts 'Why?'"),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_refused_before_the_weights(autoprec, tiny, jsonl, row, cause):
    shutil.copytree(tiny("llama"), "hollow", ignore=shutil.ignore_patterns("*.safetensors"))
    result = autoprec(
        "train",
        "tool-calls",
        "model=hollow",
        f"data.path={jsonl([row] * 2)}",
        "data.chat_template=null",
        "training.assistant_only_loss=false",
    )
    assert (result.status, cause in result.err) == (1, True), result.err


def test_trls_own_setting_for_a_template_still_works(build, tiny, jsonl):
    donor = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    donor.add_tokens(["<say>"])
    donor.chat_template = "{% for m in messages %}<say>{{ m.content }}</s>{% endfor %}"
    donor.save_pretrained("donor")
    trainer = build(jsonl([{"messages": [ASK, REPLY]}]), "training.chat_template_path=donor", template=None)
    assert trainer.train_dataset[0]["input_ids"] == trainer.processing_class.encode("<say>Why?</s><say>So.</s>")
