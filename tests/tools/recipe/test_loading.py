"""Recipes and overrides mean what they say, and their mistakes show before a model is looked for."""

import dataclasses
import re
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import transformers

from autoprec import AutoPrecError
from autoprec.core.config import load_config
from autoprec.tools.recipe import schema
from autoprec.tools.recipe.arguments import adapter_config, training_arguments
from autoprec.tools.recipe.bundled import RECIPES, bundled_names
from autoprec.tools.recipe.loading import load_recipe
from autoprec.tools.recipe.run_folder import RunFolder

DOCS = Path(__file__).parents[3] / "docs"
BASE = "task: seq2seq\nmodel: {name: some/model}\ndata: {path: rows.csv}\n"


def recipe_file(text, name="mine.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def test_values_in_a_file_mean_what_they_say():
    text = """
task: Causal-LM
model: {name: some/model, dtype: Float16}
data: {path: rows.csv, max_length: 1e3}
peft: {method: LoRA, r: "4", use_dora: "yes", target_modules: [q_proj]}
training:
  fp16: yes
  learning_rate: 1e-4
  save_strategy: no
  max_steps: 1e2
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr: 1e-6}
  run_name: ${task}-${data.max_length}
"""
    recipe = load_recipe(recipe_file(text))
    args, adapter = training_arguments(recipe, evaluates=True), adapter_config(recipe)
    assert (recipe.task, recipe.model.dtype, recipe.data.max_length) == ("causal_lm", "fp16", 1000)
    assert (args.fp16, args.learning_rate, args.save_strategy, args.max_steps) == (True, 1e-4, "no", 100)
    assert (args.lr_scheduler_kwargs, args.run_name) == ({"min_lr": 1e-6}, "Causal-LM-1e3")
    assert (adapter.r, adapter.use_dora, adapter.target_modules) == (4, True, {"q_proj"})
    assert Path(args.output_dir) == Path("runs/mine")


def test_overrides_mean_what_they_say():
    overrides = [
        "data.input_column=007",
        "data.template={input} TL;DR:",
        "training.eval_strategy=no",
        "training.seed=7",
        "training.report_to=none",
        "autoprec.overrides.*.mlp.down_proj=FP32",
        "peft.target_modules=[q_proj, v_proj]",
        "peft.modules_to_save=lm_head,norm",
        "peft.exclude_modules=.*vision.*",
        "peft.r=null",
        "quantization=null",
    ]
    recipe = load_recipe("qlora", overrides)
    args = training_arguments(recipe, evaluates=False)
    assert (recipe.data.input_column, recipe.data.template) == ("007", "{input} TL;DR:")
    assert (args.eval_strategy, args.seed, args.report_to) == ("no", 7, [])
    assert recipe.autoprec == {"overrides": {"*.mlp.down_proj": "FP32"}}
    adapter = adapter_config(recipe)
    assert (adapter.target_modules, adapter.modules_to_save) == ({"q_proj", "v_proj"}, ["lm_head", "norm"])
    assert (adapter.exclude_modules, adapter.r) == (".*vision.*", 8)
    assert recipe.quantization is None


AS_TYPED = {
    "data.max_length": ("0512", 512),
    "data.max_target_length": ("1_000", 1000),
    "data.input_column": ("007", "007"),
    "data.target_column": ("yes", "yes"),
    "data.split": ("true", "true"),
    "data.subset": ("12:30", "12:30"),
    "model.revision": ("1.10", "1.10"),
    "training.output_dir": ("2026-12-25", "2026-12-25"),
    "training.run_name": ("1e3", "1e3"),
    "training.hub_revision": ("Off", "Off"),
    "training.seed": ("010", 10),
    "training.weight_decay": (".10", 0.1),
    "training.save_strategy": ("false", "no"),
    "training.label_names": ("[007, no, 1.10, 3]", ["007", "no", "1.10", "3"]),
    "training.gradient_checkpointing_kwargs": (
        "{use_reentrant: False, a: 010, b: '010', c: 1.10, d: 2026-12-25}",
        {"use_reentrant": False, "a": 10, "b": "010", "c": 1.1, "d": "2026-12-25"},
    ),
    "peft.target_modules": ("[1.10, 0]", {"1.10", "0"}),
    "peft.modules_to_save": ("2", ["2"]),
    "peft.layers_to_transform": ("[010, 2]", [10, 2]),
    "autoprec.warmup_steps": ("010", 10),
}


@pytest.mark.parametrize("where", ["file", "file with a reference", "command line", "saved recipe"])
def test_a_value_is_what_was_typed_by_the_type_of_its_key(where):
    sections = {"model": ["name: some/model"], "data": ["path: rows.csv"]}
    if where == "command line":
        recipe = load_recipe(recipe_file(BASE), [f"{key}={typed}" for key, (typed, _) in AS_TYPED.items()])
    else:
        for key, (typed, _) in AS_TYPED.items():
            sections.setdefault(key.split(".")[0], []).append(f"{key.split('.')[1]}: {typed}")
        if "reference" in where:
            sections["training"].append("hub_model_id: ${model.revision}")
        lines = [f"{name}:\n  " + "\n  ".join(lines) for name, lines in sections.items()]
        recipe = load_recipe(recipe_file("\n".join(["task: seq2seq", *lines])))
    if where == "saved recipe":
        RunFolder(Path("run"), None, continues=False).start(recipe)
        recipe = load_recipe("run/autoprec_recipe.yaml")
    args = training_arguments(recipe, evaluates=False)
    made = {"training": args, "peft": adapter_config(recipe), "autoprec": load_config(recipe.autoprec)}
    found = {key: attrgetter(key)(dataclasses.replace(recipe, **made)) for key in AS_TYPED}
    assert found == {key: meant for key, (_, meant) in AS_TYPED.items()}
    assert args.hub_model_id == ("1.10" if "reference" in where else None)


def test_a_bracket_starts_no_list_where_the_key_takes_text():
    recipe = load_recipe("quickstart", ["data.input_column=[text]", "training.run_name={a} [b]"])
    assert (recipe.data.input_column, recipe.training["run_name"]) == ("[text]", "{a} [b]")


def chain(first, link):
    """Five keys, each of which refers three times to the one before. The last comes first."""
    links = [f"  k{n + 1}: {link.replace('@', f'${{training.k{n}}}')}\n" for n in range(5)]
    return BASE + "training:\n" + "".join(reversed(links)) + f"  k0: {first}\n"


SWELLING = {
    "aliases": BASE + f"training: {{a: &a {'x' * 190_000}, b: [{'*a, ' * 9000}]}}",
    "aliases as keys": BASE + f"training: {{a: &a {'x' * 190_000}, b: [{'{*a : 1}, ' * 10}]}}",
    "merges": BASE + f"a: &a {dict.fromkeys(range(1000), 0)}\nb: [{'{<<: *a}, ' * 1000}]",
    "an alias of itself": BASE + "training: &a {b: *a}",
    "references to text": chain("x" * 200_000, "'@@@'"),
    "references to a shorter text": chain("x" * 2000, "'@@@'"),
    "references to lists": chain([0] * 500, "['@', '@', '@']"),
}


@pytest.mark.parametrize("case", SWELLING)
def test_the_limits_hold_after_aliases_and_references_are_expanded(case):
    with pytest.raises(AutoPrecError, match="limit"):
        load_recipe(recipe_file(SWELLING[case]))


@pytest.mark.parametrize(
    ("override", "flags"),
    [
        ("training.fp16=true", (True, False)),
        ("training.bf16=true", (False, True)),
        ("training.fp16=false", (False, False)),
        ("autoprec.dtype=float32", (False, False)),
    ],
)
def test_precision_flags_follow_the_last_word_and_not_trl(override, flags):
    pytest.importorskip("trl")
    args = training_arguments(load_recipe("gemma3-dpo", [override]), evaluates=True)
    assert (args.fp16, args.bf16) == flags


def test_paths_start_at_the_recipe_in_a_file_and_here_on_the_command_line(tmp_path):
    name = recipe_file(BASE + "autoprec: {plan: plan.json}\n", "project/mine.yaml")
    Path("project/plan.json").write_text("{}")
    recipe = load_recipe(name)
    assert Path(recipe.data.path) == tmp_path / "project/rows.csv"
    assert Path(recipe.autoprec["plan"]) == tmp_path / "project/plan.json"
    assert recipe.model.name == "some/model"
    assert Path(load_recipe(name, ["data.path=rows.csv"]).data.path) == tmp_path / "rows.csv"
    Path("rows.csv").touch()
    with pytest.raises(AutoPrecError, match="starts at the recipe's folder"):
        load_recipe(name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("task: seq2seq\nmodel: a/b\n", "needs a value for data.path"),
        (BASE + "training: {seed: '???'}", "needs a value for training.seed"),
        (BASE + "trainig: {}\n", "Did you mean 'training'"),
        (BASE + "training: [1]\n", "it is a section"),
        (BASE + "task: dpo\n", "line 4.*appears twice"),
        (BASE + "training: {run_name: '${nowhere}'}\n", "training.run_name.*nowhere"),
        (BASE + f"training: {{run_name: '{'${task}' * 17}'}}\n", "limit of 16"),
        (BASE + "training: " + "[" * 40 + "]" * 40, "nested deeper"),
        (BASE + "#" * 300_000, "larger than the limit"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_faulty_file_is_refused(text, cause):
    with pytest.raises(AutoPrecError, match=cause):
        load_recipe(recipe_file(text))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("quickstrat", "Did you mean 'quickstart'"),
        ("quickstart max_steps", "not a key=value"),
        ("quickstart max_steps=3", "as in training.max_steps"),
        ("quickstart task=seq2sec", "Did you mean 'seq2seq'"),
        ("quickstart data.pth=a.csv", "Did you mean 'path'"),
        ("quickstart data.path=a.csv", "does not exist"),
        ("quickstart data.input_column=txet", "Did you mean 'text'"),
        ("quickstart data.chosen_column=a", "no use for data.chosen_column"),
        ("quickstart data.template=summarize", "must hold {input}"),
        ("quickstart data.max_length=long", "takes a whole number"),
        ("quickstart data.eval_size=-1", "data.eval_size is -1"),
        ("quickstart model.dtype=fp61", "use fp16, bf16 or fp32"),
        ("quickstart model.name=./nowhere/model", "neither a folder nor a Hub name"),
        ("quickstart training.lerning_rate=1", "Did you mean 'learning_rate'"),
        ("quickstart training.learning_rate=fast", "takes a number"),
        ("quickstart training.max_steps=1.5", "takes a whole number"),
        ("quickstart training.max_steps=0", "max_steps is 0"),
        ("quickstart training.fp16=maybe", "takes true or false"),
        ("quickstart training.per_device_train_batch_size=0", "must be above 0"),
        ("quickstart training.optim=adamm", "training section is not valid"),
        ("quickstart training.eval_strategy=steps data.eval_size=0", "asks for evaluation"),
        ("quickstart training.resume_from_checkpoint=true", "pass --resume"),
        ("quickstart autoprec.hedroom=2", "Did you mean 'headroom'"),
        ("quickstart autoprec.plan=none.json", "cannot read the plan"),
        ("quickstart training.seed=-1", "use a number from 0"),
        ("quickstart training.lr_scheduler_type=cosine_with_min_lr", "lr_scheduler_kwargs"),
        ("quickstart training.dataloader_drop_last=true", "5 evaluation rows do not fill one batch"),
        ("quickstart --resume", "no checkpoint"),
        ("lora peft.lora_alfa=2", "Did you mean 'lora_alpha'"),
        ("lora peft.method=lorra", "Did you mean 'lora'"),
        ("qlora peft=null", "no peft section"),
        ("qlora quantization.bits=3", "use 4 or 8"),
        ("gemma3-dpo training.max_length=9", "Use data.max_length"),
    ],
)
def test_a_mistake_shows_before_any_download(autoprec, monkeypatch, words, cause):
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lambda *_, **__: pytest.fail("a download"))
    result = autoprec("train", *words.split())
    assert (result.status, result.out) == (1, "")
    assert cause in result.err
    assert not Path("runs").exists()


def test_a_task_that_needs_trl_says_how_to_get_it(autoprec, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    assert "pip install 'trl" in autoprec("train", "gemma3-dpo").err


def test_the_manual_names_every_key_and_bundled_recipe():
    manual = (DOCS / "recipes.md").read_text()
    sections = (schema.Recipe, schema.ModelSection, schema.DataSection, schema.QuantizationSection)
    names = [field.name for section in sections for field in dataclasses.fields(section)] + bundled_names()
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_manuals_recipe_runs(autoprec, tiny):
    pytest.importorskip("trl")
    text = re.search(r"```yaml\n(.*?)```", (DOCS / "recipes.md").read_text(), re.DOTALL)[1]
    data = RECIPES / "samples/questions.jsonl"
    result = autoprec("train", recipe_file(text), f"model={tiny('llama')}", f"data.path={data}", "training.max_steps=1")
    assert result.status == 0, result.err
