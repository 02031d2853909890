"""`NanTracer`: for a batch that fails in fp32, the operation from which its infinity or NaN stems."""

from __future__ import annotations

import dataclasses
import inspect
import math
import os
import sysconfig
from pathlib import Path
from typing import Any

import torch

from autoprec._compat.torch_private import TorchDispatchMode, nodes_made, running_node
from autoprec.backends.shards import LocalMode, local
from autoprec.core.guard import this_thread
from autoprec.core.plan.names import LOSS
from autoprec.core.tensors import floats
from autoprec.precision.profiling.fp32 import computes
from autoprec.precision.profiling.tracker import Tracker

_PLUMBING = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", "<frozen", "<eval_with")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@dataclasses.dataclass(frozen=True)
class NanSource:
    operation: str
    # None outside every module.
    module: str | None
    # The innermost line outside torch, and the user's own if that one is a library's.
    lines: tuple[str, ...]
    in_backward: bool = False

    def __str__(self) -> str:
        what = f"the gradient of `{self.operation}`" if self.in_backward else f"`{self.operation}`"
        where = "the loss code" if self.module in (None, LOSS) else self.module or "the model"
        return f"{what} in {where}" + (f", at {', called from '.join(self.lines)}" if self.lines else "")


class NanTracer(LocalMode, Tracker):
    """Follows each value that is not finite back to where it arose, forward and backward.

    The first such value of a pass need not be the one that matters: masks are full of them. This syncs for
    every operation, which only a failed batch is worth.
    """

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        Tracker.__init__(self)
        # By the address of a tensor's storage. None for a mask: infinities that were put there on purpose.
        self._origins: dict[int, NanSource | None] = {}
        self._forward: dict[int, NanSource] = {}

    def of(self, value: Any) -> NanSource | None:
        """The origin of the first tensor in `value` that has one."""
        found = (self._origins.get(_address(local(tensor))) for tensor in floats(value))
        return next(filter(None, found), None)

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output = func(*args, **kwargs)
        if not computes(func):
            return output
        here, inherited = self._here(func), self.of((args, kwargs))
        masks = any(_address(tensor) in self._origins for tensor in floats((args, kwargs)))
        masks |= any(isinstance(value, float) and math.isinf(value) for value in args)
        for result in floats(output):
            low, high = torch.stack(torch.aminmax(result.detach())).tolist()
            if not high < math.inf:
                self._origins[_address(result)] = inherited or here
            elif low == -math.inf:
                self._origins[_address(result)] = inherited or (None if masks else here)
            elif not func._schema.is_mutable:
                self._origins.pop(_address(result), None)
        return output

    def _here(self, func: Any) -> NanSource:
        node = running_node()
        if node is not None and not torch.is_grad_enabled():
            unknown = NanSource(node.name(), None, ())
            return dataclasses.replace(self._forward.get(node._sequence_nr(), unknown), in_backward=True)
        name = func.overloadpacket.__name__.strip("_")
        origin = NanSource(name, self.stack[-1].name if self.stack else None, _lines())
        # Autograd has just numbered this operation's node.
        self._forward.setdefault(nodes_made() - 1, origin)
        return origin


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _lines() -> tuple[str, ...]:
    frame, lines = inspect.currentframe(), list[str]()
    while frame is not None:
        path = frame.f_code.co_filename
        # Further out is only the line that has asked for the replay.
        recorded = this_thread.replayed_line if _is_replay(frame) else None
        path, line = recorded or (path, frame.f_lineno)
        if not path.startswith(_PLUMBING):
            own = not path.startswith(_LIBRARIES)
            if own or not lines:
                lines.append(f"{path}:{line}")
            if own or recorded:
                break
        frame = frame.f_back
    return tuple(lines)


def _is_replay(frame: Any) -> bool:
    return bool(frame.f_code.co_name == "replay" and frame.f_code.co_filename.startswith(_PLUMBING))
