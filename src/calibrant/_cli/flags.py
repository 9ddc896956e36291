"""Flags that several commands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

DataFile = Annotated[str, typer.Option("--data", metavar="FILE", help="Held-out data: lines, a table, or JSON Lines.")]
Output = Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The file to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Losses = Annotated[
    list[str] | None, typer.Option("--loss", metavar="NAME", help="A loss; repeat for more. See `calibrant losses`.")
]
ModelSource = Annotated[str, typer.Argument(metavar="MODEL", help="hf:ID, a saved model, or a table of outcomes.")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]

_HELP = {
    "format": "Files: the format, if it is not recognised.",
    "column": "Files: the column of scores or weights.",
    "values": "Files: what that column holds.",
    "log_base": "Files: the base of its logarithms.",
    "text_column": "Files: the column of outcomes.",
    "document_column": "Files: the column that groups correlated rows.",
    "decimal": "Files: the decimal mark.",
    "total_row": "Files: what to do with a last row that looks like a total.",
    "encoding": "Files: the text encoding, if not UTF-8.",
    "targets": "Files: an .npy of targets, for an .npy of logits.",
    "map": "Files: a saved map to apply to logits. For one source only, write FILE,map=MAP.",
    "renormalise": "Files: score lm-eval's gold choice among the choices, and audit it.",
    "device": "hf: cpu, cuda, cuda:1, mps. By default a CUDA GPU if there is one.",
    "dtype": "hf: float32, bfloat16, float16 or float64.",
    "batch_size": "hf: windows in a batch.",
    "window": "hf: the most tokens seen at once. By default the context, up to 2048.",
    "stride": "hf: new tokens in each later window. By default half a window.",
    "start_token": "hf: the token that begins each window; auto, none or a token.",
    "trust_remote_code": "hf: run code from the model's repository.",
    "temperature": "hf: divide the logits by this.",
    "first_tokens": "hf: judge this many first tokens of each document as one outcome.",
    "samples": "Draws from the model, where its spectrum is estimated.",
    "workers": "Start this many worker processes on this machine.",
    "scheduler": "Use the Dask scheduler at this address.",
}


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter that is a dataclass into one flag for each of its fields."""
    hints = get_type_hints(command, include_extras=True)
    groups: dict[str, Any] = {name: hint for name, hint in hints.items() if is_dataclass(hint)}
    own = inspect.signature(command).parameters.values()
    parameters = [
        item.replace(annotation=hints[item.name], kind=item.KEYWORD_ONLY) for item in own if item.name not in groups
    ]
    for group in groups.values():
        types = get_type_hints(group)
        for field in fields(group):
            option = typer.Option("--" + field.name.replace("_", "-"), help=_HELP[field.name])
            annotation = Annotated[types[field.name], option]  # type: ignore[name-defined, valid-type]
            parameters.append(
                inspect.Parameter(
                    field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
                )
            )

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        made = {
            name: group(**{field.name: flags.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**flags, **made)

    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {item.name: item.annotation for item in parameters}
    return run
