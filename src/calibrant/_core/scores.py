"""What a model said about held-out outcomes."""

from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from calibrant._base.arrays import Array, Column, as_floats, as_labels, as_weights, check_length, refuse_where
from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._base.public import Public, record_of, wrap
from calibrant._core.batch import SENTINELS, Batch, Columns
from calibrant._core.fields import checked_fields
from calibrant._core.spectrum import Spectrum


class Scores(Public[Batch]):
    """One natural-log probability for each held-out outcome.

    `counts` says how many times each outcome was drawn. `probs` instead gives a target distribution that is known
    exactly, so that intervals have zero width. `documents` labels the groups within which observations may be
    correlated; without it every observation counts as independent. `ids` pairs rows across models whatever their
    order, `nbytes` gives bits per byte, and `text` names each outcome in reports. `slices` maps the name of a
    field to each row's value, for `evaluate(by=...)`.

    >>> Scores([-0.5, -2.0, -1.0], documents=["a", "a", "b"])
    Scores(3 rows, no spectrum)
    """

    def __init__(
        self,
        logprob: Column,
        *,
        counts: Column | None = None,
        probs: Column | None = None,
        documents: Column | None = None,
        ids: Column | None = None,
        nbytes: Column | None = None,
        text: Column | None = None,
        slices: Mapping[str, Column] | None = None,
    ) -> None:
        values = _checked_logprob(logprob)

        def labels(column: Column | None, name: str) -> Array | None:
            return None if column is None else check_length(as_labels(column, name), name, len(values)).copy()

        counts, probs = checked_weights(len(values), counts, probs)
        documents, ids, text = labels(documents, "documents"), labels(ids, "ids"), labels(text, "text")
        sizes = None if nbytes is None else _checked_sizes(nbytes, len(values))
        fields = checked_fields(slices, len(values))
        self._record = Batch(Columns(values, counts, probs, documents, ids, sizes, text, fields=fields))

    @property
    def logprob(self) -> Array:
        """The log-probabilities, as read-only float64."""
        return self._record.columns.logprob

    @property
    def spectrum(self) -> Spectrum | None:
        """What the model expected, where the source could say."""
        return None if self._record.census is None else wrap(Spectrum, self._record.census)

    def __len__(self) -> int:
        return len(self._record)

    def __repr__(self) -> str:
        return f"Scores({len(self)} rows, {'with a' if self._record.census else 'no'} spectrum)"

    @classmethod
    def concat(cls, batches: Iterable[Self]) -> Self:
        """Join one model's batches. Equal document labels in different batches mean the same document."""
        return wrap(cls, Batch.concat(map(batch_of, batches)))

    def save(self, path: PathLike) -> None:
        """Write a Parquet file, spectrum included, that `load` and `calibrant evaluate` read back."""
        from calibrant._core.parquet import write_scores

        write_scores(path, [self._record])


def batch_of(scores: Scores) -> Batch:
    if not isinstance(scores, Scores):
        raise CalibrantError(f"expected Scores, not {type(scores).__name__}; wrap log-probabilities in Scores()")
    return record_of(scores)


def _checked_logprob(logprob: Column) -> Array:
    values = as_floats(logprob, "logprob").copy()
    if not len(values):
        raise CalibrantError("there are no observations; give at least one log-probability")
    if not values.max() <= 0:
        refuse_where(np.isnan(values), values, "logprob", "look for a missing value or an overflow in the model")
        refuse_where(values > 0, values, "logprob", "a log-probability is at most 0. Negate losses; take logs of probs")
    if values.min() <= SENTINELS[0]:
        advice = "that is a server's mark for a missing value. Evaluate the server's own file, or use -inf for q = 0"
        refuse_where(np.isin(values, SENTINELS), values, "logprob", advice)
    return values


def _checked_sizes(nbytes: Column, length: int) -> Array:
    sizes = check_length(as_floats(nbytes, "nbytes"), "nbytes", length).copy()
    refuse_where(~np.isfinite(sizes) | (sizes < 0), sizes, "nbytes", "it must be finite and not negative")
    return sizes


def checked_weights(length: int, counts: Column | None, probs: Column | None) -> tuple[Array | None, Array | None]:
    """`counts` and `probs`, of which at most one is given."""
    if counts is not None and probs is not None:
        raise CalibrantError("give counts (draws) or probs (a target known exactly), not both")
    if counts is not None:
        return as_weights(counts, "counts", length, whole=True).copy(), None
    return None, None if probs is None else as_weights(probs, "probs", length).copy()
