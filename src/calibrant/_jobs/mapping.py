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
from calibrant._base.arrays import Array, keys_of
from calibrant._base.errors import CalibrantError
from calibrant._calibration.logit_map import LogitMap
from calibrant._checks.result import build_result
from calibrant._core.class_groups import by_number
from calibrant._core.fields import SliceFields
from calibrant._core.results import ModelResult
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.streams import opened
from calibrant._files.scores import arrays, class_columns, classes, tables
from calibrant._jobs.sources import Source
from calibrant._logits.scoring import score_logits, with_names

_NO_OUTPUT = (
    "without --data, the source must be an .npz or .npy file of logits with targets, or a table of a classifier's "
    "predictions with the true labels"
)
_LEAST_DOCUMENTS, _LEAST_ROWS = 30, 300


class _Part(NamedTuple):
    logits: Array
    targets: Array
    documents: Array | None


class _Output(NamedTuple):
    parts: Iterator[_Part]
    origin: Origin
    classes: list[str] | None = None  # of a table

    def by_number(self, groups: Mapping[str, str] | None) -> Mapping[str, str] | Mapping[int, str] | None:
        return groups if groups is None or self.classes is None else by_number(np.array(self.classes, object), groups)


@contextmanager
def _output(source: Source) -> Iterator[_Output]:
    if source.has_backend:
        raise CalibrantError(_NO_OUTPUT)
    with opened(source.where, source.read_options) as file:
        if arrays.recognises(file):
            if (whole := arrays.whole_output(file, arrays.read_arrays(file))) is None:
                raise CalibrantError(_NO_OUTPUT)
            slices = arrays.chunks(whole.output, small=True)
            parts = (_Part(whole.logits(part), whole.targets[part], None) for part in slices)
            yield _Output(parts, Origin(whole.notes, source=whole.source))
            return
        table = class_columns.as_rows(tables.table_in(file))
        if (predictions := class_columns.find(table)) is None:
            raise CalibrantError(_NO_OUTPUT)
        names, frames = classes.rows_of(table, predictions)
        first = next(frames)
        column = first.origin.source and first.origin.source.columns.get("documents")
        rows = chain([first], frames)
        parts = (_Part(own.logits, own.targets, own.frame.labels(column) if column else None) for own in rows)
        yield _Output(parts, first.origin, names)


def map_of_file(
    source: Source, fit: Callable[..., LogitMap], groups: Mapping[str, str] | None
) -> tuple[LogitMap, Origin]:
    """`fit` is `LogitMap.fit` with its other options. The origin says how the file was read."""
    with _output(source) as output:
        made = fit((part[:2] for part in output.parts), class_groups=output.by_number(groups))
    return replace(made, classes=tuple(output.classes) if made.biases and output.classes else None), output.origin


def _third(parts: Iterator[_Part], *, held_out: bool) -> Iterator[_Part]:
    """A third of the documents, or the other two."""
    done = 0
    for logits, targets, documents in parts:
        labels = np.arange(done, done + len(logits)) if documents is None else documents
        done += len(logits)
        if (chosen := (keys_of(labels) % np.uint64(3) == 0) == held_out).any():
            yield _Part(logits[chosen], targets[chosen], labels[chosen])


def audits_of_table(
    source: Source, fit: Callable[..., LogitMap], groups: Mapping[str, str] | None
) -> tuple[ModelResult, ModelResult] | None:
    """A table's result as it stands, and that of a third of it under a map fitted to the rest, if it has enough rows.

    A map would pass on its own rows whether or not it holds on others.
    """
    with _output(source) as output:
        if output.classes is None:
            return None
        before = _audited(output, output.parts, None, groups)
    if before.documents < _LEAST_DOCUMENTS or before.observations < _LEAST_ROWS:
        return None
    with _output(source) as output, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the fit to all the rows has given them
        rest = (part[:2] for part in _third(output.parts, held_out=False))
        trial = fit(rest, class_groups=output.by_number(groups))
    with _output(source) as output:
        return before, _audited(output, _third(output.parts, held_out=True), trial, groups)


def _audited(
    output: _Output, parts: Iterator[_Part], mapping: LogitMap | None, groups: Mapping[str, str] | None
) -> ModelResult:
    criteria = Criteria.of("log", by="class", class_groups=groups)
    labels = np.array(output.classes, object)

    def scored(part: _Part) -> Scores:
        logits = part.logits if mapping is None else mapping(part.logits)
        batch = score_logits(logits, part.targets, part.documents, slice_fields=SliceFields({}, criteria.slice_request))
        return with_names(batch, labels, labels[part.targets])

    return build_result(summarise_all({"it": map(scored, parts)}, criteria), criteria).models["it"]
