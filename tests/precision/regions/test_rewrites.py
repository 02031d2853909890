"""What regions do beyond changing a format: attention, experts, spared casts, and writes into arguments."""

import copy
import pickle
import types

import cases
import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from support import assert_like_fp32, autoprec_errors, engine_for, fp32_gradients, loss_of, stock_error, stock_gradients
from torch import nn

from autoprec import AutoPrec, Plan, Policy
from autoprec._compat.patching import patched
from autoprec.core.plan.plan import Entry
from autoprec.precision.regions.fused_attention import patched_attention
from autoprec.precision.regions.models import Models
from autoprec.precision.regions.resolver import RunPrecision
from benchmarks.instruments import gradient_error, gradients
from benchmarks.kernels import tracing

BATCH = cases.batch()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def plan_for(model, policies):
    entries = tuple(Entry(name, policy, "accuracy", "") for name, policy in policies.items())
    return Plan(Policy.FP16, Models(model, RunPrecision("cpu", Policy.FP16)).identity(), entries, 256.0)


def traced_step(model, engine):
    with tracing(model.parameters()) as trace:
        engine.backward(lambda: loss_of(model, BATCH))
    found = gradients(model)
    assert engine.step()
    return trace, found


def dtypes_of(trace, name):
    return {kernel.dtype for kernel in trace.kernels if name in kernel.name and kernel.flops}


def offset_keys():
    model = cases.causal("gpt2", num_hidden_layers=1, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    model.loss_type = "ForCausalLM"
    attention = model.transformer.h[0].attn
    attention.c_attn.weight.data *= 10
    attention.c_proj.weight.data *= 30
    attention.c_attn.bias.data[32:64] = 2000
    return model


CENTRED = {"transformer.h.0.attn": Policy.CENTRED, "transformer.h.0.attn.c_attn": Policy.FP32_RESULT}


@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled"])
def test_centred_keys_keep_attention_in_the_fused_16_bit_kernel(how, device):
    model = offset_keys().to(device).train()
    exact = fp32_gradients(model, [BATCH])
    assert stock_error(model, BATCH) > 0.1
    engine = engine_for(model, plan=plan_for(model, CENTRED))
    trace, found = traced_step(model, engine)
    if how != "eager":
        if how == "checkpointed":
            model.gradient_checkpointing_enable()
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if how == "compiled" else model
        engine.backward(lambda: loss_of(run, BATCH))
        found = gradients(model)
    assert gradient_error(found, exact) < 0.005
    assert dtypes_of(trace, "attention") == {torch.float16}


class Cancelling(nn.Module):
    """Queries are huge along one direction, in which keys do not differ. It is another one for each head of keys."""

    def __init__(self, key_heads):
        super().__init__()
        direction = F.normalize(torch.randn(key_heads, 1, 16), dim=-1)
        keys = torch.randn(2, key_heads, 64, 16)
        along = direction.repeat_interleave(4 // key_heads, 0) * 3000 * torch.randn(2, 4, 64, 1)
        self.query = nn.Parameter(torch.randn(2, 4, 64, 16) + along)
        self.key = nn.Parameter(keys - keys @ direction.mT * direction)
        self.value = nn.Parameter(torch.randn(2, key_heads, 64, 16))

    def forward(self):
        output = F.scaled_dot_product_attention(self.query, self.key, self.value, is_causal=True, enable_gqa=True)
        return {"loss": output.float().sin().mean()}


@pytest.mark.parametrize(("key_heads", "compiled"), [(4, False), (2, False), (2, True)])
def test_long_rows_whose_scores_cancel_stay_in_the_fused_16_bit_kernel(key_heads, compiled, device):
    model = Cancelling(key_heads).to(device)
    exact = fp32_gradients(model, [{}])
    assert stock_error(model, {}) > 0.1
    engine = engine_for(model, plan=plan_for(model, {"": Policy.CENTRED}))
    with tracing(model.parameters()) as trace:
        engine.backward(lambda: loss_of(model, {}))
    if compiled:
        engine.step()
        engine.backward(lambda: loss_of(torch.compile(model, backend="aot_eager", fullgraph=True), {}))
    assert gradient_error(gradients(model), exact) < 0.01
    assert dtypes_of(trace, "attention") == {torch.float16}


def test_generation_with_a_cache_is_the_same_on_centred_keys():
    model = offset_keys().eval()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    exact = model.generate(BATCH["input_ids"][:1], **options)
    AutoPrec(model, config={"plan": plan_for(model, CENTRED)})
    found = model.generate(BATCH["input_ids"][:1], **options)
    assert torch.allclose(torch.stack(found.logits), torch.stack(exact.logits), atol=2e-3)


def test_fp32_attention_with_grouped_queries_stays_in_the_fused_kernel(device, monkeypatch):
    # On a CPU, the trace picks kernels as torch 2.13 does.
    if device == "cpu":
        monkeypatch.setattr("autoprec.precision.regions.fused_attention.EFFICIENT_TAKES_GROUPS", False)
    model = cases.causal(num_key_value_heads=1).to(device)
    engine = engine_for(model, overrides={"*.self_attn": "fp32"}, warmup_steps=0)
    trace, found = traced_step(model, engine)
    assert dtypes_of(trace, "attention") == {torch.float32}
    assert not dtypes_of(trace, "bmm") - dtypes_of(trace, "attention")
    engine.remove()
    assert gradient_error(found, fp32_gradients(model, [BATCH])) < 0.005


@pytest.mark.parametrize("kind", ["mixtral", "phimoe"])
def test_experts_run_in_16_bits_and_the_plan_knows_its_share(kind, device):
    model = cases.causal(kind, num_local_experts=4).to(device).eval()
    with tracing() as stock:
        stock_gradients(model, BATCH)
    errors, engine = autoprec_errors(model, [BATCH], warmup_steps=1)
    trace, _ = traced_step(model, engine)
    assert_like_fp32(errors)
    assert stock.share_in_16_bits < 0.5 < 0.9 < trace.share_in_16_bits
    assert engine.plan.share_16bit == pytest.approx(trace.share_in_16_bits, abs=0.03)


def test_compiled_experts_run_in_16_bits_too():
    model = cases.causal("mixtral", num_local_experts=4, num_hidden_layers=1)
    exact, engine, graphs = fp32_gradients(model, [BATCH]), engine_for(model, warmup_steps=0), []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    engine.backward(lambda: loss_of(compiled, BATCH))
    grouped = [node for node in graphs[0].graph.nodes if "grouped_mm" in str(node.target)]
    assert {node.meta["example_value"].dtype for node in grouped} == {torch.float16}
    assert gradient_error(gradients(model), exact) < 0.01


def test_experts_stay_in_fp32_where_the_model_turns_autocast_off():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2, 8, 8))

        def forward(self, rows):
            return nn.functional.grouped_mm(rows, self.weight, offs=torch.tensor([3, 8], dtype=torch.int32))

    model, rows = nn.Sequential(Experts()), torch.randn(8, 8)
    AutoPrec(model, config={"dtype": "fp16"})
    assert (model(rows).dtype, model[0](rows).dtype) == (torch.float16, torch.float32)


def test_the_share_counts_a_product_that_the_model_keeps_in_fp32():
    class Stubborn(nn.Linear):
        def forward(self, inputs):
            with torch.autocast("cpu", enabled=False):
                return super().forward(inputs.float())

    model, inputs = nn.Sequential(nn.Linear(16, 16), Stubborn(16, 16)), torch.randn(8, 16, requires_grad=True)
    engine = engine_for(model)
    engine.backward(lambda: model(inputs).square().mean())
    assert (engine.plan.entries, engine.plan.share_16bit) == ((), 0.5)


WIDE = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1}
HEALTHY = {
    "lora": lambda: cases.lora(cases.causal().half()),
    "dora": lambda: cases.lora(cases.causal().half(), use_dora=True),
    "full": lambda: cases.causal(**WIDE),
    "lora-over-fp32": lambda: cases.lora(cases.causal(**WIDE, num_key_value_heads=1)),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_an_empty_plan_gives_stocks_gradients_bit_for_bit(case, device):
    model = HEALTHY[case]().to(device).train()
    # On a T4, stock would run grouped queries in another attention kernel.
    with patched_attention:
        expected = stock_gradients(model, BATCH)
    engine = engine_for(model, plan=plan_for(model, {}))
    engine.backward(lambda: loss_of(model, BATCH))
    assert all(torch.equal(gradient, expected[name]) for name, gradient in gradients(model).items())


def test_a_lora_layer_still_works_outside_autocast_and_nothing_stays_on_it():
    model = HEALTHY["lora"]()
    layer, inputs = model.base_model.model.model.layers[0].mlp.up_proj, torch.randn(2, 32).half()
    expected, attributes, engine = layer(inputs), set(vars(layer)), engine_for(model)
    assert torch.equal(layer(inputs), expected)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(inputs), expected)
    engine.remove()
    assert set(vars(layer)) == attributes


class Filling(nn.Module):
    def forward(self, inputs, out):
        out.copy_(inputs.square())


class Filled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.fill = nn.Linear(8, 8), Filling()

    def forward(self, inputs):
        hidden = self.layer(inputs)
        out = torch.zeros_like(hidden)
        self.fill(hidden, out=out)
        return (out + hidden).float().square().mean()


@pytest.mark.parametrize("compiled", [False, True])
def test_what_a_wide_module_writes_into_its_argument_reaches_the_caller(compiled, device):
    model, inputs = Filled().to(device), torch.randn(4, 8, device=device)
    exact = copy.deepcopy(model)
    (loss := exact(inputs)).backward()
    engine = engine_for(model, overrides={"fill": "fp32"}, warmup_steps=0)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    engine.backward(lambda: run(inputs))
    assert gradient_error(gradients(model), gradients(exact)) < 0.005
    with torch.inference_mode():
        assert float(run(inputs)) == pytest.approx(float(loss.detach()), rel=0.005)


@pytest.mark.parametrize("replaced_first", [True, False])
def test_a_forward_that_goes_around_the_device_map_hook_still_meets_the_root_region(replaced_first):
    model, seen = nn.Sequential(nn.Linear(4, 4)), []
    add_hook_to_module(model, AlignDevicesHook("cpu"))

    def fused(self, inputs):
        seen.append(torch.is_autocast_enabled("cpu"))
        return inputs @ self[0].weight

    engine = None if replaced_first else AutoPrec(model, config={"dtype": "fp16"})
    model.forward = types.MethodType(fused, model)
    if engine is None:
        AutoPrec(model, config={"dtype": "fp16"})
    else:
        engine.load_state_dict(engine.state_dict())
    model(torch.randn(2, 4))
    assert seen == [True]


def test_a_4_bit_layer_computes_alike_whether_or_not_it_is_measured(tmp_path, device):
    model = cases.lora(cases.quantized(cases.causal(num_hidden_layers=1), tmp_path, 4, device)).train()
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32
    engine = engine_for(model, warmup_steps=0)
    trace, measured = traced_step(model, engine)
    engine.backward(lambda: loss_of(model, BATCH))
    assert dtypes_of(trace, "mm") - dtypes_of(trace, "bmm") == {torch.float16}
    assert all(torch.equal(gradient, measured[name]) for name, gradient in gradients(model).items())


@pytest.mark.parametrize("switch", ["allow_tf32", "fp32_precision"])
def test_a_plan_with_an_fp32_module_turns_tf32_off_for_its_passes(switch):
    matmul, convolution = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    allowed = patched(matmul, switch, True) if switch == "allow_tf32" else patched(torch.backends, switch, "tf32")
    models = Models(nn.Sequential(nn.Linear(4, 4)), RunPrecision("cuda", Policy.FP16))
    with patched(matmul, "fp32_precision", "none"), allowed:
        with models.in_a_pass():
            assert matmul.fp32_precision == "tf32"
            models.apply({"0": Policy.FP32})
            assert "tf32" not in (matmul.fp32_precision, convolution.fp32_precision)
        assert matmul.fp32_precision == convolution.fp32_precision == "tf32"
