"""Pass or fail, for users' own CI. Of several models the first is the baseline, which only `max_kl` judges."""

import math
from collections.abc import Callable

from calibrant._analysis.calibration.cost import is_off_by_class
from calibrant._analysis.compare.comparisons import Verdict
from calibrant._analysis.divergence import OVER_A_TABLE
from calibrant._analysis.evaluate import Conclusion
from calibrant._base.options import GateOptions, Margin
from calibrant._core.reasons import Code, Reason
from calibrant._core.results import KL, Check, Estimate, Gate, ModelResult, negated
from calibrant._stats.intervals import Level, units_needed

WORSE, MISCALIBRATED, MAX_KL, NO_WORSE = "fail-if-worse", "fail-if-miscalibrated", "max-kl", "require-no-worse"
_LEAST_DOCUMENTS = 20
_OF_THE_LOSS = (Code.NO_SPECTRUM, Code.IMPROPER, Code.UNSAMPLED_BUCKET, Code.UNSTABLE, Code.COARSE_BUCKETS)


def gate(result: Conclusion, asked: GateOptions, worded: Callable[[Reason], str]) -> Gate | None:
    """The checks that were asked for, if any were. What cannot be judged has not passed."""
    baseline, *candidates = result.models
    pairs = _with_baseline(result)

    def unjudged(name: str, item: Verdict) -> Check:
        why = "its difference has no interval" if item.withheld is None else worded(item.withheld)
        return Check(name, item.b, None, f"--{name} cannot judge {item.b}: {why}")

    checks = []
    if asked.fail_if_miscalibrated:
        checks += [_calibrated(result, name, baseline) for name in candidates or [baseline]]
    if asked.fail_if_worse is not None:
        checks += [_not_shown_worse(item, asked.fail_if_worse) or unjudged(WORSE, item) for item in pairs.values()]
    if asked.max_kl is not None:
        checks += [_near(result, name, asked.max_kl) for name in result.models]
    if (margin := asked.required_margin()) is not None:
        checks += [_no_worse(result, item, margin) or unjudged(NO_WORSE, item) for item in pairs.values()]
    return Gate(all(check.passed for check in checks), tuple(checks)) if checks else None


def is_open(result: Conclusion, asked: GateOptions) -> bool:
    """Whether some gate's limit lies inside its interval, so that more data could change the outcome."""
    limits: list[tuple[Estimate | None, float | None]] = []
    for item in _with_baseline(result).values():
        limits.append((item.raw_difference and negated(item.raw_difference), asked.fail_if_worse))
        if (margin := asked.required_margin()) and (found := _to_hold(item, margin)):
            limits.append((found[0], margin.value))
    limits += [(model.reference.kl, asked.max_kl) for model in result.models.values() if model.reference]
    return any(own.low <= limit < own.high for own, limit in limits if own and limit is not None)


def _with_baseline(result: Conclusion) -> dict[str, Verdict]:
    """Each candidate's first comparison with it."""
    baseline, pairs = next(iter(result.models)), dict[str, Verdict]()
    for item in result.verdicts:
        if item.a == baseline and item.loss != KL:
            pairs.setdefault(item.b, item)
    return pairs


def _flaw(model: ModelResult) -> str | None:
    if is_off_by_class(model):
        return "by class"
    return None if model.calibration is None or not model.calibration.direction else f"({model.calibration.direction})"


def _calibrated(result: Conclusion, name: str, baseline: str) -> Check:
    audit = result.models[name].calibration
    if audit is None or all(math.isnan(bucket.ratio.low) for bucket in audit.buckets):
        why = f"--{MISCALIBRATED} cannot judge {name}, which has no audit; see the warnings"
        return Check(MISCALIBRATED, name, None, why)
    if (flaw := _flaw(result.models[name])) is None:
        unsure = f"{name} is not shown to be miscalibrated: its audit is inconclusive"
        return Check(MISCALIBRATED, name, True, f"{name} is calibrated" if audit.verdict == "calibrated" else unsure)
    why, theirs = f"{name} is miscalibrated {flaw}", result.models[baseline].calibration
    if name != baseline and theirs and (other := _flaw(result.models[baseline])):
        why += f". The baseline, {baseline}, " + (
            "has the same flaw" if other == flaw else f"is also miscalibrated {other}"
        )
        if flaw != "by class":
            why += f", at a cost of {theirs.cost.mean:.3g} nats against {audit.cost.mean:.3g}"
    return Check(MISCALIBRATED, name, False, why)


def _not_shown_worse(item: Verdict, margin: float) -> Check | None:
    """Worse means that the whole interval of the raw difference is past the margin."""
    if item.raw_difference is None or math.isnan(item.raw_difference.high):
        return None
    harm = negated(item.raw_difference)
    if harm.low > margin:
        why = (
            f"{item.b} is worse than {item.a} under {item.loss} by {harm.mean:.4g}, more than the margin of {margin:g}"
        )
        return Check(WORSE, item.b, False, why)
    why = f"{item.b} is not shown to be worse than {item.a} by more than {margin:g}"
    why += f": the change in {item.loss} is {_figure(harm, share=False)}"
    if harm.high > margin:
        why += f", so it may be. --{NO_WORSE} passes only on evidence"
    return Check(WORSE, item.b, True, why)


def _figure(harm: Estimate, *, share: bool) -> str:
    """A percentage is of perplexity, and `harm` is then in nats."""

    def shown(value: float) -> str:
        return f"{100 * (math.expm1(value) if value < 700 else math.inf):+.3g}%" if share else f"{value:+.4g}"

    return shown(harm.mean) + (f" ({shown(harm.low)} to {shown(harm.high)})" if harm.low < harm.high else "")


def _in_nats(change: Estimate) -> Estimate:
    return Estimate(*(-math.inf if end == -1 else math.log1p(end) for end in (change.mean, change.low, change.high)))


def _to_hold(item: Verdict, margin: Margin) -> tuple[Estimate, str] | None:
    """The harm that is held to the margin, and its name: under an improper loss, the worse of raw and calibrated."""
    if margin.of_perplexity:
        sound = item.is_sound or (item.withheld is not None and item.withheld.code in _OF_THE_LOSS)
        change = item.perplexity_change
        return (negated(_in_nats(change)), "perplexity") if sound and change and not math.isnan(change.mean) else None
    if not item.is_sound or item.difference is None or item.raw_difference is None:
        return None
    raw, judged = negated(item.raw_difference), negated(item.difference)
    return (judged, f"calibrated {item.loss}") if judged.high > raw.high else (raw, item.loss)


def _no_worse(result: Conclusion, item: Verdict, margin: Margin) -> Check | None:
    """It passes only on evidence."""
    if (found := _to_hold(item, margin)) is None:
        cause = "the tokens differ" if item.perplexity_change is None else "both are infinite"
        why = f"--{NO_WORSE} cannot judge {item.b} by perplexity, as {cause}; give a margin in {item.loss}"
        return Check(NO_WORSE, item.b, None, why) if item.is_sound else None
    (harm, what), model, few = found, result.models[item.b], item.withheld == Reason(Code.FEW_UNITS)
    figure = f"the change in {what} is {_figure(harm, share=margin.of_perplexity)}"
    if harm.low > margin.value and not few:
        return Check(NO_WORSE, item.b, False, f"{item.b} is worse than {item.a} by more than {margin.text}: {figure}")
    if harm.high <= margin.value and (result.exact or (model.documents >= _LEAST_DOCUMENTS and not few)):
        why = f"{item.b} is no worse than {item.a} by more than {margin.text}: {figure}"
        return Check(NO_WORSE, item.b, True, why if result.exact else why + _could_miss(model))
    why = f"too little data to show that {item.b} is within {margin.text} of {item.a}: on {_size(model)}, {figure}"
    return Check(NO_WORSE, item.b, False, f"{why}. {_more(harm, margin.value, model.documents, result.pair_level)}")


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


def _near(result: Conclusion, name: str, most: float) -> Check:
    """It passes only on evidence."""
    model = result.models[name]
    if model.reference is None:
        return Check(MAX_KL, name, None, f"--{MAX_KL} cannot judge {name}, which was not scored against a reference")
    kl = model.reference.kl
    known = model.reference.method == OVER_A_TABLE  # so that the data plays no part
    figure = f"the KL of {name} from {model.reference.name} is {kl.mean:.4g}"
    if not known and model.documents < _LEAST_DOCUMENTS:
        why = f"{figure}, but on {model.documents} document(s), and a pass takes at least {_LEAST_DOCUMENTS}"
        return Check(MAX_KL, name, False, why)
    figure += f" ({kl.low:.4g} to {kl.high:.4g})" if kl.low < kl.high else ""
    if kl.high < most:
        return Check(MAX_KL, name, True, f"{figure}, below {most:g}{'' if known else _could_miss(model)}")
    why = f"not below {most:g}" if kl.low >= most else f"which may be over {most:g}; more data would tell"
    return Check(MAX_KL, name, False, f"{figure}, {why}")
