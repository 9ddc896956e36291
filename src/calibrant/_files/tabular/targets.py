"""The table of true labels that `--targets` names, and joining it to predictions by id."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ReadOptions
from calibrant._files import names
from calibrant._files.open.streams import open_input
from calibrant._files.tabular.chooser.common import list_choices
from calibrant._files.tabular.frames import Frame, JoinedColumns, TableFile, is_structured, open_table
from calibrant._files.tabular.layout import detect_layout, has_header
from calibrant._files.tabular.numbers import parse_lists

TARGET_ROW = "(row of the targets)"  # a column that the join adds
_IDS = ("customid", "id", *(name for name in names.ID if name != "id"))
_LABELS = (*names.TRUE_LABEL, "answer", "expected", "solution")


def read_ids(frame: Frame, name: str) -> pa.Array:
    """Return a column of ids as text, so that 7 and 7.0 are the same id however each file stores it."""
    ids = pc.utf8_trim_whitespace(frame.cast_to_text(name).fill_null(""))
    frame.refuse(name, np.asarray(pc.equal(ids, "")), "is blank; give each row an id")
    return pc.replace_substring_regex(ids, r"^(\d+)\.0$", r"\1")


@dataclass(frozen=True, eq=False)
class Targets:
    """The whole table, in memory."""

    table: TableFile  # with all its rows in `head`
    _ids: dict[str, pa.Array] = field(default_factory=dict)  # by column, once they are known to be unique

    @property
    def name(self) -> str:
        return self.table.file.name

    @property
    def columns(self) -> list[str]:
        return list(self.table.head.columns)

    def choose_ids(self, others: Collection[str]) -> tuple[str, str]:
        """Return the column of ids among `others`, which are the predictions' columns, and that of this table."""
        ours = {names.normalise(name): name for name in self.columns}
        shared = [name for name in others if names.normalise(name) in ours and has_header(name)]
        named = names.find_columns(shared, _IDS)[:1] or [name for name in shared if re.search("(?i)id$", name)]
        if len(named) == 1:
            return named[0], ours[names.normalise(named[0])]
        theirs, own = (names.find_column(columns, _IDS) for columns in (others, self.columns))
        if theirs and own:
            return theirs, own
        unique = [name for name in named or shared if self._is_unique(ours[names.normalise(name)])]
        if len(unique) != 1:
            raise CalibrantError(f"it is not clear which column joins it to {self.name}; name that one id in both")
        return unique[0], ours[names.normalise(unique[0])]

    def _is_unique(self, name: str) -> bool:
        return len(self.table.head.cast_to_text(name).unique()) == len(self.table.head)

    def choose_labels(self, ids: str, flag: str | None, shared: Collection[str] = ()) -> str:
        """Return the column of true labels. `shared` are those that the predictions have too."""
        free = [name for name in self.columns if name != ids and has_header(name)]
        try:
            candidates = names.find_columns(free, _LABELS, flag) or list(shared) or free
        except CalibrantError as error:
            raise CalibrantError(f"in {self.name}, {error}") from None
        if len(candidates) != 1 and not names.find_column(candidates[:1], names.SURELY_TRUE):
            raise CalibrantError(
                f"it is not clear which column of {self.name} holds the true label; "
                f"pass --text-column {list_choices(candidates)}"
            )
        return candidates[0]

    def list_ids(self, name: str) -> pa.Array:
        """Return a column of ids, and refuse one that is repeated."""
        if name not in self._ids:
            try:
                ids = read_ids(self.table.head, name)
            except CalibrantError as error:
                raise CalibrantError(f"in {self.name}, {error}") from None
            is_repeat = pc.index_in(ids, ids).to_numpy() != np.arange(len(ids))
            if is_repeat.any():
                raise CalibrantError(
                    f"the id {quote(ids[int(is_repeat.argmax())].as_py())} comes twice in {self.name}; keep one"
                )
            self._ids[name] = ids
        return self._ids[name]

    def find_rows(self, ids: pa.Array, name: str) -> Array:
        """Return the row that has each of the ids in the column `name`, and refuse an id that none has."""
        rows = pc.index_in(ids, self.list_ids(name)).fill_null(-1).to_numpy()
        if (rows < 0).any():
            missing = quote(ids[int(rows.argmin())].as_py())
            raise CalibrantError(
                f"its id {missing} is not in {self.name}; add its label there, or remove the prediction"
            )
        return np.asarray(rows)

    def join(self, table: TableFile) -> TableFile:
        """Return a table of predictions with this table's columns. Those of labels are named after this file."""
        options = table.file.read_options
        their_ids, ids = self.choose_ids(table.head.columns)
        shared = [name for name in self.columns if name != ids and name in table.head.columns and has_header(name)]
        prefix = f"{os.path.basename(self.name)}: "
        renamed = {name: name for name in self.columns if name != ids and name not in table.head.columns}
        labels, shares = None, options.soft_labels
        is_named = options.text_column or names.find_column(self.columns, _LABELS)
        if not shares and not is_named and len(shared) > 1:  # a column for each class, as in a competition's solution
            renamed |= {name: prefix + name for name in shared}
            shares = prefix
        elif not shares:
            label = self.choose_labels(ids, options.text_column, shared)
            labels = renamed[label] = prefix + label

        def add_columns(frame: Frame) -> Frame:
            rows = self.find_rows(read_ids(frame, their_ids), ids)
            added = {new: self.table.head.columns[name].take(rows) for name, new in renamed.items()}
            return replace(frame, columns=frame.columns | added | {TARGET_ROW: pa.array(rows)})

        joined = JoinedColumns(their_ids, (*renamed.values(), TARGET_ROW), labels, shares)
        return table._replace(head=add_columns(table.head), rest=map(add_columns, table.rest), joined=joined)


def load_targets(options: ReadOptions) -> Targets | None:
    """Return the table that `--targets` names, or None without that flag or if it names an array."""
    return _load(os.path.expanduser(options.targets), options.encoding, options.decimal) if options.targets else None


@lru_cache(1)  # Each file of each source is opened several times, and the table may be a pipe.
def _load(path: str, encoding: str | None, decimal: Literal[".", ","] | None) -> Targets | None:
    with open_input(path, ReadOptions(encoding=encoding, decimal=decimal)) as file:
        if file.kind == "npy":
            return None
        if file.kind in ("zip", "safetensors"):
            raise CalibrantError("--targets takes a table of ids and labels, or an .npy file of integers")
        layout = None
        if not is_structured(file):
            layout = detect_layout(file, needs_numbers=False, label_names=(*_LABELS, *_IDS))
            if layout is None or len(layout.columns) < 2:
                raise CalibrantError("--targets takes a table with a header, such as id,label; add one")
        table = open_table(file, layout, scores=False)
        frames = list(table.frames())
        columns = {name: _concatenate(frames, name) for name in frames[-1].columns}
        return Targets(table._replace(head=Frame(columns, last=True), rest=iter(())))


def _concatenate(frames: list[Frame], name: str) -> pa.Array:
    """Return one column of all the frames. In JSON they may differ in its type, and it is then taken as text."""
    parts = [frame.columns.get(name, pa.nulls(len(frame))) for frame in frames]
    if len({part.type for part in parts}) > 1:
        parts = [Frame({name: part}).cast_to_text(name) for part in parts]
    return parse_lists(pa.concat_arrays(parts))


def forget_targets() -> None:
    """Drop the table from memory, so that the next run reads its file again."""
    _load.cache_clear()


class Checklist:
    """Which of the targets have had a prediction, over all the files of one source."""

    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self._counts = np.zeros(len(targets.table.head), np.int64)
        self._ids: str | None = None

    def tick(self, rows: Array, ids: str) -> None:
        """Record predictions for these rows of the table, and refuse a second one. `ids` is its column of ids."""
        self._ids = ids
        np.add.at(self._counts, rows, 1)
        if (repeated := rows[self._counts[rows] > 1]).size:
            raise CalibrantError(f"its id {self._quote_id(repeated[0])} has two predictions; keep one")

    def require_all(self, source: str) -> None:
        """Refuse a source that lacks a prediction for one of the targets."""
        if self._ids is not None and (missing := np.flatnonzero(self._counts == 0)).size:
            more = f", nor for {len(missing) - 1:,} more" if len(missing) > 1 else ""
            raise CalibrantError(
                f"{source} has no prediction for the id {self._quote_id(missing[0])} of {self.targets.name}{more}; "
                "add those, or remove their labels"
            )

    def _quote_id(self, row: int) -> str:
        return quote(self.targets.list_ids(self._ids or "")[int(row)].as_py())
