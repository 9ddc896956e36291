"""Typer's plain `--help`, with the options and the commands grouped under their titles.

Typer groups them only in its Rich screen. At 80 columns that splits choices in mid-word, and takes 40% more lines.
"""

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

from calibrant._base.options import OptionGroup


def _write_groups(formatter: Any, entries: Iterable[tuple[Any, tuple[str, str] | None]]) -> None:
    """Write (parameter or command, line of help) pairs, grouped under their titles. A hidden one's line is None."""
    groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], OptionGroup.title: []}
    for entry, line in entries:
        is_argument = getattr(entry, "param_type_name", None) == "argument"
        title = "Arguments" if is_argument else getattr(entry, "rich_help_panel", None) or OptionGroup.title
        if line is not None:
            groups.setdefault(title, []).append(line)
    for title, lines in groups.items():
        if lines:
            with formatter.section(title):
                formatter.write_dl(lines)


class GroupedOptions(TyperCommand):
    """A command whose help groups its options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_groups(formatter, ((parameter, parameter.get_help_record(ctx)) for parameter in self.get_params(ctx)))


class GroupedCommands(TyperGroup):
    """A program whose help groups its commands."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands = self.commands.items()
        _write_groups(formatter, ((command, (name, command.get_short_help_str(200))) for name, command in commands))
