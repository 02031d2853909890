"""The real DeepSpeed on a CPU. Import this before it."""

import contextlib
import gc
import logging
import os
import types
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

type(get_accelerator()).is_fp16_supported = lambda self: True
# It would be compiled at start-up.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
# It collects garbage several times for each engine.
mock.patch("deepspeed.runtime.utils.gc", types.SimpleNamespace(collect=lambda: 0)).start()


def settings(stage, dtype="fp16", autocast=False, accumulation=1, clipping=0.0, **zero):
    formats = {"torch_autocast": {"enabled": True, "dtype": {"fp16": "float16", "bf16": "bfloat16"}[dtype]}}
    sizes = {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    if stage == 3:
        sizes |= {"stage3_param_persistence_threshold": 20, "stage3_prefetch_bucket_size": 2048}
        sizes |= {"stage3_max_reuse_distance": 0, "stage3_gather_16bit_weights_on_model_save": True}
    return {
        "zero_optimization": {"stage": stage, **sizes, **zero},
        **(formats if autocast else {dtype: {"enabled": True}}),
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clipping,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def reset():
    """Or the next model would be built under the last run's `zero.Init`."""
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    gc.collect()


def whole_weights(model):
    """As the passes see them, in fp32."""
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: weight.detach().float().clone() for name, weight in model.named_parameters()}


def masters(model):
    return {name: safe_get_full_fp32_param(w).clone() for name, w in model.named_parameters() if w.requires_grad}


@contextlib.contextmanager
def watching(model, note, on_skip=lambda: None):
    """`note` gets the weights and the true gradients of each step that is applied."""

    def watched(stock):
        def step(self, *args, **kwargs):
            scaler = self.torch_autocast_gradscaler
            scale = self.loss_scale * (scaler.get_scale() if scaler else 1)
            trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
            found = {name: safe_get_full_grad(weight).float() / scale for name, weight in trained}
            before = whole_weights(model)
            stock(self, *args, **kwargs)
            on_skip() if self.overflow else note(before, found)

        return step

    with contextlib.ExitStack() as stack:
        for kind in (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3):
            stack.enter_context(mock.patch.object(kind, "step", watched(kind.step)))
        yield


def initialize(model, optimizer, config):
    assert isinstance(optimizer, torch.optim.Optimizer)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
