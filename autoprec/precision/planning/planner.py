"""From measured ranges to plan entries: the cheapest policy in which each module's values fit."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from autoprec.core.figures import number
from autoprec.core.plan.names import role
from autoprec.core.plan.plan import Entry, Layer, Plan
from autoprec.core.plan.policy import FP16_MAX, FP16_MIN_NORMAL, Policy, width
from autoprec.core.plan.profile import INPUT, OUTPUT, RAISE, ModuleProfile, Profile, Site, operation

# A tensor counts as underflowing when fp16's lower end costs it more than this relative error.
MAX_UNDERFLOW = 0.02

# These pass a large value on. Once its source is wide they are too, by type promotion.
_CARRIERS = {"add", "cat", "clamp", "clone", OUTPUT}
# Run on an fp16 tensor and not in fp32, these are a model's way of hiding an overflow.
_HIDERS = {"clamp", "clip", "nan_to_num"}
_WORDS = {"bmm": "a matrix product", "mul": "a product", "add": "a sum", INPUT: INPUT, OUTPUT: OUTPUT}


@dataclasses.dataclass(frozen=True)
class Planner:
    """Widens a plan for range. Each `cover_` method returns the plan with one kind of finding dealt with."""

    # A value counts as too large from fp16's largest divided by this.
    headroom: float
    allow_bf16: bool

    def cover_products(self, plan: Plan, profile: Profile) -> Plan:
        """Widen the layers whose product has too large an input or output. That needs no trace."""
        hot = [
            (name, site)
            for name, module in profile.items()
            if module.leaf and module.flops and plan.fast is Policy.FP16
            for site in (OUTPUT, INPUT)
            if self._is_hot(module, site)
        ]
        return plan.widened(self._overflows(profile, hot))

    def cover_underflow(self, plan: Plan, profile: Profile) -> Plan:
        """Widen the layers whose weights or outputs sink below fp16's range."""
        entries = []
        for name, module in profile.items():
            for what, values in (("output", module.output), ("weights", module.weight)):
                if plan.fast is Policy.FP16 and module.flops and values.underflow() > MAX_UNDERFLOW:
                    reason = f"{what} around {values.rms:.1e}; fp16 fades out below {FP16_MIN_NORMAL:.1e}"
                    entries.append(Entry(name, self.remedy(module), "underflow", reason, {"rms": values.rms}))
        return plan.widened(entries)

    def cover_operations(self, plan: Plan, profile: Profile, in_fp16: Collection[Site]) -> Plan:
        """Widen modules with a site that is too large and, under `plan`, ran in fp16.

        Sources go first, then the first carrier of each role: a wide value stays wide by itself, so most
        later sites need nothing. Call again with a new trace until the plan stops changing.
        """
        sites = [(name, site) for name, site in in_fp16 if name in profile]
        hot = [(name, site) for name, site in sites if self._is_hot(profile[name], site)]
        sources = [(n, site) for n, site in hot if profile[n].leaf or operation(site) not in _CARRIERS]
        widened = plan.widened(self._overflows(profile, sources))
        if widened != plan:
            return widened
        reason = "clamps fp16 values, which would hide an overflow"
        carriers = self._overflows(profile, hot) + [
            Entry(name, Policy.FP32, "clamp", reason)
            for name, site in sites
            if operation(site) in _HIDERS and site not in profile[name].peaks
        ]
        policies = plan.policies
        tried = {role(name) for name in policies}
        first: dict[str, Entry] = {}
        for entry in carriers:
            if entry.module not in policies:
                first.setdefault(entry.module if role(entry.module) in tried else role(entry.module), entry)
        return plan.widened(first.values())

    def cover_faults(self, plan: Plan, profile: Profile, faults: Iterable[Site]) -> Plan:
        """Widen modules that gave an infinity, a NaN or an exception where fp32 gives none."""
        policies = plan.policies
        entries = []
        for name, site in faults:
            reason = f"`{operation(site)}` leaves the range of {plan.fast}, and is finite in fp32"
            reason = f"raises an exception in {plan.fast}, and none in fp32" if site == RAISE else reason
            # A module that fails in fp32 was handed a broken value by its caller.
            while policies.get(name) is Policy.FP32 and (caller := profile[name].caller) is not None:
                name = caller
            # Each time that a module fails, it goes up a step.
            old = policies.get(name, plan.fast)
            steps = [self._forward_remedy(profile[name]), self.remedy(profile[name]), Policy.FP32]
            steps = steps[2:] if site == RAISE else steps if plan.fast is Policy.FP16 else steps[1:]
            policy = next((step for step in steps if width(step, plan.fast) > width(old, plan.fast)), Policy.FP32)
            entries.append(Entry(name, policy, "overflow", reason, {"limit": FP16_MAX}))
        return plan.widened(entries)

    def has_hot_operations(self, profile: Profile) -> bool:
        """Whether any value in the profile is too large for fp16."""
        return any(self._is_hot(module, site) for module in profile.values() for site in module.peaks)

    def remedy(self, module: ModuleProfile) -> Policy:
        """The cheapest policy with fp32's range, for operands, results and gradients."""
        return Policy.RESCALED if module.linear else Policy.BF16 if self.allow_bf16 else Policy.FP32

    def _forward_remedy(self, module: ModuleProfile) -> Policy:
        """The cheapest policy for a module that overflows. Of a linear layer, it is often only the result."""
        operands_fit = not self._is_hot(module, INPUT) and module.weight.peak <= FP16_MAX / self.headroom
        result_alone = module.linear and operands_fit and self._is_hot(module, OUTPUT)
        return Policy.FP32_RESULT if result_alone else self.remedy(module)

    def _is_hot(self, module: ModuleProfile, site: str) -> bool:
        return module.peaks.get(site, 0.0) > FP16_MAX / self.headroom

    def _overflows(self, profile: Profile, sites: Iterable[Site]) -> list[Entry]:
        """An entry for each module in `sites`, with its largest value as the reason."""
        worst: dict[str, str] = {}
        for name, site in sites:
            if name not in worst or profile[name].peaks[site] > profile[name].peaks[worst[name]]:
                worst[name] = site
        entries = []
        for name, site in worst.items():
            peak = profile[name].peaks[site]
            what = _WORDS.get(operation(site), f"`{operation(site)}`")
            near = f"within {self.headroom:g}x of fp16's end at" if peak <= FP16_MAX else "and fp16 ends at"
            reason = f"{what} reaches {number(peak)}, {near} {number(FP16_MAX)}"
            figures = {"peak": peak, "limit": FP16_MAX / self.headroom}
            entries.append(Entry(name, self._forward_remedy(profile[name]), "overflow", reason, figures))
        return entries


def with_overrides(plan: Plan, globs: Mapping[str, str], formats: Mapping[str, str]) -> Plan:
    """`plan` with each module in `globs` pinned to its glob's format."""
    pinned = [Entry(name, Policy(formats[g]), "override", f"override {g!r}") for name, g in globs.items()]
    kept = [entry for entry in plan.entries if entry.module not in globs]
    return plan.with_entries([*kept, *pinned])


def with_ranges(plan: Plan, profile: Profile) -> Plan:
    """`plan` with the ranges of `profile` folded into those that it holds for reports."""
    layers = {layer.module: layer for layer in plan.layers}
    for name, module in profile.items():
        if module.flops or module.output.samples or name in plan.policies:
            # A module with weights is judged by its output: a norm's squares are large by design.
            peak = module.output.peak if module.output.samples else max(module.peaks.values(), default=0.0)
            low = module.output.low or peak
            new = Layer(name, module.linear, module.flops, low, peak, module.gradient.low, module.gradient.peak)
            old = layers.get(name, new)
            layers[name] = dataclasses.replace(
                new,
                activation_peak=max(old.activation_peak, new.activation_peak),
                gradient_low=new.gradient_low or old.gradient_low,
                gradient_peak=max(old.gradient_peak, new.gradient_peak),
            )
    return dataclasses.replace(plan, layers=tuple(layers.values()))
