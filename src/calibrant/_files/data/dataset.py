"""All the held-out data of a run."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from calibrant._base.arrays import encode
from calibrant._base.options import PathLike, ReadOptions
from calibrant._core.fields import CLASS, FILE, POSITION, are_short, check_values, filled, no_such_field
from calibrant._core.provenance import Provenance, merged
from calibrant._files.data.columns import Use
from calibrant._files.data.reading import BLANK_LINES, Data, read_data
from calibrant._files.open.paths import places
from calibrant._files.tabular.fields import NO_FIELDS, Wanted
from calibrant._text.rows import Row

_HELD_BYTES = 64 << 20
_HEADING = re.compile(r"\s*(=+ .* =+|#{1,6} .*)\s*")


class Dataset:
    """Data that is read through once first, so that a fault in it shows before any model runs."""

    def __init__(self, patterns: Sequence[PathLike], how: ReadOptions, use: Use, wanted: Wanted = NO_FIELDS) -> None:
        self._read, self.asked = partial(read_data, patterns, how, use, wanted), wanted.asked
        given = [os.fspath(pattern) for pattern in patterns]
        self.name = given[0] if len(given) == 1 else given
        files = [place.path for place in places(patterns)]
        large = all(map(os.path.isfile, files)) and sum(map(os.path.getsize, files)) > _HELD_BYTES
        self._held = None if large else Data.concat(self._read())
        read: Provenance | None = None
        kinds: dict[type, Row] = {}
        self.characters, self.cut_into_lines, checksum = 0, False, hashlib.sha256()
        values: dict[str, set[str]] = {}
        sliced = hashlib.sha256()
        for batch in self._batches():
            self._gather(batch, values)
            sliced.update(
                encode(json.dumps([batch.fields.get(name, np.empty(0)).tolist() for name in self.asked.fields]))
            )
            if use.is_prose:
                kinds |= {type(row): row for row in batch.outcomes}
                self.cut_into_lines |= not self.characters and set(kinds) == {str} and _is_cut_into_lines(batch)
            self.characters += int(batch.sizes().sum())
            read = merged(read, batch.source)
            # Checkpoints keep this checksum, so what goes into it never changes.
            content = (batch.outcomes, batch.weights, batch.exact, batch.documents, batch.ids)
            checksum.update(encode(json.dumps([np.asarray(column).tolist() for column in content], default=str)))
        self.checksum, self.source = checksum.hexdigest()[:16], read
        self.kinds = list(kinds.values())  # for a language model, one row of each kind that there is
        self.fields = [name for name, own in values.items() if name in self.asked.fields or are_short(own)]
        self.fields_checksum = sliced.hexdigest()[:16]
        for name in self.asked.fields:
            if name not in values and not (name == POSITION and use.is_prose):
                raise no_such_field(name, "the data", self._present(patterns, how, use))

    def _gather(self, batch: Data, values: dict[str, set[str]]) -> None:
        """Each field's values, until there are too many."""
        for name, column in batch.fields.items():
            if name in self.asked.fields or are_short(values.setdefault(name, set())):
                values.setdefault(name, set()).update(column)
            if name in self.asked.fields:
                check_values(name, len(values[name]))

    @staticmethod
    def _present(patterns: Sequence[PathLike], how: ReadOptions, use: Use) -> list[str]:
        """A pipe cannot be read again."""
        files = [pattern for pattern in patterns if all(os.path.isfile(place.path) for place in places([pattern]))]
        found = [name for pattern in files for name in next(read_data([pattern], how, use, Wanted(short=True))).fields]
        return [*found, FILE, *([POSITION, CLASS] if use.is_prose else [])]

    def _batches(self) -> Iterator[Data]:
        return self._read() if self._held is None else iter([self._held])

    def __iter__(self) -> Iterator[Data]:
        return (replace(batch, fields=filled(batch.fields, self.fields, len(batch))) for batch in self._batches())

    def shards(self, characters: int) -> Iterator[Data]:
        for batch in self:
            sizes = batch.sizes()
            starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // characters, prepend=-1))
            yield from (batch[start:stop] for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True))


def _is_cut_into_lines(data: Data) -> bool:
    """Whether the rows are the lines of running text: with blank ones or headings among them, or wrapped."""
    lines = [row.rstrip("\n") for row in data.outcomes if row.strip()]
    if data.documents is not None or len(lines) < 5 or any("\n" in line for line in lines):
        return False
    blank = len(data) - len(lines) + data.source.left_out.get(BLANK_LINES, 0)
    headings = sum(bool(_HEADING.fullmatch(line[:300])) for line in lines)
    if blank >= max(3, len(lines) / 20) or max(2, len(lines) / 100) <= headings < len(lines) / 2:
        return True
    width = max(map(len, lines))
    runs_on = sum(len(line) > 0.75 * width and line.rstrip()[-1] not in ".!?\"')" for line in lines)
    sentences = sum(bool(re.search(r"[.!?] ", line)) for line in lines)
    return 50 <= width <= 130 and runs_on > 0.6 * len(lines) and sentences > 0.2 * len(lines)
