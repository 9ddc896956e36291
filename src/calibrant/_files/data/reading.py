"""Held-out or training data, and tables that are models: outcomes, with weights or documents where there are any."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Self

import numpy as np

from calibrant._base.arrays import Array, factorise
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import PathLike, ReadOptions
from calibrant._core.fields import FILE, NO_SLICES, SliceFields, SliceRequest, filled
from calibrant._core.provenance import Provenance, merged
from calibrant._files import names
from calibrant._files.data import conversations, counts
from calibrant._files.data.columns import Use, choose
from calibrant._files.open.paths import DataPath, places
from calibrant._files.open.streams import File, opened
from calibrant._files.scores.tables import NATS, unit_of
from calibrant._files.tabular.fields import Fields, holders
from calibrant._files.tabular.frames import TableFile, TotalRow, is_structured, table_of, weights
from calibrant._files.tabular.layout import detect
from calibrant._files.tabular.numbers import Numbers
from calibrant._models.table import table_of_model
from calibrant._text.rows import MESSAGES

_BATCH_CHARACTERS = 4 << 20
_LINES = Provenance("lines")
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
BLANK_LINES = "blank lines"


@dataclass(frozen=True, eq=False)
class Data:
    """Outcomes: text, or any `Row` for a language model. `weights` are draws or, if `exact`, a known target's."""

    outcomes: Array
    weights: Array | None = None
    exact: bool = False
    documents: Array | None = None
    ids: Array | None = None  # what names each row, if a model treats rows as documents
    notes: tuple[str, ...] = ()
    source: Provenance = _LINES
    fields: Mapping[str, Array] = field(default_factory=dict)
    slice_request: SliceRequest = NO_SLICES  # what scoring it is to count apart

    def __len__(self) -> int:
        return len(self.outcomes)

    def __getitem__(self, rows: Array | slice) -> Self:
        columns = {name: column[rows] for name, column in vars(self).items() if isinstance(column, np.ndarray)}
        fields = {name: column[rows] for name, column in self.fields.items()}
        return replace(self, fields=fields, **columns)  # type: ignore[arg-type]

    @property
    def labels(self) -> Array:
        """Each row's document, for a model that treats rows as documents where there are no others."""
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
        """The characters of each outcome, with one for its end."""
        return np.fromiter(map(len, self.outcomes), np.int64, len(self)) + 1

    def outcomes_for(self, model: object) -> Array:
        """The outcomes as a model names them. Files hold them as text, where a table may list numbers."""
        listing = table_of_model(model)
        return self.outcomes if listing is None else listing.from_text(self.outcomes)

    @classmethod
    def concat(cls, batches: Iterable[Self]) -> Self:
        """All of it in memory. Where there are weights and no documents, repeated outcomes add up."""
        parts = list(batches)
        if len({(part.weights is None, part.exact, part.documents is None) for part in parts}) > 1:
            raise CalibrantError("the files of the data have different columns; give them all the same ones")
        names_ = [name for name, column in vars(parts[0]).items() if isinstance(column, np.ndarray)]
        columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names_}
        notes = tuple(dict.fromkeys(chain(*(part.notes for part in parts))))
        wanted = dict.fromkeys(name for part in parts for name in part.fields)
        each = [filled(part.fields, wanted, len(part)) for part in parts]
        fields = {name: np.concatenate([own[name] for own in each]) for name in wanted}
        whole = replace(parts[0], notes=notes, source=_source_of(parts), fields=fields, **columns)  # type: ignore[arg-type]
        return whole if whole.weights is None or whole.documents is not None else whole.added_up()

    def added_up(self) -> Self:
        """Rows stay apart that lie in different slices. Another field that does not follow from the outcome goes."""
        codes = factorise(self.outcomes)[1]
        for name in filter(self.fields.__contains__, self.slice_request.fields):
            values, own = factorise(self.fields[name])
            codes = np.unique(codes * len(values) + own, return_inverse=True)[1]
        rows = self[np.unique(codes, return_index=True)[1]]
        fields = {name: column for name, column in rows.fields.items() if (column[codes] == self.fields[name]).all()}
        return replace(rows, weights=np.bincount(codes, self.weights), ids=None, fields=fields)


class Streamed:
    """Training data. Outcomes without weights are read as they are used, and only then is it known how they were."""

    def __init__(self, batches: Iterator[Data]) -> None:
        first = next(batches)
        first = first if first.weights is None else Data.concat(chain([first], batches))
        self.weights, self.source, self.notes = first.weights, first.source, first.notes
        self.outcomes = (
            first.outcomes if self.weights is not None else chain(first.outcomes, self._rest(first[:0], batches))
        )

    def _rest(self, known: Data, batches: Iterator[Data]) -> Iterator[str]:
        for batch in batches:
            known = Data.concat([known, batch[:0]])
            self.source, self.notes = known.source, known.notes
            yield from batch.outcomes


def _source_of(parts: Iterable[Data]) -> Provenance:
    return reduce(merged, (part.source for part in parts), None) or _LINES


def read_data(
    patterns: Sequence[PathLike], read_options: ReadOptions, use: Use, wanted: SliceRequest = NO_SLICES
) -> Iterator[Data]:
    """Batches from these files, globs or folders, in order."""
    done, found = 0, places(patterns)
    several = len({place.folder for place in found} - {None}) > 1
    for (name, folder), group in groupby(found, key=lambda place: place[1:]):
        own = list(group)
        batches = (
            _files(own, read_options, use, wanted)
            if folder is None
            else _documents(own, read_options, "" if several else folder)
        )
        for batch, paths in batches:
            if len(batch):
                ids = np.arange(done, done + len(batch)) if batch.ids is None else batch.ids
                fields = dict(batch.fields)
                if wanted.keep_short or FILE in wanted.fields:
                    fields.setdefault(FILE, np.broadcast_to(np.array(name or paths, object), len(batch)))
                yield replace(
                    batch, ids=ids, source=replace(batch.source, name=name), fields=fields, slice_request=wanted
                )
            done += len(batch)


def _files(
    files: Iterable[DataPath], read_options: ReadOptions, use: Use, wanted: SliceRequest
) -> Iterator[tuple[Data, str]]:
    for place in files:
        with opened(place.path, read_options) as file:
            yield from ((batch, place.path) for batch in _read(file, use, wanted))


def _documents(files: Iterable[DataPath], read_options: ReadOptions, folder: str) -> Iterator[tuple[Data, list[str]]]:
    """The whole text of each file, named by its path from `folder`, beside the folder that it lies in."""
    texts: dict[str, str] = {}
    size = empty = 0

    def batch() -> tuple[Data, list[str]]:
        source = Provenance("folder of text files", left_out={"empty files": empty} if empty else {})
        data = Data(np.array(list(texts.values()), object), ids=np.array(list(texts), object), source=source)
        return data, [Path(folder, name).parent.as_posix() for name in texts]

    for place in files:
        with opened(place.path, read_options) as file:
            if file.kind != "text" or file.sheet or file.suffix in _TABLES:
                raise CalibrantError(
                    "it is not plain text, and each file of a folder is read as one document; name the files that "
                    f"you want with a quoted pattern, such as '{os.path.join(str(place.folder), '*' + file.suffix)}'"
                )
            text = file.text()
        if not text.strip():
            empty += 1
            continue
        if size > _BATCH_CHARACTERS:
            yield batch()
            texts, size, empty = {}, 0, 0
        texts[Path(os.path.relpath(place.path, folder or ".")).as_posix()] = text
        size += len(text)
    if not texts:
        raise CalibrantError(f"the files in {place.folder} are all empty; check that whatever wrote them has finished")
    yield batch()


def _read(file: File, use: Use, wanted: SliceRequest) -> Iterator[Data]:
    if file.kind in ("npy", "zip", "safetensors"):
        raise CalibrantError("it is a binary archive; give text, CSV, JSON Lines or Parquet")
    if file.read_options.format == "lines":
        return _lines(file, use, ())
    if is_structured(file):
        return _table(table_of(file, None, scores=False), use, (), wanted)
    tabular = file.suffix in (".csv", ".tsv") or file.read_options.format == "table"
    of_counts = use in (Use.MODEL, Use.TRAINING)
    also = (*names.PROSE, *MESSAGES) if use.is_prose else names.PROSE
    layout = detect(file, needs_values=not tabular, row_names=tabular or of_counts, also=also)
    layout = layout if layout and len(layout.columns) > (0 if layout.skip else 1) else None
    if of_counts:
        layout = counts.listed(file, layout)
    elif layout:
        layout = counts.sided(file, layout, uniq=False)
    if layout:
        return _table(table_of(file, layout, scores=False), use, layout.notes, wanted)
    if tabular:
        raise CalibrantError(
            f"it starts with {quote(file.head(0)[-1])}, and no header names the columns (such as word and count); "
            "name them with --text-column and --column, or pass --format lines if each line is one outcome"
        )
    return _lines(file, use, counts.nearly_listed(file) if of_counts else ())


def _lines(file: File, use: Use, notes: tuple[str, ...]) -> Iterator[Data]:
    file.head(0)
    blank = 0

    def filled() -> Iterator[str]:
        nonlocal blank
        for line in file.lines():
            if line.strip() or use is Use.VERBATIM:
                yield line
            else:
                blank += 1

    odd: tuple[str, ...] = ()
    lines = filled()
    for first in lines:
        batch = [first, *islice(lines, max(_BATCH_CHARACTERS // max(len(first), 32), 16))]
        odd = odd or (() if use is Use.VERBATIM else _oddities(file, batch))
        source = Provenance(file.described("lines"), left_out={BLANK_LINES: blank} if blank else {})
        blank = 0
        yield Data(np.array(batch, object), notes=notes + odd, source=source)


def _oddities(file: File, outcomes: Iterable[str]) -> tuple[str, ...]:
    """A note on the first outcome that may be a slip: an empty one, or a word with spaces around it."""
    for item in outcomes:
        if not item:
            return (f"An empty outcome in {file.name} was read as the empty string.",)
        if item != item.strip() and len(item.split(None, 1)) < 2:
            return (f"Spaces around an outcome, as in {quote(item, 30)} in {file.name}, are part of it.",)
    return ()


def _with_prompts(
    table: TableFile, fields: dict[str, str], notes: tuple[str, ...], wanted: SliceRequest
) -> Iterator[Data]:
    read_options, rest = table.file.read_options, [name for name in table.head.columns if name not in fields.values()]
    if read_options.weight_column not in (None, "none"):
        raise CalibrantError("conversations and completions cannot be weighted; leave out --weight-column")
    groups = {
        "documents": names.first(rest, names.DOCUMENT, read_options.document_column),
        "ids": names.first(rest, names.ID),
    }
    roles = {"messages" if field in MESSAGES else field: name for field, name in reversed(fields.items())}
    roles = {role: roles[role] for role in (["messages"] if "messages" in roles else ["prompt", "completion"])}
    unused = [
        name
        for name in rest
        if name not in (*groups.values(), *holders(table.head, wanted)) and not name.startswith("(")
    ]
    notes += (f"Columns not used: {names.listing(unused)}. The model did not see them.",) if unused else ()
    source = Provenance(table.format, roles | {role: name for role, name in groups.items() if name})
    others = Fields(table, wanted, None, (*fields.values(), *groups.values()))
    for frame in chain([table.head], table.rest):
        documents, ids = (frame.labels(name) if name else None for name in groups.values())
        rows = conversations.rows_in(frame, fields)
        yield Data(rows, documents=documents, ids=ids, notes=notes, source=source, fields=others.of(frame))


def _table(table: TableFile, use: Use, notes: tuple[str, ...], wanted: SliceRequest) -> Iterator[Data]:
    fields = conversations.fields_of(table) if use.is_prose else {}
    if fields and not conversations.has_other_text(table, fields):
        yield from _with_prompts(table, fields, notes, wanted)
        return
    file, read_options, chosen = table.file, table.file.read_options, choose(table, use, holders(table.head, wanted))
    others = Fields(table, wanted, chosen.text, (chosen.weight, chosen.documents, chosen.ids, *fields.values()))
    weight, kind, draws = chosen.weight, chosen.kind, use is Use.DRAWS or use.is_prose
    notes += conversations.unseen_prompts(table, fields, chosen.text) if use.is_prose else ()
    reader, total = Numbers(read_options.decimal, None if kind in ("count", None) else table.decimal), TotalRow(file)
    odd: tuple[str, ...] = ()
    mass = 0.0
    for frame in chain([table.head], table.rest):
        values = None
        if weight:
            frame, values = total.trimmed(frame, weight, frame.numbers(weight, reader))
            with np.errstate(all="ignore"):
                if kind in ("logprob", "nll"):
                    values = np.exp((values if kind == "logprob" else -values) * NATS[chosen.base or "e"])
                mass += values.sum()
            if kind is None and frame.last and not frame.start and abs(mass - 1) < 1e-3 and (values % 1).any():
                kind = "prob"
            if draws and kind in ("count", None):
                why = "is not a whole number of draws; for shares of a known target pass --values prob, "
                why += "or for no weights --weight-column none"
                frame.refuse(weight, np.isfinite(values) & (np.floor(values) != values), why)
            weights(frame, weight, values, whole=draws and kind in ("count", None))
            if chosen.only_if_whole and frame.last and not abs(mass - 1) < 1e-3:
                raise CalibrantError(
                    f"its column {quote(weight)} could give each row's share of the target, or be only a remark on "
                    f"the row; pass --weight-column none to count each row once, or --weight-column {weight}"
                )
        outcomes = frame.labels(chosen.text, trim=False)
        outcomes = outcomes if outcomes.dtype == object else outcomes.astype(str).astype(object)
        odd = odd or (() if use is Use.VERBATIM else _oddities(file, outcomes))
        documents, ids = (frame.labels(name) if name else None for name in (chosen.documents, chosen.ids))
        unit = unit_of(kind or "count", chosen.base) if weight else None
        source = Provenance(table.format, chosen.roles(), unit, weight, total.left_out)
        exact = kind not in ("count", None)
        yield Data(outcomes, values, exact, documents, ids, notes + chosen.notes + odd, source, others.of(frame))
