"""Losses and the audit as a TorchMetrics metric."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from calibrant._analysis.conclude import Options, conclude
from calibrant._analysis.stream import merge
from calibrant._analysis.summary import Summary, summarise
from calibrant._arrays import as_array, mix
from calibrant._errors import CalibrantError
from calibrant._evaluation import Evaluation
from calibrant._logits import from_logits
from calibrant._losses import DEFAULT_LOSSES, LossLike, resolve

_NAME = "model"


class AuditMetric(Metric):
    """Accumulates losses and the spectrum in bounded memory, and merges them across ranks.

    `update` takes logits with outcomes on the last axis, as `from_logits` does. Each sequence is a document.
    `compute` gives numbers to log, and `evaluation` the whole result. Both are collective calls.
    """

    is_differentiable = False
    full_state_update = True
    summaries: Any

    def __init__(
        self,
        losses: LossLike | Iterable[LossLike] = DEFAULT_LOSSES,
        *,
        ignore_index: int = -100,
        tolerance: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._options, self.ignore_index = Options(resolve(losses), tolerance=tolerance), ignore_index
        # A summary is no sum of tensors, so it travels as bytes, and the ranks' bytes are laid end to end.
        self.add_state("summaries", [], dist_reduce_fx="cat")
        self._store(None)

    def _store(self, total: Summary | None) -> None:
        self.summaries = [torch.frombuffer(bytearray(pickle.dumps(total)), dtype=torch.uint8).to(self.device)]

    def reset(self) -> None:
        """Forget everything. A rank that then sees no batch still has bytes to send."""
        super().reset()
        self._store(None)

    def _summary(self) -> Summary | None:
        parts = self.summaries if isinstance(self.summaries, list) else [self.summaries]
        data = b"".join(part.cpu().numpy().tobytes() for part in parts)
        stream, total = io.BytesIO(data), None
        while stream.tell() < len(data):
            more = pickle.load(stream)
            total = total if more is None else merge(total, more)
        return total

    def persistent(self, mode: bool = False) -> None:
        """The state is never written to a checkpoint, since loading it again could run code."""

    def update(self, logits: Tensor, targets: Tensor) -> None:
        """Add a batch."""
        documents = None
        if logits.ndim > 2 and targets.shape == logits.shape[:-1]:
            # A sequence is labelled by its targets, so that no label depends on the rank or on the batching.
            rows = as_array(targets).reshape(len(targets), -1).astype(np.int64)
            kept = rows != self.ignore_index
            documents = (mix(rows + (kept.cumsum(axis=1) << 32)) * kept).sum(axis=1).view(np.int64)
        losses = self._options.losses
        scores = from_logits(logits, targets, documents=documents, ignore_index=self.ignore_index, losses=losses)
        if len(scores):
            self._store(merge(self._summary(), summarise({_NAME: scores}, losses)))

    def _evaluation(self) -> Evaluation:
        if (total := self._summary()) is None:
            raise CalibrantError("the metric has no observations; call update with targets that are not all ignored")
        return Evaluation(**vars(conclude(total, self._options)))

    def evaluation(self) -> Evaluation:
        """The whole result, over all ranks."""
        with self.sync_context(should_sync=self.sync_on_compute):
            return self._evaluation()

    def compute(self) -> dict[str, Tensor]:
        """Each loss raw and calibrated, the perplexity, the audit's total variation, and 1 if it is miscalibrated."""
        model = self._evaluation().models[_NAME]
        assert model.calibration is not None
        values = {name: item.raw.mean for name, item in model.losses.items()}
        values |= {f"{name}_calibrated": item.calibrated.mean for name, item in model.losses.items() if item.calibrated}
        values |= {"perplexity": model.perplexity.mean, "total_variation": model.calibration.total_variation}
        values["miscalibrated"] = model.calibration.verdict == "miscalibrated"
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
