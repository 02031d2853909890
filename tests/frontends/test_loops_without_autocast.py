"""Under `enable`, 16-bit weights keep their updates in any loop, and the script sees stock's objects."""

import copy

import cases
import pytest
import torch
from one_weight import share
from support import trained
from torch import nn

import autoprec
from autoprec.weights import formats, proof

INPUTS = torch.randn(16, 128, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def enabled():
    autoprec.enable()
    yield
    autoprec.disable()


def mlp(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 128)).bfloat16().to(dtype)


def loss(model):
    return nn.functional.mse_loss(model(INPUTS.to(model[0].weight.dtype)).float(), INPUTS.roll(1, 1).float())


def loop(model, optimizer, count=12, autocast=False):
    for _ in range(count):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            value = loss(model)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def movement(model):
    flat = nn.utils.parameters_to_vector
    return (flat(model.parameters()).float() - flat(mlp(torch.float32).parameters())).detach()


class Lion(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            average = self.state[weight].setdefault("average", torch.zeros_like(weight))
            weight.copy_(weight - self.param_groups[0]["lr"] * average.lerp(weight.grad, 0.1).sign())
            average.lerp_(weight.grad, 0.01)


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)]
)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adamax, Lion])
def test_any_optimizer_keeps_its_updates(kind, dtype, autocast, said, request):
    def run(dtype, autocast=False):
        model = mlp(dtype)
        return loop(model, kind(model.parameters(), 1e-6), autocast=autocast)

    true, stock = movement(run(torch.float32)), movement(run(dtype, autocast))
    request.getfixturevalue("enabled")
    model = run(dtype, autocast)
    assert not abs(share(stock, true) - 1) < 0.5
    assert share(movement(model), true) == pytest.approx(1, abs=0.08)
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert said().count(f"this {kind.__name__} keeps extra bits") == (not autocast)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_loop_resumes_its_own_checkpoint_exactly(dtype, enabled):
    first, second = mlp(dtype), mlp(dtype)
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-5) for model in (first, second)]
    loop(first, optimizers[0], 3)
    second.load_state_dict(first.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    assert torch.equal(movement(loop(first, optimizers[0], 3)), movement(loop(second, optimizers[1], 3)))


def test_after_disable_the_optimizer_is_a_stock_one(enabled):
    model = mlp()
    loop(model, optimizer := torch.optim.AdamW(model.parameters(), 1e-6), 2)
    autoprec.disable()
    assert not optimizer._optimizer_step_pre_hooks
    assert optimizer.state_dict()["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_an_update_that_fails_its_proof_leaves_the_loop_as_it_is_written(said, monkeypatch, request):
    def run():
        model = mlp()
        return movement(loop(model, torch.optim.AdamW(model.parameters(), 1e-3), 3))

    stock = run()
    monkeypatch.setattr(formats, "split", lambda values, high, low: high.fill_(torch.nan))
    monkeypatch.setattr(proof, "fault_of_eager_update", proof.fault_of_eager_update.__wrapped__)
    request.getfixturevalue("enabled")
    assert torch.equal(run(), stock)
    assert said().count("Small updates are lost, since the update of 16-bit weights has failed its test on cpu") == 1


def test_lightnings_true_bf16_keeps_its_updates(tmp_path, request):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = mlp(torch.float32)

        def training_step(self, batch):
            return loss(self.model)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-6)

    def run(precision):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", precision=precision, max_epochs=1, default_root_dir=tmp_path, **quiet
        )
        trainer.fit(module := Module(), torch.utils.data.DataLoader(range(12)))
        return movement(module.model)

    true, stock = run("32-true"), run("bf16-true")
    request.getfixturevalue("enabled")
    assert share(stock, true) < 0.1
    assert share(run("bf16-true"), true) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("autocast", [False, True])
def test_code_that_needs_one_dtype_runs_as_in_stock(autocast, enabled):
    model = mlp()
    optimizer, averaged = torch.optim.AdamW(model.parameters(), 1e-4), torch.optim.swa_utils.AveragedModel(model)
    for _ in range(3):
        averaged.update_parameters(loop(model, optimizer, 1, autocast))
        assert model[1](model[0](INPUTS)).dtype is torch.bfloat16
        for state in optimizer.state.values():
            assert {key: one.cpu().dtype for key, one in state.items()} == {
                "step": torch.float32,
                "exp_avg": torch.bfloat16,
                "exp_avg_sq": torch.bfloat16,
            }
    (other := mlp()).load_state_dict(model.state_dict(), assign=True)
    assert torch.allclose(other(INPUTS), averaged(INPUTS), atol=0.05)


def test_after_trainer_a_part_of_the_model_runs_outside_autocast(tmp_path):
    model = cases.causal("gpt2").bfloat16()
    trained(model, cases.rows([cases.batch()] * 2), tmp_path, fp16=False, bf16=True)
    block = model.transformer.h[0]
    assert block.mlp(block.ln_2(torch.ones(1, 2, model.config.hidden_size).bfloat16())).dtype is torch.bfloat16


@pytest.mark.parametrize("autocast", [False, True])
def test_embeddings_that_are_resized_in_mid_run_train_on(autocast, enabled):
    model = cases.causal(hidden_size=128, vocab_size=128).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for size in (128, 160):
        model.resize_token_embeddings(size, mean_resizing=False)
        before, ids = model.get_input_embeddings().weight.data[-1].clone(), torch.arange(size - 8, size)[None].flip(1)
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                value = model(ids, labels=ids).loss
            value.backward()
            # In stock too, a graph that is still there would insist on the old size.
            del value
            optimizer.step()
            optimizer.zero_grad()
        assert not torch.equal(model.get_input_embeddings().weight[-1], before)


def test_a_step_that_names_the_model_acts_on_the_real_weights(request):
    def run(dtype, autocast):
        class Clipping(torch.optim.SGD):
            def step(self):
                nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
                super().step()

        model = mlp(dtype)
        return movement(loop(model, Clipping(model.parameters(), 0.1), autocast=autocast))

    true, stock = run(torch.float32, False), run(torch.bfloat16, True)
    request.getfixturevalue("enabled")
    assert share(stock, true) < 0.5
    assert share(run(torch.bfloat16, True), true) == pytest.approx(1, abs=0.03)


def test_a_compiled_step_keeps_its_updates(request):
    def run(dtype):
        optimizer = torch.optim.AdamW((model := mlp(dtype)).parameters(), 1e-6)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return movement(loop(model, optimizer))

    true, stock = run(torch.float32), run(torch.bfloat16)
    request.getfixturevalue("enabled")
    assert share(stock, true) < 0.5
    assert share(run(torch.bfloat16), true) == pytest.approx(1, abs=0.08)


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("autocast", [False, True])
def test_going_back_to_a_checkpoint_repeats_the_run_exactly(autocast):
    parts = (model := mlp()), torch.optim.AdamW(model.parameters(), 2e-5)
    loop(*parts, 5, autocast)
    saved, first = copy.deepcopy([part.state_dict() for part in parts]), movement(loop(*parts, 5, autocast))
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    assert torch.equal(movement(loop(*parts, 5, autocast)), first)
