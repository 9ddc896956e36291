"""`calibrant plan` and `calibrant losses`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from calibrant._cli.flags import AsJson, Losses
from calibrant._cli.output import print_json, tell
from calibrant._errors import CalibrantError, check_fraction, quote
from calibrant._files.options import Reading

if TYPE_CHECKING:
    from calibrant.theory import Bound

_SIZE_HELP = "The number of outcomes: 50000, 5e4 or 50257^1024."
Delta = Annotated[float, typer.Option(help="The chance of failure.")]
Alpha1 = Annotated[float, typer.Option(help="How far a level's mass may fall short; 0 is exact calibration.")]
MaxProbability = Annotated[float, typer.Option(help="A bound on every probability, which loglog needs.")]
_MOST_DIGITS = 1_000_000


def parse_size(text: str) -> int:
    """A domain size, which may be far beyond the range of a float."""
    match = re.fullmatch(
        r"(\d{1,300}(?:\.\d{1,300})?(?:e\+?\d{1,4})?)(?:(?:\^|\*\*)(\d{1,7}))?",
        re.sub(r"[_ ]|,(?=\d{3}\b)", "", text.lower()),
    )
    base, power = (Decimal(match[1]), int(match[2] or 1)) if match else (Decimal(0), 1)
    if base < 2 or base != base.to_integral_value() or (base.adjusted() + 1) * power > _MOST_DIGITS:
        raise CalibrantError(
            f"--domain-size is {quote(text)}; "
            "write a whole number from 2 to a million digits, such as 50000, 5e4 or 50257^1024"
        )
    return int(int(base) ** power)


def _cell(bound: Bound) -> str:
    if bound.value is None or bound.vacuous:
        return "vacuous" if bound.vacuous or "vacuous" in bound.note else "n/a"
    return f"{bound.value:,}" if isinstance(bound.value, int) and bound.value < 1e12 else f"{bound.value:.3g}"


def _show(
    title: str, header: tuple[str, ...], rows: Sequence[tuple[str, ...]], notes: list[tuple[str, str]], labels: int = 1
) -> None:
    from calibrant._report import tables, terminal

    out = terminal.console()
    terminal.show_table(out, tables.TextTable(title, header, rows, labels))
    if notes:
        out.print()
        terminal.show_sentences(out, list(dict.fromkeys(notes)))


def plan(
    pilot: Annotated[
        list[str] | None, typer.Argument(metavar="[PILOT]...", help="Two or more files of a pilot's scores.")
    ] = None,
    *,
    losses: Losses = None,
    domain_size: Annotated[str | None, typer.Option(metavar="N", help=_SIZE_HELP)] = None,
    precision: Annotated[float | None, typer.Option(metavar="GAMMA", help="The error allowed in a mean loss.")] = None,
    distance: Annotated[
        float | None, typer.Option(metavar="EPS", help="The l1 distance from the truth to detect.")
    ] = None,
    delta: Delta = 0.05,
    alpha1: Alpha1 = 0.0,
    max_probability: MaxProbability = 1.0,
    form: Annotated[
        Literal["sharp", "paper"], typer.Option(help="The sharpest valid bound, or the paper's.")
    ] = "sharp",
    power: Annotated[float, typer.Option(help="With a pilot: the chance of finding the difference.")] = 0.8,
    difference: Annotated[
        float | None, typer.Option(help="With a pilot: the difference to find. By default the pilot's.")
    ] = None,
    as_json: AsJson = False,
    how: Reading,
) -> None:
    """Say how many samples are needed: by the theory's guarantees, or going by a pilot."""
    from calibrant import theory
    from calibrant._losses import DEFAULT_LOSSES, resolve

    names = tuple(loss.name for loss in resolve(losses or DEFAULT_LOSSES))
    if pilot and not (domain_size or precision or distance):
        return _from_pilot(pilot, names, delta, power, difference, as_json, how)
    if pilot or domain_size is None or (precision is None) == (distance is None):
        raise CalibrantError("give either a pilot's files, or --domain-size with one of --precision and --distance")
    size, goal = parse_size(domain_size), distance if precision is None else precision
    assert goal is not None
    needed: Any = theory.samples_for_distance if precision is None else theory.samples_for_precision
    bounds = {
        name: needed(name, size, goal, delta=delta, alpha1=alpha1, max_probability=max_probability, form=form)
        for name in names
    }
    if as_json:
        return print_json({"format": 1, "samples": bounds})
    aim = f"the truth to beat a model at distance {goal:g}" if precision is None else f"a mean loss within {goal:g}"
    rows = [(name, bound.method, _cell(bound)) for name, bound in bounds.items()]
    notes = [(name, bound.note) for name, bound in bounds.items() if bound.note]
    notes.append(
        (
            "assumes",
            "independent draws" + (" and, but for log loss," if precision is None else " and") + " a calibrated model",
        )
    )
    return _show(f"Samples for {aim}, with probability {1 - delta:g}", ("loss", "method", "samples"), rows, notes, 2)


def _from_pilot(
    files: list[str],
    names: tuple[str, ...],
    delta: float,
    power: float,
    difference: float | None,
    as_json: bool,
    how: Reading,
) -> None:
    from calibrant._analysis.conclude import Options, conclude
    from calibrant._analysis.planning import documents_needed
    from calibrant._jobs.options import Running
    from calibrant._jobs.runners import Runner
    from calibrant._jobs.sources import parse_all
    from calibrant._jobs.summaries import summarise_files
    from calibrant._losses import resolve
    from calibrant._report.words import safe

    check_fraction("--power", power)
    check_fraction("--delta", delta)
    if len(files) < 2 or not (difference is None or difference > 0):
        raise CalibrantError("a pilot needs the scores of at least two models, and --difference must be positive")
    result = conclude(
        summarise_files(parse_all(files, Running(), how), names, Runner()), Options(resolve(names), 1 - delta)
    )
    needs = list(documents_needed(result, power, difference))
    for warning in result.warnings:
        tell("warning", warning)
    if as_json:
        return print_json({"format": 1, "power": power, "comparisons": needs})
    rows = [
        (
            need.loss,
            safe(f"{need.a} - {need.b}"),
            "n/a" if need.documents is None else f"{need.documents:,}",
            "settled"
            if need.settled and not need.more_documents
            else "n/a"
            if need.more_documents is None
            else f"{need.more_documents:,}",
        )
        for need in needs
    ]
    notes = [(need.loss, safe(need.note)) for need in needs if need.note]
    return _show(
        f"Documents for a verdict, with probability {power:g}", ("loss", "pair", "in all", "more"), rows, notes, 2
    )


def losses(
    *,
    names: Losses = None,
    domain_size: Annotated[str, typer.Option(metavar="N", help=_SIZE_HELP)] = "50000",
    distance: Annotated[float, typer.Option(metavar="EPS", help="An l1 distance from the truth.")] = 0.5,
    precision: Annotated[float, typer.Option(metavar="GAMMA", help="The error allowed in a mean loss.")] = 0.1,
    delta: Delta = 0.05,
    alpha1: Annotated[float, typer.Option(help="The calibration error for the second table.")] = 0.005,
    max_probability: MaxProbability = 1.0,
    as_json: AsJson = False,
) -> None:
    """List the losses, with their guarantees on a domain (the paper's Tables 1 and 2)."""
    from calibrant import theory
    from calibrant._losses import catalogue, resolve

    size, found = parse_size(domain_size), resolve(names or catalogue())

    def guarantees(name: str, slack: float) -> dict[str, Bound]:
        options = {"alpha1": slack, "max_probability": max_probability}
        return {
            "gap": theory.strong_properness(name, size, distance, **options),  # type: ignore[arg-type]
            "samples_for_precision": theory.samples_for_precision(name, size, precision, delta=delta, **options),  # type: ignore[arg-type]
            "samples_for_distance": theory.samples_for_distance(name, size, distance, delta=delta, **options),  # type: ignore[arg-type]
        }

    tables = {
        key: {loss.name: guarantees(loss.name, slack) for loss in found}
        for key, slack in (("exact", 0.0), ("approximate", alpha1))
    }
    if as_json:
        return print_json({"format": 1, **tables, "advice": {loss.name: loss._advice for loss in found}})
    header = ("loss", f"least gap at l1 {distance:g}", f"samples for ±{precision:g}", "samples to show the gap")
    for title, table in zip(
        ("Exactly calibrated models", f"Models calibrated to alpha1 = {alpha1:g}"), tables.values(), strict=True
    ):
        _show(
            f"{title}, N = {domain_size}",
            header,
            [(name, *map(_cell, row.values())) for name, row in table.items()],
            [],
        )
    from calibrant._report import terminal

    out = terminal.console()
    out.print("\nn/a: a condition fails; `calibrant plan --loss NAME` says which.\n\nWhen to pick each")
    return terminal.show_sentences(out, [(loss.name, loss._advice) for loss in found])
