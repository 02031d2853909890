"""Every model of a step is found and protected, wherever the loop calls it."""

import copy
import gc
import io
import weakref

import cases
import pytest
import steps
import torch
from steps import Encoder, Step, inputs
from support import assert_like_fp32
from torch import nn

from autoprec import AutoPrec, Plan, protect
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.tools.cli import main
from benchmarks.instruments import gradient_error, gradients

TORCHS_CALL = nn.Module.__call__
SHORT = {"warmup_steps": 1}
in_and_out = pytest.mark.parametrize("loop", [steps.in_closure, steps.before_closure])


@pytest.fixture(autouse=True)
def no_earlier_run():
    gc.collect()


def is_bare(model):
    return not any(callable(value) for module in model.modules() for value in vars(module).values())


@pytest.mark.parametrize("loop", steps.LOOPS)
def test_an_overflow_that_the_loop_would_zero_is_widened(loop, tmp_path, said):
    step = Step(Encoder(gain=1e6).half(), inputs(2), config=SHORT)
    assert min(step.stock_errors()) > 0.5
    engine = loop(step, tmp_path)
    assert_like_fp32(step.errors(), 0.01)
    assert engine.plan.entries
    assert all(name.startswith(("@", "Encoder.")) for name in engine.plan.policies)
    assert "Encoder" in str(Plan.load(tmp_path))
    assert "Encoder" in said()
    assert {weight.dtype for weight in step.helper.parameters()} == {torch.float16}
    assert nn.Module.__call__ is TORCHS_CALL
    engine.remove()
    assert is_bare(step.helper)


@pytest.mark.parametrize(
    "loop", [steps.in_closure, steps.prepared, steps.in_compute_loss, steps.before_autocast, steps.in_training_step]
)
def test_a_late_overflow_is_repeated_before_the_loop_can_zero_it(loop, tmp_path):
    step = Step(Encoder(gain=1e3).half(), inputs(4, large=[2]), config=SHORT)
    assert step.stock_errors()[2] > 0.2
    loop(step, tmp_path)
    assert_like_fp32(step.errors(), 0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("loop", [steps.before_closure, steps.prepared, steps.in_compute_loss])
def test_a_sound_helper_computes_as_it_does_alone(loop, dtype, tmp_path):
    helper, outputs = Encoder(gain=1e6 if dtype is torch.float32 else 1).to(dtype), []
    step = Step(helper, inputs(2), lambda helper, x: outputs.append(helper.encode(x)) or outputs[-1], config=SHORT)
    engine = loop(step, tmp_path)
    assert not engine.plan.entries
    engine.remove()
    with rehearsal("cpu", torch.float16 if loop is steps.in_compute_loss else torch.float32):
        alone = helper.encode(step.batches[-1])
    assert outputs[-1].dtype is dtype
    assert torch.equal(outputs[-1], alone)


@pytest.mark.parametrize("loop", [steps.before_closure, steps.prepared, steps.in_compute_loss])
@pytest.mark.parametrize("fits", [True, False])
def test_a_widened_helper_returns_its_usual_dtype_where_that_holds_the_values(fits, loop, tmp_path):
    helper, dtypes = Encoder(gain=1e6), []
    helper.head.weight.data *= 1 if fits else 2e5

    def target(helper, x):
        dtypes.append((found := helper.encode(x)).dtype)
        return found if fits else found.float() / 2e5

    step = Step(helper.half(), inputs(2), target, config=SHORT)
    loop(step, tmp_path)
    assert_like_fp32(step.errors(), 0.01)
    assert dtypes[-1] is (torch.float16 if fits else torch.float32)


@in_and_out
def test_a_methods_own_arithmetic_is_covered_from_its_first_call(loop, tmp_path):
    class Product(Encoder):
        def encode(self, x):
            large = self.body[0](x.to(self.head.weight.dtype)) * 500
            return self.head(large * large / 1e5)

    step = Step(Product().half(), inputs(2), config=SHORT)
    assert min(step.stock_errors()) > 0.2
    assert "@Product.encode()" in loop(step, tmp_path).plan.policies
    assert_like_fp32(step.errors(), 0.01)


@in_and_out
def test_a_clamp_hides_nothing(loop, tmp_path):
    def target(helper, ids):
        return helper.encoder(input_ids=ids.abs().mul(15).long().clamp(3, 59)).last_hidden_state[:, :, 0]

    step = Step(cases.mt5(3000).half().eval().requires_grad_(False), inputs(2), target, config=SHORT)
    assert 0.05 < min(step.stock_errors()) < float("inf")
    assert all(name.startswith("@MT5ForConditionalGeneration.") for name in loop(step, tmp_path).plan.policies)
    assert_like_fp32(step.errors(), 0.02)


def test_outputs_that_are_finite_and_wrong_are_put_right(tmp_path):
    helper = Encoder()
    helper.body[1].bias.data += 3000
    step = Step(helper.half(), inputs(4))
    assert min(step.stock_errors()) > 0.2
    assert {entry.cause for entry in steps.before_closure(step, tmp_path).plan.entries} == {"accuracy"}
    assert_like_fp32(step.errors(), 0.01)


@in_and_out
def test_a_loop_over_a_slice_of_layers_is_one_helper(loop, tmp_path):
    def target(helper, x):
        x = x.to(helper.head.weight.dtype)
        for layer in helper.body[:2]:
            x = layer(x)
        return helper.body[2:](x)[:, :16]

    step = Step(Encoder(gain=1e6).half(), inputs(2), target, config=SHORT)
    assert all(name.startswith("@Encoder.body.") for name in loop(step, tmp_path).plan.policies)
    assert_like_fp32(step.errors(), 0.01)


@pytest.mark.parametrize("loop", [steps.in_closure, steps.before_closure, steps.unprepared])
def test_a_saved_plan_holds_for_the_helper_that_a_new_run_finds(loop, tmp_path, said):
    first = loop(Step(Encoder(gain=1e6).half(), inputs(3)), tmp_path)
    step = Step(Encoder(gain=1e6).half(), inputs(), config={"plan": tmp_path})
    assert loop(step, tmp_path / "again").plan.policies == first.plan.policies
    assert_like_fp32(step.errors(), 0.01)
    assert "widened" not in said()
    assert nn.Module.__call__ is TORCHS_CALL


@pytest.mark.parametrize("in_collator", [False, True])
def test_a_helpers_plan_survives_a_resume(in_collator, tmp_path, said):
    def trainer():
        step = Step(Encoder(gain=1e3).half(), inputs(8, large=[1, 5]), config={"warmup_steps": 3})
        return step, steps.trainer_for(step, tmp_path, in_collator, save_strategy="steps", save_steps=4)

    (whole, first), (rest, second) = trainer(), trainer()
    first.train()
    second.train(str(tmp_path / "checkpoint-4"))
    assert second.autoprec.plan.policies == first.autoprec.plan.policies != {}
    assert [gradient_error(a, b) for a, b in zip(rest.found, whole.found[4:], strict=True)] == [0.0] * 4
    assert "widened" not in said()


@in_and_out
def test_a_widened_helper_may_have_batch_norm(loop, tmp_path):
    helper = Encoder(gain=1e6)
    helper.body[2] = nn.BatchNorm1d(32, affine=False).eval()
    helper.body[2].running_var *= 6e4
    helper.head.weight.data /= 1e3
    step = Step(helper.half(), inputs(2), config=SHORT)
    assert min(step.stock_errors()) > 0.2
    loop(step, tmp_path)
    assert_like_fp32(step.errors(), 0.01)


def test_the_report_names_the_helper(tmp_path, capsys):
    steps.before_closure(Step(Encoder(gain=1e6).half(), inputs(1), config=SHORT), tmp_path)
    main(["report", str(tmp_path), "--html", str(tmp_path / "report.html")])
    assert "@Encoder.body" in capsys.readouterr().out
    assert "@Encoder.body" in (tmp_path / "report.html").read_text()


def test_an_override_reaches_a_helper_only_by_its_name(tmp_path):
    step = Step(Encoder().half(), inputs(2), config={"overrides": {"@Encoder.head": "fp32", "*.0": "fp32"}})
    assert set(steps.before_closure(step, tmp_path).plan.policies) == {"@Encoder.head", "layers.0"}


@pytest.mark.parametrize("inside", [False, True])
def test_a_model_that_appears_late_can_join(inside):
    step = Step(Encoder(gain=1e6).half(), inputs(6))
    engine = AutoPrec(step.model, step.optimizer, {"dtype": "fp16"})
    for index, x in enumerate(step.batches):
        assert index != 4 or protect(step.helper)
        target = x if index < 4 or inside else step.target(step.helper, x)
        late = inside and index >= 4
        engine.backward(lambda x=x, t=target, late=late: step.whole(x) if late else step.loss(step.model, x, t))
        engine.step()
    assert_like_fp32(step.errors()[4:], 0.01)
    assert nn.Module.__call__ is TORCHS_CALL


@pytest.mark.parametrize("loop", [steps.in_closure, steps.before_closure])
def test_a_nan_that_fp32_has_too_is_left_to_the_loop(loop, tmp_path, said):
    batches = inputs(6)
    batches[4][0, 0] = torch.inf
    step = Step(Encoder().half(), batches)
    assert not loop(step, tmp_path).plan.entries
    assert_like_fp32(step.errors(), 0.01)
    assert loop is steps.in_closure or "a call of the Encoder fails in fp32 too" in said()


def test_a_helper_can_be_freed_copied_and_pickled():
    step = Step(Encoder(gain=1e6).half(), inputs(1))
    engine = AutoPrec(step.model, step.optimizer, {"dtype": "fp16"})
    assert step.helper.encode(step.batches[0]).isfinite().all()
    torch.save(copied := copy.deepcopy(step.helper), io.BytesIO())
    wanted = step.helper.encode(step.batches[0])
    weight, step.helper = weakref.ref(step.helper.head.weight), None
    gc.collect()
    assert weight() is None
    engine.remove()
    assert nn.Module.__call__ is TORCHS_CALL
    torch.testing.assert_close(copied.encode(step.batches[0]), wanted)


def test_a_function_can_free_its_models_and_the_trainer_class_that_it_has_defined(tmp_path):
    steps.in_compute_loss(step := Step(Encoder(gain=1e6).half(), inputs(2)), tmp_path)
    weights = [weakref.ref(next(one.parameters())) for one in (step.helper, step.model)]
    del step
    gc.collect()
    assert [one() for one in weights] == [None, None]


def test_a_widened_helper_follows_the_scripts_casts():
    step, x = Step(Encoder(gain=1e6).half(), inputs(1)), inputs(1)[0]
    exact = copy.deepcopy(step.helper).float().encode(x)
    engine = AutoPrec(step.model, step.optimizer, {"dtype": "fp16"})
    for dtype, tolerance in ((torch.float16, 5e-3), (torch.float32, 0), (torch.float16, 5e-3), (torch.bfloat16, 0.05)):
        torch.testing.assert_close(step.helper.to(dtype).encode(x), exact.to(dtype), rtol=0, atol=tolerance)
    assert engine.plan.entries
    engine.remove()


def test_a_helper_generates_through_a_late_overflow():
    teacher, prompt = cases.rare_overflow().eval().requires_grad_(False), cases.batch(rare=True)["input_ids"]
    exact = teacher.generate(prompt, max_new_tokens=3, do_sample=False)
    step = Step(Encoder(), inputs(1))
    engine = AutoPrec(step.model, step.optimizer, {"dtype": "fp16", "warmup_steps": 1})
    teacher.half().generate(cases.batch()["input_ids"], max_new_tokens=2)
    assert not engine.plan.entries
    assert torch.equal(teacher.generate(prompt, max_new_tokens=3, do_sample=False), exact)
    engine.remove()
    assert not torch.equal(teacher.generate(prompt, max_new_tokens=3, do_sample=False), exact)


@pytest.mark.parametrize("inside", [True, False], ids=["in the closure", "before it"])
def test_a_gan_with_a_run_for_each_network_trains(inside):
    generator, critic = steps.Student(), nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
    generator.layers = nn.Sequential(*Encoder(gain=1e6).body, nn.Linear(32, 16)).requires_grad_()
    exact = copy.deepcopy((generator, critic))
    with rehearsal("cpu", torch.float16), torch.autocast("cpu", torch.float16):
        assert generator(inputs()[0]).isnan().any()
    first, second = (
        AutoPrec(one, torch.optim.SGD(one.parameters(), 0.0), {"dtype": "fp16"}) for one in (generator, critic)
    )

    def critics_loss(generator, critic, x, fake=None):
        fake = generator(x).detach() if fake is None else fake
        return (critic(fake).square() + (critic(x) - 1).square()).mean()

    def generators_loss(generator, critic, x, fake=None):
        return (critic(generator(x)) - 1).square().mean()

    errors = []
    for x in inputs():
        for engine, index, loss in ((second, 1, critics_loss), (first, 0, generators_loss)):
            fake = None if inside else generator(x).detach()
            for network in (generator, critic, *exact):
                network.zero_grad()
            engine.backward(lambda loss=loss, x=x, fake=fake: loss(generator, critic, x, fake))
            loss(*exact, x).backward()
            errors.append(gradient_error(gradients((generator, critic)[index]), gradients(exact[index])))
            assert engine.step()
    assert_like_fp32(errors, 0.02)
    first.remove()
    second.remove()
    assert is_bare(generator)
    assert is_bare(critic)
