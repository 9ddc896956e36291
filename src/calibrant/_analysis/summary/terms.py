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
    LOG_LOSS,
    NATS,
    NONNEGATIVE_KL,
    SKETCH_VARIANCE,
    STANDARD_METRICS,
    WEIGHT,
    Metric,
    Quantity,
    QuantityKind,
)
from calibrant._analysis.summary.rare_events import Risks
from calibrant._base.arrays import Array, hash_labels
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


Terms: TypeAlias = dict[Quantity, Array | float]  # for each row, or one number for all


@dataclass(frozen=True)
class Tallies(Mergeable):
    """Counts over one model's rows. An observation is a draw, so a row may hold many, or none."""

    rows: int
    observations: int
    censored: int
    target_mass: float  # of a target that is known exactly
    likely: float  # the observations whose outcome had a probability over 1/2
    risk: float  # their total probability of any other outcome
    # For each quantity, the observations at which it is infinite. They are left out of its sum.
    plus_infinity: Counter[Quantity] = field(default_factory=Counter)
    minus_infinity: Counter[Quantity] = field(default_factory=Counter)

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
    draws = columns.counts if columns.probs is None else columns.probs > 0

    def count(mask: Array) -> int:
        return int(mask.sum() if draws is None else draws[mask].sum())

    likely_draws = None if columns.counts is None else columns.counts[risks.rows]
    tallies = Tallies(
        rows=len(batch),
        observations=len(batch) if draws is None else int(draws.sum()),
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
    return tallies, terms


def _quantity_values(columns: Columns, metrics: Mapping[Metric, Array]) -> dict[Quantity, Array]:
    """Return each row's value of everything that is summed."""
    values = {metric.numerator: column for metric, column in metrics.items()}
    if columns.nbytes is not None:
        values[BYTES] = columns.nbytes
    divergences = columns.divergences
    if divergences is not None and divergences.steady_kl is not None and divergences.noise is not None:
        values |= {NONNEGATIVE_KL: divergences.steady_kl, SKETCH_VARIANCE: divergences.noise}
    return values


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
