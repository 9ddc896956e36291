"""Finding the windows that start with the same unscored tokens, such as a system prompt, so that those are run once."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array
from calibrant._text.windows import Window

MIN_PREFIX = 32  # tokens


class PrefixGroup(NamedTuple):
    """Windows whose first `shared` tokens are the same, and are only context."""

    shared: int
    windows: list[Window]


@dataclass
class _Run:
    """Neighbours in sorted order that share `shared` tokens, with the best groups among them that share more."""

    start: int
    shared: int
    saving: int = 0  # tokens
    groups: list[tuple[int, int, int]] = field(default_factory=list)  # each one's start, end and shared tokens


def _count_shared(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def group_by_prefix(windows: list[Window], overhead: int) -> list[PrefixGroup]:
    """Return the groups that save the most tokens, the longest prefix first. Any other windows share 0 tokens.

    A group costs `overhead` tokens, for a pass of its own. Where prefixes are nested, as a question's is within the
    system prompt's, only one of the two is shared.
    """
    eligible = [window for window in windows if window.positions[0] >= MIN_PREFIX]
    eligible.sort(key=lambda window: window.tokens[: window.positions[0]].tobytes())
    contexts = (window.tokens[: window.positions[0]] for window in eligible)
    shared_with_next = [*(_count_shared(first, second) for first, second in pairwise(contexts)), 0]

    # The runs are nested as the nodes of a trie are. Each is closed where its neighbours share less than it does.
    stack = [_Run(0, 0)]
    for end, shared in enumerate(shared_with_next, 1):
        start = end - 1
        while stack[-1].shared > shared:
            run = stack.pop()
            saving = (end - run.start - 1) * run.shared - overhead
            if run.shared >= MIN_PREFIX and saving > run.saving:
                run.saving, run.groups = saving, [(run.start, end, run.shared)]
            start = run.start
            if stack[-1].shared < shared:
                stack.append(_Run(start, shared))
            stack[-1].saving += run.saving
            stack[-1].groups += run.groups
        if stack[-1].shared < shared:
            stack.append(_Run(start, shared))

    groups = [PrefixGroup(shared, eligible[start:end]) for start, end, shared in stack[0].groups]
    grouped = {window for group in groups for window in group.windows}
    rest = [window for window in windows if window not in grouped]
    return [*sorted(groups, key=lambda group: -group.shared), *([PrefixGroup(0, rest)] if rest else [])]
