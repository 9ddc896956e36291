"""Scoring documents in a random order until the comparison is settled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from calibrant._analysis.conclude import Options, conclude
from calibrant._analysis.result import Result
from calibrant._analysis.sequential import LEAST_DOCUMENTS, settled
from calibrant._analysis.stream import summarise_all
from calibrant._analysis.summary import Summary
from calibrant._arrays import factorise, own_stream
from calibrant._errors import CalibrantError
from calibrant._files.data import Data
from calibrant._jobs.runners import in_order
from calibrant._jobs.scoring import Dataset, Job


def _steps(data: Data, seed: int) -> Iterator[Data]:
    """Whole documents in a seeded random order, in steps that grow by a tenth."""
    if data.weights is not None:
        raise CalibrantError("--until-settled needs documents or single draws, not a table of counts or probs")
    labels = data.ids if data.documents is None else data.documents
    assert labels is not None
    distinct, codes = factorise(labels)
    rank = own_stream(seed).permutation(len(distinct))[codes]
    order, ends = np.argsort(rank, kind="stable"), [0, LEAST_DOCUMENTS]
    while ends[-1] < len(distinct):
        ends.append(ends[-1] + min(math.ceil(ends[-1] / 10), 1000))
    for start, stop in pairwise(np.searchsorted(rank[order], ends)):
        yield replace(data, documents=labels)[order[start:stop]]


def until_settled(
    jobs: list[Job], data: Dataset, options: Options, margin: float, seed: int, progress: Callable[[float], object]
) -> Result:
    """The result at the first look at which every pair has a winner, or differs by less than `margin`."""
    if len(jobs) < 2:
        raise CalibrantError("--until-settled compares models; give at least two")
    if not 0 <= margin < math.inf:
        raise CalibrantError(f"--margin is {margin}; give a difference in loss that is not negative")
    whole, options = Data.concat(data), replace(options, anytime=True)
    steps = list(_steps(whole, seed))
    results = in_order(jobs[0].runner.run(job.task(step) for step in steps for job in jobs))
    total: Summary | None = None
    rows = characters = 0
    for step in steps:
        more = summarise_all({job.source.name: job.stamped(next(results), data) for job in jobs}, options.losses)
        total = more if total is None else total + more
        rows, characters = rows + len(step), characters + sum(map(len, step.outcomes)) + len(step)
        progress(characters / data.characters)
        if done := settled(total, options, margin):
            break
    assert total is not None
    result = conclude(total, options)
    note = (
        f"{'Settled' if done else 'Not settled'} under {options.losses[0].name} after {rows:,} of {len(whole):,} rows, "
        f"{characters / data.characters:.1%} of the text."
    )
    stopping = {"settled": done, "margin": margin, "seed": seed, "rows_scored": rows, "rows": len(whole)}
    return replace(result, warnings=(note, *result.warnings), settings={**result.settings, "stopping": stopping})
