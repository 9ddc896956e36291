"""`load`: whatever Calibrant saved, and ARPA files."""

import json
import os
from typing import Any

from calibrant._base import ownership, storage
from calibrant._base.errors import CalibrantError
from calibrant._base.options import ModelOptions, PathLike, ReadOptions
from calibrant._core import parquet
from calibrant._core.scores import Scores, read_saved_scores
from calibrant._files.models import arpa
from calibrant._files.models.saved import read_archive
from calibrant._files.open.streams import open_input
from calibrant._models.protocols import Model
from calibrant._text.model import TokenModel


def load(path: PathLike, *, model: Model | TokenModel | None = None) -> Any:
    """Return the Scores, model or map that `.save(path)` wrote, the Evaluation in a JSON report, or an ARPA model.

    No file can make this run code. An ARPA model scores and samples sentences.

    Args:
        path: The file.
        model: The model that a saved calibration applies to. A calibration of a model of your own is saved without
            that model, and so needs this. A calibrated language model is saved by name, and is loaded by that name
            unless you pass it here.
    """
    with storage.report_read_errors(path):
        with open(path, "rb") as stream:
            magic = stream.read(4)
        if magic == ownership.PARQUET_MAGIC and parquet.is_saved_scores(path):
            return Scores.concat(read_saved_scores(path))
        if magic != ownership.ZIP_MAGIC:
            return _load_text(path)
    return read_archive(path, ModelOptions(), model)


def _load_text(path: PathLike) -> Any:
    from calibrant._report.restoring import restore_evaluation

    # PowerShell saves what a command prints as UTF-16, which `json.loads` reads by itself.
    with open(path, "rb") as stream:
        is_object = stream.read(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")
        stream.seek(0)
        saved = json.loads(stream.read()) if is_object else {}
    if {"format", "models", "comparisons"} <= saved.keys():
        return restore_evaluation(saved)
    with open_input(os.fspath(path), ReadOptions()) as file:
        if arpa.recognises(file):
            return arpa.read(file)
    raise CalibrantError("it is damaged, or Calibrant did not save it; `calibrant evaluate` reads other tools' files")
