"""Metrics: the figures that are a total over the rows, divided by their weight or their length in bytes.

Losses, KL, bits per byte, accuracy and ranks are all metrics. One definition is enough for a metric to be
summed, given an interval, compared, sliced, ranked by, gated and shown.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from calibrant._analysis import ranks
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core import columns
from calibrant._core.columns import FILE_COLUMN, RowNeeds
from calibrant._core.losses import Loss, loss as find_loss, power_sum_exponents
from calibrant._core.results import Estimate, negate_estimate
from calibrant._core.scores import Scores
from calibrant._core.totals import Totals


class QuantityKind(Enum):
    """The kinds of thing that a summary sums."""

    WEIGHT = auto()  # of the rows that are not censored
    NATS = auto()
    BYTES = auto()
    DOCUMENTS = auto()  # in which each document has the mean weight of its rows
    CENSORING = auto()  # what limits the figures of rows in which some choices were not listed
    ZEROS = auto()  # the rows of probability 0
    POSSIBLE = auto()  # the others
    LIKELY = auto()  # the rows whose outcome had a probability over 1/2
    RISK = auto()  # over those rows, the probability of any other outcome
    LOSS = auto()
    METRIC = auto()
    SKETCH = auto()  # what tells how good a sketch of the reference is
    CONTENT = auto()  # a checksum of the documents, the same under any tokenizer
    OUTCOMES = auto()  # a checksum of the outcomes that they were cut into

    __hash__ = object.__hash__  # That of `Enum` is written in Python, and quantities are looked up very often.


class Quantity(NamedTuple):
    """One thing that is summed over the rows. The name tells those of one kind apart."""

    kind: QuantityKind
    name: str = ""


WEIGHT = Quantity(QuantityKind.WEIGHT)
NATS = Quantity(QuantityKind.NATS)
BYTES = Quantity(QuantityKind.BYTES)
DOCUMENTS = Quantity(QuantityKind.DOCUMENTS)
SLACK = Quantity(QuantityKind.CENSORING, columns.SLACK)
UNLISTED = Quantity(QuantityKind.CENSORING, columns.UNLISTED)
UNRANKED = Quantity(QuantityKind.CENSORING, "the rows whose outcome was not listed")
ZEROS = Quantity(QuantityKind.ZEROS)
POSSIBLE = Quantity(QuantityKind.POSSIBLE)
LIKELY = Quantity(QuantityKind.LIKELY)
RISK = Quantity(QuantityKind.RISK)
NONNEGATIVE_KL = Quantity(QuantityKind.SKETCH, "the estimate of KL that is never negative")
SKETCH_VARIANCE = Quantity(QuantityKind.SKETCH, "the variance that the sketch adds to KL")


@dataclass(frozen=True, eq=False, kw_only=True)
class Metric:
    """The definition of a metric. To add one, make a `Metric` and list it in `METRICS`."""

    name: str  # in `--metric` and in the JSON
    label: str  # in sentences and in headers
    # Each row's value, or None if the scores lack what that needs. Censored rows are left out, whatever their value.
    values: Callable[[Scores], Array | None]
    description: str = ""  # a sentence that defines it for the reader of a report
    # BYTES makes it comparable between tokenizers. With DOCUMENTS, a document's value is the product of its rows'.
    denominator: Quantity = WEIGHT
    unit: float = 1.0  # what the ratio is divided by, such as ln 2 for bits
    higher_is_better: bool = False
    has_direction: bool = True  # If not, nothing is known of which way is better, and there is no winner.
    # What its values follow from: the probabilities, only their order, only the likeliest outcome, or none of those.
    basis: Literal["probabilities", "order", "top", "file"] = "probabilities"
    bounds: tuple[float, float] = (-math.inf, math.inf)
    # "bounded" allows for unseen rows at either of its bounds. "proportion" is for values of 0 or 1, but for ties.
    interval: Literal["mean", "bounded", "proportion", "none"] = "mean"
    format: Literal["decimals", "significant figures", "percent"] = "decimals"
    better_than: str = "better than"  # how a sentence says that one model wins

    needs_reference: bool = False
    needs_ranks: bool = False  # whether it takes the statistics that scoring finds only when they are asked for
    # Its value if that is known without any data, as the KL from a table is.
    exact_value: Callable[[Totals], float | None] = lambda _: None
    loss: Loss | None = None  # if it is the mean of a loss
    summed_as: Quantity | None = None  # the sum that holds its values, if it does not have one of its own
    like_loss: Loss | None = None  # the loss that says what a rare event would add to that sum, if it is no loss itself

    @property
    def numerator(self) -> Quantity:
        """The sum that holds its values."""
        return self.summed_as or Quantity(QuantityKind.METRIC, self.name)

    @property
    def summed_loss(self) -> Loss | None:
        """The loss whose total its numerator is, or is like. That of bits per byte is log loss."""
        return self.loss or self.like_loss

    def bounds_of(self, *, difference: bool) -> tuple[float, float]:
        """Return the least and the most that one model's value can be, or else a difference between two."""
        least, most = self.bounds
        return (least - most, most - least) if difference else self.bounds

    def harm(self, estimate: Estimate) -> Estimate:
        """Return a value of the metric, or a change in it, with the sign that makes higher mean worse."""
        return negate_estimate(estimate) if self.higher_is_better else estimate

    def candidate_harm(self, difference: Estimate) -> Estimate:
        """Return how much worse a candidate is, given the baseline's value minus its own, as a comparison holds it."""
        return self.harm(negate_estimate(difference))


_LOSS_DESCRIPTIONS = {
    "log": "Log loss is the mean of -ln q, in nats, with q the probability that the model gave to what really came.",
    "shifted-loglog": "The shifted-loglog loss is the mean of ln(1 - ln q), in which outliers count for less.",
    "linear": "Linear loss is the mean of -q, or minus the chance that one sample is right.",
}


def _loss_values(loss: Loss, scores: Scores) -> Array | None:
    """Return each row's loss, or None if it is non-local and the scores lack the sum of q ** k that it needs."""
    if loss.is_log:
        return 0.0 - scores.logprob  # a plain minus would give -0.0 at q = 1
    values = np.asarray(loss.value_at_logprob(scores.logprob), np.float64)
    if loss.power_sum_term is None:
        return values
    power_sums: Array | float | None = scores.columns.powers.get(loss.power_sum_term.exponent)
    if power_sums is None and scores.spectrum is not None:
        power_sums = scores.spectrum.power_sum(loss.power_sum_term.exponent)
    return None if power_sums is None else np.asarray(values + loss.power_sum_term.factor * power_sums)


def metric_of_loss(loss: Loss) -> Metric:
    """Return the metric that is the mean of a loss."""
    return Metric(
        name=loss.name,
        label=f"{loss.name} loss",
        values=partial(_loss_values, loss),
        description=_LOSS_DESCRIPTIONS.get(loss.name, ""),
        bounds=loss.bounds,
        loss=loss,
        summed_as=NATS if loss.is_log else Quantity(QuantityKind.LOSS, loss.name),
    )


def _divergence_values(name: str, scores: Scores) -> Array | None:
    """Return each row's value of the named divergence from the reference, or None without a reference."""
    divergences = scores.columns.divergences
    return None if divergences is None else np.asarray(getattr(divergences, name), np.float64)


def _loss_changes(scores: Scores) -> Array | None:
    """Return each row's log loss less the reference's, or None if that is not known. Two infinite ones tie."""
    divergences = scores.columns.divergences
    if divergences is None or (theirs := divergences.reference_logprob) is None:
        return None
    return np.asarray(np.subtract(theirs, scores.logprob, out=np.zeros(len(scores)), where=theirs != scores.logprob))


def _exact_divergence(name: str, totals: Totals) -> float | None:
    """Return the named divergence from the reference if it is known without data, as that from a table is."""
    return None if totals.reference is None or totals.reference.exact is None else getattr(totals.reference.exact, name)


LOG_LOSS = metric_of_loss(find_loss("log"))
BITS_PER_BYTE = Metric(
    name="bits-per-byte",
    label="bits per byte",
    values=lambda scores: None if scores.columns.nbytes is None else 0.0 - scores.logprob,
    description="Bits per byte is the log loss for each byte of text, which can be compared across tokenizers.",
    denominator=BYTES,
    unit=math.log(2),
    bounds=(0.0, math.inf),
    summed_as=NATS,
    like_loss=LOG_LOSS.loss,
)
KL = Metric(
    name="kl",
    label="KL",
    values=partial(_divergence_values, "kl"),
    description="KL is how far a model's whole distribution is from the reference's, in nats. An exact copy has 0.",
    bounds=(0.0, math.inf),
    format="significant figures",
    better_than="nearer to the reference than",
    needs_reference=True,
    exact_value=partial(_exact_divergence, "kl"),
)
LOSS_CHANGE = Metric(
    name="loss-change",
    label="change in log loss",
    values=_loss_changes,
    description="The change in log loss is a model's less the reference's, on the same data.",
    needs_reference=True,
)
TOTAL_VARIATION = Metric(
    name="total-variation",
    label="total variation",
    values=partial(_divergence_values, "total_variation"),
    description="Total variation is the share of the probability that would have to move to match the reference.",
    bounds=(0.0, 1.0),
    format="percent",
    better_than="nearer to the reference than",
    needs_reference=True,
    exact_value=partial(_exact_divergence, "total_variation"),
)
TOP1_AGREEMENT = Metric(
    name="top1-agreement",
    label="top-1 agreement",
    values=partial(_divergence_values, "agrees"),
    description="Top-1 agreement is how often a model and the reference have the same likeliest outcome.",
    higher_is_better=True,
    bounds=(0.0, 1.0),
    interval="proportion",
    basis="top",
    format="percent",
    needs_reference=True,
    exact_value=partial(_exact_divergence, "agrees"),
)


def _statistic_values(name: str, scores: Scores) -> Array | None:
    return scores.columns.statistics.get(name)


def _rank_values(formula: Callable[[Array, Array], Array], scores: Scores) -> Array | None:
    statistics = scores.columns.statistics
    return formula(statistics[columns.HIGHER], statistics[columns.TIED]) if columns.HIGHER in statistics else None


def _metric_of_ranks(name: str, label: str, formula: Callable[[Array, Array], Array], description: str) -> Metric:
    return Metric(
        name=name,
        label=label,
        values=partial(_rank_values, formula),
        description=description,
        higher_is_better=True,
        basis="order",
        bounds=(0.0, 1.0),
        interval="bounded",
        needs_ranks=True,
    )


def _top(k: int) -> Metric:
    description = f"Top-{k} accuracy is how often the true outcome is among the model's first {k}."
    metric = _metric_of_ranks(f"top:{k}", f"top-{k} accuracy", partial(ranks.is_in_top, k=k), description)
    return replace(metric, interval="proportion", format="percent", basis="top" if k == 1 else "order")


def _ndcg(k: int) -> Metric:
    description = f"NDCG@{k} is the mean of 1 / log2(1 + rank) of the true outcome, with 0 for a rank past {k}."
    return _metric_of_ranks(f"ndcg:{k}", f"NDCG@{k}", partial(ranks.discounted_gain, k=k), description)


def _calibration_gaps(scores: Scores) -> Array | None:
    """Return whether each row's likeliest outcome came, less its probability."""
    correct = ACCURACY.values(scores)
    return None if correct is None else correct - scores.columns.statistics[columns.CONFIDENCE]


ACCURACY = replace(
    _top(1),
    name="accuracy",
    label="accuracy",
    description="Accuracy is how often the likeliest outcome is the true one.",
)
EXACT = replace(
    ACCURACY,
    name="exact",
    label="exact match",
    description="Exact match is the share of documents in which every outcome is the model's likeliest.",
    denominator=DOCUMENTS,
)
MRR = _metric_of_ranks("mrr", "MRR", ranks.reciprocal_rank, "MRR is the mean of 1 / rank of the true outcome.")
BRIER = Metric(
    name="brier",
    label="Brier score",
    values=partial(_statistic_values, columns.BRIER),
    description="The Brier score is the probabilities' squared error, summed over the classes and halved for two.",
    bounds=(0.0, 2.0),
    interval="bounded",
    needs_ranks=True,
    like_loss=Loss("brier", lambda logprob: 2 * np.expm1(logprob) ** 2),  # as where one rival has all the rest
)
ECE = Metric(
    name="ece",
    label="ECE",
    values=_calibration_gaps,
    description=(
        "ECE is the mean gap between the top probability and the accuracy, in 15 equal bins. Noise alone makes it "
        "positive, so it has no interval, and beside it stands what a calibrated model would show."
    ),
    bounds=(0.0, 1.0),
    interval="none",
    needs_ranks=True,
)
OUTSIDE_CHOICES = Metric(
    name="outside-choices",
    label="mass outside the choices",
    values=partial(_statistic_values, columns.OUTSIDE),
    description="The mass outside the choices is the probability of a first token that is not listed as one of them.",
    basis="file",
    bounds=(0.0, 1.0),
    format="percent",
)

# Those that `--metric` and `--rank-by` can name, beside those with a parameter.
METRICS = [ACCURACY, MRR, BRIER, ECE, EXACT, BITS_PER_BYTE, KL, TOTAL_VARIATION, TOP1_AGREEMENT, OUTSIDE_CHOICES]
_FAMILIES = {"top": _top, "ndcg": _ndcg}
# Those that every result has fields or notes for, and that are therefore summed wherever the scores allow.
STANDARD_METRICS = (LOG_LOSS, BITS_PER_BYTE, KL, TOTAL_VARIATION, TOP1_AGREEMENT, LOSS_CHANGE, OUTSIDE_CHOICES)
CLASSIFIER_METRICS = (ACCURACY.name, BRIER.name, ECE.name)
RECOMMENDER_METRICS = ("ndcg:10", "top:10", MRR.name)

# The usual names of columns in which more is better, and of those in which less is.
_HIGHER_IS_BETTER = re.compile(
    r"(is_?)?correct|acc(uracy|_norm)?|f1|reward|bleu|rouge\w*|chrf|exact_match|em|success|recall"
)
_LOWER_IS_BETTER = re.compile(r"(\w+_)?(loss|errors?|cost|latency)(_m?s)?|nll|wer|cer|mae|r?mse")


def _split_column_name(name: str) -> tuple[str, str]:
    """Return the column that a metric such as `column:f1:higher` is of, and the direction that it states, if any."""
    column, _, direction = name.removeprefix(FILE_COLUMN).rpartition(":")
    return (column, direction) if direction in ("higher", "lower") else (name.removeprefix(FILE_COLUMN), "")


@cache  # A metric is known by its identity.
def _metric_with_parameter(name: str) -> Metric | None:
    family, _, parameter = name.partition(":")
    if family in _FAMILIES and re.fullmatch(r"[1-9][0-9]{0,11}", parameter):
        return _FAMILIES[family](int(parameter))
    column, direction = _split_column_name(name)
    if not name.startswith(FILE_COLUMN) or not column:
        return None
    is_higher = direction == "higher" if direction else bool(_HIGHER_IS_BETTER.fullmatch(column.lower()))
    return Metric(
        name=name,
        label=column,
        values=partial(_statistic_values, FILE_COLUMN + column),
        higher_is_better=is_higher,
        has_direction=bool(direction or is_higher or _LOWER_IS_BETTER.fullmatch(column.lower())),
        basis="file",
    )


def look_up(name: object) -> Metric | None:
    """Return the metric of this name, or None if there is none."""
    if not isinstance(name, str):
        return None
    return next((metric for metric in METRICS if metric.name == name), None) or _metric_with_parameter(name)


def list_metric_choices() -> str:
    return ", ".join([*(metric.name for metric in METRICS), "top:K", "ndcg:K", "column:NAME"])


def find_metric(name: str) -> Metric:
    """Return the metric that a user names."""
    if (metric := look_up(name)) is None:
        raise CalibrantError(
            f"unknown metric {quote(name)}; choose from {list_metric_choices()}, or give a loss with --loss"
        )
    return metric


def resolve_metrics(names: str | Iterable[str] | None) -> list[Metric]:
    """Return the metrics that one name or several stand for, without repeats."""
    return list(dict.fromkeys(map(find_metric, [names] if isinstance(names, str) else names or ())))


def find_needs(losses: Iterable[Loss], metrics: Collection[Metric]) -> RowNeeds:
    """Return what scoring must keep of each row for these losses and metrics."""
    of_columns = (_split_column_name(metric.name)[0] for metric in metrics if metric.name.startswith(FILE_COLUMN))
    return RowNeeds(
        powers=tuple(power_sum_exponents(losses)),
        ranks=any(metric.needs_ranks for metric in metrics),
        columns=tuple(dict.fromkeys(of_columns)),
    )


def describe_metric(name: str, losses: Collection[str]) -> Metric:
    """Return a metric for a view to label and format, by its name in a result. `losses` are that result's."""
    if name in losses or name == LOG_LOSS.name:
        return metric_of_loss(Loss(name, np.negative))  # A view computes no values, so any function will do.
    return find_metric(name)
