"""From sources and data to the jobs that score them, and from those to a summary."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.metrics import find_needs, resolve_metrics
from calibrant._analysis.summary.stream import summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ScoringOptions
from calibrant._core.losses import resolve_losses
from calibrant._core.reference import SketchSpec
from calibrant._core.scores import Scores
from calibrant._files.data.dataset import Dataset
from calibrant._jobs.runners import Runner
from calibrant._jobs.scoring.checkpoints import Checkpoint
from calibrant._jobs.scoring.jobs import OutcomeJob, ScoringJob, TokenJob
from calibrant._jobs.scoring.references import (
    ModelReference,
    load_reference_table,
    open_reference_file,
    require_sketch_size,
)
from calibrant._jobs.scoring.spool import spool_scores
from calibrant._jobs.scoring.worker import ModelLease, new_group
from calibrant._jobs.sources import Source
from calibrant._report.views.terminal import progress_bar


@contextmanager
def open_jobs(
    sources: Sequence[Source],
    data: Dataset,
    runner: Runner,
    options: ScoringOptions,
    *,
    reference: Source | None,
    keep_distribution: bool = False,
    recalibrate: bool = False,
    side_by_side: bool = False,
    reference_checkpoint: Checkpoint | None = None,
) -> Iterator[Sequence[ScoringJob]]:
    """Yield a job for each source. Whatever can be refused without a language model's weights is refused first.

    Args:
        sources: The models.
        data: The held-out data.
        runner: Where the tasks run.
        options: The losses, the metrics, the size of a sketch, and the seed.
        reference: What the models are scored against, if anything.
        keep_distribution: Whether the scores are to be a reference themselves.
        recalibrate: Whether each language model is scored after cross-fitted maps.
        side_by_side: Whether the language models, and the reference, are all to stay in memory. Otherwise a reference
            that is a model is scored ahead into a temporary file, and the caller frees each model after scoring it.
        reference_checkpoint: Where the shards of that reference are kept.
    """
    if len({source.scores_tokens() for source in sources}) > 1:
        raise CalibrantError(
            "a language model is scored token by token, and cannot be paired with a model of whole strings or with "
            "saved scores; evaluate them apart and compare bits per byte, or save its scores too"
        )
    sketch = SketchSpec.of(options.sketch, options.seed)
    losses = resolve_losses(options.losses or ())
    metrics = resolve_metrics(options.metrics)
    if find_needs((), metrics).columns:
        raise CalibrantError("a column of the data is the same for every model; column:NAME is for files of scores")
    by_token = sources[0].scores_tokens()
    if recalibrate and not by_token:
        raise CalibrantError(
            "--recalibrate is for logits. A model of whole outcomes has its calibrated losses in every result, and "
            "`calibrant calibrate` repairs it"
        )
    group = new_group()

    with ExitStack() as stack:

        def job_fields(source: Source) -> dict[str, Any]:
            """Return the arguments that every job takes, with a lease that is released when `stack` closes."""
            lease = ModelLease(source, runner.local, group if side_by_side or not by_token else new_group())
            stack.callback(lease.release)
            return {"name": source.name, "lease": lease, "data": data, "runner": runner}

        table = token_reference = None
        if reference is not None:
            reference.check()
            token_reference = open_reference_file(reference)
            if token_reference is not None and options.sketch is not None:
                require_sketch_size(token_reference, sketch)
            if reference.is_language_model():
                token_reference = ModelReference(TokenJob(**job_fields(reference), keep=sketch))
            if token_reference is None:
                table = load_reference_table(reference, sources), reference.name
            elif not by_token:
                sources[0].load()  # A source that is no model at all is refused for that first.
                raise CalibrantError(
                    f"the reference {quote(reference.name, 200)} is of tokens, and {quote(sources[0].name, 200)} is "
                    "scored on whole outcomes; give a table as its reference, or leave out --first-tokens"
                )
        if not by_token:
            yield [
                OutcomeJob(**job_fields(source), losses=losses, metrics=metrics, reference=table) for source in sources
            ]
            return

        keep = sketch if keep_distribution else None
        jobs = [
            TokenJob(
                **job_fields(source),
                losses=losses,
                metrics=metrics,
                keep=keep,
                reference=token_reference,
                recalibration_seed=options.seed if recalibrate else None,
            )
            for source in sources
        ]
        for job in jobs:
            job.validate()
            if len(jobs) > 1 and not side_by_side:
                job.lease.release()
        if isinstance(token_reference, ModelReference) and not side_by_side:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="calibrant-"))
            token_reference.score_ahead(Path(folder, "reference.parquet"), reference_checkpoint)
        yield jobs


def summarise_jobs(jobs: Sequence[ScoringJob], criteria: Criteria, checkpoints: Mapping[str, Checkpoint]) -> Summary:
    """Score every model and summarise the scores. `checkpoints` are by the models' names.

    Language models are large, so each is loaded, scored and freed in turn, and its scores wait on the disk for the
    last one's. Other models are scored side by side.
    """
    n_spooled = len(jobs) - 1 if isinstance(jobs[0], TokenJob) else 0
    streams: dict[str, Iterable[Scores]] = {}
    for job in jobs[:n_spooled]:
        with progress_bar(job.name) as progress:
            streams[job.name] = spool_scores(job.scores(checkpoints.get(job.name), progress))
        job.lease.release()
    with progress_bar(jobs[-1].name if len(jobs) == n_spooled + 1 else "scoring") as progress:
        streams |= {job.name: job.scores(checkpoints.get(job.name), progress) for job in jobs[n_spooled:]}
        return summarise_all(streams, criteria)
