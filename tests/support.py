"""Running one case in fp32, on the stock fp16 stack, and under autoprec."""

import copy
import json
import math
import os
import socket
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import cases
import simulated_cuda
import torch
import transformers as tf
from accelerate.state import AcceleratorState
from older_libraries import training_arguments

from autoprec import AutoPrec, AutoPrecTrainer
from autoprec.core.plan.policy import Policy
from autoprec.core.ranks import Ranks
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from autoprec.precision.gradients import Gradients
from autoprec.precision.profiling.probe import Batch, Prober
from autoprec.precision.profiling.sketch import sketch
from autoprec.precision.regions.models import Models
from autoprec.precision.regions.resolver import RunPrecision
from autoprec.precision.snapshots.snapshot import Snapshots
from benchmarks.instruments import exact_attention, gradient_error, gradients


def loss_of(model, batch):
    device = next(model.parameters()).device
    return model(**{key: value.to(device) for key, value in batch.items()})["loss"]


def dropping_as_in(dtype):
    """From one seed, a GPU draws other dropout masks for a 16-bit tensor than for one in fp32."""
    stock = torch.nn.functional.dropout

    def dropout(x, p, training, inplace=False):
        return x * (stock(torch.ones_like(x, dtype=dtype), p) != 0) / (1 - p) if training and p else x

    return mock.patch("torch.nn.functional.dropout", dropout)


def fp32_gradients(model, batches):
    exact = copy.deepcopy(model).float()
    for batch in batches:
        with exact_attention():
            loss_of(exact, batch).backward()
    return gradients(exact)


def stock_gradients(model, batch, scale=256.0, dtype=torch.float16):
    device = next(model.parameters()).device.type
    with rehearsal(device, dtype):
        with torch.autocast(device, dtype):
            loss = loss_of(model, batch)
        (loss * scale).backward()
    found = gradients(model, scale)
    model.zero_grad()
    return found


def stock_error(model, batch, **settings):
    try:
        return gradient_error(stock_gradients(model, batch, **settings), fp32_gradients(model, [batch]))
    except RuntimeError as error:
        if "without overflow" not in str(error):
            raise
        return math.inf


def engine_for(model, lr=0.0, **config):
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr)
    return AutoPrec(model, optimizer, {"dtype": "fp16", **config})


def autoprec_errors(model, batches, exact=None, **config):
    """The gradient error of each step, none of which may be lost, and the engine."""
    exact = exact or [fp32_gradients(model, [batch]) for batch in batches]
    engine, errors = engine_for(model, **config), []
    for batch, expected in zip(batches, exact, strict=True):
        engine.backward(lambda batch=batch: loss_of(model, batch))
        errors.append(gradient_error(gradients(model), expected))
        assert engine.step()
    return errors, engine


def reference_error(model, batch, exact):
    """How far the gradients of autoprec's fp32 pass are from `exact`. A pass with another function is far off."""
    device, found = next(model.parameters()).device, {}
    models = Models(model, RunPrecision(device.type, Policy.FP16))
    prober = Prober(models, Snapshots([model]), Ranks(device), Gradients(model.parameters()))

    # No hook on a weight sees a measuring pass.
    def keep(weights, device):
        found.update(
            {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}
        )
        return sketch(weights, device)

    with mock.patch("autoprec.precision.profiling.sketch.sketch", keep):
        assert not prober.reference(Batch(lambda: loss_of(model, batch))).unverified
    models.remove()
    return gradient_error(found, exact)


def assert_like_fp32(errors, tolerance=0.05):
    assert max(errors) <= tolerance, errors
    assert statistics.median(errors) > 0, "the run was not in 16 bits at all"


def arguments(folder, kind=tf.TrainingArguments, device="cpu", **changes):
    AcceleratorState._reset_state(True)
    settings = {
        "fp16": True,
        "use_cpu": device == "cpu",
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return training_arguments(kind, output_dir=str(folder), **{**settings, **changes})


def trainer_for(model, data, folder, kind=AutoPrecTrainer, extra=None, **changes):
    return kind(model=model, args=arguments(folder, **changes), train_dataset=data, eval_dataset=data, **(extra or {}))


def trained(*args, resume=None, **kwargs):
    trainer = trainer_for(*args, **kwargs)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def gradient_errors_under_trainer(model, batches, folder, kind=AutoPrecTrainer, extra=None, **changes):
    """Those of each step, and the trainer."""
    exact, errors = [fp32_gradients(model, [batch]) for batch in batches], []

    class Watch(tf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            errors.append(gradient_error(gradients(model), exact[state.global_step]))

    settings = {"learning_rate": 0.0, "max_grad_norm": 0.0, **changes}
    trainer = trainer_for(model, cases.rows(batches), folder, kind, extra, **settings)
    trainer.add_callback(Watch)
    trainer.train()
    return errors, trainer


def in_fp32(model, data, folder, **changes):
    return trained(model.float(), data, folder, tf.Trainer, **{**changes, "fp16": False})


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def events(folder, kind):
    lines = (Path(folder) / "autoprec_events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def python(*args, ranks=0, cwd=None, **environment):
    """Runs Python in a new process, or under torchrun on loopback, with the tests importable."""
    tests = Path(__file__).parent
    folders = [tests, tests.parent, *[tests / "simulated_cuda/startup"] * simulated_cuda.ACTIVE]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "OMP_NUM_THREADS": "1", **environment}
    launcher = []
    if ranks:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        launcher.append(f"--master-port={port}")
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, *launcher, *map(str, args)]
    return subprocess.run(
        command, env={**os.environ, **environment}, cwd=cwd, capture_output=True, text=True, timeout=400
    )
