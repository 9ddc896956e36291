"""Sentences about the calibration audits of models."""

import math
from collections.abc import Iterator, Sequence

from calibrant._analysis.calibration.audit import MASS_FOR_CALIBRATED
from calibrant._analysis.calibration.cost import find_examples, is_miscalibrated_by_class, least_cost_to_repair
from calibrant._core.results import Audit, Bucket, ModelResult, Result
from calibrant._report.blocks import LabelledText
from calibrant._report.formatting import (
    format_percent,
    format_ratio_interval,
    format_significant,
    join_names,
    sanitise,
    shorten,
    shorten_names,
)
from calibrant._report.sections import slice_text

_FLAW_BY_DIRECTION = {
    "overconfident": "it is overconfident",
    "underconfident": "it is underconfident",
    "thin tail": "its tail is too thin",
    "thick tail": "its tail is too thick",
    "uneven": "it is off in places",
}


def format_range(bucket: Bucket) -> str:
    """Return the range of probabilities that a bucket holds, as in "1e-4 to 0.001"."""
    if bucket.log10_high == -math.inf:
        return "exactly 0"

    def format_end(value: float, log10: float) -> str:
        return f"{value:g}" if log10 >= -3 or log10 == -math.inf else f"1e{round(log10)}"

    return f"{format_end(bucket.low, bucket.log10_low)} to {format_end(bucket.high, bucket.log10_high)}"


def find_flagged_buckets(audit: Audit | None) -> list[Bucket]:
    """Return the buckets that are outside the tolerance, those with the most misplaced mass first."""
    if audit is None:
        return []
    flagged = (bucket for bucket in audit.buckets if bucket.status == "outside")
    return sorted(flagged, key=lambda bucket: -abs(bucket.observed - bucket.expected))


def list_bucket_contents(bucket: Bucket) -> str:
    """Return the outcomes and the documents that add most to a flagged bucket, or "" if they are not known."""
    parts = []
    if bucket.outcomes:
        parts.append(", ".join(repr(shorten(row["outcome"], 40)) for row in bucket.outcomes))
    if documents := ", ".join(shorten(row["document"], 24) for row in bucket.documents[:3]):
        parts.append(f"documents {documents}")
    return sanitise("; ".join(parts))


def find_miscalibrated_fields(name: str, result: Result) -> list[str]:
    """Return the fields that have a slice in which this model is miscalibrated."""
    return [field.name for field in slice_text.group_by_field(result) if field.find_miscalibrated(name)]


def describe_audits(
    name: str, model: ModelResult, tolerance: float, miscalibrated_fields: Sequence[str] = (), *, brief: bool = False
) -> Iterator[LabelledText]:
    """Yield a sentence on a model's audit by probability, and one on its audit by class if it has that."""
    yield "audit", sanitise(_describe_pooled_audit(name, model, tolerance, miscalibrated_fields, brief=brief))
    if model.classes:
        yield "classes", sanitise(slice_text.describe_class_audit(name, model.classes, tolerance))


def _describe_pooled_audit(
    name: str, model: ModelResult, tolerance: float, miscalibrated_fields: Sequence[str], *, brief: bool
) -> str:
    """Return a sentence on a model's audit over all the data."""
    audit = model.calibration
    if audit is None:
        return f"{name} could not be audited."
    if audit.verdict == "miscalibrated":
        return _describe_miscalibration(name, model, audit, brief=brief)
    fields = ["class", *miscalibrated_fields] if is_miscalibrated_by_class(model) else miscalibrated_fields
    if fields:
        return f"{name} is miscalibrated by {' and by '.join(fields)}, though no pooled bucket is clearly off."
    if audit.verdict == "calibrated":
        return f"{name} is calibrated: within {tolerance:.0%} on {format_percent(audit.mass_inside)} of the mass."
    if brief:
        return f"{name} is inconclusive: no bucket is clearly off."
    if audit.mass_inside >= MASS_FOR_CALIBRATED and audit.rare_ratio is not None:
        return (
            f"{name} is inconclusive: it is within {tolerance:.0%} on {format_percent(audit.mass_inside)} of the mass, "
            f"but its rare outcomes come {format_ratio_interval(audit.rare_ratio)} times as often as it predicts."
        )
    cost = f" The gaps cost under {audit.cost.high:.2g} nats." if 0 < audit.cost.high < math.inf else ""
    return (
        f"{name} is inconclusive: no bucket is clearly off, but too few are known to be within {tolerance:.0%}.{cost}"
    )


def _describe_miscalibration(name: str, model: ModelResult, audit: Audit, *, brief: bool) -> str:
    """Return a sentence on how a model errs and what that costs, and unless `brief`, one on an example bucket.

    If the model gives probability 0 to some of the data, it says only that.
    """
    assert audit.direction is not None
    rarest = audit.buckets[-1]
    if rarest.log10_high == -math.inf and rarest.observed:
        return f"{name} is miscalibrated: it gives probability 0 to {format_percent(rarest.observed)} of the data."
    flaw = _FLAW_BY_DIRECTION[audit.direction]
    text = f"{name} is miscalibrated: {flaw}, at a cost of {format_significant(audit.cost)} nats"
    loss = math.log(model.perplexity.mean)
    if 0 < loss < 1:  # A number of nats is then no guide to how much that is.
        text += f", which is {audit.cost.mean / loss:.1%} of its log loss"
    is_trivial = audit.cost.high < least_cost_to_repair(model)
    text += ". That is only the part of its error that the buckets show." if is_trivial else "."
    if brief:
        return text
    bucket = _choose_example_bucket(audit)
    return (
        f"{text} Outcomes that it gives {format_range(bucket)} make up {format_percent(bucket.observed)} of the data, "
        f"and it expects {format_percent(bucket.expected)}."
    )


def _choose_example_bucket(audit: Audit) -> Bucket:
    """Return, of the flagged buckets that show the audit's direction, the one with the most misplaced mass.

    If the flaw is a thin or a thick tail, one of probabilities up to 0.1 is preferred.
    """
    assert audit.direction is not None
    examples = find_examples(audit.buckets, audit.direction)
    is_of_tail = audit.direction in ("thin tail", "thick tail")
    return max(examples, key=lambda bucket: (is_of_tail and bucket.high <= 0.1, abs(bucket.observed - bucket.expected)))


def describe_other_audits(names: list[str], result: Result) -> str:
    """Return one sentence on the audits of the models that get no sentence of their own."""
    labels = shorten_names(result.models)
    audits = {name: result.models[name].calibration for name in names}
    costs = {name: audit.cost.mean for name, audit in audits.items() if audit and audit.verdict == "miscalibrated"}
    parts = []
    if costs:
        worst = max(costs, key=costs.__getitem__)
        cost = f"{costs[worst]:.3g} nats ({labels[worst]})"
        if len(costs) == 1:
            parts.append(f"1 is miscalibrated, costing {cost}")
        elif len(costs) < len(names):
            parts.append(f"{len(costs)} are miscalibrated, costing up to {cost}")
        else:
            parts.append(f"{'both' if len(names) == 2 else 'all'} are miscalibrated, costing up to {cost}")
    flagged_classes = {
        labels[name]: len(slice_text.find_flagged_classes(classes.items))
        for name in names
        if (classes := result.models[name].classes) and classes.verdict == "miscalibrated"
    }
    if flagged_classes:
        most_first = sorted(flagged_classes.items(), key=lambda label_and_count: -label_and_count[1])
        listed = [f"{label} ({count:,} flagged)" if count else label for label, count in most_first]
        parts.append(f"classes are off in {join_names(listed)}")
    if off_in_slice := [
        labels[name] for name in names if name not in costs and find_miscalibrated_fields(name, result)
    ]:
        parts.append(f"a slice is off in {join_names(off_in_slice)}")
    if unaudited := sum(audit is None for audit in audits.values()):
        parts.append(f"{unaudited} could not be audited")
    return f"Of the other {len(names)}, {'; '.join(parts) or 'none is shown to be miscalibrated'}."
