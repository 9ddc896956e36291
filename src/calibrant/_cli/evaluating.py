"""`calibrant evaluate` and `calibrant score`."""

from __future__ import annotations

import shlex
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calibrant._cli.flags import AsJson, DataFile, Losses, ModelSource, Output, Seed
from calibrant._cli.output import check_output, print_json, progress_bar, tell
from calibrant._errors import CalibrantError
from calibrant._files.options import Reading
from calibrant._jobs.options import Running, Workers

if TYPE_CHECKING:
    from calibrant._analysis.conclude import Options
    from calibrant._analysis.summary import Summary
    from calibrant._jobs.checkpoints import Checkpoint
    from calibrant._jobs.runners import Runner
    from calibrant._jobs.scoring import Dataset
    from calibrant._jobs.sources import Source


def evaluate(
    sources: Annotated[
        list[str], typer.Argument(metavar="[NAME=]SOURCE...", help="Files of scores or, with --data, models.")
    ],
    *,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Held-out data: lines, a table, or JSON Lines.")
    ] = None,
    losses: Losses = None,
    confidence: Annotated[float, typer.Option(help="The level of the intervals.")] = 0.95,
    buckets: Annotated[int, typer.Option(help="Buckets for calibrated losses.")] = 32,
    tolerance: Annotated[float, typer.Option(help="How far observed / expected may be from 1.")] = 0.1,
    as_json: AsJson = False,
    report: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also write .html, .md, .tex, .csv or .json.")
    ] = None,
    fail_if_worse: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="MARGIN",
            help="Exit 1 if a source is worse than the first by more than this, raw, under the first loss.",
        ),
    ] = None,
    fail_if_miscalibrated: Annotated[
        bool,
        typer.Option("--fail-if-miscalibrated", help="Exit 1 if a source other than the baseline is miscalibrated."),
    ] = False,
    until_settled: Annotated[
        bool,
        typer.Option(
            "--until-settled", help="Score documents in random order, and stop once the first loss is settled."
        ),
    ] = False,
    margin: Annotated[float, typer.Option(help="With --until-settled: a difference too small to matter.")] = 0.0,
    seed: Seed = 0,
    checkpoint: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="With --data: keep finished shards here, and carry on from them."),
    ] = None,
    running: Running,
    how: Reading,
    where: Workers,
) -> None:
    """Say which model is better, how sure that is, and whether each is calibrated.

    With --data, a source is a model: hf:ID[,key=value], a saved model, or a table of outcomes with counts or
    probabilities. Without it, a source is a file or a quoted glob of scores, or - for standard input.
    """
    from calibrant._analysis.conclude import Options, conclude
    from calibrant._analysis.gate import failures
    from calibrant._jobs.runners import runner_for
    from calibrant._jobs.scoring import Dataset, Job
    from calibrant._jobs.settle import until_settled as settle
    from calibrant._jobs.sources import parse_all
    from calibrant._jobs.summaries import summarise_files
    from calibrant._losses import DEFAULT_LOSSES, resolve
    from calibrant._report import export, terminal

    options = Options(resolve(losses or DEFAULT_LOSSES), confidence, buckets, tolerance)
    names, parsed = tuple(loss.name for loss in options.losses), parse_all(sources, running, how)
    for wrong, why in (
        (until_settled and not data, "--until-settled scores models, so it needs --data"),
        (margin and not until_settled, "--margin goes with --until-settled; for a gate use --fail-if-worse MARGIN"),
        (checkpoint and (until_settled or not data), "--checkpoint needs --data, and does not go with --until-settled"),
        (fail_if_worse is not None and len(parsed) < 2, "--fail-if-worse needs a baseline first and then a candidate"),
        (not data and running != Running(), "the options for running models need --data; files hold finished scores"),
    ):
        if wrong:
            raise CalibrantError(why)
    for path in report or ():
        check_output(path, data, *(source.where for source in parsed))
        export.renderer(path)
    dataset = Dataset(data, how) if data else None
    for source in parsed if data else ():
        source.check()
    with runner_for(where) as runner:
        if dataset is None:
            result = conclude(summarise_files(parsed, names, runner), options)
        elif until_settled:
            run = uuid.uuid4().hex
            jobs = [Job(source, runner, names, run) for source in parsed]
            with progress_bar("scoring") as progress:
                result = settle(jobs, dataset, options, margin, seed, progress)
        else:
            result = conclude(_summarise_models(parsed, dataset, options, runner, checkpoint), options)
    for warning in result.warnings:
        tell("warning", warning)
    if as_json:
        print_json(result.to_dict())
    else:
        terminal.show(result, terminal.console())
    for path in report or ():
        export.save(
            replace(result, settings={**result.settings, "command": shlex.join(["calibrant", *sys.argv[1:]])}), path
        )
    if failed := failures(result, fail_if_worse, fail_if_miscalibrated):
        tell("failed", "; ".join(failed))
        raise typer.Exit(1)
    if fail_if_worse is not None:
        tell("passed", f"no source is clearly worse than {parsed[0].name} by more than {fail_if_worse:g}")
    if fail_if_miscalibrated:
        tell("passed", "no candidate is audited as miscalibrated")


def _summarise_models(
    sources: list[Source], data: Dataset, options: Options, runner: Runner, folder: Path | None
) -> Summary:
    """Language models are large and their scores have documents, so each is loaded, scored and freed in turn."""
    from calibrant._analysis.stream import summarise_all
    from calibrant._analysis.summary import Summary
    from calibrant._jobs.checkpoints import Checkpoint
    from calibrant._jobs.scoring import Job

    names, run = tuple(loss.name for loss in options.losses), uuid.uuid4().hex
    stores = {source: Checkpoint(folder / str(index)) if folder else None for index, source in enumerate(sources)}
    total, together = Summary({}, None), []
    for source in sources:
        with progress_bar(source.name) as progress, _keeping(stores[source]):
            job = Job(source, runner, names, run)
            if job.tokens:
                total += summarise_all(
                    {source.name: job.scores(data, stores[source], progress)}, options.losses, compared=len(sources) > 1
                )
                run = uuid.uuid4().hex
            else:
                together.append(job)
    if together and total.models:
        raise CalibrantError(
            "a language model is scored token by token, and cannot be paired with a model of whole strings; "
            "evaluate them apart and compare bits per byte"
        )
    if together:
        with progress_bar("scoring") as progress:
            return summarise_all(
                {job.source.name: job.scores(data, stores[job.source], progress) for job in together}, options.losses
            )
    return total


@contextmanager
def _keeping(checkpoint: Checkpoint | None) -> Iterator[None]:
    """Add to an error that finished work is safe."""
    try:
        yield
    except CalibrantError as error:
        if checkpoint and (count := len(checkpoint.finished())):
            error.add_note(f"{count} finished shard(s) are kept in {checkpoint.folder}")
        raise


def score(
    model: ModelSource,
    *,
    data: DataFile,
    output: Output,
    losses: Losses = None,
    running: Running,
    how: Reading,
    where: Workers,
) -> None:
    """Save a model's scores as Parquet. After a kill, the same command carries on.

    --loss is needed only for the non-local losses, which take another pass over the logits.
    """
    from calibrant._jobs.checkpoints import Checkpoint
    from calibrant._jobs.runners import runner_for
    from calibrant._jobs.scoring import Dataset, Job
    from calibrant._jobs.sources import Source
    from calibrant._losses import resolve
    from calibrant._parquet import write_scores

    source, names = (
        Source.parse(model, running, how),
        tuple(loss.name for loss in resolve(losses or ()) if loss._pooled),
    )
    check_output(output, data, source.where)
    source.check()
    dataset, checkpoint = Dataset(data, how), Checkpoint(output.with_name(output.name + ".parts"))
    if count := len(checkpoint.finished()):
        tell("note", f"found {count} finished shard(s) in {checkpoint.folder}")
    with _keeping(checkpoint), runner_for(where) as runner, progress_bar(source.name) as progress:
        shards = Job(source, runner, names, uuid.uuid4().hex).scores(dataset, checkpoint, progress)
        first = next(shards)
        write_scores(output, ((part._columns, part._spectrum, part._origin) for part in chain([first], shards)))
    checkpoint.remove()
    tell("saved", output)
