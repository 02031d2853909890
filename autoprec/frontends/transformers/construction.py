"""What has to be seen to while a Trainer is being constructed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from autoprec._compat.features import Feature, lacking
from autoprec.core.journal import logger
from autoprec.frontends import unmanaged
from autoprec.frontends.transformers.steps import is_users

_PLAIN_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


def why_unsupported(args: Any) -> str | None:
    """Why a run with these training arguments cannot be managed, if it cannot."""
    if (fsdp_settings(args) or {}).get("fsdp_version", 2) != 2:
        return unmanaged.foreign("FSDP1")
    optimizer = str(getattr(args.optim, "value", args.optim))
    return unmanaged.STEPS_IN_BACKWARD if "lomo" in optimizer or "layerwise" in optimizer else lacking(Feature.TRAINER)


def fsdp_settings(args: Any) -> dict[str, Any] | None:
    """The arguments of accelerate's plugin. transformers 4 puts them in the environment, and defaults to FSDP1."""
    if hasattr(args, "fsdp_plugin_args"):
        return args.fsdp_plugin_args
    return {"fsdp_version": int(os.environ.get("FSDP_VERSION", 1))} if args.fsdp else None


def makes_plain_optimizer(trainer: Any) -> bool:
    """Whether it will be one of torch's that work element by element."""
    is_stock = not is_users(trainer, "create_optimizer") and getattr(trainer, "optimizer_cls_and_kwargs", None) is None
    return is_stock and getattr(trainer.args.optim, "value", None) in _PLAIN_OPTIMIZERS


def tell_of_one_gpu(args: Any, trainer: Any) -> None:
    """With several GPUs in one process, Trainer uses nn.DataParallel, and TRL refuses to train."""
    if (count := args.n_gpu) < 2:
        return
    if any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
        args._n_gpu = 1
    batch = args.train_batch_size * args.gradient_accumulation_steps
    logger.warning(
        f"autoprec: {count} GPUs are visible, but nn.DataParallel cannot carry a precision plan, so this run computes "
        f"on one, with {batch} rows a step. To use them all, start with `torchrun --nproc-per-node {count}` or "
        "accelerate's notebook_launcher, or load with device_map='auto'."
    )


@contextlib.contextmanager
def master_weights_kept(trainer: Any, models: list[nn.Module]) -> Iterator[None]:
    """TRL casts the adapters of a quantized model to bf16. Give them back their fp32 values, unrounded."""
    masters = [(w, w.data) for m in models for w in m.parameters() if w.requires_grad and w.dtype is torch.float32]
    yield
    for weight, values in masters if trainer._unsupported is None else ():
        if weight.dtype is not torch.float32 and weight.shape == values.shape:
            weight.data = values.to(weight.device)
