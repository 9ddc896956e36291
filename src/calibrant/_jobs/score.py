"""One model's scores: `score` returns them, and `calibrant score` writes them to a file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np

from calibrant._base.arrays import Array, Column, Seed, as_labels, check_length
from calibrant._base.errors import CalibrantError
from calibrant._base.options import ClusterOptions, ModelOptions, ReadOptions, ScoringOptions
from calibrant._base.outputs import claim_output
from calibrant._core.fields import SliceFields, SliceRequest, validate_slices
from calibrant._core.losses import LossLike, power_sum_exponents, resolve_losses
from calibrant._core.reference import SketchSpec
from calibrant._core.scores import Scores, write_scores
from calibrant._core.totals import Origin
from calibrant._files.data.dataset import Dataset
from calibrant._files.data.reading import Data
from calibrant._jobs.inputs import list_inputs, read_data_for
from calibrant._jobs.runners import Runner, open_runner
from calibrant._jobs.scoring import worker
from calibrant._jobs.scoring.checkpoints import Checkpoint
from calibrant._jobs.scoring.jobs import TokenJob
from calibrant._jobs.scoring.models import open_jobs
from calibrant._jobs.scoring.references import ModelReference, open_reference_file, parse_reference, require_sketch_size
from calibrant._jobs.scoring.worker import ModelLease
from calibrant._jobs.sources import parse_one_source
from calibrant._models.protocols import Model
from calibrant._models.reference import NOT_A_TABLE
from calibrant._models.scoring import OutcomeScorer
from calibrant._models.table import table_of_model
from calibrant._report.views.terminal import progress_bar
from calibrant._text.model import TokenModel
from calibrant._text.reference import Reference, ScoresReference
from calibrant._text.rows import extract_slice_fields, parse_rows


def score(
    model: Model | TokenModel,
    outcomes: Column,
    *,
    counts: Column | None = None,
    probs: Column | None = None,
    documents: Column | None = None,
    spectrum: bool = True,
    samples: int | None = None,
    rng: Seed = 0,
    losses: LossLike | Iterable[LossLike] = (),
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
            `prompt` and `completion`, and each token is an observation. A dictionary's other short fields are kept.
        counts: How many times each outcome was drawn.
        probs: The outcomes' true probabilities, for a target that is known exactly.
        documents: A label for each outcome. Outcomes with the same label may be correlated.
        spectrum: Whether to find the spectrum, which the audit and the calibrated losses need.
        samples: The number of the model's own draws to estimate the spectrum from. A model that has `sample` but no
            `spectrum` gets such an estimate anyway.
        rng: The seed of those draws, and of a sketch.
        losses: Any non-local loss that you will evaluate on a language model, or on a table's saved scores.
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
    fields = validate_slices(slices, len(labels))
    slice_fields = SliceFields(fields, SliceRequest(tuple(fields), by_class))

    if isinstance(model, TokenModel):
        if counts is not None or probs is not None:
            raise CalibrantError("a language model scores documents token by token, without counts or probs")
        data = _dataset_of_rows(labels, documents, slice_fields)
        job = _job_in_memory(model, data, losses=resolve_losses(losses), spectrum=spectrum)
        if keep_distribution or reference is not None:
            seed = rng if isinstance(rng, int) else int(np.random.default_rng(rng).integers(2**63))
            spec = SketchSpec.of(sketch, seed)
            job.keep = spec if keep_distribution else None
            job.reference = None if reference is None else _reference_in_memory(reference, data, spec)
            if job.reference is not None and sketch is not None:
                require_sketch_size(job.reference, spec)
        job.validate()
        return Scores.concat(job.scores())

    if keep_distribution:
        raise CalibrantError("only a language model keeps its distribution; a Table is a reference as it stands")
    scorer = OutcomeScorer(model, spectrum, samples, rng)
    divergence = None
    if reference is not None:
        if (table := table_of_model(reference)) is None:
            raise CalibrantError(NOT_A_TABLE)
        divergence = worker.measure_against_table(scorer, table, "reference")
    powers = power_sum_exponents(resolve_losses(losses))
    scores = scorer.score(outcomes, counts=counts, probs=probs, documents=documents, powers=powers, slices=slice_fields)
    return scores.with_totals(reference=divergence)


def _dataset_of_rows(outcomes: Array, documents: Column | None, slices: SliceFields) -> Dataset:
    """Return a language model's rows as a dataset. Without documents, each row is one."""
    rows, notes = parse_rows(outcomes)
    labels = np.arange(len(rows)) if documents is None else as_labels(documents, "documents")
    data = Data(
        np.fromiter(rows, object, len(rows)),
        documents=check_length(labels, "documents", len(rows)),
        notes=notes,
        fields={**extract_slice_fields(outcomes), **slices.fields},
        slice_request=slices.slice_request,
    )
    return Dataset.in_memory(data)


def _job_in_memory(model: TokenModel, data: Dataset, **options: Any) -> TokenJob:
    name = model.backend.name or "reference"
    return TokenJob(name=name, lease=ModelLease(model), data=data, runner=Runner(), **options)


def _reference_in_memory(reference: object, data: Dataset, sketch: SketchSpec) -> Reference:
    if isinstance(reference, TokenModel):
        return ModelReference(_job_in_memory(reference, data, keep=sketch, spectrum=False))
    if isinstance(reference, Scores):
        return ScoresReference(reference)
    raise CalibrantError(
        "the reference of a language model is another LanguageModel, or Scores from score(..., keep_distribution=True)"
    )


def score_to_file(
    model: str,
    data: Sequence[str],
    output: Path,
    *,
    keep_distribution: bool,
    scoring: ScoringOptions,
    model_options: ModelOptions,
    read: ReadOptions,
    cluster: ClusterOptions,
    notify: Callable[[str], object],
) -> tuple[str, Origin]:
    """Write one model's scores by way of a checkpoint beside the output. Return the model's name and their origin."""
    SketchSpec.of(scoring.sketch, scoring.seed)  # which refuses a bad size before the data is read
    reference = parse_reference(scoring.reference, model_options, read)
    if keep_distribution and reference is not None:
        raise CalibrantError(
            "scores are kept as a reference or set against one; give --keep-distribution or --reference"
        )
    if scoring.sketch is not None and not keep_distribution and reference is None:
        raise CalibrantError("--sketch is the size of a reference; give --keep-distribution or --reference")
    if (saved := open_reference_file(reference)) is not None:
        model_options = model_options.with_defaults(saved.model_options)
    source = parse_one_source(model, model_options, read)
    checkpoint = Checkpoint(Path(f"{output}.parts"))
    with ExitStack() as stack:
        stack.enter_context(claim_output(output, list_inputs([source, *filter(None, [reference])], data)))
        stack.enter_context(checkpoint.held())
        dataset = read_data_for([source], data, read, reference, SliceRequest.of(scoring.by)._replace(keep_short=True))
        if keep_distribution and not source.scores_tokens():
            raise CalibrantError(
                "--keep-distribution is for a language model, token by token; a table is a reference as it stands"
            )
        if count := len(checkpoint.finished()):
            notify(f"found {count} finished shard(s) in {checkpoint.folder}")
        reference_checkpoint = None
        if reference is not None and reference.is_language_model():
            reference_checkpoint = Checkpoint(checkpoint.folder / "reference")
            stack.enter_context(reference_checkpoint.held())
        runner = stack.enter_context(open_runner(cluster))
        jobs = open_jobs(
            [source],
            dataset,
            runner,
            scoring,
            reference=reference,
            keep_distribution=keep_distribution,
            reference_checkpoint=reference_checkpoint,
        )
        with jobs as (job,), progress_bar(source.name) as progress:
            origin = write_scores(output, job.scores(checkpoint, progress))
        for finished in filter(None, (reference_checkpoint, checkpoint)):
            finished.clear()
    return source.name, origin
