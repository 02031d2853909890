"""Adam's step on a stored bf16 weight as one compiled kernel, which keeps all that is fp32 in its registers."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoprec.core.memory import is_out_of_memory
from autoprec.weights import formats, proof
from autoprec.weights.options import Options
from autoprec.weights.stored import Part, StoredWeight, update_in_pieces

# Compiling takes some seconds, which a smaller model or a shorter run would not win back.
_LEAST_WEIGHTS, _LEAST_STEPS = 2**26, 32
# The compiler tunes a kernel for the size at which it first runs.
_PROVEN_SIZE = 2**20


class CompiledAdam:
    """For one optimizer. Unless compiling fails, what it takes follows from the state, so a resumed run repeats it."""

    def __init__(self) -> None:
        self._proven: set[torch.device] = set()
        self._has_failed = False

    def for_step(self, weights: Sequence[StoredWeight], options: Options) -> Callable[[StoredWeight, int], list[Part]]:
        """The `parts_left` of `update_in_pieces`. The kernel first proves itself on each device, of every replica."""
        chosen = [] if self._has_failed else list(filter(_suits, _worthwhile(weights, options.compile)))

        def give_up(fault: str) -> None:
            self._has_failed = True
            message = "the update goes on in eager operations, which are as exact and slower. It was not compiled"
            options.say(f"{message}: {fault}", logging.INFO)

        for device in dict.fromkeys(one.weight.device for one in chosen):
            if device not in self._proven and not self._has_failed:
                options.say("the update of the 16-bit weights is being compiled, which takes a while.", logging.INFO)
                if fault := next(filter(None, options.from_replicas(fault_on(device))), None):
                    give_up(fault)
                self._proven.add(device)
        taken = set(chosen)
        return lambda one, most: (
            one.parts(most) if self._has_failed or one not in taken else _update(one, most, give_up)
        )


def fault_on(device: torch.device) -> str | None:
    """Compile the kernel, and hold it against plain fp32 arithmetic. Says what went wrong, if anything."""

    def fail(fault: str) -> None:
        raise RuntimeError(fault)

    compiled_update = functools.partial(update_in_pieces, parts_left=lambda one, _: _update(one, _PROVEN_SIZE, fail))
    return proof.fault_of(compiled_update, device, torch.bfloat16, _PROVEN_SIZE)


def _update(weight: StoredWeight, most: int, on_fault: Callable[[str], None]) -> list[Part]:
    """`most` elements go at once, as the compiler may buffer some. Returns the parts that it could not be run on."""
    state, group, device = weight.optimizer.state[weight.weight], weight.group, weight.weight.device
    step = (state["step"] + 1).to(device, torch.float32, non_blocking=True)
    decays = (group["weight_decay"], 0.0) if group.get("decoupled_weight_decay") else (0.0, group["weight_decay"])
    numbers = _numbers(group["lr"], group["eps"], *decays, *group["betas"], device)
    tensors = (weight.weight.detach(), weight.weight.grad, state["exp_avg"], state["exp_avg_sq"])
    parts = weight.parts(most)
    for index, part in enumerate(parts):
        patterns = [weight.view(one)[part].view(torch.int16).detach() for one in tensors]
        try:
            _kernel()(*patterns, weight.low(part).detach(), step, numbers, weight.dither(part, 16))
        except Exception as error:
            # Running out of memory alone may strike between two of its writes.
            if is_out_of_memory(error):
                raise
            on_fault(proof.first_line(error))
            return parts[index:]
    state["step"] += 1
    weight.bits.steps = weight.steps + 1
    return []


def _worthwhile(weights: Sequence[StoredWeight], setting: bool | str) -> Sequence[StoredWeight]:
    if setting != "auto":
        return weights if setting else []
    on_gpu = [one for one in weights if one.weight.is_cuda]
    is_large = sum(one.weight.numel() for one in on_gpu) >= _LEAST_WEIGHTS
    return [one for one in on_gpu if is_large and one.steps >= _LEAST_STEPS]


def _suits(weight: StoredWeight) -> bool:
    """Whether the kernel computes what this weight's optimizer would."""
    group, tensor = weight.group, weight.weight
    if not weight.family.is_adam or group["amsgrad"] or group["maximize"] or hasattr(weight.optimizer, "grad_scale"):
        return False
    settings = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
    is_plain = all(isinstance(one, int | float) for one in settings) and min(group["betas"]) > 0
    is_bf16 = tensor.dtype is tensor.grad.dtype is torch.bfloat16
    has_state = "exp_avg" in weight.optimizer.state.get(tensor, ())
    # The compiler would make a kernel of its own for a single element.
    return is_plain and is_bf16 and has_state and weight.is_flat and weight.size_of(...) > 1


@functools.cache
def _kernel() -> Callable[..., None]:
    def adam(*operands: Any) -> None:
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile is turned off")
        _adam(*operands)

    # With more threads, the compiler would start a pool of processes.
    return torch.compile(adam, dynamic=True, fullgraph=True, options={"compile_threads": 1})


@functools.lru_cache(maxsize=8)
def _numbers(
    rate: float, epsilon: float, decay: float, penalty: float, beta1: float, beta2: float, device: torch.device
) -> torch.Tensor:
    """As a tensor, or the kernel would be compiled anew for each."""
    values = [rate, epsilon, rate * decay, penalty, 1 - beta1, math.log(beta1), 1 - beta2, math.log(beta2)]
    return torch.tensor(values, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


def _adam(
    high: torch.Tensor,
    gradient: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    low: torch.Tensor,
    step: torch.Tensor,
    numbers: torch.Tensor,
    dither: torch.Tensor,
) -> None:
    rate, epsilon, shrinking, penalty, gain1, log_beta1, gain2, log_beta2 = numbers.unbind()
    values = formats.join(high, low, dither >> 16 - formats.unstored_bits(high, low))
    moment, square = formats.widen(first), formats.widen(second, dither)

    slope = formats.widen(gradient) + penalty * values
    moment, square = moment + gain1 * (slope - moment), square * (1 - gain2) + gain2 * slope * slope
    size = (square / -torch.expm1(step * log_beta2)).sqrt() + epsilon
    values = values - (shrinking * values + rate / -torch.expm1(step * log_beta1) * moment / size)

    formats.round_into(moment, first)
    formats.truncate_into(square, second)
    formats.split(values, high, low)
