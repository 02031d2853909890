"""Which feature needs which private upstream names. One that a new release drops turns off only its own feature."""

from __future__ import annotations

import enum
import functools
import pkgutil
from typing import Any


class Feature(enum.Enum):
    """Each value has a module, and the names in it."""

    # Without these, a run goes on as it is written.
    CORE = """
        torch.utils._python_dispatch:TorchDispatchMode torch.utils._python_dispatch:_disable_current_modes
        torch.utils._pytree:tree_map torch:_disable_dynamo torch:_GLOBAL_DEVICE_CONTEXT torch:Tensor._version
        torch:Tensor._backward_hooks torch:nn.Module._call_impl torch:autograd._get_sequence_nr
        torch:autograd.forward_ad._current_level torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack
        torch:nn.modules.module._global_forward_hooks torch:nn.modules.module._global_forward_pre_hooks
        torch:nn.modules.module._global_backward_hooks torch:nn.modules.module._global_backward_pre_hooks
        torch._C:_nn.scaled_dot_product_attention torch._C:_DisableAutocast torch._C:_is_tracing
        torch._C:_dynamo.eval_frame.set_eval_frame
        torch._C:_dispatch_has_kernel_for_dispatch_key torch._C:_dispatch_get_all_op_names
        torch._C:_current_autograd_node torch._C:_current_graph_task_id torch._C:_are_functorch_transforms_active
        torch._C:_autograd._top_saved_tensors_default_hooks torch._C:_autograd._saved_tensors_hooks_is_enabled
        torch._C:_functorch.is_functorch_wrapped_tensor torch._C:_functorch.get_unwrapped
        torch._C:_functorch.is_legacy_batchedtensor torch._C:_functions.AccumulateGrad._input_metadata
        torch._C:_functions.AccumulateGrad._sequence_nr torch._C:_get_function_stack_at
        torch._C:_len_torch_function_stack torch._C:_pop_torch_function_stack torch._C:_push_on_torch_function_stack
    """
    # Without these, so does a run under DDP, or under Trainer.
    DDP = "torch.nn.parallel:DistributedDataParallel._remove_autograd_hooks"
    TRAINER = """
        transformers:Trainer._inner_training_loop transformers:Trainer._prepare_inputs
        transformers:Trainer._load_from_checkpoint
    """
    # Trainer's checkpoints lack the plan, and a resumed run warms up again.
    TRAINER_CHECKPOINTS = """
        transformers:Trainer._save_checkpoint transformers:Trainer._get_output_dir transformers:Trainer._load_scaler
    """
    # Modules run as they are written.
    FUSIONS = """
        torch:autograd.function._SingleLevelFunction torch._C:_dispatch_key_parse torch._C:_ExcludeDispatchKeyGuard
    """
    # A loss that the user's code computes is unverified, and its steps are not replayed.
    RECORDS = "torch:autograd.function.BackwardCFunction"
    # Gradients are unscaled and checked in two kernels, as those in bf16 always are.
    FUSED_CHECK = "torch:_amp_foreach_non_finite_check_and_unscale_ torch._C:_group_tensors_by_device_and_dtype"


def find(name: str, otherwise: Any = None) -> Any:
    """What "module:attribute" names."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


@functools.cache
def lacking(feature: Feature) -> str | None:
    """Why `feature` is off, if it is."""
    for name in feature.value.split():
        if find(name, Feature) is Feature:
            library = name.replace(":", ".").partition(".")[0]
            return f"this {library} has no {name.replace(':', '.')}. Upgrade autoprec, or install an earlier {library}"
    return None
