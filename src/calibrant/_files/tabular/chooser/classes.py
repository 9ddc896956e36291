"""Choosing the columns of a classifier's output: one for each class, a list in each row, or one number for two."""

import re
import shlex
from collections.abc import Iterator

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.tabular.chooser.labels import BINARY_LABELS, PREFIX_END, choose_labels, list_label_columns
from calibrant._files.tabular.chooser.sample import SourceSample, normalise_label
from calibrant._files.tabular.layout import has_header
from calibrant._files.tabular.numbers import looks_numeric
from calibrant._files.tabular.roles import NATS_PER_UNIT, Roles, to_logprob

_NOT_CLASSES = {*names.TRUE_LABEL, *names.BOOKKEEPING, *names.PREDICTED, *names.CONFIDENCE} - {"true", "y", "n"}


def choose_predictions(sample: SourceSample, score_columns: list[str]) -> Roles | None:
    """Return the roles of a classifier's output and its true labels, or None if the table has a column of scores.

    `score_columns` are those named like scores. One that the output does not explain is a second reading.
    """
    options = sample.options
    is_flagged = options.format == "classes" or options.values in ("positive", "confidence", "logits")
    if options.values in ("nll", "count") or (options.format == "table" and score_columns and not is_flagged):
        return None
    found = _find_list(sample) or _find_group(sample) or _find_one_column(sample, score_columns)
    if found is None:
        if is_flagged:
            raise CalibrantError(
                "no columns hold each class's probability or logit; give them one prefix, such as logit_, or for the "
                "probability of class 1 pass --values positive"
            )
        return None
    output, rows = found
    rivals = [] if is_flagged or options.column else [name for name in score_columns if name not in output.values]
    roles = choose_labels(sample, output, rows)
    if roles is None:
        if rivals:
            return None
        raise CalibrantError(
            f"{names.listing(output.values)} look like a classifier's output, and no column holds the true label; add "
            "one column of labels (not one-hot), or name it with --text-column"
        )
    for name in rivals:
        if not _is_explained(sample, name, roles, rows):
            raise CalibrantError(
                f"{quote(name)} disagrees with the predictions in {names.listing(output.values)}; pass --format "
                f"classes to read those, or --column {shlex.quote(name)} to read it as the true outcome's score"
            )
    return roles


def _is_explained(sample: SourceSample, name: str, roles: Roles, rows: Array) -> bool:
    """Return whether a column of scores only repeats the probability of the true class, the likeliest or any one."""
    values = sample.numbers(name)
    if values is None or sample.is_list(name):
        return True
    with np.errstate(all="ignore"):
        rows = np.exp(rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)) if roles.kind == "logits" else rows
        targets = [roles.class_index.get(label, 0) for label in sample.labels(roles.outcomes)[: len(rows)]]
        known = np.column_stack((rows, rows.max(axis=1), rows[np.arange(len(rows)), targets]))
        readings = (np.exp(to_logprob(values[: len(rows)], names.infer_kind(name), base)) for base in NATS_PER_UNIT)
        return any(((np.abs(known - reading[:, None]) < 0.011).mean(axis=0) > 0.9).any() for reading in readings)


def measure_misfit(rows: Array) -> float:
    """Return how far most rows are from adding up to 1, or inf if that is more than rounding to 2 decimals explains."""
    rows = rows[~np.isnan(rows).any(axis=1)]
    with np.errstate(all="ignore"):
        misfit = float(np.median(np.abs(rows.sum(axis=1, dtype=np.float64) - 1))) if len(rows) else np.inf
    return misfit if misfit < min(0.006 * rows.shape[1], 0.25) and rows.min() >= 0 else np.inf


def infer_output_kind(name: str, rows: Array, flag: str | None) -> str | None:
    """Return "logits" or "prob" if the rows under this name or prefix cover every class, as normalised logs do."""
    if flag != "logits" and measure_misfit(rows) < np.inf and ("logit" not in names.normalise(name) or len(rows) > 3):
        return "prob"
    with np.errstate(over="ignore"):
        is_normalised = measure_misfit(np.exp(rows.astype(np.float64))) < np.inf
    return "logits" if flag == "logits" or "logit" in names.normalise(name) or is_normalised else None


def _find_list(sample: SourceSample) -> tuple[Roles, Array] | None:
    """Return the column whose every cell lists all the classes' probabilities or logits, with its first rows."""
    lists = [name for name in sample.columns if sample.is_list(name)]
    flag = sample.options.column
    for name in names.find_columns(lists, [names.normalise(flag)] if flag else [*names.MODEL_OUTPUT, "scores"]):
        lengths, values = list(map(len, sample.lists(name))), sample.numbers(name)
        if values is None or len(set(lengths)) > 1 or lengths[0] < 2:
            continue
        rows = values[: sum(lengths)].reshape(len(lengths), -1)
        if kind := infer_output_kind(name, rows, sample.options.values):
            choices = names.find_column(lists, names.CHOICES)
            if choices and sample.numbers(choices) is not None and any(map(_is_not_range, sample.lists(choices))):
                raise CalibrantError(
                    f"its {quote(name)} are those of the items listed in {quote(choices)}; give every class its own "
                    "column or its own place in the list"
                )
            return Roles(values=(name,), kind=kind), rows
    return None


def _is_not_range(items: list[object]) -> bool:
    return all(isinstance(item, int) for item in items) and items != list(range(len(items)))


def _find_group(sample: SourceSample) -> tuple[Roles, Array] | None:
    """Return the columns that hold one class each, with their first rows."""
    options = sample.options
    if options.column in sample.columns or options.values in ("positive", "confidence"):
        return None
    columns = [name for name in sample.scalar_columns([options.text_column]) if has_header(name)]
    numbers = {name: values for name in columns if (values := sample.numbers(name)) is not None}
    if len(numbers) < 2:
        return None
    texts = [name for name in sample.scalar_columns() if name not in numbers or name == options.text_column]
    labels = {label for name in texts + names.find_columns(numbers, names.TRUE_LABEL) for label in sample.labels(name)}
    mentioned = [name for name in numbers if normalise_label(name) in labels]
    numbers = {
        name: numbers[name] for name in numbers if name in mentioned or names.normalise(name) not in _NOT_CLASSES
    }

    found: dict[frozenset[str], tuple[Roles, Array]] = {}
    for prefix, group in _list_groups(sample, numbers, mentioned):
        rows = np.column_stack([numbers[name] for name in group])
        kind = infer_output_kind(prefix, rows, options.values)
        if kind and (options.column or "logit" in names.normalise(prefix) or not _is_zero_or_one(rows)):
            found.setdefault(frozenset(group), (Roles(values=tuple(group), kind=kind), rows))
    found = {key: value for key, value in found.items() if value[0].kind == "prob"} or found
    # Of groups that overlap, the one that adds up best is right, or else the larger.
    ranked = sorted(found, key=lambda key: (round(measure_misfit(found[key][1]), 9), -len(key)))
    if rivals := [key for key in ranked if key == ranked[0] or not key & ranked[0]][1:]:
        first_columns = names.listing(map(min, (ranked[0], *rivals)))
        raise CalibrantError(
            f"the columns from {first_columns} on could each be the predictions; give the start of their names with "
            "--column"
        )
    if ranked:
        return found[ranked[0]]
    # A group that is named as probabilities is one-hot, or is refused for its sums when it is read.
    for prefix, group in _list_groups(sample, numbers, []):
        suffixes = {normalise_label(name[len(prefix) :]) for name in group}
        if re.search("^p$|prob", names.normalise(prefix)) and suffixes & labels:
            return Roles(values=tuple(group), kind="prob"), np.column_stack([numbers[name] for name in group])
    return None


def _list_groups(
    sample: SourceSample, numbers: dict[str, Array], mentioned: list[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield (prefix, columns) for each group that could be the classes. `mentioned` are named as some label is."""
    flag = sample.options.column
    by_prefix: dict[str, list[str]] = {}
    for name in numbers:
        for prefix in {flag} if flag else {name[: cut.end()] for cut in PREFIX_END.finditer(name)}:
            if name.startswith(prefix):
                by_prefix.setdefault(prefix, []).append(name)
    groups = list(by_prefix.items())
    if not flag:
        groups.append(("", [name for name in numbers if looks_numeric(name)]))
        if sample.options.values != "logits":
            fractions = {name for name, values in numbers.items() if _could_be_probabilities(values)}
            plain = {name for name in fractions if names.normalise(name) not in names.SCORES}
            subsets = ({*fractions, *mentioned}, {*plain, *mentioned}, set(mentioned))
            groups += [("", [name for name in numbers if name in subset]) for subset in subsets]
        elif len(mentioned) == len(numbers):  # Nothing but their names shows which columns are logits.
            groups.append(("", mentioned))
    for prefix, group in groups:
        # Among numbered classes, a column such as `logit_max` is no class.
        numbered = [name for name in group if looks_numeric(name[len(prefix) :])]
        if len(group) > 1:
            yield prefix, numbered if len(numbered) > 1 and "logit" in names.normalise(prefix) else group


def _find_one_column(sample: SourceSample, score_columns: list[str]) -> tuple[Roles, Array] | None:
    """Return the one column of a binary classifier's output, with both classes' first probabilities or logits."""
    options = sample.options
    if options.values in ("prob", "logprob"):
        return None
    columns = sample.scalar_columns([options.text_column])
    fractions = [
        name for name in columns if _could_be_probabilities(sample.numbers(name)) and not _is_binary(sample, name)
    ]
    if options.column:
        candidates = [name for name in names.find_columns(sample.columns, (), options.column) if name in columns]
    elif options.values == "logits":
        candidates = names.find_columns(columns, (*names.LOGITS, "unlabelled"))
    else:
        candidates = names.find_columns(columns, names.POSITIVE)
        if not candidates and (options.values or set(score_columns) <= set(names.find_columns(columns, names.PROB))):
            candidates = names.find_columns(columns, names.PROB) or names.find_columns(fractions, names.CONFIDENCE)
            candidates = candidates or (fractions if options.values else names.find_columns(columns, names.LOGITS))
    if options.values in ("positive", "confidence") and len(candidates) != 1:
        raise CalibrantError(f"which of {names.listing(candidates or columns)} is the probability? Pass --column")
    if len(candidates) != 1 or (values := sample.numbers(name := candidates[0])) is None:
        return None
    if options.values == "logits" or (names.normalise(name) in names.LOGITS and not options.values):
        return Roles(values=(name,), kind="logits"), np.column_stack((np.zeros(len(values)), values))
    if not options.values and names.normalise(name) not in names.POSITIVE and not _is_within_unit_range(values):
        return None
    if not options.column and re.search(r"(?i)(\D0|neg|negative|false)$", name):
        raise CalibrantError(f"{quote(name)} is named for class 0; give that of class 1, or name it with --column")
    roles = _choose_meaning(sample, name, values)
    if roles is not None and roles.predicted:
        values = np.where(sample.labels(roles.predicted) == roles.classes[1], values, 1 - values)
    return None if roles is None else (roles, np.column_stack((1 - values, values)))


def _find_truth_and_prediction(sample: SourceSample, name: str) -> tuple[str | None, str | None]:
    """Return the columns of true and of predicted labels beside a column of probabilities, where there are any."""
    candidates = list_label_columns(sample, [name])
    if sample.options.text_column:
        candidates = sample.scalar_columns([name])
    truth = names.find_column(candidates, (*names.TRUE_LABEL, "outcome"), sample.options.text_column)
    if truth is None and not names.find_column(candidates, names.TOKEN):
        truth = next((other for other in candidates if _is_binary(sample, other)), None)
    for predicted in names.find_columns(sample.scalar_columns([name, truth]), names.PREDICTED):
        if truth is not None and set(_read_signs(sample, predicted)) & set(_read_signs(sample, truth)):
            return truth, predicted
    return truth, None


def _read_signs(sample: SourceSample, name: str) -> Array:
    """Return a column's labels, with every word for no as 0 and for yes as 1."""
    return np.array([str(BINARY_LABELS.get(label, label)) for label in sample.labels(name)])


def _is_binary(sample: SourceSample, name: str) -> bool:
    """Return whether most of a column's labels are words for no and yes, and both come or may come later."""
    signs = _read_signs(sample, name)
    signs = signs[signs != ""]
    has_both = {"0", "1"} <= set(signs) or not sample.is_whole
    return has_both and bool(len(signs)) and bool(np.isin(signs, ("0", "1")).mean() > 0.75)


def _choose_meaning(sample: SourceSample, name: str, values: Array) -> Roles | None:
    """Return the roles if the probabilities are those of class 1 or of the predicted class, and None if of the true."""
    flag = sample.options.values or ("positive" if names.normalise(name) in names.POSITIVE else None)
    truth, predicted = _find_truth_and_prediction(sample, name)
    readings = {"positive": Roles(values=(name,), kind="positive"), "prob": None}
    if truth is None or predicted is None:
        if flag == "confidence":
            raise CalibrantError("--values confidence needs the true and the predicted labels, as in y_true and y_pred")
        if flag or truth is None:
            return readings["positive" if flag else "prob"]
        labels = set(sample.labels(truth))
        if not _is_binary(sample, truth) and (len(labels) > 2 or len(sample.all_labels(truth)) != 2):
            return None
        raise _unclear_meaning_error(name, ["positive", "prob"])

    true, said = _read_signs(sample, truth), _read_signs(sample, predicted)
    if len({*true, *said}) > 2 and not _is_binary(sample, truth):
        if flag != "positive":
            refuse_confidence(sample, name, values)
            # Were these confidences, so many of those over 1/2 would be wrong that one would have shown.
            if (true != said).any() and np.sum(1 - values[values > 0.5]) < 10:
                raise _unclear_meaning_error(name, ["prob"])
        return readings["positive" if flag else "prob"]
    classes = sorted(
        sample.all_labels(predicted) | sample.all_labels(truth), key=lambda c: (BINARY_LABELS.get(c, 0), c)
    )
    readings["confidence"] = Roles(
        values=(name,), kind="confidence", predicted=predicted, classes=(classes[0], classes[-1])
    )
    highs, lows = values[said == "1"], values[said == "0"]
    threshold = lows.max() if len(lows) and len(highs) else 0.5
    fits = {
        "positive": len(highs) + len(lows) == len(values) and (lows <= threshold).all() and (highs >= threshold).all(),
        "confidence": (values >= 0.5).all(),
        "prob": names.infer_kind(name) == "prob" and np.where(true == said, values >= 0.5, values <= 0.5).all(),
    }
    possible = [kind for kind, is_fit in fits.items() if is_fit]
    if sample.options.values == "positive" and "confidence" in possible and "positive" not in possible:
        raise CalibrantError(
            f"{quote(name)} is the predicted class's probability, not class 1's; pass --values confidence"
        )
    if sample.options.values or (flag and ("positive" in possible or "confidence" not in possible)):
        return readings[flag or ""]
    # The readings give the same scores where all are right, or for the first two where all are predicted as 1.
    are_alike = (true == said).all() if "positive" not in possible else not len(lows) and "prob" not in possible
    if len(possible) == 1 or (possible and are_alike and sample.is_whole):
        return readings[possible[0]]
    raise _unclear_meaning_error(name, possible or list(fits))


def refuse_confidence(sample: SourceSample, name: str, probabilities: Array) -> None:
    """Refuse probabilities that cannot be the true class's, as one is over 1/2 where another class was predicted."""
    truth, predicted = _find_truth_and_prediction(sample, name)
    if (
        truth
        and predicted
        and (probabilities[_read_signs(sample, truth) != _read_signs(sample, predicted)] > 0.5).any()
    ):
        raise CalibrantError(
            f"{quote(name)} is the confidence in the predicted class, which gives no log loss; save every class's "
            f"probability or, if it is the true class's after all, pass --values {names.infer_kind(name) or 'prob'}"
        )


def _unclear_meaning_error(name: str, kinds: list[str]) -> CalibrantError:
    meanings = {"positive": "class 1", "confidence": "the predicted class", "prob": "each row's true class"}
    flags = ", or ".join(f"--values {kind} if of {meanings[kind]}" for kind in kinds)
    column = "" if names.normalise(name) in names.SCORES else f"--column {shlex.quote(name)} with "
    return CalibrantError(f"it is not clear what {quote(name)} is the probability of; pass {column}{flags}")


def _is_within_unit_range(values: Array) -> bool:
    return bool(np.mean((values >= 0) & (values <= 1)) > 0.5)


def _could_be_probabilities(values: Array | None) -> bool:
    return values is not None and _is_within_unit_range(values) and not _is_zero_or_one(values)


def _is_zero_or_one(values: Array) -> bool:
    """Return whether all values are 0 or 1, as in a hard prediction or a one-hot feature."""
    return bool(np.isin(values, (0, 1)).all())
