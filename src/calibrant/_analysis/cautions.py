"""What a user should know before relying on a model's figures."""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from calibrant._analysis.compare.comparisons import Judge
from calibrant._analysis.compare.influence import is_counted
from calibrant._analysis.divergence import cautions_against
from calibrant._analysis.summary.pairing import Match, match_of
from calibrant._analysis.summary.summary import ModelSummary, Summary
from calibrant._analysis.summary.terms import BYTES, NATS, WEIGHT
from calibrant._core.batch import Certificate
from calibrant._core.formula import Formula
from calibrant._core.results import ModelResult
from calibrant._stats.totals import COUNTED_DOCUMENTS, EXACT_DOCUMENTS

_FEW_UNITS = 20


def cautions(name: str, result: ModelResult, judge: Judge, losses: list[Formula]) -> Iterator[str]:
    """The warnings for one model."""
    model = judge.summary.models[name]
    yield from model.origin.notes
    if words := model.origin.words:
        yield _per_word(model, judge.summary.mean(NATS, WEIGHT, name).value, words)
    if (lost := model.origin.lost_bytes) and words:
        yield f"Unknown words have {lost:,} byte(s). Bits per byte count them as predicted, so are too low."
    elif lost:
        share = f", {lost / model.sums[BYTES].sum():.2%} of the text" if model.sums and model.sums[BYTES].any() else ""
        yield (
            f"The tokenizer loses {lost:,} byte(s){share}. Bits per byte count them as if they were predicted, "
            "so are too low, and name no winner."
        )
    yield from _of_data(model, judge.summary.units(name))
    if model.origin.certificate:
        yield from _of_certificate(model.origin.certificate, result)
    if model.sums and result.documents >= COUNTED_DOCUMENTS:
        yield "The number of documents is an estimate, good to about 0.1%."
    if result.reference is not None:
        yield from cautions_against(judge.summary, name, result.reference)
    yield from _of_spectrum(name, result, judge)
    for loss in losses:
        if loss.unbounded_below and model.top_logprob > -1:
            yield f"{loss.name} is negative and unstable where q exceeds 1/e, as it does here; use shifted-loglog."
        if result.losses[loss.name].raw.mean == math.inf and not result.zero_probability:
            yield f"{loss.name} is shown as inf because some values are too large for float64."


def of_pairs(summary: Summary) -> Iterator[str]:
    """The warnings about comparisons."""
    if len(summary.models) > 1 and not is_counted(summary) and not any(own.exact for own in summary.models.values()):
        yield f"How few documents would overturn a difference is not counted past {EXACT_DOCUMENTS:,} of them."
    for (a, first), (b, second) in combinations(summary.models.items(), 2):
        starts = {model.origin.settings.get("start_token") for model in (first, second)}
        if len(starts - {None}) > 1 and match_of(a, first, b, second) is Match.OUTCOMES:
            yield (
                f"{a} and {b} were given different start tokens, which is part of any difference between them. "
                "To leave it out, score both with one --start-token."
            )


def _per_word(model: ModelSummary, nats: float, words: float) -> str:
    sentences = model.tallies.target_mass if model.exact else model.tallies.observations
    with np.errstate(over="ignore"):
        perplexity = np.exp(nats * sentences / words)
    return (
        "Each sentence is one observation, so the losses and the perplexity are those of whole sentences. "
        f"For each word, counting </s> as KenLM does, the perplexity is {perplexity:.7g}."
    )


def _of_data(model: ModelSummary, units: float) -> Iterator[str]:
    tallies, unit = model.tallies, "document" if model.sums else "observation"
    if model.origin.generated:
        yield "These are scores of the model's own output, not of held-out data: they show confidence, not quality."
    if model.exact and abs(tallies.target_mass - 1) > 1e-4:
        yield f"The target's probabilities add up to {tallies.target_mass:.6g}, and were normalised."
    if tallies.repeated_ids:
        yield "Ids repeat, yet each row counts as independent. If they label groups of rows, give them as documents."
    if model.origin.failed:
        yield f"{model.origin.failed} line(s) failed and hold no scores; the figures leave them out."
    if tallies.censored:
        yield (
            f"{tallies.censored} censored value(s) are left out. They are the least likely, so the losses are too low."
        )
    if tallies.zero:
        yield (
            f"{tallies.zero} observation(s) have probability 0, such as {', '.join(model.zeros)}. "
            "Unbounded losses are infinite; bounded ones such as linear stay finite."
        )
    if units <= 1:
        yield f"With one {unit} no interval holds, so none is given. Use more, or cut the data into independent parts."
    elif units < _FEW_UNITS:
        yield (
            f"The data is worth only {units:.3g} independent {unit}s. The t intervals then hold only if "
            f"{unit}s' mean losses are close to normal; no method holds without some such assumption."
        )


def _of_certificate(claim: Certificate, result: ModelResult) -> Iterator[str]:
    if any(item.certified for item in result.losses.values()):
        yield (
            "Certified intervals need new draws from the source that the model was calibrated on, and also fail if "
            f"its certificate does (a chance of {claim.delta:g})."
        )
    flagged = [b for b in result.calibration.buckets if b.status == "outside"] if result.calibration else []
    if flagged and all(b.observed < b.expected for b in flagged):
        yield (
            f"The flagged buckets are too rare, and hold {sum(b.expected for b in flagged):.2%} of the model's "
            f"mass. Its certificate lets {claim.alpha2:.2%} be overestimated; the audit allows none."
        )


def _of_spectrum(name: str, result: ModelResult, judge: Judge) -> Iterator[str]:
    if result.calibration is None:
        yield "No audit or calibrated loss: that needs the model's whole distribution, not only the outcomes' scores."
        return
    fit = judge.fit(name, judge.buckets)
    if fit and fit.buckets.missed:
        yield "No calibrated loss: the data reaches a bucket that the model's samples miss. Draw more samples."
    elif judge.too_coarse(name):
        yield (
            f"No calibrated loss: {result.observations:,} observations fill too few buckets, which would flatten "
            f"likely outcomes together with unlikely ones. It needs up to {judge.enough:,}."
        )
    elif fit:
        if judge.buckets < judge.wanted:
            yield f"Calibrated losses use {judge.buckets} buckets, not {judge.wanted}, as there are few observations."
        if last := fit.outside_guarantee:
            share = f", with {last:.0%} of the data," if last > 2 / judge.buckets else ""
            yield (
                f"The last bucket{share} is unbounded, so it is rescaled, not flattened, "
                "and lies outside the guarantee."
            )
    if missed := [b for b in result.calibration.buckets if math.isnan(b.ratio.mean)]:
        yield (
            f"{len(missed)} bucket(s), with {sum(b.observed for b in missed):.2%} of the data, were reached by none of "
            "the model's samples, so their ratios have only a lower limit."
        )
