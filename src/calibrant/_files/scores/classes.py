"""A classifier's predictions as a table: the true label, beside every class's probability or the positive one's."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, factorise
from calibrant._base.errors import CalibrantError, quote
from calibrant._calibration.logit_map import floor_notes, in_order_of
from calibrant._core.class_groups import are_numbers
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.models.saved import read_map
from calibrant._files.scores.class_columns import NO, YES, Predictions, canonical, labels_in
from calibrant._files.scores.reader import ReadRequest
from calibrant._files.tabular.fields import Fields, holders
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.numbers import Numbers
from calibrant._logits.scoring import logs_of, score_logits, with_names

_RENAME = "If that is wrong, write the classes' names as labels."
_UNITS = {
    "prob": "each class's probability",
    "logits": "each class's logit",
    "positive": "the positive class's probability",
}


def _numbering(frame: Frame, found: Predictions, classes: list[str]) -> tuple[dict[str, int], str | None]:
    """Each way to write a class, with a note if the labels are taken for positions."""
    for no, yes in ((0, 1), (1, 0)) if len(classes) == 2 else ():
        if canonical(classes[no]) in NO and canonical(classes[yes]) in YES:
            return dict.fromkeys(NO, no) | dict.fromkeys(YES, yes), None
    labels = set(map(canonical, factorise(frame.labels(found.truth))[0]))
    by_name = {canonical(name): at for at, name in enumerate(classes)}
    if len(found.columns) > 1:
        by_name = {canonical(name): at for at, name in enumerate(found.columns)} | by_name
    by_name |= {re.sub(r"[_.]", " ", name): at for name, at in by_name.items() if name.islower()}
    if len(classes) == 2 and labels <= {"true", "false"} and not labels <= by_name.keys():
        return {
            "false": 0,
            "true": 1,
        }, f"False was read as {quote(classes[0])} and true as {quote(classes[1])}. {_RENAME}"
    if labels <= by_name.keys() or not all(re.fullmatch(r"-?\d+", label) for label in labels):
        return by_name, None
    first = int("0" not in labels and str(len(classes)) in labels)
    by_place = {str(at + first): at for at in range(len(classes))}
    if not labels <= by_place.keys():
        return by_name, None
    return (
        by_place,
        f"The true labels were read as the classes' positions, with {first} for {quote(classes[0])}. {_RENAME}",
    )


def _targets(frame: Frame, found: Predictions, classes: list[str], numbering: dict[str, int]) -> Array:
    labels, codes = factorise(frame.labels(found.truth))
    exact = {name: at for at, name in enumerate(classes) if not name.isdigit()}  # names may differ only in case
    targets = np.array([exact.get(label, numbering.get(canonical(label), -1)) for label in labels])[codes]
    why = f"is none of the classes {names.listing(classes)}; add a column for it, or see --text-column"
    if found.kind == "positive":
        why = "is not 0 or 1; write the positive class as 1 and the other as 0, or give a column for each class"
    frame.refuse(found.truth, targets < 0, why)
    return np.asarray(targets)


class Rows(NamedTuple):
    """One frame of predictions."""

    frame: Frame
    logits: Array
    targets: Array
    origin: Origin


def rows_of(table: TableFile, found: Predictions, sliced: Collection[str] = ()) -> tuple[list[str], Iterator[Rows]]:
    """The classes' names, and the predictions as logits. `sliced` are columns that will be read as fields."""
    read_options, head = table.file.read_options, table.head
    rest = [name for name in head.columns if name not in (found.truth, *found.columns)]
    weights = (
        None if read_options.weight_column == "none" else names.first(rest, names.WEIGHTS, read_options.weight_column)
    )
    if weights:
        raise CalibrantError(
            f"a classifier's rows cannot be weighted by {quote(weights)}; repeat them, or pass --weight-column none"
        )
    documents = names.first(rest, names.DOCUMENT, read_options.document_column) or names.first(rest, names.ID)
    reader = Numbers(read_options.decimal, table.decimal)
    classes = found.classes(
        found.rows(head.first_rows(1), Numbers(read_options.decimal, table.decimal)).shape[1],
        labels_in(head, found.truth),
    )
    numbering, note = _numbering(head, found, classes)
    notes = [note] if note else []
    if found.kind != "positive" and len(found.columns) == 1 and names.plain(found.columns[0]) in names.SCORES:
        notes.append(
            f"Each list in {quote(found.columns[0])} was read as one row of classes, as it adds up to 1. "
            "If it holds the scores of a document's tokens, pass --format table."
        )
    if unused := [name for name in rest if name not in (documents, *sliced) and not name.startswith("(")]:
        notes.append(f"Columns not used: {names.listing(unused)}. The true label is {quote(found.truth)}.")
    span = found.columns[0] if len(found.columns) == 1 else f"{found.columns[0]} to {found.columns[-1]}"
    roles = {"scores": span, "outcomes": found.truth} | ({"documents": documents} if documents else {})
    origin = Origin(tuple(notes), source=Provenance(table.format, roles, _UNITS[found.kind]))

    def each(frame: Frame) -> Rows:
        rows, targets = found.rows(frame, reader), _targets(frame, found, classes, numbering)
        if rows.shape[1] != len(classes):
            raise frame.refusal(found.columns[0], 0, "does not have one number for each class")
        with _counting_from(frame):
            logits, noted = (rows, Origin()) if found.kind == "logits" else logs_of(rows)
        return Rows(frame, logits, targets, noted.merge(origin))

    return classes, map(each, chain([head], table.rest))


@contextmanager
def _counting_from(frame: Frame) -> Iterator[None]:
    try:
        yield
    except CalibrantError as error:
        raise CalibrantError(f"counting its row {frame.start + 1} as row 0, {error}") from None


def read(table: TableFile, found: Predictions, request: ReadRequest) -> Iterator[Scores]:
    """Batches with a spectrum and the classes' masses. A row's id is its document, so that models pair in any order."""
    fields = Fields(table, request.slice_request, found.truth, found.columns)
    classes, frames = rows_of(table, found, holders(table.head, request.slice_request))
    mapping, notes = (
        in_order_of(read_map(table.file.read_options.map), classes) if table.file.read_options.map else (None, ())
    )
    labels, request = (
        np.array(classes, object),
        request._replace(slice_request=request.slice_request._replace(classes=True)),
    )
    for frame, logits, targets, origin in frames:
        assert origin.source is not None
        column, slices = origin.source.columns.get("documents"), fields.required(frame)
        documents = frame.labels(column) if column else None
        with _counting_from(frame):
            batch = score_logits(
                mapping(logits) if mapping else logits,
                targets,
                documents,
                request.powers,
                slice_fields=request.slice_fields(slices, targets.shape),
            )
        if not are_numbers(classes):
            batch = with_names(batch, labels, labels[targets])
        yield batch.merge_origin(origin.merge(Origin((*notes, *floor_notes(mapping)) if mapping else ())))
