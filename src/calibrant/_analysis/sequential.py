"""The rule for stopping a comparison early."""

from __future__ import annotations

from dataclasses import replace

from calibrant._analysis.conclude import Options, compare
from calibrant._analysis.summary import Summary

# The confidence sequence is exact for normal differences. Before this many documents, skew could mislead it.
LEAST_DOCUMENTS = 30


def settled(summary: Summary, options: Options, margin: float) -> bool:
    """Whether, under the first loss, every pair has a winner or a difference known to be within `margin`."""
    first = next(iter(summary.models.values()))
    if (first.sums.count if first.sums else first.tallies["observations"]) < LEAST_DOCUMENTS:
        return False
    _, comparisons = compare(summary, replace(options, losses=options.losses[:1], anytime=True))
    return all(
        item.winner
        or item.better_after_recalibration
        or -margin <= item.difference.low <= item.difference.high <= margin
        for item in comparisons
        if item.difference is not None
    )
