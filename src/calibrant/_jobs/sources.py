"""What a run calls a source: its name, and the model behind it."""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self, get_args

from calibrant._backends.registry import backend_of, open_language_model, prefix_of
from calibrant._base import storage
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import DOCUMENTS, USUAL, ModelOptions, PathLike, ReadOptions, option_of
from calibrant._calibration.logit_map import LogitMap
from calibrant._core.provenance import Provenance
from calibrant._files.data.columns import Use
from calibrant._files.data.reading import Data, read_data
from calibrant._files.models import arpa
from calibrant._files.models.saved import as_fitted, read_archive
from calibrant._files.open.containers import starts_as_archive, unpacked_name
from calibrant._files.open.paths import naturally
from calibrant._files.open.streams import opened
from calibrant._files.scores import saved_scores
from calibrant._jobs.plan import Sources
from calibrant._models.protocols import Model
from calibrant._models.table import Table
from calibrant._text.model import TokenModel
from calibrant._text.scorer import MODEL_KINDS

_MAP = ",map="
_PER_MODEL = {
    field.name: get_args(option_of(field).typed)[0] for field in fields(ModelOptions) if option_of(field).per_model
}
_ONLY_HF, _ONLY_GGUF = ("device", "dtype", "revision", "batch_size"), ("threads", "gpu_layers")
_NOT_FOR_ARPA = "The options for language models, such as --temperature and --window, change nothing in an ARPA model."


class LoadedModel(NamedTuple):
    """A model, with how it was read."""

    model: Model | TokenModel | LogitMap
    source: Provenance
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """A file, a glob or a language model, with the name that it has in results."""

    name: str
    where: str
    running: ModelOptions
    how: ReadOptions

    @classmethod
    def parse(cls, text: str, running: ModelOptions, how: ReadOptions) -> Self:
        """`[NAME=]SOURCE`. After a language model, `,key=value` sets an option for it alone."""
        cuts = [-1, *(at for at, char in enumerate(text) if char == "=")]
        cut = next((at for at in cuts if _is_source(text[at + 1 :])), text.partition(",")[0].find("="))
        source = cls.unnamed(text[cut + 1 :], running, how)
        return replace(source, name=text[:cut]) if cut > 0 else source

    @classmethod
    def unnamed(cls, text: str, running: ModelOptions, how: ReadOptions) -> Self:
        """`SOURCE`, under the name that it has by default."""
        model, *settings = text.split(",")
        if backend_of(model):
            _refuse_others(model, settings)
            name = ",".join([_name_of(model), *settings])
            return cls(name, model, _with_settings(running, settings), how)
        where, _, mapping = text.partition(_MAP)
        name = "stdin" if where == "-" else Path(unpacked_name(where)).stem
        if mapping:
            name, how = f"{name}+{Path(mapping).stem}", replace(how, map=mapping)
        return cls(name, os.path.expanduser(where), _with_settings(running, []), how)

    @property
    def has_backend(self) -> bool:
        """Whether it names a language model itself, not a file that Calibrant reads."""
        return backend_of(self.where) is not None

    @property
    def place(self) -> str:
        """Its path, glob or id on the hub."""
        return os.path.expanduser(self.where.removeprefix(prefix_of(self.where)))

    def expanded(self) -> list[Self]:
        """One source for each language model or ARPA file that a glob matches, in the order of their numbers."""
        is_model = self.has_backend or _is_arpa(self.where)
        if not is_model or not glob.has_magic(self.place) or os.path.exists(self.place):
            return [self]
        prefix, found = prefix_of(self.where), sorted(glob.glob(self.place, recursive=True), key=naturally)
        found = [path.rstrip("/") for path in found if os.path.isdir(path) == (prefix == "hf:")]
        if not found:
            kind = "folder" if prefix == "hf:" else "file"
            raise CalibrantError(f"no {kind} matches {quote(self.place, 200)}; check the pattern")
        usual = _name_of(self.where)

        def name(path: str) -> str:
            if self.name.startswith(usual):
                return _name_of(prefix + path) + self.name.removeprefix(usual)
            return f"{self.name}/{Path(path).name}"

        alike = len(set(map(name, found))) < len(found)
        return [replace(self, name=path if alike else name(path), where=prefix + path) for path in found]

    def check(self) -> None:
        """Refuse a model file that is not there, before time goes into other models."""
        if self.has_backend and not _is_source(self.where):
            raise CalibrantError(f"there is no file {quote(self.where, 200)}; check the path")
        if not _is_source(self.where) or os.path.isdir(self.where):
            raise CalibrantError(
                f"there is no file {quote(self.where, 200)}; for a Hugging Face model write hf:{self.where}"
            )

    def is_language_model(self) -> bool:
        """Without loading it."""
        return self.has_backend or self._saved_language_model is not None

    @cached_property
    def _saved_language_model(self) -> storage.Header | None:
        if self.has_backend or not os.path.isfile(self.where) or not starts_as_archive(self.where):
            return None
        with opened(self.where, self.how) as file, storage.opening(self.where):
            header = storage.header_of(file.path) if file.kind == "zip" else None
        return header if header and header["kind"] in MODEL_KINDS else None

    def method(self) -> dict[str, object]:
        """A language model's protocol and what it scores, without loading it."""
        saved = self._saved_language_model
        running = self.running if saved is None else as_fitted(saved, self.running)
        return {"protocol": running.protocol or DOCUMENTS, "score": running.score or "replies"}

    def scores_tokens(self) -> bool:
        return self.running.first_tokens is None and self.is_language_model()

    def load(self) -> LoadedModel:
        if self.has_backend:
            return LoadedModel(open_language_model(self.where, self.running), Provenance("language model"))
        self.check()
        if os.path.isfile(self.where):
            with opened(self.where, self.how) as file:
                if saved_scores.recognises(file):
                    raise CalibrantError("it holds scores, not a model; evaluate it without --data")
                if file.kind == "zip":
                    model = read_archive(file.path, self.running)
                    return LoadedModel(model, Provenance(f"saved {type(model).__name__}"))
                if arpa.recognises(file):
                    source = Provenance(file.described("ARPA"), unit="scored by the sentence")
                    idle = replace(self.running, samples=None).over(USUAL) != USUAL
                    return LoadedModel(arpa.read(file), source, (_NOT_FOR_ARPA,) if idle else ())
        data = Data.concat(read_data([self.where], self.how, Use.MODEL))
        if data.weights is None:
            raise CalibrantError(
                f"{self.where} has no column of counts or probabilities, so it is no model; add one, or see --column"
            )
        return LoadedModel(Table(data.outcomes, data.weights), data.source, data.notes)


def _name_of(model: str) -> str:
    return model.removeprefix("hf:") if _is_hf(model) else _stem(model.removeprefix(prefix_of(model)))


def _is_arpa(place: str) -> bool:
    return unpacked_name(place).lower().endswith(".arpa")


def _stem(place: str) -> str:
    if _is_arpa(place):
        return Path(unpacked_name(place)).stem
    return Path(place).stem if place.lower().endswith(".gguf") else place


def _refuse_others(model: str, settings: list[str]) -> None:
    """A setting for one model that would change nothing is a slip."""
    for setting in settings:
        if setting.partition("=")[0].replace("-", "_") in (_ONLY_GGUF if _is_hf(model) else _ONLY_HF):
            raise CalibrantError(f"{quote(setting)} does not apply to {quote(model, 200)}; leave it out")


def refuse_idle_flags(sources: Sequence[Source]) -> None:
    """So is a flag for one back end in a run that has only models of the other."""
    if not all(source.has_backend for source in sources) or len(kinds := {_is_hf(s.where) for s in sources}) > 1:
        return
    for name in _ONLY_GGUF if kinds.pop() else _ONLY_HF:
        if getattr(sources[0].running, name) is not None:
            raise CalibrantError(f"--{name.replace('_', '-')} applies to none of these models; leave it out")


def _is_hf(model: str) -> bool:
    return model.startswith("hf:")


def _with_settings(running: ModelOptions, settings: list[str]) -> ModelOptions:
    for setting in settings:
        key, _, value = setting.partition("=")
        key = key.replace("-", "_")
        try:
            running = replace(running, **{key: _PER_MODEL[key](value)})
        except (KeyError, ValueError):
            raise CalibrantError(
                f"cannot read the setting {quote(setting)}; write KEY=VALUE, with a key among {', '.join(_PER_MODEL)}"
            ) from None
    return replace(running, start_token=None) if str(running.start_token).lower() == "none" else running


def _is_source(text: str) -> bool:
    text = os.path.expanduser(text.partition(_MAP)[0])
    if backend_of(model := text.partition(",")[0]):
        text = model
    if text == "-" or os.path.exists(text) or prefix_of(text):
        return True
    return glob.has_magic(text) and bool(glob.glob(text, recursive=True))


def one_source(text: str, running: ModelOptions, how: ReadOptions) -> Source:
    """For a command that takes a single model."""
    first, *others = Source.parse(text, running, how).expanded()
    if others:
        raise CalibrantError(f"{quote(text, 200)} matches {len(others) + 1} models; give one at a time")
    return first


def _text_of(source: PathLike) -> str:
    if not isinstance(source, str | os.PathLike):
        raise CalibrantError(
            f"a source is a path or a string such as 'hf:ID', not a {type(source).__name__}; "
            "save it first, or for what is in memory use score() and evaluate()"
        )
    return os.fspath(source)


def sources_of(given: Sources, running: ModelOptions, how: ReadOptions) -> list[Source]:
    """Sources with distinct names. Files of one stem are told apart by their paths."""
    if isinstance(given, Mapping):
        sources = [
            replace(Source.unnamed(_text_of(item), running, how), name=str(name)) for name, item in given.items()
        ]
    else:
        items = list(given if isinstance(given, Iterable) and not isinstance(given, str) else [given])
        if isinstance(given, set | frozenset) and len(items) > 1:
            raise CalibrantError("a set has no order, and the first source is the baseline; give a list")
        texts = list(map(_text_of, items))
        sources = [
            (Source.parse if isinstance(item, str) else Source.unnamed)(text, running, how)
            for item, text in zip(items, texts, strict=True)
        ]
        stems = [source.name for source in sources]
        sources = [
            replace(source, name=text) if stems.count(source.name) > 1 else source
            for source, text in zip(sources, texts, strict=True)
        ]
    sources = [each for source in sources for each in source.expanded()]
    if not sources:
        raise CalibrantError("there is no source to evaluate; give at least one")
    if len({source.name for source in sources}) < len(sources):
        raise CalibrantError("two sources have the same name; give each its own, as in NAME=SOURCE")
    return sources
