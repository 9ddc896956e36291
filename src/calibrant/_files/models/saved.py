"""Reading back what `.save(path)` wrote."""

import os
import warnings
from dataclasses import replace
from typing import Any

from calibrant._backends.registry import open_language_model
from calibrant._base import storage
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import DOCUMENTS, ModelOptions, PathLike, ReadOptions
from calibrant._base.public import ours, record_of, rewrap, wrap
from calibrant._calibration.logit_map import MAP_KINDS, LogitMap, restore_map
from calibrant._calibration.model import CalibratedModel, Levels
from calibrant._core import parquet
from calibrant._core.batch import Batch
from calibrant._core.scores import Scores
from calibrant._files.models import arpa
from calibrant._files.open.streams import opened
from calibrant._models.arpa import Arpa, Sentences
from calibrant._models.listing import Listing
from calibrant._models.ngram.grams import Grams
from calibrant._models.ngram.model import NGram
from calibrant._models.protocols import Model
from calibrant._models.table import Table
from calibrant._text.model import TokenModel
from calibrant._text.scorer import MODEL_KINDS


def load(path: PathLike, *, model: Model | TokenModel | None = None) -> Any:
    """The Scores, model or map that `.save(path)` wrote, or the model in an ARPA file. No file can make this run code.

    A calibration of a model of your own is saved without that model; pass it as `model`. A calibrated language model
    is saved by name, and is loaded by that name unless you pass it too. An ARPA model scores and samples sentences.
    """
    with storage.opening(path):
        with open(path, "rb") as stream:
            magic = stream.read(4)
        if magic == b"PAR1" and parquet.is_saved_scores(path):
            return wrap(Scores, Batch.concat(parquet.read_scores(path)))
        if magic != b"PK\x03\x04":
            with opened(os.fspath(path), ReadOptions()) as file:
                if arpa.recognises(file):
                    return arpa.read(file)
            raise CalibrantError(
                "it is damaged, or Calibrant did not save it; `calibrant evaluate` reads other tools' files"
            )
    return read_archive(path, ModelOptions(), model)


def read_archive(
    path: PathLike, running: ModelOptions, model: Model | TokenModel | None = None
) -> Model | TokenModel | LogitMap:
    """A saved model or map. A language model is run as it was fitted, but for what `running` gives."""
    with storage.opening(path):
        state = storage.unpack(path)
        if state.header["kind"] in MAP_KINDS:
            return restore_map(state.header)
        if state.header["kind"] in MODEL_KINDS:
            return _language_model(state.header, running, model)
        return _of_whole_outcomes(state, model)


def read_map(path: PathLike) -> LogitMap:
    with storage.opening(path):
        header = storage.header_of(path)
        if header["kind"] not in MAP_KINDS:
            raise CalibrantError("it is not a map of logits; make one with `calibrant calibrate LOGITS.npz`")
        return restore_map(header)


def as_fitted(header: storage.Header, running: ModelOptions) -> ModelOptions:
    """How to run a saved language model. Its stride and start token go with the protocol that it was fitted under."""
    saved = {"protocol": DOCUMENTS, "revision": None, "score": header.get("score"), **header["settings"]}
    kept = ["dtype", "temperature", "revision", "protocol", "score"]
    if running.protocol in (None, saved["protocol"]):
        kept += ["window", "stride", "start_token"]
    return running.over(ModelOptions(**{key: saved[key] for key in kept}))


def _language_model(header: storage.Header, running: ModelOptions, model: Model | TokenModel | None) -> TokenModel:
    saved = header["settings"]
    source = header.get("source", f"hf:{saved['model']}")
    made = open_language_model(source, as_fitted(header, running)) if model is None else ours(model) or model
    if not isinstance(made, TokenModel):
        raise CalibrantError(f"it calibrates a language model, not a {type(made).__name__}; pass a LanguageModel")
    scorer = record_of(made)
    if model is None and scorer.template is None:
        scorer = replace(scorer, template=header.get("chat_template"))
    if model is None and (own := scorer.backend.weights()).dtype == saved["dtype"] and own.checksum != saved["weights"]:
        note = (
            f"The map was fitted to other weights than {scorer.backend.name} has now. If you changed them in memory, "
            "save them to a folder and calibrate that, or pass the model: load(path, model=...)."
        )
        warnings.warn(note, stacklevel=4)
        scorer = replace(scorer, notes=(note,))
    return rewrap(made, replace(scorer, maps=(*scorer.maps, *map(restore_map, header["maps"]))))


def _of_whole_outcomes(state: storage.State, model: Model | TokenModel | None) -> Model:
    header, arrays = state
    if header["kind"] == "table":
        return wrap(Table, Listing.restore(state))
    if header["kind"] == "ngram":
        return wrap(NGram, Grams.restore(state))
    if header["kind"] == "arpa":
        return wrap(Arpa, Sentences.restore(state))
    if header["kind"] != "calibrated":
        raise CalibrantError(
            f"it holds a model of kind {quote(header['kind'])}, unknown to this release; upgrade Calibrant"
        )
    if header["base"]:
        inner = {name.removeprefix("base/"): array for name, array in arrays.items() if name.startswith("base/")}
        model = _of_whole_outcomes(storage.State(header["base"], inner), model)
    if not isinstance(model, Model):
        raise CalibrantError(
            "it calibrates a model that could not be saved with it; pass that model: load(path, model=...)"
        )
    return wrap(CalibratedModel, Levels.restore(state, model))
