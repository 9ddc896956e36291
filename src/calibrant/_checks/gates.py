"""Gates, which pass or fail a run in users' own CI: which are asked for, and how they apply to slices."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import Metric
from calibrant._analysis.slices import make_slice_estimators
from calibrant._base.errors import CalibrantError, quote
from calibrant._checks.rules import (
    CannotJudge,
    FailIfMiscalibrated,
    FailIfWorse,
    Judgement,
    MaxKl,
    RequireNoWorse,
    Rule,
    Scope,
)
from calibrant._core.results import Check, Gate, Result

_MAX_SLICES_NAMED = 5


def validate_gates(criteria: Criteria) -> None:
    """Refuse gates that lack what they judge, and a margin that does not suit the metric that the user ranks by."""
    if criteria.gates.every_slice and not criteria.slice_request.fields:
        raise CalibrantError("--every-slice needs slices; give --by FIELD")
    metric = criteria.rank_by
    if metric is None or metric.loss is not None:
        return
    example = ", such as 0.01 for one percentage point" if metric.format == "percent" else ""
    least, most = metric.bounds
    for gate, margin in criteria.gates.margins().items():
        if gate == MaxKl.name:
            continue
        if margin.is_relative:
            raise CalibrantError(
                f"--{gate} cannot judge {metric.label} by a percentage; give a margin in {metric.name}{example}"
            )
        if margin.value >= most - least:
            raise CalibrantError(
                f"--{gate} {margin} could never fail, as {metric.label} lies between {least:g} and {most:g}; "
                f"give a smaller margin{example}"
            )


class _Outcome(NamedTuple):
    check: Check
    is_settled: bool  # whether a run that stops early need not wait for it


def check_gates(result: Result, estimator: Estimator) -> Gate | None:
    """Return the checks that were asked for, if any were. What cannot be judged has not passed."""
    checks = tuple(outcome.check for outcome in _judge_all(result, estimator))
    if not checks:
        return None
    return Gate(all(check.passed for check in checks), checks, _find_smallest_within_kl(result, checks))


def _find_smallest_within_kl(result: Result, checks: tuple[Check, ...]) -> str | None:
    """Return the smallest model that passed each check of its KL. Of two of one size, it is the nearer."""
    kl_checks = [check for check in checks if check.name == MaxKl.name]
    within = {check.model for check in kl_checks} - {check.model for check in kl_checks if not check.passed}
    candidates = []
    for name in within:
        model = result.models[name]
        if model.size is None or model.reference is None:
            return None
        candidates.append((model.size.bytes, model.reference.kl.mean, name))
    return min(candidates)[-1] if candidates else None


def are_gates_settled(result: Result, estimator: Estimator, *, has_every_slice: bool) -> bool:
    """Return whether a run may stop early. `has_every_slice` says whether it has drawn from all the data's slices."""
    return all(
        is_settled and (has_every_slice or check.by is None or not check.passed)
        for check, is_settled in _judge_all(result, estimator)
    )


def _judge_all(result: Result, estimator: Estimator) -> Iterator[_Outcome]:
    """Yield each gate's outcome for each model: on all the data and, under `every_slice`, on each field's slices."""
    rules = _make_rules(result, estimator.criteria)
    if not rules:
        return
    whole = Scope(estimator, result.models, result.comparisons, estimator.level)
    fields = {by: _make_slice_scopes(by, result, estimator) for by in estimator.summary.fields}
    every_slice = estimator.criteria.gates.every_slice
    for rule in rules:
        for model in rule.choose_models(list(result.models)):
            judgement = _apply(rule, whole, model)
            sentences: list[str | None] = [judgement.reason]
            if judgement.passed and judgement.is_shown:
                sentences.append(_describe_blind_spot(whole, model, rule))
            if judgement.passed and not every_slice:
                sentences += [_describe_flawed_slices(rule, model, by, scopes) for by, scopes in fields.items()]
            check = Check(rule.name, model, judgement.passed, ". ".join(filter(None, sentences)))
            yield _Outcome(check, judgement.is_settled)
            if every_slice:
                yield from (_check_every_slice(rule, model, by, scopes) for by, scopes in fields.items())


def _make_rules(result: Result, criteria: Criteria) -> list[Rule]:
    rules: list[Rule] = [FailIfMiscalibrated()] if criteria.gates.fail_if_miscalibrated else []
    for gate, margin in criteria.gates.margins().items():
        if gate == MaxKl.name:
            rules.append(MaxKl(margin))
        else:
            kind = FailIfWorse if gate == FailIfWorse.name else RequireNoWorse
            rules.append(kind(margin, _choose_gated_metrics(result, criteria)))
    return rules


def _choose_gated_metrics(result: Result, criteria: Criteria) -> dict[str, Metric]:
    """Return what each candidate is judged by: `rank_by`, or else the first metric that needs no reference."""
    baseline = next(iter(result.models))
    metrics: dict[str, Metric] = {}
    for pair in result.comparisons:
        metric = criteria.metric_named(pair.loss)
        is_gated = metric is criteria.rank_by if criteria.rank_by else not metric.needs_reference
        if pair.a == baseline and is_gated:
            metrics.setdefault(pair.b, metric)
    return metrics


def _make_slice_scopes(by: str, result: Result, whole: Estimator) -> dict[str, Scope]:
    """Return the scope of each slice of a field, from the worst down, by its name in messages."""
    estimators = make_slice_estimators(whole, whole.summary.fields[by])
    return {
        "(missing)" if part.value is None else quote(part.value, 200): Scope(
            estimators[part.value or ""], part.models, part.comparisons, whole.level
        )
        for part in result.slices
        if part.by == by
    }


def _apply(rule: Rule, scope: Scope, model: str) -> Judgement:
    """Return a gate's judgement of a model, which says why if it cannot be judged."""
    try:
        return rule.check(scope, model)
    except CannotJudge as cause:
        return Judgement(passed=None, reason=f"--{rule.name} cannot judge {model}: {cause}")


def _describe_blind_spot(scope: Scope, model: str, rule: Rule) -> str | None:
    """Return a sentence on the rule of three: at 95%, n documents may miss a harm that is in under 3 / n of them."""
    summary = scope.estimator.summary
    reference = summary.models[model].reference
    if summary.models[model].exact or (isinstance(rule, MaxKl) and reference and reference.exact):
        return None
    percent = min(-100 * math.log(scope.estimator.criteria.level.alpha) / scope.models[model].documents, 100)
    return (
        f"On {scope.describe_size(model)}, harm confined to under {float(f'{percent:.2g}'):g}% of them could be missed"
    )


def _list_slices(labels: list[str]) -> str:
    more = len(labels) - _MAX_SLICES_NAMED
    return ", ".join(labels[:_MAX_SLICES_NAMED]) + (f" and {more} more" if more > 0 else "")


def _describe_flawed_slices(rule: Rule, model: str, by: str, scopes: Mapping[str, Scope]) -> str | None:
    """Return a sentence on the slices that show a flaw in a model that passed on all the data, if any do."""
    flaws = {}
    for label, scope in scopes.items():
        with suppress(CannotJudge):
            flaws[label] = rule.find_flaw(scope, model) if model in scope.models else None
    labels = [label for label, flaw in flaws.items() if flaw]
    if not labels:
        return None
    first, *others = labels
    also = f", and also in {_list_slices(others)}" if others else ""
    return f"But it is {flaws[first]} where {by} is {first}{also}; --every-slice holds each slice to the gate"


def _check_every_slice(rule: Rule, model: str, by: str, scopes: Mapping[str, Scope]) -> _Outcome:
    """Return one check for all the slices of a field. It names those that did not pass, with the first one's reason."""
    scopes = {label: scope for label, scope in scopes.items() if model in scope.models}
    judgements = {label: _apply(rule, scope, model) for label, scope in scopes.items()}

    def find(*, passed: bool | None, is_shown: bool) -> list[str]:
        return [label for label, found in judgements.items() if (found.passed, found.is_shown) == (passed, is_shown)]

    shortfalls = {
        "fails": find(passed=False, is_shown=True),
        "has too little data": find(passed=False, is_shown=False),
        "cannot be judged": find(passed=None, is_shown=False),
    }
    if first := next((labels.pop(0) for labels in shortfalls.values() if labels), None):
        reason = f"where {by} is {first}, {judgements[first].reason}"
        reason += "".join(
            f". Of the other slices, it {words} in {_list_slices(labels)}"
            for words, labels in shortfalls.items()
            if labels
        )
        is_settled = any(found.passed is False and found.is_settled for found in judgements.values())
        return _Outcome(Check(rule.name, model, judgements[first].passed, reason, by), is_settled)

    reason = f"{model} passes --{rule.name} in every slice by {by}"
    smallest = min(scopes, key=lambda label: scopes[label].models[model].documents)
    if undecided := find(passed=True, is_shown=False):
        reason += f", but in {_list_slices(undecided)} only because the data cannot tell. "
        reason += f"Where {by} is {undecided[0]}, {judgements[undecided[0]].reason}"
    elif blind_spot := _describe_blind_spot(scopes[smallest], model, rule):
        reason += f". The smallest is {smallest}. {blind_spot}"
    is_settled = all(found.is_settled for found in judgements.values())
    return _Outcome(Check(rule.name, model, passed=True, reason=reason, by=by), is_settled)
