"""Losses and the audit as a TorchMetrics metric."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torchmetrics import Metric

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.stream import summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._base.arrays import Array, as_array, mix
from calibrant._base.errors import CalibrantError
from calibrant._base.options import EvaluationOptions
from calibrant._checks.result import build_result
from calibrant._core.losses import DEFAULT_LOSSES, LossLike
from calibrant._logits.scoring import score_logits
from calibrant._report.evaluation import Evaluation

_NAME = "model"


class AuditMetric(Metric):
    """Accumulates losses and the spectrum in bounded memory, and merges them across ranks.

    `update` takes logits with outcomes on the last axis, as `from_logits` does. Each sequence is a document.
    `compute` gives numbers to log, and `evaluation` the whole result. Both are collective calls.
    """

    is_differentiable = False
    full_state_update = True
    summaries: list[Tensor] | Tensor

    def __init__(
        self,
        losses: LossLike | Iterable[LossLike] = DEFAULT_LOSSES,
        *,
        ignore_index: int = -100,
        tolerance: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._criteria, self.ignore_index = (
            Criteria.of(losses, EvaluationOptions(tolerance=tolerance)),
            ignore_index,
        )
        # A summary is no sum of tensors, so it travels as bytes, and the ranks' bytes are laid end to end.
        self.add_state("summaries", [], dist_reduce_fx="cat")
        self._store(Summary())

    def _store(self, total: Summary) -> None:
        self.summaries = [torch.frombuffer(bytearray(pickle.dumps(total)), dtype=torch.uint8).to(self.device)]

    def reset(self) -> None:
        """Forget everything. A rank that then sees no batch still has bytes to send."""
        super().reset()
        self._store(Summary())

    def _summary(self) -> Summary:
        parts = self.summaries if isinstance(self.summaries, list) else [self.summaries]
        data = b"".join(part.cpu().numpy().tobytes() for part in parts)
        stream, total = io.BytesIO(data), Summary()
        while stream.tell() < len(data):
            total = total.merge(pickle.load(stream))
        return total

    def persistent(self, mode: bool = False) -> None:
        """The state is never written to a checkpoint, since loading it again could run code."""

    def update(self, logits: Tensor, targets: Tensor, reference: Tensor | None = None) -> None:
        """Add a batch. `reference` is another model's logits for it, to be given with every batch or with none."""
        total, documents = self._summary(), None
        if logits.ndim > 2 and targets.shape == logits.shape[:-1]:
            documents = self._labels(targets, total.models[_NAME].tallies.rows if total.models else 0)
        batch = score_logits(logits, targets, documents, self._criteria.powers, True, self.ignore_index, reference)
        if len(batch):
            self._store(total.merge(summarise_all({_NAME: batch}, self._criteria)))

    def _labels(self, targets: Tensor, done: int) -> Array:
        """A label for each sequence, from its rank and the rows before it, so that equal sequences stay apart.

        Its targets go in too, for ranks that are merged by other means than `torch.distributed`.
        """
        rows = as_array(targets).reshape(len(targets), -1).astype(np.int64)
        kept = rows != self.ignore_index
        content = np.where(kept, mix(rows + (kept.cumsum(axis=1) << 32)), 0).sum(axis=1)
        rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
        ends = done + kept.sum(axis=1).cumsum()
        return np.asarray((content + mix(mix(ends + (rank << 44)))).view(np.int64))

    def _evaluation(self) -> Evaluation:
        if not (total := self._summary()).models:
            raise CalibrantError("the metric has no observations; call update with targets that are not all ignored")
        return Evaluation.of(build_result(total, self._criteria))

    def evaluation(self) -> Evaluation:
        """The whole result, over all ranks."""
        with self.sync_context(should_sync=self.sync_on_compute):
            return self._evaluation()

    def compute(self) -> dict[str, Tensor]:
        """Each loss raw and calibrated, the perplexity, the audit's total variation, and 1 if it is miscalibrated.

        With a reference there are also `kl`, `reference_total_variation` and `top1_agreement`.
        """
        model = self._evaluation().models[_NAME]
        assert model.calibration is not None
        values = {name: item.raw.mean for name, item in model.losses.items()}
        values |= {f"{name}_calibrated": item.calibrated.mean for name, item in model.losses.items() if item.calibrated}
        values |= {"perplexity": model.perplexity.mean, "total_variation": model.calibration.total_variation}
        values["miscalibrated"] = model.calibration.verdict == "miscalibrated"
        if (found := model.reference) is not None:
            values |= {"kl": found.kl.mean, "reference_total_variation": found.total_variation.mean}
            values["top1_agreement"] = found.top1_agreement.mean
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
