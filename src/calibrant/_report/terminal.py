"""The terminal view: the ranking and the verdict in words and, on request, every table."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from string import ascii_uppercase

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from calibrant._core.results import Result
from calibrant._report import audit_words, guide, numbers, ranking, tables, where, words
from calibrant._report.text_table import TextTable

_AUDIT_ROWS = 18
_DIVERGENCES = 2
_SLICE_ROWS = 12
_LABEL = 24


def console(*, stderr: bool = False) -> Console:
    """A console that takes no text for markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], object]]:
    """A bar on a terminal's standard error, and the function that sets the share done."""
    from rich import progress

    out = console(stderr=True)
    name = progress.TextColumn("{task.description}", markup=False)
    columns = name, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=out, transient=True, disable=not out.is_terminal) as bar:
        task = bar.add_task(numbers.safe(label), total=1)
        yield lambda share: bar.update(task, completed=share)


def show_table(out: Console, table: TextTable, *, first: bool = False) -> None:
    """Print a table under its title. Words wrap; figures are never cut."""
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for index, name in enumerate(table.header):
        grid.add_column(name, justify="left" if index < table.labels or not name else "right", overflow="fold")
    figures = sum(max(len(row[i]) for row in table.rows) + 2 for i in range(table.labels, len(table.header)))
    for column in grid.columns[table.labels :]:
        column.no_wrap = figures + 10 * table.labels < out.width
    for index, row in enumerate(table.rows, table.totals - len(table.rows)):
        grid.add_row(*map(Text, row), style="red" if table.is_flagged(row) else "italic" if index >= 0 else None)
    out.print(Text(table.title if first else "\n" + table.title, "bold"))
    out.print(Padding.indent(grid, 1))


def show_sentences(out: Console, rows: list[tuple[str, str]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="cyan", overflow="fold", max_width=_LABEL)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*map(Text, row))
    out.print(Padding.indent(grid, 1))


def _fits(table: TextTable, out: Console) -> bool:
    return sum(table.widths) + 2 * len(table.header) <= out.width


def show(result: Result, out: Console, *, details: bool = False) -> None:
    """Print the result, but for its warnings and gates."""
    labels, several = numbers.short_names(result.models), len(result.models) > 1
    if several:
        *wide, narrow = (ranking.table(result, labels, intervals) for intervals in (3, 2, 1))
        show_table(out, next((table for table in wide if _fits(table, out)), narrow), first=True)
    out.print(Text("\nVerdict" if several else "Verdict", "bold"))
    curve = ranking.curve(result)
    rows = [*([("curve", curve)] if curve else []), *words.verdicts(result, details=details)]
    width = max(len(label) for label, _ in rows)
    show_sentences(out, rows)
    for step in guide.next_steps(result):
        show_sentences(out, [("next".ljust(min(width, _LABEL)), step.text)])
        if step.command:
            out.print(Text("   " + step.command, "bold"), soft_wrap=True)  # so that it can be copied
    if details:
        return _show_details(result, out)
    if len(result.models) <= words.FEW:
        for table in where.all_tables(result, labels, _SLICE_ROWS, every=False):
            show_table(out, table)
    if not several and "by" not in result.settings:
        _show_audits(result, out)
    level, gap = f"{100 * result.confidence:g}%", "\n" if len(result.models) <= words.FEW else ""
    return out.print(
        Text(f"{gap}Intervals are {level}. --details shows every table; --report FILE.html draws them.", "dim")
    )


def _show_details(result: Result, out: Console) -> None:
    labels = numbers.short_names(result.models)
    summary = tables.summary(result, labels)
    too_wide = not all(_fits(table, out) for table in summary)
    if too_wide and len(labels) <= len(ascii_uppercase) and max(map(len, labels.values())) > 6:
        labels = dict(zip(labels, ascii_uppercase, strict=False))
        out.print(Text("\nIn the tables", "bold"))
        show_sentences(out, [(letter, numbers.safe(name)) for name, letter in labels.items()])
        summary = tables.summary(result, labels)
    for table in (*summary, *where.all_tables(result, labels, _SLICE_ROWS, every=False)):
        show_table(out, table)
    out.print(Text("\n" + words.levels(result), "dim"))
    _show_audits(result, out)


def _show_audits(result: Result, out: Console) -> None:
    for name, model in result.models.items():
        if (worst := tables.divergences(name, model.reference)) is not None:
            out.print(Text("\n" + worst.title, "bold"))
            lines = [(f"KL {kl}", f"{place}\nreference: {true}\nmodel: {own}") for place, true, own, kl in worst.rows]
            show_sentences(out, lines[:_DIVERGENCES])
        for title, audit in tables.audits(name, model).items():
            show_table(out, tables.audit(title, audit, _AUDIT_ROWS))
        rows = [
            (audit_words.span(bucket), named)
            for bucket in audit_words.flagged(model.calibration)[:3]
            if (named := audit_words.behind(bucket))
        ]
        if rows:
            out.print(Text(" Behind the worst buckets:", "dim"))
            show_sentences(out, rows)


def as_text(result: Result, *, details: bool) -> str:
    """The same view as plain text in 80 columns, with the warnings and the gates."""
    buffer = io.StringIO()
    out = Console(file=buffer, width=80, color_system=None, force_jupyter=False)
    show(result, out, details=details)
    for name, line in words.sources(result):
        out.print(Text(f"\nRead {name}: {line}"))
    for warning in result.warnings:
        out.print(Text(f"\nWarning: {numbers.safe(warning)}"))
    for outcome, reason in words.gate_lines(result):
        out.print(Text(f"\nGate {outcome}: {reason}"))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
