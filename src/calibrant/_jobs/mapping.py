"""`calibrant calibrate` without data: a map from a file of logits, or from a table of a classifier's predictions."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.stream import summarise_all
from calibrant._base.arrays import Array, hash_labels
from calibrant._base.errors import CalibrantError
from calibrant._calibration.logit_map import LogitMap
from calibrant._checks.result import build_result
from calibrant._core.class_groups import groups_by_class_index
from calibrant._core.fields import SliceFields
from calibrant._core.results import ModelResult
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.streams import open_input
from calibrant._files.scores import arrays, class_columns, classes, tables
from calibrant._jobs.sources import Source
from calibrant._logits.scoring import attach_class_names, score_logits

_NOT_LOGITS = (
    "without --data, the source must be an .npz or .npy file of logits with targets, or a table of a classifier's "
    "predictions with the true labels"
)
_LEAST_DOCUMENTS, _LEAST_ROWS = 30, 300


class _LabelledLogits(NamedTuple):
    """One batch of a file's rows."""

    logits: Array
    targets: Array
    documents: Array | None


class _LogitsFile(NamedTuple):
    """A file of logits or of a classifier's predictions, open for one pass."""

    parts: Iterator[_LabelledLogits]
    origin: Origin
    classes: list[str] | None = None  # a table's class names; None for a file of arrays

    def groups_by_column(self, groups: Mapping[str, str] | None) -> Mapping[str, str] | Mapping[int, str] | None:
        """Return the groups with each class given by its column number, as `LogitMap.fit` takes them."""
        return (
            groups
            if groups is None or self.classes is None
            else groups_by_class_index(np.array(self.classes, object), groups)
        )


@contextmanager
def _open_logits(source: Source) -> Iterator[_LogitsFile]:
    """Open a source that holds every class's logit or probability, and refuse any other."""
    if source.has_backend:
        raise CalibrantError(_NOT_LOGITS)
    with open_input(source.where, source.read_options) as file:
        if arrays.recognises(file):
            if (whole := arrays.find_model_output(file, arrays.read_arrays(file))) is None:
                raise CalibrantError(_NOT_LOGITS)
            slices = arrays.slice_into_chunks(whole.output, small=True)
            parts = (_LabelledLogits(whole.logits(part), whole.targets[part], None) for part in slices)
            yield _LogitsFile(parts, Origin(whole.notes, source=whole.source))
            return
        table = class_columns.expand_single_row(tables.open_score_table(file))
        if (predictions := class_columns.find_predictions(table)) is None:
            raise CalibrantError(_NOT_LOGITS)
        names, frames = classes.read_predictions(table, predictions)
        first = next(frames)
        column = first.origin.source and first.origin.source.columns.get("documents")
        rows = chain([first], frames)
        parts = (
            _LabelledLogits(batch.logits, batch.targets, batch.frame.labels(column) if column else None)
            for batch in rows
        )
        yield _LogitsFile(parts, first.origin, names)


def fit_map_to_file(
    source: Source, fit: Callable[..., LogitMap], groups: Mapping[str, str] | None
) -> tuple[LogitMap, Origin]:
    """Return the map that is fitted to a file, and how the file was read. `fit` is `LogitMap.fit` with its options."""
    with _open_logits(source) as file:
        mapping = fit(((part.logits, part.targets) for part in file.parts), class_groups=file.groups_by_column(groups))
    return replace(mapping, classes=tuple(file.classes) if mapping.biases and file.classes else None), file.origin


def _split_off_third(parts: Iterator[_LabelledLogits], *, held_out: bool) -> Iterator[_LabelledLogits]:
    """Yield the rows of the third of the documents that is held out, or else those of the other two."""
    done = 0
    for logits, targets, documents in parts:
        labels = np.arange(done, done + len(logits)) if documents is None else documents
        done += len(logits)
        if (chosen := (hash_labels(labels) % np.uint64(3) == 0) == held_out).any():
            yield _LabelledLogits(logits[chosen], targets[chosen], labels[chosen])


def audit_before_and_after(
    source: Source, fit: Callable[..., LogitMap], groups: Mapping[str, str] | None
) -> tuple[ModelResult, ModelResult] | None:
    """Return a table's result as it stands, and that of a third of it under a map that is fitted to the rest.

    The third is held out, as a map would pass on its own rows whether or not it holds on others. Return None for a file
    of arrays, or for too few rows or documents.
    """
    with _open_logits(source) as file:
        if file.classes is None:
            return None
        before = _audit(file, file.parts, None, groups)
    if before.documents < _LEAST_DOCUMENTS or before.observations < _LEAST_ROWS:
        return None
    with _open_logits(source) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The fit to all the rows has already warned.
        rest = ((part.logits, part.targets) for part in _split_off_third(file.parts, held_out=False))
        trial = fit(rest, class_groups=file.groups_by_column(groups))
    with _open_logits(source) as file:
        return before, _audit(file, _split_off_third(file.parts, held_out=True), trial, groups)


def _audit(
    file: _LogitsFile, parts: Iterator[_LabelledLogits], mapping: LogitMap | None, groups: Mapping[str, str] | None
) -> ModelResult:
    """Return the result of some rows with the audit by class, after applying any map."""
    criteria = Criteria.of("log", by="class", class_groups=groups)
    labels = np.array(file.classes, object)

    def score_part(part: _LabelledLogits) -> Scores:
        logits = part.logits if mapping is None else mapping(part.logits)
        batch = score_logits(logits, part.targets, part.documents, slice_fields=SliceFields({}, criteria.slice_request))
        return attach_class_names(batch, labels, labels[part.targets])

    return build_result(summarise_all({"it": map(score_part, parts)}, criteria), criteria).models["it"]
