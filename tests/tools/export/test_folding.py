"""Folding on tiny models with planted outliers, judged on the folder as it is reloaded."""

import copy
import math

import cases
import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from autoprec.tools.export import stress
from autoprec.tools.export.exponents import Exponent
from autoprec.tools.export.exporter import export_model
from autoprec.tools.export.flow import Flow, saved_weights
from autoprec.tools.export.folding import Refusal, _multiply, fold_model
from autoprec.tools.export.settings import marked_settings
from autoprec.tools.export.solver import _Program
from benchmarks import export
from benchmarks.architectures import build, plant


def exported(model, folder, name="llama"):
    """What export reports, and the errors in fp16 before and after it, on fresh batches."""
    seen, unseen, fresh = (export.batches(name, 2, seed) for seed in range(3))
    model.eval()
    outcome = export_model(lambda: copy.deepcopy(model), seen, unseen, folder)
    halves = (copy.deepcopy(model).half(), type(model).from_pretrained(folder).half())
    return outcome, *(export.half_error(half, model, fresh) for half in halves)


@pytest.mark.parametrize("name", ["gemma3_text", "mt5", "gpt2", "bert", "mixtral"])
def test_a_residual_outlier_is_folded_away(name):
    result = export.run(name, "whole layer")
    assert result.stock_error > 0.05
    assert result.error < 0.005


def test_norms_that_add_one_to_their_weight_and_share_an_epsilon_stay_exact(tmp_path):
    outcome, stock, error = exported(cases.gemma3(), tmp_path)
    assert (stock, outcome.folding.settings) == (math.inf, ("rms_norm_eps",))
    assert outcome.fp32_error < 1e-4
    assert error < 0.005
    assert outcome.after.headroom > 4


@pytest.mark.parametrize(
    ("name", "source", "rows", "sink"),
    [
        ("llama", "layers.0.mlp.up_proj", slice(None), "layers.0.mlp.down_proj"),
        ("llama", "layers.0.self_attn.v_proj", slice(None), "layers.0.self_attn.o_proj"),
        ("phi3", "layers.0.mlp.gate_up_proj", slice(64, None), "layers.0.mlp.down_proj"),
        ("gpt_neox", "layers.0.attention.query_key_value", slice(32, 48), "layers.0.attention.dense"),
    ],
)
def test_gated_products_and_values_are_folded_in_fused_layers_too(name, source, rows, sink, tmp_path):
    model = build(name, "sdpa")
    source, sink = map(model.base_model.get_submodule, (source, sink))
    source.weight.data[rows] *= 2**20
    sink.weight.data[:, : source.weight[rows].shape[0]] /= 2**20
    outcome, stock, error = exported(model, tmp_path)
    assert (stock, outcome.fp32_error < 1e-4, error < 0.005) == (math.inf, True, True)


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (lambda: planted("bert"), "bert", r"(?s)in bert.encoder.layer.0.intermediate.dense.*gelu, in"),
        (lambda: cases.hot_attention("qwen2"), "llama", r"(?s)in model.layers.0.self_attn reach.*softmax, in"),
        (lambda: in_stream("opt"), "opt", "self_attn_layer_norm.*cannot scale their epsilon"),
        (lambda: in_stream("llama", spare=nn.Linear(4, 4)), "llama", "never reaches model.spare"),
    ],
)
def test_a_refusal_names_the_modules_and_points_to_protect(make, name, message, tmp_path):
    with pytest.raises(Refusal, match=message) as refusal:
        exported(make(), tmp_path, name)
    assert "autoprec.protect(model)" in str(refusal.value)


def planted(name):
    model = build(name, "sdpa")
    plant(model, cases.batch())
    return model


def in_stream(name, **extra_modules):
    model = build(name, "sdpa")
    export.plant_in_stream(model, export.batches(name, 1, 0)[0], one_channel=True)
    for key, module in extra_modules.items():
        model.base_model.add_module(key, module)
    return model


def test_a_model_that_rounding_ruins_is_refused(tmp_path):
    model = build("gpt2", "sdpa")
    model.transformer.wpe.weight.data += 100
    with pytest.raises(Refusal, match="The cause is rounding"):
        exported(model, tmp_path)


@pytest.mark.slow
def test_a_model_that_rounding_ruins_on_some_tokens_does_not_pass_by_luck():
    assert "too sensitive for fp16" in export.run("gemma3_text", "one channel").refusal
    # With fewer such tokens, the export goes ahead and reports them.
    result = export.run("llama", "one channel")
    assert result.error < 0.005 < 0.02 < result.reported


def test_shuffling_keeps_padding_and_the_ends_of_each_row():
    batch = export.batches("t5", 1, 0)[0]
    [made] = stress._shuffled([batch], tokens=200, tokens_per_batch=1000)
    same = (made["input_ids"].view(3, 4, 16) == batch["input_ids"]).all(0)
    assert same.nonzero().tolist() == [[0, n] for n in (0, 12, 13, 14, 15)] + [
        [r, n] for r in (1, 2, 3) for n in (0, 15)
    ]


def test_logits_whose_width_is_the_rows_length_are_stressed_too(monkeypatch):
    monkeypatch.setattr(stress, "_TOKENS", 1000)
    monkeypatch.setattr(stress, "_LOGITS_PER_BATCH", 1)
    model = tf.ElectraForPreTraining(tf.ElectraConfig(**cases.SIZES)).eval()
    batches = [{"input_ids": torch.randint(3, 60, (40, length))} for length in (3, 4)]
    found = stress.StressTest(model, batches * 2).run(model.half())
    assert (found.positions > 200, found.off, found.failed) == (True, 0, False)


def test_an_epsilon_in_the_code_is_told_from_an_equal_one_in_the_config():
    model = cases.causal(num_hidden_layers=1, rms_norm_eps=1e-5)
    model.model.norm = nn.LayerNorm(32, eps=1e-5)
    flow = Flow(model)
    with marked_settings(model) as marks:
        flow.run(export.batches("llama", 1, 0)[0])
    found = {epsilon.module: str(marks.get(epsilon.value)) for epsilon in flow.finish().epsilons}
    assert (found["model.norm"], found["model.layers.0.input_layernorm"]) == ("None", "rms_norm_eps")
    assert model.config.rms_norm_eps == model.model.layers[0].input_layernorm.variance_epsilon == 1e-5


def test_a_norm_whose_input_cannot_be_scaled_still_has_a_say_in_its_epsilon():
    flow = Flow(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4, elementwise_affine=False)))
    flow.run({"input": torch.randn(2, 4)})
    assert [(epsilon.module, bool(epsilon.variance)) for epsilon in flow.finish().epsilons] == [("2", False)]


def test_a_weight_that_is_not_saved_is_not_folded():
    model = cases.causal()
    model._keys_to_ignore_on_save = {"model.norm.weight"}
    assert set(model.state_dict()) - set(saved_weights(model)) == {"model.norm.weight"}
    assert hasattr(tf.PreTrainedModel, "_keys_to_ignore_on_save")


STEPS = {
    "residual": lambda x, layer: x + layer(x),
    "gate": lambda x, layer: x * layer(x).sigmoid(),
    "relu": lambda x, layer: layer(x).relu() - x,
    "gelu": lambda x, layer: nn.functional.gelu(layer(x)),
    "constant": lambda x, layer: layer(x) + 1,
    "clamp": lambda x, layer: layer(x).clamp(max=0.5),
    "compare": lambda x, layer: torch.where(layer(x) > x, x, -x),
    "norm": lambda x, layer: nn.functional.layer_norm(layer(x), (8,), eps=0.0),
    "halves": lambda x, layer: torch.mul(*layer(x).chunk(2, -1)).repeat(1, 2),
    "overlap": lambda x, layer: torch.cat([(y := layer(x))[:, :4].tanh(), y[:, 2:6]], -1),
    "into a slice": lambda x, layer: ((y := x.clone())[:, :4].copy_(layer(x)[:, 4:]), y)[1],
    "in place": lambda x, layer: ((y := layer(x))[:, :4].mul_(x[:, :4]), y)[1],
    "into zeros": lambda x, layer: torch.zeros_like(x).index_add_(0, torch.arange(len(x)), layer(x)),
    "offset": lambda x, layer: x * (1 + layer.bias) + x @ layer.weight,
    "both ways": lambda x, layer: layer(x) * (1 + layer.bias),
}


class Chain(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.layers = steps, nn.ModuleList(nn.Linear(8, 8) for _ in range(len(steps) + 2))

    def forward(self, x):
        x = self.layers[0](x)
        for step, layer in zip(self.steps, self.layers[1:], strict=False):
            x = STEPS[step](x, layer)
        return self.layers[-1](x)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=4))
def test_any_folding_that_meets_the_demands_keeps_the_function(steps):
    torch.manual_seed(0)
    model, seen, fresh = Chain(steps), torch.randn(6, 8), torch.randn(6, 8)
    expected, flow, program = model(fresh), Flow(model), _Program()
    flow.run({"x": seen})
    demands = flow.finish()
    for exponent in (*demands.equal, *demands.pinned):
        program.require(exponent, 0, 0)
    # Pull every unknown towards a power of its own.
    for part in flow._parts:
        wish = int(torch.randint(-3, 4, ()))
        program.charge(Exponent.of(part), [(wish - 1, 1), (wish, 0), (wish + 1, 1)])
    _multiply(flow.weights, program.solve())
    torch.testing.assert_close(model(fresh), expected, rtol=1e-4, atol=1e-5)


def test_a_safe_model_is_left_as_it_is():
    model = cases.causal()
    before = copy.deepcopy(model.state_dict())
    assert fold_model(model, export.batches("llama", 1, 0)).weights == ()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
