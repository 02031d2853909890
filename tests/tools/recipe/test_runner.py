"""Every bundled recipe and every task trains, on tiny models."""

import importlib.util
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from older_libraries import is_before
from safetensors.torch import load_file

from autoprec.tools.recipe.bundled import bundled_names
from autoprec.tools.recipe.first_row import show_first_row
from autoprec.tools.recipe.loading import load_recipe
from autoprec.tools.recipe.splits import load_splits
from autoprec.tools.recipe.tasks import TASKS
from autoprec.tools.recipe.trainer_builder import build_trainer

needs_trl = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="TRL is an extra")

SHORT = ["training.max_steps=4", "training.learning_rate=5e-3", "training.output_dir=out"]
STAND_INS = {
    "quickstart": "t5",
    "t5-summarization": "t5",
    "mt5-question-generation": "mt5",
    "lora": "llama",
    "qlora": "llama",
    "gemma3-dpo": "gemma3_text",
    "tool-calls": "llama",
}
USER, ASSISTANT = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
WRONG = {"role": "assistant", "content": "No."}


def eval_results():
    return json.loads(Path("out/eval_results.json").read_text())


def assert_learnt(result):
    assert result.status == 0, result.err
    before, after = eval_results()["eval_loss_before"], eval_results()["eval_loss"]
    assert 0 < after < before
    assert f"eval loss: {before:.4f} before, {after:.4f} after" in result.out
    assert json.loads(Path("out/train_results.json").read_text())["train_loss"] > 0


def bare_recipe(task, model, data):
    Path("bare.yaml").write_text(f"task: {task}\nmodel: {model}\ndata: {{path: {data}}}\ntraining: {{fp16: true}}")
    return "bare.yaml"


def trainer_for(name, *overrides):
    recipe = load_recipe(name, overrides)
    return build_trainer(recipe, load_splits(recipe.data, recipe.task))


# Those that shard need two ranks, and are in tests/backends.
@pytest.mark.parametrize("name", [name for name in bundled_names() if name not in ("deepspeed", "fsdp")])
def test_a_bundled_recipe_learns_in_fp16(autoprec, tiny, name):
    recipe = load_recipe(name)
    if TASKS[recipe.task].trl_prefix:
        pytest.importorskip("trl")
    model = tiny(STAND_INS[name])
    # A random model cannot generalize from four steps, so it is measured on rows that it trains on.
    assert_learnt(autoprec("train", name, f"model.name={model}", f"data.eval_path={recipe.data.path}", *SHORT))
    assert "fp16" in Path("out/autoprec_plan.json").read_text()
    weights = load_file(next(Path("out").glob("*model.safetensors")))
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32}
    if recipe.peft:
        base = transformers.AutoModelForCausalLM.from_pretrained(model)
        assert peft.PeftModel.from_pretrained(base, "out").peft_config["default"].r == recipe.peft["r"]
    else:
        assert transformers.AutoModelForSeq2SeqLM.from_pretrained("out").dtype == torch.float32


@needs_trl
def test_the_gemma_recipe_leaves_a_vision_tower_alone(autoprec, tiny):
    result = autoprec("train", "gemma3-dpo", f"model.name={tiny('gemma3')}", *SHORT, "training.max_steps=1")
    assert result.status == 0, result.err
    assert eval_results()["eval_loss_before"] == pytest.approx(0.693, abs=0.002)
    assert all("language_model" in name for name in load_file("out/adapter_model.safetensors"))


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("causal_lm", {"text": "The tide is high."}),
        pytest.param("sft", {"messages": [USER, ASSISTANT]}, marks=needs_trl),
        pytest.param("dpo", {"prompt": "Why?", "chosen": "Because.", "rejected": "No."}, marks=needs_trl),
        pytest.param("reward", {"chosen": [USER, ASSISTANT], "rejected": [USER, WRONG]}, marks=needs_trl),
    ],
)
def test_a_task_learns_with_all_weights_training(autoprec, tiny, jsonl, task, row):
    assert_learnt(autoprec("train", bare_recipe(task, tiny("llama"), jsonl([row] * 5)), *SHORT))


@pytest.mark.parametrize(("model", "overrides"), [("bert", []), ("llama", ["peft.method=lora"])])
def test_classification_learns_and_keeps_label_names(autoprec, tiny, model, overrides):
    Path("rows.csv").write_text("Text;Label\n" + "the tide;10\nno;9\nwhy why why;NA\n" * 8)
    recipe = bare_recipe("classification", tiny(model), "rows.csv")
    result = autoprec("train", recipe, *SHORT, "training.max_steps=12", *overrides)
    assert_learnt(result)
    assert eval_results()["eval_accuracy"] == 1
    assert json.loads(Path("out/id2label.json").read_text()) == {"0": "9", "1": "10", "2": "NA"}


CHAT_PROMPT = "<turn>user\nWhy?</s><turn>assistant\n"


@pytest.mark.parametrize(
    ("task", "row", "overrides", "masked", "learnt"),
    [
        ("causal_lm", {"text": "Why?"}, [], "", "Why?</s>"),
        (
            "causal_lm",
            {"question": "Why?", "answer": "So."},
            ["data.template={input} {{x}}"],
            "Why? {x}",
            "So.</s>",
        ),
        ("causal_lm", {"instruction": "Add.", "input": "1 2", "output": "3"}, [], "Add.\n\n1 2\n\n", "3</s>"),
        ("sft", {"instruction": "Why?", "input": "", "output": "So."}, [], CHAT_PROMPT, "So.</s>"),
        ("sft", {"instruction": "Why?", "output": "So."}, ["data.chat=no"], "Why?\n\n", "So.</s>"),
        ("sft", {"text": "Why?"}, [], "", "Why?</s>"),
        ("sft", {"prompt": "Why?", "completion": "So."}, [], CHAT_PROMPT, "So.</s>"),
        ("sft", {"prompt": [USER], "completion": "So."}, [], CHAT_PROMPT, "So.</s>"),
        ("sft", {"prompt": "Why?", "completion": " So."}, ["data.chat=no"], "Why?", " So.</s>"),
    ],
)
def test_the_loss_falls_on_the_answer_and_its_end(tiny, jsonl, task, row, overrides, masked, learnt):
    if task == "sft":
        pytest.importorskip("trl")
    trainer = trainer_for(bare_recipe(task, tiny("llama"), jsonl([row] * 2)), *overrides)
    batch = next(iter(trainer.get_train_dataloader()))
    ids, ignored = batch["input_ids"][0], batch["labels"][0] == -100
    assert trainer.processing_class.decode(ids[ignored]) == masked
    assert trainer.processing_class.decode(ids[~ignored]) == learnt


@pytest.mark.parametrize(
    ("task", "model", "row", "shown"),
    [
        ("seq2seq", "t5", {"text": "Why?", "summary": "So."}, ["input     'Q: Why?</s>'", "loss on   'So.</s>'"]),
        ("causal_lm", "llama", {"text": "a\nb"}, ["input     'Q: a\\nb</s>'", "loss on   all of it"]),
        ("classification", "bert", {"text": "Why?", "label": "x"}, ["input     'Q: Why?</s>'", "label     'x'"]),
        pytest.param("sft", "llama", {"prompt": "Why?", "completion": "So."}, ["loss on   'So.</s>'"], marks=needs_trl),
        pytest.param(
            "dpo",
            "llama",
            {"prompt": "Why?", "chosen": "Because.", "rejected": "No."},
            ["rejected  '<turn>user\\nQ: Why?</s><turn>assistant\\nNo.</s>'"],
            marks=needs_trl,
        ),
    ],
)
def test_a_row_is_shown_as_the_model_sees_it(tiny, jsonl, capsys, task, model, row, shown):
    recipe = bare_recipe(task, tiny(model), jsonl([row, {**row, "label": "y"}]))
    show_first_row(trainer_for(recipe, "data.template=Q: {input}", "data.eval_size=0"), task, 0)
    lines = [line.strip() for line in capsys.readouterr().err.splitlines()]
    assert set(shown) <= set(lines)


def test_a_run_shows_the_first_row_of_its_file(autoprec, tiny, jsonl):
    rows = jsonl([{"text": f"row {number}", "summary": "b"} for number in range(20)])
    result = autoprec("train", "quickstart", f"model.name={tiny('t5')}", f"data.path={rows}", "training.max_steps=1")
    assert "'summarize: row 0</s>'" in result.err


def test_batches_pad_on_the_right_and_the_tokenizer_keeps_its_side(tiny):
    trainer = trainer_for("lora", f"model.name={tiny('llama')}")
    mask = next(iter(trainer.get_train_dataloader()))["attention_mask"]
    assert mask[:, 0].all()
    assert not mask[:, -1].all()
    assert trainer.processing_class.padding_side == "left"


@needs_trl
def test_a_prompt_that_the_replies_repeat_is_not_doubled(tiny, jsonl):
    row = {"prompt": "Why?", "chosen": [USER, ASSISTANT], "rejected": [USER, WRONG]}
    trainer = trainer_for(bare_recipe("dpo", tiny("llama"), jsonl([row] * 2)))
    suffix = "input_ids" if is_before("trl", "0.29") else "ids"
    texts = [trainer.processing_class.decode(trainer.train_dataset[0][f"{key}_{suffix}"]) for key in row]
    assert texts == [CHAT_PROMPT, "Because.</s>", "No.</s>"]


@pytest.mark.parametrize(
    ("overrides", "dtype"),
    [
        ([], torch.float16),
        (["peft=null"], torch.float32),
        (["autoprec.dtype=fp32"], torch.float32),
        (["model.dtype=float32"], torch.float32),
    ],
)
def test_weights_load_in_the_runs_format_and_not_the_checkpoints(tiny, overrides, dtype):
    trainer = trainer_for("lora", f"model.name={tiny('llama')}", *overrides)
    assert trainer.model.get_input_embeddings().weight.dtype == dtype


@pytest.mark.parametrize(("bits", "layer"), [(4, "Linear4bit"), (8, "Linear8bitLt")])
def test_quantization_uses_bitsandbytes_layers(tiny, bits, layer):
    trainer = trainer_for("qlora", f"model.name={tiny('llama')}", f"quantization.bits={bits}")
    assert type(trainer.model.base_model.model.model.layers[0].mlp.up_proj.base_layer).__name__ == layer


def test_rows_cut_short_or_dropped_are_reported(tiny, jsonl, capsys):
    long = "tide " * 30
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in [("a", "b"), ("a", long), (long, "b")]]
    trainer_for(bare_recipe("causal_lm", tiny("llama"), jsonl(rows)), "data.max_length=16", "data.eval_size=0")
    said = capsys.readouterr().err
    assert "dropped 1 of 3 training rows" in said
    assert "1 of 2 training rows cut short" in said


@pytest.mark.parametrize(
    ("task", "model", "rows", "cause"),
    [
        ("causal_lm", "t5", [{"text": "a"}], "It can do: seq2seq"),
        ("causal_lm", "bert", [{"text": "a"}], "It can do: reward, classification"),
        ("seq2seq", "llama", [{"text": "a", "summary": "b"}], "It can do: causal_lm"),
        ("causal_lm", "llama", [{"prompt": "tide " * 600, "completion": "b"}], "no training row fits"),
        ("classification", "bert", [{"text": "a", "label": "x"}], "only the label 'x'"),
        ("classification", "bert", [{"text": "a", "label": label} for label in "xX"], "one class or two"),
        pytest.param("reward", "bert", [{"chosen": [USER], "rejected": [WRONG]}], "no chat", marks=needs_trl),
    ],
)
def test_a_model_that_does_not_suit_is_refused_before_its_weights(autoprec, tiny, jsonl, task, model, rows, cause):
    shutil.copytree(tiny(model), "hollow", ignore=shutil.ignore_patterns("*.safetensors"))
    result = autoprec("train", bare_recipe(task, "hollow", jsonl(rows * 2)))
    assert result.status == 1
    assert cause in result.err


@pytest.mark.parametrize(("missing", "cause"), [("*.safetensors", "cannot load the model"), ("tok*", "tokenizer")])
def test_an_incomplete_model_folder_is_named(autoprec, tiny, missing, cause):
    shutil.copytree(tiny("t5"), "partial", ignore=shutil.ignore_patterns(missing))
    result = autoprec("train", "quickstart", "model.name=partial")
    assert result.status == 1
    assert cause in result.err


def test_a_metric_that_the_task_lacks_is_refused_before_training(autoprec, tiny):
    result = autoprec("train", "quickstart", f"model.name={tiny('t5')}", "training.metric_for_best_model=rouge")
    assert result.status == 1
    assert "this task measures: loss" in result.err


@pytest.mark.pretrained
@pytest.mark.slow
def test_the_quickstarts_own_model_learns(autoprec):
    assert_learnt(autoprec("train", "quickstart", "training.max_steps=3", "training.output_dir=out"))
