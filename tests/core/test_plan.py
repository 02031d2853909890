"""Plans as users meet them: printed, saved, overridden and reused. And the settings."""

import json
import re

import cases
import pytest
import torch
from support import autoprec_errors, engine_for

from autoprec import AutoPrec, AutoPrecConfig, AutoPrecError, Plan, Policy
from autoprec.core.config import load_config
from autoprec.core.plan.names import abbreviate

BATCH = cases.batch()
WO = "encoder.block.0.layer.1.DenseReluDense.wo"


def plan_of(model, **config):
    return autoprec_errors(model, [BATCH], warmup_steps=1, **config)[1].plan


def test_a_plan_prints_its_reasons_and_survives_a_round_trip(tmp_path):
    plan = plan_of(cases.mt5())
    assert re.search(rf"{WO} +fp32-result +output reaches [\d,]+, and fp16 ends at 65,504", plan.details)
    assert "gradient error against fp32: 0." in str(plan)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan
    saved = json.loads((tmp_path / "plan.json").read_text())
    assert saved["entries"][0]["figures"]["peak"] > 65504
    assert saved["share_16bit"] == 1


def test_alike_layers_are_folded():
    names = [f"h.{index}.mlp.0" for index in (0, 1, 2, 3, 7, 9, 10)]
    assert abbreviate([*names, "head", ""]) == ["h.{0-3,7,9,10}.mlp.0", "head", "(the model)"]


@pytest.mark.parametrize("target", ["same", "merged", "adapted"])
def test_a_saved_plan_serves_inference_with_or_without_adapters(target, tmp_path):
    def adapted():
        return cases.lora(cases.mt5().half())

    plan_of(cases.mt5() if target == "adapted" else adapted()).save(tmp_path / "plan.json")
    model = (adapted().merge_and_unload() if target == "merged" else adapted()).eval()
    engine = AutoPrec(model, config={"plan": tmp_path / "plan.json"})
    with torch.inference_mode():
        found = model(**BATCH).logits.float()
    assert Policy.FP32_RESULT in engine.plan.policies.values()
    engine.remove()
    with torch.no_grad():
        stock, exact = model(**BATCH).logits.float(), model.float()(**BATCH).logits
    assert (found - exact).norm() < 0.01 * exact.norm()
    assert not (stock - exact).norm() < 0.03 * exact.norm()


def test_the_plan_survives_a_cast_of_the_model():
    model = cases.hot_attention("qwen2")
    exact = model(**BATCH).logits
    plan_of(model)
    assert (model.half()(**BATCH).logits - exact).norm() < 0.05 * exact.norm()


def test_a_plan_for_another_model_is_refused():
    plan = plan_of(cases.rare_overflow(), overrides={"model.layers.1.mlp.up_proj": "fp32"})
    with pytest.raises(
        AutoPrecError, match=r"no module 'model.layers.1.mlp.up_proj'. Did you mean 'model.layers.0.mlp.up"
    ):
        engine_for(cases.causal(num_hidden_layers=1), plan=plan)
    with pytest.raises(AutoPrecError, match=r"another model.*other names or sizes"):
        engine_for(cases.causal(hidden_size=64), plan=plan)
    with pytest.raises(AutoPrecError, match="made for fp16, and this run is in bf16"):
        engine_for(cases.causal(), plan=plan, dtype="bf16")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("{}", "no version"),
        ('{"version": 3}', "Upgrade autoprec"),
        ('{"version": 1}', "'dtype' is missing"),
        ('{"version": 1, "dtype": "fp61"}', "Did you mean 'fp16'"),
        ("[" * 100_000, "nested deeper"),
        (" " * 17 * 2**20, "larger than the limit"),
    ],
    ids=range(7),
)
def test_a_broken_plan_file_is_explained(content, message, tmp_path):
    (tmp_path / "plan.json").write_text(content)
    with pytest.raises(AutoPrecError, match=message):
        Plan.load(tmp_path / "plan.json")


def test_overrides_cover_what_is_inside_and_the_more_specific_wins():
    model = cases.lora(cases.causal(), target_modules=["q_proj"])
    seen = {}
    for name in ("q_proj", "k_proj", "v_proj"):
        layer = model.get_submodule(f"base_model.model.model.layers.0.self_attn.{name}")
        layer.register_forward_hook(lambda module, inputs, output, name=name: seen.update({name: output.dtype}))
    overrides = {"*.self_attn.k_proj": "fp16", "model.layers.0": "FP32", "*.self_attn.v_proj": "bfloat16"}
    policies = plan_of(model, overrides=overrides).policies
    found = [
        policies[f"base_model.model.model.layers.0.self_attn.{name}"]
        for name in ("q_proj.base_layer", "k_proj", "v_proj")
    ]
    assert found == [Policy.FP32, Policy.FP16, Policy.BF16]
    assert set(seen.values()) == {torch.float32}, "a wide module gets fp32 from all its children"


def test_a_glob_that_matches_nothing_gets_the_nearest():
    with pytest.raises(AutoPrecError, match=r"Did you mean '\*\.down_proj'"):
        engine_for(cases.causal(), overrides={"*.down_prj": "fp32"})


def test_settings_mean_what_they_say(tmp_path):
    text = "dtype: Float16\r\nallow_bf16: yes\r\ntolerance: 1e-2\r\nplan: plans/a.json\r\n"
    (tmp_path / "config.yaml").write_text(text, encoding="utf-16")
    expected = AutoPrecConfig(torch.float16, True, tolerance=0.01, plan=tmp_path / "plans/a.json")
    assert load_config(tmp_path / "config.yaml") == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"headrom": 8}, "Did you mean 'headroom'"),
        ({"dtype": "fp61"}, "use fp16, bf16 or fp32"),
        ({"headroom": 0.5}, "from 1 to 1024"),
        ({"warmup_steps": 1.5}, "whole number"),
        ({"tolerance": "5%"}, "such as 0.05"),
        ({"on_bad_batch": "ignore"}, "skip or raise"),
        ({"overrides": ["*.wo"]}, "map module-name globs"),
        ("no-such-file.yaml", "cannot read the config file"),
    ],
)
def test_a_wrong_setting_is_explained(config, message):
    with pytest.raises(AutoPrecError, match=message):
        load_config(config)
