"""The one exception that bad input raises, and helpers for wording it."""

import importlib
import math
from types import ModuleType

MAX_SAMPLES = 10**8  # that may be drawn at a time, as they are held in memory


class CalibrantError(ValueError):
    """Input that Calibrant refuses. The message says where, why and what to do."""

    __module__ = "calibrant"


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CalibrantError(
            f"{module} cannot be imported ({error}); in a clone of Calibrant, run: pip install '.[{extra}]'"
        ) from error


def quote(value: object, limit: int = 60) -> str:
    """Return a user's value for use inside a message: shortened, and with control characters escaped."""
    text = repr(value.item() if hasattr(value, "item") else value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    """Return the first line of another library's exception, or its type's name if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def check_fraction(name: str, value: float) -> None:
    """Refuse a level or a share that is not strictly between 0 and 1."""
    if not 0 < value < 1:
        raise CalibrantError(f"{name} is {value}; give a number strictly between 0 and 1")


def check_integer(name: str, value: int, least: int = 1, most: float = math.inf) -> None:
    """Refuse a count that is not a whole number from `least` to `most`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise CalibrantError(f"{name} is {quote(value)}; give a whole number of at least {least}")
    if value > most:
        raise CalibrantError(f"{name} is {quote(value)}, past the limit of {most:,}; give less")
