"""Scoring a model on data, shard by shard."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant._arrays import Array, encode
from calibrant._errors import CalibrantError
from calibrant._files.data import Data, read_data
from calibrant._files.options import Reading
from calibrant._files.scores import expand
from calibrant._jobs.checkpoints import Checkpoint
from calibrant._jobs.runners import Runner, Task, in_order
from calibrant._jobs.sources import Source
from calibrant._models.logit_map import LogitMap
from calibrant._models.scoring import score
from calibrant._models.table import Table
from calibrant._scores import Origin, Scores
from calibrant._spectrum import Spectrum

SHARD_CHARACTERS = 1 << 14  # for a language model on a CPU
_OTHER_CHARACTERS = 1 << 22
_HELD_BYTES = 64 << 20


class Dataset:
    """Data that is read through once first, so that a fault in it shows before any model runs."""

    def __init__(self, pattern: str, how: Reading) -> None:
        self.pattern, self._how = pattern, how
        large = all(map(os.path.isfile, expand(pattern))) and sum(map(os.path.getsize, expand(pattern))) > _HELD_BYTES
        self._held = None if large else Data.concat(read_data(pattern, how))
        self.characters, checksum = 0, hashlib.sha256()
        for batch in self:
            self.characters += int(_sizes(batch).sum())
            checksum.update(encode(json.dumps([np.asarray(column).tolist() for column in vars(batch).values()][:-1])))
        self.checksum = checksum.hexdigest()[:16]

    def __iter__(self) -> Iterator[Data]:
        return read_data(self.pattern, self._how) if self._held is None else iter([self._held])


def _sizes(data: Data) -> Array:
    return np.fromiter(map(len, data.outcomes), np.int64, len(data)) + 1


def cut(batches: Iterable[Data], characters: int) -> Iterator[Data]:
    """Shards of about this many characters."""
    for batch in batches:
        sizes = _sizes(batch)
        starts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // characters, prepend=-1))
        yield from (batch[start:stop] for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True))


class Scorer:
    """A loaded model. Its spectrum, if it has one for the whole domain, is found once."""

    def __init__(self, source: Source) -> None:
        self.model, self._samples = source.model(), source.running.samples
        self._spectrum: Spectrum | None = None
        if isinstance(self.model, LogitMap):
            raise CalibrantError(
                f"{source.where} is a map of logits, not a model; evaluate a file of logits with --map"
            )
        if source.running.first_tokens is not None:
            if not hasattr(self.model, "first_tokens"):
                raise CalibrantError(f"--first-tokens is for hf: models, and {source.name} is not one")
            self.model = self.model.first_tokens(source.running.first_tokens)
        self.tokens = hasattr(self.model, "_score_tokens")

    def __call__(self, data: Data, losses: tuple[str, ...]) -> Scores:
        documents = data.ids if data.documents is None and self.tokens else data.documents
        fresh = self.tokens or self._spectrum is None or isinstance(self.model, Table)
        scores = score(
            self.model,
            outcomes_for(self.model, data),
            **data.weighting,
            documents=documents,
            spectrum=fresh,
            samples=self._samples,
            losses=losses,
        )
        scores._spectrum = self._spectrum = scores._spectrum if fresh else self._spectrum
        scores._origin += Origin(data.notes)
        return scores


def outcomes_for(model: Any, data: Data) -> Array:
    """The data's outcomes, which files hold as text, as integers for a table of integers."""
    if not isinstance(model, Table) or model._outcomes.dtype == object:
        return data.outcomes
    return np.array(
        [
            int(text) if text.isascii() and text.removeprefix("-").isdigit() and len(text) < 19 else text
            for text in data.outcomes
        ],
        object,
    )


# Each worker keeps the models of the run that it is serving.
_loaded: dict[Source, Scorer] = {}
_run = [""]
_lock = threading.Lock()


def _scorer(run: str, source: Source) -> Scorer:
    if _run[0] != run:
        _loaded.clear()
        _run[0] = run
    if source not in _loaded:
        _loaded[source] = Scorer(source)
    return _loaded[source]


def _describe(run: str, source: Source) -> tuple[dict[str, Any], int, bool]:
    """What identifies the model, the size of a shard for it, and whether it is scored token by token."""
    with _lock:
        scorer = _scorer(run, source)
    if hasattr(scorer.model, "_settings"):
        size = SHARD_CHARACTERS * (16 if scorer.model._accelerated else 1) if scorer.tokens else _OTHER_CHARACTERS
        return scorer.model._settings(), size, scorer.tokens
    header, arrays = scorer.model._state()
    checksum = hashlib.sha256(json.dumps(header).encode())
    for array in arrays.values():
        checksum.update(array.tobytes())
    return {"model": source.where, "weights": checksum.hexdigest()[:16]}, _OTHER_CHARACTERS, False


def _score(
    run: str, source: Source, data: Data, losses: tuple[str, ...], advance: Callable[[float], object] | None
) -> Scores:
    with _lock:
        scorer = _scorer(run, source)
        if scorer.tokens and advance:
            scorer.model._advance = advance
        return scorer(data, losses)


@dataclass
class Job:
    """Scoring one model. Jobs with the same `run` share the workers' memory; a new run frees it."""

    source: Source
    runner: Runner
    losses: tuple[str, ...]
    run: str

    def __post_init__(self) -> None:
        self.settings, self.shard_characters, self.tokens = self.runner.call(_describe, self.run, self.source)
        if self.source.running.samples:
            self.settings["samples"] = self.source.running.samples

    def task(self, shard: Data, advance: Callable[[float], object] | None = None) -> Task:
        """The task that scores one shard."""
        return _score, (self.run, self.source, shard, self.losses, advance if self.runner.local else None)

    def stamped(self, scores: Scores, data: Dataset) -> Scores:
        """Scores that record what is needed to make them again."""
        scores._origin = replace(
            scores._origin, settings={**self.settings, "data": data.pattern, "data_checksum": data.checksum}
        )
        return scores

    def scores(
        self, data: Dataset, checkpoint: Checkpoint | None, progress: Callable[[float], object]
    ) -> Iterator[Scores]:
        """Every shard's scores in order, from the checkpoint where it has them. `progress` gets the share done."""
        kept = (
            checkpoint.open(
                {**self.settings, "data": data.checksum, "losses": self.losses, "shard": self.shard_characters}
            )
            if checkpoint
            else set()
        )
        todo: list[tuple[int, int]] = []
        done = partial = 0.0

        def advance(characters: float) -> None:
            nonlocal partial
            partial += characters
            progress((done + partial) / data.characters)

        def tasks() -> Iterator[Task]:
            nonlocal done
            for index, shard in enumerate(cut(data, self.shard_characters)):
                if index in kept:
                    done += _sizes(shard).sum()
                else:
                    todo.append((index, _sizes(shard).sum()))
                    yield self.task(shard, advance)

        def finished() -> Iterator[tuple[int, Scores]]:
            nonlocal done, partial
            for number, scores in self.runner.run(tasks()):
                done, partial = done + todo[number][1], 0.0
                advance(0)
                yield todo[number][0], self.stamped(scores, data)

        if checkpoint is None:
            yield from in_order(finished())
            return
        for index, scores in finished():
            checkpoint.keep(index, scores)
        yield from checkpoint.shards(len(kept) + len(todo))
