"""`calibrant calibrate` without data: a map from a file of logits, or from a table of a classifier's predictions."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.stream import summarise_all
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._calibration.logit_map import LogitMap, MapWithTrial, fit_map_with_trial
from calibrant._calibration.sample import PositionKeys
from calibrant._checks.result import build_result
from calibrant._core.class_groups import groups_by_class_index
from calibrant._core.fields import SliceFields
from calibrant._core.results import ModelResult
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.streams import open_input
from calibrant._files.scores import arrays, classes, tables
from calibrant._files.scores.reader import ReadRequest
from calibrant._files.tabular.arrays import read_arrays
from calibrant._jobs.sources import Source
from calibrant._logits.scoring import attach_class_names, score_logits

_NOT_LOGITS = (
    "without --data, the source must be an .npz or .npy file of logits with targets, or a table of a classifier's "
    "predictions with the true labels"
)
_LEAST_DOCUMENTS, _LEAST_ROWS = 10, 100  # that are held out, for an audit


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
        whole = arrays.find_model_output(file, read_arrays(file), ReadRequest()) if arrays.recognises(file) else None
        if whole is not None:
            source.read_options.refuse_unused(whole.roles.options_used - {"map"})
            slices = arrays.slice_into_chunks(whole.output, small=True)
            parts = (
                _LabelledLogits(
                    whole.logits(part), whole.targets[part], None if whole.documents is None else whole.documents[part]
                )
                for part in slices
            )
            yield _LogitsFile(parts, whole.origin)
            return
        table, roles = tables.open_with_roles(file)
        if not roles.classes:
            raise CalibrantError(_NOT_LOGITS)
        source.read_options.refuse_unused(roles.options_used - {"map"} | file.options_used)
        batches = classes.read_predictions(table, roles)
        if (first := next(batches, None)) is None:
            raise CalibrantError("its mask leaves out every row; check it, or pass --mask-column none")
        parts = (_LabelledLogits(batch.logits, batch.targets, batch.documents) for batch in chain([first], batches))
        yield _LogitsFile(parts, first.origin, list(roles.classes))


class FileRepair(NamedTuple):
    """The map that was fitted to a file, and how that file was read."""

    mapping: LogitMap
    origin: Origin
    audits: tuple[ModelResult, ModelResult] | None  # of the held-out rows, without and with the trial map


def fit_map_to_file(
    source: Source,
    *,
    temperature_only: bool,
    class_bias: bool,
    groups: Mapping[str, str] | None,
    floor: float | None,
    seed: int,
    with_audits: bool,
) -> FileRepair:
    """Fit a map to a file. The audits are only for a table, which can be read again and has enough rows."""
    with _open_logits(source) as file:
        fit = fit_map_with_trial(
            file.parts,
            PositionKeys(seed),
            temperature_only=temperature_only,
            class_bias=class_bias,
            class_groups=file.groups_by_column(groups),
            floor=floor,
        )
    mapping = replace(fit.final, classes=tuple(file.classes) if class_bias and file.classes else None)
    if not with_audits or file.classes is None or fit.last_held_out is None or not os.path.isfile(source.where):
        return FileRepair(mapping, file.origin, None)

    def audit(trial: LogitMap | None) -> ModelResult:
        with _open_logits(source) as again:
            return _audit(again, _keep_held_out(again.parts, fit, seed), trial, groups)

    before = audit(None)
    has_enough = before.documents >= _LEAST_DOCUMENTS and before.observations >= _LEAST_ROWS
    return FileRepair(mapping, file.origin, (before, audit(fit.trial)) if has_enough else None)


def _keep_held_out(parts: Iterator[_LabelledLogits], fit: MapWithTrial, seed: int) -> Iterator[_LabelledLogits]:
    """Yield the rows of a table that the trial map did not see."""
    keys = PositionKeys(seed)
    for logits, targets, documents in parts:
        chosen = keys.assign(logits, targets, documents).document_keys <= fit.last_held_out
        if chosen.any():
            yield _LabelledLogits(logits[chosen], targets[chosen], None if documents is None else documents[chosen])


def _audit(
    file: _LogitsFile, parts: Iterator[_LabelledLogits], mapping: LogitMap | None, groups: Mapping[str, str] | None
) -> ModelResult:
    """Return the result of some rows with the audit by class, after applying any map."""
    criteria = Criteria.of("log", by="class", class_groups=groups)
    labels = np.array(file.classes, object)

    def score_part(part: _LabelledLogits) -> Scores:
        logits = part.logits if mapping is None else mapping.apply(part.logits)
        batch = score_logits(logits, part.targets, part.documents, slice_fields=SliceFields({}, criteria.slice_request))
        return attach_class_names(batch, labels, labels[part.targets])

    return build_result(summarise_all({"it": map(score_part, parts)}, criteria), criteria).models["it"]
