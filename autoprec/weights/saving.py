"""The extra bits in an optimizer's `state_dict`, and those of fp32 values that are loaded into 16-bit weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from autoprec._compat.patching import intercepted
from autoprec.backends.shards import can_replace, laid_out_like, local
from autoprec.core.tensors import HALVES
from autoprec.weights import formats
from autoprec.weights.stored import ExtraBits

BITS_KEY, STEPS_KEY = "autoprec_bits_v1", "autoprec_steps"

# The fp32 values that loading has rounded, by their weight, until its next update.
_unrounded = WeakIdKeyDictionary()


def as_saved(weight: torch.Tensor, bits: ExtraBits) -> dict[str, Any]:
    """Always 16 bits, since a distributed checkpoint is read into tensors that a new optimizer has made.

    They are in single bytes, which survive stock's cast of a state to the weight's dtype. They are on the host, so
    that saving takes none of the device's memory, unless the weight is sharded.
    """
    if bits.values is None:
        high = local(weight.detach()).cpu()
        low = formats.scattered(high, torch.int16, high)
    else:
        low = with_width(bits.values.to("cpu", copy=True), torch.int16)
    return {BITS_KEY: laid_out_like(weight, low.unsqueeze(-1).view(torch.int8)), STEPS_KEY: bits.steps}


def take_saved(state: dict[str, Any]) -> ExtraBits:
    """Take autoprec's keys, of any release, out of one weight's `state`. The bits come back on the host."""
    own = {key: state.pop(key) for key in list(state) if isinstance(key, str) and key.startswith("autoprec_")}
    saved = local(own[BITS_KEY]).to("cpu", torch.int8, copy=True).contiguous()
    low = (saved.view(torch.int16) if saved.shape[-1] == 2 else saved).squeeze(-1)
    return ExtraBits(low, int(own.get(STEPS_KEY, 0)))


def with_width(low: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """8 extra bits are the upper half of 16."""
    if low.dtype is dtype:
        return low
    return low.to(dtype) << 8 if dtype is torch.int16 else (low >> 8).to(dtype)


def saved_weights(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[tuple[Any, torch.Tensor]]:
    """Each weight with its key in `state_dict`. If they do not match, the optimizer has its own error."""
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=False):
        yield from zip(saved["params"], group["params"], strict=False)


def noting_loads(is_wanted: Callable[[torch.Tensor], bool]) -> intercepted:
    """In this block, every `load_state_dict` of a module goes through `note_loaded`."""

    def load(stock: Callable[..., Any], module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(module, state_dict, *args, **kwargs)
        note_loaded(module, state_dict, is_wanted)
        return result

    return intercepted(nn.Module, "load_state_dict", load)


def note_loaded(
    model: nn.Module, state: Mapping[str, Any], is_wanted: Callable[..., bool] = lambda weight: True
) -> None:
    """Keep the fp32 values in `state` that trainable weights have rounded, for their extra bits or for an upcast."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        values: Any = state.get(name)
        if weight.dtype in HALVES and weight.requires_grad and is_fp32_like(values, weight) and is_wanted(weight):
            if torch.equal(values.to(weight.dtype).float(), values):
                _unrounded.pop(weight, None)
            else:
                _unrounded[weight] = values.detach().cpu()


def unrounded(weight: torch.Tensor) -> torch.Tensor | None:
    """The fp32 values that were loaded into `weight`, on the host, unless it has changed since."""
    values: torch.Tensor | None = _unrounded.get(weight)
    return values if values is not None and torch.equal(values.to(weight.dtype), weight.detach().cpu()) else None


def bits_of_unrounded(weight: torch.Tensor) -> ExtraBits | None:
    if (values := unrounded(weight)) is None:
        return None
    high, low = (torch.empty(values.shape, dtype=dtype, device="cpu") for dtype in (weight.dtype, torch.int16))
    formats.split(values.clone(), high, low)
    # Loading has rounded a tie to even. The nearest bits on that side are off by fp32's last place.
    return ExtraBits(low.masked_fill_(high != weight.detach().cpu(), 2**15 - 1))


def forget_unrounded(weights: Iterable[torch.Tensor]) -> None:
    for weight in weights if _unrounded else ():
        _unrounded.pop(weight, None)


def is_fp32_like(values: Any, weight: torch.Tensor) -> bool:
    is_plain = type(values) in (torch.Tensor, nn.Parameter) and can_replace(weight) and not weight.is_meta
    return is_plain and (values.dtype, values.shape) == (torch.float32, weight.shape)
