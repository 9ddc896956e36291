"""`calibrant fit`, `calibrant sample` and `calibrant calibrate`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer

from calibrant._base.errors import CalibrantError
from calibrant._base.options import EvaluationOptions, ModelOptions, ReadOptions
from calibrant._cli.flags import AsJson, MaybeData, ModelSource, Output, Seed
from calibrant._cli.output import print_json, tell, warn

if TYPE_CHECKING:
    from calibrant._calibration.logit_map import LogitMap
    from calibrant._calibration.model import CalibratedModel
    from calibrant._core.provenance import Provenance
    from calibrant._core.results import ModelResult


def _say_how_read(name: str, source: Provenance, notes: tuple[str, ...]) -> None:
    from calibrant._report.sections.verdict import how_read

    tell("read", f"{name}: {how_read(source)}")
    warn(notes)


def fit(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Strings: lines, a table with weights, or JSON Lines.")],
    *,
    output: Output,
    order: Annotated[int, typer.Option(help="From 1 to 6.")] = 3,
    unit: Annotated[Literal["char", "word"], typer.Option(help="What a symbol is.")] = "char",
    loss: Annotated[str, typer.Option(metavar="NAME", help="The loss to minimise.")] = "log",
    smoothing: Annotated[float, typer.Option(help="The strength of Witten-Bell smoothing; 0 is none.")] = 1.0,
    alpha: Annotated[float, typer.Option(help="Raise each weight to this power, as the paper does.")] = 1.0,
    iterations: Annotated[int, typer.Option(help="The most refits.")] = 200,
    recalibrated: Annotated[
        bool, typer.Option("--recalibrated", help="Minimise the loss left after calibrate.")
    ] = False,
    as_json: AsJson = False,
    read_options: ReadOptions,
) -> None:
    """Fit an n-gram model of strings under a loss."""
    from calibrant._base.outputs import claimed
    from calibrant._files.data.columns import Use
    from calibrant._files.data.reading import Streamed, read_data
    from calibrant._jobs.inputs import inputs_of
    from calibrant._models.ngram.model import NGram

    with claimed(output, inputs_of([], [file])):
        data = Streamed(read_data([file], read_options, Use.TRAINING))
        of_this_kind = partial(NGram.fit, order=order, unit=unit, smoothing=smoothing, alpha=alpha)
        model = of_this_kind(data.outcomes, data.weights, loss=loss, iterations=iterations, recalibrated=recalibrated)
        _say_how_read(file, data.source, data.notes)
        model.save(output)
    report = model.fit_report
    if as_json:
        print_json(report)
    else:
        state = "converged" if report.converged else "not converged"
        state = "calibrate it before use" if recalibrated else f"{state} after {len(report.objective) - 1} refits"
        progress = f", from {report.objective[0]:.4f}; {state}" if len(report.objective) > 1 else ""
        print(f"{model!r}\nTraining {report.loss} loss: {report.objective[-1]:.4f}{progress}")
    tell("saved", output)


def sample(
    model: ModelSource,
    *,
    count: Annotated[int, typer.Option("-n", "--count", min=0, help="How many.")] = 20,
    seed: Annotated[int | None, typer.Option(min=0, help="The random seed.")] = None,
    as_json: AsJson = False,
    read_options: ReadOptions,
) -> None:
    """Print samples from a saved model, an ARPA file or a table, one a line."""
    from calibrant._jobs.sources import Source
    from calibrant._models.protocols import can_sample
    from calibrant._report.numbers import safe

    source = Source.parse(model, ModelOptions(), read_options)
    found = None if source.is_language_model() else source.load()
    if found is None or not can_sample(found.model):
        raise CalibrantError(
            f"{model} is not a model of whole outcomes; generate from a language model in its own runtime"
        )
    outcomes = found.model.sample(count, rng=seed)
    _say_how_read(source.name, found.source, found.notes)
    if as_json:
        print_json(outcomes)
    else:
        print("".join(f"{safe(outcome)}\n" for outcome in outcomes), end="")


def calibrate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="hf:ID, a GGUF or ARPA file, a saved model, a table or, without --data, logits or predictions.",
        ),
    ],
    *,
    output: Output,
    data: MaybeData = None,
    buckets: Annotated[int | None, typer.Option(help="Buckets of equal mass. By default, more for more data.")] = None,
    alpha1: Annotated[float | None, typer.Option(help="The relative error to certify.")] = None,
    alpha2: Annotated[float | None, typer.Option(help="The mass that may be overestimated by more.")] = None,
    delta: Annotated[float, typer.Option(help="The chance that the certificate is false.")] = 0.05,
    max_length: Annotated[int | None, typer.Option(help="Bound the domain to strings of this many characters.")] = None,
    method: Annotated[
        Literal["default", "paper", "temperature"],
        typer.Option(help="paper: for tables. temperature: for logits."),
    ] = "default",
    class_bias: Annotated[
        bool, typer.Option("--class-bias", help="For logits: also fit a bias for each class.")
    ] = False,
    class_groups: Annotated[
        str | None, typer.Option(metavar="FILE", help=EvaluationOptions.declared()["class_groups"].help)
    ] = None,
    floor: Annotated[float | None, typer.Option(help="For logits: the least probability of any outcome.")] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
    running: ModelOptions,
    read_options: ReadOptions,
) -> None:
    """Repair a model's calibration, with a certificate where one can be had.

    For a table of a classifier's predictions it also prints the audit, before and after.
    """
    from calibrant._base.outputs import claimed
    from calibrant._calibration import calibrate as repair
    from calibrant._calibration.logit_map import LogitMap
    from calibrant._calibration.model import CalibratedModel
    from calibrant._files.data.reading import Data
    from calibrant._files.tabular.class_groups import class_groups_of
    from calibrant._jobs.inputs import inputs_of, read_data_for
    from calibrant._jobs.mapping import audits_of_table, map_of_file
    from calibrant._jobs.sources import one_source
    from calibrant._text.model import TokenModel

    source = one_source(model, running, read_options)
    if running.first_tokens:
        raise CalibrantError("a model of first tokens cannot be saved; calibrate it in Python")
    made: LogitMap | CalibratedModel | TokenModel
    claim = {"buckets": buckets, "alpha1": alpha1, "alpha2": alpha2, "max_length": max_length}
    if data is None and (any(claim.values()) or method == "paper"):
        raise CalibrantError("a certificate needs held-out draws; give them with --data")
    groups, audits = class_groups_of(class_groups, read_options), None
    with claimed(output, inputs_of([source], [*(data or ()), *filter(None, [class_groups])])):
        if data is None:
            fit = partial(
                LogitMap.fit, temperature_only=method == "temperature", rng=seed, class_bias=class_bias, floor=floor
            )
            made, origin = map_of_file(source, fit, groups)
            _say_how_read(source.name, cast("Provenance", origin.source), origin.notes)
            if not as_json and os.path.isfile(source.where):
                audits = audits_of_table(source, fit, groups)
        else:
            held_out, (base, read, notes) = Data.concat(read_data_for([source], data, read_options)), source.load()
            _say_how_read(source.name, replace(read, data=held_out.source), notes + held_out.notes)
            if held_out.documents is not None and not isinstance(base, TokenModel):
                warn(["the data has documents, but the certificate holds only if its rows are independent draws"])
            either_kind = cast(Callable[..., CalibratedModel | TokenModel], repair.calibrate)  # it checks the flags
            draws = {"outcomes": held_out.outcomes_for(base), "counts": held_out.counts, "probs": held_out.probs}
            samples = running.samples or repair.DEFAULT_SAMPLES
            made = either_kind(
                base,
                **draws,
                **claim,
                delta=delta,
                method=method,
                samples=samples,
                rng=seed,
                class_bias=class_bias,
                class_groups=groups,
                floor=floor,
            )
        made.save(output)
    mapping = made.logit_map if isinstance(made, TokenModel) else made
    if isinstance(mapping, CalibratedModel):
        _show_certificate(mapping, as_json)
    elif mapping is not None:
        if audits is not None:
            _show_audits(source.name, *audits)
        _show_map(mapping, as_json)
    tell("saved", output)


def _show_certificate(made: CalibratedModel, as_json: bool) -> None:
    claim, repair = made.certificate, made.repair
    if as_json:
        return print_json({"certificate": claim, "repair": repair})
    scope = f", but for up to {claim.uncovered:.3%} of the true mass" if claim.uncovered else ""
    print(f"Certificate: alpha1 = {claim.alpha1:.4f}, alpha2 = {claim.alpha2:.4f}, delta = {claim.delta:g}{scope}")
    print(f"Held-out log loss: {repair.loss_before:.4f} before, {repair.loss_after:.4f} after")
    print(f"Moved {repair.distance:.3f} in l1 distance, in {repair.groups} groups")
    if claim.padding:
        print(f"About {claim.padding:.1%} of the mass is padding, as group sizes were sampled")
    return None


def _show_audits(name: str, before: ModelResult, after: ModelResult) -> None:
    from calibrant._report.sections import audit_text
    from calibrant._report.views import terminal

    out, tolerance = terminal.console(), EvaluationOptions.tolerance
    out.print("As it stands", style="bold")
    terminal.show_sentences(out, list(audit_text.of_model(name, before, tolerance)))
    out.print(f"\nRepaired, on {after.observations:,} rows that a trial fit did not see", style="bold")
    terminal.show_sentences(out, list(audit_text.of_model(name, after, tolerance)))
    out.print()


def _show_map(mapping: LogitMap, as_json: bool) -> None:
    if as_json:
        return print_json({"certificate": None, "map": mapping})
    print(f"Held-out log loss: {mapping.loss_before:.4f} before, {mapping.loss_after:.4f} after")
    print(f"Slopes from {min(mapping.slopes):.3f} to {max(mapping.slopes):.3f} (1 is no change)")
    if mapping.floor is not None:
        print(f"Every outcome gets at least {mapping.floor:g}, in both losses; {mapping.floored:,} target(s) had less")
    if mapping.biases is None:
        return print("The map keeps each position's order. It has no certificate; audit it on new data.")
    print(f"Biases from {min(mapping.biases):.3f} to {max(mapping.biases):.3f} for {len(mapping.biases):,} classes")
    return print(
        "Biases can change the likeliest class. The map has no certificate; audit it on new data with --by class."
    )
