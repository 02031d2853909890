"""Backward passes of a loop that computes its loss outside the model, where it cannot be replayed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from autoprec.planning.plan import number
from autoprec.planning.scale import MAX_SCALE, MIN_SCALE, STOCK_SCALE
from autoprec.runtime.snapshot import gradients_set_aside
from autoprec.runtime.tensors import floats, local
from autoprec.session.run import Run
from autoprec.session.tuner import SCALE_STEP

_NOT_FINITE = (
    "the loss, or its gradient at any scale, is not finite. Look for labels that are all -100, the log of zero, "
    "a division by zero, a CTC target longer than its frames, or an overflow in code outside the model's call."
)


class OpenLoop:
    def __init__(self, run: Run) -> None:
        # Set by the forward pass: whether its batch fails in fp32 too.
        self.bad_batch = False
        self._run = run
        self._losses: list[torch.Tensor] = []
        self._after_overflow = False
        # Whether warm-up may raise the scale: for the first loss, and for more if that one was tiny.
        self._may_grow = True

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        run, models = self._run, self._run.prober.models
        bad, self.bad_batch = self.bad_batch, False
        # In warm-up, and in the step after an overflow, a backward pass counts only once it has proved finite.
        careful = run.scaler.scaling and (bool(run.tuner.progress.warmup_left) or self._after_overflow)
        with models.rehearsal(), models.no_autocast():
            if bad:
                # DDP and FSDP wait for this pass, so it runs.
                self._discarded(loss, **kwargs)
            elif careful:
                self._carefully(loss, kwargs)
            else:
                run.scaler.scale(loss).backward(**kwargs)
                self._losses.append(loss.detach())
        if bad or careful:
            self._average_gradients()

    def check(self) -> None:
        """Decide the step."""
        run, scaler = self._run, self._run.scaler
        losses = run.check(self._losses)
        self._losses, self._after_overflow = [], False
        if losses:
            run.add_loss(sum(losses))
        if not all(map(math.isfinite, losses)):
            scaler.decide(skip=True)
            run.bad_batch(_NOT_FINITE, proven=False)
        elif run.lacks_gradients() or (run.cause and not losses):
            scaler.decide(skip=True)
        elif scaler.overflowed():
            self._after_overflow = True
            run.cause = f"the gradients of step {run.journal.step} were not finite."
            scaler.back_off()
            scale = f" The loss scale is now {number(scaler.get_scale())}." if scaler.scaling else ""
            run.journal.warn("scale", f"{run.cause} The step is skipped.{scale}", loss_scale=scaler.get_scale())

    def _carefully(self, loss: torch.Tensor, kwargs: dict[str, Any]) -> None:
        run = self._run
        found = self._finite_gradients(loss, {**kwargs, "retain_graph": True})
        if not (kwargs.get("retain_graph") or kwargs.get("create_graph")):
            # Only a backward pass frees the activations, which would otherwise outlive the next forward pass.
            self._discarded(loss * 0)
        if found is None:
            run.bad_batch(_NOT_FINITE, proven=False)
            return
        run.scaler.carry(1.0)
        for weight, gradient in found.items():
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        self._losses.append(loss.detach())

    def _finite_gradients(self, loss: torch.Tensor, kwargs: Any) -> dict[torch.Tensor, torch.Tensor] | None:
        """The true gradients, from a scale that holds them with headroom and is then kept. None if none does."""
        run, scaler = self._run, self._run.scaler
        scale, warming = scaler.get_scale(), bool(run.tuner.progress.warmup_left)
        may_grow, headroom = warming and self._may_grow, 2.0 ** math.floor(math.log2(run.config.headroom))
        while scale >= MIN_SCALE:
            gradients = self._discarded(loss.float() * (scale * headroom), **kwargs)
            stored = floats([local(gradient.detach()) for gradient in gradients.values()])
            ends = [end.abs().to(loss.device) for gradient in stored for end in torch.aminmax(gradient)]
            value, peak = run.prober.ranks.mean([loss.sum(), torch.stack(ends).max() if ends else loss.new_zeros(())])
            if not math.isfinite(value):
                break
            if not math.isfinite(peak):
                scale, may_grow = scale / SCALE_STEP, False
            elif may_grow and peak < 16 and scale * SCALE_STEP**2 <= MAX_SCALE:
                # Gradients this small lose their lower bits, or have vanished altogether.
                scale *= SCALE_STEP**2
            else:
                self._may_grow = scale > STOCK_SCALE
                (run.tuner if warming else scaler).set_scale(scale if peak else scaler.get_scale())
                return {weight: gradient.div_(scale * headroom) for weight, gradient in gradients.items()}
            gradients.clear()
        return None

    def _discarded(self, loss: torch.Tensor, **kwargs: Any) -> dict[torch.Tensor, torch.Tensor]:
        """Runs backward without touching the accumulated gradients, and returns its own."""
        prober = self._run.prober
        with prober.snapshots.undone(), gradients_set_aside(prober.parameters()):
            loss.backward(**kwargs)
            # DDP may hand out views of its buckets, which the next pass overwrites.
            found = {weight: weight.grad for weight in prober.parameters() if weight.grad is not None}
            return {weight: g.clone() if g._base is not None else g for weight, g in found.items()}

    def _average_gradients(self) -> None:
        """DDP reduces once for each forward pass, and that pass did not see the accumulated gradients."""
        prober = self._run.prober
        for wrapper in prober.models.ddp:
            weights = [weight for weight in wrapper.parameters() if weight.requires_grad]
            found = prober.ranks.gather({i for i, weight in enumerate(weights) if weight.grad is not None})
            for weight in (weights[index] for index in sorted(set().union(*found))):
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
                prober.ranks.average(weight.grad)


class StandInLoss:
    """A loss for warm-up when the model returns none: the same function of its outputs on every call."""

    def __init__(self, mask: Any) -> None:
        self.is_models_own = False
        self._mask = mask
        self._labels: torch.Tensor | None = None

    def __call__(self, outputs: Any) -> torch.Tensor:
        named = outputs if isinstance(outputs, Mapping) else {}
        own = named.get("loss", outputs[0] if isinstance(outputs, tuple) and outputs else outputs)
        self.is_models_own = isinstance(own, torch.Tensor) and own.ndim == 0
        if self.is_models_own:
            return own
        generator = torch.Generator().manual_seed(0)
        tensors = [tensor.float() for tensor in floats(outputs)]
        logits = named.get("logits")
        if isinstance(logits, torch.Tensor) and logits.ndim > 1 and logits.shape[-1] > 1:
            return self._cross_entropy(logits.float(), generator)
        noises = [torch.randn(t.shape, generator=generator, device="cpu").to(t.device) for t in tensors]
        terms = [(tensor * noise).mean() for tensor, noise in zip(tensors, noises, strict=True)]
        return torch.stack(terms).sum() if terms else torch.zeros(())

    def _cross_entropy(self, logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        rows = logits.flatten(0, -2)
        if self._labels is None:
            # Labels drawn from the model's own prediction give gradients like those of real ones.
            draws = torch.rand(len(rows), 1, generator=generator, device="cpu").to(rows.device)
            totals = rows.detach().softmax(-1).cumsum_(-1)
            self._labels = torch.searchsorted(totals, draws).clamp(max=rows.shape[-1] - 1).flatten()
            if isinstance(self._mask, torch.Tensor) and self._mask.shape == logits.shape[:-1]:
                self._labels[self._mask.flatten().to(rows.device) == 0] = -100
        return F.cross_entropy(rows, self._labels)
