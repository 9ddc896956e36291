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


def parse_logprob(value: float | str) -> float:
    """Return a number, or a string of one, as a float. Refuse it if it cannot be a log-probability."""
    number = float(value)
    if isinstance(value, bool) or math.isnan(number):
        raise CalibrantError(f"{quote(value)} is not a log-probability; score that input again")
    if number > 0:
        raise CalibrantError(
            f"the log-probability {number} is positive; if the server returned logits, ask for log-probabilities"
        )
    return number


@contextmanager
def explain_bad_record(where: str, tool: str) -> Iterator[None]:
    """Report any error in the block as a fault of the record at `where`, such as a key that `tool` always writes."""
    try:
        yield
    except CalibrantError as error:
        raise CalibrantError(f"{where}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"no key {error}" if isinstance(error, KeyError) else first_line(error)
        raise CalibrantError(
            f"{where} is not laid out as {tool} writes it ({cause}); mend it, or see --format"
        ) from error


class BatchBuilder:
    """Rows that are waiting to become a batch of scores. Their checksums, if any, are kept under `digest_name`."""

    def __init__(self, digest_name: str = "") -> None:
        self._digest_name = digest_name
        self._clear()

    def _clear(self) -> None:
        self._logprob: list[float] = []
        self._documents: list[str] = []
        self._text: list[str] = []
        self._nbytes: list[float] = []
        self._checksums: list[float] = []

    def add(
        self,
        document: str,
        logprob: Sequence[float],
        *,
        text: Sequence[str] = (),
        nbytes: Sequence[float] = (),
        checksums: Sequence[float] = (),
    ) -> None:
        """Add one document's rows. NaN marks a censored log-probability."""
        self._logprob += logprob
        self._documents += [document] * len(logprob)
        self._text += text
        self._nbytes += nbytes
        self._checksums += checksums

    def __len__(self) -> int:
        return len(self._logprob)

    @property
    def is_full(self) -> bool:
        return len(self) >= CHUNK_ROWS

    def take(self, origin: Origin) -> Scores:
        """Return the rows so far as a batch, and start again. A column that some of them lack is left out."""
        if not len(self) and not origin.failed:
            raise CalibrantError("it holds no log-probabilities; ask the tool that wrote it to include them")
        columns = Columns(
            logprob=np.array(self._logprob, np.float64),
            documents=np.array(self._documents, object),
            text=np.array(self._text, object) if len(self._text) == len(self) else None,
            nbytes=np.array(self._nbytes, np.float64) if len(self._nbytes) == len(self) else None,
            digests={self._digest_name: np.array(self._checksums)} if len(self._checksums) == len(self) else {},
        )
        self._clear()
        return Scores.of(columns, origin=origin)
