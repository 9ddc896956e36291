"""`calibrant evaluate` and `calibrant score`."""

from __future__ import annotations

import shlex
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from calibrant._base.errors import CalibrantError
from calibrant._base.options import (
    SHOWING,
    ClusterOptions,
    EvaluationOptions,
    GateOptions,
    ModelOptions,
    ReadOptions,
    ScoringOptions,
    StoppingOptions,
)
from calibrant._cli.flags import AsJson, DataFiles, Force, ModelSource, OptionalDataFiles, Output
from calibrant._cli.output import print_json, print_source, print_status, print_warnings
from calibrant._jobs.plan import Plan

if TYPE_CHECKING:
    from calibrant._core.results import Gate, Result


def evaluate(
    sources: Annotated[
        list[str], typer.Argument(metavar="[NAME=]SOURCE...", help="Files of scores or, with --data, models.")
    ],
    *,
    data: OptionalDataFiles = None,
    scoring: ScoringOptions,
    evaluation: EvaluationOptions,
    gates: GateOptions,
    stopping: StoppingOptions,
    model_options: ModelOptions,
    read_options: ReadOptions,
    cluster: ClusterOptions,
    details: Annotated[
        bool, typer.Option("--details", help="Also print every table and warning.", rich_help_panel=SHOWING)
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Rank models, say how sure that is, and audit their probabilities.

    With --data, a source is a model: hf:ID[,key=value], FILE.gguf, FILE.arpa, a saved model, or a table of outcomes
    with counts or probabilities. Without it, a source is a file or a quoted glob of scores, or - for standard input.
    --reference adds each source's KL from another model. A gate that fails makes the exit status 1.
    """
    from calibrant._jobs.run import run_plan

    plan = Plan(sources, list(data or ()), scoring, evaluation, gates, stopping, model_options, read_options, cluster)
    command_line = shlex.join(["calibrant", *sys.argv[1:]])
    result = run_plan(plan, command_line, partial(_show_result, details=details, as_json=as_json))
    if result.gate is not None:
        _enforce_gate(result.gate)


def _show_result(result: Result, *, details: bool, as_json: bool) -> None:
    from calibrant._report.sections.sources import describe_sources
    from calibrant._report.views import terminal

    for line in describe_sources(result):
        print_status("read", line)
    if details or as_json:  # The first screen has its own notes.
        print_warnings(result.warnings)
    if as_json:
        print_json(result.to_dict())
    else:
        terminal.show_result(terminal.make_console(), result, details=details)


def _enforce_gate(gate: Gate) -> None:
    """Print the checks, the failures last, and exit with status 1 if one failed.

    A check that could not be judged raises an error instead.
    """
    from calibrant._report.sections.verdict import describe_check

    for check in gate.checks:
        if check.passed is None:
            raise CalibrantError(check.reason)
    sys.stdout.flush()  # so that in a log the outcome comes last
    # Two gates that fail for one reason share a line.
    for line in dict.fromkeys(map(describe_check, sorted(gate.checks, key=lambda check: not check.passed))):
        print_status(*line)
    if not gate.passed:
        raise typer.Exit(1)


def score(
    model: ModelSource,
    *,
    data: DataFiles,
    output: Output,
    force: Force = False,
    keep_distribution: Annotated[
        bool, typer.Option("--keep-distribution", help="Also save what makes these scores a --reference.")
    ] = False,
    scoring: ScoringOptions,
    model_options: ModelOptions,
    read_options: ReadOptions,
    cluster: ClusterOptions,
) -> None:
    """Save a model's scores as Parquet. After a kill, the same command carries on.

    Plain categories in the data, such as a language, are saved too. To keep any other column, or to audit slices or
    classes later, give --by now. Give --loss only for a loss that needs every outcome's probability, like quadratic.
    """
    from calibrant._jobs.score_file import score_to_file

    name, origin = score_to_file(
        model,
        data,
        output,
        force=force,
        keep_distribution=keep_distribution,
        scoring=scoring,
        model_options=model_options,
        read=read_options,
        cluster=cluster,
        notify=partial(print_status, "note"),
    )
    print_source(name, origin.source, origin.notes)
    print_status("saved", output)
