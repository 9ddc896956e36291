"""`calibrant fit`, `calibrant sample` and `calibrant calibrate`."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import typer

from calibrant._cli.flags import AsJson, ModelSource, Output, Seed
from calibrant._cli.output import check_output, print_json, tell
from calibrant._errors import CalibrantError
from calibrant._files.options import Reading
from calibrant._jobs.options import Running


def fit(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Strings: one a line, a table with weights, or JSON Lines.")
    ],
    *,
    output: Output,
    order: Annotated[int, typer.Option(help="From 1 to 6.")] = 3,
    unit: Annotated[Literal["char", "word"], typer.Option(help="What a symbol is.")] = "char",
    loss: Annotated[str, typer.Option(metavar="NAME", help="The loss to minimise.")] = "log",
    smoothing: Annotated[float, typer.Option(help="The strength of Witten-Bell smoothing; 0 is none.")] = 1.0,
    alpha: Annotated[float, typer.Option(help="Raise each weight to this power, as the paper does.")] = 1.0,
    iterations: Annotated[int, typer.Option(help="The most refits.")] = 200,
    recalibrated: Annotated[
        bool, typer.Option("--recalibrated", help="Minimise the loss that remains after `calibrant calibrate`.")
    ] = False,
    as_json: AsJson = False,
    how: Reading,
) -> None:
    """Fit an n-gram model of strings under a loss."""
    from calibrant._files.data import Data, read_data
    from calibrant._models.ngram import NGram

    check_output(output, file)
    data = Data.concat(read_data(file, how, draws=False))
    for note in data.notes:
        tell("warning", note)
    model = NGram.fit(
        data.outcomes,
        data.weights,
        order=order,
        unit=unit,
        loss=loss,
        smoothing=smoothing,
        alpha=alpha,
        iterations=iterations,
        recalibrated=recalibrated,
    )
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
    how: Reading,
) -> None:
    """Print samples from a saved model or a table, one a line."""
    from calibrant._jobs.sources import HUB, Source
    from calibrant._report.words import safe

    source = Source.parse(model, Running(), how)
    found = None if source.where.startswith(HUB) else source.model()
    if found is None or not hasattr(found, "sample"):
        raise CalibrantError(
            f"{model} is not a model of whole outcomes; generate from a language model with transformers"
        )
    outcomes = found.sample(count, rng=seed)
    if as_json:
        print_json(outcomes)
    for outcome in () if as_json else outcomes:
        print(safe(outcome))


def calibrate(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A saved model, a table, hf:ID or, without --data, an .npz of logits."),
    ],
    *,
    output: Output,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Held-out draws: lines, a table, or JSON Lines.")
    ] = None,
    buckets: Annotated[
        int | None, typer.Option(help="Buckets of equal mass. By default they grow with the data.")
    ] = None,
    alpha1: Annotated[float | None, typer.Option(help="The relative error to certify.")] = None,
    alpha2: Annotated[float | None, typer.Option(help="The mass that may be overestimated by more.")] = None,
    delta: Annotated[float, typer.Option(help="The chance that the certificate is false.")] = 0.05,
    max_length: Annotated[int | None, typer.Option(help="Bound the domain to strings of this many characters.")] = None,
    method: Annotated[
        Literal["default", "paper", "temperature"],
        typer.Option(help="paper: Theorem 5, for tables. temperature: for logits."),
    ] = "default",
    seed: Seed = 0,
    as_json: AsJson = False,
    running: Running,
    how: Reading,
) -> None:
    """Repair a model's calibration, with a certificate where one can be had."""
    from calibrant._files.data import Data, read_data
    from calibrant._jobs.scoring import outcomes_for
    from calibrant._jobs.sources import Source
    from calibrant._models.calibration import DEFAULT_SAMPLES
    from calibrant._models.calibration import calibrate as repair

    source = Source.parse(model, running, how)
    check_output(output, data, source.where)
    if running.first_tokens:
        raise CalibrantError("a model of first tokens cannot be saved; calibrate it in Python")
    if data is None:
        if any((buckets, alpha1, alpha2, max_length, method == "paper")):
            raise CalibrantError("a certificate needs held-out draws; give them with --data")
        made = _map_of_logits(source.where, how, method == "temperature", seed)
    else:
        held_out = Data.concat(read_data(data, how))
        base = source.model()
        for note in held_out.notes:
            tell("warning", note)
        if held_out.documents is not None and not hasattr(base, "logit_map"):
            tell("warning", "the data has documents, but the certificate holds only if its rows are independent draws")
        options: dict[str, Any] = {
            "buckets": buckets,
            "alpha1": alpha1,
            "alpha2": alpha2,
            "max_length": max_length,
            **held_out.weighting,
        }
        made = repair(
            base,
            outcomes_for(base, held_out),
            **options,
            delta=delta,
            method=method,
            samples=running.samples or DEFAULT_SAMPLES,
            rng=seed,
        )
    made.save(output)
    mapping = getattr(made, "logit_map", made)
    if as_json:
        print_json(
            {"certificate": made.certificate, "repair": made.repair}
            if hasattr(made, "certificate")
            else {"certificate": None, "map": mapping}
        )
    else:
        print("\n".join(_certificate_lines(made) if hasattr(made, "certificate") else _map_lines(mapping)))
    tell("saved", output)


def _map_of_logits(path: str, how: Reading, temperature_only: bool, seed: int) -> Any:
    from calibrant._arrays import log
    from calibrant._files import arrays
    from calibrant._files.streams import opened
    from calibrant._models.logit_map import LogitMap

    refusal = CalibrantError("without --data, the source must be an .npz or .npy file of logits with targets")
    if path.startswith("hf:"):
        raise refusal
    with opened(path, how) as file:
        whole = arrays.whole_output(file, arrays.read_arrays(file)) if file.kind in ("zip", "npy") else None
        if whole is None:
            raise refusal
        values, targets, probabilities, notes = whole
        for note in notes:
            tell("warning", note)
        pairs = (
            (log(values[part]) if probabilities else values[part], targets[part])
            for part in arrays.chunks(values, small=True)
        )
        return LogitMap.fit(pairs, temperature_only=temperature_only, rng=seed)


def _certificate_lines(made: Any) -> list[str]:
    claim, repair = made.certificate, made.repair
    scope = f", but for up to {claim.uncovered:.3%} of the true mass" * bool(claim.uncovered)
    return [
        f"Certificate: alpha1 = {claim.alpha1:.4f}, alpha2 = {claim.alpha2:.4f}, delta = {claim.delta:g}{scope}",
        f"Held-out log loss: {repair.loss_before:.4f} before, {repair.loss_after:.4f} after",
        f"Moved {repair.distance:.3f} in l1 distance, in {repair.groups} groups",
        *[f"About {claim.padding:.1%} of the mass is padding, as group sizes were sampled"] * bool(claim.padding),
    ]


def _map_lines(mapping: Any) -> list[str]:
    return [
        f"Held-out log loss: {mapping.loss_before:.4f} before, {mapping.loss_after:.4f} after",
        f"Slopes from {min(mapping.slopes):.3f} to {max(mapping.slopes):.3f} (1 is no change)",
        "The map keeps each position's order. It has no certificate; audit it on new data.",
    ]
