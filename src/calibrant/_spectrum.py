"""What a model expects of itself."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant import _lattice
from calibrant._arrays import Array, as_floats, check_length, log, refuse_where
from calibrant._errors import CalibrantError
from calibrant._grid import Grid

COUNT, MASS = 0, 1


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    """For each narrow cell of log-probability, the model's mass in it and the number of outcomes in it.

    Spectra come from `Model.spectrum()`, from `from_logits`, or for a model of your own from `Spectrum.of`.
    Those of a conditional model add, position by position.
    """

    # Logs of count and mass. A block is a group of documents if the model is conditional, an independent estimate
    # if the spectrum was sampled, and otherwise the whole.
    _grid: Grid
    _conditional: bool = False
    _bounded: bool = True  # False where the domain goes on past what was counted
    _draws: int = 0  # for a sampled spectrum, the number of draws from the model itself
    _listed: tuple[Array | None, Array] | None = None  # a table's outcomes and log-probabilities

    @classmethod
    def of(cls, logprob: Any, log_count: Any = None) -> Spectrum:
        """The spectrum of a whole distribution, from the log-probability of every outcome.

        With `log_count`, each entry stands for exp(log_count) outcomes of that log-probability.

        >>> Spectrum.of(np.log([0.5, 0.25, 0.25])).mass.round(2).tolist()
        [0.5, 0.5]
        """
        values = as_floats(logprob, "logprob")
        refuse_where(~(values <= 0), values, "logprob", "a natural-log probability is at most 0")
        sizes = None if log_count is None else check_length(as_floats(log_count, "log_count"), "log_count", len(values))
        made = cls(tally(values, sizes), _listed=(None, values) if sizes is None else None)
        if not abs(made.mass.sum() - 1) < 1e-4:
            raise CalibrantError(f"these probabilities add up to {made.mass.sum():.6g}; give the whole distribution")
        return made

    def _pooled(self, layer: int) -> Array:
        total = np.logaddexp.reduce(self._grid.values[layer], axis=0)
        return np.asarray(total - (np.log(len(self._grid.keys)) if self._draws else 0.0))

    @property
    def logprob(self) -> Array:
        """The highest log-probability of each occupied cell, in falling order."""
        return np.asarray(-_lattice.EDGES[self._grid.cells])

    @property
    def mass(self) -> Array:
        """The probability in each cell. It adds up to 1, or for a conditional model to the number of positions."""
        return np.asarray(np.exp(self._pooled(MASS)))

    @property
    def log_count(self) -> Array:
        """The log of the number of outcomes in each cell."""
        return self._pooled(COUNT)

    def __repr__(self) -> str:
        return f"Spectrum({len(self._grid.cells)} cells, mass {self.mass.sum():.6g})"

    def __add__(self, other: Spectrum) -> Spectrum:
        if not (self._conditional and other._conditional):
            raise CalibrantError("only the spectra of conditional models add; this one already covers its domain")
        return replace(self, _grid=self._grid + other._grid)

    def _followed_by(self, other: Spectrum, turn: int | None) -> Spectrum:
        """The spectrum once another batch is appended. `turn` counts the rows before it, if they lack documents."""
        if self._conditional or other._conditional:
            return self + (other if turn is None else replace(other, _grid=other._grid.fold(turn)))
        if other is not self and not np.array_equal(self._grid.values, other._grid.values):
            raise CalibrantError("these batches were scored by different models; evaluate them as {name: scores}")
        return self

    def _remainder(self) -> Spectrum:
        """What the later slices of a Scores carry, so that the slices join up to the whole again."""
        if not self._conditional:
            return self
        grid = self._grid
        return replace(self, _grid=replace(grid, keys=grid.keys[:0], values=grid.values[:, :0]))

    def _state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        grid = self._grid
        flags = {
            "folded": grid.folded,
            "conditional": self._conditional,
            "bounded": self._bounded,
            "draws": self._draws,
        }
        return flags, {"keys": grid.keys, "cells": grid.cells, "values": grid.values}

    @classmethod
    def _restore(cls, flags: dict[str, Any], arrays: dict[str, Array]) -> Spectrum:
        keys, cells, values = arrays["keys"], arrays["cells"], arrays["values"]
        ordered = (np.diff(cells) > 0).all() and cells[0] >= 0 and cells[-1] < _lattice.CELLS
        if values.shape != (2, len(keys), len(cells)) or not ordered or not (values < np.inf).all():
            raise ValueError("the spectrum is inconsistent")
        grid = Grid(keys, cells, values, bool(flags["folded"]), logs=True)
        return cls(grid, bool(flags["conditional"]), bool(flags["bounded"]), int(flags["draws"]))


def tally(logprob: Array, log_count: Array | None = None, block: Array | None = None, blocks: int = 1) -> Grid:
    """Count outcomes into cells, in logs throughout."""
    cell = _lattice.cell_of(logprob)
    cells = np.flatnonzero(np.bincount(cell, minlength=_lattice.CELLS))
    slot = np.searchsorted(cells, np.arange(_lattice.CELLS))[cell] + (0 if block is None else block * len(cells))
    sizes = np.zeros(len(logprob)) if log_count is None else log_count
    layers = []
    for terms in (sizes, sizes + logprob):
        top = np.full(blocks * len(cells), np.finfo(float).min)
        np.maximum.at(top, slot, terms)
        layers.append(top + log(np.bincount(slot, np.exp(terms - top[slot]), len(top))))
    return Grid(np.arange(blocks, dtype=np.uint64), cells, np.reshape(layers, (2, blocks, -1)), logs=True)
