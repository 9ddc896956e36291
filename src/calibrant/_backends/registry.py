"""Which back end opens which source."""

import importlib
from fnmatch import fnmatchcase

from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ModelOptions
from calibrant._text.model import TokenModel

# A pattern of sources, and the module whose `open_model(source, running) -> TokenModel` opens them.
BACKENDS = {
    "hf:*": "calibrant._backends.language_model",
    "gguf:*": "calibrant._backends.gguf",
    "*.[gG][gG][uU][fF]": "calibrant._backends.gguf",
}


def _pattern_of(source: str) -> str | None:
    return next((pattern for pattern in BACKENDS if fnmatchcase(source, pattern)), None)


def backend_of(source: str) -> str | None:
    """The module that opens a source, if it is a language model."""
    return BACKENDS.get(_pattern_of(source) or "")


def prefix_of(source: str) -> str:
    """What stands before a model's path or id, such as `hf:`. A file that is known by its ending has none."""
    return (_pattern_of(source) or "").partition("*")[0]


def open_language_model(source: str, running: ModelOptions) -> TokenModel:
    """Its weights may not be loaded yet."""
    if (module := backend_of(source)) is None:
        raise CalibrantError(f"no back end of this release opens {quote(source, 200)}; upgrade Calibrant")
    model: TokenModel = importlib.import_module(module).open_model(source, running)
    return model
