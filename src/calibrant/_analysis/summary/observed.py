"""Where one model's observations fell on the lattice, by block, and the outcomes and documents behind that."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, factorise, own_stream, runs
from calibrant._base.merging import Mergeable
from calibrant._core import lattice
from calibrant._core.columns import Columns
from calibrant._core.grid import BLOCKS, Grid, blocks_of
from calibrant._core.results import Excerpt
from calibrant._core.spectrum import Spectrum

KEPT = 128  # labels for each bucket. Beyond one chunk of rows the weights shown are lower bounds.
_EXCERPTS = 2
_CONTEXT = 10


def _heaviest_of_both(first: Counter[object], second: Counter[object]) -> Counter[object]:
    return Counter(dict((first + second).most_common(KEPT)))


@dataclass(frozen=True)
class Evidence(Mergeable):
    """For one bucket: the heaviest outcomes and documents, and excerpts with the weight of their documents."""

    outcomes: Counter[object] = field(default_factory=Counter)
    documents: Counter[object] = field(default_factory=Counter)
    excerpts: tuple[tuple[float, Excerpt], ...] = ()

    merge_rules = {
        "outcomes": _heaviest_of_both,
        "documents": _heaviest_of_both,
        "excerpts": lambda first, second: tuple(sorted(first + second, key=lambda pair: -pair[0])[:_EXCERPTS]),
    }


def gather(columns: Columns, bucket: Array, *, tokens: bool) -> dict[int, Evidence]:
    """Evidence for each occupied bucket of one chunk. Excerpts are taken if the rows are `tokens` of running text."""
    outcomes, documents = (
        None if labels is None else _Labels(*factorise(labels)) for labels in (columns.text, columns.documents)
    )
    order = np.argsort(bucket.astype(np.uint8), kind="stable")
    found = {}
    for rows in np.split(order, runs(bucket[order])[0][1:]):
        by_outcome, by_document = (_heaviest(labels, rows, columns.weights) for labels in (outcomes, documents))
        excerpts: list[tuple[float, Excerpt]] = []
        if tokens and outcomes and documents:
            for label, weight in by_document.most_common(_EXCERPTS):
                own = rows[documents.codes[rows] == documents.distinct.tolist().index(label)]
                excerpts.append((weight, _excerpt(columns, bucket, outcomes, documents, own[len(own) // 2])))
        found[int(bucket[rows[0]])] = Evidence(by_outcome, by_document, tuple(excerpts))
    return found


class _Labels(NamedTuple):
    distinct: Array
    codes: Array  # each row's place among them


def _heaviest(labels: _Labels | None, rows: Array, weights: Array | None) -> Counter[object]:
    if labels is None:
        return Counter()
    totals = np.bincount(labels.codes[rows], None if weights is None else weights[rows])
    top = np.flatnonzero(totals)
    top = top[np.argsort(-totals[top], kind="stable")[:KEPT]]
    return Counter(dict(zip(labels.distinct[top].tolist(), totals[top].tolist(), strict=True)))


def _excerpt(columns: Columns, bucket: Array, tokens: _Labels, documents: _Labels, row: int) -> Excerpt:
    near = np.arange(max(row - _CONTEXT, 0), min(row + _CONTEXT + 1, len(bucket)))
    near = near[documents.codes[near] == documents.codes[row]]
    return Excerpt(
        str(documents.distinct[documents.codes[row]]),
        tuple(str(token)[:200] for token in tokens.distinct[tokens.codes[near]]),
        tuple((0.0 - columns.logprob[near]).tolist()),
        tuple((bucket[near] == bucket[row]).tolist()),
    )


_DEALT_SINGLY = 64  # a row with more draws is dealt out by one multinomial


@dataclass(frozen=True, eq=False)
class Observed(Mergeable):
    """Where the data fell. The audit and the calibrated loss set this against the model's spectrum."""

    grid: Grid  # observed weight
    surprisal: Array  # weighted sum of surprisal, for every cell
    evidence: dict[int, Evidence]

    @classmethod
    def of(cls, columns: Columns, spectrum: Spectrum, *, in_turn: bool) -> Observed:
        """A conditional model's spectrum has its rows dealt `in_turn`, and so must any model that is paired with it."""
        weights, cell = columns.weights, lattice.cell_of(columns.logprob)
        occupied = np.bincount(cell, minlength=lattice.CELLS) > 0
        cells, slot = np.flatnonzero(occupied), (np.cumsum(occupied) - 1)[cell]
        if columns.documents is not None or in_turn or columns.probs is not None:
            keys, block, folded = blocks_of(columns.documents, len(columns))
            table = np.bincount(block * len(cells) + slot, weights, len(keys) * len(cells)).reshape(len(keys), -1)
        else:
            # Independent draws may come sorted or counted, so they are dealt at random, the same way for every model.
            keys, folded = np.arange(BLOCKS, dtype=np.uint64), True
            table = _deal(slot, len(cells), weights)
        finite = np.where(cell == lattice.ZERO, 0.0, -columns.logprob)
        surprisal = np.bincount(cell, finite if weights is None else finite * weights, lattice.CELLS)
        tokens = spectrum.conditional and columns.text is not None and columns.text.dtype == object
        evidence = gather(columns, lattice.audit_bucket(cell), tokens=tokens)
        return cls(Grid(keys, cells, table[None].astype(np.float64), folded), surprisal, evidence)


def _deal(slot: Array, cells: int, counts: Array | None) -> Array:
    """Draws by block and cell."""
    rng = own_stream(len(slot) if counts is None else zlib.crc32(counts.tobytes()))
    table = np.zeros((cells, BLOCKS))
    if counts is not None:
        many = np.flatnonzero(counts > _DEALT_SINGLY)
        for rows in np.array_split(many, len(many) // 4096 + 1):
            np.add.at(table, slot[rows], rng.multinomial(counts[rows].astype(np.int64), np.full(BLOCKS, 1 / BLOCKS)))
        slot = np.repeat(slot, np.where(counts > _DEALT_SINGLY, 0, counts).astype(np.int64))
    place = slot * BLOCKS + rng.integers(BLOCKS, size=len(slot))
    return (table + np.bincount(place, minlength=table.size).reshape(table.shape)).T
