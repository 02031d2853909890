"""What scripts do to weights that stay in 16 bits: before a run's steps, between them, and after them."""

import copy

import cases
import pytest
import torch
from one_weight import exact, share
from support import same_weights, trained, weights
from torch import nn

from autoprec import AutoPrec
from autoprec.weights.saving import BITS_KEY

BF16 = {"dtype": "bf16"}


def mlp(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 128)).bfloat16().to(dtype)


def loss(model, seed):
    inputs = torch.randn(16, 128, generator=torch.Generator().manual_seed(seed)).bfloat16().float()
    return nn.functional.mse_loss(model(inputs.to(model[0].weight.dtype)).float(), inputs.roll(1, 1))


def steps(engine, model, seeds, factor=1.0):
    for seed in seeds:
        engine.backward(lambda seed=seed: factor * loss(model, seed))
        assert engine.step()


def stock_steps(optimizers, model, seeds, factor=1.0):
    for seed in seeds:
        (factor * loss(model, seed)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_a_trainer_that_trains_again_keeps_its_16_bits_and_resumes_exactly(tmp_path):
    model = cases.causal(hidden_size=128, intermediate_size=128, num_hidden_layers=1).bfloat16()
    rows = cases.rows([cases.batch(seed) for seed in range(4)])
    settings = {"learning_rate": 1e-5, "save_strategy": "steps", "save_steps": 2, "fp16": False, "bf16": True}
    trainer = trained(model, rows, tmp_path, **settings)
    whole = weights(model)
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert model.model.layers[0].mlp.up_proj.weight.dtype is torch.bfloat16
    assert same_weights(weights(model), whole)


def test_a_new_optimizer_in_each_round_moves_the_weights_as_far_as_fp32_does():
    updates = {}
    for name in ("fp32", "stock", "autoprec"):
        model = mlp(torch.float32 if name == "fp32" else torch.bfloat16)
        for start in range(0, 60, 5):
            optimizer, seeds = torch.optim.AdamW(model.parameters(), 1e-6), range(start, start + 5)
            if name == "autoprec":
                steps(engine := AutoPrec(model, optimizer, BF16), model, seeds)
                engine.remove()
            else:
                stock_steps([optimizer], model, seeds)
        updates[name] = (model[3].weight.float() - mlp()[3].weight.float()).detach()
    true = updates["fp32"]
    kept = {name: float((update * true).sum() / true.square().sum()) for name, update in updates.items()}
    assert kept["stock"] < 0.05
    assert kept["autoprec"] == pytest.approx(1, abs=0.15)
    # Rounding steps are up to 0.0005 here. None has taken one in every round.
    assert updates["autoprec"].abs().max() < 0.002


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.RAdam])
def test_an_optimizer_with_scalars_in_its_state_resumes_exactly(kind):
    def start():
        model = mlp()
        return model, (optimizer := kind(model.parameters(), 1e-5)), AutoPrec(model, optimizer, BF16)

    first, second = start(), start()
    steps(first[2], first[0], range(2))
    for saved, loading in zip(first, second, strict=True):
        loading.load_state_dict(copy.deepcopy(saved.state_dict()))
    for model, _, engine in (first, second):
        steps(engine, model, range(2, 4))
    assert torch.equal(*(exact(optimizer, model[0].weight) for model, optimizer, _ in (first, second)))


def test_fp32_storage_takes_in_the_extra_bits_of_a_checkpoint():
    model, other = mlp(), mlp()
    optimizer, resumed = (torch.optim.AdamW(one.parameters(), 1e-7) for one in (model, other))
    steps(AutoPrec(model, optimizer, BF16), model, range(2))
    AutoPrec(other, resumed, {**BF16, "storage": "fp32"})
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved := optimizer.state_dict())
    assert torch.equal(other[0].weight, exact(optimizer, model[0].weight).float())
    assert not torch.equal(other[0].weight, model[0].weight.float())
    assert BITS_KEY not in resumed.state[other[0].weight]
    assert BITS_KEY in saved["state"][0]


def test_a_weight_that_is_given_transposed_memory_still_trains():
    model = mlp()
    engine = AutoPrec(model, torch.optim.AdamW(model.parameters(), 1e-3), BF16)
    steps(engine, model, range(2))
    before = model[3].weight.data = model[3].weight.data.t()
    before = before.clone()
    steps(engine, model, range(2, 4))
    assert (model[3].weight != before).float().mean() > 0.8


def test_an_fp32_average_can_be_swapped_in_and_out():
    ends = []
    for swaps in (False, True):
        model = mlp()
        engine = AutoPrec(model, torch.optim.AdamW(model.parameters(), 1e-4), BF16)
        steps(engine, model, range(2))
        own = copy.deepcopy(model.state_dict())
        for state in [{name: values.float() * 1.01 for name, values in own.items()}, own] * swaps:
            model.load_state_dict(state)
        steps(engine, model, range(2, 4))
        ends.append(weights(model))
        assert model[0].weight.dtype is torch.bfloat16
    assert same_weights(*ends)


def test_an_fp32_checkpoint_is_loaded_whole_in_mid_run():
    model, old = mlp(), mlp(torch.float32)
    optimizer, old_optimizer = (torch.optim.AdamW(one.parameters(), 1e-4) for one in (model, old))
    stock_steps([old_optimizer], old, range(2))
    engine = AutoPrec(model, optimizer, BF16)
    steps(engine, model, range(2))
    model.load_state_dict(old.state_dict())
    optimizer.load_state_dict(old_optimizer.state_dict())
    assert same_weights(weights(model), weights(old))


def test_an_fp16_weight_that_is_unfrozen_in_place_of_another_keeps_its_small_gradients():
    found = []
    for dtype in (torch.float32, torch.float16):
        model = mlp(dtype).requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        engine = AutoPrec(model, optimizer, {"dtype": "fp16" if dtype is torch.float16 else "fp32"})
        model[0].weight.requires_grad_(True)
        steps(engine, model, range(3), 1e-5)
        model[0].weight.requires_grad_(False)
        model[3].weight.requires_grad_(True)
        engine.backward(lambda model=model: 1e-5 * loss(model, 0))
        found.append(model[3].weight.grad.float())
    assert (found[0].half() - found[0]).norm() > 0.2 * found[0].norm()
    assert (found[1] - found[0]).norm() < 0.02 * found[0].norm()


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda weights: torch.optim.RMSprop(weights, 1e-6, alpha=0.9, centered=True), torch.bfloat16),
        (lambda weights: torch.optim.LBFGS(weights, 1e-3, max_iter=1), torch.float32),
    ],
)
def test_only_an_optimizer_that_cannot_be_given_copies_has_its_weights_upcast(make, dtype):
    model = mlp()
    engine = AutoPrec(model, make(model.parameters()), BF16)
    engine.backward(lambda: loss(model, 0))
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    assert ("LBFGS, as it is set up, cannot be given fp32 copies" in engine.plan.details) == (dtype is torch.float32)


def test_weights_that_no_optimizer_holds_keep_their_dtype():
    model = mlp()
    steps(AutoPrec(model, torch.optim.AdamW(model[3].parameters()), BF16), model, range(2))
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def convolutions(dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 32, 3))
    return model.bfloat16().to(dtype, memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "config", [BF16, {**BF16, "overrides": {"0": "fp32"}}, {**BF16, "overrides": {"1": "fp32"}}, {"dtype": "fp16"}]
)
def test_convolutions_and_batch_norms_keep_their_dtype_and_layout(config, device):
    inputs, found = torch.randn(4, 32, 8, 8).bfloat16().to(device), {}
    for name in ("fp32", "stock", "autoprec"):
        model = convolutions(torch.float32 if name == "fp32" else torch.bfloat16).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-6)
        engine = AutoPrec(model, optimizer, config) if name == "autoprec" else None

        def loss(model=model):
            return (model(inputs.to(model[0].weight.dtype)).float() - inputs[..., :4, :4]).square().mean()

        for _ in range(6):
            engine.backward(loss) if engine else loss().backward()
            engine.step() if engine else (optimizer.step(), optimizer.zero_grad())
        found[name] = (
            model[3].weight.detach().cpu() - convolutions(torch.float32)[3].weight.detach(),
            model[1].running_var,
        )
    plain = convolutions().state_dict()
    assert [(x.dtype, x.stride()) for x in model.state_dict().values()] == [
        (x.dtype, x.stride()) for x in plain.values()
    ]
    assert share(found["stock"][0], found["fp32"][0]) < 0.2
    assert share(found["autoprec"][0], found["fp32"][0]) == pytest.approx(1, abs=0.08)
    assert torch.allclose(found["autoprec"][1].float(), found["fp32"][1], rtol=0.04)
    assert engine.plan.gradient_error < 0.05


OPTIMIZERS = {
    "one for some weights": lambda model: [torch.optim.AdamW(model[3].parameters(), eps=1e-4)],
    "one for each shape": lambda model: [
        torch.optim.Muon([weight for weight in model.parameters() if weight.ndim == 2]),
        torch.optim.AdamW([weight for weight in model.parameters() if weight.ndim == 1], eps=1e-3),
    ],
    "fused": lambda model: [torch.optim.AdamW(model.parameters(), fused=True)],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_after_remove(name, dtype):
    model = mlp(dtype)
    optimizers = OPTIMIZERS[name](model)
    engine = AutoPrec(model, optimizers, {"dtype": "fp16" if dtype is torch.float16 else "bf16"})
    steps(engine, model, range(2))
    model.requires_grad_(False)
    engine.remove()
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    before = loss(model, 0)
    stock_steps(optimizers, model.requires_grad_(True), [0] * 3)
    assert loss(model, 0) < before
