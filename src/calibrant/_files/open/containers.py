"""Telling what a file is wrapped in, and unpacking it within limits."""

import bz2
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base import storage
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._core.columns import CHUNK_ROWS

FREE_BYTES, MOST_RATIO = 128 << 20, 200  # a file may unpack to so many bytes, plus so many times its size
MOST_AT_ONCE = 256 << 20  # bytes that are unpacked into memory in one piece
START_BYTES = 512
_STARTS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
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
UNPACKERS: dict[str, Callable[[Path], IO[bytes] | gzip.GzipFile]] = {
    "gzip": gzip.open,
    "zstd": lambda path: pa.input_stream(path.open("rb"), compression="zstd"),
    "bzip2": bz2.open,
    "xz": lzma.open,
}
_REFUSALS = {
    "pickle": "it is a pickle, as torch.save writes, and opening one can run code; "
    "write the arrays with safetensors.torch.save_file or numpy.savez, or a table with to_parquet",
    "gguf": "it is a GGUF model; unless its name ends in .gguf, write gguf:FILE, and give the text with --data",
    "kenlm": "it is in KenLM's binary format; give the ARPA file that it was built from, or the output of `query`",
    "tar": "it is a tar archive; unpack it",
    "xls": "it is an old or encrypted workbook; save it as .xlsx without a password, or as CSV",
}
_FRAME_MAGIC = (0xFD2FB528, 0x184D2204)  # of zstd and of LZ4
_SAFE_TYPES = {"F": "f", "I": "i", "U": "u"}


def unpacked_name(name: str) -> str:
    return re.sub(r"(?i)\.(gz|zstd?|bz2|xz)$", "", name)


def kind_by_start(start: bytes) -> str:
    return next((kind for kind, pattern in _STARTS.items() if re.match(pattern, start)), "text")


def starts_as_archive(path: str) -> bool:
    """Whether a file is a zip archive, compressed or not, without unpacking more than its start."""
    try:
        with open(path, "rb") as stream:
            kind = kind_by_start(stream.read(START_BYTES))
        if kind in UNPACKERS:
            with UNPACKERS[kind](Path(path)) as inner:
                kind = kind_by_start(inner.read(START_BYTES))
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException):
        return False  # whatever opens it next will say why
    return kind == "zip"


def kind_of(path: Path) -> str:
    """What the file is, going by its content. A kind that is known and cannot be read is refused."""
    with path.open("rb") as stream:
        kind = kind_by_start(stream.read(START_BYTES))
    if kind == "zip" and zipfile.is_zipfile(path):
        with storage.opening("the archive"), zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        if any(member.endswith("data.pkl") for member in members):
            kind = "pickle"
        elif "xl/workbook.xml" in members:
            kind = "xlsx"
    if kind in _REFUSALS:
        raise CalibrantError(_REFUSALS[kind])
    return kind


def check_unpacked(size: int, path: Path, advice: str) -> None:
    """Refuse a file that unpacks to far more than real data does."""
    if size > FREE_BYTES + MOST_RATIO * path.stat().st_size:
        raise CalibrantError(
            f"it unpacks to more than the limit of {FREE_BYTES >> 20} MiB plus {MOST_RATIO} times its size; {advice}"
        )


def unpack(path: Path, kind: str, target: Path) -> None:
    """Write out what a compressed file holds."""
    with UNPACKERS[kind](path) as source, target.open("wb") as copy:
        while True:
            try:
                piece = source.read(1 << 20)
            except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
                raise CalibrantError(f"it is damaged ({first_line(error)}); compress or fetch it again") from error
            if not copy.write(piece):
                return
            if kind != "gzip":
                check_unpacked(copy.tell(), path, "if that is as it should be, unpack it first")


def _packed_buffers(path: Path) -> Array:
    """The sizes that an Arrow file declares for its compressed buffers, each in the 8 bytes before the buffer.

    Arrow's reader allocates whatever is declared, and has no way to ask first.
    """
    words, sizes = np.memmap(path, "<i8", "r", shape=path.stat().st_size // 8), []
    for at in range(0, len(words), 1 << 20):
        part = words[at : at + (1 << 20) + 1]
        low = part[1:] & 0xFFFFFFFF
        sizes.append(part[:-1][(low == _FRAME_MAGIC[0]) | (low == _FRAME_MAGIC[1])])
    declared = np.concatenate(sizes)
    return np.asarray(declared[(declared > 0) & (declared < 1 << 48)])


def _plain(column: pa.Array) -> pa.Array:
    """Without dictionaries or views, in which many rows can stand for one long text."""
    size = 0
    if pa.types.is_string_view(column.type):
        size = np.frombuffer(column.buffers()[1], "<u4")[4 * column.offset :: 4][: len(column)].sum()
    elif pa.types.is_dictionary(column.type):
        column = pa.DictionaryArray.from_arrays(column.indices, _plain(column.dictionary))
        if column.type.value_type in (pa.string(), pa.large_string()):
            size = pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
    if size > MOST_AT_ONCE:
        raise CalibrantError(f"a batch of its text unpacks past the limit of {MOST_AT_ONCE >> 20} MiB; use Parquet")
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def arrow_columns(path: Path) -> Iterator[dict[str, pa.Array]]:
    """The batches of an Arrow file, which Feather is, or of an Arrow stream."""
    sizes, advice = _packed_buffers(path), "write it uncompressed, or in smaller batches"
    check_unpacked(sum(sizes.tolist()), path, advice)
    if sizes.max(initial=0) > MOST_AT_ONCE:
        raise CalibrantError(f"a column of one batch unpacks past the limit of {MOST_AT_ONCE >> 20} MiB; {advice}")
    options = pa.ipc.IpcReadOptions(use_threads=False)
    with pa.memory_map(os.fsencode(path)) as source:
        if source.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(source, options=options)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(source, options=options)
        for batch in batches:
            batch.validate(full=True)
            for at in range(0, len(batch), CHUNK_ROWS):
                yield dict(zip(batch.schema.names, map(_plain, batch.slice(at, CHUNK_ROWS).columns), strict=True))


def tensors(path: Path) -> dict[str, Array]:
    """The arrays of a safetensors file. bfloat16, which NumPy lacks, becomes float32 without loss."""
    import safetensors

    if path.stat().st_size > storage.MAX_ARCHIVE_BYTES:
        raise CalibrantError("it is past the limit of 16 GiB; split it, or save it as .npy")
    arrays = {}
    for name, tensor in sorted(safetensors.deserialize(path.read_bytes())):  # type: ignore[no-untyped-call]
        kind, data = tensor["dtype"], tensor["data"]
        if kind == "BF16":
            array = np.left_shift(np.frombuffer(data, "<u2"), 16, dtype="<u4").view("<f4")
        elif kind == "BOOL":
            array = np.frombuffer(data, bool)
        elif kind[0] in _SAFE_TYPES and kind[1:] in ("8", "16", "32", "64"):
            array = np.frombuffer(data, f"<{_SAFE_TYPES[kind[0]]}{int(kind[1:]) // 8}")
        else:
            raise CalibrantError(f"its tensor {quote(name)} has the type {kind}; save it as float32 or bfloat16")
        arrays[name] = array.reshape(tensor["shape"])
    return arrays
