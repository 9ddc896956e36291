"""Cutting a chunk of rows into the slices of a field, each with a summary of its own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.summary import FieldSummary, Repeats, SliceSummary, summarise
from calibrant._base.arrays import Array, factorise, keys_of, runs
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import Columns
from calibrant._core.fields import CLASS, POSITION, check_values, no_such_field, ranges_of
from calibrant._core.grid import Grid, blocks_of, union
from calibrant._core.lattice import AUDIT_STARTS, audit_bucket, cell_of
from calibrant._core.scores import Scores, ScoreStream
from calibrant._core.totals import Origin, Totals

_MOST_COUNTED = 1 << 20  # documents whose rows so far are remembered
_COUNTED = (
    "The scores do not record each token's context, so position counts the scored rows of its document up to it, in "
    "the order in which they came."
)


def with_positions(name: str, stream: ScoreStream) -> Iterator[Columns]:
    """Yield the stream's chunks with the field `position`. Rows that lack it get their place in their document."""
    known, counts = np.empty(0, np.uint64), np.empty(0, np.int64)
    for columns in stream.chunks():
        if POSITION in columns.fields:
            yield columns
            continue
        if columns.documents is None:
            raise CalibrantError(
                f"the rows of {quote(name)} have no documents, and so no position; see --document-column"
            )
        keys, document, sizes = np.unique(keys_of(columns.documents), return_inverse=True, return_counts=True)
        if len(known) > _MOST_COUNTED:
            going_on = np.isin(known, keys)
            known, counts = known[going_on], counts[going_on]
        both = union(known, keys)
        before, own = np.zeros(len(both), np.int64), np.searchsorted(both, keys)
        before[np.searchsorted(both, known)] = counts
        places = np.empty(len(columns), np.int64)
        places[np.argsort(document, kind="stable")] = np.arange(len(columns)) - np.repeat(
            np.cumsum(sizes) - sizes, sizes
        )
        fields = {**columns.fields, POSITION: ranges_of(places + before[own][document] + 1)}
        before[own] += sizes
        known, counts = both, before
        stream.totals = stream.totals.merge(Totals(origin=Origin((_COUNTED,))))
        yield replace(columns, fields=fields)


def sliced(chunk: Mapping[str, Scores], field: str, criteria: Criteria, names: Sequence[str]) -> FieldSummary:
    _check(chunk, field)
    members: dict[str, dict[str, Scores]] = {}
    coded = {name: factorise(batch.columns.fields[field]) for name, batch in chunk.items()}
    for name, (values, codes) in coded.items():
        check_values(field, len(values))
        batch, order = chunk[name], np.argsort(codes.astype(np.uint16), kind="stable")
        rows = _bare(batch, criteria.powers)[order]
        for value, start, size in zip(values, *runs(codes[order]), strict=True):
            members.setdefault(value, {})[name] = Scores.of(rows[start : start + size])
    audited = [name for name, batch in chunk.items() if _has_spectra(batch, field)]
    parts = {
        value: SliceSummary(
            summarise(own, criteria, names, of_slice=True),
            {name: _hits(own[name].columns) for name in audited if name in own},
        )
        for value, own in members.items()
    }
    first = next(iter(chunk))
    return FieldSummary(field, parts, _repeats(chunk[first].columns, coded[first][1]))


def _check(chunk: Mapping[str, Scores], field: str) -> None:
    for name, batch in chunk.items():
        if field not in batch.columns.fields:
            also = [] if batch.columns.documents is None else [POSITION]
            raise no_such_field(
                field, quote(name), [*batch.columns.fields, *also, *([CLASS] if batch.totals.breakdown.classes else [])]
            )
    (a, first), *rest = ((name, batch.columns) for name, batch in chunk.items())
    for b, other in rest if first.documents is None else ():
        if (odd := first.fields[field] != other.fields[field]).any():
            one, two = (quote(columns.fields[field][np.argmax(odd)]) for columns in (first, other))
            raise CalibrantError(
                f"a row has the {field} {one} in {quote(a)} and {two} in {quote(b)}; give both the same values"
            )


def _bare(batch: Scores, exponents: Sequence[float]) -> Columns:
    """What a slice is summarised from. It has no spectrum, so its rows carry what a non-local loss takes from one."""
    sums = {k: batch.spectrum.power_sum(k) for k in exponents} if batch.spectrum else {}
    powers = {k: np.full(len(batch), total) for k, total in sums.items() if total is not None}
    return replace(
        batch.columns, powers={**powers, **batch.columns.powers}, fields={}, class_ids=None, distribution=None
    )


def _has_spectra(batch: Scores, field: str) -> bool:
    return batch.spectrum is not None and (not batch.spectrum.conditional or field in batch.totals.breakdown.spectra)


def _hits(columns: Columns) -> Grid:
    keys, block, folded = blocks_of(columns.documents, len(columns))
    buckets, slot = np.unique(audit_bucket(cell_of(columns.logprob)), return_inverse=True)
    table = np.bincount(block * len(buckets) + slot, columns.weights, len(keys) * len(buckets))
    return Grid(keys, AUDIT_STARTS[buckets], table.reshape(1, len(keys), -1).astype(np.float64), folded)


def _repeats(columns: Columns, codes: Array) -> Repeats:
    if columns.text is None:
        return Repeats(math.inf, 0.0, False)
    outcomes, outcome = factorise(columns.text)
    weights = np.ones(len(codes)) if columns.weights is None else columns.weights
    first = np.empty(len(outcomes), np.int64)
    first[outcome[::-1]] = codes[::-1]
    crossings, shares = (
        float(weights @ (codes != first[outcome])),
        np.bincount(codes, weights) / max(weights.sum(), 1e-300),
    )
    repeats = max(weights.sum() - len(outcomes), 0.0) if columns.probs is None else 1e30
    return Repeats(crossings, float(repeats * (1 - shares @ shares)), not crossings and len(outcomes) == len(shares))
