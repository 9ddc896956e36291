"""Generating from a calibrated language model."""

from torch import Tensor
from transformers import LogitsProcessor

from calibrant._calibration.logit_map import LogitMap


class LogitMapProcessor(LogitsProcessor):  # type: ignore[misc]
    """A processor that applies a `LogitMap` in `generate`: pass `logits_processor=[LogitMapProcessor(logit_map)]`.

    For samples of the calibrated model itself, also pass `do_sample=True, top_k=0`.

    Args:
        logit_map: The map to apply to each step's logits.
    """

    def __init__(self, logit_map: LogitMap) -> None:
        self.logit_map = logit_map

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Return the calibrated log-probabilities of the next token."""
        return self.logit_map.apply(scores)
