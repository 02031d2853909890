"""A check sees what the optimizer sees: every part of the model, the longest inputs, and training's dropout masks."""

import copy
import functools

import cases
import pytest
import torch
import torch.nn.functional as F
from conformance.user_code import FRONT_ENDS, Script
from mechanisms import Positional, rows, squared_error
from support import engine_for, events, logged, loss_of, trained
from torch import nn

from autoprec.precision.planning.parts import Part, worst_part
from autoprec.precision.profiling.conditions import alike_in_any_dtype
from benchmarks.instruments import HostSyncs, gradient_error


def kinds(script, kind):
    return [event["step"] for event in script.events if event["kind"] == kind]


class Gated(nn.Module):
    """Most weights are in a branch that hardly moves the loss, and in which an offset is lost to rounding."""

    def __init__(self, offset, gate=1e-4):
        super().__init__()
        torch.manual_seed(0)
        self.main, self.gate = nn.Linear(16, 16), gate
        self.branch = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 16))
        self.branch[0].bias.data += offset

    def forward(self, values):
        return self.main(values).float() + self.gate * self.branch(values).float()


def branch_errors(script, found):
    pairs = zip(found, script._plain(None), strict=True)
    return [gradient_error(one, {k: g for k, g in exact.items() if "branch" in k}) for one, exact in pairs]


@pytest.mark.parametrize(("front_end", "gate"), [("closure", 1e-4), ("closure", 1e-12), ("accelerate", 1e-4)])
def test_a_part_with_a_faint_gradient_is_as_exact_as_the_rest(front_end, gate, tmp_path):
    script = Script(Gated(300, gate), rows(8, 8, 8, 8), squared_error, "bf16")
    assert max(script.stock_errors()) < 0.02
    assert min(branch_errors(script, script._plain("bf16"))) > 0.5
    plan = script.run(front_end, tmp_path)
    assert max(branch_errors(script, script.found)) < 0.2
    assert list(plan.policies) == ["branch.0"]
    assert " in branch" in plan.entries[0].reason
    assert plan.gradient_error == pytest.approx(script.errors()[1], rel=0.3)


def test_small_tensors_count_once_they_hold_a_hundredth_of_the_weights_together():
    def model(wrong):
        small = [Part(f"layers.{index}.key.weight", 3, float(index < wrong), 1.0) for index in range(200)]
        return [*small, Part("table.weight", 400, 0.0, 1e6)]

    def flat(tensors):
        return [Part(one.name.removeprefix("layers."), one.weights, one.apart, one.size) for one in tensors]

    assert worst_part(flat(model(3))).error == 0
    assert worst_part(flat(model(4))).error == 1
    assert worst_part(model(3)).name == "layers"


def only_biases():
    model = cases.causal("opt", ffn_dim=64, word_embed_proj_dim=32, dropout=0.0)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.endswith("bias"))
    return model


def new_adapter():
    model = cases.lora(cases.causal())
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.zeros_(weight)
    return model


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("model", [only_biases, new_adapter])
def test_gradients_that_are_zero_or_noise_in_fp32_start_no_search(model, dtype):
    engine = engine_for(model := model(), dtype=dtype)
    engine.backward(lambda: loss_of(model, cases.batch()))
    engine.step()
    progress = engine.state_dict()["progress"]
    assert (engine.plan.entries, progress["trials_used"], progress["warmup_left"]) == ((), 0, 0)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_much_longer_input_is_checked_in_its_own_step(front_end, tmp_path):
    script = Script(Positional(), rows(8, 8, 23, 1024, 8, 2048), squared_error, "bf16")
    assert script.stock_errors()[2] < 0.05 < script.stock_errors()[3]
    script.run(front_end, tmp_path)
    assert max(script.errors()) < 0.05
    # The second long batch confirms what the first has shown.
    assert kinds(script, "verify") == [1, 4, 6]


def test_a_closure_that_calls_only_parts_of_the_model_is_checked_again_too(tmp_path):
    script = Script(
        nn.Sequential(Positional()), rows(8, 8, 1024), lambda: lambda m, b: squared_error()(m[0], b), "bf16"
    )
    script.run("closure", tmp_path)
    assert max(script.errors()) < 0.05 < script.stock_errors()[2]


def test_a_long_input_is_found_among_the_batches_that_a_trainer_accumulates(tmp_path):
    batches = [cases.batch(seed, rows=1, length=length) for seed, length in enumerate([8, 8, 8, 8, 64, 8, 8, 64])]
    data = [{key: value[0] for key, value in batch.items()} for batch in batches]
    trainer = trained(cases.causal(), data, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    assert [event["step"] for event in events(tmp_path, "verify")] == [1, 3]
    assert len(logged(trainer)) == 4


def test_a_resumed_run_knows_which_lengths_were_checked_and_needs_no_sync_for_it():
    def step(engine, model, length):
        with HostSyncs() as syncs:
            engine.backward(functools.partial(squared_error(), model, rows(length)[0]))
            engine.step()
        return engine.state_dict()["progress"]["last_check"], syncs.count

    engine = engine_for(model := Gated(0), dtype="bf16")
    step(engine, model, 16)
    resumed = engine_for(other := copy.deepcopy(Gated(0)), dtype="bf16")
    resumed.load_state_dict(engine.state_dict())
    for run in ((engine, model), (resumed, other)):
        found = [step(*run, length) for length in (47, 48, 128, 16)]
        assert [checked for checked, _ in found] == [0, 2, 2, 2]
        assert [syncs for _, syncs in found[2:]] == [1, 1]
    assert resumed.state_dict() == engine.state_dict()


class Cancelling(nn.Module):
    """The tokens that dropout picks get an offset, which the norm removes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.dropout, self.norm = nn.Linear(16, 16), nn.Dropout(0.5), nn.LayerNorm(16)

    def forward(self, values):
        values = self.first(values)
        kept = self.dropout(torch.ones_like(values[..., :1])).clamp(max=1)
        return self.norm(values + 300 * (1 - kept))


@pytest.mark.parametrize("front_end", ["closure", "accelerate"])
def test_an_error_that_only_dropout_brings_about_is_found(front_end, tmp_path):
    script = Script(Cancelling(), rows(8, 8, 8), squared_error, "bf16")
    assert min(script.stock_errors()) > 0.1
    script.run(front_end, tmp_path)
    assert max(script.errors()) < 0.05


@pytest.mark.parametrize("padding", [0, 3])
def test_a_check_draws_the_masks_of_the_real_pass(padding):
    model, masks = cases.causal("gpt2", num_hidden_layers=1).train(), []
    model.transformer.h[0].mlp.dropout.register_forward_hook(lambda *call: seen(call[2] == 0))
    seen, batch = masks.append, cases.batch(left_padding=padding)
    engine = engine_for(model)
    engine.backward(lambda: loss_of(model, batch))
    assert len(masks) >= 3
    assert masks[-1].any()
    assert all(torch.equal(mask, masks[-1]) for mask in masks)


@pytest.mark.parametrize("mask", ["causal", "boolean", "bias"])
def test_attention_in_a_check_is_what_a_cpu_computes_in_training(mask):
    operands = [torch.randn(2, heads, 6, 8, requires_grad=True) for heads in (4, 2, 2)]
    masks = {"boolean": torch.rand(2, 1, 1, 6) > 0.3, "bias": torch.randn(1, 4, 6, 6)}

    def attend():
        torch.manual_seed(0)
        output = F.scaled_dot_product_attention(*operands, masks.get(mask), 0.3, mask == "causal", enable_gqa=True)
        return output, *torch.autograd.grad(output.square().sum(), operands)

    with alike_in_any_dtype():
        found = attend()
    torch.testing.assert_close(found, attend())


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_masks_of_a_check_do_not_depend_on_the_dtype_or_the_kernel(kind, device, monkeypatch):
    def like_cuda(values, p=0.5, training=True, inplace=False):
        if values.dtype is not torch.float32:
            torch.rand(1, device=values.device)
        return stock(values, p, training, inplace)

    stock = F.dropout
    monkeypatch.setattr(F, "dropout", like_cuda)
    model = cases.causal(kind, num_hidden_layers=1, num_key_value_heads=1, attention_dropout=0.1).to(device).train()
    engine = engine_for(model)
    engine.backward(lambda: loss_of(model, cases.batch()))
    assert engine.plan.entries == ()
    assert 0 < engine.plan.gradient_error < 0.01
