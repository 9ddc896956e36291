"""The warnings of a result: what a user should know before relying on its figures."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import TypeAlias

import numpy as np

from calibrant._analysis.calibration.classes import class_names, underrepresented_classes
from calibrant._analysis.compare.influence import has_sums_for_each_document
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import BYTES, KL, LOG_LOSS, OUTSIDE_CHOICES, SKETCH_VARIANCE, WEIGHT
from calibrant._analysis.slices import follows_from_outcome, holds_whole_documents
from calibrant._analysis.summary.pairing import Match, match_models
from calibrant._analysis.summary.summary import FieldSummary, ModelSummary, Summary
from calibrant._base.errors import quote
from calibrant._checks.caveats import RatedWarning, major, minor, rate
from calibrant._core.class_groups import match_class_labels
from calibrant._core.fields import BY_CLASS_ADVICE, POSITION, describe_lookalikes
from calibrant._core.results import Caveat, ModelResult, ReferenceResult, Result, Slice
from calibrant._core.totals import Certificate
from calibrant._stats.totals import COUNTED_DOCUMENTS, EXACT_DOCUMENTS

_MIN_EFFECTIVE_SIZE = 20
_MAX_NOISE_SHARE = 0.25  # of the variance, at which an interval is 1.15 times as wide as an exact one
_CLIPPED_REFERENCE = (
    "llama.cpp's base file clips log-probabilities at 16 nats under the likeliest token's. Below that the reference "
    "was taken to be as near to the model as it can be, so the KL is a little low, and the audit against it stops at "
    "1e-6."
)


_Warnings: TypeAlias = Iterator[str | RatedWarning]


def collect_warnings(result: Result, estimator: Estimator) -> dict[str, Caveat]:
    """Return each warning with its brief form. One that holds for only some of the models starts with their names."""
    summary = estimator.summary
    models_by_warning: dict[tuple[str, Caveat], list[str]] = {}
    for name, model in result.models.items():
        for warning in _check_model(name, model, estimator):
            models_by_warning.setdefault(rate(warning), []).append(name)
    warnings = {}
    for (text, caveat), names in models_by_warning.items():
        whose = "" if len(names) == len(result.models) else f"{', '.join(names)}: "
        warnings[whose + text] = replace(caveat, summary=whose + caveat.summary)
    others = list(_check_comparisons(summary))
    for field in summary.fields.values():
        others += map(minor, _check_slice_audits(field, summary))
        others += _check_slices(field, [part for part in result.slices if part.by == field.name], summary)
    return warnings | dict(map(rate, others))


def _check_model(name: str, result: ModelResult, estimator: Estimator) -> _Warnings:
    """Yield the warnings about one model."""
    summary = estimator.summary
    model = summary.models[name]
    yield from model.origin.notes
    if model.origin.has_arbitrary_scale:
        yield major(
            "The scores have no stated scale, so only their ranks are judged. The losses are of an arbitrary softmax; "
            "pass --recalibrate to judge them after a map, or --values logits if they are logits."
        )
    if model.origin.excess_mass:
        yield major("The probabilities do not add up to 1, so the losses are not those of a distribution.")
    if summary.has(OUTSIDE_CHOICES, name):
        outside = summary.mean(OUTSIDE_CHOICES, name).value
        at_most = "at most " if model.tallies.limited else ""
        yield f"On average {at_most}{outside:.1%} of the probability is outside the choices."
    if model.origin.words and not model.tallies.is_weighted:
        yield minor(_describe_word_perplexity(model, summary.mean(LOG_LOSS, name).value, model.origin.words))
    if model.origin.lost_bytes and result.bits_per_byte:
        text = _describe_lost_bytes(model, may_have_stopped_early=estimator.criteria.anytime)
        lost = "Unknown words are not spelt out" if model.origin.words else "The tokenizer loses some of the text"
        yield major(text, f"{lost}, so the losses are too low.")
    yield from _check_data(model, summary.effective_sample_size(name))
    if model.origin.certificate:
        yield from map(minor, _check_certificate(model.origin.certificate, result))
    if model.has_documents and result.documents >= COUNTED_DOCUMENTS:
        yield minor("The number of documents is an estimate, good to about 0.1%.")
    if result.reference is not None:
        yield from _check_reference(summary, name, result.reference)
    yield from map(minor, _check_spectrum(name, result, estimator))
    yield from _check_losses(model, result, estimator.criteria)
    yield from _check_classes(name, model, result, estimator.criteria)


def _check_losses(model: ModelSummary, result: ModelResult, criteria: Criteria) -> _Warnings:
    """Yield a warning for each loss that is unstable on these scores, or that overflowed."""
    for loss in (metric.loss for metric in criteria.losses if metric.loss):
        if loss.unbounded_below and model.top_logprob > -1:
            yield major(
                f"{loss.name} is negative and unstable where q exceeds 1/e, as it does here; use shifted-loglog."
            )
        if result.losses[loss.name].raw.mean == math.inf and not result.zero_probability:
            yield major(f"{loss.name} is shown as inf because some values are too large for float64.")


def _check_comparisons(summary: Summary) -> _Warnings:
    """Yield the warnings about pairs of models."""
    has_exact_target = any(model.exact for model in summary.models.values())
    if len(summary.models) > 1 and not has_sums_for_each_document(summary) and not has_exact_target:
        yield minor(f"How few documents would overturn a difference is not counted past {EXACT_DOCUMENTS:,} of them.")
    for (a, first), (b, second) in combinations(summary.models.items(), 2):
        settings = first.origin.settings, second.origin.settings
        start_tokens = {each.get("start_token") for each in settings if "chat_template" not in each}
        if len(start_tokens - {None}) > 1 and match_models(a, first, b, second) is Match.OUTCOMES:
            yield major(
                f"{a} and {b} were given different start tokens, which is part of any difference between them. "
                "To leave it out, score both with one --start-token."
            )


def _describe_word_perplexity(model: ModelSummary, nats_per_sentence: float, words: float) -> str:
    sentences = model.tallies.target_mass if model.exact else model.tallies.observations
    unit = "text" if model.origin.joined_sentences else "sentence"
    with np.errstate(over="ignore"):
        perplexity = np.exp(nats_per_sentence * sentences / words)
    return (
        f"Each {unit} is one observation, so the losses and the perplexity are those of whole {unit}s. "
        f"For each word, counting </s> as KenLM does, the perplexity is {perplexity:.7g}."
    )


def _describe_lost_bytes(model: ModelSummary, *, may_have_stopped_early: bool) -> str:
    """Return the warning on text that the model does not score, such as what its tokenizer drops.

    After an early stop it gives no share, as the lost bytes may have been counted over all the data.
    """
    lost = model.origin.lost_bytes
    if model.origin.words:
        return f"Unknown words have {lost:,} byte(s) that are not predicted, so bits per byte have only a lower limit."
    share = ""
    if model.sums and model.sums[BYTES].any() and not may_have_stopped_early:
        share = f", {lost / model.sums[BYTES].sum():.2%} of the text"
    return f"The tokenizer loses {lost:,} byte(s){share}, so bits per byte have only a lower limit, and name no winner."


def _check_data(model: ModelSummary, effective_size: float) -> _Warnings:
    """Yield the warnings about rows that are missing or odd, and about a sample that is too small."""
    tallies = model.tallies
    unit = "document" if model.has_documents else "observation"
    if model.origin.generated:
        yield major(
            "These are scores of the model's own output, not of held-out data: they show confidence, not quality.",
            "These scores are of generated text, so they show confidence, not quality.",
        )
    if model.exact and abs(tallies.target_mass - 1) > 1e-4:
        yield f"The target's probabilities add up to {tallies.target_mass:.6g}, and were normalised."
    if model.repeated_documents and model.origin.settings.get("clusters") != "windows":
        yield f"{model.repeated_documents:,} document(s) repeat a text. All its copies count as one document."
    if model.origin.failed:
        yield major(f"{model.origin.failed} line(s) failed and hold no scores; the figures leave them out.")
    if tallies.censored:
        yield major(
            f"{tallies.censored} value(s) are censored: the server did not give them, so the losses have only limits."
        )
    if tallies.limited:
        yield major(
            f"{tallies.limited:,} response(s) are censored: a choice is not among their top_logprobs. So the losses "
            "have only limits, and there is no audit. Accuracy goes by the choices that are listed.",
            f"A choice is unlisted in {tallies.limited:,} of the responses, so losses have only limits.",
        )
    if tallies.zero_probability:
        yield minor(  # The first screen has its own sentence on these.
            f"{tallies.zero_probability} observation(s) have probability 0, such as {', '.join(model.zeros)}. "
            "Unbounded losses are infinite; bounded ones such as linear stay finite."
        )
    if effective_size <= 1:
        yield major(
            f"With one {unit} no interval holds, so none is given. Use more, or cut the data into independent parts."
        )
    elif effective_size < _MIN_EFFECTIVE_SIZE:
        yield major(
            f"The data is worth only {effective_size:.3g} independent {unit}s. The t intervals then hold only if "
            f"{unit}s' mean losses are close to normal; no method holds without some such assumption.",
            f"The effective sample size is only {effective_size:.3g}, so the intervals are rough.",
        )


def _check_certificate(certificate: Certificate, result: ModelResult) -> Iterator[str]:
    """Yield what certified intervals rest on, and why a certified model may still fail the audit."""
    if any(loss.certified for loss in result.losses.values()):
        yield (
            "Certified intervals need new draws from the source that the model was calibrated on, and also fail if "
            f"its certificate does (a chance of {certificate.delta:g})."
        )
    buckets = result.calibration.buckets if result.calibration else ()
    flagged = [bucket for bucket in buckets if bucket.status == "outside"]
    if flagged and all(bucket.observed < bucket.expected for bucket in flagged):
        mass = sum(bucket.expected for bucket in flagged)
        yield (
            f"The flagged buckets are too rare, and hold {mass:.2%} of the model's "
            f"mass. Its certificate lets {certificate.alpha2:.2%} be overestimated; the audit allows none."
        )


def _check_spectrum(name: str, result: ModelResult, estimator: Estimator) -> Iterator[str]:
    """Yield why a model's audit or calibrated losses are missing, or are weaker than was asked for.

    To flatten a bucket is to make its outcomes equally likely. To rescale it is to multiply them all by one factor.
    """
    model = estimator.summary.models[name]
    if result.calibration is None and (
        model.origin.joined_sentences or model.origin.has_arbitrary_scale or model.tallies.limited
    ):
        return
    if result.calibration is None:
        yield "No audit or calibrated loss: that needs the model's whole distribution, not only the outcomes' scores."
        return
    fit = estimator.fit(name, estimator.buckets)
    if fit and fit.buckets.has_unsampled_bucket:
        yield "No calibrated loss: the data reaches a bucket that the model's samples miss. Draw more samples."
    elif estimator.has_too_few_buckets(name):
        yield (
            f"No calibrated loss: {result.observations:,} observations fill too few buckets, which would flatten "
            f"likely outcomes together with unlikely ones. It needs up to {estimator.required_observations:,}."
        )
    elif fit:
        requested = estimator.criteria.evaluation_options.buckets
        if estimator.buckets < requested:
            yield f"Calibrated losses use {estimator.buckets} buckets, not {requested}, as there are few observations."
        if last_share := fit.unbounded_share:
            # A bucket holds about 1 / buckets of the data, so the share is worth giving only if it is over twice that.
            share = f", with {last_share:.0%} of the data," if last_share > 2 / estimator.buckets else ""
            yield (
                f"The last bucket{share} is unbounded, so it is rescaled, not flattened, "
                "and lies outside the guarantee."
            )
    if missed := [bucket for bucket in result.calibration.buckets if math.isnan(bucket.ratio.mean)]:
        observed = sum(bucket.observed for bucket in missed)
        yield (
            f"{len(missed)} bucket(s), with {observed:.2%} of the data, were reached by none of "
            "the model's samples, so their ratios have only a lower limit."
        )


def _check_reference(summary: Summary, name: str, result: ReferenceResult) -> _Warnings:
    """Yield the warnings about a KL that is infinite, or that rests on only part of the reference."""
    model = summary.models[name]
    assert model.reference is not None
    sketch_size = model.reference.reference_id.sketch
    if model.reference.reference_id.clipped:
        yield RatedWarning(
            _CLIPPED_REFERENCE, "medium", "llama.cpp's base file clips small probabilities, so the KL is a little low."
        )
    if result.kl.mean == math.inf:
        first = result.divergences[0]
        count = model.tallies.plus_infinity[KL.numerator]
        where = f", at {count:,} position(s), such as row {first.row:,} of the scores" if count else ""
        if first.document is not None:
            where += f", in document {quote(first.document)}"
        yield major(
            f"The KL is infinite{where}: the model gives probability 0 to {quote(first.ruled_out)}, and the reference "
            "does not. Total variation stays finite.",
            "The KL is infinite, as the model rules out something that the reference allows.",
        )
    elif sketch_size is not None:
        yield from _check_sketch(summary, name, result, sketch_size=sketch_size)


def _check_sketch(summary: Summary, name: str, result: ReferenceResult, *, sketch_size: int) -> _Warnings:
    """Yield the warnings about what a sketch of the reference misses, and about the noise that it adds."""
    model = summary.models[name]
    kl = summary.mean(KL, name)
    if model.may_have_infinite_kl:
        yield major(
            "The model gives some tokens probability 0. None is in the reference's sketch, but one that is not there "
            "may still make the KL infinite, so that has only a lower limit; --sketch all would settle it.",
            "The model rules out some tokens, so its KL may be infinite; see --sketch all.",
        )
    noise = summary.ratio(SKETCH_VARIANCE, WEIGHT, name).value / model.tallies.observations
    # Noise with a standard deviation under 0.1% of the KL is not worth a warning, whatever its share of the variance.
    if noise > _MAX_NOISE_SHARE * kl.variance > 0 and noise > (1e-3 * kl.value) ** 2:
        yield minor(
            f"The sketch's own noise is about {min(noise / kl.variance, 1):.0%} of the variance of the KL. For a "
            f"narrower interval, score the reference with --sketch {4 * sketch_size} or --sketch all."
        )
    if math.isnan(result.kl_quantiles["1"]):
        yield minor(
            "No quantiles of KL are given, as a sketch's would miss the probability that the model puts where the "
            "reference has almost none. The mean has it all, and --sketch all gives both."
        )


def _check_classes(name: str, model: ModelSummary, result: ModelResult, criteria: Criteria) -> Iterator[str]:
    """Yield the warnings about the class groups, and about classes whose faults the result does not show."""
    masses = model.totals.breakdown.classes
    if masses is None or not model.has_classes:
        return
    if criteria.class_groups is not None:
        used = set(match_class_labels(class_names(masses), criteria.class_groups).values())
        if unknown := [label for label in criteria.class_groups if label not in used]:
            yield f"{len(unknown):,} label(s) in the class groups, such as {quote(unknown[0])}, name no class."
        if alike := describe_lookalikes(criteria.class_groups.values()):
            yield f"The class groups {alike}"
    if result.classes and (scarce := underrepresented_classes(result.classes.items, model)):
        worst = max(scarce, key=lambda row: row.expected)
        expected = worst.expected * model.tallies.observations
        yield (
            f"{len(scarce):,} class(es) came in too few documents to be judged, though they were often expected: "
            f"{quote(worst.name)} came {worst.count:,.0f} time(s), of {expected:,.0f} expected. Unless it comes in "
            "rare bursts, the model gives it too much."
        )


def _check_slice_audits(field: FieldSummary, summary: Summary) -> Iterator[str]:
    """Yield why the slices of one field have no audit, or what their audit assumes."""
    by = field.name
    spectra = {name: model.spectrum for name, model in summary.models.items() if model.spectrum}
    unaudited = [
        name
        for name, spectrum in spectra.items()
        if spectrum.conditional and by not in summary.models[name].totals.breakdown.spectra
    ]
    obstacle = None
    if not holds_whole_documents(summary, field):
        obstacle = "they cut documents apart"
    elif follows_from_outcome(field):
        obstacle = (
            "they seem to follow from the outcome, and even the true model fails on rows that are chosen so; "
            f"{BY_CLASS_ADVICE}"
        )

    if obstacle is not None:
        if spectra and by != POSITION:
            yield f"The slices by {by} have no audit, as {obstacle}."
    elif unaudited:
        yield (
            f"The slices by {by} have no audit for {', '.join(unaudited)}, whose scores have no spectrum for each. "
            f"Score with --by {by}, or in Python with slices=."
        )
    elif any(not spectrum.conditional for spectrum in spectra.values()):
        yield f"The model does not see {by}, so each slice is audited as if it were all the data."


def _check_slices(field: FieldSummary, slices: list[Slice], summary: Summary) -> _Warnings:
    """Yield warnings about slices that are small or have lookalike names."""
    by = field.name
    if alike := describe_lookalikes(part.value or "" for part in slices):
        yield f"By {by}, the slices {alike}"
    sizes = (min(map(field.parts[part.value or ""].summary.effective_sample_size, part.models)) for part in slices)
    if small := sum(size < _MIN_EFFECTIVE_SIZE for size in sizes):
        unit = "documents" if summary.joint is None else "observations"
        verb = "has" if small in (1, len(slices)) else "have"
        which = "Each slice" if small == len(slices) else f"{small} of the {len(slices)} slices"
        yield RatedWarning(
            f"{small} of the {len(slices)} slices by {by} are worth fewer than {_MIN_EFFECTIVE_SIZE} independent "
            f"{unit}. Their intervals hold only if {unit}' mean losses are close to normal.",
            "medium",
            f"{which} by {by} {verb} little data, so the intervals are rough.",
        )
