"""`BitStore`: the extra bits of one optimizer's weights, from their first update or a checkpoint to the next one."""

from __future__ import annotations

import collections
import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from autoprec.backends.shards import local
from autoprec.core.memory import has_room
from autoprec.core.tensors import HALVES, to_host
from autoprec.weights import formats, saving
from autoprec.weights.optimizers import family_of, halves_in, is_cast
from autoprec.weights.options import Options
from autoprec.weights.stored import ExtraBits, narrow_moments

_ROUNDED = (
    "autoprec: the optimizer's state was loaded before autoprec had the optimizer, so torch has rounded its moments to "
    "fp16, and the next updates are too small. To resume exactly, load it after AutoPrec(...) or prepare(...)."
)


class BitStore:
    def __init__(self) -> None:
        self._in_use: dict[torch.Tensor, ExtraBits] = {}
        # These are on the host, until their weight's next update shows whether the device has room.
        self._waiting: dict[torch.Tensor, ExtraBits] = {}
        # The weights that hold an infinity on purpose, as a mask does. They are updated as in stock.
        self._not_finite: set[torch.Tensor] = set()
        self._kept_from_casting: dict[torch.Tensor, dict[str, Any]] = {}

    def hook_into(self, optimizer: Optimizer) -> list[Any]:
        """Have its `state_dict` carry the bits. Returns the handles."""
        self._take_saved(optimizer)
        return [
            optimizer.register_state_dict_post_hook(self._after_saving, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._before_loading),
            optimizer.register_load_state_dict_post_hook(self._after_loading, prepend=True),
        ]

    def of(self, weight: torch.Tensor) -> ExtraBits | None:
        """None if the weight has had no update, or has been resized or upcast since."""
        bits = self._in_use.get(weight) or self._waiting.get(weight)
        is_resized = bits is not None and bits.values is not None and bits.values.shape != local(weight).shape
        return None if is_resized or weight.dtype not in HALVES else bits

    def for_update(
        self, optimizer: Optimizer, weights: Sequence[torch.Tensor], options: Options
    ) -> dict[torch.Tensor, ExtraBits]:
        """The bits of those `weights` that get fp32's update, on their devices."""
        self._take_saved(optimizer)
        held = halves_in(optimizer)
        self._in_use = {weight: bits for weight, bits in self._in_use.items() if weight in held and self.of(weight)}
        if new := [weight for weight in weights if weight not in self._in_use and weight not in self._not_finite]:
            self._begin(optimizer, new, options)
        saving.forget_unrounded(weights)
        found = {weight: self._in_use[weight] for weight in weights if weight in self._in_use}
        for weight, bits in found.items():
            bits.values = None if bits.values is None else bits.values.to(weight.device)
        return found

    def move_to_host(self) -> None:
        for bits in self._in_use.values():
            bits.values = None if bits.values is None else bits.values.cpu()

    def _begin(self, optimizer: Optimizer, weights: Sequence[torch.Tensor], options: Options) -> None:
        """Before the first update of `weights`. This syncs with the GPU."""
        filled = [weight for weight in weights if local(weight).numel()]
        peaks = to_host([torch.linalg.vector_norm(local(weight), math.inf) for weight in filled])
        self._not_finite.update(weight for weight, peak in zip(filled, peaks, strict=True) if not math.isfinite(peak))
        state_bytes, large = family_of(optimizer).state_bytes, [x for x in weights if x.numel() >= formats.LEAST_LARGE]
        needs = {weight: 1 + (0 if optimizer.state.get(weight) else state_bytes) for weight in large}
        fits = not large or all(options.from_replicas(have_room(needs)))
        if not fits:
            options.say(
                f"there is no room for a further byte for each of {sum(map(torch.numel, large)):,} weights, so their "
                "updates are rounded stochastically. None is lost, but a long run is noisier than in fp32.",
                logging.WARNING,
            )
        for weight in (one for one in weights if one not in self._not_finite):
            bits = self._in_use[weight] = self.of(weight) or saving.bits_of_unrounded(weight) or ExtraBits(None)
            high, dtype = local(weight.detach()), torch.int8 if weight in needs else torch.int16
            self._waiting.pop(weight, None)
            if weight in needs and not fits:
                bits.values = None
            elif bits.values is None:
                bits.values = formats.scattered(high, dtype, high if weight.grad is None else local(weight.grad))
            else:
                bits.values = saving.with_width(bits.values, dtype)

    def _after_saving(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        self._take_saved(optimizer)
        states = state_dict["state"]
        for key, weight in saving.saved_weights(optimizer, state_dict):
            # If the script has cleared a weight's state, stock Adam would take the bits alone for a whole one.
            has_entry = states.get(key) or isinstance(optimizer, torch.optim.SGD)
            if has_entry and (bits := self.of(weight)):
                states[key] = {**states.get(key, {}), **saving.as_saved(weight, bits)}

    def _before_loading(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        """torch would cast each state to its weight's dtype and device, so those of 16-bit weights go past it."""
        self._kept_from_casting, states = {}, dict(state_dict["state"])
        for key, weight in saving.saved_weights(optimizer, state_dict):
            if weight.dtype in HALVES and key in states:
                own = {name: one for name, one in states[key].items() if name == saving.BITS_KEY or is_cast(name, one)}
                self._kept_from_casting[weight] = own
                # Scalars go both ways, since NAdam looks for its own while it loads.
                states[key] = {name: one for name, one in states[key].items() if name not in own or not one.ndim}
        state_dict["state"] = states

    def _after_loading(self, optimizer: Optimizer) -> None:
        kept, self._kept_from_casting, self._in_use = self._kept_from_casting, {}, {}
        self._waiting = {weight: bits for weight in halves_in(optimizer) if (bits := saving.bits_of_unrounded(weight))}
        for weight, own in kept.items():
            state = optimizer.state[weight]
            state.update({key: one if key == saving.BITS_KEY else one.to(weight.device) for key, one in own.items()})
            if family_of(optimizer).state == "bf16":
                narrow_moments(state)
        self._take_saved(optimizer)

    def _take_saved(self, optimizer: Optimizer) -> None:
        """Also for a state that was loaded before the hooks were on, or past them, as bitsandbytes does it."""
        for weight, state in list(optimizer.state.items()):
            if isinstance(state, dict) and saving.BITS_KEY in state:
                if getattr(state.get("exp_avg_sq"), "dtype", None) is torch.float16:
                    warnings.warn(_ROUNDED, stacklevel=1)
                self._waiting[weight] = saving.take_saved(state)
                self._in_use.pop(weight, None)
                if not state:
                    del optimizer.state[weight]


def have_room(needs: Mapping[torch.Tensor, int]) -> bool:
    """For so many further bytes for each element of these weights."""
    sizes = collections.Counter[torch.device]()
    for weight, each in needs.items():
        sizes[weight.device] += each * local(weight).numel()
    return all(has_room(device, size) for device, size in sizes.items())
