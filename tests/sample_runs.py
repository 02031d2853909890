"""The model and the runs of the checkpoints in samples/v3/, which the third release wrote after four of their steps.

Its one large weight had extra bits there, and its small ones were upcast to fp32.
"""

import torch
import transformers as tf
from older_libraries import training_arguments
from torch import nn

from autoprec import AutoPrec, AutoPrecTrainer


class Scale(nn.Module):
    """A norm that is not torch's own."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(128))

    def forward(self, inputs):
        return self.weight * nn.functional.normalize(inputs, dim=-1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(128, 128), Scale()
        self.linear.weight.data = (torch.arange(128 * 128.0).sin() / 8).view(128, 128)
        self.linear.bias.data = torch.arange(128.0).cos() / 8

    def forward(self, inputs):
        outputs = self.norm(self.linear(inputs.to(self.linear.weight.dtype)))
        return {"loss": (outputs.float() - inputs.roll(1, -1)).square().sum(-1).mean()}


def inputs(step):
    return (torch.arange(4 * 128.0) * (step + 1)).sin().view(4, 128).bfloat16().float()


def begin(dtype, rate, wrap=lambda model: model, **config):
    model = wrap(Model().to(dtype))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    return model, optimizer, AutoPrec(model, optimizer, {"dtype": str(dtype), **config})


def steps(model, engine, numbers):
    for step in numbers:
        engine.backward(lambda step=step: model(inputs(step))["loss"])
        assert engine.step()


def autocast_steps(model, optimizer, numbers):
    for step in numbers:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(inputs(step))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def trainer(model, folder, kind=AutoPrecTrainer, **changes):
    rows = [{"inputs": row} for step in range(8) for row in inputs(step)]
    settings = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    settings |= {"learning_rate": 1e-4, "save_steps": 4, "bf16": True, "use_cpu": True, "disable_tqdm": True}
    return kind(
        model,
        training_arguments(tf.TrainingArguments, output_dir=str(folder), **{**settings, **changes}),
        train_dataset=rows,
    )
