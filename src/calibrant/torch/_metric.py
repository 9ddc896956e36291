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
from calibrant._base.arrays import Array, as_array, splitmix64
from calibrant._base.errors import CalibrantError
from calibrant._base.options import EvaluationOptions
from calibrant._checks.result import build_result
from calibrant._core.losses import DEFAULT_LOSSES, LossLike
from calibrant._logits.scoring import refuse_probabilities, score_logits
from calibrant._report.evaluation import Evaluation

_NAME = "model"


class AuditMetric(Metric):
    """A metric that accumulates losses and the spectrum in bounded memory, and merges them across ranks.

    `compute` gives numbers to log, and `evaluation` the whole result. Both are collective calls.

    Args:
        losses: The losses to report.
        ignore_index: The target that marks a position to leave out.
        tolerance: How far the audit allows a bucket's ratio of observed to expected to be from 1.
        **kwargs: Options for `torchmetrics.Metric`.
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
        self._criteria = Criteria.of(losses, EvaluationOptions(tolerance=tolerance))
        self.ignore_index = ignore_index
        # Summaries cannot be merged by adding tensors, so each travels as bytes, and the ranks' bytes are concatenated.
        self.add_state("summaries", [], dist_reduce_fx="cat")
        self._store_summary(Summary())

    def _store_summary(self, total: Summary) -> None:
        """Replace the metric's state by this summary, pickled into a tensor of bytes."""
        self.summaries = [torch.frombuffer(bytearray(pickle.dumps(total)), dtype=torch.uint8).to(self.device)]

    def reset(self) -> None:
        """Forget everything. A rank that then sees no batch still has bytes to send."""
        super().reset()
        self._store_summary(Summary())

    def _load_summary(self) -> Summary:
        """Return the merged summaries in the state: this rank's alone, or every rank's while it is synchronised."""
        parts = self.summaries if isinstance(self.summaries, list) else [self.summaries]
        data = b"".join(part.cpu().numpy().tobytes() for part in parts)
        stream = io.BytesIO(data)
        total = Summary()
        while stream.tell() < len(data):
            total = total.merge(pickle.load(stream))
        return total

    def persistent(self, mode: bool = False) -> None:
        """Do nothing. The state is never written to a checkpoint, since loading it again could run code."""

    def update(self, logits: Tensor, targets: Tensor, reference: Tensor | None = None) -> None:
        """Add a batch, in which each sequence is a document.

        Args:
            logits: Logits with the outcomes on the last axis, as `from_logits` takes them.
            targets: The index of the true outcome at each position.
            reference: Another model's logits for the batch. Give it with every batch or with none.
        """
        total = self._load_summary()
        documents = None
        if logits.ndim > 2 and targets.shape == logits.shape[:-1]:
            rows_before = total.models[_NAME].tallies.rows if total.models else 0
            documents = self._label_sequences(targets, rows_before)
        scores = score_logits(
            logits,
            targets,
            documents,
            needs=self._criteria.needs,
            ignore_index=self.ignore_index,
            reference=reference,
        )
        refuse_probabilities(logits, scores.logprob)
        if len(scores):
            self._store_summary(total.merge(summarise_all({_NAME: scores}, self._criteria)))

    def forward(self, logits: Tensor, targets: Tensor, reference: Tensor | None = None) -> Any:
        """Add a batch as `update` does, and return what `compute` gives for it alone, or {} if it has no target."""
        if not (targets != self.ignore_index).any():
            self.update(logits, targets, reference)
            return {}
        return super().forward(logits, targets, reference)

    def _label_sequences(self, targets: Tensor, rows_before: int) -> Array:
        """Return a document label for each sequence, so that even equal sequences count as different documents.

        The label is a hash of the rank and of the number of rows so far. The sequence's targets go in too, for ranks
        that are merged by other means than `torch.distributed`.
        """
        sequences = as_array(targets).reshape(len(targets), -1).astype(np.int64)
        mask = sequences != self.ignore_index
        target_hash = np.where(mask, splitmix64(sequences + (mask.cumsum(axis=1) << 32)), 0).sum(axis=1)
        rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
        ends = rows_before + mask.sum(axis=1).cumsum()
        return np.asarray((target_hash + splitmix64(splitmix64(ends + (rank << 44)))).view(np.int64))

    def _build_evaluation(self) -> Evaluation:
        total = self._load_summary()
        if not total.models:
            raise CalibrantError("the metric has no observations; call update with targets that are not all ignored")
        return Evaluation.of(build_result(total, self._criteria))

    def evaluation(self) -> Evaluation:
        """Return the whole result, over all ranks."""
        with self.sync_context(should_sync=self.sync_on_compute):
            return self._build_evaluation()

    def compute(self) -> dict[str, Tensor]:
        """Return each loss, raw and calibrated, with `perplexity`, the audit's `total_variation` and `miscalibrated`.

        The last is 1 or 0. With a reference there are also `kl`, `reference_total_variation` and `top1_agreement`.
        """
        model = self._build_evaluation().models[_NAME]
        assert model.calibration is not None
        values = {name: loss.raw.mean for name, loss in model.losses.items()}
        values |= {f"{name}_calibrated": loss.calibrated.mean for name, loss in model.losses.items() if loss.calibrated}
        values |= {"perplexity": model.perplexity.mean, "total_variation": model.calibration.total_variation}
        values["miscalibrated"] = model.calibration.verdict == "miscalibrated"
        if (reference := model.reference) is not None:
            values |= {"kl": reference.kl.mean, "reference_total_variation": reference.total_variation.mean}
            values["top1_agreement"] = reference.top1_agreement.mean
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
