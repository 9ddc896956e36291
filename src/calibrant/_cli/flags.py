"""Flags that several commands share, and the flags of the options in `_base/options.py`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Literal, get_type_hints

import typer

from calibrant._base.options import SHOWING, OptionGroup, ScoringOptions, Unset, option_of
from calibrant._cli.output import tell
from calibrant._files.scores.formats import formats

_DATA = typer.Option(
    "--data", metavar="[NAME=]FILE", help="Held-out data: lines, a table, JSON Lines or a folder. Repeat for more."
)
DataFiles = Annotated[list[str], _DATA]
MaybeData = Annotated[list[str] | None, _DATA]
Output = Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The file to write.")]

LossNames = Annotated[
    list[str] | None, typer.Option("--loss", metavar="NAME", help=ScoringOptions.declared()["losses"].help)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.", rich_help_panel=SHOWING)]
ModelSource = Annotated[
    str, typer.Argument(metavar="MODEL", help="hf:ID, a GGUF or ARPA file, a saved model, or a table.")
]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]


@functools.cache  # commands share groups, and `--help` builds them all
def _parameter(field: Field[object], title: str) -> inspect.Parameter:
    flag = option_of(field)
    typed = Literal[*formats()] | None if field.name == "format" else flag.typed
    declared = typer.Option(flag.name, metavar=flag.metavar, help=flag.help, rich_help_panel=flag.panel or title)
    option = Annotated[typed, declared]  # type: ignore[valid-type]
    default = None if isinstance(field.default, Unset) else field.default
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=option)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter that is a group of options into one flag for each of its fields."""
    hints = get_type_hints(command, include_extras=True)
    groups = {name: hint for name, hint in hints.items() if inspect.isclass(hint) and issubclass(hint, OptionGroup)}
    parameters: list[inspect.Parameter] = []
    for item in inspect.signature(command).parameters.values():
        if item.name in groups:
            parameters += [_parameter(field, groups[item.name].title) for field in fields(groups[item.name])]
        else:
            parameters.append(item.replace(annotation=hints[item.name], kind=item.KEYWORD_ONLY))

    @functools.wraps(command)
    def run(**flags: object) -> None:
        for name, group in groups.items():
            values = {field.name: flags.pop(field.name) for field in fields(group)}
            flags[name] = group(**{key: value for key, value in values.items() if value is not None})
        try:
            command(**flags)
        except KeyboardInterrupt as interrupt:
            tell("interrupted", "; ".join(getattr(interrupt, "__notes__", ["nothing more is written"])))
            raise typer.Exit(130) from None

    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {item.name: item.annotation for item in parameters}
    return run
