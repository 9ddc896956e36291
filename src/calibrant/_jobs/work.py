"""The data as one model takes it, in shards. None of this needs the model's weights."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from calibrant._base.errors import CalibrantError
from calibrant._base.options import DOCUMENTS
from calibrant._files.data.dataset import Dataset
from calibrant._files.data.reading import Data
from calibrant._jobs import worker
from calibrant._jobs.runners import Runner, in_order
from calibrant._jobs.sources import Source
from calibrant._text.streams import JoinedText
from calibrant._text.windows import TokenizedShard

_CHARACTERS_A_TOKEN = 4
_CUT_INTO_LINES = (
    "The data looks like running text cut into lines, and each line was scored with no context from the others. For "
    "figures like those that are published, pass --protocol joined or --protocol llama.cpp. Or give whole documents, "
    "as JSON Lines or as a folder of files."
)


@contextmanager
def turn_on(runner: Runner) -> Iterator[worker.Turn]:
    turn = worker.Turn(uuid.uuid4().hex, runner.local)
    try:
        yield turn
    finally:
        worker.release(turn)


def _unweighted(data: Data) -> Data:
    if data.weights is not None:
        raise CalibrantError("a language model's texts cannot be weighted; pass --weight-column none")
    return data


class Work:
    def __init__(self, source: Source, data: Dataset, runner: Runner, turn: worker.Turn, windows: int | None) -> None:
        """Of a stream, only the first `windows` are taken."""
        self.source, self.data, self.runner, self.turn = source, data, runner, turn
        self.stream: JoinedText | None = None  # under a protocol that joins the texts
        self.notes: tuple[str, ...] = (_CUT_INTO_LINES,) if data.cut_into_lines and source.scores_tokens() else ()
        if source.scores_tokens() and source.method()["protocol"] != DOCUMENTS:
            whole = _unweighted(Data.concat(data))
            labels = np.zeros(len(whole), np.int64) if data.cut_into_lines else whole.labels
            self.stream = runner.call(
                partial(worker.join, turn, source, whole.outcomes, labels, whole.splitting)
            ).first(windows)
            self.notes = whole.notes

    def shards(self, characters: int) -> Iterator[tuple[Data | TokenizedShard, float]]:
        """Each with its share of the work."""
        if self.stream is not None:
            return self.scripts(characters)
        return ((shard, shard.sizes().sum() / self.data.characters) for shard in self.data.shards(characters))

    def scripts(self, characters: int) -> Iterator[tuple[TokenizedShard, float]]:
        """The same for a language model, already cut into tokens, whose rows are numbered through all the data."""
        if self.stream is not None:
            numbers = np.arange(len(self.stream))
            step = max(characters // (_CHARACTERS_A_TOKEN * self.stream.window), 1)
            for chosen in np.split(numbers, numbers[step::step]):
                yield self.stream.script(chosen, counted=not chosen[0]), len(chosen) / len(numbers)
            return
        tasks = (
            partial(worker.script, self.turn, self.source, _unweighted(own)) for own in self.data.shards(characters)
        )
        done = 0
        for script, (_, share) in zip(in_order(self.runner.run(tasks)), self.shards(characters), strict=True):
            yield replace(script, numbers=script.numbers + done), share
            done += len(script.numbers)

    def method(self) -> dict[str, object]:
        return self.runner.call(partial(worker.method, self.turn, self.source, self.data.kinds))
