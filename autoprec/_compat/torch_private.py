"""The private parts of torch that the core stands on. Each has a contract test.

`features` says what is off without a name. Those that it does not list have a way around them here. This file needs
none of them to be imported, which happens the moment that torch has been, and it leaves the compiler alone meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from autoprec._compat.patching import intercept_once, patched, patched_if_there


def find(name: str, otherwise: Any = None) -> Any:
    """What "module:attribute" names."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode", type("Missing", (), {}))
pytree = find("torch.utils._pytree")
# The function itself, whatever a script has put in its place in `nn.functional`.
SDPA = find("torch._C:_nn.scaled_dot_product_attention")
no_torch_function = find("torch._C:_disabled_torch_function_impl")
without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes")
without_autocast = find("torch._C:_DisableAutocast")
# Returns the callback that was in force. With None, nothing is compiled.
set_compiler = find("torch._C:_dynamo.eval_frame.set_eval_frame")
# Unlike torch.compiler.disable, this imports the compiler only at the first call.
never_compiled = find("torch:_disable_dynamo")
_compile_context = find("torch._guards:CompileContext.try_get", lambda: None)
# Has TorchScript take a Python function for an operator. The function must then stay alive.
script_as = find("torch.jit._builtins:_register_builtin", lambda function, operator: None)
# The class of each custom autograd function's `ctx`, which is also its node in the graph.
FunctionNode = find("torch.autograd.function:BackwardCFunction", type("Missing", (), {}))
_node_listeners: list[Callable[[Any], None]] = []


def without_dispatch() -> Any:
    """A block in which `__torch_dispatch__` is off, for subclasses of tensor too."""
    return torch._C._DisableTorchDispatch()


def has_kernel(operator: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, key)


def operator_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def by_device_and_dtype(tensors: Sequence[torch.Tensor]) -> dict[tuple[torch.device, torch.dtype], Any]:
    if tensors and hasattr(torch._C, "_group_tensors_by_device_and_dtype"):
        groups = torch._C._group_tensors_by_device_and_dtype([list(tensors)], False)
        return {key: group for key, ((group,), _) in groups.items()}
    kinds = [(tensor.device, tensor.dtype) for tensor in tensors]
    return {
        kind: [one for one, own in zip(tensors, kinds, strict=True) if own == kind] for kind in dict.fromkeys(kinds)
    }


def unscale_and_check(gradients: list[torch.Tensor], flag: torch.Tensor, inverse: torch.Tensor) -> None:
    """Multiply by `inverse`, and set `flag` to 1 if a value is not finite: GradScaler's kernel."""
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, flag, inverse)


def plain_flex_attention(*args: Any) -> Any:
    from torch._higher_order_ops.flex_attention import math_attention

    return math_attention(*args)


def running_node() -> Any:
    """The autograd node whose backward pass this thread is in, or None."""
    return torch._C._current_autograd_node()


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def in_checkpoint() -> bool:
    """Whether saved tensors go through hooks, as in a function that will run again in the backward pass."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def node_being_recomputed() -> int | None:
    """While a non-reentrant checkpoint runs its function again: how many nodes were made before the one that asks."""
    if (node := running_node()) is None or not in_checkpoint() or "Checkpoint" in node.name():
        return None
    return int(node._sequence_nr())


def can_hook_saved_tensors() -> bool:
    """Whether no such hooks are in force, and none are forbidden, as they are under `grad` and `jacrev`."""
    autograd = torch._C._autograd
    return not autograd._top_saved_tensors_default_hooks(False) and autograd._saved_tensors_hooks_is_enabled()


def in_functorch() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def without_functorch() -> Any:
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether `tensor` belongs to a transform, such as `vmap`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def unwrapped_once(tensor: torch.Tensor) -> torch.Tensor:
    return torch._C._functorch.get_unwrapped(tensor)


def is_batch_of_gradients(tensor: torch.Tensor) -> bool:
    """As `is_grads_batched` makes them."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_transformed() -> bool:
    """Whether `vmap`, `jacrev`, forward-mode differentiation or the like is at work. They need plain operations."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_transformed_or_traced() -> bool:
    """`is_transformed`, or under `torch.jit.trace`."""
    return is_transformed() or torch._C._is_tracing()


def nodes_made() -> int:
    """How many autograd nodes this thread has made."""
    return int(torch.autograd._get_sequence_nr())


def version(tensor: torch.Tensor) -> int:
    """How often `tensor` has been written. Tensors from inference mode keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def graph_nodes(tensors: Sequence[torch.Tensor], stop: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """The autograd nodes behind `tensors`, nearest first. The walk does not go past a node at which `stop` holds."""
    nodes: list[Any] = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None))
    seen = {None, *nodes}
    for node in nodes:
        yield node
        for earlier, _ in () if stop and stop(node) else node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


def result_dtypes(node: Any) -> list[torch.dtype]:
    """The dtypes of what the operation behind an autograd node gave."""
    return [metadata.dtype for metadata in node._input_metadata]


def custom_function_of(node: Any) -> type | None:
    return getattr(node, "_forward_cls", None)


def function_modes() -> list[Any]:
    """This thread's, from the bottom of the stack up."""
    return [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    # The mode of `set_default_device` insists on the bottom.
    default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    for mode in sorted(modes, key=lambda mode: mode is not default_device):
        torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def on_custom_functions(listener: Callable[[Any], None]) -> Iterator[None]:
    """`listener` gets the node of each custom autograd function, before its forward pass and in its caller's grad mode.

    `apply` cannot serve: from torch 2.14 on, one that was bound to a name earlier goes straight into C++.
    """
    _node_listeners.append(listener)
    try:
        with patched(FunctionNode, "__init__", _announce):
            yield
    finally:
        _node_listeners.remove(listener)


def _announce(node: Any) -> None:
    # Several runs may have added the same one.
    for listener in dict.fromkeys(_node_listeners):
        listener(node)


def intercept_forward(node: Any, handler: Callable[..., Any]) -> None:
    """For such a listener. The function's `forward(ctx, *args)` becomes `handler(forward, *args)`."""
    function = node._forward_cls

    def run(forward: Callable[..., Any], *args: Any) -> Any:
        if args and args[0] is node:
            return handler(functools.partial(forward, node), *args[1:])

        def with_setup(*inputs: Any) -> Any:
            outputs = forward(*inputs)
            function.setup_context(node, inputs, outputs)
            return outputs

        # `setup_context` belongs inside the handler, so torch's own call of it has nothing left to do.
        outputs = handler(with_setup, *args)
        intercept_once(function, "setup_context", lambda *_: None)
        return outputs

    intercept_once(function, "forward", run)


def with_fast_path(function: Any) -> Any:
    """For an autograd function of which a pass has hundreds. It gets a twin for `applied`, whose `backward` torch calls
    with no Python on the way, and of which `on_custom_functions` does not hear."""
    function.twin = type(function.__name__, (function,), {"__module__": function.__module__})
    if (node := getattr(function.twin, "_backward_cls", None)) is not None:
        node.__init__, node.apply = object.__init__, function.backward
    return function


def applied(function: Any, *args: Any) -> Any:
    """`apply` for a function `with_fast_path`, where no transform is at work. A function mode gets the usual one."""
    if torch._C._len_torch_function_stack():
        return function.apply(*args)
    return super(torch.autograd.function._SingleLevelFunction, function.twin).apply(*args)


def gradient_hooks(weight: torch.Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that see the gradient of `weight`, and those that run once it has been added to `grad`."""
    return weight._backward_hooks or {}, getattr(weight, "_post_accumulate_grad_hooks", None) or {}


def has_backward_hooks(modules: Iterable[Any]) -> bool:
    everywhere = torch.nn.modules.module._global_backward_hooks or torch.nn.modules.module._global_backward_pre_hooks
    return bool(everywhere) or any(module._backward_hooks or module._backward_pre_hooks for module in modules)


def has_hooks(modules: Iterable[Any], but_from: tuple[str, ...] = ("autoprec.",)) -> bool:
    """Whether a call of any of these would run a hook, forward or backward, that is not from such a package."""
    every = torch.nn.modules.module
    tables = [every._global_forward_hooks, every._global_forward_pre_hooks]
    tables += every._global_backward_hooks, every._global_backward_pre_hooks
    for one in modules:
        if one._forward_hooks or one._forward_pre_hooks or one._backward_hooks or one._backward_pre_hooks:
            tables += one._forward_hooks, one._forward_pre_hooks, one._backward_hooks, one._backward_pre_hooks
    return any(tables) and not all(
        str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(but_from)
        for table in tables
        for hook in table.values()
    )


def mark_dynamic(tensor: torch.Tensor, dimensions: Iterable[int]) -> None:
    """Without this, the compiler would first make a graph for these very sizes."""
    mark = getattr(sys.modules.get("torch._dynamo"), "maybe_mark_dynamic", lambda *args: None)
    for dimension in dimensions:
        mark(tensor, dimension)


def is_joining(module: Any) -> bool:
    """Whether `module` is a DDP wrapper inside its `join()`."""
    return bool(getattr(getattr(module, "_join_config", None), "enable", False))


def rebuild_reducer(ddp: Any) -> None:
    """Have a DDP wrapper hook its weights again, and make buckets for the dtypes that they have now."""
    if not torch.distributed.is_initialized():
        return
    ddp._remove_autograd_hooks()
    # Its buckets are as large as the gradients, so they go first.
    del ddp.reducer, ddp.logger
    ddp.__setstate__({**vars(ddp), "_has_rebuilt_buckets": False, "_static_graph_delay_allreduce_enqueued": False})
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def is_forced_eager() -> bool:
    return bool(find("torch._dynamo.eval_frame:_stance.stance") == "force_eager")


def is_in_compiler() -> bool:
    """On torch 2.10, `is_compiling` is true only in the traced code, and not in the compiler's own."""
    return torch.compiler.is_compiling() or _compile_context() is not None


def compiler_setting(name: str, value: Any) -> contextlib.AbstractContextManager[None]:
    return patched_if_there(find("torch._functorch.config"), name, value)


def without_fused_encoders() -> contextlib.AbstractContextManager[None]:
    """nn.TransformerEncoder's inference path skips its modules. CUDA's autocast turns it off too."""
    return patched_if_there(torch.backends.mha, "_is_fastpath_enabled", False)


def metrics_hashed_by_identity() -> contextlib.AbstractContextManager[None]:
    """The hash of a torchmetrics module changes with its state, so a table of modules would lose it in mid-pass."""
    metrics = sys.modules.get("torchmetrics.metric")
    return patched(metrics.Metric, "__hash__", object.__hash__) if metrics else contextlib.nullcontext()
