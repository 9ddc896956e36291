"""How much a repair lowers the log loss of held-out data."""

import math

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.metrics import LOG_LOSS
from calibrant._analysis.summary.stream import summarise_all
from calibrant._base.arrays import Array
from calibrant._base.storage import Header
from calibrant._core.columns import Columns
from calibrant._core.results import Estimate
from calibrant._core.scores import Scores


def estimate_gain(before: Array, after: Array, **columns: Array | None) -> Estimate:
    """Return the mean of the losses before less those after, with the 95% interval that `evaluate` would give.

    `columns` are the rows' `counts`, `probs`, `documents` or `sample_weights`.
    """
    criteria = Criteria.of(LOG_LOSS.name)
    scores = {
        name: Scores.of(Columns.from_named({"logprob": -np.maximum(losses, 0.0)} | _drop_missing(columns)))
        for name, losses in (("before", before), ("after", after))
    }
    estimator = Estimator.of(summarise_all(scores, criteria), criteria)
    return estimator.interval(criteria.level, LOG_LOSS, "before", "after")


def _drop_missing(columns: dict[str, Array | None]) -> dict[str, Array]:
    return {name: column for name, column in columns.items() if column is not None}


def describe_gain(gain: Estimate) -> str:
    """Return a sentence on whether a repair is shown to help."""
    if not gain.low <= gain.high or math.isnan(gain.mean):
        return f"The gain is {gain.mean:.4g} nats, with no interval, as there are too few documents"
    size = f"{gain.mean:.4g} nats" + (f" (95%: {gain.low:.4g} to {gain.high:.4g})" if gain.low < gain.high else "")
    if gain.low > 0:
        return f"The repair helps: the gain is {size}"
    return f"The repair {'hurts' if gain.high < 0 else 'is not shown to help'}: the gain is {size}"


def gain_to_header(gain: Estimate | None) -> dict[str, list[float]]:
    """Return the entry for a gain in a saved file: its mean, and its ends if it has them.

    Without a gain there is no entry, so that a file of an earlier release keeps its checksum.
    """
    if gain is None or math.isnan(gain.mean):
        return {}
    return {"gain": [gain.mean] if math.isnan(gain.low) else [gain.mean, gain.low, gain.high]}


def gain_from_header(header: Header) -> Estimate | None:
    return Estimate(*header["gain"]) if "gain" in header else None
