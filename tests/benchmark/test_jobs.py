"""The benchmark of real jobs, end to end on a tiny random model, and the arithmetic of its tables."""

import json

import pytest
import transformers as tf
from folders import saved
from support import python

pytest.importorskip("trl")

from benchmarks.jobs.tables import warm_up


def test_warm_up_is_the_time_beyond_steady_steps_of_the_same_length():
    tokens = [200, 190, 180, 170, 50, 90, 70, 60, 100, 80]
    steps = [{"tokens": count, "cpu": 0.5 + count / 100} for count in tokens]
    assert warm_up(steps, "cpu") == pytest.approx(0, abs=1e-9)
    steps[1]["cpu"] += 7
    # A slow steady step, such as one with a check, changes nothing.
    steps[6]["cpu"] += 3
    assert warm_up(steps, "cpu") == pytest.approx(7)


@pytest.mark.slow
def test_jobs_are_trained_saved_scored_and_not_repeated(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, out = tmp_path / "model", tmp_path / "out"
    saved(tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=128, **sizes)), model)

    def benchmark(*options):
        fixed = ["--model", model, "--out", out, "--seeds", 1, "--steps", 6, "--held-out", 3]
        return python("-m", "benchmarks.jobs", *fixed, *options, HF_HUB_OFFLINE="1")

    def result(name, method):
        return json.loads((out / f"{name}_chat_1_{method}.json").read_text())

    first = benchmark("--jobs", "lora")
    assert first.returncode == 0, first.stderr
    fp32, stock, own = (result("lora", method) for method in ("fp32", "stock", "autoprec"))
    # In fp32 the trainer's evaluation and the scorer must agree, and a merge loses nothing.
    assert fp32["saved"] < fp32["before"] - 1e-4
    assert [fp32["live"], fp32["merged"]] == pytest.approx([fp32["saved"]] * 2, abs=1e-5)
    for other in (stock, own):
        assert other["before"] == fp32["before"]
        assert other["before"] - other["saved"] == pytest.approx(fp32["before"] - fp32["saved"], rel=0.2)
        assert [step["tokens"] for step in other["steps"]] == [step["tokens"] for step in fp32["steps"]]
        assert other["peak_bytes"] > 0
    assert own["share_16bit"] > 0
    assert "share_16bit" not in stock

    second = benchmark("--jobs", "lora", "dpo", "--methods", "fp32", "--no-memory")
    assert second.returncode == 0, second.stderr
    assert result("lora", "fp32") == fp32
    assert result("dpo", "fp32")["live"] == pytest.approx(result("dpo", "fp32")["saved"], abs=1e-5)
    assert second.stdout.count("| lora | chat, 1 | autoprec |") == 2

    other_settings = benchmark("--jobs", "lora", "--steps", 7)
    assert other_settings.returncode == 1
    assert "is from other settings" in other_settings.stderr
