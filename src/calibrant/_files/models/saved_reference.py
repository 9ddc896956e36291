"""A reference that `score --keep-distribution` saved, read a few rows at a time."""

import numpy as np

from calibrant._base import ownership, storage
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._core import parquet
from calibrant._core.columns import DISTRIBUTION_PREFIX
from calibrant._core.reference import ReferenceDistribution, ReferenceId
from calibrant._text.fingerprints import InputFingerprint
from calibrant._text.reference import Reference, reference_id_from_settings
from calibrant._text.windows import TokenizedShard


def open_reference(path: str, name: str) -> Reference | None:
    """Open the file as a reference, or return None if it does not hold saved scores."""
    with storage.report_read_errors(path), open(path, "rb") as stream:
        is_parquet = stream.read(4) == ownership.PARQUET_MAGIC
    return SavedReference(path, name) if is_parquet and parquet.is_saved_scores(path) else None


class SavedReference(Reference):
    """A Parquet file of scores that kept their distributions."""

    def __init__(self, path: PathLike, name: str) -> None:
        self._path = path
        with parquet.open_parquet(path) as file:
            self._metadata = file.metadata
            self._columns = [column for column in file.schema_arrow.names if column.startswith(DISTRIBUTION_PREFIX)]
            if not self._columns:
                raise CalibrantError(
                    "it holds scores but no distribution; make it with `calibrant score --keep-distribution`"
                )
            self._columns.append("logprob")
            self.settings: dict[str, object] = parquet.read_scores_header(file)["origin"]["settings"]
            group_sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            self._group_ends = np.cumsum(group_sizes)
            self._id = reference_id_from_settings(name, self.settings)

    @property
    def id(self) -> ReferenceId:
        return self._id

    def fingerprint(self, start: int | None) -> InputFingerprint:
        with parquet.open_parquet(self._path, self._metadata) as file:
            contexts = (
                parquet.to_numpy(file.read_row_group(group, [DISTRIBUTION_PREFIX + "context"], use_threads=False)[0])
                for group in range(file.num_row_groups)
            )
            return InputFingerprint.of(self.id.name, self.settings, contexts)

    def take(self, shard: TokenizedShard) -> ReferenceDistribution:
        """Return the distributions at the shard's positions, reading only the row groups that hold them."""
        arrays: dict[str, Array] = {}
        group_of_row = np.searchsorted(self._group_ends, shard.numbers, "right")
        with parquet.open_parquet(self._path, self._metadata) as file:
            for group in np.unique(group_of_row).tolist():
                table = file.read_row_group(group, self._columns, use_threads=False)
                is_in_group = group_of_row == group
                group_start = self._group_ends[group] - len(table)
                rows = shard.numbers[is_in_group] - group_start
                for name in self._columns:
                    column = parquet.to_numpy(table[name])
                    key = name.removeprefix(DISTRIBUTION_PREFIX)
                    if key not in arrays:
                        arrays[key] = np.empty((len(shard.numbers), *column.shape[1:]), column.dtype)
                    arrays[key][is_in_group] = column[rows]
            return ReferenceDistribution(**arrays)
