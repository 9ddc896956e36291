"""`run` and `calibrant evaluate`: from a plan to its result."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from calibrant._analysis.criteria import Criteria
from calibrant._base.errors import CalibrantError
from calibrant._base.options import (
    CacheType,
    EvaluationOptions,
    PathLike,
    ScoringOptions,
    StoppingOptions,
    TextProtocol,
    Unset,
    ValueKind,
    as_paths,
)
from calibrant._base.outputs import claim_output
from calibrant._checks.gates import validate_gates
from calibrant._checks.result import build_result
from calibrant._core.losses import DEFAULT_LOSSES, LossLike
from calibrant._core.reference import SketchSpec
from calibrant._core.results import Result
from calibrant._files.tabular.class_groups import read_class_groups
from calibrant._jobs.inputs import list_inputs, read_data_for
from calibrant._jobs.plan import Plan, Sources
from calibrant._jobs.reading import summarise_files
from calibrant._jobs.repairs.suggesting import suggest_repairs
from calibrant._jobs.runners import open_runner
from calibrant._jobs.scoring.checkpoints import Checkpoint
from calibrant._jobs.scoring.models import open_jobs, summarise_jobs
from calibrant._jobs.scoring.prompts import add_prompts
from calibrant._jobs.scoring.references import open_reference_file, parse_reference
from calibrant._jobs.scoring.sequential import score_until_settled
from calibrant._jobs.sources import Source, parse_sources
from calibrant._jobs.user_losses import load_user_losses
from calibrant._report.evaluation import Evaluation
from calibrant._report.views import export


def run(
    sources: Sources,
    data: PathLike | Iterable[PathLike] | None = None,
    *,
    losses: LossLike | Iterable[LossLike] | None = None,
    loss: LossLike | Iterable[LossLike] | None = None,
    by: str | Iterable[str] | None = None,
    reference: PathLike | None = None,
    sketch: int | Literal["all"] | None = None,
    seed: int = ScoringOptions.seed,
    metrics: str | Iterable[str] | None = None,
    rank_by: str | None = None,
    recalibrate: bool = False,
    confidence: float = EvaluationOptions.confidence,
    buckets: int = EvaluationOptions.buckets,
    tolerance: float = EvaluationOptions.tolerance,
    class_groups: PathLike | Mapping[Any, object] | None = None,
    report: PathLike | Iterable[PathLike] | None = None,
    excerpts: bool | None = None,
    force: bool = False,
    require_no_worse: float | str | None = None,
    fail_if_worse: float | str | None = None,
    fail_if_miscalibrated: bool = False,
    max_kl: float | str | None = None,
    every_slice: bool = False,
    until_settled: bool = False,
    margin: float = StoppingOptions.margin,
    checkpoint: PathLike | None = None,
    protocol: TextProtocol | None = None,
    score: Literal["replies", "all"] | None = None,
    window: int | None = None,
    stride: int | None = None,
    start_token: str | int | Unset | None = Unset.NOT_GIVEN,
    chat_template: PathLike | None = None,
    temperature: float | None = None,
    first_tokens: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
    threads: int | None = None,
    gpu_layers: int | None = None,
    cache_type: CacheType | None = None,
    cache_type_k: CacheType | None = None,
    cache_type_v: CacheType | None = None,
    flash_attention: bool | None = None,
    lora: PathLike | None = None,
    samples: int | None = None,
    format: str | None = None,
    column: str | None = None,
    values: ValueKind | None = None,
    log_base: Literal["e", "2", "10", 2, 10] | None = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    document_column: str | None = None,
    mask_column: str | None = None,
    weight_column: str | None = None,
    sample_weight: str | None = None,
    soft_labels: str | None = None,
    candidates: str | None = None,
    item_column: str | None = None,
    sheet: str | None = None,
    decimal: Literal[".", ","] | None = None,
    total_row: Literal["drop", "keep"] | None = None,
    zeros: Literal["drop", "keep"] | None = None,
    spaces: Literal["drop", "keep"] | None = None,
    labels_from: int | None = None,
    shift: bool | None = None,
    max_tokens: int | None = None,
    encoding: str | None = None,
    targets: PathLike | None = None,
    choices: str | Iterable[str] | None = None,
    map: PathLike | None = None,
    renormalise: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Evaluation:
    """Do all that `calibrant evaluate` does, and return the result.

    Each flag is an argument: `--until-settled` is `until_settled=True`, and a repeated flag takes a list. A gate that
    fails raises nothing: see the result's `gate`. A script that uses `workers` must call this under
    `if __name__ == "__main__":`.

    Args:
        sources: One source, a list of them, or a mapping from names to them. Each is a path, or a string as on the
            command line. With `data` they are models, and otherwise files of scores.
        data: The held-out data: a path, or a list of paths.
        loss: The same as `losses`, under the name of its flag.
    """
    options = dict(locals())
    if loss is not None:
        if losses is not None:
            raise TypeError("run() takes loss or losses, not both")
        options["losses"] = loss
    return run_plan(Plan.of(**options))


def run_plan(plan: Plan, command: str | None = None, show: Callable[[Evaluation], object] | None = None) -> Evaluation:
    """Return a plan's result, with its gates. All that can be refused without a model is refused first.

    Reports, which name the `command`, are saved before the result is shown, and it is shown even if that fails.
    """
    losses = DEFAULT_LOSSES if plan.scoring.losses is None else load_user_losses(plan.scoring.losses)
    class_groups = read_class_groups(plan.evaluation.class_groups, plan.read)
    criteria = Criteria.of(losses, plan.evaluation, plan.scoring.by, class_groups, plan.scoring.metrics)
    plan = replace(plan, scoring=replace(plan.scoring, losses=losses, metrics=[each.name for each in criteria.metrics]))
    criteria = replace(criteria, gates=plan.gates)
    validate_gates(criteria)
    for metric in criteria.metrics:
        if metric.needs_reference and plan.data and plan.scoring.reference is None:
            raise CalibrantError(f"{metric.label} needs a model to measure from; give one with --reference")
    SketchSpec.of(plan.scoring.sketch, plan.scoring.seed)  # which refuses a bad size before the data is read
    sources, reference = _parse_sources(plan)
    paths = (Path(os.path.expanduser(path)) for path in as_paths(plan.evaluation.report, "--report"))
    reports = {path.resolve(): path for path in paths}.values()
    other_inputs = [*plan.data, *plan.evaluation.class_group_files()]

    with ExitStack() as stack:
        for path in reports:
            inputs = list_inputs([*sources, *filter(None, [reference])], other_inputs)
            stack.enter_context(claim_output(path, inputs, force=plan.evaluation.force))
            export.find_renderer(path)  # which refuses an unknown ending
        if plan.data:
            result = _evaluate_models(plan, sources, reference, criteria, stack)
        else:
            with open_runner(plan.cluster) as runner:
                summary = summarise_files(sources, criteria, runner, reference, plan.scoring.seed)
            result = build_result(summary, criteria)
        evaluation = Evaluation.of(replace(result, repairs=suggest_repairs(result.models, sources, plan)))
        if show is not None:
            stack.callback(show, evaluation)
        settings = {**evaluation.settings, "command": command} if command else evaluation.settings
        for path in reports:
            replace(evaluation, settings=settings).report(
                path, excerpts=plan.evaluation.excerpts, force=plan.evaluation.force
            )
    return evaluation


def _parse_sources(plan: Plan) -> tuple[list[Source], Source | None]:
    """Return the sources and the reference, once it is known that there are enough sources for the options."""
    reference = parse_reference(plan.scoring.reference, plan.model, plan.read)
    saved = open_reference_file(reference)
    model_options = plan.model if saved is None else plan.model.with_defaults(saved.model_options)
    sources = parse_sources(plan.sources, model_options, plan.read)
    if len(sources) < 2:
        if plan.gates.fail_if_worse is not None:
            raise CalibrantError("--fail-if-worse needs a baseline first and then a candidate")
        if plan.gates.require_no_worse is not None:
            raise CalibrantError("--require-no-worse needs a baseline first and then a candidate")
        if plan.stopping.until_settled:
            raise CalibrantError("--until-settled compares models; give at least two")
    return sources, reference


def _evaluate_models(
    plan: Plan, sources: list[Source], reference: Source | None, criteria: Criteria, stack: ExitStack
) -> Result:
    """Score the models on the plan's data and return the result. Checkpoints are held until `stack` closes."""

    def hold_checkpoint(name: str) -> Checkpoint:
        checkpoint = Checkpoint(Path(os.path.expanduser(str(plan.stopping.checkpoint)), name))
        stack.enter_context(checkpoint.held())
        return checkpoint

    checkpoints: dict[str, Checkpoint] = {}
    reference_checkpoint = None
    if plan.stopping.checkpoint is not None:
        checkpoints = {source.name: hold_checkpoint(str(index)) for index, source in enumerate(sources)}
        reference_checkpoint = None if reference is None else hold_checkpoint("reference")
    data = read_data_for(sources, plan.data, plan.read, reference, criteria.slice_request)
    sequential = plan.stopping.until_settled
    if plan.evaluation.recalibrate:  # The maps would only undo a temperature, and less than exactly.
        sources = [replace(each, model_options=replace(each.model_options, temperature=None)) for each in sources]
    with (
        open_runner(plan.cluster) as runner,
        open_jobs(
            sources,
            data.as_one_shard() if sequential else data,
            runner,
            plan.scoring,
            reference=reference,
            recalibrate=plan.evaluation.recalibrate,
            side_by_side=sequential,
            reference_checkpoint=reference_checkpoint,
        ) as jobs,
    ):
        if sequential:
            result = score_until_settled(jobs, criteria, margin=plan.stopping.margin, seed=plan.scoring.seed)
        else:
            result = build_result(summarise_jobs(jobs, criteria, checkpoints), criteria)
    return result if all(isinstance(row, str) for row in data.kinds) else add_prompts(result, data)
