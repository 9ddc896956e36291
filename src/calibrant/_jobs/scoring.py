"""Scoring models on data, shard by shard."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from calibrant._analysis.stream import summarise_all
from calibrant._analysis.summary import Summary
from calibrant._base.errors import CalibrantError
from calibrant._base.options import DOCUMENTS
from calibrant._core.batch import Batch, Origin
from calibrant._core.formula import Formula
from calibrant._core.losses import exponents
from calibrant._core.parquet import write_scores
from calibrant._files.data import Data
from calibrant._files.dataset import Dataset
from calibrant._jobs import worker
from calibrant._jobs.checkpoints import Checkpoint
from calibrant._jobs.runners import Runner, Task, in_order
from calibrant._jobs.sources import Source
from calibrant._models.abilities import Progress
from calibrant._report.terminal import progress_bar
from calibrant._text.streams import Stream
from calibrant._text.windows import Script

_CHARACTERS_A_TOKEN = 4
_CUT_INTO_LINES = (
    "The data looks like running text cut into lines, and each line was scored with no context from the others. For "
    "figures like those that are published, pass --protocol joined or --protocol llama.cpp. Or give whole documents, "
    "as JSON Lines or as a folder of files."
)


class Job:
    """Scoring one model on some data."""

    def __init__(
        self, source: Source, data: Dataset, losses: Sequence[Formula], runner: Runner, turn: worker.Turn
    ) -> None:
        self.source, self.data, self.losses, self.runner, self._turn = source, data, losses, runner, turn
        self.model = runner.call(partial(worker.describe, turn, source, data.kinds))
        self.stream: Stream | None = None  # under a protocol that joins the texts
        self._notes: tuple[str, ...] = (_CUT_INTO_LINES,) if data.cut_into_lines and source.scores_tokens() else ()
        if self.model.settings.get("protocol", DOCUMENTS) != DOCUMENTS:
            whole = Data.concat(data)
            if whole.weights is not None:
                raise CalibrantError("a language model's texts cannot be weighted; pass --weight-column none")
            labels = np.zeros(len(whole), np.int64) if data.cut_into_lines else whole.labels
            self.stream = runner.call(partial(worker.join, turn, source, whole.outcomes, labels))
            self._notes = whole.notes

    def task(self, shard: Data | Script, progress: Progress | None = None) -> Task[Batch]:
        rest = exponents(self.losses), progress if self.runner.local else None
        if isinstance(shard, Script):
            return partial(worker.score_script, self._turn, self.source, shard, *rest)
        return partial(worker.score_shard, self._turn, self.source, shard, *rest)

    def shards(self) -> Iterator[tuple[Data | Script, float]]:
        """Each with its share of the work."""
        if self.stream is None:
            for shard in self.data.shards(self.model.shard_characters):
                yield shard, shard.sizes().sum() / self.data.characters
            return
        numbers = np.arange(len(self.stream))
        step = max(self.model.shard_characters // (_CHARACTERS_A_TOKEN * self.stream.window), 1)
        for chosen in np.split(numbers, numbers[step::step]):
            yield self.stream.script(chosen, counted=not chosen[0]), len(chosen) / len(numbers)

    def stamped(self, batch: Batch) -> Batch:
        """Scores that record what is needed to make them again."""
        settings = {**self.model.settings, **({} if self.stream is None else self.stream.origin.settings)}
        settings |= {"data": self.data.name, "data_checksum": self.data.checksum}
        batch = batch.noting(Origin(self._notes))
        left_out = batch.origin.source.left_out if batch.origin.source else {}
        source = replace(self.model.source, left_out=left_out, data=self.data.source)
        return replace(batch, origin=replace(batch.origin, settings=settings, source=source))

    def scores(self, checkpoint: Checkpoint | None, progress: Progress) -> Iterator[Batch]:
        """Every shard's scores in order, from the checkpoint where it has them."""
        kept: set[int] = set()
        if checkpoint is not None:
            identity = {**self.model.settings, "data": self.data.checksum, "shard": self.model.shard_characters}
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
        for batch, (shard, _) in zip(checkpoint.shards(len(kept) + len(todo)), self.shards(), strict=True):
            # A shard of the first release has no record of what a tokenizer loses.
            if batch.origin.source is None and isinstance(shard, Data):
                batch = batch.noting(self.runner.call(partial(worker.tokenising, self._turn, self.source, shard)))
            yield self.stamped(batch)


@contextmanager
def _turn(runner: Runner) -> Iterator[worker.Turn]:
    turn = worker.Turn(uuid.uuid4().hex, runner.local)
    try:
        yield turn
    finally:
        worker.release(turn)


@contextmanager
def loaded(sources: Sequence[Source], data: Dataset, losses: Sequence[Formula], runner: Runner) -> Iterator[list[Job]]:
    """Jobs whose models are in memory together. Workers free them when the next are loaded."""
    with _turn(runner) as turn:
        yield [Job(source, data, losses, runner, turn) for source in sources]


def check_models(sources: Sequence[Source], data: Dataset, runner: Runner) -> None:
    """Open each language model without its weights, and put every prompt through it, before any is scored."""
    plain = all(isinstance(row, str) for row in data.kinds)
    for source in sources[1:] if plain else sources:  # the first is opened next anyway
        if source.is_language_model():
            shards = [next(iter(data))[:1]] if plain else data.shards(worker.SHARD_CHARACTERS)
            with _turn(runner) as turn:
                list(runner.run(partial(worker.check, turn, source, shard) for shard in shards))


def summarise_models(
    sources: list[Source], data: Dataset, losses: Sequence[Formula], runner: Runner, stores: dict[Source, Checkpoint]
) -> Summary:
    """Language models are large and their scores have documents, so each is loaded, scored and freed in turn."""
    by_token = {source.scores_tokens() for source in sources}
    if len(by_token) > 1:
        raise CalibrantError(
            "a language model is scored token by token, and cannot be paired with a model of whole strings; "
            "evaluate them apart and compare bits per byte"
        )
    check_models(sources, data, runner)
    total = Summary()
    for group in [[source] for source in sources] if by_token.pop() else [sources]:
        label = group[0].name if len(group) == 1 else "scoring"
        with progress_bar(label) as progress, loaded(group, data, losses, runner) as jobs:
            streams = {job.source.name: job.scores(stores.get(job.source), progress) for job in jobs}
            total += summarise_all(streams, losses, compared=len(sources) > 1)
    return total


def save_scores(
    source: Source, data: Dataset, losses: Sequence[Formula], runner: Runner, output: Path, checkpoint: Checkpoint
) -> Origin:
    """Write one model's scores to a file, by way of a checkpoint that is then cleared."""
    check_models([source], data, runner)
    with progress_bar(source.name) as progress, loaded([source], data, losses, runner) as jobs:
        origin = write_scores(output, jobs[0].scores(checkpoint, progress))
    checkpoint.clear()
    return origin
