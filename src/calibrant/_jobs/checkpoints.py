"""Finished shards on disk, from which a killed run carries on."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from calibrant import _storage
from calibrant._errors import CalibrantError
from calibrant._loading import load
from calibrant._scores import Scores

_MANIFEST = "manifest.json"
_OWN = re.compile(r"\.?(manifest\.json|shard-(\d+)\.parquet)(\.\w+\.tmp)?")


class Checkpoint:
    """A folder of shards, with a manifest of what they are the scores of."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _shard(self, index: int) -> Path:
        return self.folder / f"shard-{index:06d}.parquet"

    def finished(self) -> set[int]:
        """The numbers of the shards that are there."""
        return {int(match[2]) for path in self.folder.glob("shard-*.parquet") if (match := _OWN.fullmatch(path.name))}

    def open(self, identity: dict[str, Any]) -> set[int]:
        """Start, or carry on if the shards so far have this identity. Returns their numbers."""
        wanted, manifest = json.loads(json.dumps({"format": _storage.FORMAT, **identity})), self.folder / _MANIFEST
        if not self.finished():
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise CalibrantError(f"cannot create {self.folder}: {error.strerror}; choose another place") from error
            _storage.write_text(manifest, json.dumps(wanted, indent=1))
        with _storage.opening(manifest):
            found = json.loads(manifest.read_bytes())
            _storage.check_format(found)
        if odd := sorted(key for key in wanted.keys() | found.keys() if wanted.get(key) != found.get(key)):
            changes = "; ".join(f"{key} was {found.get(key)} and is now {wanted.get(key)}" for key in odd)
            raise CalibrantError(
                f"{self.folder} holds a different run ({changes}). Repeat that run's command, or delete the folder"
            )
        return self.finished()

    def keep(self, index: int, scores: Scores) -> None:
        """Save a finished shard."""
        scores.save(self._shard(index))

    def shards(self, count: int) -> Iterator[Scores]:
        """All the shards, in order."""
        return (load(self._shard(index)) for index in range(count))

    def remove(self) -> None:
        """Delete the shards and then the manifest, and the folder if nothing else is in it."""
        for path in sorted(self.folder.iterdir(), reverse=True):
            if _OWN.fullmatch(path.name):
                path.unlink()
        with suppress(OSError):
            self.folder.rmdir()
