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
from calibrant._base.ownership import MAX_METADATA, METADATA_KEY
from calibrant._core.breakdown import Breakdown
from calibrant._core.columns import CHUNK_ROWS, DISTRIBUTION_PREFIX, FIELD_PREFIX, Columns
from calibrant._core.provenance import ModelSize, restore_provenance
from calibrant._core.reference import ReferenceStats
from calibrant._core.spectrum import Spectrum
from calibrant._core.totals import Certificate, Origin, Totals

_SAVED_NAMES = {"counts": "count", "probs": "target_prob", "documents": "document", "ids": "id"}
_REFERENCE = "reference"
_BREAKDOWN = "breakdown"
_ROW_GROUP_ENTRIES = 1 << 18  # of a reference's distribution, which is read a group of rows at a time


def _to_arrow(column: Array) -> pa.Array:
    """Return a column for Arrow: a matrix as lists of one size, and Python objects as text."""
    if column.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
    if column.dtype != object:
        return pa.array(column)
    return pa.array([str(label).encode("utf-8", "backslashreplace") for label in column], pa.large_string())


def to_numpy(column: pa.Array | pa.ChunkedArray) -> Array:
    """Return an Arrow column as a NumPy array, in which each distinct string is made only once."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_fixed_size_list(column.type):
        return to_numpy(column.flatten()).reshape(-1, column.type.list_size)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        column = column.dictionary_encode(null_encoding="encode")
        return np.asarray(column.dictionary.to_numpy(zero_copy_only=False)[column.indices.to_numpy()])
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _to_table(columns: Columns) -> pa.Table:
    return pa.table({_SAVED_NAMES.get(name, name): _to_arrow(column) for name, column in columns.named().items()})


def write_parquet(path: PathLike, rows: Iterable[Columns], get_totals: Callable[[], Totals]) -> None:
    """Write batches of rows as one file. `get_totals` is called after the last batch, for the file's metadata."""
    tables = map(_to_table, rows)
    first = next(tables)
    list_sizes = {field.name: field.type.list_size for field in first.schema if pa.types.is_fixed_size_list(field.type)}
    labels = [
        field.name for field in first.schema if not pa.types.is_floating(field.type) and field.name not in list_sizes
    ]
    options = {"use_dictionary": labels, "write_page_checksum": True}
    if list_sizes:
        options |= {"compression": "zstd", "use_byte_stream_split": [f"{name}.list.element" for name in list_sizes]}
    row_group_size = max(_ROW_GROUP_ENTRIES // max(list_sizes.values()), 64) if list_sizes else CHUNK_ROWS
    with storage.atomic_write(path) as stream, pq.ParquetWriter(stream, first.schema, **options) as writer:
        for table in chain([first], tables):
            writer.write_table(table, row_group_size=row_group_size)
        packed = io.BytesIO()
        storage.pack(packed, _state_of_totals(get_totals()))
        writer.add_key_value_metadata({METADATA_KEY: base64.b64encode(packed.getvalue())})


def _state_of_totals(totals: Totals) -> storage.State:
    """Return the totals in their saved form."""
    flags, arrays = totals.spectrum.state() if totals.spectrum else (None, {})
    origin = asdict(totals.origin)
    del origin["options_used"], origin["from_server"]
    # In format 1 these three keys stand beside `origin`, not inside it.
    header = {"kind": "scores", **{key: origin.pop(key) for key in ("source", "lost_bytes", "words")}}
    header |= {"spectrum": flags, "origin": origin}
    parts = {} if totals.reference is None else {_REFERENCE: totals.reference.state()}
    if totals.breakdown.spectra or totals.breakdown.classes:
        parts[_BREAKDOWN] = totals.breakdown.state()
    for key, part in parts.items():
        header[key] = part.header
        arrays |= {f"{key}/{name}": array for name, array in part.arrays.items()}
    return storage.State(header, arrays)


def is_saved_scores(path: PathLike) -> bool:
    """Return whether a Parquet file is one that `Scores.save` wrote."""
    with open_parquet(path) as file:
        return METADATA_KEY in (file.metadata.metadata or {})


@contextmanager
def open_parquet(
    path: PathLike, metadata: pq.FileMetaData | None = None, *, read_dictionary: list[str] | None = None
) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file through Arrow's own file object, as a Python one can abort the process at its exit."""
    with storage.report_read_errors(path), pa.OSFile(os.fsencode(path)) as stream:
        yield pq.ParquetFile(
            stream,
            metadata=metadata,
            read_dictionary=read_dictionary,
            buffer_size=1 << 20,  # Without these two, a column of a whole group of rows is read at once.
            pre_buffer=False,
            page_checksum_verification=True,
            thrift_string_size_limit=MAX_METADATA,
        )


def _metadata_archive(file: pq.ParquetFile) -> io.BytesIO:
    """Return the zip archive of the totals, which the file's metadata holds in base 64."""
    return io.BytesIO(base64.b64decode((file.metadata.metadata or {})[METADATA_KEY]))


def read_scores_header(file: pq.ParquetFile) -> storage.Header:
    """Return the header of a file of saved scores, without the arrays of its totals."""
    return storage.read_archive_header(_metadata_archive(file))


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
        source=restore_provenance(header["source"]),
        lost_bytes=header["lost_bytes"],
        words=header["words"],
        joined_sentences=saved["joined_sentences"],
        excess_mass=saved["excess_mass"],
        spells_end_token=saved["spells_end_token"],
        size=ModelSize(**saved["size"]) if saved["size"] else None,
        task=saved["task"],
        metrics=tuple(saved["metrics"]),
        has_arbitrary_scale=saved["has_arbitrary_scale"],
    )
    spectrum = Spectrum.restore(storage.State(header["spectrum"], state.arrays)) if header["spectrum"] else None
    reference = ReferenceStats.restore(storage.nested_state(state, _REFERENCE)) if _REFERENCE in header else None
    breakdown = Breakdown.restore(storage.nested_state(state, _BREAKDOWN)) if _BREAKDOWN in header else Breakdown()
    return Totals(rows, spectrum, origin, reference, breakdown)


def read_parquet(path: PathLike, *, only: Collection[str] | None = None) -> Iterator[tuple[Columns, Totals]]:
    """Yield a saved file's rows in batches, of which the first comes with the totals of them all.

    `only` names the fields that are needed. The other fields and a reference's distribution are then left out.
    """
    column_names = {saved: name for name, saved in _SAVED_NAMES.items()}
    with open_parquet(path) as file:
        totals = _restore_totals(storage.unpack(_metadata_archive(file)), file.metadata.num_rows)
        selected = file.schema_arrow.names if only is None else _select_columns(file.schema_arrow.names, only)
        rows = 0
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, selected, use_threads=False)
            columns = Columns.from_named(
                {column_names.get(name, name): to_numpy(table[name]) for name in table.column_names}
            )
            if (columns.logprob > 0).any():
                raise ValueError("a log-probability is positive")
            rows += len(table)
            yield columns, (totals if group == 0 else Totals())
        if rows != file.metadata.num_rows or not rows:
            raise ValueError("rows are missing")


def _select_columns(names: list[str], fields: Collection[str]) -> list[str]:
    """Return the columns to read: all but a reference's distribution and the fields that were not asked for.

    If one of `fields` is not in the file, all fields are read, so that the error can list them.
    """
    requested = {FIELD_PREFIX + field for field in fields}
    skipped = (DISTRIBUTION_PREFIX, FIELD_PREFIX) if requested <= set(names) else (DISTRIBUTION_PREFIX,)
    return [name for name in names if name in requested or not name.startswith(skipped)]
