"""`evaluate`: from scores that the user has in hand to a result."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.evaluate import conclude
from calibrant._analysis.summary.stream import summarise_all
from calibrant._base.errors import CalibrantError
from calibrant._base.options import EvaluationOptions
from calibrant._core.batch import Batch
from calibrant._core.class_groups import checked_groups
from calibrant._core.fields import SliceRequest
from calibrant._core.losses import DEFAULT_LOSSES, LossLike, resolve
from calibrant._core.scores import Scores, batch_of
from calibrant._report.evaluation import Evaluation, evaluation_of


def evaluate(
    scores: Scores | Iterable[Scores] | Mapping[str, Scores | Iterable[Scores]],
    *,
    losses: LossLike | Iterable[LossLike] = DEFAULT_LOSSES,
    confidence: float = EvaluationOptions.confidence,
    buckets: int = EvaluationOptions.buckets,
    tolerance: float = EvaluationOptions.tolerance,
    by: str | Iterable[str] | None = None,
    class_groups: Mapping[Any, object] | None = None,
) -> Evaluation:
    """Losses with intervals and an audit for each model, and a verdict for each pair.

    `scores` is one model's Scores, or a mapping from names to Scores. An iterable of batches may stand for any of
    them; it is read once, in bounded memory. `buckets` is the number used for calibrated losses. `tolerance` is how
    far observed / expected mass may be from 1 in a calibrated bucket.

    `by` names fields that the scores hold, or "position", and each of their slices then gets a result. With "class"
    among them, each class is audited, and so are groups of classes: by expected frequency, or as in `class_groups`,
    which maps a class's label to its group.

    >>> evaluate(Scores([-1.0, -1.0, -1.0, -5.0])).models["model"].losses["log"].raw.mean
    2.0
    """
    judging = EvaluationOptions(confidence=confidence, buckets=buckets, tolerance=tolerance)
    groups = None if class_groups is None else checked_groups(class_groups)
    criteria = Criteria(resolve(losses), judging, asked=SliceRequest.of(by), class_groups=groups)
    named = scores if isinstance(scores, Mapping) else {"model": scores}
    if not named:
        raise CalibrantError("there is no model to evaluate; give Scores, or a mapping from names to Scores")
    sources = {str(name): _batches(item) for name, item in named.items()}
    return evaluation_of(conclude(summarise_all(sources, criteria.losses, criteria.asked.fields), criteria))


def _batches(source: Scores | Iterable[Scores]) -> Batch | Iterator[Batch]:
    if isinstance(source, Scores):
        return batch_of(source)
    if not isinstance(source, Iterable):
        raise CalibrantError(f"expected Scores, not {type(source).__name__}; to evaluate a model, score() it first")
    return map(batch_of, source)
