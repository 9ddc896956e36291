"""`calibrant plan` and `calibrant losses`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from calibrant._base.errors import CalibrantError, check_fraction, quote
from calibrant._base.options import EvaluationOptions, ModelOptions, ReadOptions
from calibrant._cli.flags import AsJson, LossNames
from calibrant._cli.output import print_json, tell, warn

if TYPE_CHECKING:
    from calibrant._analysis.compare.planning import SampleSize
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


def _cell(bound: Bound, gap: Bound | None = None) -> str:
    """A bound in a table. One that rests on a vacuous bound on the `gap` is vacuous too."""
    if bound.vacuous or (bound.value is None and gap is not None and gap.vacuous):
        return "vacuous"
    if bound.value is None:
        return "n/a"
    return f"{bound.value:,}" if isinstance(bound.value, int) and bound.value < 1e12 else f"{bound.value:.3g}"


def _show(
    title: str, header: tuple[str, ...], rows: Sequence[tuple[str, ...]], notes: list[tuple[str, str]], labels: int = 1
) -> None:
    from calibrant._report.blocks import TextTable
    from calibrant._report.views import terminal

    out = terminal.console()
    terminal.show_table(out, TextTable(title, header, rows, labels))
    if notes:
        out.print()
        terminal.show_sentences(out, list(dict.fromkeys(notes)))


def plan(
    pilot: Annotated[list[str] | None, typer.Argument(metavar="[PILOT]...", help="A pilot's files of scores.")] = None,
    *,
    loss_names: LossNames = None,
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
    difference: Annotated[float | None, typer.Option(help="With a pilot: what to find, if not its own.")] = None,
    as_json: AsJson = False,
    read_options: ReadOptions,
) -> None:
    """Say how many samples are needed: by the theory's guarantees, or going by a pilot."""
    from calibrant import theory
    from calibrant._core.losses import DEFAULT_LOSSES, resolve

    names = tuple(loss.name for loss in resolve(loss_names or DEFAULT_LOSSES))
    if pilot and not (domain_size or precision or distance):
        return _from_pilot(pilot, names, delta, power, difference, as_json, read_options)
    if pilot or domain_size is None or (precision is None) == (distance is None):
        raise CalibrantError("give either a pilot's files, or --domain-size with one of --precision and --distance")
    size, goal = parse_size(domain_size), distance if precision is None else precision
    assert goal is not None
    needed: Callable[..., Bound] = theory.samples_for_distance if precision is None else theory.samples_for_precision
    candidate: dict[str, Any] = {"alpha1": alpha1, "max_probability": max_probability}
    bounds = {name: needed(name, size, goal, delta=delta, form=form, **candidate) for name in names}
    if as_json:
        return print_json({"format": 1, "samples": bounds})
    aim = f"the truth to beat a model at distance {goal:g}" if precision is None else f"a mean loss within {goal:g}"
    gaps = {}
    if distance is not None and form == "sharp":
        gaps = {name: theory.strong_properness(name, size, distance, **candidate) for name in names}
    rows = [(name, bound.method, _cell(bound, gaps.get(name))) for name, bound in bounds.items()]
    notes = [(name, bound.note) for name, bound in bounds.items() if bound.note]
    scope = "and, but for log loss," if precision is None else "and"
    notes.append(("assumes", f"independent draws {scope} a calibrated model"))
    return _show(f"Samples for {aim}, with probability {1 - delta:g}", ("loss", "method", "samples"), rows, notes, 2)


def _from_pilot(
    files: list[str],
    names: tuple[str, ...],
    delta: float,
    power: float,
    difference: float | None,
    as_json: bool,
    read_options: ReadOptions,
) -> None:
    from calibrant._analysis.compare.planning import documents_needed
    from calibrant._analysis.criteria import Criteria
    from calibrant._checks.result import build_result
    from calibrant._jobs.reading import summarise_files
    from calibrant._jobs.runners import Runner
    from calibrant._jobs.sources import sources_of
    from calibrant._report.numbers import safe
    from calibrant._report.sections.verdict import how_read

    check_fraction("--power", power)
    check_fraction("--delta", delta)
    if len(files) < 2 or not (difference is None or difference > 0):
        raise CalibrantError("a pilot needs the scores of at least two models, and --difference must be positive")
    criteria = Criteria.of(names, EvaluationOptions(confidence=1 - delta))
    pilot = build_result(summarise_files(sources_of(files, ModelOptions(), read_options), criteria, Runner()), criteria)
    for name, model in pilot.models.items():
        if model.source is not None:
            tell("read", f"{name}: {how_read(model.source)}")
    warn(pilot.warnings)
    records, rows, notes = [], [], []
    level = criteria.level.shared(math.comb(len(pilot.models), 2))
    for pair in pilot.comparisons:
        need = documents_needed(pair, pilot.models[pair.a].documents, level, power, difference)
        note = need.note
        figures = {"settled": need.settled, "documents": need.documents, "more_documents": need.more_documents}
        records.append({"a": pair.a, "b": pair.b, "loss": pair.loss, **figures, "note": note})
        rows.append((pair.loss, safe(f"{pair.a} - {pair.b}"), *_need_cells(need)))
        if note:
            notes.append((pair.loss, safe(note)))
    if as_json:
        return print_json({"format": 1, "power": power, "comparisons": records})
    title = f"Documents for a verdict, with probability {power:g}"
    return _show(title, ("loss", "pair", "in all", "more"), rows, notes, 2)


def _need_cells(need: SampleSize) -> tuple[str, str]:
    if need.documents is None:
        return "n/a", "n/a"
    return f"{need.documents:,}", "settled" if need.settled and not need.more_documents else f"{need.more_documents:,}"


def losses(
    *,
    loss_names: LossNames = None,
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
    from calibrant._core.losses import catalogue, resolve
    from calibrant._report.views import terminal

    size, found = parse_size(domain_size), resolve(loss_names or catalogue())

    def guarantees(name: str, slack: float) -> dict[str, Bound]:
        options: dict[str, Any] = {"alpha1": slack, "max_probability": max_probability}
        return {
            "gap": theory.strong_properness(name, size, distance, **options),
            "samples_for_precision": theory.samples_for_precision(name, size, precision, delta=delta, **options),
            "samples_for_distance": theory.samples_for_distance(name, size, distance, delta=delta, **options),
        }

    tables = {
        key: {loss.name: guarantees(loss.name, slack) for loss in found}
        for key, slack in (("exact", 0.0), ("approximate", alpha1))
    }
    if as_json:
        return print_json({"format": 1, **tables, "advice": {loss.name: loss.advice for loss in found}})
    header = ("loss", f"least gap at l1 {distance:g}", f"samples for ±{precision:g}", "samples to show the gap")
    titles = "Exactly calibrated models", f"Models calibrated to alpha1 = {alpha1:g}"
    for title, table in zip(titles, tables.values(), strict=True):
        rows = []
        for name, row in table.items():
            gap, for_precision, for_distance = row.values()
            rows.append((name, _cell(gap), _cell(for_precision), _cell(for_distance, gap)))
        _show(f"{title}, N = {domain_size}", header, rows, [])
    out = terminal.console()
    out.print("\nn/a: a condition fails; `calibrant plan --loss NAME` says which.\n\nWhen to pick each")
    return terminal.show_sentences(out, [(loss.name, loss.advice or "") for loss in found])
