"""What miscalibration costs, and which way it goes (docs/methods.md#cost)."""

import math
from collections.abc import Sequence

import numpy as np

from calibrant._analysis.calibration.regimes import MAX_CHANCE_RATIO
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._base.arrays import Array, log
from calibrant._core.results import INFINITE, Bucket, Direction, Estimate, ModelResult
from calibrant._core.spectrum import Spectrum
from calibrant._stats.divergence import (
    SamplingError,
    bias_corrected_interval,
    jackknife_blocks,
    jackknife_draws,
    kl_terms,
    leave_one_out_log_sums,
)
from calibrant._stats.intervals import Level, kish_sample_size

_HEAD_MASS = 0.5  # the head is the likeliest buckets that hold this share of the expected mass
_TAIL_MASS = 0.1  # the tail is the least likely ones that hold this share
_MIN_COST_TO_REPAIR = 0.01  # nats, which is 1% of perplexity, or this share of a log loss that is under 1
_HEAD_ODDS_RATIO = 1.25  # a model whose odds of the head are off by this factor is overconfident or underconfident


def estimate_cost(
    model: ModelSummary, spectrum: Spectrum, counts: Array, log_masses: Array, level: Level, *, of_slice: bool
) -> Estimate:
    """Return the nats that miscalibration costs: the KL from observed to expected masses, less its sampling bias.

    `counts` is the observed weight by [block, bucket]. `log_masses` is the spectrum's, by its own blocks.
    """
    if spectrum.draws:
        counts, log_masses = _join_unsampled_buckets(counts, log_masses)
    bucket_counts = counts.sum(axis=0)
    total = counts.sum()
    observed = bucket_counts / total
    log_expected = np.logaddexp.reduce(log_masses) - math.log(total if spectrum.conditional else len(log_masses))
    plug_in = float(kl_terms(observed, log_expected).sum())
    if math.isinf(plug_in):
        return INFINITE

    errors = []
    if spectrum.draws:
        log_expected_without = leave_one_out_log_sums(log_masses) - math.log(len(log_masses) - 1)
        errors.append(SamplingError.from_jackknife(plug_in, kl_terms(observed, log_expected_without).sum(axis=1)))
    if model.exact:
        return bias_corrected_interval(plug_in, errors, level, min_slope=0.0)
    independent_slope = 2 / total  # on independent draws, the estimate's variance is about this times the true KL
    block_sizes = counts.sum(axis=1)
    # Without documents, a slice's rows and its spectrum are assigned to different blocks, so those cannot be paired.
    by_block = model.has_documents or (spectrum.conditional and not of_slice and not _came_sorted(counts))
    if not by_block or np.count_nonzero(block_sizes) < 2:
        errors.append(jackknife_draws(bucket_counts, log_expected))
        cost = bias_corrected_interval(plug_in, errors, level, min_slope=independent_slope)
        has_independent_draws = model.documents > 1 and not model.has_documents
        return cost if has_independent_draws else Estimate(cost.mean)
    log_expected_counts = log_masses if spectrum.conditional else log(block_sizes)[:, None] + log_expected
    errors.append(_clustered_error(counts, log_expected_counts))
    return bias_corrected_interval(plug_in, errors, level, min_slope=independent_slope)


def _came_sorted(counts: Array) -> bool:
    """Return whether some bucket is spread over the blocks more evenly than independent rows would be.

    Rows without documents are dealt into blocks in turn, so sorting them, as by class, hides their variance.
    """
    sizes = counts.sum(axis=1)
    shares = counts.sum(axis=0) / sizes.sum()
    squares = ((counts - np.outer(sizes, shares)) ** 2).sum(axis=0)
    return bool((MAX_CHANCE_RATIO * squares < sizes.sum() * shares * (1 - shares)).any())


def estimate_cost_against_reference(observed: Array, expected: Array, level: Level) -> Estimate:
    """Return the cost with a reference's mass as the observed one. Both masses are [block, bucket]."""
    total = expected.sum()
    plug_in = float(kl_terms(observed.sum(axis=0) / total, log(expected.sum(axis=0) / total)).sum())
    if math.isinf(plug_in):
        return INFINITE
    if np.count_nonzero(observed.sum(axis=1)) < 2:
        return Estimate(plug_in)
    return bias_corrected_interval(plug_in, [_clustered_error(observed, log(expected))], level, min_slope=0.0)


def _clustered_error(observed: Array, log_expected: Array) -> SamplingError:
    """Return the jackknife's error over blocks, with the degrees of freedom of their effective sample size."""
    used = observed.any(axis=1)
    error = jackknife_blocks(observed[used], log_expected[used])
    return error._replace(df=max(kish_sample_size(observed.sum(axis=1)) - 1, 1))


def _join_unsampled_buckets(counts: Array, log_masses: Array) -> tuple[Array, Array]:
    """Join each bucket that fewer than two batches of samples reach to the one above, which can only lower the cost."""
    starts = np.union1d([0], np.flatnonzero(np.isfinite(log_masses).sum(axis=0) > 1)[1:])
    return np.add.reduceat(counts, starts, axis=1), np.logaddexp.reduceat(log_masses, starts, axis=1)


def find_direction(buckets: Sequence[Bucket]) -> Direction | None:
    """Return the way in which a model is miscalibrated, or None if no bucket is outside the tolerance.

    The odds of the head, its likeliest buckets, decide if they are clearly off and some bucket that is outside errs in
    the same way. Otherwise the costliest bucket that is outside decides.
    """
    flagged = np.array([bucket.status == "outside" for bucket in buckets])
    if not flagged.any():
        return None
    observed, expected = np.array([(bucket.observed, bucket.expected) for bucket in buckets]).T
    head = _count_head(buckets)
    # The two odds are cross-multiplied, so that nothing is divided by 0.
    observed_odds = observed[:head].sum() * expected[head:].sum()
    expected_odds = expected[:head].sum() * observed[head:].sum()
    if observed_odds * _HEAD_ODDS_RATIO < expected_odds and find_examples(buckets, "overconfident"):
        return "overconfident"
    if expected_odds * _HEAD_ODDS_RATIO < observed_odds and find_examples(buckets, "underconfident"):
        return "underconfident"
    worst = int(np.argmax(np.where(flagged, kl_terms(observed, log(expected)), -1)))
    if expected[worst:].sum() > _TAIL_MASS:
        return "uneven"
    return "thin tail" if observed[worst] > expected[worst] else "thick tail"


def _count_head(buckets: Sequence[Bucket]) -> int:
    """Return how many of the likeliest buckets make up the head, which is never all of them."""
    masses = np.cumsum([bucket.expected for bucket in buckets])
    return min(int(np.searchsorted(masses, _HEAD_MASS)) + 1, len(buckets) - 1)


def find_examples(buckets: Sequence[Bucket], direction: Direction) -> list[Bucket]:
    """Return the buckets that are outside the tolerance and show this way of being miscalibrated."""
    head = _count_head(buckets)
    examples = []
    for index, bucket in enumerate(buckets):
        is_excess = bucket.observed > bucket.expected
        is_likely = index < head or bucket.low >= 0.5
        shows = {
            "overconfident": is_excess != is_likely,
            "underconfident": is_excess == is_likely,
            "thin tail": is_excess,
            "thick tail": not is_excess,
            "uneven": True,
        }
        if bucket.status == "outside" and shows[direction]:
            examples.append(bucket)
    return examples


def least_cost_to_repair(model: ModelResult) -> float:
    """Return the nats under which a cost of miscalibration is trivial for this model."""
    return _MIN_COST_TO_REPAIR * min(math.log(model.perplexity.mean), 1.0)


def is_miscalibrated_by_class(model: ModelResult) -> bool:
    return model.classes is not None and model.classes.verdict == "miscalibrated"


def is_worth_repair(model: ModelResult) -> bool:
    """Return whether a model is shown to be miscalibrated by class, or at a cost that is not trivial."""
    if is_miscalibrated_by_class(model):
        return True
    audit = model.calibration
    return audit is not None and audit.verdict == "miscalibrated" and audit.cost.low >= least_cost_to_repair(model)
