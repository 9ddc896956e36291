"""A reference that `score --keep-distribution` saved, read a few rows at a time."""

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._core import parquet
from calibrant._core.columns import KEPT
from calibrant._core.reference import ReferenceDistribution, ReferenceId
from calibrant._text.fingerprints import InputFingerprint
from calibrant._text.reference import Reference, reference_id_of
from calibrant._text.windows import TokenizedShard


def open_reference(path: str, name: str) -> Reference | None:
    """Open the file as a reference, or return None if it does not hold saved scores."""
    with storage.opening(path), open(path, "rb") as stream:
        is_parquet = stream.read(4) == b"PAR1"
    return SavedReference(path, name) if is_parquet and parquet.is_saved_scores(path) else None


class SavedReference(Reference):
    """A Parquet file of scores that kept their distributions."""

    def __init__(self, path: PathLike, name: str) -> None:
        self._path = path
        with parquet.opened(path) as file:
            self._metadata, schema = file.metadata, file.schema_arrow
            self._columns = [column for column in schema.names if column.startswith(KEPT)]
            if not self._columns:
                raise CalibrantError(
                    "it holds scores but no distribution; make it with `calibrant score --keep-distribution`"
                )
            self.settings: dict[str, object] = parquet.header_of(file)["origin"]["settings"]
            self._ends = np.cumsum([file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)])
            self._id = reference_id_of(name, self.settings)

    @property
    def id(self) -> ReferenceId:
        return self._id

    def fingerprint(self, start: int | None) -> InputFingerprint:
        with parquet.opened(self._path, self._metadata) as file:
            groups = (file.read_row_group(at, [KEPT + "context"], use_threads=False) for at in range(len(self._ends)))
            return InputFingerprint.of(self.id.name, self.settings, (parquet.to_numpy(group[0]) for group in groups))

    def take(self, script: TokenizedShard) -> ReferenceDistribution:
        found: dict[str, Array] = {}
        groups = np.searchsorted(self._ends, script.numbers, "right")
        with parquet.opened(self._path, self._metadata) as file:
            for group in np.unique(groups).tolist():
                table, wanted = file.read_row_group(group, self._columns, use_threads=False), groups == group
                for name in self._columns:
                    column = parquet.to_numpy(table[name])
                    if (key := name.removeprefix(KEPT)) not in found:
                        found[key] = np.empty((len(groups), *column.shape[1:]), column.dtype)
                    found[key][wanted] = column[script.numbers[wanted] - (self._ends[group] - len(table))]
            return ReferenceDistribution(**found)
