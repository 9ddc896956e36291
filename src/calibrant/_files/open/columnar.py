"""Reading Parquet in batches that are bounded in bytes, however long its lists and texts are."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from calibrant._core.columns import CHUNK_ROWS
from calibrant._core.parquet import open_parquet
from calibrant._files.open.containers import refuse_repeated_names, to_plain_type

_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_BATCH_BYTES = 16 << 20
_MIN_ROWS = 1024  # Columns are chosen by the first batch.
_MAX_DICTIONARY_BYTES = 2 << 20  # Writers give up a dictionary at about half of this.


def read_parquet(path: Path) -> Iterator[dict[str, pa.Array]]:
    """Yield batches of columns."""
    with open_parquet(path) as parquet:
        refuse_repeated_names(parquet.schema_arrow.names)
        rows, repeated_texts = _plan_batches(parquet)
    with open_parquet(path, read_dictionary=repeated_texts) as parquet:
        for batch in parquet.iter_batches(rows, use_threads=False):
            for part in _split_by_text(batch):
                yield dict(zip(part.schema.names, map(to_plain_type, part.columns), strict=True))


def _plan_batches(parquet: pq.ParquetFile) -> tuple[int, list[str]]:
    """Return the rows of a batch, and the columns that repeat a few texts, whose size the metadata hides."""
    texts = {field.name for field in parquet.schema_arrow if field.type in _TEXT_TYPES}
    widest, repeated = 1.0, set()
    for group in map(parquet.metadata.row_group, range(parquet.metadata.num_row_groups)):
        size = 0
        for chunk in map(group.column, range(group.num_columns)):
            size += max(chunk.total_uncompressed_size, 8 * chunk.num_values)
            if chunk.has_dictionary_page and chunk.total_uncompressed_size < _MAX_DICTIONARY_BYTES + 4 * group.num_rows:
                repeated.add(chunk.path_in_schema)
        widest = max(widest, size / max(group.num_rows, 1))
    return int(np.clip(_BATCH_BYTES / widest, _MIN_ROWS, CHUNK_ROWS)), sorted(texts & repeated)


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
