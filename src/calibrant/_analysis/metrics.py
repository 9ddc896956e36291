"""Metrics: the figures that are a total over the rows, divided by their weight or their length in bytes.

Losses, KL, bits per byte and top-token agreement are all metrics. One definition is enough for a metric to be
summed, given an interval, compared, sliced, ranked by, gated and shown.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.losses import Loss, loss as find_loss
from calibrant._core.results import Estimate, negate_estimate
from calibrant._core.scores import Scores
from calibrant._core.totals import Totals


class QuantityKind(Enum):
    """The kinds of thing that a summary sums."""

    WEIGHT = auto()  # of the rows that are not censored
    NATS = auto()
    BYTES = auto()
    ZEROS = auto()  # the rows of probability 0
    LIKELY = auto()  # the rows whose outcome had a probability over 1/2
    RISK = auto()  # over those rows, the probability of any other outcome
    LOSS = auto()
    METRIC = auto()
    SKETCH = auto()  # what tells how good a sketch of the reference is
    CONTENT = auto()  # a checksum of the documents, the same under any tokenizer
    OUTCOMES = auto()  # a checksum of the outcomes that they were cut into


class Quantity(NamedTuple):
    """One thing that is summed over the rows. The name tells those of one kind apart."""

    kind: QuantityKind
    name: str = ""


WEIGHT = Quantity(QuantityKind.WEIGHT)
NATS = Quantity(QuantityKind.NATS)
BYTES = Quantity(QuantityKind.BYTES)
ZEROS = Quantity(QuantityKind.ZEROS)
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
    denominator: Quantity = WEIGHT  # or BYTES, which makes it comparable between tokenizers
    unit: float = 1.0  # what the ratio is divided by, such as ln 2 for bits
    higher_is_better: bool = False
    bounds: tuple[float, float] = (-math.inf, math.inf)
    is_proportion: bool = False  # whether each row's value is 0 or 1
    format: Literal["decimals", "significant figures", "percent"] = "decimals"
    better_than: str = "better than"  # how a sentence says that one model wins

    needs_reference: bool = False
    # Its value if that is known without any data, as the KL from a table is.
    exact_value: Callable[[Totals], float | None] = lambda _: None
    loss: Loss | None = None  # if it is the mean of a loss
    summed_as: Quantity | None = None  # the sum that holds its values, if it does not have one of its own

    @property
    def numerator(self) -> Quantity:
        """The sum that holds its values."""
        return self.summed_as or Quantity(QuantityKind.METRIC, self.name)

    @property
    def summed_loss(self) -> Loss | None:
        """The loss whose total is its numerator, if there is one. That of bits per byte is log loss."""
        return LOG_LOSS.loss if self.numerator == NATS else self.loss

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
    is_proportion=True,
    format="percent",
    needs_reference=True,
    exact_value=partial(_exact_divergence, "agrees"),
)

# Those that `--metric` and `--rank-by` can name.
METRICS = [BITS_PER_BYTE, KL, TOTAL_VARIATION, TOP1_AGREEMENT]
# Those that every result has fields for, and that are therefore summed wherever the scores allow.
STANDARD_METRICS = (LOG_LOSS, BITS_PER_BYTE, KL, TOTAL_VARIATION, TOP1_AGREEMENT)


def find_metric(name: str) -> Metric:
    """Return the metric that a user names."""
    for metric in METRICS:
        if metric.name == name:
            return metric
    choices = ", ".join(metric.name for metric in METRICS)
    raise CalibrantError(f"unknown metric {quote(name)}; choose from {choices}, or give a loss with --loss")


def describe_metric(name: str, losses: Collection[str]) -> Metric:
    """Return a metric for a view to label and format, by its name in a result. `losses` are that result's."""
    if name in losses or name == LOG_LOSS.name:
        return metric_of_loss(Loss(name, np.negative))  # A view computes no values, so any function will do.
    return find_metric(name)
