"""`autoprec merge`: what ADAPTER can be, what the result holds, and what is refused."""

import copy
import json
import os
import re

import cases
import peft
import pytest
import torch
import transformers as tf
from folders import command, letter_tokenizer, saved

from autoprec.tools import merge

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = cases.batch()["input_ids"] % 26 + 4
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    monkeypatch.setattr(merge, "_ROWS", 2)


def base_in(folder, kind="llama", dtype=torch.bfloat16, **changes):
    return saved(cases.causal(kind, num_hidden_layers=1, hidden_size=128, **changes).to(dtype), folder / "base")


def loaded(folder, **options):
    return tf.AutoModelForCausalLM.from_pretrained(folder, **{"dtype": "auto", **options})


def adapter_in(folder, base, size=1.0, **settings):
    model = cases.lora(base, **{"task_type": "CAUSAL_LM", **settings}).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            weight.data.normal_(std=0.01 * size)
        elif weight.requires_grad and "lora_" not in name:
            weight.data += 0.01 * size * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter")
    return model


def run(capsys, folder, *words):
    return command(capsys, "merge", folder / "adapter", "--out", folder / "out", *words)


def logits(model):
    with torch.no_grad():
        return copy.deepcopy(model).float().eval()(input_ids=TOKENS).logits.flatten()


def error(result, model):
    return (logits(result) - logits(model)).norm() / logits(model).norm()


def test_the_result_has_the_effect_that_stocks_merge_loses_and_says_how_much(tmp_path, capsys):
    base = base_in(tmp_path)
    model = adapter_in(tmp_path, loaded(base), size=0.01)
    status, said, progress = run(capsys, tmp_path)
    assert (status, "--trained-over" in progress) == (0, True), progress
    result, before = loaded(tmp_path / "out"), logits(loaded(base))
    effect = logits(model) - before
    ours, stock = (
        (logits(one) - before).dot(effect) / effect.dot(effect) for one in (result, model.merge_and_unload())
    )
    assert stock < 0.6
    assert ours == pytest.approx(1, abs=0.15)
    assert [float(x) / 100 for x in re.findall(r"([\d.]+)% kept", said)] == pytest.approx(
        [float(ours), float(stock)], abs=0.2
    )
    assert result.dtype is torch.bfloat16
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == letter_tokenizer().get_vocab()
    assert not (tmp_path / "out/adapter_config.json").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True},
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [5, 70]},
        {},
    ],
    ids=str,
)
def test_added_tokens_and_whole_layers_come_along_on_a_tied_model(settings, tmp_path, capsys):
    base = loaded(base_in(tmp_path, tie_word_embeddings=True))
    base.resize_token_embeddings(72, mean_resizing=False)
    model = adapter_in(tmp_path, base, **settings)
    status, _, progress = run(capsys, tmp_path)
    assert status == 0, progress
    assert error(loaded(tmp_path / "out"), model) < 0.01


def test_a_head_that_trained_in_fp32_keeps_its_small_updates(tmp_path, capsys):
    base = base_in(tmp_path)
    model = adapter_in(tmp_path, loaded(base, dtype=torch.float32), size=0.001, modules_to_save=["lm_head"])
    assert run(capsys, tmp_path)[0] == 0
    before, exact = loaded(base).lm_head.weight.float(), model.lm_head.modules_to_save["default"].weight
    ours, nearest = (
        ((one.float() - before) * (exact - before)).sum() / (exact - before).square().sum()
        for one in (loaded(tmp_path / "out").lm_head.weight, exact.bfloat16())
    )
    assert nearest < 0.7 < 0.9 < ours < 1.1


def test_a_classifier_brings_its_head_in_the_dtype_that_is_asked_for(tmp_path, capsys):
    head, base = tf.AutoModelForSequenceClassification, base_in(tmp_path, dtype=torch.float32)
    model = adapter_in(tmp_path, head.from_pretrained(base, num_labels=3), task_type="SEQ_CLS")
    assert run(capsys, tmp_path, "--dtype", "fp16")[0] == 0
    result = head.from_pretrained(tmp_path / "out", dtype="auto")
    assert {weight.dtype for weight in result.parameters()} == {torch.float16}
    assert error(result, model) < 0.005


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.mark.parametrize(
    ("kind", "known_from"), [("llama", "nf4-double"), ("gpt2", "nf4-double"), ("llama", "recipe"), ("gpt2", "base")]
)
def test_an_adapter_is_merged_into_the_quantized_weights_that_it_was_trained_over(kind, known_from, tmp_path, capsys):
    base = base_in(tmp_path, kind)
    packed = loaded(base, quantization_config=tf.BitsAndBytesConfig(**NF4), device_map="cpu")
    if known_from == "base":
        packed = loaded(saved(packed, tmp_path / "packed"), device_map="cpu")
    model = adapter_in(tmp_path, packed)
    if known_from == "recipe":
        (tmp_path / "adapter/autoprec_recipe.yaml").write_text("quantization: {bits: 4, type: nf4, double_quant: true}")
    status, said, progress = run(capsys, tmp_path, *(["--trained-over", known_from] if "nf4" in known_from else []))
    assert (status, "dequantized" in said) == (0, True), progress
    assert "quantization" not in (tmp_path / "out/config.json").read_text()
    wanted, unquantized = model(input_ids=TOKENS).logits.flatten(), loaded(base)
    unquantized = peft.PeftModel.from_pretrained(unquantized, tmp_path / "adapter")
    assert 3 * (logits(loaded(tmp_path / "out")) - wanted).norm() < (logits(unquantized) - wanted).norm()


def test_an_8_bit_base_is_rebuilt_from_its_codes(tmp_path, capsys):
    base = base_in(tmp_path)
    packed = loaded(base, quantization_config=tf.BitsAndBytesConfig(load_in_8bit=True), device_map="cpu")
    codes = packed.model.layers[0].mlp.up_proj.weight
    wanted = (codes.data * (codes.SCB / 127)[:, None]).bfloat16()
    adapter_in(tmp_path, packed, target_modules=["q_proj"])
    assert run(capsys, tmp_path, "--trained-over", "int8")[0] == 0
    assert torch.equal(loaded(tmp_path / "out").model.layers[0].mlp.up_proj.weight, wanted)
    assert not torch.equal(loaded(base).model.layers[0].mlp.up_proj.weight, wanted)


def test_a_model_without_a_tokenizer_is_merged_unmeasured_and_an_untrained_adapter_is_named(tmp_path, capsys):
    adapter_in(tmp_path, loaded(base_in(tmp_path)), size=0)
    assert "never have been trained" in run(capsys, tmp_path)[1]
    for file in (tmp_path / "base").glob("tokenizer*"):
        file.unlink()
    status, said, progress = run(capsys, tmp_path, "--overwrite")
    assert (status, "%" in said, "will not be measured" in progress) == (0, False, True)


def configured(**changes):
    def change(folder):
        file = folder / "adapter_config.json"
        file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))

    return change


FAULTS = {
    "neither a folder": lambda folder: folder.rename(folder.with_name("moved")),
    "is a whole model": lambda folder: (folder.rename(folder.with_name("moved")), saved(cases.causal(), folder)),
    "merges only LoRA": lambda folder: peft.IA3Config(base_model_name_or_path=str(folder / "../base")).save_pretrained(
        folder
    ),
    "missing or damaged": lambda folder: (folder / WEIGHTS).unlink(),
    "copy it again": lambda folder: os.truncate(folder / WEIGHTS, (folder / WEIGHTS).stat().st_size - 100),
    "NaN or infinity": lambda folder: (folder / WEIGHTS).write_bytes(
        (folder / WEIGHTS).read_bytes()[:-4] + b"\xff" * 4
    ),
    "size mismatch": configured(r=8),
    "it lacks": configured(target_modules=["q_proj", "v_proj", "up_proj"]),
    "has no place for": configured(target_modules=["q_proj"]),
    "If it has moved": configured(base_model_name_or_path="/no/such/base"),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_bad_folder_gets_its_cause_and_nothing_is_written(words, tmp_path, capsys):
    adapter_in(tmp_path, loaded(base_in(tmp_path)), target_modules=["q_proj", "v_proj"])
    FAULTS[words](tmp_path / "adapter")
    status, said, message = run(capsys, tmp_path)
    assert (status, said, words in message) == (1, "", True), message
    assert set(os.listdir(tmp_path)) <= {"adapter", "base", "moved"}


def test_nothing_is_overwritten_unasked_and_a_second_merge_gives_the_same_bytes(tmp_path, capsys):
    base = base_in(tmp_path)
    adapter_in(tmp_path, loaded(base))
    assert run(capsys, tmp_path)[0] == 0
    first = (tmp_path / "out/model.safetensors").read_bytes()
    assert "is not empty" in run(capsys, tmp_path)[2]
    assert run(capsys, tmp_path, "--overwrite")[0] == 0
    assert (tmp_path / "out/model.safetensors").read_bytes() == first
    for source in (base, tmp_path / "adapter"):
        assert "would replace" in command(capsys, "merge", tmp_path / "adapter", "--out", source, "--overwrite")[2]
