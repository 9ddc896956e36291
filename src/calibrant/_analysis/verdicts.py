"""Which of two models is better under a loss."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from calibrant._analysis.intervals import Level, Mean
from calibrant._analysis.recalibrated import Recalibrated, Recalibration
from calibrant._analysis.result import BITS_PER_BYTE, Comparison, Estimate
from calibrant._analysis.summary import BYTES, NATS, WEIGHT, Summary, column_of
from calibrant._losses import Loss

# With fewer independent units, not even a sign test can reach 95%.
UNITS_FOR_WINNER = 6
# Differences below this share of the loss itself are rounding error.
_TIE = 1e-10


def in_bits(nats: Mean) -> Mean:
    """The same estimate in bits."""
    return Mean(nats.value / math.log(2), nats.variance / math.log(2) ** 2, nats.df)


@dataclass
class Judge:
    """Compares the models of one summary, sharing each model's recalibrations between pairs and losses."""

    summary: Summary
    buckets: int
    level: Level
    _fits: dict[tuple[str, int, bool], Recalibration] = field(default_factory=dict)
    _losses: dict[tuple[str, int, bool, str], Recalibrated] = field(default_factory=dict)

    def fit(self, name: str, buckets: int, flatten: bool = True) -> Recalibration | None:
        """A model's recalibration, unless it has no spectrum or too little data to cross-fit."""
        model, key = self.summary.models[name], (name, buckets, flatten)
        if model.observed is None or self.summary.units(name) <= 1:
            return None
        if key not in self._fits:
            self._fits[key] = Recalibration(model, model.observed, buckets, flatten=flatten)
        return self._fits[key]

    def recalibrated(self, name: str, loss: Loss, buckets: int, flatten: bool = True) -> Recalibrated | None:
        """A model's loss after recalibration, where that can be had."""
        fit, key = self.fit(name, buckets, flatten), (name, buckets, flatten, loss.name)
        if fit is None or fit.missed or loss._pooled:
            return None
        if key not in self._losses:
            self._losses[key] = fit.loss(loss, self.summary.mean(column_of(loss), WEIGHT, name).value)
        return self._losses[key]

    def _obstacle(self, a: str, b: str) -> str | None:
        for name in (a, b):
            if self.summary.models[name].origin.generated:
                return f"the scores of {name} are of its own output, not of held-out data"
        if self.summary.units(a) < UNITS_FOR_WINNER - 0.5:
            return f"a winner needs data worth at least {UNITS_FOR_WINNER} independent documents or draws"
        return None

    def _favoured(self, difference: Estimate, a: str, b: str, scale: float) -> str | None:
        tie = _TIE * abs(scale) if math.isfinite(scale) else 0.0
        return a if difference.high < -tie else b if difference.low > tie else None

    def _raw(self, a: str, b: str, name: str, column: str, per: str) -> Comparison:
        if any(self.summary.models[model].tallies["censored"] for model in (a, b)):
            return Comparison(a, b, name, "raw", None, None, reason="censored values hide the largest losses")
        mean = self.summary.mean(column, per, a, b)
        difference = self.level.interval(in_bits(mean) if per == BYTES else mean)
        reason = "both losses are infinite" if math.isnan(mean.value) else self._obstacle(a, b)
        winner = None if reason else self._favoured(difference, a, b, self.summary.mean(column, per, a).value)
        return Comparison(a, b, name, "raw", difference, difference, winner, reason=reason)

    def by_document(self, a: str, b: str, losses: list[Loss]) -> list[Comparison]:
        """For models with different tokenizers."""
        reason = "not comparable: the models cut the text into different tokens"
        others = [Comparison(a, b, loss.name, "raw", None, None, reason=reason) for loss in losses]
        return [self._raw(a, b, BITS_PER_BYTE, NATS, BYTES), *others]

    def by_outcome(self, a: str, b: str, loss: Loss) -> Comparison:
        """Proper losses are judged raw. Others can be cheated, so they are judged after recalibration."""
        raw = self._raw(a, b, loss.name, column_of(loss), WEIGHT)
        if loss._proper or raw.reason:
            return raw
        undecided = replace(raw, winner=None)
        for name in (a, b):
            if self.summary.models[name].observed is None:
                return replace(undecided, reason=f"{name} has no spectrum, and raw {loss.name} rewards overconfidence")
        if not loss._calibrated_proper():
            return replace(undecided, reason="this loss is not proper even among calibrated models")
        first, second = (self.recalibrated(name, loss, self.buckets) for name in (a, b))
        if first is None or second is None:
            return replace(undecided, reason="the data reaches a bucket that a model's samples miss")
        undecided = replace(undecided, basis="calibrated", difference=self.level.interval((first - second).mean))
        if loss._value(0.0) == -math.inf and max(self.summary.models[name].top_logprob for name in (a, b)) > -1:
            return replace(undecided, reason=f"{loss.name} is unstable where q exceeds 1/e; use shifted-loglog")
        better, other = (a, b) if first.value < second.value else (b, a)
        if not self._beats(better, other, loss):
            clear = self._favoured(self.level.interval((first - second).mean), a, b, first.value)
            reason = f"{clear} leads, but not under every way of recalibrating" if clear else None
            return replace(undecided, reason=reason)
        if raw.winner == other:
            return replace(undecided, better_after_recalibration=better, reason=f"{better} is worse as it stands")
        return replace(undecided, winner=better, better_after_recalibration=better)

    def _beats(self, name: str, rival: str, loss: Loss) -> bool:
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
                if self._favoured(self.level.interval((own - theirs).mean), name, rival, own.value) != name:
                    return False
        return True
