"""Whether there is enough data, and how much more would settle a comparison."""

import math
from dataclasses import dataclass, replace

from calibrant._analysis.compare.comparisons import Verdict
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.evaluate import Conclusion, judge_of
from calibrant._analysis.summary.summary import Summary
from calibrant._core.reasons import Code, Reason
from calibrant._core.results import KL
from calibrant._stats.intervals import Level, units_needed


@dataclass(frozen=True)
class Need:
    """The documents that a new study would need in all, and beyond the pilot's. None if the pilot cannot say."""

    verdict: Verdict
    settled: bool
    documents: int | None = None
    more_documents: int | None = None
    reasons: tuple[Reason, ...] = ()


def documents_needed(pilot: Conclusion, power: float, difference: float | None) -> list[Need]:
    """For each comparison, the size at which a true `difference`, by default the pilot's, shows with this power.

    See docs/methods.md#planning-from-a-pilot.
    """
    return [_need(item, pilot.models[item.a].documents, pilot.pair_level, power, difference) for item in pilot.verdicts]


def _need(item: Verdict, have: int, level: Level, power: float, difference: float | None) -> Need:
    if (item.winner or item.better_after_recalibration) and difference is None:
        return Need(item, True, have, 0)
    found = item.difference
    if found is None or not item.is_sound or not 0 < found.high - found.low < math.inf:
        return Need(item, False, reasons=(item.withheld or Reason(Code.NO_SPREAD),))
    size = abs(found.mean) if difference is None else difference
    if size < 1e-9 * (found.high - found.low):
        return Need(item, False, reasons=(Reason(Code.NO_DIFFERENCE),))
    total = units_needed(found, have, size, level, power)
    reasons = []
    if difference is None:
        reasons.append(Reason(Code.PILOTS_DIFFERENCE))
    if item.basis == "calibrated":
        reasons.append(Reason(Code.OTHER_BUCKETS))
    return Need(item, item.winner is not None, total, max(total - have, 0), tuple(reasons))


# The confidence sequence is exact for normal differences. Before this many documents, skew could mislead it.
LEAST_DOCUMENTS = 30


def settled(summary: Summary, criteria: Criteria, margin: float) -> bool:
    """Whether, under KL or else the first loss, every pair has a winner or a difference known to be within `margin`.

    See docs/methods.md#stopping-early.
    """
    first = next(iter(summary.models.values()))
    if first.documents < LEAST_DOCUMENTS:
        return False
    judge, matches = judge_of(summary, replace(criteria, anytime=True))
    verdicts = [item for (a, b), match in matches.items() for item in judge.verdicts(a, b, match, criteria.losses[:1])]
    verdicts = [item for item in verdicts if item.loss == KL] or verdicts
    judged = [item for item in verdicts if item.withheld is None or item.withheld.code is not Code.DIFFERENT_TOKENS]
    undecided = [item.difference for item in judged if not (item.winner or item.better_after_recalibration)]
    return all(found is not None and -margin <= found.low <= found.high <= margin for found in undecided)
