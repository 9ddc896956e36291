"""The terminal view: the ranking and the verdict in words and, on request, every table."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from calibrant._core.results import Result
from calibrant._report import numbers
from calibrant._report.blocks import Note, Section, Sentences, TextTable
from calibrant._report.sections import verdict
from calibrant._report.sections.build import DIAGNOSTICS, sections_of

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


def show_table(out: Console, table: TextTable) -> None:
    """Print a table under its title. Words wrap; figures are never cut."""
    while table.narrower is not None and sum(table.widths) + 2 * len(table.header) > out.width:
        table = replace(table.narrower, title=table.title)
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for index, name in enumerate(table.header):
        grid.add_column(name, justify="left" if index < table.labels or not name else "right", overflow="fold")
    figures = sum(max(len(row[i]) for row in table.rows) + 2 for i in range(table.labels, len(table.header)))
    for column in grid.columns[table.labels :]:
        column.no_wrap = figures + 10 * table.labels < out.width
    for index, row in enumerate(table.rows, table.totals - len(table.rows)):
        grid.add_row(*map(Text, row), style="red" if table.is_flagged(row) else "italic" if index >= 0 else None)
    if table.title:
        out.print(Text("\n" + table.title, "bold"))
    out.print(Padding.indent(grid, 1))


def show_sentences(out: Console, rows: Sequence[tuple[str, str]], label_width: int | None = None) -> None:
    """Print sentences, each beside its label."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="cyan", overflow="fold", min_width=label_width, max_width=_LABEL)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*map(Text, row))
    out.print(Padding.indent(grid, 1))


def _show_sections(out: Console, sections: Iterable[Section]) -> None:
    label_width = None  # Sentences that have no title line up with those before them.
    for index, section in enumerate(sections):
        if section.title:
            out.print(Text("\n" * bool(index) + section.title, "bold"))
        for block in section.blocks:
            if isinstance(block, TextTable):
                show_table(out, block)
            elif isinstance(block, Sentences):
                if block.title:
                    out.print(Text("\n" + block.title, "bold"))
                if block.title or section.title:
                    label_width = min(max(len(label) for label, _ in block.rows), _LABEL)
                show_sentences(out, block.rows, label_width)
            elif isinstance(block, Note) and block.is_command:
                out.print(Text("   " + block.text, "bold"), soft_wrap=True)  # in one line, so that it can be copied
            elif isinstance(block, Note):
                out.print(Text("\n" + block.text, "dim"))


def show(result: Result, out: Console, *, details: bool = False, diagnostics: bool = False) -> None:
    """Print the result. Its gates, warnings and sources are printed, last, only if `diagnostics` are wanted."""
    sections = sections_of(result, "details" if details else "answer")
    sections.sort(key=lambda section: section.key in DIAGNOSTICS)
    _show_sections(out, [section for section in sections if diagnostics or section.key not in DIAGNOSTICS])
    if not details:
        gap = "\n" if len(result.models) <= verdict.FEW else ""
        level = f"Intervals are {100 * result.confidence:g}%."
        out.print(Text(f"{gap}{level} --details shows every table; --report FILE.html draws them.", "dim"))


def as_text(result: Result, *, details: bool) -> str:
    """Return the same view as plain text in 80 columns, with the gates, the warnings and the sources."""
    buffer = io.StringIO()
    show(
        result,
        Console(file=buffer, width=80, color_system=None, force_jupyter=False),
        details=details,
        diagnostics=True,
    )
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
