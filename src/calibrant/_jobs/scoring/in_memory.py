"""Scoring a language model on rows that are in memory, by the same job as a run from files."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant._analysis.metrics import Metric
from calibrant._base.arrays import Array, Column, as_labels, check_length
from calibrant._base.errors import CalibrantError
from calibrant._core.fields import SliceFields
from calibrant._core.losses import Loss
from calibrant._core.reference import SketchSpec
from calibrant._core.scores import Scores, validate_sample_weights
from calibrant._files.data.dataset import Dataset
from calibrant._files.data.reading import Data
from calibrant._jobs.runners import Runner
from calibrant._jobs.scoring.jobs import TokenJob
from calibrant._jobs.scoring.references import ModelReference, require_sketch_size
from calibrant._jobs.scoring.worker import ModelLease
from calibrant._text.layouts import extract_slice_fields, parse_rows
from calibrant._text.model import TokenModel
from calibrant._text.reference import Reference, ScoresReference


def score_texts(
    model: TokenModel,
    rows: Array,
    documents: Column | None,
    slices: SliceFields,
    *,
    sample_weight: Column | None,
    losses: Sequence[Loss],
    metrics: Sequence[Metric],
    spectrum: bool,
    reference: object,
    sketch: SketchSpec | None,
    sketch_size_given: bool,
) -> Scores:
    """Return the scores of every token of the rows.

    `sketch` says how much of each distribution to keep: the reference's if there is one, and otherwise the model's own.
    With `sketch_size_given`, a reference that was kept as a sketch of another size is refused.
    """
    data = _dataset_of_rows(rows, documents, slices, sample_weight)
    job = _job_in_memory(model, data, losses=losses, metrics=metrics, spectrum=spectrum)
    if reference is None:
        job.keep = sketch
    else:
        assert sketch is not None
        job.reference = _reference_in_memory(reference, data, sketch)
        if sketch_size_given:
            require_sketch_size(job.reference, sketch)
    job.validate()
    return Scores.concat(job.scores())


def _dataset_of_rows(outcomes: Array, documents: Column | None, slices: SliceFields, weights: Column | None) -> Dataset:
    """Return a language model's rows as a dataset. Without `documents`, each row is a document."""
    rows = parse_rows(outcomes)
    labels = np.arange(len(rows)) if documents is None else as_labels(documents, "documents")
    data = Data(
        np.fromiter(rows, object, len(rows)),
        documents=check_length(labels, "documents", len(rows)),
        sample_weights=None if weights is None else validate_sample_weights(weights, len(rows)),
        fields={**extract_slice_fields(outcomes), **slices.fields},
        slice_request=slices.slice_request,
    )
    return Dataset.in_memory(data)


def _job_in_memory(model: TokenModel, data: Dataset, **options: Any) -> TokenJob:
    name = model.backend.name or "reference"
    return TokenJob(name=name, lease=ModelLease(model), data=data, runner=Runner(), **options)


def _reference_in_memory(reference: object, data: Dataset, sketch: SketchSpec) -> Reference:
    """Return a `Reference` for another language model, or for scores that kept their distributions."""
    if isinstance(reference, TokenModel):
        return ModelReference(_job_in_memory(reference, data, keep=sketch, spectrum=False))
    if isinstance(reference, Scores):
        return ScoresReference(reference)
    raise CalibrantError(
        "the reference of a language model is another LanguageModel, or Scores from score(..., keep_distribution=True)"
    )
