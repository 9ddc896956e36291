"""An audit in words."""

import math
from collections.abc import Iterator, Sequence

from calibrant._analysis.calibration.cost import WORTH_REPAIR, is_off_by_class
from calibrant._core.results import Audit, Bucket, ModelResult, Result
from calibrant._report.numbers import figures, listed, percent, safe, short_names, shortened
from calibrant._report.sections import slice_text

_FLAWS = {
    "overconfident": "it is overconfident",
    "underconfident": "it is underconfident",
    "thin tail": "its tail is too thin",
    "thick tail": "its tail is too thick",
    "uneven": "it is off in places",
}


def span(bucket: Bucket) -> str:
    """The probabilities that a bucket holds."""
    if bucket.log10_high == -math.inf:
        return "exactly 0"

    def end(value: float, log10: float) -> str:
        return f"{value:g}" if log10 >= -3 or log10 == -math.inf else f"1e{round(log10)}"

    return f"{end(bucket.low, bucket.log10_low)} to {end(bucket.high, bucket.log10_high)}"


def flagged(audit: Audit | None) -> list[Bucket]:
    """The buckets outside the tolerance, those with the most misplaced mass first."""
    buckets = audit.buckets if audit else ()
    return sorted((b for b in buckets if b.status == "outside"), key=lambda b: -abs(b.observed - b.expected))


def behind(bucket: Bucket) -> str:
    """The outcomes and the documents behind a flagged bucket."""
    outcomes = ", ".join(repr(shortened(row["outcome"], 40)) for row in bucket.outcomes)
    documents = ", ".join(shortened(row["document"], 24) for row in bucket.documents[:3])
    return safe("; ".join(filter(None, (outcomes, f"documents {documents}" if documents else ""))))


def _example(audit: Audit) -> Bucket:
    """A flagged bucket that shows the audit's direction."""
    worst = flagged(audit)
    if audit.direction not in ("thin tail", "thick tail"):
        return worst[0]
    alike = [b for b in worst if (b.observed > b.expected) == (audit.direction == "thin tail")]
    return next((b for b in alike if b.high <= 0.1), alike[0])


def _miscalibrated(name: str, audit: Audit, *, brief: bool) -> str:
    assert audit.direction is not None
    if (last := audit.buckets[-1]).log10_high == -math.inf and last.observed:
        return f"{name} is miscalibrated: it gives probability 0 to {percent(last.observed)} of the data."
    text = f"{name} is miscalibrated: {_FLAWS[audit.direction]}, at a cost of {figures(audit.cost)} nats"
    text += ", so the gaps between its buckets matter little." if audit.cost.high < WORTH_REPAIR else "."
    if brief:
        return text
    bucket = _example(audit)
    return (
        f"{text} Outcomes that it gives {span(bucket)} make up {percent(bucket.observed)} of the data, and it expects "
        f"{percent(bucket.expected)}."
    )


def of_model(
    name: str, model: ModelResult, tolerance: float, fields: Sequence[str] = (), *, brief: bool = False
) -> Iterator[tuple[str, str]]:
    """Labelled sentences on its audits. `fields` are those by which some slice is miscalibrated."""
    yield "audit", safe(_pooled(name, model, tolerance, fields, brief=brief))
    if model.classes:
        yield "classes", safe(slice_text.class_sentence(name, model.classes, tolerance))


def _pooled(name: str, model: ModelResult, tolerance: float, fields: Sequence[str], *, brief: bool) -> str:
    if (audit := model.calibration) is None:
        return f"{name} could not be audited."
    if audit.verdict == "miscalibrated":
        return _miscalibrated(name, audit, brief=brief)
    if ways := ["class", *fields] if is_off_by_class(model) else fields:
        return f"{name} is miscalibrated by {' and by '.join(ways)}, though no pooled bucket is clearly off."
    if audit.verdict == "calibrated":
        return f"{name} is calibrated: within {tolerance:.0%} on {percent(audit.mass_inside)} of the mass."
    if brief:
        return f"{name} is inconclusive: no bucket is clearly off."
    cost = f" The gaps cost under {audit.cost.high:.2g} nats." if 0 < audit.cost.high < math.inf else ""
    return (
        f"{name} is inconclusive: no bucket is clearly off, but too few are known to be within {tolerance:.0%}.{cost}"
    )


def off_by(name: str, result: Result) -> list[str]:
    """The fields by which some slice is miscalibrated."""
    return [field.name for field in slice_text.fields_of(result) if slice_text.miscalibrated_in(field, name)]


def of_the_others(names: list[str], result: Result) -> str:
    """One sentence on the audits of these models."""
    short, audits = short_names(result.models), {name: result.models[name].calibration for name in names}
    costs = {name: audit.cost.mean for name, audit in audits.items() if audit and audit.verdict == "miscalibrated"}
    otherwise = [
        name for name in names if name not in costs and (is_off_by_class(result.models[name]) or off_by(name, result))
    ]
    lacking = [name for name, audit in audits.items() if audit is None]
    parts = []
    if costs:
        worst = max(costs, key=costs.__getitem__)
        count = ("both" if len(names) == 2 else "all") if len(costs) == len(names) > 1 else len(costs)
        verb, most = ("is", "") if len(costs) == 1 else ("are", "up to ")
        parts.append(f"{count} {verb} miscalibrated, costing {most}{costs[worst]:.3g} nats ({short[worst]})")
    if otherwise:
        parts.append(f"a class or a slice is off in {listed([short[name] for name in otherwise])}")
    if lacking:
        parts.append(f"{len(lacking)} could not be audited")
    return f"Of the other {len(names)}, {'; '.join(parts) or 'none is shown to be miscalibrated'}."
