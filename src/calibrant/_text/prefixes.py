"""Finding the windows that start with the same unscored tokens, such as a system prompt, so that those are run once."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array
from calibrant._text.windows import Window

MIN_PREFIX = 32  # tokens
_MAX_GROUP = 1024  # windows


class PrefixGroup(NamedTuple):
    """Windows whose first `shared` tokens are the same, and are only context."""

    shared: int
    windows: list[Window]

    @property
    def prefix(self) -> Array:
        return self.windows[0].tokens[: self.shared]


def count_shared(first: Array, second: Array) -> int:
    """Return the number of tokens with which both sequences start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def group_by_prefix(windows: list[Window], overhead: int) -> tuple[list[PrefixGroup], list[Window]]:
    """Return groups in the order in which to run them, and the windows that are in none.

    Of a group's prefix, only what differs from the one before is run. So nested prefixes are shared too, such as a
    question after a few examples, or each turn of a conversation. A group costs `overhead` tokens, for its own passes.
    """
    eligible = [window for window in windows if window.positions[0] >= MIN_PREFIX]
    eligible.sort(key=lambda window: window.tokens[: window.positions[0]].tobytes())
    contexts = (window.tokens[: window.positions[0]] for window in eligible)
    shared_with_previous = np.array([0, *(count_shared(first, second) for first, second in pairwise(contexts)), 0])
    cuts = _cut_into_groups(shared_with_previous[: len(eligible) + 1], overhead)
    groups = [PrefixGroup(shared, eligible[start:end]) for start, end, shared in cuts]
    grouped = {window for group in groups for window in group.windows}
    return groups, [window for window in windows if window not in grouped]


def _cut_into_groups(shared_with_previous: Array, overhead: int) -> list[tuple[int, int, int]]:
    """Return the start, the end and the shared tokens of each group, among sorted windows.

    This is dynamic programming, in which the best grouping of the first windows ends with a group, or with a window
    that is in none. It ignores what a poorer grouping would leave in the cache, and so may miss the very best.
    """
    count = len(shared_with_previous) - 1  # The last entry is a 0, for what follows the last window.
    saving = np.zeros(count + 1, np.int64)  # the tokens saved on the windows before each one
    cached = np.zeros(count + 1, np.int64)  # the tokens at each window's start that the groups before it leave cached
    last_groups = [(0, 0)]  # for each number of windows, the start and the shared tokens of the last group
    for end in range(1, count + 1):
        first = max(end - _MAX_GROUP, 0)
        best_start, best_shared = end - 1, 0
        saving[end] = saving[end - 1]
        # A window alone takes what it shares with either neighbour.
        if (alone := shared_with_previous[end - 1 : end + 1].max()) >= MIN_PREFIX:
            shared = np.append(np.minimum.accumulate(shared_with_previous[end - 1 : first : -1])[::-1], alone)
            new_tokens = np.maximum(shared - cached[first:end], 0)
            totals = saving[first:end] + np.arange(end - first, 0, -1) * shared - new_tokens - overhead
            best = int(np.argmax(np.where(shared >= MIN_PREFIX, totals, -1 << 62)))
            if totals[best] > saving[end]:
                saving[end], best_start, best_shared = totals[best], first + best, int(shared[best])
        cached[end] = min(best_shared or cached[end - 1], shared_with_previous[end])
        last_groups.append((best_start, best_shared))

    groups, end = [], count
    while end:
        start, shared_tokens = last_groups[end]
        if shared_tokens:
            groups.append((start, end, shared_tokens))
        end = start
    return groups[::-1]
