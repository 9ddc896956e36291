"""Pass or fail, for users' own CI. Of several models the first is the baseline, which only `max_kl` judges."""

import math

from calibrant._analysis.calibration.cost import is_off_by_class
from calibrant._analysis.compare.comparisons import has_valid_difference
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import KL, Metric
from calibrant._analysis.summary.summary import Summary
from calibrant._base.options import GateOptions, Margin
from calibrant._core.reasons import Reason
from calibrant._core.results import Check, Comparison, Estimate, Gate, ModelResult, Result, negated
from calibrant._stats.intervals import Level, units_needed

WORSE, MISCALIBRATED, MAX_KL, NO_WORSE = "fail-if-worse", "fail-if-miscalibrated", "max-kl", "require-no-worse"
_LEAST_DOCUMENTS = 20
_OF_THE_LOSS = (Reason.NO_SPECTRUM, Reason.IMPROPER, Reason.UNSAMPLED_BUCKET, Reason.UNSTABLE, Reason.COARSE_BUCKETS)


def check_gates(result: Result, estimator: Estimator, gates: GateOptions) -> Gate | None:
    """Return the checks that were asked for, if any were. What cannot be judged has not passed."""
    baseline, *candidates = result.models
    pairs = _against_baseline(result, estimator.criteria)
    checks = []
    if gates.fail_if_miscalibrated:
        checks += [_check_calibrated(result, name, baseline) for name in candidates or [baseline]]
    if gates.fail_if_worse is not None:
        checks += [_check_not_shown_worse(pair, metric, gates.fail_if_worse) for pair, metric in pairs]
    if gates.max_kl is not None:
        checks += [_check_kl(result, estimator.summary, name, gates.max_kl) for name in result.models]
    if (margin := gates.required_margin()) is not None:
        checks += [_check_no_worse(result, estimator, pair, metric, margin) for pair, metric in pairs]
    return Gate(all(check.passed for check in checks), tuple(checks)) if checks else None


def has_undecided_gate(result: Result, criteria: Criteria, gates: GateOptions) -> bool:
    """Return whether some gate's limit lies inside its interval, so that more data could change the outcome."""
    limits: list[tuple[Estimate, float | None]] = []
    for pair, metric in _against_baseline(result, criteria):
        if pair.raw_difference is not None:
            limits.append((_harm(pair.raw_difference, metric), gates.fail_if_worse))
        if (margin := gates.required_margin()) and (gated := _gated_harm(pair, metric, margin)):
            limits.append((gated[0], margin.value))
    limits += [(model.reference.kl, gates.max_kl) for model in result.models.values() if model.reference]
    return any(limit is not None and estimate.low <= limit < estimate.high for estimate, limit in limits)


def _against_baseline(result: Result, criteria: Criteria) -> list[tuple[Comparison, Metric]]:
    """Return the comparison with the baseline that each candidate is gated on.

    It is that under `rank_by`, or else the first that does not need a reference.
    """
    baseline = next(iter(result.models))
    pairs: dict[str, tuple[Comparison, Metric]] = {}
    for pair in result.comparisons:
        metric = criteria.metric_named(pair.loss)
        is_gated = metric is criteria.rank_by if criteria.rank_by else not metric.needs_reference
        if pair.a == baseline and is_gated:
            pairs.setdefault(pair.b, (pair, metric))
    return list(pairs.values())


def _harm(difference: Estimate, metric: Metric) -> Estimate:
    """Return how much worse the candidate is, given the baseline's value minus the candidate's."""
    return metric.harm(negated(difference))


def _not_judged(gate: str, pair: Comparison) -> Check:
    return Check(
        gate, pair.b, None, f"--{gate} cannot judge {pair.b}: {pair.reason or 'its difference has no interval'}"
    )


def _describe_miscalibration(model: ModelResult) -> str | None:
    if is_off_by_class(model):
        return "by class"
    return None if model.calibration is None or not model.calibration.direction else f"({model.calibration.direction})"


def _check_calibrated(result: Result, name: str, baseline: str) -> Check:
    model = result.models[name]
    audit = model.calibration
    if audit is None or all(math.isnan(bucket.ratio.low) for bucket in audit.buckets):
        why = f"--{MISCALIBRATED} cannot judge {name}, which has no audit; see the warnings"
        return Check(MISCALIBRATED, name, None, why)
    if (flaw := _describe_miscalibration(model)) is None:
        unsure = f"{name} is not shown to be miscalibrated: its audit is inconclusive"
        return Check(MISCALIBRATED, name, True, f"{name} is calibrated" if audit.verdict == "calibrated" else unsure)

    why = f"{name} is miscalibrated {flaw}"
    baseline_audit = result.models[baseline].calibration
    if name != baseline and baseline_audit and (baseline_flaw := _describe_miscalibration(result.models[baseline])):
        likewise = "has the same flaw" if baseline_flaw == flaw else f"is also miscalibrated {baseline_flaw}"
        why += f". The baseline, {baseline}, {likewise}"
        if not is_off_by_class(model):
            why += f", at a cost of {baseline_audit.cost.mean:.3g} nats against {audit.cost.mean:.3g}"
    return Check(MISCALIBRATED, name, False, why)


def _check_not_shown_worse(pair: Comparison, metric: Metric, margin: float) -> Check:
    """Fail only if the whole interval of the raw harm is past the margin."""
    if pair.raw_difference is None or math.isnan(pair.raw_difference.high):
        return _not_judged(WORSE, pair)
    harm = _harm(pair.raw_difference, metric)
    if harm.low > margin:
        why = (
            f"{pair.b} is worse than {pair.a} under {pair.loss} by {harm.mean:.4g}, more than the margin of {margin:g}"
        )
        return Check(WORSE, pair.b, False, why)
    why = f"{pair.b} is not shown to be worse than {pair.a} by more than {margin:g}"
    why += f": the change in {pair.loss} is {_figure(negated(pair.raw_difference), share=False)}"
    if harm.high > margin:
        why += f", so it may be. --{NO_WORSE} passes only on evidence"
    return Check(WORSE, pair.b, True, why)


def _figure(harm: Estimate, *, share: bool) -> str:
    """A percentage is of perplexity, and `harm` is then in nats."""

    def shown(value: float) -> str:
        return f"{100 * (math.expm1(value) if value < 700 else math.inf):+.3g}%" if share else f"{value:+.4g}"

    return shown(harm.mean) + (f" ({shown(harm.low)} to {shown(harm.high)})" if harm.low < harm.high else "")


def _in_nats(change: Estimate) -> Estimate:
    return Estimate(*(-math.inf if end == -1 else math.log1p(end) for end in (change.mean, change.low, change.high)))


def _gated_harm(pair: Comparison, metric: Metric, margin: Margin) -> tuple[Estimate, str] | None:
    """Return the harm that is held to the margin, and its name. Under an improper loss it is the worse of the raw and
    the calibrated harm.
    """
    if margin.of_perplexity:
        change = pair.perplexity_change
        if not (has_valid_difference(pair) or pair.withheld in _OF_THE_LOSS) or not change or math.isnan(change.mean):
            return None
        return negated(_in_nats(change)), "perplexity"
    if not has_valid_difference(pair) or pair.difference is None or pair.raw_difference is None:
        return None
    raw, judged = _harm(pair.raw_difference, metric), _harm(pair.difference, metric)
    return (judged, f"calibrated {pair.loss}") if judged.high > raw.high else (raw, pair.loss)


def _check_no_worse(result: Result, estimator: Estimator, pair: Comparison, metric: Metric, margin: Margin) -> Check:
    """Pass only if the whole interval of the harm is within the margin, and rests on enough documents."""
    if margin.of_perplexity and metric.loss is None and metric is estimator.criteria.rank_by:
        why = f"--{NO_WORSE} cannot judge {metric.label} by a share of perplexity; give a margin in {pair.loss}"
        return Check(NO_WORSE, pair.b, None, why)
    if (gated := _gated_harm(pair, metric, margin)) is None:
        if not has_valid_difference(pair):
            return _not_judged(NO_WORSE, pair)
        cause = "the tokens differ" if pair.perplexity_change is None else "both are infinite"
        why = f"--{NO_WORSE} cannot judge {pair.b} by perplexity, as {cause}; give a margin in {pair.loss}"
        return Check(NO_WORSE, pair.b, None, why)

    harm, what = gated
    model, summary = result.models[pair.b], estimator.summary
    too_few = pair.withheld is Reason.FEW_UNITS
    exact = summary.models[pair.b].exact or summary.is_known_exactly(metric, pair.b)
    figure = f"the change in {what} is {_figure(metric.harm(harm), share=margin.of_perplexity)}"
    if harm.low > margin.value and not too_few:
        return Check(NO_WORSE, pair.b, False, f"{pair.b} is worse than {pair.a} by more than {margin.text}: {figure}")
    if harm.high <= margin.value and (exact or (model.documents >= _LEAST_DOCUMENTS and not too_few)):
        why = f"{pair.b} is no worse than {pair.a} by more than {margin.text}: {figure}"
        return Check(NO_WORSE, pair.b, True, why if exact else why + _could_miss(model))
    why = f"too little data to show that {pair.b} is within {margin.text} of {pair.a}: on {_size(model)}, {figure}"
    return Check(NO_WORSE, pair.b, False, f"{why}. {_more(harm, margin.value, model.documents, estimator.level)}")


def _size(model: ModelResult) -> str:
    plural = "" if model.documents == 1 else "s"
    if model.documents == model.observations:
        return f"{model.documents:,} observation{plural}, taken as independent"
    return f"{model.documents:,} document{plural}"


def _could_miss(model: ModelResult) -> str:
    return f". On {_size(model)}, harm confined to under {300 / model.documents:.2g}% of them could be missed"


def _more(harm: Estimate, limit: float, have: int, level: Level) -> str:
    """How much more data would tell."""
    least = f"A pass takes at least {_LEAST_DOCUMENTS}, none much longer than the rest"
    if not harm.low < harm.high < math.inf or harm.high <= limit:
        return least + (f": {_LEAST_DOCUMENTS - have} more" if have < _LEAST_DOCUMENTS else "")
    if abs(harm.mean - limit) < 1e-4 * (harm.high - harm.low):
        return "That is so near the margin that more data may not tell"
    needed = max(units_needed(harm, have, abs(harm.mean - limit), level), have + 1)
    if harm.mean > limit:
        return f"If the figure holds, about {needed - have:,} more would show it to be over the margin"
    return f"If the figure holds, about {max(needed, _LEAST_DOCUMENTS) - have:,} more would pass"


def _check_kl(result: Result, summary: Summary, name: str, most: float) -> Check:
    """Pass only if the whole interval of the KL is below the limit, and rests on enough documents."""
    model = result.models[name]
    if model.reference is None:
        return Check(MAX_KL, name, None, f"--{MAX_KL} cannot judge {name}, which was not scored against a reference")
    kl = model.reference.kl
    known = summary.is_known_exactly(KL, name)
    figure = f"the KL of {name} from {model.reference.name} is {kl.mean:.4g}"
    if not known and model.documents < _LEAST_DOCUMENTS:
        why = f"{figure}, but on {model.documents} document(s), and a pass takes at least {_LEAST_DOCUMENTS}"
        return Check(MAX_KL, name, False, why)
    figure += f" ({kl.low:.4g} to {kl.high:.4g})" if kl.low < kl.high else ""
    if kl.high < most:
        return Check(MAX_KL, name, True, f"{figure}, below {most:g}{'' if known else _could_miss(model)}")
    why = f"not below {most:g}" if kl.low >= most else f"which may be over {most:g}; more data would tell"
    return Check(MAX_KL, name, False, f"{figure}, {why}")
