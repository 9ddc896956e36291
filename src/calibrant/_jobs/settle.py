"""Scoring documents in a random order until the comparison is settled."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, tee
from typing import NamedTuple

import numpy as np

from calibrant._analysis.conclude import Criteria, conclude
from calibrant._analysis.planning import LEAST_DOCUMENTS, settled
from calibrant._analysis.stream import summarise_all
from calibrant._analysis.summary import Summary
from calibrant._base.arrays import Array, factorise, own_stream
from calibrant._base.errors import CalibrantError
from calibrant._core.results import Frozen
from calibrant._files.data import Data
from calibrant._files.dataset import Dataset
from calibrant._jobs.runners import Runner, in_order
from calibrant._jobs.scoring import Job, check_models, loaded
from calibrant._jobs.sources import Source
from calibrant._report.evaluation import Evaluation, evaluation_of
from calibrant._report.terminal import progress_bar
from calibrant._text.windows import Script


class _Step(NamedTuple):
    """What each job is to score before the next look."""

    shards: Sequence[Data | Script]
    rows: int
    share: float  # of the text


def _draws(labels: Array, seed: int) -> Iterator[Array]:
    """The rows of whole documents in a seeded random order, in steps that grow by a tenth."""
    distinct, codes = factorise(labels)
    rank = own_stream(seed).permutation(len(distinct))[codes]
    order, ends = np.argsort(rank, kind="stable"), [0, LEAST_DOCUMENTS]
    while ends[-1] < len(distinct):
        ends.append(ends[-1] + min(math.ceil(ends[-1] / 10), 1000))
    return (order[start:stop] for start, stop in pairwise(np.searchsorted(rank[order], ends)))


def _by_document(whole: Data, jobs: list[Job], seed: int) -> Iterator[_Step]:
    for rows in _draws(whole.labels, seed):
        step = replace(whole, documents=whole.labels)[rows]
        yield _Step([step] * len(jobs), len(rows), step.sizes().sum() / jobs[0].data.characters)


def _by_window(jobs: list[Job], seed: int) -> Iterator[_Step]:
    """Where the texts are joined, a window is the most that can be drawn alone."""
    streams = []
    for job in jobs:
        assert job.stream is not None
        job.stream = job.stream.by_window()
        streams.append(job.stream)
    if not all(
        np.array_equal(own.cuts, streams[0].cuts) and np.array_equal(own.spans, streams[0].spans) for own in streams
    ):
        raise CalibrantError(
            "under this protocol --until-settled draws windows, and those of these models differ; give them one "
            "tokenizer, window and stride, or leave out --protocol"
        )
    for index, chosen in enumerate(_draws(np.arange(len(streams[0])), seed)):
        scripts = [stream.script(chosen, counted=not index) for stream in streams]
        yield _Step(scripts, len(chosen), len(chosen) / len(streams[0]))


def until_settled(
    sources: list[Source], data: Dataset, criteria: Criteria, margin: float, seed: int, runner: Runner
) -> Evaluation:
    """The result at the first look at which every pair has a winner, or differs by less than `margin`."""
    if len(sources) < 2:
        raise CalibrantError("--until-settled compares models; give at least two")
    whole, criteria = Data.concat(data), replace(criteria, anytime=True)
    if whole.weights is not None:
        raise CalibrantError("--until-settled needs documents or single draws, not a table of counts or probs")
    check_models(sources, data, runner)
    total, rows, share = Summary(), 0, 0.0
    with loaded(sources, data, criteria.losses, runner) as jobs, progress_bar("scoring") as progress:
        stream = jobs[0].stream
        steps, ahead = tee(_by_document(whole, jobs, seed) if stream is None else _by_window(jobs, seed))
        results = in_order(
            runner.run(job.task(own) for step in ahead for job, own in zip(jobs, step.shards, strict=True))
        )
        for step in steps:
            total += summarise_all({job.source.name: job.stamped(next(results)) for job in jobs}, criteria.losses)
            rows, share = rows + step.rows, share + step.share
            progress(share)
            if done := settled(total, criteria, margin):
                break
    count, unit = (len(whole), "rows") if stream is None else (len(stream), "windows")
    result = evaluation_of(conclude(total, criteria))
    note = (
        f"{'Settled' if done else 'Not settled'} under {criteria.losses[0].name} after {rows:,} of {count:,} "
        f"{unit}, {share:.1%} of the text."
    )
    stopping = {"settled": done, "margin": margin, "seed": seed, "rows_scored": rows, "rows": count}
    return replace(
        result, warnings=(note, *result.warnings), settings=Frozen({**result.settings, "stopping": stopping})
    )
