"""How much more data would settle a comparison, going by a pilot."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from scipy import special

from calibrant._analysis.intervals import Level
from calibrant._analysis.result import Comparison, Result
from calibrant._analysis.verdicts import UNITS_FOR_WINNER


@dataclass(frozen=True)
class Need:
    """The documents that a new study would need in all, and beyond the pilot's. None if the pilot cannot say."""

    a: str
    b: str
    loss: str
    settled: bool
    documents: int | None = None
    more_documents: int | None = None
    note: str = ""


def documents_needed(result: Result, power: float, difference: float | None) -> Iterator[Need]:
    """For each comparison, the size at which a true `difference`, by default the pilot's, shows with this power."""
    level = Level(1 - result.settings["comparison_confidence"])
    for item in result.comparisons:
        yield _need(item, result.models[item.a].documents, level, power, difference)


def _need(item: Comparison, have: int, level: Level, power: float, difference: float | None) -> Need:
    pair, found = (item.a, item.b, item.loss), item.difference
    if (item.winner or item.better_after_recalibration) and difference is None:
        return Need(*pair, True, have, 0)
    judged = not item.reason or any(word in item.reason for word in ("independent", "leads", "as it stands"))
    if found is None or not judged or not 0 < found.high - found.low < math.inf:
        return Need(*pair, False, note=item.reason or "the pilot shows no spread to plan from")
    size = abs(found.mean) if difference is None else difference
    if size < 1e-9 * (found.high - found.low):
        return Need(*pair, False, note="the pilot shows no difference; give --difference")
    spread = (found.high - found.low) / 2 / level.critical(have - 1) * math.sqrt(have)
    total = max((spread / size * (level.critical(math.inf) + special.ndtri(power))) ** 2, UNITS_FOR_WINNER)
    total += level.critical(math.inf) ** 2 / 2  # what a t test needs over a z test
    note = "if the pilot's difference is the true one; it may well be 0" * (difference is None)
    note = "; ".join(
        filter(None, (note, "at least, as the verdict also tries other buckets" * (item.basis == "calibrated")))
    )
    return Need(*pair, bool(item.winner), math.ceil(total), max(math.ceil(total) - have, 0), note)
