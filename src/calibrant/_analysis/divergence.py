"""How far a model is from its reference (docs/methods.md#references)."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from calibrant._analysis.calibration.reference_audit import audit_against
from calibrant._analysis.summary.summary import Summary
from calibrant._analysis.summary.terms import AGREEMENT, DIVERGENCE, NOISE, STEADY, VARIATION, WEIGHT
from calibrant._base.errors import quote
from calibrant._core.lattice import ZERO
from calibrant._core.reference import HEAD, ReferenceStats
from calibrant._core.results import Estimate, Frozen, ReferenceResult
from calibrant._stats.intervals import Level, Mean
from calibrant._stats.shares import clopper_pearson, inflation

OVER_A_TABLE = "exact, over all the outcomes of the table"
_QUANTILES = ("0.5", "0.9", "0.99", "0.999", "1")
_MOST_NOISE = 0.25  # of the variance, at which an interval is 1.15 times as wide as an exact one
_CLIPPED = (
    "llama.cpp's base file clips log-probabilities at 16 nats under the likeliest token's. Below that the reference "
    "was taken to be as near to the model as it can be, so the KL is a little low, and the audit against it stops at "
    "1e-6."
)


def result_against(summary: Summary, name: str, level: Level, tolerance: float) -> ReferenceResult | None:
    model = summary.models[name]
    if (against := model.against) is None:
        return None
    if against.whole is not None:
        kl, variation, agreement = (level.interval(Mean(value)) for value in against.whole)
        quantiles = dict.fromkeys(_QUANTILES, kl.mean)
    else:
        kl, variation = (
            level.skewed(summary.mean(quantity, WEIGHT, name), summary.skew(quantity, name), least=0.0)
            for quantity in (DIVERGENCE, VARIATION)
        )
        variation, agreement = replace(variation, high=min(variation.high, 1.0)), _agreement(summary, name, level)
        assert model.divergences is not None
        quantiles = {share: model.divergences.quantile(float(share)) for share in _QUANTILES}
    audit = audit_against(model, against, level, tolerance)
    figures = kl, variation, agreement, Frozen(quantiles), audit
    return ReferenceResult(against.referent.name, *figures, _method(against), against.worst)


def _agreement(summary: Summary, name: str, level: Level) -> Estimate:
    """As the audit limits a share, so that it has an interval where every position agrees."""
    model, share = summary.models[name], summary.mean(AGREEMENT, WEIGHT, name).value
    total, factor = float(model.tallies.observations), 1.0
    if model.sums is not None:
        hits = np.column_stack((model.sums[AGREEMENT], model.sums[WEIGHT] - model.sums[AGREEMENT]))
        factor = inflation(hits, np.outer(model.sums[WEIGHT], (1, 1)), np.full(2, total), level).min()
    if math.isnan(factor):
        return Estimate(share)
    limits = clopper_pearson(np.array(share * total / factor), total / factor, level.alpha / 2)
    return Estimate(share, *map(float, limits))


def _method(against: ReferenceStats) -> str:
    if against.whole is not None:
        return OVER_A_TABLE
    if (size := against.referent.sketch) is None:
        return "from llama.cpp's clipped base file" if against.referent.clipped else "exact"
    return (
        f"from a sketch of {size:,} entries a position. Means are unbiased, but a sketch can miss a token that the "
        f"model rules out and the reference gives under 1/{size * HEAD:.0f}, and its quantiles miss probability that "
        "the model moves to where the reference has almost none"
    )


def cautions_against(summary: Summary, name: str, result: ReferenceResult) -> Iterator[str]:
    model = summary.models[name]
    assert model.against is not None
    size = model.against.referent.sketch
    if model.against.referent.clipped:
        yield _CLIPPED
    if result.kl.mean == math.inf:
        first, count = result.divergences[0], model.tallies.plus_infinity[DIVERGENCE]
        where = f", at {count:,} position(s), such as row {first.row:,} of the scores" if count else ""
        where += "" if first.document is None else f", in document {quote(first.document)}"
        yield (
            f"The KL is infinite{where}: the model gives probability 0 to {quote(first.ruled_out)}, and the reference "
            "does not. Total variation stays finite."
        )
    elif size is not None:
        yield from _of_sketch(summary, name, size, result)


def _of_sketch(summary: Summary, name: str, size: int, result: ReferenceResult) -> Iterator[str]:
    model, kl = summary.models[name], summary.mean(DIVERGENCE, WEIGHT, name)
    if model.observed is not None and model.observed.census.grid.cells[-1] == ZERO:
        yield (
            "The model gives some tokens probability 0. None is in the reference's sketch, but one that is not there "
            "may still make the KL infinite; --sketch all would show it."
        )
    noise = summary.mean(NOISE, WEIGHT, name).value / model.tallies.observations
    if noise > _MOST_NOISE * kl.variance > 0 and noise > (1e-3 * kl.value) ** 2:
        yield (
            f"The sketch's own noise is about {min(noise / kl.variance, 1):.0%} of the variance of the KL. For a "
            f"narrower interval, score the reference with --sketch {4 * size} or --sketch all."
        )
    if (steady := summary.mean(STEADY, WEIGHT, name).value) < 0.8 * result.kl.low:
        yield (
            f"The quantiles of KL miss about {1 - steady / kl.value:.0%} of it, which is probability that the model "
            "puts where the reference has almost none. The mean has it all, and --sketch all makes both exact."
        )
