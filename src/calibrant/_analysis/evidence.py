"""The outcomes and documents behind each bucket of the audit, kept in bounded memory."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calibrant._analysis.result import Excerpt
from calibrant._arrays import Array, factorise, runs

KEPT = 128  # labels for each bucket. Beyond one chunk of rows the weights shown are lower bounds.
_EXCERPTS = 2
_CONTEXT = 10


@dataclass(frozen=True)
class Evidence:
    """For one bucket: the heaviest outcomes and documents, and excerpts with the weight of their documents."""

    outcomes: Counter[Any] = field(default_factory=Counter)
    documents: Counter[Any] = field(default_factory=Counter)
    excerpts: tuple[tuple[float, Excerpt], ...] = ()

    def __add__(self, other: Evidence) -> Evidence:
        outcomes, documents = self.outcomes + other.outcomes, self.documents + other.documents
        excerpts = sorted(self.excerpts + other.excerpts, key=lambda pair: -pair[0])[:_EXCERPTS]
        return Evidence(
            Counter(dict(outcomes.most_common(KEPT))), Counter(dict(documents.most_common(KEPT))), tuple(excerpts)
        )


def gather(columns: dict[str, Array], weights: Array | None, bucket: Array, *, tokens: bool) -> dict[int, Evidence]:
    """Evidence for each occupied bucket of one chunk. Excerpts are taken if the rows are `tokens` of running text."""
    coded = {name: factorise(columns[name]) for name in ("text", "documents") if name in columns}
    order = np.argsort(bucket.astype(np.uint8), kind="stable")
    found = {}
    for rows in np.split(order, runs(bucket[order])[0][1:]):
        heaviest: dict[str, Counter[Any]] = {"text": Counter(), "documents": Counter()}
        excerpts = []
        for name, (labels, codes) in coded.items():
            totals = np.bincount(codes[rows], None if weights is None else weights[rows])
            top = np.flatnonzero(totals)
            top = top[np.argsort(-totals[top], kind="stable")[:KEPT]]
            heaviest[name].update(dict(zip(labels[top].tolist(), totals[top].tolist(), strict=True)))
            if name == "documents" and tokens:
                for code in top[:_EXCERPTS]:
                    own = rows[codes[rows] == code]
                    excerpts.append((float(totals[code]), _excerpt(columns, bucket, codes, own[len(own) // 2])))
        found[int(bucket[rows[0]])] = Evidence(heaviest["text"], heaviest["documents"], tuple(excerpts))
    return found


def _excerpt(columns: dict[str, Array], bucket: Array, documents: Array, row: int) -> Excerpt:
    near = np.arange(max(row - _CONTEXT, 0), min(row + _CONTEXT + 1, len(bucket)))
    near = near[documents[near] == documents[row]]
    return Excerpt(
        str(columns["documents"][row]),
        tuple(str(token)[:200] for token in columns["text"][near]),
        tuple((0.0 - columns["logprob"][near]).tolist()),
        tuple((bucket[near] == bucket[row]).tolist()),
    )
