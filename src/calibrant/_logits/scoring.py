"""Scores from a conditional model's whole output, given as logits or as probabilities."""

import math

import numpy as np

from calibrant._base.arrays import Array, Column, Logits, as_array, as_labels, find_runs, log, splitmix64
from calibrant._base.errors import CalibrantError, quote
from calibrant._core import fields
from calibrant._core.columns import NO_NEEDS, RowNeeds
from calibrant._core.fields import NO_SLICE_FIELDS, CodedField, SliceFields
from calibrant._core.grid import number_rows
from calibrant._core.reference import ReferenceId
from calibrant._core.scores import Scores, validate_sample_weights
from calibrant._core.totals import Origin
from calibrant._logits.divergence import add_divergences
from calibrant._logits.rows import as_logits, choose_implementation, format_index, score_rows, take_row
from calibrant._logits.soft_labels import are_soft_labels, spread_over_labels, validate_soft_labels

NO_WEIGHTS_FOR_KL = "the KL from a reference is not measured under sample weights or soft labels; leave one of them out"
_PROBED_ROWS = 8  # This many rows are examined to tell whether logits are really probabilities.
_MAX_ROUNDING_ERROR = 0.25  # A row's sum that is further from 1 is never put down to rounding.
_ROUNDING_NOTE = (
    "Some rows of probabilities miss 1 by their own rounding, and were renormalised. Rounding distorts small "
    "probabilities most, so save more digits before you trust the tail."
)


def score_logits(
    values: Column,
    targets: Column,
    documents: Column | None = None,
    *,
    weights: Column | None = None,
    needs: RowNeeds = NO_NEEDS,
    spectrum: bool = True,
    ignore_index: int | None = -100,
    reference: Column | None = None,
    slice_fields: SliceFields = NO_SLICE_FIELDS,
) -> Scores:
    """Return what `from_logits` does, for options that are already resolved.

    All of `slice_fields` are kept as columns, and those that its request names get spectra.
    """
    logits, rows, target_ids, soft_labels = validate_logits_and_targets(values, targets, ignore_index)
    shape = tuple(logits.shape[:-1])
    row_documents = None if documents is None else expand_documents(documents, shape, rows)
    if documents is None and math.prod(shape[1:]) > 1:
        row_documents = _label_sequences(rows // math.prod(shape[1:]), target_ids)
    if weights is not None or soft_labels is not None:
        if reference is not None:
            raise CalibrantError(NO_WEIGHTS_FOR_KL)
        row_documents = number_rows(len(rows)) if row_documents is None else row_documents
    coded = {name: _expand_field(labels, name, shape, rows) for name, labels in slice_fields.fields.items()}
    reference_logits = None if reference is None else _validate_reference(reference, logits)
    request = slice_fields.slice_request
    sliced = {name: coded[name] for name in request.fields if name in coded}
    for name, field in sliced.items():
        fields.check_slice_count(name, len(field.values))

    scores = score_rows(
        logits,
        rows,
        target_ids,
        documents=row_documents,
        weights=None if weights is None else expand_weights(weights, shape, rows),
        ranks=needs.ranks,
        spectrum=spectrum,
        slices=sliced,
        by_class=request.classes,
    )
    scores = scores.with_columns(
        powers=choose_implementation(rows, logits).power_sums(logits, rows, needs.powers),
        fields={name: field.column() for name, field in coded.items()},
    )
    if soft_labels is not None:
        return spread_over_labels(scores, logits, soft_labels)
    if reference_logits is None:
        return scores
    return add_divergences(scores, logits, rows, reference_logits, ReferenceId("reference", ""))


def _label_sequences(sequence_of_row: Array, targets: Array) -> Array:
    """Return each row's document, as a hash of its sequence's targets and of how many before it have the same.

    So the labels of different batches do not clash, and each model gives a sequence the same label.
    """
    if not len(targets):
        return targets
    starts, lengths = find_runs(sequence_of_row)
    positions = np.arange(len(targets)) - np.repeat(starts, lengths)
    keys = np.add.reduceat(splitmix64(targets + (positions << 32)), starts)
    order = np.argsort(keys, kind="stable")
    first_copies, n_copies = find_runs(keys[order])
    keys[order] += (np.arange(len(keys)) - np.repeat(first_copies, n_copies)).astype(np.uint64)
    return np.repeat((splitmix64(keys) >> np.uint64(8)).astype(np.int64), lengths)


def get_column_names(table: object) -> tuple[str, ...] | None:
    """Return the names of a data frame's columns, or None for anything else."""
    columns = getattr(table, "columns", None)
    return None if columns is None else tuple(map(str, columns))


def validate_logits_and_targets(
    values: Column, targets: Column, ignore_index: int | None
) -> tuple[Logits, Array, Array, Array | None]:
    """Return the validated logits, the flat indices of the rows that are not ignored, their targets, and soft labels.

    The last is None unless the targets are soft labels. Each row's target is then the outcome with the largest share.
    """
    logits = as_logits(values, "logits")
    labels = as_array(targets)
    shape = tuple(logits.shape)
    if not shape or 0 in shape:
        raise CalibrantError(f"logits has shape {shape}; give at least one position and one outcome")
    if are_soft_labels(labels, logits):
        soft_labels = validate_soft_labels(labels)
        return logits, np.arange(len(soft_labels)), soft_labels.argmax(axis=1), soft_labels
    if labels.shape != shape[:-1]:
        raise CalibrantError(
            f"logits has shape {shape}, so targets must have shape {shape[:-1]}, not {labels.shape}; "
            "outcomes go on the last axis"
        )
    if labels.dtype.kind not in "iub":
        raise CalibrantError(f"targets has type {labels.dtype}; give each outcome's index as an integer")
    target_ids = labels.reshape(-1).astype(np.int64)
    lowest, highest = target_ids.min(), target_ids.max()
    if ignore_index is not None and lowest <= ignore_index <= highest:
        rows = np.flatnonzero(target_ids != ignore_index)
        target_ids = target_ids[rows]
    else:
        rows = np.arange(len(target_ids))
    if lowest < 0 or highest >= shape[-1]:
        out_of_range = (target_ids < 0) | (target_ids >= shape[-1])
        if out_of_range.any():
            first = np.argmax(out_of_range)
            raise CalibrantError(
                f"targets[{format_index(rows[first], shape)}] is {target_ids[first]}, but ids run from 0 to "
                f"{shape[-1] - 1}; use this model's own tokenizer or labels, and ignore_index for padding"
            )
    return logits, rows, target_ids, None


def _validate_reference(reference: Column, logits: Logits) -> Logits:
    """Return the reference as logits for the same positions. Its number of outcomes may differ."""
    reference_logits = as_logits(reference, "reference")
    shape = tuple(reference_logits.shape)
    if not shape or not shape[-1] or shape[:-1] != tuple(logits.shape[:-1]):
        raise CalibrantError(
            f"logits has shape {tuple(logits.shape)} and reference has {shape}; "
            "give the reference's logits for the same positions"
        )
    return reference_logits


def _index_labels(labels: Array, name: str, shape: tuple[int, ...], rows: Array) -> Array:
    """Return each row's flat index into labels that are given for each position or for each sequence."""
    if labels.shape != shape[: labels.ndim] and labels.shape != (*shape[:-1], 1):
        raise CalibrantError(f"{name} has shape {labels.shape}; give one per position, {shape}, or per sequence")
    rows_per_label = math.prod(shape) // labels.size
    return rows if rows_per_label == 1 else rows // rows_per_label


def expand_documents(documents: Column, shape: tuple[int, ...], rows: Array) -> Array:
    """Return the document of each of the rows."""
    labels = as_array(documents) if hasattr(documents, "__array__") else np.array(documents, object)
    index = _index_labels(labels, "documents", shape, rows)
    labels = as_labels(labels.reshape(-1), "documents")
    return labels.copy() if len(labels) == len(rows) == math.prod(shape) else np.asarray(labels[index])


def expand_weights(weights: Column, shape: tuple[int, ...], rows: Array) -> Array:
    """Return the sample weight of each of the rows."""
    values = as_array(weights)
    index = _index_labels(values, "sample_weight", shape, rows)
    return np.asarray(validate_sample_weights(values.reshape(-1), values.size)[index])


def _expand_field(labels: Array, name: str, shape: tuple[int, ...], rows: Array) -> CodedField:
    """Return a field's value for each of the rows."""
    index = _index_labels(labels, f"slices[{quote(name)}]", shape, rows)
    values, codes = fields.factorise_field(labels.reshape(-1), name)
    return CodedField(values, codes[index])


def refuse_probabilities(logits: Logits, logprob: Array | None = None, name: str = "the logits") -> None:
    """Refuse logits whose first rows are each a distribution, as those would go through a second softmax.

    The softmax of probabilities is within a factor e of uniform. So if the targets' `logprob` are given and are not,
    the logits are left unread, because reading them makes the host wait for a device.
    """
    if logprob is not None and not (np.abs(logprob[:_PROBED_ROWS] + math.log(logits.shape[-1])) <= 1).all():
        return
    count = min(math.prod(logits.shape[:-1]), _PROBED_ROWS) if logits.ndim > 1 else 0
    # Among a few rows, logits may be one-hot, or add up to about 1 by chance.
    tolerance, most = (1e-2, 1.0) if count == _PROBED_ROWS else (1e-6, 1 - 1e-9)
    rows = (take_row(logits, row) for row in range(count))
    if count and all(
        0 <= row[0] <= 1 and 0 <= row.min() < row.max() <= most and abs(row.sum() - 1) < tolerance for row in rows
    ):
        raise CalibrantError(f"{name} look like probabilities, as their rows add up to 1; pass their logs")


def probabilities_to_logits(probabilities: Column) -> tuple[Array, Origin]:
    """Return rows of probabilities as logits, with a note if they were rounded. Refuse any that is no distribution."""
    table = as_array(as_logits(probabilities, "probabilities")).astype(np.float64, copy=False)
    if table.ndim < 2 or not table.size:
        raise CalibrantError(f"probabilities has shape {table.shape}; give one column per class, even for two classes")
    rows = table.reshape(-1, table.shape[-1])
    sum_error = rows.sum(axis=1) - 1
    inexact = ~(np.abs(sum_error) <= 1e-5)  # Written this way, it includes NaN.
    rounded = np.zeros(len(rows), bool)
    rounded[inexact] = _is_explained_by_rounding(rows[inexact], sum_error[inexact])
    valid = (rows >= 0).all(axis=1) & (rounded | (np.abs(sum_error) <= 1e-3))
    if not valid.all():
        row = int(np.argmin(valid))
        raise CalibrantError(
            f"row {row} of probabilities adds up to {rows[row].sum():.6g} with least entry {rows[row].min():.6g}; "
            "each row must be a distribution. For scores before the softmax use from_logits"
        )
    return log(table), Origin((_ROUNDING_NOTE,) if rounded.any() else ())


def _is_explained_by_rounding(rows: Array, sum_error: Array) -> Array:
    """Return whether each row was rounded, to bfloat16 or to 2 to 6 decimals, coarsely enough to explain its error."""
    with np.errstate(all="ignore"):
        as_bfloat16 = (rows.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
        allowed = np.where((as_bfloat16 == rows).all(axis=1), 2.0**-7, 0.0)
        entries = np.where(sum_error > 0, np.count_nonzero(rows, axis=1), rows.shape[1])  # A 0 was not rounded up.
        for decimals in range(2, 7):
            is_rounded = (np.abs(rows.round(decimals) - rows) < 6e-8).all(axis=1)
            allowed = np.maximum(allowed, np.where(is_rounded, entries * 0.5 * 10.0**-decimals + 1e-6, 0.0))
    return np.asarray(np.abs(sum_error) <= np.minimum(allowed, _MAX_ROUNDING_ERROR))


def attach_class_names(scores: Scores, classes: Array, outcomes: Array | None = None) -> Scores:
    """Return the scores with names in place of ids. `classes` names each class, and any `outcomes` each row's."""
    outcomes = classes[scores.columns.text] if outcomes is None else outcomes
    return scores.with_columns(text=outcomes).with_totals(breakdown=scores.totals.breakdown.named(classes))
