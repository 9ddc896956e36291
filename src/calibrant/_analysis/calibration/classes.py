"""The audit by class: each one's count against the sum of its probabilities (docs/methods.md#classes)."""

from collections.abc import Iterable

import numpy as np

from calibrant._analysis.calibration.audit import MASS_FOR_CALIBRATED, status_of, verdict_of
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.class_hits import ENOUGH_DOCUMENTS
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.breakdown import ClassMasses
from calibrant._core.class_groups import as_given, by_frequency
from calibrant._core.results import INFINITE, UNDEFINED, ClassAudit, ClassRow, Estimate
from calibrant._stats.intervals import Level
from calibrant._stats.shares import bursty_limits, clopper_pearson

_ALL_LISTED = 5000  # classes
_LACKING, _SHORTFALL = 50, 5  # a sparse class that is expected this often, and this many times more than it came


def class_names(masses: ClassMasses) -> Array:
    return np.array(list(map(str, range(len(masses)))), object) if masses.names is None else masses.names


def audit_classes(name: str, model: ModelSummary, criteria: Criteria) -> ClassAudit:
    """The groups have half of the error rate, and the classes share the other half."""
    masses, seen = model.totals.breakdown.classes, model.class_hits
    if masses is None or seen is None:
        raise CalibrantError(
            f"the scores of {quote(name)} do not hold each class's probabilities over all of their rows. Those need a "
            "classifier's or a language model's whole output: score it with --by class, or in Python by_class=True"
        )
    due, names = masses.grid.values[0], class_names(masses)
    hits = seen.grid.spread(masses.grid.keys, masses.grid.cells)[0]
    independent = model.documents >= model.tallies.observations
    if independent:
        due, hits = due.sum(axis=0, keepdims=True), hits.sum(axis=0, keepdims=True)
    count, expected = hits.sum(axis=0), due.sum(axis=0)
    common = np.maximum(count, expected) >= ENOUGH_DOCUMENTS
    given = criteria.class_groups
    groups = by_frequency(due) if given is None else as_given(names, given, len(due))
    judged = common if independent else seen.widespread(len(masses))
    judged |= (expected == 0) & (count > 0)

    def rows(labels: list[str], own: Array, theirs: Array, wanted: Array) -> list[ClassRow]:
        low, high = np.full((2, len(labels)), np.nan)
        level = criteria.level.shared(2 * int(wanted.sum()))
        low[wanted], high[wanted] = _limits(own[:, wanted], theirs[:, wanted], hits.sum(axis=1), level, independent)
        figures = np.column_stack((own.sum(axis=0), theirs.sum(axis=0), low, high)).tolist()
        total, tolerance = model.tallies.observations, criteria.evaluation_options.tolerance
        return [
            _row(label, row, judged, total, tolerance)
            for label, row, judged in zip(labels, figures, wanted, strict=True)
        ]

    counts, dues = (
        np.array([np.bincount(*pool, len(groups.names)) for pool in zip(groups.by_part, table, strict=True)])
        for table in (hits, due)
    )
    by_group = sorted(rows(groups.names, counts, dues, np.ones(len(groups.names), bool)), key=lambda row: -row.expected)
    if given is None:
        by_group.sort(key=lambda row: -groups.names.index(row.name))
    listed = common | judged | (len(masses) <= _ALL_LISTED)
    items = rows(names[listed].tolist(), hits[:, listed], due[:, listed], judged[listed])
    # A group that holds nearly everything is within the tolerance whatever its classes do.
    telling = items if max(row.expected for row in by_group) >= MASS_FOR_CALIBRATED else by_group
    inside = [(row.observed, row.expected) for row in telling if row.status == "inside"]
    mass_inside = float(np.sum(inside, axis=0).min()) if inside and not underrepresented_classes(items, model) else 0.0
    verdict = verdict_of({row.status for row in (*by_group, *items)}, mass_inside)
    return ClassAudit(verdict, tuple(by_group), tuple(items), by_frequency=given is None)


def underrepresented_classes(items: Iterable[ClassRow], model: ModelSummary) -> list[ClassRow]:
    """The classes that came too seldom to be judged, though they were often expected."""
    due = ((row, row.expected * model.tallies.observations) for row in items if row.status == "sparse")
    return [row for row, expected in due if expected >= max(_LACKING, _SHORTFALL * row.count)]


def _limits(hits: Array, due: Array, sizes: Array, level: Level, independent: bool) -> tuple[Array, Array]:
    """On each column's count."""
    if not independent:
        return bursty_limits(hits, due, sizes, level)
    low, high = clopper_pearson(hits.sum(axis=0), sizes.sum(), level.alpha / 2)
    return low * sizes.sum(), high * sizes.sum()


def _row(name: str, figures: list[float], judged: bool, total: int, tolerance: float) -> ClassRow:
    count, expected, low, high = figures
    if expected > 0:
        ratio = Estimate(count / expected, low / expected, high / expected)
    else:
        ratio = INFINITE if count else UNDEFINED
    status = status_of(ratio, tolerance, unsampled=False)
    assert status != "unsampled"
    return ClassRow(name[:200], count, count / total, expected / total, ratio, status if judged else "sparse")
