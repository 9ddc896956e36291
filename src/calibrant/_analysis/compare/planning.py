"""Whether a comparison is settled, and how much more data would settle it."""

import math
from dataclasses import dataclass

from calibrant._analysis.compare.comparisons import compare, has_valid_difference
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import BITS_PER_BYTE, KL, WEIGHT, Metric
from calibrant._analysis.summary.summary import Summary
from calibrant._core.reasons import Reason
from calibrant._core.results import Comparison
from calibrant._stats.intervals import Level, required_sample_size


@dataclass(frozen=True)
class SampleSize:
    """The documents that a new study would need in all, and beyond the pilot's. None if the pilot cannot say."""

    settled: bool
    documents: int | None = None
    more_documents: int | None = None
    note: str = ""


def documents_needed(pilot: Comparison, documents: int, level: Level, power: float, size: float | None) -> SampleSize:
    """Return the sample size that detects a true difference of `size`, by default the pilot's, with this power.

    `documents` is the number in the pilot, and `level` is that of its interval (docs/methods.md#planning-from-a-pilot).
    """
    if (pilot.winner or pilot.better_after_recalibration) and size is None:
        return SampleSize(settled=True, documents=documents, more_documents=0)
    difference = pilot.difference
    if difference is None or not has_valid_difference(pilot) or not 0 < difference.high - difference.low < math.inf:
        return SampleSize(settled=False, note=pilot.reason or Reason.NO_SPREAD.explain())
    notes = []
    if size is None:
        size = abs(difference.mean)
        notes.append(Reason.PILOTS_DIFFERENCE.explain())
    if size < 1e-9 * (difference.high - difference.low):
        return SampleSize(settled=False, note=Reason.NO_DIFFERENCE.explain())
    if pilot.basis == "calibrated":
        notes.append(Reason.OTHER_BUCKETS.explain())
    total = required_sample_size(difference, documents, size, level, power)
    return SampleSize(pilot.winner is not None, total, max(total - documents, 0), "; ".join(notes))


def deciding_metric(summary: Summary, criteria: Criteria) -> Metric:
    """Return what a run that stops early is settled by: the user's choice, or else KL, or else the first loss."""
    has_reference = all(summary.has(KL, name) for name in summary.models)
    return criteria.rank_by or (KL if has_reference else criteria.losses[0])


def outweighs_unseen_document(estimator: Estimator, metric: Metric, distance: float) -> bool:
    """Return whether a mean is too far from a threshold for a kind of document that was not drawn yet to cross it.

    In such a document each observation is taken to change by the metric's own value, independently of the others.
    """
    summary = estimator.summary
    name, model = next(iter(summary.models.items()))
    values = (abs(summary.mean(metric, other).value) for other in summary.models if estimator.can_estimate(other, None))
    scale = max((value for value in values if math.isfinite(value)), default=0.0)
    jump = scale / math.sqrt(summary.total(name, WEIGHT) * model.documents)
    return distance >= estimator.level.jump_factor(model.documents) * jump


def is_settled(estimator: Estimator, margin: float) -> bool:
    """Return whether every pair has a winner, or a difference that is known to be within `margin`.

    Pairs whose tokens differ are judged by bits per byte (docs/methods.md#stopping-early).
    """
    metric = deciding_metric(estimator.summary, estimator.criteria)
    for (a, b), match in estimator.matches.items():
        comparison = compare(estimator, a, b, match, metric)
        if comparison.withheld is Reason.DIFFERENT_TOKENS:
            comparison = compare(estimator, a, b, match, BITS_PER_BYTE)
        difference = comparison.difference
        if difference is None:
            return False
        if comparison.winner or comparison.better_after_recalibration:
            distance = abs(difference.mean) + margin
        elif -margin <= difference.low <= difference.high <= margin:
            distance = margin - abs(difference.mean)
        else:
            return False
        compared = estimator.criteria.metric_named(comparison.loss)
        is_exact = estimator.summary.is_known_exactly(compared, a)
        if not is_exact and not outweighs_unseen_document(estimator, compared, distance):
            return False
    return True
