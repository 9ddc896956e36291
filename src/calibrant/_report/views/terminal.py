"""The terminal view: the first screen and, on request, every table."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from calibrant._core.results import Result
from calibrant._report.blocks import LabelledText, Note, Screen, Section, Sentences, TextTable
from calibrant._report.formatting import format_count, sanitise
from calibrant._report.screen.compose import compose_screen
from calibrant._report.sections.build import DIAGNOSTICS, build_gate, build_sections

_MAX_LABEL_WIDTH = 24
_MIN_LABEL_COLUMN_WIDTH = 10
_COLUMN_GAP = 2
_REPORT_HINT = ", --report r.html"


def make_console(*, stderr: bool = False) -> Console:
    """Return a console that prints text as it is, without Rich's markup, emoji or highlighting."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], object]]:
    """Show a bar on standard error if that is a terminal, and yield the function that sets the share done."""
    from rich import progress

    console = make_console(stderr=True)
    name = progress.TextColumn("{task.description}", markup=False)
    columns = name, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(sanitise(label), total=1)
        yield lambda share: bar.update(task, completed=share)


def show_table(console: Console, table: TextTable) -> None:
    """Print a table under its title, in a narrower form if it has one and does not fit.

    The columns of words wrap first, and those of figures only if that is not enough.
    """
    if table.title:
        console.print(Text("\n" + table.title, "bold"))
    while table.narrower is not None and sum(table.widths) + _COLUMN_GAP * len(table.header) - 1 > console.width:
        table = table.narrower

    grid = Table(box=None, pad_edge=False, header_style="dim")
    for index, name in enumerate(table.header):
        grid.add_column(name, justify="left" if index < table.label_columns or not name else "right", overflow="fold")
    figure_columns = list(zip(table.header, *table.rows, strict=True))[table.label_columns :]
    figures_width = sum(max(map(len, column)) + _COLUMN_GAP for column in figure_columns)
    for column in grid.columns[table.label_columns :]:
        column.no_wrap = figures_width + _MIN_LABEL_COLUMN_WIDTH * table.label_columns < console.width
    for index, row in enumerate(table.rows):
        style = "italic" if table.is_total(index) else None
        grid.add_row(*map(Text, row), style="red" if table.is_flagged(index) else style)
    console.print(Padding.indent(grid, 1))


def show_sentences(console: Console, rows: Iterable[LabelledText], label_width: int | None = None) -> None:
    """Print sentences, each beside its label or, if it has none, a dash."""
    grid = Table.grid(padding=(0, _COLUMN_GAP))
    grid.add_column(style="cyan", overflow="fold", min_width=label_width, max_width=_MAX_LABEL_WIDTH)
    grid.add_column(overflow="fold")
    for label, text in rows:
        grid.add_row(Text(label or "-"), Text(text))
    console.print(Padding.indent(grid, 1))


def _show_sections(console: Console, sections: Sequence[Section]) -> None:
    """Print the sections' tables, sentences and notes. Plots and quotations are left out."""
    label_width = None  # Sentences that have no title line up with those before them.
    for section in sections:
        if section.title:
            console.print(Text("\n" + section.title, "bold"))
        for block in section.blocks:
            if isinstance(block, TextTable):
                show_table(console, block)
            elif isinstance(block, Sentences):
                if block.title:
                    console.print(Text("\n" + block.title, "bold"))
                if block.title or section.title:
                    label_width = min(max(len(label) for label, _ in block.rows), _MAX_LABEL_WIDTH)
                show_sentences(console, block.rows, label_width)
            elif isinstance(block, Note) and block.is_command:
                console.print(Text("   " + block.text, "bold"), soft_wrap=True)  # in one line, so that it can be copied
            elif isinstance(block, Note):
                console.print(Text("\n" + block.text, "dim"))


def _show_screen(console: Console, screen: Screen, *, has_details: bool) -> None:
    console.print(Text(screen.answer, "bold"))
    for table in screen.tables:
        if not table.title:  # A title brings its own blank line.
            console.print()
        show_table(console, table)
    console.print()
    for note in screen.notes:
        console.print(Text.assemble(("Note: ", "yellow"), note))
    if step := screen.next_step:
        # A command stays in one line, so that it can be copied.
        console.print(Text.assemble(("Next: ", "cyan"), step.text), soft_wrap=step.is_command)
    more = f"{format_count(screen.more_notes, 'more note')}: --details" if screen.more_notes else "More: --details"
    footer = screen.sample if has_details else f"{screen.sample} {more}"
    if not has_details and len(f"{footer}{_REPORT_HINT}") <= console.width:
        footer += _REPORT_HINT
    console.print(Text(footer, "dim"))


def show_result(console: Console, result: Result, *, details: bool = False) -> None:
    """Print the first screen and, with `details`, all else but what the command writes to standard error."""
    _show_screen(console, compose_screen(result), has_details=details)
    if details:
        _show_sections(console, [each for each in build_sections(result, "details") if each.key not in DIAGNOSTICS])


def render_text(result: Result, *, details: bool) -> str:
    """Return the terminal view in 80 columns, with any gates and, in the details, every warning and source."""
    buffer = io.StringIO()
    console = Console(file=buffer, width=80, color_system=None, force_jupyter=False)
    show_result(console, result, details=details)
    if details:
        _show_sections(console, [each for each in build_sections(result, "details") if each.key in DIAGNOSTICS])
    elif result.gate is not None:
        _show_sections(console, [build_gate(result.gate)])
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
