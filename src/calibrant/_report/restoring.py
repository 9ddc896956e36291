"""A result again, from the JSON that `to_dict` made of it in this release or an earlier one."""

import math
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints, is_typeddict

from calibrant._base import storage
from calibrant._checks.caveats import rate
from calibrant._core.reasons import Reason
from calibrant._core.results import UNDEFINED, Caveat, Comparison, Estimate, ModelResult, Rank, Result, negate_estimate
from calibrant._report.evaluation import Evaluation

_MINOR_WARNINGS = ("Calibrated losses use", "No audit or calibrated loss", "No calibrated loss", "The last bucket")
_find_hints = cache(get_type_hints)


def restore_evaluation(saved: dict[str, Any]) -> Evaluation:
    """Return the evaluation whose JSON this is. One that is not whole raises what `report_read_errors` explains."""
    storage.check_format(saved)
    result: Result = _restore(Result, saved)
    settings = {key: tuple(value) if isinstance(value, list) else value for key, value in result.settings.items()}
    models = {
        name: model if "task" in saved["models"][name] else _infer_task(model) for name, model in result.models.items()
    }
    result = replace(result, settings=settings, models=models)
    return Evaluation.of(
        replace(
            result,
            ranking=result.ranking or _rank_by_log_loss(result),
            caveats=result.caveats or tuple(map(_rate_old_warning, result.warnings)),
        )
    )


def _restore(kind: Any, value: Any) -> Any:
    """Return a JSON value as the type that a record declares for it."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # Every union here is of one type and None.
        return None if value is None else _restore(arguments[0], value)
    if kind is float:
        return math.nan if value is None else float(value)
    if is_dataclass(kind) or is_typeddict(kind):
        hints = _find_hints(kind)
        names = [entry.name for entry in fields(kind) if entry.compare] if is_dataclass(kind) else hints
        record = kind(**{name: _restore(hints[name], value[name]) for name in names if name in value})
        return replace(record, withheld=_find_reason(record.reason)) if kind is Comparison else record
    if origin is tuple:
        kinds = [arguments[0]] * len(value) if arguments[-1] is Ellipsis else arguments
        return tuple(_restore(each, element) for each, element in zip(kinds, value, strict=True))
    if origin is Mapping:
        return {key: _restore(arguments[1], element) for key, element in value.items()}
    if kind in (int, str, bool) and not isinstance(value, kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value


def _find_reason(text: str | None) -> Reason | None:
    """Return the reason that this sentence was made from. One of another release's wording is taken for a grave one."""
    if text is None:
        return None
    patterns = {reason: re.sub(r"\\\{\w+\\\}", ".*", re.escape(reason.value)) for reason in Reason}
    return next((reason for reason, pattern in patterns.items() if re.fullmatch(pattern, text)), Reason.UNDEFINED)


def _rate_old_warning(warning: str) -> Caveat:
    """Return a warning of a release that did not rate them. Unless it is known to be minor, it is always shown."""
    _, caveat = rate(warning)
    is_minor = caveat.importance == "low" or any(start in warning for start in _MINOR_WARNINGS)
    return replace(caveat, importance="low" if is_minor else "high")


def _infer_task(model: ModelResult) -> ModelResult:
    """Return a model of a release that did not record its task, with the task that its settings or its source show."""
    if "window" in model.settings:
        return replace(model, task="strings" if "first_tokens" in model.settings else "language model")
    if model.source and "class" in (model.source.unit or ""):
        return replace(model, task="classifier")
    return replace(model, task="strings") if model.bits_per_byte and model.calibration else model


def _rank_by_log_loss(result: Result) -> tuple[Rank, ...]:
    """Return the ranking that release 68b900e did not save, from its comparisons, which hold for all pairs at once."""
    names = {pair.loss for pair in result.comparisons}
    loss = next(
        name
        for name in ("bits-per-byte", "log", *result.settings["losses"])
        if name in names or name in result.settings["losses"]
    )
    values = {
        name: model.losses[loss].raw if loss in model.losses else model.bits_per_byte or UNDEFINED
        for name, model in result.models.items()
    }
    best, *others = sorted(values, key=lambda name: values[name].mean)
    ranks = [Rank(best, loss, values[best], Estimate(0.0, 0.0, 0.0), True, None, None)]
    for name in others:
        pair = next(
            (pair for pair in result.comparisons if pair.loss == loss and {pair.a, pair.b} == {name, best}), None
        )
        gap = pair.raw_difference or UNDEFINED if pair else UNDEFINED
        gap = gap if pair and pair.a == name else negate_estimate(gap)
        ranks.append(
            Rank(name, loss, values[name], gap, not pair or pair.winner != best, None, pair.reason if pair else None)
        )
    return tuple(ranks)
