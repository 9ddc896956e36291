"""The result of one model alone."""

import math
from dataclasses import replace

import numpy as np

from calibrant._analysis.calibration.audit import audit
from calibrant._analysis.divergence import result_against
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import BITS_PER_BYTE, KL, LOG_LOSS, Metric
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._core.provenance import Provenance
from calibrant._core.results import Estimate, LossResult, ModelResult
from calibrant._stats.guarantees import Inapplicable, Setting
from calibrant._stats.intervals import Level


def analyse_model(estimator: Estimator, name: str, level: Level) -> ModelResult:
    """Return a model's losses, metrics and audit, with each interval at this level."""
    summary, criteria = estimator.summary, estimator.criteria
    model = summary.models[name]
    losses = {}
    for metric in criteria.losses:
        raw = estimator.interval(level, metric, name)
        recalibrated = estimator.recalibrated(name, metric, estimator.buckets)
        calibrated = None if recalibrated is None else level.interval(recalibrated.mean)
        certified = None if estimator.of_slice else _certified_interval(model, metric, raw, level)
        losses[metric.name] = LossResult(raw, calibrated, certified)
    nats = estimator.interval(level, LOG_LOSS, name)
    with np.errstate(over="ignore"):
        perplexity = Estimate(*np.exp([nats.mean, nats.low, nats.high]).tolist())
    fit = estimator.fit(name, estimator.buckets)
    return ModelResult(
        observations=model.tallies.observations,
        documents=model.documents,
        zero_probability=model.tallies.zero,
        censored=model.tallies.censored,
        failed=model.origin.failed,
        perplexity=perplexity,
        bits_per_byte=estimator.interval(level, BITS_PER_BYTE, name) if summary.has(BITS_PER_BYTE, name) else None,
        losses=losses,
        calibration=audit(model, level, criteria.evaluation_options.tolerance),
        outside_guarantee=fit.outside_guarantee if fit else 0.0,
        settings=dict(model.origin.settings),
        source=_provenance(model),
        reference=result_against(estimator, name, level),
        metrics={
            metric.name: estimator.interval(level, metric, name)
            for metric in criteria.metrics
            if summary.has(metric, name)
        },
    )


def estimate_of(model: ModelResult, metric: Metric) -> Estimate | None:
    """Return a model's raw value of a loss or a metric, from whichever of its fields holds that."""
    if metric.loss is not None:
        return model.losses[metric.name].raw if metric.name in model.losses else None
    standard = {BITS_PER_BYTE: model.bits_per_byte, KL: model.reference.kl if model.reference else None}
    return model.metrics.get(metric.name) or standard.get(metric)


def _provenance(model: ModelSummary) -> Provenance | None:
    """Return how the scores were read, with the count of each thing that the figures leave out."""
    source = model.origin.source
    if source is None:
        return None
    left_out = {
        **source.left_out,
        "failed requests": model.origin.failed,
        "censored values": model.tallies.censored,
        "bytes that the tokenizer loses": model.origin.lost_bytes,
    }
    return replace(source, left_out={what: count for what, count in left_out.items() if count})


def _certified_interval(model: ModelSummary, metric: Metric, raw: Estimate, level: Level) -> Estimate | None:
    """Return the interval that a certificate earns for independent draws (docs/methods.md#certified-intervals)."""
    certificate = model.origin.certificate
    if certificate is None or metric.loss is None:
        return None
    if model.exact or model.sums or level.anytime or not math.isfinite(raw.mean):
        return None
    try:
        setting = Setting(metric.loss, certificate.log_domain_size, certificate.shortfall)
        radius = setting.radius(model.tallies.observations, level.alpha)
    except Inapplicable:
        return None
    return Estimate(raw.mean, raw.mean - radius, raw.mean + radius)
