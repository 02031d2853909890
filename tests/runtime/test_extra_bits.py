"""16-bit values with extra bits, and the optimizers that update them piece by piece."""

import copy

import pytest
import torch
import transformers as tf
from torch import nn

from autoprec import AutoPrec
from autoprec.runtime import extra_bits, piecewise
from autoprec.runtime.stored_weight import BITS_KEY
from benchmarks.instruments import gradient_error

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("width", [8, 16])
def test_a_value_is_its_nearest_16_bits_and_the_rest(dtype, width, device):
    values = (torch.rand(100_000) + 0.5) * 2.0 ** torch.randint(-10, 10, (100_000,)) * torch.randn(100_000).sign()
    # Ties, and the two sides of a power of two.
    half = torch.finfo(dtype).eps / 2
    values[:6] = torch.tensor([1 + half, 1 + 3 * half, -1 - half, 1 - half / 4, 2 - half / 2, 0.0])
    values = values.to(device)
    high = torch.empty_like(values, dtype=dtype)
    low = extra_bits.words(extra_bits.zeros(high, width))
    extra_bits.split(values.clone(), high, low)
    assert ((high.float() - values).abs() <= (values.to(dtype).float() - values).abs()).all()
    most = values.abs() * torch.finfo(dtype).eps / 256 if width == 8 else 0
    assert ((extra_bits.join(high, low) - values).abs() <= most).all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_weight_that_is_set_to_zero_or_becomes_nan_stays_so(dtype):
    high, low = torch.tensor([0.0, -0.0, 1.0], dtype=dtype), torch.tensor([-100, -100, 0], dtype=torch.int8)
    values = extra_bits.join(high, low, step=3)
    # CUDA's NaN has every bit set.
    values.view(torch.int32)[2] = 0x7FFFFFFF
    extra_bits.split(values, high, low)
    assert high[:2].tolist() == [0, 0]
    assert high[2].isnan()


def test_scattered_bits_change_no_weight():
    high = torch.cat([torch.randn(70_000), torch.tensor([0.0, 1.0, -2.0] * 100)]).bfloat16()
    extra = extra_bits.zeros(high, 16)
    extra_bits.scatter(high, extra)
    values, again = extra_bits.join(high, extra_bits.words(extra)), torch.empty_like(high)
    assert (values != high).float().mean() > 0.99
    extra_bits.split(values, again, extra_bits.words(extra))
    assert torch.equal(again, high)


def bnb(name):
    return lambda weights: getattr(pytest.importorskip("bitsandbytes").optim, name)(weights, 1e-5)


OPTIMIZERS = {
    "AdamW, fused": lambda weights: torch.optim.AdamW(weights, 1e-5, fused=True),
    "AdamW, foreach": lambda weights: torch.optim.AdamW(weights, 1e-5, foreach=True, weight_decay=0.5),
    "AdamW, plain": lambda weights: torch.optim.AdamW(weights, 1e-6, foreach=False, amsgrad=True),
    "NAdam": lambda weights: torch.optim.NAdam(weights, 1e-5),
    "RAdam": lambda weights: torch.optim.RAdam(weights, 1e-4),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, 1e-6, momentum=0.5),
    "SGD": lambda weights: torch.optim.SGD(weights, 1e-3),
    "SGD with momentum": lambda weights: torch.optim.SGD(weights, 1e-4, momentum=0.9, nesterov=True),
    "Adafactor": lambda weights: torch.optim.Adafactor(weights, 1e-4),
    "transformers' Adafactor": lambda weights: tf.optimization.Adafactor(
        weights, 1e-5, beta1=0.9, relative_step=False, scale_parameter=False
    ),
    "Muon": lambda weights: torch.optim.Muon(weights, 1e-4),
    "8-bit": bnb("AdamW8bit"),
    "paged 8-bit": bnb("PagedAdamW8bit"),
    "paged 32-bit": bnb("PagedAdamW32bit"),
    "8-bit Lion": bnb("Lion8bit"),
}


def layer(dtype, device="cpu"):
    """Its weight is updated in two pieces, the second of which ends in a part of a block."""
    torch.manual_seed(0)
    model = nn.Linear(200, 181, bias=False)
    nn.init.normal_(model.weight, std=0.02)
    return model.bfloat16().to(device, dtype)


def loss_at(step, model):
    """Its gradient does not depend on the weights, so only the update can differ between two runs."""
    generator, device = torch.Generator().manual_seed(step), model.weight.device
    gradient = torch.randn(200, 181, generator=generator) + torch.linspace(-0.5, 0.5, 181)
    inputs = torch.eye(200, device=device, dtype=model.weight.dtype)
    return (model(inputs).float() * (gradient.bfloat16().float() / 256).to(device)).sum()


def train(model, optimizer, steps, engine=None):
    for step in steps:
        if engine:
            engine.backward(lambda step=step: loss_at(step, model))
            assert engine.step()
        else:
            loss_at(step, model).backward()
            optimizer.step()
            optimizer.zero_grad()


def whole(model, optimizer):
    extra = optimizer.state[model.weight].get(BITS_KEY)
    values = model.weight.detach().flatten()
    return values.double() if extra is None else extra_bits.join(values, extra_bits.words(extra)).double()


def update_of(make, dtype, device, config=None, steps=20):
    model = layer(dtype, device)
    optimizer = make(model.parameters())
    engine = config and AutoPrec(model, optimizer, config)
    train(model, optimizer, [0], engine)
    start = whole(model, optimizer)
    train(model, optimizer, range(1, steps), engine)
    return {"weight": whole(model, optimizer) - start}, model, engine


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_gives_bf16_weights_fp32s_update(name, device):
    if device == "cuda" and "paged" in name and "simulated" in torch.cuda.get_device_name():
        pytest.skip("the simulated GPU has no paged memory")
    exact, stock = (update_of(OPTIMIZERS[name], dtype, device)[0] for dtype in (torch.float32, torch.bfloat16))
    found, model, engine = update_of(OPTIMIZERS[name], torch.bfloat16, device, {"dtype": "bf16"})
    assert model.weight.dtype is torch.bfloat16
    assert gradient_error(stock, exact) > 0.5
    assert gradient_error(found, exact) < 0.04
    assert engine.plan.update_error < 0.04


@pytest.mark.parametrize("name", ["AdamW, fused", "AdamW, plain", "8-bit"])
def test_fp16_weights_keep_their_dtype_and_their_smallest_gradients(name, device):
    exact = update_of(OPTIMIZERS[name], torch.float32, device)[0]
    found, model, engine = update_of(OPTIMIZERS[name], torch.float16, device, {"dtype": "fp16"})
    assert model.weight.dtype is torch.float16
    assert gradient_error(found, exact) < 0.04
    engine.backward(lambda: loss_at(0, model) * 1e-4)
    stock, true = layer(torch.float16, device), layer(torch.float32, device)
    for one in (stock, true):
        (loss_at(0, one) * 1e-4).backward()
    assert gradient_error({"": stock.weight.grad}, {"": true.weight.grad}) > 0.03
    assert gradient_error({"": model.weight.grad}, {"": true.weight.grad}) < 0.01


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", ["AdamW, fused", "AdamW, plain", "Adafactor", "transformers' Adafactor", "8-bit"])
def test_an_optimizers_state_resumes_exactly_and_loads_in_stock(name, dtype):
    config = {"dtype": "bf16" if dtype is torch.bfloat16 else "fp16"}
    (first, second, stock) = layer(dtype), layer(dtype), layer(torch.bfloat16)
    optimizers = [OPTIMIZERS[name](model.parameters()) for model in (first, second, stock)]
    engines = [AutoPrec(model, one, config) for model, one in zip((first, second), optimizers, strict=False)]
    train(first, optimizers[0], range(3), engines[0])
    saved = copy.deepcopy([part.state_dict() for part in (first, optimizers[0], engines[0])])
    for part, state in zip((second, optimizers[1], engines[1]), copy.deepcopy(saved), strict=True):
        part.load_state_dict(state)
    for model, optimizer, engine in zip((first, second), optimizers, engines, strict=False):
        train(model, optimizer, range(3, 6), engine)
    assert torch.equal(whole(first, optimizers[0]), whole(second, optimizers[1]))
    stock.load_state_dict(saved[0])
    optimizers[2].load_state_dict(saved[1])
    train(stock, optimizers[2], range(3, 6))
    assert torch.allclose(stock.weight.float(), first.weight.float(), atol=1e-3)


def test_a_second_moment_in_bf16_still_decays():
    def second_moment(dtype, managed):
        model = layer(dtype)
        optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)
        if managed:
            piecewise.install(optimizer)
        for step in range(1500):
            model.weight.grad = torch.full_like(model.weight, 1.0 if step < 300 else 0.125)
            optimizer.step()
        return float(optimizer.state[model.weight]["exp_avg_sq"].float().mean())

    exact = second_moment(torch.float32, False)
    assert second_moment(torch.bfloat16, False) > 2 * exact
    assert second_moment(torch.bfloat16, True) == pytest.approx(exact, rel=0.02)


def test_hooks_see_one_step_with_every_gradient():
    model, seen = layer(torch.bfloat16), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def look(*args):
        seen.append((model.weight.detach().clone(), model.weight.grad is not None))

    optimizer.register_step_post_hook(look)
    engine = AutoPrec(model, optimizer, {"dtype": "bf16"})
    optimizer.register_step_pre_hook(look)
    train(model, optimizer, [0], engine)
    (before, had_gradient), (after, has_gradient) = seen
    assert had_gradient
    assert has_gradient
    assert torch.equal(before, layer(torch.bfloat16).weight)
    assert torch.equal(after, model.weight)
    assert optimizer.state[model.weight]["step"] == 1


class ByTheWholeNorm(torch.optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        return super().step(closure)


def test_an_unknown_optimizer_gets_fp32_weights_and_the_summary_says_so():
    def make(weights):
        return ByTheWholeNorm(weights, 1e-2)

    exact, stock = (update_of(make, dtype, "cpu")[0] for dtype in (torch.float32, torch.bfloat16))
    found, model, engine = update_of(make, torch.bfloat16, "cpu", {"dtype": "bf16"})
    assert gradient_error(found, exact) < 0.01 < 0.5 < gradient_error(stock, exact)
    assert model.weight.dtype is torch.float32
    assert "doubles their memory, with gradients and optimizer state: ByTheWholeNorm, as it is" in str(engine.plan)


def test_an_8bit_optimizer_keeps_a_weights_own_settings():
    model, manager = layer(torch.bfloat16), pytest.importorskip("bitsandbytes").optim.GlobalOptimManager.get_instance()
    try:
        manager.register_module_override(model, "weight", {"optim_bits": 32, "lr": 0.0})
        optimizer = bnb("AdamW8bit")(model.parameters())
        train(model, optimizer, range(2), AutoPrec(model, optimizer, {"dtype": "bf16"}))
    finally:
        manager.initialize()
    assert optimizer.state[model.weight]["state1"].dtype is torch.float32
    assert not optimizer.state[model.weight][BITS_KEY].any()
