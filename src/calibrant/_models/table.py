"""A distribution given by listing its outcomes."""

from typing import Any

import numpy as np

from calibrant._base.arrays import Array, Column, Seed, as_labels, as_weights, factorise, log
from calibrant._base.errors import MOST_SAMPLES, CalibrantError, check_whole
from calibrant._base.public import wrap
from calibrant._core.spectrum import Spectrum
from calibrant._models.listing import Listing
from calibrant._models.protocols import Saved


class Table(Saved[Listing]):
    """A model that lists its outcomes. Weights are normalised, and repeated outcomes add up.

    An outcome that is not listed has probability 0.

    >>> np.exp(Table(["a", "b", "a"], [1, 2, 1]).log_prob(["a", "z"])).tolist()
    [0.5, 0.0]
    """

    def __init__(self, outcomes: Column, weights: Column) -> None:
        labels = as_labels(outcomes, "outcomes")
        if not len(labels):
            raise CalibrantError("a table needs at least one outcome")
        mass = as_weights(weights, "weights", len(labels))
        if labels.dtype == object or (labels[1:] <= labels[:-1]).any():
            labels, codes = factorise(labels)
            mass = np.bincount(codes, mass)
        logprob = log(mass) - np.log(mass.sum())
        top = int(np.argmax(mass))
        if mass[top] > mass.sum() / 2:
            logprob[top] = -np.log1p((mass[:top].sum() + mass[top + 1 :].sum()) / mass[top])
        self._record = Listing(labels.copy(), logprob)

    @property
    def outcomes(self) -> list[Any]:
        """The distinct outcomes."""
        return list(self._record.labels.tolist())

    def __len__(self) -> int:
        return len(self._record.labels)

    def __repr__(self) -> str:
        return f"Table({len(self)} outcomes)"

    def log_prob(self, outcomes: Column) -> Array:
        """The natural-log probability of each outcome."""
        rows = self._record.find(outcomes)
        return np.where(rows < 0, -np.inf, self._record.logprob[rows])

    def sample(self, n: int, rng: Seed = None) -> list[Any]:
        """`n` independent draws. `rng` is a seed or a NumPy generator."""
        check_whole("n", n, 0, MOST_SAMPLES)
        rows = np.random.default_rng(rng).choice(len(self), n, p=np.exp(self._record.logprob))
        return list(self._record.labels[rows].tolist())

    def spectrum(self) -> Spectrum:
        """The exact spectrum."""
        return wrap(Spectrum, self._record.census)
