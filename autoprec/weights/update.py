"""`Update`: the hooks through which an optimizer gives its 16-bit weights fp32's update.

`attach(optimizer)` is all that it takes. The weights and `optimizer.state` stay what they are in stock. The extra bits
are held here, and go into the optimizer's `state_dict`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from autoprec.backends.shards import can_replace
from autoprec.core.clock import now
from autoprec.weights import proof
from autoprec.weights.bits import BitStore, have_room
from autoprec.weights.compiled import CompiledAdam
from autoprec.weights.measuring import Shadows, follow_fp32, rate_is_up, stock_seconds
from autoprec.weights.optimizers import family_of, halves_in, is_cast, takes_stand_ins, updates_shards
from autoprec.weights.options import Options
from autoprec.weights.stored import StoredWeight, update_in_pieces
from autoprec.weights.whole_step import WholeStep

# What an unknown optimizer takes for each weight beyond stock: in its step, the weight and its gradient in fp32, and
# all along an extra byte and the other half of two moments.
_WHOLE_STEP_BYTES = 13

attached: weakref.WeakKeyDictionary[Optimizer, Update] = weakref.WeakKeyDictionary()
# Those that are detached too, whose extra bits wait on the host for the optimizer's next run.
_known: weakref.WeakKeyDictionary[Optimizer, Update] = weakref.WeakKeyDictionary()


class Update:
    """`step` is still called once, and its other hooks see every gradient before it and every weight after it."""

    def __init__(self, options: Options) -> None:
        self.options, self.bits = options, BitStore()
        self._shadows, self._compiled = Shadows(), CompiledAdam()
        # Does what is left once the optimizer's own `step` has returned.
        self._finish: Callable[[Optimizer], None] | None = None
        self._handles: list[Any] = []

    def attach(self, optimizer: Optimizer) -> None:
        """Call it again before a step, to stay the innermost of the hooks that have been registered since."""
        if not self._handles:
            attached[optimizer] = self
            self._handles = [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_step_post_hook(self._after_step),
                *self.bits.hook_into(optimizer),
            ]
        for handle, last in zip(self._handles, (True, False), strict=False):
            handle.hooks_dict_ref().move_to_end(handle.id, last)

    def detach(self, optimizer: Optimizer) -> None:
        """The optimizer goes on as a stock one, unless it has updated fp16 weights."""
        self.bits.move_to_host()
        states = {weight: optimizer.state[weight] for weight in halves_in(optimizer) if weight in optimizer.state}
        # In fp16, Adam's second moment would be 0, and the next step would ruin the weights.
        if any(weight.dtype is torch.float16 for weight in states):
            return
        del attached[optimizer]
        while self._handles:
            self._handles.pop().remove()
        for weight, state in states.items():
            # bitsandbytes' state is not in the weight's dtype in stock either.
            if "state1" not in state:
                state.update({key: x.to(weight.dtype) for key, x in state.items() if is_cast(key, x) and x.ndim})

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        # A graph would repeat one step's dither for ever, and outlive that tensor.
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return None
        if not family_of(optimizer).separable:
            with torch.no_grad():
                step = self._begin_whole_step(optimizer)
            args = [step.around(one) if callable(one) else one for one in args[1:]]
            return (step.twin, *args), {key: step.around(one) if callable(one) else one for key, one in kwargs.items()}
        given = args[1] if len(args) > 1 else kwargs.get("closure")

        # These optimizers all call their closure once, and then update the weights that have a gradient.
        @torch.compiler.disable
        def closure() -> Any:
            loss = given() if given else None
            with torch.no_grad():
                self._update_in_pieces(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": closure}

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        finish, self._finish = self._finish, None
        if finish is not None:
            with torch.no_grad():
                finish(optimizer)

    def _update_in_pieces(self, optimizer: Optimizer) -> None:
        weights, report = self._stored(optimizer, lambda weight: weight.grad is not None), self.options.on_figures
        measure = self._shadows.follow(weights, not self.options.has_figures) if report else lambda: None
        start = now(weights[0].weight.device) if self.options.on_times and weights else None
        update_in_pieces(weights, self._compiled.for_step(weights, self.options))
        if self.options.on_times and start is not None:
            self.options.on_times(now(weights[0].weight.device) - start, stock_seconds(weights))
        if report and (figures := measure()):
            report(figures)
        gradients = [(one.weight, one.weight.grad) for one in weights]
        for weight, _ in gradients:
            weight.grad = None

        def give_gradients_back(optimizer: Optimizer) -> None:
            for weight, gradient in gradients:
                weight.grad = gradient

        self._finish = give_gradients_back

    def _begin_whole_step(self, optimizer: Optimizer) -> WholeStep:
        step = WholeStep(optimizer, self._stored(optimizer, lambda weight: weight.requires_grad))
        is_due = not self.options.has_figures and all(map(rate_is_up, optimizer.param_groups[:1]))
        report = self.options.on_figures if is_due else None
        measure = follow_fp32([(one.values, one.owner.weight.dtype) for one in step.pieces] if report else [])

        def finish(optimizer: Optimizer) -> None:
            if report:
                report(measure())
            step.finish(optimizer)

        self._finish = finish
        return step

    def _stored(self, optimizer: Optimizer, is_updated: Callable[[torch.Tensor], bool]) -> list[StoredWeight]:
        places, family, options = halves_in(optimizer), family_of(optimizer), self.options
        found = self.bits.for_update(optimizer, list(filter(is_updated, places)), options)
        return [StoredWeight(optimizer, family, places[weight], bits) for weight, bits in found.items()]


def attach(optimizer: Optimizer, options: Options | None = None) -> Update:
    """Give the 16-bit weights of `optimizer` fp32's update from now on. Ask for its `why_unsupported` first."""
    update = _known[optimizer] = _known.get(optimizer) or Update(Options())
    update.options = options or update.options
    update.attach(optimizer)
    return update


def why_unsupported(optimizer: Any) -> str | None:
    """Why `optimizer` cannot be attached to, if it cannot. This has the update prove itself on the weights' devices."""
    halves, name = halves_in(optimizer), type(optimizer).__name__
    if not (takes_stand_ins(optimizer) and (all(map(can_replace, halves)) or updates_shards(optimizer))):
        return f"{name}, as it is set up, cannot be given fp32 copies of its weights for a step"
    is_new = optimizer not in attached
    if is_new and not family_of(optimizer).separable and not have_room(dict.fromkeys(halves, _WHOLE_STEP_BYTES)):
        return f"{name} needs all its weights in fp32 at once, and there is no room for copies"
    for device, dtype in dict.fromkeys((weight.device, weight.dtype) for weight in halves if not weight.is_meta):
        if fault := proof.fault_of_eager_update(device, dtype):
            return f"the update of 16-bit weights has failed its test on {device}: {fault}"
    return None
