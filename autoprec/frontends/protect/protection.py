"""`protect`: one line that keeps a model's inference within the range of the format that it was loaded in."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from autoprec._compat.pickles import Pickled
from autoprec._compat.torch_private import in_backward, is_transformed
from autoprec.core import registry
from autoprec.core.code import call_out
from autoprec.core.config import AutoPrecConfig
from autoprec.core.guard import CallGuard, GuardedCall, inside, this_thread
from autoprec.core.journal import Journal, logger
from autoprec.core.layers import linear_kind
from autoprec.core.plan.plan import Plan
from autoprec.core.plan.policy import EVERYWHERE, Policy
from autoprec.core.plan.summary import describe
from autoprec.core.tensors import DTYPES, HALVES
from autoprec.core.trees import device_of, is_entry_point, unwrap
from autoprec.errors import AutoPrecError
from autoprec.frontends.protect.guards import put_guards_on
from autoprec.frontends.protect.saved_plans import find_plan, fitted, in_format
from autoprec.persistence import plan_saving
from autoprec.session.session import PROTECTION, Role, Session, active_session

M = TypeVar("M", bound=nn.Module)

_FORMATS = {dtype: policy for policy, dtype in DTYPES.items()}


def protect(model: M, plan: Plan | str | os.PathLike[str] | None = None) -> M:
    """Keep the calls of `model` from overflowing in fp16, and return it. docs/inference.md has the details.

    The first call is held against fp32, as is a much longer one. Any that overflows is repeated under a wider plan.

    Args:
        model: Any torch module, in the dtype and on the device where it is to run.
        plan: A `Plan` to start from, or the path of its file or folder. With None, the one saved with the model.
    """
    _check_arguments(model, plan)
    root = unwrap(model)
    given = None if plan is None else fitted(plan if isinstance(plan, Plan) else Plan.load(plan), root)
    run, protection = active_session(), vars(root).get(PROTECTION)
    if run is not None and any(map(run.status.has, root.modules())) and not registry.is_auxiliary(root):
        logger.warning(
            f"autoprec: the {type(root).__name__} stays under the plan of the run that is training it. "
            "To protect it by itself, call that run's `remove()` first."
        )
        return model
    if protection is not None and given is None:
        protection.cover(root)
    else:
        protection = Protection(root, given or find_plan(root))
    if run is not None:
        protection.join_run()
    return model


@dataclasses.dataclass
class _Run:
    """The session for one format, and how far each way into the model has been profiled in it."""

    session: Session
    # Whether it began with a plan that was made for its format.
    planned: bool
    profiled: set[CallGuard] = dataclasses.field(default_factory=set)


class Protection(Pickled):
    """What stays on a protected model. It follows the format that the weights, or the caller's autocast, ask for.

    Where nothing is known of the ranges and a call passes no guard, as in an export, the model computes in fp32.
    """

    def __init__(self, model: nn.Module, plan: Plan | None) -> None:
        self.__setstate__({"model": model, "entrances": [], "plan": plan and plan.to_dict()})
        for other in {vars(module).get(PROTECTION) for module in model.modules()} - {None}:
            other.remove()  # type: ignore[union-attr]
        self.follow()
        self.cover(model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets the plan, and makes its own session on its first call."""
        return {"model": self.model, "entrances": self._guards, "plan": self.plan and self.plan.to_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model: nn.Module = state["model"]
        self._guards: list[Any] = state["entrances"]
        # The latest that is known in any 16-bit format.
        self.plan: Plan | None = state["plan"] and Plan.from_dict(state["plan"])
        self._runs: dict[Policy, _Run] = {}
        self._run: _Run | None = None
        self._weights: object = None
        self._journal = Journal(True, None)
        # Regions swap weights in and out, so calls from several threads take turns.
        self._lock = threading.RLock()

    @property
    def session(self) -> Session | None:
        return self._run.session if self._run else None

    def cover(self, module: nn.Module) -> None:
        """Guard the ways into `module`, which is the model or a part of it."""
        self._guards += put_guards_on(module, self, self._guards)
        for inner in module.modules():
            vars(inner)[PROTECTION] = self

    def join_run(self) -> bool:
        """Give the model to the active run, if there is one. That run guards it until it is removed."""
        if (run := active_session()) is None:
            return False
        self._end_run()
        entries = in_format(self.plan, _format(self.model)).entries if self.plan else ()
        run.add_auxiliary(self.model, entries=[entry for entry in entries if entry.module != EVERYWHERE])
        return registry.is_auxiliary(self.model)

    def follow(self) -> None:
        """Outside a call: after the model was moved or cast."""
        if self not in this_thread.inside and not registry.is_auxiliary(self.model):
            with self._turn():
                self._choose(can_profile=False)

    def handle(self, call: GuardedCall) -> Any:
        """Make a call that has come to one of the model's guards."""
        # In a backward pass, a call is checkpointing's repeat of an earlier one.
        if self in this_thread.inside or in_backward() or is_transformed() or registry.is_auxiliary(self.model):
            return call.run()
        if this_thread.run is not None and registry.is_measuring():
            return call.run()
        # A run takes the models that its passes call, and any that is called while it looks for them.
        active = registry.active()
        if (
            active
            and not registry.is_measuring()
            and (active.is_searching or this_thread.run is active)
            and self.join_run()
        ):
            return getattr(call.module, call.guard.method)(*call.inputs[0], **call.inputs[1])
        with self._turn():
            return call_out(call.module, lambda: self._protected(call))

    def _protected(self, call: GuardedCall) -> Any:
        guard, run = call.guard, self._choose(can_profile=True)
        session, before = run.session, run.session.plan
        if before.dtype is Policy.FP32:
            return call.run()
        # `vae.decode(z)` never calls the VAE itself, and so never enters its autocast.
        is_part = not (guard.is_method or is_entry_point(call.module, self.model))
        try:
            with session.computing(autocast=True) if is_part else contextlib.nullcontext():
                return session.call(call)
        finally:
            if session.plan is not before:
                run.profiled.add(guard)
                self._learn(before, session.plan)

    def note_tracing(self, guard: CallGuard) -> None:
        """What torch.export records is the plan as it stands, with no check."""
        if self._run and guard not in self._run.profiled and _format(self.model) is not Policy.FP32:
            how = "in fp32" if self._run.session.plan.dtype is Policy.FP32 else "under a plan that no call has checked"
            self._warn(f"is being traced {how}. Call it once on real inputs first.")

    def remove(self) -> None:
        """Take everything off the model, for a run or another protection to take it over."""
        while self._guards:
            self._guards.pop().remove()
        self._end_run()
        plan_saving.take_savers_off(self.model, self)
        for module in self.model.modules():
            if vars(module).get(PROTECTION) is self:
                del vars(module)[PROTECTION]

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, inside(self):
            yield

    def _choose(self, can_profile: bool) -> _Run:
        """Put the session for this call in force."""
        if self._weights != _weights_of(self.model):
            self._end_run()
            self._runs.clear()
        asked = _format(self.model)
        run = self._run_for(asked)
        if not (can_profile or run.planned or asked is Policy.FP32):
            run = self._run_for(Policy.FP32)
        if run is not self._run:
            self._end_run()
            self._run = run
            run.session.start(training=False, saved_plan=self)
            self._weights = _weights_of(self.model)
        return run

    def _run_for(self, asked: Policy) -> _Run:
        if asked not in self._runs:
            session = Session(AutoPrecConfig(dtype=str(asked)), device_of(self.model))
            session.add(self.model, Role.TRAINED)
            dtype = session.plan.dtype
            if self.plan is not None and dtype is not Policy.FP32:
                # A model may have got a new head since, which leaves the plan for another one.
                with contextlib.suppress(AutoPrecError):
                    session.add(self.model, Role.TRAINED, in_format(self.plan, dtype))
                    planned = dtype in (self.plan.dtype, self.plan.fast)
                    return self._runs.setdefault(asked, _Run(session, planned))
            self._runs[asked] = _Run(session, planned=False)
        return self._runs[asked]

    def _end_run(self) -> None:
        if self._run is not None:
            self._run.session.remove()
            self._run = None

    def _learn(self, before: Plan, after: Plan) -> None:
        self.plan = after
        if added := [entry for entry in after.entries if entry.policy is not before.policies.get(entry.module)]:
            lines = "".join(f"\n  {line}" for line in describe(added))
            self._journal.note("plan_change", f"widened the {type(self.model).__name__} for {after.dtype}{lines}")

    def _warn(self, message: str) -> None:
        self._journal.once("protect", f"the {type(self.model).__name__} {message}", logging.WARNING)


def _check_arguments(model: Any, plan: Any) -> None:
    if not isinstance(model, nn.Module):
        parts = [name for name, part in getattr(model, "__dict__", {}).items() if isinstance(part, nn.Module)]
        hint = f" Pass the model in it, as in protect(pipe.{parts[0]})." if parts else ""
        raise AutoPrecError(f"protect takes a torch module, not a {type(model).__name__}.{hint}")
    if isinstance(model, torch.jit.ScriptModule):
        raise AutoPrecError("a TorchScript model cannot follow a plan. Protect the module that it was made from.")
    # This refuses the kinds of model that no run takes.
    plan_saving.as_models(model)
    if not (plan is None or isinstance(plan, Plan | str | os.PathLike)):
        raise AutoPrecError(f"plan is {plan!r:.80}; give a Plan, or the path of a saved one or of its folder.")


def _weights_of(model: nn.Module) -> object:
    """Changes when the model is cast or moved, or gains or loses layers."""
    return [(weight.dtype, weight.device) for weight in model.parameters()]


def _format(model: nn.Module) -> Policy:
    """The format in which `model` would multiply if it were called now, unprotected."""
    device_type = device_of(model).type
    if torch.is_autocast_enabled(device_type):
        return _FORMATS[torch.get_autocast_dtype(device_type)]
    sizes = Counter[torch.dtype]()
    for weight in model.parameters():
        sizes[weight.dtype] += weight.numel()
    if halves := [dtype for dtype, _ in sizes.most_common() if dtype in HALVES]:
        return _FORMATS[halves[0]]
    # Between fp32 layers, a quantized one still has a format of its own.
    kinds = ((linear_kind(module), getattr(module, "compute_dtype", None)) for module in model.modules())
    dtypes = (torch.float16 if kind == "8bit" else dtype for kind, dtype in kinds if kind in ("4bit", "8bit"))
    return next((_FORMATS[dtype] for dtype in dtypes if dtype in HALVES), Policy.FP32)
