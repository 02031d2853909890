"""What a script does between its passes stands: nothing is replayed behind it, kept for it, or served stale."""

import copy
import gc
import math

import accelerate
import cases
import pytest
import steps
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_like_fp32, engine_for, stock_error
from torch import nn

import autoprec
from benchmarks.instruments import gradient_error, gradients

BATCHES = list(torch.randn(9, 8, 4, generator=torch.Generator().manual_seed(0)))


@pytest.fixture(autouse=True)
def _enabled():
    autoprec.enable()
    yield
    autoprec.disable()


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.heads, self.task = nn.Linear(4, 16), nn.ModuleList(nn.Linear(16, 4) for _ in range(2)), 0

    def forward(self, x):
        return self.heads[self.task](self.body(x).tanh())


def mse(model, x):
    return F.mse_loss(model(x).float(), x)


class AutocastLoop:
    def __init__(self, model, optimizer):
        self.optimizer, self.scaler = optimizer, torch.amp.GradScaler("cpu")

    def backward(self, loss_of):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of()
        self.scaler.scale(loss).backward()

    def unscale(self):
        self.scaler.unscale_(self.optimizer)

    def step(self):
        self.scaler.step(self.optimizer)
        self.give_up()

    def give_up(self):
        self.scaler.update()
        self.optimizer.zero_grad()


class AccelerateLoop:
    def __init__(self, model, optimizer):
        self.accelerator = accelerate.Accelerator(mixed_precision="fp16", cpu=True)
        self.optimizer = self.accelerator.prepare(model, optimizer)[1]

    def backward(self, loss_of):
        self.accelerator.backward(loss_of())

    def unscale(self):
        self.accelerator.unscale_gradients()

    def step(self):
        self.optimizer.step()
        self.give_up()

    def give_up(self):
        self.optimizer.zero_grad()


@pytest.fixture(params=[AutocastLoop, AccelerateLoop])
def loop_for(request):
    """Gives a loop in fp16 for a model, and the list that gets the gradients of each step that is applied."""

    def make(model):
        optimizer, applied = torch.optim.SGD(model.parameters(), 0.0), []
        optimizer.register_step_pre_hook(lambda *args: applied.append(copy.deepcopy(gradients(model))))
        return request.param(model, optimizer), applied

    return make


def exact_gradients(script):
    """Of `script(model, backward)` in fp32."""
    script(model := TwoTasks(), lambda loss_of: loss_of().backward())
    return gradients(model)


def masks_rows(model, backward, x, factor):
    for half in x.chunk(2):
        backward(lambda half=half: mse(model, half) * factor)
        model.body.weight.grad.data[:8] = 0


def switches_tasks(model, backward, x, factor):
    for model.task in range(2):
        backward(lambda: mse(model, x) * factor)


def switches_tasks_in_one_loss(model, backward, x, factor):
    backward(lambda: sum(mse(model, x) for model.task in range(2)) * factor)


def perturbs_weights(model, backward, x, factor):
    for change in (0.5, -0.5):
        model.body.weight.data += change
        backward(lambda: mse(model, x) * factor)


@pytest.mark.parametrize("script", [masks_rows, switches_tasks, switches_tasks_in_one_loss, perturbs_weights])
@pytest.mark.parametrize(("overflowing", "lost"), [([0], []), ([5], [5]), ([5, 6, 7, 8], [5])], ids=str)
def test_a_step_that_overflows_in_backward_is_right_or_skipped(script, overflowing, lost, loop_for):
    batches = [(x, 1e6 if number in overflowing else 1.0) for number, x in enumerate(BATCHES)]
    exact = [exact_gradients(lambda *args, step=step: script(*args, *step)) for step in batches]
    loop, applied = loop_for(model := TwoTasks())
    for step in batches:
        script(model, loop.backward, *step)
        loop.step()
    kept = [one for number, one in enumerate(exact) if number not in lost]
    assert_like_fp32([gradient_error(*pair) for pair in zip(applied, kept, strict=True)], 0.02)


@pytest.mark.parametrize(("period", "lost"), [(1, [10]), (5, [10]), (12, [10, 22])])
def test_an_overflow_that_keeps_coming_back_stops_costing_steps(period, lost, loop_for):
    loop, applied = loop_for(model := TwoTasks())
    found = []
    for step in range(60):
        factor = 1e6 if step >= 10 and (step - 10) % period == 0 else 1.0
        for one in (1.0, factor):
            loop.backward(lambda one=one: mse(model, BATCHES[0]) * one)
        loop.step()
        found += [step] * (len(applied) + len(found) == step)
    assert found == lost


@pytest.mark.parametrize(("factors", "lost"), [([1e6] * 12, [0]), ([1e6, 1, 1], [0]), ([math.nan, 1, 1], [0])])
def test_a_script_may_skip_a_step_by_itself(factors, lost, loop_for):
    loop, applied = loop_for(model := TwoTasks())
    found = []
    for step, factor in enumerate([1] * 4 + factors, -4):
        loop.backward(lambda factor=factor: mse(model, BATCHES[0]) * factor)
        loop.unscale()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            loop.step()
        else:
            found.append(step)
            loop.give_up()
    assert (found, len(applied)) == (lost, 4 + len(factors) - len(lost))


@pytest.mark.parametrize("spoiled", [0, 6], ids=["in warm-up", "in a steady step"])
def test_gradients_that_the_script_spoils_after_backward_are_not_applied(spoiled, loop_for):
    loop, applied = loop_for(model := TwoTasks())
    for step, x in enumerate(BATCHES):
        loop.backward(lambda x=x: mse(model, x))
        model.body.weight.grad.data[0] += math.inf if step == spoiled else 0
        loop.step()
    assert len(applied) == len(BATCHES) - 1
    assert all(gradient.isfinite().all() for one in applied for gradient in one.values())


def test_several_measured_steps_get_no_warning_of_clipping(loop_for, said):
    autoprec.enable({"warmup_steps": 3})
    loop, applied = loop_for(model := TwoTasks())
    for x in BATCHES[:3]:
        for half in x.chunk(2):
            loop.backward(lambda half=half: mse(model, half))
        loop.step()
    assert len(applied) == 3
    assert "clipped" not in said()


def test_one_optimizers_skipped_step_leaves_the_sums_of_another():
    quick, slow, exact = TwoTasks(), TwoTasks(), TwoTasks()
    loops = [AutocastLoop(model, torch.optim.SGD(model.parameters(), 0.0)) for model in (quick, slow)]
    applied = []
    loops[1].optimizer.register_step_pre_hook(lambda *args: applied.append(copy.deepcopy(gradients(slow))))
    for step in range(12):
        loops[1].backward(lambda step=step: mse(slow, BATCHES[step % 4]))
        loops[0].backward(lambda step=step: mse(quick, BATCHES[0]) * (1e6 if step == 10 else 1))
        for loop in loops[: 1 + (step % 4 == 3)]:
            loop.step()
    sum(mse(exact, x) for x in BATCHES[:4]).backward()
    assert len(applied) == 3
    assert_like_fp32([gradient_error(one, gradients(exact)) for one in applied], 0.02)


def test_a_steady_step_keeps_nothing_of_its_batches(loop_for):
    loop, _ = loop_for(model := TwoTasks())
    for x in BATCHES[:4]:
        loop.backward(lambda x=x: mse(model, x))
        loop.step()
    gc.collect()
    tensors = sum(isinstance(one, torch.Tensor) and one.shape == (512, 4) for one in gc.get_objects())
    for _ in range(10):
        loop.backward(lambda: mse(model, torch.randn(512, 4)))
    with torch.autocast("cpu", torch.float16):
        losses = [mse(model, torch.randn(512, 4)).detach() for _ in range(10)]
    gc.collect()
    assert sum(isinstance(one, torch.Tensor) and one.shape == (512, 4) for one in gc.get_objects()) == tensors
    assert all(loss.isfinite() for loss in losses)


def test_a_tensor_outside_the_optimizer_that_is_unfrozen_late_gets_its_true_gradient():
    model, shift = nn.Sequential(*(nn.Linear(4, 4) for _ in range(100))), torch.zeros(4)
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    exact, engine = copy.deepcopy(model), engine_for(model)
    for step, x in enumerate(BATCHES):
        shift.requires_grad_(step == 8)
        engine.backward(lambda x=x: mse(model, x + shift))
        assert engine.step()
    (expected,) = torch.autograd.grad(mse(exact, x + shift), shift)
    assert gradient_error({"shift": shift.grad}, {"shift": expected}) < 0.02


@pytest.mark.parametrize("swaps", [False, True])
def test_one_autocast_around_the_whole_loop_serves_no_stale_cast(swaps):
    def trained(in_16_bits):
        model = TwoTasks()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with torch.autocast("cpu", torch.bfloat16, enabled=in_16_bits):
            for x in BATCHES:
                if swaps:
                    model.body.weight.data.neg_()
                    x = x + model(x).detach()
                    model.body.weight.data.neg_()
                mse(model, x).backward()
                optimizer.step()
                optimizer.zero_grad()
        start = TwoTasks().state_dict()
        return {name: weight - start[name] for name, weight in model.state_dict().items()}

    found = trained(True)
    autoprec.disable()
    assert gradient_error(trained(True), trained(False)) > 0.5
    assert gradient_error(found, trained(False)) < 0.03


class WithLoss(TwoTasks):
    def forward(self, x):
        logits = super().forward(x)
        return {"logits": logits, "loss": F.mse_loss(logits.float(), x)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_outputs_keep_their_dtype_and_their_place_in_the_graph(dtype):
    def last_step(in_16_bits):
        model = WithLoss()
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for x in BATCHES:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=in_16_bits):
                outputs = model(x)
            outputs["logits"].register_hook(lambda gradient: gradient * (torch.arange(4) == 0))
            outputs["logits"].retain_grad()
            outputs["loss"].backward()
            optimizer.step()
        return outputs["logits"], gradients(model)

    (logits, found), (_, exact) = last_step(True), last_step(False)
    assert (logits.dtype, logits.grad.dtype) == (dtype, dtype)
    assert gradient_error(found, exact) < 0.02


def test_another_bf16_model_that_trains_beside_a_run_is_left_alone():
    first, other = TwoTasks().bfloat16(), TwoTasks().bfloat16()
    engine, optimizer = engine_for(first, dtype="bf16"), torch.optim.SGD(other.parameters(), 0.1)
    for x in BATCHES[:3]:
        engine.backward(lambda x=x: mse(first, x.bfloat16()))
        other(x.bfloat16()).square().mean().backward()
        assert not any({"forward", "_call_impl"} & vars(module).keys() for module in other.modules())
        optimizer.step()
        engine.step()


class Squaring(steps.Encoder):
    """It overflows in its method's own arithmetic, where no part's guard would see it."""

    def encode(self, x):
        hidden = self.body[0](x.to(self.head.weight.dtype)) * 1000
        return self.head(self.body[2](hidden * hidden))


@pytest.mark.parametrize("loop", [steps.unprepared, steps.in_closure])
def test_an_encoder_that_the_collector_cannot_see_is_still_found(loop, tmp_path):
    autoprec.disable()
    step = steps.Step(Squaring().half(), steps.inputs())
    assert min(step.stock_errors()) > 0.5
    gc.collect()
    gc.freeze()
    engine = loop(step, tmp_path)
    # The frozen encoder would keep its run alive for good.
    engine.remove()
    assert set(engine.plan.policies) == {"@Squaring.encode()"}
    assert_like_fp32(step.errors(), 0.01)


def test_a_method_that_is_found_after_warm_up_is_measured_at_once(tmp_path):
    autoprec.disable()
    step = steps.Step(Squaring().half(), steps.inputs())
    steps.under_autocast(step, tmp_path)
    # The first call comes before the loop has a model that trains, and so before it looks for methods.
    assert_like_fp32(step.errors()[1:], 0.01)


class Adapter(nn.Module):
    """One of a network of its own, which takes over the `forward` of a frozen layer."""

    def __init__(self, layer):
        super().__init__()
        self.down, self.up = nn.Linear(layer.in_features, 4, bias=False), nn.Linear(4, layer.out_features, bias=False)
        self.up.weight.data *= 0.01
        self.frozen, layer.forward = layer.forward, self.forward

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


@pytest.mark.parametrize("first_overflow", [0, 1, 5])
def test_a_frozen_checkpointed_model_overflows_under_adapters_of_their_own(first_overflow, loop_for):
    def build():
        base = cases.rare_overflow(use_cache=False).half().requires_grad_(False).train()
        base.gradient_checkpointing_enable({"use_reentrant": False})
        return base, nn.ModuleList(Adapter(one) for one in list(base.model.modules()) if isinstance(one, nn.Linear))

    data, (base, adapters) = [cases.batch(seed, rare=seed >= first_overflow) for seed in range(8)], build()
    (loop, applied), errors = loop_for(adapters), []
    for batch in data:
        with torch.autocast("cpu", torch.float16):
            loss = base(**batch).loss
        loop.backward(lambda loss=loss: loss)
        loop.step()
    autoprec.disable()
    assert stock_error(build()[0].requires_grad_(), data[-1]) == math.inf
    base, adapters = build()
    for batch, found in zip(data, applied, strict=True):
        base.float()(**batch).loss.backward()
        errors.append(gradient_error(found, gradients(adapters)))
        adapters.zero_grad()
    assert_like_fp32(errors)


def test_logits_that_a_frozen_copy_has_sampled_from_can_enter_a_ratio():
    def run(precision):
        AcceleratorState._reset_state(True)
        policy = cases.causal().bfloat16().float()
        # A constant feature gives all logits an offset of some hundreds.
        policy.model.embed_tokens.weight.data[:, 0], policy.lm_head.weight.data[:, 0] = 0.125, 128.0
        sampler = copy.deepcopy(policy).requires_grad_(False).to(torch.bfloat16 if precision == "bf16" else torch.float)
        accelerator = accelerate.Accelerator(mixed_precision=precision, cpu=True)
        (policy, optimizer), found = accelerator.prepare(policy, torch.optim.SGD(policy.parameters(), 0.0)), []
        for seed in range(5):
            ids = cases.batch(seed, length=8)["input_ids"]
            # The same tokens in any precision.
            forced = {"prefix_allowed_tokens_fn": lambda row, start, ids=ids: [ids[row, len(start)]]}
            sampled = sampler.generate(
                ids[:, :4], max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **forced
            )
            old, new = (
                logits.float().log_softmax(-1).gather(-1, ids[:, 4:, None])
                for logits in (torch.stack(sampled.logits, 1), policy(ids).logits[:, 3:-1])
            )
            accelerator.backward(-((new - old).exp() * torch.linspace(-1, 1, 4)[:, None, None]).mean())
            found.append(copy.deepcopy(gradients(policy)))
            optimizer.step()
            optimizer.zero_grad()
        return found

    found = run("bf16")
    autoprec.disable()
    exact, stock = run("no"), run("bf16")
    assert min(map(gradient_error, stock, exact)) > 0.2
    assert_like_fp32(list(map(gradient_error, found, exact)))


def test_a_hook_that_clamps_a_weights_gradient_sees_true_values_under_the_engine():
    def clamped():
        (model := TwoTasks()).body.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        return model

    model, exact = clamped(), clamped()
    engine, errors = engine_for(model), []
    for x in BATCHES:
        engine.backward(lambda x=x: mse(model, x))
        mse(exact, x).backward()
        errors.append(gradient_error(gradients(model.body), gradients(exact.body)))
        engine.step()
        exact.zero_grad()
    assert_like_fp32(errors, 0.01)


def edits_gradients(model, backward, x, factor):
    backward(lambda: mse(model, x) * factor)
    model.body.weight.grad.data[:8] = 0


def switches_adapter(model, backward, x, factor):
    model.task = 1 - model.task
    backward(lambda: mse(model, x) * factor)


def hooks_an_output(model, backward, x, factor):
    with model.body.register_forward_hook(lambda module, inputs, output: output.flip(-1)):
        backward(lambda: mse(model, x) * factor)


def hooks_a_gradient(model, backward, x, factor):
    with model.body.bias.register_hook(lambda gradient: gradient * (torch.arange(16) < 4)):
        backward(lambda: mse(model, x) * factor)


def evaluates(model, backward, x, factor):
    with torch.no_grad():
        mse(model.eval(), x * 2)
    backward(lambda: mse(model.train(), x) * factor)


MOVES = [edits_gradients, switches_adapter, hooks_an_output, hooks_a_gradient, evaluates, perturbs_weights, masks_rows]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    kind=st.sampled_from([AutocastLoop, AccelerateLoop]),
    script=st.lists(st.lists(st.sampled_from(MOVES), min_size=1, max_size=3), min_size=3, max_size=len(BATCHES)),
    overflowing=st.sets(st.integers(0, len(BATCHES) - 1), max_size=2),
)
def test_each_step_of_any_such_script_is_fp32s_or_else_has_overflowed_and_is_skipped(kind, script, overflowing):
    def take(step, model, backward):
        for move in script[step]:
            move(model, backward, BATCHES[step], 1e4 if step in overflowing else 1.0)

    exact, expected = TwoTasks(), []
    for step in range(len(script)):
        take(step, exact, lambda loss_of: loss_of().backward())
        expected.append(gradients(exact))
        exact.zero_grad()

    AcceleratorState._reset_state(True)
    optimizer, errors = torch.optim.SGD((model := TwoTasks()).parameters(), 0.0), {}
    optimizer.register_step_pre_hook(lambda *_: errors.update({step: gradient_error(gradients(model), expected[step])}))
    loop = kind(model, optimizer)
    for step in range(len(script)):
        take(step, model, loop.backward)
        loop.step()
    autoprec.disable()
    autoprec.enable()
    assert set(range(len(script))) - errors.keys() <= overflowing
    assert_like_fp32(list(errors.values()))
