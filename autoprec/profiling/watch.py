"""`Watch`: the largest output of each layer in one real forward pass, at the cost of reading it once."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from autoprec.planning.plan import Plan
from autoprec.planning.policy import FP16_MIN_NORMAL
from autoprec.runtime.models import Models
from autoprec.runtime.tensors import floats, local, to_host

# Outputs under the first size are too small for their growth to matter, as a new LoRA matrix's are. Under the
# second they are fading out of fp16's range.
_ORDINARY, _FADING = 1.0, FP16_MIN_NORMAL * 16


class Watch:
    """Hooks the layers that `plan` has ranges for, until `close`. It sees nothing inside compiled code."""

    def __init__(self, models: Models, plan: Plan) -> None:
        self._known = {layer.module: layer.activation_peak for layer in plan.layers if layer.module in models.modules}
        self._peaks: dict[str, torch.Tensor] = {}
        leaves = [name for name in self._known if next(models.modules[name].children(), None) is None]
        self._hooks = [
            models.modules[name].register_forward_hook(functools.partial(self._see, models, name)) for name in leaves
        ]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def change(self) -> float:
        """The largest factor by which an output has outgrown the plan's range, or faded below it. One host sync."""
        factors = [1.0]
        for name, peak in zip(self._peaks, to_host(list(self._peaks.values())), strict=True):
            known = self._known[name]
            if peak < math.inf:
                factors.append(peak / max(known, _ORDINARY))
            if 0 < peak < _FADING < known:
                factors.append(_FADING / peak)
        return max(factors)

    def _see(self, models: Models, name: str, module: Any, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or models.precision.measuring or torch._C._are_functorch_transforms_active():
            return
        if (result := next(floats(output), None)) is not None:
            # Autocast would make an fp32 copy first.
            with torch.autocast(result.device.type, enabled=False):
                self._peaks[name] = torch.linalg.vector_norm(local(result.detach()), math.inf)
