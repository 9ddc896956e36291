"""Making sure, before any scoring, that a model and its reference will predict the same tokens from the same ones."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from calibrant._base.arrays import Array, encode, mix
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ModelOptions

_PADDING = re.compile(r"(\[PAD\d+\])?")  # as llama.cpp's converter fills the ids that a tokenizer lacks
_MARKUP = re.compile(r"(<.+>|\[.+\])?")
_SPACES = str.maketrans("▁Ġ", "  ")
# Settings that do not change what a model says at a position.
_INCIDENTAL = ("model", "revision", "data", "data_checksum", "text_checksum", "clusters", "samples")
_OF_KEEPING = ("sketch", "seed", "tokens")


def _checksum(value: object) -> str:
    return hashlib.sha256(encode(json.dumps(value, sort_keys=True))).hexdigest()[:16]


def tokens_checksum(spellings: list[str] | None) -> str | None:
    """The same for one tokenizer in any back end, whatever padding or control tokens have been added at its end."""
    if spellings is None:
        return None
    plain = ["" if _PADDING.fullmatch(token) else token.translate(_SPACES) for token in spellings]
    while plain and _MARKUP.fullmatch(plain[-1]):
        plain.pop()
    return _checksum(plain)


def identity_of(settings: Mapping[str, object]) -> str:
    """What tells one reference from another."""
    return _checksum({key: value for key, value in settings.items() if key not in (*_INCIDENTAL, *_OF_KEEPING)})


class InputFingerprint(NamedTuple):
    """What a model is given, in brief. The settings serve to say why two differ."""

    name: str
    settings: Mapping[str, Any]
    rows: int
    checksum: int

    @classmethod
    def of(cls, name: str, settings: Mapping[str, object], contexts: Iterable[Array]) -> Self:
        rows = checksum = 0
        for part in contexts:
            checksum += int(mix(part + np.arange(rows, rows + len(part), dtype=np.uint64)).sum())
            rows += len(part)
        return cls(name, settings, rows, checksum % 2**64)


def require_same_input(reference: InputFingerprint, model: InputFingerprint) -> None:
    both = f"{quote(model.name, 200)} and the reference {quote(reference.name, 200)}"

    def differs(key: str) -> bool:
        return key in reference.settings and key in model.settings and reference.settings[key] != model.settings[key]

    def flag(key: str) -> CalibrantError:
        name, theirs = "--" + key.replace("_", "-"), reference.settings[key]
        values = "" if key == "chat_template" else f" ({model.settings[key]} and {theirs})".replace("None", "none")
        return CalibrantError(f"{both} differ in {name}{values}, so do not see the same text; give them the same")

    if differs("tokens") and None not in (reference.settings["tokens"], model.settings["tokens"]):
        raise CalibrantError(
            f"{both} have different tokenizers, so there is no KL between their tokens; "
            "evaluate them without a reference, in bits per byte"
        )
    for key in filter(differs, ("protocol", "score")):
        raise flag(key)
    if (reference.rows, reference.checksum) == (model.rows, model.checksum):
        return
    counts = f"{model.rows:,} and {reference.rows:,} positions"
    if differs("data_checksum"):
        raise CalibrantError(
            f"{both} are not over the same data ({counts}); give the data that the reference was scored on, "
            f"{quote(reference.settings.get('data'), 200)}, as it was then"
        )
    for key in filter(differs, ModelOptions.names_that_change("input")):
        raise flag(key)
    raise CalibrantError(
        f"{both} have different tokens ({counts}), so either the data or the tokenizer differs; "
        "give the text that the reference was made from, in the same order, and models with one tokenizer"
    )
