"""Reading held-out data, training data and tables that are models: outcomes, with any weights and documents."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from calibrant._base.arrays import Array, factorise
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import PathLike, ReadOptions
from calibrant._core.fields import FILE, NO_SLICES, SliceFields, SliceRequest, fill_missing_fields
from calibrant._core.provenance import Provenance, merge_provenance
from calibrant._files import names
from calibrant._files.data import conversations, counts
from calibrant._files.data.columns import DataColumns, DataUse, choose_columns
from calibrant._files.open.paths import DataPath, list_data_files
from calibrant._files.open.streams import InputFile, open_input
from calibrant._files.scores.tables import NATS_PER_UNIT, describe_unit
from calibrant._files.tabular.fields import FieldReader, find_slice_columns
from calibrant._files.tabular.frames import (
    Frame,
    TableFile,
    TotalRowCheck,
    is_structured,
    open_table,
    validate_weight_column,
)
from calibrant._files.tabular.layout import Layout, detect_layout, has_header
from calibrant._files.tabular.numbers import NumberParser
from calibrant._models.table import table_of_model
from calibrant._text.rows import MESSAGE_FIELDS

BLANK_LINES = "blank lines"  # a key of `Provenance.left_out`
_BATCH_CHARACTERS = 4 << 20
_DEFAULT_SOURCE = Provenance("lines")
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")


@dataclass(frozen=True, eq=False)
class Data:
    """Rows of data. Each of the arrays has one entry for each row."""

    outcomes: Array  # text or, for a language model, any `Row`
    weights: Array | None = None
    exact: bool = False  # whether the weights are the probabilities of a known target, and not counts of draws
    documents: Array | None = None
    ids: Array | None = None  # what names each row, if a model treats rows as documents
    notes: tuple[str, ...] = ()
    source: Provenance = _DEFAULT_SOURCE
    fields: Mapping[str, Array] = field(default_factory=dict)  # what the rows can be sliced by
    slice_request: SliceRequest = NO_SLICES  # the slices that scoring is to keep totals for

    def __len__(self) -> int:
        return len(self.outcomes)

    def __getitem__(self, rows: Array | slice) -> Self:
        columns = {name: column[rows] for name, column in self._arrays().items()}
        fields = {name: column[rows] for name, column in self.fields.items()}
        return replace(self, fields=fields, **columns)

    def _arrays(self) -> dict[str, Any]:
        return {name: column for name, column in vars(self).items() if isinstance(column, np.ndarray)}

    @property
    def labels(self) -> Array:
        """Each row's document or, if there are no documents, its id, so that each row is a document of its own."""
        labels = self.ids if self.documents is None else self.documents
        assert labels is not None
        return labels

    @property
    def counts(self) -> Array | None:
        return None if self.exact else self.weights

    @property
    def probs(self) -> Array | None:
        return self.weights if self.exact else None

    @property
    def slice_fields(self) -> SliceFields:
        return SliceFields(self.fields, self.slice_request)

    def sizes(self) -> Array:
        """Return the number of characters in each outcome, plus one for its end."""
        return np.fromiter(map(len, self.outcomes), np.int64, len(self)) + 1

    def outcomes_for(self, model: object) -> Array:
        """Return the outcomes as a model names them. Files hold them as text, where a table may list numbers."""
        table = table_of_model(model)
        return self.outcomes if table is None else table.from_text(self.outcomes)

    @classmethod
    def concat(cls, batches: Iterable[Self]) -> Self:
        """Join batches in memory. Where there are weights and no documents, repeated outcomes are merged."""
        parts = list(batches)
        if len({(part.weights is None, part.exact, part.documents is None) for part in parts}) > 1:
            raise CalibrantError("the files of the data have different columns; give them all the same ones")
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in cls._arrays(parts[0])
        }
        field_names = dict.fromkeys(name for part in parts for name in part.fields)
        fields_by_part = [fill_missing_fields(part.fields, field_names, len(part)) for part in parts]
        joined = replace(
            parts[0],
            notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
            source=reduce(merge_provenance, (part.source for part in parts), None) or _DEFAULT_SOURCE,
            fields={name: np.concatenate([fields[name] for fields in fields_by_part]) for name in field_names},
            **columns,
        )
        return joined if joined.weights is None or joined.documents is not None else joined.merge_repeats()

    def merge_repeats(self) -> Self:
        """Return one row for each outcome in each requested slice, with the sum of its weights.

        A field that differs between rows that are merged is dropped.
        """
        _, codes = factorise(self.outcomes)
        for name in self.slice_request.fields:
            if name in self.fields:
                values, field_codes = factorise(self.fields[name])
                _, codes = np.unique(codes * len(values) + field_codes, return_inverse=True)
        _, first_indices = np.unique(codes, return_index=True)
        rows = self[first_indices]
        fields = {name: column for name, column in rows.fields.items() if (column[codes] == self.fields[name]).all()}
        return replace(rows, weights=np.bincount(codes, self.weights), ids=None, fields=fields)


class TrainingData:
    """Training data. Outcomes without weights are read only as they are used.

    So `source` and `notes`, which say how the data was read, are complete only once `outcomes` has been used up.
    """

    def __init__(self, batches: Iterator[Data]) -> None:
        head = next(batches)
        self.outcomes: Array | Iterator[str]
        if head.weights is None:
            self.outcomes = chain(head.outcomes, self._stream_rest(head[:0], batches))
        else:
            head = Data.concat(chain([head], batches))
            self.outcomes = head.outcomes
        self.weights = head.weights
        self.source = head.source
        self.notes = head.notes

    def _stream_rest(self, metadata: Data, batches: Iterator[Data]) -> Iterator[str]:
        """Yield the outcomes of the later batches. `metadata` has no rows, and gathers their sources and notes."""
        for batch in batches:
            metadata = Data.concat([metadata, batch[:0]])
            self.source = metadata.source
            self.notes = metadata.notes
            yield from batch.outcomes


def read_data(
    patterns: Sequence[PathLike], read_options: ReadOptions, use: DataUse, wanted: SliceRequest = NO_SLICES
) -> Iterator[Data]:
    """Yield batches from these files, globs or folders, in order. Rows without ids are numbered from 0."""
    if read_options.column is not None:
        raise CalibrantError(
            "--column names a column of scores, which data and table models do not have; "
            "name their counts or probabilities with --weight-column, and their outcomes with --text-column"
        )
    rows_before = 0
    for batch, name, paths in _read_inputs(list_data_files(patterns), read_options, use=use, slice_request=wanted):
        if not len(batch):
            continue
        ids = np.arange(rows_before, rows_before + len(batch)) if batch.ids is None else batch.ids
        rows_before += len(batch)
        fields = dict(batch.fields)
        if wanted.keep_categories or FILE in wanted.fields:
            fields.setdefault(FILE, np.broadcast_to(np.array(name or paths, object), len(batch)))
        yield replace(batch, ids=ids, source=replace(batch.source, name=name), fields=fields, slice_request=wanted)


def _read_inputs(
    inputs: list[DataPath], read_options: ReadOptions, *, use: DataUse, slice_request: SliceRequest
) -> Iterator[tuple[Data, str | None, str | list[str]]]:
    """Yield (batch, name, paths). The name is that in `NAME=FILE`, if there is one.

    `paths` is the batch's file or, for a folder of documents, the folder that holds each row's file.
    """
    has_several_folders = len({entry.folder for entry in inputs} - {None}) > 1
    for (name, folder), entries in groupby(inputs, key=lambda entry: (entry.name, entry.folder)):
        paths = [entry.path for entry in entries]
        if folder is None:
            for path in paths:
                with open_input(path, read_options) as file:
                    for batch in _read_file(file, use, slice_request):
                        yield batch, name, path
        else:
            root = "" if has_several_folders else folder  # Ids must differ from folder to folder.
            for batch in _read_folder(paths, read_options, folder=folder, root=root):
                yield batch, name, [Path(root, document).parent.as_posix() for document in batch.labels]


def _read_folder(paths: list[str], read_options: ReadOptions, *, folder: str, root: str) -> Iterator[Data]:
    """Yield batches in which each file of a folder is one row, whose id is its path from `root`."""
    texts: dict[str, str] = {}
    characters = 0
    empty_files = 0
    for path in paths:
        text = _read_document(path, read_options, folder)
        if not text.strip():
            empty_files += 1
            continue
        if characters > _BATCH_CHARACTERS:
            yield _batch_documents(texts, empty_files)
            texts = {}
            characters = 0
            empty_files = 0
        texts[Path(os.path.relpath(path, root or ".")).as_posix()] = text
        characters += len(text)
    if not texts:
        raise CalibrantError(f"the files in {folder} are all empty; check that whatever wrote them has finished")
    yield _batch_documents(texts, empty_files)


def _read_document(path: str, read_options: ReadOptions, folder: str) -> str:
    """Return the text of one of a folder's files, and refuse a file that is not plain text."""
    with open_input(path, read_options) as file:
        if file.kind != "text" or file.sheet or file.suffix in _TABLE_SUFFIXES:
            raise CalibrantError(
                "it is not plain text, and each file of a folder is read as one document; name the files that "
                f"you want with a quoted pattern, such as '{os.path.join(folder, '*' + file.suffix)}'"
            )
        return file.read_text()


def _batch_documents(texts: dict[str, str], empty_files: int) -> Data:
    source = Provenance("folder of text files", left_out={"empty files": empty_files} if empty_files else {})
    return Data(np.array(list(texts.values()), object), ids=np.array(list(texts), object), source=source)


def _read_file(file: InputFile, use: DataUse, slice_request: SliceRequest) -> Iterator[Data]:
    """Yield the batches of a file, which is read as a table if it is one, and otherwise as one outcome a line."""
    if file.kind in ("npy", "zip", "safetensors"):
        raise CalibrantError("it is a binary archive; give text, CSV, JSON Lines or Parquet")
    if file.read_options.format == "lines":
        return _read_lines(file, use, notes=())
    layout = None
    if not is_structured(file):
        layout = _detect_data_layout(file, use)
        if layout is None:
            return _read_lines(file, use, notes=() if use.is_held_out else counts.note_possible_counts(file))

    table = open_table(file, layout, scores=False)
    notes = layout.notes if layout else ()
    parts = conversations.find_conversation_columns(table) if use.is_prose else {}
    if parts and not conversations.prefers_plain_text(table, parts):
        return _read_conversations(table, parts, slice_request=slice_request, notes=notes)
    return _read_outcomes(table, use, parts=parts, slice_request=slice_request, notes=notes)


def _detect_data_layout(file: InputFile, use: DataUse) -> Layout | None:
    """Return the layout of a text file, or None if each of its lines is one outcome."""
    must_be_table = file.suffix in (".csv", ".tsv") or file.read_options.format == "table"
    layout = detect_layout(
        file,
        needs_numbers=not must_be_table,
        row_names=must_be_table or not use.is_held_out,
        label_names=(*names.PROSE, *MESSAGE_FIELDS) if use.is_prose else names.PROSE,
    )
    if layout and not layout.skip and len(layout.columns) == 1:
        layout = None  # Lines that are each one number are outcomes.
    if not use.is_held_out:
        layout = counts.detect_count_list(file, layout)
    elif layout:
        layout = counts.choose_count_side(file, layout, may_be_uniq=False)
    if layout is None and must_be_table:
        raise CalibrantError(
            f"it starts with {quote(file.first_nonblank_line())}, and no header names the columns "
            "(such as word and count); name them with --text-column and --weight-column, or pass --format lines "
            "if each line is one outcome"
        )
    return layout


def _read_lines(file: InputFile, use: DataUse, *, notes: tuple[str, ...]) -> Iterator[Data]:
    """Yield batches in which each line is one outcome."""
    file.first_nonblank_line()  # This refuses an empty file.
    blank_lines = 0

    def skip_blank_lines() -> Iterator[str]:
        nonlocal blank_lines
        for line in file.lines():
            if line.strip() or use is DataUse.VERBATIM:
                yield line
            else:
                blank_lines += 1

    stray_spaces: tuple[str, ...] = ()
    lines = skip_blank_lines()
    for line in lines:
        # The length of its first line sets the size of a batch.
        more_lines = max(_BATCH_CHARACTERS // max(len(line), 32), 16)
        outcomes = [line, *islice(lines, more_lines)]
        if not stray_spaces and use is not DataUse.VERBATIM:
            stray_spaces = _note_stray_spaces(file, outcomes)
        source = Provenance(file.described("lines"), left_out={BLANK_LINES: blank_lines} if blank_lines else {})
        blank_lines = 0
        yield Data(np.array(outcomes, object), notes=notes + stray_spaces, source=source)


def _note_stray_spaces(file: InputFile, outcomes: Iterable[str]) -> tuple[str, ...]:
    """Return a note on the first outcome that may be a slip: an empty one, or a word with spaces around it."""
    for outcome in outcomes:
        if not outcome:
            return (f"An empty outcome in {file.name} was read as the empty string.",)
        if outcome != outcome.strip() and len(outcome.split(None, 1)) < 2:
            return (f"Spaces around an outcome, as in {quote(outcome, 30)} in {file.name}, are part of it.",)
    return ()


def _read_labels(frame: Frame, name: str | None) -> Array | None:
    return frame.labels(name) if name else None


def _read_conversations(
    table: TableFile, parts: dict[str, str], *, slice_request: SliceRequest, notes: tuple[str, ...]
) -> Iterator[Data]:
    """Yield batches of conversations, or of prompts with completions. `parts` gives the column of each part."""
    options = table.file.read_options
    if options.weight_column not in (None, "none"):
        raise CalibrantError("conversations and completions cannot be weighted; leave out --weight-column")
    others = [name for name in table.head.columns if name not in parts.values()]
    document_column = names.find_column(others, names.DOCUMENT, options.document_column)
    id_column = names.find_column(others, names.ID)
    used = (document_column, id_column, *find_slice_columns(table.head, slice_request))
    if unused := [name for name in others if name not in used and has_header(name)]:
        notes += (f"Columns not used: {names.listing(unused)}. The model did not see them.",)

    roles: dict[str, str | None]
    if message_columns := [name for part, name in parts.items() if part in MESSAGE_FIELDS]:
        roles = {"messages": message_columns[0]}
    else:
        roles = {"prompt": parts["prompt"], "completion": parts["completion"]}
    roles |= {"documents": document_column, "ids": id_column}
    source = Provenance(table.format, {role: name for role, name in roles.items() if name})
    field_reader = FieldReader(table, slice_request, outcome=None, taken=(*parts.values(), document_column, id_column))
    for frame in table.frames():
        yield Data(
            documents=_read_labels(frame, document_column),
            ids=_read_labels(frame, id_column),
            outcomes=conversations.parse_conversations(frame, parts),
            notes=notes,
            source=source,
            fields=field_reader.read_present(frame),
        )


def _read_outcomes(
    table: TableFile, use: DataUse, *, parts: dict[str, str], slice_request: SliceRequest, notes: tuple[str, ...]
) -> Iterator[Data]:
    """Yield batches from a table with one column of outcomes. `parts` are any columns of conversations beside it."""
    columns = choose_columns(table, use, find_slice_columns(table.head, slice_request))
    taken = (columns.weights, columns.documents, columns.ids, *parts.values())
    field_reader = FieldReader(table, slice_request, outcome=columns.outcomes, taken=taken)
    if use.is_prose:
        notes += conversations.note_unused_prompts(table, parts, columns.outcomes)
    notes += columns.notes

    total_row = TotalRowCheck(table.file)
    stray_spaces: tuple[str, ...] = ()
    for frame, row_weights, kind in _read_weights(table, columns, use=use, total_row=total_row):
        outcomes = frame.labels(columns.outcomes, trim=False)
        if outcomes.dtype != object:
            outcomes = outcomes.astype(str).astype(object)
        if not stray_spaces and use is not DataUse.VERBATIM:
            stray_spaces = _note_stray_spaces(table.file, outcomes)
        source = Provenance(
            table.format,
            columns=columns.roles(),
            unit=describe_unit(kind, columns.log_base) if columns.weights else None,
            weights=columns.weights,
            left_out=total_row.left_out,
        )
        yield Data(
            outcomes,
            weights=row_weights,
            exact=kind != "count",
            documents=_read_labels(frame, columns.documents),
            ids=_read_labels(frame, columns.ids),
            notes=notes + stray_spaces,
            source=source,
            fields=field_reader.read_present(frame),
        )


def _read_weights(
    table: TableFile, columns: DataColumns, *, use: DataUse, total_row: TotalRowCheck
) -> Iterator[tuple[Frame, Array | None, str]]:
    """Yield (frame, weights or None, kind). The kind is how the file gives weights: count, prob, logprob or nll.

    Logarithms become probabilities. Weights of an unknown kind are counts, unless they are fractions that add up to 1.
    """
    name = columns.weights
    kind = columns.weight_kind or "count"
    if not name:
        yield from ((frame, None, kind) for frame in table.frames())
        return
    # In a count, 1.234 is as likely to have a thousands separator as a decimal mark.
    parser = NumberParser(table.file.read_options.decimal, usual=None if kind == "count" else table.decimal)
    total = 0.0
    for frame in table.frames():
        frame, values = total_row.drop_total_row(frame, name, frame.numbers(name, parser))
        with np.errstate(all="ignore"):
            if kind in ("logprob", "nll"):
                values = np.exp((values if kind == "logprob" else -values) * NATS_PER_UNIT[columns.log_base or "e"])
            total += values.sum()
        sums_to_one = abs(total - 1) < 1e-3
        is_only_frame = frame.last and not frame.start
        if columns.weight_kind is None and is_only_frame and sums_to_one and (values % 1).any():
            kind = "prob"

        are_draws = use.is_held_out and kind == "count"
        if are_draws:
            why = (
                "is not a whole number of draws; for shares of a known target pass --values prob, "
                "or for no weights --weight-column none"
            )
            frame.refuse(name, np.isfinite(values) & (np.floor(values) != values), why)
        validate_weight_column(frame, name, values, whole=are_draws)
        if columns.must_sum_to_one and frame.last and not sums_to_one:
            raise CalibrantError(
                f"its column {quote(name)} could give each row's share of the target, or be only a remark on "
                f"the row; pass --weight-column none to count each row once, or --weight-column {name}"
            )
        yield frame, values, kind
