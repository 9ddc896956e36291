"""Each row's terms of the sums in a summary, and the counts that go with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.metrics import (
    BYTES,
    DOCUMENTS,
    LOG_LOSS,
    NATS,
    NONNEGATIVE_KL,
    POSSIBLE,
    SKETCH_VARIANCE,
    SLACK,
    STANDARD_METRICS,
    UNLISTED,
    UNRANKED,
    WEIGHT,
    Metric,
    Quantity,
    QuantityKind,
)
from calibrant._analysis.summary.rare_events import Risks
from calibrant._base.arrays import Array, hash_labels, log
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.merging import Mergeable
from calibrant._core.columns import Columns
from calibrant._core.scores import Scores


@dataclass(frozen=True, eq=False)
class RowTerms(Mergeable):
    """The terms of every row, which are kept for few rows without documents, to find those that decide a comparison."""

    columns: Mapping[tuple[str, Quantity], Array]  # by model and quantity
    counts: Array  # the draws that each row stands for

    merge_rules = {
        "columns": lambda first, second: {key: np.concatenate((first[key], second[key])) for key in first},
        "counts": lambda first, second: np.concatenate((first, second)),
    }

    @classmethod
    def of(cls, terms: Mapping[tuple[str, Quantity], Array | float], counts: Array | None, rows: int) -> RowTerms:
        columns = {key: np.broadcast_to(values, rows) for key, values in terms.items()}
        return cls(columns, np.broadcast_to(1.0, rows) if counts is None else counts)


_LOG_OF_ZERO = -1e4  # in a sum of logs, which must stay finite
Terms: TypeAlias = dict[Quantity, Array | float]  # for each row, or one number for all


@dataclass(frozen=True)
class Tallies(Mergeable):
    """Counts over one model's rows. An observation is a draw, so a row may hold many, or none."""

    rows: int
    observations: int
    censored: int  # those with no score
    limited: int  # those whose score is only an upper limit
    weight: float  # of all the observations
    # With sample weights only: the sum of the observations' squared weights, and their number, which is not whole
    # until all the shares of each soft label are in.
    squared_weights: float
    label_shares: float
    target_mass: float  # of a target that is known exactly
    likely: float  # the observations whose outcome had a probability over 1/2
    risk: float  # their total probability of any other outcome
    # For each quantity, the observations at which it is infinite. They are left out of its sum.
    plus_infinity: Counter[Quantity] = field(default_factory=Counter)
    minus_infinity: Counter[Quantity] = field(default_factory=Counter)

    @property
    def is_weighted(self) -> bool:
        """Whether any row has a sample weight above 0, or a soft label."""
        return self.label_shares > 0

    @property
    def unit_weight(self) -> float:
        """The weight that is worth one observation: the total over Kish's effective sample size."""
        return self.squared_weights / self.weight if self.squared_weights else 1.0

    @property
    def zero_probability(self) -> int:
        """The number of observations of probability 0."""
        return self.plus_infinity[NATS]


def metric_values(name: str, batch: Scores, criteria: Criteria) -> dict[Metric, Array]:
    """Return each row's value of every metric that the scores allow. A loss that they do not allow is refused."""
    values = {}
    for metric in dict.fromkeys((*STANDARD_METRICS, *criteria.losses, *criteria.metrics)):
        if metric.numerator == NATS and metric.loss is not None and LOG_LOSS in values:
            continue  # Log loss is always there, whether or not it was asked for.
        if (column := metric.values(batch)) is not None:
            if column.shape != (len(batch),):
                raise CalibrantError(f"{metric.label} must give one value for each log-probability")
            values[metric] = np.asarray(column, np.float64)
        elif metric.loss is not None:
            raise CalibrantError(
                f"{metric.name} needs the probability of every outcome, which the scores of {quote(name)} do not hold. "
                f"Use a table, or ask for it while scoring logits: losses=[{metric.name!r}], or --loss {metric.name}"
            )
    return values


def compute_terms(batch: Scores, metrics: Mapping[Metric, Array], risks: Risks) -> tuple[Tallies, Terms]:
    """Return the counts, and each row's terms of the sums. Infinite and censored terms are counted, and stand as 0."""
    columns = batch.columns
    censored = np.isnan(columns.logprob) if np.isnan(columns.logprob.min()) else None
    draws = columns.weights if columns.weights is columns.counts else np.asarray(columns.weights) > 0

    def count(mask: Array) -> int:
        return int(mask.sum() if draws is None else draws[mask].sum())

    likely_draws = None if columns.weights is None else columns.weights[risks.rows]
    observations = len(batch) if draws is None else int(draws.sum())
    weights = np.empty(0) if columns.sample_weights is None else columns.sample_weights
    shares = np.ones(len(weights)) if columns.label_shares is None else columns.label_shares
    tallies = Tallies(
        rows=len(batch),
        observations=observations,
        limited=count(columns.statistics[SLACK.name] > 0) if SLACK.name in columns.statistics else 0,
        weight=float(observations if columns.sample_weights is None else weights.sum()),
        squared_weights=float(np.einsum("i,i", weights, weights / shares)),
        label_shares=float(shares[weights > 0].sum()),
        censored=0 if censored is None else count(censored),
        target_mass=0.0 if columns.probs is None else float(columns.probs.sum()),
        likely=float(len(risks.rows) if likely_draws is None else likely_draws.sum()),
        risk=float(risks.risks.sum() if likely_draws is None else np.einsum("i,i", likely_draws, risks.risks)),
    )
    terms: Terms = {WEIGHT: 1.0 if censored is None else 1.0 - censored}
    for quantity, values in _quantity_values(columns, metrics).items():
        if censored is not None:
            values = np.where(censored, 0.0, values)
        if not np.isfinite(values).all():
            if np.isnan(values).any():
                raise CalibrantError(
                    f"{quote(quantity.name)} is NaN at log-probability "
                    f"{columns.logprob[np.argmax(np.isnan(values))]}; define it for all values from -inf to 0"
                )
            tallies.plus_infinity[quantity] = count(values == np.inf)
            tallies.minus_infinity[quantity] = count(values == -np.inf)
            values = np.where(np.isfinite(values), values, 0.0)
        terms[quantity] = values
    terms[POSSIBLE] = (columns.logprob > -np.inf) * 1.0 if tallies.zero_probability else terms[WEIGHT]
    if columns.documents is None and any(metric.denominator == DOCUMENTS for metric in metrics):
        terms[DOCUMENTS] = terms[WEIGHT]
    return tallies, terms


def _quantity_values(columns: Columns, metrics: Mapping[Metric, Array]) -> dict[Quantity, Array]:
    """Return each row's value of everything that is summed."""
    values = {metric.numerator: column for metric, column in metrics.items()}
    if columns.documents is not None:
        values |= _terms_of_whole_documents(columns, metrics)
    if SLACK.name in columns.statistics:
        slack = columns.statistics[SLACK.name]
        values |= {SLACK: slack, UNLISTED: columns.statistics[UNLISTED.name], UNRANKED: np.isinf(slack) * 1.0}
    if columns.nbytes is not None:
        values[BYTES] = columns.nbytes
    divergences = columns.divergences
    if divergences is not None and divergences.steady_kl is not None and divergences.noise is not None:
        values |= {NONNEGATIVE_KL: divergences.steady_kl, SKETCH_VARIANCE: divergences.noise}
    return values


def _terms_of_whole_documents(columns: Columns, metrics: Mapping[Metric, Array]) -> dict[Quantity, Array]:
    """Return terms whose weighted sums are each document's number of rows, and the logs of its products of values."""
    terms = {}
    for metric, values in metrics.items():
        if metric.denominator != DOCUMENTS:
            continue
        if columns.label_shares is not None:
            raise CalibrantError(f"soft labels have no {metric.label}; ask for accuracy")
        weights = np.ones(len(columns)) if columns.weights is None else columns.weights
        terms[DOCUMENTS] = np.divide(1, weights, out=np.zeros(len(columns)), where=weights > 0)
        terms[metric.numerator] = np.maximum(log(values), _LOG_OF_ZERO) * terms[DOCUMENTS]
    return terms


def checksum_terms(columns: Columns, *, of_outcomes: bool) -> dict[Quantity, Array]:
    """Return terms whose sums agree between documents of the same content and, if asked, of the same outcomes."""

    def checksum(labels: Array) -> Array:
        return (hash_labels(labels) >> np.uint64(44)).astype(np.float64)  # 20 bits, so that sums are exact

    terms = {Quantity(QuantityKind.CONTENT, kind): column for kind, column in columns.digests.items()}
    if of_outcomes and columns.text is not None:
        form = "text" if columns.text.dtype == object else "numbers"
        terms[Quantity(QuantityKind.OUTCOMES, form)] = checksum(columns.text)
    if of_outcomes and columns.ids is not None:
        terms[Quantity(QuantityKind.OUTCOMES, "ids")] = checksum(columns.ids)
    return terms
