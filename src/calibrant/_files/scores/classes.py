"""Scoring a table of a classifier's predictions: the true label, beside every class's output or the positive one's."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, factorise
from calibrant._base.errors import CalibrantError, quote
from calibrant._calibration.logit_map import align_to_classes, floor_notes
from calibrant._core.class_groups import has_only_index_names
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.models.saved import read_map
from calibrant._files.scores.class_columns import (
    NEGATIVE_LABELS,
    POSITIVE_LABELS,
    PredictionColumns,
    normalise_label,
    probe_labels,
)
from calibrant._files.scores.reader import ReadRequest
from calibrant._files.tabular.fields import FieldReader, find_slice_columns
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.numbers import NumberParser
from calibrant._logits.scoring import attach_class_names, probabilities_to_logits, score_logits

_RENAME_ADVICE = "If that is wrong, write the classes' names as labels."
_UNITS = {
    "prob": "each class's probability",
    "logits": "each class's logit",
    "positive": "the positive class's probability",
}


class PredictionBatch(NamedTuple):
    """One frame of a table, with its predictions as logits and its true labels as the classes' indices."""

    frame: Frame
    logits: Array
    targets: Array
    origin: Origin


def read(table: TableFile, predictions: PredictionColumns, request: ReadRequest) -> Iterator[Scores]:
    """Yield batches of scores, with a spectrum and each class's total probability."""
    fields = FieldReader(table, request.slice_request, predictions.label_column, predictions.columns)
    classes, batches = read_predictions(table, predictions, find_slice_columns(table.head, request.slice_request))
    class_names = np.array(classes, object)
    request = request._replace(slice_request=request.slice_request._replace(classes=True))

    logit_map = None
    map_notes: tuple[str, ...] = ()
    if map_path := table.file.read_options.map:
        logit_map, order_notes = align_to_classes(read_map(map_path), classes)
        map_notes = (*order_notes, *floor_notes(logit_map))

    for frame, logits, targets, origin in batches:
        assert origin.source is not None
        frame_fields = fields.read_required(frame)
        document_column = origin.source.columns.get("documents")
        documents = frame.labels(document_column) if document_column else None
        with _explain_row_numbers(frame):
            scores = score_logits(
                logit_map(logits) if logit_map else logits,
                targets,
                documents=documents,
                powers=request.powers,
                slice_fields=request.slice_fields(frame_fields, targets.shape),
            )
        if not has_only_index_names(classes):
            scores = attach_class_names(scores, class_names, class_names[targets])
        yield scores.merge_origin(origin.merge(Origin(map_notes)))


def read_predictions(
    table: TableFile, predictions: PredictionColumns, field_columns: Collection[str] = ()
) -> tuple[list[str], Iterator[PredictionBatch]]:
    """Return the classes' names, and the predictions frame by frame. `field_columns` are not reported as unused."""
    decimal = table.file.read_options.decimal
    origin = _describe_reading(table, predictions, field_columns)
    first_row = predictions.read(table.head.first_rows(1), NumberParser(decimal, table.decimal))
    classes = predictions.class_names(first_row.shape[1], probe_labels(table.head, predictions.label_column))
    class_index, note = _index_labels(table.head, predictions, classes)
    if note:
        origin = replace(origin, notes=(note, *origin.notes))
    parser = NumberParser(decimal, table.decimal)

    def read_frame(frame: Frame) -> PredictionBatch:
        rows = predictions.read(frame, parser)
        targets = _read_targets(frame, predictions, classes, class_index)
        if rows.shape[1] != len(classes):
            raise frame.refusal(predictions.columns[0], 0, "does not have one number for each class")
        with _explain_row_numbers(frame):
            logits, rounding = (rows, Origin()) if predictions.kind == "logits" else probabilities_to_logits(rows)
        return PredictionBatch(frame, logits, targets, origin=rounding.merge(origin))

    return classes, map(read_frame, chain([table.head], table.rest))


def _describe_reading(table: TableFile, predictions: PredictionColumns, field_columns: Collection[str]) -> Origin:
    """Return which column has which role, with notes on what was assumed. A column of weights is refused.

    Without a column of documents, a row's id is its document, so that models pair up whatever the order of their rows.
    """
    options = table.file.read_options
    label_column, columns = predictions.label_column, predictions.columns
    others = [name for name in table.head.columns if name not in (label_column, *columns)]
    if options.weight_column != "none" and (weights := names.find_column(others, names.WEIGHTS, options.weight_column)):
        raise CalibrantError(
            f"a classifier's rows cannot be weighted by {quote(weights)}; repeat them, or pass --weight-column none"
        )
    document_column = names.find_column(others, names.DOCUMENT, options.document_column) or names.find_column(
        others, names.ID
    )

    notes = []
    if predictions.kind != "positive" and len(columns) == 1 and names.normalise(columns[0]) in names.SCORES:
        notes.append(
            f"Each list in {quote(columns[0])} was read as one row of classes, as it adds up to 1. "
            "If it holds the scores of a document's tokens, pass --format table."
        )
    used = (document_column, *field_columns)
    if unused := [name for name in others if name not in used and not name.startswith("(")]:
        notes.append(f"Columns not used: {names.listing(unused)}. The true label is {quote(label_column)}.")

    roles = {"scores": columns[0] if len(columns) == 1 else f"{columns[0]} to {columns[-1]}", "outcomes": label_column}
    if document_column:
        roles["documents"] = document_column
    return Origin(tuple(notes), source=Provenance(table.format, roles, _UNITS[predictions.kind]))


def _index_labels(head: Frame, predictions: PredictionColumns, classes: list[str]) -> tuple[dict[str, int], str | None]:
    """Return the class's index for each normalised label, with a note if labels were matched by position.

    Labels are matched as words for no and yes, or else by name, or else by position: as false and true, or as numbers.
    """
    if len(classes) == 2:
        for negative, positive in ((0, 1), (1, 0)):
            if (
                normalise_label(classes[negative]) in NEGATIVE_LABELS
                and normalise_label(classes[positive]) in POSITIVE_LABELS
            ):
                return dict.fromkeys(NEGATIVE_LABELS, negative) | dict.fromkeys(POSITIVE_LABELS, positive), None

    labels = set(map(normalise_label, factorise(head.labels(predictions.label_column))[0]))
    by_name = {normalise_label(name): index for index, name in enumerate(classes)}
    if len(predictions.columns) > 1:
        by_name = {normalise_label(name): index for index, name in enumerate(predictions.columns)} | by_name
    by_name |= {re.sub(r"[_.]", " ", name): index for name, index in by_name.items() if name.islower()}
    if labels <= by_name.keys():
        return by_name, None

    if len(classes) == 2 and labels <= {"true", "false"}:
        note = f"False was read as {quote(classes[0])} and true as {quote(classes[1])}. {_RENAME_ADVICE}"
        return {"false": 0, "true": 1}, note
    # The labels count from 1 if none is 0 and one is the number of classes.
    first = 1 if "0" not in labels and str(len(classes)) in labels else 0
    by_position = {str(index + first): index for index in range(len(classes))}
    if labels <= by_position.keys():
        note = f"The true labels were read as the classes' positions, with {first} for {quote(classes[0])}."
        return by_position, f"{note} {_RENAME_ADVICE}"
    return by_name, None


def _read_targets(
    frame: Frame, predictions: PredictionColumns, classes: list[str], class_index: dict[str, int]
) -> Array:
    """Return the index of each row's true class. A label that is none of the classes is refused."""
    labels, codes = factorise(frame.labels(predictions.label_column))
    # An exact match comes first, as the names of two classes may differ only in case.
    exact = {name: index for index, name in enumerate(classes) if not name.isdigit()}
    targets = np.array([exact.get(label, class_index.get(normalise_label(label), -1)) for label in labels])[codes]
    if predictions.kind == "positive":
        why = "is not 0 or 1; write the positive class as 1 and the other as 0, or give a column for each class"
    else:
        why = f"is none of the classes {names.listing(classes)}; add a column for it, or see --text-column"
    frame.refuse(predictions.label_column, targets < 0, why)
    return np.asarray(targets)


@contextmanager
def _explain_row_numbers(frame: Frame) -> Iterator[None]:
    """Add to any error that its row numbers count from the start of the frame."""
    try:
        yield
    except CalibrantError as error:
        raise CalibrantError(f"counting its row {frame.start + 1} as row 0, {error}") from None
