"""Optimizers that give their 16-bit weights fp32's update, with no session."""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers as tf
from one_weight import Training, adamw, error, exact, gradient_at, movements, share
from torch import nn

from autoprec.weights import bits, formats, proof, update
from autoprec.weights.saving import BITS_KEY
from benchmarks.instruments import PeakBytes

HALVES = [torch.bfloat16, torch.float16]


def bnb(name):
    return lambda weights: getattr(pytest.importorskip("bitsandbytes").optim, name)(weights, 1e-5)


class Averaged(torch.optim.Optimizer):
    """Unknown to autoprec. It goes by the norm of all gradients, and keeps state in each place that it can."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 1e-3})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        self.calls += 1
        for group in self.param_groups:
            group["total"] = group.get("total", 0) + 1
            norm = nn.utils.get_total_norm([weight.grad for weight in group["params"]])
            for weight in group["params"]:
                fast = self.state[weight].setdefault("fast", weight.clone())
                fast.sub_(weight.grad / norm, alpha=group["lr"] * group["total"] / self.calls)
                weight.data = weight.data.lerp(fast, 0.5)
        return loss


class Clipped(torch.optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        return super().step(closure)


OPTIMIZERS = {
    "AdamW, fused": lambda weights: torch.optim.AdamW(weights, 1e-5, fused=True),
    "AdamW, foreach": lambda weights: torch.optim.AdamW(weights, 1e-5, foreach=True, weight_decay=0.5),
    "AdamW, plain": lambda weights: torch.optim.AdamW(weights, 1e-5, foreach=False, amsgrad=True),
    "Adadelta": lambda weights: torch.optim.Adadelta(weights, 1e-2),
    "Adagrad": lambda weights: torch.optim.Adagrad(weights, 3e-5),
    "Adamax": lambda weights: torch.optim.Adamax(weights, 2e-5),
    "ASGD": lambda weights: torch.optim.ASGD(weights, 2e-3),
    "NAdam": lambda weights: torch.optim.NAdam(weights, 1e-5),
    "RAdam": lambda weights: torch.optim.RAdam(weights, 1e-4),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, 1e-6, momentum=0.5),
    "RMSprop, centred": lambda weights: torch.optim.RMSprop(weights, 3e-6, centered=True),
    "Rprop": lambda weights: torch.optim.Rprop(weights, 1e-5),
    "SGD": lambda weights: torch.optim.SGD(weights, 2e-3),
    "SGD with momentum": lambda weights: torch.optim.SGD(weights, 2e-4, momentum=0.9, nesterov=True),
    "Adafactor": lambda weights: torch.optim.Adafactor(weights, 3e-4),
    "transformers' Adafactor": lambda weights: tf.optimization.Adafactor(
        weights, 1e-5, beta1=0.9, relative_step=False, scale_parameter=False
    ),
    "Muon": lambda weights: torch.optim.Muon(weights, 1e-4),
    "8-bit": bnb("AdamW8bit"),
    "paged 8-bit": bnb("PagedAdamW8bit"),
    "paged 32-bit": bnb("PagedAdamW32bit"),
    "8-bit Lion": bnb("Lion8bit"),
    "unknown": Averaged,
    "a subclass": lambda weights: Clipped(weights, 1e-2),
}


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_gives_bf16_weights_fp32s_update(name, device):
    if device == "cuda" and "paged" in name and "simulated" in torch.cuda.get_device_name():
        pytest.skip("the simulated GPU has no paged memory")
    assert error(make=OPTIMIZERS[name], device=device) < 0.04


@pytest.mark.parametrize("shape", [(200, 181), (181,), ()], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_weights_of_any_size_keep_their_dtype_and_get_their_width(dtype, shape, device):
    def script(training):
        found = training.run(19)
        if training.optimizer in update.attached:
            assert training.weight.dtype is dtype
            assert update.attached[training.optimizer].bits.of(training.weight).width == (8 if len(shape) > 1 else 16)
        return found

    assert error(script, make=functools.partial(adamw, lr=3e-6), dtype=dtype, device=device, shape=shape) < 0.04


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("rate", [1e-5, 1e-6, 1e-7])
def test_the_16_bits_alone_have_the_whole_update_at_any_rate(rate, has_room, device, monkeypatch):
    monkeypatch.setattr(bits, "has_room", lambda device, size: has_room)

    def script(training):
        training.run(40, lambda step, shape: gradient_at(0, shape))
        assert len(training.said) == (training.optimizer in update.attached and not has_room)
        assert all("rounded stochastically" in text for text in training.said)
        return training.weight.detach().cpu().double()

    def start(training):
        return training.weight.detach().cpu().double()

    settings = {"make": functools.partial(adamw, lr=rate), "device": device, "shape": (512, 256)}
    true, stock, own = movements(script, start, **settings).values()
    assert share(stock, true) < 0.2
    assert share(own, true) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_each_single_step_counts_in_full_though_it_is_far_below_the_last_bit(steps):
    settings = {"make": functools.partial(adamw, lr=5e-8), "shape": (2048, 1024)}
    true, stock, own = movements(lambda one: one.run(1), lambda one: one.run(steps), **settings).values()
    assert share(stock, true) < 0.05
    assert share(own, true) == pytest.approx(1, abs=0.1)


def test_without_room_no_byte_is_kept_and_a_checkpoint_still_scatters(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(bits, "has_room", lambda device, size: False)
        first = Training("autoprec")
        first.run(2)
    assert update.attached[first.optimizer].bits.of(first.weight).values is None
    assert first.optimizer.state_dict()["state"][0][BITS_KEY].float().std() > 70


@pytest.mark.simulated
@pytest.mark.parametrize(("spare", "width"), [(0.8, 0), (2, 8)])
def test_a_gpu_that_stock_nearly_fills_still_trains(spare, width):
    import simulated_cuda

    count = 2**22
    torch.cuda.reset_peak_memory_stats()
    with simulated_cuda.limit_memory(torch.cuda.memory_allocated() + (8 + spare) * count):
        weights = [nn.Parameter(torch.ones(count // 16, dtype=torch.bfloat16, device="cuda")) for _ in range(16)]
        hooks = update.attach(optimizer := adamw(weights, lr=1e-4, fused=True))
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        for _ in range(3):
            optimizer.step()
    assert hooks.bits.of(weights[0]).width == width
    assert float(1 - weights[0].detach().float().mean()) == pytest.approx(3e-4, rel=0.05)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if "paged" not in name])
def test_the_state_has_what_it_has_in_stock(name):
    def described(method):
        (training := Training(method, OPTIMIZERS[name])).run(2)
        found = {key: (type(x), getattr(x, "shape", 0)) for key, x in training.state.items()}
        dtypes = [getattr(one, "dtype", None) for one in training.state.values()]
        # The state of an unknown optimizer is as it makes it for fp32 weights.
        return type(training.state), found, name in ("ASGD", "Rprop", "RMSprop, centred", "unknown") or dtypes

    assert described("autoprec") == described("stock")


def test_a_moment_that_the_script_keeps_edits_or_moves_is_the_optimizers(device):
    def script(training):
        kept = training.state["exp_avg"]
        training.run(5)
        assert training.state["exp_avg"] is kept
        kept.zero_()
        training.state.update({key: one.cpu().to(one.device, copy=True) for key, one in training.state.items()})
        return training.run(10)

    assert error(script, device=device) < 0.04


@pytest.mark.parametrize("rows", [150, 260])
@pytest.mark.parametrize("name", ["SGD", "AdamW, plain", "unknown"])
def test_a_weight_that_is_resized_in_mid_run_trains_on(name, rows):
    def resize(training):
        training.run(2)
        training.weight.data = torch.full((rows, 181), 0.0234375).to(training.weight)
        training.weight.grad = None
        training.optimizer.state.clear()
        return training.run(1)

    assert error(first=resize, make=OPTIMIZERS[name]) < 0.05


LAYOUTS = {
    "channels last": lambda values: values.contiguous(memory_format=torch.channels_last),
    "transposed": lambda values: values.transpose(0, 1).contiguous().transpose(0, 1),
    "a slice of another tensor": lambda values: torch.cat([values, values], 1)[:, : values.shape[1]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["AdamW, plain", "AdamW, foreach", "Adafactor", "unknown"])
def test_a_weight_keeps_its_layout(name, layout, device):
    def script(training):
        before = training.weight.stride(), training.weight.data_ptr()
        found = training.run(19)
        assert name == "unknown" or before == (training.weight.stride(), training.weight.data_ptr())
        return found

    assert error(script, make=OPTIMIZERS[name], device=device, shape=(96, 48, 3, 3), laid_out=LAYOUTS[layout]) < 0.04


def test_channels_last_weights_take_nine_bytes():
    weights = [LAYOUTS["channels last"](torch.randn(256, 128, 3, 3).bfloat16()).requires_grad_() for _ in range(16)]
    update.attach(optimizer := adamw(weights))
    with PeakBytes(weights) as memory:
        for _ in range(2):
            for weight in weights:
                weight.grad = None
                weight.grad = torch.ones_like(weight)
            optimizer.step()
    assert memory.peak / sum(map(torch.numel, weights)) < 9.25
    assert optimizer.state[weights[0]]["exp_avg"].stride() == weights[0].stride()


def sparse_gradient(step, shape):
    rows = torch.randint(100, (40,), generator=torch.Generator().manual_seed(step))
    return torch.sparse_coo_tensor(rows[None], gradient_at(step, (40, shape[1])), shape, check_invariants=True)


SPARSE = {
    **{name: OPTIMIZERS[name] for name in ("SGD", "Adagrad")},
    "SparseAdam": lambda w: torch.optim.SparseAdam(w, 1e-5),
}
SPARSE["SGD with momentum"] = lambda weights: torch.optim.SGD(weights, 2e-4, momentum=0.9)


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_gradient_costs_only_its_rows(name):
    def script(training):
        with PeakBytes([training.weight, *filter(torch.is_tensor, dense(training))]) as memory:
            before = memory.now
            for _ in range(19):
                training.weight.grad = sparse_gradient(training.done, training.weight.shape).to(training.weight)
                training.optimizer.step()
                training.done += 1
        # That is the extra bits, and no copy of the table in any format.
        assert memory.peak - before < 1.2 * training.weight.numel()
        return training.run(0)

    def dense(training):
        return [one for one in training.state.values() if not getattr(one, "is_sparse", False)]

    first = functools.partial(Training.run, count=1, gradient=sparse_gradient)
    assert error(script, first, make=SPARSE[name], shape=(40_000, 32)) < 0.04


def test_a_weight_that_holds_an_infinity_is_updated_as_in_stock():
    ends = []
    for method in ("stock", "autoprec"):
        training = Training(method, functools.partial(adamw, lr=1e-2), shape=(8,))
        training.weight.data[0] = -torch.inf
        ends.append(training.run(3))
    assert torch.equal(*ends)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "name", ["AdamW, fused", "NAdam", "SGD", "Adafactor", "transformers' Adafactor", "8-bit", "RMSprop, centred"]
)
def test_a_state_dict_resumes_exactly_and_loads_in_stock(name, dtype):
    first, second = (Training("autoprec", OPTIMIZERS[name], dtype) for _ in range(2))
    first.run(3)
    for other in (second, stock := Training("stock", OPTIMIZERS[name])):
        other.weight.data.copy_(first.weight)
        other.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
        other.done = 3
    assert torch.equal(first.run(3), second.run(3))
    assert first.state.keys() == second.state.keys()
    assert torch.allclose(stock.run(3), first.run(0), atol=1e-3)


def test_a_state_that_was_loaded_before_the_hooks_were_on_resumes_exactly():
    first, second = Training("autoprec"), Training("stock")
    first.run(3)
    second.weight.data.copy_(first.weight)
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.done = 3
    update.attach(second.optimizer)
    assert torch.equal(first.run(3), second.run(3))


def test_fp16_moments_that_were_rounded_before_the_hooks_were_on_are_named():
    (first := Training("autoprec", dtype=torch.float16)).run(2)
    (resumed := Training("stock", dtype=torch.float16)).optimizer.load_state_dict(first.optimizer.state_dict())
    with pytest.warns(UserWarning, match="rounded its moments"):
        update.attach(resumed.optimizer)


@pytest.mark.parametrize("size", [8, 2**14])
@pytest.mark.parametrize("has_room", [True, False])
def test_a_new_optimizer_for_each_step_neither_loses_updates_nor_pushes_the_same_weights(size, has_room, monkeypatch):
    monkeypatch.setattr(bits, "has_room", lambda device, size: has_room)
    weight, generator = torch.full((size,), 1.5).bfloat16().requires_grad_(), torch.Generator().manual_seed(0)
    for _ in range(300):
        weight.grad = (1 + torch.randn(size, generator=generator) / 8).bfloat16()
        update.attach(optimizer := torch.optim.SGD([weight], 2**-7 / 10))
        optimizer.step()
    # Each has moved by about 30 last places, where stock has not moved at all.
    places = (1.5 - weight.detach().float()) * 2**7
    assert float(places.mean()) == pytest.approx(30, rel=0.15 if size == 8 else 0.02)
    assert places.std() < 9


def test_a_second_moment_in_bf16_still_decays():
    def second_moment(method):
        training = Training(method, functools.partial(adamw, lr=0.0, fused=True), shape=(64,))
        training.run(1500, lambda step, shape: torch.full(shape, 1.0 if step < 300 else 0.125))
        return float(training.state["exp_avg_sq"].float().mean())

    true = second_moment("fp32")
    assert second_moment("stock") > 2 * true
    assert second_moment("autoprec") == pytest.approx(true, rel=0.02)


@pytest.mark.parametrize("make", [functools.partial(adamw, lr=1e-2), lambda weights: Clipped(weights, 10.0)])
def test_hooks_see_one_step_with_the_real_weights_and_every_gradient(make):
    training, seen = Training("stock", make), []
    start = training.weight.detach().clone()

    def look(optimizer, args, kwargs):
        (weight,) = optimizer.param_groups[0]["params"]
        seen.append(weight.detach().clone())
        weight.grad[0] = 0

    training.optimizer.register_step_post_hook(look)
    update.attach(training.optimizer)
    training.optimizer.register_step_pre_hook(look)
    update.attach(training.optimizer)
    training.run(1)
    before, after = seen
    assert torch.equal(before, start)
    assert torch.equal(after, training.weight)
    assert torch.equal(after[0], start[0])
    assert not torch.equal(after[1], start[1])


class Sharp(torch.optim.Optimizer):
    """Takes its gradient at another point, through its closure, as SAM does."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self, closure):
        (weight,) = self.param_groups[0]["params"]
        weight.add_(1)
        self.zero_grad()
        torch.enable_grad()(closure)()
        weight.sub_(1).sub_(weight.grad, alpha=1e-5)


def test_the_closure_of_an_unknown_optimizer_finds_the_weights_where_it_has_moved_them():
    def script(training):
        for _ in range(5):
            training.weight.sum().backward()
            training.optimizer.step(lambda: training.weight.float().square().sum().backward())
        return training.run(0)

    assert error(script, script, make=Sharp, shape=(64,)) < 0.02


def test_an_unknown_optimizer_that_raises_is_left_whole():
    training = Training("autoprec", Averaged)
    before = training.run(2)
    with pytest.raises(ZeroDivisionError):
        training.optimizer.step(lambda: 1 / 0)
    assert training.optimizer.param_groups[0]["params"][0] is training.weight
    assert torch.equal(exact(training.optimizer, training.weight), before)
    training.run(1)
    assert training.optimizer.calls == training.optimizer.param_groups[0]["total"] == 3


def test_an_optimizer_that_holds_its_weights_elsewhere_is_an_obstacle():
    weights = [torch.ones(4).bfloat16().requires_grad_()]
    for held in ({"names": {weights[0]: "w"}}, {"ids": {id(weights[0])}}, {"inner": adamw(weights)}):
        vars(optimizer := Averaged(weights)).update(held)
        assert "cannot be given fp32 copies" in update.why_unsupported(optimizer)
    assert "LBFGS" in update.why_unsupported(torch.optim.LBFGS(weights))


def test_an_8bit_optimizer_keeps_a_weights_own_settings():
    manager = pytest.importorskip("bitsandbytes").optim.GlobalOptimManager.get_instance()
    training, layer = Training("autoprec", bnb("AdamW8bit")), nn.Linear(1, 1)
    layer.weight = training.weight
    try:
        manager.register_module_override(layer, "weight", {"optim_bits": 32, "lr": 0.0})
        assert torch.equal(training.run(1), training.run(2))
    finally:
        manager.initialize()
    assert training.state["state1"].dtype is torch.float32


def shifted_as_on_cuda(values, lowest, target):
    target.copy_(values.to(target.dtype) >> lowest)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("_copy_bits", shifted_as_on_cuda),
        ("truncate_into", lambda values, high: high.zero_()),
        ("split", lambda values, high, low: high.copy_(values)),
        ("widen", mock.Mock(side_effect=NotImplementedError("no kernel for this dtype"))),
    ],
)
def test_a_device_that_computes_something_else_fails_the_proof(name, fault, dtype, device, monkeypatch):
    training = Training("stock", dtype=dtype, device=device)
    start, state = training.run(0), torch.get_rng_state()
    assert update.why_unsupported(training.optimizer) is None
    monkeypatch.setattr(formats, name, fault)
    monkeypatch.setattr(proof, "fault_of_eager_update", proof.fault_of_eager_update.__wrapped__)
    assert f"has failed its test on {training.weight.device}" in update.why_unsupported(training.optimizer)
    assert torch.equal(training.run(0), start)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("rate", "least", "most"), [(1e-4, 0, 0.01), (2e-8, 0.3, 10)])
def test_the_figures_agree_with_a_whole_run_in_fp32_and_explain_their_noise(rate, least, most):
    figures = []

    def script(training):
        return training.run(31)

    true, stock, own = movements(script, make=functools.partial(adamw, lr=rate), on_figures=figures.append).values()
    last = figures[-1]
    assert least < last.error < most
    assert last.error == pytest.approx(float((own - true).norm() / true.norm()), rel=0.3)
    assert all(one.error < 0.01 + one.noise for one in figures)
    assert (last.kept < 0.05) == (share(stock, true) < 0.05)
