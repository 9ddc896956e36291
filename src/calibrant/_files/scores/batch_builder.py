"""Collecting scores document by document, as the readers of other tools' files find them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._core.columns import CHUNK_ROWS, Columns
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin

NATURAL_LOGS = "natural-log probabilities"


def logprob_of(value: float | str) -> float:
    """A number, or a string of one, that can be a log-probability."""
    if isinstance(value, bool) or math.isnan(number := float(value)):
        raise CalibrantError(f"{quote(value)} is not a log-probability; score that input again")
    if number > 0:
        raise CalibrantError(
            f"the log-probability {number} is positive; if the server returned logits, ask for log-probabilities"
        )
    return number


@contextmanager
def expecting(where: str, kind: str) -> Iterator[None]:
    """Report a record that lacks the keys or types of its format."""
    try:
        yield
    except CalibrantError as error:
        raise CalibrantError(f"{where}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        what = f"no key {error}" if isinstance(error, KeyError) else first_line(error)
        raise CalibrantError(
            f"{where} is not laid out as {kind} writes it ({what}); mend it, or see --format"
        ) from error


class BatchBuilder:
    """Rows waiting to become a batch. Any checksums are of the kind `digest`."""

    def __init__(self, digest: str = "") -> None:
        self._digest = digest
        self._clear()

    def _clear(self) -> None:
        self._logprob, self._nbytes, self._checksums = list[float](), list[float](), list[float]()
        self._documents, self._text = list[str](), list[str]()

    def add(
        self,
        document: str,
        logprob: Sequence[float],
        text: Sequence[str] | None = None,
        nbytes: Sequence[float] = (),
        checksums: Sequence[float] = (),
    ) -> None:
        """Add one document's rows. NaN marks a censored value."""
        self._logprob += logprob
        self._documents += [document] * len(logprob)
        self._text += text or ()
        self._nbytes += nbytes
        self._checksums += checksums

    def __len__(self) -> int:
        return len(self._logprob)

    @property
    def full(self) -> bool:
        return len(self) >= CHUNK_ROWS

    def take(self, origin: Origin) -> Scores:
        """The rows so far. A column that some of them lack is left out."""
        if not len(self):
            raise CalibrantError("it holds no log-probabilities; ask the tool that wrote it to include them")
        columns = Columns(
            logprob=np.array(self._logprob, np.float64),
            documents=np.array(self._documents, object),
            text=np.array(self._text, object) if len(self._text) == len(self) else None,
            nbytes=np.array(self._nbytes, np.float64) if len(self._nbytes) == len(self) else None,
            digests={self._digest: np.array(self._checksums)} if len(self._checksums) == len(self) else {},
        )
        self._clear()
        return Scores.of(columns, None, origin)
