"""`autoprec export` from the command line: what MODEL can be, and what happens to the folder."""

import itertools
import json
import os
import signal
import types

import cases
import pytest
import torch
import transformers as tf
from folders import command, saved
from older_libraries import is_before

from autoprec.tools.export import exporter, first_tokens, job
from autoprec.tools.recipe.owned_files import RECORD_FILE
from benchmarks.export import half_error

TEXT = [{"input_ids": cases.batch()["input_ids"] % 26 + 4}]


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    for name in ("BUILT_IN", "EXTREMES", "HELD_OUT"):
        monkeypatch.setattr(job, name, getattr(job, name)[:1])


def small(**changes):
    return cases.causal(num_hidden_layers=1, **changes).eval()


def overflowing(**changes):
    model = small(**changes)
    model.model.layers[0].mlp.down_proj.weight.data *= 3e7
    return model


def export(capsys, model, out, *words):
    return command(capsys, "export", model, "--out", out, *words)


def reloaded(folder, **options):
    return tf.AutoModelForCausalLM.from_pretrained(folder, **{"dtype": "auto", **options})


def test_the_folder_is_an_ordinary_one_that_is_right_in_fp16(tmp_path, capsys):
    model, out = overflowing(), tmp_path / "new/out"
    source = saved(model, tmp_path / "model")
    # transformers loads these settings, and refuses to save them.
    (tmp_path / "model/generation_config.json").write_text('{"temperature": 0.5}')
    (tmp_path / "rows.txt").write_text("a row of the user's own\n" * 4)
    status, said, progress = export(capsys, source, out, "--data", tmp_path / "rows.txt")
    assert status == 0
    assert all(words in said for words in ("overflows in fp16", "on 2 rows not", "in fp32 ", "in fp16 ", "headroom"))
    assert "positions of shuffled tokens" in said
    assert "tracing the data flow" in progress
    assert sorted(os.listdir(out)) == sorted([RECORD_FILE, *os.listdir(source)])
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    assert reloaded(out).generation_config.temperature == 0.5
    assert half_error(reloaded(out, dtype=torch.float16), model, TEXT) < 0.005
    assert half_error(reloaded(source).half(), model, TEXT) > 1


def test_an_outlier_on_tokens_that_the_text_lacks_is_found(tmp_path, capsys):
    model = overflowing()
    # This tokenizer reads every word of the built-in text as token 3.
    model.model.embed_tokens.weight.data[3] = 0
    for part in (model, cases.tokenizer()):
        part.save_pretrained(tmp_path / "model")
    assert export(capsys, tmp_path / "model", tmp_path / "out")[0] == 0
    assert half_error(reloaded(tmp_path / "out").half(), model, TEXT) < 0.005


def overflowing_in_first_place(token):
    """Attention averages a row's values, so this token's large one is beyond fp16 only where it stands alone."""
    model = small(vocab_size=4096, tie_word_embeddings=False)
    embeddings, attention = model.model.embed_tokens.weight.data, model.model.layers[0].self_attn
    embeddings[:, 0] = 0
    embeddings[token] = torch.eye(len(embeddings[0]))[0] * embeddings[7].norm()
    attention.q_proj.weight.data[:] = attention.v_proj.weight.data[0] = 0
    attention.v_proj.weight.data[0, 0] = 100 / len(embeddings[0]) ** 0.5
    attention.o_proj.weight.data[:, 0] = 0
    attention.o_proj.weight.data[1, 0] = 1000
    return model


def test_a_token_that_overflows_only_in_first_place_is_found(tmp_path, capsys):
    model = overflowing_in_first_place(3001)
    first, later = ([{"input_ids": torch.tensor([ids])}] for ids in ([3001, 7, 8], [7, 3001, 8]))
    source = saved(model, tmp_path / "model")
    assert half_error(reloaded(source).half(), model, later) < 0.005 < half_error(reloaded(source).half(), model, first)
    status, said, _ = export(capsys, source, tmp_path / "out")
    assert (status, "overflows in fp16" in said, "4,096 of 4,096 tokens (100%) were tried" in said) == (0, True, True)
    assert half_error(reloaded(tmp_path / "out").half(), model, first + later) < 0.005


def test_a_first_token_that_no_folding_has_cured_is_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(first_tokens, "_WORST_BATCHES", 0)
    status, _, error = export(capsys, saved(overflowing_in_first_place(3001), tmp_path / "model"), tmp_path / "out")
    assert (status, "on tokens in first place, the model still overflows" in error) == (1, True)


def test_the_share_of_tokens_that_the_time_allowed_is_stated(tmp_path, capsys, monkeypatch):
    # Each batch of 256 takes one second by this clock, and each of the two passes gets half of the time.
    monkeypatch.setattr(first_tokens, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))
    status, said, _ = export(
        capsys, saved(small(vocab_size=4096), tmp_path / "model"), tmp_path / "out", "--seconds", 9
    )
    assert (status, "1,024 of 4,096 tokens (25%) were tried" in said, "others may overflow" in said) == (0, True, True)


def test_a_safe_model_is_reported_as_safe_and_keeps_its_weights_and_dtype(tmp_path, capsys):
    model = small().bfloat16()
    status, said, _ = export(capsys, saved(model, tmp_path / "model"), tmp_path / "out")
    assert (status, "already safe" in said) == (0, True)
    torch.testing.assert_close(reloaded(tmp_path / "out").state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["lm_head"]])
def test_an_unfinished_runs_adapter_is_merged_first(targets, tmp_path, capsys):
    base = saved(overflowing(tie_word_embeddings=True), tmp_path / "base")
    model = cases.lora(reloaded(base), target_modules=targets, lora_alpha=64, task_type="CAUSAL_LM").eval()
    for step in (9, 10, 11):
        model.save_pretrained(tmp_path / f"run/checkpoint-{step}")
    for step in (9, 10):
        (tmp_path / f"run/checkpoint-{step}/trainer_state.json").write_text("{}")
    status, _, progress = export(capsys, tmp_path / "run", tmp_path / "out")
    assert (status, "checkpoint-10" in progress) == (0, True), progress
    assert not (tmp_path / "out/adapter_config.json").exists()
    assert half_error(reloaded(tmp_path / "out").half(), model, TEXT) < 0.005 < half_error(reloaded(base), model, TEXT)


@pytest.mark.parametrize("labels", [None, {"0": "no", "1": "maybe", "2": "yes"}])
def test_a_classifiers_adapter_brings_its_head_and_labels(labels, tmp_path, capsys):
    base = saved(small(pad_token_id=None), tmp_path / "base")
    head = tf.AutoModelForSequenceClassification
    model = cases.lora(head.from_pretrained(base, num_labels=3, pad_token_id=0), task_type="SEQ_CLS").eval()
    model.save_pretrained(tmp_path / "run")
    if labels:
        (tmp_path / "run/id2label.json").write_text(json.dumps(labels))
    assert export(capsys, tmp_path / "run", tmp_path / "out")[0] == 0
    result = head.from_pretrained(tmp_path / "out")
    assert result.config.id2label[2] == ("yes" if labels else "LABEL_2")
    assert half_error(result.half(), model, TEXT) < 0.005


def test_a_4_bit_checkpoint_is_unpacked(tmp_path, capsys):
    packed = cases.quantized(small(hidden_size=64), tmp_path / "whole", bits=4)
    status, _, progress = export(capsys, saved(packed, tmp_path / "packed"), tmp_path / "out")
    assert status == 0, progress
    assert "quantization" not in (tmp_path / "out/config.json").read_text()
    exact = packed.dequantize() if is_before("transformers", "5") else packed.dequantize(torch.float32)
    assert half_error(reloaded(tmp_path / "out").half(), exact.float(), TEXT) < 0.005


def test_a_refusal_or_a_signal_leaves_nothing_behind(tmp_path, capsys, monkeypatch):
    model = small()
    model.model.layers[0].mlp.gate_proj.weight.data *= 1e6
    status, said, error = export(capsys, saved(model, tmp_path / "model"), tmp_path / "new/out")
    assert (status, said) == (1, "")
    assert all(words in error for words in ("model.layers.0.mlp.gate_proj", "silu", "autoprec.protect(model)"))
    monkeypatch.setattr(exporter, "half_answers", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert export(capsys, saved(small(), tmp_path / "model"), tmp_path / "new/out")[0] == 130
    assert os.listdir(tmp_path) == ["model"]


def test_nothing_is_overwritten_unasked_and_other_files_stay(tmp_path, capsys):
    source, out = saved(small(), tmp_path / "model"), tmp_path / "out"
    # No process has this number.
    (out / ".autoprec-export-99999999").mkdir(parents=True)
    for name in ("notes.md", "adapter_config.json", "config.json"):
        (out / name).write_text("mine")
    for target, words, message in [
        (out, [], "is not empty"),
        (source, ["--overwrite"], "would replace the model that it is made from"),
        (out / "notes.md/inside", [], "is not a writable folder"),
    ]:
        status, _, error = export(capsys, source, target, *words)
        assert (status, message in error) == (1, True)
    assert (out / "config.json").read_text() == "mine"
    assert export(capsys, source, out, "--overwrite")[0] == 0
    assert set(os.listdir(out)) == {"notes.md", "_replaced-1", RECORD_FILE, *os.listdir(source)}
    kept = {path.name: path.read_text() for path in (out / "_replaced-1").iterdir()}
    assert kept == {"adapter_config.json": "mine", "config.json": "mine"}


def test_a_folder_that_is_filled_during_the_export_is_not_overwritten(tmp_path, capsys, monkeypatch):
    (out := tmp_path / "out").mkdir()
    monkeypatch.setattr(exporter, "_judge", lambda _: (out / "config.json").write_text("mine"))
    status, _, error = export(capsys, saved(small(), tmp_path / "model"), out)
    assert (status, "is not empty" in error, os.listdir(out)) == (1, True, ["config.json"])


def test_a_model_that_gives_nan_only_with_padding_is_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(job, "HELD_OUT", [("a short one", "so"), ("a much longer one " * 3, "so")])
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
    model = tf.LongT5ForConditionalGeneration(tf.LongT5Config(**sizes, local_radius=3, decoder_start_token_id=0))
    status, _, error = export(capsys, saved(model, tmp_path / "model"), tmp_path / "out")
    assert (status, "holds a constant that fp16 cannot" in error) == (1, True)


@pytest.mark.pretrained
def test_flan_t5_small_is_right_in_plain_fp16(tmp_path, capsys):
    name = "google/flan-t5-small"
    assert export(capsys, name, tmp_path, "--seconds", 2)[0] == 0
    batch = tf.AutoTokenizer.from_pretrained(tmp_path)("Name a fruit.", text_target="A ripe pear.", return_tensors="pt")
    original, published, exported = map(tf.AutoModelForSeq2SeqLM.from_pretrained, (name, name, tmp_path))
    assert half_error(exported.half(), original, [batch]) < 0.01 < half_error(published.half(), original, [batch])


def test_an_adapter_whose_base_has_moved_says_so(tmp_path, capsys):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "gone")}))
    status, _, error = export(capsys, tmp_path, tmp_path / "out")
    assert (status, "change base_model_name_or_path" in error) == (1, True)
