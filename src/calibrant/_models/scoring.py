"""Scoring any model on held-out outcomes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, cast

import numpy as np

from calibrant._base.arrays import Column, Seed, as_labels, encode
from calibrant._base.errors import CalibrantError
from calibrant._base.public import Public, record_of, wrap
from calibrant._core.batch import Batch, Origin
from calibrant._core.fields import NO_SLICE_FIELDS, SliceFields, SliceRequest, checked_fields, given
from calibrant._core.losses import LossLike, exponents, resolve
from calibrant._core.reference import SketchSpec
from calibrant._core.scores import Scores
from calibrant._core.spectrum import Census, Spectrum
from calibrant._models import protocols
from calibrant._models.classes import with_classes
from calibrant._models.protocols import (
    Model,
    Outcomes,
    Progress,
    Referring,
    ScoresTokens,
    behind,
    can_sample,
    has_spectrum,
)
from calibrant._models.reference import NOT_A_TABLE, against_table
from calibrant._models.sampled import DEFAULT_SAMPLES, sampled_census


def score(
    model: Model | Public[ScoresTokens],
    outcomes: Column,
    *,
    counts: Column | None = None,
    probs: Column | None = None,
    documents: Column | None = None,
    spectrum: bool = True,
    samples: int | None = None,
    rng: Seed = 0,
    losses: LossLike | Iterable[LossLike] = (),
    reference: Model | Public[ScoresTokens] | Scores | None = None,
    keep_distribution: bool = False,
    sketch: int | Literal["all"] | None = None,
    slices: Mapping[str, Column] | None = None,
    by_class: bool = False,
) -> Scores:
    """What `model` says about `outcomes`, with its spectrum where it can give one.

    `counts`, `probs` and `documents` are as in `Scores`. A model that has `sample` but no `spectrum` has its spectrum
    estimated from `samples` draws, seeded by `rng`; giving `samples` asks for that of any model. For a language model
    each token is an observation, and each outcome is a text, or a dictionary with `messages` or with `prompt` and
    `completion`. Name in `losses` any non-local loss that you will evaluate on a language model, or on a table's saved
    scores.

    With a `reference`, the result also has the KL from it. For a language model that is another, or the Scores that
    another gave for the same outcomes with `keep_distribution`. What is kept is a `sketch` of so many entries for each
    token, by default 272 and seeded by `rng`, or "all". For a model of whole outcomes the reference is a `Table`.

    `slices` and `by_class` are as in `from_logits`, with one value for each outcome. The classes of a language model
    are its tokens, and those of a table its outcomes. Rows that are dictionaries keep their other short fields too.

    >>> from calibrant import Table
    >>> score(Table(["a", "b"], [3, 1]), ["a", "b"], counts=[70, 30])
    Scores(2 rows, with a spectrum)
    """
    if keep_distribution and reference is not None:
        raise CalibrantError("scores are kept as a reference or set against one; give only one of the two")
    if sketch is not None and not keep_distribution and reference is None:
        raise CalibrantError("a sketch is of a reference; give reference= or keep_distribution=True")
    referring = against = None
    if isinstance(behind(model), ScoresTokens) and (keep_distribution or reference is not None):
        seed = rng if isinstance(rng, int) else int(np.random.default_rng(rng).integers(2**63))
        referring = Referring(
            reference if behind(reference) is None else behind(reference),
            SketchSpec.of(sketch, seed),
            sketch is not None,
        )
    elif keep_distribution:
        raise CalibrantError("only a language model keeps its distribution; a Table is a reference as it stands")
    elif reference is not None:
        if (table := protocols.listing_of(reference)) is None:
            raise CalibrantError(NOT_A_TABLE)
        against = against_table(model, table, "reference")
    fields = given(slices)
    batch = Scorer(model, spectrum, samples, rng, referring)(
        outcomes,
        counts,
        probs,
        documents,
        exponents(resolve(losses)),
        None,
        SliceFields(fields, SliceRequest(tuple(fields), by_class)),
    )
    return wrap(Scores, replace(batch, against=against or batch.against))


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores any number of batches with one model. A spectrum of the whole domain is found once."""

    model: object
    spectrum: bool = True
    samples: int | None = None
    rng: Seed = 0
    referring: Referring | None = None

    def __call__(
        self,
        outcomes: Column,
        counts: Column | None,
        probs: Column | None,
        documents: Column | None,
        powers: Sequence[float],
        progress: Progress | None = None,
        splitting: SliceFields = NO_SLICE_FIELDS,
    ) -> Batch:
        """As `score`. `powers` are the k for which the sum of q ** k is wanted."""
        outcomes = list(outcomes) if isinstance(outcomes, Iterator) else outcomes
        record = behind(self.model)
        if isinstance(record, ScoresTokens) and (isinstance(outcomes, Mapping) or hasattr(outcomes, "columns")):
            raise CalibrantError(
                f"outcomes is a {type(outcomes).__name__}; give a list of rows, as [row] or frame.to_dict('records')"
            )
        labels = as_labels(outcomes, "outcomes")
        if not len(labels):
            raise CalibrantError("there are no outcomes to score; give at least one")
        splitting = splitting._replace(fields=checked_fields(splitting.fields, len(labels)))
        if isinstance(record, ScoresTokens):
            if counts is not None or probs is not None:
                raise CalibrantError(
                    "a language model scores documents token by token, without counts or probs; "
                    "give texts, or for a file pass --weight-column none"
                )
            return record.score_tokens(labels, documents, self.spectrum, powers, progress, self.referring, splitting)
        logprob = protocols.log_probs(self.model, cast(Outcomes, outcomes))
        labels = record.judged(labels) if isinstance(record, protocols.Generates) else labels
        texts = labels.dtype == object and set(map(type, labels)) == {str}
        nbytes = list(map(len, map(encode, labels))) if texts else None
        checked = record_of(
            Scores(logprob, counts=counts, probs=probs, documents=documents, nbytes=nbytes, text=labels)
        )
        census = self._census if self.spectrum else None
        sums = {k: census.power_sum(k) for k in powers} if census and census.listed is not None else {}
        columns = replace(
            checked.columns,
            powers={k: np.full(len(labels), total) for k, total in sums.items()},
            fields=splitting.fields,
        )
        batch = Batch(columns, census, record.origin() if isinstance(record, protocols.Explains) else Origin())
        if splitting.asked.classes:
            batch = with_classes(batch, protocols.listing_of(self.model))
        if isinstance(record, protocols.CountsWords):
            weights = np.ones(len(labels)) if columns.weights is None else columns.weights
            batch = batch.noting(record.counted(labels, weights))
        return batch.noting(record.tokenising(labels)) if isinstance(record, protocols.Tokenises) else batch

    @cached_property
    def _census(self) -> Census | None:
        model, record = self.model, behind(self.model)
        if isinstance(record, protocols.Generates):
            return record.sampled_census(self.samples, self.rng)
        if can_sample(model) and (self.samples is not None or not has_spectrum(self.model)):
            return sampled_census(model, model, DEFAULT_SAMPLES if self.samples is None else self.samples, self.rng)
        if not has_spectrum(model):
            return None
        if not isinstance(found := model.spectrum(), Spectrum):
            raise CalibrantError(f"{type(model).__name__}.spectrum() must return a Spectrum; see Spectrum.of")
        return record_of(found)
