"""Opening a file, whatever it is wrapped in, and reading its lines and JSON values within limits."""

import glob
import gzip
import io
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

from calibrant._base import storage
from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._base.options import ReadOptions
from calibrant._files.open import containers

MAX_LINE = 64 << 20  # characters
MAX_JSON = 512 << 20  # characters of a JSON value that spans lines
_MOST_BLANK = 2_000_000  # a spreadsheet has fewer rows


@dataclass(frozen=True)
class File:
    """A file that can be read more than once."""

    name: str  # as the user gave it
    path: Path
    read_options: ReadOptions
    kind: str = "text"  # or parquet, arrow, zip, npy, safetensors
    packing: str | None = None  # the compression that it came in. Only gzipped text is still packed at `path`.
    sheet: str | None = None  # of a workbook, which is CSV at `path`

    @property
    def suffix(self) -> str:
        """The ending of the name, past any of compression."""
        return ".csv" if self.sheet else Path(containers.unpacked_name(self.name).lower()).suffix

    def described(self, format: str) -> str:
        """Its format, with what it came in."""
        format = f"xlsx, sheet {self.sheet}" if self.sheet else format
        return f"{format} in {self.packing}" if self.packing else format

    def binary(self) -> IO[bytes]:
        packed = self.packing == "gzip" and self.kind == "text" and not self.sheet
        return cast(IO[bytes], gzip.open(self.path)) if packed else self.path.open("rb")

    def lines(self) -> Iterator[str]:
        """The lines without their ends, which may be of any kind."""
        with io.TextIOWrapper(self.binary(), self.read_options.encoding or "utf-8") as text:
            filled = 0
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if not line.isspace():
                    filled = number
                elif number - filled > _MOST_BLANK:
                    raise CalibrantError(
                        f"it has more than the limit of {_MOST_BLANK:,} blank lines in a row; remove them"
                    )
                if len(line) > MAX_LINE:
                    raise CalibrantError(f"line {number} is past the limit of {MAX_LINE >> 20} Mi characters; split it")
                if number < 3 and "\0" in line:
                    raise UnicodeError("it holds NUL characters")
                yield line.removeprefix("\ufeff").removesuffix("\n")

    def text(self) -> str:
        """All of it, with its line ends as newlines."""
        with io.TextIOWrapper(self.binary(), self.read_options.encoding or "utf-8") as stream:
            text = stream.read(MAX_LINE + 1)
        if len(text) > MAX_LINE:
            raise CalibrantError(f"it is past the limit of {MAX_LINE >> 20} Mi characters for one document; split it")
        if "\0" in text[:1000]:
            raise UnicodeError("it holds NUL characters")
        return text.removeprefix("\ufeff")

    def head(self, count: int = 60) -> list[str]:
        """The first lines, through the first that is not blank and `count` more."""
        lines = self.lines()
        for blank, line in enumerate(lines):
            if line.strip():
                return [*[""] * blank, line, *islice(lines, count)]
        raise CalibrantError("it is empty; check that whatever wrote it has finished")

    @cached_property
    def is_json(self) -> bool:
        """Whether it is JSON or JSON Lines, by its name or else by how it starts."""
        if self.kind != "text" or self.sheet:
            return False
        start = self.head(0)[-1].lstrip()
        return self.suffix in (".json", ".jsonl", ".ndjson") or start.startswith(('{"', "[{")) or start.rstrip() in "[{"

    @cached_property
    def first_record(self) -> dict[str, Any]:
        """The first JSON object, by which a format is recognised. It is empty if the file starts with none."""
        _, record = next(self.records(), ("", None)) if self.is_json else ("", None)
        return record if isinstance(record, dict) else {}

    def records(self) -> Iterator[tuple[str, Any]]:
        """The values of JSON Lines, of a JSON array or of one JSON document, each with words for where it is."""
        lines = ((number, line) for number, line in enumerate(self.lines(), 1) if line.strip())
        head = list(islice(lines, 2))
        try:
            value, whole = _parse(head[0][1]), len(head) == 1
        except json.JSONDecodeError:
            value, whole = self._document(), True
        if whole:
            items = enumerate(value, 1) if isinstance(value, list) else [(1, value)]
            yield from ((f"item {number}", item) for number, item in items)
            return
        for number, line in chain(head, lines):
            try:
                yield f"line {number}", _parse(line)
            except json.JSONDecodeError as error:
                raise CalibrantError(f"line {number} is not JSON ({error.msg}); mend or remove that line") from error

    def _document(self) -> Any:
        whole = io.StringIO()
        for line in self.lines():
            if whole.write(line + "\n") and whole.tell() > MAX_JSON:
                raise CalibrantError(f"this JSON is past the limit of {MAX_JSON >> 20} Mi characters; use JSON Lines")
        try:
            return _parse(whole.getvalue())
        except json.JSONDecodeError as error:
            raise CalibrantError(
                f"line {error.lineno} is not JSON ({error.msg}); mend it, or write the file again if it was cut short"
            ) from error


def _parse(text: str) -> Any:
    try:
        # Longer integers than any count or id stay text, as converting them takes quadratic time.
        return json.loads(text, parse_int=lambda digits: int(digits) if len(digits) < 19 else digits)
    except RecursionError:
        raise CalibrantError("its JSON is nested past the limit of about 1,000 levels; flatten it") from None


def expand(pattern: str) -> list[str]:
    """The files that a path or a glob stands for, in order."""
    if pattern == "-" or Path(pattern).exists() or not glob.has_magic(pattern):
        return [pattern]
    if not (found := sorted(glob.glob(pattern, recursive=True))):
        raise CalibrantError(f"no file matches {quote(pattern)}; check the pattern")
    return found


def _shown(name: str) -> str:
    return "standard input" if name == "-" else name


@contextmanager
def _copy_of(source: IO[bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        with source, Path(folder, "copy").open("wb") as copy:
            shutil.copyfileobj(source, copy)
        yield Path(folder, "copy")


@contextmanager
def rereadable(name: str) -> Iterator[Path]:
    """A file's path or, for a pipe and for `-`, which is standard input, that of a temporary copy."""
    with ExitStack() as stack:
        path = Path(name)
        with _blaming(_shown(name), None):
            if name == "-" or not path.is_file():
                path = stack.enter_context(_copy_of(sys.stdin.buffer if name == "-" else path.open("rb")))
        yield path


@contextmanager
def opened(name: str, read_options: ReadOptions, copy: Path | None = None) -> Iterator[File]:
    """Open a file, or its `rereadable` copy. Whatever goes wrong inside is reported with the file's name."""
    try:
        "".encode(read_options.encoding or "utf-8")
    except (LookupError, UnicodeError):
        raise CalibrantError(f"unknown --encoding {read_options.encoding!r}; try utf-16, cp1252 or latin-1") from None
    with ExitStack() as stack:
        path = copy or stack.enter_context(rereadable(name))
        with _blaming(_shown(name), read_options.encoding):
            yield _unwrapped(File(_shown(name), path, read_options), stack)


def _unwrapped(file: File, stack: ExitStack) -> File:
    """What is inside any compression or workbook, as a temporary file that lasts as long as `stack`."""

    def temporary() -> Path:
        return Path(stack.enter_context(tempfile.TemporaryDirectory()), "copy")

    file = replace(file, kind=containers.kind_of(file.path))
    if file.kind == "gzip":
        with gzip.open(file.path) as stream:
            if containers.kind_by_start(stream.read(containers.START_BYTES)) == "text":
                return replace(file, kind="text", packing="gzip")
    if file.kind in containers.UNPACKERS:
        containers.unpack(file.path, file.kind, path := temporary())
        file = replace(file, path=path, kind=containers.kind_of(path), packing=file.kind)
    if file.kind in containers.UNPACKERS:
        raise CalibrantError("it is compressed twice; unpack it once")
    if file.kind == "xlsx":
        from calibrant._files.open.workbooks import write_sheet

        with storage.opening(file.name):
            sheet = write_sheet(file.path, file.read_options, path := temporary())
        return replace(
            file, path=path, read_options=replace(file.read_options, encoding=None), kind="text", sheet=sheet
        )
    return file


@contextmanager
def _blaming(shown: str, encoding: str | None) -> Iterator[None]:
    try:
        yield
    except CalibrantError as error:
        raise (
            error if str(error).startswith((shown + ":", shown + " ")) else CalibrantError(f"{shown}: {error}")
        ) from None
    except UnicodeError as error:
        raise CalibrantError(
            f"{shown} is not {encoding or 'UTF-8'} text ({first_line(error)}); "
            "name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CalibrantError(f"{shown} is damaged ({first_line(error)}); compress or fetch it again") from error
    except OSError as error:
        raise CalibrantError(f"cannot read {shown}: {error.strerror or first_line(error)}; check the path") from error
