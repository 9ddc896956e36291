"""`from_logits` and `from_probabilities`: scores from a conditional model's whole output."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from calibrant._analysis.metrics import CLASSIFIER_METRICS, find_needs, resolve_metrics
from calibrant._base.arrays import Array, Column, Logits, as_array, as_labels
from calibrant._base.errors import CalibrantError, quote
from calibrant._core import fields
from calibrant._core.fields import SliceFields, SliceRequest
from calibrant._core.losses import LossLike, resolve_losses
from calibrant._core.scores import Scores
from calibrant._logits.rows import as_logits
from calibrant._logits.scoring import (
    attach_class_names,
    get_column_names,
    probabilities_to_logits,
    refuse_probabilities,
    score_logits,
)
from calibrant._logits.soft_labels import are_soft_labels


def from_logits(
    logits: Column,
    targets: Column,
    *,
    documents: Column | None = None,
    sample_weight: Column | None = None,
    classes: Column | None = None,
    ignore_index: int | None = -100,
    spectrum: bool = True,
    losses: LossLike | Iterable[LossLike] = (),
    metrics: str | Iterable[str] = (),
    reference: Column | None = None,
    slices: Mapping[str, Column] | None = None,
    by_class: bool = False,
) -> Scores:
    """Score `targets` under the softmax of `logits`, and count the whole vocabulary into a spectrum.

    The number of threads follows `torch.set_num_threads` for tensors and `NUMBA_NUM_THREADS` for arrays.

    Args:
        logits: A NumPy array or a torch tensor of shape `(..., outcomes)`. It is not copied.
        targets: The index of the true outcome at each position, shaped like `logits` without its last axis. For a
            causal language model pass `logits[:, :-1]` and `tokens[:, 1:]`. Soft labels are shaped like `logits`.
        documents: A label for each position, or one for each sequence. Positions with the same label may be correlated.
            By default each sequence of logits with three axes is a document.
        sample_weight: How much each position or sequence matters to the means. Weights do not count as more data.
        classes: The label of each outcome. The targets are then labels too.
        ignore_index: The target that marks a position to leave out, such as padding.
        spectrum: Whether to count the spectrum, which the audit and the calibrated losses need.
        losses: Any non-local loss that you will evaluate. Those take another pass over the logits.
        metrics: Any metric that you will evaluate, such as "accuracy" or "top:5". `evaluate` shows them by default.
        reference: Another model's logits for the same positions. The scores then hold the exact KL from it.
        slices: For each field, its values, shaped as `documents` may be. Each slice gets a spectrum, for
            `evaluate(by=...)`.
        by_class: Whether to sum each class's probabilities, for `evaluate(by="class")`.

    >>> from_logits(np.zeros((2, 4)), [0, 3]).logprob.round(4).tolist()
    [-1.3863, -1.3863]
    """
    slice_values = fields.slices_as_arrays(slices)
    asked = resolve_metrics(metrics)
    columns = get_column_names(logits)
    logits = as_logits(logits, "logits")
    targets, names, outcomes = _match_classes(targets, classes, columns, logits)
    scores = score_logits(
        logits,
        targets,
        documents=documents,
        weights=sample_weight,
        needs=find_needs(resolve_losses(losses), asked),
        spectrum=spectrum,
        ignore_index=ignore_index,
        reference=reference,
        slice_fields=SliceFields(slice_values, SliceRequest(tuple(slice_values), by_class)),
    ).with_origin(metrics=tuple(metric.name for metric in asked))
    refuse_probabilities(logits, scores.logprob)
    if names is not None:
        scores = attach_class_names(scores, names, outcomes).with_origin(task="classifier")
    if reference is not None:
        refuse_probabilities(as_logits(reference, "reference"), name="the reference's logits")
    return scores


def from_probabilities(
    probabilities: Column,
    targets: Column,
    *,
    classes: Column | None = None,
    documents: Column | None = None,
    sample_weight: Column | None = None,
    losses: LossLike | Iterable[LossLike] = (),
    metrics: str | Iterable[str] = CLASSIFIER_METRICS,
    slices: Mapping[str, Column] | None = None,
) -> Scores:
    """Score `targets` under rows of probabilities, such as scikit-learn's `predict_proba` returns.

    Each class's probabilities are always summed, for `evaluate(by="class")`.

    Args:
        probabilities: A row for each observation, and a column for each class. Rows whose sum misses 1 only because
            they were rounded, to 2 decimals or more or to bfloat16, are renormalised, with a warning in the result.
        targets: The true class of each row: its label if `classes` is given, and otherwise the number of its column.
            Soft labels are shaped like `probabilities`.
        classes: The label of each column, such as the estimator's `classes_`. A data frame's columns that are named by
            these labels may be in any order.
        documents: A label for each row. Rows with the same label may be correlated.
        sample_weight: How much each row matters to the means. Weights do not count as more data.
        losses: Any non-local loss that you will evaluate.
        metrics: The metrics that `evaluate` shows by default. With any of them, it can be asked for the others.
        slices: For each field, a value for each row. Each slice gets a spectrum, for `evaluate(by=...)`.

    >>> from_probabilities([[0.2, 0.8]], ["cat"], classes=["dog", "cat"]).logprob.round(4).tolist()
    [-0.2231]
    """
    slice_values = fields.slices_as_arrays(slices)
    asked = resolve_metrics(metrics)
    logits, origin = probabilities_to_logits(probabilities)
    targets, names, outcomes = _match_classes(targets, classes, get_column_names(probabilities), logits)
    scores = score_logits(
        logits,
        targets,
        documents,
        weights=sample_weight,
        needs=find_needs(resolve_losses(losses), asked),
        slice_fields=SliceFields(slice_values, SliceRequest(tuple(slice_values), classes=True)),
    ).merge_origin(replace(origin, task="classifier", metrics=tuple(metric.name for metric in asked)))
    return scores if names is None else attach_class_names(scores, names, outcomes)


def _match_classes(
    targets: Column, classes: Column | None, columns: tuple[str, ...] | None, logits: Logits
) -> tuple[Column, Array | None, Array | None]:
    """Return the targets by the logits' columns, the name of each class, and the label of each row if it has one.

    `columns` are the names that a data frame gave to the logits.
    """
    target_columns = get_column_names(targets)
    targets = list(targets) if isinstance(targets, Iterator) else targets
    names = None
    if classes is not None:
        labels = as_labels(classes, "classes").tolist()
        by_name = {str(label): label for label in labels}
        labels = [by_name[name] for name in columns] if columns and set(columns) == set(by_name) else labels
        column_of_class = _number_classes(labels, logits.shape[-1] if logits.ndim else 0)
        names = np.fromiter(map(str, column_of_class), object)
    if are_soft_labels(targets, logits):
        order = columns if names is None else names.tolist()
        if order and target_columns and set(order) == set(target_columns):
            targets = as_array(targets)[:, [target_columns.index(name) for name in order]]
        return targets, names, None
    if classes is None:
        return targets, None, None
    outcomes = as_labels(targets if logits.ndim < 3 else as_array(targets).reshape(-1), "targets")
    encoded = np.array(_encode_labels(outcomes, column_of_class))
    return (encoded if logits.ndim < 3 else encoded.reshape(as_array(targets).shape)), names, outcomes


def _number_classes(classes: Column, n_columns: int) -> dict[object, int]:
    """Return the column of each class's label."""
    column_of_class = {label: index for index, label in enumerate(as_labels(classes, "classes").tolist())}
    if len(column_of_class) != n_columns:
        raise CalibrantError(
            f"classes has {len(column_of_class)} distinct labels for {n_columns} columns; give one each"
        )
    return column_of_class


def _encode_labels(labels: Array, column_of_class: Mapping[object, int]) -> list[int]:
    """Return the column of each label, and refuse a label that has none."""
    columns = [column_of_class.get(label, -1) for label in labels.tolist()]
    if -1 in columns:
        row = columns.index(-1)
        raise CalibrantError(
            f"targets[{row}] is {quote(labels[row])}, which is not among classes, so its probability is 0; "
            "add a column for it, with zeros or with the share that you allow for unseen classes"
        )
    return columns
