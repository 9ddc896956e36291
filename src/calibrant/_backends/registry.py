"""Which back end opens which source."""

import importlib

from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import LANGUAGE_MODEL, ModelOptions
from calibrant._text.model import TokenModel

# For each `NAME:` that a source may start with, the module whose `open_model(source, options) -> TokenModel` opens it.
BACKENDS = {"hf": "calibrant._backends.language_model", "gguf": "calibrant._backends.gguf"}
_FILE_ENDINGS = {".gguf": "gguf"}  # of the files that need no prefix


def find_backend_prefix(source: str) -> str:
    """Return what stands before a model's path or id, such as `hf:`, or nothing if no back end is named there."""
    return next((f"{name}:" for name in BACKENDS if source.startswith(f"{name}:")), "")


def find_backend(source: str) -> str | None:
    """Return the name of the back end that opens a source, or None if the source is not a language model."""
    by_ending = (name for ending, name in _FILE_ENDINGS.items() if source.lower().endswith(ending))
    return find_backend_prefix(source).removesuffix(":") or next(by_ending, None)


def open_language_model(source: str, options: ModelOptions) -> TokenModel:
    """Open a model with those of the options that its back end takes. Its weights may not be loaded yet."""
    if (backend := find_backend(source)) is None:
        raise CalibrantError(f"no back end of this release opens {quote(source, 200)}; upgrade Calibrant")
    module = importlib.import_module(BACKENDS[backend])
    model: TokenModel = module.open_model(source, options.for_source((LANGUAGE_MODEL, backend)))
    return model
