"""The buckets of a calibrated loss: equal observed mass, in the model's own order (docs/methods.md#buckets)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from calibrant._analysis.summary.observed import ObservedMass
from calibrant._base.arrays import Array
from calibrant._core.lattice import ZERO_CELL, logprob_to_cell
from calibrant._core.spectrum import COUNT, MASS, Spectrum

# Logits are often masked with -1e4 or -1e9. Unless the data reaches them, such outcomes count in no bucket.
_MASKED_CELL = int(logprob_to_cell(np.array(-1000.0)))
TAIL_BUCKET = -2  # the last bucket of positive probability in an unbounded domain; the one after it holds q = 0


def equal_mass_cuts(mass: Array, buckets: int) -> Array:
    """Return the entries after which to cut so that the pieces have about equal mass. A heavy entry leaves fewer."""
    cumulative = np.cumsum(mass)[:-1] / mass.sum()
    if not len(cumulative):
        return np.empty(0, int)
    quantiles = np.arange(1, buckets) / buckets
    return np.unique(np.searchsorted((cumulative[1:] + cumulative[:-1]) / 2, quantiles))


@dataclass(frozen=True, eq=False)
class Buckets:
    """The observations and the spectrum of one model, grouped into the buckets that are recalibrated.

    A bucket is either flattened, so that its outcomes become equally likely, or rescaled, so that they keep their
    ratios. Its size is its number of outcomes in the first case, and its expected mass in the second.
    """

    cell_counts: Array  # [block, cell]: the observed weight, in the cells that have any
    cell_bucket: Array  # [cell]: its bucket
    cell_surprisal: Array  # [cell]: the mean surprisal of its observations
    counts: Array  # [block, bucket]: the observed weight
    is_flattened: Array  # [bucket]
    log_size: Array  # [bucket]: the log of its size, summed over the spectrum's blocks
    size_shares: Array  # [block of the spectrum, bucket]: the block's share of that sum

    @classmethod
    def of(cls, observed: ObservedMass, spectrum: Spectrum, count: int, *, flatten: bool) -> Self:
        """Return about `count` buckets. An unbounded last one is never flattened, and q = 0 stays 0."""
        grid = observed.grid
        occupied = grid.values[0].any(axis=0)
        cells = grid.cells[occupied]
        cell_counts = grid.values[0][:, occupied]
        cell_totals = cell_counts.sum(axis=0)
        positive = cells != ZERO_CELL
        cuts = equal_mass_cuts(cell_totals[positive], count) if positive.any() else np.empty(0, int)
        if spectrum.is_truncated:  # sizes are not known past its last cell, so no cut can lie there
            cuts = cuts[cells[cuts] < spectrum.grid.cells[-1]]
        excludes_masked = spectrum.conditional and (cells[positive] < _MASKED_CELL).all()
        starts = np.concatenate(([0], cells[cuts] + 1, [_MASKED_CELL, ZERO_CELL] if excludes_masked else [ZERO_CELL]))

        is_flattened = np.full(len(starts), flatten)
        is_flattened[TAIL_BUCKET] = flatten and spectrum.bounded
        is_flattened[-1] = False
        log_spectrum = spectrum.grid.by_bucket(starts)
        log_block_sizes = np.where(is_flattened, log_spectrum[COUNT], log_spectrum[MASS])
        log_block_sizes[:, -1] = 0.0  # a placeholder, as q = 0 keeps its infinite surprisal
        log_size = np.logaddexp.reduce(log_block_sizes, axis=0)
        return cls(
            cell_counts=cell_counts,
            cell_bucket=np.searchsorted(starts, cells, side="right") - 1,
            cell_surprisal=np.where(positive, observed.surprisal[cells] / cell_totals, np.inf),
            counts=grid.by_bucket(starts)[0],
            is_flattened=is_flattened,
            log_size=log_size,
            size_shares=np.exp(log_block_sizes - np.maximum(log_size, np.finfo(float).min)),
        )

    @property
    def base_surprisal(self) -> Array:
        """The part of each cell's surprisal that is kept: none if it is flattened, and all if it is rescaled."""
        return np.where(self.is_flattened[self.cell_bucket], 0.0, self.cell_surprisal)

    @cached_property
    def has_unsampled_bucket(self) -> bool:
        """Whether the data reaches a bucket that a sampled spectrum does not."""
        return bool(np.isneginf(self.log_size[self.counts.any(axis=0)]).any())
