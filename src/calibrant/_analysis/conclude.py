"""From a summary to figures and verdicts."""

import math
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from calibrant._analysis.audit import audit
from calibrant._analysis.cautions import cautions, of_pairs
from calibrant._analysis.pairing import Match, check_reference, match_of
from calibrant._analysis.quantities import BYTES, NATS, WEIGHT, quantity_of
from calibrant._analysis.reference import result_against
from calibrant._analysis.summary import ModelSummary, Summary
from calibrant._analysis.verdicts import DRAWS_PER_BUCKET, Judge, Verdict, in_bits
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import Judging
from calibrant._core.formula import Formula
from calibrant._core.provenance import Provenance
from calibrant._core.reasons import Code, Reason
from calibrant._core.results import Estimate, Frozen, LossResult, ModelResult
from calibrant._stats.guarantees import Inapplicable, Setting
from calibrant._stats.intervals import Level


@dataclass(frozen=True)
class Criteria:
    """What to judge by. If `anytime`, the intervals hold however the run was stopped."""

    losses: list[Formula]
    judging: Judging = Judging()  # noqa: RUF009 (it is frozen)
    anytime: bool = False

    def __post_init__(self) -> None:
        if not self.losses:
            raise CalibrantError("there is no loss to evaluate; name at least one")

    @property
    def level(self) -> Level:
        """The error rate of a single interval."""
        return Level(1 - self.judging.confidence, self.anytime)


@dataclass(frozen=True)
class Conclusion:
    """All that was found, before a view words the reasons."""

    criteria: Criteria
    buckets: int  # as used, which is fewer than asked for on little data
    pair_level: Level
    models: dict[str, ModelResult]
    verdicts: list[Verdict]
    warnings: tuple[str, ...]


def compare(summary: Summary, criteria: Criteria) -> tuple[Judge, list[Verdict]]:
    """Every pair of models under every loss, corrected for the number of pairs."""
    for name, model in summary.models.items():
        if not model.tallies.observations:
            raise CalibrantError(f"{quote(name)} has no observations; check its weights")
    pairs = list(combinations(summary.models, 2))
    draws = [model.tallies.observations for model in summary.models.values() if not model.exact]
    buckets = min([criteria.judging.buckets, *(max(count // DRAWS_PER_BUCKET, 2) for count in draws)])
    judge = Judge(summary, buckets, criteria.judging.buckets, criteria.level.shared(len(pairs)))
    verdicts = []
    for a, b in pairs:
        match = match_of(a, summary.models[a], b, summary.models[b])
        check_reference(a, summary.models[a].against, b, summary.models[b].against)
        verdicts += [] if match is Match.NOTHING else judge.by_reference(a, b)
        if match is Match.NOTHING:
            reason = Reason(Code.DIFFERENT_TEXT)
            verdicts += [Verdict(a, b, loss.name, "raw", None, None, withheld=reason) for loss in criteria.losses]
        elif match is Match.OUTCOMES:
            verdicts += [judge.by_outcome(a, b, loss) for loss in criteria.losses]
        else:
            verdicts += judge.by_document(a, b, criteria.losses)
    return judge, verdicts


def conclude(summary: Summary, criteria: Criteria) -> Conclusion:
    judge, verdicts = compare(summary, criteria)
    models = {name: _model(name, judge, criteria) for name in summary.models}
    warned: dict[str, list[str]] = {}
    for name, model in models.items():
        for text in cautions(name, model, judge, criteria.losses):
            warned.setdefault(text, []).append(name)
    warnings = [text if len(names) == len(models) else f"{', '.join(names)}: {text}" for text, names in warned.items()]
    return Conclusion(criteria, judge.buckets, judge.level, models, verdicts, (*warnings, *of_pairs(summary)))


def _model(name: str, judge: Judge, criteria: Criteria) -> ModelResult:
    summary, level = judge.summary, criteria.level
    model = summary.models[name]
    losses = {}
    for loss in criteria.losses:
        raw = level.interval(summary.mean(quantity_of(loss), WEIGHT, name))
        after = judge.recalibrated(name, loss, judge.buckets)
        calibrated = None if after is None else level.interval(after.mean)
        losses[loss.name] = LossResult(raw, calibrated, _certified(model, loss, raw, level))
    nats = level.interval(summary.mean(NATS, WEIGHT, name))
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
        bits_per_byte=level.interval(in_bits(summary.mean(NATS, BYTES, name))) if model.has_bytes else None,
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
