"""What a user should know before relying on a model's figures."""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from calibrant._analysis.calibration.classes import audit_classes, class_names, underrepresented_classes
from calibrant._analysis.compare.influence import is_counted
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import BYTES, KL, LOG_LOSS, NONNEGATIVE_KL, SKETCH_VARIANCE, WEIGHT
from calibrant._analysis.slices import follows_from_outcome, holds_whole_documents
from calibrant._analysis.summary.pairing import Match, match_of
from calibrant._analysis.summary.summary import FieldSummary, ModelSummary, Summary
from calibrant._base.errors import quote
from calibrant._core.class_groups import matched
from calibrant._core.fields import BY_CLASS, POSITION, lookalikes
from calibrant._core.lattice import ZERO
from calibrant._core.results import ModelResult, ReferenceResult, Result, Slice
from calibrant._core.totals import Certificate
from calibrant._stats.totals import COUNTED_DOCUMENTS, EXACT_DOCUMENTS

_FEW_UNITS = 20
_NAMES_OF_THE_OUTCOME = ("correct", "is_correct", "incorrect", "wrong", "error", "hit")
_MOST_NOISE = 0.25  # of the variance, at which an interval is 1.15 times as wide as an exact one
_CLIPPED = (
    "llama.cpp's base file clips log-probabilities at 16 nats under the likeliest token's. Below that the reference "
    "was taken to be as near to the model as it can be, so the KL is a little low, and the audit against it stops at "
    "1e-6."
)


def collect_warnings(result: Result, estimator: Estimator) -> tuple[str, ...]:
    """Return all of a result's warnings. One that holds for only some of the models starts with their names."""
    summary = estimator.summary
    models_by_warning: dict[str, list[str]] = {}
    for name, model in result.models.items():
        of_classes = class_cautions(name, summary.models[name], model, estimator.criteria)
        for text in (*cautions(name, model, estimator), *of_classes):
            models_by_warning.setdefault(text, []).append(name)
    warnings = [
        text if len(names) == len(result.models) else f"{', '.join(names)}: {text}"
        for text, names in models_by_warning.items()
    ]
    warnings += of_pairs(summary)
    for field in summary.fields.values():
        warnings += _of_field(field, [item for item in result.slices if item.by == field.name], summary)
    return tuple(warnings)


def cautions(name: str, result: ModelResult, estimator: Estimator) -> Iterator[str]:
    """The warnings for one model."""
    model = estimator.summary.models[name]
    yield from model.origin.notes
    if words := model.origin.words:
        yield _per_word(model, estimator.summary.mean(LOG_LOSS, name).value, words)
    if (lost := model.origin.lost_bytes) and words:
        yield f"Unknown words have {lost:,} byte(s). Bits per byte count them as predicted, so are too low."
    elif lost:
        share = f", {lost / model.sums[BYTES].sum():.2%} of the text" if model.sums and model.sums[BYTES].any() else ""
        yield (
            f"The tokenizer loses {lost:,} byte(s){share}. Bits per byte count them as if they were predicted, "
            "so are too low, and name no winner."
        )
    yield from _of_data(model, estimator.summary.effective_sample_size(name))
    if model.origin.certificate:
        yield from _of_certificate(model.origin.certificate, result)
    if model.sums and result.documents >= COUNTED_DOCUMENTS:
        yield "The number of documents is an estimate, good to about 0.1%."
    if result.reference is not None:
        yield from cautions_against(estimator.summary, name, result.reference)
    yield from _of_spectrum(name, result, estimator)
    for loss in (metric.loss for metric in estimator.criteria.losses if metric.loss):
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


def _of_spectrum(name: str, result: ModelResult, estimator: Estimator) -> Iterator[str]:
    if result.calibration is None:
        yield "No audit or calibrated loss: that needs the model's whole distribution, not only the outcomes' scores."
        return
    fit = estimator.fit(name, estimator.buckets)
    if fit and fit.buckets.missed:
        yield "No calibrated loss: the data reaches a bucket that the model's samples miss. Draw more samples."
    elif estimator.too_coarse(name):
        yield (
            f"No calibrated loss: {result.observations:,} observations fill too few buckets, which would flatten "
            f"likely outcomes together with unlikely ones. It needs up to {estimator.enough:,}."
        )
    elif fit:
        if estimator.buckets < (wanted := estimator.criteria.evaluation_options.buckets):
            yield f"Calibrated losses use {estimator.buckets} buckets, not {wanted}, as there are few observations."
        if last := fit.outside_guarantee:
            share = f", with {last:.0%} of the data," if last > 2 / estimator.buckets else ""
            yield (
                f"The last bucket{share} is unbounded, so it is rescaled, not flattened, "
                "and lies outside the guarantee."
            )
    if missed := [b for b in result.calibration.buckets if math.isnan(b.ratio.mean)]:
        yield (
            f"{len(missed)} bucket(s), with {sum(b.observed for b in missed):.2%} of the data, were reached by none of "
            "the model's samples, so their ratios have only a lower limit."
        )


def cautions_against(summary: Summary, name: str, result: ReferenceResult) -> Iterator[str]:
    model = summary.models[name]
    assert model.reference is not None
    size = model.reference.reference_id.sketch
    if model.reference.reference_id.clipped:
        yield _CLIPPED
    if result.kl.mean == math.inf:
        first, count = result.divergences[0], model.tallies.plus_infinity[KL.numerator]
        where = f", at {count:,} position(s), such as row {first.row:,} of the scores" if count else ""
        where += "" if first.document is None else f", in document {quote(first.document)}"
        yield (
            f"The KL is infinite{where}: the model gives probability 0 to {quote(first.ruled_out)}, and the reference "
            "does not. Total variation stays finite."
        )
    elif size is not None:
        yield from _of_sketch(summary, name, size, result)


def _of_sketch(summary: Summary, name: str, size: int, result: ReferenceResult) -> Iterator[str]:
    model, kl = summary.models[name], summary.mean(KL, name)
    if model.spectrum is not None and model.spectrum.grid.cells[-1] == ZERO:
        yield (
            "The model gives some tokens probability 0. None is in the reference's sketch, but one that is not there "
            "may still make the KL infinite; --sketch all would show it."
        )
    noise = summary.ratio(SKETCH_VARIANCE, WEIGHT, name).value / model.tallies.observations
    if noise > _MOST_NOISE * kl.variance > 0 and noise > (1e-3 * kl.value) ** 2:
        yield (
            f"The sketch's own noise is about {min(noise / kl.variance, 1):.0%} of the variance of the KL. For a "
            f"narrower interval, score the reference with --sketch {4 * size} or --sketch all."
        )
    if (steady := summary.ratio(NONNEGATIVE_KL, WEIGHT, name).value) < 0.8 * result.kl.low:
        yield (
            f"The quantiles of KL miss about {1 - steady / kl.value:.0%} of it, which is probability that the model "
            "puts where the reference has almost none. The mean has it all, and --sketch all makes both exact."
        )


def class_cautions(name: str, model: ModelSummary, result: ModelResult, criteria: Criteria) -> Iterator[str]:
    masses = model.totals.breakdown.classes
    if masses is None or model.class_hits is None:
        return
    if criteria.class_groups is not None:
        used = set(matched(class_names(masses), criteria.class_groups).values())
        if unknown := [label for label in criteria.class_groups if label not in used]:
            yield f"{len(unknown):,} label(s) in the class groups, such as {quote(unknown[0])}, name no class."
        if alike := lookalikes(criteria.class_groups.values()):
            yield f"The class groups {alike}"
    if result.classes and (lacking := underrepresented_classes(result.classes.items, model)):
        worst = max(lacking, key=lambda row: row.expected)
        due = worst.expected * model.tallies.observations
        yield (
            f"{len(lacking):,} class(es) came in too few documents to be judged, though they were often expected: "
            f"{quote(worst.name)} came {worst.count:,.0f} time(s), of {due:,.0f} expected. Unless it comes in rare "
            "bursts, the model gives it too much."
        )
    unseen = result.classes is None and result.calibration is not None
    if unseen and audit_classes(name, model, criteria).verdict == "miscalibrated":
        yield (
            "Some classes come more or less often than the model expects, which the audit by probability may not "
            "show. To see them, evaluate with --by class."
        )


def _of_field(field: FieldSummary, slices: list[Slice], summary: Summary) -> Iterator[str]:
    """Yield the warnings about the slices of one field."""
    by = field.name
    spectra = {name: model.spectrum for name, model in summary.models.items() if model.spectrum}
    lacking = [
        name
        for name, spectrum in spectra.items()
        if spectrum.conditional and by not in summary.models[name].totals.breakdown.spectra
    ]
    obstacle = None
    if not holds_whole_documents(summary, field):
        obstacle = "they cut documents apart"
    elif follows_from_outcome(field):
        obstacle = (
            f"each outcome lies in only one, and even the true model fails on rows chosen by their outcome; {BY_CLASS}"
        )

    if obstacle is not None:
        if spectra and by != POSITION:
            yield f"The slices by {by} have no audit, as {obstacle}."
    elif lacking:
        yield (
            f"The slices by {by} have no audit for {', '.join(lacking)}, whose scores have no spectrum for each. "
            f"Score with --by {by}, or in Python with slices=."
        )
    elif any(not spectrum.conditional for spectrum in spectra.values()):
        yield f"The model does not see {by}, so each slice is audited as if it were all the data."
    if by.lower() in _NAMES_OF_THE_OUTCOME:
        yield f"If {by} says whether a prediction was right, its slices show nothing: even the true model fails there."
    if alike := lookalikes(item.value or "" for item in slices):
        yield f"By {by}, the slices {alike}"
    sizes = (min(map(field.parts[item.value or ""].summary.effective_sample_size, item.models)) for item in slices)
    if few := sum(size < _FEW_UNITS for size in sizes):
        unit = "observations" if summary.joint else "documents"
        yield (
            f"{few} of the {len(slices)} slices by {by} are worth fewer than {_FEW_UNITS} independent {unit}. Their "
            f"intervals hold only if {unit}' mean losses are close to normal."
        )
