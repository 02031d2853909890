"""fp32 values kept as a 16-bit tensor, and 8 or 16 further bits of their mantissa beside it.

The 16-bit part is the value rounded to nearest. The extra bits are a signed integer to add to its bit pattern, so zeros
mean that the 16 bits are exact, and bits that are left over from another value move it by less than its rounding.
"""

from __future__ import annotations

import functools
import math
import weakref

import torch

from autoprec._compat.torch_private import is_transformed, is_wrapped
from autoprec.runtime.tensors import local, with_values

# How many bits of fp32's mantissa each format lacks.
_LACKING = {torch.bfloat16: 16, torch.float16: 13}
_GOLDEN = (math.sqrt(5) - 1) / 2
# Prime, so that it lines up with no column of a matrix.
_PERIOD = 65521

# For the memory of each weight that has extra bits: where in it the weight begins, and the bits.
_owners: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, weakref.ref[torch.Tensor]]]
_owners = weakref.WeakKeyDictionary()


def zeros(weight: torch.Tensor, width: int) -> torch.Tensor:
    """Extra bits for `weight`, in single bytes, which survive the cast to 16 bits of a state that is loaded."""
    return torch.stack([torch.zeros_like(weight, dtype=torch.int8)] * (width // 8), -1)


def words(extra: torch.Tensor) -> torch.Tensor:
    """One integer for each value on this rank."""
    flat = local(extra).view(-1)
    return flat.view(torch.int16) if extra.shape[-1] == 2 else flat


def widened(extra: torch.Tensor) -> torch.Tensor:
    """8 bits as the upper half of 16."""
    return (words(extra).short() << 8).view(torch.int8).view(*extra.shape[:-1], 2)


def scatter(weight: torch.Tensor, extra: torch.Tensor) -> None:
    """Put each value at a random place among those that round to its 16 bits, alike on every rank.

    Weights that were loaded in 16 bits all start in the middle, so none would change until it had moved by half a
    rounding step. Scattered, as the weights were before they were saved, the right share changes from the first step.
    """
    low, generator = words(extra), torch.Generator().manual_seed(0)
    pattern = torch.randint(-(2**15), 2**15, (_PERIOD,), dtype=torch.int16, generator=generator, device="cpu")
    pattern, (count, rest) = pattern.to(low.device), divmod(len(low), _PERIOD)
    # Shifted by a hash of the values. Or each new optimizer would push the same weights over a rounding step.
    sample = local(weight.detach()).view(-1).view(torch.int16)[:: count + 1]
    pattern = (pattern + (sample * pattern[: len(sample)]).sum(dtype=torch.int16)).clamp_(min=1 - 2**15)
    low[: count * _PERIOD].view(count, _PERIOD).copy_(pattern)
    low[count * _PERIOD :].copy_(pattern[:rest])


def join(high: torch.Tensor, low: torch.Tensor, step: int | None = None) -> torch.Tensor:
    """The values in fp32. With `step` they are dithered, so that a change too small for `split` is kept on average."""
    shift = _LACKING[high.dtype] - 8 * low.element_size()
    bits = _bits(high, shift, step)
    low = low >> -shift if shift < 0 else low
    # Below the pattern of zero lies that of a NaN, and the user's code may have set a weight to zero.
    return bits.addcmul_(low, high.bool(), value=1 << max(shift, 0)).view(torch.float32)


def split(values: torch.Tensor, high: torch.Tensor, low: torch.Tensor) -> None:
    """Store `values`, which are used up."""
    bits, shift = values.view(torch.int32), _LACKING[high.dtype] - 8 * low.element_size()
    # Not with `out=low`: CUDA would cast to that dtype first, and then shift.
    low.copy_(bits >> shift if shift >= 0 else bits << -shift)
    # Ties must round away from zero, as the sign of the extra bits assumes.
    bits.bitwise_or_(1)
    high.copy_(values)


def dithered(values: torch.Tensor, step: int | None) -> torch.Tensor:
    """A bf16 tensor in fp32, for `truncate`. Rounded to nearest, Adam's second moment could not decay by 0.999."""
    return _bits(values, 16, step).view(torch.float32)


def truncate(values: torch.Tensor, target: torch.Tensor) -> None:
    target.view(torch.int16).copy_(values.view(torch.int32) >> 16)


def register(weight: torch.Tensor, extra: torch.Tensor) -> None:
    """For `exact`, while both live."""
    if not hasattr(weight, "to_local"):
        _owners.setdefault(weight.untyped_storage(), {})[int(weight.storage_offset())] = weakref.ref(extra)


def with_extra_bits(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or if it is a weight with extra bits or a view of one, its values in fp32, without a graph."""
    if (low := _bits_of(tensor)) is None:
        return tensor
    high = tensor.detach().as_strided(low.shape, (1,))
    return join(high, low).as_strided(tensor.shape, tensor.stride())


def exact(tensor: torch.Tensor) -> torch.Tensor:
    return with_extra_bits(tensor).float()


def exact_with_graph(weight: torch.Tensor) -> torch.Tensor:
    """`exact` for a pass that trains. The gradient of an fp16 weight does not go through fp16 on its way."""
    if torch.compiler.is_compiling() or not (weight.requires_grad and weight.is_leaf) or is_transformed():
        return weight.float()
    return with_values(weight, exact(weight.detach()))


def _bits_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The extra bits for the stretch of memory that `tensor` lies in."""
    if torch.compiler.is_compiling() or not _owners or tensor.dtype not in _LACKING:
        return None
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return None
    if tensor.is_nested or is_wrapped(tensor) or not tensor.numel():
        return None
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    for offset, reference in _owners.get(tensor.untyped_storage(), {}).items():
        extra, start = reference(), tensor.storage_offset() - offset
        if extra is not None and extra.device == tensor.device and 0 <= start <= len(words(extra)) - length:
            return words(extra)[start : start + length]
    return None


def dither(step: int) -> float:
    """From 0 to 1, for all values of a step.

    The golden ratio spreads it evenly over the steps, so no generator is needed, every rank agrees, and a resumed run
    repeats it.
    """
    return (step + 1) * _GOLDEN % 1


def _bits(values: torch.Tensor, dithered: int, step: int | None) -> torch.Tensor:
    """fp32's bit patterns. In a `step`, the lowest `dithered` bits are filled in."""
    if step is None or dithered <= 0:
        return values.float().view(torch.int32)
    lowest = constant(int(dither(step) * 2**dithered), torch.int32, values.device)
    if values.dtype is torch.bfloat16:
        # The cast and the sum in one kernel.
        return torch.add(lowest, values.view(torch.int16), alpha=2**16)
    return values.float().view(torch.int32).add_(lowest)


@functools.lru_cache(maxsize=32)
def constant(value: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """It has a dimension, as a scalar would not promote the other operands."""
    return torch.full((1,), value, dtype=dtype, device=device)
