"""Soft labels, which give each position a distribution over the outcomes in place of one of them."""

import numpy as np

from calibrant._base.arrays import Array, Column, Logits, as_array, is_tensor
from calibrant._base.errors import CalibrantError
from calibrant._core.scores import Scores
from calibrant._logits import numpy_twin
from calibrant._logits.rows import format_index, name_rank_statistics

MAX_SUM_ERROR = 0.021  # as of a few shares that were rounded to 2 decimals


def are_soft_labels(targets: Column, logits: Logits) -> bool:
    """Return whether the targets have the shape of the logits themselves. They must not be an iterator."""
    return logits.ndim > 1 and tuple(targets.shape if is_tensor(targets) else np.shape(as_array(targets))) == tuple(
        logits.shape
    )


def validate_soft_labels(targets: Column) -> Array:
    """Return soft labels shaped (positions, outcomes), with each row adding up to exactly 1."""
    labels = as_array(targets)
    if labels.dtype.kind not in "fiub":
        raise CalibrantError(f"targets has type {labels.dtype}; give soft labels as numbers")
    rows = labels.reshape(-1, labels.shape[-1]).astype(np.float64, copy=False)
    totals = rows.sum(axis=1)
    is_valid = (np.abs(totals - 1) <= MAX_SUM_ERROR) & (rows.min(axis=1) >= 0)
    if not is_valid.all():
        row = int(np.argmin(is_valid))
        raise CalibrantError(
            f"targets[{format_index(row, labels.shape)}] adds up to {totals[row]:.6g} with least entry "
            f"{rows[row].min():.6g}; a soft label is a distribution, so divide votes by their total"
        )
    return np.asarray(rows / totals[:, None])


def spread_over_labels(scores: Scores, logits: Logits, labels: Array) -> Scores:
    """Return one row for each outcome that has a share of a label, given scores with one row for each position."""
    positions, outcomes = np.nonzero(labels)
    shares = labels[positions, outcomes]
    logprob, ranks = [], []
    for chunk, surprisal in numpy_twin.iterate_surprisals(logits, np.arange(len(labels))):
        surprisal, has_share = as_array(surprisal), labels[chunk] > 0
        logprob.append(0.0 - surprisal[has_share])
        if scores.columns.statistics:
            ranks.append(_rank_every_outcome(surprisal)[has_share])
    spread = scores.take(positions)
    weights = spread.columns.sample_weights
    return spread.with_columns(
        logprob=np.concatenate(logprob),
        text=outcomes,
        class_ids=None if scores.columns.class_ids is None else outcomes,
        sample_weights=shares if weights is None else shares * weights,
        label_shares=shares,
        statistics=name_rank_statistics(np.concatenate(ranks), labels.shape[1]) if ranks else {},
    ).with_totals(rows=len(shares))


def _rank_every_outcome(surprisal: Array) -> Array:
    """Return the `RANK_STATISTICS` that each outcome would have as the target, shaped (rows, outcomes, 4)."""
    from scipy.stats import rankdata

    first, last = (rankdata(surprisal, method, axis=1) for method in ("min", "max"))
    q = np.exp(-surprisal)
    confidence = np.broadcast_to(q.max(axis=1, keepdims=True), q.shape)
    brier = np.maximum(1 - 2 * q + (q * q).sum(axis=1, keepdims=True), 0)
    return np.stack((first - 1, last - first + 1, confidence, brier), axis=-1)


def draw_from_labels(labels: Array, uniform: Array, most: int) -> tuple[Array, Array, Array]:
    """Return (position, outcome, share) for at most `most` outcomes of each label, which stand for it without bias.

    A label with no more than that many is returned as it is. `uniform` has a number from [0, 1) for each position.
    """
    cumulative = np.floor(np.cumsum(labels, axis=1) * most + uniform[:, None])
    drawn = np.diff(cumulative, axis=1, prepend=0) / most
    shares = np.where(np.count_nonzero(labels, axis=1, keepdims=True) > most, drawn, labels)
    positions, outcomes = np.nonzero(shares)
    return positions, outcomes, shares[positions, outcomes]
