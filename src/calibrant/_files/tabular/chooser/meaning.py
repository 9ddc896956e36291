"""Telling whether one probability in each row is that of the true class, of class 1 or of the predicted class."""

import shlex

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.class_groups import BINARY_LABELS
from calibrant._files import names
from calibrant._files.tabular.chooser.labels import has_two_labels, list_label_columns
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.roles import Roles

_MEANINGS = {"positive": "class 1", "confidence": "the predicted class", "prob": "each row's true class"}
_ROWS_FOR_EACH_CLASS = 15  # for it to be telling that no probability is under 1 / classes


def choose_meaning(sample: SourceSample, name: str) -> Roles | None:
    """Return the roles if a column's probabilities are of class 1 or the predicted class, and None if of the true."""
    flag = sample.options.values
    stated = flag or ("positive" if names.normalise(name) in names.POSITIVE else None)
    is_log = names.infer_kind(name) == "logprob" and not flag
    truth, predicted = _find_truth_and_prediction(sample, name)
    if truth is None or (predicted is None and (stated == "positive" or is_log)):
        return Roles(values=(name,), kind="positive") if stated == "positive" else None

    sample = sample.spread({name, truth, predicted or truth})
    values = np.asarray(sample.numbers(name), float)
    classes = sorted(
        {*sample.labels(truth), *sample.labels(predicted or truth)} - {"", "0.5"},
        key=lambda label: (BINARY_LABELS.get(label, 0), label),
    )
    count = max(len({BINARY_LABELS.get(label, label) for label in classes}), 2)
    possible = _list_meanings(sample, np.exp(np.minimum(values, 0)) if is_log else values, truth, predicted, count)
    possible = [meaning for meaning in possible if not is_log or meaning != "positive"]
    if flag == "positive" and possible == ["confidence"]:
        raise CalibrantError(
            f"{quote(name)} is the predicted class's probability, not class 1's; pass --values confidence"
        )
    chosen = possible[0] if len(possible) == 1 and not flag and (not stated or possible == ["confidence"]) else stated
    if chosen == "prob":
        return None
    if chosen == "positive":
        return Roles(values=(name,), kind=chosen)
    if chosen == "confidence" and predicted and count == 2 and not is_log:
        return Roles(values=(name,), kind=chosen, predicted=predicted, classes=(classes[0], classes[-1]))

    column = "" if names.normalise(name) in names.SCORES else f"--column {shlex.quote(name)} with "
    if chosen or is_log or count > 2 or (predicted is None and "confidence" in possible):
        cure = "save every class's" if count > 2 or predicted else "name the true labels with --text-column"
        raise CalibrantError(
            f"{quote(name)} looks like the confidence in the predicted class, which alone gives no log loss; {cure} "
            f"or, if it is the true class's, pass {column}--values {'logprob' if is_log else 'prob'}"
        )
    flags = ", or ".join(f"--values {kind} if of {_MEANINGS[kind]}" for kind in possible or ("positive", "prob"))
    raise CalibrantError(f"it is not clear what {quote(name)} is the probability of; pass {column}{flags}")


def _list_meanings(sample: SourceSample, values: Array, truth: str, predicted: str | None, count: int) -> list[str]:
    """Return those of `_MEANINGS` that the probabilities do not contradict, among this `count` of classes."""
    is_never_low = np.nanmin(values) >= 1 / count - 0.005
    if predicted is None:
        is_telling = is_never_low and len(values) >= _ROWS_FOR_EACH_CLASS * count
        fits = {"positive": count == 2, "confidence": is_telling, "prob": True}
        return [meaning for meaning, is_fit in fits.items() if is_fit]

    said = _read_signs(sample, predicted)
    is_right = said == _read_signs(sample, truth)
    # Class 1 is predicted above some threshold. Of labels that are not a no and a yes, either could be class 1.
    is_high = said == ("1" if {"0", "1"} & set(said) else said[np.nanargmax(values)])
    threshold = values[~is_high].max() if 0 < is_high.mean() < 1 else 0.5
    is_split = not is_high.any() or values[is_high].max() > threshold
    fits = {
        "positive": count == 2 and is_split and np.where(is_high, values >= threshold, values <= threshold).all(),
        "confidence": is_never_low and not (is_right.all() and sample.is_whole),  # It is then the true class's too.
        "prob": np.where(is_right, count > 2 or values >= 0.5, values <= 0.5).all(),
    }
    return [meaning for meaning, is_fit in fits.items() if is_fit]


def _read_signs(sample: SourceSample, name: str) -> Array:
    """Return a column's labels, with every word for no as 0 and for yes as 1."""
    return np.array([str(BINARY_LABELS.get(label, label)) for label in sample.labels(name)])


def _find_truth_and_prediction(sample: SourceSample, name: str) -> tuple[str | None, str | None]:
    """Return the columns that may be the true and the predicted labels, beside a column of probabilities."""
    candidates = list_label_columns(sample, [name])
    if sample.options.text_column or names.find_column(candidates, names.TRUE_LABEL):
        candidates = candidates[:1]
    elif names.find_column(candidates, names.TOKEN):
        return None, None
    # Beside a surer name of the truth, `label` is what a pipeline predicted.
    for predicted in names.find_columns(sample.scalar_columns([name]), (*names.PREDICTED, "label")):
        for truth in candidates:
            if truth != predicted and set(_read_signs(sample, truth)) & set(_read_signs(sample, predicted)):
                return truth, predicted

    # Of several columns that could be the labels, one with the fewest would make the most readings possible.
    sizes = {other: 2 if has_two_labels(sample, other) else len(set(sample.labels(other))) for other in candidates}
    return min((other for other in candidates if sizes[other] > 1), key=sizes.__getitem__, default=None), None
