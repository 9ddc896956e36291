"""Making sure that models are compared on the same data."""

from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from calibrant._analysis.metrics import BYTES, QuantityKind
from calibrant._analysis.summary.summary import REPEATED_IDS, ModelSummary
from calibrant._base.arrays import Array, keys_of
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import Columns
from calibrant._core.reference import ReferenceStats
from calibrant._core.scores import Scores

_MOST_UNSHARED = 0.01  # of the bytes


class Match(Enum):
    """What two models' scores of the same data have in common."""

    OUTCOMES = auto()
    TEXT = auto()  # which they cut into different tokens
    NOTHING = auto()  # as they cover different parts of it


def _different(a: str, b: str, how: str) -> CalibrantError:
    return CalibrantError(f"{quote(a)} and {quote(b)} are not over the same data: {how}. Score both on the same data")


def check_chunk(chunk: Mapping[str, Columns], names: list[str], done: int) -> None:
    """Refuse models whose rows, which follow `done` others, cannot be paired. A model may have ended already."""
    (a, first), *rest = chunk.items()
    for b, other in rest:
        if (first.documents is None) != (other.documents is None):
            raise _different(a, b, "only one of them has documents")
        if (first.probs is None) != (other.probs is None):
            raise _different(a, b, "only one of them has probs")
    if first.documents is None and len(names) > 1:
        _check_rows(chunk, names, done)


def order_by_id(models: Mapping[str, Scores]) -> dict[str, Scores]:
    """Models without documents, with their rows in the first one's order of ids."""
    ordered = dict(models)
    with_ids = [(name, batch.columns.ids) for name, batch in models.items() if batch.columns.ids is not None]
    for b, ids in with_ids[1:]:
        a, wanted = with_ids[0]
        if models[b].columns.documents is not None or np.array_equal(ids, wanted):
            continue
        own, first = keys_of(ids), keys_of(wanted)
        for name, labels, keys, others in ((a, wanted, first, own), (b, ids, own, first)):
            missing = ~np.isin(keys, others)
            if missing.any():
                raise _different(a, b, f"id {quote(labels[np.argmax(missing)])} is only in {quote(name)}")
            if len(np.unique(keys)) < len(keys):
                raise CalibrantError(f"{quote(name)} {REPEATED_IDS}")
        order = np.argsort(own)
        ordered[b] = models[b].take(order[np.searchsorted(own[order], first)])
    return ordered


def _shared(columns: Columns) -> dict[str, Array]:
    """What must be the same in every model's rows, under its name in messages."""
    found = {"ids": columns.ids, "text": columns.text, "nbytes": columns.nbytes}
    found |= {f"the checksum of {kind}": column for kind, column in columns.digests.items()}
    found["weight"] = np.ones(len(columns)) if columns.weights is None else columns.weights
    return {name: column for name, column in found.items() if column is not None}


def _check_rows(chunk: Mapping[str, Columns], names: list[str], done: int) -> None:
    lengths = {name: done + len(chunk.get(name, ())) for name in names}
    a, b = min(names, key=lengths.__getitem__), max(names, key=lengths.__getitem__)
    if lengths[a] != lengths[b]:
        raise _different(a, b, f"the first ends after {lengths[a]} rows and the second has at least {lengths[b]}")
    seen: dict[tuple[str, bool], tuple[str, Array]] = {}
    for b, columns in chunk.items():
        for name, values in _shared(columns).items():
            # One model may name its outcomes where another only numbers them.
            in_words = values is columns.text and values.dtype == object
            a, wanted = seen.setdefault((name, in_words), (b, values))
            if values is columns.probs:
                odd = ~np.isclose(values, wanted, rtol=1e-9, atol=0)
            else:
                odd = values != wanted if values.dtype == wanted.dtype else keys_of(values) != keys_of(wanted)
            if odd.any():
                row = int(np.argmax(odd))
                how = f"row {done + row} has {name} {quote(wanted[row])} in one and {quote(values[row])} in the other"
                if values is columns.ids:
                    how += " (streamed rows without documents must be in one order)"
                raise _different(a, b, how)


def check_method(a: str, first: Mapping[str, object], b: str, second: Mapping[str, object]) -> None:
    """Refuse language models whose settings show that they were not given the same task."""
    if "protocol" not in first or "protocol" not in second:  # one of them is no language model
        return
    for key in ("protocol", "score"):
        one, two = first.get(key, "all"), second.get(key, "all")  # plain texts have no `score`, and are scored whole
        if one != two:
            raise CalibrantError(
                f"{quote(a)} has --{key} {one} and {quote(b)} has --{key} {two}, so their scores cannot be paired; "
                "score both in the same way"
            )


def check_reference(a: str, first: ReferenceStats | None, b: str, second: ReferenceStats | None) -> None:
    if (
        first
        and second
        and (first.reference_id.identity, first.checksum) != (second.reference_id.identity, second.checksum)
    ):
        names = f"{quote(first.reference_id.name, 200)} and {quote(second.reference_id.name, 200)}"
        raise CalibrantError(
            f"{quote(a)} and {quote(b)} were scored against different references ({names}, which differ in weights, "
            "runtime or settings), so their KLs cannot be compared; score both against one"
        )


def match_of(a: str, first: ModelSummary, b: str, second: ModelSummary) -> Match:
    """How two models can be compared. Those that are not over the same data are refused."""
    one, two = first.sums, second.sums
    settings = first.origin.settings, second.origin.settings
    check_method(a, settings[0], b, settings[1])
    if one is None or two is None:
        return Match.OUTCOMES
    # Windows over joined texts, and chat templates, decide which bytes of the same data are scored.
    joined = all("text_checksum" in own for own in settings)
    loose = joined or all("score" in own for own in settings)
    if joined and settings[0]["text_checksum"] != settings[1]["text_checksum"]:
        raise _different(a, b, "their texts differ")

    def document(key: np.uint64) -> str:
        known = [label for label in (one.label(key), two.label(key)) if label is not None]
        return f"document {quote(known[0])}" if known else "a document"

    odd = np.setxor1d(one.grid.keys, two.grid.keys)
    if len(odd) and joined:
        return Match.NOTHING
    if len(odd):
        raise _different(
            a, b, f"they have {one.count} and {two.count} documents, and {document(odd[0])} is in only one"
        )

    def mismatch(kind: QuantityKind) -> str | None:
        for name in one.names:
            if name.kind is kind and name in two.names:
                unequal = ~np.isclose(one[name], two[name], rtol=1e-12, atol=0)
                if unequal.any():
                    return document(one.grid.keys[np.argmax(unequal)])
        return None

    if where := mismatch(QuantityKind.CONTENT):
        raise _different(a, b, f"the content of {where} differs")
    censored = first.tallies.censored or second.tallies.censored
    where = mismatch(QuantityKind.OUTCOMES)
    if where is None and not censored:
        where = mismatch(QuantityKind.WEIGHT)
    if where is None:
        return Match.OUTCOMES
    if BYTES not in one.names or BYTES not in two.names:
        raise _different(a, b, f"the outcomes of {where} differ (to compare different tokenizers, give nbytes)")
    if loose:
        unshared = np.abs(one[BYTES] - two[BYTES]).sum()
        return Match.TEXT if unshared <= _MOST_UNSHARED * one[BYTES].sum() else Match.NOTHING
    if not censored and (where := mismatch(QuantityKind.BYTES)):
        raise _different(a, b, f"the length in bytes of {where} differs")
    return Match.TEXT
