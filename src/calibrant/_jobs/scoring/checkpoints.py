"""Finished shards on disk, from which a killed run carries on."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from calibrant._base import storage
from calibrant._base.errors import CalibrantError
from calibrant._base.migrations import is_trusted_shard, predates_fingerprint, upgrade_settings
from calibrant._base.outputs import hold_lock
from calibrant._core import parquet
from calibrant._core.losses import Loss, power_sum_exponents, resolve_losses
from calibrant._core.scores import Scores, read_saved_scores, write_scores

_MANIFEST = "manifest.json"
_CHECKPOINT_FILE = re.compile(r"\.?(manifest\.json|shard-(\d+)\.parquet)(\.\w+\.tmp)?")


class Checkpoint:
    """A folder of shards, with a manifest of what they are the scores of."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _shard_path(self, index: int) -> Path:
        return self.folder / f"shard-{index:06d}.parquet"

    def _written_shards(self) -> set[int]:
        """Return the numbers of the shards that have a file."""
        return {
            int(match[2])
            for path in self.folder.glob("shard-*.parquet")
            if (match := _CHECKPOINT_FILE.fullmatch(path.name))
        }

    def finished(self) -> set[int]:
        """Return the numbers of the shards that are there and need not be scored again."""
        return {index for index in self._written_shards() if self._is_trusted(index)}

    def _is_trusted(self, index: int) -> bool:
        """Return whether a shard can be reused, which those of an early release cannot."""
        with parquet.open_parquet(self._shard_path(index)) as file:
            return is_trusted_shard(parquet.read_scores_header(file))

    def open(self, identity: dict[str, object], losses: Sequence[Loss]) -> list[Loss]:
        """Write the manifest, or refuse one of another identity, and return the non-local losses to score for.

        A non-local loss needs sums from every shard. So a resumed run keeps the manifest's losses, and is refused if it
        needs any other sums.
        """
        non_local = [loss.name for loss in losses if loss.power_sum_term]
        current = json.loads(json.dumps({"format": storage.FORMAT, **identity, "losses": non_local}))
        manifest = self.folder / _MANIFEST
        if manifest.exists() and self._is_unverifiable(current):
            self.clear()
        if not self._written_shards():
            storage.write_text(manifest, json.dumps(current, indent=1))
        with storage.report_read_errors(manifest):
            saved = upgrade_settings(json.loads(manifest.read_bytes()))
            storage.check_format(saved)
            # Format 1 may name local losses here too.
            saved_losses = [loss for loss in resolve_losses(saved["losses"]) if loss.power_sum_term]
        if set(power_sum_exponents(losses)) <= set(power_sum_exponents(saved_losses)):
            current["losses"] = saved["losses"]
        if changed := sorted(key for key in current.keys() | saved.keys() if current.get(key) != saved.get(key)):
            changes = "; ".join(f"{key} was {saved.get(key)} and is now {current.get(key)}" for key in changed)
            raise CalibrantError(
                f"{self.folder} holds a different run ({changes}). Repeat that run's command, or delete the folder"
            )
        return saved_losses

    def _is_unverifiable(self, current: dict[str, object]) -> bool:
        """Return whether it is of the same weights and data, but from a release that recorded too little to be sure."""
        with storage.report_read_errors(self.folder / _MANIFEST):
            saved = json.loads((self.folder / _MANIFEST).read_bytes())
            storage.check_format(saved)
        return predates_fingerprint(saved) and all(saved.get(key) == current.get(key) for key in ("weights", "data"))

    def keep(self, index: int, batch: Scores) -> None:
        """Save one finished shard."""
        write_scores(self._shard_path(index), [batch])

    def shards(self, count: int) -> Iterator[Scores]:
        """Yield the scores of the first `count` shards."""
        return (Scores.concat(read_saved_scores(self._shard_path(index))) for index in range(count))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Create and lock the folder. If the run stops, add a note to its error that the finished shards are kept."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CalibrantError(f"cannot create {self.folder}: {error.strerror}; choose another place") from error
        try:
            with hold_lock(self.folder / ".lock", self.folder):
                yield
        except (CalibrantError, KeyboardInterrupt) as error:
            if count := len(self._written_shards()):
                error.add_note(f"{count} finished shard(s) are kept in {self.folder}")
            raise
        finally:
            with suppress(OSError):
                self.folder.rmdir()  # if it is empty

    def clear(self) -> None:
        """Delete the shards and then the manifest."""
        for path in sorted(self.folder.iterdir(), reverse=True):
            if _CHECKPOINT_FILE.fullmatch(path.name):
                path.unlink()
