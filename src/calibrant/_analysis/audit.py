"""The audit: for each bucket of probability, the mass that was observed against the mass that the model expected."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from calibrant._analysis.evidence import KEPT, Evidence
from calibrant._analysis.intervals import Level, Mean, clopper_pearson, clustered
from calibrant._analysis.result import Audit, Bucket, Estimate
from calibrant._analysis.summary import ModelSummary, Observed
from calibrant._arrays import Array
from calibrant._lattice import AUDIT_LOG10, AUDIT_STARTS, ZERO, audit_bucket, cell_of
from calibrant._spectrum import COUNT, MASS, Spectrum

MASS_FOR_CALIBRATED = 0.9
_DENSE_BLOCKS = 10  # a bucket hit by fewer documents cannot show its own clustering
_SHOWN = 5
_LEAST_LOG_MASS = -700  # an empty bucket with less is left out, as float64 cannot hold its mass


def audit(model: ModelSummary, seen: Observed, level: Level, tolerance: float) -> Audit:
    """Audit one model, with intervals that hold for all buckets at once."""
    spectrum = seen.spectrum
    # A lattice that stops short keeps all the remaining mass in its last cell, so the buckets from there on are one.
    reach = ZERO if spectrum._bounded or spectrum._draws else spectrum._grid.cells[-1]
    index = np.flatnonzero((reach >= AUDIT_STARTS) | (AUDIT_STARTS == ZERO))
    edges = AUDIT_LOG10[np.append(index, -1)]
    hits = seen.grid.by_bucket(AUDIT_STARTS[index])[0]
    logs = spectrum._grid.by_bucket(AUDIT_STARTS[index])
    used = np.flatnonzero(hits.any(axis=0) | (logs[MASS] > _LEAST_LOG_MASS).any(axis=0))
    hits, logs, total = hits[:, used], logs[..., used], hits.sum()
    masses = np.exp(logs[MASS])
    observed = hits.sum(axis=0) / total
    expected = masses.sum(axis=0) / (total if spectrum._conditional else len(masses))
    by_block = masses if spectrum._conditional else np.outer(hits.sum(axis=1), expected)
    zero = AUDIT_STARTS[index[used]] == ZERO

    each = level.shared(len(used) * (2 if spectrum._draws and not model.exact else 1))
    if model.exact:
        low, high, method = observed, observed, "exact"
    else:
        # A position can hit a bucket only if one of its outcomes lies there.
        sizes = np.exp(logs[COUNT]).sum(axis=0).round() if spectrum._conditional else np.full(len(used), total)
        trials = np.clip(sizes, np.maximum(hits.sum(axis=0), 1), total)
        inflation = _inflation(hits, by_block, trials, each) if model.sums else np.ones(len(used))
        low, high = clopper_pearson(hits.sum(axis=0) / inflation, trials / inflation, each.alpha / 2)
        low, high = (np.where(np.isnan(inflation), np.nan, limit * trials / total) for limit in (low, high))
        method = "Clopper-Pearson" + (" at the effective sample size, clustered by document" if model.sums else "")
    least, most = _sampling_limits(masses, spectrum._draws, each) if spectrum._draws else (expected, expected)
    with np.errstate(all="ignore"):
        ratio, low, high = observed / expected, low / np.where(zero, 0.0, most), high / least
    unsampled = (expected == 0) & ~zero & bool(spectrum._draws)
    low[zero], high[zero], ratio[unsampled] = np.inf, np.inf, np.nan

    slack = 1e-9
    outside = (low > 1 + tolerance + slack) | (high < 1 - tolerance - slack)
    inside = (low >= 1 - tolerance - slack) & (high <= 1 + tolerance + slack)
    mass_inside = float(min(observed[inside].sum(), expected[inside].sum()))
    buckets = []
    for j, at in enumerate(used):
        status = "outside" if outside[j] else "inside" if inside[j] else "unsampled" if unsampled[j] else "unclear"
        count = math.nan if model.exact else float(hits[:, j].sum())
        limits = (_probability(edges[at + 1]), _probability(edges[at]), float(edges[at + 1]), float(edges[at]))
        estimate = Estimate(float(ratio[j]), float(low[j]), float(high[j]))
        bucket = Bucket(*limits, count, float(observed[j]), float(expected[j]), estimate, status)
        if outside[j]:
            members = range(index[at], index[at + 1] if at + 1 < len(index) else len(AUDIT_STARTS))
            bucket = _explained(bucket, members, model, seen, hits[:, j], by_block[:, j])
        buckets.append(bucket)
    verdict = (
        "miscalibrated" if outside.any() else "calibrated" if mass_inside >= MASS_FOR_CALIBRATED else "inconclusive"
    )
    method += f"; expected mass from {spectrum._draws} samples" if spectrum._draws else ""
    distance = float(np.abs(observed - expected).sum() / 2)
    return Audit(verdict, distance, mass_inside, level.interval(_entropy(spectrum)), method, tuple(buckets))


def _probability(log10: float) -> float:
    return float(f"{10.0**log10:.12g}")


def _inflation(hits: Array, expected: Array, trials: Array, level: Level) -> Array:
    """How many observations are worth one independent draw, in each bucket (after Korn and Graubard).

    It is never below 1. A sparse bucket takes at least the dense ones' median, since its own spread says little.
    """
    weights, count = hits.sum(axis=1), hits.sum(axis=0)
    if np.count_nonzero(weights) < 2:
        return np.full(len(count), np.nan)
    with np.errstate(all="ignore"):
        residuals = hits - np.nan_to_num(expected / expected.sum(axis=0)) * count
        errors = [clustered(0.0, column, weights) for column in residuals.T]
        effect = np.array([error.variance for error in errors]) * weights.sum() ** 2 / (count * (1 - count / trials))
    known = np.isfinite(effect)
    dense = known & (np.count_nonzero(hits, axis=0) >= min(_DENSE_BLOCKS, len(weights)))
    # With nothing to go by, a whole document is worth one draw.
    typical = np.median(effect[dense]) if dense.any() else weights.mean()
    effect = np.maximum(np.where(known, effect, 0), np.where(dense, 1, max(typical, 1)))
    return np.asarray(effect * _wider(level, errors[0].df))


def _wider(level: Level, df: float) -> float:
    """The factor on a variance that turns a normal interval into this level's interval at `df`."""
    return float(min((level.critical(df) / special.ndtri(level.alpha / 2)) ** 2, 1e12))


def _sampling_limits(estimates: Array, draws: int, level: Level) -> tuple[Array, Array]:
    """Limits on each bucket's expected mass from independent estimates: Poisson's, at the effective count."""
    mean, runs = estimates.mean(axis=0), len(estimates)
    reached = mean > 0
    spread = (estimates / np.where(reached, mean, 1)).var(axis=0, ddof=1) / runs
    count = 1 / np.maximum(spread * _wider(Level(level.alpha), runs - 1), 1 / draws**2)
    low = mean * special.gammaincinv(count, level.alpha / 2) / count
    high = mean * special.gammainccinv(count + 1, level.alpha / 2) / count
    missed = -math.expm1(math.log(level.alpha / 2) / draws)
    return low, np.where(reached, np.minimum(high, 1), missed)


def _entropy(spectrum: Spectrum) -> Mean:
    """The surprisal that the model expects of its own outcomes."""
    count, mass = spectrum._grid.values
    with np.errstate(invalid="ignore"):
        totals = np.where(mass > -np.inf, np.exp(mass) * (count - mass), 0.0).sum(axis=1)
    weights = np.exp(mass).sum(axis=1)
    value = float(totals.sum() / weights.sum())
    return (
        clustered(value, totals - value * weights, weights) if spectrum._conditional or spectrum._draws else Mean(value)
    )


def _explained(bucket: Bucket, members: range, model: ModelSummary, seen: Observed, hits: Array, due: Array) -> Bucket:
    """A flagged bucket with the outcomes and documents behind it. Their masses are shares of all the data."""
    evidence = sum((seen.evidence[member] for member in members if member in seen.evidence), Evidence())
    total, excess = seen.grid.values.sum(), bucket.observed > bucket.expected
    outcomes = [_row("outcome", label, weight / total) for label, weight in evidence.outcomes.most_common(_SHOWN)]
    labels, logprob = seen.spectrum._listed or (None, np.empty(0))
    if labels is not None and not excess:
        # What is missing from the data can be named only from the model's side.
        rows = np.flatnonzero(audit_bucket(cell_of(logprob)) == members[0])
        rows = rows[np.argsort(-logprob[rows], kind="stable")[:KEPT]]
        found = [
            _row("outcome", label, evidence.outcomes[label] / total, q)
            for label, q in zip(labels[rows].tolist(), np.exp(logprob[rows]), strict=True)
            if label in evidence.outcomes or len(evidence.outcomes) < KEPT
        ]
        outcomes = sorted(found, key=lambda row: row["observed"] - row["expected"])[:_SHOWN] or outcomes
    if model.sums and not seen.grid.folded:
        blame = hits - due if excess else due - hits
        worst = np.argsort(-blame, kind="stable")[: min(np.count_nonzero(blame > 0), _SHOWN)]
        names = [model.sums.labels[int(key)] for key in seen.grid.keys[worst]]
        documents = [
            _row("document", name, hits[b] / total, due[b] / total) for name, b in zip(names, worst, strict=True)
        ]
    else:
        documents = [
            _row("document", label, weight / total) for label, weight in evidence.documents.most_common(_SHOWN)
        ]
    excerpts = tuple(excerpt for _, excerpt in evidence.excerpts)
    return replace(bucket, outcomes=tuple(outcomes), documents=tuple(documents), excerpts=excerpts)


def _row(kind: str, label: object, observed: float, expected: float = math.nan) -> dict[str, Any]:
    return {kind: str(label)[:200], "observed": float(observed), "expected": float(expected)}
