"""`evaluate`: from scores that the user has in hand to a result."""

from collections.abc import Iterable, Mapping
from typing import Any

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.stream import summarise_all
from calibrant._base.errors import CalibrantError
from calibrant._base.options import EvaluationOptions
from calibrant._checks.result import build_result
from calibrant._core.class_groups import validate_class_groups
from calibrant._core.losses import DEFAULT_LOSSES, LossLike
from calibrant._core.scores import Scores
from calibrant._report.evaluation import Evaluation


def evaluate(
    scores: Scores | Iterable[Scores] | Mapping[str, Scores | Iterable[Scores]],
    *,
    losses: LossLike | Iterable[LossLike] = DEFAULT_LOSSES,
    metrics: str | Iterable[str] | None = None,
    rank_by: str | None = None,
    confidence: float = EvaluationOptions.confidence,
    buckets: int = EvaluationOptions.buckets,
    tolerance: float = EvaluationOptions.tolerance,
    by: str | Iterable[str] | None = None,
    class_groups: Mapping[Any, object] | None = None,
) -> Evaluation:
    """Return losses with intervals and an audit for each model, and a verdict for each pair.

    Args:
        scores: One model's Scores, or a mapping from names to Scores. An iterable of batches may stand for any of
            them; it is read once, in bounded memory.
        losses: The losses, by name or as `Loss` objects.
        metrics: Other figures to compare, as `--metric` names them: "accuracy", "top:5", "kl" and so on. By default
            they are those that the scores were made with.
        rank_by: The name of the loss or the metric that leads the ranking.
        confidence: The level of the intervals.
        buckets: The number of buckets for calibrated losses.
        tolerance: How far observed / expected mass may be from 1 in a calibrated bucket.
        by: Fields that the scores hold, or "position". Each of their slices gets a result. With "class" among them,
            each class is audited, and so are groups of classes.
        class_groups: A mapping from each class's label to its group. By default classes are grouped by their expected
            frequency.

    >>> evaluate(Scores([-1.0, -1.0, -1.0, -5.0])).models["model"].losses["log"].raw.mean
    2.0
    """
    evaluation_options = EvaluationOptions(rank_by=rank_by, confidence=confidence, buckets=buckets, tolerance=tolerance)
    groups = None if class_groups is None else validate_class_groups(class_groups)
    criteria = Criteria.of(losses, evaluation_options, by, groups, metrics)
    named = scores if isinstance(scores, Mapping) else {"model": scores}
    if not named:
        raise CalibrantError("there is no model to evaluate; give Scores, or a mapping from names to Scores")
    sources = {str(name): _require_scores(item) for name, item in named.items()}
    return Evaluation.of(build_result(summarise_all(sources, criteria), criteria))


def _require_scores(source: Scores | Iterable[Scores]) -> Scores | Iterable[Scores]:
    """Return the argument, and refuse it unless it is Scores or an iterable, whose items are not checked here."""
    if not isinstance(source, Scores | Iterable):
        raise CalibrantError(f"expected Scores, not {type(source).__name__}; to evaluate a model, score() it first")
    return source
