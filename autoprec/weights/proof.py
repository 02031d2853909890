"""The update's test of itself: steps on made-up weights on a device, held against plain fp32 arithmetic on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoprec.core.memory import is_out_of_memory
from autoprec.weights import formats, optimizers
from autoprec.weights.stored import ExtraBits, StoredWeight, update_in_pieces

_STEPS = 3
# A correct update is about 0.3% off, from its moments in bf16.
_MOST_ERROR = 0.03


@functools.cache
def fault_of_eager_update(device: torch.device, dtype: torch.dtype) -> str | None:
    return fault_of(update_in_pieces, device, dtype, 2**12)


def fault_of(
    update: Callable[[Sequence[StoredWeight]], None], device: torch.device, dtype: torch.dtype, size: int
) -> str | None:
    """What is wrong with `update` for weights of this `dtype` and `size`, if anything."""
    try:
        with torch.no_grad():
            errors = [_error(update, device, dtype, size, low) for low in (torch.int8, torch.int16, None)]
    except (RuntimeError, TypeError) as error:
        # These are how torch says that a device or a compiler lacks something.
        if is_out_of_memory(error):
            raise
        return first_line(error)
    is_right = all(error < _MOST_ERROR for error in errors)
    return None if is_right else "its results differ from those of plain fp32 arithmetic"


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _error(update: Any, device: torch.device, dtype: torch.dtype, size: int, low: torch.dtype | None) -> float:
    """The largest of the errors of the weights' movement and of each moment."""
    generator = torch.Generator().manual_seed(0)

    def drawn(scale: float) -> torch.Tensor:
        return (scale * torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")).to(dtype)

    high, drift = drawn(0.05), drawn(1.0)
    high[:2] = 0
    weight = high.to(device, copy=True)
    bits = ExtraBits(None if low is None else formats.scattered(weight, low, weight))

    def values() -> torch.Tensor:
        return weight.cpu().float() if bits.values is None else formats.join(weight.cpu(), bits.values.cpu())

    start, exact = values(), values()
    # With extra bits, a step is under most weights' last place, so that only those bits can keep it.
    rate = torch.finfo(dtype).eps / (2 if low is None else 200)
    optimizer, exact_state = torch.optim.AdamW([weight], rate, weight_decay=2.0, foreach=False), dict[str, Any]()
    for step in range(_STEPS + 1):
        gradient = drift + drawn(0.1)
        weight.grad, exact.grad = gradient.to(device), gradient.float()
        optimizers.step_on(optimizer, optimizer.param_groups[0], {exact: exact_state}, {})
        # The first step makes the state, which the compiled update cannot.
        (update if step else update_in_pieces)([StoredWeight(optimizer, optimizers.family_of(optimizer), (0, 0), bits)])
    pairs = [(optimizer.state[weight][key].cpu().float(), exact_state[key]) for key in ("exp_avg", "exp_avg_sq")]
    errors = [(found - true).norm() / true.norm() for found, true in (*pairs, (values() - start, exact - start))]
    return float(torch.stack(errors).max())
