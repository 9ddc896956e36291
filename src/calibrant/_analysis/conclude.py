"""From a summary to a result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from calibrant import __version__
from calibrant._analysis.audit import audit
from calibrant._analysis.intervals import Level
from calibrant._analysis.pairing import same_outcomes
from calibrant._analysis.result import Comparison, Estimate, Frozen, LossResult, ModelResult, Result
from calibrant._analysis.summary import BYTES, NATS, WEIGHT, ModelSummary, Summary, column_of
from calibrant._analysis.totals import COUNTED_DOCUMENTS
from calibrant._analysis.verdicts import Judge, in_bits
from calibrant._errors import CalibrantError, check_fraction, check_whole, quote
from calibrant._losses import Loss
from calibrant.theory._bounds import Inapplicable, Setting

_DRAWS_PER_BUCKET = 20
_FEW_UNITS = 20


@dataclass(frozen=True)
class Options:
    """The checked settings of an evaluation."""

    losses: list[Loss]
    confidence: float = 0.95
    buckets: int = 32
    tolerance: float = 0.1
    anytime: bool = False

    def __post_init__(self) -> None:
        check_fraction("confidence", self.confidence)
        check_fraction("tolerance", self.tolerance)
        check_whole("buckets", self.buckets, 2)
        if self.buckets > 1024:
            raise CalibrantError(f"buckets is {self.buckets}; give at most 1024, as buckets must be wider than cells")
        if not self.losses:
            raise CalibrantError("there is no loss to evaluate; name at least one")

    @property
    def level(self) -> Level:
        """The error rate of a single interval."""
        return Level(1 - self.confidence, self.anytime)


def compare(summary: Summary, options: Options) -> tuple[Judge, list[Comparison]]:
    """Every pair of models under every loss, corrected for the number of pairs."""
    for name, model in summary.models.items():
        if not model.tallies["observations"]:
            raise CalibrantError(f"{quote(name)} has no observations; check its weights")
    pairs = list(combinations(summary.models, 2))
    draws = [model.tallies["observations"] for model in summary.models.values() if not model.exact]
    buckets = min([options.buckets, *(max(count // _DRAWS_PER_BUCKET, 2) for count in draws)])
    judge = Judge(summary, buckets, options.level.shared(len(pairs)))
    comparisons = []
    for a, b in pairs:
        if same_outcomes(a, summary.models[a], b, summary.models[b]):
            comparisons += [judge.by_outcome(a, b, loss) for loss in options.losses]
        else:
            comparisons += judge.by_document(a, b, options.losses)
    return judge, comparisons


def conclude(summary: Summary, options: Options) -> Result:
    """All the figures and verdicts."""
    judge, comparisons = compare(summary, options)
    models = {name: _model(name, judge, options) for name in summary.models}
    warned: dict[str, list[str]] = {}
    for name, model in models.items():
        for text in _warnings(name, model, judge, options):
            warned.setdefault(text, []).append(name)
    warnings = [text if len(names) == len(models) else f"{', '.join(names)}: {text}" for text, names in warned.items()]
    settings = {
        "losses": tuple(loss.name for loss in options.losses),
        "buckets": judge.buckets,
        "tolerance": options.tolerance,
        "comparison_confidence": 1 - judge.level.alpha,
        "anytime_valid": options.anytime,
        "version": __version__,
    }
    return Result(options.confidence, tuple(warnings), Frozen(models), tuple(comparisons), Frozen(settings))


def _model(name: str, judge: Judge, options: Options) -> ModelResult:
    summary, level = judge.summary, options.level
    model = summary.models[name]
    losses = {}
    for loss in options.losses:
        raw = level.interval(summary.mean(column_of(loss), WEIGHT, name))
        after = judge.recalibrated(name, loss, judge.buckets)
        losses[loss.name] = LossResult(
            raw, level.interval(after.mean) if after else None, _certified(model, loss, raw, level)
        )
    nats = level.interval(summary.mean(NATS, WEIGHT, name))
    with np.errstate(over="ignore"):
        perplexity = Estimate(*np.exp([nats.mean, nats.low, nats.high]).tolist())
    fit = judge.fit(name, judge.buckets)
    return ModelResult(
        observations=model.tallies["observations"],
        documents=model.sums.count if model.sums else model.tallies["observations"],
        zero_probability=model.tallies["zero"],
        censored=model.tallies["censored"],
        failed=model.origin.failed,
        perplexity=perplexity,
        bits_per_byte=level.interval(in_bits(summary.mean(NATS, BYTES, name))) if "nbytes" in model.layout else None,
        losses=Frozen(losses),
        calibration=audit(model, model.observed, level, options.tolerance) if model.observed else None,
        outside_guarantee=fit.outside_guarantee if fit else 0.0,
        settings=Frozen(model.origin.settings),
    )


def _certified(model: ModelSummary, loss: Loss, raw: Estimate, level: Level) -> Estimate | None:
    """The interval that a certificate earns for independent draws, with no appeal to normality."""
    claim = model.origin.certificate
    if claim is None or model.exact or model.sums or level.anytime or not math.isfinite(raw.mean):
        return None
    try:
        radius = Setting(loss, claim["log_domain_size"], claim["shortfall"]).radius(
            model.tallies["observations"], level.alpha
        )
    except Inapplicable:
        return None
    return Estimate(raw.mean, raw.mean - radius, raw.mean + radius)


def _warnings(name: str, result: ModelResult, judge: Judge, options: Options) -> Iterator[str]:
    model, units = judge.summary.models[name], judge.summary.units(name)
    unit = "document" if model.sums else "observation"
    yield from model.origin.notes
    if model.origin.generated:
        yield "These are scores of the model's own output, not of held-out data: they show confidence, not quality."
    if model.exact and abs(model.total_weight - 1) > 1e-4:
        yield f"The target's probabilities add up to {model.total_weight:.6g}, and were normalised."
    if model.tallies["repeated ids"]:
        yield "Ids repeat, yet each row counts as independent. If they label groups of rows, give them as documents."
    if result.failed:
        yield f"{result.failed} line(s) failed and hold no scores; the figures leave them out."
    if result.censored:
        yield f"{result.censored} censored value(s) are left out. They are the least likely, so the losses are too low."
    if result.zero_probability:
        yield (
            f"{result.zero_probability} observation(s) have probability 0, such as {', '.join(model.zeros)}. "
            "Unbounded losses are infinite; bounded ones such as linear stay finite."
        )
    if units <= 1:
        yield f"With one {unit} no interval holds, so none is given. Use more, or cut the data into independent parts."
    elif units < _FEW_UNITS:
        yield (
            f"The data is worth only {units:.3g} independent {unit}s. The t intervals then hold only if "
            f"{unit}s' mean losses are close to normal; no method holds without some such assumption."
        )
    if model.origin.certificate and any(item.certified for item in result.losses.values()):
        yield (
            "Certified intervals need new draws from the source that the model was calibrated on, and also fail if "
            f"its certificate does (a chance of {model.origin.certificate['delta']:g})."
        )
    if (claim := model.origin.certificate) and result.calibration:
        flagged = [b for b in result.calibration.buckets if b.status == "outside"]
        if flagged and all(b.observed < b.expected for b in flagged):
            yield (
                f"The flagged buckets are too rare, and hold {sum(b.expected for b in flagged):.2%} of the model's "
                f"mass. Its certificate lets {claim['alpha2']:.2%} be overestimated; the audit allows none."
            )
    if model.sums and result.documents >= COUNTED_DOCUMENTS:
        yield "The number of documents is an estimate, good to about 0.1%."
    fit = judge.fit(name, judge.buckets)
    if model.observed is None:
        yield "No audit or calibrated loss: that needs the model's whole distribution, not only the outcomes' scores."
    elif fit and fit.missed:
        yield "No calibrated loss: the data reaches a bucket that the model's samples miss. Draw more samples."
    elif fit and judge.buckets < options.buckets:
        yield f"Calibrated losses use {judge.buckets} buckets, not {options.buckets}, as there are few observations."
    if fit and not fit.missed and fit.outside_guarantee:
        share = f", with {fit.outside_guarantee:.0%} of the data," * (fit.outside_guarantee > 2 / judge.buckets)
        yield f"The last bucket{share} is unbounded, so it is rescaled, not flattened, and lies outside the guarantee."
    if result.calibration and (missed := [b for b in result.calibration.buckets if math.isnan(b.ratio.mean)]):
        yield (
            f"{len(missed)} bucket(s), with {sum(b.observed for b in missed):.2%} of the data, were reached by none of "
            "the model's samples, so their ratios have only a lower limit."
        )
    for loss in options.losses:
        if loss._value(0.0) == -math.inf and model.top_logprob > -1:
            yield f"{loss.name} is negative and unstable where q exceeds 1/e, as it does here; use shifted-loglog."
        if result.losses[loss.name].raw.mean == math.inf and not result.zero_probability:
            yield f"{loss.name} is shown as inf because some values are too large for float64."
