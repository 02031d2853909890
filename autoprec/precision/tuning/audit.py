"""The audit: will this run's gradients reach its optimizer?"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from autoprec._compat.pickles import Pickled
from autoprec.core.journal import Journal
from autoprec.core.own_errors import tolerated
from autoprec.core.plan.names import abbreviate, is_adapter
from autoprec.core.tensors import floats
from autoprec.errors import name_some
from autoprec.precision.gradients import Gradients
from autoprec.precision.profiling.probe import Batch, Prober, Reference
from autoprec.precision.profiling.rounded import rounded_buffers
from autoprec.precision.profiling.tracker import Call, Tracker
from autoprec.precision.regions.models import Models

_CLIPPED = 128


class Audit:
    """It acts only where no weight that an optimizer holds gets a gradient, so that stock would fail or learn nothing.

    There it repairs what has only one sensible repair, and otherwise stops the run. Of anything else it warns once.
    """

    def __init__(self, prober: Prober, journal: Journal) -> None:
        self._prober, self._journal = prober, journal
        self.coverage_is_known = False
        self._scaled: tuple[object, torch.Tensor] | None = None
        self._repairs: list[RemovableHandle] = []

    def check_weights(self) -> None:
        """What can be told without a batch."""
        gradients = self._prober.gradients
        if gradients.optimizers and not any(weight.requires_grad for weight in gradients.held):
            self._rebind()
        if self.coverage_is_known:
            _warn_of_left_out(self._prober.models, gradients, self._journal)

    def check_coverage(
        self,
        batch: Batch | None,
        missing: Collection[int] | None = None,
        is_conclusive: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Do the optimizers' weights get gradients? True if a repair has changed that, for which it may need `batch`.

        `missing` has the ids of those that get none, if the gradients that they hold now do not tell. A batch that
        reaches nothing counts only if it `is_conclusive`. After one that counts, this does nothing.
        """
        if self.coverage_is_known:
            return False
        prober, journal = self._prober, self._journal
        held = [weight for weight in prober.gradients.held if weight.requires_grad]
        if missing is None:
            idle = prober.ranks.gather({index for index, weight in enumerate(held) if weight.grad is None})
            missing = {id(held[index]) for index in set.intersection(*idle)}
        if any(id(weight) not in missing for weight in held):
            self.coverage_is_known = True
            _warn_of_idle_weights(prober.models, prober.gradients, missing, journal)
            return False
        if not all(prober.ranks.gather(is_conclusive())):
            return False
        # A model that cannot be measured gets no repair, and is judged all the same.
        with tolerated():
            if self._rebind() or (batch is not None and held and self._reconnect(batch, missing)):
                return True
        raise journal.stop(_why_nothing_trains(prober.models, prober.gradients))

    def note_scaled_gradients(self) -> None:
        """The script is about to see them with the loss scale."""
        gradients = self._prober.gradients
        self._scaled = gradients.versions(), gradients.size(self._prober.ranks.device)

    def check_clipping(self) -> None:
        """Has the script shrunk the gradients since `note_scaled_gradients`, by far more than averaging would?"""
        gradients, scaled, self._scaled = self._prober.gradients, self._scaled, None
        if not (scaled and gradients.exist and scaled[0] != gradients.versions()):
            return
        if 0 < gradients.size(self._prober.ranks.device) * _CLIPPED < scaled[1]:
            self._journal.once(
                "audit",
                "the gradients were clipped while they still carried the loss scale, which leaves updates that are "
                "thousands of times too small. Call scaler.unscale_(optimizer) before clipping, or under accelerate, "
                "clip with accelerator.clip_grad_norm_.",
                logging.WARNING,
            )

    def check_reference(self, reference: Reference, in_warm_up: bool) -> None:
        """Say what a comparison with `reference` cannot see."""
        if reference.unverified:
            self._journal.once(
                "unverified",
                f"{name_some(abbreviate(reference.unverified))} cannot run in fp32, as "
                "with a kernel that takes only 16-bit inputs. Such modules run in 16 bits in the reference too, so "
                "they are not verified and cannot be widened. The rest of the model is verified.",
                logging.WARNING,
                key="half only",
            )
        if in_warm_up and (rounded := rounded_buffers(self._prober.models.modules)):
            dtype = next(iter(rounded.values()))
            self._journal.once(
                "audit",
                f"buffers have been rounded to 16 bits, as model.to({dtype}) does: {name_some(abbreviate(rounded))}. "
                "With rotary frequencies, that puts the gradients of long rows several percent off. The plan's "
                "gradient error leaves that out, and no plan can undo it. If the model was cast, load it again with "
                f"from_pretrained(..., dtype={dtype}) and no cast afterwards, or cast only its parameters.",
                logging.WARNING,
            )

    @property
    def repairs(self) -> int:
        return len(self._repairs)

    def remove_repairs(self) -> None:
        while self._repairs:
            self._repairs.pop().remove()
        self.coverage_is_known = False

    def _rebind(self) -> bool:
        """Give an optimizer that was built too early the weights that train now, if their learning rate is clear."""
        if self._prober.models.backend.has_engine:
            return False
        gradients, known = self._prober.gradients, set(self._prober.models.named_parameters().values())
        groups = [group for optimizer in gradients.optimizers for group in optimizer.param_groups]
        # What the optimizers hold in vain: parameters that were since frozen, or replaced.
        stale = [(g, w) for g in groups for w in g["params"] if not w.requires_grad or w not in known]
        missing = _left_out(self._prober.models, gradients)
        if not missing or len(stale) < len(gradients.held) or len({float(g["lr"] or 0) for g, _ in stale}) != 1:
            return False
        replaced = sorted(weight.ndim for _, weight in stale if weight.requires_grad)
        if replaced and replaced != sorted(weight.ndim for weight in missing.values()):
            return False
        for name, weight in missing.items():
            # Groups often differ only in weight decay, which matrices get and vectors do not.
            group = next((group for group, old in stale if old.ndim == weight.ndim), stale[0][0])
            group["params"].append(weight)
            group.get("param_names", []).append(name)
        gradients.refresh()
        cause = "they replaced those that it held" if replaced else "it was built before them, as before get_peft_model"
        self._journal.warn(
            "audit",
            f"the optimizer held nothing that trains, and lacked {len(missing)} trainable parameters "
            f"({name_some(list(missing))}): {cause}. They are now rebound to it.",
        )
        return True

    def _reconnect(self, batch: Batch, missing: Collection[int]) -> bool:
        """Repair reentrant checkpoints whose inputs need no gradient: torch then gives their parameters none."""
        prober, flow = self._prober, _Flow(missing)
        prober.track(batch, flow)
        sources = sorted({name for names in prober.ranks.gather(flow.sources) for name in names})
        if not sources:
            return False
        hooks = [prober.models.modules[name].register_forward_hook(_require_gradient) for name in sources]
        still_missing = prober.reference(batch).without_gradient
        if len(still_missing) >= len(missing):
            for hook in hooks:
                hook.remove()
            return False
        self._repairs += hooks
        self._journal.warn(
            "audit",
            "reentrant checkpointing had cut trainable parameters off from the loss, because its inputs came from "
            f"frozen layers. Repaired: the output of {name_some(sources)} now requires a gradient.",
        )
        return True


def _left_out(models: Models, gradients: Gradients) -> dict[str, torch.Tensor]:
    """The trainable weights of the run's models that no optimizer holds."""
    held = set(map(id, gradients.held))
    return {name: w for name, w in models.named_parameters().items() if w.requires_grad and id(w) not in held}


def _frozen_adapters(model: nn.Module) -> str | None:
    """If all of the model's adapters are frozen: that, and how it comes about."""
    adapters = {name: weight for name, weight in model.named_parameters() if is_adapter(name)}
    if not adapters or any(weight.requires_grad for weight in adapters.values()):
        return None
    configs = getattr(model, "peft_config", None) or {}
    which = f" of adapter {', '.join(map(repr, configs))}" if configs else ""
    if any(getattr(config, "inference_mode", False) for config in configs.values()):
        fix = "PeftModel.from_pretrained loads adapters for inference. Pass is_trainable=True."
    else:
        fix = (
            "prepare_model_for_kbit_training freezes them when it runs after get_peft_model, as when a notebook "
            "cell runs twice. Load the model again and leave that call out, since autoprec does not need it, "
            "or make it before get_peft_model."
        )
    return f"all {len(adapters)} tensors{which} are frozen ({name_some(list(adapters), 1)}).\n{fix}"


def _why_nothing_trains(models: Models, gradients: Gradients) -> str:
    weights, held = models.named_parameters(), set(map(id, gradients.held))
    if idle := [name for name, weight in weights.items() if weight.requires_grad and id(weight) in held]:
        return f"nothing would be trained: all {len(idle)} trainable parameters {_cut_off(idle)}"
    if missing := _left_out(models, gradients):
        return (
            f"nothing would be trained: {len(missing)} trainable parameters are missing from the optimizer "
            f"({name_some(list(missing))}), and the loss depends on none that it holds. Build the optimizer after "
            "the model's last change, from the parameters that are to train."
        )
    if frozen := next(filter(None, map(_frozen_adapters, models.roots)), None):
        return f"nothing would be trained: {frozen}"
    return (
        f"nothing would be trained: all {len(weights)} parameters are frozen ({name_some(list(weights))}). "
        "Call requires_grad_(True) on those to train, or add an adapter."
    )


def _warn_of_idle_weights(models: Models, gradients: Gradients, missing: Collection[int], journal: Journal) -> None:
    """The run learns something. The rest may well be meant as it is."""
    if models.roots and (frozen := _frozen_adapters(models.roots[0])):
        journal.once("audit", f"if the adapters are meant to train: {frozen}", logging.WARNING)
    left_out = _warn_of_left_out(models, gradients, journal)
    weights = models.named_parameters().items()
    trainable = {name: weight for name, weight in weights if weight.requires_grad and name not in left_out}
    idle = [name for name, weight in trainable.items() if id(weight) in missing]
    adapters = set(filter(is_adapter, trainable))
    # Each of several optimizers may have a loss of its own.
    if len(gradients.optimizers) > 1 or not idle:
        return
    if adapters and adapters <= set(idle):
        journal.once("audit", f"the adapters do not train: {len(idle)} parameters {_cut_off(idle)}", logging.WARNING)
    else:
        journal.once(
            "audit",
            f"{len(idle)} of {len(trainable)} trainable parameters are idle, with no gradient from the first "
            f"batch: {name_some(abbreviate(idle))}. That is normal for experts or a tower that only some batches use.",
        )


def _warn_of_left_out(models: Models, gradients: Gradients, journal: Journal) -> Collection[str]:
    if left_out := _left_out(models, gradients):
        message = (
            f"{len(left_out)} trainable parameters are in no optimizer, and do not change: "
            f"{name_some(abbreviate(left_out))}. If that is meant, requires_grad_(False) on them saves time and memory."
        )
        journal.once("audit", message, logging.WARNING, key="left out")
    return left_out


def _cut_off(names: Sequence[str]) -> str:
    return (
        f"are cut off from the loss ({name_some(abbreviate(names))}). Either they are off the loss path, as a vision "
        "tower is with text-only data: put the adapters on modules that this data runs through (target_modules). Or "
        "no_grad(), detach() or a reentrant checkpoint lies between them and the loss: remove it, or pass "
        "use_reentrant=False."
    )


class _GradientSource(Pickled):
    """A forward hook that makes a frozen layer's output require a gradient."""

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if torch.is_grad_enabled() and isinstance(output, torch.Tensor) and not output.requires_grad:
            # A copy, because the caller may change it in place, which autograd refuses for a leaf.
            return output.detach().requires_grad_().clone()
        return None


_require_gradient = _GradientSource()


class _Flow(Tracker):
    """Finds the last frozen layer before each stretch in which trainable layers ran without a graph."""

    def __init__(self, missing: Collection[int]) -> None:
        super().__init__()
        self.sources: list[str] = []
        self._missing = missing
        self._last: str | None = None

    def left(self, call: Call, output: Any) -> None:
        weights = list(call.module.parameters(recurse=False))
        if not torch.is_grad_enabled():
            if self._last is not None and any(id(weight) in self._missing for weight in weights):
                self.sources.append(self._last)
        elif weights and isinstance(output, torch.Tensor) and next(floats(output), None) is not None:
            self._last = None if output.requires_grad else call.name
