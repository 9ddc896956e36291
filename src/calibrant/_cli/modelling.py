"""`calibrant fit`, `calibrant sample` and `calibrant calibrate`."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

from calibrant._base.errors import CalibrantError
from calibrant._base.options import EvaluationOptions, ModelOptions, ReadOptions
from calibrant._cli.flags import AsJson, Force, ModelSource, OptionalDataFiles, Output, Seed
from calibrant._cli.output import print_json, print_source, print_status

if TYPE_CHECKING:
    from calibrant._calibration.logit_map import LogitMap
    from calibrant._calibration.model import CalibratedModel, Repair
    from calibrant._core.results import ModelResult
    from calibrant._jobs.sources import Source
    from calibrant._models.fitting import FitReport
    from calibrant._text.model import TokenModel


def fit(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Strings: lines, a table with weights, or JSON Lines.")],
    *,
    output: Output,
    force: Force = False,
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
    from calibrant._base.outputs import claim_output
    from calibrant._files.data.reading import TrainingData
    from calibrant._jobs.inputs import list_inputs
    from calibrant._jobs.user_losses import load_user_losses
    from calibrant._models.ngram.model import NGram

    with claim_output(output, list_inputs([], [file]), force=force):
        data = TrainingData(file, read_options)
        model = NGram.fit(
            data.outcomes,
            data.weights,
            order=order,
            unit=unit,
            smoothing=smoothing,
            alpha=alpha,
            loss=load_user_losses(loss)[0],
            iterations=iterations,
            recalibrated=recalibrated,
        )
        print_source(file, data.source, data.notes)
        model.save(output, force=force)
    if as_json:
        print_json(model.fit_report)
    else:
        print(f"{model!r}\n{_describe_fit(model.fit_report, recalibrated=recalibrated)}")
    print_status("saved", output)


def _describe_fit(report: FitReport, *, recalibrated: bool) -> str:
    """Return a line on the training loss and, if there were refits, on where it began and how the fit ended."""
    text = f"Training {report.loss} loss: {report.objective[-1]:.4f}"
    refits = len(report.objective) - 1
    if refits == 0:
        return text
    text += f", from {report.objective[0]:.4f}"
    if recalibrated:
        return f"{text}; calibrate it before use"
    return f"{text}; {'converged' if report.converged else 'not converged'} after {refits} refits"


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
    from calibrant._report.formatting import sanitise

    source = Source.parse(model, ModelOptions(), read_options)
    loaded = None if source.is_language_model() else source.load()
    if loaded is None or not can_sample(loaded.model):
        raise CalibrantError(
            f"{model} is not a model of whole outcomes; generate from a language model in its own runtime"
        )
    outcomes = loaded.model.sample(count, rng=seed)
    print_source(source.name, loaded.source, loaded.notes)
    if as_json:
        print_json(outcomes)
    else:
        print("".join(f"{sanitise(outcome)}\n" for outcome in outcomes), end="")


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
    force: Force = False,
    data: OptionalDataFiles = None,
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
    model_options: ModelOptions,
    read_options: ReadOptions,
) -> None:
    """Repair a model's calibration, with a certificate where one can be had.

    For a table of a classifier's predictions it also prints the audit, before and after.
    """
    from calibrant._base.outputs import claim_output
    from calibrant._calibration.calibrate import DEFAULT_SAMPLES
    from calibrant._files.tabular.class_groups import read_class_groups
    from calibrant._jobs.inputs import list_inputs
    from calibrant._jobs.repairs.fitting import fit_map_to_file
    from calibrant._jobs.sources import parse_one_source
    from calibrant._report.formatting import sanitise

    source = parse_one_source(model, model_options, read_options)
    if model_options.first_tokens:
        raise CalibrantError("a model of first tokens cannot be saved; calibrate it in Python")
    certificate_options = {"buckets": buckets, "alpha1": alpha1, "alpha2": alpha2, "max_length": max_length}
    if data is None and (any(certificate_options.values()) or method == "paper"):
        raise CalibrantError("a certificate needs held-out draws; give them with --data")
    groups = read_class_groups(class_groups, read_options)
    input_files = [*(data or ()), *([class_groups] if class_groups else ())]

    repaired: LogitMap | CalibratedModel | TokenModel
    audits = None
    with claim_output(output, list_inputs([source], input_files), force=force):
        if data is None:
            repaired, origin, audits = fit_map_to_file(
                source,
                temperature_only=method == "temperature",
                class_bias=class_bias,
                groups=groups,
                floor=floor,
                seed=seed,
                with_audits=not as_json,
            )
            print_source(source.name, origin.source, origin.notes)
        else:
            repaired = _calibrate_model(
                source,
                data,
                read_options,
                **certificate_options,
                delta=delta,
                method=method,
                samples=model_options.samples or DEFAULT_SAMPLES,
                rng=seed,
                class_bias=class_bias,
                class_groups=groups,
                floor=floor,
            )
        repaired.save(output, force=force)
    _show_repair(repaired, as_json=as_json)
    if audits is not None:
        _show_audits(source.name, *audits)
    if data is None and not as_json:
        print(f"\nNext: calibrant apply {shlex.quote(sanitise(output))} NEW_FILE -o REPAIRED_FILE")
    print_status("saved", output)


def apply(
    map_file: Annotated[str, typer.Argument(metavar="MAP", help="A map that `calibrant calibrate` saved.")],
    file: Annotated[str, typer.Argument(metavar="FILE", help="Predictions, logits, responses or candidates.")],
    *,
    output: Output,
    force: Force = False,
    read_options: ReadOptions,
) -> None:
    """Write a file again with repaired probabilities. It needs no labels.

    Classes are matched by name, and the other columns are kept. The ending of the output sets its format: .csv, .tsv,
    .jsonl or .parquet, or for arrays .npz or .npy.
    """
    from calibrant._base.outputs import claim_output
    from calibrant._files.models.saved import read_map
    from calibrant._jobs.inputs import list_inputs
    from calibrant._jobs.repairs.applying import apply_to_file

    with claim_output(output, list_inputs([], [map_file, file]), force=force):
        origin = apply_to_file(read_map(map_file), file, output, read_options)
    print_source(file, origin.source, origin.notes)
    print_status("saved", output)


def _calibrate_model(
    source: Source, data_files: list[str], read_options: ReadOptions, **options: Any
) -> CalibratedModel | TokenModel:
    """Load a model, and return it calibrated on held-out data. The options are those of `calibrant.calibrate`."""
    from calibrant._calibration.calibrate import calibrate as calibrate_in_python
    from calibrant._files.data.reading import Data
    from calibrant._jobs.inputs import read_data_for

    held_out = Data.concat(read_data_for([source], data_files, read_options))
    model, provenance, notes = source.load()
    print_source(source.name, replace(provenance, data=held_out.source), notes + held_out.notes)
    # Which overload applies is known only now, and the function itself refuses options that do not suit the model.
    calibrate_any = cast("Callable[..., CalibratedModel | TokenModel]", calibrate_in_python)
    columns = {"counts": held_out.counts, "probs": held_out.probs, "documents": held_out.documents}
    columns["sample_weight"] = held_out.sample_weights
    return calibrate_any(model, held_out.outcomes_for(model), **columns, **options)


def _show_repair(repaired: LogitMap | CalibratedModel | TokenModel, *, as_json: bool) -> None:
    """Print the certificate of a model of whole outcomes, or else the map of the logits."""
    from calibrant._calibration.model import CalibratedModel
    from calibrant._text.model import TokenModel

    if isinstance(repaired, CalibratedModel):
        if as_json:
            print_json({"certificate": repaired.certificate, "repair": repaired.repair})
        else:
            _show_certificate(repaired)
        return
    logit_map = repaired.logit_map if isinstance(repaired, TokenModel) else repaired
    assert logit_map is not None
    if as_json:
        print_json({"certificate": None, "map": logit_map})
    else:
        _show_map(logit_map)


def _show_certificate(model: CalibratedModel) -> None:
    certificate = model.certificate
    repair = model.repair
    text = f"alpha1 = {certificate.alpha1:.4f}, alpha2 = {certificate.alpha2:.4f}, delta = {certificate.delta:g}"
    if certificate.uncovered:
        text += f", but for up to {certificate.uncovered:.3%} of the true mass"
    print(f"Certificate: {text}")
    _show_gain(repair)
    print(f"Moved {repair.distance:.3f} in l1 distance, in {repair.groups} groups")
    if certificate.padding:
        print(f"About {certificate.padding:.1%} of the mass is padding, as group sizes were sampled")


def _show_gain(repair: Repair | LogitMap) -> None:
    from calibrant._calibration.gain import describe_gain

    print(f"Held-out log loss: {repair.loss_before:.4f} before, {repair.loss_after:.4f} after")
    if repair.gain is not None:
        print(describe_gain(repair.gain))


def _show_audits(name: str, before: ModelResult, after: ModelResult) -> None:
    from calibrant._report.sections.audit_text import describe_audits
    from calibrant._report.views import terminal

    console = terminal.make_console()
    console.print(f"\nAs it stands, on {before.observations:,} held-out rows", style="bold")
    terminal.show_sentences(console, describe_audits(name, before, EvaluationOptions.tolerance))
    console.print("\nRepaired by a trial fit that did not see them", style="bold")
    terminal.show_sentences(console, describe_audits(name, after, EvaluationOptions.tolerance))


def _show_map(logit_map: LogitMap) -> None:
    if logit_map.floor is not None:
        print(f"Every outcome gets at least {logit_map.floor:g}; {logit_map.floored:,} target(s) had less.")
        print("Both losses have that floor, so the gain leaves out what it mends, which may be an infinite loss.")
    _show_gain(logit_map)
    if logit_map.scale != 1:
        print(f"The scores are first multiplied by {logit_map.scale:.4g}")
    print(f"Slopes from {min(logit_map.slopes):.3f} to {max(logit_map.slopes):.3f} (1 is no change)")
    if logit_map.biases is None:
        print("The map does not change the order of the outcomes.")
    else:
        biases = logit_map.biases
        print(f"Biases from {min(biases):.3f} to {max(biases):.3f} for {len(biases):,} classes")
        print("Biases can change the likeliest class.")
    print("The saved map is fitted to the held-out part too, so judge it on other data.")
