"""The one way in which the totals of consecutive batches of rows are combined."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, cast

T = TypeVar("T")
MergeRule: TypeAlias = Callable[[Any, Any], Any]


@dataclass(frozen=True, eq=False)
class Mergeable:
    """Totals over some rows, which can be merged with the totals over the rows that follow them.

    By default the fields are merged one by one with `merge`. A subclass names in `merge_rules` the fields that are
    combined in another way, such as by `max`.
    """

    merge_rules: ClassVar[Mapping[str, MergeRule]] = {}

    def merge(self, other: Self, offset: int = 0) -> Self:
        """Return the totals over these rows and the other's.

        Rows without documents are known by their row numbers, which also decide the block (the group of rows) that
        each is summed in. For such rows `offset` is the number of rows before the other's. With documents it is 0.
        """
        merged = {}
        for field in fields(self):
            first, second = getattr(self, field.name), getattr(other, field.name)
            rule = self.merge_rules.get(field.name)
            merged[field.name] = merge(first, second, offset) if rule is None else rule(first, second)
        return replace(self, **merged)


def merge(first: T, second: T, offset: int = 0) -> T:
    """Merge two totals. None counts as zero, mappings are merged key by key, and numbers and arrays are added.

    `offset` is as in `Mergeable.merge`. It is not applied to a total that only the second has.
    """
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, Mergeable):
        return first.merge(cast(Any, second), offset)
    if isinstance(first, Mapping) and isinstance(second, Mapping) and not isinstance(first, Counter):
        return cast(T, {key: merge(first.get(key), second.get(key), offset) for key in {**first, **second}})
    return cast(T, cast(Any, first) + second)


def keep_first(first: T, _second: T) -> T:
    """Merge a field that describes the model, and so is the same in every batch."""
    return first
