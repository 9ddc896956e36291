"""Reading a table of a classifier's predictions: the true label, beside its output for every class or for one."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from calibrant._analysis.metrics import CLASSIFIER_METRICS
from calibrant._base.arrays import Array, factorise
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.scores.reader import ReadRequest
from calibrant._files.tabular.chooser.sample import normalise_label
from calibrant._files.tabular.fields import FieldReader, find_slice_columns
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.numbers import NumberParser, is_list
from calibrant._files.tabular.roles import Roles
from calibrant._files.tabular.rows import RowReader
from calibrant._logits.predictions import Predictions
from calibrant._logits.scoring import probabilities_to_logits
from calibrant._logits.soft_labels import MAX_SUM_ERROR

CLASSIFIER = Origin(task="classifier", metrics=CLASSIFIER_METRICS)
_UNITS = {
    "prob": "each class's probability",
    "logits": "each class's logit",
    "positive": "the positive class's probability",
    "confidence": "the predicted class's probability",
}


def read(table: TableFile, roles: Roles, request: ReadRequest) -> Iterator[Predictions]:
    """Yield the predictions frame by frame."""
    fields = FieldReader(table, request.slice_request, roles.outcomes, roles.values)
    field_columns = find_slice_columns(table.head, request.slice_request)
    rows = RowReader(table, roles, request.file_number, field_columns, request.needs.columns)
    request = request._replace(slice_request=request.slice_request._replace(classes=True))
    notes = rows.note_unused_columns()
    unit = describe_output(roles)
    scores = " to ".join(dict.fromkeys((roles.values[0], roles.values[-1])))
    parser = NumberParser(table.file.read_options.decimal, table.decimal)
    for frame in rows.frames():
        logits, rounding = read_logits(frame, roles, parser)
        origin = Origin(notes, source=rows.take_provenance(unit, scores=scores), options_used=roles.options_used)
        yield Predictions(
            logits=logits,
            targets=_read_soft_labels(frame, roles, parser)
            if roles.soft_labels
            else _read_classes(frame, roles.outcomes or "", roles),
            documents=rows.read_documents(frame),
            weights=rows.read_sample_weights(frame),
            classes=roles.classes,
            statistics=rows.read_statistics(frame),
            slice_fields=request.slice_fields(fields.read_required(frame), (len(frame),)),
            origin=rounding.merge(origin).merge(CLASSIFIER),
            where=describe_start(frame),
        )


def describe_output(roles: Roles) -> str:
    """Return in words what the columns of predictions hold."""
    if roles.kind == "positive" and roles.classes[1] != "1":
        return f"the probability of {quote(roles.classes[1])}"
    unit = _UNITS[roles.kind or ""]
    return (
        unit
        if roles.first_label is None
        else f"{unit}, with the label {roles.first_label} for {quote(roles.classes[0])}"
    )


def describe_start(frame: Frame) -> str:
    """Return the start of a message whose row numbers count from the start of the frame."""
    return f"counting its row {frame.start + 1} as row 0, "


def read_logits(frame: Frame, roles: Roles, parser: NumberParser) -> tuple[Array, Origin]:
    """Return the frame's predictions as logits, with a note if they are probabilities that were rounded."""
    output = _read_output(frame, roles, parser)
    try:
        return (output, Origin()) if roles.kind == "logits" else probabilities_to_logits(output)
    except CalibrantError as error:
        raise CalibrantError(f"{describe_start(frame)}{error}") from None


def _read_soft_labels(frame: Frame, roles: Roles, parser: NumberParser) -> Array:
    """Return each class's share of each row's label."""
    shares = _read_output(frame, Roles(values=roles.soft_labels, classes=roles.classes), parser)
    if (
        len(roles.soft_labels) == 1
        and not is_list(frame.columns[roles.soft_labels[0]])
        and roles.class_index.get("1") == 0
    ):
        shares = shares[:, ::-1]
    is_valid = (np.abs(shares.sum(axis=1) - 1) <= MAX_SUM_ERROR) & (shares.min(axis=1) >= 0)
    frame.refuse(
        roles.soft_labels[0], ~is_valid, "starts a soft label that is no distribution; divide votes by their total"
    )
    return shares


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
