"""Writing tables and arrays a batch at a time, in the format that a file's ending names."""

import csv
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant._base import storage
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, first_line

TableBatch: TypeAlias = dict[str, pa.Array]
_TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def write_table(path: Path, batches: Iterable[TableBatch], delimiter: str | None = None) -> None:
    """Write batches of columns. A CSV file has semicolons, and decimal commas, if that is the `delimiter`."""
    suffix = path.suffix.lower()
    if suffix not in _TABLE_ENDINGS:
        raise CalibrantError(
            f"cannot tell what kind of table {path} should be; end its name with {', '.join(_TABLE_ENDINGS)}"
        )
    if is_json_lines(path):
        write_json_lines(path, (row for batch in batches for row in pa.table(batch).to_pylist()))
        return
    with storage.atomic_write(path) as stream:
        if suffix == ".parquet":
            _write_parquet(stream, _require_same_columns(batches))
        else:
            _write_delimited(
                stream, _require_same_columns(batches), "\t" if suffix == ".tsv" else ";" if delimiter == ";" else ","
            )


def write_json_lines(path: Path, records: Iterable[object]) -> None:
    with storage.atomic_write(path) as stream:
        stream.writelines(json.dumps(record, default=str).encode() + b"\n" for record in records)


def _require_same_columns(batches: Iterable[TableBatch]) -> Iterator[TableBatch]:
    columns = None
    for batch in batches:
        columns = columns or list(batch)
        if list(batch) != columns:
            raise CalibrantError("only its later rows have some of its keys; write JSON Lines, which can hold that")
        yield batch


def _write_parquet(stream: IO[bytes], batches: Iterator[TableBatch]) -> None:
    tables = map(pa.table, batches)
    first = next(tables)
    try:
        with pq.ParquetWriter(stream, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(first.schema))
    except pa.ArrowException as error:
        raise CalibrantError(f"its columns change their types ({first_line(error)}); write JSON Lines") from error


def _write_delimited(stream: IO[bytes], batches: Iterator[TableBatch], delimiter: str) -> None:
    def list_cells(column: pa.Array) -> Iterable[object]:
        cells = column.to_pylist()
        if pa.types.is_nested(column.type):
            return (json.dumps(cell, default=str) for cell in cells)
        has_decimal_comma = delimiter == ";" and pa.types.is_floating(column.type)
        return (
            (None if cell is None else repr(cell).replace(".", ",") for cell in cells) if has_decimal_comma else cells
        )

    for number, batch in enumerate(batches):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
        if number == 0:  # The names in brackets were made up for columns that had none.
            writer.writerow("" if name.startswith(("(column ", "(index")) else name for name in batch)
        writer.writerows(zip(*map(list_cells, batch.values()), strict=True))
        stream.write(text.getvalue().encode())


def write_arrays(
    path: Path, name: str, shape: tuple[int, ...], chunks: Iterable[Array], others: Mapping[str, Array]
) -> None:
    """Write a float64 array that comes in chunks of its first axis, and in an .npz file the other arrays too."""
    suffix = path.suffix.lower()
    if suffix != ".npz" and (suffix != ".npy" or others):
        raise CalibrantError(f"these are arrays, so end the name of {path} with .npz{'' if others else ' or .npy'}")

    def write_chunks(stream: IO[bytes]) -> None:
        np.lib.format.write_array_header_2_0(stream, {"descr": "<f8", "fortran_order": False, "shape": shape})
        stream.writelines(chunk.astype("<f8", copy=False).tobytes() for chunk in chunks)

    with storage.atomic_write(path) as stream:
        if suffix == ".npy":
            write_chunks(stream)
            return
        with zipfile.ZipFile(stream, "w") as archive:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_chunks(member)
            for other, array in others.items():
                with archive.open(f"{other}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
