"""Maps that are cross-fitted by document, so that none is judged on what it saw (docs/methods.md#recalibrating)."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from calibrant._base.arrays import Array, Logits, array_namespace
from calibrant._base.errors import CalibrantError
from calibrant._calibration.fitting.sample import MIN_POSITIONS, DataKeys, KeyedPositions, PositionSample
from calibrant._calibration.fitting.scale import ScaleSample
from calibrant._calibration.fitting.slope_fit import BinnedPositions
from calibrant._calibration.logit_map import KNOTS, LogitMap
from calibrant._logits.rows import gather_logits

FOLDS = 5


@dataclass(frozen=True)
class CrossFittedMap:
    """A map for each fold of the documents, fitted to the other folds."""

    maps: tuple[LogitMap, ...]
    seed: int

    @classmethod
    def fit(cls, read: Callable[[], Iterable[object]], seed: int, *, fit_scale: bool) -> "CrossFittedMap":
        """Fit the maps to the batches that `read` gives, which are as `LogitMap.fit` takes them, with documents.

        With `fit_scale` they are read twice, and the scale of the logits then makes no difference.
        """

        def read_entries() -> Iterator[KeyedPositions]:
            return map(_drop_impossible_targets, DataKeys(seed).iterate_entries(read()))

        scale = ScaleSample(read_entries()).fit_scale() if fit_scale else 1.0
        sample = PositionSample(read_entries(), None, scale)
        positions = BinnedPositions.collect(sample)
        order = sample.split().slots
        folds = sample.document_keys[order] % np.uint64(FOLDS)
        knots = np.array(KNOTS)
        maps = []
        for fold in range(FOLDS):
            others = order[folds != fold]
            if len(others) < MIN_POSITIONS // 2:
                raise CalibrantError(
                    "--recalibrate judges each document by a map that is fitted to the others, and those are too few; "
                    "give more documents"
                )
            slopes = positions[others].fit(knots, 0, start=np.ones(len(knots)))
            maps.append(LogitMap(KNOTS, tuple(slopes.tolist()), scale=scale))
        return cls(tuple(maps), seed)

    def apply(self, logits: Logits, documents: Array) -> Logits:
        """Return the log-probabilities of rows of logits, each under the map that did not see its document."""
        folds = DataKeys(self.seed).hash_documents(documents) % np.uint64(FOLDS)
        members = [np.flatnonzero(folds == fold) for fold in range(FOLDS)]
        parts = [mapping.apply(logits[rows]) for mapping, rows in zip(self.maps, members, strict=True) if len(rows)]
        mapped: Logits = array_namespace(logits).concat(parts)[np.argsort(np.concatenate(members))]
        return mapped


def _drop_impossible_targets(positions: KeyedPositions) -> KeyedPositions:
    """Return the positions without those whose target has probability 0. They keep it under any map."""
    return positions.take(gather_logits(positions.logits, positions.rows, positions.targets[:, None])[:, 0] != -np.inf)
