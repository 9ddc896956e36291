"""One model's figures."""

import math
from dataclasses import replace

import numpy as np

from calibrant._analysis.calibration.audit import audit
from calibrant._analysis.compare.comparisons import Judge
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.divergence import result_against
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._analysis.summary.terms import BYTES, NATS, WEIGHT, quantity_of
from calibrant._core.formula import Formula
from calibrant._core.provenance import Provenance
from calibrant._core.results import Estimate, Frozen, LossResult, ModelResult
from calibrant._stats.guarantees import Inapplicable, Setting
from calibrant._stats.intervals import Level


def figures_of(name: str, judge: Judge, criteria: Criteria, level: Level) -> ModelResult:
    summary = judge.summary
    model = summary.models[name]
    losses = {}
    for loss in criteria.losses:
        raw = judge.interval(level, quantity_of(loss), WEIGHT, name)
        after = judge.recalibrated(name, loss, judge.buckets)
        calibrated = None if after is None else level.interval(after.mean)
        losses[loss.name] = LossResult(raw, calibrated, None if judge.of_slice else _certified(model, loss, raw, level))
    nats = judge.interval(level, NATS, WEIGHT, name)
    with np.errstate(over="ignore"):
        perplexity = Estimate(*np.exp([nats.mean, nats.low, nats.high]).tolist())
    fit = judge.fit(name, judge.buckets)
    return ModelResult(
        observations=model.tallies.observations,
        documents=model.documents,
        zero_probability=model.tallies.zero,
        censored=model.tallies.censored,
        failed=model.origin.failed,
        perplexity=perplexity,
        bits_per_byte=judge.interval(level, NATS, BYTES, name) if model.has_bytes else None,
        losses=Frozen(losses),
        calibration=audit(model, model.observed, level, criteria.judging.tolerance) if model.observed else None,
        outside_guarantee=fit.outside_guarantee if fit else 0.0,
        settings=Frozen(model.origin.settings),
        source=_source(model),
        reference=result_against(summary, name, level, criteria.judging.tolerance),
    )


def _source(model: ModelSummary) -> Provenance | None:
    counted = {"failed requests": model.origin.failed, "censored values": model.tallies.censored}
    counted["bytes that the tokenizer loses"] = model.origin.lost_bytes
    source = model.origin.source
    if source is None:
        return None
    return replace(source, left_out={what: count for what, count in {**source.left_out, **counted}.items() if count})


def _certified(model: ModelSummary, loss: Formula, raw: Estimate, level: Level) -> Estimate | None:
    """The interval that a certificate earns for independent draws (docs/methods.md#certified-intervals)."""
    claim = model.origin.certificate
    if claim is None or model.exact or model.sums or level.anytime or not math.isfinite(raw.mean):
        return None
    try:
        radius = Setting(loss, claim.log_domain_size, claim.shortfall).radius(model.tallies.observations, level.alpha)
    except Inapplicable:
        return None
    return Estimate(raw.mean, raw.mean - radius, raw.mean + radius)
