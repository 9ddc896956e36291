"""Choosing the columns of a classifier's output: one for each class, a list in each row, or one number for two."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.tabular.chooser.common import list_choices
from calibrant._files.tabular.chooser.labels import (
    PREFIX_END,
    choose_labels,
    list_label_columns,
    match_names,
    read_probabilities,
)
from calibrant._files.tabular.chooser.meaning import choose_meaning
from calibrant._files.tabular.chooser.sample import SourceSample, normalise_label
from calibrant._files.tabular.chooser.soft_labels import find_soft_labels, match_soft_labels
from calibrant._files.tabular.layout import has_header
from calibrant._files.tabular.numbers import looks_numeric
from calibrant._files.tabular.roles import NATS_PER_UNIT, Roles, to_logprob

_NOT_CLASSES = {*names.TRUE_LABEL, *names.BOOKKEEPING, *names.PREDICTED, "confidence", "score"} - {"true", "y", "n"}


def choose_predictions(sample: SourceSample, score_columns: list[str]) -> Roles | None:
    """Return the roles of a classifier's output and its true labels, or None if the table has a column of scores.

    `score_columns` are those named like scores. Any output or score that does not repeat the first is a second reading.
    """
    options = sample.options
    is_flagged = options.format == "classes" or options.values in ("positive", "confidence", "logits")
    if options.values in ("nll", "count") or (options.format == "table" and score_columns and not is_flagged):
        return None
    if soft_labels := find_soft_labels(sample):
        outputs = list_outputs(sample.without(soft_labels))
        if outputs or options.soft_labels:
            return match_soft_labels(sample, choose_one_output(sample, outputs), soft_labels)
    others = [*_find_lists(sample), *_find_groups(sample)]
    output = others.pop(0) if others else _find_one_column(sample, score_columns)
    roles = output and choose_labels(sample, output)
    rivals = (
        [] if is_flagged or options.column else [*score_columns, *names.find_columns(sample.columns, names.POSITIVE)]
    )
    rivals = [name for name in rivals if not (output and name in output.values)]
    if output is None and is_flagged:
        raise CalibrantError(
            "no columns hold each class's probability or logit; give them one prefix, such as logit_, or for the "
            "probability of class 1 pass --values positive"
        )
    if output and roles is None and not rivals:
        raise CalibrantError(
            f"{names.listing(output.values)} look like a classifier's output, and no column holds the true label; name "
            "it with --text-column, join a table of labels with --targets, or name shares with --soft-labels"
        )
    if roles is None:
        return None

    rows = read_probabilities(sample, roles)
    targets = [roles.class_index.get(label, 0) for label in sample.labels(roles.outcomes)[: len(rows)]]
    known = np.column_stack((rows, rows.max(axis=1), rows[np.arange(len(rows)), targets]))

    def is_known(values: Array) -> bool:
        return bool(((np.abs(known[: len(values)] - values[: len(known), None]) < 0.011).mean(axis=0) > 0.9).any())

    for other in others:
        if not is_known(read_probabilities(sample, other)[:, 0]):
            raise CalibrantError(
                f"the columns from {quote(roles.values[0])} and from {quote(other.values[0])} on could each be the "
                "predictions; give the start of their names with --column"
            )
    for name in rivals:
        values = None if sample.is_list(name) else sample.numbers(name)
        with np.errstate(over="ignore"):
            readings = (
                np.exp(to_logprob(values, names.infer_kind(name), base)) for base in NATS_PER_UNIT if values is not None
            )
            if values is not None and not any(map(is_known, readings)):
                raise CalibrantError(
                    f"{quote(name)} disagrees with the predictions in {names.listing(roles.values)}; pass --format "
                    f"classes to read those, or --column {shlex.quote(name)} to read it"
                )
    return roles


def list_outputs(sample: SourceSample) -> list[Roles]:
    """Return each way to read a classifier's output, where there are no single labels to tell it by."""
    if outputs := [*_find_lists(sample), *_find_groups(sample)]:
        return outputs
    options, columns = sample.options, sample.scalar_columns()
    if options.values == "confidence":
        raise CalibrantError("the confidence in a predicted class cannot be used here; save the probability of class 1")
    fractions = [name for name in columns if could_be_probabilities(sample.numbers(name))]
    logits = names.find_columns(columns, names.LOGITS)
    candidates = (names.find_columns(columns, (), options.column) if options.column else []) or (
        (logits if options.values == "logits" else [])
        or names.find_columns(fractions, (*names.POSITIVE, *names.NEGATIVE))[:1]
        or names.find_columns(fractions, (*names.PROB, *names.CONFIDENCE))
        or logits
        or (fractions if options.values or len(columns) <= 2 else [])
    )
    return [
        Roles(
            values=(name,),
            kind="logits" if options.values == "logits" or name in logits else "positive",
            classes=("1", "0") if names.normalise(name) in names.NEGATIVE else ("0", "1"),
        )
        for name in candidates
    ]


def choose_unlabelled_output(sample: SourceSample, classes: Sequence[str]) -> Roles:
    """Return the roles of a classifier's output alone. `classes` are those that it is likely to have, if any."""
    outputs = []
    columns = [name for name in sample.columns if name in classes and sample.numbers(name) is not None]
    if len(columns) == len(classes) > 1 and not sample.options.column:
        kind = infer_output_kind(
            "", np.column_stack([np.asarray(sample.numbers(name)) for name in columns]), sample.options.values
        )
        outputs = [Roles(values=tuple(columns), kind=kind)] if kind else []
    outputs = outputs or list_outputs(sample.without(find_soft_labels(sample))) or list_outputs(sample)
    output = choose_one_output(sample, outputs)
    found, _ = match_names(output, set(map(normalise_label, classes)), read_probabilities(sample, output).shape[1])
    return replace(output, classes=tuple(found))


def choose_one_output(sample: SourceSample, outputs: list[Roles]) -> Roles:
    """Return the only reading of a classifier's output, and refuse none or several."""
    if not outputs:
        raise CalibrantError(
            f"none of {names.listing(sample.columns)} looks like a classifier's output; give the start of their names "
            "with --column, with --values logits for logits or --values positive for the probability of class 1"
        )
    if len(outputs) > 1:
        choices = names.listing(output.values[0] for output in outputs)
        raise CalibrantError(
            f"the predictions could start at any of {choices}; give the start of their names with --column"
        )
    return outputs[0]


def _measure_misfit(rows: Array) -> float:
    """Return how far most rows are from adding up to 1, or inf if that is more than rounding to 2 decimals explains."""
    rows = rows[~np.isnan(rows).any(axis=1)]
    with np.errstate(all="ignore"):
        misfit = float(np.median(np.abs(rows.sum(axis=1, dtype=np.float64) - 1))) if len(rows) else np.inf
    return misfit if misfit < min(0.006 * rows.shape[1], 0.25) and rows.min() >= 0 else np.inf


def infer_output_kind(name: str, rows: Array, flag: str | None) -> str | None:
    """Return "logits" or "prob" if the rows under this name or prefix cover every class, as normalised logs do."""
    if flag != "logits" and _measure_misfit(rows) < np.inf and ("logit" not in names.normalise(name) or len(rows) > 3):
        return "prob"
    with np.errstate(over="ignore"):
        is_normalised = _measure_misfit(np.exp(rows.astype(np.float64))) < np.inf
    return "logits" if flag == "logits" or "logit" in names.normalise(name) or is_normalised else None


def read_list_rows(sample: SourceSample, name: str) -> Array | None:
    """Return a column's first lists as a matrix, or None unless they all have one length and hold numbers."""
    lengths, values = list(map(len, sample.lists(name))), sample.numbers(name)
    is_matrix = values is not None and len(set(lengths)) == 1 and lengths[0] > 1
    return values[: sum(lengths)].reshape(len(lengths), -1) if values is not None and is_matrix else None


def are_ranked(rows: Array | None) -> bool:
    """Return whether so many different rows of three or more fall from start to end that they list the likeliest."""
    is_telling = rows is not None and len(np.unique(rows, axis=0)) * (rows.shape[1] - 2) >= 10
    return rows is not None and is_telling and bool((rows[:, 1:] <= rows[:, :-1]).all())


def _find_lists(sample: SourceSample) -> Iterator[Roles]:
    """Yield each column whose cells list all the classes' probabilities or logits."""
    lists = [name for name in sample.columns if sample.is_list(name)]
    flag = sample.options.column
    for name in names.find_columns(lists, [names.normalise(flag)] if flag else [*names.MODEL_OUTPUT, "scores"]):
        rows = read_list_rows(sample, name)
        if rows is not None and (kind := infer_output_kind(name, rows, sample.options.values)):
            items = names.find_column(lists, (*names.LISTED_ITEMS, "labels", "classes"))
            in_one_order = not items or len(set(map(str, sample.lists(items)))) == 1
            is_listed = (
                items and sample.numbers(items) is not None and sample.lists(items)[0] != [*range(rows.shape[1])]
            )
            if is_listed or not in_one_order or (are_ranked(rows) and not sample.options.values):
                raise CalibrantError(
                    f"its {quote(name)} are those of the items listed for each row, likeliest first; give every class "
                    "its own column, or its own place in the list"
                )
            yield Roles(values=(name,), kind=kind)


def _find_groups(sample: SourceSample) -> Iterator[Roles]:
    """Yield each group of columns that hold one class each. Of those that overlap, the best sum counts."""
    options = sample.options
    columns = [name for name in sample.scalar_columns([options.text_column]) if has_header(name)]
    numbers = {name: values for name in columns if (values := sample.numbers(name)) is not None}
    if len(numbers) < 2 or options.column in sample.columns or options.values in ("positive", "confidence"):
        return
    label_columns = [
        name for name in sample.scalar_columns() if name not in numbers or names.normalise(name) in names.TRUE_LABEL
    ]
    labels = {label for name in label_columns for label in sample.labels(name)}
    mentioned = {name for name in numbers if normalise_label(name) in labels}
    plausible = [name for name in numbers if name in mentioned or names.normalise(name) not in _NOT_CLASSES]

    groups: dict[str, list[str]] = {}  # by their prefix or, in brackets, by what else they share
    for name in plausible:
        for prefix in {options.column} if options.column else {name[: cut.end()] for cut in PREFIX_END.finditer(name)}:
            if name.startswith(prefix):
                groups.setdefault(prefix, []).append(name)
    if not options.column:
        groups["(numbers)"] = list(filter(looks_numeric, plausible))
        if options.values != "logits" or len(mentioned) == len(plausible):
            fractions = [name for name in plausible if name in mentioned or could_be_probabilities(numbers[name])]
            groups["(fractions)"] = fractions
            groups["(not scores)"] = [
                name for name in fractions if name in mentioned or names.normalise(name) not in names.SCORES
            ]
            groups["(named as labels)"] = [name for name in fractions if name in mentioned]

    ranked = []
    for prefix, group in groups.items():
        numbered = [name for name in group if looks_numeric(name[len(prefix) :])]
        is_logits = "logit" in names.normalise(prefix)
        group = numbered if is_logits and len(numbered) > 1 else group  # `logit_max` is no class.
        if len(group) > 1:
            rows = np.column_stack([numbers[name] for name in group])
            kind = infer_output_kind(prefix, rows, options.values)
            if kind and (options.column or is_logits or not np.isin(rows, (0, 1)).all()):
                ranked.append((round(_measure_misfit(rows), 9), -len(group), kind, group))
            # One that is named as the labels' probabilities is one-hot, or is refused for its sums when it is read.
            elif re.search("^p$|prob", names.normalise(prefix)) and labels & {
                normalise_label(n[len(prefix) :]) for n in group
            }:
                ranked.append((np.inf, 0, "prob", group))
    taken: set[str] = set()
    for _, size, kind, group in sorted(ranked):
        if taken.isdisjoint(group) and (size or not taken):
            taken.update(group)
            yield Roles(values=tuple(group), kind=kind)


def could_be_probabilities(values: Array | None) -> bool:
    """Return whether most values lie in [0, 1], and not all are 0, 1/2 or 1, as labels and hard predictions are."""
    if values is None:
        return False
    return bool(np.mean(np.abs(values - 0.5) <= 0.5) > 0.5 and not np.isin(values, (0, 0.5, 1)).all())


def _find_one_column(sample: SourceSample, score_columns: list[str]) -> Roles | None:
    """Return the one column of a binary classifier's output, or None if any such column is the true class's score."""
    options = sample.options
    columns = sample.scalar_columns([options.text_column])
    if options.column:
        candidates = [name for name in names.find_columns(sample.columns, (), options.column) if name in columns]
    elif options.values == "logits":
        candidates = names.find_columns(columns, (*names.LOGITS, "predictions", "unlabelled"))
    else:
        fractions = [name for name in columns if could_be_probabilities(sample.numbers(name))]
        named = names.find_columns(columns, names.PROB if options.values else [*map(names.normalise, score_columns)])
        candidates = (
            names.find_columns(columns, names.POSITIVE)
            or named
            or names.find_columns(fractions, (*names.CONFIDENCE, *names.NEGATIVE))
            or (fractions if options.values else names.find_columns(columns, names.LOGITS))
        )
    if options.values in ("positive", "confidence") and len(candidates) != 1:
        raise CalibrantError(
            f"it is not clear which is the probability; pass --column {list_choices(candidates or columns)}"
        )
    if options.values in ("prob", "logprob") or len(candidates) != 1 or sample.numbers(name := candidates[0]) is None:
        return None
    if options.values == "logits" or (names.normalise(name) in names.LOGITS and not options.values):
        return Roles(values=(name,), kind="logits")
    if names.normalise(name) in names.NEGATIVE and list_label_columns(sample, [name]):
        return Roles(values=(name,), kind="positive", classes=("1", "0"))
    return None if names.infer_kind(name) == "nll" and not options.values else choose_meaning(sample, name)
