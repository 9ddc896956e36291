"""What a model said about held-out outcomes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from calibrant._arrays import Array, as_floats, as_labels, as_weights, check_length, refuse_where
from calibrant._errors import CalibrantError
from calibrant._spectrum import Spectrum
from calibrant._storage import PathLike

# Rows analysed at a time. A multiple of the number of blocks, so that whole chunks never turn them.
CHUNK_ROWS = 127 * 1024
# What servers write in place of a log-probability that they do not have.
SENTINELS = (-9999.0, float(np.finfo(np.float32).min))


@dataclass(frozen=True)
class Origin:
    """What is known of where scores came from."""

    notes: tuple[str, ...] = ()  # shown as warnings with every result
    failed: int = 0  # lines of a file that held an error in place of scores
    generated: bool = False  # the model's own output, not held-out data
    settings: dict[str, Any] = field(default_factory=dict)
    certificate: dict[str, float] | None = None

    def __add__(self, other: Origin) -> Origin:
        notes = tuple(dict.fromkeys(self.notes + other.notes))
        return replace(
            self, notes=notes, failed=self.failed + other.failed, generated=self.generated or other.generated
        )


class Scores:
    """One natural-log probability for each held-out outcome.

    `counts` says how many times each outcome was drawn. `probs` instead gives a target distribution that is known
    exactly, so that intervals have zero width. `documents` labels the groups within which observations may be
    correlated; without it every observation counts as independent. `ids` pairs rows across models whatever their
    order, `nbytes` gives bits per byte, and `text` names each outcome in reports.

    >>> Scores([-0.5, -2.0, -1.0], documents=["a", "a", "b"])
    Scores(3 rows, no spectrum)
    """

    # Besides the constructor's arguments there may be "digest:KIND" columns, checksums that must agree between
    # models, and "power:K" columns, the sum of q ** K at each position. A censored log-probability is NaN.
    _columns: dict[str, Array]
    _spectrum: Spectrum | None
    _origin: Origin

    def __init__(
        self,
        logprob: Any,
        *,
        counts: Any = None,
        probs: Any = None,
        documents: Any = None,
        ids: Any = None,
        nbytes: Any = None,
        text: Any = None,
    ) -> None:
        values = as_floats(logprob, "logprob").copy()
        if not len(values):
            raise CalibrantError("there are no observations; give at least one log-probability")
        if not values.max() <= 0:
            refuse_where(np.isnan(values), values, "logprob", "look for a missing value or an overflow in the model")
            refuse_where(
                values > 0, values, "logprob", "a log-probability is at most 0. Negate losses; take logs of probs"
            )
        if values.min() <= SENTINELS[0]:
            advice = (
                "that is a server's mark for a missing value. Evaluate the server's own file, or use -inf for q = 0"
            )
            refuse_where(np.isin(values, SENTINELS), values, "logprob", advice)
        columns = {"logprob": values, **weight_columns(len(values), counts, probs)}
        for name, labels in (("documents", documents), ("ids", ids), ("text", text)):
            if labels is not None:
                columns[name] = check_length(as_labels(labels, name), name, len(values)).copy()
        if nbytes is not None:
            sizes = columns["nbytes"] = check_length(as_floats(nbytes, "nbytes"), "nbytes", len(values)).copy()
            refuse_where(~np.isfinite(sizes) | (sizes < 0), sizes, "nbytes", "it must be finite and not negative")
        self._fill(columns, None, Origin())

    def _fill(self, columns: dict[str, Array], spectrum: Spectrum | None, origin: Origin) -> None:
        self._columns, self._spectrum, self._origin = columns, spectrum, origin
        columns["logprob"].flags.writeable = False

    @classmethod
    def _of(cls, columns: dict[str, Array], spectrum: Spectrum | None = None, origin: Origin | None = None) -> Scores:
        """Scores from columns that are already checked."""
        made = cls.__new__(cls)
        made._fill(columns, spectrum, origin or Origin())
        return made

    @property
    def logprob(self) -> Array:
        """The log-probabilities, as read-only float64."""
        return self._columns["logprob"]

    @property
    def spectrum(self) -> Spectrum | None:
        """What the model expected, where the source could say."""
        return self._spectrum

    def __len__(self) -> int:
        return len(self.logprob)

    def __repr__(self) -> str:
        return f"Scores({len(self)} rows, {'with a' if self._spectrum else 'no'} spectrum)"

    @property
    def _weights(self) -> Array | None:
        return self._columns.get("counts", self._columns.get("probs"))

    def _rows(self, rows: Array | slice) -> Scores:
        """Some rows, or the rows in another order, with the whole spectrum."""
        return Scores._of({name: column[rows] for name, column in self._columns.items()}, self._spectrum, self._origin)

    def _split(self, at: int) -> tuple[Scores, Scores]:
        """Two parts that `concat` joins up to this again."""
        rest = self._rows(slice(at, None))
        rest._spectrum = self._spectrum and self._spectrum._remainder()
        rest._origin = replace(self._origin, failed=0)
        return self._rows(slice(at)), rest

    @classmethod
    def concat(cls, batches: Iterable[Scores]) -> Scores:
        """Join one model's batches. Equal document labels in different batches mean the same document."""
        parts: list[dict[str, Array]] = []
        rows, spectrum, origin = 0, None, Origin()
        for batch in batches:
            if not isinstance(batch, Scores):
                raise CalibrantError(f"expected Scores, not {type(batch).__name__}; wrap log-probabilities in Scores()")
            if parts:
                _check_alike(parts[0], batch, spectrum, len(parts))
                if spectrum and batch._spectrum:
                    spectrum = spectrum._followed_by(batch._spectrum, None if "documents" in parts[0] else rows)
                origin += batch._origin
            else:
                spectrum, origin = batch._spectrum, batch._origin
            parts.append(batch._columns)
            rows += len(batch)
        if not parts:
            raise CalibrantError("there are no batches to join; give at least one Scores")
        if len(parts) == 1:
            return cls._of(parts[0], spectrum, origin)
        return cls._of({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, spectrum, origin)

    def save(self, path: PathLike) -> None:
        """Write a Parquet file, spectrum included, that `load` and `calibrant evaluate` read back."""
        from calibrant._parquet import write_scores

        write_scores(path, [(self._columns, self._spectrum, self._origin)])


def weight_columns(length: int, counts: Any, probs: Any) -> dict[str, Array]:
    """The checked `counts` or `probs` column, or neither."""
    if counts is not None and probs is not None:
        raise CalibrantError("give counts (draws) or probs (a target known exactly), not both")
    if counts is not None:
        return {"counts": as_weights(counts, "counts", length, whole=True).copy()}
    return {} if probs is None else {"probs": as_weights(probs, "probs", length).copy()}


def _check_alike(first: dict[str, Array], batch: Scores, spectrum: Spectrum | None, index: int) -> None:
    odd = sorted(first.keys() ^ batch._columns.keys())
    if (spectrum is None) != (batch._spectrum is None):
        odd.append("a spectrum")
    if odd:
        raise CalibrantError(f"only one of batches 0 and {index} has {' and '.join(odd)}; give it for all or for none")
