"""The buckets of a calibrated loss: equal observed mass, in the model's own order (docs/methods.md#buckets)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from calibrant._analysis.summary.observed import Observed
from calibrant._base.arrays import Array
from calibrant._core.lattice import ZERO, cell_of
from calibrant._core.spectrum import COUNT, MASS, Spectrum

# Logits are often masked with -1e4 or -1e9. Unless the data reaches them, such outcomes swell no bucket.
_MASKED = int(cell_of(np.array(-1000.0)))
LAST = -2  # the last bucket of positive probability in an unbounded domain; the one after it holds q = 0


def equal_mass_cuts(mass: Array, buckets: int) -> Array:
    """After which entries to cut so that the pieces have about equal mass. A heavy entry leaves fewer pieces."""
    running = np.cumsum(mass)[:-1] / mass.sum()
    if not len(running):
        return np.empty(0, int)
    wanted = np.arange(1, buckets) / buckets
    return np.unique(np.searchsorted((running[1:] + running[:-1]) / 2, wanted))


@dataclass(frozen=True, eq=False)
class Buckets:
    """A bucket's size is its number of outcomes if it is to be flattened, and its expected mass if rescaled."""

    hits: Array  # [block, cell]: the observed weight, in the cells that have any
    bucket: Array  # [cell]: its bucket
    surprisal: Array  # [cell]: the mean surprisal of its observations
    observed: Array  # [block, bucket]: the observed weight
    flat: Array  # [bucket]: whether it is flattened
    log_size: Array  # [bucket]: the log of its size, summed over the spectrum's blocks
    shares: Array  # [block of the spectrum, bucket]: the share of that sum

    @classmethod
    def of(cls, seen: Observed, spectrum: Spectrum, count: int, *, flatten: bool) -> Self:
        """About `count` buckets. An unbounded last one is never flattened, and q = 0 stays 0."""
        grid = seen.grid
        occupied = grid.values[0].any(axis=0)
        cells, hits = grid.cells[occupied], grid.values[0][:, occupied]
        mass, positive = hits.sum(axis=0), cells != ZERO
        cuts = equal_mass_cuts(mass[positive], count) if positive.any() else np.empty(0, int)
        if spectrum.stops_short:
            cuts = cuts[cells[cuts] < spectrum.grid.cells[-1]]
        masked = spectrum.conditional and (cells[positive] < _MASKED).all()
        starts = np.concatenate(([0], cells[cuts] + 1, [_MASKED, ZERO] if masked else [ZERO]))

        flat = np.full(len(starts), flatten)
        flat[LAST], flat[-1] = flatten and spectrum.bounded, False
        logs = spectrum.grid.by_bucket(starts)
        sizes = np.where(flat, logs[COUNT], logs[MASS])
        sizes[:, -1] = 0.0
        log_size = np.logaddexp.reduce(sizes, axis=0)
        shares = np.exp(sizes - np.maximum(log_size, np.finfo(float).min))
        bucket = np.searchsorted(starts, cells, side="right") - 1
        surprisal = np.where(positive, seen.surprisal[cells] / mass, np.inf)
        return cls(hits, bucket, surprisal, grid.by_bucket(starts)[0], flat, log_size, shares)

    @property
    def base(self) -> Array:
        """[cell]: what is kept of its surprisal: nothing if it is flattened, and all if it is rescaled."""
        return np.where(self.flat[self.bucket], 0.0, self.surprisal)

    @property
    def missed(self) -> bool:
        """Whether the data reaches a bucket that a sampled spectrum does not."""
        return bool(np.isneginf(self.log_size[self.observed.any(axis=0)]).any())
