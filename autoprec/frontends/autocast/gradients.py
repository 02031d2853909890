"""The backward passes and the `GradScaler` of a script's own loop, routed to its session.

To the script, gradients look as they do in stock: they carry the loss scale between `scaler.scale(loss).backward()`
and `unscale_` or `step`, and are true ones after any other backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from autoprec._compat.torch_private import gradient_hooks, graph_nodes
from autoprec.frontends.autocast.loop import OUTPUT, Loop
from autoprec.frontends.autocast.script import Script, weights_of

# In the metadata of an autograd node: the factor by which `scaler.scale` multiplied there.
_FACTOR = "autoprec_factor"

Stock = Callable[..., Any]


def holders(script: Script, weights: Iterable[torch.Tensor]) -> list[Optimizer]:
    """The optimizers that hold any of `weights` and belong to no other front end, newest first."""
    taken = [optimizer for session in script.other_sessions() for optimizer in session.status.optimizers]
    ids = set(map(id, weights))
    found = [one for one in list(script.optimizers) if one not in taken and not ids.isdisjoint(weights_of(one))]
    return sorted(found, key=lambda optimizer: -script.optimizers[optimizer].number)


def backward(script: Script, loss: torch.Tensor, options: dict[str, Any]) -> bool:
    """The route of the script's backward passes."""
    loop = script.loop
    if loop is None or loop.is_busy or not _belongs(script, loop, loss):
        return False
    factors = [node.metadata[_FACTOR] for node in graph_nodes([loss], _is_marked) if _FACTOR in node.metadata]
    loss = loss / factors[0] if factors else loss
    with loop.busy():
        loop.session.backward(loss, scaled=bool(factors), **options)
    return True


@torch.compiler.disable
def _scale(script: Script, stock: Stock, scaler: GradScaler, outputs: Any) -> Any:
    loop = script.loop
    if loop is None or not scaler.is_enabled():
        return stock(scaler, outputs)
    if not isinstance(outputs, torch.Tensor):
        scaled = map(scaler.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled
    if not (_belongs(script, loop, outputs) or scaler in loop.scalers):
        return stock(scaler, outputs)
    session, own = loop.session, loop.session.scaler
    if scaler not in loop.scalers and not (session.status.progress.calibrated or session.plan.loss_scale):
        own.load_state_dict(scaler.state_dict())
    loop.scalers.add(scaler)
    own.set_growth_factor(scaler.get_growth_factor())
    own.set_backoff_factor(scaler.get_backoff_factor())
    own.set_growth_interval(scaler.get_growth_interval())
    product = own.scale(outputs)
    if product.grad_fn is not None:
        product.grad_fn.metadata[_FACTOR] = own.get_scale()
    return product


def _unscale(script: Script, stock: Stock, scaler: GradScaler, optimizer: Optimizer) -> Any:
    if (loop := _loop_of(script, scaler, optimizer)) is None:
        return stock(scaler, optimizer)
    with loop.busy():
        return loop.session.scaler.unscale_(optimizer)


def _step(script: Script, stock: Stock, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    loop = _loop_of(script, scaler, optimizer)
    return loop.step(optimizer, *args, **kwargs) if loop else stock(scaler, optimizer, *args, **kwargs)


def _update(script: Script, stock: Stock, scaler: GradScaler, new_scale: Any = None) -> None:
    loop = _loop_of(script, scaler)
    if loop is None or scaler._per_optimizer_states:
        stock(scaler, new_scale)
    if loop is not None and new_scale is not None:
        loop.session.scaler.update(new_scale)


def _get_scale(script: Script, stock: Stock, scaler: GradScaler) -> float:
    loop = _loop_of(script, scaler)
    return loop.session.scaler.get_scale() if loop else float(stock(scaler))


# A disabled scaler stays torch's own: it calls `optimizer.step()`, as a loop without a scaler does.
SCALER_METHODS: dict[str, Stock] = {
    "scale": _scale,
    "unscale_": _unscale,
    "step": _step,
    "update": _update,
    "get_scale": _get_scale,
}


def _loop_of(script: Script, scaler: GradScaler, optimizer: Optimizer | None = None) -> Loop | None:
    loop = script.loop
    if loop is None or scaler not in loop.scalers:
        return None
    # Before it met the loop, the scaler may have scaled this optimizer's loss by itself.
    return None if optimizer is not None and optimizer not in loop.optimizers and scaler._scale is not None else loop


def _belongs(script: Script, loop: Loop, loss: torch.Tensor) -> bool:
    """Whether `loss` trains through the loop's models. If so, the loop takes every optimizer that it reaches."""
    session = loop.session
    if any(other.status.in_pass for other in script.other_sessions()):
        return False
    ends = [node for node in graph_nodes([loss], _is_marked) if not node.next_functions or _is_marked(node)]
    leaves = [loss] if loss.is_leaf else [end.variable for end in ends if hasattr(end, "variable")]
    # A cached contrastive loss is a leaf, whose hook calls the model again.
    if not any(map(_is_marked, ends)) and not any(session.status.has(one) or gradient_hooks(one)[0] for one in leaves):
        return False
    if any(not (info.has_served or info.is_judged) for info in script.optimizers.values()):
        leaves = [node.variable for node in graph_nodes([loss]) if hasattr(node, "variable")]
        loop.take_optimizers([one for one in holders(script, leaves) if not script.optimizers[one].unsupported])
    return bool(loop.optimizers)


def _is_marked(node: Any) -> bool:
    return OUTPUT in node.metadata or _FACTOR in node.metadata
