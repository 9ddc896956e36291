"""Reading held-out data, training data and tables that are models: outcomes, with any weights and documents."""

import os
import re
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
from calibrant._files.data import conversations
from calibrant._files.open.paths import DataPath, list_data_files
from calibrant._files.open.streams import InputFile, open_input, take_lines
from calibrant._files.tabular.chooser.data import choose_data_roles
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.count_lists import detect_count_list
from calibrant._files.tabular.fields import FieldReader, find_slice_columns
from calibrant._files.tabular.frames import (
    TableFile,
    is_structured,
    open_table,
    validate_weight_column,
)
from calibrant._files.tabular.layout import UNLABELLED, detect_layout
from calibrant._files.tabular.numbers import NumberParser
from calibrant._files.tabular.roles import DataUse, Roles, to_logprob
from calibrant._files.tabular.rows import RowReader, describe_unit
from calibrant._files.tabular.total_row import TotalRowCheck
from calibrant._models.table import table_of_model
from calibrant._text.layouts import MESSAGE_FIELDS, ROW_FIELDS, RowLayout

BLANK_LINES = "blank lines"  # a key of `Provenance.left_out`
_BATCH_CHARACTERS = 4 << 20
_SPACES = " \t\u00a0"
_DEFAULT_SOURCE = Provenance("lines")
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")


@dataclass(frozen=True, eq=False)
class Data:
    """Rows of data. Each of the arrays has one entry for each row."""

    outcomes: Array  # text or, for a language model, any `Row`
    weights: Array | None = None
    exact: bool = False  # whether the weights are the probabilities of a known target, and not counts of draws
    sample_weights: Array | None = None
    documents: Array | None = None
    ids: Array | None = None  # what names each row, if a model treats rows as documents
    notes: tuple[str, ...] = ()
    source: Provenance = _DEFAULT_SOURCE
    fields: Mapping[str, Array] = field(default_factory=dict)  # what the rows can be sliced by
    slice_request: SliceRequest = NO_SLICES  # the slices that scoring is to keep totals for
    options_used: frozenset[str] = frozenset()  # the fields of `ReadOptions` that would have had an effect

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
        if (
            len(
                {
                    (part.weights is None, part.exact, part.sample_weights is None, part.documents is None)
                    for part in parts
                }
            )
            > 1
        ):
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
            options_used=frozenset().union(*(part.options_used for part in parts)),
            **columns,
        )
        are_draws = joined.weights is not None and joined.documents is None and joined.sample_weights is None
        return joined if not are_draws else joined.merge_repeats()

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

    def __init__(self, path: str, read_options: ReadOptions) -> None:
        batches = read_data([path], read_options, DataUse.TRAINING)
        head = next(batches)
        read_options.refuse_unused(head.options_used)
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
    reader = _FileReader(use, slice_request)
    for (name, folder, _), entries in groupby(inputs, key=lambda entry: (entry.name, entry.folder, entry.pattern)):
        paths = [entry.path for entry in entries]
        if folder is None:
            for index, path in enumerate(paths):
                with open_input(path, read_options) as file:
                    for batch in reader.read(file, paths[index + 1 :], starts_source=index == 0):
                        yield replace(batch, options_used=batch.options_used | file.options_used), name, path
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
    outcomes, ids = np.array(list(texts.values()), object), np.array(list(texts), object)
    return Data(outcomes, ids=ids, source=source, options_used=frozenset({"encoding"}))


class _FileReader:
    """A reader of one file of data after another. The files of one glob share the roles of their columns."""

    def __init__(self, use: DataUse, slice_request: SliceRequest) -> None:
        self._use = use
        self._slice_request = slice_request
        self._roles = Roles()
        self._n_files = 0
        self._count_side: str | None = None  # where the lines of a source without a header have their counts
        self._counters: set[str | None] = set()  # of the files so far, as `Roles.counter` gives them

    def read(self, file: InputFile, later_files: Sequence[str], *, starts_source: bool) -> Iterator[Data]:
        """Return the batches of a file, which is read as a table if it is one, and otherwise as one outcome a line."""
        file_number = self._n_files
        self._n_files += 1
        self._count_side = None if starts_source else self._count_side
        table = self._open_table(file)
        if table is None:
            return _read_lines(file, self._use)
        layout = conversations.find_row_layout(table) if self._use.is_prose else None
        if starts_source or not self._roles.holds_for(table.head.columns):
            sample = SourceSample(table, later_files, self._open_table)
            self._roles = choose_data_roles(sample, self._use, layout.fields if layout else ())
        roles = self._roles
        is_new_counter = roles.counter not in self._counters
        self._counters.add(roles.counter)
        rows = RowReader(
            table,
            replace(roles, counter=None) if is_new_counter else roles,
            file_number,
            find_slice_columns(table.head, self._slice_request),
        )
        fields = FieldReader(table, self._slice_request, roles.outcomes, taken=roles.columns)
        if layout is not None:
            return _read_conversations(rows, roles, layout, fields)
        return _read_outcomes(table, rows, roles, fields, use=self._use)

    def _open_table(self, file: InputFile) -> TableFile | None:
        """Open a file as a table, or return None if each of its lines is one outcome."""
        if file.kind in ("npy", "zip", "safetensors"):
            raise CalibrantError("it is a binary archive; give text, CSV, JSON Lines or Parquet")
        use, format = self._use, file.read_options.format
        if format == "lines" and use is not DataUse.MODEL and file.kind == "text":
            return None
        if is_structured(file):
            return open_table(file, None, scores=False)
        must_be_table = file.suffix in (".csv", ".tsv") or format == "table"
        layout = detect_layout(
            file,
            needs_numbers=not must_be_table,
            row_names=must_be_table or not use.is_prose,
            label_names=(*names.PROSE, *ROW_FIELDS) if use.is_prose else names.PROSE,
        )
        if layout and not layout.skip and (len(layout.columns) == 1 or (use.is_prose and not must_be_table)):
            layout = None  # Lines that are each one number are outcomes, and a language model takes no counts.
        if not use.is_prose:
            layout = detect_count_list(file, layout, use, file.read_options.weight_column or self._count_side)
            if layout and not layout.skip:
                self._count_side = "first" if layout.columns[0] == UNLABELLED else "last"
        if layout is not None:
            return open_table(file, layout, scores=False)
        if must_be_table:
            raise CalibrantError(
                f"it starts with {quote(file.first_nonblank_line())}, and no header names the columns; add one, name "
                "a column with --text-column, or pass --format lines if each line is one outcome"
            )
        header, *rest = (line for line in file.head(5) if line.strip())
        if header.startswith(">") and rest and re.fullmatch(r"[A-Za-z*-]{10,}", rest[0]):
            raise CalibrantError(
                "it is a FASTA file, whose headers are no outcomes; write each sequence whole on one line and without "
                "its header, or pass --format lines to read every line as it is"
            )
        return None


def _read_lines(file: InputFile, use: DataUse) -> Iterator[Data]:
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

    lines = skip_blank_lines()
    for line in lines:
        # Its first line sets the size of a batch, unless the others are far longer. Checkpoints rest on these cuts.
        more_lines = max(_BATCH_CHARACTERS // max(len(line), 32), 16)
        later_lines = take_lines(islice(lines, more_lines), 4 * _BATCH_CHARACTERS)
        outcomes = _treat_spaces(file, np.array([line, *later_lines], object), use)
        source = Provenance(file.described("lines"), left_out={BLANK_LINES: blank_lines} if blank_lines else {})
        blank_lines = 0
        yield Data(outcomes, source=source, options_used=frozenset({"format", "spaces"}))


def _treat_spaces(file: InputFile, outcomes: Array, use: DataUse, *, lists_types: bool = False) -> Array:
    """Return the outcomes with or without the spaces around them, as `--spaces` says.

    Without that flag, spaces that are likely to be a slip in a list of words are refused: those after a word, or before
    every word. A table of weights that `lists_types` may have a word both with them and without.
    """
    choice = file.read_options.spaces
    if choice == "drop":
        return np.array([outcome.strip() for outcome in outcomes], object)
    if (
        choice is None
        and not use.is_prose
        and 2 * sum(len(text.split(None, 1)) < 2 for text in outcomes[:99]) > len(outcomes[:99])
    ):
        spaced = [outcome for outcome in outcomes if outcome != outcome.strip(_SPACES) and outcome.strip()]
        slips = spaced if len(spaced) == len(outcomes) else [word for word in spaced if word[-1] in _SPACES]
        if slips and not (lists_types and set(outcomes).issuperset(map(str.strip, slips))):
            raise CalibrantError(
                f"outcomes such as {quote(slips[0], 30)} have spaces around them; pass --spaces drop, or --spaces keep "
                "if those are part of them"
            )
    return outcomes


def _read_conversations(rows: RowReader, roles: Roles, layout: RowLayout, fields: FieldReader) -> Iterator[Data]:
    """Yield batches of conversations, or of prompts with their replies."""
    named = {"messages": layout.reply}
    if layout.prompt is not None and layout.reply.lower() not in MESSAGE_FIELDS:
        named = {"prompt": " and ".join((layout.prompt, *layout.details)), "completion": layout.reply}
    for frame in rows.frames(fields.list_possible_columns()):
        yield Data(
            outcomes=conversations.parse_conversations(frame, layout),
            sample_weights=rows.read_sample_weights(frame),
            documents=rows.read_documents(frame),
            ids=frame.labels(roles.ids) if roles.ids else None,
            notes=rows.note_unused_columns(),
            source=rows.take_provenance(None, **named),
            fields=fields.read_present(frame),
            options_used=roles.options_used,
        )


def _read_outcomes(
    table: TableFile, rows: RowReader, roles: Roles, fields: FieldReader, *, use: DataUse
) -> Iterator[Data]:
    """Yield batches from a table with one column of outcomes, and any weights as counts or probabilities."""
    name, are_counts = roles.weights, roles.kind in (None, "count")
    # In a count, 1.234 is as likely to have a thousands separator as a decimal mark.
    parser = NumberParser(table.file.read_options.decimal, usual=None if are_counts else table.decimal)
    total_row = TotalRowCheck(table, rows)
    for frame in rows.frames(fields.list_possible_columns()):
        weights = None
        if name:
            frame, weights = total_row.drop_total_row(frame, name, frame.numbers(name, parser))
            if roles.kind in ("logprob", "nll"):
                with np.errstate(all="ignore"):
                    weights = np.exp(to_logprob(weights, roles.kind, roles.base))
            if use.is_held_out and are_counts:
                why = "is not a whole number of draws; for shares of a known target pass --values prob"
                frame.refuse(name, np.isfinite(weights) & (weights % 1 != 0), f"{why}, or else --weight-column none")
            validate_weight_column(frame, name, weights, whole=use.is_held_out and are_counts)
        outcomes = frame.labels(roles.outcomes or "", trim=False)
        outcomes = outcomes if outcomes.dtype == object else outcomes.astype(str).astype(object)
        empty = (f"An empty outcome in {table.file.name} was read as the empty string.",) if "" in outcomes else ()
        yield Data(
            _treat_spaces(table.file, outcomes, use, lists_types=weights is not None),
            weights=weights,
            exact=not are_counts,
            sample_weights=rows.read_sample_weights(frame),
            documents=rows.read_documents(frame),
            ids=frame.labels(roles.ids) if roles.ids else None,
            notes=rows.note_unused_columns() + empty,
            source=rows.take_provenance(describe_unit(roles.kind, roles.base) if name else None),
            fields=fields.read_present(frame),
            options_used=roles.options_used,
        )
