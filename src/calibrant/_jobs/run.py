"""Carrying out a Plan."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import ParamSpec

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.evaluate import Conclusion, conclude
from calibrant._base.errors import CalibrantError
from calibrant._base.options import EvaluationOptions, GateOptions, ModelOptions, ReadOptions, Workers
from calibrant._base.outputs import claimed
from calibrant._core.fields import SliceRequest
from calibrant._core.losses import DEFAULT_LOSSES, resolve
from calibrant._core.reference import SketchSpec
from calibrant._core.results import Frozen
from calibrant._files.tabular.class_groups import class_groups_of
from calibrant._files.tabular.fields import Wanted
from calibrant._jobs.checkpoints import Checkpoint
from calibrant._jobs.inputs import data_for, inputs_of
from calibrant._jobs.plan import Plan
from calibrant._jobs.reading import summarise_files
from calibrant._jobs.reference import as_the_reference_ran, checked, ready, reference_source
from calibrant._jobs.repair import repairs
from calibrant._jobs.runners import runner_for
from calibrant._jobs.scoring import summarise_models
from calibrant._jobs.sequential import until_settled
from calibrant._jobs.sources import Source, sources_of
from calibrant._report import export
from calibrant._report.evaluation import Evaluation, evaluation_of

P = ParamSpec("P")


def carry_out(plan: Plan, command: str | None = None, show: Callable[[Evaluation], object] | None = None) -> Evaluation:
    """The result, with its gates. All that can be refused without a model is refused first.

    Reports, which name the `command`, are saved before the result is shown, and it is shown even if that fails.
    """
    losses, groups = (
        resolve(DEFAULT_LOSSES if plan.losses is None else plan.losses),
        class_groups_of(plan.class_groups, plan.part(ReadOptions)),
    )
    criteria = Criteria(losses, plan.part(EvaluationOptions), asked=SliceRequest.of(plan.by), class_groups=groups)
    SketchSpec.of(plan.sketch, plan.seed)  # which refuses a bad size before the data is read
    reference = reference_source(plan.reference, plan.part(ModelOptions), plan.part(ReadOptions))
    sources = sources_of(plan.sources, as_the_reference_ran(plan.part(ModelOptions), reference), plan.part(ReadOptions))
    for flag, margin in (("--fail-if-worse", plan.fail_if_worse), ("--require-no-worse", plan.require_no_worse)):
        if margin is not None and len(sources) < 2:
            raise CalibrantError(f"{flag} needs a baseline first and then a candidate")
    reports = {path.resolve(): path for path in plan.report_paths()}.values()
    with ExitStack() as stack:
        for path in reports:
            stack.enter_context(
                claimed(
                    path, inputs_of([*sources, *filter(None, [reference])], [*plan.data_files(), *plan.group_files()])
                )
            )
            export.renderer(path)
        stores: dict[Source | None, Checkpoint] = {}  # the reference's is under None, as it may be a source too
        if plan.checkpoint is not None:
            folder = Path(os.path.expanduser(plan.checkpoint))
            stores = {source: Checkpoint(folder / str(index)) for index, source in enumerate(sources)}
            stores |= {} if reference is None else {None: Checkpoint(folder / "reference")}
        for store in stores.values():
            stack.enter_context(store.held())
        found, more = _found(plan, sources, reference, criteria, stores)
        result = evaluation_of(found, plan.part(GateOptions))
        commands = Frozen(repairs(result.models, sources, plan))
        result = replace(result, settings=Frozen({**result.settings, **more}), repairs=commands)
        if show is not None:
            stack.callback(show, result)
        settings = {**result.settings, "command": command} if command else result.settings
        for path in reports:
            replace(result, settings=settings).report(path)
    return result


def _found(
    plan: Plan,
    sources: list[Source],
    reference: Source | None,
    criteria: Criteria,
    stores: dict[Source | None, Checkpoint],
) -> tuple[Conclusion, dict[str, object]]:
    """With any settings that the run adds."""
    data = (
        None
        if plan.data is None
        else data_for(sources, plan.data_files(), plan.part(ReadOptions), reference, Wanted(criteria.asked))
    )
    with runner_for(plan.part(Workers)) as runner:
        if data is None:
            return conclude(summarise_files(sources, criteria.losses, runner, reference, criteria.asked), criteria), {}
        found = checked(reference, sources, data, runner, plan.sketch, plan.seed)
        if plan.until_settled:
            return until_settled(sources, data, criteria, plan.margin, plan.seed, runner, found, plan.part(GateOptions))
        with ready(found, data, runner, stores.get(None)) as purpose:
            summary = summarise_models(sources, data, criteria.losses, runner, stores, purpose)
    return conclude(summary, criteria), {}


def _with_the_arguments_of(make: Callable[P, Plan]) -> Callable[P, Evaluation]:
    """So that the Plan's fields, declared once, are what editors and `help` show for `run`."""
    signature = inspect.signature(make).replace(return_annotation=Evaluation)

    def run(*args: P.args, **kwargs: P.kwargs) -> Evaluation:
        """All that `calibrant evaluate` does, with its options as arguments: `--until-settled` is `until_settled=True`.

        `sources` is one source, a list of them, or a mapping from names to them. Each is a path, or a string as on the
        command line. With `data` they are models, and otherwise files of scores. A repeated flag takes a list, and
        `--loss` is `loss` or, as elsewhere, `losses`. A gate that fails raises nothing: see the result's `gate`.
        A script that uses `workers` must call this under `if __name__ == "__main__":`.
        """
        if "loss" in kwargs and "losses" not in kwargs:
            kwargs["losses"] = kwargs.pop("loss")
        signature.bind(*args, **kwargs)
        return carry_out(make(*args, **kwargs))

    run.__dict__["__signature__"], run.__qualname__ = signature, "run"
    return run


run = _with_the_arguments_of(Plan)
