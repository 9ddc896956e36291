"""Choosing the column of a classifier's true labels, and matching those to its classes."""

import math
import os
import re
import shlex
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.open.paths import natural_sort_key
from calibrant._files.tabular.chooser.sample import SourceSample, normalise_label
from calibrant._files.tabular.layout import has_header
from calibrant._files.tabular.roles import Roles

BINARY_LABELS = dict.fromkeys(("0", "-1", "false", "no", "neg", "negative", "f", "n"), 0)
BINARY_LABELS |= dict.fromkeys(("1", "true", "yes", "pos", "positive", "t", "y"), 1)
# The places in a column's name where a prefix may end and a class's name start: prob_cat, p0, probCat, prob_<=50K.
PREFIX_END = re.compile(r"[\W_]|(?<=[^\d-])(?=\d+$)|(?<=[a-z])(?=[A-Z])")
_FEW_CLASSES = 20
_FITTING_SHARE = 0.75  # of a column's labels. It could be the truth with a few draws or slips, which are then refused.


def list_label_columns(sample: SourceSample, excluded: Collection[str]) -> list[str]:
    """Return the columns that could hold the true labels, going by their names alone."""
    never = {*names.BOOKKEEPING, *names.PREDICTED}
    free = sample.scalar_columns(excluded)
    return sorted(name for name in free if has_header(name) and names.normalise(name) not in never)


def choose_labels(sample: SourceSample, output: Roles, rows: Array) -> Roles | None:
    """Return the roles of a classifier's output with its true labels, or None if no column could hold those.

    `rows` are the sample's probabilities or logits, shaped (rows, classes).
    """
    if flag := sample.options.text_column:
        return _match_labels(
            sample, output, names.find_columns(sample.scalar_columns(output.values), (), flag)[0], rows
        )
    candidates = list_label_columns(sample, output.values)
    named = names.find_columns(candidates, names.TRUE_LABEL)
    fitting = {}  # each row's class, by the columns whose labels are classes
    for name in candidates:
        labels = sample.labels(name)[: len(rows)]
        _, index = _match_names(output, set(labels), rows.shape[1])
        targets = np.array([index.get(label, -1) for label in labels[labels != ""]])
        positions = {label for label in labels if label.isdigit() and len(label) < 9 and int(label) <= rows.shape[1]}
        if len(targets) and np.mean(targets >= 0) > _FITTING_SHARE:
            # A feature that is 0 throughout is no label.
            if name in named or len(set(labels)) > 1 or not sample.is_whole or not labels[0].isdigit():
                fitting[name] = np.array([index.get(label, -1) for label in labels])
        elif positions == set(labels) and (name in named or len(positions) == rows.shape[1]):
            fitting[name] = labels.astype(int) - ("0" not in positions)

    likeliest = rows.argmax(axis=1)
    guesses = [name for name, targets in fitting.items() if (targets == likeliest).all()]  # may be predicted labels
    others = [name for name in fitting if name not in guesses]
    best = next(iter([*named, *others, *guesses]), None)
    if best is None:
        return None
    if best not in named:
        rivals = [name for name in candidates if name in others or len(set(sample.labels(name))) == 2 == rows.shape[1]]
    elif best not in fitting:
        rivals = others
    elif names.normalise(best) in names.SURELY_TRUE:
        rivals = []
    else:  # Beside a usual name, only another one is a rival, or class names where that column looks predicted.
        rivals = [name for name in others if name in named or (best in guesses and sample.numbers(name) is None)]
    rivals = [
        name for name in rivals if name != best and not np.array_equal(fitting.get(name, ()), fitting.get(best, 0))
    ]
    if rivals or (best in guesses and best not in named and not sample.options.values):
        choices = " or ".join(shlex.quote(name) for name in [best, *rivals][:4])
        raise CalibrantError(f"it is not clear which column holds the true label; pass --text-column {choices}")
    return _match_labels(sample, output, best, rows)


def _match_names(output: Roles, labels: set[str], count: int) -> tuple[list[str], dict[str, int]]:
    """Return the names of the `count` classes, and the index of each by every label that could name it.

    A class that has a column is named as that is, less what all those columns share and the `labels` do not have.
    """
    columns = list(output.values)
    classes = list(output.classes or map(str, range(count)))
    if len(columns) > 1:
        shared = len(os.path.commonprefix(columns))  # noqa: RUF071 (these are not paths)
        starts = [0, *(cut.end() for cut in PREFIX_END.finditer(columns[0]) if cut.end() <= shared)]
        shared_end = os.path.commonprefix([name[::-1] for name in columns])[::-1]  # noqa: RUF071 (nor are these)
        suffix = match[0] if (match := re.search(r"[\W_].*", shared_end)) else ""
        spellings = [[name[start:].removesuffix(suffix) for name in columns] for start in reversed(starts)]
        classes = max(spellings, key=lambda spelling: len(labels & set(map(normalise_label, spelling))))
    signs = [BINARY_LABELS.get(normalise_label(name)) for name in classes]
    if signs in ([0, 1], [1, 0]):
        return classes, {label: signs.index(sign) for label, sign in BINARY_LABELS.items()}
    index = {normalise_label(name): at for spelling in (columns, classes) for at, name in enumerate(spelling)}
    return classes, {re.sub(r"[_.]", " ", name): at for name, at in index.items() if name.islower()} | index


def _match_labels(sample: SourceSample, output: Roles, name: str, rows: Array) -> Roles:
    """Return the roles with this column as the true labels, which are the classes' names or else their positions."""
    count = rows.shape[1]
    labels = set(sample.labels(name))
    classes, index = _match_names(output, labels, count)
    roles = replace(output, outcomes=name, classes=tuple(classes), class_index=index)
    is_positional = all(label.isdigit() for label in labels) or (count == 2 and labels <= {"true", "false"})
    if not is_positional or (len(output.values) == 1 and not sample.is_list(output.values[0])):
        return roles
    if not labels & {"0", str(count)}:  # Only the rest of the source can show where they count from.
        labels = sample.all_labels(name)
    flag = sample.options.labels_from
    if flag is None and labels <= index.keys():
        return roles
    if flag is None and not labels & {"0", str(count), "true", "false"}:
        raise CalibrantError(
            f"its labels in {quote(name)} are positions among the classes, and could count from 0 or from 1; "
            "pass --labels-from 0 or --labels-from 1"
        )
    first = flag if flag is not None else int(str(count) in labels and "0" not in labels)
    index = {str(at + first): at for at in range(count)} | ({"false": 0, "true": 1} if count == 2 else {})
    targets = np.array([index.get(label, -1) for label in sample.labels(name)[: len(rows)]])
    is_sorted = classes in (sorted(classes), sorted(classes, key=lambda text: natural_sort_key(text.casefold())))
    if flag is None and len(output.values) > 1 and _fits_another_order(rows, targets, is_sorted=is_sorted):
        raise CalibrantError(
            f"its labels in {quote(name)} fit the classes in another order than their columns have; write the classes' "
            f"names as labels or, if {first} does stand for {quote(classes[0])}, pass --labels-from {first}"
        )
    return replace(roles, class_index=index, first_label=first)


def _fits_another_order(rows: Array, targets: Array, *, is_sorted: bool) -> bool:
    """Return whether the labels suit another order of the columns. If those are sorted, they must clearly do so.

    Encoders number classes in sorted order, so a file's order is a second reading wherever it is another.
    """
    from scipy.optimize import linear_sum_assignment

    rows, targets = rows[targets >= 0], targets[targets >= 0]
    is_at_chance = np.mean(rows.argmax(axis=1) == targets) < 3 / rows.shape[1]
    present, targets = np.unique(targets, return_inverse=True)
    rows = np.nan_to_num(rows[:, present], neginf=-1e3)
    # Among many classes some order fits by chance, so it is fitted to half of the rows and judged on the others.
    has_many = len(present) > _FEW_CLASSES
    fitted, judged = (slice(start, None, 2) if has_many else slice(None) for start in (0, 1))
    totals = np.zeros((len(present), len(present)))
    np.add.at(totals, targets[fitted], rows[fitted])
    _, best = linear_sum_assignment(totals, maximize=True)
    gains = (rows[np.arange(len(rows)), best[targets]] - rows[np.arange(len(rows)), targets])[judged]
    is_doubtful = is_at_chance if has_many else gains.sum() > 1e-9
    return is_clearly_positive(np.sign(gains)) or bool(is_doubtful and not is_sorted)


def is_clearly_positive(signs: Array) -> bool:
    """Return whether a sign test shows more of +1 than of -1, by over 3 standard errors."""
    return bool(signs.sum() > 3 * math.sqrt(np.count_nonzero(signs)))
