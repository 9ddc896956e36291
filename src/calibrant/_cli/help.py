"""`--help`, with options and commands grouped by job. Typer's own groups need Rich, which is slow to import."""

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

from calibrant._base.options import OptionGroup


def _write(formatter: Any, rows: Iterable[tuple[str, tuple[str, str] | None]]) -> None:
    sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], OptionGroup.title: []}
    for title, row in rows:
        if row is not None:
            sections.setdefault(title, []).append(row)
    for title, own in sections.items():
        if own:
            with formatter.section(title):
                formatter.write_dl(own)


def _panel(item: object) -> str:
    title = getattr(item, "rich_help_panel", None)
    return title if isinstance(title, str) else OptionGroup.title


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = (
            ("Arguments" if item.param_type_name == "argument" else _panel(item), item.get_help_record(ctx))
            for item in self.get_params(ctx)
        )
        _write(formatter, rows)


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        _write(formatter, ((_panel(own), (name, own.get_short_help_str(200))) for name, own in self.commands.items()))
