"""Groups of classes: by how often the model expects them, or as the user gives them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, factorise
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import text_of

OTHERS = "(no group)"
BY_FREQUENCY = "classes at "  # how the name of such a group starts
_LEAST_EXPECTED = 50  # observations in a group by frequency
_EDGES = np.array([float(f"{step}e{power}") for power in range(-12, 0) for step in (1, 2, 5)])


class ClassGroups(NamedTuple):
    names: list[str]
    members: Array  # each class's place among them
    by_part: Array  # the same, as it is to be taken in each part of the data


def by_frequency(due: Array) -> ClassGroups:
    """Ranges of mean probability, cut at 1, 2 and 5 in each decade. A light one joins the next one up.

    `due` has a row of masses for each independent part of the data. A language model expects more of a token that it
    has just seen, so each part is grouped by the masses of the others.
    """

    def ranges(masses: Array) -> Array:
        return np.asarray(np.searchsorted(_EDGES, masses / masses.sum() * (1 + 1e-5), side="right"), np.uint8)

    total = due.sum(axis=0)
    by_part = np.array([ranges(total - own if own.sum() < 0.999 * total.sum() else total) for own in due])
    masses = np.bincount(by_part.ravel(), due.ravel(), len(_EDGES) + 1)
    group, closed, held = np.zeros(len(masses), np.uint8), 0, 0.0
    for at, mass in enumerate(masses):
        group[at], held = closed, held + mass
        if held >= _LEAST_EXPECTED:
            closed, held = closed + 1, 0.0
    group, ends, used = np.minimum(group, max(closed - 1, 0)), np.concatenate(([0], _EDGES, [1])), np.unique(by_part)
    spans = (used[group[used] == at] for at in range(group.max() + 1))
    names = [f"{BY_FREQUENCY}{ends[own[0]]:g} to {ends[own[-1] + 1]:g}".replace("e-0", "e-") for own in spans]
    return ClassGroups(names, group[ranges(total)], group[by_part])


def checked_groups(given: object) -> dict[str, str]:
    """The argument `class_groups`, with its labels and groups as text."""
    if not hasattr(given, "items") or not len(pairs := list(given.items())):
        raise CalibrantError("class_groups must map each class's label to its group, as in {'cat': 'animal'}")
    for label, group in pairs:
        if isinstance(group, list | tuple | set | dict | np.ndarray):
            raise CalibrantError(f"class_groups[{quote(label)}] is a collection; map each class to its one group")
    return {label if isinstance(label, str) else text_of(label): text_of(group) or OTHERS for label, group in pairs}


def matched(names: Array, given: Mapping[str, str]) -> dict[int, str]:
    """The label that names each class, where one does. One that is no class's is taken without spaces around it."""
    exact = set(names.tolist())
    loose = {_plain(label): label for label in given if label not in exact}
    found = {at: loose[_plain(name)] for at, name in enumerate(names.tolist()) if _plain(name) in loose}
    return found | {at: name for at, name in enumerate(names.tolist()) if name in given}


def _plain(label: str) -> str:
    return label.strip().removesuffix(".0") if label.strip() else label


def as_given(names: Array, given: Mapping[str, str], parts: int = 1) -> ClassGroups:
    if not (found := matched(names, given)):
        raise CalibrantError(
            f"the class groups name none of the classes: they have {quote(next(iter(given)))}, and the classes are "
            f"{', '.join(quote(name, 20) for name in names[:3])} and so on; write the labels in that way"
        )
    groups = np.full(len(names), OTHERS, object)
    groups[list(found)] = [given[label] for label in found.values()]
    distinct, members = factorise(groups)
    return ClassGroups(distinct.tolist(), members, np.broadcast_to(members, (parts, len(members))))


def by_number(names: Array, given: Mapping[str, str]) -> dict[int, str]:
    """The same groups, for classes that are known only by their places."""
    groups = as_given(names, given)
    return {at: groups.names[member] for at, member in enumerate(groups.members.tolist())}


def are_numbers(classes: Sequence[str]) -> bool:
    """Whether each class is named only by its place."""
    return list(classes) == list(map(str, range(len(classes))))
