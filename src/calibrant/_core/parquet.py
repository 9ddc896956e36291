"""The saved form of Scores: a plain Parquet table, with the spectrum and the origin in its metadata."""

import base64
import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant._base import storage
from calibrant._base.arrays import Array
from calibrant._base.migrations import upgrade_scores_header
from calibrant._base.options import PathLike
from calibrant._core.breakdown import Breakdown
from calibrant._core.columns import CHUNK_ROWS, FIELD, KEPT, Columns
from calibrant._core.provenance import restored
from calibrant._core.reference import ReferenceStats
from calibrant._core.spectrum import Spectrum
from calibrant._core.totals import Certificate, Origin, Totals

_KEY = b"calibrant"
_SINGULAR = {"counts": "count", "probs": "target_prob", "documents": "document", "ids": "id"}
_AGAINST, _BREAKDOWN = "reference", "breakdown"
_MOST_METADATA = 2**31 - 1  # bytes. Arrow's usual limit is less than the masses of a large vocabulary take.
_ENTRIES_IN_A_GROUP = 1 << 18  # of a kept distribution, which is read a group of rows at a time


def _to_arrow(column: Array) -> pa.Array:
    if column.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
    if column.dtype != object:
        return pa.array(column)
    return pa.array([str(item).encode("utf-8", "backslashreplace") for item in column], pa.large_string())


def to_numpy(column: pa.Array | pa.ChunkedArray) -> Array:
    """An Arrow column as NumPy, making each distinct string only once."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_fixed_size_list(column.type):
        return to_numpy(column.flatten()).reshape(-1, column.type.list_size)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        column = column.dictionary_encode(null_encoding="encode")
        return np.asarray(column.dictionary.to_numpy(zero_copy_only=False)[column.indices.to_numpy()])
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _table(columns: Columns) -> pa.Table:
    return pa.table({_SINGULAR.get(name, name): _to_arrow(column) for name, column in columns.named().items()})


def write_parquet(path: PathLike, rows: Iterable[Columns], get_totals: Callable[[], Totals]) -> None:
    """Write batches of rows as one file. `get_totals` is called after the last batch, for the file's metadata."""
    tables = map(_table, rows)
    first = next(tables)
    lists = {field.name: field.type.list_size for field in first.schema if pa.types.is_fixed_size_list(field.type)}
    labels = [field.name for field in first.schema if not pa.types.is_floating(field.type) and field.name not in lists]
    options = {"use_dictionary": labels, "write_page_checksum": True}
    if lists:
        options |= {"compression": "zstd", "use_byte_stream_split": [f"{name}.list.element" for name in lists]}
    group = max(_ENTRIES_IN_A_GROUP // max(lists.values()), 64) if lists else CHUNK_ROWS
    with storage.replacing(path) as stream, pq.ParquetWriter(stream, first.schema, **options) as writer:
        for table in chain([first], tables):
            writer.write_table(table, row_group_size=group)
        packed = io.BytesIO()
        storage.pack(packed, _state_of_totals(get_totals()))
        writer.add_key_value_metadata({_KEY: base64.b64encode(packed.getvalue())})


def _state_of_totals(totals: Totals) -> storage.State:
    """Return the totals in their saved form."""
    flags, arrays = totals.spectrum.state() if totals.spectrum else (None, {})
    origin = asdict(totals.origin)
    # In format 1 these three keys stand beside `origin`, not inside it.
    header = {"kind": "scores", **{key: origin.pop(key) for key in ("source", "lost_bytes", "words")}}
    header |= {"spectrum": flags, "origin": origin}
    parts = {} if totals.reference is None else {_AGAINST: totals.reference.state()}
    if totals.breakdown.spectra or totals.breakdown.classes:
        parts[_BREAKDOWN] = totals.breakdown.state()
    for key, part in parts.items():
        header[key] = part.header
        arrays |= {f"{key}/{name}": array for name, array in part.arrays.items()}
    return storage.State(header, arrays)


def is_saved_scores(path: PathLike) -> bool:
    with opened(path) as file:
        return _KEY in (file.metadata.metadata or {})


@contextmanager
def opened(path: PathLike, metadata: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    """Through Arrow's own file, as a Python one can abort the process at its exit."""
    with storage.opening(path), pa.OSFile(os.fsencode(path)) as stream:
        yield pq.ParquetFile(
            stream, metadata=metadata, page_checksum_verification=True, thrift_string_size_limit=_MOST_METADATA
        )


def _archive_in(file: pq.ParquetFile) -> io.BytesIO:
    return io.BytesIO(base64.b64decode((file.metadata.metadata or {})[_KEY]))


def header_of(file: pq.ParquetFile) -> storage.Header:
    """Return the header of a file of saved scores, without the arrays of its totals."""
    return storage.header_of(_archive_in(file))


def _restore_totals(state: storage.State, rows: int) -> Totals:
    """Return the totals that `_state_of_totals` saved, for a file of so many rows."""
    header = upgrade_scores_header(state.header)
    saved = header["origin"]
    origin = Origin(
        notes=tuple(saved["notes"]),
        failed=saved["failed"],
        generated=saved["generated"],
        settings=saved["settings"],
        certificate=Certificate(**saved["certificate"]) if saved["certificate"] else None,
        source=restored(header["source"]),
        lost_bytes=header["lost_bytes"],
        words=header["words"],
    )
    spectrum = Spectrum.restore(storage.State(header["spectrum"], state.arrays)) if header["spectrum"] else None
    reference = ReferenceStats.restore(storage.part_of(state, _AGAINST)) if _AGAINST in header else None
    breakdown = Breakdown.restore(storage.part_of(state, _BREAKDOWN)) if _BREAKDOWN in header else Breakdown()
    return Totals(rows, spectrum, origin, reference, breakdown)


def read_parquet(path: PathLike, *, only: Collection[str] | None = None) -> Iterator[tuple[Columns, Totals]]:
    """Yield a saved file's rows in batches, of which the first comes with the totals of them all.

    With `only`, any distribution that it keeps is left out. So are its other fields, if it has all of those.
    """
    plural = {saved: name for name, saved in _SINGULAR.items()}
    with opened(path) as file:
        totals = _restore_totals(storage.unpack(_archive_in(file)), file.metadata.num_rows)
        wanted = file.schema_arrow.names
        if only is not None:
            asked = {FIELD + name for name in only}
            wanted = [
                name
                for name in wanted
                if name in asked or not name.startswith((KEPT, FIELD) if asked <= set(wanted) else KEPT)
            ]
        rows = 0
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, wanted, use_threads=False)
            columns = Columns.from_named({plural.get(name, name): to_numpy(table[name]) for name in table.column_names})
            if (columns.logprob > 0).any():
                raise ValueError("a log-probability is positive")
            rows += len(table)
            yield columns, Totals() if group else totals
        if rows != file.metadata.num_rows or not rows:
            raise ValueError("rows are missing")
