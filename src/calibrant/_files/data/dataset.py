"""All the held-out data of a run."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from calibrant._base.arrays import encode_utf8, find_runs
from calibrant._base.options import PathLike, ReadOptions
from calibrant._core.fields import (
    CLASS,
    FILE,
    MAX_VALUES,
    NO_SLICES,
    POSITION,
    SliceRequest,
    check_slice_count,
    fill_missing_fields,
    is_plain_category,
    unknown_field_error,
)
from calibrant._core.provenance import Provenance, merge_provenance
from calibrant._files.data.reading import BLANK_LINES, Data, read_data
from calibrant._files.open.paths import list_data_files
from calibrant._files.tabular.roles import DataUse
from calibrant._text.rows import Row, count_repeated_context

_MAX_BYTES_IN_MEMORY = 64 << 20  # Larger files are read again on each pass.
_USUAL_MARGINS = (70, 72, 75, 76, 78, 79, 80)
_HEADING = re.compile(r"\s*(=+ .* =+|#{1,6} .*)\s*")


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """The held-out data that models are scored on, which can be gone through any number of times."""

    batches: Callable[[], Iterable[Data]]
    slice_request: SliceRequest
    fields: Sequence[str]  # those that every shard has
    characters: int  # in all the outcomes, with one for the end of each
    kinds: Sequence[Row]  # for a language model, an example of each type of `Row` in the data
    settings: Mapping[str, object] = field(default_factory=dict)  # the name and the checksum of its files
    source: Provenance | None = None
    fields_checksum: str = ""
    cut_into_lines: bool = False  # whether its rows look like the lines of one running text
    is_wrapped: bool = False  # whether those lines also break in the middle of sentences
    is_one_shard: bool = False
    options_used: frozenset[str] = frozenset()  # the fields of `ReadOptions` that would have had an effect

    @classmethod
    def in_memory(cls, data: Data) -> Self:
        """Return a dataset of the rows that a user gave in Python."""
        return cls(
            batches=lambda: [data],
            slice_request=data.slice_request,
            fields=list(data.fields),
            characters=int(data.sizes().sum()),
            kinds=list({type(row): row for row in data.outcomes}.values()),
            is_one_shard=True,
        )

    def as_one_shard(self) -> Self:
        """Return the same data, held in memory and never cut."""
        whole = Data.concat(self)
        return replace(self, batches=lambda: [whole], is_one_shard=True)

    def __iter__(self) -> Iterator[Data]:
        return (
            replace(batch, fields=fill_missing_fields(batch.fields, self.fields, len(batch)))
            for batch in self.batches()
        )

    def shards(self, characters: int) -> Iterator[tuple[Data, float]]:
        """Yield runs of rows with about this many characters, each with its share of the dataset's characters.

        A prompt's start that repeats the row before counts for an eighth, as a shard runs it only once.
        """
        for batch in self:
            sizes = batch.sizes()
            work = sizes
            if not all(isinstance(row, str) for row in self.kinds):
                work = sizes - np.array(count_repeated_context(list(batch.outcomes)), np.int64) * 7 // 8
            shard_indices = np.zeros_like(sizes) if self.is_one_shard else (np.cumsum(work) - work) // characters
            for start, length in zip(*find_runs(shard_indices), strict=True):
                rows = slice(start, start + length)
                yield batch[rows], sizes[rows].sum() / self.characters


def read_dataset(
    patterns: Sequence[PathLike], read_options: ReadOptions, use: DataUse, wanted: SliceRequest = NO_SLICES
) -> Dataset:
    """Read the data through once, so that a fault in it shows before any model runs. Small data stays in memory."""
    files = [entry.path for entry in list_data_files(patterns)]
    batches: Callable[[], Iterable[Data]] = partial(read_data, patterns, read_options, use, wanted)
    has_pipe = not all(map(os.path.isfile, files))
    if has_pipe or sum(map(os.path.getsize, files)) <= _MAX_BYTES_IN_MEMORY:
        batches = [Data.concat(batches())].copy  # Each call now returns the one batch in memory.

    source: Provenance | None = None
    kinds: dict[type, Row] = {}
    field_values: dict[str, set[str]] = {}
    characters = 0
    rows = 0
    cut_into_lines = is_wrapped = False
    options_used: frozenset[str] = frozenset()
    checksum = hashlib.sha256()
    fields_checksum = hashlib.sha256()
    for batch in batches():
        _collect_field_values(batch, wanted, field_values)
        if use.is_prose:
            kinds |= {type(row): row for row in batch.outcomes}
            if characters == 0 and set(kinds) == {str}:  # The first batch decides.
                cut_into_lines = _is_cut_into_lines(batch)
                is_wrapped = cut_into_lines and _is_wrapped([row.rstrip("\n") for row in batch.outcomes if row.strip()])
        characters += int(batch.sizes().sum())
        rows += len(batch)
        options_used |= batch.options_used
        source = merge_provenance(source, batch.source)
        # Checkpoints keep these checksums, so a change to what goes into them, or to the cuts between the batches of
        # large data, makes unfinished runs refuse to resume.
        content = (batch.outcomes, batch.weights, batch.exact, batch.documents, batch.ids)
        checksum.update(encode_utf8(json.dumps([np.asarray(column).tolist() for column in content], default=str)))
        if batch.sample_weights is not None:
            checksum.update(batch.sample_weights.tobytes())
        sliced_by = [batch.fields.get(name, np.empty(0)).tolist() for name in wanted.fields]
        fields_checksum.update(encode_utf8(json.dumps(sliced_by)))

    for name in wanted.fields:
        if name not in field_values and not (name == POSITION and use.is_prose):
            raise unknown_field_error(name, "the data", _list_available_fields(patterns, read_options, use))
    given = [os.fspath(pattern) for pattern in patterns]
    return Dataset(
        batches=batches,
        slice_request=wanted,
        fields=[
            name
            for name, distinct in field_values.items()
            if name in wanted.fields
            or (len(distinct) <= MAX_VALUES if name == FILE else is_plain_category(name, distinct, rows))
        ],
        characters=characters,
        kinds=list(kinds.values()),
        settings={"data": given[0] if len(given) == 1 else given, "data_checksum": checksum.hexdigest()[:16]},
        source=source,
        fields_checksum=fields_checksum.hexdigest()[:16],
        cut_into_lines=cut_into_lines,
        is_wrapped=is_wrapped,
        options_used=options_used,
    )


def _collect_field_values(batch: Data, slice_request: SliceRequest, field_values: dict[str, set[str]]) -> None:
    """Add the batch's distinct values of each field to `field_values`, until a field has too many to be kept."""
    for name, column in batch.fields.items():
        distinct = field_values.setdefault(name, set())
        if name in slice_request.fields or len(distinct) <= MAX_VALUES:
            distinct.update(column)
        if name in slice_request.fields:
            check_slice_count(name, len(distinct))


def _list_available_fields(patterns: Sequence[PathLike], read_options: ReadOptions, use: DataUse) -> list[str]:
    """Return the fields that the data could be sliced by. Those of a pipe are missed, as it cannot be read again."""
    every_field = SliceRequest(keep_categories=True)
    fields: list[str] = []
    for pattern in patterns:
        if all(os.path.isfile(entry.path) for entry in list_data_files([pattern])):
            fields += next(read_data([pattern], read_options, use, every_field)).fields
    return [*fields, FILE, POSITION, CLASS] if use.is_prose else [*fields, FILE]


def _is_cut_into_lines(data: Data) -> bool:
    """Return whether the rows are the lines of a running text: with blank ones or headings among them, or wrapped."""
    lines = [row.rstrip("\n") for row in data.outcomes if row.strip()]
    if data.documents is not None or len(lines) < 5 or any("\n" in line for line in lines):
        return False
    blank_lines = len(data) - len(lines) + data.source.left_out.get(BLANK_LINES, 0)
    headings = sum(bool(_HEADING.fullmatch(line[:300])) for line in lines)
    has_paragraphs = blank_lines >= max(3, len(lines) / 20)
    has_headings = max(2, len(lines) / 100) <= headings < len(lines) / 2
    return has_paragraphs or has_headings or _is_wrapped(lines)


def _is_wrapped(lines: list[str]) -> bool:
    """Return whether the lines break just where a usual margin would break them, or mostly in mid-sentence near one."""
    width = max(map(len, lines))
    margin = next((usual for usual in _USUAL_MARGINS if usual >= width), math.inf)
    is_full = [len(line) + 1 + len(following.split()[0]) > margin for line, following in pairwise(lines)]
    if len(lines) >= 20 and all(is_full) and all(" " in line for line in lines):
        return True
    unfinished = sum(len(line) > 0.75 * width and line.rstrip()[-1] not in ".!?\"')" for line in lines)
    with_sentence_end = sum(bool(re.search(r"[.!?] ", line)) for line in lines)
    return 50 <= width <= 130 and unfinished > 0.6 * len(lines) and with_sentence_end > 0.2 * len(lines)
