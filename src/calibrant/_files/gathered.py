"""Collecting scores document by document, as the readers of other tools' files find them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from calibrant._errors import CalibrantError, first_line, quote
from calibrant._scores import CHUNK_ROWS, Origin, Scores


def logprob_of(value: Any) -> float:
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


class Gathered:
    """Rows waiting to become a batch of Scores."""

    def __init__(self) -> None:
        self._columns: dict[str, list[Any]] = {}

    def add(self, document: str, logprob: Sequence[float], **more: Sequence[Any]) -> None:
        """Add one document's rows. NaN marks a censored value."""
        for name, values in {"logprob": logprob, "documents": [document] * len(logprob), **more}.items():
            if len(values) != len(logprob):
                raise CalibrantError(f"it has {len(logprob)} log-probabilities but {len(values)} tokens")
            self._columns.setdefault(name, []).extend(values)

    def __len__(self) -> int:
        return len(self._columns.get("logprob", ()))

    @property
    def full(self) -> bool:
        """Whether it is time to hand a batch on."""
        return len(self) >= CHUNK_ROWS

    def take(self, origin: Origin) -> Scores:
        """The rows so far. A column that some of them lack is left out."""
        if not len(self):
            raise CalibrantError("it holds no log-probabilities; ask the tool that wrote it to include them")
        rows, self._columns = self._columns, {}
        columns = {
            name.replace("digest", "digest:lm-eval"): np.array(
                values, object if name in ("documents", "text") else np.float64
            )
            for name, values in rows.items()
            if len(values) == len(rows["logprob"])
        }
        return Scores._of(columns, None, origin)
