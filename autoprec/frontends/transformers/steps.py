"""Trainer's training steps, routed through the session."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from autoprec._compat.patching import intercepted, patched
from autoprec.core.guard import for_this_thread
from autoprec.core.plan.fusions import PADDING, UNLABELLED
from autoprec.core.tensors import copied
from autoprec.core.trees import unwrap
from autoprec.session.session import Batch, Session, attend

_LIBRARIES = ("transformers.", "trl.", "autoprec.")


class TrainingSteps:
    """Stands in for `training_step` during one run.

    A library's own `compute_loss` is known to be safe to repeat, and is handed over as a closure. The user's code
    runs once, and is recorded in the steps that are measured.
    """

    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session, self._step = trainer, session, trainer.training_step
        self._started = False
        # Otherwise only `compute_loss` is, since the rest of a step may generate, as GRPO's does.
        self._records_whole_step = is_users(trainer, "training_step")
        self._records = runs_user_code(trainer, "training_step")

    def __call__(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        trainer, session = self._trainer, self._session
        if not self._started:
            self._started = True
            session.add(model)
            session.add_optimizer(trainer.optimizer)
            session.state.count_from(trainer.state.global_step)
            session.expect(
                (trainer.state.max_steps - trainer.state.global_step) * trainer.args.gradient_accumulation_steps
            )
            if self._records:
                session.guard(model)
        whole_step = session.user_code(inputs) if self._records_whole_step else contextlib.nullcontext()
        loss_code = self._recording_loss() if self._records else intercepting_loss(trainer, self._closure)
        with whole_step, loss_code:
            loss: torch.Tensor = self._step(model, inputs, *args, **kwargs)
        if not (self._records or session.status.loss_was_a_closures):
            # The library's step calls the model itself, or adds to the loss.
            self._records = self._records_whole_step = True
            session.guard(model)
        if trainer.accelerator.sync_gradients:
            session.check(are_final=True)
        # A NaN would stay in Trainer's running sum for good. The log takes such a step's loss from its outcome.
        return loss.nan_to_num(0.0, 0.0, 0.0)

    def _closure(self, batch: Batch) -> Any:
        return self._session.forward(batch) if torch.is_grad_enabled() else batch.run()

    def _recording_loss(self) -> contextlib.AbstractContextManager[None]:
        def compute_loss(stock: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            with patched(self._trainer, "_computing_loss", True), self._session.user_code(inputs):
                return stock(model, inputs, *args, **kwargs)

        return intercepted(self._trainer, "compute_loss", compute_loss)


def runs_user_code(trainer: Any, step: str) -> bool:
    """Whether the method `step`, or anything that it may call for the loss, is the user's own."""
    libraries = [cls for cls in type(trainer).__mro__ if cls.__module__.startswith(_LIBRARIES)]
    # A method that TRL adds to Trainer may be a part of its loss.
    added = {name for cls in libraries if not issubclass(Trainer, cls) for name in vars(cls)} - set(dir(Trainer))
    function = getattr(trainer, "compute_loss_func", None)
    is_own_function = function is not None and not str(getattr(function, "__module__", "")).startswith(_LIBRARIES)
    return is_own_function or any(is_users(trainer, name) for name in (step, "compute_loss", *added))


def is_users(trainer: Any, name: str) -> bool:
    on_class = ((cls.__module__, vars(cls).get(name)) for cls in type(trainer).__mro__)
    on_instance = getattr(vars(trainer).get(name), "__module__", ""), vars(trainer).get(name)
    return any(callable(found) and not str(home).startswith(_LIBRARIES) for home, found in (on_instance, *on_class))


@contextlib.contextmanager
def intercepting_loss(trainer: Any, handle: Callable[[Batch], Any]) -> Iterator[None]:
    """Each call of `compute_loss` goes to `handle`, as a batch that can be repeated."""
    compute_loss = trainer.compute_loss

    def intercept(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer._computing_loss:
            return compute_loss(model, inputs, *args, **kwargs)
        outputs: list[Any] = []
        reading = _what_is_read(trainer, model, args, kwargs)

        def compute() -> Any:
            with patched(trainer, "_computing_loss", True), for_this_thread(**reading):
                # A copy, as `compute_loss` may pop the labels, or change a tensor in place.
                result = compute_loss(model, copied(inputs), *args, **kwargs)
            if not (isinstance(result, tuple) and torch.is_grad_enabled()):
                return result
            outputs[:] = result[1:]
            return result[0]

        loss = handle(Batch(compute, inputs=inputs if isinstance(inputs, Mapping) else {}, unread=reading["unread"]))
        # The closure may live until its backward pass, and should not keep the outputs alive.
        extra, outputs[:] = tuple(outputs), []
        return (loss, *extra) if extra else loss

    with patched(trainer, "compute_loss", intercept):
        yield


def _what_is_read(trainer: Any, model: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """Trainer's own `compute_loss` takes the model's loss and drops the rest. TRL's for SFT takes sums over
    labelled tokens, and its others never look at padding. A label smoother keeps the labels from the model."""
    is_plain = not (args or kwargs.get("return_outputs") or trainer.label_smoother or trainer.compute_loss_func)
    is_own = is_plain and type(trainer).compute_loss is Trainer.compute_loss
    takes_sums = is_own or type(trainer).compute_loss.__module__ == "trl.trainer.sft_trainer"
    unread = (PADDING, UNLABELLED)[: is_plain * (1 + takes_sums)]
    return {"only_loss_of": unwrap(model) if is_own else None, "unread": unread}


@contextlib.contextmanager
def attention_that_repads() -> Iterator[None]:
    """For the length of a run, since a checkpointed layer calls its attention function again in the backward pass."""
    stock = dict(ALL_ATTENTION_FUNCTIONS)
    ALL_ATTENTION_FUNCTIONS.update({name: functools.partial(attend, one) for name, one in stock.items()})
    try:
        yield
    finally:
        for name, function in stock.items():
            # That takes off this instance's entry, and shows the one that is registered for all.
            del ALL_ATTENTION_FUNCTIONS[name]
            if ALL_ATTENTION_FUNCTIONS.get(name) is not function:
                ALL_ATTENTION_FUNCTIONS[name] = function
