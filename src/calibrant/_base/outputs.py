"""Checks on an output file before any long work: it can be written, loses nothing, and no other run has it."""

import errno
import hashlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calibrant._base.errors import CalibrantError, first_line
from calibrant._base.options import PathLike
from calibrant._base.ownership import refuse_to_lose

_MODEL_FILE_NAME = re.compile(
    r".*(config|tokenizer|vocab|merges|tokens|tekken|index).*\.(json|txt)|.*\.(safetensors|bin|model|jinja|gguf|py)"
)
_LOCKS_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def claim_output(path: PathLike, inputs: Iterable[PathLike], *, force: bool) -> Iterator[None]:
    """Lock a file that is to be written.

    One that cannot be written, or that is one of the `inputs`, is refused. Without `force`, so is any file that
    Calibrant did not write.
    """
    try:
        target = Path(path).resolve()
        if not target.parent.is_dir() or target.is_dir():
            raise CalibrantError(f"cannot write {path}: give a file name in a folder that exists")
        if target.exists() and not target.is_file():
            raise CalibrantError(f"cannot write {path}: it is not a regular file; give a file name")
        if target.exists() and any(_is_part_of_input(Path(name), target) for name in inputs):
            raise CalibrantError(f"{path} is also an input, and would be lost; choose another name")
    except OSError as error:
        raise CalibrantError(f"cannot write {path}: {error.strerror}; choose another place") from error
    refuse_to_lose(path, force=force)
    name = hashlib.blake2b(os.fsencode(target.name), digest_size=8).hexdigest()
    with hold_lock(target.with_name(f".calibrant-{name}.lock"), path):
        yield


def _is_part_of_input(source: Path, target: Path) -> bool:
    """Return whether the target is this input or, if the input is a model's folder, one of that model's files."""
    if str(source) == "-":  # The shell may have opened the target as standard input.
        with suppress(OSError):
            return os.path.samestat(os.fstat(0), target.stat())
    if os.path.isdir(source):  # results may be kept beside the model
        return source.samefile(target.parent) and bool(_MODEL_FILE_NAME.fullmatch(target.name))
    return os.path.exists(source) and source.samefile(target)


@contextmanager
def hold_lock(path: Path, output: PathLike) -> Iterator[None]:
    """Hold the lock file `path` on behalf of `output`, which messages name.

    Taking the lock also shows that its folder can be written. The lock ends with its process.
    """
    import filelock

    lock = filelock.FileLock(path, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise CalibrantError(f"another run is writing {output}; wait for it, or choose another name") from None
    except OSError as error:
        if error.errno not in _LOCKS_UNSUPPORTED:
            cause = error.strerror or first_line(error)
            raise CalibrantError(f"cannot write {output}: {cause}; choose another place") from error
        warnings.warn(f"this file system has no locks, so see that no other run writes {output}", stacklevel=2)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()  # while it is held, so that the next run locks a new file
        lock.release()
