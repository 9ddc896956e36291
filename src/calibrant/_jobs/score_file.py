"""`calibrant score`: one model's scores, written to a file."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from calibrant._base.errors import CalibrantError
from calibrant._base.options import ClusterOptions, ModelOptions, ReadOptions, ScoringOptions
from calibrant._base.outputs import claim_output
from calibrant._core.fields import SliceRequest
from calibrant._core.reference import SketchSpec
from calibrant._core.scores import write_scores
from calibrant._core.totals import Origin
from calibrant._files.names import listing
from calibrant._jobs.inputs import list_inputs, read_data_for
from calibrant._jobs.runners import open_runner
from calibrant._jobs.scoring.checkpoints import Checkpoint
from calibrant._jobs.scoring.models import open_jobs
from calibrant._jobs.scoring.references import open_reference_file, parse_reference
from calibrant._jobs.sources import parse_one_source
from calibrant._jobs.user_losses import load_user_losses
from calibrant._report.views.terminal import progress_bar


def score_to_file(
    model: str,
    data: Sequence[str],
    output: Path,
    *,
    force: bool,
    keep_distribution: bool,
    scoring: ScoringOptions,
    model_options: ModelOptions,
    read: ReadOptions,
    cluster: ClusterOptions,
    notify: Callable[[str], object],
) -> tuple[str, Origin]:
    """Write one model's scores by way of a checkpoint beside the output. Return the model's name and their origin."""
    SketchSpec.of(scoring.sketch, scoring.seed)  # which refuses a bad size before the data is read
    scoring = replace(scoring, losses=load_user_losses(scoring.losses or ()))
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
        stack.enter_context(claim_output(output, list_inputs([source, *filter(None, [reference])], data), force=force))
        stack.enter_context(checkpoint.held())
        dataset = read_data_for(
            [source], data, read, reference, SliceRequest.of(scoring.by)._replace(keep_categories=True)
        )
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
    if dataset.fields:
        notify(f"the scores keep the field(s) {listing(dataset.fields)}; name any other with --by")
    return source.name, origin
