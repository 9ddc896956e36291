"""A distribution given by listing its outcomes."""

from __future__ import annotations

from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from calibrant import _storage
from calibrant._arrays import Array, Seed, as_labels, as_weights, factorise, log
from calibrant._errors import CalibrantError, check_whole
from calibrant._spectrum import Spectrum, tally


class Saved:
    """A model that can be written to a file."""

    def _state(self) -> _storage.State:
        raise NotImplementedError

    def save(self, path: _storage.PathLike) -> None:
        """Write the model to a file that `load` and the command line read."""
        state = self._state()
        with _storage.replacing(path) as stream:
            _storage.pack(stream, *state)


class Table(Saved):
    """A model that lists its outcomes. Weights are normalised, and repeated outcomes add up.

    An outcome that is not listed has probability 0.

    >>> np.exp(Table(["a", "b", "a"], [1, 2, 1]).log_prob(["a", "z"])).tolist()
    [0.5, 0.0]
    """

    def __init__(self, outcomes: Any, weights: Any) -> None:
        labels = as_labels(outcomes, "outcomes")
        if not len(labels):
            raise CalibrantError("a table needs at least one outcome")
        mass = as_weights(weights, "weights", len(labels))
        if labels.dtype == object or (labels[1:] <= labels[:-1]).any():
            labels, codes = factorise(labels)
            mass = np.bincount(codes, mass)
        self._outcomes = labels.copy()
        self._logprob = log(mass) - np.log(mass.sum())
        top = int(np.argmax(mass))
        if mass[top] > mass.sum() / 2:
            self._logprob[top] = -np.log1p((mass[:top].sum() + mass[top + 1 :].sum()) / mass[top])

    @property
    def outcomes(self) -> list[Any]:
        """The distinct outcomes."""
        return list(self._outcomes.tolist())

    def __len__(self) -> int:
        return len(self._outcomes)

    def __repr__(self) -> str:
        return f"Table({len(self)} outcomes)"

    @cached_property
    def _index(self) -> dict[Any, int]:
        return {outcome: row for row, outcome in enumerate(self._outcomes.tolist())}

    def _find(self, outcomes: Any) -> Array:
        """Each outcome's row, or -1."""
        labels, own = as_labels(outcomes, "outcomes"), self._outcomes
        if object in (labels.dtype, own.dtype):
            return np.fromiter(map(self._index.get, labels.tolist(), repeat(-1)), np.int64, len(labels))
        consecutive = int(own[-1]) - int(own[0]) == len(own) - 1
        rows = np.clip(labels - own[0] if consecutive else np.searchsorted(own, labels), 0, len(own) - 1)
        return np.where(own[rows] == labels, rows, -1)

    def log_prob(self, outcomes: Any) -> Array:
        """The natural-log probability of each outcome."""
        rows = self._find(outcomes)
        return np.where(rows < 0, -np.inf, self._logprob[rows])

    def sample(self, n: int, rng: Seed = None) -> list[Any]:
        """`n` independent draws. `rng` is a seed or a NumPy generator."""
        check_whole("n", n, 0)
        rows = np.random.default_rng(rng).choice(len(self), n, p=np.exp(self._logprob))
        return list(self._outcomes[rows].tolist())

    @cached_property
    def _spectrum(self) -> Spectrum:
        return Spectrum(tally(self._logprob), _listed=(self._outcomes, self._logprob))

    def spectrum(self) -> Spectrum:
        """The exact spectrum."""
        return self._spectrum

    def _state(self) -> _storage.State:
        return {"kind": "table"}, {"outcomes": _storage.labels_to_array(self._outcomes), "logprob": self._logprob}

    @classmethod
    def _restore(cls, header: dict[str, Any], arrays: dict[str, Array]) -> Table:
        table = cls.__new__(cls)
        table._outcomes, table._logprob = _storage.labels_from_array(arrays["outcomes"]), arrays["logprob"]
        if table._logprob.shape != table._outcomes.shape or not abs(np.exp(table._logprob).sum() - 1) < 1e-6:
            raise ValueError("the table is not a distribution")
        return table
