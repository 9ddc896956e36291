"""From files of scores to one summary."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import numpy as np

from calibrant._analysis.summary.stream import summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._base.arrays import keys_of
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.batch import Batch, Origin
from calibrant._core.fields import FILE, NO_SLICES, SliceRequest
from calibrant._core.formula import Formula
from calibrant._core.losses import exponents
from calibrant._core.reference import ReferenceId
from calibrant._files.open.streams import expand, rereadable
from calibrant._files.scores.reader import ReadRequest, ReferenceFile, read_scores
from calibrant._jobs.reference import stored
from calibrant._jobs.runners import Runner, in_order
from calibrant._jobs.sources import Source

Files: TypeAlias = dict[int, str]  # by their place among their source's


class _FailedRequest(Exception):
    """A request failed in one of the runs, and must be left out of the others too."""


def _batches(
    source: Source, files: Files, paths: dict[str, Path], requests: Mapping[int, ReadRequest]
) -> Iterator[Batch]:
    for index, name in files.items():
        for batch in read_scores(name, source.how, requests[index], paths[name]):
            yield replace(batch, origin=replace(batch.origin, settings=batch.origin.settings or {"file": source.where}))


def _for_pairing(batches: Iterator[Batch]) -> Batch | Iterable[Batch]:
    """A stream that stops at a failed request or, where rows are paired by id and so need sorting, the whole."""

    def watched() -> Iterator[Batch]:
        for batch in batches:
            if batch.origin.failed:
                raise _FailedRequest
            yield batch

    rest = watched()
    head = next(rest)
    by_id = head.columns.ids is not None and head.columns.documents is None
    return Batch.concat(chain([head], rest)) if by_id else chain([head], rest)


def _summarise(shares: dict[Source, Files], losses: Sequence[Formula], requests: Mapping[int, ReadRequest]) -> Summary:
    """Summarise some files of each source. A failure can come anywhere, so after one they are read again, whole."""
    by = next(iter(requests.values())).asked.fields
    with ExitStack() as stack:
        names = dict.fromkeys(name for files in shares.values() for name in files.values())
        paths = {name: stack.enter_context(rereadable(name)) for name in names}

        def streams() -> dict[str, Iterator[Batch]]:
            return {source.name: _batches(source, files, paths, requests) for source, files in shares.items()}

        if len(shares) == 1:
            return summarise_all(streams(), losses, by)
        try:
            return summarise_all({name: _for_pairing(stream) for name, stream in streams().items()}, losses, by)
        except _FailedRequest:
            whole = {name: Batch.concat(stream) for name, stream in streams().items()}
        return summarise_all(_answered_by_all(whole), losses, by)


def _answered_by_all(models: dict[str, Batch]) -> dict[str, Batch]:
    """Only the documents that every run answered, if failed requests account for all the others."""
    keys = {}
    for name, batch in models.items():
        if batch.columns.documents is None or batch.census is not None:
            return models
        keys[name] = keys_of(batch.columns.documents)
    shared, kept = reduce(np.intersect1d, keys.values()), {}
    for name, batch in models.items():
        lost = len(np.unique(keys[name])) - len(shared)
        if not len(shared) or lost > sum(other.origin.failed for other in models.values()):
            return models
        notes = (f"{lost} document(s) are left out because they failed in another run.",) if lost else ()
        kept[name] = batch.rows(np.isin(keys[name], shared)).noting(Origin(notes))
    return kept


def _referred(reference: Source, files: dict[Source, Files]) -> list[ReferenceFile]:
    names = expand(reference.where)
    if any(len(own) != len(names) for own in files.values()) or reference.where == "-":
        raise CalibrantError("the reference needs one file for each file of a source, and cannot be standard input")
    return [ReferenceFile(reference.name, os.path.abspath(name), reference.how) for name in names]


def _all_against(summary: Summary, referent: ReferenceId) -> Summary:
    """Saved scores carry their standing against a reference, so to name it again only checks that."""
    for name, model in summary.models.items():
        if model.against is None or model.against.referent.identity != referent.identity:
            raise CalibrantError(
                f"{quote(name)} was not scored against {quote(referent.name)}, and finished scores cannot be; "
                "make them with `calibrant score MODEL --reference`, or give the model and --data"
            )
    return summary


def summarise_files(
    sources: list[Source],
    losses: Sequence[Formula],
    runner: Runner,
    reference: Source | None = None,
    asked: SliceRequest = NO_SLICES,
) -> Summary:
    """Summarise files of scores. On a cluster, the i-th files of all sources make one shard."""
    for source in [*sources, *filter(None, [reference])]:
        if source.has_backend:
            raise CalibrantError(f"{source.name} is a model; give the held-out text with --data FILE")
    files = {source: dict(enumerate(expand(source.where))) for source in sources}
    if reference is not None and (kept := stored(reference)) is not None:
        return _all_against(summarise_files(sources, losses, runner, None, asked), kept.referent)
    references = [] if reference is None else _referred(reference, files)
    counts = {len(names) for names in files.values()}
    if FILE in asked.fields and len(counts) > 1:
        raise CalibrantError("--by file pairs the sources' files in order, so give each the same number of them")
    labels = max(files.values(), key=len)
    if len({os.path.basename(name) for name in labels.values()}) == len(labels):
        labels = {index: os.path.basename(name) for index, name in labels.items()}
    requests = {
        index: ReadRequest(
            f"{index}:" if index else "", exponents(losses), references[index] if references else None, asked, label
        )
        for index, label in labels.items()
    }
    if runner.local:
        return _summarise(files, losses, requests)
    if len(counts) > 1 or any(source.where == "-" for source in sources):
        raise CalibrantError("on a cluster every source needs the same number of files, and none can be standard input")
    shards = ({source: {i: os.path.abspath(names[i])} for source, names in files.items()} for i in range(counts.pop()))
    tasks = (partial(_summarise, shard, losses, {index: requests[index]}) for index, shard in enumerate(shards))
    return sum(in_order(runner.run(tasks)), Summary())
