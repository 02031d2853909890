"""The state that a forward pass changes, saved so that the pass can be undone or repeated."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import nn

Restore = Callable[[], None]

# A larger buffer that is not saved with the model is a table or a mask, which no pass changes in place.
_MAX_TRANSIENT = 4096


class Snapshots:
    def __init__(self, models: Iterable[nn.Module], extra: Callable[[], Restore] | None = None) -> None:
        """`extra` saves what a front end keeps, such as TRL's metrics."""
        self._extra = extra
        self.watch(models)

    def watch(self, models: Iterable[nn.Module]) -> None:
        models = list(models)
        self._owners = [module for model in models for module in model.modules() if module._buffers]
        devices = {weight.device for model in models for weight in model.parameters()}
        self._devices = [device for device in devices if device.type not in ("cpu", "meta")]

    def randomness(self) -> Restore:
        python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        others = [(d, torch.get_device_module(d).get_rng_state(d)) for d in self._devices]

        def restore() -> None:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(cpu)
            for device, state in others:
                torch.get_device_module(device).set_rng_state(state, device)

        return restore

    def state(self) -> Restore:
        """Buffers, and the front end's state."""
        saved = [
            (module, name, buffer, buffer.detach().clone() if _may_change(module, name, buffer) else None)
            for module in self._owners
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        extra = self._extra() if self._extra else None

        def restore() -> None:
            for module, name, buffer, values in saved:
                module._buffers[name] = buffer
                if values is not None and not buffer.is_inference():
                    # Through `data`, as a graph that is still to run backward may have saved the buffer.
                    buffer.data.copy_(values)
            if extra:
                extra()

        return restore

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        randomness, state = self.randomness(), self.state()
        try:
            yield
        finally:
            randomness()
            state()


def _may_change(module: nn.Module, name: str, buffer: torch.Tensor) -> bool:
    if name in module._non_persistent_buffers_set or buffer.dtype is torch.bool:
        return buffer.numel() <= _MAX_TRANSIENT
    # Large integer buffers are quantized weights.
    return buffer.is_floating_point() or buffer.numel() <= _MAX_TRANSIENT
