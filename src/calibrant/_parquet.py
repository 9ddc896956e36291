"""The saved form of Scores: a plain Parquet table, with the spectrum and the origin in its metadata."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant import _storage
from calibrant._arrays import Array
from calibrant._scores import CHUNK_ROWS, Origin
from calibrant._spectrum import Spectrum

Part: TypeAlias = tuple[dict[str, Array], Spectrum | None, Origin]
_KEY = b"calibrant"
_SINGULAR = {"counts": "count", "probs": "target_prob", "documents": "document", "ids": "id"}


def _to_arrow(column: Array) -> Any:
    if column.dtype != object:
        return pa.array(column)
    return pa.array([str(item).encode("utf-8", "backslashreplace") for item in column], pa.large_string())


def to_numpy(column: Any) -> Array:
    """An Arrow column as NumPy, making each distinct string only once."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        column = column.dictionary_encode(null_encoding="encode")
        return np.asarray(column.dictionary.to_numpy(zero_copy_only=False)[column.indices.to_numpy()])
    return np.asarray(column.to_numpy(zero_copy_only=False))


def write_scores(path: _storage.PathLike, parts: Iterable[Part]) -> None:
    """Write batches as one file, holding one batch at a time."""
    with _storage.replacing(path) as stream:
        writer, spectrum, origin, rows = None, None, Origin(), 0
        try:
            for columns, more, source in parts:
                table = pa.table({_SINGULAR.get(name, name): _to_arrow(column) for name, column in columns.items()})
                if writer is None:
                    labels = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
                    writer = pq.ParquetWriter(stream, table.schema, use_dictionary=labels, write_page_checksum=True)
                    spectrum, origin = more, source
                else:
                    turn = None if "documents" in columns else rows
                    spectrum, origin = spectrum and more and spectrum._followed_by(more, turn), origin + source
                writer.write_table(table, row_group_size=CHUNK_ROWS)
                rows += len(table)
            assert writer is not None
            flags, arrays = spectrum._state() if spectrum else (None, {})
            packed = io.BytesIO()
            _storage.pack(packed, {"kind": "scores", "spectrum": flags, "origin": asdict(origin)}, arrays)
            writer.add_key_value_metadata({_KEY: base64.b64encode(packed.getvalue())})
        finally:
            if writer is not None:
                writer.close()


def is_saved_scores(path: _storage.PathLike) -> bool:
    """Whether `write_scores` wrote this Parquet file."""
    with _storage.opening(path), open(path, "rb") as stream:
        return _KEY in (pq.read_metadata(stream).metadata or {})


def read_scores(path: _storage.PathLike) -> Iterator[Part]:
    """The batches of a saved file. The first carries the spectrum."""
    plural = {saved: name for name, saved in _SINGULAR.items()}
    with _storage.opening(path), open(path, "rb") as stream:
        file = pq.ParquetFile(stream, page_checksum_verification=True)
        header, arrays = _storage.unpack(base64.b64decode((file.metadata.metadata or {})[_KEY]))
        spectrum = header["spectrum"] and Spectrum._restore(header["spectrum"], arrays)
        origin = Origin(**{**header["origin"], "notes": tuple(header["origin"]["notes"])})
        rows = 0
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, use_threads=False)
            columns = {plural.get(name, name): to_numpy(table[name]) for name in table.column_names}
            if (columns["logprob"] > 0).any():
                raise ValueError("a log-probability is positive")
            rows += len(table)
            yield columns, spectrum, origin
            spectrum, origin = spectrum and spectrum._remainder(), replace(origin, failed=0)
        if rows != file.metadata.num_rows or not rows:
            raise ValueError("rows are missing")
