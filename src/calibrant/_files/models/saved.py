"""Reading back what `.save(path)` wrote."""

from calibrant._backends.registry import open_language_model
from calibrant._base import storage
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.migrations import upgrade_language_model_header
from calibrant._base.options import ModelOptions, PathLike
from calibrant._calibration.logit_map import MAP_KINDS, LogitMap, restore_map
from calibrant._calibration.model import CalibratedModel
from calibrant._models.arpa import Arpa
from calibrant._models.ngram.model import NGram
from calibrant._models.protocols import Model
from calibrant._models.table import Table
from calibrant._text.model import MODEL_KINDS, TokenModel


def read_archive(
    path: PathLike, options: ModelOptions, model: Model | TokenModel | None = None
) -> Model | TokenModel | LogitMap:
    """Return a saved model or map. A language model is run as it was fitted, except where `options` say otherwise."""
    with storage.report_read_errors(path):
        state = storage.unpack(path)
        if state.header["kind"] in MAP_KINDS:
            return restore_map(state.header)
        if state.header["kind"] in MODEL_KINDS:
            return _restore_language_model(state.header, options, model)
        return _restore_outcome_model(state, model)


def read_map(path: PathLike) -> LogitMap:
    """Return the saved map of logits, and refuse any other kind of file."""
    with storage.report_read_errors(path):
        header = storage.read_archive_header(path)
        if header["kind"] not in MAP_KINDS:
            raise CalibrantError("it is not a map of logits; make one with `calibrant calibrate LOGITS.npz`")
        return restore_map(header)


def apply_fitted_options(header: storage.Header, options: ModelOptions) -> ModelOptions:
    """Return the options for a saved language model: those that are given, and otherwise those of its fit.

    Its window, stride and start token go with the protocol that it was fitted under. A default window stays the
    default, which for a prompt is the whole context.
    """
    header = upgrade_language_model_header(header)
    saved = {**header["settings"], "score": header["score"]}
    names = [*ModelOptions.names_that_change("scores"), "protocol", "score"]
    if options.protocol in (None, saved["protocol"]):
        names += ModelOptions.names_that_change("input")
    if header["default_window"]:
        names = [name for name in names if name not in ("window", "stride")]
    return options.with_defaults(ModelOptions(**{name: saved[name] for name in names if name in saved}))


def _restore_language_model(
    header: storage.Header, options: ModelOptions, model: Model | TokenModel | None
) -> TokenModel:
    """Return a language model with its saved maps applied. Unless it is given, it is opened by its saved name."""
    header = upgrade_language_model_header(header)
    if model is None:
        model = _open_by_saved_name(header, options)
    if not isinstance(model, TokenModel):
        raise CalibrantError(f"it calibrates a language model, not a {type(model).__name__}; pass a LanguageModel")
    for saved_map in header["maps"]:
        model = model.with_map(restore_map(saved_map))
    return model


def _open_by_saved_name(header: storage.Header, options: ModelOptions) -> TokenModel:
    """Open the language model that a map was fitted to, and refuse it if its weights have changed since."""
    model = open_language_model(header["source"], apply_fitted_options(header, options))
    if model.template is None:
        model.template = header["chat_template"]
    weights = model.backend.weights()
    settings = header["settings"]
    if weights.dtype == settings["dtype"] and weights.checksum != settings["weights"]:
        raise CalibrantError(
            f"its map was fitted to other weights than {model.backend.name} has now; calibrate again or, to apply it "
            "to a model of your choice, pass that: load(path, model=...)"
        )
    return model


def _restore_outcome_model(state: storage.State, model: Model | TokenModel | None) -> Model:
    """Return a saved model of whole outcomes. `model` is the base of a calibration that was saved without one."""
    header, arrays = state
    if header["kind"] == "table":
        return Table.restore(state)
    if header["kind"] == "ngram":
        return NGram.restore(state)
    if header["kind"] == "arpa":
        return Arpa.restore(state)
    if header["kind"] != "calibrated":
        raise CalibrantError(
            f"it holds a model of kind {quote(header['kind'])}, unknown to this release; upgrade Calibrant"
        )
    if header["base"]:
        base_arrays = {name.removeprefix("base/"): arrays[name] for name in arrays if name.startswith("base/")}
        model = _restore_outcome_model(storage.State(header["base"], base_arrays), model)
    if not isinstance(model, Model):
        raise CalibrantError(
            "it calibrates a model that could not be saved with it; pass that model: load(path, model=...)"
        )
    return CalibratedModel.restore(state, model)
