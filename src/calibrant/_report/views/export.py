"""A result as LaTeX, CSV and records, and as a file of whichever kind its name asks for."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from calibrant._analysis.metrics import BITS_PER_BYTE, KL
from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._base.storage import write_text
from calibrant._core.results import Estimate, Result, Slice
from calibrant._report import numbers
from calibrant._report.blocks import Section, Sentences, TextTable
from calibrant._report.sections import verdict
from calibrant._report.sections.build import DIAGNOSTICS, sections_of
from calibrant._report.views.markdown import markdown

_LATEX = {
    **{char: "\\" + char for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # after \\ these would be read as its arguments
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


Record: TypeAlias = dict[str, str | float | None]


def records(result: Result) -> list[Record]:
    """One row for each estimate. A row with `minus` is the difference between two models.

    With slices or classes there are also the columns `by` and `value`, which are empty for the pooled figures.
    A gate's check has the basis "gate", and a mean of 1 if it passed and 0 if it failed.
    """
    rows = _records(result)
    for check in result.gate.checks if result.gate is not None else ():
        outcome = Estimate(math.nan if check.passed is None else float(check.passed))
        rows.append(_record(check.model, None, check.name, "gate", outcome))
    if "by" not in result.settings:
        return rows
    found: list[Record] = [row | {"by": None, "value": None} for row in rows]
    found += [row | {"by": item.by, "value": item.value} for item in result.slices for row in _records(item)]

    for mean in result.slice_means:
        found.append(_record(mean.model, mean.minus, mean.loss, "unweighted", mean.unweighted))
        found[-1] |= {"by": mean.by, "value": None}
    for name, model in result.models.items():
        for by, own in (("class group", model.classes.groups), ("class", model.classes.items)) if model.classes else ():
            found += [
                _record(name, None, "observed / expected", "raw", row.ratio) | {"by": by, "value": row.name}
                for row in own
            ]
    return found


def _record(model: str, minus: str | None, loss: str, basis: str, found: Estimate, winner: str | None = None) -> Record:
    return {"model": model, "minus": minus, "loss": loss, "basis": basis, **vars(found), "winner": winner}


def _records(result: Result | Slice) -> list[Record]:
    rows: list[tuple[str, str | None, str, str, Estimate | None, str | None]] = []
    for name, model in result.models.items():
        for figure in ("kl", "total_variation", "top1_agreement") if model.reference else ():
            rows.append((name, None, figure, "raw", getattr(model.reference, figure), None))
        for loss, item in model.losses.items():
            rows += [(name, None, loss, basis, value, None) for basis, value in vars(item).items()]
        rows.append((name, None, "perplexity", "raw", model.perplexity, None))
        rows.append((name, None, BITS_PER_BYTE.name, "raw", model.bits_per_byte, None))
        others = {key: value for key, value in model.metrics.items() if key not in (KL.name, BITS_PER_BYTE.name)}
        rows += [(name, None, key, "raw", value, None) for key, value in others.items()]
    for pair in result.comparisons:
        if pair.basis != "raw":
            rows.append((pair.a, pair.b, pair.loss, "raw", pair.raw_difference, None))
        rows.append((pair.a, pair.b, pair.loss, pair.basis, pair.difference, pair.winner))
    return [
        _record(model, minus, loss, basis, estimate, winner)
        for model, minus, loss, basis, estimate, winner in rows
        if estimate is not None
    ]


def as_csv(result: Result) -> str:
    """The records as CSV. Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def cell(value: str | float | None) -> str | float:
        if isinstance(value, str):
            return re.sub(r"^(?=\s*[-=+@])", "'", numbers.safe(value))
        return "" if value is None or math.isnan(value) else value

    rows, buffer = records(result), io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([list(rows[0]), *([cell(value) for value in row.values()] for row in rows)])
    return buffer.getvalue()


def _tables_in(section: Section) -> Iterator[TextTable]:
    """Yield a section's tables, each with a title. Quotations are left out, as the data may be in any script."""
    for block in section.blocks:
        if isinstance(block, Section):
            yield from _tables_in(block)
        elif isinstance(block, TextTable):
            yield replace(block, title=block.title or section.title)


def latex(result: Result) -> str:
    """Return the report's tables for the booktabs package, after its gates, warnings and sources as comments."""

    def text(value: str) -> str:
        return "".join(_LATEX.get(char, char) for char in value)

    def row(cells: tuple[str, ...]) -> str:
        return " & ".join(re.sub(r"(^|(?<=\()|(?<= to ))-(?=\d|inf)", "$-$", text(cell)) for cell in cells) + r" \\"

    sections = sections_of(result, "report")
    lines = [f"% {text(verdict.levels(result))}"]
    for section in (section for section in sections if section.key in DIAGNOSTICS):
        sentences = (row for block in section.blocks if isinstance(block, Sentences) for row in block.rows)
        lines += [f"% {text(': '.join(filter(None, (section.title, *row))))}" for row in sentences]
    for table in (table for section in sections for table in _tables_in(section)):
        columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{text(table.title)}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", row(table.header), r"\midrule"]
        lines += [*map(row, table.rows), r"\bottomrule"]
        lines += [r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def _html(result: Result) -> str:
    from calibrant._report.views.page import page

    return page(result)


def renderer(path: PathLike) -> Callable[[Result], str]:
    """The view that a file's ending asks for."""
    views: dict[str, Callable[[Result], str]] = {
        ".html": _html,
        ".md": markdown,
        ".tex": latex,
        ".csv": as_csv,
        ".json": lambda result: json.dumps(result.to_dict(), indent=2, allow_nan=False),
    }
    if (suffix := Path(path).suffix.lower()) not in views:
        raise CalibrantError(f"cannot tell what kind of report {path} should be; end its name with {', '.join(views)}")
    return views[suffix]


def save(result: Result, path: PathLike) -> None:
    write_text(path, renderer(path)(result))
