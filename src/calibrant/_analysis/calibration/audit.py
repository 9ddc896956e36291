"""The audit: observed against expected mass, for each bucket of probability (docs/methods.md#audit)."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from calibrant._analysis.calibration.cost import estimate_cost, find_direction
from calibrant._analysis.summary.observed import MAX_LABELS, BucketEvidence
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._base.arrays import Array
from calibrant._base.merging import merge
from calibrant._core.lattice import AUDIT_LOG10, AUDIT_STARTS, ZERO_CELL, cell_to_audit_bucket, logprob_to_cell
from calibrant._core.results import INFINITE, Audit, Bucket, DocumentShare, Estimate, OutcomeShare
from calibrant._core.spectrum import COUNT, MASS, MASS_TIMES_SURPRISAL, Spectrum
from calibrant._stats.intervals import Level, Mean, clustered_mean
from calibrant._stats.proportions import clopper_pearson, design_effect, sampled_mass_limits

Status: TypeAlias = Literal["outside", "inside", "unclear", "unsampled"]
Verdict: TypeAlias = Literal["miscalibrated", "calibrated", "inconclusive"]
MASS_FOR_CALIBRATED = 0.9  # the share of the mass that must be shown to be within the tolerance
_RARE_PROBABILITY = 0.5  # the outcomes under this, taken together, must be shown to be within it too
_MAX_SHOWN = 5  # outcomes, and documents, for each flagged bucket
_MIN_LOG_MASS = -700  # an empty bucket with less is left out, as float64 cannot hold its mass
_ROUNDING_SLACK = 1e-9  # added to the tolerance


class _BucketTable(NamedTuple):
    """The data and the spectrum, by the buckets that either reaches."""

    counts: Array  # [block, bucket]
    masses: Array  # the spectrum's, by [its own block, bucket]
    max_trials: Array  # [bucket]: the most observations that could have fallen in it
    block_sizes: Array

    def append_pool(self, members: Array) -> "_BucketTable":
        """Return the table with one more column, which is the sum of these buckets."""
        counts, masses, max_trials = (
            np.append(table, table[..., members].sum(axis=-1, keepdims=True), axis=-1)
            for table in (self.counts, self.masses, self.max_trials)
        )
        return _BucketTable(counts, masses, max_trials, self.block_sizes)

    def expect(self, spectrum: Spectrum) -> tuple[Array, Array]:
        """Return each bucket's expected share of the data, and its expected count in each block."""
        if spectrum.conditional:
            return self.masses.sum(axis=0) / self.block_sizes.sum(), self.masses
        shares = self.masses.mean(axis=0)
        return shares, np.outer(self.block_sizes, shares)

    def estimate_ratios(self, model: ModelSummary, spectrum: Spectrum, level: Level) -> Array:
        """Return observed over expected with its lower and upper limits, by [3, bucket], each bucket at this level."""
        observed = self.counts.sum(axis=0) / self.block_sizes.sum()
        expected, _ = self.expect(spectrum)
        if spectrum.draws and not model.exact:  # Both masses are sampled, so each bucket needs two intervals.
            level = level.bonferroni(2)
        observed_low, observed_high = (observed, observed) if model.exact else self._limits(model, spectrum, level)
        expected_low = expected_high = expected
        if spectrum.draws:
            expected_low, expected_high = sampled_mass_limits(self.masses, spectrum.draws, level)
        with np.errstate(all="ignore"):
            return np.array([observed / expected, observed_low / expected_high, observed_high / expected_low])

    def _limits(self, model: ModelSummary, spectrum: Spectrum, level: Level) -> tuple[Array, Array]:
        """Return Clopper-Pearson limits on each bucket's share of the data, at the effective sample size."""
        bucket_counts = self.counts.sum(axis=0)
        total = self.block_sizes.sum()
        trials = np.clip(self.max_trials, np.maximum(bucket_counts, 1), total)
        effect = np.ones(len(trials))
        if model.has_documents:
            _, expected_counts = self.expect(spectrum)
            effect = design_effect(
                self.counts, expected_counts, trials, level, block_sizes=self.block_sizes, burst=model.burst_size()
            )
        limits = clopper_pearson(bucket_counts / effect, trials / effect, level.alpha / 2)
        low, high = (np.where(np.isnan(effect), np.nan, limit * trials / total) for limit in limits)
        return low, high


def audit_model(
    model: ModelSummary, level: Level, tolerance: float, *, of_slice: bool = False, rare_classes: Estimate | None = None
) -> Audit | None:
    """Return a model's audit, with intervals that hold for all buckets at once, or None if it has no spectrum.

    `rare_classes` is observed over expected for the model's rarest classes, if they are known.
    """
    spectrum = model.spectrum
    if model.observed is None or spectrum is None:
        return None
    level = model.level_for_blocks(level)
    # Where counting stopped short, all later buckets of positive probability are joined to the last counted one.
    last_cell = spectrum.grid.cells[-1] if spectrum.is_truncated else ZERO_CELL
    bucket_ids = np.flatnonzero((last_cell >= AUDIT_STARTS) | (AUDIT_STARTS == ZERO_CELL))
    starts = AUDIT_STARTS[bucket_ids]
    bounds = np.append(bucket_ids, len(AUDIT_STARTS))  # bucket i joins the audit's buckets from bounds[i] to the next
    counts = model.observed.grid.by_bucket(starts)[0]  # [block, bucket]
    log_spectrum = spectrum.grid.by_bucket(starts)  # [layer, block, bucket]
    total = counts.sum()

    used = np.flatnonzero(counts.any(axis=0) | (log_spectrum[MASS] > _MIN_LOG_MASS).any(axis=0))
    counts, log_spectrum = counts[:, used], log_spectrum[..., used]
    observed = counts.sum(axis=0) / total
    # A position can fall in a bucket only if one of its outcomes lies there.
    trials = np.exp(log_spectrum[COUNT]).sum(axis=0) if spectrum.conditional else np.full(len(used), total)
    trials = trials if model.tallies.is_weighted else trials.round()
    table = _BucketTable(counts, np.exp(log_spectrum[MASS]), trials, counts.sum(axis=1))
    expected, expected_counts = table.expect(spectrum)
    ratios, lows, highs = table.estimate_ratios(model, spectrum, level.bonferroni(len(used)))
    is_zero = starts[used] == ZERO_CELL
    lows[is_zero] = highs[is_zero] = np.inf
    unsampled = (expected == 0) & ~is_zero & (spectrum.draws > 0)
    ratios[unsampled] = np.nan

    buckets = []
    for column, index in enumerate(used):
        ratio = Estimate(float(ratios[column]), float(lows[column]), float(highs[column]))
        bucket = make_bucket(
            AUDIT_LOG10[bounds[index : index + 2]],
            count=math.nan
            if model.exact
            else float(counts[:, column].sum() * (model.tallies.observations / model.tallies.weight)),
            observed=observed[column],
            expected=expected[column],
            ratio=ratio,
            status=judge_ratio(ratio, tolerance, unsampled=unsampled[column]),
        )
        if bucket.status == "outside":
            members = range(bounds[index], bounds[index + 1])
            bucket = _add_evidence(bucket, members, model, counts[:, column], expected_counts[:, column])
        buckets.append(bucket)
    cost = estimate_cost(model, spectrum, counts, log_spectrum[MASS], level, of_slice=of_slice)
    if (is_zero & (observed > 0)).any():  # no number of samples from the model would reach that bucket
        cost = INFINITE
    rare_ratios = [] if rare_classes is None else [rare_classes]
    if (is_rare := find_rare_buckets(buckets)).any():
        estimates = table.append_pool(is_rare).estimate_ratios(model, spectrum, level)
        rare_ratios.insert(0, Estimate(*estimates[:, -1].tolist()))
    rare_ratio = choose_rare_ratio(rare_ratios, tolerance)
    method = _describe_method(model, spectrum)
    return make_audit(buckets, spectrum, level, method=method, cost=cost, rare_ratio=rare_ratio, tolerance=tolerance)


def find_rare_buckets(buckets: Sequence[Bucket]) -> Array:
    """Return a mask of the buckets whose outcomes the model thinks possible, but less likely than not."""
    return np.array([bucket.high <= _RARE_PROBABILITY and bucket.expected > 0 for bucket in buckets])


def choose_rare_ratio(ratios: Sequence[Estimate], tolerance: float) -> Estimate | None:
    """Return the first of the ratios that is not shown to be within the tolerance, or else the first, if any."""
    return min(ratios, key=lambda ratio: judge_ratio(ratio, tolerance) == "inside", default=None)


def make_bucket(
    log10_edges: Array, *, count: float, observed: float, expected: float, ratio: Estimate, status: Status
) -> Bucket:
    """Return the record of one bucket. `log10_edges` are its highest and its lowest probability, in that order."""
    log10_high, log10_low = log10_edges.tolist()
    return Bucket(
        low=_rounded_power_of_ten(log10_low),
        high=_rounded_power_of_ten(log10_high),
        log10_low=log10_low,
        log10_high=log10_high,
        count=count,
        observed=float(observed),
        expected=float(expected),
        ratio=ratio,
        status=status,
    )


def make_audit(
    buckets: list[Bucket],
    spectrum: Spectrum,
    level: Level,
    *,
    method: str,
    cost: Estimate,
    rare_ratio: Estimate | None,
    tolerance: float,
) -> Audit:
    """Return the audit of these buckets, with its verdict and the figures that follow from them."""
    observed, expected = np.array([(bucket.observed, bucket.expected) for bucket in buckets]).T
    inside = np.array([bucket.status == "inside" for bucket in buckets])
    mass_inside = float(min(observed[inside].sum(), expected[inside].sum()))
    return Audit(
        verdict=judge_calibration([bucket.status for bucket in buckets], mass_inside, rare_ratio, tolerance),
        total_variation=float(np.abs(observed - expected).sum() / 2),
        mass_inside=mass_inside,
        expected_surprisal=level.interval(_entropy(spectrum)),
        method=method,
        buckets=tuple(buckets),
        samples=spectrum.draws,
        cost=cost,
        direction=find_direction(buckets),
        rare_ratio=rare_ratio,
    )


def judge_ratio(ratio: Estimate, tolerance: float, *, unsampled: bool = False) -> Status:
    """Return whether the interval of observed over expected is wholly outside or inside 1 ± tolerance, or neither."""
    least, most = 1 - tolerance - _ROUNDING_SLACK, 1 + tolerance + _ROUNDING_SLACK
    if ratio.low > most or ratio.high < least:
        return "outside"
    if ratio.low >= least and ratio.high <= most:
        return "inside"
    return "unsampled" if unsampled else "unclear"


def judge_calibration(
    statuses: Collection[str], mass_inside: float, rare_ratio: Estimate | None, tolerance: float
) -> Verdict:
    """Return an audit's verdict, from its buckets' or classes' statuses, the mass inside, and its rare outcomes."""
    if "outside" in statuses:
        return "miscalibrated"
    are_rare_inside = rare_ratio is None or judge_ratio(rare_ratio, tolerance) == "inside"
    return "calibrated" if mass_inside >= MASS_FOR_CALIBRATED and are_rare_inside else "inconclusive"


def _describe_method(model: ModelSummary, spectrum: Spectrum) -> str:
    method = "exact" if model.exact else "Clopper-Pearson"
    if model.has_documents and not model.exact:
        method += " at the effective sample size, clustered by document"
    return f"{method}; expected mass from {spectrum.draws} samples" if spectrum.draws else method


def _rounded_power_of_ten(exponent: float) -> float:
    return float(f"{10.0**exponent:.12g}")


def _entropy(spectrum: Spectrum) -> Mean:
    """Return the mean surprisal that the model expects of its own outcomes."""
    log_layers = spectrum.grid.values
    log_count, log_mass = log_layers[COUNT], log_layers[MASS]
    has_surprisal_layer = len(log_layers) > MASS_TIMES_SURPRISAL
    if has_surprisal_layer:
        totals = np.exp(log_layers[MASS_TIMES_SURPRISAL]).sum(axis=1)
    else:  # each cell's outcomes are taken as equally likely
        with np.errstate(invalid="ignore"):
            surprisal = log_count - log_mass
            totals = np.where(log_mass > -np.inf, np.exp(log_mass) * surprisal, 0.0).sum(axis=1)
    weights = np.exp(log_mass).sum(axis=1)
    value = float(totals.sum() / weights.sum())
    if spectrum.conditional or spectrum.draws:
        return clustered_mean(value, totals - value * weights, weights)
    return Mean(value)


def _add_evidence(bucket: Bucket, members: range, model: ModelSummary, counts: Array, expected_counts: Array) -> Bucket:
    """Return a flagged bucket with the outcomes and documents behind it, whose masses are shares of all the data.

    `members` are the audit's buckets that it joins. The counts are by block.
    """
    assert model.spectrum is not None and model.observed is not None
    grid, by_bucket = model.observed.grid, model.observed.evidence
    evidence = reduce(merge, (by_bucket[member] for member in members if member in by_bucket), BucketEvidence())
    total = grid.values.sum()
    is_excess = bucket.observed > bucket.expected

    outcomes = [_outcome_share(label, weight / total) for label, weight in evidence.outcomes.most_common(_MAX_SHOWN)]
    if not is_excess:
        outcomes = _overpredicted_outcomes(model.spectrum, members[0], evidence, total) or outcomes
    if model.sums and not grid.folded:  # each block is then one document
        deviation = counts - expected_counts if is_excess else expected_counts - counts
        worst = np.argsort(-deviation, kind="stable")[: min(np.count_nonzero(deviation > 0), _MAX_SHOWN)]
        documents = [
            _document_share(
                model.sums.find_label(grid.keys[block]), counts[block] / total, expected_counts[block] / total
            )
            for block in worst
        ]
    else:
        heaviest = evidence.documents.most_common(_MAX_SHOWN)
        documents = [_document_share(label, weight / total) for label, weight in heaviest]
    excerpts = tuple(excerpt for _, excerpt in evidence.excerpts)
    return replace(bucket, outcomes=tuple(outcomes), documents=tuple(documents), excerpts=excerpts)


def _overpredicted_outcomes(
    spectrum: Spectrum, bucket: int, evidence: BucketEvidence, total: float
) -> list[OutcomeShare]:
    """Return the outcomes of a bucket that fall furthest short of their expected share.

    There are none unless the model lists its outcomes, as nothing else can name those that the data lacks.
    """
    labels, logprob = spectrum.labels, spectrum.listed
    if labels is None or logprob is None:
        return []
    indices = np.flatnonzero(cell_to_audit_bucket(logprob_to_cell(logprob)) == bucket)
    indices = indices[np.argsort(-logprob[indices], kind="stable")[:MAX_LABELS]]
    is_complete = len(evidence.outcomes) < MAX_LABELS  # so an outcome that it lacks was never observed
    shares = [
        _outcome_share(label, evidence.outcomes[label] / total, probability)
        for label, probability in zip(labels[indices].tolist(), np.exp(logprob[indices]), strict=True)
        if is_complete or label in evidence.outcomes
    ]
    return sorted(shares, key=lambda share: share["observed"] - share["expected"])[:_MAX_SHOWN]


def _outcome_share(label: object, observed: float, expected: float = math.nan) -> OutcomeShare:
    return {"outcome": str(label)[:200], "observed": float(observed), "expected": float(expected)}


def _document_share(label: object, observed: float, expected: float = math.nan) -> DocumentShare:
    return {"document": str(label)[:200], "observed": float(observed), "expected": float(expected)}
