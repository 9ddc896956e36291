"""Choosing the column of a classifier's true labels, and matching those to its classes."""

import math
import os
import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.class_groups import BINARY_LABELS
from calibrant._files import names
from calibrant._files.open.paths import natural_sort_key
from calibrant._files.tabular.chooser.common import list_choices
from calibrant._files.tabular.chooser.sample import SourceSample, normalise_label
from calibrant._files.tabular.layout import has_header
from calibrant._files.tabular.roles import Roles

# The places in a column's name where a prefix may end and a class's name start: prob_cat, p0, probCat, prob_<=50K.
PREFIX_END = re.compile(r"[\W_]|(?<=[^\d-])(?=\d+$)|(?<=[a-z])(?=[A-Z])")
_FEW_CLASSES = _FEW_ROWS = 20
_FITTING_SHARE = 0.6  # of a column's labels. It could be the truth with some draws or slips, which are then refused.


def list_label_columns(sample: SourceSample, excluded: Collection[str | None]) -> list[str]:
    """Return the columns that could hold the true labels, with those that have a usual name first."""
    if flag := sample.options.text_column:
        return names.find_columns(sample.scalar_columns(excluded), (), flag)
    never = {*names.BOOKKEEPING, *names.PREDICTED}
    free = sorted(
        name for name in sample.scalar_columns(excluded) if has_header(name) and names.normalise(name) not in never
    )
    return list(dict.fromkeys([*names.find_columns(free, names.TRUE_LABEL), *free]))


def has_two_labels(sample: SourceSample, name: str) -> bool:
    """Return whether a column has two labels, but for blanks and draws, or is a no or a yes in the rows seen so far."""
    labels = set(sample.labels(name)) - {"", "0.5"}
    return len(labels) == 2 or (len(labels) == 1 and labels <= BINARY_LABELS.keys() and not sample.is_whole)


def choose_labels(sample: SourceSample, output: Roles) -> Roles | None:
    """Return the roles of a classifier's output with its true labels, or None if no column could hold those."""
    rows = read_probabilities(sample, output)
    candidates = list_label_columns(sample, output.values)
    fitting = {}  # each row's class, or -1, by the columns whose labels could be the classes
    for name in candidates:
        labels = sample.labels(name)[: len(rows)]
        _, index = match_names(output, set(labels), rows.shape[1])
        if (
            set(labels) in ({str(at + first) for at in range(rows.shape[1])} for first in (0, 1))
            and not set(labels) <= index.keys()
        ):
            index = {label: at for at, label in enumerate(sorted(set(labels), key=int))}
        targets = np.array([index.get(label, -1) for label in labels])
        is_constant_feature = len(set(labels)) == 1 and sample.is_whole and labels[0].isdecimal()
        is_binary = rows.shape[1] == 2 and has_two_labels(sample, name)
        if is_binary or ((targets >= 0).sum() > _FITTING_SHARE * (labels != "").sum() and not is_constant_feature):
            fitting[name] = targets

    usual = (sample.options.text_column and candidates[0]) or names.find_column(candidates, names.TRUE_LABEL)
    # Labels that are always the likeliest class may be the predicted ones.
    guesses = [name for name, targets in fitting.items() if (targets == rows.argmax(axis=1)).all()]
    others = [name for name in fitting if name not in guesses]
    best = usual or next(iter([*others, *guesses]), None)
    if best is None:
        return None
    rivals = [name for name in others if name != best and not np.array_equal(fitting[name], fitting.get(best, ()))]
    if usual and names.normalise(usual) in names.SURELY_TRUE:
        rivals = []
    elif usual and not (usual in guesses and len(rows) >= _FEW_ROWS) and (fitting.get(usual, np.zeros(1)) >= 0).any():
        rivals = names.find_columns(rivals, names.TRUE_LABEL)
    if rivals or (best in guesses and not usual and not sample.options.values):
        choices = list_choices([*rivals[:3], best])
        raise CalibrantError(f"it is not clear which column holds the true label; pass --text-column {choices}")
    return _match_labels(sample, output, best)


def read_probabilities(sample: SourceSample, output: Roles) -> Array:
    """Return the probabilities that a classifier's output gives in the sample's rows, shaped (rows, classes)."""
    rows = np.column_stack([np.asarray(sample.numbers(name), float) for name in output.values])
    if sample.is_list(output.values[0]):
        lengths = list(map(len, sample.lists(output.values[0])))
        rows = np.resize(rows, (len(lengths), lengths[0]))
    elif rows.shape[1] == 1:
        rows = np.column_stack((np.zeros_like(rows) if output.kind == "logits" else 1 - rows, rows))
        if output.predicted:
            rows = np.where((sample.labels(output.predicted) == output.classes[1])[:, None], rows, rows[:, ::-1])
    with np.errstate(all="ignore"):
        return np.exp(rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)) if output.kind == "logits" else rows


def match_names(output: Roles, labels: set[str], count: int) -> tuple[list[str], dict[str, int]]:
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


def _match_labels(sample: SourceSample, output: Roles, name: str) -> Roles:
    """Return the roles with this column as the true labels, which are the classes' names or else their positions."""
    count = read_probabilities(sample, output).shape[1]
    labels = set(sample.labels(name)) - {"-100"}
    classes, index = match_names(output, labels, count)
    roles = replace(output, outcomes=name, classes=tuple(classes), class_index=index)
    if len(output.values) == 1 and not sample.is_list(output.values[0]):
        return roles if labels & index.keys() else _name_two_classes(sample.spread(roles.columns), roles, name)
    if not (all(label.isdecimal() for label in labels) or (count == 2 and labels <= {"true", "false"})):
        return roles
    if not labels & {"0", str(count)}:  # Only the rest of the source can show where they count from.
        labels = sample.all_labels(name) - {"-100"}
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
    roles = replace(roles, class_index=index, first_label=first)
    if flag is None and len(output.values) > 1 and _fits_another_order(sample.spread(roles.columns), roles):
        raise CalibrantError(
            f"its labels in {quote(name)} fit the classes in another order than their columns have; write the classes' "
            f"names as labels or, only if {first} does stand for {quote(classes[0])}, pass --labels-from {first}"
        )
    return roles


def _name_two_classes(sample: SourceSample, roles: Roles, name: str) -> Roles:
    """Return the roles with class 1 as the one of two labels, such as ham and spam, that clearly gets more."""
    labels, positive = sample.labels(name), read_probabilities(sample, roles)[:, 1]
    classes = sorted(set(labels), key=lambda label: positive[labels == label].mean())
    ranks = positive.argsort().argsort() / len(positive) - 0.5
    n_positive = np.count_nonzero(labels == classes[-1])
    # This is a rank-sum test. Labels that fail it are refused by their value when they are read.
    if len(classes) != 2 or ranks[labels == classes[1]].sum() ** 2 < 0.75 * n_positive * (1 - n_positive / len(labels)):
        return roles
    return replace(roles, classes=tuple(classes), class_index={classes[0]: 0, classes[1]: 1})


def _fits_another_order(sample: SourceSample, roles: Roles) -> bool:
    """Return whether the labels suit another order of the columns. If those are sorted, they must clearly do so.

    Encoders number classes in sorted order, so a file's order is a second reading wherever it is another.
    """
    from scipy.optimize import linear_sum_assignment

    targets = np.array([roles.class_index.get(label, -1) for label in sample.labels(roles.outcomes)])
    rows, targets = read_probabilities(sample, roles)[targets >= 0], targets[targets >= 0]
    classes = list(roles.classes)
    is_sorted = classes in (sorted(classes), sorted(classes, key=lambda text: natural_sort_key(text.casefold())))
    is_at_chance = np.mean(rows.argmax(axis=1) == targets) < 3 / rows.shape[1]
    present, targets = np.unique(targets, return_inverse=True)
    rows = np.nan_to_num(rows[:, present])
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
