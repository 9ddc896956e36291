"""A distribution given by listing its outcomes."""

from functools import cached_property
from itertools import repeat
from typing import Any, Self

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, Seed, as_labels, as_weights, factorise, log
from calibrant._base.errors import MAX_SAMPLES, CalibrantError, check_integer
from calibrant._core.spectrum import Spectrum, count_into_cells
from calibrant._models.protocols import BuiltInModel


class Table(BuiltInModel):
    """A model that lists its outcomes. An outcome that is not listed has probability 0.

    Args:
        outcomes: The outcomes, such as strings or integers. The weights of a repeated outcome add up.
        weights: A count or a probability for each outcome. They are normalised.

    >>> np.exp(Table(["a", "b", "a"], [1, 2, 1]).log_prob(["a", "z"])).tolist()
    [0.5, 0.0]
    """

    def __init__(self, outcomes: Column, weights: Column) -> None:
        labels = as_labels(outcomes, "outcomes")
        if not len(labels):
            raise CalibrantError("a table needs at least one outcome")
        mass = as_weights(weights, "weights", len(labels))
        if labels.dtype == object or (labels[1:] <= labels[:-1]).any():  # rising integers are already distinct
            labels, codes = factorise(labels)
            mass = np.bincount(codes, mass)
        logprob = log(mass) - np.log(mass.sum())
        top = int(np.argmax(mass))
        if mass[top] > mass.sum() / 2:  # log1p keeps the precision of a probability near 1
            logprob[top] = -np.log1p((mass[:top].sum() + mass[top + 1 :].sum()) / mass[top])
        self.labels = labels.copy()  # distinct, and in order if they are integers
        self.logprob = logprob

    @classmethod
    def from_logprob(cls, labels: Array, logprob: Array) -> Self:
        """Return a table of labels that are already distinct, with log-probabilities that are already normalised."""
        table = cls.__new__(cls)
        table.labels = labels
        table.logprob = logprob
        return table

    @property
    def outcomes(self) -> list[Any]:
        """The distinct outcomes."""
        return list(self.labels.tolist())

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Table({len(self)} outcomes)"

    def log_prob(self, outcomes: Column) -> Array:
        """Return the natural-log probability of each outcome."""
        rows = self.find(outcomes)
        return np.where(rows < 0, -np.inf, self.logprob[rows])

    def sample(self, n: int, rng: Seed = None) -> list[Any]:
        """Return `n` independent draws. `rng` is a seed or a NumPy generator."""
        check_integer("n", n, 0, MAX_SAMPLES)
        rows = np.random.default_rng(rng).choice(len(self), n, p=np.exp(self.logprob))
        return list(self.labels[rows].tolist())

    def spectrum(self) -> Spectrum:
        """Return the exact spectrum."""
        return self._spectrum

    @cached_property
    def _spectrum(self) -> Spectrum:
        return Spectrum(count_into_cells(self.logprob), listed=self.logprob, labels=self.labels)

    def as_table(self) -> Self:
        return self

    @cached_property
    def _index(self) -> dict[object, int]:
        """Each outcome's position in the table."""
        return {outcome: row for row, outcome in enumerate(self.labels.tolist())}

    def find(self, outcomes: Column) -> Array:
        """Return each outcome's position in the table, or -1 if it is not listed."""
        queries = as_labels(outcomes, "outcomes")
        labels = self.labels
        if object in (queries.dtype, labels.dtype):
            return np.fromiter(map(self._index.get, queries.tolist(), repeat(-1)), np.int64, len(queries))
        are_consecutive = int(labels[-1]) - int(labels[0]) == len(labels) - 1
        rows = queries - labels[0] if are_consecutive else np.searchsorted(labels, queries)
        rows = np.clip(rows, 0, len(labels) - 1)
        return np.where(labels[rows] == queries, rows, -1)

    @cached_property
    def _labels_by_text(self) -> dict[str, object]:
        """A map from `str(label)` to each label that is not a string, unless that string is itself a label."""
        return {
            str(label): label for label in self._index if not isinstance(label, str) and str(label) not in self._index
        }

    def from_text(self, texts: Array) -> Array:
        """Return the labels that these texts from a file stand for, such as 7 for "7"."""
        if self.labels.dtype != object:
            return np.array([int(text) if _is_short_integer(text) else text for text in texts], object)
        if not self._labels_by_text:
            return texts
        return np.fromiter((self._labels_by_text.get(text, text) for text in texts), object)

    def state(self) -> storage.State:
        arrays = {"outcomes": storage.labels_to_array(self.labels), "logprob": self.logprob}
        return storage.State({"kind": "table"}, arrays)

    @classmethod
    def restore(cls, state: storage.State) -> Self:
        """Return the table that `state` saved."""
        labels = storage.labels_from_array(state.arrays["outcomes"])
        logprob = state.arrays["logprob"]
        if logprob.shape != labels.shape or not abs(np.exp(logprob).sum() - 1) < 1e-6:
            raise ValueError("the table is not a distribution")
        return cls.from_logprob(labels, logprob)


def _is_short_integer(text: str) -> bool:
    """Return whether a text is an integer of at most 18 characters, which is sure to fit in int64."""
    return text.isascii() and text.removeprefix("-").isdigit() and len(text) < 19


def table_of_model(model: object) -> Table | None:
    """Return a model as a table, if it is one of Calibrant's own and lists its outcomes."""
    table = model.as_table() if isinstance(model, BuiltInModel) else None
    return table if isinstance(table, Table) else None
