"""Steps of more than one model, and a loop for each front end that runs them."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from unittest import mock

import torch
import transformers as tf
from accelerate.state import AcceleratorState, GradientState
from support import arguments
from torch import nn

import autoprec
from autoprec import AutoPrec, AutoPrecAccelerator, AutoPrecPlugin, with_autoprec
from autoprec.frontends.pytorch import engine_over
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.session.session import Session
from benchmarks.instruments import gradient_error, gradients


class Encoder(nn.Module):
    """Its inner values grow with its input's, and its outputs do not. It has no `forward`, as a VAE is not called."""

    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(1)
        self.body = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 32), nn.LayerNorm(32))
        self.head = nn.Linear(32, 16)
        self.body[0].weight.data *= gain**0.5
        self.body[1].weight.data *= gain**0.5
        self.requires_grad_(False).eval()

    def encode(self, x):
        return self.head(self.body(x.to(self.head.weight.dtype)))


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        return self.layers(x)


def inputs(count=5, large=()):
    """The batches whose positions are in `large` are a thousand times the others."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(4, 16, generator=generator) * (1000 if index in large else 1) for index in range(count)]


def zeroed_target(helper, x):
    return helper.encode(x).nan_to_num(0.0, 0.0, 0.0)


def regression(model, x, target):
    return (model(x.tanh()).float() - target.float()).square().mean()


@dataclasses.dataclass
class Step:
    """`target` calls the helper, and `loss` the model. The weights stay as they are, so each step can be judged."""

    helper: nn.Module
    batches: list
    target: Callable = zeroed_target
    loss: Callable = regression
    model: nn.Module = dataclasses.field(default_factory=Student)
    config: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.found = []
        self.exact = self._stock(copy.deepcopy(self.model).float(), copy.deepcopy(self.helper).float(), False)

    def new_optimizer(self):
        optimizer = torch.optim.SGD([w for w in self.model.parameters() if w.requires_grad], lr=0.0)
        optimizer.register_step_pre_hook(lambda *_: self.found.append(gradients(self.model)))
        return optimizer

    optimizer = functools.cached_property(new_optimizer)

    def whole(self, x, model=None):
        return self.loss(model or self.model, x, self.target(self.helper, x))

    def errors(self, found=None, lost=()):
        """Against fp32, for each batch. No other steps may be `lost`."""
        exact = [one for index, one in enumerate(self.exact) if index not in lost]
        return [gradient_error(a, b) for a, b in zip(found or self.found, exact, strict=True)]

    def stock_errors(self):
        return self.errors(self._stock(copy.deepcopy(self.model), copy.deepcopy(self.helper), True))

    def _stock(self, model, helper, in_fp16):
        found = []
        for x in self.batches:
            with rehearsal("cpu", torch.float16 if in_fp16 else torch.float32):
                with torch.autocast("cpu", torch.float16, enabled=in_fp16):
                    loss = self.loss(model, x, self.target(helper, x))
                loss.backward()
            found.append(gradients(model))
            model.zero_grad()
        return found


def in_closure(step, folder, outside=False):
    engine = AutoPrec(step.model, step.optimizer, {"dtype": "fp16", **step.config}, output_dir=folder)
    for x in step.batches:
        target = step.target(step.helper, x) if outside else None
        engine.backward(lambda x=x, target=target: step.loss(step.model, x, target) if outside else step.whole(x))
        engine.step()
    return engine


def before_closure(step, folder):
    return in_closure(step, folder, outside=True)


def accelerator_for(step, folder):
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    plugin = AutoPrecPlugin(step.config)
    return AutoPrecAccelerator(mixed_precision="fp16", cpu=True, project_dir=folder, autoprec_plugin=plugin)


def unprepared(step, folder, prepared=False, early=False):
    accelerator = accelerator_for(step, folder)
    if prepared:
        accelerator.prepare(step.helper)
    targets = [step.target(step.helper, x) for x in step.batches] if early else None
    model, optimizer = accelerator.prepare(step.model, step.optimizer)
    for index, x in enumerate(step.batches):
        accelerator.backward(step.loss(model, x, targets[index]) if early else step.whole(x, model))
        optimizer.step()
        optimizer.zero_grad()
    return accelerator.autoprec


def prepared(step, folder):
    return unprepared(step, folder, prepared=True)


def before_there_is_a_model(step, folder):
    return unprepared(step, folder, early=True)


def trainer_for(step, folder, in_collator=False, **changes):
    class Trainer(tf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            x = inputs["x"]
            return step.loss(model, x, inputs["target"]) if in_collator else step.whole(x, model)

    def collate(rows):
        return {"x": rows[0], **({"target": step.target(step.helper, rows[0])} if in_collator else {})}

    settings = {"per_device_train_batch_size": 1, "max_grad_norm": 0.0, "remove_unused_columns": False, **changes}
    return with_autoprec(Trainer)(
        step.model,
        arguments(folder, **settings),
        data_collator=collate,
        train_dataset=step.batches,
        optimizers=(step.optimizer, None),
        autoprec=step.config,
    )


def in_compute_loss(step, folder, in_collator=False):
    trainer = trainer_for(step, folder, in_collator)
    trainer.train()
    return trainer.autoprec


def in_collator(step, folder):
    return in_compute_loss(step, folder, in_collator=True)


def under_autocast(step, folder, outside=False):
    """A script's own loop has no folder, so its session is lent one."""
    sessions = []

    def with_folder(*args, **kwargs):
        sessions.append(Session(*args, folder=folder, **kwargs))
        return sessions[-1]

    with mock.patch("autoprec.frontends.autocast.loop.Session", with_folder):
        autoprec.enable(step.config)
        try:
            optimizer, scaler = step.new_optimizer(), torch.amp.GradScaler("cpu")
            for x in step.batches:
                target = step.target(step.helper, x) if outside else None
                with torch.autocast("cpu", torch.float16):
                    loss = step.loss(step.model, x, target) if outside else step.whole(x)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        finally:
            autoprec.disable()
    return engine_over(sessions[-1])


def before_autocast(step, folder):
    return under_autocast(step, folder, outside=True)


def in_training_step(step, folder, in_hook=False, attribute=True):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.Encoder = step.model, step.helper if attribute else None

        def configure_optimizers(self):
            return step.optimizer

        def on_after_batch_transfer(self, x, index):
            return x, step.target(step.helper, x) if in_hook else None

        def training_step(self, batch, index):
            return step.loss(self.model, *batch) if in_hook else step.whole(batch[0])

    plugin = autoprec.AutoPrecPrecision("16-mixed", step.config)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(plugins=[plugin], accelerator="cpu", default_root_dir=folder, max_epochs=1, **quiet)
    trainer.fit(Module(), dict(enumerate(step.batches)).values())
    return plugin.autoprec


def in_lightnings_hook(step, folder):
    return in_training_step(step, folder, in_hook=True)


def beside_lightnings_module(step, folder):
    return in_training_step(step, folder, attribute=False)


LOOPS = [
    *(in_closure, before_closure),
    *(unprepared, prepared, before_there_is_a_model),
    *(in_compute_loss, in_collator),
    *(under_autocast, before_autocast),
    *(in_training_step, in_lightnings_hook, beside_lightnings_module),
]
