"""Compiling a model's repeated layers with their regions. Layers that are alike share one graph, for any batch."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from autoprec._compat.patching import patched
from autoprec._compat.torch_private import (
    compiler_setting,
    has_hooks,
    in_backward,
    is_transformed_or_traced,
    mark_dynamic,
    node_being_recomputed,
)
from autoprec.core import registry
from autoprec.core.guard import this_thread
from autoprec.core.journal import logger
from autoprec.core.memory import is_out_of_memory
from autoprec.core.plan.fusions import COMPILED
from autoprec.core.tensors import is_cache, tensors_in
from autoprec.core.trees import parts_of
from autoprec.core.wrapper import Wrapper, class_forward

# A run repays the minute that compiling takes, at a gain of 15%, if its passes go on for so many seconds.
REPAYING_SECONDS = 400.0
_FEWEST_LAYERS = 2


def repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of each outermost list of modules that are of one class, and have layers of their own."""
    members = list(module) if isinstance(module, nn.ModuleList | nn.Sequential) else []
    if len(members) >= _FEWEST_LAYERS and len(set(map(type, members))) == 1 and members[0]._modules:
        yield from members
    else:
        for child in module.children():
            yield from repeated_layers(child)


def call_layer(layer: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only a training pass is compiled. A cache would need a graph for each layer, and a hook would be traced once."""
    if not layer.training or any(map(is_cache, (*args, *kwargs.values()))) or has_hooks(parts_of(layer)):
        return run(*args, **kwargs)
    graphs = _graphs_for(class_forward(layer))
    # Newer releases of transformers checkpoint inside `forward`, and older ones around it.
    checkpoint = vars(layer).get("_gradient_checkpointing_func") if type(layer).__call__ is nn.Module.__call__ else None
    if checkpoint is None or not layer.gradient_checkpointing or not torch.is_grad_enabled():
        return graphs.call(run, *args, **kwargs)

    def around_compiled(function: Any, *inputs: Any) -> Any:
        keywords = getattr(function, "keywords", {})
        plain = functools.partial(function.func, *function.args) if keywords else function
        return checkpoint(functools.partial(graphs.call, plain, **keywords), *inputs)

    with patched(layer, "_gradient_checkpointing_func", around_compiled):
        return run(*args, **kwargs)


def call_loss(function: Callable[..., torch.Tensor], /, *args: Any) -> Any:
    """For a function of tensors that is compiled along with the layers."""
    return _graphs_for(function, is_layer=False).call(function, *args)


def _call(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return run(*args, **kwargs)


def _guards_to_keep(guards: Sequence[Any]) -> list[bool]:
    """Each layer has regions of its own. What they do is guarded apart, so which objects they are does not matter."""
    return [
        not (one.guard_type == "CLOSURE_MATCH" and one.has_value and isinstance(one.value, Wrapper)) for one in guards
    ]


@dataclasses.dataclass
class _Graphs:
    """Those of one class of layer, or of a loss. In a trial, a compiler's failure is its caller's to see."""

    is_layer: bool
    has_graphs: bool = False
    has_failed: bool = False
    has_said: bool = False

    def __post_init__(self) -> None:
        # The compiler keeps a limited number of graphs for each code object.
        own = types.FunctionType(_call.__code__.replace(), globals())
        self._compiled = torch.compile(own, backend=self._compile, options={"guard_filter_fn": _guards_to_keep})

    def call(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A reentrant checkpoint's first pass has no gradients, and its second must draw the same dropout masks.
        is_reentered = in_backward() and node_being_recomputed() is None
        if not torch.is_grad_enabled() or is_reentered or is_transformed_or_traced():
            return run(*args, **kwargs)
        for tensor in tensors_in((args, kwargs), deep=True):
            # Rows and tokens come first, except in a mask, which has the tokens last.
            mark_dynamic(tensor, (0, 2, 3) if tensor.ndim == 4 else range(min(tensor.ndim, 2)))
        if registry.is_measuring():
            output = self._compiled(run, args, kwargs)
            if this_thread.taken is not None and self.has_graphs and self.is_layer:
                this_thread.taken.add(COMPILED)
            return output
        if not self.has_failed:
            try:
                return self._compiled(run, args, kwargs)
            except Exception as error:
                if is_out_of_memory(error) or not type(error).__module__.startswith("torch._"):
                    raise
                self.has_failed = True
                logger.warning(f"autoprec: inputs of a new form run without compiling: {reason_for(error)}")
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._compiled(run, args, kwargs)

    def _compile(self, graph: Any, inputs: Any, **options: Any) -> Any:
        if not (self.has_said or registry.is_measuring()):
            self.has_said = True
            logger.info("autoprec: compiling the layers for inputs of a new form, which holds up this one step.")
        # Otherwise a failure would show only in the middle of the backward pass.
        with compiler_setting("force_non_lazy_backward_lowering", True):
            compiled = importlib.import_module("torch._inductor.compile_fx").compile_fx(graph, inputs)
        self.has_graphs = True
        return compiled


@functools.cache
def _graphs_for(function: Any, is_layer: bool = True) -> _Graphs:
    return _Graphs(is_layer)


def reason_for(error: Exception) -> str:
    first_line = next((line for line in str(error).splitlines() if line.strip() and not line.endswith(":")), "")
    return f"{type(error).__name__}: {first_line[:160]}"
