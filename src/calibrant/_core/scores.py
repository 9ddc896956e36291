"""What a model said about held-out outcomes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from calibrant._base.arrays import Array, Column, as_floats, as_labels, as_weights, check_length, refuse_where
from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._base.ownership import refuse_to_lose
from calibrant._core.columns import CHUNK_ROWS, SENTINELS, Columns
from calibrant._core.fields import fill_missing_fields, validate_slices
from calibrant._core.grid import are_row_numbers, number_rows
from calibrant._core.spectrum import Spectrum
from calibrant._core.totals import Origin, Totals

NUMBERED_ROWS = "weights but no documents"  # in `Scores.layout`
MAX_SAMPLE_WEIGHT = 1e100  # Their squares are summed too.


class Scores:
    """One natural-log probability for each held-out outcome.

    Args:
        logprob: The natural log of the probability that the model gave to each outcome.
        counts: How many times each outcome was drawn.
        probs: In place of `counts`, the outcomes' true probabilities, for a target that is known exactly. Intervals
            then have zero width.
        sample_weight: In place of either, how much each outcome matters to the means. It is still one observation.
        documents: A label for each outcome. Outcomes with the same label may be correlated. Without it every
            observation counts as independent.
        ids: A label for each row, which pairs rows across models whatever their order.
        nbytes: Each outcome's length in UTF-8 bytes, for bits per byte.
        text: Each outcome's name in reports.
        slices: A mapping from the name of a field to each row's value, for `evaluate(by=...)`.

    >>> Scores([-0.5, -2.0, -1.0], documents=["a", "a", "b"])
    Scores(3 rows, no spectrum)
    """

    columns: Columns
    totals: Totals

    def __init__(
        self,
        logprob: Column,
        *,
        counts: Column | None = None,
        probs: Column | None = None,
        sample_weight: Column | None = None,
        documents: Column | None = None,
        ids: Column | None = None,
        nbytes: Column | None = None,
        text: Column | None = None,
        slices: Mapping[str, Column] | None = None,
    ) -> None:
        values = _validate_logprob(logprob)

        def validate_labels(column: Column | None, name: str) -> Array | None:
            return None if column is None else check_length(as_labels(column, name), name, len(values)).copy()

        counts, probs = validate_weights(len(values), counts, probs)
        self.columns = Columns(
            logprob=values,
            counts=counts,
            probs=probs,
            documents=validate_labels(documents, "documents"),
            ids=validate_labels(ids, "ids"),
            text=validate_labels(text, "text"),
            nbytes=None if nbytes is None else _validate_nbytes(nbytes, len(values)),
            fields=validate_slices(slices, len(values)),
        )
        if sample_weight is not None:
            self.columns = weight_rows(self.columns, validate_sample_weights(sample_weight, len(values)))
        self.totals = Totals(len(values))

    @classmethod
    def from_parts(cls, columns: Columns, totals: Totals) -> Self:
        """Return scores made of columns and totals that are already validated."""
        scores = cls.__new__(cls)
        scores.columns, scores.totals = columns, totals
        return scores

    @classmethod
    def of(cls, columns: Columns, spectrum: Spectrum | None = None, origin: Origin | None = None) -> Self:
        """Return scores made of validated columns, with the spectrum and the origin of exactly those rows."""
        return cls.from_parts(columns, Totals(len(columns), spectrum, origin or Origin()))

    @property
    def logprob(self) -> Array:
        """The log-probabilities, as read-only float64."""
        return self.columns.logprob

    @property
    def spectrum(self) -> Spectrum | None:
        """What the model expected, where the source could say."""
        return self.totals.spectrum

    @property
    def origin(self) -> Origin:
        """Where the scores came from."""
        return self.totals.origin

    @property
    def layout(self) -> frozenset[str]:
        """The names of what the scores hold, which must be the same in all of one model's batches."""
        names = self.columns.required_names
        if are_row_numbers(self.columns.documents):
            names = names - {"documents"} | {NUMBERED_ROWS}
        if self.columns.distribution is not None:
            model = [self.origin.settings.get(key) for key in ("weights", "dtype", "temperature", "maps")]
            names.add(f"{self.columns.distribution.values.shape[1]:,} entries of the distribution of {model}")
        if self.totals.reference is not None:
            names.add("a reference" if self.totals.reference.reference_id.sketch is None else "a sketched reference")
        if self.spectrum is not None:
            names.add("a spectrum")
        return frozenset(names)

    def __len__(self) -> int:
        return len(self.columns)

    def __repr__(self) -> str:
        return f"Scores({len(self)} rows, {'with a' if self.spectrum else 'no'} spectrum)"

    def take(self, rows: Array | slice) -> Self:
        """Return some of the rows, or the rows in another order, with the totals unchanged."""
        return self.from_parts(self.columns[rows], self.totals)

    def with_columns(self, **changes: Any) -> Self:
        """Return a copy in which some columns are replaced."""
        return self.from_parts(replace(self.columns, **changes), self.totals)

    def with_totals(self, **changes: Any) -> Self:
        """Return a copy in which some totals are replaced."""
        return self.from_parts(self.columns, replace(self.totals, **changes))

    def with_origin(self, **changes: Any) -> Self:
        """Return a copy in which some fields of the origin are replaced."""
        return self.with_totals(origin=replace(self.origin, **changes))

    def merge_origin(self, more: Origin) -> Self:
        """Return a copy with more notes and counts added to its origin."""
        return self.with_totals(origin=self.origin.merge(more))

    @classmethod
    def concat(cls, batches: Iterable[Self]) -> Self:
        """Join one model's batches. Equal document labels in different batches mean the same document."""
        stream = ScoreStream(batches)
        parts = list(stream.rows())
        if not parts:
            raise CalibrantError("there are no batches to join; give at least one Scores")
        return cls.from_parts(Columns.concat([part for part in parts if len(part)] or parts[:1]), stream.totals)

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write a Parquet file, spectrum included, that `load` and `calibrant evaluate` read back.

        Args:
            path: The file.
            force: Whether to replace a file that Calibrant did not write.
        """
        refuse_to_lose(path, force=force)
        write_scores(path, [self])


class ScoreStream:
    """One pass over one model's batches. It hands out their rows, and adds up their totals as they go by."""

    def __init__(self, batches: Iterable[Scores]) -> None:
        self._batches = batches
        self.totals = Totals()
        self.layout: frozenset[str] = frozenset()

    def rows(self) -> Iterator[Columns]:
        """Yield each batch's rows. Refuse a batch whose `layout` differs from the first's."""
        first_number = next_number = 0  # for rows that are their own documents
        for index, batch in enumerate(self._batches):
            if not isinstance(batch, Scores):
                raise CalibrantError(f"expected Scores, not {type(batch).__name__}; wrap log-probabilities in Scores()")
            if batch.totals.rows:
                self.layout = self.layout or batch.layout
                if unshared := " and ".join(sorted(self.layout ^ batch.layout)):
                    raise CalibrantError(
                        f"only one of batches 0 and {index} has {unshared}; give it for all or for none"
                    )
            # Rows without documents go to blocks by row number, so the merge needs the number of earlier rows.
            offset = self.totals.rows if batch.columns.documents is None else 0
            if len(batch) and are_row_numbers(batch.columns.documents):
                # A piece that carries no totals is numbered on from the piece that does.
                offset = first_number = next_number if batch.totals.rows else first_number
                numbers = np.asarray(batch.columns.documents) + np.uint64(offset)
                next_number = max(next_number, int(numbers.max()) + 1)
                batch = batch.with_columns(documents=numbers)
                batch = batch.with_totals(breakdown=batch.totals.breakdown.rotate_pools(offset))
            self.totals = self.totals.merge(batch.totals, offset)
            yield batch.columns

    def chunks(self) -> Iterator[Columns]:
        """Yield the rows in chunks of one size, so that a result does not depend on how they were batched."""
        parts: list[Columns] = []
        room = CHUNK_ROWS
        fields: dict[str, None] = {}  # those of the batches so far, which a later one may lack
        for columns in self.rows():
            fields |= dict.fromkeys(columns.fields)
            columns = replace(columns, fields=fill_missing_fields(columns.fields, fields, len(columns)))
            while len(columns) >= room:
                yield Columns.concat([*parts, columns[:room]])
                columns = columns[room:]
                parts = []
                room = CHUNK_ROWS
            if len(columns):
                parts.append(columns)
                room -= len(columns)
        if parts:
            yield Columns.concat(parts)


def write_scores(path: PathLike, batches: Iterable[Scores]) -> Origin:
    """Write batches as one Parquet file, holding one at a time, and return the origin of them all."""
    from calibrant._core.parquet import write_parquet

    stream = ScoreStream(batches)
    write_parquet(path, stream.rows(), lambda: stream.totals)
    return stream.totals.origin


def read_saved_scores(path: PathLike, *, only: Collection[str] | None = None) -> Iterator[Scores]:
    """Yield the batches of a file that `write_scores` wrote. `only` limits the fields, as in `read_parquet`."""
    from calibrant._core.parquet import read_parquet

    return (Scores.from_parts(columns, totals) for columns, totals in read_parquet(path, only=only))


def _validate_logprob(logprob: Column) -> Array:
    """Return a copy as float64. Refuse no values, NaN, a positive value, or a server's mark for a missing one."""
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


def _validate_nbytes(nbytes: Column, length: int) -> Array:
    sizes = check_length(as_floats(nbytes, "nbytes"), "nbytes", length).copy()
    refuse_where(~np.isfinite(sizes) | (sizes < 0), sizes, "nbytes", "it must be finite and not negative")
    return sizes


def validate_sample_weights(sample_weight: Column, length: int) -> Array:
    """Return a copy of sample weights, which must be finite and not negative. One batch's may all be 0."""
    weights = check_length(as_floats(sample_weight, "sample_weight"), "sample_weight", length).copy()
    is_valid = (weights >= 0) & (weights <= MAX_SAMPLE_WEIGHT)
    refuse_where(~is_valid, weights, "sample_weight", f"it must be a number from 0 to {MAX_SAMPLE_WEIGHT:g}")
    return weights


def weight_rows(columns: Columns, weights: Array) -> Columns:
    """Return the rows with sample weights. Any that have no documents become their own, by their ids or numbers."""
    if columns.weights is not None:
        raise CalibrantError(
            "sample weights do not go with counts of draws or a known target; give one row for each draw, or leave "
            "one of the two out (--weight-column none)"
        )
    documents = columns.ids if columns.documents is None else columns.documents
    return replace(
        columns, sample_weights=weights, documents=number_rows(len(columns)) if documents is None else documents
    )


def validate_weights(length: int, counts: Column | None, probs: Column | None) -> tuple[Array | None, Array | None]:
    """Validate `counts` and `probs`, of which at most one may be given, and return copies of them."""
    if counts is not None and probs is not None:
        raise CalibrantError("give counts (draws) or probs (a target known exactly), not both")
    if counts is not None:
        return as_weights(counts, "counts", length, whole=True).copy(), None
    return None, None if probs is None else as_weights(probs, "probs", length).copy()
