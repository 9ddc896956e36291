"""Gates, which pass or fail a run in users' own CI.

Of several models the first is the baseline, which only `max_kl` judges, and the others are candidates. A candidate's
harm is how much worse it is than the baseline, so it is positive for a worse model whichever way the metric runs.
"""

import math
from functools import partial

from calibrant._analysis.calibration.cost import is_miscalibrated_by_class
from calibrant._analysis.compare.comparisons import has_valid_difference
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import KL, Metric
from calibrant._analysis.summary.summary import Summary
from calibrant._base.errors import CalibrantError
from calibrant._base.options import GateOptions, Margin
from calibrant._core.reasons import Reason
from calibrant._core.results import Check, Comparison, Estimate, Gate, ModelResult, Result, negate_estimate
from calibrant._stats.intervals import Level, required_sample_size

_FAIL_IF_WORSE = "fail-if-worse"
_FAIL_IF_MISCALIBRATED = "fail-if-miscalibrated"
_MAX_KL = "max-kl"
_REQUIRE_NO_WORSE = "require-no-worse"
_MIN_DOCUMENTS = 20
# These withhold the verdict under one loss, and leave the change in perplexity valid.
_LOSS_SPECIFIC_REASONS = (
    Reason.NO_SPECTRUM,
    Reason.IMPROPER,
    Reason.UNSAMPLED_BUCKET,
    Reason.UNSTABLE,
    Reason.COARSE_BUCKETS,
)


def validate_margins(gates: GateOptions, criteria: Criteria) -> None:
    """Refuse a margin that is not in the units of the metric that the user ranks by, or that no model could exceed."""
    metric, required = criteria.rank_by, gates.required_margin()
    if metric is None or metric.loss is not None:
        return
    example = ", such as 0.01 for one percentage point" if metric.format == "percent" else ""
    if required is not None and required.of_perplexity:
        raise CalibrantError(
            f"--{_REQUIRE_NO_WORSE} cannot judge {metric.label} by a share of perplexity; "
            f"give a margin in {metric.name}{example}"
        )
    least, most = metric.bounds
    margins = {_FAIL_IF_WORSE: gates.fail_if_worse, _REQUIRE_NO_WORSE: None if required is None else required.value}
    for gate, margin in margins.items():
        if margin is not None and margin >= most - least:
            raise CalibrantError(
                f"--{gate} {margin:g} could never fail, as {metric.label} lies between {least:g} and {most:g}; "
                f"give a smaller margin{example}"
            )


def check_gates(result: Result, estimator: Estimator, gates: GateOptions) -> Gate | None:
    """Return the checks that were asked for, if any were. What cannot be judged has not passed."""
    baseline, *candidates = result.models
    pairs = _find_gated_comparisons(result, estimator.criteria)
    checks = []
    if gates.fail_if_miscalibrated:
        checks += [_check_calibrated(result, name, baseline) for name in candidates or [baseline]]
    if gates.fail_if_worse is not None:
        checks += [_check_not_shown_worse(pair, metric, gates.fail_if_worse) for pair, metric in pairs]
    if gates.max_kl is not None:
        checks += [_check_kl(result, estimator.summary, name, limit=gates.max_kl) for name in result.models]
    if (margin := gates.required_margin()) is not None:
        checks += [_check_no_worse(result, estimator, pair, metric=metric, margin=margin) for pair, metric in pairs]
    return Gate(all(check.passed for check in checks), tuple(checks)) if checks else None


def has_undecided_gate(result: Result, criteria: Criteria, gates: GateOptions) -> bool:
    """Return whether some gate's limit lies inside its interval, so that more data could change the outcome."""
    margin = gates.required_margin()
    limits: list[tuple[Estimate, float | None]] = []
    for pair, metric in _find_gated_comparisons(result, criteria):
        if pair.raw_difference is not None:
            limits.append((metric.candidate_harm(pair.raw_difference), gates.fail_if_worse))
        if margin and (gated := _choose_gated_harm(pair, metric, margin)):
            harm, _ = gated
            limits.append((harm, margin.value))
    limits += [(model.reference.kl, gates.max_kl) for model in result.models.values() if model.reference]
    return any(limit is not None and estimate.low <= limit < estimate.high for estimate, limit in limits)


def _find_gated_comparisons(result: Result, criteria: Criteria) -> list[tuple[Comparison, Metric]]:
    """Return, for each candidate, the comparison with the baseline that the gates judge, and its metric.

    The metric is `rank_by` if the user chose one, and otherwise the first that needs no reference.
    """
    baseline = next(iter(result.models))
    pairs: dict[str, tuple[Comparison, Metric]] = {}
    for pair in result.comparisons:
        metric = criteria.metric_named(pair.loss)
        is_gated = metric is criteria.rank_by if criteria.rank_by else not metric.needs_reference
        if pair.a == baseline and is_gated:
            pairs.setdefault(pair.b, (pair, metric))
    return list(pairs.values())


def _decline_to_judge(gate: str, pair: Comparison) -> Check:
    reason = pair.reason or "its difference has no interval"
    return Check(gate, pair.b, passed=None, reason=f"--{gate} cannot judge {pair.b}: {reason}")


def _describe_miscalibration(model: ModelResult) -> str | None:
    """Return the words that follow "is miscalibrated", or None if the model is not shown to be."""
    if is_miscalibrated_by_class(model):
        return "by class"
    if model.calibration is None or not model.calibration.direction:
        return None
    return f"({model.calibration.direction})"


def _check_calibrated(result: Result, name: str, baseline: str) -> Check:
    """Fail only if the model is shown to be miscalibrated, and say then whether the baseline is too."""
    make_check = partial(Check, _FAIL_IF_MISCALIBRATED, name)
    model = result.models[name]
    audit = model.calibration
    if audit is None or all(math.isnan(bucket.ratio.low) for bucket in audit.buckets):
        reason = f"--{_FAIL_IF_MISCALIBRATED} cannot judge {name}, which has no audit; see the warnings"
        return make_check(passed=None, reason=reason)
    flaw = _describe_miscalibration(model)
    if flaw is None and audit.verdict == "calibrated":
        return make_check(passed=True, reason=f"{name} is calibrated")
    if flaw is None:
        return make_check(passed=True, reason=f"{name} is not shown to be miscalibrated: its audit is inconclusive")

    reason = f"{name} is miscalibrated {flaw}"
    baseline_audit = result.models[baseline].calibration
    baseline_flaw = _describe_miscalibration(result.models[baseline])
    if name != baseline and baseline_audit and baseline_flaw:
        likewise = "has the same flaw" if baseline_flaw == flaw else f"is also miscalibrated {baseline_flaw}"
        reason += f". The baseline, {baseline}, {likewise}"
        if not is_miscalibrated_by_class(model):
            reason += f", at a cost of {baseline_audit.cost.mean:.3g} nats against {audit.cost.mean:.3g}"
    return make_check(passed=False, reason=reason)


def _check_not_shown_worse(pair: Comparison, metric: Metric, margin: float) -> Check:
    """Fail only if the whole interval of the raw harm is past the margin."""
    if pair.raw_difference is None or math.isnan(pair.raw_difference.high):
        return _decline_to_judge(_FAIL_IF_WORSE, pair)
    harm = metric.candidate_harm(pair.raw_difference)
    if harm.low > margin:
        reason = (
            f"{pair.b} is worse than {pair.a} under {pair.loss} by {harm.mean:.4g}, more than the margin of {margin:g}"
        )
        return Check(_FAIL_IF_WORSE, pair.b, passed=False, reason=reason)
    reason = f"{pair.b} is not shown to be worse than {pair.a} by more than {margin:g}"
    reason += (
        f": the change in {pair.loss} is {_format_change(negate_estimate(pair.raw_difference), of_perplexity=False)}"
    )
    if harm.high > margin:
        reason += f", so it may be worse by more than that. --{_REQUIRE_NO_WORSE} passes only on evidence"
    return Check(_FAIL_IF_WORSE, pair.b, passed=True, reason=reason)


def _format_change(change: Estimate, *, of_perplexity: bool) -> str:
    """Return a change and its interval as text. `of_perplexity` turns nats into a percentage change in perplexity."""

    def format_one(value: float) -> str:
        if not of_perplexity:
            return f"{value:+.4g}"
        relative = math.expm1(value) if value < 700 else math.inf  # beyond which expm1 overflows
        return f"{100 * relative:+.3g}%"

    ends = f" ({format_one(change.low)} to {format_one(change.high)})" if change.low < change.high else ""
    return format_one(change.mean) + ends


def _convert_to_nats(change: Estimate) -> Estimate:
    """Return a relative change in perplexity as a change in log loss."""
    return Estimate(*(-math.inf if end == -1 else math.log1p(end) for end in (change.mean, change.low, change.high)))


def _choose_gated_harm(pair: Comparison, metric: Metric, margin: Margin) -> tuple[Estimate, str] | None:
    """Return the harm to compare with the margin, and the name of its measure, or None if it cannot be judged.

    For a margin in perplexity it is the rise in log loss. Under an improper loss it is the raw or the calibrated harm,
    whichever has the higher upper limit.
    """
    if margin.of_perplexity:
        change = pair.perplexity_change
        is_comparable = has_valid_difference(pair) or pair.withheld in _LOSS_SPECIFIC_REASONS
        if not is_comparable or not change or math.isnan(change.mean):
            return None
        # The change is the baseline's perplexity over the candidate's, so the harm has the opposite sign.
        return negate_estimate(_convert_to_nats(change)), "perplexity"
    if not has_valid_difference(pair) or pair.difference is None or pair.raw_difference is None:
        return None
    raw = metric.candidate_harm(pair.raw_difference)
    calibrated = metric.candidate_harm(pair.difference)  # which is the raw harm again under a proper loss
    return (calibrated, f"calibrated {pair.loss}") if calibrated.high > raw.high else (raw, pair.loss)


def _check_no_worse(result: Result, estimator: Estimator, pair: Comparison, *, metric: Metric, margin: Margin) -> Check:
    """Pass only if the whole interval of the harm is within the margin, and rests on enough documents."""
    make_check = partial(Check, _REQUIRE_NO_WORSE, pair.b)
    gated = _choose_gated_harm(pair, metric, margin)
    if gated is None:
        if not has_valid_difference(pair):
            return _decline_to_judge(_REQUIRE_NO_WORSE, pair)
        cause = "the tokens differ" if pair.perplexity_change is None else "both are infinite"
        reason = f"--{_REQUIRE_NO_WORSE} cannot judge {pair.b} by perplexity, as {cause}; give a margin in {pair.loss}"
        return make_check(passed=None, reason=reason)

    harm, measure = gated
    model = result.models[pair.b]
    is_sample_too_small = pair.withheld is Reason.FEW_UNITS
    is_exact = estimator.summary.models[pair.b].exact or estimator.summary.is_known_exactly(metric, pair.b)
    has_enough_data = is_exact or (model.documents >= _MIN_DOCUMENTS and not is_sample_too_small)
    metric_change = metric.harm(harm)  # applied twice, `harm` restores the metric's own sign
    change = f"the change in {measure} is {_format_change(metric_change, of_perplexity=margin.of_perplexity)}"
    if harm.low > margin.value and not is_sample_too_small:
        return make_check(passed=False, reason=f"{pair.b} is worse than {pair.a} by more than {margin.text}: {change}")
    if harm.high <= margin.value and has_enough_data:
        reason = f"{pair.b} is no worse than {pair.a} by more than {margin.text}: {change}"
        return make_check(passed=True, reason=reason if is_exact else f"{reason}. {_describe_blind_spot(model)}")
    advice = _describe_data_needed(harm, margin.value, documents=model.documents, level=estimator.level)
    reason = (
        f"too little data to show that {pair.b} is within {margin.text} of {pair.a}: on {_describe_size(model)}, "
        f"{change}. {advice}"
    )
    return make_check(passed=False, reason=reason)


def _describe_size(model: ModelResult) -> str:
    plural = "" if model.documents == 1 else "s"
    if model.documents == model.observations:
        return f"{model.documents:,} observation{plural}, taken as independent"
    return f"{model.documents:,} document{plural}"


def _describe_blind_spot(model: ModelResult) -> str:
    """Return a sentence on the rule of three: n documents may well miss a harm that is in under 3 / n of them."""
    return f"On {_describe_size(model)}, harm confined to under {300 / model.documents:.2g}% of them could be missed"


def _describe_data_needed(harm: Estimate, margin: float, *, documents: int, level: Level) -> str:
    """Return a sentence on how many more documents would settle whether the harm is within the margin."""
    # Either there is no interval to plan from, or it would pass but rests on too few documents.
    if not harm.low < harm.high < math.inf or harm.high <= margin:
        text = f"A pass takes at least {_MIN_DOCUMENTS}, none much longer than the rest"
        return f"{text}: {_MIN_DOCUMENTS - documents} more" if documents < _MIN_DOCUMENTS else text
    if abs(harm.mean - margin) < 1e-4 * (harm.high - harm.low):
        return "That is so near the margin that more data may not tell"
    needed = max(required_sample_size(harm, documents, abs(harm.mean - margin), level), documents + 1)
    if harm.mean > margin:
        return f"If the figure holds, about {needed - documents:,} more would show it to be over the margin"
    return f"If the figure holds, about {max(needed, _MIN_DOCUMENTS) - documents:,} more would pass"


def _check_kl(result: Result, summary: Summary, name: str, *, limit: float) -> Check:
    """Pass only if the whole interval of the KL is below the limit, and rests on enough documents."""
    make_check = partial(Check, _MAX_KL, name)
    model = result.models[name]
    if model.reference is None:
        reason = f"--{_MAX_KL} cannot judge {name}, which was not scored against a reference"
        return make_check(passed=None, reason=reason)
    kl = model.reference.kl
    is_exact = summary.is_known_exactly(KL, name)
    reason = f"the KL of {name} from {model.reference.name} is {kl.mean:.4g}"
    if not is_exact and model.documents < _MIN_DOCUMENTS:
        reason += f", but on {model.documents} document(s), and a pass takes at least {_MIN_DOCUMENTS}"
        return make_check(passed=False, reason=reason)
    if kl.low < kl.high:
        reason += f" ({kl.low:.4g} to {kl.high:.4g})"
    if kl.high < limit:
        reason += f", below {limit:g}"
        return make_check(passed=True, reason=reason if is_exact else f"{reason}. {_describe_blind_spot(model)}")
    reason += f", not below {limit:g}" if kl.low >= limit else f", which may be over {limit:g}; more data would tell"
    return make_check(passed=False, reason=reason)
