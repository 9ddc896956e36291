"""What miscalibration costs, and which way it goes (docs/methods.md#cost)."""

import math
from collections.abc import Sequence

import numpy as np

from calibrant._analysis.summary.summary import ModelSummary
from calibrant._base.arrays import Array, log
from calibrant._core.results import INFINITE, Bucket, Direction, Estimate, ModelResult
from calibrant._core.spectrum import Spectrum
from calibrant._stats.divergence import Noise, corrected, log_sums_without_each, over_blocks, over_draws, terms
from calibrant._stats.intervals import Level, effective_number

_HEAD, _TAIL = 0.5, 0.1  # shares of the expected mass
WORTH_REPAIR = 0.01  # nats, or about 1% of perplexity
_CONFIDENCE = 1.25  # a factor on the odds of the head


def cost_of(
    model: ModelSummary, spectrum: Spectrum, hits: Array, log_masses: Array, level: Level, *, of_slice: bool
) -> Estimate:
    """From the observed weight by block and bucket, and the log of the spectrum's mass by its own blocks.

    Without documents, a slice's rows and its spectrum are dealt into different blocks, so those cannot be paired.
    """
    if spectrum.draws:
        hits, log_masses = _where_sampled(hits, log_masses)
    counts, total = hits.sum(axis=0), hits.sum()
    log_expected = np.logaddexp.reduce(log_masses) - math.log(total if spectrum.conditional else len(log_masses))
    plain, noises = float(terms(counts / total, log_expected).sum()), []
    if math.isinf(plain):
        return INFINITE
    if spectrum.draws:
        without = log_sums_without_each(log_masses) - math.log(len(log_masses) - 1)
        noises.append(Noise.of(plain, terms(counts / total, without).sum(axis=1)))
    if model.exact:
        return corrected(plain, noises, 0.0, level)
    sizes = hits.sum(axis=1)
    by_block = model.sums is not None or (spectrum.conditional and not of_slice)
    if not by_block or np.count_nonzero(sizes) < 2:
        found = corrected(plain, [*noises, over_draws(counts, log_expected)], 2 / total, level)
        return found if model.documents > 1 and model.sums is None else Estimate(found.mean)
    log_due = log_masses if spectrum.conditional else log(sizes)[:, None] + log_expected
    return corrected(plain, [*noises, _clustered(hits, log_due)], 2 / total, level)


def cost_against(observed: Array, expected: Array, level: Level) -> Estimate:
    """From a reference's mass and the model's, by block and bucket."""
    total = expected.sum()
    plain = float(terms(observed.sum(axis=0) / total, log(expected.sum(axis=0) / total)).sum())
    if math.isinf(plain):
        return INFINITE
    if np.count_nonzero(observed.sum(axis=1)) < 2:
        return Estimate(plain)
    return corrected(plain, [_clustered(observed, log(expected))], 0.0, level)


def _clustered(hits: Array, log_due: Array) -> Noise:
    used = hits.any(axis=1)
    noise = over_blocks(hits[used], log_due[used])
    return noise._replace(df=max(effective_number(hits.sum(axis=1)) - 1, 1))


def _where_sampled(hits: Array, log_masses: Array) -> tuple[Array, Array]:
    """A bucket that under two batches of samples reach joins the one above it, which can only lower the cost."""
    starts = np.union1d([0], np.flatnonzero(np.isfinite(log_masses).sum(axis=0) > 1)[1:])
    return np.add.reduceat(hits, starts, axis=1), np.logaddexp.reduceat(log_masses, starts, axis=1)


def direction_of(buckets: Sequence[Bucket]) -> Direction | None:
    """That of the likeliest half of the mass if it is well off, and otherwise that of the costliest flagged bucket."""
    flagged = np.array([bucket.status == "outside" for bucket in buckets])
    if not flagged.any():
        return None
    observed, expected = np.array([(bucket.observed, bucket.expected) for bucket in buckets]).T
    cut = min(int(np.searchsorted(np.cumsum(expected), _HEAD)) + 1, len(buckets) - 1)
    seen, due = observed[:cut].sum() * expected[cut:].sum(), expected[:cut].sum() * observed[cut:].sum()
    if seen * _CONFIDENCE < due:
        return "overconfident"
    if due * _CONFIDENCE < seen:
        return "underconfident"
    worst = int(np.argmax(np.where(flagged, terms(observed, log(expected)), -1)))
    if expected[worst:].sum() > _TAIL:
        return "uneven"
    return "thin tail" if observed[worst] > expected[worst] else "thick tail"


def is_off_by_class(model: ModelResult) -> bool:
    return model.classes is not None and model.classes.verdict == "miscalibrated"


def is_worth_repair(model: ModelResult) -> bool:
    """Whether it is shown to be off by class, or by more than a trifle."""
    if is_off_by_class(model):
        return True
    audit = model.calibration
    return audit is not None and audit.verdict == "miscalibrated" and audit.cost.low >= WORTH_REPAIR
