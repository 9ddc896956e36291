"""What the command line calls a source: its name, and the model behind it."""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calibrant import _parquet
from calibrant._errors import CalibrantError, quote, require
from calibrant._files.data import Data, read_data
from calibrant._files.options import Reading
from calibrant._files.streams import opened
from calibrant._jobs.options import Running
from calibrant._loading import read_saved
from calibrant._models.table import Table

HUB = "hf:"
_MAP = ",map="
_SETTINGS = {
    "device": str,
    "dtype": str,
    "start_token": str,
    "temperature": float,
    "window": int,
    "stride": int,
    "batch_size": int,
}


@dataclass(frozen=True)
class Source:
    """A file, a glob or `hf:ID`, with the name that it has in results."""

    name: str
    where: str
    running: Running
    how: Reading

    @classmethod
    def parse(cls, text: str, running: Running, how: Reading) -> Source:
        """`[NAME=]SOURCE`. After `hf:ID`, `,key=value` sets an option for that model alone."""
        cuts = [-1, *(at for at, char in enumerate(text) if char == "=")]
        cut = next((at for at in cuts if _is_source(text[at + 1 :])), text.find("="))
        name, where = text[: max(cut, 0)], text[cut + 1 :]
        if not where.startswith(HUB):
            where, _, mapping = where.partition(_MAP)
            how = replace(how, map=mapping or how.map)
            stem = "stdin" if where == "-" else Path(where.removesuffix(".gz")).stem
            stem += f"+{Path(mapping).stem}" if mapping else ""
            return cls(name or stem, os.path.expanduser(where), running, how)
        model, *settings = where.split(",")
        for setting in settings:
            key, _, value = setting.partition("=")
            key = key.replace("-", "_")
            try:
                running = replace(running, **{key: _SETTINGS[key](value)})
            except (KeyError, ValueError):
                raise CalibrantError(
                    f"cannot read the setting {quote(setting)}; "
                    f"write KEY=VALUE, with a key among {', '.join(_SETTINGS)}"
                ) from None
        return cls(name or where.removeprefix(HUB), model, running, how)

    def check(self) -> None:
        """Refuse a model file that is not there, before time goes into other models."""
        if not _is_source(self.where) or os.path.isdir(self.where):
            raise CalibrantError(
                f"there is no file {quote(self.where, 200)}; for a Hugging Face model write hf:{self.where}"
            )

    def model(self) -> Any:
        """Load the model."""
        if self.where.startswith(HUB):
            return self._language_model(self.where.removeprefix(HUB))
        self.check()
        if Path(self.where).is_file():
            with opened(self.where, self.how) as file:
                if file.kind == "parquet" and _parquet.is_saved_scores(file.path):
                    raise CalibrantError("it holds scores, not a model; evaluate it without --data")
                if file.kind == "zip":
                    return read_saved(file.path, None, self._language_model)
        data = Data.concat(read_data(self.where, self.how, draws=False))
        if data.weights is None:
            raise CalibrantError(
                f"{self.where} has no column of counts or probabilities, so it is no model; add one, or see --column"
            )
        return Table(data.outcomes, data.weights)

    def _language_model(self, name: str, **saved: Any) -> Any:
        logging = require("transformers", "hf").utils.logging
        logging.disable_progress_bar()
        logging.set_verbosity_error()
        from calibrant.hf import LanguageModel

        settings = {key: getattr(self.running, key) for key in (*_SETTINGS, "trust_remote_code")}
        if settings["start_token"].lower() == "none":
            settings["start_token"] = None
        # What a saved model was fitted with holds, unless a flag says otherwise.
        return LanguageModel(
            name, **settings | {key: saved[key] for key in saved if getattr(self.running, key) == getattr(Running, key)}
        )


def _is_source(text: str) -> bool:
    text = os.path.expanduser(text.partition(_MAP)[0])
    return (
        text == "-"
        or text.startswith(HUB)
        or os.path.exists(text)
        or (glob.has_magic(text) and bool(glob.glob(text, recursive=True)))
    )


def parse_all(texts: list[str], running: Running, how: Reading) -> list[Source]:
    """Sources with distinct names. Files of one stem are told apart by their paths."""
    sources = [Source.parse(text, running, how) for text in texts]
    stems = [source.name for source in sources]
    sources = [
        replace(source, name=text) if stems.count(source.name) > 1 else source
        for source, text in zip(sources, texts, strict=True)
    ]
    if len({source.name for source in sources}) < len(sources):
        raise CalibrantError("two sources have the same name; give each its own, as in NAME=SOURCE")
    return sources
