"""Lists of datasets, a chat template for a base model, merging and GRPO, each through the command."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from older_libraries import is_before

from autoprec.tools.export import stress
from autoprec.tools.recipe.loading import load_recipe
from autoprec.tools.recipe.splits import load_splits
from autoprec.tools.recipe.trainer_builder import build_trainer

pytest.importorskip("trl")

CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
SHORT = "training: {output_dir: out, max_steps: 3, learning_rate: 0.02, fp16: true, save_strategy: no}\n"
LORA = "peft: {target_modules: all-linear}\n"
REWARDS = """
import json
def letters(completions, answer, **kwargs):
    with open("seen.jsonl", "a") as file:
        print(json.dumps(answer), file=file)
    return [completion[0]["content"].count(" ") for completion in completions]
async def nothing(completions, **kwargs):
    return [0 for _ in completions]
def needs_more(completions, solution, **kwargs): ...
def wants_text(completions, **kwargs):
    return [completion.strip() == "4" for completion in completions]
def one_number(completions, **kwargs):
    return 1.0
"""


def recipe(text, name="mine.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


@pytest.fixture
def base(tiny):
    """A model with no chat template."""
    return shutil.copytree(tiny("llama"), "base", ignore=shutil.ignore_patterns("*.jinja"))


@pytest.fixture
def donor(tiny):
    """A tokenizer whose template has tokens of its own, one of which ends a reply."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.add_special_tokens({"eos_token": "<end>", "additional_special_tokens": ["<start>", "<idle>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
    )
    tokenizer.save_pretrained("donor")
    return "donor"


@pytest.mark.parametrize(
    ("task", "learnt"),
    [("causal_lm", ["So.</s>", "Q: Tide</s>", "3</s>"]), ("sft", ["So.</s>", "Q: Tide</s>", "3</s>"])],
)
def test_datasets_of_different_forms_train_together(tiny, jsonl, task, learnt):
    Path("project").mkdir()
    jsonl([{"question": "Why?", "answer": "So."}], "project/a.jsonl")
    Path("project/b.csv").write_text("007;id\nTide;1\n")
    jsonl([{"instruction": "Add.", "output": "3"}], "project/c.jsonl")
    paths = "[a.jsonl, {path: b.csv, input_column: 007, template: 'Q: {input}'}, c.jsonl]"
    text = f"task: {task}\nmodel: {tiny('llama')}\ndata: {{path: {paths}, eval_path: [a.jsonl, c.jsonl]}}"
    loaded = load_recipe(recipe(text, "project/mine.yaml"))
    trainer = build_trainer(loaded, load_splits(loaded.data, task))
    rows = [trainer.data_collator([row])["labels"][0] for row in trainer.train_dataset]
    labels = [row[row != -100].tolist() for row in rows]
    assert (trainer.processing_class.batch_decode(labels), len(trainer.eval_dataset)) == (learnt, 2)


def test_a_run_on_a_list_resumes_only_with_that_list(autoprec, tiny, jsonl):
    for name in "ab":
        jsonl([{"messages": CHAT}] * 2, f"{name}.jsonl")
    words = ["train", recipe(f"task: sft\nmodel: {tiny('llama')}\n{SHORT}"), "training.save_strategy=steps"]
    assert autoprec(*words, "data.path=[a.jsonl, b.jsonl]", "training.max_steps=1").status == 0
    assert "began with another recipe" in autoprec(*words, "data.path=[a.jsonl]", "--resume").err
    assert "Trained for 3 steps" in autoprec(*words, "data.path=[a.jsonl, b.jsonl]", "--resume").out


@pytest.mark.parametrize("tied", [False, True])
def test_a_base_model_gets_a_template_and_merges_to_the_adapters_score(autoprec, base, donor, jsonl, monkeypatch, tied):
    monkeypatch.setattr(stress, "_TOKENS", 0)
    config = transformers.AutoConfig.from_pretrained(base, tie_word_embeddings=tied)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base)
    data = f"data: {{path: {jsonl([{'messages': CHAT}] * 4)}, chat_template: {donor}}}\n"
    result = autoprec("train", recipe(f"task: sft\nmerge: true\nmodel: {base}\n{data}{LORA}{SHORT}"))
    assert result.status == 0, result.err
    model = transformers.AutoModelForCausalLM.from_pretrained("out/merged", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained("out/merged")
    ids = tokenizer.apply_chat_template(CHAT, return_tensors="pt", return_dict=True)["input_ids"]
    scores = json.loads(Path("out/eval_results.json").read_text())
    # transformers 4 counts the first token too, which has no loss.
    count = ids.numel() - (not is_before("transformers", "5"))
    loss = model(ids, labels=ids, num_items_in_batch=count).loss.item()
    assert loss == pytest.approx(scores["eval_loss"], abs=0.02)
    assert scores["eval_loss"] < scores["eval_loss_before"] - 0.5
    assert (tokenizer.eos_token, len(tokenizer)) == ("<end>", config.vocab_size + 2)
    assert ids[0, -1] == tokenizer.eos_token_id == model.generation_config.eos_token_id[0]
    # They started alike, as the mean of the others.
    assert (model.lm_head.weight[-1] - model.lm_head.weight[-2]).abs().max() > 0.01
    assert model.config.tie_word_embeddings == tied
    assert autoprec("export", "out", "--out", "half", "--seconds", "0").status == 0
    assert transformers.GenerationConfig.from_pretrained("half").eos_token_id[0] == tokenizer.eos_token_id


def test_a_merged_model_never_stays_beside_another_adapter(autoprec, tiny):
    words = ["train", "lora", f"model={tiny('llama')}", "training.max_steps=1", "training.output_dir=out"]
    assert autoprec(*words, "merge=yes").status == 0
    assert (Path("out/merged/config.json").exists(), peft.PeftConfig.from_pretrained("out").r) == (True, 16)
    Path("out/merged/notes.txt").write_text("mine")
    assert autoprec(*words, "--overwrite").status == 0
    assert [path.name for path in Path("out/merged").iterdir()] == ["notes.txt"]


@pytest.mark.skipif(not is_before("transformers", "5"), reason="later releases have FSDP2")
def test_a_recipe_refuses_fsdp_on_transformers_4(autoprec, tiny, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert "needs transformers 5" in autoprec("train", "fsdp", f"model={tiny('llama')}").err


def test_dpo_takes_a_template_too(autoprec, base, donor, jsonl):
    rows = jsonl([{"prompt": "Why?", "chosen": "So.", "rejected": "No."}] * 4)
    result = autoprec(
        "train", recipe(f"task: dpo\nmodel: {base}\ndata: {{path: {rows}, chat_template: {donor}}}\n{SHORT}")
    )
    assert (result.status, "assistant\\nNo.<end>'" in result.err, "did not fall" in result.out) == (0, True, False)


def grpo_recipe(model, jsonl):
    Path("rewards.py").write_text(REWARDS)
    rows = jsonl([{"question": "Why?", "answer": 0.3}, {"question": "How?", "answer": ["a", 1]}] * 4)
    settings = SHORT.replace("}", ", num_generations: 4, max_completion_length: 6}")
    return recipe(f"task: grpo\nmodel: {model}\ndata: {{path: {rows}}}\nreward_funcs: rewards.py:letters\n{settings}")


def test_grpo_raises_the_reward_and_hands_it_the_rows_other_columns(autoprec, tiny, jsonl):
    functions = ["rewards.py:letters", *["rewards.py:nothing"] * (not is_before("trl", "0.28"))]
    words = [f"reward_funcs=[{', '.join(functions)}]", "training.max_steps=16"]
    result = autoprec("train", grpo_recipe(tiny("llama"), jsonl), *words)
    assert result.status == 0, result.err
    scores = json.loads(Path("out/eval_results.json").read_text())
    assert scores["eval_reward"] > scores["eval_reward_before"] + 1
    assert f"eval reward: {scores['eval_reward_before']:.4f} before" in result.out
    assert "prompt    '<turn>user\\nWhy?</s><turn>assistant\\n'" in result.err
    seen = [answer for line in Path("seen.jsonl").read_text().splitlines() for answer in json.loads(line)]
    assert set(map(repr, seen)) == {"0.3", "['a', 1]"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("reward_funcs=null", "needs reward_funcs"),
        ("task=sft", "reward_funcs is for the task grpo"),
        ("reward_funcs=letters", "Write each as file.py:function"),
        ("reward_funcs=reward.py:letters", "reward.py, which does not exist"),
        ("reward_funcs=rewards.py:leters", "Did you mean 'letters'"),
        ("reward_funcs=broken.py:letters", "cannot run"),
        ("reward_funcs=rewards.py:needs_more", "'solution'"),
        ("reward_funcs=rewards.py:wants_text", "a completion is a list of messages"),
        ("reward_funcs=rewards.py:one_number", "it returns 1.0"),
        *[("reward_funcs=rewards.py:nothing", "needs TRL 0.28")] * is_before("trl", "0.28"),
        ("training.warmup_stops=1", "has no such setting"),
        ("training.reward_weights=[1,2]", "one number for each of 1 function"),
        ("training.num_generations=3", "divisible by num_generations"),
        ("training.per_device_eval_batch_size=3", "a multiple of 4"),
        ("training.per_device_train_batch_size=64", "takes 16 prompts"),
        ("data.max_length=3", "no training row fits"),
        ("data.path=[rows.jsonl,row.jsonl]", "Did you mean 'rows.jsonl'"),
        ("data.path=[{pth}]", "Did you mean 'path'"),
        ("data.path=[]", "empty list"),
        ("data.chat_template=chat.jinja", "cannot read the chat template"),
        ("data.chat_template={%for%}", "cannot use the chat template"),
        ("data.chat_template=broken.py", "does not print the messages"),
        ("data.chat_template=base", "that model has none"),
        ("model=base data.chat=true", "Give it one with data.chat_template"),
        ("task=causal_lm data.chat_template=base", "data.chat_template is for the tasks"),
        ("merge=true", "merge is for a LoRA adapter"),
        ("merge=true peft.method=ia3", "merge is for a LoRA adapter"),
        ("merge=soon", "merge is 'soon'; it takes true or false"),
        ("merge=true peft.r=2 training.output_dir=taken", "is not empty"),
    ],
)
def test_a_mistake_shows_before_the_weights_load(autoprec, tiny, base, jsonl, words, cause):
    shutil.copytree(tiny("llama"), "hollow", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("broken.py").write_text("def letters(:")
    Path("taken/merged/mine").mkdir(parents=True)
    result = autoprec("train", grpo_recipe("hollow", jsonl), *words.split(" "))
    assert (result.status, cause in result.err) == (1, True), result.err
