"""From files of scores to one summary."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.stream import summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._base.arrays import keys_of
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.merging import merge
from calibrant._core.fields import FILE
from calibrant._core.reference import ReferenceId
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.streams import expand, rereadable
from calibrant._files.scores.reader import ReadRequest, ReferenceFile, read_scores
from calibrant._jobs.runners import Runner, in_order
from calibrant._jobs.scoring.references import open_reference_file
from calibrant._jobs.sources import Source

Files: TypeAlias = dict[int, str]  # by their place among their source's


class _FailedRequest(Exception):
    """A request failed in one of the runs, and must be left out of the others too."""


def _batches(
    source: Source, files: Files, paths: dict[str, Path], requests: Mapping[int, ReadRequest]
) -> Iterator[Scores]:
    for index, name in files.items():
        for batch in read_scores(name, source.read_options, requests[index], paths[name]):
            yield batch.with_origin(settings=batch.origin.settings or {"file": source.where})


def _for_pairing(batches: Iterator[Scores]) -> Scores | Iterable[Scores]:
    """A stream that stops at a failed request or, where rows are paired by id and so need sorting, the whole."""

    def watched() -> Iterator[Scores]:
        for batch in batches:
            if batch.origin.failed:
                raise _FailedRequest
            yield batch

    rest = watched()
    head = next(rest)
    by_id = head.columns.ids is not None and head.columns.documents is None
    return Scores.concat(chain([head], rest)) if by_id else chain([head], rest)


def _summarise(shares: dict[Source, Files], criteria: Criteria, requests: Mapping[int, ReadRequest]) -> Summary:
    """Summarise some files of each source. A failure can come anywhere, so after one they are read again, whole."""
    with ExitStack() as stack:
        names = dict.fromkeys(name for files in shares.values() for name in files.values())
        paths = {name: stack.enter_context(rereadable(name)) for name in names}

        def streams() -> dict[str, Iterator[Scores]]:
            return {source.name: _batches(source, files, paths, requests) for source, files in shares.items()}

        if len(shares) == 1:
            return summarise_all(streams(), criteria)
        try:
            return summarise_all({name: _for_pairing(stream) for name, stream in streams().items()}, criteria)
        except _FailedRequest:
            whole = {name: Scores.concat(stream) for name, stream in streams().items()}
        return summarise_all(_answered_by_all(whole), criteria)


def _answered_by_all(models: dict[str, Scores]) -> dict[str, Scores]:
    """Only the documents that every run answered, if failed requests account for all the others."""
    keys = {}
    for name, batch in models.items():
        if batch.columns.documents is None or batch.spectrum is not None:
            return models
        keys[name] = keys_of(batch.columns.documents)
    shared, kept = reduce(np.intersect1d, keys.values()), {}
    for name, batch in models.items():
        lost = len(np.unique(keys[name])) - len(shared)
        if not len(shared) or lost > sum(other.origin.failed for other in models.values()):
            return models
        notes = (f"{lost} document(s) are left out because they failed in another run.",) if lost else ()
        kept[name] = batch.take(np.isin(keys[name], shared)).merge_origin(Origin(notes))
    return kept


def _referred(reference: Source, files: dict[Source, Files]) -> list[ReferenceFile]:
    names = expand(reference.where)
    if any(len(own) != len(names) for own in files.values()) or reference.where == "-":
        raise CalibrantError("the reference needs one file for each file of a source, and cannot be standard input")
    return [ReferenceFile(reference.name, os.path.abspath(name), reference.read_options) for name in names]


def _all_against(summary: Summary, reference_id: ReferenceId) -> Summary:
    """Saved scores carry their standing against a reference, so to name it again only checks that."""
    for name, model in summary.models.items():
        if model.reference is None or model.reference.reference_id.identity != reference_id.identity:
            raise CalibrantError(
                f"{quote(name)} was not scored against {quote(reference_id.name)}, and finished scores cannot be; "
                "make them with `calibrant score MODEL --reference`, or give the model and --data"
            )
    return summary


def summarise_files(
    sources: list[Source],
    criteria: Criteria,
    runner: Runner,
    reference: Source | None = None,
) -> Summary:
    """Summarise files of scores. On a cluster, the i-th files of all sources make one shard."""
    for source in [*sources, *filter(None, [reference])]:
        if source.has_backend:
            raise CalibrantError(f"{source.name} is a model; give the held-out text with --data FILE")
    files = {source: dict(enumerate(expand(source.where))) for source in sources}
    if (saved := open_reference_file(reference)) is not None:
        return _all_against(summarise_files(sources, criteria, runner), saved.id)
    slice_request = criteria.slice_request
    references = [] if reference is None else _referred(reference, files)
    counts = {len(names) for names in files.values()}
    if FILE in slice_request.fields and len(counts) > 1:
        raise CalibrantError("--by file pairs the sources' files in order, so give each the same number of them")
    labels = max(files.values(), key=len)
    if len({os.path.basename(name) for name in labels.values()}) == len(labels):
        labels = {index: os.path.basename(name) for index, name in labels.items()}
    requests = {
        index: ReadRequest(
            f"{index}:" if index else "",
            criteria.powers,
            references[index] if references else None,
            slice_request,
            label,
        )
        for index, label in labels.items()
    }
    if runner.local:
        return _summarise(files, criteria, requests)
    if len(counts) > 1 or any(source.where == "-" for source in sources):
        raise CalibrantError("on a cluster every source needs the same number of files, and none can be standard input")
    shards = ({source: {i: os.path.abspath(names[i])} for source, names in files.items()} for i in range(counts.pop()))
    tasks = (partial(_summarise, shard, criteria, {index: requests[index]}) for index, shard in enumerate(shards))
    return reduce(merge, in_order(runner.run(tasks)))
