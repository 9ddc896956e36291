"""The result of one model alone."""

import math
from dataclasses import replace
from typing import Literal

from calibrant._analysis.calibration.audit import audit_model
from calibrant._analysis.calibration.classes import estimate_rare_classes
from calibrant._analysis.calibration.reference_audit import audit_against_reference
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import (
    BITS_PER_BYTE,
    BYTES,
    ECE,
    KL,
    LOG_LOSS,
    LOSS_CHANGE,
    NATS,
    NONNEGATIVE_KL,
    POSSIBLE,
    TOP1_AGREEMENT,
    TOTAL_VARIATION,
    WEIGHT,
    Metric,
)
from calibrant._analysis.summary.summary import ModelSummary, Summary
from calibrant._analysis.tasks import find_task
from calibrant._core.provenance import Provenance
from calibrant._core.reasons import is_enough_for_winner
from calibrant._core.reference import SKETCH_HEAD_SHARE, ReferenceStats
from calibrant._core.results import Estimate, LossResult, ModelResult, ReferenceResult, exponentiate
from calibrant._stats.guarantees import BoundSetting, TheoremNotApplicable
from calibrant._stats.intervals import TIE_TOLERANCE, Level

_MIN_DOCUMENTS_FOR_DESIGN_EFFECT = 20
_KL_QUANTILES = ("0.5", "0.9", "0.99", "0.999", "1")


def analyse_model(estimator: Estimator, name: str, level: Level) -> ModelResult:
    """Return a model's losses, metrics and audit, with each interval at this level."""
    summary, criteria = estimator.summary, estimator.criteria
    model = summary.models[name]
    losses = {}
    for metric in criteria.losses:
        raw = estimator.interval(level, metric, name)
        recalibrated = estimator.recalibrated(name, metric, estimator.buckets)
        calibrated = None if recalibrated is None else estimator.calibrated_interval(level, recalibrated, metric, name)
        certified = None if estimator.of_slice else _certified_interval(model, metric, raw, level)
        losses[metric.name] = LossResult(raw, calibrated, certified)
    nats = estimator.interval(level, LOG_LOSS, name)
    fit = estimator.fit(name, estimator.buckets)
    return ModelResult(
        observations=model.tallies.observations,
        documents=model.documents,
        zero_probability=model.tallies.zero_probability,
        censored=model.tallies.censored + model.tallies.limited,
        failed=model.origin.failed,
        perplexity=exponentiate(nats),
        bits_per_byte=estimator.interval(level, BITS_PER_BYTE, name) if summary.has(BITS_PER_BYTE, name) else None,
        losses=losses,
        calibration=audit_model(
            model, level, criteria.evaluation_options.tolerance, rare_classes=estimate_rare_classes(model, level)
        ),
        outside_guarantee=fit.unbounded_share if fit else 0.0,
        settings=dict(model.origin.settings),
        source=_provenance(model),
        reference=_analyse_reference(estimator, name, level),
        metrics={
            metric.name: estimator.interval(level, metric, name)
            for metric in criteria.metrics
            if summary.has(metric, name)
        },
        size=None if estimator.of_slice else model.origin.size,
        ece_if_calibrated=_expect_calibration_error(estimator.summary, name),
        task=find_task(estimator.whole_summary.models[name]),
        arbitrary_scale=model.origin.has_arbitrary_scale,
        loss_without_zeros=_estimate_loss_without_zeros(estimator, name, level),
        word_perplexity=None if estimator.of_slice else _estimate_word_perplexity(estimator, name, level),
    )


def _estimate_loss_without_zeros(estimator: Estimator, name: str, level: Level) -> Estimate | None:
    """Return the log loss of the observations whose probability is not 0, if some are 0 and some are not."""
    summary = estimator.summary
    tallies = summary.models[name].tallies
    if not tallies.zero_probability or tallies.censored or tallies.limited or not summary.total(name, POSSIBLE):
        return None
    mean = summary.ratio_of_finite_terms(NATS, POSSIBLE, name)
    if not summary.models[name].exact:
        mean = mean.allow_jumps(estimator.skew(LOG_LOSS, name).jumps(), summary.total(name, POSSIBLE))
    return level.interval(mean, LOG_LOSS.bounds)


def _estimate_word_perplexity(estimator: Estimator, name: str, level: Level) -> Estimate | None:
    """Return the perplexity of a word, for a model of sentences. Its interval takes a word's mean length as known."""
    summary = estimator.summary
    model = summary.models[name]
    if not model.origin.words or model.tallies.is_weighted or not summary.has(BITS_PER_BYTE, name):
        return None
    bits = level.interval(estimator.mean(BITS_PER_BYTE, name), BITS_PER_BYTE.bounds)
    nats_per_bit = math.log(2) * summary.total(name, BYTES) / model.origin.words
    return exponentiate(Estimate(*(nats_per_bit * value for value in (bits.mean, bits.low, bits.high))))


def _expect_calibration_error(summary: Summary, name: str) -> float | None:
    """Return the ECE of a calibrated model, allowing for how alike the rows of a document are seen to be."""
    model = summary.models[name]
    if (bins := model.confidence_bins) is None or not bins.weights.any() or model.tallies.limited:
        return None
    effect = 1.0
    if _MIN_DOCUMENTS_FOR_DESIGN_EFFECT <= model.documents < model.tallies.rows and bins.variance_if_independent() > 0:
        effect = summary.ratio(ECE.numerator, WEIGHT, name).variance / bins.variance_if_independent()
    # The shares of a soft label vary less than separate rows do.
    return bins.error_if_calibrated(max(effect, 1e-9 if "label_shares" in summary.models[name].layout else 1.0))


def get_raw_estimate(model: ModelResult, metric: Metric) -> Estimate | None:
    """Return a model's raw value of a loss or a metric, from whichever of its fields holds that."""
    if metric.loss is not None:
        return model.losses[metric.name].raw if metric.name in model.losses else None
    standard = {BITS_PER_BYTE: model.bits_per_byte}
    if reference := model.reference:
        standard |= {KL: reference.kl, TOP1_AGREEMENT: reference.top1_agreement, LOSS_CHANGE: reference.loss_change}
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
        "bytes that the tokenizer or vocabulary loses": model.origin.lost_bytes,
    }
    return replace(source, left_out={what: count for what, count in left_out.items() if count})


def _certified_interval(model: ModelSummary, metric: Metric, raw: Estimate, level: Level) -> Estimate | None:
    """Return the finite-sample interval that a model's certificate gives (docs/methods.md#certified-intervals).

    It is None unless the loss is finite and has a bound, and the rows are a fixed number of independent draws.
    """
    certificate = model.origin.certificate
    if certificate is None or metric.loss is None:
        return None
    if model.exact or model.has_documents or level.anytime or not math.isfinite(raw.mean):
        return None
    try:
        setting = BoundSetting(metric.loss, certificate.log_domain_size, certificate.shortfall)
        radius = setting.radius(model.tallies.observations, level.alpha)
    except TheoremNotApplicable:
        return None
    return Estimate(raw.mean, raw.mean - radius, raw.mean + radius)


def _analyse_reference(estimator: Estimator, name: str, level: Level) -> ReferenceResult | None:
    """Return how far a model is from its reference, if it was scored against one (docs/methods.md#references)."""
    model = estimator.summary.models[name]
    if (reference := model.reference) is None:
        return None
    kl = estimator.interval(level, KL, name)
    if model.kl_histogram is None:  # a model of whole outcomes has one distribution, and so one KL
        quantiles = dict.fromkeys(_KL_QUANTILES, kl.mean)
    elif reference.reference_id.sketch and _misses_much_of_kl(estimator, name, kl):
        quantiles = dict.fromkeys(_KL_QUANTILES, math.nan)
    else:
        quantiles = {share: model.kl_histogram.quantile(float(share)) for share in _KL_QUANTILES}
    loss_change = estimator.interval(level, LOSS_CHANGE, name) if estimator.summary.has(LOSS_CHANGE, name) else None
    return ReferenceResult(
        name=reference.reference_id.name,
        kl=kl,
        total_variation=estimator.interval(level, TOTAL_VARIATION, name),
        top1_agreement=estimator.interval(level, TOP1_AGREEMENT, name),
        kl_quantiles=quantiles,
        calibration=audit_against_reference(model, reference, level, estimator.criteria.evaluation_options.tolerance),
        method=_describe_reference_method(reference),
        divergences=reference.worst,
        loss_change=loss_change,
        loss_verdict=_judge_loss_change(loss_change, estimator.summary.effective_sample_size(name)),
    )


def _judge_loss_change(change: Estimate | None, effective_size: float) -> Literal["better", "worse"] | None:
    if change is None or not is_enough_for_winner(effective_size):
        return None
    return "better" if change.high < -TIE_TOLERANCE else "worse" if change.low > TIE_TOLERANCE else None


def _misses_much_of_kl(estimator: Estimator, name: str, kl: Estimate) -> bool:
    """Return whether the estimate that a sketch's quantiles are of misses over a fifth of even the KL's lower end."""
    return math.isfinite(kl.low) and estimator.summary.ratio(NONNEGATIVE_KL, WEIGHT, name).value < 0.8 * kl.low


def _describe_reference_method(reference: ReferenceStats) -> str:
    if reference.exact is not None:
        return "exact, over all the outcomes of the table"
    if (size := reference.reference_id.sketch) is None:
        return "from llama.cpp's clipped base file" if reference.reference_id.clipped else "exact"
    # An outcome of probability 1 / head_entries or more is always in the sketch.
    head_entries = size * SKETCH_HEAD_SHARE
    return (
        f"from a sketch of {size:,} entries a position. Means are unbiased, but a sketch can miss a token that the "
        f"model rules out and the reference gives under 1/{head_entries:.0f}, and its quantiles miss probability that "
        "the model moves to where the reference has almost none"
    )
