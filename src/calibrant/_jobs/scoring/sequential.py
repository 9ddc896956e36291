"""Scoring documents in a random order until the comparison is settled (docs/methods.md#stopping-early)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, tee
from typing import NamedTuple

import numpy as np

from calibrant._analysis.compare.planning import deciding_metric, is_settled
from calibrant._analysis.criteria import Criteria
from calibrant._analysis.estimator import Estimator
from calibrant._analysis.evaluate import analyse
from calibrant._analysis.summary.stream import summarise_all
from calibrant._analysis.summary.summary import Summary
from calibrant._base.arrays import Array, factorise, hash_labels, independent_rng
from calibrant._base.errors import CalibrantError
from calibrant._checks.gates import are_gates_settled
from calibrant._checks.result import build_result
from calibrant._core.results import Caveat, Result
from calibrant._core.totals import Origin
from calibrant._files.data.reading import Data
from calibrant._jobs.runners import in_order
from calibrant._jobs.scoring.jobs import ScoringJob, Shard, TokenJob
from calibrant._report.views.terminal import progress_bar
from calibrant._text.windows import TokenizedShard

# The confidence sequence is exact for normal differences. Before this many documents, skew could mislead it.
LEAST_DOCUMENTS = 30


class _Step(NamedTuple):
    """What is scored before the next look at the result."""

    rounds: Sequence[Sequence[Shard]]  # the step's parts, each of which has one shard for each job
    rows: int
    share: float  # of the text


def _draw_documents(labels: Array, seed: int) -> Iterator[Array]:
    """Yield, for each step, the row indices of some whole documents, in a seeded random order.

    The first step has `LEAST_DOCUMENTS`. Each later one adds a tenth of those drawn so far, and at most 1,000.
    """
    distinct, codes = factorise(labels)
    rank = independent_rng(seed).permutation(len(distinct))[codes]
    order = np.argsort(rank, kind="stable")
    ends = [0, LEAST_DOCUMENTS]
    while ends[-1] < len(distinct):
        ends.append(ends[-1] + min(math.ceil(ends[-1] / 10), 1000))
    return (order[start:stop] for start, stop in pairwise(np.searchsorted(rank[order], ends)))


def _steps_of_rows(whole: Data, jobs: Sequence[ScoringJob], seed: int) -> Iterator[_Step]:
    """Yield steps of the data's own rows, so that only what is drawn is ever tokenised."""
    for rows in _draw_documents(whole.labels, seed):
        drawn = replace(whole, documents=whole.labels)[rows]
        yield _Step([[drawn] * len(jobs)], len(rows), drawn.sizes().sum() / jobs[0].data.characters)


def _split_alike(shards: list[TokenizedShard], jobs: Sequence[TokenJob]) -> list[tuple[TokenizedShard, ...]]:
    """Cut each job's shard into parts that fit in memory, and return all the first parts, the second, and so on.

    Shards are cut only against a reference, where they have the same windows and so are cut alike.
    """
    return list(zip(*(shard.split(jobs[0].rows_per_task) for shard in shards), strict=True))


def _steps_of_tokenized_rows(whole: Data, jobs: Sequence[TokenJob], seed: int) -> Iterator[_Step]:
    """Yield steps of whole documents from the tokenised data, so that their rows are numbered as the reference's."""
    shards = [shard for job in jobs for shard, _ in job.tokenized()]
    document_of_window = hash_labels(shards[0].documents[[window.first for window in shards[0].windows]])
    is_first = True
    for rows in _draw_documents(whole.labels, seed):
        chosen = np.flatnonzero(np.isin(document_of_window, hash_labels(whole.labels[rows])))
        if len(chosen):
            parts = [shard.take(chosen, shard.origin if is_first else Origin()) for shard in shards]
            is_first = False
            yield _Step(_split_alike(parts, jobs), len(rows), whole[rows].sizes().sum() / jobs[0].data.characters)


def _steps_of_windows(jobs: Sequence[TokenJob], seed: int) -> Iterator[_Step]:
    """Yield steps of windows, for joined texts. This makes each job count a window as a document."""
    texts = []
    for job in jobs:
        assert job.joined is not None
        job.joined = job.joined.cluster_by_window()
        texts.append(job.joined)
    first = texts[0]
    alike = all(np.array_equal(text.cuts, first.cuts) and np.array_equal(text.spans, first.spans) for text in texts)
    if jobs[0].reference is None and not alike:
        raise CalibrantError(
            "under this protocol --until-settled draws windows, and those of these models differ; give them one "
            "tokenizer, window and stride, or leave out --protocol"
        )
    for index, chosen in enumerate(_draw_documents(np.arange(len(first)), seed)):
        shards = [text.take(chosen, Origin() if index else text.origin) for text in texts]
        yield _Step(_split_alike(shards, jobs), len(chosen), len(chosen) / len(first))


def _plan_steps(jobs: Sequence[ScoringJob], seed: int) -> tuple[Iterator[_Step], int, str]:
    """Return the steps, the number of units that they are drawn from, and that unit: "rows" or "windows"."""
    (whole,) = jobs[0].data
    if whole.weights is not None:
        raise CalibrantError("--until-settled needs documents or single draws, not a table of counts or probs")
    token_jobs = [job for job in jobs if isinstance(job, TokenJob)]
    if token_jobs and (joined := token_jobs[0].joined) is not None:
        return _steps_of_windows(token_jobs, seed), len(joined), "windows"
    if token_jobs and token_jobs[0].reference is not None:
        return _steps_of_tokenized_rows(whole, token_jobs, seed), len(whole), "rows"
    return _steps_of_rows(whole, jobs, seed), len(whole), "rows"


def score_until_settled(jobs: Sequence[ScoringJob], criteria: Criteria, *, margin: float, seed: int) -> Result:
    """Return the result at the first look at which every pair and every gate is settled, or else at the data's end.

    The jobs' data must be one shard. A difference that is known to be within `margin` counts as settled.
    """
    criteria = replace(criteria, anytime=True)
    steps, count, unit = _plan_steps(jobs, seed)
    steps, steps_ahead = tee(steps)  # A cluster takes its tasks ahead of the step that is being looked at.
    rounds = (shards for step in steps_ahead for shards in step.rounds)
    tasks = (job.task(shard) for shards in rounds for job, shard in zip(jobs, shards, strict=True))
    results = in_order(jobs[0].runner.run(tasks))

    (whole,) = jobs[0].data
    # How many slices `position` has is known only once every document has been tokenised.
    slice_counts = {
        by: len(set(whole.fields[by])) if by in whole.fields else math.inf for by in criteria.slice_request.fields
    }
    summary, rows, share, settled = Summary(), 0, 0.0, False
    with progress_bar("scoring") as progress:
        for step in steps:
            for _ in step.rounds:
                scores = {job.name: job.record_origin(next(results)) for job in jobs}
                summary = summary.merge(summarise_all(scores, criteria))
            rows += step.rows
            share += step.share
            progress(share)
            if next(iter(summary.models.values())).documents < LEAST_DOCUMENTS:
                continue
            estimator = Estimator.of(summary, criteria)
            if next(iter(estimator.summary.models.values())).documents < LEAST_DOCUMENTS:  # once repeats count as one
                continue
            settled = is_settled(estimator, margin)
            if settled and criteria.gates.given():
                has_every_slice = all(len(summary.fields[by].parts) >= slices for by, slices in slice_counts.items())
                settled = are_gates_settled(analyse(estimator), estimator, has_every_slice=has_every_slice)
            if settled:
                break

    result = build_result(summary, criteria)
    note = (
        f"{'Settled' if settled else 'Not settled'} under {deciding_metric(summary, criteria).name} after {rows:,} of "
        f"{count:,} {unit}, {share:.1%} of the text."
    )
    stopping = {"settled": settled, "margin": margin, "seed": seed, "rows_scored": rows, "rows": count}
    return replace(
        result,
        warnings=(note, *result.warnings),
        caveats=(Caveat(note, "high"), *result.caveats),
        settings={**result.settings, "stopping": stopping},
    )
