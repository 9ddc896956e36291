"""Finding the factor that makes logits of scores whose scale is arbitrary (docs/methods.md#the-scale-of-scores)."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, as_array
from calibrant._calibration.fitting.sample import KeyedPositions
from calibrant._logits import numpy_twin

_SAMPLED_LOGITS = 1 << 18
_MIN_SAMPLED_POSITIONS = 64
_PRIOR_DEVIATION = 3.0  # of the log of the factor, about the one that puts the top two scores 1 nat apart
_USUAL_SCALES = (1 / 32, 4.0)  # A map's slopes reach these by themselves.
_DECISIVE_GAIN = 10.0  # nats over the sample, for a factor that is not among those to be used


class _Block(NamedTuple):
    """Positions of one width."""

    keys: Array
    gaps: Array  # how far each score is under the top one, shaped (positions, outcomes)
    target_gaps: Array
    weights: Array


class ScaleSample:
    """The few positions with the lowest keys, which are enough to fit one factor to."""

    def __init__(self, batches: Iterable[KeyedPositions]) -> None:
        self._blocks: list[_Block] = []
        for positions in batches:
            count = max(_SAMPLED_LOGITS // positions.logits.shape[-1], _MIN_SAMPLED_POSITIONS)
            chosen = positions.take(np.argsort(positions.keys)[: count + 1])
            for part, surprisal in numpy_twin.iterate_surprisals(chosen.logits, chosen.rows):
                gaps = as_array(surprisal) - as_array(surprisal).min(axis=1, keepdims=True)
                block = _Block(
                    chosen.keys[part], gaps, gaps[np.arange(len(gaps)), chosen.targets[part]], chosen.weights[part]
                )
                self._blocks.append(block)
            self._keep_lowest_keys()
        self._select([np.isfinite(block.target_gaps) for block in self._blocks])
        weights = np.concatenate([np.empty(0), *(block.weights for block in self._blocks)])
        self._unit_weight = weights.mean() if len(weights) else 1.0

    def _select(self, masks: list[Array]) -> None:
        pairs = zip(self._blocks, masks, strict=True)
        self._blocks = [_Block(*(column[mask] for column in block)) for block, mask in pairs if mask.any()]

    def _keep_lowest_keys(self) -> None:
        if not self._blocks:
            return
        keys = np.concatenate([block.keys for block in self._blocks])
        widths = np.concatenate([np.full(len(block.keys), block.gaps.shape[1]) for block in self._blocks])
        order = np.argsort(keys)
        count = max(int(np.searchsorted(np.cumsum(widths[order]), _SAMPLED_LOGITS, "right")), _MIN_SAMPLED_POSITIONS)
        self._select([block.keys <= keys[order[:count][-1]] for block in self._blocks])

    def _total_loss(self, scale: float) -> float:
        total = 0.0
        for _, gaps, target_gaps, weights in self._blocks:
            total += weights @ (scale * target_gaps + np.log(np.exp(-scale * gaps).sum(axis=1)))
        return float(total / self._unit_weight)

    def fit_scale(self) -> float:
        """Return the factor of least log loss. Multiplying the scores by any number divides it by that number."""
        from scipy.optimize import minimize_scalar

        leads = [np.where(block.gaps > 0, block.gaps, np.inf).min(axis=1) for block in self._blocks]
        finite = [lead for lead in np.concatenate([np.empty(0), *leads]) if lead < math.inf]
        if not finite:
            return 1.0
        unit = 1 / float(np.median(finite))

        def penalised_loss(log_factor: float) -> float:
            return self._total_loss(unit * math.exp(log_factor)) + (log_factor / _PRIOR_DEVIATION) ** 2 / 2

        return unit * math.exp(minimize_scalar(penalised_loss, bounds=(-12, 12), method="bounded").x)

    def choose_scale(self) -> float:
        """Return the fitted factor if the logits clearly need one that a map's slopes would not reach, and else 1."""
        least, most = _USUAL_SCALES
        for limit, beyond in ((least, least / 1.1), (most, most * 1.1)):
            if self._total_loss(beyond) < (at_limit := self._total_loss(limit)):  # The loss is convex.
                scale = self.fit_scale()
                return scale if self._total_loss(scale) < at_limit - _DECISIVE_GAIN else 1.0
        return 1.0
