"""Reading back what `.save(path)` wrote."""

from __future__ import annotations

from typing import Any

from calibrant import _parquet, _storage
from calibrant._errors import CalibrantError
from calibrant._models.restore import restore
from calibrant._scores import Scores


def load(path: _storage.PathLike) -> Any:
    """The Scores or the model that `.save(path)` wrote. No file can make this run code."""
    with _storage.opening(path):
        with open(path, "rb") as stream:
            magic = stream.read(4)
        if magic == b"PK\x03\x04":
            return restore(*_storage.unpack(path))
        if magic != b"PAR1" or not _parquet.is_saved_scores(path):
            raise CalibrantError(
                "it is damaged, or Calibrant did not save it; `calibrant evaluate` reads other tools' files"
            )
        return Scores.concat(Scores._of(*part) for part in _parquet.read_scores(path))
