"""Finding a classifier's predictions in a table: the true label, and the columns that hold the model's output."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ReadOptions
from calibrant._files import names
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.numbers import Numbers, is_list, looks_numeric

NO = ("0", "-1", "false", "no", "neg", "negative", "f", "n")
YES = ("1", "true", "yes", "pos", "positive", "t", "y")
# Where a class's name may start in a column's.
_BOUNDARY = re.compile(r"[\W_]+?(?=-\d+$)|[\W_]+|(?<=\D)(?=\d+$)|(?<=[a-z])(?=[A-Z])")
_PROBED_ROWS = 200


@dataclass(frozen=True)
class Predictions:
    """Where a table has them. One column holds a list in each row, unless it is the positive class's."""

    truth: str
    columns: list[str]
    kind: str  # prob, logits or positive

    def rows(self, frame: Frame, reader: Numbers) -> Array:
        name = self.columns[0]
        if self.kind == "positive":
            values = frame.numbers(name, reader)
            frame.refuse(name, ~((values >= 0) & (values <= 1)), "is not a probability; apply the sigmoid to a logit")
            return np.column_stack((1 - values, values))
        if len(self.columns) > 1:
            return np.column_stack([frame.numbers(name, reader) for name in self.columns])
        if not is_list(frame.columns[name]):
            raise frame.refusal(name, 0, "is not a list of numbers, as the rows before it are")
        lengths = pc.list_value_length(frame.columns[name]).fill_null(0).to_numpy()
        frame.refuse(name, (lengths != lengths[0]) | (lengths < 2), "does not have one number for each class")
        owners = np.repeat(np.arange(len(frame)), lengths[0])
        flat = Frame({name: frame.columns[name].flatten()}, frame.start, places=owners)
        return flat.numbers(name, reader).reshape(len(frame), -1)

    def classes(self, count: int, labels: set[str]) -> list[str]:
        """Their names: the columns', without what all of those start and end with, unless the `labels` have it too."""
        if len(self.columns) == 1:
            return list(map(str, range(count)))
        shared = len(_shared_start(self.columns))
        starts = [0, *(cut.end() for cut in _BOUNDARY.finditer(self.columns[0]) if cut.end() <= shared)]
        end = re.search(r"[\W_].*", _shared_start([name[::-1] for name in self.columns])[::-1])
        choices = [
            [name[start:].removesuffix(end[0] if end else "") for name in self.columns] for start in starts[::-1]
        ]
        return next((own for own in choices if labels <= set(map(canonical, own))), choices[0])


def _shared_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (it is letters that are to be compared)


def canonical(label: object) -> str:
    """A label without case, or the decimals of a whole number."""
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", str(label).strip().casefold())


def labels_in(frame: Frame, name: str) -> set[str]:
    column = frame.columns[name]
    return set() if column.type.num_fields else set(map(canonical, column[: 10 * _PROBED_ROWS].to_pylist()))


def binary_column(frame: Frame, read_options: ReadOptions, but: str | None = None) -> str | None:
    """A label of two values at most or, failing that, a column of yes and no."""
    others = [name for name in frame.columns if name != but and not name.startswith("(")]
    for name in names.find(others, (*names.TRUTH, "outcome"), read_options.text_column)[:1]:
        if 0 < len(labels := labels_in(frame, name)) <= 2 and (len(labels) == 2 or labels <= {*NO, *YES}):
            return name
    for name in others:
        labels = labels_in(frame, name)
        if len(labels) == 2 and labels <= {*NO, *YES} and names.plain(name) not in names.BESIDE_CLASSES:
            return name
    return None


def _adds_up(rows: Array) -> bool:
    rows = rows[~np.isnan(rows).any(axis=1)]
    with np.errstate(all="ignore"):
        near = np.abs(rows.sum(axis=1) - 1) < min(0.006 * rows.shape[1], 0.25)
    return bool(len(rows) and rows.min() >= 0 and near.mean() > 0.5)


def _kind(name: str, rows: Array, read_options: ReadOptions) -> str | None:
    """What a set of columns with this name or prefix holds, if it is a model's whole output."""
    with np.errstate(over="ignore"):
        if read_options.values == "logits" or "logit" in names.plain(name) or _adds_up(np.exp(rows)):
            return "logits"
    return "prob" if _adds_up(rows) else None


def _in_lists(head: Frame, truth: str, read_options: ReadOptions) -> list[Predictions]:
    usual = [names.plain(read_options.column)] if read_options.column else [*names.WHOLE, *names.SCORES, "scores"]
    for name in (name for name in names.find(head.columns, usual) if is_list(head.columns[name])):
        try:
            rows = Predictions(truth, [name], "prob").rows(head, Numbers(read_options.decimal, "."))
        except CalibrantError:
            if names.plain(name) == "logits":
                raise
            continue
        if kind := _kind(name, rows, read_options):
            return [Predictions(truth, [name], kind)]
    return []


def _numbers(table: TableFile, name: str) -> Array | None:
    """A column's first values, if most are numbers. The others are NaN here, and are refused when they are read."""
    frame = Frame({name: table.head.columns[name][:_PROBED_ROWS]})
    good = np.array([looks_numeric(str(cell)) for cell in frame.columns[name].to_pylist()])
    if good.mean() > 0.5:
        with suppress(CalibrantError):
            values = np.full(len(frame), np.nan)
            values[good] = frame.where(good).numbers(name, Numbers(table.file.read_options.decimal, table.decimal))
            return values
    return None


def _are_shares(values: Array | None) -> bool:
    return values is not None and bool(np.mean((values >= 0) & (values <= 1)) > 0.5)


def _are_marks(values: Array | None) -> bool:
    """Zeros and ones, as in a hard prediction or a one-hot feature."""
    return values is not None and bool(np.isin(values, (0, 1)).all())


def _in_columns(table: TableFile, truth: str) -> list[Predictions]:
    """Sets of columns that share a prefix or, failing that, that are named as the classes are or could be shares."""
    read_options, labels = table.file.read_options, labels_in(table.head, truth)
    numbers = {
        name: values
        for name in table.head.columns
        if name != truth and not name.startswith(("(", "__index", "Unnamed: "))
        if canonical(name) in labels or names.plain(name) not in names.BESIDE_CLASSES
        if (values := _numbers(table, name)) is not None
    }
    groups: dict[str, list[str]] = {"": [name for name in numbers if looks_numeric(name)]}
    for name in numbers:
        for prefix in {name[: cut.end()] for cut in _BOUNDARY.finditer(name)}:
            groups.setdefault(prefix, []).append(name)
    if read_options.values == "logits":  # nothing shows which columns are logits but their names
        others = [list(numbers)] if all(canonical(name) in labels for name in numbers) else []
    else:
        others = [[name for name in numbers if _are_shares(numbers[name]) and not _are_marks(numbers[name])]]
        others.append([name for name in numbers if canonical(name) in labels])
    if read_options.column:
        groups, others = {read_options.column: [name for name in numbers if name.startswith(read_options.column)]}, []
    for candidates in (groups.items(), *([("", group)] for group in others)):
        found = []
        for prefix, group in (item for item in candidates if len(item[1]) > 1):
            rows = np.column_stack([numbers[name] for name in group])
            if (kind := _kind(prefix, rows, read_options)) and (read_options.column or not _are_marks(rows)):
                found.append(Predictions(truth, group, kind))
        if found := [one for one in found if not any(set(one.columns) < set(other.columns) for other in found)]:
            return list({tuple(one.columns): one for one in found}.values())
    named = [group for prefix, group in groups.items() if re.search("^p$|prob", names.plain(prefix)) and group[1:]]
    return [Predictions(truth, group, "prob") for group in named[:1]]  # its rows are all marks, or are at fault


def _positive(table: TableFile, truth: str) -> Predictions:
    others = [name for name in table.head.columns if name != truth and not name.startswith("(")]
    found = names.find(others, (*names.POSITIVE, *names.PROB), table.file.read_options.column)
    if not found:
        shares = [name for name in others if _are_shares(values := _numbers(table, name)) and not _are_marks(values)]
        found = names.find(shares, names.PREDICTED) or shares
    if len(found) != 1:
        raise CalibrantError(f"which of {names.listing(others)} is the positive class's probability? Pass --column")
    if not table.file.read_options.column and re.search(r"(?i)(\D0|neg|negative|false)$", found[0]):
        raise CalibrantError(f"{quote(found[0])} is named for class 0; give that of class 1, or name it with --column")
    return Predictions(truth, found, "positive")


def as_rows(table: TableFile) -> TableFile:
    """A single row of lists, as `json.dump` makes of a dict of columns, as a row for each item."""
    columns, truth = table.head.columns, names.first(table.head.columns, names.TRUTH)
    if len(table.head) > 1 or not table.head.last or truth is None or not is_list(columns[truth]):
        return table
    lists = {name: column.flatten() for name, column in columns.items() if is_list(column)}
    flat = {name: column for name, column in lists.items() if len(column) == len(lists[truth])}
    return table._replace(head=replace(table.head, columns=flat)) if len(flat[truth]) else table


def _truth(table: TableFile) -> str | None:
    """The likeliest column, unless it is one of fractions, and so a class that has such a name."""
    read_options = table.file.read_options
    for name in names.find(table.head.columns, names.TRUTH, read_options.text_column):
        values = _numbers(table, name)
        fractions = values is not None and (np.abs(np.modf(values)[0]) > 0).any()
        if not fractions and not table.head.columns[name].type.num_fields:
            return name
    return binary_column(table.head, read_options, read_options.column) if read_options.values == "positive" else None


def find(table: TableFile) -> Predictions | None:
    """The table's predictions, if it has a true label beside a model's whole output."""
    read_options, head, truth = table.file.read_options, table.head, _truth(table)
    if truth is None:
        if read_options.values == "positive" or read_options.format == "classes":
            raise CalibrantError("no column is named like the true label (y_true, target, label); pass --text-column")
        return None
    if read_options.values == "positive":
        return _positive(table, truth)
    if read_options.values in ("nll", "count"):
        return None
    found = _in_lists(head.first_rows(_PROBED_ROWS), truth, read_options)
    if not found and read_options.column not in head.columns:
        found = _in_columns(table, truth)
    found = [one for one in found if one.kind == "prob"] or found
    if len(found) > 1:
        raise CalibrantError(
            f"the sets of columns that start at {names.listing(one.columns[0] for one in found)} could each be the "
            "predictions; give the start of their names with --column"
        )
    if not found and read_options.values == "logits":
        raise CalibrantError("it is not clear which columns are the logits; give them one prefix, such as logit_")
    if (
        not found
        and not read_options.values
        and names.find([read_options.column] if read_options.column else head.columns, names.POSITIVE)
    ):
        return _positive(table, truth)
    return found[0] if found else None
