"""A loss of the user's own, outside the model, through each front end."""

import contextlib
import copy
import dataclasses
import json
import logging
from collections.abc import Callable
from unittest import mock

import torch
import transformers as tf
from accelerate.state import AcceleratorState, GradientState
from support import arguments

import autoprec
from autoprec import AutoPrec, AutoPrecAccelerator, AutoPrecPlugin, with_autoprec
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.session.session import Session
from benchmarks.instruments import gradient_error, gradients

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclasses.dataclass
class Script:
    """`make_loss()` gives a new `loss(model, batch)`, which may have state. The weights stay as they are."""

    model: torch.nn.Module
    batches: list
    make_loss: Callable
    dtype: str = "fp16"
    config: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        self.found, self.loss, self._original = [], self.make_loss(), copy.deepcopy(self.model)

    def optimizer(self):
        optimizer = torch.optim.SGD([weight for weight in self.model.parameters() if weight.requires_grad], 0.0)
        optimizer.register_step_post_hook(lambda *_: self.found.append(copy.deepcopy(gradients(self.model))))
        return optimizer

    def run(self, front_end, folder):
        """Returns the plan, and keeps the events."""
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        torch.manual_seed(0)
        plan = FRONT_ENDS[front_end](self, folder)
        self.events = [json.loads(line) for line in (folder / "autoprec_events.jsonl").read_text().splitlines()]
        return plan

    def errors(self, lost=()):
        """Against fp32, for each batch. No other steps may be `lost`."""
        exact = [one for index, one in enumerate(self._plain(None)) if index not in lost]
        return [gradient_error(*pair) for pair in zip(self.found, exact, strict=True)]

    def stock_errors(self):
        return [gradient_error(*pair) for pair in zip(self._plain(self.dtype), self._plain(None), strict=True)]

    def _plain(self, name):
        model, loss, found = copy.deepcopy(self._original), self.make_loss(), []
        dtype = DTYPES.get(name)
        torch.manual_seed(0)
        for batch in self.batches:
            with rehearsal("cpu", dtype or torch.float32):
                with torch.autocast("cpu", dtype, enabled=bool(dtype)):
                    value = loss(model, batch)
                value.backward()
            found.append(gradients(model))
            model.zero_grad()
        return found


def closure(script, folder):
    engine = AutoPrec(script.model, script.optimizer(), {"dtype": script.dtype, **script.config}, output_dir=folder)
    for batch in script.batches:
        engine.backward(lambda batch=batch: script.loss(script.model, batch))
        engine.step()
    return engine.plan


def accelerate_loop(script, folder):
    plugin = AutoPrecPlugin(script.config)
    accelerator = AutoPrecAccelerator(
        mixed_precision=script.dtype, cpu=True, project_dir=folder, autoprec_plugin=plugin
    )
    model, optimizer = accelerator.prepare(script.model, script.optimizer())
    for batch in script.batches:
        accelerator.backward(script.loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return accelerator.autoprec.plan


def autocast_loop(script, folder):
    """Such a loop has no folder, so its session is lent one."""
    sessions = []

    def with_folder(*args, **kwargs):
        sessions.append(Session(*args, folder=folder, **kwargs))
        return sessions[-1]

    with mock.patch("autoprec.frontends.autocast.loop.Session", with_folder), contextlib.ExitStack() as stack:
        autoprec.enable(script.config)
        stack.callback(autoprec.disable)
        optimizer, scaler = script.optimizer(), torch.amp.GradScaler("cpu", enabled=script.dtype == "fp16")
        for batch in script.batches:
            with torch.autocast("cpu", DTYPES[script.dtype]):
                loss = script.loss(script.model, batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return sessions[-1].plan


def trainer(method):
    def run(script, folder):
        def compute_loss(self, model, inputs, **kwargs):
            return script.loss(model, inputs["batch"])

        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(loss := compute_loss(self, model, inputs))
            return loss.detach()

        kind = with_autoprec(type("Own", (tf.Trainer,), {method: locals()[method], "__module__": __name__}))
        formats = {name: name == script.dtype for name in DTYPES}
        args = arguments(
            folder, per_device_train_batch_size=1, max_grad_norm=0.0, remove_unused_columns=False, **formats
        )
        settings = {"optimizers": (script.optimizer(), None), "autoprec": script.config}
        own = kind(script.model, args, lambda rows: {"batch": rows[0]}, script.batches, **settings)
        own.train()
        return own.autoprec.plan

    return run


def lightning(automatic):
    def run(script, folder):
        import lightning as L

        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

        class Module(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.model, self.automatic_optimization = script.model, automatic

            def configure_optimizers(self):
                return script.optimizer()

            def training_step(self, batch, index):
                loss = script.loss(self.model, batch)
                if automatic:
                    return loss
                self.manual_backward(loss)
                self.optimizers().step()
                self.optimizers().zero_grad()

        plugin = autoprec.AutoPrecPrecision({"fp16": "16-mixed", "bf16": "bf16-mixed"}[script.dtype], script.config)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        own = L.Trainer(plugins=[plugin], accelerator="cpu", default_root_dir=folder, max_epochs=1, **quiet)
        own.fit(Module(), dict(enumerate(script.batches)).values())
        return plugin.autoprec.plan

    return run


FRONT_ENDS = {
    "closure": closure,
    "accelerate": accelerate_loop,
    "autocast loop": autocast_loop,
    "compute_loss": trainer("compute_loss"),
    "training_step": trainer("training_step"),
    "lightning": lightning(automatic=True),
    "lightning, manual": lightning(automatic=False),
}
# Only a closure may be repeated.
ONCE = [name for name in FRONT_ENDS if name != "closure"]
