"""Reading a table's rows by the roles of its columns: which rows count, and the document of each."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array, hash_labels
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import FILE_COLUMN
from calibrant._core.fields import FILE
from calibrant._core.provenance import Provenance
from calibrant._core.scores import MAX_SAMPLE_WEIGHT
from calibrant._files import names
from calibrant._files.tabular.frames import Frame, TableFile, validate_weight_column
from calibrant._files.tabular.layout import has_header
from calibrant._files.tabular.numbers import NumberParser, is_list
from calibrant._files.tabular.roles import Roles, find_counter, restarting_error

_ROW = "(row)"  # added to a table of lists, to say which row each score came from
_MASK_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_LOG_NAMES = {"e": "natural", "2": "base-2", "10": "base-10"}
_SURPRISAL_UNITS = {"e": "nats", "2": "bits", "10": "base 10"}


def describe_unit(kind: str | None, base: str | None) -> str:
    """Return in words what a column of this kind holds, such as "surprisals in bits"."""
    if kind in ("prob", "count"):
        return "probabilities" if kind == "prob" else "counts"
    if kind == "nll":
        return f"surprisals in {_SURPRISAL_UNITS[base or 'e']}"
    return f"{_LOG_NAMES[base or 'e']} log-probabilities"


class RowReader:
    """A reader of one file's rows, which counts those that it leaves out."""

    def __init__(
        self,
        table: TableFile,
        roles: Roles,
        file_number: int = 0,
        fields: Collection[str] = (),
        metrics: Collection[str] = (),
    ) -> None:
        """Take the file's number within its source, and the columns that are needed as `fields` and as `metrics`."""
        self.left_out = Counter[str]()
        self.file_number = file_number
        self._table = table
        self._roles = roles
        self._prefix = f"{file_number}:" if file_number else ""
        self._metric_columns = {name: names.find_columns(table.head.columns, (), name)[0] for name in metrics}
        self._needed = {*roles.columns, *fields, *self._metric_columns.values()}
        self._parsers = defaultdict[str, NumberParser](
            lambda: NumberParser(table.file.read_options.decimal, table.decimal)
        )
        numbered = next(iter(roles.documents), roles.ids)
        if (
            file_number
            and numbered
            and roles.counter is not None
            and find_counter(table.head, numbered) == roles.counter
        ):
            raise restarting_error(numbered)

    def frames(self, other_columns: Collection[str] = ()) -> Iterator[Frame]:
        """Yield the rows that count, in frames that are not empty. They have the needed columns and these others."""
        return filter(len, map(self.select, self._table.frames({*self._needed, *other_columns})))

    def select(self, frame: Frame) -> Frame:
        """Return a frame with one row for each score, and without those that a mask leaves out."""
        if name := self._roles.find_new_column(frame.columns):
            raise CalibrantError(f"only its later rows have {quote(name)}; give that in every row, or in none")
        if self._roles.is_nested:
            frame = self._flatten_lists(frame)
        for name in self._roles.masks:
            if len(frame):
                is_kept = parse_mask(frame, name) != self._roles.is_mask_inverted
                self.left_out["masked rows"] += int(np.count_nonzero(~is_kept))
                frame = frame.where(is_kept)
        return frame

    def read_documents(self, frame: Frame) -> Array | None:
        """Return each row's document. A list of scores is one by itself, and so is a classifier's row with an id."""
        roles = self._roles
        columns = roles.documents
        if not columns and (roles.is_nested or (roles.classes and roles.ids)):
            columns = (roles.ids or _ROW,)
        file_label = np.full(len(frame), self._prefix[:-1] or "0", object) if FILE in columns else np.empty(0)
        try:
            parts = [frame.labels(name) if name in frame.columns else file_label for name in columns]
        except CalibrantError as error:
            raise CalibrantError(f"{error}, or pass --document-column none") from None
        if len(parts) > 1:
            return np.array([":".join(map(str, labels)) for labels in zip(*parts, strict=True)], object)
        # A text that stands for its document is not to be shown as that document's name in a report.
        if parts and names.normalise(columns[0]) in names.PROSE and parts[0].dtype == object:
            return np.asarray(hash_labels(parts[0]) >> np.uint64(16), np.int64)
        return parts[0] if parts else None

    def read_sample_weights(self, frame: Frame) -> Array | None:
        """Return each row's sample weight, if the table has those."""
        if (name := self._roles.sample_weights) is None:
            return None
        weights = frame.numbers(name, self._parsers[name])
        is_valid = (weights >= 0) & (weights <= MAX_SAMPLE_WEIGHT)
        frame.refuse(name, ~is_valid, f"is no sample weight; give a number from 0 to {MAX_SAMPLE_WEIGHT:g}")
        return weights

    def read_statistics(self, frame: Frame) -> dict[str, Array]:
        """Return the columns that are metrics, by their keys in `Columns.statistics`. True and false are 1 and 0."""
        statistics = {}
        for name, column in self._metric_columns.items():
            is_boolean = str(frame.columns[column][0]).strip().lower() in ("true", "false")
            values = parse_mask(frame, column) * 1.0 if is_boolean else frame.numbers(column, self._parsers[column])
            frame.refuse(column, ~np.isfinite(values), "is not a finite number; fill it in, or remove the row")
            statistics[FILE_COLUMN + name] = values
        return statistics

    def take_provenance(self, unit: str | None, **columns: str | None) -> Provenance:
        """Return how the file is read, with what was left out since the last call. `columns` are more roles."""
        roles = self._roles
        documents = " and ".join(roles.documents) or (roles.ids or _ROW if roles.is_nested else None)
        columns |= {"outcomes": roles.outcomes, "documents": documents, "ids": None if roles.is_nested else roles.ids}
        columns |= {"bytes": roles.nbytes, "mask": " and ".join(roles.masks), "predicted labels": roles.predicted}
        columns |= {"soft labels": " to ".join(dict.fromkeys(roles.soft_labels[:1] + roles.soft_labels[-1:]))}
        left_out = dict(+self.left_out)
        self.left_out.clear()
        named = {role: name for role, name in columns.items() if name}
        return Provenance(self._table.format, named, unit, roles.weights or roles.sample_weights, left_out)

    def note_unused_columns(self) -> tuple[str, ...]:
        """Return a note that lists the columns without a role, if there are any."""
        unused = [name for name in self._table.head.columns if name not in self._needed and has_header(name)]
        return (f"Columns not used: {names.listing(unused)}.",) if unused else ()

    def _flatten_lists(self, frame: Frame) -> Frame:
        """Turn a frame with a list of scores in each row into a frame with one row for each score.

        Other lists are spread out likewise, and single values are repeated. A row's bytes go to its last score.
        """
        roles = self._roles
        (scores,) = roles.values
        if not is_list(frame.columns[scores]):
            raise frame.refusal(scores, 0, "is not a list of scores, as the rows before it are")
        lengths = pc.list_value_length(frame.columns[scores])
        frame.refuse(scores, lengths.is_null().to_numpy(zero_copy_only=False), "is missing; remove the row")
        parent_rows = np.repeat(np.arange(len(frame)), lengths.to_numpy())
        columns = {
            _ROW: pa.array([f"{self._prefix}{frame.start + row}" for row in range(len(frame))]).take(parent_rows)
        }
        for name in self._needed & frame.columns.keys():
            column = frame.columns[name]
            if is_list(column):
                is_uneven = pc.not_equal(pc.list_value_length(column), lengths).fill_null(True)
                why = f"does not have one item for each of {quote(scores)}; mend it, or see --mask-column"
                frame.refuse(name, is_uneven.to_numpy(zero_copy_only=False), why)
                columns[name] = column.flatten()
            elif name == roles.nbytes:
                nbytes = validate_weight_column(frame, name, frame.numbers(name, NumberParser(None, None)), whole=False)
                is_last_of_row = np.diff(parent_rows, append=len(frame)) > 0
                columns[name] = pa.array(np.where(is_last_of_row, nbytes[parent_rows], 0.0))
            else:
                columns[name] = column.take(parent_rows)
        return replace(frame, columns=columns, places=parent_rows)


def parse_mask(frame: Frame, name: str) -> Array:
    """Return a column of ones and zeros, of true and false, or of labels with -100 for padding, as a mask."""
    if is_list(frame.columns[name]):
        raise frame.refusal(name, 0, "is a list, beside one score in each row; pass --mask-column none")
    words = pc.utf8_lower(pc.utf8_trim_whitespace(frame.cast_to_text(name)))
    if names.normalise(name) in names.TRUE_LABEL:
        return np.asarray(pc.invert(pc.is_in(words, pa.array(["-100", "-100.0"], words.type))))
    index = pc.index_in(words, pa.array(_MASK_VALUES, words.type)).fill_null(-1).to_numpy()
    frame.refuse(name, index < 0, "is not 1 or 0, as a mask must be; mend it, or pass --mask-column none")
    return np.asarray(np.array(list(_MASK_VALUES.values()))[index])
