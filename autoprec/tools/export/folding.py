"""Finds the folding for a model and applies it in place, or says why there is none."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from autoprec.core.config import AutoPrecConfig
from autoprec.core.console import count, note
from autoprec.core.figures import number
from autoprec.core.plan.names import abbreviate
from autoprec.errors import AutoPrecError, name_some
from autoprec.tools.export.exponents import Demands, Part, Place
from autoprec.tools.export.flow import Flow, flags
from autoprec.tools.export.settings import Setting, marked_settings
from autoprec.tools.export.solver import Solution, lag, obstacles, solve
from autoprec.tools.inspection.batches import Keywords
from autoprec.tools.inspection.inference import Ranges

HEADROOM = AutoPrecConfig().headroom
"""A model whose activations stay this many times below fp16's limit is left as it is."""

# An epsilon that moves its norm's output by less than this is not worth naming.
_NOTICEABLE = 1e-3


class Refusal(AutoPrecError):
    """The model cannot be made right in plain fp16."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}\nNothing was written. To run this model in fp16, load it as it is and call "
            "autoprec.protect(model), which widens only the modules that need it."
        )


@dataclasses.dataclass(frozen=True)
class Folding:
    before: Ranges
    weights: tuple[str, ...] = ()
    """The names of those that were multiplied."""
    settings: tuple[str, ...] = ()
    lagging: tuple[str, ...] = ()
    """The norms whose epsilon could not be scaled with their input."""


def fold_model(model: Any, batches: Sequence[Keywords]) -> Folding:
    """Multiply an fp32 model's weights so that its values on these batches fit fp16. Its config changes too."""
    flow = Flow(model)
    with marked_settings(model) as marks:
        for done, batch in enumerate(batches):
            if done % 4 == 0:
                note(f"tracing the data flow: batch {done + 1} of {len(batches)}")
            flow.run(batch)
    before = Ranges.of(flow)
    if not before.overflowing and (before.headroom >= HEADROOM or flow.idle_modules()):
        return Folding(before)
    if idle := flow.idle_modules():
        raise Refusal(
            f"values overflow in {listed(before.overflowing)}, but the sample never reaches {listed(idle)}, which a "
            "folding could break unnoticed. Pass --data with inputs that reach them."
        )
    demands = flow.finish()
    settings = {epsilon: marks[epsilon.value] for epsilon in demands.epsilons if epsilon.value in marks}
    note(f"choosing powers of two for {count(len(flow.weights), 'weight')}")
    solution = solve(demands, settings)
    if solution is None:
        raise Refusal(_no_folding(demands))
    lagging = [
        epsilon.module
        for epsilon, share in demands.epsilons.items()
        if share * abs(2 ** lag(epsilon, settings).value(solution) - 1) > _NOTICEABLE
    ]
    changed = [setting for setting in solution if isinstance(setting, Setting)]
    for setting in changed:
        setting.write(model.config, setting.read(model.config) * 2.0 ** solution[setting])
    return Folding(before, _multiply(flow.weights, solution), tuple(map(str, changed)), tuple(dict.fromkeys(lagging)))


def listed(modules: Sequence[str]) -> str:
    return name_some(abbreviate(modules), limit=6)


def _multiply(weights: dict[str, torch.Tensor], solution: Solution) -> tuple[str, ...]:
    by_weight: dict[str, list[Part]] = {}
    for part in solution:
        if isinstance(part, Part):
            by_weight.setdefault(part.weight, []).append(part)
    for name, parts in by_weight.items():
        weight, first = weights[name].detach(), parts[0]
        factors = torch.tensor(2.0 ** solution[first])
        # Parts that overlap have the same power, and a part that is not a slice along one dimension overlaps all.
        if all(part.channels is not None and part.dim == first.dim for part in parts):
            factors = torch.ones(weight.shape[first.dim])
            for part in parts:
                factors[flags(part.channels or b"")] = 2.0 ** solution[part]
            factors = factors.view(-1, *[1] * (weight.dim() - first.dim - 1))
        weight.mul_(factors.to(weight.device))
        if first.offset:
            weight.add_(first.offset * (float(factors) - 1))
    return tuple(by_weight)


def _no_folding(demands: Demands) -> str:
    found = obstacles(demands)
    reach = f"reach {number(max(found.peaks.values()))}" if found.peaks else "do not fit"
    where = f" in {listed(list(found.peaks))}" if found.peaks else ""
    reasons = [f"\n  {reason}" for reason in _reasons(found.places)]
    why = f" Their scale matters to:{''.join(reasons)}" if reasons else " No saved weight sets their scale."
    return f"no exact folding exists. Values{where} {reach}, and fp16 ends at 65,504.{why}"


def _reasons(places: Sequence[Place]) -> list[str]:
    modules: dict[str, list[str]] = {}
    for place in places:
        modules.setdefault(place.operator, []).append(place.module)
    return [_reason(operator, names) for operator, names in modules.items()]


def _reason(operator: str, modules: Sequence[str]) -> str:
    if operator == "add":
        operator = "a sum with values that no saved weight scales"
    operator = "attention" if "scaled_dot_product" in operator else operator.strip("_")
    return f"{operator}, in {listed(modules)}" if any(modules) else operator
