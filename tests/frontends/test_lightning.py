"""`AutoPrecPrecision`, beyond the scenarios that every front end passes."""

import pickle

import cases
import lightning as L
import pytest
import torch
import torchmetrics
from conformance.front_ends import loader
from conformance.scenarios import Gated, batch
from older_libraries import is_before
from support import assert_like_fp32, fp32_gradients, loss_of, same_weights, weights

import autoprec
from autoprec import AutoPrecError, AutoPrecPrecision
from benchmarks.instruments import gradient_error, gradients

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")
HOT = [batch(seed, "F") for seed in range(3)]


class Steps:
    def __init__(self, model=None, lr=0.0):
        super().__init__()
        self.model, self.lr, self.seen = model or Gated(), lr, []

    def training_step(self, inputs, index):
        return loss_of(self.model, inputs)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], self.lr)
        optimizer.register_step_post_hook(lambda *args: self.seen.append(cloned(gradients(self.model))))
        return optimizer


class Module(Steps, L.LightningModule):
    pass


def cloned(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def trainer_in(folder, package=L, **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    plugins = [] if "precision" in settings else [AutoPrecPrecision(config={"warmup_steps": 2})]
    usual = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "plugins": plugins, "default_root_dir": folder}
    return package.Trainer(**{**quiet, **usual, **settings})


def errors(module, batches):
    exact = [fp32_gradients(module.model, [one]) for one in batches]
    return [gradient_error(*pair) for pair in zip(module.seen, exact, strict=True)]


def test_enable_puts_the_plugin_in_place_of_mixed_precision_only(tmp_path, device, said):
    module = Module()
    autoprec.enable()
    try:
        trainer = trainer_in(tmp_path, precision="16-mixed", accelerator=device)
        trainer.fit(module, loader(HOT))
        assert "without autoprec" not in said()
        trainer_in(tmp_path, precision="32-true", accelerator=device).fit(Module(), loader(HOT))
        assert "precision='16-mixed'" in said()
    finally:
        autoprec.disable()
    assert trainer.precision == "16-mixed"
    assert_like_fp32(errors(module, HOT), 0.01)
    assert not isinstance(trainer_in(tmp_path, precision="bf16-mixed").precision_plugin, AutoPrecPrecision)


@pytest.mark.parametrize("name", ["lightning", "pytorch_lightning"])
def test_clipping_sees_true_gradients_under_either_name_of_lightning(name, tmp_path):
    package = pytest.importorskip(name)
    module = type("Module", (Steps, package.LightningModule), {})()
    trainer_in(tmp_path, package, gradient_clip_val=0.01).fit(module, loader(HOT))
    norms = [float(torch.nn.utils.get_total_norm(found.values())) for found in module.seen]
    assert norms == pytest.approx([0.01] * 3, rel=1e-3)


def test_a_replayed_batch_is_logged_counted_and_reported_once(tmp_path):
    class Logging(Module):
        def __init__(self):
            super().__init__()
            self.mean, self.kept, self.reported = torchmetrics.MeanMetric(nan_strategy="disable"), [], []

        def training_step(self, inputs, index):
            loss = loss_of(self.model, inputs)
            self.mean(loss.detach())
            self.log_dict({"loss": loss, "metric": self.mean}, on_step=False, on_epoch=True, batch_size=1)
            self.kept.append(loss.detach())
            return {"loss": loss, "copy": loss.detach()}

        def on_train_batch_end(self, outputs, *args):
            self.reported += [float(outputs["loss"]), float(outputs["copy"])]

    batches = [batch(seed, kind) for seed, kind in enumerate("...F.")]
    exact = [loss_of(Gated(), one).item() for one in batches]
    module, trainer = Logging(), trainer_in(tmp_path)
    trainer.fit(module, loader(batches))
    assert trainer.precision_plugin.state_dict()["progress"]["plan_changes"] == 1
    for found in ([float(loss) for loss in module.kept], module.reported[::2], module.reported[1::2]):
        assert found == pytest.approx(exact, rel=1e-3)
    for key in ("loss", "metric"):
        assert float(trainer.callback_metrics[key]) == pytest.approx(sum(exact) / 5, rel=1e-3)


def test_a_step_may_skip_its_batch_and_have_a_backward_of_its_own(tmp_path):
    class Own(Module):
        def training_step(self, inputs, index):
            return loss_of(self.model, inputs) / 2 if index % 2 else None

        def backward(self, loss):
            (loss * 2).backward()

    module, batches = Own(), [batch(seed, "F" if seed == 5 else ".") for seed in range(6)]
    trainer_in(tmp_path).fit(module, loader(batches))
    assert_like_fp32(errors(module, batches[1::2]), 0.01)


def test_validation_comes_first_and_the_model_is_plain_afterwards(tmp_path):
    class Validating(Module):
        def forward(self, inputs):
            return loss_of(self.model, inputs)

        def validation_step(self, inputs, index):
            self.log("loss", self(inputs), batch_size=1)

        def predict_step(self, inputs, index):
            return self(inputs)

    module, trainer, exact = Validating(), trainer_in(tmp_path), loss_of(Gated(), HOT[0]).item()
    trainer.fit(module, loader(HOT), loader(HOT[:1]))
    assert float(trainer.callback_metrics["loss"]) == pytest.approx(exact, rel=1e-3)
    assert float(trainer.predict(module, loader(HOT[:1]))[0]) == pytest.approx(exact, rel=1e-3)
    assert_like_fp32(errors(module, HOT), 0.01)
    assert module(HOT[0]).item() == exact
    assert autoprec.Plan.load(tmp_path).entries


def test_loss_code_that_overflows_runs_in_fp32_in_validation_too(tmp_path):
    class Similarity(Module):
        def training_step(self, inputs, index):
            outputs = self.model(inputs) + 400
            return (outputs @ outputs.T).mean() / 1e5

        def validation_step(self, inputs, index):
            self.log("loss", self.training_step(inputs, index))

    module, trainer = Similarity(torch.nn.Linear(4, 4)), trainer_in(tmp_path, num_sanity_val_steps=0)
    data = loader([torch.ones(2, 4)])
    exact = module.training_step(torch.ones(2, 4), 0).item()
    trainer.fit(module, data, data)
    assert float(trainer.callback_metrics["loss"]) == pytest.approx(exact, rel=1e-3)


def test_a_checkpoint_from_after_fit_has_the_extra_bits_of_16_bit_weights_and_stock_reads_it(tmp_path):
    batches, path = [cases.batch()], tmp_path / "saved.ckpt"
    module, trainer = Module(cases.causal().half(), 0.01), trainer_in(tmp_path)
    trainer.fit(module, loader(batches))
    trainer.save_checkpoint(path)
    resumed = Module(cases.causal().half())
    trainer_in(tmp_path).fit(resumed, loader(batches), ckpt_path=path)
    assert {weight.dtype for weight in resumed.parameters()} == {torch.float16}
    assert all("autoprec_bits_v1" in state for state in torch.load(path)["optimizer_states"][0]["state"].values())
    assert same_weights(weights(resumed), weights(module))
    stock = trainer_in(tmp_path, precision="32-true", max_epochs=2)
    stock.fit(Module(cases.causal()), loader(batches), ckpt_path=path)
    assert stock.global_step == 2


def test_a_run_in_which_every_step_fails_stops_and_an_error_of_the_users_stays_theirs(tmp_path):
    class Failing(Module):
        def on_train_epoch_end(self):
            raise KeyError("mine")

    bad = loader([batch(0, "N")])
    with pytest.raises(AutoPrecError, match="no step changed the weights"):
        trainer_in(tmp_path).fit(Module(), bad)
    with pytest.raises(KeyError, match="mine"):
        trainer_in(tmp_path).fit(Failing(), bad)


def test_the_plugin_checks_its_arguments_and_can_be_sent_to_a_spawned_process():
    with pytest.raises(AutoPrecError, match="use '16-mixed', 'bf16-mixed' or"):
        AutoPrecPrecision("64-true")
    with pytest.raises(AutoPrecError, match=r"trainer\.fit"):
        _ = AutoPrecPrecision().autoprec
    plugin = pickle.loads(pickle.dumps(AutoPrecPrecision("bf16-mixed", {"headroom": 8})))
    assert isinstance(plugin, L.pytorch.plugins.Precision)
    assert (plugin.precision, plugin._config.dtype, plugin._config.headroom) == ("bf16-mixed", "bf16", 8)


@pytest.mark.parametrize(
    ("strategy", "accelerator"), [("deepspeed_stage_2", "cpu"), pytest.param("fsdp", "cuda", marks=pytest.mark.gpu)]
)
def test_a_strategy_with_a_plugin_of_its_own_gets_that(strategy, accelerator, said):
    if "deepspeed" in strategy and is_before("transformers", "5"):
        pytest.importorskip("deepspeed", reason="the oldest set has no DeepSpeed")
    plugins = [AutoPrecPrecision("bf16-mixed")]
    found, stock = (
        L.Trainer(strategy=strategy, accelerator=accelerator, devices=1, logger=False, **given).precision_plugin
        for given in ({"plugins": plugins}, {"precision": "bf16-mixed"})
    )
    assert (type(found), found.precision) == (type(stock), stock.precision)
    assert said().count("as it is written, without autoprec: Lightning's") == 1
