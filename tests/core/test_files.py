"""Config files say what was typed, and plans are read within their limits."""

import json
import tracemalloc

import pytest

from autoprec import AutoPrecConfig, AutoPrecError, Plan
from autoprec.core.config import load_config


def test_a_config_file_is_read_as_typed(tmp_path):
    (tmp_path / "config.yaml").write_text("warmup_steps: 010\nplan: 7\noverrides: {1.10: fp32, on: bf16}")
    expected = AutoPrecConfig(warmup_steps=10, plan=tmp_path / "7", overrides={"1.10": "fp32", "on": "bf16"})
    assert load_config(tmp_path / "config.yaml") == expected


@pytest.mark.parametrize("line", ["dtype:\xa0fp16", "\xa0\xa0dtype:\xa0fp16"])
def test_a_no_break_space_that_breaks_the_yaml_is_named(line, tmp_path):
    (tmp_path / "config.yaml").write_text(f"# Pasted\xa0text\n{line}\nheadroom: 8\n", encoding="utf-8")
    with pytest.raises(AutoPrecError, match="Line 2 has a no-break space"):
        load_config(tmp_path / "config.yaml")


def test_a_config_file_is_decoded_as_data_is(tmp_path):
    (tmp_path / "config.yaml").write_text("plan: café.json\n", encoding="cp1252")
    assert load_config(tmp_path / "config.yaml").plan.name == "café.json"
    (tmp_path / "config.yaml").write_text("\nplan: план.json\n", encoding="cp1251")
    with pytest.raises(AutoPrecError, match="line 2: this is not UTF-8"):
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    "make",
    [
        lambda: "[" + "{}," * 5_000_000 + "0]",
        lambda: json.dumps({"version": 1, "dtype": "x" * 15_000_000}),
        lambda: json.dumps({"version": 1, "entries": [0] * 100_000}),
    ],
    ids=["many values", "a long text", "many entries"],
)
def test_a_swollen_plan_is_refused_in_little_memory(tmp_path, make):
    (tmp_path / "plan.json").write_text(make())
    tracemalloc.start()
    try:
        with pytest.raises(AutoPrecError, match="the limit of"):
            Plan.load(tmp_path / "plan.json")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
