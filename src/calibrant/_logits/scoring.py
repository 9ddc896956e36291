"""Scores from a conditional model's whole output."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from calibrant._base.arrays import Array, Column, Logits, as_array, as_labels, log
from calibrant._base.errors import CalibrantError, quote
from calibrant._core import fields
from calibrant._core.fields import NO_SLICE_FIELDS, CodedField, SliceFields, SliceRequest
from calibrant._core.losses import LossLike, exponents, resolve
from calibrant._core.reference import ReferenceId
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._logits.divergence import against
from calibrant._logits.rows import as_logits, path_for, row_at, scored, where

_PROBED = 8  # rows that are looked at for being probabilities
_MOST_ROUNDED = 0.25  # of a row's mass
_ROUNDED = (
    "Some rows of probabilities miss 1 by their own rounding, and were renormalised. Rounding distorts small "
    "probabilities most, so save more digits before you trust the tail."
)
_INDEPENDENT = (
    "The logits came in sequences, but without documents= every position counts as independent, which can make "
    "intervals too narrow. Pass one document label per sequence."
)


def from_logits(
    logits: Column,
    targets: Column,
    *,
    documents: Column | None = None,
    ignore_index: int | None = -100,
    spectrum: bool = True,
    losses: LossLike | Iterable[LossLike] = (),
    reference: Column | None = None,
    slices: Mapping[str, Column] | None = None,
    by_class: bool = False,
) -> Scores:
    """Score `targets` under the softmax of `logits`, and count the whole vocabulary into a spectrum.

    `logits` is a NumPy array or a torch tensor of shape `(..., outcomes)`, and is not copied. `targets` has the
    leading shape; for a causal language model pass `logits[:, :-1]` and `tokens[:, 1:]`. `documents` has that shape
    too, or one label per sequence. Name in `losses` any non-local loss that you will evaluate: those take another
    pass. Threads follow `torch.set_num_threads` for tensors and `NUMBA_NUM_THREADS` for arrays.

    `reference` is another model's logits for the same positions. The result then has the exact KL from it.
    `slices` maps the name of a field to its values, in the shape of `documents`, and each slice gets a spectrum of its
    own. `by_class` sums each class's probabilities. Both are for `evaluate(by=...)`.

    >>> from_logits(np.zeros((2, 4)), [0, 3]).logprob.round(4).tolist()
    [-1.3863, -1.3863]
    """
    powers, given = exponents(resolve(losses)), fields.given(slices)
    slice_fields = SliceFields(given, SliceRequest(tuple(given), by_class))
    return score_logits(logits, targets, documents, powers, spectrum, ignore_index, reference, slice_fields)


def score_logits(
    values: Column,
    targets: Column,
    documents: Column | None = None,
    powers: Sequence[float] = (),
    spectrum: bool = True,
    ignore_index: int | None = -100,
    reference: Column | None = None,
    slice_fields: SliceFields = NO_SLICE_FIELDS,
) -> Scores:
    """As `from_logits`. `powers` are the k for which each row's sum of q ** k is wanted.

    All the fields are kept, and those that are asked for get spectra.
    """
    logits, rows, chosen = positions(values, targets, ignore_index)
    shape, owners = tuple(logits.shape[:-1]), None
    if documents is not None:
        labels = as_array(documents) if hasattr(documents, "__array__") else np.array(documents, object)
        owners = as_labels(labels.reshape(-1), "documents")[_spread(labels, "documents", shape, rows)]
    coded = {name: _field(values, name, shape, rows) for name, values in slice_fields.fields.items()}
    true = None if reference is None else as_logits(reference, "reference")
    if true is not None and (true.shape[:-1] != logits.shape[:-1] or not true.ndim or not true.shape[-1]):
        raise CalibrantError(
            f"logits has shape {tuple(logits.shape)} and reference has {tuple(true.shape)}; "
            "give the reference's logits for the same positions"
        )
    audited = {name: coded[name] for name in slice_fields.slice_request.fields if name in coded}
    for name, field in audited.items():
        fields.check_values(name, len(field.values))
    batch = scored(logits, rows, chosen, owners, spectrum, slices=audited, classes=slice_fields.slice_request.classes)
    warn_of_probabilities(logits, rows, batch.columns.logprob)
    origin = Origin(notes=(_INDEPENDENT,) if documents is None and logits.ndim > 2 else ())
    kept = {name: field.column() for name, field in coded.items()}
    batch = batch.with_columns(powers=path_for(rows, logits).power_sums(logits, rows, powers), fields=kept)
    batch = batch.with_totals(origin=origin)
    if true is None:
        return batch
    if _are_distributions(true, rows):
        raise CalibrantError("the reference looks like probabilities, as its rows add up to 1; pass their logs")
    return against(batch, logits, rows, true, ReferenceId("reference", ""))


def from_probabilities(
    probabilities: Column,
    targets: Column,
    *,
    classes: Column | None = None,
    documents: Column | None = None,
    losses: LossLike | Iterable[LossLike] = (),
    slices: Mapping[str, Column] | None = None,
) -> Scores:
    """Score `targets` under rows of probabilities, such as scikit-learn's `predict_proba` returns.

    With `classes` (the estimator's `classes_`), targets are labels; without it they are column numbers. Rows that miss
    1 by their own rounding, to 2 decimals or more or to bfloat16, are renormalised, with a warning in the result.
    `slices` is as in `from_logits`, and each class's probabilities are always summed.

    >>> from_probabilities([[0.2, 0.8]], ["cat"], classes=["dog", "cat"]).logprob.round(4).tolist()
    [-0.2231]
    """
    powers = exponents(resolve(losses))
    return score_probabilities(probabilities, targets, documents, powers, classes, fields.given(slices))


def logs_of(rows: Column) -> tuple[Array, Origin]:
    """Rows of probabilities as logits, with any note on their rounding."""
    table = as_array(as_logits(rows, "probabilities")).astype(np.float64, copy=False)
    if table.ndim < 2 or not table.size:
        raise CalibrantError(f"probabilities has shape {table.shape}; give one column per class, even for two classes")
    flat = table.reshape(-1, table.shape[-1])
    miss = flat.sum(axis=1) - 1
    off = ~(np.abs(miss) <= 1e-5)
    rounded = np.zeros(len(flat), bool)
    rounded[off] = _explained_by_rounding(flat[off], miss[off])
    bad = ~(flat >= 0).all(axis=1) | ~(rounded | (np.abs(miss) <= 1e-3))
    if bad.any():
        row = int(np.argmax(bad))
        raise CalibrantError(
            f"row {row} of probabilities adds up to {flat[row].sum():.6g} with least entry {flat[row].min():.6g}; "
            "each row must be a distribution. For scores before the softmax use from_logits"
        )
    return log(table), Origin((_ROUNDED,) if rounded.any() else ())


def score_probabilities(
    rows: Column,
    targets: Column,
    documents: Column | None,
    powers: Sequence[float],
    classes: Column | None,
    slices: Mapping[str, Array],
) -> Scores:
    (table, origin), labels = logs_of(rows), None
    if classes is not None:
        column = {label: index for index, label in enumerate(as_labels(classes, "classes").tolist())}
        if len(column) != table.shape[-1]:
            raise CalibrantError(
                f"classes has {len(column)} distinct labels for {table.shape[-1]} columns; give one each"
            )
        labels = as_labels(targets, "targets")
        targets = [column.get(label, -1) for label in labels.tolist()]
        if -1 in targets:
            row = targets.index(-1)
            raise CalibrantError(
                f"targets[{row}] is {quote(labels[row])}, which is not among classes, so its probability is 0; "
                "add a column for it, with zeros or with the share that you allow for unseen classes"
            )
    batch = score_logits(
        table, targets, documents, powers, slice_fields=SliceFields(slices, SliceRequest(tuple(slices), True))
    ).merge_origin(origin)
    return batch if labels is None else with_names(batch, np.fromiter(map(str, column), object), labels)


def with_names(batch: Scores, classes: Array, outcomes: Array) -> Scores:
    """With a name for each class, and for each row's."""
    return batch.with_columns(text=outcomes).with_totals(breakdown=batch.totals.breakdown.named(classes))


def _explained_by_rounding(rows: Array, miss: Array) -> Array:
    """Whether rows miss 1 by no more than their own rounding can: to 2 decimals or more, or to bfloat16."""
    with np.errstate(all="ignore"):
        halved = (rows.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
        allowed = np.where((halved == rows).all(axis=1), 2.0**-7, 0.0)
        entries = np.where(miss > 0, np.count_nonzero(rows, axis=1), rows.shape[1])  # a 0 was not rounded up
        for decimals in range(2, 7):
            exact = (np.abs(rows.round(decimals) - rows) < 6e-8).all(axis=1)
            allowed = np.maximum(allowed, np.where(exact, entries * 0.5 * 10.0**-decimals + 1e-6, 0.0))
    return np.asarray(np.abs(miss) <= np.minimum(allowed, _MOST_ROUNDED))


def positions(values: Column, targets: Column, ignore_index: int | None) -> tuple[Logits, Array, Array]:
    """The checked logits, the flat numbers of the rows that count, and those rows' targets."""
    logits, labels = as_logits(values, "logits"), as_array(targets)
    shape = tuple(logits.shape)
    if not shape or 0 in shape:
        raise CalibrantError(f"logits has shape {shape}; give at least one position and one outcome")
    if labels.shape != shape[:-1]:
        raise CalibrantError(
            f"logits has shape {shape}, so targets must have shape {shape[:-1]}, not {labels.shape}; "
            "outcomes go on the last axis"
        )
    if labels.dtype.kind not in "iub":
        raise CalibrantError(f"targets has type {labels.dtype}; give each outcome's index as an integer")
    flat = labels.reshape(-1).astype(np.int64)
    least, most = flat.min(), flat.max()
    whole = ignore_index is None or not least <= ignore_index <= most
    rows = np.arange(len(flat)) if whole else np.flatnonzero(flat != ignore_index)
    chosen = flat if whole else flat[rows]
    if (least < 0 or most >= shape[-1]) and (bad := (chosen < 0) | (chosen >= shape[-1])).any():
        row = rows[np.argmax(bad)]
        raise CalibrantError(
            f"targets[{where(row, shape)}] is {flat[row]}, but ids run from 0 to {shape[-1] - 1}; "
            "use this model's own tokenizer or labels, and ignore_index for padding"
        )
    return logits, rows, chosen


def warn_of_probabilities(logits: Logits, rows: Array, logprob: Array) -> None:
    """Their softmax is within a factor e of even. Only then are the logits looked at, which makes a device wait."""
    if (np.abs(logprob[:_PROBED] + math.log(logits.shape[-1])) <= 1).all() and _are_distributions(logits, rows):
        warnings.warn("the logits look like probabilities, as their rows add up to 1; pass their logs", stacklevel=4)


def _are_distributions(logits: Logits, rows: Array) -> bool:
    return len(rows) >= _PROBED and all(_is_distribution(logits, row) for row in rows[:_PROBED])


def _is_distribution(logits: Logits, row: int) -> bool:
    values = row_at(logits, row)
    return bool(0 <= values[0] <= 1 and values.min() >= 0 and values.max() <= 1 and abs(values.sum() - 1) < 1e-2)


def _spread(labels: Array, name: str, shape: tuple[int, ...], rows: Array) -> Array:
    """Each row's place among labels that are given by position or by sequence."""
    if labels.shape != shape[: labels.ndim] and labels.shape != (*shape[:-1], 1):
        raise CalibrantError(f"{name} has shape {labels.shape}; give one label per position, {shape}, or per sequence")
    each = math.prod(shape) // labels.size
    return rows if each == 1 else rows // each


def _field(labels: Array, name: str, shape: tuple[int, ...], rows: Array) -> CodedField:
    places = _spread(labels, f"slices[{quote(name)}]", shape, rows)
    values, codes = fields.coded(labels.reshape(-1), name)
    return CodedField(values, codes[places])
