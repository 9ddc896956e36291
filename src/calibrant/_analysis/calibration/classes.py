"""The audit by class: each one's count against the sum of its probabilities (docs/methods.md#classes).

A pool is a group of whole documents. A row here is a `ClassRow`: the result for one class, or for one group of them.
"""

from collections.abc import Iterable

import numpy as np

from calibrant._analysis.calibration.audit import MASS_FOR_CALIBRATED, judge_calibration, judge_ratio
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.class_hits import MIN_DOCUMENTS
from calibrant._analysis.summary.summary import ModelSummary
from calibrant._analysis.summary.terms import Tallies
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.breakdown import ClassMasses
from calibrant._core.class_groups import ClassGroups, group_as_given, group_by_frequency
from calibrant._core.results import INFINITE, UNDEFINED, ClassAudit, ClassRow, Estimate
from calibrant._stats.intervals import Level
from calibrant._stats.proportions import clopper_pearson, clustered_count_limits

_MAX_ALL_LISTED = 5000  # with more classes than this, the rare ones are not listed
# A sparse class is underrepresented if it is expected this often, and this many times more often than it is observed.
_MIN_EXPECTED = 50
_MIN_SHORTFALL = 5


def class_names(masses: ClassMasses) -> Array:
    """Return the classes' names, or their numbers as text if they have none."""
    return np.array(list(map(str, range(len(masses)))), object) if masses.names is None else masses.names


def audit_classes(name: str, model: ModelSummary, criteria: Criteria) -> ClassAudit:
    """Return a model's audit by class. The groups share half of the error rate, and the classes the other half."""
    masses, class_hits = model.totals.breakdown.classes, model.class_hits
    if model.tallies.limited:
        raise CalibrantError(
            f"some responses of {quote(name)} do not list every choice, so its classes cannot be audited; ask for more "
            "top_logprobs, or leave out --by class"
        )
    if masses is None or class_hits is None:
        raise CalibrantError(
            f"the scores of {quote(name)} do not hold each class's probabilities over all of their rows. Those need a "
            "classifier's or a language model's whole output: score it with --by class, or in Python by_class=True"
        )
    names = class_names(masses)
    observed, expected = _counts_by_pool(model)
    independent = _has_independent_rows(model)
    pool_sizes = observed.sum(axis=1)
    observed_counts, expected_counts = observed.sum(axis=0), expected.sum(axis=0)
    common = np.maximum(observed_counts, expected_counts) >= MIN_DOCUMENTS
    judged = common if independent else class_hits.is_in_enough_documents(len(masses))
    # A class that came though it has probability 0 is judged, however seldom it came.
    judged |= (expected_counts == 0) & (observed_counts > 0)

    def make_rows(labels: list[str], observed: Array, expected: Array, judged: Array) -> list[ClassRow]:
        """Return a row for each column of counts. Only those that are `judged` get an interval."""
        level = criteria.level.bonferroni(2 * int(judged.sum()))
        low, high = np.full((2, len(labels)), np.nan)
        low[judged], high[judged] = _count_limits(model, observed[:, judged], expected[:, judged], pool_sizes, level)
        figures = np.column_stack((observed.sum(axis=0), expected.sum(axis=0), low, high)).tolist()
        tolerance = criteria.evaluation_options.tolerance
        return [
            _make_row(label, row, judged=is_judged, tallies=model.tallies, tolerance=tolerance)
            for label, row, is_judged in zip(labels, figures, judged, strict=True)
        ]

    user_groups = criteria.class_groups
    groups = group_by_frequency(expected) if user_groups is None else group_as_given(names, user_groups, len(expected))
    group_rows = make_rows(
        groups.names, _sum_by_group(observed, groups), _sum_by_group(expected, groups), np.ones(len(groups.names), bool)
    )
    group_rows.sort(key=lambda row: -row.expected)
    if user_groups is None:
        group_rows.sort(key=lambda row: -groups.names.index(row.name))
    listed = common | judged | (len(masses) <= _MAX_ALL_LISTED)
    class_rows = make_rows(names[listed].tolist(), observed[:, listed], expected[:, listed], judged[listed])
    statuses = {row.status for row in (*group_rows, *class_rows)}
    mass_inside = _mass_inside(group_rows, class_rows, model)
    rare_ratio = estimate_rare_classes(model, criteria.level)
    verdict = judge_calibration(statuses, mass_inside, rare_ratio, criteria.evaluation_options.tolerance)
    return ClassAudit(verdict, tuple(group_rows), tuple(class_rows), by_frequency=user_groups is None)


def estimate_rare_classes(model: ModelSummary, level: Level) -> Estimate | None:
    """Return observed over expected for the rarest classes together, or None if there are none or they are not known.

    They are those whose mass is too small for the other tests to need it, and at least the rarest, unless two classes
    are even. A model may expect more of a class that it has just seen, so each pool's are chosen by the other pools.
    """
    if not model.has_classes:
        return None
    observed, expected = _counts_by_pool(model)
    total = expected.sum(axis=0)
    pooled = np.zeros((2, len(expected), 1))
    for pool, in_pool in enumerate(expected):
        elsewhere = total - in_pool if (total > in_pool).any() else total
        order = np.argsort(elsewhere, kind="stable")
        shares = np.cumsum(elsewhere[order]) / elsewhere.sum()
        is_first = shares == shares[shares > 0][0]
        rarest = order[(shares < 1 - MASS_FOR_CALIBRATED) | (is_first & (shares < 0.499))]
        pooled[:, pool, 0] = observed[pool, rarest].sum(), in_pool[rarest].sum()
    count, expected_count = pooled.sum(axis=(1, 2)).tolist()
    if not expected_count:
        return None
    low, high = _count_limits(model, pooled[0], pooled[1], observed.sum(axis=1), level)
    return Estimate(count / expected_count, low.item() / expected_count, high.item() / expected_count)


def _has_independent_rows(model: ModelSummary) -> bool:
    """Return whether the rows are independent and of equal weight, so that their counts are binomial."""
    return model.documents >= model.tallies.observations and not model.tallies.is_weighted


def _counts_by_pool(model: ModelSummary) -> tuple[Array, Array]:
    """Return the observed and the expected counts by [pool, class]. Independent rows make one pool."""
    masses, class_hits = model.totals.breakdown.classes, model.class_hits
    assert masses is not None and class_hits is not None
    observed = class_hits.grid.expand(masses.grid.keys, masses.grid.cells)[0]
    expected = masses.grid.values[0]
    if _has_independent_rows(model):
        return observed.sum(axis=0, keepdims=True), expected.sum(axis=0, keepdims=True)
    return observed, expected


def _sum_by_group(counts: Array, groups: ClassGroups) -> Array:
    """Return counts by [pool, group], from those by [pool, class]."""
    pools = zip(groups.by_part, counts, strict=True)
    return np.array([np.bincount(members, pool_counts, len(groups.names)) for members, pool_counts in pools])


def _mass_inside(group_rows: list[ClassRow], class_rows: list[ClassRow], model: ModelSummary) -> float:
    """Return the mass that is shown to be within the tolerance, which is none if any class is underrepresented."""
    # A group that holds nearly everything is within the tolerance whatever its classes do.
    rows = class_rows if max(row.expected for row in group_rows) >= MASS_FOR_CALIBRATED else group_rows
    inside = [(row.observed, row.expected) for row in rows if row.status == "inside"]
    if not inside or underrepresented_classes(class_rows, model):
        return 0.0
    return float(np.sum(inside, axis=0).min())


def underrepresented_classes(rows: Iterable[ClassRow], model: ModelSummary) -> list[ClassRow]:
    """Return the classes that were observed too seldom to be judged, though they were often expected."""
    total = model.tallies.weight
    sparse = (row for row in rows if row.status == "sparse")
    return [row for row in sparse if row.expected * total >= max(_MIN_EXPECTED, _MIN_SHORTFALL * row.count)]


def _count_limits(
    model: ModelSummary, observed: Array, expected: Array, pool_sizes: Array, level: Level
) -> tuple[Array, Array]:
    """Return confidence limits on each column's total count, from its observed and expected counts in each pool."""
    if not _has_independent_rows(model):
        return clustered_count_limits(
            observed, expected, pool_sizes, model.level_for_blocks(level), burst=model.burst_size()
        )
    total = pool_sizes.sum()
    low, high = clopper_pearson(observed.sum(axis=0), total, level.alpha / 2)
    return low * total, high * total


def _make_row(name: str, figures: list[float], *, judged: bool, tallies: Tallies, tolerance: float) -> ClassRow:
    """Return the row of a class or a group, from its observed count, its expected count and the limits on the first."""
    count, expected, low, high = figures
    if expected > 0:
        ratio = Estimate(count / expected, low / expected, high / expected)
    else:
        ratio = INFINITE if count else UNDEFINED
    status = judge_ratio(ratio, tolerance)
    assert status != "unsampled"
    return ClassRow(
        name=name[:200],
        count=count * (tallies.observations / tallies.weight),
        observed=count / tallies.weight,
        expected=expected / tallies.weight,
        ratio=ratio,
        status=status if judged else "sparse",
    )
