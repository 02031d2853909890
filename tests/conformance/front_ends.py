"""An adapter for each front end. A new front end joins the suite by adding one to FRONT_ENDS."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers as tf
from accelerate import DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from cases import rows
from support import arguments

import autoprec
from autoprec import AutoPrec, AutoPrecAccelerator, AutoPrecPlugin, with_autoprec
from autoprec.frontends.pytorch import engine_over
from autoprec.session.session import Session


@dataclasses.dataclass
class Job:
    """What an adapter is asked to do, with no clipping and a constant learning rate."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    # For all ranks, which take them in turn.
    batches: list
    accumulation: int
    evaluated: list
    config: dict
    folder: Path
    # Write a checkpoint after this step, or with `resume_from` go on from the one in that job's folder.
    checkpoint_step: int | None = None
    resume_from: Path | None = None
    # What the script asks for.
    asks_for: str = "fp16"
    # On several ranks: "ddp", "fsdp2", or "zero" and a stage.
    backend: str = "ddp"

    @property
    def deepspeed(self):
        if not self.backend.startswith("zero"):
            return None
        import zero

        zero.reset()
        return zero.settings(int(self.backend[-1]), self.asks_for, accumulation=self.accumulation)

    def steps(self):
        """This rank's batches for each step that is left, with the step's number."""
        mine = self.batches[dist.get_rank() :: 2] if dist.is_initialized() else self.batches
        groups = [mine[start : start + self.accumulation] for start in range(0, len(mine), self.accumulation)]
        return list(enumerate(groups, 1))[self.checkpoint_step if self.resume_from else 0 :]


@dataclasses.dataclass(frozen=True)
class FrontEnd:
    # Takes a Job, and returns the engine and the mean loss of the evaluated batches.
    run: Callable
    # Host syncs in a steady step, from its number of batches.
    syncs: Callable
    evaluates: bool = True
    repeats: bool = False


def plain(job):
    model = torch.nn.parallel.DistributedDataParallel(job.model) if dist.is_initialized() else job.model
    engine = AutoPrec(model, job.optimizer, job.config, output_dir=job.folder)
    if job.resume_from:
        saved = torch.load(job.resume_from / "checkpoint.pt")
        for part, state in zip((job.model, job.optimizer, engine), saved["states"], strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(saved["random"])
    for number, batches in job.steps():
        for batch in batches:
            with model.no_sync() if dist.is_initialized() and batch is not batches[-1] else torch.enable_grad():
                engine.backward(lambda batch=batch: model(**batch)["loss"] / job.accumulation)
        engine.step()
        if number == job.checkpoint_step and not (dist.is_initialized() and dist.get_rank()):
            states = [part.state_dict() for part in (job.model, job.optimizer, engine)]
            torch.save({"states": states, "random": torch.get_rng_state()}, job.folder / "checkpoint.pt")
    return engine, None


def accelerate_loop(job):
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    accelerator = AutoPrecAccelerator(
        mixed_precision=job.asks_for,
        cpu=not job.deepspeed,
        deepspeed_plugin=job.deepspeed and DeepSpeedPlugin(hf_ds_config=job.deepspeed, zero3_init_flag=False),
        fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2) if job.backend == "fsdp2" else None,
        gradient_accumulation_steps=job.accumulation,
        project_dir=job.folder,
        autoprec_plugin=AutoPrecPlugin(job.config),
    )
    model, optimizer = accelerator.prepare(job.model, job.optimizer)
    if job.resume_from:
        accelerator.load_state(job.resume_from / "checkpoint")
    for number, batches in job.steps():
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        if number == job.checkpoint_step:
            accelerator.save_state(job.folder / "checkpoint")
    with torch.no_grad():
        losses = [float(model(**batch)["loss"]) for batch in job.evaluated]
    return accelerator.autoprec, sum(losses) / len(losses) if losses else None


class OwnLoss(tf.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        loss = model(**inputs)["loss"]
        return (loss, {}) if kwargs.get("return_outputs") else loss


class OwnStep(tf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = model(**inputs)["loss"] / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))
        return loss.detach()


def trainer(kind):
    def run(job):
        saving = {"save_strategy": "steps", "save_steps": job.checkpoint_step} if job.checkpoint_step else {}
        args = arguments(
            job.folder,
            gradient_accumulation_steps=job.accumulation,
            fp16=job.asks_for == "fp16",
            bf16=job.asks_for == "bf16",
            max_grad_norm=0.0,
            lr_scheduler_type="constant",
            logging_steps=1000,
            deepspeed=job.deepspeed,
            **({"fsdp": True, "fsdp_config": {"version": 2}} if job.backend == "fsdp2" else {}),
            **saving,
        )
        optimizer = {"optimizers": (job.optimizer, None)}
        if job.backend == "fsdp2":
            # Trainer refuses one that was made before it has sharded the model.
            optimizer = {"optimizer_cls_and_kwargs": (type(job.optimizer), job.optimizer.defaults)}
        trainer = with_autoprec(kind)(
            job.model, args, train_dataset=rows(job.batches), autoprec=job.config, **optimizer
        )
        trainer.train(job.resume_from and str(job.resume_from / f"checkpoint-{job.checkpoint_step}"))
        return trainer.autoprec, trainer.evaluate(rows(job.evaluated))["eval_loss"] if job.evaluated else None

    return run


def autocast_loop(job):
    """As nanoGPT's, with no word of autoprec. Such a loop has no folder, so its session is lent one."""
    sessions = []

    def session_with_folder(*args, **kwargs):
        sessions.append(Session(*args, folder=job.folder, **kwargs))
        return sessions[-1]

    with (
        mock.patch("autoprec.frontends.autocast.loop.Session", session_with_folder),
        contextlib.ExitStack() as stack,
    ):
        autoprec.enable(job.config)
        stack.callback(autoprec.disable)
        model = torch.nn.parallel.DistributedDataParallel(job.model) if dist.is_initialized() else job.model
        autocast = torch.autocast("cpu", torch.float16 if job.asks_for == "fp16" else torch.bfloat16)
        scaler = torch.amp.GradScaler("cpu", enabled=job.asks_for == "fp16")
        parts = (job.model, job.optimizer, scaler)
        if job.resume_from:
            saved = torch.load(job.resume_from / "checkpoint.pt")
            for part, state in zip(parts, saved["states"], strict=True):
                part.load_state_dict(state)
            torch.set_rng_state(saved["random"])
        for number, batches in job.steps():
            for batch in batches:
                model.require_backward_grad_sync = batch is batches[-1]
                with autocast:
                    loss = model(**batch)["loss"] / job.accumulation
                scaler.scale(loss).backward()
            scaler.unscale_(job.optimizer)
            scaler.step(job.optimizer)
            scaler.update()
            job.optimizer.zero_grad()
            if number == job.checkpoint_step and not (dist.is_initialized() and dist.get_rank()):
                states = [part.state_dict() for part in parts]
                torch.save({"states": states, "random": torch.get_rng_state()}, job.folder / "checkpoint.pt")
        with torch.no_grad(), autocast:
            losses = [float(model(**batch)["loss"]) for batch in job.evaluated]
    (session,) = sessions
    return engine_over(session), sum(losses) / len(losses) if losses else None


def loader(batches):
    """Lightning would take a list for several loaders."""
    return dict(enumerate(batches)).values()


def lightning(automatic):
    def run(job):
        import lightning as L

        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        steps = dict(job.steps())

        class Module(L.LightningModule):
            """Each step is an epoch, since Lightning resumes exactly only between those."""

            def __init__(self):
                super().__init__()
                self.model, self.automatic_optimization = job.model, automatic

            def configure_optimizers(self):
                return job.optimizer

            def training_step(self, batch, index):
                if automatic:
                    return self.model(**batch)["loss"]
                optimizer, last = self.optimizers(), index == job.accumulation - 1
                with optimizer.toggle_model(sync_grad=last):
                    self.manual_backward(self.model(**batch)["loss"] / job.accumulation)
                if last:
                    optimizer.step()
                    optimizer.zero_grad()

            def validation_step(self, batch, index):
                self.log("loss", self.model(**batch)["loss"], batch_size=1)

            def on_train_epoch_end(self):
                if self.current_epoch + 1 == job.checkpoint_step:
                    self.trainer.save_checkpoint(job.folder / "checkpoint.ckpt")

            def on_save_checkpoint(self, checkpoint):
                checkpoint["random"] = torch.get_rng_state()

            def on_load_checkpoint(self, checkpoint):
                torch.set_rng_state(checkpoint["random"])

        class Epoch:
            def __len__(self):
                return job.accumulation

            def __iter__(self):
                yield from steps[module.current_epoch + 1]

        module, plugin = Module(), autoprec.AutoPrecPrecision(f"{job.asks_for.removeprefix('fp')}-mixed", job.config)
        trainer = L.Trainer(
            plugins=[plugin],
            accelerator="cpu",
            **({"strategy": "ddp", "devices": 2} if dist.is_initialized() else {}),
            default_root_dir=job.folder,
            accumulate_grad_batches=job.accumulation if automatic else 1,
            use_distributed_sampler=False,
            max_epochs=max(steps),
            **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
        )
        # Under DDP, Lightning itself syncs once for each batch, to hear of a SIGTERM.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
        trainer.fit(module, Epoch(), ckpt_path=job.resume_from and job.resume_from / "checkpoint.ckpt")
        loss = trainer.validate(module, loader(job.evaluated), verbose=False)[0]["loss"] if job.evaluated else None
        return plugin.autoprec, loss

    return run


FRONT_ENDS = {
    # A plain loop's own calls of the model run under the plan, and are not replayed.
    "plain": FrontEnd(plain, lambda batches: batches, evaluates=False, repeats=True),
    "trainer": FrontEnd(trainer(tf.Trainer), lambda batches: batches + 1),
    "own loss": FrontEnd(trainer(OwnLoss), lambda batches: batches + 1),
    "own step": FrontEnd(trainer(OwnStep), lambda batches: batches + 1),
    "accelerate": FrontEnd(accelerate_loop, lambda batches: batches + 1),
    "autocast loop": FrontEnd(autocast_loop, lambda batches: batches + 1),
    "lightning": FrontEnd(lightning(automatic=True), lambda batches: 2 * batches),
    "lightning, manual": FrontEnd(lightning(automatic=False), lambda batches: 2 * batches),
}
