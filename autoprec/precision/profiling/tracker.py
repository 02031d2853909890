"""Knowing which module is running, and which of its operations this is."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from autoprec._compat.torch_private import is_transformed
from autoprec.core.tensors import is_cache
from autoprec.core.wrapper import Wrapper
from autoprec.precision.profiling.agreement import FailedElsewhereError
from autoprec.precision.profiling.transforms import outside_transforms, untransformed
from autoprec.precision.regions.models import Models


@dataclasses.dataclass
class Call:
    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operations: Counter[str] = dataclasses.field(default_factory=Counter)

    def site(self, func: Any) -> str:
        """Names an operation by its turn in this call, which is the same in fp32 and in fp16."""
        name = func.overloadpacket.__name__
        self.operations[name] += 1
        return f"{name}#{self.operations[name]}"


class Tracker:
    """Keeps the stack of running modules. It wraps `forward`, as PEFT calls that past any hooks."""

    def __init__(self) -> None:
        self.stack: list[Call] = []
        # The last exception to leave a module, and the innermost module that it left.
        self.raised: tuple[int, str] | None = None

    def entered(self, call: Call) -> None:
        """`call` is on top of the stack and about to run."""

    def left(self, call: Call, output: Any) -> None:
        """`call` is still on top of the stack, and has returned `output`."""

    @contextlib.contextmanager
    def tracking(self, models: Models, recompute: Collection[nn.Module] = ()) -> Iterator[None]:
        """The modules in `recompute` keep no activations, and run again in the backward pass."""
        wrappers = [_Tracked(module, name, self, module in recompute) for module, name in models.names.items()]
        try:
            yield
        finally:
            for wrapper in reversed(wrappers):
                wrapper.remove()


def repeated_blocks(models: Models) -> set[nn.Module]:
    """The layers of each outermost stack, unless the model already checkpoints them."""
    if any(getattr(module, "gradient_checkpointing", False) is True for module in models.names):
        return set()

    def blocks(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if isinstance(module, nn.ModuleList | nn.Sequential) and child in models.names:
                if next(child.children(), None) is not None:
                    yield child
            else:
                yield from blocks(child)

    return {block for root in models.roots for block in blocks(root)}


class _Tracked(Wrapper):
    def __init__(self, module: nn.Module, name: str, tracker: Tracker, recompute: bool) -> None:
        super().__init__(module)
        self.name, self.tracker, self.recompute = name, tracker, recompute

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(self.name, self.module, *untransformed((args, kwargs)))
        self.tracker.stack.append(call)
        try:
            with outside_transforms():
                self.tracker.entered(call)
            output = self._forward(args, kwargs)()
            seen = untransformed(output)
            with outside_transforms():
                self.tracker.left(call, seen)
            return output
        except FailedElsewhereError:
            raise
        except Exception as error:
            if self.tracker.raised is None or self.tracker.raised[0] != id(error):
                self.tracker.raised = id(error), self.name
            raise
        finally:
            self.tracker.stack.pop()

    def _forward(self, args: Any, kwargs: Any) -> Callable[[], Any]:
        if self.recompute and torch.is_grad_enabled() and not is_transformed():
            plain_args = [self._without_cache(value) for value in args]
            plain_kwargs = {key: self._without_cache(value) for key, value in kwargs.items()}
            if _is_stateless((*plain_args, *plain_kwargs.values())):
                forward = functools.partial(self.call_inner, **plain_kwargs)
                return lambda: checkpoint(forward, *plain_args, use_reentrant=False)
        return lambda: self.call_inner(*args, **kwargs)

    def _without_cache(self, value: Any) -> Any:
        # A layer that transformers can checkpoint does without its cache, which a second run would refill.
        if hasattr(self.module, "gradient_checkpointing") and is_cache(value):
            with contextlib.suppress(ValueError):
                return None if value.get_seq_length() == 0 else value
        return value


def _is_stateless(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_stateless(item) for item in value)
    return value is None or isinstance(value, torch.Tensor | int | float | str)
