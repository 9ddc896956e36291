"""A model's spectrum: how its own probability is spread over the levels of log-probability."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from calibrant._base.arrays import Array, Column, as_floats, check_length, log, refuse_where
from calibrant._base.errors import CalibrantError
from calibrant._base.merging import Mergeable
from calibrant._base.storage import State
from calibrant._core import lattice
from calibrant._core.grid import Grid

# The layers of a spectrum's grid.
COUNT = 0
MASS = 1
MASS_TIMES_SURPRISAL = 2  # Only a spectrum as coarse as the audit has this one.


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(Mergeable):
    """For each narrow cell of log-probability, the model's mass in it and the number of outcomes in it.

    Spectra come from `Model.spectrum()`, from `from_logits`, or for a model of your own from `Spectrum.of`.
    Those of a conditional model add, position by position.
    """

    # Logs of count and mass. A block is a group of documents if the model is conditional, an independent estimate
    # if the spectrum was sampled, and otherwise the whole.
    grid: Grid
    conditional: bool = False  # whether each position has a distribution of its own, and this is their sum
    bounded: bool = True  # False where the domain goes on past what was counted
    draws: int = 0  # for a sampled spectrum, the number of draws from the model itself
    listed: Array | None = None  # every outcome's log-probability, where they were listed
    labels: Array | None = None  # and those outcomes, where a table names them

    @property
    def is_truncated(self) -> bool:
        """Whether counting stopped at its last cell, which then holds all the mass from there on."""
        return not self.bounded and not self.draws

    def _log_total(self, layer: int) -> Array:
        """Return the log count or log mass of each cell: the sum over the blocks or, if it was sampled, their mean."""
        total = np.logaddexp.reduce(self.grid.values[layer], axis=0)
        return np.asarray(total - np.log(len(self.grid.keys)) if self.draws else total)

    def power_sum(self, exponent: float) -> float | None:
        """Return the sum of q ** exponent over all outcomes, or None if they are not listed."""
        return None if self.listed is None else float(np.exp(exponent * self.listed).sum())

    def __add__(self, other: Spectrum) -> Spectrum:
        if not isinstance(other, Spectrum):
            raise CalibrantError(f"a spectrum adds only to another, not to a {type(other).__name__}")
        if not (self.conditional and other.conditional):
            raise CalibrantError("only the spectra of conditional models add; this one already covers its domain")
        return self.merge(other)

    def merge(self, other: Spectrum, offset: int = 0) -> Spectrum:
        """Return the spectrum of two batches: the sum for a conditional model, and otherwise the one they share."""
        if self.conditional and other.conditional:
            return replace(self, grid=self.grid.merge(other.grid, offset))
        if other is not self and not np.array_equal(self.grid.values, other.grid.values):
            raise CalibrantError("these batches were scored by different models; evaluate them as {name: scores}")
        return self

    def state(self) -> State:
        """Return the saved form."""
        grid = self.grid
        flags = {"folded": grid.folded, "conditional": self.conditional, "bounded": self.bounded, "draws": self.draws}
        return State(flags, {"keys": grid.keys, "cells": grid.cells, "values": grid.values})

    @classmethod
    def restore(cls, state: State) -> Spectrum:
        """Return the spectrum that `state` saved."""
        flags, arrays = state
        keys, cells, values = arrays["keys"], arrays["cells"], arrays["values"]
        ordered = (np.diff(cells) > 0).all() and cells[0] >= 0 and cells[-1] < lattice.CELLS
        if values.shape != (2, len(keys), len(cells)) or not ordered or not (values < np.inf).all():
            raise ValueError("the spectrum is inconsistent")
        grid = Grid(keys, cells, values, bool(flags["folded"]), logs=True)
        return cls(grid, bool(flags["conditional"]), bool(flags["bounded"]), int(flags["draws"]))

    @classmethod
    def of(cls, logprob: Column, log_count: Column | None = None) -> Spectrum:
        """Return the spectrum of a whole distribution.

        Args:
            logprob: The natural-log probability of every outcome. The probabilities must add up to 1.
            log_count: If given, each entry of `logprob` stands for exp(log_count) outcomes of that log-probability.

        >>> Spectrum.of(np.log([0.5, 0.25, 0.25])).mass.round(2).tolist()
        [0.5, 0.5]
        """
        values = as_floats(logprob, "logprob")
        refuse_where(~(values <= 0), values, "logprob", "a natural-log probability is at most 0")
        if log_count is None:
            spectrum = cls(count_into_cells(values), listed=values)
        else:
            spectrum = cls(
                count_into_cells(values, check_length(as_floats(log_count, "log_count"), "log_count", len(values)))
            )
        total = spectrum.mass.sum()
        if not abs(total - 1) < 1e-4:
            raise CalibrantError(f"these probabilities add up to {total:.6g}; give the whole distribution")
        return spectrum

    @property
    def logprob(self) -> Array:
        """The highest log-probability of each occupied cell, in falling order."""
        return np.asarray(-lattice.EDGES[self.grid.cells])

    @property
    def mass(self) -> Array:
        """The probability in each cell. It adds up to 1, or for a conditional model to the number of positions."""
        return np.asarray(np.exp(self._log_total(MASS)))

    @property
    def log_count(self) -> Array:
        """The log of the number of outcomes in each cell."""
        return self._log_total(COUNT)

    def __repr__(self) -> str:
        return f"Spectrum({len(self.grid.cells)} cells, mass {self.mass.sum():.6g})"


def count_into_cells(
    logprob: Array, log_count: Array | None = None, block: Array | None = None, blocks: int = 1
) -> Grid:
    """Return a spectrum's grid: the log count and the log mass of these outcomes in each cell.

    Each entry stands for exp(`log_count`) outcomes, and belongs to its `block`, of so many `blocks`.
    """
    cell = lattice.logprob_to_cell(logprob)
    cells = np.flatnonzero(np.bincount(cell, minlength=lattice.CELLS))
    flat_index = np.searchsorted(cells, np.arange(lattice.CELLS))[cell]
    if block is not None:
        flat_index = flat_index + block * len(cells)
    log_counts = np.zeros(len(logprob)) if log_count is None else log_count
    layers = []
    for terms in (log_counts, log_counts + logprob):
        # This is a log-sum-exp for each block and cell.
        peak = np.full(blocks * len(cells), np.finfo(float).min)
        np.maximum.at(peak, flat_index, terms)
        layers.append(peak + log(np.bincount(flat_index, np.exp(terms - peak[flat_index]), len(peak))))
    return Grid(np.arange(blocks, dtype=np.uint64), cells, np.reshape(layers, (2, blocks, -1)), logs=True)
