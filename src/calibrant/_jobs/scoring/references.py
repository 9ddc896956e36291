"""From `--reference` to what models are scored against."""

import importlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ModelOptions, PathLike, ReadOptions
from calibrant._core.reference import ReferenceDistribution, ReferenceId, SketchSpec
from calibrant._core.scores import write_scores
from calibrant._files.models.saved_reference import SavedReference
from calibrant._jobs.scoring.checkpoints import Checkpoint
from calibrant._jobs.scoring.jobs import TokenJob
from calibrant._jobs.sources import Source, parse_one_source
from calibrant._models.reference import NOT_A_TABLE
from calibrant._models.table import Table, table_of_model
from calibrant._report.views.terminal import progress_bar
from calibrant._text.fingerprints import InputFingerprint
from calibrant._text.reference import Reference, reference_id_from_settings
from calibrant._text.windows import TokenizedShard

# The modules whose `open_reference(path, name) -> Reference | None` opens a file that holds a reference.
REFERENCE_READERS = ["calibrant._files.models.llama_base", "calibrant._files.models.saved_reference"]


def parse_reference(given: PathLike | None, model: ModelOptions, read: ReadOptions) -> Source | None:
    """Return the source that `--reference` names, if it was given."""
    if given is None:
        return None
    source = parse_one_source(os.fspath(given), model, replace(read, map=None))
    if source.read_options.map:
        raise CalibrantError("a reference takes no map; save its mapped logits, and give those")
    return source


def open_reference_file(source: Source | None) -> Reference | None:
    """Open a reference that was scored earlier, or return None if the source is not such a file."""
    if source is None or source.has_backend or not os.path.isfile(source.where):
        return None
    readers = map(importlib.import_module, REFERENCE_READERS)
    return next(filter(None, (reader.open_reference(source.where, source.name) for reader in readers)), None)


def require_sketch_size(reference: Reference, wanted: SketchSpec) -> None:
    """Refuse a size of sketch that differs from the one that the reference was kept with."""
    if reference.id.sketch not in (None, wanted.sketch):
        raise CalibrantError(
            f"{quote(reference.id.name, 200)} was kept as a sketch of {reference.id.sketch} entries; leave out "
            "--sketch, or give it to `calibrant score --keep-distribution`"
        )


def load_reference_table(source: Source, models: Sequence[Source]) -> Table:
    """Load the table that models of whole outcomes are measured from. Refuse it if any is a language model."""
    if any(model.is_language_model() for model in models):
        raise CalibrantError(
            f"{quote(source.where, 200)} is no reference for a language model; give another language model, a file "
            "from `calibrant score --keep-distribution`, or llama.cpp's base file"
        )
    if (table := table_of_model(source.load().model)) is None:
        raise CalibrantError(f"{source.where}: {NOT_A_TABLE}")
    return table


class ModelReference(Reference):
    """A language model as the reference. It scores each shard when that is asked for, unless it has scored ahead."""

    def __init__(self, job: TokenJob) -> None:
        self._job = job
        self._saved: SavedReference | None = None
        # The last shard's row numbers and distributions are kept, as each model asks for the same rows in turn.
        self._latest: tuple[bytes, ReferenceDistribution] | None = None

    @cached_property
    def id(self) -> ReferenceId:
        return reference_id_from_settings(self._job.name, self._job.origin.settings)

    @cached_property
    def _fingerprint(self) -> InputFingerprint:
        return self._job.fingerprint()

    def fingerprint(self, start: int | None) -> InputFingerprint:
        return self._fingerprint

    def score_ahead(self, path: Path, checkpoint: Checkpoint | None) -> None:
        """Score all the data into a file and free the model, so that it has left memory before another is loaded."""
        with progress_bar(self._job.name) as progress:
            write_scores(path, self._job.scores(checkpoint, progress))
        self._saved = SavedReference(path, self._job.name)
        self._job.lease.release()

    def take(self, shard: TokenizedShard) -> ReferenceDistribution:
        if self._saved is not None:
            return self._saved.take(shard)
        if self._latest is None or self._latest[0] != shard.numbers.tobytes():
            columns = self._job.runner.call(self._job.task(shard)).columns
            assert columns.distribution is not None
            self._latest = shard.numbers.tobytes(), columns.distribution._replace(logprob=columns.logprob)
        return self._latest[1]
