"""Scoring a table of a classifier's predictions: the true label, beside its output for every class or for one."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from calibrant._base.arrays import Array, factorise
from calibrant._base.errors import CalibrantError, quote
from calibrant._calibration.logit_map import align_to_classes, floor_notes
from calibrant._core.class_groups import has_only_index_names
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.models.saved import read_map
from calibrant._files.scores.reader import ReadRequest
from calibrant._files.tabular.chooser.sample import normalise_label
from calibrant._files.tabular.fields import FieldReader, find_slice_columns
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.numbers import NumberParser, is_list
from calibrant._files.tabular.roles import Roles
from calibrant._files.tabular.rows import RowReader
from calibrant._logits.scoring import attach_class_names, probabilities_to_logits, score_logits

_UNITS = {
    "prob": "each class's probability",
    "logits": "each class's logit",
    "positive": "the positive class's probability",
    "confidence": "the predicted class's probability",
}


class PredictionBatch(NamedTuple):
    """One frame of a table, with its predictions as logits and its true labels as the classes' indices."""

    frame: Frame
    logits: Array
    targets: Array
    documents: Array | None
    origin: Origin


def read(table: TableFile, roles: Roles, request: ReadRequest) -> Iterator[Scores]:
    """Yield batches of scores, with a spectrum and each class's total probability."""
    fields = FieldReader(table, request.slice_request, roles.outcomes, roles.values)
    field_columns = find_slice_columns(table.head, request.slice_request)
    class_names = np.array(roles.classes, object)
    request = request._replace(slice_request=request.slice_request._replace(classes=True))

    logit_map = None
    map_notes: tuple[str, ...] = ()
    if map_path := table.file.read_options.map:
        logit_map, order_notes = align_to_classes(read_map(map_path), roles.classes)
        map_notes = (*order_notes, *floor_notes(logit_map))

    for frame, logits, targets, documents, origin in read_predictions(table, roles, request.file_number, field_columns):
        frame_fields = fields.read_required(frame)
        with _explain_row_numbers(frame):
            scores = score_logits(
                logit_map.apply(logits) if logit_map else logits,
                targets,
                documents=documents,
                powers=request.powers,
                slice_fields=request.slice_fields(frame_fields, targets.shape),
            )
        if not has_only_index_names(roles.classes):
            scores = attach_class_names(scores, class_names, class_names[targets])
        yield scores.merge_origin(origin.merge(Origin(map_notes)))


def read_predictions(
    table: TableFile, roles: Roles, file_number: int = 0, field_columns: Collection[str] = ()
) -> Iterator[PredictionBatch]:
    """Yield the predictions frame by frame. `field_columns` are not reported as unused."""
    rows = RowReader(table, roles, file_number, field_columns)
    notes = rows.note_unused_columns()
    unit = _UNITS[roles.kind or ""]
    if roles.kind == "positive" and roles.classes[1] != "1":
        unit = f"the probability of {quote(roles.classes[1])}"
    elif roles.first_label is not None:
        unit += f", with the label {roles.first_label} for {quote(roles.classes[0])}"
    scores = " to ".join(dict.fromkeys((roles.values[0], roles.values[-1])))
    parser = NumberParser(table.file.read_options.decimal, table.decimal)
    for frame in rows.frames():
        output = _read_output(frame, roles, parser)
        targets = _read_classes(frame, roles.outcomes or "", roles)
        with _explain_row_numbers(frame):
            logits, rounding = (output, Origin()) if roles.kind == "logits" else probabilities_to_logits(output)
        origin = Origin(notes, source=rows.take_provenance(unit, scores=scores), options_used=roles.options_used)
        yield PredictionBatch(frame, logits, targets, rows.read_documents(frame), rounding.merge(origin))


def _read_output(frame: Frame, roles: Roles, parser: NumberParser) -> Array:
    """Return the frame's probabilities or logits, shaped (rows, classes)."""
    if len(roles.values) > 1:
        return np.column_stack([frame.numbers(name, parser) for name in roles.values])
    (name,) = roles.values
    if is_list(frame.columns[name]):
        lengths = pc.list_value_length(frame.columns[name]).fill_null(0).to_numpy()
        frame.refuse(name, lengths != len(roles.classes), "does not have one number for each class")
        flat = Frame(
            {name: frame.columns[name].flatten()}, frame.start, places=np.repeat(np.arange(len(frame)), lengths)
        )
        return flat.numbers(name, parser).reshape(len(frame), -1)
    values = frame.numbers(name, parser)
    if roles.kind == "logits":
        return np.column_stack((np.zeros(len(frame)), values))
    frame.refuse(name, ~((values >= 0) & (values <= 1)), "is not a probability; for a logit pass --values logits")
    both = np.column_stack((1 - values, values))
    if roles.predicted is None:
        return both
    frame.refuse(name, values < 0.5, "is under 1/2, so there are more than two classes; save each one's probability")
    return np.where(_read_classes(frame, roles.predicted, roles)[:, None], both, both[:, ::-1])


def _read_classes(frame: Frame, name: str, roles: Roles) -> Array:
    """Return the index of the class that each row's label names. A label that is none of the classes is refused."""
    labels, codes = factorise(frame.labels(name))
    # An exact match comes first, as the names of two classes may differ only in case.
    exact = {label: index for index, label in enumerate(roles.classes) if not label.isdigit()}
    indices = np.array([exact.get(label, roles.class_index.get(normalise_label(label), -1)) for label in labels])[codes]
    if len(roles.values) == 1 and roles.classes == ("0", "1"):
        why = "is not 0 or 1; write the positive class as 1 and the other as 0, and remove any draws"
    else:
        why = f"is none of the classes {names.listing(roles.classes)}; add a column for it, or see --text-column"
    frame.refuse(name, indices < 0, why)
    return np.asarray(indices)


@contextmanager
def _explain_row_numbers(frame: Frame) -> Iterator[None]:
    """Add to any error that its row numbers count from the start of the frame."""
    try:
        yield
    except CalibrantError as error:
        raise CalibrantError(f"counting its row {frame.start + 1} as row 0, {error}") from None
