"""The audit: observed against expected mass, for each bucket of probability (docs/methods.md#audit)."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from calibrant._analysis.calibration.cost import cost_of, direction_of
from calibrant._analysis.summary.observed import KEPT, Evidence, Observed
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._base.arrays import Array
from calibrant._base.merging import merge
from calibrant._core.lattice import AUDIT_LOG10, AUDIT_STARTS, ZERO, audit_bucket, cell_of
from calibrant._core.results import INFINITE, Audit, Bucket, DocumentShare, Estimate, OutcomeShare
from calibrant._core.spectrum import COUNT, MASS, NATS, Spectrum
from calibrant._stats.intervals import Level, Mean, clustered
from calibrant._stats.shares import clopper_pearson, design_effect, sampling_limits

Status: TypeAlias = Literal["outside", "inside", "unclear", "unsampled"]
MASS_FOR_CALIBRATED = 0.9
_SHOWN = 5
_LEAST_LOG_MASS = -700  # an empty bucket with less is left out, as float64 cannot hold its mass
_SLACK = 1e-9  # on the tolerance, for rounding


def audit(model: ModelSummary, level: Level, tolerance: float, *, of_slice: bool = False) -> Audit | None:
    """Audit one model, with intervals that hold for all buckets at once. Without a spectrum there is no audit."""
    seen, spectrum = model.observed, model.spectrum
    if seen is None or spectrum is None:
        return None
    reach = spectrum.grid.cells[-1] if spectrum.stops_short else ZERO  # the buckets from there on are one
    index = np.flatnonzero((reach >= AUDIT_STARTS) | (AUDIT_STARTS == ZERO))
    edges = AUDIT_LOG10[np.append(index, -1)]
    hits, logs = seen.grid.by_bucket(AUDIT_STARTS[index])[0], spectrum.grid.by_bucket(AUDIT_STARTS[index])
    used = np.flatnonzero(hits.any(axis=0) | (logs[MASS] > _LEAST_LOG_MASS).any(axis=0))
    hits, logs, total = hits[:, used], logs[..., used], hits.sum()
    masses, observed = np.exp(logs[MASS]), hits.sum(axis=0) / total
    if spectrum.conditional:
        # A position can hit a bucket only if one of its outcomes lies there.
        expected, due, chances = masses.sum(axis=0) / total, masses, np.exp(logs[COUNT]).sum(axis=0).round()
    else:
        expected = masses.mean(axis=0)
        due, chances = np.outer(hits.sum(axis=1), expected), np.full(len(used), total)

    each = level.shared(2 * len(used) if spectrum.draws and not model.exact else len(used))
    low, high = (observed, observed) if model.exact else _observed_limits(model, hits, due, chances, each)
    least, most = sampling_limits(masses, spectrum.draws, each) if spectrum.draws else (expected, expected)
    with np.errstate(all="ignore"):
        ratio, low, high = observed / expected, low / most, high / least
    zero = AUDIT_STARTS[index[used]] == ZERO
    low[zero] = high[zero] = np.inf
    unsampled = (expected == 0) & ~zero & (spectrum.draws > 0)
    ratio[unsampled] = np.nan

    buckets = []
    for j, at in enumerate(used):
        estimate = Estimate(float(ratio[j]), float(low[j]), float(high[j]))
        status = status_of(estimate, tolerance, unsampled[j])
        count = math.nan if model.exact else float(hits[:, j].sum())
        bucket = bucket_of(edges[at : at + 2], count, observed[j], expected[j], estimate, status)
        if status == "outside":
            members = range(index[at], index[at + 1] if at + 1 < len(index) else len(AUDIT_STARTS))
            bucket = _explained(bucket, members, model, seen, hits[:, j], due[:, j])
        buckets.append(bucket)
    cost = cost_of(model, spectrum, hits, logs[MASS], level, of_slice=of_slice)
    if (zero & (observed > 0)).any():  # which no number of samples would reach
        cost = INFINITE
    return audit_of(buckets, spectrum, level, _method(model, spectrum), cost)


def bucket_of(edges: Array, count: float, observed: float, expected: float, ratio: Estimate, status: Status) -> Bucket:
    """`edges` are log10 of its top and of its bottom."""
    top, bottom = edges.tolist()
    return Bucket(
        _probability(bottom), _probability(top), bottom, top, count, float(observed), float(expected), ratio, status
    )


def audit_of(buckets: list[Bucket], spectrum: Spectrum, level: Level, method: str, cost: Estimate) -> Audit:
    observed, expected = np.array([(bucket.observed, bucket.expected) for bucket in buckets]).T
    inside = np.array([bucket.status == "inside" for bucket in buckets])
    mass_inside = float(min(observed[inside].sum(), expected[inside].sum()))
    distance, entropy = float(np.abs(observed - expected).sum() / 2), level.interval(_entropy(spectrum))
    return Audit(
        verdict_of([bucket.status for bucket in buckets], mass_inside),
        distance,
        mass_inside,
        entropy,
        method,
        tuple(buckets),
        spectrum.draws,
        cost,
        direction_of(buckets),
    )


def _observed_limits(model: ModelSummary, hits: Array, due: Array, chances: Array, level: Level) -> tuple[Array, Array]:
    """Limits on each bucket's share of the data, from the hits and the mass due by block."""
    count, total = hits.sum(axis=0), hits.sum()
    trials = np.clip(chances, np.maximum(count, 1), total)
    factor = design_effect(hits, due, trials, level) if model.sums else np.ones(len(count))
    limits = clopper_pearson(count / factor, trials / factor, level.alpha / 2)
    low, high = (np.where(np.isnan(factor), np.nan, limit * trials / total) for limit in limits)
    return low, high


def status_of(ratio: Estimate, tolerance: float, unsampled: bool) -> Status:
    least, most = 1 - tolerance - _SLACK, 1 + tolerance + _SLACK
    if ratio.low > most or ratio.high < least:
        return "outside"
    if ratio.low >= least and ratio.high <= most:
        return "inside"
    return "unsampled" if unsampled else "unclear"


def verdict_of(statuses: Collection[str], mass_inside: float) -> Literal["miscalibrated", "calibrated", "inconclusive"]:
    if "outside" in statuses:
        return "miscalibrated"
    return "calibrated" if mass_inside >= MASS_FOR_CALIBRATED else "inconclusive"


def _method(model: ModelSummary, spectrum: Spectrum) -> str:
    method = "exact" if model.exact else "Clopper-Pearson"
    if model.sums and not model.exact:
        method += " at the effective sample size, clustered by document"
    return f"{method}; expected mass from {spectrum.draws} samples" if spectrum.draws else method


def _probability(log10: float) -> float:
    return float(f"{10.0**log10:.12g}")


def _entropy(spectrum: Spectrum) -> Mean:
    """The surprisal that the model expects of its own outcomes."""
    count, mass, *nats = spectrum.grid.values
    with np.errstate(invalid="ignore"):
        totals = np.where(mass > -np.inf, np.exp(mass) * (count - mass), 0.0).sum(axis=1)
    totals = np.exp(spectrum.grid.values[NATS]).sum(axis=1) if nats else totals
    weights = np.exp(mass).sum(axis=1)
    value = float(totals.sum() / weights.sum())
    return (
        clustered(value, totals - value * weights, weights) if spectrum.conditional or spectrum.draws else Mean(value)
    )


def _explained(bucket: Bucket, members: range, model: ModelSummary, seen: Observed, hits: Array, due: Array) -> Bucket:
    """A flagged bucket with the outcomes and documents behind it. Their masses are shares of all the data."""
    assert model.spectrum is not None
    evidence = reduce(merge, (seen.evidence[member] for member in members if member in seen.evidence), Evidence())
    total, excess = seen.grid.values.sum(), bucket.observed > bucket.expected
    outcomes = [_outcome(label, weight / total) for label, weight in evidence.outcomes.most_common(_SHOWN)]
    labels, logprob = model.spectrum.labels, model.spectrum.listed
    if labels is not None and logprob is not None and not excess:
        # What is missing from the data can be named only from the model's side.
        rows = np.flatnonzero(audit_bucket(cell_of(logprob)) == members[0])
        rows = rows[np.argsort(-logprob[rows], kind="stable")[:KEPT]]
        found = [
            _outcome(label, evidence.outcomes[label] / total, q)
            for label, q in zip(labels[rows].tolist(), np.exp(logprob[rows]), strict=True)
            if label in evidence.outcomes or len(evidence.outcomes) < KEPT
        ]
        outcomes = sorted(found, key=lambda row: row["observed"] - row["expected"])[:_SHOWN] or outcomes
    if model.sums and not seen.grid.folded:
        blame = hits - due if excess else due - hits
        worst = np.argsort(-blame, kind="stable")[: min(np.count_nonzero(blame > 0), _SHOWN)]
        documents = [_document(model.sums.label(seen.grid.keys[b]), hits[b] / total, due[b] / total) for b in worst]
    else:
        documents = [_document(label, weight / total) for label, weight in evidence.documents.most_common(_SHOWN)]
    excerpts = tuple(excerpt for _, excerpt in evidence.excerpts)
    return replace(bucket, outcomes=tuple(outcomes), documents=tuple(documents), excerpts=excerpts)


def _outcome(label: object, observed: float, expected: float = math.nan) -> OutcomeShare:
    return {"outcome": str(label)[:200], "observed": float(observed), "expected": float(expected)}


def _document(label: object, observed: float, expected: float = math.nan) -> DocumentShare:
    return {"document": str(label)[:200], "observed": float(observed), "expected": float(expected)}
