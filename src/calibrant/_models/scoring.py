"""Scoring a model of whole outcomes, such as a table, an n-gram or a model of the user's own."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from calibrant._base.arrays import Array, Column, Seed, as_labels, encode_utf8
from calibrant._base.errors import CalibrantError
from calibrant._core.breakdown import Breakdown, assign_pools, make_class_masses
from calibrant._core.columns import RowNeeds
from calibrant._core.fields import SliceFields
from calibrant._core.grid import hash_documents
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.spectrum import Spectrum
from calibrant._logits.rows import name_rank_statistics
from calibrant._models.protocols import BuiltInModel, Outcomes, can_sample, log_probs
from calibrant._models.sampled import DEFAULT_SAMPLES, sampled_spectrum
from calibrant._models.table import Table, table_of_model

_MAX_CLASSES = 1 << 20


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
        sample_weight: Column | None,
        documents: Column | None,
        needs: RowNeeds,
        slices: SliceFields,
    ) -> Scores:
        """Return one row for each outcome."""
        # A bare `BuiltInModel` supplies the defaults for a user's model: no notes, and all of each outcome scored.
        model = self.model if isinstance(self.model, BuiltInModel) else BuiltInModel()
        logprob = log_probs(self.model, cast(Outcomes, outcomes))
        labels = model.scored_part(as_labels(outcomes, "outcomes"))
        are_texts = labels.dtype == object and set(map(type, labels)) == {str}
        nbytes = [len(encode_utf8(text)) for text in labels] if are_texts else None
        scores = Scores(
            logprob,
            counts=counts,
            probs=probs,
            sample_weight=sample_weight,
            documents=documents,
            nbytes=nbytes,
            text=labels,
        )

        spectrum = self._spectrum if self.with_spectrum else None
        power_sums = {}
        if spectrum is not None and spectrum.listed is not None:
            power_sums = {k: np.full(len(labels), spectrum.power_sum(k)) for k in needs.powers}
            if needs.ranks:
                scores = scores.with_columns(statistics=_rank_in_list(scores.logprob, spectrum.listed))
        scores = scores.with_columns(powers=power_sums, fields=slices.fields)
        scores = scores.with_totals(spectrum=spectrum, origin=model.origin())
        if slices.slice_request.classes:
            scores = _add_class_masses(scores, table_of_model(self.model))
        weights = np.ones(len(labels)) if counts is None and probs is None else np.asarray(scores.columns.weights)
        return scores.merge_origin(model.outcome_origin(labels, weights))

    @cached_property
    def _spectrum(self) -> Spectrum | None:
        """The model's own spectrum, or a sampled one if it has none or `samples` is given. None if it has neither."""
        model = self.model
        if isinstance(model, BuiltInModel) and (estimate := model.estimate_spectrum(self.samples, self.rng)):
            return estimate
        if can_sample(model) and (self.samples is not None or not hasattr(model, "spectrum")):
            samples = DEFAULT_SAMPLES if self.samples is None else self.samples
            return sampled_spectrum(model, model, samples, rng=self.rng)
        if not hasattr(model, "spectrum"):
            return None
        spectrum = model.spectrum()
        if not isinstance(spectrum, Spectrum):
            raise CalibrantError(f"{type(model).__name__}.spectrum() must return a Spectrum; see Spectrum.of")
        return spectrum


def _rank_in_list(logprob: Array, listed: Array) -> dict[str, Array]:
    """Return the statistics of ranks, for a model that lists every outcome. One that it does not list has no rank."""
    ordered = np.sort(listed)
    first, last = (np.searchsorted(ordered, logprob, side) for side in ("left", "right"))
    higher = np.where(last > first, len(ordered) - last, np.inf)
    brier = np.maximum(1 - 2 * np.exp(logprob) + np.exp(2 * ordered).sum(), 0)
    confidence = np.full(len(logprob), np.exp(ordered[-1]))
    return name_rank_statistics(np.column_stack((higher, np.maximum(last - first, 1), confidence, brier)), len(ordered))


def _add_class_masses(scores: Scores, table: Table | None) -> Scores:
    """Return the scores with each of the table's outcomes as a class. A last class holds all that it does not list."""
    columns = scores.columns
    if table is None or len(table.labels) > _MAX_CLASSES or columns.probs is not None:
        raise CalibrantError(
            f"--by class needs draws, and a model that lists its classes: a classifier, a language model, or a table "
            f"of up to {_MAX_CLASSES:,} outcomes; leave it out"
        )
    assert columns.text is not None
    probabilities = np.append(np.exp(table.logprob), 0.0)
    keys = np.zeros(len(scores), np.uint64) if columns.documents is None else hash_documents(columns.documents)
    pools, pool_of_row = np.unique(assign_pools(keys, len(probabilities), columns.documents), return_inverse=True)
    masses = make_class_masses(pools, np.outer(np.bincount(pool_of_row, columns.weights), probabilities))
    names = np.array([*map(str, table.labels.tolist()), "(not in the table)"], object)
    # The modulo sends -1, for an outcome that is not listed, to the last class.
    scores = scores.with_columns(class_ids=table.find(columns.text) % len(probabilities))
    return scores.with_totals(breakdown=Breakdown(classes=replace(masses, names=names)))
