"""Finding the files that a path, a glob or a folder stands for."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import PathLike


class DataPath(NamedTuple):
    """One file of `--data`."""

    path: str
    name: str | None = None  # as in `NAME=FILE`
    folder: str | None = None  # the folder that the user gave, in which case the file is a single document
    pattern: str = ""  # the path or the glob that the user gave


def natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key by which `step-9` comes before `step-10`."""
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _sort_paths(paths: Iterable[str]) -> list[str]:
    return sorted(paths, key=lambda path: (natural_sort_key(Path(path).as_posix()), path))


def match_glob(pattern: str) -> list[str]:
    """Return the existing paths that a glob matches, in natural order: `part2` before `part10`.

    A path that exists stands only for itself, even if it holds a character such as `[`.
    """
    if os.path.exists(pattern):
        return [pattern]
    return _sort_paths(glob.glob(pattern, recursive=True))


def expand_input(pattern: str) -> list[str]:
    """Return the inputs that a path, a glob or `-` stands for, and refuse a glob that matches nothing."""
    if not glob.has_magic(pattern):
        return [pattern]  # If it is missing, opening it will say so.
    paths = match_glob(pattern)
    if not paths:
        raise CalibrantError(f"no file matches {quote(pattern)}; check the pattern")
    return paths


def _is_input(pattern: str) -> bool:
    return pattern == "-" or bool(match_glob(os.path.expanduser(pattern)))


def split_data_name(given: PathLike) -> tuple[str | None, str]:
    """Split `[NAME=]FILE` into its name and its path or glob. A path that exists is never split."""
    text = os.fspath(given)
    if isinstance(given, str) and "=" in text and not _is_input(text):
        for sign in re.finditer("=", text):
            name, pattern = text[: sign.start()], text[sign.end() :]
            if _is_input(pattern):
                return name or None, os.path.expanduser(pattern)
    return None, os.path.expanduser(text)


def _list_folder(folder: str) -> list[str]:
    """Return the files at any depth in a folder, in natural order, without hidden files and folders."""

    def refuse(error: OSError) -> None:
        raise CalibrantError(f"cannot read {error.filename}: {error.strerror}; check the path")

    paths = []
    for parent, subfolders, files in os.walk(folder, onerror=refuse):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        paths += [os.path.join(parent, name) for name in files if not name.startswith(".")]
    if not paths:
        raise CalibrantError(f"the folder {folder} holds no file; put one text file there for each document")
    return _sort_paths(paths)


def list_data_files(given: Sequence[PathLike]) -> list[DataPath]:
    """Return the files that the arguments of `--data` stand for, in order, and refuse a file that comes twice."""
    by_absolute_path: dict[str, DataPath] = {}
    for name, pattern in map(split_data_name, given):
        for path in expand_input(pattern):
            folder = path if os.path.isdir(path) else None
            files = [path] if folder is None else _list_folder(folder)
            for file in files:
                absolute_path = os.path.abspath(file)
                if absolute_path in by_absolute_path:
                    raise CalibrantError(
                        f"{file} is in the data twice, which would make intervals too narrow; give it once"
                    )
                by_absolute_path[absolute_path] = DataPath(file, name, folder, pattern)
    return list(by_absolute_path.values())
