"""What each gate asks of one model, on all the data or on one slice (docs/gates.md).

Of several models the first is the baseline, which only `MaxKl` judges, and the others are candidates.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from calibrant._analysis.calibration.classes import audit_classes
from calibrant._analysis.compare.comparisons import has_valid_difference
from calibrant._analysis.compare.planning import outweighs_unseen_document
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import KL, LOG_LOSS, Metric
from calibrant._analysis.tasks import is_classifier
from calibrant._base.options import Margin
from calibrant._checks.harm import Harm
from calibrant._checks.margins import Allowance, allow_absolute, allow_of_perplexity, allow_relative
from calibrant._core.reasons import MIN_SAMPLE_SIZE_FOR_WINNER, Reason
from calibrant._core.results import Comparison, ModelResult
from calibrant._stats.intervals import Level

_MIN_DOCUMENTS = 20  # for a pass that rests on evidence
# These withhold the verdict under one loss, and leave the difference in log loss valid.
_LOSS_SPECIFIC_REASONS = (
    Reason.NO_SPECTRUM,
    Reason.IMPROPER,
    Reason.UNSAMPLED_BUCKET,
    Reason.UNSTABLE,
    Reason.COARSE_BUCKETS,
    Reason.SLICE_NOT_RECALIBRATED,
)


class CannotJudge(Exception):
    """A gate has no sound figure to go by. The message says why."""


class Judgement(NamedTuple):
    """What a gate finds of one model in one scope."""

    passed: bool | None
    reason: str
    is_shown: bool = False  # whether the data shows the outcome, which is otherwise the gate's default
    is_settled: bool = False  # whether a run that stops early need not wait for more


class Scope(NamedTuple):
    """The figures of all the data, or of one slice."""

    estimator: Estimator
    models: Mapping[str, ModelResult]
    comparisons: Sequence[Comparison]
    # A failure in any slice fails the gate, so slices share the error rate of `estimator.level`. A pass needs every
    # slice to pass, and is false no more often than one of them is, so it keeps this level.
    level_of_pass: Level

    @property
    def baseline(self) -> str:
        return next(iter(self.estimator.whole_summary.models))

    def describe_size(self, name: str) -> str:
        """Return a phrase such as "40 documents"."""
        model = self.models[name]
        plural = "" if model.documents == 1 else "s"
        if model.documents == model.observations:
            return f"{model.documents:,} observation{plural} (taken as independent)"
        return f"{model.documents:,} document{plural}"


class Rule(ABC):
    """One gate."""

    name: ClassVar[str]  # its flag, without the dashes in front

    def choose_models(self, names: Sequence[str]) -> Sequence[str]:
        """Return those of the models that it judges."""
        return names[1:] or names

    @abstractmethod
    def check(self, scope: Scope, model: str) -> Judgement:
        """Return its judgement of a model, or raise `CannotJudge`."""

    @abstractmethod
    def find_flaw(self, scope: Scope, model: str) -> str | None:
        """Return what a slice shows against a model, in words that follow "it is", or None if it shows nothing."""


class FailIfMiscalibrated(Rule):
    """Fails only if the model is shown to be miscalibrated, and says then whether the baseline is too."""

    name = "fail-if-miscalibrated"

    def check(self, scope: Scope, model: str) -> Judgement:
        """A run that stops early does not wait for the audit, so the outcome is always settled."""
        audit = scope.models[model].calibration
        if audit is None or all(math.isnan(bucket.ratio.low) for bucket in audit.buckets):
            raise CannotJudge("it has no audit; see the warnings")
        flaw = self.find_flaw(scope, model)
        if flaw is None and audit.verdict == "calibrated":
            return Judgement(passed=True, reason=f"{model} is calibrated", is_shown=True, is_settled=True)
        if flaw is None:
            reason = f"{model} is not shown to be miscalibrated: its audit is inconclusive"
            return Judgement(passed=True, reason=reason, is_settled=True)

        reason = f"{model} is {flaw}"
        if audit.direction is None and scope.models[model].classes is None:
            reason += ", as --by class shows"
        baseline = scope.baseline
        if model != baseline and baseline in scope.models and (baseline_flaw := self.find_flaw(scope, baseline)):
            likewise = "has the same flaw" if baseline_flaw == flaw else f"is also {baseline_flaw}"
            reason += f". The baseline, {baseline}, {likewise}"
            if audit.direction and (baseline_audit := scope.models[baseline].calibration):
                reason += f", at a cost of {baseline_audit.cost.mean:.3g} nats against {audit.cost.mean:.3g}"
        return Judgement(passed=False, reason=reason, is_shown=True, is_settled=True)

    def find_flaw(self, scope: Scope, model: str) -> str | None:
        audit = scope.models[model].calibration
        if audit is not None and audit.direction:
            return f"miscalibrated ({audit.direction})"
        # Classes count wherever the scores hold them, whether or not their audit was asked for.
        summary = scope.estimator.summary.models[model]
        if summary.has_classes and audit_classes(model, summary, scope.estimator.criteria).verdict == "miscalibrated":
            return "miscalibrated by class"
        return None


@dataclass(frozen=True)
class _MarginRule(Rule):
    """A gate that holds a model's harm to a margin."""

    margin: Margin

    def _has_enough_data(self, scope: Scope, harm: Harm) -> bool:
        """Return whether there are enough documents for a pass, and no few of them outweigh the rest."""
        effective_size = scope.estimator.summary.effective_sample_size(harm.model)
        has_enough = scope.models[harm.model].documents >= _MIN_DOCUMENTS
        return harm.is_exact or (has_enough and round(effective_size) >= MIN_SAMPLE_SIZE_FOR_WINNER)

    def _is_within(self, scope: Scope, harm: Harm, allowance: Allowance) -> bool:
        return self._has_enough_data(scope, harm) and harm.is_within(allowance.amount.low, scope.level_of_pass)

    def _conclude(self, harm: Harm, allowance: Allowance, *, passed: bool, reason: str, is_shown: bool) -> Judgement:
        """Return the judgement. `is_shown` says whether the data shows on which side of the margin the harm lies."""
        distance = abs(harm.estimate.mean - allowance.amount.mean)
        # A KL is in the nats of log loss, and can be far larger in one document than it is on average.
        scale = LOG_LOSS if harm.metric is KL else harm.metric
        is_settled = harm.is_exact or (is_shown and outweighs_unseen_document(harm.estimator, scale, distance))
        return Judgement(passed, reason, is_shown, is_settled)

    def _describe_data_needed(self, scope: Scope, harm: Harm, allowance: Allowance) -> str:
        """Return a sentence on how many more documents would settle whether the harm is within the margin."""
        documents = scope.models[harm.model].documents
        amount, mean = allowance.amount, harm.estimate.mean
        within = mean <= amount.mean
        # The gate takes the end of the margin's own interval, which more data brings nearer to its middle.
        margin = amount.low if within else amount.high
        if (mean < margin) != within:
            margin = (mean + amount.mean) / 2
        test = harm.test(margin, scope.level_of_pass, within=within)
        if not self._has_enough_data(scope, harm) and (documents < MIN_SAMPLE_SIZE_FOR_WINNER or test.is_shown()):
            text = f"A pass takes at least {_MIN_DOCUMENTS}, none much longer than the rest"
            return f"{text}: {_MIN_DOCUMENTS - documents} more" if documents < _MIN_DOCUMENTS else text
        if mean == -math.inf:
            return f"{harm.baseline} has an infinite loss on too few of them for that alone to decide"
        needed = test.required_size()
        if needed is None:
            return "That is so near the margin that a thousand times the data may not tell, so widen the margin"
        if within:
            return (
                f"If the figure holds, about {max(needed, _MIN_DOCUMENTS, documents + 1) - documents:,} more would pass"
            )
        return f"If the figure holds, about {max(needed - documents, 1):,} more would show it to be over the margin"


class MaxKl(_MarginRule):
    """Passes only if the KL is shown to be below the limit."""

    name = "max-kl"

    def choose_models(self, names: Sequence[str]) -> Sequence[str]:
        return names

    def check(self, scope: Scope, model: str) -> Judgement:
        reference = scope.models[model].reference
        if reference is None:
            raise CannotJudge("it was not scored against a reference" + (" in each slice" * scope.estimator.of_slice))
        if math.isnan(reference.kl.mean):
            raise CannotJudge(Reason.MAY_BE_INFINITE.explain("it"))
        kl, allowance = reference.kl, self._allow(scope, model)
        harm = Harm(scope.estimator, KL, model, None, kl)
        limit = f"{self.margin} of {allowance.measure}" if self.margin.is_relative else str(self.margin)
        passed = self._is_within(scope, harm, allowance)
        is_over = kl.low > allowance.amount.high
        reason = f"the KL of {model} from {reference.name} is {kl.mean:.4g}"
        if kl.low < kl.high and (not passed or kl.high <= allowance.amount.mean):
            reason += f" ({kl.low:.4g} to {kl.high:.4g})"
        if passed or is_over:
            reason += f", {'below' if passed else 'not below'} {limit}"
        else:
            reason += f", which on {scope.describe_size(model)} may be over {limit}"
            reason += f"{_explain_caution(kl.high <= allowance.amount.low and self._has_enough_data(scope, harm))}. "
            reason += self._describe_data_needed(scope, harm, allowance)
        return self._conclude(harm, allowance, passed=passed, reason=reason, is_shown=passed or is_over)

    def find_flaw(self, scope: Scope, model: str) -> str | None:
        reference = scope.models[model].reference
        if reference is None or not reference.kl.low > self._allow(scope, model).amount.high:
            return None
        return f"over the limit, at {np.fmax(reference.kl.mean, reference.kl.low):.4g},"

    def _allow(self, scope: Scope, model: str) -> Allowance:
        if not self.margin.is_relative:
            return allow_absolute(self.margin.value, KL.name)
        # A share of the model's own loss would grow as it got worse, and the reference's loss is not known.
        if is_classifier(scope.estimator.whole_summary.models[model]):
            raise CannotJudge(
                f"for a classifier {self.margin} is of the reference's log loss, which its scores do not hold; "
                "give that share of it in nats"
            )
        return allow_of_perplexity(self.margin)


@dataclass(frozen=True)
class _PairRule(_MarginRule):
    """A gate that holds each candidate to the baseline."""

    metrics: Mapping[str, Metric]  # what each candidate is judged by

    def _find_pair(self, scope: Scope, model: str) -> Comparison:
        wanted = (scope.baseline, model, self.metrics[model].name)
        for pair in scope.comparisons:
            if (pair.a, pair.b, pair.loss) == wanted:
                return pair
        raise CannotJudge(f"these slices cannot be compared by {self.metrics[model].label}")

    def _find_harm(self, scope: Scope, pair: Comparison) -> tuple[Harm, Allowance]:
        """Return the raw harm and what the margin allows of it, unless the verdict would not go by that difference."""
        estimator, metric = scope.estimator, self.metrics[pair.b]
        is_in_log_loss = self.margin.is_relative and pair.withheld in _LOSS_SPECIFIC_REASONS
        if not has_valid_difference(pair) and not is_in_log_loss:
            raise CannotJudge(pair.reason)
        if failed := estimator.whole_summary.models[pair.b].origin.failed:
            raise CannotJudge(
                f"{failed:,} of its requests failed, and those may be the ones on which it is worse; send them again"
            )
        if not self.margin.is_relative:
            assert pair.raw_difference is not None
            harm = Harm(estimator, metric, pair.b, pair.a, metric.candidate_harm(pair.raw_difference))
            return harm, allow_absolute(self.margin.value, metric.label)
        if pair.perplexity_change is None or math.isnan(pair.perplexity_change.mean):
            cause = "the tokens differ" if pair.perplexity_change is None else "both log losses are infinite"
            raise CannotJudge(f"a percentage means nothing where {cause}; give a margin in {pair.loss}")
        nats = estimator.interval(estimator.level, LOG_LOSS, pair.b, pair.a)
        return Harm(estimator, LOG_LOSS, pair.b, pair.a, nats), _allow_percentage(self.margin, scope)

    def _find_calibrated_harm(self, pair: Comparison, harm: Harm) -> Harm | None:
        """Return the harm after recalibration, if that is what the verdict goes by under the gate's loss."""
        if self.margin.is_relative or pair.basis != "calibrated" or pair.difference is None:
            return None
        return replace(harm, estimate=harm.metric.candidate_harm(pair.difference))

    def find_flaw(self, scope: Scope, model: str) -> str | None:
        pair = self._find_pair(scope, model)
        if pair.winner != pair.a:
            return None
        try:
            harm, allowance = self._find_harm(scope, pair)
        except CannotJudge:  # by a percentage, though the slice has a winner
            return "worse"
        return f"worse, by {allowance.format_number(harm.estimate.mean).lstrip('+')} of {allowance.measure},"

    def _describe_worse(self, harm: Harm, allowance: Allowance) -> str:
        change = _describe(harm, allowance, with_interval=harm.estimate.low > allowance.amount.mean)
        return f"{harm.model} is worse than {harm.baseline} by more than {self.margin}: {change}"


class RequireNoWorse(_PairRule):
    """Passes only if the harm is shown to be within the margin: under an improper loss, both raw and calibrated."""

    name = "require-no-worse"

    def check(self, scope: Scope, model: str) -> Judgement:
        pair = self._find_pair(scope, model)
        harm, allowance = self._find_harm(scope, pair)
        passed = self._is_within(scope, harm, allowance)
        calibrated = self._find_calibrated_harm(pair, harm)
        is_failed_by_calibrated = calibrated is not None and not calibrated.estimate.high <= allowance.amount.low
        if passed and calibrated is not None and is_failed_by_calibrated:
            passed, harm, allowance = False, calibrated, allowance._replace(measure=f"calibrated {pair.loss}")

        has_winner = pair.withheld is not Reason.FEW_UNITS or harm.estimate.mean == math.inf
        is_over = not passed and has_winner and harm.estimate.low > allowance.amount.high
        is_interval_within = -math.inf < harm.estimate.high <= allowance.amount.mean
        if passed and harm.estimate.mean == -math.inf:
            reason = f"{model} is no worse than {pair.a}, but only because the {harm.metric.label} of that is infinite"
        elif passed:
            change = _describe(harm, allowance, with_interval=is_interval_within)
            reason = f"{model} is no worse than {pair.a} by more than {self.margin}: {change}"
        elif is_over:
            reason = self._describe_worse(harm, allowance)
        else:
            advice = (
                "More data would tell" if harm is calibrated else self._describe_data_needed(scope, harm, allowance)
            )
            reason = (
                f"too little data to show that {model} is within {self.margin} of {pair.a}: on "
                f"{scope.describe_size(model)}, {_describe(harm, allowance)}"
                f"{_explain_caution(is_interval_within and self._has_enough_data(scope, harm))}. {advice}"
            )
        return self._conclude(harm, allowance, passed=passed, reason=reason, is_shown=passed or is_over)


class FailIfWorse(_PairRule):
    """Fails only if the harm is shown to be over the margin. It does not judge where it could never fail."""

    name = "fail-if-worse"

    def check(self, scope: Scope, model: str) -> Judgement:
        pair = self._find_pair(scope, model)
        harm, allowance = self._find_harm(scope, pair)
        if pair.withheld is Reason.FEW_UNITS:
            cure = "add data" + ", or join small slices into one" * scope.estimator.of_slice
            raise CannotJudge(f"{pair.reason}; {cure}")
        if harm.estimate.mean == -math.inf:
            raise CannotJudge(
                f"the {harm.metric.label} of {pair.a} is infinite, so no model could be shown to be worse; "
                f"use --{RequireNoWorse.name}, or a baseline that gives every outcome some probability"
            )
        is_over = harm.is_beyond(allowance.amount.high, scope.estimator.level)
        if (calibrated := self._find_calibrated_harm(pair, harm)) is not None:
            if pair.better_after_recalibration == pair.a and calibrated.estimate.low > allowance.amount.high:
                is_over, harm, allowance = True, calibrated, allowance._replace(measure=f"calibrated {pair.loss}")
            elif is_over or calibrated.estimate.low > allowance.amount.high:
                raise CannotJudge(
                    f"it is worse in {'raw' if is_over else 'calibrated'} {pair.loss} loss, but the verdict does not "
                    "find it so under every recalibration; gate on a proper loss, such as log"
                )
        if is_over:
            reason = self._describe_worse(harm, allowance)
            return self._conclude(harm, allowance, passed=False, reason=reason, is_shown=True)
        if math.isnan(harm.estimate.high) and harm.estimate.mean > 0:
            raise CannotJudge("its difference has no interval")

        is_within = self._is_within(scope, harm, allowance)
        reason = (
            f"{model} is not shown to be worse than {pair.a} by more than {self.margin}: {_describe(harm, allowance)}"
        )
        if harm.estimate.low > allowance.amount.high:
            reason += ". That is past the margin, but a gate also allows for rare large gains that the data may lack. "
            reason += self._describe_data_needed(scope, harm, allowance)
        elif not is_within and harm.estimate.high <= allowance.amount.low:
            reason += ". That is within the margin, but the data is too little for the stricter test of a gate"
        elif not is_within:
            reason += ", so it may be worse by more than that"
        if not is_within:
            reason += f". --{RequireNoWorse.name} passes only on evidence"
        return self._conclude(harm, allowance, passed=True, reason=reason, is_shown=is_within)


def _allow_percentage(margin: Margin, scope: Scope) -> Allowance:
    """Return what a percentage allows, unless it is a share of a loss that is not finite."""
    whole = scope.estimator.whole_summary.models[scope.baseline]
    if whole.origin.words and (scope.estimator.of_slice or whole.tallies.is_weighted):
        raise CannotJudge(
            "the words of a slice or of weighted rows are not counted; give the margin in nats for each sentence"
        )
    allowance = allow_relative(margin, scope.estimator, scope.baseline)
    if not math.isfinite(allowance.amount.high):
        raise CannotJudge(f"the log loss of {scope.baseline} has no finite interval to take {margin} of; give a number")
    return allowance


def _describe(harm: Harm, allowance: Allowance, *, with_interval: bool = True) -> str:
    change = harm.metric.harm(harm.estimate)  # applied twice, `harm` restores the metric's own sign
    return allowance.describe(change, with_interval=with_interval)


def _explain_caution(is_interval_within: bool) -> str:
    """Return a clause on why a gate can fail though the interval is within its margin, if it is."""
    return ", but a gate allows for rarer and larger harms than the interval does" if is_interval_within else ""
