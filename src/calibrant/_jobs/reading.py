"""From files of scores to one summary."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial, reduce
from itertools import chain, combinations
from typing import TypeAlias

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary.pairing import DifferentDataError, match_models
from calibrant._analysis.summary.stream import summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.merging import merge
from calibrant._core.fields import FILE
from calibrant._core.reference import ReferenceId
from calibrant._core.scores import NUMBERED_ROWS, Scores
from calibrant._files.open.paths import expand_input
from calibrant._files.open.streams import make_rereadable
from calibrant._files.scores.arrays import count_sequences
from calibrant._files.scores.reader import Batch, ReadRequest, ReferenceFile, choose_source_roles
from calibrant._files.scores.source import SourceFile, read_source
from calibrant._files.tabular.targets import forget_targets, load_targets
from calibrant._jobs.recalibrating import recalibrate
from calibrant._jobs.runners import Runner, Task, in_order
from calibrant._jobs.scoring.references import open_reference_file
from calibrant._jobs.servers import keep_shared_text
from calibrant._jobs.sources import Source
from calibrant._logits.predictions import Predictions

Files: TypeAlias = dict[int, str]  # some of one source's files, by their numbers among all of them
Requests: TypeAlias = Mapping[tuple[str, int], ReadRequest]  # by the source's name and the file's number


def _join_if_paired_by_id(batches: Iterator[Scores]) -> Scores | Iterable[Scores]:
    """Return the batches as a stream or, if their rows are paired by id and so may need sorting, joined."""
    first = next(batches)
    if not len(first):
        return chain([first], batches)
    by_id = first.columns.ids is not None and first.columns.documents is None
    return Scores.concat(chain([first], batches)) if by_id else chain([first], batches)


def open_source_files(source: Source, stack: ExitStack) -> list[SourceFile]:
    """Return the files of one source, to be read for a map's fit any number of times until `stack` closes."""
    stack.callback(forget_targets)
    files = dict(enumerate(expand_input(source.where)))
    requests = _plan_requests({source: files}, Criteria.of("log"), None)
    return [
        SourceFile(
            name,
            stack.enter_context(make_rereadable(name)),
            requests[source.name, number]._replace(will_be_copied=True),
        )
        for number, name in files.items()
    ]


def _summarise(files: dict[Source, Files], criteria: Criteria, requests: Requests, seed: int = 0) -> Summary:
    """Summarise some files of each source. `requests` say what to read, and `seed` is that of `--recalibrate`.

    Several sources are streamed side by side. If they are servers' replies that cannot be paired as they stand, all are
    read again, whole, and only what all of them scored is kept.
    """
    with ExitStack() as stack:
        names = dict.fromkeys(name for numbered in files.values() for name in numbered.values())
        paths = {name: stack.enter_context(make_rereadable(name)) for name in names}

        def read_batches(source: Source) -> Iterator[Batch]:
            makers: dict[object, tuple[str, dict[str, object]]] = {}
            opened = [
                SourceFile(name, paths[name], requests[source.name, number]) for number, name in files[source].items()
            ]
            for name, batch in read_source(opened, source.read_options):
                _refuse_several_models(source, name, batch.origin.settings, makers)
                yield batch

        def read(source: Source) -> Iterator[Scores]:
            batches: Iterator[Batch] = read_batches(source)
            if criteria.evaluation_options.recalibrate:
                batches = recalibrate(source.name, partial(read_batches, source), seed)
            for batch in batches:
                scores = batch.score(criteria.needs) if isinstance(batch, Predictions) else batch
                yield scores.with_origin(settings=scores.origin.settings or {"file": source.where})

        if len(files) == 1:
            return summarise_all({source.name: read(source) for source in files}, criteria)
        summary = summarise_all({source.name: _join_if_paired_by_id(read(source)) for source in files}, criteria)
        if not all(model.origin.from_server for model in summary.models.values()) or _can_be_paired(summary):
            return summary
        return summarise_all(keep_shared_text({source.name: Scores.concat(read(source)) for source in files}), criteria)


def _can_be_paired(summary: Summary) -> bool:
    try:
        for (a, first), (b, second) in combinations(summary.models.items(), 2):
            match_models(a, first, b, second)
    except DifferentDataError:
        return False
    return True


def _refuse_several_models(
    source: Source, name: str, settings: dict[str, object], makers: dict[object, tuple[str, dict[str, object]]]
) -> None:
    """Refuse a file of saved scores that is not another part of the data, beside the source's earlier files.

    `makers` holds those files' names and settings by the checksum of their data, and this one's are added.
    """
    if not settings:
        return
    checksum = settings.get("data_checksum")
    other, other_settings = makers.setdefault(checksum, (name, settings))
    if other != name and (checksum is not None or other_settings != settings):
        raise CalibrantError(
            f"{other} and {name} are two models' scores, or two runs on the same data, and {quote(source.where, 200)} "
            "would pool them as one model; give each as a source of its own, as the shell does without quotes"
        )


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
    roles = {source: choose_source_roles(list(names.values()), source.read_options) for source, names in files.items()}
    return {
        (source.name, number): ReadRequest(
            file_number=number,
            roles=roles[source],
            first_sequence=starts.get((source.name, number), 0),
            needs=criteria.needs,
            will_be_copied=criteria.evaluation_options.recalibrate,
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
    seed: int = 0,
) -> Summary:
    """Summarise files of scores. On a cluster, those that are not cut alike are read in this process."""
    for source in [*sources, *filter(None, [reference])]:
        if source.has_backend:
            raise CalibrantError(f"{source.name} is a model; give the held-out text with --data FILE")
    files = {source: dict(enumerate(expand_input(source.where))) for source in sources}
    if (saved := open_reference_file(reference)) is not None:
        finished = summarise_files(sources, criteria, runner, seed=seed)
        _require_reference(finished, saved.id)
        return finished
    options = sources[0].read_options
    try:
        requests = _plan_requests(files, criteria, reference)
        # Each of these needs all the files of a source at once.
        needs_whole = options.candidates or load_targets(options) or criteria.evaluation_options.recalibrate
        summary = None if runner.local or needs_whole else _summarise_on_cluster(files, criteria, requests, runner)
        summary = summary or _summarise(files, criteria, requests, seed)
    finally:
        forget_targets()
    used = frozenset().union(*(model.origin.options_used for model in summary.models.values()))
    options.refuse_unused(used | {"map"})  # A map that cannot apply was refused already.
    return summary


def _summarise_on_cluster(
    files: dict[Source, Files], criteria: Criteria, requests: Requests, runner: Runner
) -> Summary | None:
    """Summarise the i-th files of all sources as one shard, or return None if the sources are not cut alike."""
    if any(source.where == "-" for source in files):
        raise CalibrantError("on a cluster no source can be standard input; save it to a file")
    shards = max(map(len, files.values()))
    if any(len(numbered) != shards for numbered in files.values()):
        return None

    def task(number: int) -> Task[Summary]:
        shard = {source: {number: os.path.abspath(numbered[number])} for source, numbered in files.items()}
        return partial(
            _summarise, shard, criteria, {(source.name, number): requests[source.name, number] for source in files}
        )

    with suppress(DifferentDataError):
        summary = reduce(merge, in_order(runner.run(map(task, range(shards)))))
        are_numbered = any(NUMBERED_ROWS in model.layout for model in summary.models.values())  # in each shard from 0
        return summary if _can_be_paired(summary) and not are_numbered else None
    return None
