"""Cutting a chunk of rows into the slices of a field, each with a summary of its own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.summary import FieldSummary, OutcomeRepeats, SliceSummary, summarise
from calibrant._base.arrays import Array, factorise, find_runs, hash_labels
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import Columns
from calibrant._core.fields import CLASS, POSITION, check_slice_count, position_ranges, unknown_field_error
from calibrant._core.grid import Grid, assign_blocks, union
from calibrant._core.lattice import AUDIT_STARTS, cell_to_audit_bucket, logprob_to_cell
from calibrant._core.scores import Scores, ScoreStream
from calibrant._core.totals import Origin, Totals

_MAX_REMEMBERED = 1 << 20  # past so many documents, the row counts of those that are not in the chunk are forgotten
_POSITION_NOTE = (
    "The scores do not record each token's context, so position counts the scored rows of its document up to it, in "
    "the order in which they came."
)


def chunks_with_positions(name: str, stream: ScoreStream) -> Iterator[Columns]:
    """Yield the stream's chunks with the field `position`. Rows that lack it get their number in their document."""
    known_keys = np.empty(0, np.uint64)
    rows_so_far = np.empty(0, np.int64)  # for each of those documents
    for columns in stream.chunks():
        if POSITION in columns.fields:
            yield columns
            continue
        if columns.documents is None:
            raise CalibrantError(
                f"the rows of {quote(name)} have no documents, and so no position; see --document-column"
            )
        keys, document, sizes = np.unique(hash_labels(columns.documents), return_inverse=True, return_counts=True)
        if len(known_keys) > _MAX_REMEMBERED:
            continuing = np.isin(known_keys, keys)
            known_keys, rows_so_far = known_keys[continuing], rows_so_far[continuing]
        all_keys = union(known_keys, keys)
        counts = np.zeros(len(all_keys), np.int64)
        counts[np.searchsorted(all_keys, known_keys)] = rows_so_far
        in_chunk = np.searchsorted(all_keys, keys)

        rank_in_document = np.empty(len(columns), np.int64)
        document_starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
        rank_in_document[np.argsort(document, kind="stable")] = np.arange(len(columns)) - document_starts
        positions = rank_in_document + counts[in_chunk][document] + 1
        counts[in_chunk] += sizes
        known_keys, rows_so_far = all_keys, counts
        stream.totals = stream.totals.merge(Totals(origin=Origin(notes=(_POSITION_NOTE,))))
        yield replace(columns, fields={**columns.fields, POSITION: position_ranges(positions)})


def summarise_field(chunk: Mapping[str, Scores], field: str, criteria: Criteria, names: Sequence[str]) -> FieldSummary:
    """Summarise each slice of one field in one chunk. `names` are all the models, some of which may have ended."""
    _check_field(chunk, field)
    by_value: dict[str, dict[str, Scores]] = {}
    factorised = {name: factorise(batch.columns.fields[field]) for name, batch in chunk.items()}
    for name, (values, codes) in factorised.items():
        check_slice_count(field, len(values))
        order = np.argsort(codes.astype(np.uint16), kind="stable")
        rows = _columns_for_slices(chunk[name], criteria.needs.powers)[order]
        for value, start, size in zip(values, *find_runs(codes[order]), strict=True):
            by_value.setdefault(value, {})[name] = Scores.of(rows[start : start + size])
    auditable = [name for name, batch in chunk.items() if _has_slice_spectra(batch, field)]
    parts = {
        value: SliceSummary(
            summary=summarise(models, criteria, names, of_slice=True),
            bucket_counts={name: _count_by_bucket(models[name].columns) for name in auditable if name in models},
        )
        for value, models in by_value.items()
    }
    first = next(iter(chunk))
    _, slice_codes = factorised[first]
    return FieldSummary(field, parts, _count_repeats(chunk[first].columns, slice_codes))


def _check_field(chunk: Mapping[str, Scores], field: str) -> None:
    """Refuse a field that a model lacks, or on which models that are paired row by row disagree."""
    for name, batch in chunk.items():
        if field not in batch.columns.fields:
            available = list(batch.columns.fields)
            if batch.columns.documents is not None:
                available.append(POSITION)
            if batch.totals.breakdown.classes:
                available.append(CLASS)
            raise unknown_field_error(field, quote(name), available)
    (a, first), *rest = ((name, batch.columns) for name, batch in chunk.items())
    if first.documents is not None:
        return
    for b, other in rest:
        unequal = first.fields[field] != other.fields[field]
        if unequal.any():
            value_a, value_b = (quote(columns.fields[field][np.argmax(unequal)]) for columns in (first, other))
            raise CalibrantError(
                f"a row has the {field} {value_a} in {quote(a)} and {value_b} in {quote(b)}; give both the same values"
            )


def _columns_for_slices(batch: Scores, exponents: Sequence[float]) -> Columns:
    """Return the columns that a slice is summarised from.

    A slice has no spectrum, so its rows carry the power sums that a non-local loss would take from one.
    """
    sums = {k: batch.spectrum.power_sum(k) for k in exponents} if batch.spectrum else {}
    powers = {k: np.full(len(batch), total) for k, total in sums.items() if total is not None}
    return replace(
        batch.columns, powers={**powers, **batch.columns.powers}, fields={}, class_ids=None, distribution=None
    )


def _has_slice_spectra(batch: Scores, field: str) -> bool:
    """Return whether each slice has a spectrum. A model with one distribution for all rows has the same in each."""
    return batch.spectrum is not None and (not batch.spectrum.conditional or field in batch.totals.breakdown.spectra)


def _count_by_bucket(columns: Columns) -> Grid:
    """Return the rows' weight by block and by the audit's bucket."""
    keys, block, folded = assign_blocks(columns.documents, len(columns))
    buckets, bucket_index = np.unique(cell_to_audit_bucket(logprob_to_cell(columns.logprob)), return_inverse=True)
    counts = np.bincount(block * len(buckets) + bucket_index, columns.weights, len(keys) * len(buckets))
    return Grid(keys, AUDIT_STARTS[buckets], counts.reshape(1, len(keys), -1).astype(np.float64), folded=folded)


def _count_repeats(columns: Columns, slice_codes: Array) -> OutcomeRepeats:
    """Count the draws that repeat an outcome in another slice than its first, and how many would do so by chance."""
    if columns.text is None:  # the outcomes are unknown, so the field is never taken to follow from them
        return OutcomeRepeats(crossings=math.inf, expected_crossings=0.0, is_one_to_one=False)
    outcomes, outcome_codes = factorise(columns.text)
    is_counted = columns.weights is not None and columns.sample_weights is None
    weights = np.asarray(columns.weights) if is_counted else np.ones(len(slice_codes))
    first_slice = np.empty(len(outcomes), np.int64)
    first_slice[outcome_codes[::-1]] = slice_codes[::-1]  # the last assignment wins
    crossings = float(weights @ (slice_codes != first_slice[outcome_codes]))
    slice_shares = np.bincount(slice_codes, weights) / max(weights.sum(), 1e-300)
    # A target that is known exactly stands for unlimited draws.
    repeats = max(weights.sum() - len(outcomes), 0.0) if columns.probs is None else 1e30
    return OutcomeRepeats(
        crossings=crossings,
        expected_crossings=float(repeats * (1 - slice_shares @ slice_shares)),
        is_one_to_one=not crossings and len(outcomes) == len(slice_shares),
    )
