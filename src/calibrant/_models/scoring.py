"""Scoring a model of whole outcomes, such as a table, an n-gram or a model of the user's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from calibrant._base.arrays import Column, Seed, as_labels, encode
from calibrant._base.errors import CalibrantError
from calibrant._core.fields import SliceFields
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.spectrum import Spectrum
from calibrant._models.classes import with_classes
from calibrant._models.protocols import BuiltInModel, Outcomes, can_sample, has_spectrum, log_probs
from calibrant._models.sampled import DEFAULT_SAMPLES, sampled_spectrum
from calibrant._models.table import table_of_model


@dataclass(frozen=True, eq=False)
class OutcomeScorer:
    """Scores any number of batches with one model, whose spectrum is found only once."""

    model: object
    with_spectrum: bool = True
    samples: int | None = None  # if given, the spectrum is estimated from this many of the model's own draws
    rng: Seed = 0
    provenance: Provenance | None = None  # how the model was read, if it came from a file
    notes: tuple[str, ...] = ()  # the reader's warnings

    def score(
        self,
        outcomes: Column,
        *,
        counts: Column | None,
        probs: Column | None,
        documents: Column | None,
        powers: Sequence[float],
        slices: SliceFields,
    ) -> Scores:
        """Return one row for each outcome. `powers` are the k for which a non-local loss needs the sum of q ** k."""
        model = self.model if isinstance(self.model, BuiltInModel) else BuiltInModel()
        logprob = log_probs(self.model, cast(Outcomes, outcomes))
        labels = model.scored_part(as_labels(outcomes, "outcomes"))
        are_texts = labels.dtype == object and set(map(type, labels)) == {str}
        nbytes = [len(encode(text)) for text in labels] if are_texts else None
        scores = Scores(logprob, counts=counts, probs=probs, documents=documents, nbytes=nbytes, text=labels)

        spectrum = self._spectrum if self.with_spectrum else None
        power_sums = {}
        if spectrum is not None and spectrum.listed is not None:
            power_sums = {k: np.full(len(labels), spectrum.power_sum(k)) for k in powers}
        scores = scores.with_columns(powers=power_sums, fields=slices.fields)
        scores = scores.with_totals(spectrum=spectrum, origin=model.origin())
        if slices.slice_request.classes:
            scores = with_classes(scores, table_of_model(self.model))
        weights = np.ones(len(labels)) if scores.columns.weights is None else scores.columns.weights
        return scores.merge_origin(model.origin_of(labels, weights))

    @cached_property
    def _spectrum(self) -> Spectrum | None:
        model = self.model
        if isinstance(model, BuiltInModel) and (estimate := model.estimate_spectrum(self.samples, self.rng)):
            return estimate
        if can_sample(model) and (self.samples is not None or not has_spectrum(self.model)):
            return sampled_spectrum(model, model, DEFAULT_SAMPLES if self.samples is None else self.samples, self.rng)
        if not has_spectrum(model):
            return None
        if not isinstance(spectrum := model.spectrum(), Spectrum):
            raise CalibrantError(f"{type(model).__name__}.spectrum() must return a Spectrum; see Spectrum.of")
        return spectrum
