"""Scoring documents in a random order until the comparison is settled."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise, tee
from typing import NamedTuple

import numpy as np

from calibrant._analysis.compare.gates import is_open
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.evaluate import Conclusion, conclude
from calibrant._analysis.planning import LEAST_DOCUMENTS, settled
from calibrant._analysis.summary.stream import summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._base.arrays import Array, factorise, keys_of, own_stream
from calibrant._base.errors import CalibrantError
from calibrant._base.options import GateOptions
from calibrant._core.formula import Formula
from calibrant._core.results import KL
from calibrant._files.data.dataset import Dataset
from calibrant._files.data.reading import Data
from calibrant._jobs import worker
from calibrant._jobs.reference import Live, OnDemand
from calibrant._jobs.runners import Runner, in_order
from calibrant._jobs.scoring import Job, Purpose, check_models, windows_of
from calibrant._jobs.sources import Source
from calibrant._jobs.work import Work, turn_on
from calibrant._report.terminal import progress_bar
from calibrant._text.windows import TokenizedShard


class _Step(NamedTuple):
    """What each job is to score before the next look."""

    shards: Sequence[Sequence[Data | TokenizedShard]]  # in rounds, of one for each job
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
        yield _Step([[step] * len(jobs)], len(rows), step.sizes().sum() / jobs[0].data.characters)


def _rounds(scripts: list[TokenizedShard], jobs: list[Job]) -> list[tuple[TokenizedShard, ...]]:
    """Against a reference, the scripts have the same windows, and are cut alike."""
    most = jobs[0].rows_at_a_time
    return list(zip(*([script] if most is None else script.parts(most) for script in scripts), strict=True))


def _by_script(whole: Data, jobs: list[Job], seed: int) -> Iterator[_Step]:
    """The same documents, from a script of all the data, whose rows are numbered as a reference's are."""
    scripts = [job.runner.call(partial(worker.script, job.work.turn, job.source, whole)) for job in jobs]
    owners, counted = keys_of(scripts[0].documents[[item.first for item in scripts[0].windows]]), True
    for rows in _draws(whole.labels, seed):
        if len(chosen := np.flatnonzero(np.isin(owners, keys_of(whole.labels[rows])))):
            parts, counted = [script.part(chosen, counted=counted) for script in scripts], False
            yield _Step(_rounds(parts, jobs), len(rows), whole[rows].sizes().sum() / jobs[0].data.characters)


def _by_window(jobs: list[Job], seed: int) -> Iterator[_Step]:
    """Where the texts are joined, a window is the most that can be drawn alone."""
    streams = []
    for job in jobs:
        assert job.work.stream is not None
        job.work.stream = job.work.stream.by_window()
        streams.append(job.work.stream)
    if jobs[0].rows_at_a_time is None and not all(
        np.array_equal(own.cuts, streams[0].cuts) and np.array_equal(own.spans, streams[0].spans) for own in streams
    ):
        raise CalibrantError(
            "under this protocol --until-settled draws windows, and those of these models differ; give them one "
            "tokenizer, window and stride, or leave out --protocol"
        )
    for index, chosen in enumerate(_draws(np.arange(len(streams[0])), seed)):
        scripts = [stream.script(chosen, counted=not index) for stream in streams]
        yield _Step(_rounds(scripts, jobs), len(chosen), len(chosen) / len(streams[0]))


@contextmanager
def _jobs(
    sources: list[Source], data: Dataset, losses: Sequence[Formula], runner: Runner, purpose: Purpose | Live
) -> Iterator[list[Job]]:
    with turn_on(runner) as turn:
        if isinstance(purpose, Live):
            purpose = OnDemand(Job(Work(purpose.source, data, runner, turn, None), (), purpose.keeping))
        yield [Job(Work(source, data, runner, turn, windows_of(purpose)), losses, purpose) for source in sources]


def until_settled(
    sources: list[Source],
    data: Dataset,
    criteria: Criteria,
    margin: float,
    seed: int,
    runner: Runner,
    purpose: Purpose | Live,
    gates: GateOptions,
) -> tuple[Conclusion, dict[str, object]]:
    """What is found at the first look at which every pair and gate is settled, with settings on how it stopped."""
    if len(sources) < 2:
        raise CalibrantError("--until-settled compares models; give at least two")
    whole, criteria = Data.concat(data), replace(criteria, anytime=True)
    if whole.weights is not None:
        raise CalibrantError("--until-settled needs documents or single draws, not a table of counts or probs")
    check_models(sources, data, runner)
    total, rows, share = Summary(), 0, 0.0
    with _jobs(sources, data, criteria.losses, runner, purpose) as jobs, progress_bar("scoring") as progress:
        stream, draw = jobs[0].work.stream, _by_document if jobs[0].rows_at_a_time is None else _by_script
        steps, ahead = tee(draw(whole, jobs, seed) if stream is None else _by_window(jobs, seed))
        rounds = (shards for step in ahead for shards in step.shards)
        tasks = (job.task(own) for shards in rounds for job, own in zip(jobs, shards, strict=True))
        results = in_order(runner.run(tasks))
        for step in steps:
            for _ in step.shards:
                total += summarise_all(
                    {job.source.name: job.stamped(next(results)) for job in jobs},
                    criteria.losses,
                    criteria.asked.fields,
                )
            rows, share = rows + step.rows, share + step.share
            progress(share)
            done = settled(total, criteria, margin)
            if done and gates != GateOptions():
                done = not is_open(conclude(total, criteria), gates)
            if done:
                break
    count, unit = (len(whole), "rows") if stream is None else (len(stream), "windows")
    result = conclude(total, criteria)
    loss = criteria.losses[0].name if purpose is None else KL
    note = (
        f"{'Settled' if done else 'Not settled'} under {loss} after {rows:,} of {count:,} "
        f"{unit}, {share:.1%} of the text."
    )
    stopping = {"settled": done, "margin": margin, "seed": seed, "rows_scored": rows, "rows": count}
    return replace(result, warnings=(note, *result.warnings)), {"stopping": stopping}
