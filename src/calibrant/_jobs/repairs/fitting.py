"""`calibrant calibrate` without data: a map from logits, a classifier's predictions, responses or candidates."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.stream import summarise_all
from calibrant._base.errors import CalibrantError
from calibrant._base.merging import merge
from calibrant._calibration.fitting.sample import PositionKeys
from calibrant._calibration.logit_map import LogitMap, MapWithTrial, fit_map_with_trial
from calibrant._checks.result import build_result
from calibrant._core.class_groups import groups_by_class_index
from calibrant._core.fields import SliceFields
from calibrant._core.results import ModelResult
from calibrant._core.totals import Origin
from calibrant._files.scores.source import NO_FIXED_CLASSES, read_source
from calibrant._jobs.reading import open_source_files
from calibrant._jobs.recalibrating import keep_predictions
from calibrant._jobs.sources import Source
from calibrant._logits.predictions import Predictions

_NOT_LOGITS = (
    "without --data, the source must be an .npz or .npy file of logits with targets, a table of a classifier's "
    "predictions with the true labels, responses with --targets, or --candidates"
)
_LEAST_DOCUMENTS, _LEAST_ROWS = 10, 100  # that are held out, for an audit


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
    """Fit a map to a source. The audits are only for a table of classes that has enough rows."""
    if source.has_backend:
        raise CalibrantError(_NOT_LOGITS)
    with ExitStack() as stack:
        files = open_source_files(source, stack)
        predictions = keep_predictions(
            lambda: (batch for _, batch in read_source(files, source.read_options)), _NOT_LOGITS
        )
        first = next(iter(predictions()))
        source.read_options.refuse_unused(first.origin.options_used)
        if first.is_padded and (class_bias or floor is not None):
            raise CalibrantError(f"{NO_FIXED_CLASSES}; leave those out")
        origins = []

        def read_labelled() -> Iterator[object]:
            for batch in predictions():
                if batch.classes != first.classes:
                    raise CalibrantError("the files do not have the same classes in the same order; give them so")
                origins.append(batch.origin)
                yield batch.labelled()

        by_column = groups and first.classes and groups_by_class_index(np.array(first.classes, object), groups)
        fit = fit_map_with_trial(
            read_labelled(),
            PositionKeys(seed),
            temperature_only=temperature_only,
            class_bias=class_bias,
            class_groups=by_column or groups,
            floor=floor,
        )
        repair = FileRepair(replace(fit.final, classes=first.classes), reduce(merge, origins), None)
        if not with_audits or first.classes is None or fit.last_held_out is None:
            return repair
        before = _audit(_keep_held_out(predictions(), fit, seed), groups)
        if before.documents < _LEAST_DOCUMENTS or before.observations < _LEAST_ROWS:
            return repair
        mapped = (batch.mapped(fit.trial.apply(batch.logits)) for batch in _keep_held_out(predictions(), fit, seed))
        return repair._replace(audits=(before, _audit(mapped, groups)))


def _keep_held_out(batches: Iterable[Predictions], fit: MapWithTrial, seed: int) -> Iterator[Predictions]:
    """Yield the rows of a table that the trial map did not see."""
    keys = PositionKeys(seed)
    for batch in batches:
        chosen = keys.assign(*batch.labelled()).document_keys <= fit.last_held_out
        if chosen.any():
            yield Predictions(
                logits=batch.logits[chosen],
                targets=batch.targets[chosen],
                documents=None if batch.documents is None else batch.documents[chosen],
                weights=None if batch.weights is None else batch.weights[chosen],
                classes=batch.classes,
                origin=Origin(task=batch.origin.task),
            )


def _audit(batches: Iterable[Predictions], groups: Mapping[str, str] | None) -> ModelResult:
    """Return the result of some rows, with the audit by class."""
    criteria = Criteria.of("log", by="class", class_groups=groups)
    by_class = SliceFields({}, criteria.slice_request)
    scores = (replace(batch, slice_fields=by_class).score(criteria.needs) for batch in batches)
    return build_result(summarise_all({"it": scores}, criteria), criteria).models["it"]
