"""Opening the arrays in NumPy and safetensors files, and reading those of one length as a table."""

import math
import os
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Literal

import numpy as np
import pyarrow as pa

from calibrant._base import ownership, storage
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ReadOptions
from calibrant._core.columns import CHUNK_ROWS
from calibrant._files import names
from calibrant._files.open.streams import InputFile, open_input
from calibrant._files.tabular.frames import TableFile, iterate_frames
from calibrant._files.tabular.layout import UNLABELLED
from calibrant._files.tabular.targets import load_targets

ARRAY_FORMATS = {"npy": "npy", "zip": "npz", "safetensors": "safetensors"}  # by the kind of file, its name in results
_TENSOR_TYPES = ("BOOL", "BF16", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64")


def read_arrays(file: InputFile) -> dict[str, Array]:
    """Return the file's arrays by name. NumPy's are memory-mapped unless they are compressed."""
    with storage.report_read_errors(file.name), file.path.open("rb") as stream:
        if file.kind == "safetensors":
            return _read_safetensors(file.path)
        if file.kind == "npy":
            return {UNLABELLED: _memory_map(file.path, stream, file.path.stat().st_size)}
        return _read_npz(file.path, stream)


def read_targets(options: ReadOptions) -> dict[str, Array]:
    """Return the array in the file that `--targets` names, under the name `targets`, or {} if it names none."""
    if not options.targets or load_targets(options):
        return {}
    with open_input(os.fspath(options.targets), options) as file:
        return {"targets": np.array(read_arrays(file)[UNLABELLED])}


def _memory_map(path: Path, stream: IO[bytes], size: int) -> Array:
    """Map the `.npy` array that starts at the stream's position and takes `size` bytes."""
    shape, is_fortran, dtype = storage.read_array_header(stream, size)
    if not math.prod(shape):
        raise CalibrantError("it holds an empty array")
    order: Literal["F", "C"] = "F" if is_fortran else "C"
    return np.asarray(np.memmap(path, dtype, mode="r", offset=stream.tell(), shape=shape, order=order))


def _read_npz(path: Path, stream: IO[bytes]) -> dict[str, Array]:
    """Return an .npz file's arrays by name. Those that are not compressed are mapped into memory, not read."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        if ownership.HEADER in archive.namelist():
            raise CalibrantError("it is a saved model, not scores; give the held-out data with --data")
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                raise CalibrantError("it is a zip archive; unpack it or, if it is a workbook, save it as .xlsx or CSV")
            name = member.filename.removesuffix(".npy")
            if member.compress_type == zipfile.ZIP_STORED:
                # A member's bytes follow a 30-byte header and two more fields, whose lengths end that header.
                stream.seek(member.header_offset + 26)
                stream.seek(sum(struct.unpack("<HH", stream.read(4))), os.SEEK_CUR)
                arrays[name] = _memory_map(path, stream, member.file_size)
            else:
                arrays[name] = storage.read_member(archive, member.filename)
    return arrays


def _read_safetensors(path: Path) -> dict[str, Array]:
    """Read every tensor into memory, in order of name. bfloat16 becomes float32, without loss."""
    import ml_dtypes  # Importing it gives NumPy the bfloat16 type that safetensors asks for.
    import safetensors

    if path.stat().st_size > storage.MAX_ARCHIVE_BYTES:
        raise CalibrantError("it is past the limit of 16 GiB; split it, or save it as .npy")
    arrays = {}
    with safetensors.safe_open(path, framework="numpy") as tensors:
        for name in sorted(tensors.keys()):
            dtype = tensors.get_slice(name).get_dtype()
            if dtype not in _TENSOR_TYPES:
                raise CalibrantError(f"its tensor {quote(name)} has the type {dtype}; save it as float32 or bfloat16")
            array = tensors.get_tensor(name)
            arrays[name] = array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array
    return arrays


def open_columns(file: InputFile, arrays: Mapping[str, Array]) -> TableFile:
    """Open arrays of one length as the columns of a table. A matrix is a column of lists, unless it is one wide."""
    arrays = {name: array[:, 0] if array.shape[1:] == (1,) else array for name, array in arrays.items()}
    are_columns = all(array.ndim in (1, 2) and array.dtype.kind in "fiuUb" for array in arrays.values())
    if not are_columns or len(lengths := {len(array) for array in arrays.values()}) != 1:
        raise CalibrantError(
            f"its arrays {names.listing(arrays)} are neither logits with targets nor columns of one length"
        )

    def to_arrow(chunk: Array) -> pa.Array:
        flat = pa.array(chunk.astype(np.float64 if chunk.dtype.kind == "f" else chunk.dtype.newbyteorder("=")).ravel())
        return flat if chunk.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, chunk.shape[1])

    step = max(CHUNK_ROWS // max(array[0].size for array in arrays.values()), 256)
    frames = iterate_frames(
        {name: to_arrow(array[start : start + step]) for name, array in arrays.items()}
        for start in range(0, lengths.pop(), step)
    )
    return TableFile(file, file.described(ARRAY_FORMATS[file.kind]), next(frames), frames)
