"""Adam's step on a stored bf16 weight as one compiled kernel, which keeps all that is fp32 in its registers.

It reads and writes the formats of `extra_bits` and `packed_moment`. It takes bit patterns, so a card needs no bf16.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from autoprec.runtime import extra_bits
from autoprec.runtime.memory import is_out_of_memory
from autoprec.runtime.packed_moment import BLOCK, Packed
from autoprec.runtime.packed_state import FIRST, SECOND
from autoprec.runtime.stored_weight import BITS_KEY, Span, StoredWeight
from autoprec.runtime.tensors import map_tensors

# Between the kernel's results and plain operations', which may round differently, in units of their last place.
_ALIKE = 2


def suits(weight: StoredWeight) -> bool:
    """Whether the kernel computes what this weight's optimizer would."""
    group, tensor = weight.group, weight.weight
    if not weight.family.is_adam or group["amsgrad"] or group["maximize"] or hasattr(weight.optimizer, "grad_scale"):
        return False
    settings = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
    is_plain = all(isinstance(one, int | float) for one in settings) and min(group["betas"]) > 0
    if not (is_plain and SECOND in weight.state and tensor.numel() % BLOCK == 0 and not hasattr(tensor, "to_local")):
        return False
    tensors = [tensor, tensor.grad, weight.state[SECOND], weight.state[FIRST]]
    return all(isinstance(one, Packed) or _is_plain(one, tensor.device) for one in tensors)


def update(weight: StoredWeight, most: int, on_fault: Callable[[str], None]) -> list[Span]:
    """`most` elements go at once, as the compiler may buffer some. Returns the spans that it could not be run on."""
    state, device, spans = weight.state, weight.weight.device, list(weight.spans(most))
    step = (state["step"] + 1).to(device, torch.float32, non_blocking=True)
    floor = state[FIRST].floor if isinstance(state[FIRST], Packed) else 0
    numbers = _numbers(weight.group, weight.steps, floor).to(device, non_blocking=True)
    for index, span in enumerate(spans):
        if fault := _run(*_operands(weight, span), step, numbers):
            on_fault(fault)
            return spans[index:]
    state["step"] += 1
    weight.count_step()
    return []


def fault_on(device: torch.device, width: int, packed: bool) -> str | None:
    """Compile the kernel for these formats, and hold it against plain operations. Says what went wrong, if anything."""
    generator = torch.Generator().manual_seed(0)

    def patterns(size: float, columns: int = BLOCK) -> torch.Tensor:
        return (size * torch.randn(128, columns, generator=generator, device="cpu")).bfloat16().view(torch.int16)

    low, codes = patterns(1).to(torch.int8 if width == 8 else torch.int16), patterns(1).to(torch.int8)
    first = [codes, patterns(0.1, 1) & 0x7F80] if packed else [patterns(1), None]
    whole = [patterns(0.1), low, patterns(1), patterns(1) & 0x7FFF, *first]
    # The update spans some hundred last places, so its own rounding does not show.
    settings = {"lr": 1e-3 if width == 8 else 1e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
    others = [torch.tensor(5.0, dtype=torch.float32, device=device), _numbers(settings, 0, 62).to(device)]
    found, expected = map_tensors(lambda one: one.to(device, copy=True), (whole, whole))
    for part in (slice(0, 16), slice(16, None)):
        if fault := _run(*(one if one is None else one[part].detach() for one in found), *others):
            return fault
    _arithmetic(*expected, *others)
    # A last place in which they differ may carry into another, so a few values may be far apart.
    apart = [(a.int() - b).abs() for a, b in zip(found, expected, strict=True) if a is not None and b is not None]
    is_alike = all((one > _ALIKE).float().mean() < 0.02 for one in apart)
    return None if is_alike else "its results differ from those of plain operations"


def _run(*operands: Any) -> str | None:
    """Why the kernel cannot be had, if it cannot. Nothing has changed then."""
    try:
        _kernel()(*operands)
    except Exception as error:
        # That alone may strike between two of its writes.
        if is_out_of_memory(error):
            raise
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


@functools.cache
def _kernel() -> Callable[..., None]:
    def adam(*operands: Any) -> None:
        # Asking for the block's size also makes it a constant to the compiler.
        if not torch.compiler.is_compiling() or operands[0].shape[1] != BLOCK:
            raise RuntimeError("torch.compile is turned off")
        _arithmetic(*operands)

    # With more threads, the compiler would start a pool of processes.
    return torch.compile(adam, dynamic=True, fullgraph=True, options={"compile_threads": 1})


def _operands(weight: StoredWeight, span: Span) -> list[torch.Tensor | None]:
    state, first = weight.state, weight.state[FIRST]
    whole = [weight.weight.detach(), extra_bits.words(state[BITS_KEY]), weight.weight.grad, state[SECOND]]
    parts = [span.of(one).view(-1, BLOCK) for one in (*whole, first.codes if isinstance(first, Packed) else first)]
    patterns = [(one.view(torch.int16) if one.is_floating_point() else one).detach() for one in parts]
    scales = span.of(first.scales, BLOCK).view(torch.int16)[:, None].detach() if isinstance(first, Packed) else None
    return [*patterns, scales]


def _numbers(group: dict[str, Any], steps: int, floor: int) -> torch.Tensor:
    """As a tensor, or the kernel would be compiled anew for each."""
    rate, decay = group["lr"], group["weight_decay"]
    decays = [rate * decay, 0.0] if group.get("decoupled_weight_decay") else [0.0, decay]
    betas = [one for beta in group["betas"] for one in (1 - beta, math.log(beta))]
    values = [rate, group["eps"], *decays, *betas, extra_bits.dither(steps), floor]
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _arithmetic(
    high: torch.Tensor,
    low: torch.Tensor,
    gradient: torch.Tensor,
    second: torch.Tensor,
    first: torch.Tensor,
    scales: torch.Tensor | None,
    step: torch.Tensor,
    numbers: torch.Tensor,
) -> None:
    """Each tensor has a row for each block."""
    rate, epsilon, shrinking, penalty, gain1, log_beta1, gain2, log_beta2, dither, floor = numbers.unbind()
    shift, lowest = 16 - 8 * low.element_size(), (dither * 2**16).int().clamp(max=2**16 - 1)
    values = _wide(high, (torch.where(high.int() & 0x7FFF != 0, low.int(), 0) << shift) + (lowest >> (16 - shift)))
    slope, square = _wide(gradient) + penalty * values, _wide(second, lowest)
    moment = _wide(first) if scales is None else first * _wide(scales) * _root(second.int(), floor)
    moment, square = moment + gain1 * (slope - moment), square * (1 - gain2) + gain2 * slope * slope
    size = (square / -torch.expm1(step * log_beta2)).sqrt() + epsilon
    values = values - (shrinking * values + rate / -torch.expm1(step * log_beta1) * moment / size)

    kept_square = square.view(torch.int32) >> 16
    if scales is None:
        first.copy_(_nearest(moment))
    else:
        ratios = moment / _root(kept_square, floor)
        peaks = (ratios.abs().amax(1, keepdim=True) * (128 / 127)).view(torch.int32) >> 23
        units = (peaks - 6).clamp(min=127 - 40) << 7
        first.copy_((ratios / _wide(units) + (0.0005 + 0.999 * dither)).floor())
        scales.copy_(units)
    second.copy_(kept_square)
    low.copy_(values.view(torch.int32) << 16 >> 16 + shift)
    high.copy_(_nearest(values))


def _wide(patterns: torch.Tensor, lower: torch.Tensor | int = 0) -> torch.Tensor:
    return ((patterns.int() << 16) + lower).view(torch.float32)


def _nearest(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values.isnan(), 0x7FC0, values.view(torch.int32) + 2**15 >> 16)


def _root(second: torch.Tensor, floor: torch.Tensor) -> torch.Tensor:
    return _wide(torch.maximum(second >> 8, floor.int()) + 63 << 7)


def _is_plain(tensor: Any, device: torch.device) -> bool:
    is_dense = tensor.layout is torch.strided and tensor.is_contiguous()
    return bool(is_dense and tensor.dtype is torch.bfloat16 and tensor.device == device)
