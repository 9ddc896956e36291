"""Results go to standard output; progress, warnings and errors to standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from calibrant._errors import CalibrantError


def tell(kind: str, message: object) -> None:
    """One line on standard error."""
    from calibrant._report.words import safe

    print(f"{kind}: {safe(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    """Strict JSON on standard output."""
    from calibrant._analysis.result import jsonable

    print(json.dumps(jsonable(value), indent=2, allow_nan=False))


def check_output(path: Path, *inputs: str | None) -> None:
    """Refuse, before any long work, a place that cannot be written or that holds an input."""
    if not path.parent.is_dir() or path.is_dir():
        raise CalibrantError(f"cannot write {path}: give a file name in a folder that exists")
    if any(name and Path(name).resolve() == path.resolve() for name in inputs):
        raise CalibrantError(f"{path} is also an input, and would be lost; choose another name")


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], object]]:
    """A bar on a terminal's standard error, and the function that sets the share done."""
    from rich import progress

    from calibrant._report.terminal import console
    from calibrant._report.words import safe

    out = console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=out, transient=True, disable=not out.is_terminal) as bar:
        task = bar.add_task(safe(label), total=1)
        yield lambda share: bar.update(task, completed=share)
