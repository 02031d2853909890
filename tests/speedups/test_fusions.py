"""Fusions: what is found, that it computes what stock does, and when it stays off."""

import copy
import pickle
from collections import Counter

import cases
import peft
import pytest
import torch
import torch.nn.functional as F
from support import dropping_as_in, engine_for, fp32_gradients, loss_of, stock_gradients, trained
from torch import nn

from autoprec import AutoPrec, Plan
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.precision.profiling.drift import DriftMonitor
from autoprec.precision.profiling.probe import Batch, Prober
from autoprec.precision.regions import regions
from autoprec.speedups import fusions
from benchmarks.estimate import T4
from benchmarks.instruments import gradient_error, gradients
from benchmarks.kernels import tracing

BATCH = cases.batch()
EVERY_KIND = ("lora", "norm", "gated", "rotary", "cross-entropy")
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def kinds_in(model):
    return Counter(found[0] for one in model.modules() if (found := fusions.find(one, fusions.KINDS, ())))


def adapted(base, **settings):
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", **settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.02)
    return model.train()


def warmed_up(model, **config):
    engine = engine_for(model, warmup_steps=1, **config)
    engine.backward(lambda: loss_of(model, BATCH))
    assert engine.step()
    return engine


def gradients_under(engine, model, batch=BATCH):
    torch.manual_seed(1)
    loss = engine.backward(lambda: loss_of(model, batch))
    found = gradients(model)
    assert engine.step()
    return found, loss


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize(
    ("weights", "dtype"), [("fp16", "fp16"), ("fp32", "fp16"), pytest.param("bf16", "bf16", marks=pytest.mark.bf16)]
)
def test_a_fused_lora_step_has_fp32s_loss_and_gradients(weights, dtype, checkpointing, device):
    base = cases.causal("qwen2", num_key_value_heads=1).to(device, DTYPES.get(weights, torch.float32))
    model = adapted(base, lora_dropout=0.25)
    if checkpointing:
        model.enable_input_require_grads()
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    exact = copy.deepcopy(model).float()
    engine = warmed_up(model, dtype=dtype)
    assert engine.plan.fused == EVERY_KIND
    assert Counter(regions.fused_in(model)) == {"lora": 14, "norm": 5, "gated": 2, "rotary": 2, "cross-entropy": 1}
    assert engine.plan.gradient_error < 0.02
    found, loss = gradients_under(engine, model)
    after = torch.rand(1, device=device)
    torch.manual_seed(1)
    with dropping_as_in(DTYPES[dtype]):
        expected = loss_of(exact, BATCH)
        expected.backward()
    assert torch.equal(after, torch.rand(1, device=device))
    assert float(loss) == pytest.approx(expected.item(), rel=1e-3)
    assert gradient_error(found, gradients(exact)) < (0.02 if dtype == "bf16" else 0.003)


def test_lora_is_fused_over_transposed_weights():
    model = adapted(cases.causal("gpt2").half(), lora_dropout=0.25, fan_in_fan_out=True)
    exact, engine = copy.deepcopy(model).float(), warmed_up(model)
    found = gradients_under(engine, model)[0]
    torch.manual_seed(1)
    loss_of(exact, BATCH).backward()
    assert "lora" in engine.plan.fused
    assert gradient_error(found, gradients(exact)) < 0.003


def test_the_gradients_of_fused_layers_are_watched():
    model = adapted(cases.causal().half())
    engine = warmed_up(model)
    monitor = DriftMonitor(engine._session._context.models, engine.plan)
    gradients_under(engine, model)
    monitor.close()
    assert any(name.endswith("base_layer") for name in monitor._gradients)


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_lora_is_fused_over_a_quantized_base(bits, prepared, tmp_path, device):
    base = cases.quantized(cases.causal(hidden_size=64), tmp_path, bits, device)
    model = adapted(peft.prepare_model_for_kbit_training(base) if prepared else base)
    engine = warmed_up(model, fuse=False)
    stock = gradients_under(engine, model)[0]
    engine.remove()
    engine = warmed_up(model)
    assert "lora" in engine.plan.fused
    assert 0 < gradient_error(gradients_under(engine, model)[0], stock) < (0.03 if bits == 8 else 0.005)


def test_without_fuse_the_gradients_are_stocks_and_the_step_takes_more():
    model, traces = adapted(cases.causal(hidden_size=128).half(), lora_dropout=0.1), {}
    for fuse in (False, True):
        engine = warmed_up(model, fuse=fuse)
        found, scale = gradients_under(engine, model)[0], engine.scaler.get_scale()
        with engine._session.computing(), tracing(model.parameters()) as traces[fuse]:
            loss_of(model, BATCH).backward()
        model.zero_grad()
        engine.remove()
        torch.manual_seed(1)
        assert (gradient_error(found, stock_gradients(model, BATCH, scale)) == 0) != fuse
    assert T4.seconds(traces[True]) < 0.8 * T4.seconds(traces[False])
    assert traces[True].saved_bytes < 0.75 * traces[False].saved_bytes


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text", "olmo2", "gpt_neox", "cohere"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_model_that_trains_all_its_weights(kind, dtype):
    model = cases.causal(kind, hidden_size=128, head_dim=64, num_hidden_layers=1).to(dtype)
    for weight in (one for one in model.parameters() if one.ndim == 1):
        weight.data.add_(torch.randn_like(weight) / 4)
    exact, engine = fp32_gradients(model, [BATCH]), warmed_up(model, dtype="bf16")
    # Cohere's norm subtracts the mean, and it rotates neighbours.
    assert ("norm" in engine.plan.fused) == ("rotary" in engine.plan.fused) == (kind not in ("gpt_neox", "cohere"))
    assert gradient_error(gradients_under(engine, model)[0], exact) < 0.015


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.tiny, self.calls, self.log = nn.Parameter(torch.ones(8)), 1e-5, 0, []

    def forward(self, x):
        return x / torch.sqrt((x * x).mean(-1, keepdim=True) + self.tiny) * (1 + self.gain)


class Counting(Scale):
    def forward(self, x):
        self.calls += 1
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny) * self.gain


class Logging(Scale):
    def forward(self, x):
        self.log.append(x)
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny) * self.gain


class RMSNormThatClamps(Scale):
    def forward(self, x):
        return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny) * self.gain).clamp(-1e4, 1e4)


class RMSNormWithEpsilonOutside(Scale):
    def forward(self, x):
        return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.tiny) * self.gain


class RMSNormWithDropout(Scale):
    def forward(self, x):
        return F.dropout(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny) * self.gain, 0.1, self.training)


def test_a_norm_is_found_by_what_it_computes():
    assert kinds_in(Scale()) == {"norm": 1}
    for kind in (Counting, Logging, RMSNormThatClamps, RMSNormWithEpsilonOutside, RMSNormWithDropout):
        module = kind().eval()
        assert not kinds_in(module)
        assert (module.calls, module.log) == (0, [])


def test_a_module_with_another_librarys_forward_is_left_alone():
    model, calls = adapted(cases.causal().half()), []
    norm, layer = model.model.model.norm, model.model.model.layers[0]
    layer.mlp.forward = lambda x: calls.append("early") or type(layer.mlp).forward(layer.mlp, x)
    engine = warmed_up(model)
    assert {one.kind: one.modules for one in engine.plan.fusions}["gated"] == 1
    norm.forward = lambda x: calls.append("late") or type(norm).forward(norm, x)
    calls.clear()
    gradients_under(engine, model)
    assert calls == ["early", "late"]


@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default", ".lora_B.default", ".lora_dropout.default"])
def test_hooks_fire_and_see_what_they_see_in_stock(part):
    model = adapted(cases.causal().half(), lora_dropout=0.1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    stock, engine, seen = copy.deepcopy(model), warmed_up(model), []
    for one in (model, stock):
        hooked = one.get_submodule(f"base_model.model.model.layers.0.self_attn.q_proj{part}")
        hook = hooked.register_forward_hook(lambda module, inputs, output: seen.append(output))
        torch.manual_seed(1)
        with rehearsal("cpu", torch.float16):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(one, BATCH)
            # The checkpoint must repeat its layer as it ran.
            hook.remove()
            loss.backward()
    assert engine.plan.fused == EVERY_KIND
    assert gradient_error({"": seen[0].detach()}, {"": seen[1].detach()}) < 0.002


def test_variants_and_switched_adapters_run_as_they_are_written():
    assert "lora" not in kinds_in(adapted(cases.causal(), use_dora=True))
    assert "lora" not in kinds_in(adapted(cases.causal(attention_bias=True, mlp_bias=True), bias="all"))
    assert "lora" not in kinds_in(adapted(cases.causal(attention_bias=True, mlp_bias=True), lora_bias=True))
    model = adapted(cases.causal().half())
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    stock = copy.deepcopy(model).float()
    warmed_up(model)
    for change in (
        lambda one: one.base_model.set_adapter(["default", "other"]),
        lambda one: one.base_model.disable_adapter_layers(),
        lambda one: (one.base_model.enable_adapter_layers(), one.set_adapter("other")),
        lambda one: one.merge_adapter(),
    ):
        change(model), change(stock)
        found, expected = (one(**BATCH).logits.detach() for one in (model, stock))
        assert gradient_error({"": found}, {"": expected}) < 0.003


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_the_loss_is_exact_for_confident_unlikely_and_ignored_tokens(dtype):
    logits, labels = torch.randn(4, 50_000).to(dtype), torch.tensor([0, 1, -100, 3])
    logits[0, 0], logits[1, 1], logits[3, 5:9] = 19, -20, -torch.inf
    found, expected = logits.clone().requires_grad_(), logits.double().requires_grad_()
    loss = fusions.cross_entropy._causal_loss(None, False, found, None, 50_000, shift_labels=labels)
    true = F.cross_entropy(expected, labels)
    for one in (loss, true):
        (one * 2**15).backward()
    assert loss.item() == pytest.approx(true.item(), rel=1e-4)
    assert not found.grad[2].any()
    assert max(gradient_error({"": found.grad[row]}, {"": expected.grad[row]}) for row in (0, 1, 3)) < 0.006


def test_second_derivatives_and_batches_of_gradients():
    model = adapted(cases.causal(attention="eager").half(), lora_dropout=0.1)
    exact, engine, found = copy.deepcopy(model).float(), warmed_up(model), []
    for one in (model, exact):
        weights = [weight for weight in one.parameters() if weight.requires_grad]
        torch.manual_seed(1)
        with engine._session.computing():
            loss = loss_of(one, BATCH) * 64
            both = torch.autograd.grad(
                loss, weights, torch.tensor([1.0, 2.0]), is_grads_batched=True, retain_graph=True
            )
            first = torch.autograd.grad(loss, weights, create_graph=True)
            second = torch.autograd.grad(sum(each.square().sum() for each in first), weights)
        found.append([dict(enumerate(both)), dict(enumerate(second))])
    assert engine.plan.fused == EVERY_KIND
    assert max(map(gradient_error, *found)) < 0.01


def test_a_fusion_that_is_further_off_is_dropped_alone(monkeypatch, said):
    model, stock = adapted(cases.causal().half()), F.rms_norm
    engine = warmed_up(model, verify_every=1)
    monkeypatch.setattr(F, "rms_norm", lambda *args: stock(*args) * 1.02)
    found = gradients_under(engine, model)[0]
    assert engine.plan.fused == tuple(kind for kind in EVERY_KIND if kind != "norm")
    assert "step 2: no longer fused: 5 RMS norms, as the gradient error would rise from" in said()
    assert "not fused: 5 RMS norms" in engine.plan.details
    engine.remove()
    assert gradient_error(found, fp32_gradients(model, [BATCH])) < 0.003


def test_a_fusion_that_the_device_runs_slower_is_dropped(device, monkeypatch):
    # The passes really run. Their time is made up.
    timed = Prober.seconds
    monkeypatch.setattr(Prober, "seconds", lambda *args: timed(*args) * 0 + (1.5 if "gated" in args[-1] else 1))
    monkeypatch.setattr("autoprec.precision.tuning.trials.has_clock", lambda device: True)
    engine = warmed_up(adapted(cases.causal(hidden_size=512, intermediate_size=4096).half().to(device)))
    assert "not fused: 2 gated products, as a fused pass took 50% longer" in engine.plan.details
    assert len(engine.plan.fused) == 4
    assert "A step takes about as long as stock's (measured" in str(engine.plan)


def test_a_saved_plan_and_a_pickle_keep_their_fusions(tmp_path):
    model = adapted(cases.causal().half())
    fresh, engine = copy.deepcopy(model), warmed_up(model)
    assert "fused, to save time and memory: 14 LoRA layers, 5 RMS norms, 2 gated products" in engine.plan.details
    assert engine.plan.estimate.cost < engine.plan.estimate.unfused_cost
    engine.plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == engine.plan
    assert torch.equal(loss_of(pickle.loads(pickle.dumps(model)), BATCH), loss_of(model, BATCH))
    for fuse in (True, False):
        again = engine_for(fresh, plan=tmp_path / "plan.json", fuse=fuse)
        assert bool(regions.fused_in(fresh)) == bool(again.plan.fusions) == fuse
        again.remove()
    AutoPrec(fresh, None, {"plan": engine.plan})
    assert not regions.fused_in(fresh)


def test_a_module_with_a_policy_of_its_own_is_not_fused():
    model = adapted(cases.causal().half())
    engine = warmed_up(model, overrides={"*layers.0.mlp.up_proj.lora_B*": "fp32", "*.model.norm": "fp32"})
    counts = {one.kind: one.modules for one in engine.plan.fusions}
    assert (counts["lora"], counts["norm"]) == (13, 4)


def test_trainer_makes_no_fp32_copy_of_logits_that_nothing_reads(tmp_path, monkeypatch):
    shapes, cast = [], torch.Tensor.to

    def noting(tensor, *args, **kwargs):
        if args == (torch.float32,) and tensor.dtype is torch.float16:
            shapes.append(tuple(tensor.shape))
        return cast(tensor, *args, **kwargs)

    trainer = trained(adapted(cases.causal(vocab_size=80).half()), cases.rows([BATCH] * 2), tmp_path)
    monkeypatch.setattr(torch.Tensor, "to", noting)
    trainer.train()
    assert (4, 12, 80) not in shapes
    assert trainer.predict(cases.rows([BATCH])).predictions[0].dtype == "float32"
    assert (4, 12, 80) in shapes


def test_fusions_wait_for_a_graph_of_another_optimizer():
    first = adapted(cases.causal().half())
    first.gradient_checkpointing_enable()
    weights = [weight for weight in first.parameters() if weight.requires_grad]
    optimizers = [torch.optim.SGD(weights[start::2], 0.0) for start in (0, 1)]
    session = AutoPrec(first, optimizers, {"dtype": "fp16"})._session
    for optimizer, is_fused in zip(optimizers, (False, True), strict=True):
        with session.computing():
            session.backward(session.forward(Batch(lambda: loss_of(first, BATCH))))
        session.update(optimizer)
        session.close_step(clear=True)
        assert bool(regions.fused_in(first)) == is_fused


class ChunkedLoss(torch.autograd.Function):
    """As Liger's are built: it takes the gradient of each chunk in the forward pass."""

    @staticmethod
    def forward(ctx, hidden, weight, targets):
        of_chunk = torch.func.grad_and_value(lambda rows, own: F.cross_entropy(rows @ weight.T, own, reduction="sum"))
        parts, losses = zip(*map(of_chunk, hidden.chunk(3), targets.chunk(3)), strict=True)
        ctx.save_for_backward(torch.cat(parts) / len(targets))
        return sum(losses) / len(targets)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient, None, None


def test_under_a_chunked_loss_a_run_is_verified_and_fused():
    def loss(model):
        hidden = model.get_base_model().model(BATCH["input_ids"]).last_hidden_state
        return ChunkedLoss.apply(hidden.flatten(0, 1), model.lm_head.weight, BATCH["input_ids"].flatten())

    model = adapted(cases.causal().half())
    loss(exact := copy.deepcopy(model).float()).backward()
    engine = engine_for(model, warmup_steps=1)
    for _ in range(2):
        engine.backward(lambda: loss(model))
        assert gradient_error(gradients(model), gradients(exact)) < 0.005
        assert engine.step()
    assert engine.plan.gradient_error < 0.005
    assert "lora" in regions.fused_in(model)


def test_a_compiled_model_is_verified_and_not_fused():
    engine = warmed_up(torch.compile(adapted(cases.causal(num_hidden_layers=1).half()), backend="eager"))
    assert (engine.plan.fusions, engine.plan.gradient_error < 0.005) == ((), True)
