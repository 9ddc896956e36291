"""From sources on the command line to one summary."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import chain

import numpy as np

from calibrant._analysis.stream import merge, summarise_all
from calibrant._analysis.summary import Summary
from calibrant._arrays import keys_of
from calibrant._errors import CalibrantError
from calibrant._files.scores import expand, read_scores
from calibrant._jobs.runners import Runner, in_order
from calibrant._jobs.sources import HUB, Source
from calibrant._losses import resolve
from calibrant._scores import Origin, Scores


def _batches(source: Source, files: dict[int, str], losses: tuple[str, ...]) -> Iterator[Scores]:
    for index, name in files.items():
        for batch in read_scores(name, source.how, index, losses):
            yield (
                batch
                if batch._origin.settings
                else Scores._of(
                    batch._columns, batch._spectrum, replace(batch._origin, settings={"file": source.where})
                )
            )


def _summarise(shares: dict[Source, dict[int, str]], losses: tuple[str, ...], compared: bool) -> Summary:
    """Summarise some files of each source. They stream, unless rows must first be put in order or matched."""
    streams: dict[str, Scores | Iterable[Scores]] = {}
    for source, files in shares.items():
        rest = _batches(source, files, losses)
        head = next(rest)
        by_id = "ids" in head._columns and "documents" not in head._columns
        whole = len(shares) > 1 and (by_id or head._origin.failed > 0)
        streams[source.name] = Scores.concat(chain([head], rest)) if whole else chain([head], rest)
    if any(isinstance(stream, Scores) and stream._origin.failed for stream in streams.values()):
        streams = dict(
            _answered_by_all({name: s if isinstance(s, Scores) else Scores.concat(s) for name, s in streams.items()})
        )
    return summarise_all(streams, resolve(losses), compared=compared)


def _answered_by_all(models: dict[str, Scores]) -> dict[str, Scores]:
    """Where requests failed, only the documents that every run answered."""
    if any("documents" not in scores._columns or scores._spectrum for scores in models.values()):
        return models
    keys = {name: keys_of(scores._columns["documents"]) for name, scores in models.items()}
    shared = reduce(np.intersect1d, keys.values())
    kept = {}
    for name, scores in models.items():
        lost = len(np.unique(keys[name])) - len(shared)
        if not len(shared) or lost > sum(other._origin.failed for other in models.values()):
            return models
        kept[name] = scores._rows(np.isin(keys[name], shared))
        kept[name]._origin += Origin(
            (f"{lost} document(s) are left out because they failed in another run.",) * bool(lost)
        )
    return kept


def summarise_files(sources: list[Source], losses: tuple[str, ...], runner: Runner) -> Summary:
    """Summarise files of scores. On a cluster, the i-th files of all sources make one shard."""
    for source in sources:
        if source.where.startswith(HUB):
            raise CalibrantError(f"{source.name} is a model; give the held-out text with --data FILE")
    files = {source: dict(enumerate(expand(source.where))) for source in sources}
    if runner.local:
        return _summarise(files, losses, len(sources) > 1)
    counts = {len(names) for names in files.values()}
    if len(counts) > 1 or any(source.where == "-" for source in sources):
        raise CalibrantError("on a cluster every source needs the same number of files, and none can be standard input")
    shards = ({source: {i: os.path.abspath(names[i])} for source, names in files.items()} for i in range(counts.pop()))
    total = reduce(
        merge, in_order(runner.run((_summarise, (shard, losses, len(sources) > 1)) for shard in shards)), None
    )
    assert total is not None
    return total
