"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from calibrant._base import VERSION
from calibrant._base.errors import CalibrantError
from calibrant._cli import demo, evaluating, modelling, planning
from calibrant._cli.flags import expand_option_groups
from calibrant._cli.help import GroupedCommands, GroupedOptions
from calibrant._cli.output import guard_streams, print_status

app = typer.Typer(cls=GroupedCommands, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
_COMMANDS_BY_TITLE: dict[str, list[Callable[..., None]]] = {
    "Compare and audit": [evaluating.evaluate, evaluating.score, planning.plan],
    "Repair, fit and sample": [modelling.calibrate, modelling.apply, modelling.fit, modelling.sample],
    "Try it, and the paper": [demo.example, demo.demo, planning.losses],
}
for _title, _commands in _COMMANDS_BY_TITLE.items():
    for _command in _commands:
        app.command(cls=GroupedOptions, rich_help_panel=_title)(expand_option_groups(_command))


def _print_version(requested: bool) -> None:
    if requested:
        print(VERSION)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Evaluate, audit, calibrate and fit probability models over huge discrete domains.

    \b
    Did quantising hurt?
      calibrant evaluate Q8_0.gguf Q4_0.gguf --data text.txt --reference f16.gguf
    Did fine-tuning help, and where?
      calibrant evaluate hf:base hf:tuned --data chat.jsonl --by topic
    Can I trust my classifier?
      calibrant evaluate predictions.csv --by class
    """


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Have SIGTERM end the run by an exception, so that its temporary files are removed."""
    previous = signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. The exit status is 1 if a gate failed, 2 after an error's one message, and 3 after a bug."""
    with warnings.catch_warnings(), guard_streams(), _exit_on_termination():
        warnings.showwarning = lambda message, *_, **__: print_status("warning", message)
        try:
            try:
                app(arguments, prog_name="calibrant")
            finally:
                sys.stdout.flush()
        except CalibrantError as error:
            print_status("error", "; ".join([str(error), *getattr(error, "__notes__", ())]))
            sys.exit(2)
        except MemoryError:
            print_status(
                "error", "there is not enough memory; give less at a time, or see docs/scale.md for what is held"
            )
            sys.exit(2)
        except Exception:
            traceback.print_exc()
            sys.exit(3)
