"""Opening a file, whatever it is wrapped in, and reading its lines and JSON values within limits."""

import io
import json
import shutil
import sys
import tempfile
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from calibrant._base import storage
from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._base.options import ReadOptions
from calibrant._files.open import containers

T = TypeVar("T")
MAX_LINE = 64 << 20  # characters
_MAX_JSON = 512 << 20  # characters of a JSON value that spans lines
_MAX_BLANK_LINES = 2_000_000  # in a row; a spreadsheet has fewer rows than this
_TOO_MANY_BLANK_LINES = f"it has more than the limit of {_MAX_BLANK_LINES:,} blank lines in a row; remove them"
_MAX_RELEASE_SECONDS = 2.0
_CLEANUP_SECONDS = 0.1  # for a parser's thread to free the other Python objects that it holds, of which nothing tells
_BLANK_BYTES = b" \t\r\n\0"  # In UTF-16 and UTF-32, NUL bytes are part of the others.

# An integer that is longer than any count stays text, as converting it takes quadratic time.
_decode_json = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 19 else digits).decode


class _BlankLineCounter(io.RawIOBase):
    """A stream that passes on another's bytes, in pieces too short to hold more blank lines than the limit.

    Past the limit it only ends, as it does once it is stopped. So no exception arises in a thread that reads ahead.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self.is_past_limit = self.is_stopped = False
        self._stream = stream
        self._line_ends = Counter[bytes]()  # since the last byte that was not blank

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = b"" if self.is_stopped else self._stream.read(min(len(buffer), _MAX_BLANK_LINES // 2))
        start = piece[: len(piece) - len(piece.lstrip(_BLANK_BYTES))]
        for mark in (b"\n", b"\r"):
            self._line_ends[mark] += start.count(mark)
            # The first line end is that of a line that is not blank.
            self.is_past_limit |= self._line_ends[mark] - 1 > _MAX_BLANK_LINES
            if len(start) < len(piece):
                self._line_ends[mark] = piece.count(mark, len(piece.rstrip(_BLANK_BYTES)))
        if self.is_past_limit:
            return 0
        buffer[: len(piece)] = piece
        return len(piece)


@dataclass(frozen=True)
class InputFile:
    """An input file that can be read any number of times."""

    name: str  # as the user gave it
    path: Path
    read_options: ReadOptions
    kind: str = "text"  # or parquet, arrow, zip, npy, safetensors
    compression: str | None = None  # what it came in. Only gzipped text is still compressed at `path`.
    sheet: str | None = None  # of a workbook, which is CSV at `path`

    @property
    def suffix(self) -> str:
        """The ending of its name in lower case, not counting one such as `.gz`."""
        return ".csv" if self.sheet else Path(containers.strip_compression_suffix(self.name).lower()).suffix

    @property
    def options_used(self) -> frozenset[str]:
        """The fields of `ReadOptions` that apply to this kind of file, whatever it holds."""
        return frozenset({"sheet"} if self.sheet else {"encoding"} if self.kind == "text" else ())

    def described(self, format: str) -> str:
        """Return the name of its format together with its container, as in "CSV in gzip"."""
        if self.sheet:
            format = f"xlsx, sheet {self.sheet}"
        return f"{format} in {self.compression}" if self.compression else format

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Yield a stream of its unpacked bytes."""
        if self.compression == "gzip" and not self.sheet:
            with containers.open_unpacked(self.path) as (unpacked, _):
                yield unpacked
        else:
            with self.path.open("rb") as stream:
                yield stream

    def read_with(self, open_reader: Callable[[IO[bytes]], Iterable[T]]) -> Generator[T]:
        """Yield what a parser of lines makes of the unpacked bytes. Refuse a huge run of blank lines.

        Arrow's parser reads ahead in a thread, which hangs or aborts the process if it calls Python during its exit. So
        this ends only once the parser has let go of its stream.
        """
        released = threading.Event()

        def lend(counter: _BlankLineCounter) -> IO[bytes]:
            stream = io.BufferedReader(counter)
            weakref.finalize(stream, released.set)
            return stream

        with self.open_bytes() as unpacked:
            counter = _BlankLineCounter(unpacked)
            try:
                yield from open_reader(lend(counter))
            finally:
                counter.is_stopped = True
                released.wait(_MAX_RELEASE_SECONDS)
                if isinstance(sys.exception(), Exception):  # The process may exit at once.
                    time.sleep(_CLEANUP_SECONDS)
                if counter.is_past_limit and not isinstance(sys.exception(), GeneratorExit):
                    raise CalibrantError(_TOO_MANY_BLANK_LINES)

    @contextmanager
    def _open_text(self) -> Iterator[IO[str]]:
        encoding = self.read_options.encoding or "utf-8-sig"
        with self.open_bytes() as stream, io.TextIOWrapper(stream, encoding) as text:
            yield text

    def lines(self) -> Iterator[str]:
        """Yield the lines without their ends (LF, CRLF or CR). Refuse a huge line or a huge run of blank ones."""
        with self._open_text() as stream:
            last_nonblank = 0
            for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
                if not line.isspace():
                    last_nonblank = number
                elif number - last_nonblank > _MAX_BLANK_LINES:
                    raise CalibrantError(_TOO_MANY_BLANK_LINES)
                if len(line) > MAX_LINE:
                    raise CalibrantError(f"line {number} is past the limit of {MAX_LINE >> 20} Mi characters; split it")
                if number <= 2:
                    _refuse_nul(line)
                # Where files were joined end to end, any line may start with a byte-order mark.
                yield line.removeprefix("\ufeff").removesuffix("\n")

    def read_text(self) -> str:
        """Return all of its text, with its line ends as newlines."""
        with self._open_text() as stream:
            text = stream.read(MAX_LINE + 1)
        if len(text) > MAX_LINE:
            raise CalibrantError(f"it is past the limit of {MAX_LINE >> 20} Mi characters for one document; split it")
        _refuse_nul(text[:1000])
        return text.removeprefix("\ufeff")  # An --encoding such as utf-16-le leaves the byte-order mark in.

    def head(self, count: int = 60) -> list[str]:
        """Return the lines up to the first that is not blank, and `count` more. Refuse a file that has none."""
        lines = self.lines()
        for blank_lines, line in enumerate(lines):
            if line.strip():
                return [""] * blank_lines + [line, *islice(lines, count)]
        raise CalibrantError("it is empty; check that whatever wrote it has finished")

    def first_nonblank_line(self) -> str:
        """Return the first line that is not blank. Refuse a file that has none."""
        return self.head(0)[-1]

    @cached_property
    def is_json(self) -> bool:
        """Whether it is JSON or JSON Lines, going by its name or else by how it starts."""
        if self.kind != "text" or self.sheet:
            return False
        start = self.first_nonblank_line().strip()
        return self.suffix in (".json", ".jsonl", ".ndjson") or start.startswith(('{"', "[{")) or start in ("[", "{")

    @cached_property
    def is_json_lines(self) -> bool:
        """Whether its first line is a whole JSON value, and more lines follow."""
        first_two = list(islice(filter(str.strip, self.lines()), 2))
        if len(first_two) < 2:
            return False
        try:
            _decode_json(first_two[0])
        except (json.JSONDecodeError, RecursionError):
            return False
        return True

    @cached_property
    def first_record(self) -> dict[str, Any]:
        """The first JSON object, by which a format is recognised. It is empty if the file starts with none."""
        if not self.is_json:
            return {}
        _, record = next(self.records(), ("", None))
        return record if isinstance(record, dict) else {}

    def records(self) -> Iterator[tuple[str, Any]]:
        """Yield (location, value) for each line of JSON Lines, each item of a JSON array, or the file's one value.

        The location, such as "line 3" or "item 3", is for error messages.
        """
        if self.is_json_lines:
            yield from parse_json_lines(
                (number, line, ()) for number, line in enumerate(self.lines(), 1) if line.strip()
            )
            return
        document = self._parse_json_document()
        items = document if isinstance(document, list) else [document]
        for number, item in enumerate(items, 1):
            yield f"item {number}", item

    def _parse_json_document(self) -> Any:
        text = io.StringIO()
        for line in self.lines():
            text.write(line + "\n")
            if text.tell() > _MAX_JSON:
                raise CalibrantError(f"this JSON is past the limit of {_MAX_JSON >> 20} Mi characters; use JSON Lines")
        try:
            return _decode_json(text.getvalue().removesuffix("\n"))
        except RecursionError:
            raise CalibrantError("its JSON is nested past the limit of about 1,000 levels; flatten it") from None
        except json.JSONDecodeError as error:
            raise CalibrantError(
                f"line {error.lineno} is not JSON ({error.msg}); mend it, or write the file again if it was cut short"
            ) from error


def take_lines(lines: Iterable[str], characters: int) -> Iterator[str]:
    """Yield lines until they hold more than this many characters."""
    for line in lines:
        yield line
        characters -= len(line)
        if characters < 0:
            return


def _refuse_nul(text: str) -> None:
    """Refuse NUL characters. UTF-16 without a byte-order mark is often valid UTF-8, and only these give it away."""
    if "\0" in text:
        raise UnicodeError("it holds NUL characters")


def _refuse_nul_ending(file: InputFile) -> None:
    """Refuse text that ends in more NUL bytes than a character has, as a file does that a crash left unwritten."""
    if file.kind == "text" and file.compression != "gzip":
        with file.path.open("rb") as stream:
            stream.seek(max(file.path.stat().st_size - 4, 0))
            if stream.read() == bytes(4):
                raise CalibrantError("it is damaged, as it ends in NUL bytes; write it again, or restore it")


def parse_json_lines(
    lines: Iterable[tuple[int, str, Iterable[str]]], decode: Callable[[str], Any] = _decode_json
) -> Iterator[tuple[str, Any]]:
    """Yield (location, value) for each line of JSON. The location, such as "line 3", is for error messages.

    Each of `lines` is (number, text, continuation). The continuation holds the later lines over which the value may go
    on, and is read only if the text is not a whole value.
    """
    for number, text, continuation in lines:
        try:
            try:
                value = decode(text)
            except ValueError:
                value = decode("\n".join([text, *continuation]))
        except RecursionError:
            raise CalibrantError(f"line {number} is nested past the limit of about 1,000 levels; flatten it") from None
        except (CalibrantError, UnicodeError):
            raise  # The continuation could not be read.
        except ValueError as error:
            why = error.msg if isinstance(error, json.JSONDecodeError) else f"{quote(text)} holds too long a number"
            raise CalibrantError(f"line {number} is not JSON ({why}); mend or remove that line") from error
        yield f"line {number}", value


def _name_in_messages(name: str) -> str:
    return "standard input" if name == "-" else name


@contextmanager
def _write_temporary_file(stack: ExitStack) -> Iterator[Path]:
    """Yield the path for a temporary file that is deleted when `stack` closes. A full disk is reported as that."""
    with storage.report_full_temporary_folder():
        yield Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="calibrant-")), "copy")


@contextmanager
def make_rereadable(name: str) -> Iterator[Path]:
    """Yield a file's path or, for a pipe and for `-`, which is standard input, the path of a temporary copy."""
    with ExitStack() as stack:
        path = Path(name)
        with _report_errors(_name_in_messages(name), encoding=None):
            if name == "-" or not path.is_file():
                with (
                    sys.stdin.buffer if name == "-" else path.open("rb") as source,
                    _write_temporary_file(stack) as path,
                    path.open("wb") as copy,
                ):
                    shutil.copyfileobj(source, copy)
        yield path


@contextmanager
def open_input(name: str, read_options: ReadOptions, copy: Path | None = None) -> Iterator[InputFile]:
    """Open a file, or the `copy` that was made of a pipe. Errors of reading in the `with` block name the file."""
    try:
        "".encode(read_options.encoding or "utf-8")
    except (LookupError, UnicodeError):
        raise CalibrantError(f"unknown --encoding {read_options.encoding!r}; try utf-16, cp1252 or latin-1") from None
    with ExitStack() as stack:
        path = copy or stack.enter_context(make_rereadable(name))
        file = InputFile(_name_in_messages(name), path, read_options)
        with _report_errors(file.name, read_options.encoding):
            file = _unpack(file, stack)
            _refuse_nul_ending(file)
            yield _convert_workbook(file, stack) if file.kind == "xlsx" else file


def _unpack(file: InputFile, stack: ExitStack) -> InputFile:
    """Return the file with its kind. If it is compressed, other than gzipped text, unpack it to a temporary file."""
    kind, compression = containers.peek(file.path)
    if compression == "gzip" and kind == "text":
        return replace(file, compression=compression)  # It is unpacked as it is read.
    path = file.path
    if compression:
        with _write_temporary_file(stack) as path:
            containers.unpack(file.path, path)
    return replace(file, path=path, kind=containers.identify(path), compression=compression)


def _convert_workbook(file: InputFile, stack: ExitStack) -> InputFile:
    """Return a workbook's sheet as a temporary CSV file."""
    from calibrant._files.open.workbooks import write_sheet

    with storage.report_read_errors(file.name), _write_temporary_file(stack) as path:
        sheet = write_sheet(file.path, file.read_options, path)
    return replace(file, path=path, read_options=replace(file.read_options, encoding=None), kind="text", sheet=sheet)


@contextmanager
def _report_errors(name: str, encoding: str | None) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into a `CalibrantError` that names the file."""
    try:
        yield
    except CalibrantError as error:
        if str(error).startswith((name + ":", name + " ")):
            raise error from None
        raise CalibrantError(f"{name}: {error}") from None
    except UnicodeError as error:
        raise CalibrantError(
            f"{name} is not {encoding or 'UTF-8'} text ({first_line(error)}); "
            "name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from error
    except OSError as error:
        raise CalibrantError(f"cannot read {name}: {error.strerror or first_line(error)}; check the path") from error
