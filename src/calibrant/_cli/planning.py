"""`calibrant plan` and `calibrant losses`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from calibrant._base.errors import CalibrantError, check_fraction, quote
from calibrant._base.options import EvaluationOptions, ModelOptions, ReadOptions
from calibrant._cli.flags import AsJson, LossNames
from calibrant._cli.output import print_json, print_source, print_warnings

if TYPE_CHECKING:
    from calibrant._analysis.compare.planning import SampleSize
    from calibrant._core.losses import Loss
    from calibrant._core.results import Comparison
    from calibrant.theory import Bound

_SIZE_HELP = "The number of outcomes: 50000, 5e4 or 50257^1024."
Delta = Annotated[float, typer.Option(help="The chance of failure.")]
Alpha1 = Annotated[float, typer.Option(help="How far a level's mass may fall short; 0 is exact calibration.")]
MaxProbability = Annotated[float, typer.Option(help="A bound on every probability, which loglog needs.")]
_MAX_DIGITS = 1_000_000
_SIZE = re.compile(r"(?P<base>\d{1,300}(?:\.\d{1,300})?(?:e\+?\d{1,4})?)(?:(?:\^|\*\*)(?P<power>\d{1,7}))?")
_DIGIT_SEPARATOR = re.compile(r"[_ ]|,(?=\d{3}\b)")


def _parse_domain_size(text: str) -> int:
    """Return a size such as "5e4" or "50257^1024" as an integer, which may be far beyond the range of a float."""
    if match := _SIZE.fullmatch(_DIGIT_SEPARATOR.sub("", text.lower())):
        base = Decimal(match["base"])
        power = int(match["power"] or 1)
        if base >= 2 and base == base.to_integral_value() and (base.adjusted() + 1) * power <= _MAX_DIGITS:
            return int(int(base) ** power)
    raise CalibrantError(
        f"--domain-size is {quote(text)}; "
        "write a whole number from 2 to a million digits, such as 50000, 5e4 or 50257^1024"
    )


def _format_bound(bound: Bound, gap: Bound | None = None) -> str:
    """Return a bound as a table's cell.

    `gap` is the lower bound on the difference in loss that this bound rests on. If that is vacuous and this one has no
    value, it is shown as vacuous too.
    """
    if bound.vacuous or (bound.value is None and gap is not None and gap.vacuous):
        return "vacuous"
    if bound.value is None:
        return "n/a"
    return f"{bound.value:,}" if isinstance(bound.value, int) and bound.value < 1e12 else f"{bound.value:.3g}"


def _show_table(
    title: str,
    header: tuple[str, ...],
    rows: Sequence[tuple[str, ...]],
    *,
    notes: Sequence[tuple[str, str]] = (),
    label_columns: int = 1,
) -> None:
    """Print a table, and under it each distinct note."""
    from calibrant._report.blocks import TextTable
    from calibrant._report.views import terminal

    console = terminal.make_console()
    terminal.show_table(console, TextTable(title, header, rows, label_columns=label_columns))
    if notes:
        console.print()
        terminal.show_sentences(console, list(dict.fromkeys(notes)))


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
    from calibrant._core.losses import DEFAULT_LOSSES, resolve_losses
    from calibrant._jobs.user_losses import load_user_losses

    chosen = resolve_losses(load_user_losses(loss_names or DEFAULT_LOSSES) if pilot else loss_names or DEFAULT_LOSSES)
    names = tuple(loss.name for loss in chosen)
    if pilot and not (domain_size or precision or distance):
        _plan_from_pilot(pilot, chosen, read_options, delta=delta, power=power, difference=difference, as_json=as_json)
        return
    if pilot or domain_size is None or (precision is None) == (distance is None):
        raise CalibrantError("give either a pilot's files, or --domain-size with one of --precision and --distance")

    size = _parse_domain_size(domain_size)
    assumed: dict[str, Any] = {"alpha1": alpha1, "max_probability": max_probability}
    options: dict[str, Any] = {"delta": delta, "form": form, **assumed}
    gaps = {}
    if precision is not None:
        bounds = {name: theory.samples_for_precision(name, size, precision, **options) for name in names}
        aim = f"a mean loss within {precision:g}"
        assumption = "independent draws and a calibrated model"
    else:
        assert distance is not None
        bounds = {name: theory.samples_for_distance(name, size, distance, **options) for name in names}
        if form == "sharp":
            gaps = {name: theory.strong_properness(name, size, distance, **assumed) for name in names}
        aim = f"the truth to beat a model at distance {distance:g}"
        assumption = "independent draws and, but for log loss, a calibrated model"
    if as_json:
        print_json({"format": 1, "samples": bounds})
        return
    _show_table(
        f"Samples for {aim}, with probability {1 - delta:g}",
        ("loss", "method", "samples"),
        [(name, bound.method, _format_bound(bound, gaps.get(name))) for name, bound in bounds.items()],
        notes=[*((name, bound.note) for name, bound in bounds.items() if bound.note), ("assumes", assumption)],
        label_columns=2,
    )


def _plan_from_pilot(
    files: list[str],
    losses: list[Loss],
    read_options: ReadOptions,
    *,
    delta: float,
    power: float,
    difference: float | None,
    as_json: bool,
) -> None:
    """Print how many documents each pair of models needs for a verdict, going by their scores in a pilot."""
    from calibrant._analysis.compare.planning import documents_needed
    from calibrant._analysis.criteria import Criteria
    from calibrant._checks.result import build_result
    from calibrant._jobs.reading import summarise_files
    from calibrant._jobs.runners import Runner
    from calibrant._jobs.sources import parse_sources

    check_fraction("--power", power)
    check_fraction("--delta", delta)
    if len(files) < 2 or not (difference is None or difference > 0):
        raise CalibrantError("a pilot needs the scores of at least two models, and --difference must be positive")
    criteria = Criteria.of(losses, EvaluationOptions(confidence=1 - delta), metric_names=())
    summary = summarise_files(parse_sources(files, ModelOptions(), read_options), criteria, Runner())
    pilot = build_result(summary, criteria)
    for name, model in pilot.models.items():
        print_source(name, model.source)
    print_warnings(pilot.warnings)

    level = criteria.level.bonferroni(math.comb(len(pilot.models), 2))  # to hold for all pairs at once
    sizes = [
        (pair, documents_needed(pair, pilot.models[pair.a].documents, level, power, difference))
        for pair in pilot.comparisons
    ]
    if not as_json:
        _show_sample_sizes(sizes, power)
        return
    records = [
        {
            "a": pair.a,
            "b": pair.b,
            "loss": pair.loss,
            "settled": size.settled,
            "documents": size.documents,
            "more_documents": size.more_documents,
            "note": size.note,
        }
        for pair, size in sizes
    ]
    print_json({"format": 1, "power": power, "comparisons": records})


def _show_sample_sizes(sizes: list[tuple[Comparison, SampleSize]], power: float) -> None:
    """Print how many documents each pair needs in all, and how many more than the pilot has."""
    from calibrant._report.formatting import MISSING, sanitise

    rows = []
    for pair, size in sizes:
        total = more = MISSING
        if size.documents is not None:
            total = f"{size.documents:,}"
            more = "settled" if size.settled and not size.more_documents else f"{size.more_documents:,}"
        rows.append((pair.loss, sanitise(f"{pair.a} - {pair.b}"), total, more))
    notes = [(pair.loss, sanitise(size.note)) for pair, size in sizes if size.note]
    title = f"Documents for a verdict, with probability {power:g}"
    _show_table(title, ("loss", "pair", "in all", "more"), rows, notes=notes, label_columns=2)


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
    from calibrant._core.losses import list_loss_names, resolve_losses
    from calibrant._report.views import terminal

    size = _parse_domain_size(domain_size)
    chosen = resolve_losses(loss_names or list_loss_names())

    def compute_guarantees(name: str, calibration_error: float) -> dict[str, Bound]:
        options: dict[str, Any] = {"alpha1": calibration_error, "max_probability": max_probability}
        return {
            "gap": theory.strong_properness(name, size, distance, **options),
            "samples_for_precision": theory.samples_for_precision(name, size, precision, delta=delta, **options),
            "samples_for_distance": theory.samples_for_distance(name, size, distance, delta=delta, **options),
        }

    exact = {loss.name: compute_guarantees(loss.name, 0.0) for loss in chosen}
    approximate = {loss.name: compute_guarantees(loss.name, alpha1) for loss in chosen}
    if as_json:
        advice = {loss.name: loss.advice for loss in chosen}
        print_json({"format": 1, "exact": exact, "approximate": approximate, "advice": advice})
        return
    header = ("loss", f"least gap at l1 {distance:g}", f"samples for ±{precision:g}", "samples to show the gap")
    tables = {"Exactly calibrated models": exact, f"Models calibrated to alpha1 = {alpha1:g}": approximate}
    for title, table in tables.items():
        rows = []
        for name, guarantees in table.items():
            gap, for_precision, for_distance = guarantees.values()
            rows.append((name, _format_bound(gap), _format_bound(for_precision), _format_bound(for_distance, gap)))
        _show_table(f"{title}, N = {domain_size}", header, rows)
    console = terminal.make_console()
    console.print("\nn/a: a condition fails; `calibrant plan --loss NAME` says which.\n\nWhen to pick each")
    terminal.show_sentences(console, [(loss.name, loss.advice or "") for loss in chosen])
