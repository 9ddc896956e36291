"""`score`: what one model says about held-out outcomes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import numpy as np

from calibrant._analysis.metrics import find_needs, resolve_metrics
from calibrant._base.arrays import Column, Seed, as_labels
from calibrant._base.errors import CalibrantError
from calibrant._core.fields import SliceFields, SliceRequest, validate_slices
from calibrant._core.losses import LossLike, resolve_losses
from calibrant._core.reference import SketchSpec
from calibrant._core.scores import Scores
from calibrant._jobs.scoring.table_reference import measure_against_table
from calibrant._models.protocols import Model
from calibrant._models.reference import NOT_A_TABLE
from calibrant._models.scoring import OutcomeScorer
from calibrant._models.table import table_of_model
from calibrant._text.model import TokenModel


def score(
    model: Model | TokenModel,
    outcomes: Column,
    *,
    counts: Column | None = None,
    probs: Column | None = None,
    sample_weight: Column | None = None,
    documents: Column | None = None,
    spectrum: bool = True,
    samples: int | None = None,
    rng: Seed = 0,
    losses: LossLike | Iterable[LossLike] = (),
    metrics: str | Iterable[str] = (),
    reference: Model | TokenModel | Scores | None = None,
    keep_distribution: bool = False,
    sketch: int | Literal["all"] | None = None,
    slices: Mapping[str, Column] | None = None,
    by_class: bool = False,
) -> Scores:
    """Return what a model says about held-out outcomes, with its spectrum where it can give one.

    Args:
        model: A `Table`, an `NGram`, a `LanguageModel`, or any object with a method `log_prob(outcomes)`.
        outcomes: The held-out outcomes. For a language model each is a text, or a dictionary with `messages` or with
            `prompt` and `completion`, and each token is an observation. A dictionary's other fields are kept for
            slices, if they are plain categories.
        counts: How many times each outcome was drawn.
        probs: The outcomes' true probabilities, for a target that is known exactly.
        sample_weight: How much each outcome or text matters to the means. Weights do not count as more data.
        documents: A label for each outcome. Outcomes with the same label may be correlated.
        spectrum: Whether to find the spectrum, which the audit and the calibrated losses need.
        samples: The number of the model's own draws to estimate the spectrum from. A model that has `sample` but no
            `spectrum` gets such an estimate anyway.
        rng: The seed of those draws, and of a sketch.
        losses: Any non-local loss that you will evaluate on a language model, or on a table's saved scores.
        metrics: Any metric that you will evaluate on a language model or a table, such as "accuracy" or "top:5".
        reference: What to measure the KL from. For a language model it is another, or the Scores that another gave
            for the same outcomes with `keep_distribution`. For a model of whole outcomes it is a `Table`.
        keep_distribution: Whether a language model's scores keep what makes them a `reference`.
        sketch: How many entries of the reference's distribution are kept for each token: by default 272, or "all".
        slices: For each field, a value for each outcome. Each slice gets a spectrum, for `evaluate(by=...)`.
        by_class: Whether to sum each class's probabilities, for `evaluate(by="class")`. The classes of a language
            model are its tokens, and those of a table its outcomes.

    >>> from calibrant import Table
    >>> score(Table(["a", "b"], [3, 1]), ["a", "b"], counts=[70, 30])
    Scores(2 rows, with a spectrum)
    """
    if keep_distribution and reference is not None:
        raise CalibrantError("scores are kept as a reference or set against one; give only one of the two")
    if sketch is not None and not keep_distribution and reference is None:
        raise CalibrantError("a sketch is of a reference; give reference= or keep_distribution=True")
    if isinstance(model, TokenModel) and (isinstance(outcomes, Mapping) or hasattr(outcomes, "columns")):
        raise CalibrantError(
            f"outcomes is a {type(outcomes).__name__}; give a list of rows, as [row] or frame.to_dict('records')"
        )
    outcomes = list(outcomes) if isinstance(outcomes, Iterator) else outcomes
    labels = as_labels(outcomes, "outcomes")
    if not len(labels):
        raise CalibrantError("there are no outcomes to score; give at least one")
    asked = resolve_metrics(metrics)
    fields = validate_slices(slices, len(labels))
    slice_fields = SliceFields(fields, SliceRequest(tuple(fields), by_class))

    if isinstance(model, TokenModel):
        if counts is not None or probs is not None:
            raise CalibrantError("a language model scores documents token by token, without counts or probs")
        # This is imported here, as it brings in libraries that a model of whole outcomes does not need.
        from calibrant._jobs.scoring.in_memory import score_texts

        spec = None
        if keep_distribution or reference is not None:
            seed = rng if isinstance(rng, int) else int(np.random.default_rng(rng).integers(2**63))
            spec = SketchSpec.of(sketch, seed)
        return score_texts(
            model,
            labels,
            documents,
            slice_fields,
            sample_weight=sample_weight,
            losses=resolve_losses(losses),
            metrics=asked,
            spectrum=spectrum,
            reference=reference,
            sketch=spec,
            sketch_size_given=sketch is not None,
        )

    if keep_distribution:
        raise CalibrantError("only a language model keeps its distribution; a Table is a reference as it stands")
    scorer = OutcomeScorer(model, spectrum, samples, rng)
    divergence = None
    if reference is not None:
        if (table := table_of_model(reference)) is None:
            raise CalibrantError(NOT_A_TABLE)
        divergence = measure_against_table(scorer, table, "reference")
    scores = scorer.score(
        outcomes,
        counts=counts,
        probs=probs,
        sample_weight=sample_weight,
        documents=documents,
        needs=find_needs(resolve_losses(losses), asked),
        slices=slice_fields,
    )
    return scores.with_origin(metrics=tuple(metric.name for metric in asked)).with_totals(reference=divergence)
