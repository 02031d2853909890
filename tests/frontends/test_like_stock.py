"""Under `enable()`, a script differs from stock in its precision and in nothing else."""

import copy
import inspect
import io
import logging
import math
import pickle

import accelerate
import cases
import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from accelerate.state import AcceleratorState, GradientState
from conformance.front_ends import loader
from safetensors.torch import load_file
from support import assert_like_fp32, logged, same_weights, trained, trainer_for, weights
from torch import nn

import autoprec
from benchmarks.instruments import gradient_error, gradients

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
BATCHES = list(torch.randn(6, 8, 4, generator=torch.Generator().manual_seed(0)))
AS_WRITTEN = "without autoprec"


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    autoprec.disable()


def both(script):
    """What `script` returns in stock, and under autoprec."""
    found = []
    for enabled in (False, True):
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        torch.manual_seed(0)
        if enabled:
            autoprec.enable()
        found.append(script())
    return found


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))


def mse(model, x):
    return F.mse_loss(model(x).float(), x.float())


def moved(model):
    start = weights(network())
    return {name for name, weight in weights(model).items() if not torch.equal(weight, start[name])}


def accelerate_loop(model, optimizer, loss=mse, precision="bf16", each_step=lambda accelerator: None):
    accelerator = accelerate.Accelerator(mixed_precision=precision, cpu=True)
    model, optimizer = accelerator.prepare(model, optimizer)
    for x in BATCHES:
        accelerator.backward(loss(model, x))
        optimizer.step()
        optimizer.zero_grad()
        each_step(accelerator)
    return accelerator, optimizer


def autocast_loop(model, optimizer, loss=mse):
    for x in BATCHES:
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(model, x)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()


class Module(L.LightningModule):
    def __init__(self, model, optimizer, loss=mse):
        super().__init__()
        self.model, self.configure_optimizers, self.step_loss = model, lambda: optimizer, loss

    def training_step(self, x, index):
        return self.step_loss(self.model, x)


def lightning_trainer(folder, precision="bf16-mixed", **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    settings = {"accelerator": "cpu", "max_epochs": 1, **quiet, **settings}
    return L.Trainer(precision=precision, default_root_dir=folder, **settings)


@pytest.fixture(params=["accelerate", "autocast loop", "lightning"])
def train(request, tmp_path):
    def fit(*args):
        lightning_trainer(tmp_path).fit(Module(*args), loader(BATCHES))

    return {"accelerate": accelerate_loop, "autocast loop": autocast_loop, "lightning": fit}[request.param]


@pytest.mark.parametrize("bare", [0, 2])
def test_a_backbone_that_is_left_out_of_the_optimizer_stays_unmoved(bare, train, said):
    def script():
        model, others = network(), [nn.Parameter(torch.ones(shape)) for shape in ((4, 4), (4,))][:bare]
        optimizer = torch.optim.SGD([*model[2].parameters(), *others], 0.1)
        train(model, optimizer, lambda model, x: mse(model, x) + sum(one.square().mean() for one in others))
        return moved(model)

    assert both(script) == [{"2.weight", "2.bias"}] * 2
    assert said().count("in no optimizer") == 1


def test_a_first_batch_may_be_skipped_with_a_zero_loss(train, said):
    def script():
        model, calls = network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_post_hook(lambda *args: calls.append(1))
        train(model, optimizer, lambda m, x: mse(m, x) if calls else torch.zeros((), requires_grad=True))
        return len(calls), moved(model)

    stock, found = both(script)
    assert found == stock
    assert "gradient error against fp32" in said()


def test_lightning_may_unfreeze_a_backbone_later(tmp_path):
    class Finetuned(Module):
        backbone = property(lambda self: self.model[0])

    def script():
        model = network()
        callback = L.pytorch.callbacks.BackboneFinetuning(1)
        module = Finetuned(model, torch.optim.SGD(model[2].parameters(), 0.1))
        lightning_trainer(tmp_path, max_epochs=2, callbacks=[callback]).fit(module, loader(BATCHES))
        return weights(model)

    assert gradient_error(*both(script)) < 1e-3


def test_lightnings_first_batches_may_only_set_things_up(tmp_path):
    class Collecting(Module):
        def training_step(self, x, index):
            if index < 2:
                self.kept.append(self.model(x).detach())
                self.model[2].bias.data.fill_(index + 1)
                return None
            return mse(self.model, x)

    def script():
        model = network()
        module = Collecting(model, torch.optim.SGD(model.parameters(), 0.0))
        module.kept = []
        lightning_trainer(tmp_path).fit(module, loader(BATCHES))
        return len(module.kept), model[2].bias.tolist()

    assert both(script) == [(2, [2.0] * 4)] * 2


def test_a_hook_on_a_weight_sees_each_batch_once(train):
    def script():
        model, seen = network(), []
        model[0].weight.register_hook(lambda gradient: seen.append(float(gradient.norm())))
        model[2].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(float(weight.grad.norm())))
        model[2].bias.register_hook(torch.zeros_like)
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        return seen, moved(model)

    stock, found = both(script)
    assert found == (pytest.approx(stock[0], rel=0.02), stock[1])


def test_an_optimizer_may_step_in_the_backward_pass(train, said):
    def script():
        model, steps = network(), []
        own = {weight: torch.optim.SGD([weight], 0.1) for weight in model[0].parameters()}

        def hook(weight):
            own[weight].step()
            own[weight].zero_grad()
            steps.append(1)

        for weight in own:
            weight.register_post_accumulate_grad_hook(hook)
        train(model, torch.optim.SGD(model[2].parameters(), 0.1))
        return len(steps), weights(model)

    stock, found = both(script)
    assert found[0] == stock[0] == 12
    assert same_weights(found[1], stock[1])
    assert "steps during the backward pass" in said()


class TwoLooks(torch.optim.SGD):
    """Evaluates its closure before and after a move, as SAM does."""

    def step(self, closure):
        closure()
        super().step()
        loss = closure()
        super().step()
        return loss


@pytest.mark.parametrize("make", [lambda w: TwoLooks(w, 0.05), lambda w: torch.optim.LBFGS(w, 0.1, max_iter=3)])
def test_lightning_gives_an_optimizer_its_closure(make, tmp_path):
    def script():
        model, calls = network(), []
        module = Module(model, make(model.parameters()), lambda model, x: calls.append(1) or mse(model, x))
        lightning_trainer(tmp_path).fit(module, loader(BATCHES[:3]))
        return len(calls), weights(model)

    stock, found = both(script)
    assert found[0] == stock[0] > 3
    assert gradient_error(found[1], stock[1]) < 0.01


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate_runs_lbfgs(precision):
    def script():
        accelerator, model = accelerate.Accelerator(mixed_precision=precision, cpu=True), network()
        model, optimizer = accelerator.prepare(model, torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3))

        def closure():
            optimizer.zero_grad()
            accelerator.backward(loss := mse(model, BATCHES[0]))
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return weights(model)

    assert gradient_error(*both(script)) < (0.01 if precision == "bf16" else 1e-9)


def test_a_lazy_module_trains(train, said):
    def script():
        model = nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.Linear(16, 4))
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        return weights(model)

    assert gradient_error(*both(script)) < 1e-3
    assert said().count(AS_WRITTEN) <= 1


def test_a_trainer_with_a_layer_wise_optimizer_is_a_stock_one(tmp_path, said):
    def script():
        model = cases.causal()
        extra = {"optimizers": (torch.optim.SGD(model.parameters(), 0.1), None)}
        trainer = trained(model, cases.rows([cases.batch()]), tmp_path, tf.Trainer, extra, **layer_wise)
        return weights(model), trainer.state.log_history[0].keys()

    layer_wise = {"optim": "galore_adamw_layerwise", "fp16": False, "bf16": True}
    stock, found = both(script)
    assert same_weights(stock[0], found[0])
    assert stock[1] == found[1]
    assert [line for line in said().splitlines() if "steps during the backward pass" in line] == [said()]


UNLABELLED = {**cases.batch(), "labels": torch.full((4, 12), -100)}


@pytest.mark.parametrize("pattern", ["...U" * 3, "." + "U" * 21 + "."])
def test_batches_without_labels_leave_the_schedule_as_it_is(pattern, tmp_path, said):
    def script():
        batches = [UNLABELLED if kind == "U" else cases.batch(seed) for seed, kind in enumerate(pattern)]
        trainer = trained(cases.causal(), cases.rows(batches), tmp_path, tf.Trainer, fp16=False, bf16=True)
        return logged(trainer, "learning_rate"), weights(trainer.model)

    stock, found = both(script)
    assert found[0] == stock[0]
    start = weights(cases.causal())
    assert gradient_error(*({name: one[1][name] - start[name] for name in start} for one in (found, stock))) < 0.1
    assert said().count("Truncation") <= 2


def test_a_run_that_diverges_ends_with_finite_weights():
    autoprec.enable()
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(23):
        with torch.autocast("cpu", torch.bfloat16):
            loss = mse(model, BATCHES[0]) * (math.inf if step else 1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_free_memory_in_the_middle_of_a_loop_changes_nothing():
    def run(each_step, **config):
        autoprec.enable(config)
        AcceleratorState._reset_state(True)
        model = network()
        accelerator, _ = accelerate_loop(model, torch.optim.SGD(model.parameters(), 0.1), mse, "fp16", each_step)
        return weights(model), accelerator.autoprec.plan

    unbroken, plan = run(lambda accelerator: None)
    assert same_weights(run(lambda accelerator: accelerator.free_memory(), plan=plan)[0], unbroken)
    assert same_weights(run(lambda accelerator: accelerator.free_memory())[0], unbroken)


def test_after_disable_a_trained_model_and_the_classes_are_plain(tmp_path):
    signature, data = inspect.signature(accelerate.Accelerator), cases.rows([cases.batch()])
    autoprec.enable()
    assert inspect.signature(accelerate.Accelerator) == signature
    trainer = trained(cases.causal(), data, tmp_path, tf.Trainer, learning_rate=0.0)
    autoprec.disable()
    assert inspect.signature(accelerate.Accelerator) == signature
    assert b"autoprec" not in pickle.dumps(trainer.model)
    again, exact = (trained(one, data, tmp_path, tf.Trainer, fp16=False) for one in (trainer.model, cases.causal()))
    assert same_weights(weights(again.model), weights(exact.model))


def test_an_accelerator_whose_state_was_reset_raises_as_in_stock_and_can_be_disabled():
    autoprec.enable()
    model = network()
    accelerator, _ = accelerate_loop(model, torch.optim.SGD(model.parameters(), 0.1))
    AcceleratorState._reset_state(True)
    with pytest.raises(AttributeError, match="This happens if"):
        accelerator.prepare(network())
    autoprec.disable()
    assert not AcceleratorState._shared_state
    assert model(BATCHES[0]).dtype is torch.float32


def test_an_accelerator_and_its_parts_pickle_and_unwrap_as_in_stock():
    autoprec.enable()
    model = network()
    accelerator, optimizer = accelerate_loop(model, torch.optim.SGD(model.parameters(), 0.1))
    assert b"autoprec" not in pickle.dumps(optimizer)
    assert type(pickle.loads(pickle.dumps(accelerator))) is accelerate.Accelerator
    plain = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert b"autoprec" not in pickle.dumps(plain)
    assert torch.equal(plain(BATCHES[0]), nn.Sequential(*copy.deepcopy(plain))(BATCHES[0]))


def test_lightnings_plugin_has_a_scaler_where_stocks_has(tmp_path):
    autoprec.enable()
    for precision in ("bf16-mixed", "16-mixed"):
        trainer, model = lightning_trainer(tmp_path, precision), network()
        trainer.fit(Module(model, torch.optim.SGD(model.parameters(), 0.1)), loader(BATCHES[:1]))
        scaler = trainer.precision_plugin.scaler
        assert scaler is None if precision == "bf16-mixed" else scaler.get_scale() > 1


def test_a_trainer_resumes_or_raises_as_in_stock(tmp_path):
    autoprec.enable()
    data, saving = cases.rows([cases.batch(0), cases.batch(1)]), {"save_strategy": "steps", "save_steps": 1}
    for nowhere in (True, str(tmp_path / "missing")):
        with pytest.raises(ValueError, match="checkpoint"):
            trainer_for(cases.causal(), data, tmp_path, tf.Trainer).train(nowhere)
    whole, folder = trained(cases.causal(), data, tmp_path, tf.Trainer, **saving), tmp_path / "checkpoint-1"
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    resumed = trained(cases.causal(), data, tmp_path / "again", tf.Trainer, resume=str(folder))
    assert same_weights(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
def test_a_loop_with_bf16_weights_resumes_its_own_checkpoint_exactly(order):
    def start():
        model = network().bfloat16()
        return model, torch.optim.AdamW(model.parameters(), 1e-4)

    autoprec.enable()
    whole, resumed, file = start(), start(), io.BytesIO()
    autocast_loop(*whole)
    torch.save([part.state_dict() for part in whole], file)
    autocast_loop(*whole)
    for part, state in list(zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True))[::order]:
        part.load_state_dict(state)
    autocast_loop(*resumed)
    assert same_weights(weights(resumed[0]), weights(whole[0]))


def fp16_loop(model, loss, before_step=lambda: None):
    """The gradients of each step."""
    optimizer, scaler, found = torch.optim.SGD(model.parameters(), 0.0), torch.amp.GradScaler("cpu"), []
    optimizer.register_step_pre_hook(lambda *args: found.append(copy.deepcopy(gradients(model))))
    for x in BATCHES:
        with torch.autocast("cpu", torch.float16):
            value = loss(model, x)
        scaler.scale(value).backward()
        before_step()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return found


def test_a_cached_loss_whose_hook_embeds_again_loses_no_step(said):
    def cached(model, x):
        with torch.no_grad():
            embedded = model(x).float()
        loss = F.mse_loss(embedded.requires_grad_(), x) * 100
        (slope,), dtype = torch.autograd.grad(loss, embedded), torch.get_autocast_dtype("cpu")

        def again(gradient):
            with torch.enable_grad(), torch.autocast("cpu", dtype):
                ((model(x) * slope).sum() * gradient).backward()

        leaf = loss.detach().requires_grad_()
        leaf.register_hook(again)
        return leaf

    stock, found = both(lambda: fp16_loop(network(), cached))
    assert len(stock) < len(found) == 6
    exact = network()
    (mse(exact, BATCHES[0]) * 100).backward()
    assert_like_fp32([gradient_error(found[0], gradients(exact))], 0.01)
    assert AS_WRITTEN not in said()


@pytest.mark.parametrize("clips", [True, False])
def test_clipping_before_unscaling_is_named(clips, said):
    def change():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0) if clips else model[0].weight.grad.div_(4)

    autoprec.enable()
    fp16_loop(model := network(), mse, change)
    assert said().count("unscale_") == clips


def test_lightnings_true_fp16_trains_with_adam(tmp_path):
    def script():
        model = network()
        module = Module(model, torch.optim.Adam(model.parameters(), 1e-3), lambda m, x: mse(m, x).float() * 1e-3)
        lightning_trainer(tmp_path, "16-true").fit(module, loader(BATCHES))
        return weights(model)

    stock, found = both(script)
    assert not all(weight.isfinite().all() for weight in stock.values())
    exact = network()
    optimizer = torch.optim.Adam(exact.parameters(), 1e-3)
    for x in BATCHES:
        (mse(exact, x) * 1e-3).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert gradient_error(found, weights(exact)) < 1e-3


def test_lightnings_validation_errors_can_be_summed(tmp_path):
    class Summing(Module):
        def validation_step(self, x, index):
            self.errors.append((self.model(x) + 40).abs())

    autoprec.enable()
    module = Summing(network(), None)
    module.errors = []
    lightning_trainer(tmp_path, "16-mixed").validate(module, loader([torch.ones(64, 4)] * 8), verbose=False)
    assert torch.cat(module.errors).sum() == pytest.approx(float((network()(torch.ones(512, 4)) + 40).sum()), rel=1e-3)


def test_adapters_in_a_network_of_their_own_are_verified(said):
    frozen, adapter = network().requires_grad_(False), nn.Linear(4, 16)
    original = frozen[0].forward
    frozen[0].forward = lambda x: original(x) + adapter(x)
    autoprec.enable()
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    adapter, optimizer = accelerator.prepare(adapter, torch.optim.SGD(adapter.parameters(), 0.1))
    for x in BATCHES:
        with accelerator.autocast():
            loss = mse(frozen, x)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    assert "cannot be verified" not in said()
    assert accelerator.autoprec.plan.gradient_error < 0.02


def exported(model, x):
    return torch.export.export(model, (x,)).module()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("convert", [exported, torch.jit.trace, lambda model, x: torch.jit.script(model)])
def test_a_trained_model_is_exported_traced_and_scripted_as_in_stock(convert):
    autoprec.enable()
    model, x = network(), BATCHES[0]
    autocast_loop(model, torch.optim.SGD(model.parameters(), 0.1))
    assert torch.equal(convert(model, x)(x), model[2](model[1](model[0](x))))
    # The run goes on as before.
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x).dtype is torch.bfloat16


def test_a_merged_model_is_exported_in_its_own_dtype_after_trainer(tmp_path):
    def script():
        data, ids = cases.rows([cases.batch(0)]), cases.batch()["input_ids"]
        model = cases.lora(cases.causal(use_cache=False))
        trained(model, data, tmp_path, tf.Trainer, fp16=False, bf16=True, learning_rate=0.0)
        return exported(model.merge_and_unload().eval(), ids)(ids).logits

    torch.testing.assert_close(*both(script))


def test_a_prepared_model_is_exported_with_accelerates_autocast():
    def script():
        model = network()
        accelerate_loop(model, torch.optim.SGD(model.parameters(), 0.0))
        return exported(model, BATCHES[0])(BATCHES[0])

    torch.testing.assert_close(*both(script), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_function_that_samples_can_be_scripted_during_a_run():
    def before(x: torch.Tensor):
        return torch.bernoulli(x)

    def during(x: torch.Tensor):
        return torch.bernoulli(x) + torch.multinomial(x, 1)

    torch.jit.script(before)
    model = network()
    engine = autoprec.AutoPrec(model, torch.optim.SGD(model.parameters(), 0.1), {"dtype": "fp16"})
    assert torch.jit.script(during)(torch.ones(1)) == 1
    engine.remove()


class Bounded(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.bound = network(), nn.Parameter(torch.full((4,), math.inf), requires_grad=False)

    def forward(self, x):
        return self.body(x).minimum(self.bound)


def test_a_frozen_parameter_of_infinity_is_no_fault(train):
    autoprec.enable()
    model = Bounded()
    train(model, torch.optim.SGD(model.body.parameters(), 0.1))
    assert moved(model.body) == weights(network()).keys()


def test_no_class_hears_of_the_subclass_that_autoprec_makes_of_it(tmp_path):
    names = []

    class Registered:
        def __init_subclass__(cls, *, name):
            names.append(name)

    class Summarizer(Registered, tf.Trainer, name="summarizer"):
        pass

    class Quick(Registered, accelerate.Accelerator, name="quick"):
        pass

    autoprec.enable()
    assert trained(cases.causal(), cases.rows([cases.batch()]), tmp_path, Summarizer).autoprec.plan.gradient_error
    AcceleratorState._reset_state(True)
    assert isinstance(Quick(cpu=True), autoprec.AutoPrecAccelerator)

    class Later(autoprec.with_autoprec(Summarizer), name="later"):
        pass

    assert names == ["summarizer", "quick", "later"]


@pytest.mark.parametrize("is_automatic", [True, False])
def test_lightning_fits_without_an_optimizer(is_automatic, tmp_path):
    def script():
        seen = []
        module = Module(network(), None, lambda model, x: seen.append(mse(model, x)) or seen[-1])
        module.automatic_optimization = is_automatic
        (trainer := lightning_trainer(tmp_path)).fit(module, loader(BATCHES))
        return torch.stack(seen), trainer.global_step

    torch.testing.assert_close(*both(script), rtol=0.01, atol=0)


def test_lightnings_plugin_names_its_device(tmp_path):
    assert both(lambda: lightning_trainer(tmp_path).precision_plugin.device) == ["cpu", "cpu"]


def test_a_trainers_model_unwraps_to_a_plain_one_and_can_train_again(tmp_path):
    autoprec.enable()
    trainer = trained(cases.lora(cases.mt5()), cases.rows([cases.batch(0), cases.batch(1)]), tmp_path, tf.Trainer)
    plan = trainer.autoprec.plan
    assert b"autoprec" not in pickle.dumps(trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False))
    assert math.isfinite(trainer.evaluate()["eval_loss"])
    trainer.train()
    assert all(map(math.isfinite, logged(trainer, "grad_norm")))
    assert trainer.autoprec.plan.policies.keys() >= plan.policies.keys() != set()
