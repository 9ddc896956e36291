"""What the commands print. Results go to standard output, and progress, warnings and errors to standard error."""

from __future__ import annotations

import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TYPE_CHECKING, TextIO, cast

from calibrant._base.errors import CalibrantError

if TYPE_CHECKING:
    from calibrant._core.provenance import Provenance


def print_status(kind: str, message: object) -> None:
    """Print one line on standard error, such as "saved: model.npz"."""
    from calibrant._report.formatting import sanitise

    print(f"{kind}: {sanitise(message)}", file=sys.stderr)


def print_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        print_status("warning", message)


def print_source(name: str, source: Provenance | None, warnings: Iterable[str] = ()) -> None:
    """Print the line that says how a file was read, and then the warnings about it."""
    from calibrant._report.sections.sources import describe_source

    if source is not None:
        print_status("read", f"{name}: {describe_source(source)}")
    print_warnings(warnings)


def print_json(value: object) -> None:
    from calibrant._core.results import to_json_value

    print(json.dumps(to_json_value(value), indent=2, allow_nan=False))


class _GuardedStream:
    """A standard stream that falls silent once it cannot be written, so that the run still reaches its gates.

    Left alone, Click and Rich would exit with status 1 on a closed pipe, which here means that a gate failed.
    """

    def __init__(self, stream: TextIO | None, *, holds_results: bool) -> None:
        self._stream = stream or io.StringIO()
        self._holds_results = holds_results
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        """Do a write or a flush and, if it fails, point the stream at the null device.

        The failure is an error only if results were lost, and not just because a pipe's reader left.
        """
        try:
            action()
        except OSError as error:
            with suppress(OSError), open(os.devnull, "w") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())
            if self._holds_results and not isinstance(error, BrokenPipeError):
                raise CalibrantError(f"cannot write to standard output: {error.strerror}") from error


@contextmanager
def guard_streams() -> Iterator[None]:
    """Ignore a pipe whose reader leaves early, and turn a full disk under standard output into a one-line error."""
    stdout = _GuardedStream(sys.stdout, holds_results=True)
    stderr = _GuardedStream(sys.stderr, holds_results=False)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
        yield
