"""`LoopDetector`: finds the `torch.autocast` loop of an unchanged script, and speaks up about any other training.

This file is imported the moment that torch has been, perhaps from the middle of another file of autoprec's. So it
imports the rest of autoprec only when a model is called or an optimizer steps.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autoprec._compat.patching import intercepted, patched
from autoprec._compat.torch_private import in_backward, is_in_compiler, never_compiled
from autoprec.core import observer, registry
from autoprec.frontends.autocast.script import STATE_KEY, OptimizerInfo, Script, weights_of


class LoopDetector:
    """Module calls are watched only inside the script's autocast block, and only while something is left to find."""

    def __init__(self) -> None:
        self._script = Script()
        self._until_first_model = contextlib.ExitStack()
        self._finder: Any = None
        # The autocast block that is being watched, and its thread.
        self._block: tuple[torch.autocast, int] | None = None
        # The modules whose calls need no further look in that block.
        self._settled: set[nn.Module] = set()
        self._asked_for_cuda = False
        self._said: set[str] = set()
        self._early: Any = None
        # Those that any run has taken meanwhile.
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @contextlib.contextmanager
    def detecting(self) -> Iterator[None]:
        with self._script.patches, self._until_first_model:
            for name in ("_apply", "train"):
                self._until_first_model.enter_context(intercepted(nn.Module, name, self._first_model))
            # In a notebook, an earlier cell may have made them.
            for optimizer in (one for one in gc.get_objects() if issubclass(type(one), Optimizer)):
                if "param_groups" in vars(optimizer):
                    self._script.add(optimizer)
            self._script.intercept(Optimizer, "__init__", self._made)
            self._script.intercept(Optimizer, "load_state_dict", self._loaded)
            self._script.intercept(nn.Module, "load_state_dict", self._weights_loaded)
            self._script.patches.enter_context(register_optimizer_step_pre_hook(self._before_step))
            self._script.patches.enter_context(register_optimizer_step_post_hook(self._after_step))
            handlers: dict[str, Any] = {"__init__": self._new_block, "__enter__": self._entered, "__exit__": self._left}
            for name, handler in handlers.items():
                self._script.intercept(torch.autocast, name, handler)
                # After a graph break, torch.compile enters the open autocast blocks again, and would trace the patch.
                self._script.patches.enter_context(
                    patched(torch.autocast, name, never_compiled(getattr(torch.autocast, name)))
                )
            # No `finally`: as Python shuts down, nothing needs undoing.
            yield
            self._stop_searching()
            if self._early is not None:
                self._early.end()
            if self._script.loop is not None:
                self._script.loop.end()
            for model in list(self._models):
                _make_plain(model)

    # Optimizers.

    @functools.cached_property
    def _updates(self) -> Any:
        from autoprec.frontends.autocast.plain_updates import PlainUpdates

        updates = PlainUpdates()
        self._script.patches.callback(updates.end)
        return updates

    def _made(self, stock: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        self._script.add(optimizer)
        self._search_for_early_models()

    def _first_model(self, stock: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A model is being cast, moved or put in evaluation mode, and may encode data before there is an optimizer."""
        if not torch.compiler.is_compiling():
            self._until_first_model.close()
            # A worker process may be an inference server's.
            if multiprocessing.parent_process() is None:
                self._search_for_early_models()
        return stock(module, *args, **kwargs)

    def _search_for_early_models(self) -> None:
        self._until_first_model.close()
        if self._early is None:
            from autoprec.frontends.autocast.early_models import EarlyModels

            self._early = EarlyModels()
            self._script.patches.enter_context(registry.on_new_model(self._run_begins))
        if self._script.loop is None:
            self._early.search()

    def _run_begins(self, session: Any, model: nn.Module) -> None:
        self._models.add(model)
        for early in self._early.end():
            session.add_auxiliary(early)

    def _loaded(self, stock: Callable[..., None], optimizer: Optimizer, state_dict: Any) -> None:
        if STATE_KEY in state_dict:
            from autoprec.weights.upcasting import before_loading_state

            before_loading_state(optimizer, state_dict := dict(state_dict))
        self._updates.serve(optimizer)
        stock(optimizer, state_dict)
        if STATE_KEY in state_dict:
            self._script.add(optimizer, state_dict[STATE_KEY])

    def _weights_loaded(
        self, stock: Callable[..., Any], module: nn.Module, state_dict: Any, *args: Any, **kw: Any
    ) -> Any:
        from autoprec.weights.saving import note_loaded

        result = stock(module, state_dict, *args, **kw)
        note_loaded(module, state_dict)
        return result

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        from autoprec.weights.optimizers import is_twin, weights_in

        if is_twin(optimizer) or _caller_is_deepspeed():
            return
        # A compiled step of fp32 weights gets no graph break from this.
        if any(weight.dtype.itemsize == 2 for weight in weights_in(optimizer)):
            self._serve(optimizer)
        if torch.compiler.is_compiling():
            return
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        if has_closure and optimizer in self._script.optimizers and torch.is_grad_enabled():
            self._script.optimizers[
                optimizer
            ].unsupported = "it steps through a closure, and so would use gradients before they can be checked"

    @never_compiled
    def _serve(self, optimizer: Optimizer) -> None:
        self._updates.serve(optimizer)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        from autoprec.weights.optimizers import is_twin

        if torch.compiler.is_compiling() or is_twin(optimizer) or _caller_is_deepspeed():
            return
        if optimizer not in self._script.optimizers:
            self._script.add(optimizer)
        info = self._script.optimizers[optimizer]
        if info.is_judged:
            return
        info.is_judged, weights = True, weights_of(optimizer)
        if self._early is not None:
            self._early.stop_searching()
        if any(map(registry.is_left_alone, weights.values())):
            return
        sessions = [*self._script.other_sessions(), *([self._script.loop.session] if self._script.loop else [])]
        if all(weights.keys().isdisjoint(weights_of(one)) for session in sessions for one in session.status.optimizers):
            self._tell_unmanaged(optimizer, info)
        self._asked_for_cuda = False

    def _tell_unmanaged(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        from autoprec.core.journal import logger
        from autoprec.core.ranks import Ranks

        cause = (self._finder and info.unsupported) or self._why_no_autocast(optimizer)
        dtypes = {weight.dtype for weight in weights_of(optimizer).values() if weight.requires_grad}
        formats = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
        subject, unsupported = (
            f"autoprec: this {type(optimizer).__name__}",
            self._updates.unsupported_by.get(optimizer, ""),
        )
        message = f"{subject} trains its {formats} weights as the script is written, without autoprec: {cause}."
        if unsupported is None:
            kept = f"{subject} keeps extra bits of its {formats} weights, so that small updates are not lost."
            message = f"{kept} The passes run as the script is written, and are not checked: {cause}."
        elif unsupported:
            message += f" Small updates are lost, since {unsupported}."
        if message not in self._said and Ranks(torch.device("cpu")).is_first:
            self._said.add(message)
            logger.warning(message)

    def _why_no_autocast(self, optimizer: Optimizer) -> str:
        if self._asked_for_cuda and not torch.cuda.is_available():
            return (
                "torch sees no GPU here, and so turns the script's autocast for CUDA off. Run it on a GPU, or "
                "rehearse it on this CPU with torch.autocast('cpu', torch.float16)"
            )
        if self._asked_for_cuda and all(weight.is_cpu for weight in weights_of(optimizer).values()):
            return "they are on the CPU, and the script's autocast is for CUDA. Move the model to the GPU"
        return (
            "no model that it holds was called with torch.autocast enabled, or only from inside a compiled function. "
            "For mixed precision, call the model under torch.autocast, or give Lightning precision='16-mixed'"
        )

    # Models.

    def _new_block(
        self,
        stock: Callable[..., None],
        block: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        stock(block, device_type, dtype, enabled, *args, **kwargs)
        # Without a GPU, the block itself no longer shows that it was meant to be on.
        if enabled and device_type == "cuda":
            self._asked_for_cuda = True

    def _entered(self, stock: Callable[..., Any], block: torch.autocast) -> Any:
        entered = stock(block)
        if block._enabled and self._block is None and self._has_more_to_find() and _caller_is_the_script():
            self._block = block, threading.get_ident()
            observer.listen(self._meet)
        return entered

    def _left(self, stock: Callable[..., Any], block: torch.autocast, *error: Any) -> Any:
        if self._block == (block, threading.get_ident()):
            self._stop_searching()
        return stock(block, *error)

    def _has_more_to_find(self) -> bool:
        # The compiler enters blocks as it traces them. In a backward pass, the block is checkpointing's.
        if is_in_compiler() or in_backward() or (self._script.loop is not None and not self._script.loop.is_searching):
            return False
        return not any(session.status.in_pass for session in self._script.other_sessions())

    def _stop_searching(self) -> None:
        observer.stop(self._meet)
        self._block = None
        self._settled.clear()

    def _meet(self, module: nn.Module) -> None:
        if self._block is None or self._block[1] != threading.get_ident() or module in self._settled:
            return
        if self._finder is None:
            from autoprec.frontends.autocast.finder import LoopFinder

            self._finder = LoopFinder(self._script)
        if self._finder.meet(module, self._block[0].device):
            self._settled.update(module.modules())


def _make_plain(model: nn.Module) -> None:
    """Take off `model` the plan of a run that the script has dropped. One that it still holds stays as it is."""
    from autoprec.session.session import remove_abandoned

    remove_abandoned(model)


def _caller_is_deepspeed() -> bool:
    """Of an optimizer's step, which is then one of the engine's own tensors."""
    if torch.compiler.is_compiling() or "deepspeed" not in sys.modules:
        return False
    return _caller_past("torch.", __name__).startswith("deepspeed.")


def _caller_is_the_script() -> bool:
    """False for an autocast block of autoprec's own. A region on a copied model belongs to no run that could say so."""
    return not _caller_past("torch._", "contextlib", __name__, intercepted.__module__).startswith("autoprec.")


def _caller_past(*between: str) -> str:
    """The name of the nearest file on the stack that is none of these."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(between):
        frame = frame.f_back
    return "" if frame is None else str(frame.f_globals.get("__name__", ""))
