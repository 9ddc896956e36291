"""Checks that models were scored on the same data, so that their differences can be paired."""

from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from calibrant._analysis.metrics import BYTES, QuantityKind
from calibrant._analysis.summary.summary import REPEATED_IDS, ModelSummary
from calibrant._base.arrays import Array, hash_labels
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import Columns
from calibrant._core.reference import ReferenceStats
from calibrant._core.scores import Scores

_MAX_UNSHARED_BYTES = 0.01  # the share of a text that only one of two models may have scored


class Match(Enum):
    """What two models' scores of the same data have in common."""

    OUTCOMES = auto()  # they scored the same outcomes or tokens
    TEXT = auto()  # they cut the same text into different tokens
    NOTHING = auto()  # they cover different parts of the text


class DifferentDataError(CalibrantError):
    """The scores of two models cannot be paired as they stand."""


def _different_data_error(a: str, b: str, how: str) -> CalibrantError:
    return DifferentDataError(
        f"{quote(a)} and {quote(b)} are not over the same data: {how}. Score both on the same data"
    )


def check_chunk(chunk: Mapping[str, Columns], names: list[str], first_row: int) -> None:
    """Refuse models whose rows in a chunk cannot be paired. `names` are all the models, including any that ended."""
    (a, first), *rest = chunk.items()
    for b, other in rest:
        if (first.sample_weights is None) != (other.sample_weights is None):
            raise _different_data_error(a, b, "only one of them has sample weights or soft labels")
        if (first.documents is None) != (other.documents is None):
            raise _different_data_error(a, b, "only one of them has documents")
        if (first.probs is None) != (other.probs is None):
            raise _different_data_error(a, b, "only one of them has probs")
    if first.documents is None and len(names) > 1:
        _check_same_rows(chunk, names, first_row)


def order_by_id(models: Mapping[str, Scores]) -> dict[str, Scores]:
    """Return the scores, with rows that have ids but no documents put in the order of the first model's ids."""
    ordered = dict(models)
    with_ids = [(name, batch.columns.ids) for name, batch in models.items() if batch.columns.ids is not None]
    for b, ids_b in with_ids[1:]:
        a, ids_a = with_ids[0]
        if models[b].columns.documents is not None or np.array_equal(ids_b, ids_a):
            continue
        keys_a, keys_b = hash_labels(ids_a), hash_labels(ids_b)
        for name, ids, keys, other_keys in ((a, ids_a, keys_a, keys_b), (b, ids_b, keys_b, keys_a)):
            unmatched = ~np.isin(keys, other_keys)
            if unmatched.any():
                raise _different_data_error(a, b, f"id {quote(ids[np.argmax(unmatched)])} is only in {quote(name)}")
            if len(np.unique(keys)) < len(keys):
                raise CalibrantError(f"{quote(name)} {REPEATED_IDS}")
        order = np.argsort(keys_b)
        ordered[b] = models[b].take(order[np.searchsorted(keys_b[order], keys_a)])
    return ordered


def _data_columns(columns: Columns) -> dict[str, Array]:
    """Return the columns that must agree between models on the same data, keyed by what messages call them."""
    named = {"ids": columns.ids, "text": columns.text, "nbytes": columns.nbytes}
    named |= {f"the checksum of {kind}": column for kind, column in columns.digests.items()}
    named["weight"] = np.ones(len(columns)) if columns.weights is None else columns.weights
    return {name: column for name, column in named.items() if column is not None}


def _check_same_rows(chunk: Mapping[str, Columns], names: list[str], first_row: int) -> None:
    """Refuse models without documents whose rows differ in number, or in any column of the data."""
    lengths = {name: first_row + len(chunk.get(name, ())) for name in names}
    a, b = min(names, key=lengths.__getitem__), max(names, key=lengths.__getitem__)
    if lengths[a] != lengths[b]:
        raise _different_data_error(
            a, b, f"the first ends after {lengths[a]} rows and the second has at least {lengths[b]}"
        )
    first_with_column: dict[tuple[str, bool], tuple[str, Array]] = {}
    for b, columns in chunk.items():
        for name, values in _data_columns(columns).items():
            # One model may name its outcomes where another only numbers them.
            in_words = values is columns.text and values.dtype == object
            a, expected = first_with_column.setdefault((name, in_words), (b, values))
            if values is columns.probs:
                unequal = ~np.isclose(values, expected, rtol=1e-9, atol=0)
            elif values.dtype == expected.dtype:
                unequal = values != expected
            else:
                unequal = hash_labels(values) != hash_labels(expected)
            if unequal.any():
                row = int(np.argmax(unequal))
                both = f"{quote(expected[row])} in one and {quote(values[row])} in the other"
                advice = " (streamed rows without documents must be in one order)" if values is columns.ids else ""
                raise _different_data_error(a, b, f"row {first_row + row} has {name} {both}{advice}")


def check_same_protocol(a: str, first: Mapping[str, object], b: str, second: Mapping[str, object]) -> None:
    """Refuse language models whose settings show that they were not given the same task."""
    if "protocol" not in first or "protocol" not in second:  # one of them is no language model
        return
    for key in ("protocol", "score"):
        # Plain texts have no `score`, and are scored whole.
        value_a, value_b = first.get(key, "all"), second.get(key, "all")
        if value_a != value_b:
            raise CalibrantError(
                f"{quote(a)} has --{key} {value_a} and {quote(b)} has --{key} {value_b}, so their scores cannot be "
                "paired; score both in the same way"
            )


def check_same_reference(a: str, first: ReferenceStats | None, b: str, second: ReferenceStats | None) -> None:
    """Refuse two models that were scored against different references."""
    if first is None or second is None:
        return
    if (first.reference_id.identity, first.checksum) != (second.reference_id.identity, second.checksum):
        names = f"{quote(first.reference_id.name, 200)} and {quote(second.reference_id.name, 200)}"
        raise CalibrantError(
            f"{quote(a)} and {quote(b)} were scored against different references ({names}, which differ in weights, "
            "runtime or settings), so their KLs cannot be compared; score both against one"
        )


def match_models(a: str, first: ModelSummary, b: str, second: ModelSummary) -> Match:
    """Return how two models can be compared. Those that are not over the same data are refused."""
    settings_a, settings_b = first.origin.settings, second.origin.settings
    check_same_protocol(a, settings_a, b, settings_b)
    sums_a, sums_b = first.sums, second.sums
    if sums_a is None or sums_b is None:
        return Match.OUTCOMES  # `check_chunk` has compared their rows
    # Only a model whose texts were joined into one before scoring has this checksum.
    are_joined_texts = "text_checksum" in settings_a and "text_checksum" in settings_b
    if are_joined_texts and settings_a["text_checksum"] != settings_b["text_checksum"]:
        raise _different_data_error(a, b, "their texts differ")

    def describe_document(key: np.uint64) -> str:
        labels = [label for label in (sums_a.find_label(key), sums_b.find_label(key)) if label is not None]
        return f"document {quote(labels[0])}" if labels else "a document"

    def find_mismatch(kind: QuantityKind) -> str | None:
        """Return, in words, the first document in which the two models' sums of this kind differ."""
        for quantity in sums_a.names:
            if quantity.kind is kind and quantity in sums_b.names and (sums_a[quantity] != sums_b[quantity]).any():
                unequal = ~np.isclose(sums_a[quantity], sums_b[quantity], rtol=1e-12, atol=0)
                if unequal.any():
                    return describe_document(sums_a.grid.keys[np.argmax(unequal)])
        return None

    if not np.array_equal(sums_a.grid.keys, sums_b.grid.keys):
        if are_joined_texts:
            return Match.NOTHING
        unmatched = np.setxor1d(sums_a.grid.keys, sums_b.grid.keys)
        counts = f"{sums_a.count} and {sums_b.count}"
        raise _different_data_error(
            a, b, f"they have {counts} documents, and {describe_document(unmatched[0])} is in only one"
        )
    if document := find_mismatch(QuantityKind.CONTENT):
        raise _different_data_error(a, b, f"the content of {document} differs")
    censored = first.tallies.censored or second.tallies.censored
    document = find_mismatch(QuantityKind.OUTCOMES)
    if document is None and not censored:
        document = find_mismatch(QuantityKind.WEIGHT)
    if document is not None and first.tallies.is_weighted and BYTES not in sums_a.names:
        raise _different_data_error(a, b, f"the outcomes or the weights of {document} differ")
    if document is None:
        return Match.OUTCOMES

    if BYTES not in sums_a.names or BYTES not in sums_b.names:
        raise _different_data_error(
            a, b, f"the outcomes of {document} differ (to compare different tokenizers, give nbytes)"
        )
    # Windows over joined texts, and chat templates, decide which bytes of the same data are scored.
    if are_joined_texts or ("score" in settings_a and "score" in settings_b):
        unshared = np.abs(sums_a[BYTES] - sums_b[BYTES]).sum()
        return Match.TEXT if unshared <= _MAX_UNSHARED_BYTES * sums_a[BYTES].sum() else Match.NOTHING
    if not censored and (document := find_mismatch(QuantityKind.BYTES)):
        raise _different_data_error(a, b, f"the length in bytes of {document} differs")
    return Match.TEXT
