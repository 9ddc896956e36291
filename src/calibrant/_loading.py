"""Reading back what `.save(path)` wrote."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from calibrant import _parquet, _storage
from calibrant._arrays import Array
from calibrant._errors import CalibrantError, quote
from calibrant._models.calibration.model import CalibratedModel
from calibrant._models.logit_map import LogitMap
from calibrant._models.ngram import NGram
from calibrant._models.table import Table
from calibrant._scores import Scores

_KINDS: dict[str, Any] = {"table": Table, "ngram": NGram, "logit-map": LogitMap}


def load(path: _storage.PathLike, *, model: Any = None) -> Any:
    """The Scores, model or map that `.save(path)` wrote. No file can make this run code.

    A calibration of a model of your own is saved without that model; pass it as `model`. A calibrated language model
    is saved by name, and is loaded by that name unless you pass it too.
    """

    def language_model(name: str, **settings: Any) -> Any:
        from calibrant.hf import LanguageModel

        return LanguageModel(name, **settings) if model is None else model

    return read_saved(path, model, language_model)


def read_saved(path: _storage.PathLike, model: Any, language_model: Callable[..., Any]) -> Any:
    """As `load`, with a say in how a language model is opened."""
    with _storage.opening(path):
        with open(path, "rb") as stream:
            magic = stream.read(4)
        if magic == b"PAR1" and _parquet.is_saved_scores(path):
            return Scores.concat(Scores._of(*part) for part in _parquet.read_scores(path))
        if magic != b"PK\x03\x04":
            raise CalibrantError(
                "it is damaged, or Calibrant did not save it; `calibrant evaluate` reads other tools' files"
            )
        header, arrays = _storage.unpack(path)
        if header["kind"] != "language-model":
            return _restore(header, arrays, model)
        settings = {key: header["settings"][key] for key in ("dtype", "window", "stride", "start_token", "temperature")}
        made = language_model(header["settings"]["model"], **settings)
        if model is None:
            made._expect(header["settings"])
        for state in header["maps"]:
            made = made._with_map(LogitMap._restore(state, {}))
        return made


def _restore(header: dict[str, Any], arrays: dict[str, Array], model: Any) -> Any:
    if header["kind"] in _KINDS:
        return _KINDS[header["kind"]]._restore(header, arrays)
    if header["kind"] != "calibrated":
        raise CalibrantError(
            f"it holds a model of kind {quote(header['kind'])}, unknown to this release; upgrade Calibrant"
        )
    if header["base"]:
        inner = {name.removeprefix("base/"): array for name, array in arrays.items() if name.startswith("base/")}
        model = _restore(header["base"], inner, model)
    elif model is None:
        raise CalibrantError(
            "it calibrates a model that could not be saved with it; pass that model: load(path, model=...)"
        )
    return CalibratedModel._restore(header, arrays, model)
