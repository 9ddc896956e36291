"""The files that `--data` stands for."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike
from calibrant._files.open.streams import expand


class DataPath(NamedTuple):
    """A file of the data. One that was found in a folder is a single document, under its path from there."""

    path: str
    name: str | None = None  # as in `NAME=FILE`
    folder: str | None = None


def naturally(name: str) -> list[str | int]:
    """A key by which `step-9` comes before `step-10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,100})", name))]


def _is_there(pattern: str) -> bool:
    pattern = os.path.expanduser(pattern)
    return (
        pattern == "-"
        or os.path.exists(pattern)
        or (glob.has_magic(pattern) and bool(glob.glob(pattern, recursive=True)))
    )


def named(given: PathLike) -> tuple[str | None, str]:
    """`[NAME=]FILE`, as its name and its path or glob. A path that exists is never split."""
    text = os.fspath(given)
    cuts = [-1, *(at for at, char in enumerate(text) if char == "=" and isinstance(given, str))]
    cut = next((at for at in cuts if _is_there(text[at + 1 :])), -1)
    return text[:cut] if cut > 0 else None, os.path.expanduser(text[cut + 1 :])


def _in_folder(folder: str) -> list[str]:
    """At any depth, without what is hidden."""

    def refuse(error: OSError) -> None:
        raise CalibrantError(f"cannot read {error.filename}: {error.strerror}; check the path")

    found = []
    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [os.path.join(parent, name) for name in files if not name.startswith(".")]
    if not found:
        raise CalibrantError(f"the folder {folder} holds no file; put one text file there for each document")
    return sorted(found, key=lambda path: (naturally(Path(path).as_posix()), path))


def places(given: Sequence[PathLike]) -> list[DataPath]:
    """In order, each once."""
    found: dict[str, DataPath] = {}
    for name, pattern in map(named, given):
        for path in expand(pattern):
            folder = path if os.path.isdir(path) else None
            for file in [path] if folder is None else _in_folder(folder):
                if (whole := os.path.abspath(file)) in found:
                    raise CalibrantError(
                        f"{file} is in the data twice, which would make intervals too narrow; give it once"
                    )
                found[whole] = DataPath(file, name, folder)
    return list(found.values())
