"""Stock's trainers in true fp16, which they do not run on a CPU by themselves."""

from __future__ import annotations

from typing import Any

import torch
import transformers as tf

from autoprec.precision.cpu_emulation.rehearsal import rehearsal


class StockFp16:
    """Goes in front of a Trainer class, and gives it on a CPU the fp16 path that it takes on CUDA."""

    initial_scale = 65536.0

    def create_accelerator_and_postprocess(self: Any) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.native_amp = True
        self.accelerator.scaler = torch.amp.GradScaler(self.args.device.type, init_scale=self.initial_scale)

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        with rehearsal(self.args.device.type, torch.float16):
            return super().train(*args, **kwargs)

    def evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with rehearsal(self.args.device.type, torch.float16):
            return super().evaluate(*args, **kwargs)


class StockTrainer(StockFp16, tf.Trainer):
    pass
