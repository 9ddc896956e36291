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
from calibrant._cli.flags import AsJson, DataFiles, MaybeData, ModelSource, Output
from calibrant._cli.output import print_json, tell, warn
from calibrant._jobs.plan import Plan

if TYPE_CHECKING:
    from calibrant._core.results import Result


def evaluate(
    sources: Annotated[
        list[str], typer.Argument(metavar="[NAME=]SOURCE...", help="Files of scores or, with --data, models.")
    ],
    *,
    data: MaybeData = None,
    scoring: ScoringOptions,
    evaluation: EvaluationOptions,
    gates: GateOptions,
    stopping: StoppingOptions,
    model: ModelOptions,
    read: ReadOptions,
    cluster: ClusterOptions,
    details: Annotated[
        bool, typer.Option("--details", help="Print every table, below the ranking.", rich_help_panel=SHOWING)
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Rank models, say how sure that is, and audit their probabilities.

    With --data, a source is a model: hf:ID[,key=value], FILE.gguf, FILE.arpa, a saved model, or a table of outcomes
    with counts or probabilities. Without it, a source is a file or a quoted glob of scores, or - for standard input.
    --reference adds each source's KL from another model. A gate that fails makes the exit status 1.
    """
    from calibrant._jobs.run import run_plan

    plan = Plan(sources, list(data or ()), scoring, evaluation, gates, stopping, model, read, cluster)
    result = run_plan(plan, shlex.join(["calibrant", *sys.argv[1:]]), partial(_show, details=details, as_json=as_json))
    if result.gate is not None:
        _show_gate(result)


def _show(result: Result, *, details: bool, as_json: bool) -> None:
    from calibrant._report.sections import verdict
    from calibrant._report.views import terminal

    for name, line in verdict.sources(result):
        tell("read", f"{name}: {line}")
    warn(result.warnings)
    if as_json:
        print_json(result.to_dict())
    else:
        terminal.show(result, terminal.console(), details=details)


def _show_gate(result: Result) -> None:
    from calibrant._report.sections.verdict import gate_lines

    assert result.gate is not None
    for check in result.gate.checks:
        if check.passed is None:
            raise CalibrantError(check.reason)
    sys.stdout.flush()  # so that in a log the outcome comes last
    for outcome, reason in sorted(gate_lines(result), reverse=True, key=lambda line: line[0]):
        tell(outcome, reason)
    if not result.gate.passed:
        raise typer.Exit(1)


def score(
    model: ModelSource,
    *,
    data: DataFiles,
    output: Output,
    keep_distribution: Annotated[
        bool, typer.Option("--keep-distribution", help="Also save what makes these scores a --reference.")
    ] = False,
    scoring: ScoringOptions,
    model_options: ModelOptions,
    read: ReadOptions,
    cluster: ClusterOptions,
) -> None:
    """Save a model's scores as Parquet. After a kill, the same command carries on.

    The data's short fields are saved too, and --by adds what the audit of their slices, or of the classes, needs.
    --loss is needed only for the non-local losses, which take another pass over the logits.
    """
    from calibrant._jobs.score import score_to_file
    from calibrant._report.sections.verdict import how_read

    name, origin = score_to_file(
        model,
        data,
        output,
        keep_distribution=keep_distribution,
        scoring=scoring,
        model_options=model_options,
        read=read,
        cluster=cluster,
        notify=partial(tell, "note"),
    )
    if origin.source is not None:
        tell("read", f"{name}: {how_read(origin.source)}")
    warn(origin.notes)
    tell("saved", output)
