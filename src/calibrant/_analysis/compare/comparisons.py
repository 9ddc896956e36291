"""Which of two models is better under a loss (docs/methods.md#verdict)."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from calibrant._analysis.calibration.regimes import Recalibrated, Recalibration, regime_of
from calibrant._analysis.compare.influence import documents_to_overturn, most_different
from calibrant._analysis.summary.pairing import Match
from calibrant._analysis.summary.summary import Summary
from calibrant._analysis.summary.terms import BYTES, DIVERGENCE, NATS, WEIGHT, Quantity, quantity_of
from calibrant._base.options import EvaluationOptions
from calibrant._core.formula import Formula
from calibrant._core.reasons import UNITS_FOR_WINNER, Code, Reason
from calibrant._core.results import BITS_PER_BYTE, KL, DocumentDifference, Estimate, Pair
from calibrant._stats.intervals import TIE, Level, Mean, units_needed

DRAWS_PER_BUCKET = 20
_MOST_BLUR = 0.25  # nats


@dataclass(frozen=True)
class Verdict(Pair):
    """A comparison, with the reason that a winner is withheld as a record."""

    withheld: Reason | None = None
    most_different: tuple[DocumentDifference, ...] = ()
    perplexity_change: Estimate | None = None
    documents_to_overturn: int | None = None
    documents_to_separate: int | None = None

    @property
    def is_sound(self) -> bool:
        """Whether the difference means what it should, even if it gives no winner."""
        unsettled = (Code.FEW_UNITS, Code.NOT_ROBUST, Code.WORSE_RAW)
        return self.difference is not None and (self.withheld is None or self.withheld.code in unsettled)


def in_bits(nats: Mean) -> Mean:
    return Mean(nats.value / math.log(2), nats.variance / math.log(2) ** 2, nats.df)


def ratios_of(losses: list[Formula]) -> dict[str, tuple[Quantity, Quantity]]:
    """What is summed under each name, and what it is divided by."""
    ratios = {loss.name: (quantity_of(loss), WEIGHT) for loss in losses}
    return ratios | {KL: (DIVERGENCE, WEIGHT), BITS_PER_BYTE: (NATS, BYTES)}


def _favoured(difference: Estimate, a: str, b: str, scale: float) -> str | None:
    tie = TIE * abs(scale) if math.isfinite(scale) else 0.0
    if difference.high < -tie:
        return a
    return b if difference.low > tie else None


@dataclass
class Judge:
    """Compares the models of one summary, sharing each model's recalibrations between pairs and losses."""

    summary: Summary
    buckets: int  # as used, which on little data is fewer than
    wanted: int
    level: Level
    whole: Summary | None = None  # if the summary is one slice of this
    _fits: dict[tuple[str, int, bool], Recalibration] = field(default_factory=dict)
    _losses: dict[tuple[str, int, bool, str], Recalibrated] = field(default_factory=dict)

    @property
    def of_slice(self) -> bool:
        return self.whole is not None

    def fit(self, name: str, buckets: int, flatten: bool = True) -> Recalibration | None:
        """A model's recalibration, unless it has no spectrum or too little data to cross-fit."""
        model, key = self.summary.models[name], (name, buckets, flatten)
        if model.observed is None or self.summary.units(name) <= 1:
            return None
        if key not in self._fits:
            self._fits[key] = regime_of(model, model.observed)(model.observed, buckets, flatten=flatten)
        return self._fits[key]

    @property
    def enough(self) -> int:
        """The observations that fill the buckets. To ask for fewer than the usual number does not make it less."""
        return DRAWS_PER_BUCKET * max(self.wanted, EvaluationOptions().buckets)

    def too_coarse(self, name: str) -> bool:
        """Whether so few buckets can be filled that they, not the model, decide (docs/methods.md#too-little-data)."""
        model = self.summary.models[name]
        lacking = 1 - model.tallies.observations / self.enough
        if model.exact or lacking <= 0:
            return False
        flattened, rescaled = self.fit(name, self.buckets), self.fit(name, self.buckets, flatten=False)
        if flattened is None or rescaled is None or flattened.buckets.missed:
            return False
        possible = np.isfinite(flattened.buckets.surprisal)
        blur = flattened.surprisals()[possible] - rescaled.surprisals()[possible]
        return bool(lacking * (blur @ flattened.mass[possible]) / flattened.total > _MOST_BLUR)

    def recalibrated(self, name: str, loss: Formula, buckets: int, flatten: bool = True) -> Recalibrated | None:
        """A model's loss after recalibration, where that can be had."""
        fit, key = self.fit(name, buckets, flatten), (name, buckets, flatten, loss.name)
        if fit is None or fit.buckets.missed or loss.pooled or self.too_coarse(name):
            return None
        if key not in self._losses:
            self._losses[key] = fit.loss(loss, self.summary.mean(quantity_of(loss), WEIGHT, name).value)
        return self._losses[key]

    def interval(self, level: Level, quantity: Quantity, per: Quantity, a: str, b: str | None = None) -> Estimate:
        """For a raw mean or difference. KL is skewed, and a slice's level lies far out, where any skew tells."""
        mean = self.summary.mean(quantity, per, a, b)
        if per == BYTES:
            return level.interval(in_bits(mean))
        if quantity != DIVERGENCE and self.whole is None:
            return level.interval(mean)
        found = level.skewed(mean, self.summary.skew(quantity, a, b))
        if self.whole is None or b is not None or not found.low < found.high:
            return found
        # A slice that misses the long tail looks symmetric, so it also takes the skewness that the whole has.
        skew = self.whole.skew(quantity, a) * math.sqrt(self.whole.units(a) / self.summary.units(a))
        other = level.skewed(mean, float(np.clip(skew, -1, 1)))
        return Estimate(found.mean, min(found.low, other.low), max(found.high, other.high))

    def _obstacle(self, a: str, b: str) -> Reason | None:
        for name in (a, b):
            if self.summary.models[name].origin.generated:
                return Reason(Code.OWN_OUTPUT, name)
        lost = {name: self.summary.models[name].origin.lost_bytes for name in (a, b)}
        if lost[a] != lost[b]:  # tokens that are cut alike, but that one model lowercases, say
            return Reason(Code.LOSES_TEXT, a if lost[a] > lost[b] else b)
        return Reason(Code.FEW_UNITS) if self.summary.units(a) < UNITS_FOR_WINNER - 0.5 else None

    def _raw(self, a: str, b: str, name: str, quantity: Quantity, per: Quantity) -> Verdict:
        if any(self.summary.models[model].tallies.censored for model in (a, b)):
            return Verdict(a, b, name, "raw", None, None, withheld=Reason(Code.CENSORED))
        difference = self.interval(self.level, quantity, per, a, b)
        withheld = Reason(Code.BOTH_INFINITE) if math.isnan(difference.mean) else self._obstacle(a, b)
        scale = self.summary.mean(quantity, per, a).value
        winner = None if withheld else _favoured(difference, a, b, scale)
        return Verdict(a, b, name, "raw", difference, difference, winner, withheld=withheld)

    def pair(self, a: str, b: str, match: Match, losses: list[Formula]) -> list[Verdict]:
        """Under any reference, and under every loss."""
        change, measures = self.perplexity_change(a, b, match), ratios_of(losses)
        verdicts = [replace(item, perplexity_change=change) for item in self.verdicts(a, b, match, losses)]
        return verdicts if self.of_slice else [self._explained(item, *measures[item.loss]) for item in verdicts]

    def perplexity_change(self, a: str, b: str, match: Match) -> Estimate | None:
        nats = self._raw(a, b, "log", NATS, WEIGHT).raw_difference if match is Match.OUTCOMES else None
        if nats is None:
            return None
        with np.errstate(over="ignore"):
            return Estimate(*np.expm1([nats.mean, nats.low, nats.high]).tolist())

    def _explained(self, item: Verdict, quantity: Quantity, per: Quantity) -> Verdict:
        """With the documents that it rests on."""
        first, found, raw = self.summary.models[item.a], item.difference, item.raw_difference
        if found is None or raw is None or (item.loss == KL and first.against and first.against.whole):
            return item
        pair = self.summary, item.a, item.b, quantity, per
        item = replace(item, documents_to_overturn=documents_to_overturn(*pair))
        if math.isfinite(raw.mean):
            item = replace(item, most_different=most_different(*pair))
        if item.is_sound and 0 < found.high - found.low < 1e9 * abs(found.mean):
            needed = units_needed(found, first.documents, abs(found.mean), self.level)
            item = replace(item, documents_to_separate=needed)
        return item

    def verdicts(self, a: str, b: str, match: Match, losses: list[Formula]) -> list[Verdict]:
        """The differences and winners alone."""
        if match is Match.NOTHING:
            return [
                Verdict(a, b, loss.name, "raw", None, None, withheld=Reason(Code.DIFFERENT_TEXT)) for loss in losses
            ]
        if match is Match.TEXT:
            return [*self._by_reference(a, b), *self._by_document(a, b, losses)]
        return [*self._by_reference(a, b), *(self._by_outcome(a, b, loss) for loss in losses)]

    def _by_reference(self, a: str, b: str) -> list[Verdict]:
        """Under KL, if both have a reference."""
        first, second = (self.summary.models[name].against for name in (a, b))
        if first is None or second is None:
            return []
        if first.whole is None or second.whole is None:
            return [self._raw(a, b, KL, DIVERGENCE, WEIGHT)]
        difference = self.level.interval(Mean(first.whole.kl - second.whole.kl))
        withheld = Reason(Code.BOTH_INFINITE) if math.isnan(difference.mean) else None
        return [Verdict(a, b, KL, "raw", difference, difference, _favoured(difference, a, b, 1.0), withheld=withheld)]

    def _by_document(self, a: str, b: str, losses: list[Formula]) -> list[Verdict]:
        """For models with different tokenizers."""
        others = [
            Verdict(a, b, loss.name, "raw", None, None, withheld=Reason(Code.DIFFERENT_TOKENS)) for loss in losses
        ]
        for name in (a, b):
            if self.summary.models[name].origin.lost_bytes:
                return [
                    Verdict(a, b, BITS_PER_BYTE, "raw", None, None, withheld=Reason(Code.LOSES_TEXT, name)),
                    *others,
                ]
        return [self._raw(a, b, BITS_PER_BYTE, NATS, BYTES), *others]

    def _by_outcome(self, a: str, b: str, loss: Formula) -> Verdict:
        """Proper losses are judged raw. Others can be cheated, so they are judged after recalibration."""
        raw = self._raw(a, b, loss.name, quantity_of(loss), WEIGHT)
        if loss.proper or raw.withheld:
            return raw
        undecided = replace(raw, winner=None)
        if self.of_slice:
            return replace(undecided, withheld=Reason(Code.SLICE_AS_IT_STANDS, loss=loss.name))
        for name in (a, b):
            if self.summary.models[name].observed is None:
                return replace(undecided, withheld=Reason(Code.NO_SPECTRUM, name, loss.name))
        if not loss.calibrated_proper():
            return replace(undecided, withheld=Reason(Code.IMPROPER))
        for name in (a, b):
            if self.too_coarse(name):
                return replace(undecided, withheld=Reason(Code.COARSE_BUCKETS, name))
        first, second = (self.recalibrated(name, loss, self.buckets) for name in (a, b))
        if first is None or second is None:
            return replace(undecided, withheld=Reason(Code.UNSAMPLED_BUCKET))
        difference = self.level.interval((first - second).mean)
        undecided = replace(undecided, basis="calibrated", difference=difference)
        if loss.unbounded_below and max(self.summary.models[name].top_logprob for name in (a, b)) > -1:
            return replace(undecided, withheld=Reason(Code.UNSTABLE, loss=loss.name))
        better, other = (a, b) if first.value < second.value else (b, a)
        if not self._beats(better, other, loss):
            leader = _favoured(difference, a, b, first.value)
            return replace(undecided, withheld=Reason(Code.NOT_ROBUST, leader) if leader else None)
        if raw.winner == other:
            return replace(undecided, better_after_recalibration=better, withheld=Reason(Code.WORSE_RAW, better))
        return replace(undecided, winner=better, better_after_recalibration=better)

    def _beats(self, name: str, rival: str, loss: Formula) -> bool:
        """Flattening costs the truth more than it costs a coarse rival, so the rescaled rival must be beaten too."""
        for buckets in (self.buckets, max(self.buckets // 2, 1), 2 * self.buckets):
            own, fit = self.recalibrated(name, loss, buckets), self.fit(name, buckets)
            if own is None or fit is None:
                return False
            own = replace(own, value=own.value + fit.uplift(loss))
            for flatten in (True, False):
                theirs = self.recalibrated(rival, loss, buckets, flatten)
                if theirs is None:
                    return False
                if _favoured(self.level.interval((own - theirs).mean), name, rival, own.value) != name:
                    return False
        return True
