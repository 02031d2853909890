"""The ways to take a training step that the benchmark compares. They take the optimizer that they are given."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch
from peft import prepare_model_for_kbit_training
from torch import nn
from transformers.debug_utils import DebugUnderflowOverflow

from autoprec import AutoPrec
from autoprec.precision.cpu_emulation.rehearsal import rehearsal
from benchmarks.workloads import Batch, Workload

NAMES = ("fp32", "stock fp16", "stock bf16", "stock, k-bit preparation", "DebugUnderflowOverflow", "autoprec")

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
# A scale that suits these models. From the default, stock spends its first steps getting here.
LOSS_SCALE = 256.0
# Steps after which warm-up is over. A healthy model leaves it sooner, and the rest of these are steady steps.
WARMUP = 3


class Method:
    """A step in two halves. Between them, the model holds unscaled gradients."""

    model: nn.Module
    optimizer: torch.optim.Optimizer

    def backward(self, batch: Batch) -> None:
        raise NotImplementedError

    def update(self) -> None:
        raise NotImplementedError

    def step(self, batch: Batch) -> None:
        self.backward(batch)
        self.update()


class Stock(Method):
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, dtype: str, device: str) -> None:
        self.model, self.optimizer, self._dtype, self._device = model, optimizer, DTYPES[dtype], device
        # Listed once, as the quickest loop would.
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._overflows: bool | None = None
        self.use_loss_scale(LOSS_SCALE)

    def use_loss_scale(self, scale: float) -> None:
        self._scale = scale
        self._scaler = torch.amp.GradScaler(self._device, scale, enabled=self._dtype is torch.float16)

    def backward(self, batch: Batch) -> None:
        with rehearsal(self._device, self._dtype):
            with (
                torch.autocast(self._device, self._dtype)
                if self._dtype is not torch.float32
                else contextlib.nullcontext()
            ):
                loss = self.model(**batch).loss
            self._scaler.scale(loss).backward()
        self._scaler.unscale_(self.optimizer)

    def update(self) -> None:
        if self._overflows is None:
            self._overflows = not nn.utils.get_total_norm(self._gradients()).isfinite()
        if self._overflows:
            # A skipped update would make the run that fails look like the faster one. It steps on zeros.
            nn.utils.get_total_norm(self._gradients())
            torch._foreach_zero_(self._gradients())
            self.optimizer.step()
            self._scaler.update(self._scale)
        else:
            nn.utils.clip_grad_norm_(self._weights, 1.0)
            self._scaler.step(self.optimizer)
            self._scaler.update()
        self.optimizer.zero_grad()

    def _gradients(self) -> list[torch.Tensor]:
        return [weight.grad for weight in self._weights if weight.grad is not None]


class Auto(Method):
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, settings: dict[str, Any]) -> None:
        self.model, self.optimizer = model, optimizer
        # The benchmarks measure steady steps, so none of them may be a verification.
        self.engine = AutoPrec(model, optimizer, {"verify_every": None, **settings})

    def backward(self, batch: Batch) -> None:
        self.engine.backward(lambda: self.model(**batch).loss)

    def update(self) -> None:
        if not self.engine.step(max_grad_norm=1.0):
            raise RuntimeError("autoprec lost a step")


class _Debugger(DebugUnderflowOverflow):
    """Pays for its checks on every module, and goes on where the original would stop the run."""

    def analyse_variable(self, var: Any, ctx: str) -> None:
        # The original fails on a boolean mask.
        if isinstance(var, torch.Tensor) and var.dtype is torch.bool:
            return
        with contextlib.redirect_stdout(None):
            super().analyse_variable(var, ctx)
        self.detected_overflow = False


def make(name: str, model: nn.Module, optimizer: torch.optim.Optimizer, workload: Workload, **settings: Any) -> Any:
    """Methods share the trainable parameters and the optimizer, so that all fit in memory together."""
    upcasts = name in ("fp32", "stock, k-bit preparation")
    if name == "stock, k-bit preparation" and workload.weights == "fp32":
        return None
    kept = [w for w in model.parameters() if w.requires_grad or not upcasts or not w.is_floating_point()]
    own = copy.deepcopy(model, {id(weight): weight for weight in kept})
    if name == "autoprec":
        return Auto(own, optimizer, {"dtype": workload.dtype, **settings})
    if upcasts and workload.weights != "fp32":
        trainable = [weight for weight in own.parameters() if weight.requires_grad]
        prepare_model_for_kbit_training(own, use_gradient_checkpointing=False)
        for weight in trainable:
            weight.requires_grad_(True)
    dtype = {"fp32": "fp32", "stock fp16": "fp16", "stock bf16": "bf16"}.get(name, workload.dtype)
    for module in own.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype, module.support_avx512bf16_for_cpu = DTYPES[dtype], False
    if name == "DebugUnderflowOverflow":
        _Debugger(own)
    return Stock(own, optimizer, dtype, next(own.parameters()).device.type)
