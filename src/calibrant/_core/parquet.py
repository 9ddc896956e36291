"""The saved form of Scores: a plain Parquet table, with the spectrum and the origin in its metadata."""

import base64
import io
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant._base import storage
from calibrant._base.arrays import Array
from calibrant._base.options import PathLike
from calibrant._core.batch import CHUNK_ROWS, FIELD, KEPT, Batch, Certificate, Columns, Joiner, Origin
from calibrant._core.breakdown import Breakdown
from calibrant._core.provenance import restored
from calibrant._core.reference import ReferenceStats
from calibrant._core.spectrum import Census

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


def write_scores(path: PathLike, batches: Iterable[Batch]) -> Origin:
    """Write batches as one file, holding one batch at a time. Returns the origin of them all."""
    joiner = Joiner()
    tables = map(_table, joiner.columns_of(batches))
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
        flags, arrays = joiner.census.state() if joiner.census else (None, {})
        origin, packed = asdict(joiner.origin), io.BytesIO()
        # The first release refuses other keys in `origin`, and ignores them beside it.
        header = {"kind": "scores", **{key: origin.pop(key) for key in ("source", "lost_bytes", "words")}}
        header |= {"spectrum": flags, "origin": origin}
        parts = {} if joiner.against is None else {_AGAINST: joiner.against.state()}
        if joiner.breakdown.spectra or joiner.breakdown.classes:
            parts[_BREAKDOWN] = joiner.breakdown.state()
        for key, part in parts.items():
            header[key] = part.header
            arrays |= {f"{key}/{name}": array for name, array in part.arrays.items()}
        storage.pack(packed, storage.State(header, arrays))
        writer.add_key_value_metadata({_KEY: base64.b64encode(packed.getvalue())})
    return joiner.origin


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


def state_of(file: pq.ParquetFile) -> storage.State:
    return storage.unpack(io.BytesIO(base64.b64decode((file.metadata.metadata or {})[_KEY])))


def _origin(header: storage.Header) -> Origin:
    saved = header["origin"]
    certificate = Certificate(**saved["certificate"]) if saved["certificate"] else None
    origin = Origin(tuple(saved["notes"]), saved["failed"], saved["generated"], saved["settings"], certificate)
    counts = {key: header.get(key, 0) for key in ("lost_bytes", "words")}
    return replace(origin, source=restored(header.get("source")), **counts)


def read_scores(path: PathLike, *, only: Collection[str] | None = None) -> Iterator[Batch]:
    """The batches of a saved file, of which the first has the spectrum.

    With `only`, any distribution that it keeps is left out. So are its other fields, if it has all of those.
    """
    plural = {saved: name for name, saved in _SINGULAR.items()}
    with opened(path) as file:
        header, arrays = state = state_of(file)
        wanted = file.schema_arrow.names
        if only is not None:
            asked = {FIELD + name for name in only}
            wanted = [
                name
                for name in wanted
                if name in asked or not name.startswith((KEPT, FIELD) if asked <= set(wanted) else KEPT)
            ]
        census = Census.restore(storage.State(header["spectrum"], arrays)) if header["spectrum"] else None
        against = ReferenceStats.restore(storage.part_of(state, _AGAINST)) if _AGAINST in header else None
        breakdown = Breakdown.restore(storage.part_of(state, _BREAKDOWN)) if _BREAKDOWN in header else Breakdown()
        rows, batch = 0, None
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, wanted, use_threads=False)
            columns = Columns.from_named({plural.get(name, name): to_numpy(table[name]) for name in table.column_names})
            if (columns.logprob > 0).any():
                raise ValueError("a log-probability is positive")
            rows += len(table)
            batch = (
                Batch(columns, census, _origin(header), against, breakdown)
                if batch is None
                else batch.continued(columns)
            )
            yield batch
        if rows != file.metadata.num_rows or not rows:
            raise ValueError("rows are missing")
