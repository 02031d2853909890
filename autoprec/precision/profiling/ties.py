"""Finding attention whose gradient hangs on rare near ties, which a few measured batches will not show.

Scores in the tens of thousands make a softmax a hard maximum. Its gradient is then zero, except in a row whose two best
scores lie within a few units, where it is huge. Rounding in any earlier layer moves the scores by more than that, so a
16-bit pass has such spikes on other batches than fp32 has.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from autoprec._compat.torch_private import TorchDispatchMode
from autoprec.backends.shards import LocalMode
from autoprec.core.figures import number
from autoprec.core.plan.plan import Entry
from autoprec.core.plan.policy import Policy
from autoprec.core.plan.profile import Profile
from autoprec.core.tensors import to_host
from autoprec.precision.profiling.meter import is_fused_attention
from autoprec.precision.profiling.probe import Batch, Prober
from autoprec.precision.profiling.tracker import Call, Tracker
from autoprec.precision.regions.models import Models

# From this usual lead of the best score on, fp16's rounding moves a score by more than 1.
_HARD = 2048
# A lead under this lets a gradient through.
_NEAR = 8
# Near ties that are rarer than this, per batch, are not worth a slower plan.
_RARE = 0.05
# Queries and keys under this give no such leads, which spares most models the pass.
_LARGE = 128
_SAMPLED_QUERIES = 64


def entries_for_ties(prober: Prober, batch: Batch, profile: Profile) -> list[Entry]:
    """fp32 for such attention and for all that runs before it. Nothing less gives it fp32's ties."""
    large = [name for name, module in profile.items() if module.linear and module.output.peak > _LARGE]
    # Two levels up, since an adapter's wrapper may lie between a projection and its attention.
    callers = _callers(large, profile)
    if not (suspects := {name for name in callers | _callers(callers, profile) if profile[name].flops}):
        return []
    ties = _Ties(suspects)
    # Without a graph, to save memory. A loss that needs one raises, but only after the model's attention has run.
    with contextlib.suppress(RuntimeError):
        prober.track(batch.forward_only(), ties)
    found = [one for rank in prober.ranks.gather(ties.findings()) for one in rank]
    if not found:
        return []
    earlier, name, lead = max(found, key=lambda one: len(one[0]))
    where = f"{name or 'the model'}, whose best scores lead by {number(lead)}"
    reason = f"any rounding up to {where}, would flip its near ties"
    return [Entry(module, Policy.FP32, "ties", reason) for module in earlier if module in profile]


def _callers(names: Collection[str], profile: Profile) -> set[str]:
    return {caller for name in names if (caller := profile[name].caller) is not None and caller in profile}


class _Ties(LocalMode, Tracker):
    """Watches the attention in the modules that it is given, over one pass."""

    def __init__(self, modules: Collection[str]) -> None:
        TorchDispatchMode.__init__(self)
        Tracker.__init__(self)
        self._modules = modules
        self._entered: dict[str, None] = {}
        # For each softmax: the modules that had begun by then, its own, the near ties to expect, and its usual lead.
        self._seen: list[tuple[list[str], str, torch.Tensor, torch.Tensor]] = []

    def findings(self) -> list[tuple[list[str], str, float]]:
        figures = to_host([figure for *_, ties, lead in self._seen for figure in (ties, lead)])
        rows = zip(self._seen, figures[::2], figures[1::2], strict=True)
        return [(earlier, name, lead) for (earlier, name, *_), ties, lead in rows if ties > _RARE]

    @contextlib.contextmanager
    def tracking(self, models: Models, recompute: Collection[nn.Module] = ()) -> Iterator[None]:
        with super().tracking(models, recompute), self:
            yield

    def entered(self, call: Call) -> None:
        self._entered[call.name] = None

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        watched = self.stack and self.stack[-1].name in self._modules
        if watched and (scores := _scores(func, args, kwargs)) is not None:
            leads = -scores.topk(2).values.diff().squeeze(-1).nan_to_num(0.0, neginf=0.0)
            by_head = leads.median(-1).values
            ties = (args[0].shape[-2] * _NEAR / by_head).where(by_head > _HARD, 0.0).sum()
            self._seen.append((list(self._entered), self.stack[-1].name, ties, by_head.max()))
        return func(*args, **kwargs)


def _scores(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Those of a sample of the queries, if the operation is attention or a softmax."""
    fused = is_fused_attention(func)
    if not (fused or func.overloadpacket.__name__ in ("_softmax", "_safe_softmax")) or args[0].ndim < 2:
        return None
    rows: torch.Tensor = args[0][..., :: max(1, args[0].shape[-2] // _SAMPLED_QUERIES), :].float()
    if fused:
        keys = args[1].float().repeat_interleave(rows.shape[-3] // args[1].shape[-3], -3)
        rows = rows @ keys.mT * (kwargs.get("scale") or rows.shape[-1] ** -0.5)
    return rows if rows.numel() and rows.shape[-1] > 1 else None
