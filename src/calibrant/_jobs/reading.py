"""From files of scores to one summary."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial, reduce
from itertools import chain
from typing import TypeAlias

import numpy as np

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.stream import summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._base.arrays import hash_labels
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.merging import merge
from calibrant._core.fields import FILE
from calibrant._core.reference import ReferenceId
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.paths import expand_input
from calibrant._files.open.streams import make_rereadable
from calibrant._files.scores.arrays import count_sequences
from calibrant._files.scores.reader import ReadRequest, ReferenceFile, read_scores
from calibrant._jobs.runners import Runner, Task, in_order
from calibrant._jobs.scoring.references import open_reference_file
from calibrant._jobs.sources import Source

Files: TypeAlias = dict[int, str]  # some of one source's files, by their numbers among all of them
Requests: TypeAlias = Mapping[tuple[str, int], ReadRequest]  # by the source's name and the file's number


class _FailedRequest(Exception):
    """A file records a failed request to a model's server, whose document must be left out of every source."""


def _stop_at_failure(batches: Iterator[Scores]) -> Iterator[Scores]:
    """Yield the batches, and raise `_FailedRequest` at the first that records a failed request to a server."""
    for batch in batches:
        if batch.origin.failed:
            raise _FailedRequest
        yield batch


def _join_if_paired_by_id(batches: Iterator[Scores]) -> Scores | Iterable[Scores]:
    """Return the batches as a stream or, if their rows are paired by id and so may need sorting, joined."""
    first = next(batches)
    by_id = first.columns.ids is not None and first.columns.documents is None
    return Scores.concat(chain([first], batches)) if by_id else chain([first], batches)


def _summarise(files: dict[Source, Files], criteria: Criteria, requests: Requests) -> Summary:
    """Summarise some files of each source. `requests` say what to read.

    Several sources are streamed side by side. If one records a failed request to a server, all are read again, whole,
    and only the documents that all answered are kept.
    """
    with ExitStack() as stack:
        names = dict.fromkeys(name for numbered in files.values() for name in numbered.values())
        paths = {name: stack.enter_context(make_rereadable(name)) for name in names}

        def read(source: Source) -> Iterator[Scores]:
            for number, name in files[source].items():
                for batch in read_scores(name, source.read_options, requests[source.name, number], paths[name]):
                    yield batch.with_origin(settings=batch.origin.settings or {"file": source.where})

        if len(files) == 1:
            return summarise_all({source.name: read(source) for source in files}, criteria)
        try:
            streams = {source.name: _join_if_paired_by_id(_stop_at_failure(read(source))) for source in files}
            return summarise_all(streams, criteria)
        except _FailedRequest:
            whole = {source.name: Scores.concat(read(source)) for source in files}
        return summarise_all(_keep_answered_by_all(whole), criteria)


def _keep_answered_by_all(models: dict[str, Scores]) -> dict[str, Scores]:
    """Return only the documents that every run answered, if failed requests account for all the others.

    Otherwise the scores are returned unchanged, and pairing them will refuse them.
    """
    keys = {}
    for name, scores in models.items():
        if scores.columns.documents is None or scores.spectrum is not None:
            return models
        keys[name] = hash_labels(scores.columns.documents)
    shared = reduce(np.intersect1d, keys.values())
    failures = sum(scores.origin.failed for scores in models.values())
    answered = {}
    for name, scores in models.items():
        left_out = len(np.unique(keys[name])) - len(shared)
        if not len(shared) or left_out > failures:
            return models
        notes = (f"{left_out} document(s) are left out because they failed in another run.",) if left_out else ()
        answered[name] = scores.take(np.isin(keys[name], shared)).merge_origin(Origin(notes))
    return answered


def _plan_requests(files: dict[Source, Files], criteria: Criteria, reference: Source | None) -> Requests:
    """Return what to read from each source's i-th file, with the reference's i-th file if there is one."""
    counts = {len(numbered) for numbered in files.values()}
    references: dict[int, ReferenceFile] = {}
    if reference is not None:
        for number, name in enumerate(expand_input(reference.where)):
            references[number] = ReferenceFile(reference.name, os.path.abspath(name), reference.read_options)
        if counts != {len(references)} or reference.where == "-":
            raise CalibrantError("the reference needs one file for each file of a source, and cannot be standard input")
    if FILE in criteria.slice_request.fields and len(counts) > 1:
        raise CalibrantError("--by file pairs the sources' files in order, so give each the same number of them")
    labels = max(files.values(), key=len)
    if len({os.path.basename(name) for name in labels.values()}) == len(labels):
        labels = {number: os.path.basename(name) for number, name in labels.items()}
    starts = _number_sequences(files)
    return {
        (source.name, number): ReadRequest(
            prefix=f"{number}:" if number and not starts else "",
            first_sequence=starts.get((source.name, number), 0),
            powers=criteria.powers,
            reference=references.get(number),
            slice_request=criteria.slice_request,
            file=labels[number],
        )
        for source, numbered in files.items()
        for number in numbered
    }


def _number_sequences(files: dict[Source, Files]) -> dict[tuple[str, int], int]:
    """Return the number of each file's first sequence if all hold sequences of logits, and otherwise nothing.

    Audits pool documents by their labels, so these run on from file to file, as they would in a single file.
    """
    if all(len(numbered) == 1 for numbered in files.values()):
        return {}
    starts = {}
    for source, numbered in files.items():
        start = 0
        for number, name in numbered.items():
            starts[source.name, number] = start
            count = count_sequences(name, source.read_options) if os.path.isfile(name) else None
            if count is None:
                return {}
            start += count
    return starts


def _require_reference(summary: Summary, reference_id: ReferenceId) -> None:
    """Refuse saved scores that were not made against this reference. They hold their KL, so it only needs checking."""
    for name, model in summary.models.items():
        if model.reference is None or model.reference.reference_id.identity != reference_id.identity:
            raise CalibrantError(
                f"{quote(name)} was not scored against {quote(reference_id.name)}, and finished scores cannot be; "
                "make them with `calibrant score MODEL --reference`, or give the model and --data"
            )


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
    files = {source: dict(enumerate(expand_input(source.where))) for source in sources}
    if (saved := open_reference_file(reference)) is not None:
        summary = summarise_files(sources, criteria, runner)
        _require_reference(summary, saved.id)
        return summary
    requests = _plan_requests(files, criteria, reference)
    if runner.local:
        return _summarise(files, criteria, requests)
    shards = max(map(len, files.values()))
    if any(len(numbered) != shards or source.where == "-" for source, numbered in files.items()):
        raise CalibrantError("on a cluster every source needs the same number of files, and none can be standard input")

    def task(number: int) -> Task[Summary]:
        shard = {source: {number: os.path.abspath(numbered[number])} for source, numbered in files.items()}
        return partial(
            _summarise, shard, criteria, {(source.name, number): requests[source.name, number] for source in files}
        )

    return reduce(merge, in_order(runner.run(map(task, range(shards)))))
