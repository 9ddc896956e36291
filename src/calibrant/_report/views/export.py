"""A result as LaTeX, CSV and records, and as a file of whichever kind its name asks for."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from calibrant._analysis.metrics import BITS_PER_BYTE, KL
from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._base.ownership import refuse_to_lose
from calibrant._base.storage import write_text
from calibrant._core.results import Estimate, ModelResult, Result, Slice
from calibrant._report.blocks import Row, Sentences, TextTable
from calibrant._report.excerpts import without_excerpts
from calibrant._report.formatting import sanitise
from calibrant._report.sections import verdict
from calibrant._report.sections.build import DIAGNOSTICS, build_sections
from calibrant._report.views.markdown import render_markdown

Record: TypeAlias = dict[str, str | float | None]

_LATEX_ESCAPES = {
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
_MINUS_SIGN = re.compile(r"(^|(?<=\()|(?<= to ))-(?=\d|inf)")


def list_records(result: Result) -> list[Record]:
    """Return one row for each estimate. A row with `minus` is the difference between two models.

    With slices or classes there are also the columns `by` and `value`, which are empty for the pooled figures.
    A gate's check has the basis "gate", and a mean of 1 if it passed and 0 if it failed.
    """
    pooled = list(_list_estimates(result))
    if result.gate is not None:
        for check in result.gate.checks:
            outcome = Estimate(math.nan if check.passed is None else float(check.passed))
            record = _make_record(check.model, check.name, outcome, basis="gate")
            pooled.append(record | {"by": check.by} if check.by else record)
    if "by" not in result.settings:
        return pooled

    records: list[Record] = [record | {"by": record.get("by"), "value": None} for record in pooled]
    for part in result.slices:
        records += [record | {"by": part.by, "value": part.value} for record in _list_estimates(part)]
    for mean in result.slice_means:
        record = _make_record(mean.model, mean.loss, mean.unweighted, basis="unweighted", minus=mean.minus)
        records.append(record | {"by": mean.by, "value": None})
    for name, model in result.models.items():
        if model.classes is None:
            continue
        for by, rows in (("class group", model.classes.groups), ("class", model.classes.items)):
            for row in rows:
                records.append(_make_record(name, "observed / expected", row.ratio) | {"by": by, "value": row.name})
    return records


def _make_record(
    model: str,
    loss: str,
    estimate: Estimate,
    *,
    basis: str = "raw",
    minus: str | None = None,
    winner: str | None = None,
) -> Record:
    """Return one row of the export. `loss` names any figure, and `minus` is the model subtracted in a difference."""
    return {"model": model, "minus": minus, "loss": loss, "basis": basis, **vars(estimate), "winner": winner}


def _list_model_estimates(model: ModelResult) -> Iterator[tuple[str, str, Estimate | None]]:
    """Yield (name, basis, estimate) for each figure of a model. The basis is "raw", "calibrated" or "certified"."""
    if model.reference:
        yield "kl", "raw", model.reference.kl
        yield "total_variation", "raw", model.reference.total_variation
        yield "top1_agreement", "raw", model.reference.top1_agreement
    for name, loss in model.losses.items():
        for basis, estimate in vars(loss).items():
            yield name, basis, estimate
    yield "perplexity", "raw", model.perplexity
    yield BITS_PER_BYTE.name, "raw", model.bits_per_byte
    for name, estimate in model.metrics.items():
        if name not in (KL.name, BITS_PER_BYTE.name):
            yield name, "raw", estimate


def _list_estimates(result: Result | Slice) -> Iterator[Record]:
    """Yield a record for each figure of each model, and then for each difference."""
    for name, model in result.models.items():
        for loss, basis, estimate in _list_model_estimates(model):
            if estimate is not None:
                yield _make_record(name, loss, estimate, basis=basis)
    for pair in result.comparisons:
        if pair.basis != "raw" and pair.raw_difference is not None:
            yield _make_record(pair.a, pair.loss, pair.raw_difference, minus=pair.b)
        if pair.difference is not None:
            yield _make_record(pair.a, pair.loss, pair.difference, basis=pair.basis, minus=pair.b, winner=pair.winner)


def render_csv(result: Result) -> str:
    """Return the records as CSV. Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def format_cell(value: str | float | None) -> str | float:
        if isinstance(value, str):
            return re.sub(r"^(?=\s*[-=+@])", "'", sanitise(value))
        return "" if value is None or math.isnan(value) else value

    records = list_records(result)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(records[0].keys())
    writer.writerows(map(format_cell, record.values()) for record in records)
    return buffer.getvalue()


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(char, char) for char in text)


def _render_latex_table(table: TextTable, caption: str) -> list[str]:
    """Return the lines of a table in the style of the booktabs package."""

    def render_row(cells: Row) -> str:
        return " & ".join(_MINUS_SIGN.sub("$-$", _escape_latex(cell)) for cell in cells) + r" \\"

    alignments = "l" * table.label_columns + "r" * (len(table.header) - table.label_columns)
    return [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        render_row(table.header),
        r"\midrule",
        *map(render_row, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
        "",
    ]


def render_latex(result: Result) -> str:
    """Return the tables for the booktabs package, after the gates, warnings and sources as comments.

    No passage is quoted, as the data may be in a script that LaTeX cannot set.
    """
    comments = [verdict.explain_intervals(result)]
    lines = []
    for section in build_sections(result, "paper"):
        for block in section.blocks:
            if isinstance(block, TextTable):
                lines += _render_latex_table(block, block.title or section.title)
            elif isinstance(block, Sentences) and section.key in DIAGNOSTICS:
                comments.append(section.title)
                comments += [f"  {label}: {text}" if label else f"  {text}" for label, text in block.rows]
    return "\n".join([*(f"% {_escape_latex(comment)}" for comment in comments), *lines])


def _render_html(result: Result) -> str:
    from calibrant._report.views.page import render_page

    return render_page(result)


def _render_json(result: Result) -> str:
    return json.dumps(result.to_dict(), indent=2, allow_nan=False)


_RENDERERS = {
    ".html": _render_html,
    ".md": render_markdown,
    ".tex": render_latex,
    ".csv": render_csv,
    ".json": _render_json,
}


def find_renderer(path: PathLike) -> Callable[[Result], str]:
    """Return the function that renders the format that a file's ending asks for, and refuse an unknown ending."""
    suffix = Path(path).suffix.lower()
    if suffix not in _RENDERERS:
        endings = ", ".join(_RENDERERS)
        raise CalibrantError(f"cannot tell what kind of report {path} should be; end its name with {endings}")
    return _RENDERERS[suffix]


def save_report(result: Result, path: PathLike, *, excerpts: bool | None, force: bool) -> None:
    """Write a report. Unless `excerpts` says otherwise, the formats that are made to be published quote no data."""
    render = find_renderer(path)
    refuse_to_lose(path, force=force)
    if excerpts is None:
        excerpts = render not in (render_markdown, render_latex)
    write_text(path, render(result if excerpts else without_excerpts(result)))
