"""`calibrant score`: one model's scores as a file, by way of a checkpoint beside it."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from calibrant._base.errors import CalibrantError
from calibrant._base.options import ModelOptions, ReadOptions, Workers
from calibrant._base.outputs import claimed
from calibrant._core.batch import Origin
from calibrant._core.fields import SliceRequest
from calibrant._core.losses import resolve
from calibrant._core.reference import SketchSpec
from calibrant._files.tabular.fields import Wanted
from calibrant._jobs.checkpoints import Checkpoint
from calibrant._jobs.inputs import data_for, inputs_of
from calibrant._jobs.plan import Saving
from calibrant._jobs.reference import Live, as_the_reference_ran, checked, ready, reference_source
from calibrant._jobs.runners import runner_for
from calibrant._jobs.scoring import save_scores
from calibrant._jobs.sources import one_source


def save(plan: Saving, note: Callable[[str], object]) -> tuple[str, Origin]:
    """The model's name, and what is to be said of its scores."""
    running, how, keep, data, output = (
        plan.part(ModelOptions),
        plan.part(ReadOptions),
        plan.keep_distribution,
        plan.data,
        plan.output,
    )
    keeping, reference = SketchSpec.of(plan.sketch, plan.seed), reference_source(plan.reference, running, how)
    if keep and reference is not None:
        raise CalibrantError(
            "scores are kept as a reference or set against one; give --keep-distribution or --reference"
        )
    if plan.sketch is not None and not keep and reference is None:
        raise CalibrantError("--sketch is the size of a reference; give --keep-distribution or --reference")
    source, losses = one_source(plan.model, as_the_reference_ran(running, reference), how), resolve(plan.losses or ())
    checkpoint = Checkpoint(Path(f"{output}.parts"))
    with (
        claimed(output, inputs_of([source, *filter(None, [reference])], data)),
        checkpoint.held(),
        ExitStack() as stack,
    ):
        dataset = data_for([source], data, how, reference, Wanted(SliceRequest.of(plan.by), short=True))
        if keep and not source.scores_tokens():
            raise CalibrantError(
                "--keep-distribution is for a language model, token by token; a table is a reference as it stands"
            )
        if count := len(checkpoint.finished()):
            note(f"found {count} finished shard(s) in {checkpoint.folder}")
        runner = stack.enter_context(runner_for(plan.part(Workers)))
        found = checked(reference, [source], dataset, runner, plan.sketch, plan.seed)
        store = Checkpoint(checkpoint.folder / "reference") if isinstance(found, Live) else None
        if store is not None:
            stack.enter_context(store.held())
        purpose = keeping if keep else stack.enter_context(ready(found, dataset, runner, store))
        origin = save_scores(source, dataset, losses, runner, output, checkpoint, purpose)
        for own in filter(None, (store, checkpoint)):
            own.clear()
    return source.name, origin
