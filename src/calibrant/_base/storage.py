"""Saving without loss: atomic writes, and archives of arrays that carry a format version and no pickle."""

import errno
import json
import math
import os
import secrets
import stat
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from calibrant._base.arrays import Array, encode_utf8
from calibrant._base.errors import CalibrantError, first_line
from calibrant._base.options import PathLike
from calibrant._base.ownership import HEADER, refuse_to_lose

FORMAT = 1
MAX_ARCHIVE_BYTES = 16 << 30
Header: TypeAlias = dict[str, Any]  # JSON


class State(NamedTuple):
    """Something in its saved form: a JSON header, and arrays by name."""

    header: Header
    arrays: dict[str, Array]


def nested_state(state: State, key: str) -> State:
    """Return the state that is nested under one key: that entry of the header, and the arrays named `key/...`."""
    arrays = {name.partition("/")[2]: array for name, array in state.arrays.items() if name.startswith(f"{key}/")}
    return State(state.header[key], arrays)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which replaces `path` in one step once it is whole and on the disk.

    It has the mode and the group of any earlier file from the start, so that what was private is never less so.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise CalibrantError(f"cannot write {path}: it is not a regular file; give a file name")
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        earlier = target.stat() if target.exists() else None
        with open(temporary, "xb", opener=partial(os.open, mode=0o600 if earlier else 0o666)) as stream:
            if earlier is not None:
                _copy_access(earlier, temporary)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    except OSError as error:
        raise CalibrantError(
            f"cannot write {path}: {error.strerror or first_line(error)}. Any earlier file there is unchanged"
        ) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def _copy_access(earlier: os.stat_result, path: Path) -> None:
    """Give a file another's mode and group. If that group cannot be set, its own group gets no access."""
    mode = stat.S_IMODE(earlier.st_mode)
    if path.stat().st_gid != earlier.st_gid:
        try:
            os.chown(path, -1, earlier.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG
    with suppress(PermissionError):  # Some file systems have no modes.
        path.chmod(mode)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically, escaping what cannot be encoded."""
    with atomic_write(path) as stream:
        stream.write(text.encode("utf-8", "backslashreplace"))


@contextmanager
def report_read_errors(path: PathLike) -> Iterator[None]:
    """Turn any error while a binary file is read into one that names it. An unexpected one is reported as damage."""
    try:
        yield
    except CalibrantError as error:
        raise (error if str(path) in str(error) else CalibrantError(f"{path}: {error}")) from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise CalibrantError(f"cannot read {path}: {os.strerror(error.errno or 2)}; check the path") from error
    except Exception as error:  # zipfile, zlib, NumPy and Arrow each have their own kinds
        raise CalibrantError(
            f"{path} is damaged or is not the kind of file expected ({first_line(error)}); restore it or write it again"
        ) from error


@contextmanager
def report_full_temporary_folder() -> Iterator[None]:
    """Turn a lack of room while a temporary file is written into an error that names the folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise CalibrantError(
            f"there is no room for a temporary file in {tempfile.gettempdir()} ({error.strerror}); free some, or set "
            "TMPDIR to another folder"
        ) from error


def check_format(header: Header) -> None:
    """Refuse a file that a later release wrote in a newer format."""
    if header["format"] > FORMAT:
        raise CalibrantError(
            f"it has format version {header['format']}, newer than the {FORMAT} that this release reads; "
            "upgrade Calibrant"
        )


def pack(stream: IO[bytes], state: State) -> None:
    """Write a zip archive of one JSON header and `.npy` members."""
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open(HEADER, "w") as member:
            member.write(json.dumps({"format": FORMAT, **state.header}).encode())
        for name, array in state.arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def save(path: PathLike, state: State, *, force: bool = False) -> None:
    """Write a state atomically, as the zip archive of `pack`. Only `force` replaces a file of the user's own."""
    refuse_to_lose(path, force=force)
    with atomic_write(path) as stream:
        pack(stream, state)


def read_array_header(member: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    """Read an `.npy` header, and return the shape, whether the order is Fortran's, and the dtype.

    Pickled objects are refused, and so is an array that is larger than the `size` bytes that are there.
    """
    if np.lib.format.read_magic(member) == (1, 0):
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(member)
    else:
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(member)
    if dtype.hasobject:
        raise CalibrantError("it holds pickled objects, which could run code; save plain numeric arrays")
    if math.prod(shape) * max(dtype.itemsize, 1) > size:
        raise CalibrantError(f"it declares an array of shape {shape} but holds only {size} bytes; write it again")
    return shape, fortran, dtype


def read_member(archive: zipfile.ZipFile, name: str) -> Array:
    """Read one array of a zip archive. One that would unpack to more than the limit is refused."""
    size = archive.getinfo(name).file_size
    if size > MAX_ARCHIVE_BYTES:
        raise CalibrantError(f"{name} unpacks to {size} bytes, past the limit of 16 GiB; split it, or save it as .npy")
    with archive.open(name) as member:
        read_array_header(member, size)
        member.seek(0)
        array: Array = np.lib.format.read_array(member, allow_pickle=False)
        return array


def read_archive_header(source: PathLike | IO[bytes]) -> Header:
    """Read an archive's header, without its arrays."""
    with zipfile.ZipFile(source) as archive:
        if sum(info.file_size for info in archive.infolist()) > MAX_ARCHIVE_BYTES:
            raise CalibrantError("it unpacks to more than the limit of 16 GiB")
        header: Header = json.loads(archive.read(HEADER))
    check_format(header)
    return header


def unpack(source: PathLike | IO[bytes]) -> State:
    """Read the header and the arrays of an archive. Zip's checksums reveal damage."""
    header = read_archive_header(source)
    with zipfile.ZipFile(source) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        return State(header, {name.removesuffix(".npy"): read_member(archive, name) for name in members})


def labels_to_array(labels: Array) -> Array:
    """Return labels in a form that needs no pickle: integers as they are, and others as the bytes of a JSON list."""
    if labels.dtype != object:
        return labels
    try:
        return np.frombuffer(
            encode_utf8(json.dumps(labels.tolist(), ensure_ascii=False, default=np.generic.item)), np.uint8
        )
    except TypeError as error:
        raise CalibrantError("only outcomes that are strings, numbers or tuples of them can be saved") from error


def labels_from_array(array: Array) -> Array:
    """Return the labels that `labels_to_array` encoded."""
    if array.dtype != np.uint8:
        return array

    def lists_to_tuples(value: object) -> object:
        return tuple(map(lists_to_tuples, value)) if isinstance(value, list) else value

    return np.fromiter(map(lists_to_tuples, json.loads(array.tobytes().decode("utf-8", "surrogatepass"))), object)
