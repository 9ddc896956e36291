"""Groups of classes: by how often the model expects them, or as the user gives them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, factorise
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import field_text

OTHERS = "(no group)"
BINARY_LABELS = dict.fromkeys(("0", "-1", "false", "no", "neg", "negative", "f", "n"), 0)
BINARY_LABELS |= dict.fromkeys(("1", "true", "yes", "pos", "positive", "t", "y"), 1)
FREQUENCY_GROUP_PREFIX = "classes at "  # how the name of such a group starts
_MIN_EXPECTED = 50  # observations in a group by frequency
_RANGE_EDGES = np.array([float(f"{step}e{power}") for power in range(-12, 0) for step in (1, 2, 5)])


class ClassGroups(NamedTuple):
    """An assignment of classes to groups."""

    names: list[str]  # of the groups
    members: Array  # [class]: the index of its group
    by_part: Array  # [part, class]: the index of its group within each independent part of the data


def group_by_frequency(expected: Array) -> ClassGroups:
    """Group classes by ranges of mean probability, which are cut at 1, 2 and 5 in each decade.

    `expected` is the expected count by [part, class], for independent parts of the data. A language model expects more
    of a token that it has just seen, so each part is grouped by the counts of the others. A part that is nearly all of
    the data is grouped by the total.
    """

    def find_ranges(counts: Array) -> Array:
        """Return each class's range. The factor keeps a share on an edge from being rounded into the range below."""
        return np.asarray(np.searchsorted(_RANGE_EDGES, counts / counts.sum() * (1 + 1e-5), side="right"), np.uint8)

    total = expected.sum(axis=0)
    ranges = np.array([find_ranges(total - part if part.sum() < 0.999 * total.sum() else total) for part in expected])
    group_of_range = _join_light_ranges(np.bincount(ranges.ravel(), expected.ravel(), len(_RANGE_EDGES) + 1))
    edges = np.concatenate(([0], _RANGE_EDGES, [1]))
    used = np.unique(ranges)
    names = []
    for group in range(group_of_range.max() + 1):
        joined = used[group_of_range[used] == group]
        names.append(f"{FREQUENCY_GROUP_PREFIX}{edges[joined[0]]:g} to {edges[joined[-1] + 1]:g}".replace("e-0", "e-"))
    return ClassGroups(names, members=group_of_range[find_ranges(total)], by_part=group_of_range[ranges])


def _join_light_ranges(expected: Array) -> Array:
    """Return each range's group. From the rarest up, ranges are joined until they expect enough observations."""
    groups = np.zeros(len(expected), np.uint8)
    full_groups = 0
    accumulated = 0.0
    for index, count in enumerate(expected):
        groups[index] = full_groups
        accumulated += count
        if accumulated >= _MIN_EXPECTED:
            full_groups += 1
            accumulated = 0.0
    return np.asarray(np.minimum(groups, max(full_groups - 1, 0)))  # what is left over joins the last full group


def validate_class_groups(given: object) -> dict[str, str]:
    """Validate the argument `class_groups`, and return it with its labels and groups as text."""
    pairs = list(given.items()) if hasattr(given, "items") else []
    if not pairs:
        raise CalibrantError("class_groups must map each class's label to its group, as in {'cat': 'animal'}")
    for label, group in pairs:
        if isinstance(group, list | tuple | set | dict | np.ndarray):
            raise CalibrantError(f"class_groups[{quote(label)}] is a collection; map each class to its one group")
    return {
        label if isinstance(label, str) else field_text(label): field_text(group) or OTHERS for label, group in pairs
    }


def match_class_labels(names: Array, given: Mapping[str, str]) -> dict[int, str]:
    """Return, by each class's index, the label in `given` that names it, where one does.

    A label that is no class's exact name is compared without the spaces around it, and without a final ".0".
    """
    classes = names.tolist()
    exact = set(classes)
    loose = {_normalise_label(label): label for label in given if label not in exact}
    matches = {
        index: loose[_normalise_label(name)] for index, name in enumerate(classes) if _normalise_label(name) in loose
    }
    return matches | {index: name for index, name in enumerate(classes) if name in given}


def _normalise_label(label: str) -> str:
    return label.strip().removesuffix(".0") if label.strip() else label


def group_as_given(names: Array, given: Mapping[str, str], parts: int = 1) -> ClassGroups:
    """Group the classes of these names as the user's mapping says, in the same way in each of so many parts."""
    labels = match_class_labels(names, given)
    if not labels:
        raise CalibrantError(
            f"the class groups name none of the classes: they have {quote(next(iter(given)))}, and the classes are "
            f"{', '.join(quote(name, 20) for name in names[:3])} and so on; write the labels in that way"
        )
    groups = np.full(len(names), OTHERS, object)
    groups[list(labels)] = [given[label] for label in labels.values()]
    distinct, members = factorise(groups)
    return ClassGroups(distinct.tolist(), members, np.broadcast_to(members, (parts, len(members))))


def groups_by_class_index(names: Array, given: Mapping[str, str]) -> dict[int, str]:
    """Return the name of each class's group, by the class's index."""
    groups = group_as_given(names, given)
    return {index: groups.names[member] for index, member in enumerate(groups.members.tolist())}


def read_binary_classes(classes: Sequence[str]) -> tuple[str, ...] | None:
    """Return two classes such as no and yes as "0" and "1", in their own order, or None if they are not such."""
    signs = tuple(str(BINARY_LABELS.get(name.strip().lower())) for name in classes)
    return signs if sorted(signs) == ["0", "1"] else None


def has_only_index_names(classes: Sequence[str]) -> bool:
    """Return whether each class is named only by its index."""
    return list(classes) == list(map(str, range(len(classes))))
