"""Recognising binary formats, and unpacking compressed files within limits."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
from xopen import xopen

from calibrant._base import storage
from calibrant._base.errors import CalibrantError, first_line

# A file may unpack to this many bytes, plus this many times its own size.
UNPACKED_ALLOWANCE = 128 << 20
MAX_UNPACKED_RATIO = 200
MAX_UNPACKED_IN_MEMORY = 256 << 20  # bytes that are unpacked into memory in one piece

_SIGNATURE_BYTES = 512
_SIGNATURES = {
    "parquet": rb"PAR1",
    "zip": rb"PK\x03\x04",
    "npy": rb"\x93NUM",
    "arrow": rb"ARROW1\0\0|\xff\xff\xff\xff",
    "safetensors": rb"(?s).{4}\0\0\0\0\{",
    "pickle": rb"\x80[\x02-\x05]",
    "tar": rb"(?s).{257}ustar( {2}\0|\x0000)",
    "gguf": rb"GGUF[\x01-\x09]\0\0\0",
    "kenlm": rb"mmap lm http",
    "xls": rb"\xd0\xcf\x11\xe0",
}
_REFUSALS = {
    "pickle": "it is a pickle, as torch.save writes, and opening one can run code; "
    "write the arrays with safetensors.torch.save_file or numpy.savez, or a table with to_parquet",
    "gguf": "it is a GGUF model; unless its name ends in .gguf, write gguf:FILE, and give the text with --data",
    "kenlm": "it is in KenLM's binary format; give the ARPA file that it was built from, or the output of `query`",
    "tar": "it is a tar archive; unpack it",
    "xls": "it is an old or encrypted workbook; save it as .xlsx without a password, or as CSV",
}
_COMPRESSION_NAMES = {gzip.GzipFile: "gzip", bz2.BZ2File: "bzip2", lzma.LZMAFile: "xz"}
_ZSTD_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")  # pzstd starts with one, which xopen does not know


def strip_compression_suffix(name: str) -> str:
    """Return a file's name without an ending such as `.gz`."""
    return re.sub(r"(?i)\.(gz|zstd?|bz2|xz)$", "", name)


@contextmanager
def open_unpacked(path: Path) -> Iterator[tuple[IO[bytes], str | None]]:
    """Yield a stream of a file's unpacked bytes, and the name of its compression, or None if it has none."""
    # Given a stream without a name, xopen goes by the content. A download named .gz is often unpacked already.
    with path.open("rb") as file, open(file.fileno(), "rb", closefd=False) as packed:
        format = "zst" if _ZSTD_SKIPPABLE_FRAME.match(packed.peek(4)) else None
        with xopen(packed, "rb", threads=0, format=format) as stream:
            if stream is packed:
                yield stream, None
                return
            compression = next((name for kind, name in _COMPRESSION_NAMES.items() if isinstance(stream, kind)), "zstd")
            if isinstance(stream, bz2.BZ2File | lzma.LZMAFile):
                # These take a later part whose start is damaged for the end of the file.
                cast(Any, stream)._buffer.raw._trailing_error = ()  # noqa: SLF001 (no public option stops that)
            try:
                yield stream, compression
            except (ValueError, MemoryError, pa.ArrowException):
                raise  # These come from whatever reads the unpacked bytes.
            except Exception as error:  # Each library that xopen may choose has its own kinds.
                raise CalibrantError(f"it is damaged ({first_line(error)}); compress or fetch it again") from error


def _is_compressed(start: bytes) -> bool:
    with io.BytesIO(start) as packed, xopen(packed, "rb", threads=0) as stream:
        return stream is not packed


def peek(path: Path) -> tuple[str, str | None]:
    """Return the kind of content that a file starts with once it is unpacked, and the name of its compression."""
    with open_unpacked(path) as (stream, compression):
        start = stream.read(_SIGNATURE_BYTES)
    if _is_compressed(start):
        raise CalibrantError("it is compressed twice; unpack it once")
    kind = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, start)), "text")
    return kind, compression


def is_zip_archive(path: str) -> bool:
    """Return whether a file is a zip archive, compressed or not, without unpacking more than its start."""
    try:
        kind, _ = peek(Path(path))
    except (OSError, CalibrantError):
        return False  # Whatever opens it next will say why.
    return kind == "zip"


def identify(path: Path) -> str:
    """Return the kind of a file that has been unpacked, and refuse a kind that is known and cannot be read."""
    kind, _ = peek(path)
    if kind == "zip" and zipfile.is_zipfile(path):
        with storage.report_read_errors("the archive"), zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        if any(member.endswith("data.pkl") for member in members):
            kind = "pickle"
        elif "xl/workbook.xml" in members:
            kind = "xlsx"
    if kind in _REFUSALS:
        raise CalibrantError(_REFUSALS[kind])
    return kind


def check_unpacked_size(size: int, path: Path, advice: str) -> None:
    """Refuse the file at `path` if `size`, its unpacked bytes, is far more than real data would unpack to."""
    if size > UNPACKED_ALLOWANCE + MAX_UNPACKED_RATIO * path.stat().st_size:
        raise CalibrantError(
            f"it unpacks to more than the limit of {UNPACKED_ALLOWANCE >> 20} MiB plus {MAX_UNPACKED_RATIO} times its "
            f"size; {advice}"
        )


def _read_unpacked_pieces(path: Path) -> Iterator[bytes]:
    """Yield the unpacked bytes 1 MiB at a time. Unless the file is gzip, refuse one that unpacks to too many."""
    size = 0
    with open_unpacked(path) as (stream, compression):
        while piece := stream.read(1 << 20):
            size += len(piece)
            if compression != "gzip":  # gzip cannot compress by much more than 1,000 to 1.
                check_unpacked_size(size, path, "if that is as it should be, unpack it first")
            yield piece


def unpack(path: Path, target: Path) -> None:
    """Write what a compressed file holds to `target`."""
    with target.open("wb") as copy:
        copy.writelines(_read_unpacked_pieces(path))
