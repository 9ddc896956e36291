"""Telling the files that Calibrant wrote, which it may replace, from a user's own."""

import re
import zipfile
from pathlib import Path

from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike

HEADER = "calibrant.json"  # the member of a saved model's or map's archive that describes it
METADATA_KEY = b"calibrant"  # of a Parquet file of saved scores
MAX_METADATA = 2**31 - 1  # bytes. Arrow's usual limit is less than the masses of a large vocabulary take.
PARQUET_MAGIC = b"PAR1"
ZIP_MAGIC = b"PK\x03\x04"
PICTURE_SOFTWARE = "Calibrant"
MARKDOWN_MARK = "[//]: # (Written by Calibrant)"  # a comment, which stands under a report's title

# How each kind of report starts, in earlier releases too, and what the picture of `demo` holds near its start.
_OWN_STARTS = re.compile(
    b"|".join(
        (
            rb"\s*<!doctype html>.{0,300}img-src data:; style-src 'unsafe-inline'.>\s*<link rel=.icon. href=.data:,.>",
            rb"## [^\n]*\n\n- \*\*Data\*\*: [^\n]*, with [\d,]+ ",
            rb"## [^\n]*\n\n" + re.escape(MARKDOWN_MARK).encode(),
            rb"% Lower losses are better\. Intervals are ",
            rb'"model","minus","loss","basis","mean","low","high","winner"',
            rb'\{\s*"format": \d+,\s*"confidence": [\d.e-]+,\s*"warnings": \[',
            rb"\x89PNG.{0,200}Software\x00" + PICTURE_SOFTWARE.encode(),
        )
    ),
    re.DOTALL,
)


def refuse_to_lose(path: PathLike, *, force: bool) -> None:
    """Refuse to replace a file that is read-only or, without `force`, one that Calibrant did not write."""
    target = Path(path)
    try:
        if not target.is_file():
            return
        if not target.stat().st_mode & 0o222:
            raise CalibrantError(f"{path} is read-only; choose another name, or make it writable")
        if not force and not _is_own_or_empty(target):
            raise CalibrantError(
                f"{path} exists, and Calibrant did not write it; choose another name, or replace it with --force "
                "(in Python, force=True)"
            )
    except OSError as error:
        raise CalibrantError(f"cannot write {path}: {error.strerror}; choose another place") from error


def _is_own_or_empty(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(4096)
    if start.startswith(ZIP_MAGIC):
        try:
            with zipfile.ZipFile(path) as archive:
                return HEADER in archive.namelist()
        except zipfile.BadZipFile:
            return False
    if start.startswith(PARQUET_MAGIC):
        return _is_saved_scores(path)
    return not start or bool(_OWN_STARTS.match(start))


def _is_saved_scores(path: Path) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(bytes(path)) as stream:
            metadata = pq.ParquetFile(stream, thrift_string_size_limit=MAX_METADATA).metadata.metadata
    except (pa.ArrowException, OSError):
        return False
    return METADATA_KEY in (metadata or {})
