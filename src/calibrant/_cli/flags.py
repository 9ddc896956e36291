"""The flags that several commands share, and the flags that are made from the groups in `_base/options.py`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Literal, get_type_hints

import typer

from calibrant._base.options import FORCE_HELP, SHOWING, OptionGroup, ScoringOptions, Unset, get_option
from calibrant._cli.output import print_status
from calibrant._files.scores.formats import list_formats

_DATA = typer.Option(
    "--data", metavar="[NAME=]FILE", help="Held-out data: lines, a table, JSON Lines or a folder. Repeat for more."
)
DataFiles = Annotated[list[str], _DATA]
OptionalDataFiles = Annotated[list[str] | None, _DATA]
Output = Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The file to write.")]
Force = Annotated[bool, typer.Option("--force", help=FORCE_HELP)]

LossNames = Annotated[
    list[str] | None, typer.Option("--loss", metavar="NAME", help=ScoringOptions.declared()["losses"].help)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.", rich_help_panel=SHOWING)]
ModelSource = Annotated[
    str, typer.Argument(metavar="MODEL", help="hf:ID, a GGUF or ARPA file, a saved model, or a table.")
]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]


@functools.cache  # commands share groups, and `--help` builds them all
def _make_parameter(field: Field[object], group_title: str) -> inspect.Parameter:
    """Return the parameter from which Typer makes the flag for one field of a group of options."""
    flag = get_option(field)
    value_type = Literal[*list_formats()] | None if field.name == "format" else flag.typed
    option = typer.Option(flag.name, metavar=flag.metavar, help=flag.help, rich_help_panel=flag.panel or group_title)
    annotation = Annotated[value_type, option]  # type: ignore[valid-type]
    default = None if isinstance(field.default, Unset) else field.default
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return a command for Typer, in which each parameter that is a group of options is one flag for each field."""
    hints = get_type_hints(command, include_extras=True)
    groups = {name: hint for name, hint in hints.items() if inspect.isclass(hint) and issubclass(hint, OptionGroup)}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if name in groups:
            parameters += [_make_parameter(field, groups[name].title) for field in fields(groups[name])]
        else:
            parameters.append(parameter.replace(annotation=hints[name], kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def run_command(**flags: object) -> None:
        """Gather the flags back into their groups, and run the command."""
        for name, group in groups.items():
            values = {field.name: flags.pop(field.name) for field in fields(group)}
            flags[name] = group(**{key: value for key, value in values.items() if value is not None})
        try:
            command(**flags)
        except KeyboardInterrupt as interrupt:  # Typer would swallow its notes, which say what was kept.
            print_status("interrupted", "; ".join(getattr(interrupt, "__notes__", ["nothing more is written"])))
            raise typer.Exit(130) from None

    # Typer makes the flags from the signature and the annotations.
    run_command.__dict__["__signature__"] = inspect.Signature(parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
