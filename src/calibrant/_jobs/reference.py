"""From `--reference` to what jobs are scored against. All that does not fit is refused before any scoring."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ModelOptions, PathLike, ReadOptions
from calibrant._core.reference import ReferenceDistribution, SketchSpec
from calibrant._files.data.dataset import Dataset
from calibrant._files.models import llama_base
from calibrant._files.models.saved_reference import SavedReference
from calibrant._files.open.streams import opened
from calibrant._files.scores import saved_scores
from calibrant._jobs.checkpoints import Checkpoint
from calibrant._jobs.runners import Runner
from calibrant._jobs.scoring import Job, KnownTable, Purpose, save_scores
from calibrant._jobs.sources import Source, one_source
from calibrant._jobs.work import Work, turn_on
from calibrant._models.protocols import listing_of
from calibrant._models.reference import NOT_A_TABLE
from calibrant._text.outlines import InputFingerprint, check_alike
from calibrant._text.referring import Stored, referent_of
from calibrant._text.windows import TokenizedShard

_CHARACTERS = 1 << 18  # that are cut into tokens at a time


class Live(NamedTuple):
    """A language model that is yet to be scored."""

    source: Source
    keeping: SketchSpec


def reference_source(given: PathLike | None, running: ModelOptions, how: ReadOptions) -> Source | None:
    if given is None:
        return None
    source = one_source(os.fspath(given), running, replace(how, map=None))
    if source.how.map:
        raise CalibrantError("a reference takes no map; save its mapped logits, and give those")
    return source


def as_the_reference_ran(running: ModelOptions, reference: Source | None) -> ModelOptions:
    """llama.cpp's base file can be of only one protocol, and gives its window."""
    if reference is None or not llama_base.recognises(reference.where):
        return running
    window = llama_base.LlamaCppReference(reference.where, reference.name).window
    return running.over(ModelOptions(protocol="llama.cpp", window=window))


def stored(source: Source, sketch: SketchSpec | None = None) -> Stored | None:
    """A reference that has been scored already. `sketch` is any size that the user asks for."""
    if source.has_backend or not os.path.isfile(source.where):
        return None
    if llama_base.recognises(source.where):
        return llama_base.LlamaCppReference(source.where, source.name)
    with opened(source.where, source.how) as file:
        if not saved_scores.recognises(file):
            return None
    found = SavedReference(source.where, source.name)
    if sketch is not None and found.referent.sketch not in (None, sketch.sketch):
        raise CalibrantError(
            f"{source.where} was saved as a sketch of {found.referent.sketch} entries; leave out --sketch, or give it "
            "to `calibrant score --keep-distribution`"
        )
    return found


def _outline(source: Source, data: Dataset, runner: Runner, windows: int | None) -> InputFingerprint:
    with turn_on(runner) as turn:
        work = Work(source, data, runner, turn, windows)
        settings = work.method() | {"data": data.name, "data_checksum": data.checksum}
        return InputFingerprint.of(
            source.name, settings, (script.contexts() for script, _ in work.scripts(_CHARACTERS))
        )


def _table(source: Source, models: Sequence[Source]) -> KnownTable:
    if any(model.is_language_model() for model in models):
        raise CalibrantError(
            f"{quote(source.where, 200)} is no reference for a language model; give another language model, a file "
            "from `calibrant score --keep-distribution`, or llama.cpp's base file"
        )
    if (listing := listing_of(source.load().model)) is None:
        raise CalibrantError(f"{source.where}: {NOT_A_TABLE}")
    return KnownTable(source.name, listing)


def checked(
    source: Source | None, models: Sequence[Source], data: Dataset, runner: Runner, sketch: int | str | None, seed: int
) -> Purpose | Live:
    """The reference, once it is known to fit every model."""
    if source is None:
        return None
    source.check()
    keeping = SketchSpec.of(sketch, seed)
    found = stored(source, None if sketch is None else keeping)
    if found is None and not source.is_language_model():
        return _table(source, models)
    for model in models:
        if not model.scores_tokens():
            model.load()  # which says so if it is no model at all
            raise CalibrantError(
                f"the reference {quote(source.name, 200)} is of tokens, and {quote(model.name, 200)} is scored on "
                "whole outcomes; give a table as its reference, or leave out --first-tokens"
            )
    live = None
    for model in models:
        own = _outline(model, data, runner, None if found is None else found.windows)
        if found is None:
            check_alike(live := live or _outline(source, data, runner, None), own)
        else:
            check_alike(found.outline(own.settings["start_token"]), own)
    return found or Live(source, keeping)


@contextmanager
def ready(reference: Purpose | Live, data: Dataset, runner: Runner, store: Checkpoint | None) -> Iterator[Purpose]:
    """A live one is scored into a temporary file, so that it leaves memory before another model comes."""
    if not isinstance(reference, Live):
        yield reference
        return
    with tempfile.TemporaryDirectory(prefix="calibrant-") as folder:
        path = Path(folder, "reference.parquet")
        save_scores(reference.source, data, (), runner, path, store, reference.keeping)
        yield SavedReference(path, reference.source.name)


class OnDemand:
    """A reference that stays in memory and scores only what it is asked for, as a run that may stop early needs."""

    windows = None

    def __init__(self, job: Job) -> None:
        self._job, self.referent = job, referent_of(job.source.name, job.model.settings)
        self._last: tuple[bytes, ReferenceDistribution] | None = None

    def take(self, script: TokenizedShard) -> ReferenceDistribution:
        if self._last is None or self._last[0] != script.numbers.tobytes():
            kept = self._job.runner.call(self._job.task(script)).columns.kept
            assert kept is not None
            self._last = script.numbers.tobytes(), kept
        return self._last[1]
