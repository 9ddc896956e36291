"""Finding a classifier's predictions in a table: the true label, and the columns that hold the model's output."""

import os
import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ReadOptions
from calibrant._files import names
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.numbers import NumberParser, is_list, looks_numeric

NEGATIVE_LABELS = ("0", "-1", "false", "no", "neg", "negative", "f", "n")
POSITIVE_LABELS = ("1", "true", "yes", "pos", "positive", "t", "y")
_BINARY_LABELS = {*NEGATIVE_LABELS, *POSITIVE_LABELS}
# The places in a column's name where a prefix may end and a class's name start: prob_cat, p0, probCat, prob_-1.
_PREFIX_END = re.compile(r"[\W_]+?(?=-\d+$)|[\W_]+|(?<=\D)(?=\d+$)|(?<=[a-z])(?=[A-Z])")
_PROBED_ROWS = 200


@dataclass(frozen=True)
class PredictionColumns:
    """The columns of a table that hold a classifier's output, and the one that holds the true label.

    A single column of output holds a list in each row, unless it is the positive class's probability.
    """

    label_column: str
    columns: list[str]
    kind: str  # prob, logits or positive

    def read(self, frame: Frame, parser: NumberParser) -> Array:
        """Return the frame's probabilities or logits, shaped (rows, classes)."""
        if len(self.columns) > 1:
            return np.column_stack([frame.numbers(name, parser) for name in self.columns])
        (name,) = self.columns
        if self.kind == "positive":
            values = frame.numbers(name, parser)
            frame.refuse(name, ~((values >= 0) & (values <= 1)), "is not a probability; apply the sigmoid to a logit")
            return np.column_stack((1 - values, values))
        if not is_list(frame.columns[name]):
            raise frame.refusal(name, 0, "is not a list of numbers, as the rows before it are")
        lengths = pc.list_value_length(frame.columns[name]).fill_null(0).to_numpy()
        frame.refuse(name, (lengths != lengths[0]) | (lengths < 2), "does not have one number for each class")
        parent_rows = np.repeat(np.arange(len(frame)), lengths[0])
        flat = Frame({name: frame.columns[name].flatten()}, frame.start, places=parent_rows)
        return flat.numbers(name, parser).reshape(len(frame), -1)

    def class_names(self, count: int, labels: set[str]) -> list[str]:
        """Return the names of the `count` classes, which are numbers unless each class has a column.

        A class is then named as its column is, less the prefix and suffix that all the columns share. As much of
        the prefix is kept as is needed to match the true `labels`.
        """
        if len(self.columns) == 1:
            return list(map(str, range(count)))
        shared_length = len(_common_prefix(self.columns))
        # These are the places in the shared prefix at which a class's name could start.
        starts = [0, *(cut.end() for cut in _PREFIX_END.finditer(self.columns[0]) if cut.end() <= shared_length)]
        shared_end = _common_prefix([name[::-1] for name in self.columns])[::-1]
        suffix_match = re.search(r"[\W_].*", shared_end)
        suffix = suffix_match[0] if suffix_match else ""
        candidates = [[name[start:].removesuffix(suffix) for name in self.columns] for start in reversed(starts)]
        return next((classes for classes in candidates if labels <= set(map(normalise_label, classes))), candidates[0])


def _common_prefix(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths, so characters are to be compared)


def normalise_label(label: object) -> str:
    """Return a label in lower case, and a whole number without decimals, so that `1.0` matches `1`."""
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", str(label).strip().casefold())


def probe_labels(frame: Frame, name: str) -> set[str]:
    """Return the distinct normalised labels in a column's first rows. A nested column has none."""
    column = frame.columns[name]
    if column.type.num_fields:
        return set()
    return set(map(normalise_label, column[: 10 * _PROBED_ROWS].to_pylist()))


def expand_single_row(table: TableFile) -> TableFile:
    """Return a table that is one row of lists, as `json.dump` makes of a dict of columns, with a row for each item.

    Any other table is returned as it is.
    """
    columns = table.head.columns
    label_column = names.find_column(columns, names.TRUE_LABEL)
    is_one_row = len(table.head) <= 1 and table.head.last
    if not is_one_row or label_column is None or not is_list(columns[label_column]):
        return table
    lists = {name: column.flatten() for name, column in columns.items() if is_list(column)}
    length = len(lists[label_column])
    if not length:
        return table
    full_columns = {name: column for name, column in lists.items() if len(column) == length}
    return table._replace(head=replace(table.head, columns=full_columns))


def find_predictions(table: TableFile) -> PredictionColumns | None:
    """Return the columns of a classifier's predictions, or None unless the table has both those and a true label."""
    options = table.file.read_options
    label_column = _find_label_column(table)
    if label_column is None:
        if options.values == "positive" or options.format == "classes":
            raise CalibrantError("no column is named like the true label (y_true, target, label); pass --text-column")
        return None
    if options.values == "positive":
        return _find_positive_column(table, label_column)
    if options.values in ("nll", "count"):
        return None

    if list_column := _find_list_column(table.head.first_rows(_PROBED_ROWS), label_column, options):
        return list_column
    candidates = [] if options.column in table.head.columns else _find_column_groups(table, label_column)
    candidates = [candidate for candidate in candidates if candidate.kind == "prob"] or candidates
    if len(candidates) > 1:
        first_columns = names.listing(candidate.columns[0] for candidate in candidates)
        raise CalibrantError(
            f"the sets of columns that start at {first_columns} could each be the predictions; "
            "give the start of their names with --column"
        )
    if candidates:
        return candidates[0]

    if options.values == "logits":
        raise CalibrantError("it is not clear which columns are the logits; give them one prefix, such as logit_")
    if not options.values and names.find_columns(
        [options.column] if options.column else table.head.columns, names.POSITIVE
    ):
        return _find_positive_column(table, label_column)
    return None


def _find_label_column(table: TableFile) -> str | None:
    """Return the column that is likeliest to hold the true label.

    A column of fractions is passed over, as it is the probability of a class with a name such as `gold`.
    """
    options = table.file.read_options
    for name in names.find_columns(table.head.columns, names.TRUE_LABEL, options.text_column):
        values = _probe_numbers(table, name)
        has_fractions = values is not None and (np.abs(np.modf(values)[0]) > 0).any()
        if not has_fractions and not table.head.columns[name].type.num_fields:
            return name
    if options.values == "positive":
        return find_binary_column(table.head, options, excluded=options.column)
    return None


def find_binary_column(frame: Frame, options: ReadOptions, *, excluded: str | None) -> str | None:
    """Return the column of true labels if it is binary, or else any column that holds both a yes and a no, or None."""
    candidates = [name for name in frame.columns if name != excluded and not name.startswith("(")]
    label_column = names.find_column(candidates, (*names.TRUE_LABEL, "outcome"), options.text_column)
    if label_column is not None:
        labels = probe_labels(frame, label_column)
        if len(labels) == 2 or (len(labels) == 1 and labels <= _BINARY_LABELS):
            return label_column
    for name in candidates:
        labels = probe_labels(frame, name)
        if len(labels) == 2 and labels <= _BINARY_LABELS and names.normalise(name) not in names.NOT_CLASSES:
            return name
    return None


def _find_positive_column(table: TableFile, label_column: str) -> PredictionColumns:
    """Return the column of a binary classifier's probability of class 1, going by names or else by values."""
    chosen = table.file.read_options.column
    others = [name for name in table.head.columns if name != label_column and not name.startswith("(")]
    candidates = names.find_columns(others, (*names.POSITIVE, *names.PROB), chosen)
    if not candidates:
        plausible = [name for name in others if _could_be_probabilities(_probe_numbers(table, name))]
        candidates = names.find_columns(plausible, names.PREDICTED) or plausible
    if len(candidates) != 1:
        raise CalibrantError(f"which of {names.listing(others)} is the positive class's probability? Pass --column")
    (name,) = candidates
    if not chosen and re.search(r"(?i)(\D0|neg|negative|false)$", name):
        raise CalibrantError(f"{quote(name)} is named for class 0; give that of class 1, or name it with --column")
    return PredictionColumns(label_column, [name], "positive")


def _find_list_column(head: Frame, label_column: str, options: ReadOptions) -> PredictionColumns | None:
    """Return the likeliest column whose every cell is a list of all the classes' probabilities or logits."""
    usual_names = (
        [names.normalise(options.column)] if options.column else [*names.MODEL_OUTPUT, *names.SCORES, "scores"]
    )
    for name in names.find_columns(head.columns, usual_names):
        if not is_list(head.columns[name]):
            continue
        try:
            rows = PredictionColumns(label_column, [name], "prob").read(head, NumberParser(options.decimal, "."))
        except CalibrantError:
            if names.normalise(name) == "logits":
                raise
            continue
        if kind := _infer_kind(name, rows, options):
            return PredictionColumns(label_column, [name], kind)
    return None


def _find_column_groups(table: TableFile, label_column: str) -> list[PredictionColumns]:
    """Return each group of columns that could hold one column for each class.

    Columns that share a prefix are tried first, then those that could be probabilities, and then those that are named
    as the classes are.
    """
    options = table.file.read_options
    labels = probe_labels(table.head, label_column)
    numbers = _probe_numeric_columns(table, label_column, labels)
    named_as_classes = [name for name in numbers if normalise_label(name) in labels]
    if options.column:
        by_prefix = {options.column: [name for name in numbers if name.startswith(options.column)]}
        fallbacks = []
    elif options.values == "logits":  # Nothing but their names shows which columns are logits.
        by_prefix = _group_by_prefix(list(numbers))
        fallbacks = [named_as_classes] if len(named_as_classes) == len(numbers) else []
    else:
        by_prefix = _group_by_prefix(list(numbers))
        fallbacks = [[name for name in numbers if _could_be_probabilities(numbers[name])], named_as_classes]

    for groups in (by_prefix, *({"": group} for group in fallbacks)):
        candidates = []
        for prefix, group in groups.items():
            if len(group) < 2:
                continue
            rows = np.column_stack([numbers[name] for name in group])
            kind = _infer_kind(prefix, rows, options)
            if kind and (options.column or not _is_zero_or_one(rows)):
                candidates.append(PredictionColumns(label_column, group, kind))
        if candidates:
            return _drop_subsets(candidates)

    # Failing all those, a group named as probabilities is taken. Its rows are one-hot, or will be refused when read.
    for prefix, group in by_prefix.items():
        if len(group) > 1 and re.search("^p$|prob", names.normalise(prefix)):
            return [PredictionColumns(label_column, group, "prob")]
    return []


def _group_by_prefix(columns: list[str]) -> dict[str, list[str]]:
    """Return the columns that start with each prefix. Those that are named by a number have the empty prefix."""
    groups = {"": [name for name in columns if looks_numeric(name)]}
    for name in columns:
        for prefix in {name[: cut.end()] for cut in _PREFIX_END.finditer(name)}:
            groups.setdefault(prefix, []).append(name)
    return groups


def _drop_subsets(candidates: list[PredictionColumns]) -> list[PredictionColumns]:
    """Return the candidates without repeats, and without any whose columns are only some of another's."""
    largest = {
        tuple(candidate.columns): candidate
        for candidate in candidates
        if not any(set(candidate.columns) < set(other.columns) for other in candidates)
    }
    return list(largest.values())


def _probe_numeric_columns(table: TableFile, label_column: str, labels: set[str]) -> dict[str, Array]:
    """Return the first values of each numeric column that could be a class's, and so is no index, id or the like."""
    numbers = {}
    for name in table.head.columns:
        if name == label_column or name.startswith(("(", "__index", "Unnamed: ")):
            continue
        if names.normalise(name) in names.NOT_CLASSES and normalise_label(name) not in labels:
            continue
        if (values := _probe_numbers(table, name)) is not None:
            numbers[name] = values
    return numbers


def _probe_numbers(table: TableFile, name: str) -> Array | None:
    """Return a column's first values if most are numbers. The others are NaN here, and are refused when read."""
    frame = Frame({name: table.head.columns[name][:_PROBED_ROWS]})
    is_number = np.array([looks_numeric(str(cell)) for cell in frame.columns[name].to_pylist()])
    if not is_number.mean() > 0.5:
        return None
    values = np.full(len(frame), np.nan)
    try:
        parser = NumberParser(table.file.read_options.decimal, table.decimal)
        values[is_number] = frame.where(is_number).numbers(name, parser)
    except CalibrantError:
        return None
    return values


def _infer_kind(name: str, rows: Array, options: ReadOptions) -> str | None:
    """Return "logits" or "prob" if the rows under this name or prefix are an output for every class, or else None.

    Log-probabilities count as logits.
    """
    with np.errstate(over="ignore"):
        if options.values == "logits" or "logit" in names.normalise(name) or _are_distributions(np.exp(rows)):
            return "logits"
    return "prob" if _are_distributions(rows) else None


def _are_distributions(rows: Array) -> bool:
    """Return whether no entry is negative and most rows add up to 1, allowing for rounding to 2 decimals."""
    rows = rows[~np.isnan(rows).any(axis=1)]
    with np.errstate(all="ignore"):
        # Rounding moves each entry by up to 0.005.
        adds_up = np.abs(rows.sum(axis=1) - 1) < min(0.006 * rows.shape[1], 0.25)
    return bool(len(rows) and rows.min() >= 0 and adds_up.mean() > 0.5)


def _could_be_probabilities(values: Array | None) -> bool:
    """Return whether most values lie in [0, 1], and not all are 0 or 1."""
    if values is None or _is_zero_or_one(values):
        return False
    return bool(np.mean((values >= 0) & (values <= 1)) > 0.5)


def _is_zero_or_one(values: Array) -> bool:
    """Return whether all values are 0 or 1, as in a hard prediction or a one-hot feature."""
    return bool(np.isin(values, (0, 1)).all())
