"""Which feature needs which private upstream names. One that a release drops or ignores turns off only its feature."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch

from autoprec._compat import torch_private
from autoprec._compat.torch_private import find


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
    # Without these, so does a run under DDP, Trainer or DeepSpeed.
    DDP = "torch.nn.parallel:DistributedDataParallel._remove_autograd_hooks"
    TRAINER = """
        transformers:Trainer._inner_training_loop transformers:Trainer._prepare_inputs
        transformers:Trainer._load_from_checkpoint
    """
    DEEPSPEED = """
        deepspeed:DeepSpeedEngine._backward_prologue deepspeed:DeepSpeedEngine.managed_gradient_accumulation
        deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload.pre_sub_module_forward_function
        deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload.post_sub_module_backward_function
        deepspeed.runtime.zero.parameter_offload:PartitionedParameterCoordinator._invalidate_trace
    """
    # Trainer's checkpoints lack the plan, and a resumed run warms up again.
    TRAINER_CHECKPOINTS = """
        transformers:Trainer._save_checkpoint transformers:Trainer._get_output_dir transformers:Trainer._load_scaler
    """
    # Modules run as they are written.
    FUSIONS = "torch:autograd.function._SingleLevelFunction"
    # A loss that the user's code computes is unverified, and its steps are not replayed. Nothing is paged.
    RECORDS = "torch:autograd.function.BackwardCFunction"
    # Gradients are unscaled and checked in two kernels, as those in bf16 always are.
    FUSED_CHECK = "torch:_amp_foreach_non_finite_check_and_unscale_ torch._C:_group_tensors_by_device_and_dtype"


@functools.cache
def lacking(feature: Feature) -> str | None:
    """Why `feature` is off, if it is."""
    names = feature.value.split()
    missing = next((name for name in names if find(name, Feature) is Feature), None)
    if (name := missing or next(filter(_is_ignored, names), None)) is None:
        return None
    library, fault = name.replace(":", ".").partition(".")[0], "has no" if missing else "ignores"
    return f"this {library} {fault} {name.replace(':', '.')}. Upgrade autoprec, or install an earlier {library}"


def _is_ignored(name: str) -> bool:
    """The first question may come from inside a compiled function, a transform or a dispatch mode."""
    if name not in _TRIALS:
        return False
    compiler = torch_private.set_compiler(None)
    try:
        with torch_private.without_functorch(), torch_private.without_dispatch_modes():
            return not _TRIALS[name]()
    except Exception:
        return True
    finally:
        torch_private.set_compiler(compiler)


def _calls_are_wrapped() -> bool:
    module = torch.nn.Module()
    vars(module)["_call_impl"] = lambda: True
    return module() is True


def _gradient_hooks_show() -> bool:
    weight = torch.empty(0, device="cpu", requires_grad=True)
    weight.register_hook(abs)
    return any(torch_private.gradient_hooks(weight))


def _functions_are_intercepted() -> bool:
    def intercept(node: object) -> None:
        if torch_private.custom_function_of(node) is function:
            torch_private.intercept_forward(node, lambda forward: True)

    function: Any = type("Trial", (torch.autograd.Function,), {"__module__": __name__, "forward": lambda _: False})
    # Bound before the patch, as a library may have done.
    apply = function.apply
    with torch_private.on_custom_functions(intercept):
        return apply() is True


# Hooks that torch may keep by name and no longer call or fill. A trial runs no backward pass and touches no device.
_TRIALS = {
    "torch:nn.Module._call_impl": _calls_are_wrapped,
    "torch:Tensor._backward_hooks": _gradient_hooks_show,
    "torch:autograd.function.BackwardCFunction": _functions_are_intercepted,
}
