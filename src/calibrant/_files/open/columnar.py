"""Reading Parquet and Arrow in batches that are bounded in bytes, however long their lists and texts are.

Each reader takes a set of columns to skip, to which its caller may add once the first batches have shown what it needs.
"""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import CHUNK_ROWS
from calibrant._core.parquet import open_parquet
from calibrant._files.open.containers import MAX_UNPACKED_IN_MEMORY, check_unpacked_size

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_BATCH_BYTES = 16 << 20
_MIN_ROWS = 1024  # Columns are chosen by the first batch.
_MAX_DICTIONARY_BYTES = 2 << 20  # Writers give up a dictionary at about half of this.
_ZSTD_FRAME_MAGIC = 0xFD2FB528
_LZ4_FRAME_MAGIC = 0x184D2204


def read_parquet(path: Path, skipped: Collection[str] = ()) -> Iterator[dict[str, pa.Array]]:
    """Yield batches of columns from a Parquet file."""
    rows_read = 0
    for batch in _read_parquet_batches(path, ()):
        yield _to_plain_columns(batch)
        rows_read += len(batch)
        if skipped:
            break
    else:
        return
    # Arrow's reader cannot drop columns on its way, so another takes over and passes the rows that were read.
    for batch in _read_parquet_batches(path, skipped):
        if rows_read < len(batch):
            yield _to_plain_columns(batch.slice(rows_read))
        rows_read = max(rows_read - len(batch), 0)


def _read_parquet_batches(path: Path, skipped: Collection[str]) -> Iterator[pa.RecordBatch]:
    with open_parquet(path) as parquet:
        refuse_repeated_names(parquet.schema_arrow.names)
        columns = [name for name in parquet.schema_arrow.names if name not in skipped]
        rows, repeated_texts = _plan_batches(parquet, skipped)
    with open_parquet(path, read_dictionary=repeated_texts) as parquet:
        for batch in parquet.iter_batches(rows, columns=columns if skipped else None, use_threads=False):
            yield from _split_by_text(batch)


def _plan_batches(parquet: pq.ParquetFile, skipped: Collection[str]) -> tuple[int, list[str]]:
    """Return the rows of a batch, and the columns that repeat a few texts, whose size the metadata hides."""
    texts = {field.name for field in parquet.schema_arrow if field.type in _TEXT_TYPES}
    leaves = [index for index, path in enumerate(parquet.reader.column_paths) if path[0] not in skipped]
    widest, repeated = 1.0, set()
    for group in map(parquet.metadata.row_group, range(parquet.metadata.num_row_groups)):
        size = 0
        for chunk in map(group.column, leaves):
            size += max(chunk.total_uncompressed_size, 8 * chunk.num_values)
            if chunk.has_dictionary_page and chunk.total_uncompressed_size < _MAX_DICTIONARY_BYTES + 4 * group.num_rows:
                repeated.add(chunk.path_in_schema)
        widest = max(widest, size / max(group.num_rows, 1))
    return _count_batch_rows(widest), sorted(texts & repeated)


def _count_batch_rows(row_bytes: float) -> int:
    return int(np.clip(_BATCH_BYTES / max(row_bytes, 1), _MIN_ROWS, CHUNK_ROWS))


def _split_by_text(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield a batch in parts whose repeated texts, once written out, are within the limit."""
    sizes = np.zeros(len(batch), np.int64)
    for column in batch.columns:
        if pa.types.is_dictionary(column.type) and column.type.value_type in _TEXT_TYPES:
            lengths = pc.binary_length(column.dictionary)
            if (pc.max(lengths).as_py() or 0) * len(batch) > _BATCH_BYTES:
                sizes += lengths.take(column.indices).fill_null(0).to_numpy()
    totals = np.cumsum(sizes)
    cuts = np.flatnonzero(np.diff(totals // _BATCH_BYTES)) + 1
    starts = [0, *cuts[(cuts >= _MIN_ROWS) | (totals[cuts] > 4 * _BATCH_BYTES)].tolist()]
    return (batch.slice(start, end - start) for start, end in pairwise([*starts, len(batch)]))


def read_arrow(path: Path, skipped: Collection[str] = ()) -> Iterator[dict[str, pa.Array]]:
    """Yield batches of columns from an Arrow file, which Feather is, or from an Arrow stream."""
    sizes = _find_declared_buffer_sizes(path)
    advice = "write it uncompressed, or in smaller batches"
    check_unpacked_size(sum(sizes.tolist()), path, advice)
    if sizes.max(initial=0) > MAX_UNPACKED_IN_MEMORY:
        raise CalibrantError(
            f"a column of one batch unpacks past the limit of {MAX_UNPACKED_IN_MEMORY >> 20} MiB; {advice}"
        )
    options = pa.ipc.IpcReadOptions(use_threads=False)
    with pa.memory_map(os.fsencode(path)) as source:
        if source.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(source, options=options)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(source, options=options)
        for batch in batches:
            batch.validate(full=True)
            refuse_repeated_names(batch.schema.names)
            start = 0
            while start < len(batch):
                used = batch.select([name for name in batch.schema.names if name not in skipped])
                part = used.slice(start, _count_batch_rows(used.get_total_buffer_size() / len(used)))
                yield _to_plain_columns(part)
                start += len(part)


def _to_plain_columns(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(batch.schema.names, map(_to_plain_type, batch.columns), strict=True))


def _find_declared_buffer_sizes(path: Path) -> Array:
    """Return the unpacked sizes that an Arrow file declares for its compressed buffers, in bytes.

    Each is in the 8 bytes before its buffer. Arrow's reader allocates whatever is declared, and cannot be asked first.
    """
    words = np.memmap(path, dtype="<i8", mode="r", shape=path.stat().st_size // 8)
    sizes = []
    for start in range(0, len(words), 1 << 20):
        part = words[start : start + (1 << 20) + 1]
        next_four_bytes = part[1:] & 0xFFFFFFFF
        precedes_frame = (next_four_bytes == _ZSTD_FRAME_MAGIC) | (next_four_bytes == _LZ4_FRAME_MAGIC)
        sizes.append(part[:-1][precedes_frame])
    declared = np.concatenate(sizes)
    # A frame's magic number can also occur by chance, so sizes that no buffer could have are dropped.
    return np.asarray(declared[(declared > 0) & (declared < 1 << 48)])


def _check_text_size(size: int) -> None:
    if size > MAX_UNPACKED_IN_MEMORY:
        raise CalibrantError(
            f"a batch of its text unpacks past the limit of {MAX_UNPACKED_IN_MEMORY >> 20} MiB; use Parquet"
        )


def _to_plain_type(column: pa.Array) -> pa.Array:
    """Return a column with any dictionary or string views written out, and refuse one whose text is too large.

    In those encodings many rows can stand for one long text.
    """
    if pa.types.is_string_view(column.type):
        # A view is four 32-bit words, of which the first is the length of its text.
        lengths = np.frombuffer(column.buffers()[1], "<u4")[4 * column.offset :: 4][: len(column)]
        _check_text_size(int(lengths.sum()))
        return column.cast(pa.large_string())
    if pa.types.is_dictionary(column.type):
        column = pa.DictionaryArray.from_arrays(column.indices, _to_plain_type(column.dictionary))
        if column.type.value_type in (pa.string(), pa.large_string()):
            lengths = pc.binary_length(column.dictionary).take(column.indices)
            _check_text_size(pc.sum(lengths).as_py() or 0)
        return column.dictionary_decode()
    if isinstance(column.type, pa.BaseExtensionType) and not column.type.storage_type.num_fields:  # as UUIDs are
        return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.large_string())
    return column


def refuse_repeated_names(columns: list[str]) -> None:
    """Refuse a table in which two columns have one name."""
    for name, count in Counter(columns).most_common(1):
        if count > 1:
            raise CalibrantError(f"two columns are named {quote(name)}; rename one")
