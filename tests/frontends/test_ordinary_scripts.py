"""Scripts that are built from ordinary parts behave under `enable()` as they do without it."""

import copy
import dataclasses
import logging
import random
from pathlib import Path

import accelerate
import lightning as L
import pytest
import torch
import transformers as tf
from accelerate.state import AcceleratorState, GradientState
from conformance.front_ends import loader
from support import arguments, weights
from torch import nn

import autoprec
from benchmarks.instruments import gradient_error

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:Detected call of")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
BATCHES = list(torch.randn(8, 8, 4, generator=torch.Generator().manual_seed(0)))
OPTIMIZERS = {
    "SGD": lambda held: torch.optim.SGD(held, 0.05, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda held: torch.optim.AdamW(held, 1e-3),
    "fused AdamW": lambda held: torch.optim.AdamW(held, 1e-3, fused=True),
    "RMSprop": lambda held: torch.optim.RMSprop(held, 1e-4),
}


@dataclasses.dataclass
class Parts:
    optimizer: str
    # What becomes of the first layer: "trains", "frozen" or "left out" of the optimizer.
    first_layer: str
    accumulation: int
    hooks: bool
    clips: bool
    # The batches for which the loss is a fresh zero.
    skipped: list
    copies: bool
    resumes: bool

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        return cls(
            draw.choice(list(OPTIMIZERS)),
            draw.choice(["trains", "frozen", "left out"]),
            draw.choice([1, 2]),
            *(draw.random() < 0.5 for _ in range(2)),
            draw.sample(range(len(BATCHES)), draw.choice([0, 1, 2])),
            *(draw.random() < 0.5 for _ in range(2)),
        )


class Run:
    """One start of the script. It notes each call that the script's own code gets."""

    def __init__(self, parts, calls):
        torch.manual_seed(0)
        self.parts, self.calls = parts, calls
        self.model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 4))
        self.model[0].requires_grad_(parts.first_layer != "frozen")
        held = self.model[1:] if parts.first_layer == "left out" else self.model
        self.optimizer = OPTIMIZERS[parts.optimizer](held.parameters())
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1.0, 0.1, 8)
        self.optimizer.register_step_post_hook(lambda one, *args: calls.append(("step", one.param_groups[0]["lr"])))
        if parts.hooks:
            self.model[3].weight.register_hook(lambda gradient: calls.append("gradient"))

    def loss(self, model, x):
        index = next(index for index, one in enumerate(BATCHES) if torch.equal(one, x))
        self.calls.append(("loss", index))
        if index in self.parts.skipped:
            return torch.zeros((), requires_grad=True) * 1
        return (model(x).float() - x).square().mean()

    def after_step(self):
        self.calls.append(("callback", int(self.model[1].num_batches_tracked), torch.rand(()).item()))
        if self.parts.copies:
            self.calls.append(("copy", tuple(copy.deepcopy(self.model).eval()(BATCHES[0]).shape)))


def autocast_loop(run, folder, resumes):
    stateful = (run.model, run.optimizer, run.scheduler)
    for part, state in zip(stateful, torch.load(folder / "saved.pt"), strict=True) if resumes else ():
        part.load_state_dict(state)
    for index, x in enumerate(BATCHES, 1):
        with torch.autocast("cpu", torch.bfloat16):
            loss = run.loss(run.model, x) / run.parts.accumulation
        loss.backward()
        if index % run.parts.accumulation == 0:
            if run.parts.clips:
                nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            run.optimizer.step()
            run.scheduler.step()
            run.optimizer.zero_grad()
            run.after_step()
    torch.save([part.state_dict() for part in stateful], folder / "saved.pt")


def accelerate_loop(run, folder, resumes):
    steps = run.parts.accumulation
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True, gradient_accumulation_steps=steps)
    model, optimizer, scheduler = accelerator.prepare(run.model, run.optimizer, run.scheduler)
    if resumes:
        accelerator.load_state(folder / "saved")
    for x in BATCHES:
        with accelerator.accumulate(model):
            accelerator.backward(run.loss(model, x))
            if run.parts.clips and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        run.after_step()
    accelerator.save_state(folder / "saved")


def trainer(run, folder, resumes):
    class Own(tf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return run.loss(model, inputs["x"])

    callback = type("Own", (tf.TrainerCallback,), {"on_step_end": lambda *args, **kwargs: run.after_step()})()
    settings = {"gradient_accumulation_steps": run.parts.accumulation, "max_grad_norm": 0.1 * run.parts.clips}
    settings |= {"num_train_epochs": 1 + resumes, "save_strategy": "epoch", "remove_unused_columns": False}
    args = arguments(folder, fp16=False, bf16=True, per_device_train_batch_size=1, **settings)
    optimizers = run.optimizer, run.scheduler
    Own(run.model, args, lambda rows: {"x": rows[0]}, BATCHES, callbacks=[callback], optimizers=optimizers).train(
        resumes
    )


def lightning(run, folder, resumes):
    class Module(L.LightningModule):
        def configure_optimizers(self):
            return [run.optimizer], [{"scheduler": run.scheduler, "interval": "step"}]

        def training_step(self, x, index):
            return run.loss(self.model, x)

        def on_train_batch_end(self, *args):
            run.after_step()

    module = Module()
    module.model = run.model
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    settings = {"accumulate_grad_batches": run.parts.accumulation, "gradient_clip_val": 0.1 * run.parts.clips}
    own = L.Trainer(precision="bf16-mixed", max_epochs=1 + resumes, default_root_dir=folder, **settings, **quiet)
    own.fit(module, loader(BATCHES), ckpt_path=folder / "saved.ckpt" if resumes else None)
    own.save_checkpoint(folder / "saved.ckpt")


def outcome(front_end, parts, folder):
    calls = []
    folder.mkdir()
    for resumes in (False, True)[: 1 + parts.resumes]:
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        run = Run(parts, calls)
        before = weights(run.model)
        front_end(run, folder, resumes)
    changes = {name: weight - before[name] for name, weight in weights(run.model).items()}
    files = {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if not path.name.startswith("autoprec_")}
    return calls, {name for name, change in changes.items() if change.any()}, files, changes


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("front_end", [autocast_loop, accelerate_loop, trainer, lightning])
def test_the_same_calls_weights_schedule_and_files(front_end, seed, tmp_path, said):
    parts = Parts.drawn(f"{front_end.__name__} {seed}")
    # Lightning's own plugin refuses to clip for a fused optimizer.
    parts.clips &= not (front_end is lightning and "fused" in parts.optimizer)
    *stock, stock_changes = outcome(front_end, parts, tmp_path / "stock")
    autoprec.enable()
    try:
        *found, changes = outcome(front_end, parts, tmp_path / "autoprec")
    finally:
        autoprec.disable()
    assert found == stock, parts
    assert gradient_error(*({"head": one["3.weight"]} for one in (changes, stock_changes))) < 0.05, parts
    assert "gradient error against fp32" in said()
