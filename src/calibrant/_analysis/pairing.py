"""Making sure that models are compared on the same data."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from calibrant._analysis.summary import BYTES, REPEATED_IDS, WEIGHT, ModelSummary
from calibrant._arrays import Array, keys_of
from calibrant._errors import CalibrantError, quote
from calibrant._scores import Scores


def _different(a: str, b: str, how: str) -> CalibrantError:
    return CalibrantError(f"{quote(a)} and {quote(b)} are not over the same data: {how}. Score both on the same data")


def check_layouts(chunk: Mapping[str, Scores]) -> None:
    """Refuse models whose observations are grouped or weighted in different ways."""
    (a, first), *rest = chunk.items()
    for b, other in rest:
        for column in ("documents", "probs"):
            if (column in first._columns) != (column in other._columns):
                raise _different(a, b, f"only one of them has {column}")


def order_by_id(models: Mapping[str, Scores]) -> dict[str, Scores]:
    """Models without documents, with their rows in the first one's order of ids."""
    ordered = dict(models)
    with_ids = [(name, scores._columns["ids"]) for name, scores in models.items() if "ids" in scores._columns]
    for b, ids in with_ids[1:]:
        a, wanted = with_ids[0]
        if "documents" in models[b]._columns or np.array_equal(ids, wanted):
            continue
        own, first = keys_of(ids), keys_of(wanted)
        for name, labels, keys, others in ((a, wanted, first, own), (b, ids, own, first)):
            missing = ~np.isin(keys, others)
            if missing.any():
                raise _different(a, b, f"id {quote(labels[np.argmax(missing)])} is only in {quote(name)}")
            if len(np.unique(keys)) < len(keys):
                raise CalibrantError(f"{quote(name)} {REPEATED_IDS}")
        order = np.argsort(own)
        ordered[b] = models[b]._rows(order[np.searchsorted(own[order], first)])
    return ordered


def check_rows(chunk: Mapping[str, Scores], names: list[str], done: int) -> None:
    """For models without documents: refuse unless these rows, which follow `done` others, match one for one."""
    lengths = {name: done + len(chunk.get(name, ())) for name in names}
    a, b = min(names, key=lengths.__getitem__), max(names, key=lengths.__getitem__)
    if lengths[a] != lengths[b]:
        raise _different(a, b, f"the first ends after {lengths[a]} rows and the second has at least {lengths[b]}")
    seen: dict[tuple[str, bool], tuple[str, Array]] = {}
    for b, scores in chunk.items() if len(names) > 1 else ():
        weights = np.ones(len(scores)) if scores._weights is None else scores._weights
        for column, values in {**scores._columns, "weight": weights}.items():
            if column not in ("ids", "text", "weight", "nbytes") and not column.startswith("digest:"):
                continue
            a, wanted = seen.setdefault((column, column == "text" and values.dtype == object), (b, values))
            odd = keys_of(values) != keys_of(wanted) if values.dtype != wanted.dtype else values != wanted
            if column == "weight" and "probs" in scores._columns:
                odd = ~np.isclose(values, wanted, rtol=1e-9, atol=0)
            if odd.any():
                row = int(np.argmax(odd))
                how = f"row {done + row} has {column} {quote(wanted[row])} in one and {quote(values[row])} in the other"
                raise _different(
                    a, b, how + (" (streamed rows without documents must be in one order)" * (column == "ids"))
                )


def same_outcomes(a: str, first: ModelSummary, b: str, second: ModelSummary) -> bool:
    """True if two models scored the same outcomes, False if they cut the same documents into different tokens."""
    one, two = first.sums, second.sums
    if one is None or two is None:
        return True
    labels = {**one.labels, **two.labels}

    def document(key: np.uint64) -> str:
        return f"document {quote(labels[int(key)])}" if int(key) in labels else "a document"

    odd = np.setxor1d(one.grid.keys, two.grid.keys)
    if len(odd):
        key = next((key for key in odd if int(key) in labels), odd[0])
        raise _different(a, b, f"they have {one.count} and {two.count} documents, and {document(key)} is in only one")

    def mismatch(prefix: str) -> str | None:
        for name in one.names:
            if name.startswith(prefix) and name in two.names:
                unequal = ~np.isclose(one[name], two[name], rtol=1e-12, atol=0)
                if unequal.any():
                    return document(one.grid.keys[np.argmax(unequal)])
        return None

    if where := mismatch("digest:"):
        raise _different(a, b, f"the content of {where} differs")
    censored = first.tallies["censored"] or second.tallies["censored"]
    if not (where := mismatch("outcomes:") or (None if censored else mismatch(WEIGHT))):
        return True
    if BYTES not in one.names or BYTES not in two.names:
        raise _different(a, b, f"the outcomes of {where} differ (to compare different tokenizers, give nbytes)")
    if not censored and (where := mismatch(BYTES)):
        raise _different(a, b, f"the length in bytes of {where} differs")
    return False
