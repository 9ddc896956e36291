"""Results go to standard output; progress, warnings and errors to standard error."""

import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TextIO, cast

from calibrant._base.errors import CalibrantError


def tell(kind: str, message: object) -> None:
    """One line on standard error."""
    from calibrant._report.numbers import safe

    print(f"{kind}: {safe(message)}", file=sys.stderr)


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        tell("warning", message)


def print_json(value: object) -> None:
    from calibrant._core.results import jsonable

    print(json.dumps(jsonable(value), indent=2, allow_nan=False))


class _Guarded:
    """A standard stream that falls silent once it cannot be written, so that the run still reaches its gates.

    Left alone, Click and Rich would exit with status 1 on a closed pipe, which here means that a gate failed.
    """

    def __init__(self, stream: TextIO, *, needed: bool) -> None:
        self._stream, self._needed = stream, needed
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
        try:
            action()
        except OSError as error:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._needed and not isinstance(error, BrokenPipeError):
                raise CalibrantError(f"cannot write to standard output: {error.strerror}") from error


@contextmanager
def guarded_streams() -> Iterator[None]:
    """A reader that leaves early is no error, and a full disk under standard output is one line."""
    out, err = _Guarded(sys.stdout or io.StringIO(), needed=True), _Guarded(sys.stderr or io.StringIO(), needed=False)
    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        yield
