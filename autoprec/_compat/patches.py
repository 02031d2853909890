"""Every change that autoprec makes to somebody else's object, by how long it lasts.

Under AUTOPREC_STRICT=1, as in all tests, a patch of a class or a Python module, or a wrapper on a model, must be here.
Only the attribute's name is checked. Hooks that are registered through a library's public means are not.
"""

from __future__ import annotations

import fnmatch
import functools
import os
from typing import NamedTuple

_IS_STRICT = os.environ.get("AUTOPREC_STRICT") == "1"


class Patch(NamedTuple):
    owner: str
    names: str
    purpose: str


PATCHES = {
    "from enable() to disable()": (
        Patch("Trainer, Accelerator", "__new__", "make autoprec's subclass. It stays, and does nothing once disabled"),
        Patch("Lightning's connector", "_check_and_init_precision", "pick autoprec's plugin"),
        Patch("deepspeed", "initialize", "find a script's own engine"),
        Patch("PEFT's BaseTuner", "merge_and_unload merge_adapter unmerge_adapter", "keep what an adapter has learned"),
        Patch("Optimizer, nn.Module", "__init__ load_state_dict", "learn of optimizers, and of their checkpoints"),
        Patch("torch.autocast", "__init__ __enter__ __exit__", "find a script's own loop"),
        Patch("nn.Module", "_apply train", "notice the first model. They come off at once"),
    ),
    "from an autocast loop's first call to disable()": (
        Patch("Tensor, torch.autograd", "backward", "route a backward pass to the run. Lightning's does so too"),
        Patch("GradScaler", "scale unscale_ step update get_scale", "use the run's loss scale"),
        Patch("nn.Module", "__getstate__ __prepare_scriptable__", "copy, pickle and script a model as a plain one"),
        Patch("an optimizer", "step", "skip a step whose gradients are not finite"),
    ),
    "until the run is removed": (
        Patch("a module", "forward", "run it under the plan, or fused"),
        Patch("a model", "_call_impl _compiled_call_impl generate", "check its outputs"),
        Patch("an auxiliary model", "", "the same, for each method that the step calls"),
        Patch("a model", "save_pretrained", "save the plan beside the weights"),
        Patch("a PEFT model", "merge_and_unload merge_adapter unmerge_adapter", "as on BaseTuner"),
        Patch(
            "DeepSpeed's engine", "backward step", "measure a batch first, hand over the loss scale, follow the step"
        ),
        Patch("a script's own engine", "save_checkpoint load_checkpoint", "keep the run's state with it"),
        Patch("its optimizer", "check_grad_overflow *scale*", "skip an overflow, and use the run's loss scale"),
        Patch("ZeRO-3", "*_sub_module_*_function __getitem__", "keep gathers out of a profile, show a weight in fp32"),
        Patch("Lightning's connector", "_check_and_init_precision", "give way to a strategy's own plugin"),
        Patch("a protected model", "_apply", "follow its dtype and its device"),
        Patch("nn.Module", "load_state_dict", "keep the low bits of fp32 values that are loaded into 16-bit weights"),
        Patch("torch, Tensor", "multinomial bernoulli poisson", "raise on a NaN, where CUDA would kill the process"),
        Patch("Tensor", "register_hook retain_grad", "notice backward code, which must not see a loss scale"),
        Patch("a custom function's ctx", "__init__", "the same, and put the function in the record of a loss"),
        Patch("torch's compiler", "backward_pass_autocast donated_buffer", "keep fp32 regions, and allow a replay"),
        Patch("torchmetrics' Metric", "__hash__", "keep it in a table of modules while its state changes"),
    ),
    "during a call or a step": (
        Patch("a layer", "_gradient_checkpointing_func", "compile inside its checkpoint"),
        Patch("a Trainer", "training_step compute_loss", "route its batches through the run"),
        Patch("TrainingArguments", "logging_nan_inf_filter *_full_eval push_to_hub", "log a NaN, and cast no weight"),
        Patch("accelerate's state", "_mixed_precision *_policy", "leave shards in bf16, or a model's weights uncast"),
        Patch("transformers' attention functions", "", "pad the tokens again that a layer has been given packed"),
        Patch("torch's compiler", "force_non_lazy_backward_lowering", "have a layer's compiling fail early"),
        Patch("a LightningModule", "*_step", "mark the user's code"),
        Patch("a causal language model", "_loss_function", "fuse its cross-entropy"),
        Patch("a model's file in transformers", "*rotary*", "fuse its rotary embedding"),
        Patch("nn.functional", "scaled_dot_product_attention", "reach a fused kernel"),
        Patch("torch's attention", "_is_fastpath_enabled", "have an encoder layer call its modules"),
        Patch("torch.backends", "allow_fp16_accumulation fp32_precision", "multiply as exactly as the plan says"),
        Patch("torch's dispatcher", "", "give a CPU CUDA's rules for fp16"),
        Patch("a PEFT layer, a model", "merge unmerge _upload_*", "merge, or upload a saved model with its plan"),
    ),
    "in measured steps only": (
        Patch("nn.Module", "__call__", "find the step's other models, and the modules that a pass changes"),
        Patch("a custom function", "forward setup_context", "record it"),
        Patch("nn.functional, torch, Tensor", "dropout* rand* uniform_ normal_", "draw the same noise in any dtype"),
        Patch("torch's attention", "flex_attention_hop", "run its arithmetic in sight"),
        Patch("Tensor, a custom function's ctx", "data_ptr apply*", "bring back what has been paged to the host"),
        Patch("a DDP wrapper", "require_forward_param_sync", "keep a replay from broadcasting buffers"),
        Patch("DeepSpeed's engine", "_backward_prologue gradient_accumulation_steps", "keep a trial from it"),
        Patch("a module", "p *dropout*", "verify a shortcut without dropout"),
        Patch("a static cache's layer", "update", "take keys of another dtype"),
    ),
}


@functools.cache
def check_listed(name: str) -> None:
    patterns = (pattern for patches in PATCHES.values() for patch in patches for pattern in patch.names.split())
    assert not _IS_STRICT or any(fnmatch.fnmatchcase(name, one) for one in patterns), f"{name} is not in PATCHES"
