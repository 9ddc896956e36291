"""Sequences that are kept in a temporary file, so that they take no memory until they are read."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Generic, TypeVar

from calibrant._base.errors import CalibrantError
from calibrant._core.scores import Scores, ScoreStream
from calibrant._core.totals import Totals

T = TypeVar("T")


class Spool(Generic[T]):
    """A sequence that is written to the disk when it is made, and can be read any number of times.

    Its file has no name, and is deleted with this object.
    """

    def __init__(self, items: Iterable[T]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = []
        for item in items:
            self._starts.append(self._file.tell())
            try:
                pickle.dump(item, self._file)
                self._file.flush()
            except OSError as error:
                raise CalibrantError(
                    f"cannot write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to a folder with room"
                ) from error

    def __iter__(self) -> Iterator[T]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)


def spool_scores(batches: Iterable[Scores]) -> Iterator[Scores]:
    """Write all of a model's rows to the disk now, and return an iterator that reads them back.

    The first chunk carries the totals of them all.
    """
    stream = ScoreStream(batches)
    chunks = Spool(stream.chunks())
    return map(Scores.from_parts, chunks, chain([stream.totals], repeat(Totals())))
