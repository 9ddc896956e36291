"""Checksums that show, before any scoring, whether a model and its reference will see and predict the same tokens."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from calibrant._base.arrays import Array, encode_utf8, splitmix64
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ModelOptions

_PADDING = re.compile(r"(\[PAD\d+\])?")  # as llama.cpp's converter fills the ids that a tokenizer lacks
_MARKUP = re.compile(r"(<.+>|\[.+\])?")
_SPACES = str.maketrans("▁Ġ", "  ")  # as SentencePiece and byte-level BPE write a space
# Settings that do not change what a model says at a position.
_INCIDENTAL_SETTINGS = ("model", "revision", "data", "data_checksum", "text_checksum", "clusters", "samples")
_SKETCH_SETTINGS = ("sketch", "seed", "tokens")


def json_checksum(value: object) -> str:
    return hashlib.sha256(encode_utf8(json.dumps(value, sort_keys=True))).hexdigest()[:16]


def vocabulary_checksum(spellings: list[str] | None) -> str | None:
    """Return a checksum of a vocabulary that is the same in any back end.

    It ignores the padding and control tokens that may have been added at the end.
    """
    if spellings is None:
        return None
    normalised = ["" if _PADDING.fullmatch(token) else token.translate(_SPACES) for token in spellings]
    while normalised and _MARKUP.fullmatch(normalised[-1]):
        normalised.pop()
    return json_checksum(normalised)


def reference_checksum(settings: Mapping[str, object]) -> str:
    """Return a checksum of the settings that tell one reference from another."""
    ignored = (*_INCIDENTAL_SETTINGS, *_SKETCH_SETTINGS)
    return json_checksum({key: value for key, value in settings.items() if key not in ignored})


class InputFingerprint(NamedTuple):
    """A checksum of every scored token with its context. The settings serve only to say why two differ."""

    name: str
    settings: Mapping[str, Any]
    rows: int
    checksum: int

    @classmethod
    def of(cls, name: str, settings: Mapping[str, object], contexts: Iterable[Array]) -> Self:
        """Return the fingerprint of the rows' checksums from `Window.contexts`, however they are cut into parts."""
        rows = checksum = 0
        for part in contexts:
            checksum += int(splitmix64(part + np.arange(rows, rows + len(part), dtype=np.uint64)).sum())
            rows += len(part)
        return cls(name, settings, rows, checksum % 2**64)


def require_same_input(reference: InputFingerprint, model: InputFingerprint) -> None:
    """Refuse a model that would not see the tokens that its reference saw, and give the likeliest cause."""
    both = f"{quote(model.name, 200)} and the reference {quote(reference.name, 200)}"

    def differs(key: str) -> bool:
        return key in reference.settings and key in model.settings and reference.settings[key] != model.settings[key]

    def require_same_options(keys: Iterable[str]) -> None:
        key = next(filter(differs, keys), None)
        if key is None:
            return
        flag = "--" + key.replace("_", "-")
        if key != "chat_template":  # whose values are only checksums
            flag += f" ({model.settings[key]} and {reference.settings[key]})".replace("None", "none")
        raise CalibrantError(f"{both} differ in {flag}, so do not see the same text; give them the same")

    if differs("tokens") and None not in (reference.settings["tokens"], model.settings["tokens"]):
        raise CalibrantError(
            f"{both} have different tokenizers, so there is no KL between their tokens; "
            "evaluate them without a reference, in bits per byte"
        )
    require_same_options(("protocol", "score"))
    if (reference.rows, reference.checksum) == (model.rows, model.checksum):
        return
    counts = f"{model.rows:,} and {reference.rows:,} positions"
    if differs("data_checksum"):
        raise CalibrantError(
            f"{both} are not over the same data ({counts}); give the data that the reference was scored on, "
            f"{quote(reference.settings.get('data'), 200)}, as it was then"
        )
    require_same_options(ModelOptions.names_that_change("input"))
    raise CalibrantError(
        f"{both} have different tokens ({counts}), so either the data or the tokenizer differs; "
        "give the text that the reference was made from, in the same order, and models with one tokenizer"
    )
