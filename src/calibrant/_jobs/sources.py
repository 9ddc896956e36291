"""Sources: the files of scores and the models that a user names, each with the name that it has in results."""

import glob
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

from calibrant._backends.registry import find_backend, find_backend_prefix, open_language_model
from calibrant._base import ownership, storage
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.migrations import upgrade_language_model_header
from calibrant._base.options import DOCUMENTS, LANGUAGE_MODEL, ModelOptions, PathLike, ReadOptions
from calibrant._calibration.logit_map import LogitMap
from calibrant._core.provenance import Provenance
from calibrant._files.data.reading import Data, read_data
from calibrant._files.models import arpa
from calibrant._files.models.saved import apply_fitted_options, read_archive
from calibrant._files.open.containers import is_zip_archive, strip_compression_suffix
from calibrant._files.open.paths import match_glob
from calibrant._files.open.streams import open_input
from calibrant._files.scores import saved_scores
from calibrant._files.tabular.frames import is_structured
from calibrant._files.tabular.roles import DataUse
from calibrant._jobs.plan import Sources
from calibrant._models.protocols import Model
from calibrant._models.table import Table
from calibrant._text.model import MODEL_KINDS, TokenModel

_MAP = ",map="
_TRUTH_VALUES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")  # of a split GGUF file, which its first shard stands for


class LoadedModel(NamedTuple):
    """A model, with how it was read."""

    model: Model | TokenModel | LogitMap
    source: Provenance
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """A file, a glob or a language model, with the name that it has in results."""

    name: str
    where: str  # the path, glob or id, with any prefix such as `hf:`
    model_options: ModelOptions
    read_options: ReadOptions

    @classmethod
    def parse(cls, text: str, model_options: ModelOptions, read_options: ReadOptions) -> Self:
        """Parse `[NAME=]SOURCE`. After a language model, `,key=value` sets an option for it alone."""
        # A path may hold `=` too, so the name ends at the first one that is followed by a source that exists.
        # A cut at -1 means no name. If no source exists, the cut is at the first `=` before any comma.
        cuts = [-1, *(at for at, char in enumerate(text) if char == "=")]
        cut = next((at for at in cuts if _is_source(text[at + 1 :])), text.partition(",")[0].find("="))
        source = cls.unnamed(text[cut + 1 :], model_options, read_options)
        return replace(source, name=text[:cut]) if cut > 0 else source

    @classmethod
    def unnamed(cls, text: str, model_options: ModelOptions, read_options: ReadOptions) -> Self:
        """Parse a source without `NAME=`, and give it its default name. A file may be followed by `,map=FILE`."""
        model, *settings = text.split(",")
        if find_backend(model):
            name = ",".join([_default_name(model), *settings])
            return cls(name, model, _apply_settings(model_options, model, settings), read_options)
        where, _, mapping = text.partition(_MAP)
        name = "stdin" if where == "-" else Path(strip_compression_suffix(where)).stem
        if mapping:
            name = f"{name}+{Path(mapping).stem}"
            read_options = replace(read_options, map=mapping)
        return cls(name, os.path.expanduser(where), _apply_settings(model_options, where, []), read_options)

    @property
    def has_backend(self) -> bool:
        """Whether it names a language model itself, not a file that Calibrant reads."""
        return find_backend(self.where) is not None

    @property
    def place(self) -> str:
        """Its path, glob or id on the hub, without a prefix such as `hf:`."""
        return os.path.expanduser(self.where.removeprefix(find_backend_prefix(self.where)))

    def expand(self) -> list[Self]:
        """Return one source for each language model or ARPA file that a glob matches, in natural order.

        Any other source, such as a glob of files of scores, stays whole.
        """
        is_model = self.has_backend or _is_arpa(self.where)
        if not is_model or not glob.has_magic(self.place) or os.path.exists(self.place):
            return [self]
        prefix = find_backend_prefix(self.where)
        paths = match_glob(self.place)
        paths = [path.rstrip("/") for path in paths if os.path.isdir(path) == (prefix == "hf:")]
        paths = [path for path in paths if not _LATER_SHARD.search(path)]
        if not paths:
            kind = "folder" if prefix == "hf:" else "file"
            raise CalibrantError(f"no {kind} matches {quote(self.place, 200)}; check the pattern")
        default_name = _default_name(self.where)

        def name_match(path: str) -> str:
            """Return a match's own default name with any settings or, if the user named the glob, `NAME/FILE`."""
            if self.name.startswith(default_name):
                return _default_name(prefix + path) + self.name.removeprefix(default_name)
            return f"{self.name}/{Path(path).name}"

        names = [name_match(path) for path in paths]
        if len(set(names)) < len(paths):
            names = paths
        return [replace(self, name=name, where=prefix + path) for name, path in zip(names, paths, strict=True)]

    def check(self) -> None:
        """Refuse a model file that is not there, before time goes into other models."""
        if self.has_backend and not _is_source(self.where):
            raise CalibrantError(f"there is no file {quote(self.where, 200)}; check the path")
        if not _is_source(self.where) or os.path.isdir(self.where):
            raise CalibrantError(
                f"there is no file {quote(self.where, 200)}; for a Hugging Face model write hf:{self.where}"
            )

    @cached_property
    def saved_header(self) -> storage.Header:
        """The header of a model that Calibrant saved. For any other source it is empty."""
        if self.has_backend or not os.path.isfile(self.where) or not is_zip_archive(self.where):
            return {}
        with open_input(self.where, self.read_options) as file, storage.report_read_errors(self.where):
            is_ours = file.kind == "zip" and zipfile.Path(file.path, ownership.HEADER).exists()
            return storage.read_archive_header(file.path) if is_ours else {}

    def is_language_model(self) -> bool:
        """Return whether it is a language model or a saved calibration of one, without loading it."""
        return self.has_backend or self.saved_header.get("kind") in MODEL_KINDS

    def scores_tokens(self) -> bool:
        """Return whether each of its observations is a token, and not a whole outcome."""
        return self.model_options.first_tokens is None and self.is_language_model()

    def kinds(self) -> tuple[str, ...]:
        """Return `LANGUAGE_MODEL` and its back end's name, which decide the options that it takes, or else nothing."""
        if not self.is_language_model():
            return ()
        model = self.where if self.has_backend else upgrade_language_model_header(self.saved_header)["source"]
        return LANGUAGE_MODEL, str(find_backend(model))

    def task_settings(self) -> dict[str, object]:
        """Return a language model's protocol and which tokens it scores, without loading it."""
        options = (
            self.model_options if self.has_backend else apply_fitted_options(self.saved_header, self.model_options)
        )
        return {"protocol": options.protocol or DOCUMENTS, "score": options.score or "replies"}

    def list_options_used(self) -> frozenset[str]:
        """Return the fields of `ReadOptions` that have an effect on how it is read as a model."""
        if self.has_backend or self.saved_header:
            return frozenset()
        if not os.path.isfile(self.where):  # A pipe cannot be read twice, so it is taken to use them all.
            return frozenset(self.read_options.given())
        with open_input(self.where, self.read_options) as file:
            if (
                (file.kind != "text" and not is_structured(file))
                or saved_scores.recognises(file)
                or arpa.recognises(file)
            ):
                return file.options_used
        return next(read_data([self.where], self.read_options, DataUse.MODEL)).options_used

    def load(self) -> LoadedModel:
        """Open the source as a model: a language model, a saved one, an ARPA file or else a table."""
        if self.has_backend:
            return LoadedModel(open_language_model(self.where, self.model_options), Provenance("language model"))
        self.check()
        if os.path.isfile(self.where):
            with open_input(self.where, self.read_options) as file:
                if saved_scores.recognises(file):
                    raise CalibrantError("it holds scores, not a model; evaluate it without --data")
                if file.kind == "zip":
                    model = read_archive(file.path, self.model_options)
                    return LoadedModel(model, Provenance(f"saved {type(model).__name__}"))
                if arpa.recognises(file):
                    source = Provenance(file.described("ARPA"), unit="scored by the sentence")
                    return LoadedModel(arpa.read(file), source)
        data = Data.concat(read_data([self.where], self.read_options, DataUse.MODEL))
        if data.weights is None:
            raise CalibrantError(
                f"{self.where} has no column of counts or probabilities, so it is no model; add a header with "
                "one named count, or name it with --weight-column"
            )
        return LoadedModel(Table(data.outcomes, data.weights), data.source, data.notes)


def _default_name(model: str) -> str:
    """Return a model's name in results: a hub id or a folder as it is written, and a file by its stem."""
    place = model.removeprefix(find_backend_prefix(model))
    if find_backend(model) == "hf":
        return place
    if _is_arpa(place):
        return Path(strip_compression_suffix(place)).stem
    return Path(place).stem if place.lower().endswith(".gguf") else place


def _is_arpa(place: str) -> bool:
    return strip_compression_suffix(place).lower().endswith(".arpa")


def refuse_unused_options(sources: Sequence[Source]) -> None:
    """Refuse an option that was given and that none of the sources takes."""
    kinds = {kind for source in sources for kind in source.kinds()}
    options = ModelOptions.declared()
    for source in sources:
        for name in source.model_options.given():
            if not options[name].applies_to(kinds):
                raise CalibrantError(f"{options[name].name} applies to none of these models; leave it out")


def _apply_settings(options: ModelOptions, model: str, settings: list[str]) -> ModelOptions:
    """Return the options with the `key=value` settings that follow one model's name."""
    per_model = {name: option for name, option in ModelOptions.declared().items() if option.per_model}
    for setting in settings:
        key, _, text = setting.partition("=")
        key = key.replace("-", "_")
        try:
            kind = get_args(per_model[key].typed)[0]  # as `int` from `int | None`
            value: Any = _TRUTH_VALUES[text.lower()] if kind is bool else text.lower() if get_args(kind) else kind(text)
        except (KeyError, ValueError):
            raise CalibrantError(
                f"cannot read the setting {quote(setting)}; write KEY=VALUE, with a number, true or false where one is "
                f"due, and a key among {', '.join(per_model)}"
            ) from None
        if not per_model[key].applies_to((LANGUAGE_MODEL, str(find_backend(model)))):
            raise CalibrantError(f"{quote(setting)} does not apply to {quote(model, 200)}; leave it out")
        options = replace(options, **{key: value})
    return replace(options, start_token=None) if str(options.start_token).lower() == "none" else options


def _is_source(text: str) -> bool:
    """Return whether the text names standard input, a back end's model, or a path or a glob that exists."""
    text = os.path.expanduser(text.partition(_MAP)[0])
    if find_backend(model := text.partition(",")[0]):
        text = model
    return text == "-" or bool(find_backend_prefix(text) or match_glob(text))


def parse_one_source(text: str, model_options: ModelOptions, read_options: ReadOptions) -> Source:
    """Parse the source of a command that takes a single model."""
    first, *others = Source.parse(text, model_options, read_options).expand()
    if others:
        raise CalibrantError(f"{quote(text, 200)} matches {len(others) + 1} models; give one at a time")
    return first


def _as_text(source: PathLike) -> str:
    """Return a path or a string as text, and refuse anything else."""
    if not isinstance(source, str | os.PathLike):
        raise CalibrantError(
            f"a source is a path or a string such as 'hf:ID', not a {type(source).__name__}; "
            "save it first, or for what is in memory use score() and evaluate()"
        )
    return os.fspath(source)


def _parse_list(items: Sequence[PathLike], model_options: ModelOptions, read_options: ReadOptions) -> list[Source]:
    """Parse a list of sources. Only a string can hold `NAME=`. Those whose names clash are named as written."""
    sources = []
    for item in items:
        parse = Source.parse if isinstance(item, str) else Source.unnamed
        sources.append(parse(_as_text(item), model_options, read_options))
    name_counts = Counter(source.name for source in sources)
    return [
        replace(source, name=os.fspath(item)) if name_counts[source.name] > 1 else source
        for source, item in zip(sources, items, strict=True)
    ]


def parse_sources(given: Sources, model_options: ModelOptions, read_options: ReadOptions) -> list[Source]:
    """Parse one source, a list of them or a mapping from names to them, and return sources with distinct names."""
    if isinstance(given, set | frozenset) and len(given) > 1:
        raise CalibrantError("a set has no order, and the first source is the baseline; give a list")
    if isinstance(given, Mapping):
        sources = [
            replace(Source.unnamed(_as_text(item), model_options, read_options), name=str(name))
            for name, item in given.items()
        ]
    else:
        items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        sources = _parse_list(items, model_options, read_options)
    sources = [match for source in sources for match in source.expand()]
    if not sources:
        raise CalibrantError("there is no source to evaluate; give at least one")
    if len({source.name for source in sources}) < len(sources):
        raise CalibrantError("two sources have the same name; give each its own, as in NAME=SOURCE")
    return sources
