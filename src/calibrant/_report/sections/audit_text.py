"""Sentences about the calibration audits of models."""

import math
from collections.abc import Iterator, Sequence

from calibrant._analysis.calibration.audit import MASS_FOR_CALIBRATED
from calibrant._analysis.calibration.cost import find_direction, find_examples, least_cost_to_repair
from calibrant._core.results import Audit, Bucket, ClassAudit, ClassRow, ModelResult, Result
from calibrant._report.blocks import LabelledText
from calibrant._report.formatting import (
    format_percent,
    format_ratio_interval,
    format_significant,
    join_names,
    sanitise,
    shorten,
)
from calibrant._report.nouns import NOUNS
from calibrant._report.sections import slice_text

_FLAW_BY_DIRECTION = {
    "overconfident": "is overconfident",
    "underconfident": "is underconfident",
    "thin tail": "gives rare {outcomes} too little probability",
    "thick tail": "gives rare {outcomes} too much probability",
    "uneven": "is miscalibrated in some ranges of probability",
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


def _list_possible_buckets(audit: Audit | None) -> Sequence[Bucket]:
    """Return the buckets but that of probability 0."""
    return [bucket for bucket in audit.buckets if bucket.log10_high > -math.inf] if audit else []


def _find_worst_class(audit: ClassAudit | None) -> ClassRow | None:
    """Return the flagged class with the most misplaced mass or, if only groups are flagged, such a group."""
    if audit is None:
        return None
    return next(
        iter(slice_text.find_flagged_classes(audit.items) or slice_text.find_flagged_classes(audit.groups)), None
    )


def name_flaw(model: ModelResult) -> str:
    """Return the way in which a model is miscalibrated apart from probabilities of 0, or "".

    A classifier that gives its unlikely classes too little is what its field calls overconfident.
    """
    direction = find_direction(_list_possible_buckets(model.calibration)) or ""
    of_classifier = {"thin tail": "overconfident", "thick tail": "underconfident"}
    return of_classifier.get(direction, direction) if model.task == "classifier" else direction


def describe_flaw(model: ModelResult) -> str | None:
    """Return a phrase such as "is overconfident", if the audit shows a fault apart from probabilities of 0."""
    if flaw := name_flaw(model):
        return _FLAW_BY_DIRECTION[flaw].format(outcomes=NOUNS[model.task].outcomes)
    return "is miscalibrated by class" if _find_worst_class(model.classes) else None


def locate_miscalibration(name: str, result: Result) -> str | None:
    """Return a phrase such as "where domain is code", if a model is miscalibrated in some slice."""
    for field in slice_text.group_by_field(result):
        if values := field.find_miscalibrated(name):
            return f"where {field.name} is {join_names(values).replace(' and ', ' or ')}"
    return None


def describe_calibration(label: str, model: ModelResult, tolerance: float, where: str | None = None) -> str:
    """Return the verdict of a model's audits, and what a repair should gain. `where` is any slice that is off."""
    audit = model.calibration
    assert audit is not None
    if model.zero_probability:
        flaw = describe_flaw(model)
        return f"{label} gives probability 0 to some of the data{f', and {flaw} on the rest' if flaw else ''}."
    if audit.verdict == "miscalibrated" and _find_worst_class(model.classes):  # The cost leaves out the classes' part.
        return f"{label} {describe_flaw(model)}, and is also miscalibrated by class."
    if audit.verdict == "miscalibrated":
        return f"{label} {describe_flaw(model)}{_describe_gain(model, audit)}"
    if flaw := describe_flaw(model):
        return f"{label} {flaw}, though no range of probability is clearly off."
    if where:
        return f"{label} is miscalibrated {where}, though not clearly so over all the data."
    if audit.verdict == "calibrated":
        return f"{label} is calibrated: its probabilities hold to within {tolerance:.0%}."
    return f"{label} is not shown to be miscalibrated, but there is too little data to confirm that it is calibrated."


def _describe_gain(model: ModelResult, audit: Audit) -> str:
    """Return the end of a sentence on a flaw, with the share of the loss or the perplexity that it accounts for."""
    loss = math.log(model.perplexity.mean)
    if not (0 < loss < math.inf and 0 < audit.cost.mean < loss):
        return "."
    figure, share = (
        ("perplexity", -math.expm1(-audit.cost.mean))
        if model.task == "language model"
        else ("log loss", audit.cost.mean / loss)
    )
    if audit.cost.high < least_cost_to_repair(model):
        return f", though the gaps that show it account for under 1% of its {figure}."
    return f". Recalibrating should lower its {figure} by about {max(share, 0.01):.0%}."


def _describe_frequency(ratio: float, expected: str) -> str:
    """Return a phrase such as "2.3 times as often as predicted", which ends with `expected`."""
    if ratio < 2:
        return f"{abs(ratio - 1):.0%} {'more' if ratio > 1 else 'less'} often than {expected}"
    return f"{ratio:{'.1f' if ratio < 10 else ',.0f'}} times as often as {expected}"


def _describe_probabilities(bucket: Bucket) -> str:
    """Return a bucket's range as a sentence gives it: in percentages, unless they would be tiny."""
    if -math.inf < bucket.log10_low < -4 or bucket.log10_high < -3:
        return format_range(bucket)
    return f"{100 * bucket.low:.8g}% to {100 * bucket.high:.8g}%"


def describe_example(model: ModelResult) -> str | None:
    """Return a sentence on the range of probability that best shows a model's flaw, if it has one.

    For a flaw of the tail, a range of probabilities up to 0.1 is preferred.
    """
    buckets = _list_possible_buckets(model.calibration)
    if direction := find_direction(buckets):
        is_of_tail = direction in ("thin tail", "thick tail")
        bucket = max(
            find_examples(buckets, direction),
            key=lambda bucket: (is_of_tail and bucket.high <= 0.1, abs(bucket.observed - bucket.expected)),
        )
        if not math.isfinite(bucket.ratio.mean):
            return None
        outcome = (
            f"come true {_describe_frequency(bucket.ratio.mean, 'they should')}"
            if bucket.ratio.mean
            else "never come true"
        )
        return f"Predictions of {_describe_probabilities(bucket)} {outcome}."
    return None


def describe_worst_class(audit: ClassAudit | None) -> str | None:
    """Return a sentence on the flagged class, or group of classes, that is most off."""
    if audit is None or (row := _find_worst_class(audit)) is None or not math.isfinite(row.ratio.mean):
        return None
    kind = "class" if row in audit.items else "group"
    frequency = f"occurs {_describe_frequency(row.ratio.mean, 'predicted')}" if row.ratio.mean else "never occurs"
    return f"The {kind} {shorten(row.name, 40)!r} {frequency}."


def describe_audits(
    label: str, model: ModelResult, tolerance: float, where: str | None = None
) -> Iterator[LabelledText]:
    """Yield sentences on a model's audit by probability, with their figures, and on its audit by class."""
    if (audit := model.calibration) is None:
        yield "audit", sanitise(f"{label} could not be audited.")
        return
    sentences = [describe_calibration(label, model, tolerance, where)]
    if audit.verdict == "miscalibrated":
        sentences += filter(None, [describe_example(model)])
    elif audit.verdict == "calibrated":
        sentences.append(f"That is shown for {format_percent(audit.mass_inside)} of its probability.")
    elif audit.mass_inside >= MASS_FOR_CALIBRATED and audit.rare_ratio is not None:
        sentences.append(
            f"Its rare outcomes occur {format_ratio_interval(audit.rare_ratio)} times as often as predicted."
        )
    if audit.verdict != "calibrated" and 0 < audit.cost.high < math.inf:
        sentences.append(f"Miscalibration accounts for {format_significant(audit.cost)} nats of its log loss.")
    yield "audit", sanitise(" ".join(sentences))
    if model.classes:
        yield "classes", sanitise(_describe_class_audit(label, model.classes, tolerance))


def _describe_class_audit(label: str, audit: ClassAudit, tolerance: float) -> str:
    if audit.verdict == "calibrated":
        return f"{label} is calibrated by class: none is clearly off, and most hold to within {tolerance:.0%}."
    if audit.verdict == "inconclusive":
        return f"{label} is inconclusive by class: none is clearly off, but too few are surely within {tolerance:.0%}."
    groups, classes = (len(slice_text.find_flagged_classes(rows)) for rows in (audit.groups, audit.items))
    counts = f"{classes:,} class(es) and {groups} group(s) are flagged"
    return f"{label} is miscalibrated by class: {counts}. {describe_worst_class(audit) or ''}".rstrip()
