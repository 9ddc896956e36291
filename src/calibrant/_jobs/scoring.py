"""Scoring models on data, shard by shard."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from calibrant._analysis.summary.stream import rechunk, summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._core.batch import Batch, Origin
from calibrant._core.fields import NO_SLICES
from calibrant._core.formula import Formula
from calibrant._core.losses import exponents
from calibrant._core.parquet import write_scores
from calibrant._core.reference import SketchSpec
from calibrant._files.data.dataset import Dataset
from calibrant._files.data.reading import Data
from calibrant._jobs import worker
from calibrant._jobs.checkpoints import Checkpoint
from calibrant._jobs.runners import Runner, Task, in_order
from calibrant._jobs.sources import Source
from calibrant._jobs.spool import Spool
from calibrant._jobs.work import Work, turn_on
from calibrant._models.listing import Listing
from calibrant._models.protocols import Progress
from calibrant._report.terminal import progress_bar
from calibrant._text.referring import Reference, ReferenceRows, Role, rows_at_a_time
from calibrant._text.windows import TokenizedShard


class KnownTable(NamedTuple):
    """The reference of models of whole outcomes."""

    name: str
    listing: Listing


Purpose: TypeAlias = SketchSpec | Reference | KnownTable | None  # to be a reference, or to be set against one


def windows_of(purpose: Purpose) -> int | None:
    return None if isinstance(purpose, SketchSpec | KnownTable | None) else purpose.windows


class Job:
    """Scoring one model on some data."""

    def __init__(self, work: Work, losses: Sequence[Formula], purpose: Purpose) -> None:
        self.work, self.losses, self.source, self.data, self.runner = work, losses, work.source, work.data, work.runner
        self.model = self.runner.call(partial(worker.describe, work.turn, self.source, self.data.kinds))
        self._against, self._purpose = None, None if isinstance(purpose, KnownTable) else purpose
        if isinstance(purpose, KnownTable):
            self._against = self.runner.call(
                partial(worker.score_table, work.turn, self.source, purpose.listing, purpose.name)
            )
        if isinstance(purpose, SketchSpec):
            self.model.settings.update(purpose.settings(), tokens=work.method()["tokens"])

    def task(self, shard: Data | TokenizedShard, progress: Progress | None = None) -> Task[Batch]:
        rest = exponents(self.losses), progress if self.runner.local else None
        if isinstance(shard, Data):
            return partial(worker.score_shard, self.work.turn, self.source, shard, *rest)
        purpose = self._purpose
        role: Role | None = (
            purpose if isinstance(purpose, SketchSpec | None) else ReferenceRows(purpose.referent, purpose.take(shard))
        )
        return partial(worker.score_script, self.work.turn, self.source, shard, role, *rest)

    @property
    def rows_at_a_time(self) -> int | None:
        """With a reference, so that its rows fit in memory however long a document is."""
        if self._purpose is None:
            return None
        sketch = (self._purpose if isinstance(self._purpose, SketchSpec) else self._purpose.referent).sketch
        return rows_at_a_time(sketch, self.model.vocabulary)

    @cached_property
    def _scripts(self) -> Spool[tuple[TokenizedShard, float]]:
        """They are all made first and wait on the disk, as a worker that is scoring has no time to make the next."""
        return Spool(
            (part, share * len(part.numbers) / max(len(script.numbers), 1))
            for script, share in self.work.scripts(self.model.shard_characters)
            for part in script.parts(self.rows_at_a_time or 1)
        )

    def shards(self) -> Iterator[tuple[Data | TokenizedShard, float]]:
        """Each with its share of the work."""
        return self.work.shards(self.model.shard_characters) if self._purpose is None else iter(self._scripts)

    def _fields(self, shard: Data | TokenizedShard) -> Mapping[str, Array]:
        """As they are now. Those that were not asked for may have changed since a shard was kept."""
        if isinstance(shard, Data) and self.source.scores_tokens():
            shard = self.runner.call(partial(worker.script, self.work.turn, self.source, shard))
        return shard.fields if isinstance(shard, Data) else shard.all_fields()

    def stamped(self, batch: Batch) -> Batch:
        """Scores that record what is needed to make them again."""
        settings = {**self.model.settings, **({} if self.work.stream is None else self.work.stream.origin.settings)}
        settings |= {"data": self.data.name, "data_checksum": self.data.checksum}
        batch = batch.noting(Origin(self.work.notes))
        left_out = batch.origin.source.left_out if batch.origin.source else {}
        source = replace(self.model.source, left_out=left_out, data=self.data.source)
        origin = replace(batch.origin, settings=settings, source=source)
        return replace(batch, origin=origin, against=self._against if self._purpose is None else batch.against)

    def scores(self, checkpoint: Checkpoint | None, progress: Progress) -> Iterator[Batch]:
        """Every shard's scores in order, from the checkpoint where it has them."""
        kept: set[int] = set()
        if checkpoint is not None:
            identity = {**self.model.settings, "data": self.data.checksum, "shard": self.model.shard_characters}
            if (asked := self.data.asked) != NO_SLICES:
                identity |= {"by": sorted(asked.names()), "fields": self.data.fields_checksum}
            if not isinstance(self._purpose, SketchSpec | None):
                referent = self._purpose.referent
                identity |= {"reference": referent.identity, "sketch": referent.sketch, "seed": referent.seed}
            self.losses, kept = checkpoint.open(identity, self.losses), checkpoint.finished()
        todo: list[tuple[int, float]] = []  # each task's shard, and its share of the data
        done = 0.0

        def within(share: float, part: float) -> None:
            progress(done + share * part)

        def tasks() -> Iterator[Task[Batch]]:
            nonlocal done
            for index, (shard, share) in enumerate(self.shards()):
                if index in kept:
                    done += share
                else:
                    todo.append((index, share))
                    yield self.task(shard, partial(within, share))

        def finished() -> Iterator[tuple[int, Batch]]:
            nonlocal done
            for number, batch in self.runner.run(tasks()):
                index, share = todo[number]
                done += share
                progress(done)
                yield index, self.stamped(batch)

        if checkpoint is None:
            yield from in_order(finished())
            return
        for index, batch in finished():
            checkpoint.keep(index, batch)
        saved = zip(checkpoint.shards(len(kept) + len(todo)), self.shards(), strict=True)
        for index, (batch, (shard, _)) in enumerate(saved):
            if index in kept:
                batch = replace(batch, columns=replace(batch.columns, fields=self._fields(shard)))
            # A shard of the first release has no record of what a tokenizer loses.
            if batch.origin.source is None and isinstance(shard, Data):
                batch = batch.noting(self.runner.call(partial(worker.tokenising, self.work.turn, self.source, shard)))
            yield self.stamped(batch)


@contextmanager
def loaded(
    sources: Sequence[Source], data: Dataset, losses: Sequence[Formula], runner: Runner, purpose: Purpose
) -> Iterator[list[Job]]:
    """Jobs whose models are in memory together. Workers free them when the next are loaded."""
    with turn_on(runner) as turn:
        yield [Job(Work(source, data, runner, turn, windows_of(purpose)), losses, purpose) for source in sources]


def check_models(sources: Sequence[Source], data: Dataset, runner: Runner) -> None:
    """Open each language model without its weights, and put every prompt through it, before any is scored."""
    plain = all(isinstance(row, str) for row in data.kinds)
    for source in sources[1:] if plain else sources:  # the first is opened next anyway
        if source.is_language_model():
            shards = [next(iter(data))[:1]] if plain else data.shards(worker.SHARD_CHARACTERS)
            with turn_on(runner) as turn:
                list(runner.run(partial(worker.check, turn, source, shard) for shard in shards))


def summarise_models(
    sources: list[Source],
    data: Dataset,
    losses: Sequence[Formula],
    runner: Runner,
    stores: dict[Source | None, Checkpoint],
    purpose: Purpose,
) -> Summary:
    """Language models are large and their scores have documents, so each is loaded, scored and freed in turn.

    Their scores wait on the disk, to be set side by side.
    """
    by_token = {source.scores_tokens() for source in sources}
    if len(by_token) > 1:
        raise CalibrantError(
            "a language model is scored token by token, and cannot be paired with a model of whole strings; "
            "evaluate them apart and compare bits per byte"
        )
    check_models(sources, data, runner)
    streams: dict[str, Iterable[Batch]] = {}
    *earlier, last = [[source] for source in sources] if by_token.pop() else [sources]
    for (source,) in earlier:
        with progress_bar(source.name) as progress, loaded([source], data, losses, runner, purpose) as (job,):
            streams[source.name] = Spool(rechunk(job.scores(stores.get(source), progress)))
    with (
        progress_bar(last[0].name if len(last) == 1 else "scoring") as progress,
        loaded(last, data, losses, runner, purpose) as jobs,
    ):
        streams |= {job.source.name: job.scores(stores.get(job.source), progress) for job in jobs}
        return summarise_all(streams, losses, data.asked.fields)


def save_scores(
    source: Source,
    data: Dataset,
    losses: Sequence[Formula],
    runner: Runner,
    output: Path,
    checkpoint: Checkpoint | None,
    purpose: Purpose,
) -> Origin:
    """Write one model's scores to a file, by way of any checkpoint."""
    check_models([source], data, runner)
    with progress_bar(source.name) as progress, loaded([source], data, losses, runner, purpose) as jobs:
        return write_scores(output, jobs[0].scores(checkpoint, progress))
