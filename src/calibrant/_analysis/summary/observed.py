"""Where one model's observations fell on the lattice, by block, and the outcomes and documents behind that."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from calibrant._base.arrays import Array, factorise, find_runs, independent_rng
from calibrant._base.merging import Mergeable
from calibrant._core import lattice
from calibrant._core.columns import Columns
from calibrant._core.fields import CodedField
from calibrant._core.grid import BLOCKS, Grid, assign_blocks
from calibrant._core.results import Excerpt
from calibrant._core.spectrum import Spectrum

MAX_LABELS = 128  # kept for each bucket. Beyond one chunk of rows the weights shown are therefore lower bounds.
_MAX_EXCERPTS = 2  # for each bucket
_CONTEXT_TOKENS = 10  # on either side of an excerpt's token
_MAX_SINGLE_DRAWS = 64  # a row with more draws is split among the blocks by one multinomial


def _merge_heaviest(first: Counter[object], second: Counter[object]) -> Counter[object]:
    return Counter(dict((first + second).most_common(MAX_LABELS)))


@dataclass(frozen=True)
class BucketEvidence(Mergeable):
    """The outcomes and documents with the most weight in one bucket, and excerpts with their documents' weights."""

    outcomes: Counter[object] = field(default_factory=Counter)
    documents: Counter[object] = field(default_factory=Counter)
    excerpts: tuple[tuple[float, Excerpt], ...] = ()

    merge_rules = {
        "outcomes": _merge_heaviest,
        "documents": _merge_heaviest,
        "excerpts": lambda first, second: tuple(sorted(first + second, key=lambda pair: -pair[0])[:_MAX_EXCERPTS]),
    }


@dataclass(frozen=True, eq=False)
class ObservedMass(Mergeable):
    """The observed weight in each cell. The audit and the calibrated loss set this against the model's spectrum."""

    grid: Grid  # [0, block, cell]
    surprisal: Array  # the weighted sum of surprisal, for every cell of the lattice
    evidence: dict[int, BucketEvidence]  # by the audit's bucket

    @classmethod
    def of(cls, columns: Columns, spectrum: Spectrum, *, round_robin: bool) -> ObservedMass:
        """Count some rows into cells, and into blocks, which are independent groups of rows.

        Draws without documents go to random blocks or, with `round_robin`, to each block in turn. That is how a
        conditional model's spectrum assigns them, so such a model needs it, and so does any model that is paired with
        one.
        """
        weights = columns.weights
        cell = lattice.logprob_to_cell(columns.logprob)
        occupied = np.bincount(cell, minlength=lattice.CELLS) > 0
        cells = np.flatnonzero(occupied)
        cell_index = (np.cumsum(occupied) - 1)[cell]
        if columns.documents is not None or round_robin or columns.probs is not None:
            keys, block, folded = assign_blocks(columns.documents, len(columns))
            counts = np.bincount(block * len(cells) + cell_index, weights, len(keys) * len(cells)).reshape(
                len(keys), -1
            )
        else:
            keys = np.arange(BLOCKS, dtype=np.uint64)
            folded = True
            counts = _count_in_random_blocks(cell_index, len(cells), weights)
        finite_surprisal = np.where(cell == lattice.ZERO_CELL, 0.0, -columns.logprob)
        surprisal = np.bincount(
            cell, finite_surprisal if weights is None else finite_surprisal * weights, lattice.CELLS
        )
        is_running_text = spectrum.conditional and columns.text is not None and columns.text.dtype == object
        evidence = _gather_evidence(columns, lattice.cell_to_audit_bucket(cell), with_excerpts=is_running_text)
        return cls(Grid(keys, cells, counts[None].astype(np.float64), folded=folded), surprisal, evidence)


def _count_in_random_blocks(cell_index: Array, cells: int, counts: Array | None) -> Array:
    """Return the number of draws by [block, cell], with each draw in a random block.

    Independent draws may come sorted or counted, so blocks cannot go by row. The seed depends only on the data, so
    that every model gets the same blocks.
    """
    rng = independent_rng(len(cell_index) if counts is None else zlib.crc32(counts.tobytes()))
    table = np.zeros((cells, BLOCKS))
    if counts is not None:
        heavy_rows = np.flatnonzero(counts > _MAX_SINGLE_DRAWS)
        for rows in np.array_split(heavy_rows, len(heavy_rows) // 4096 + 1):
            split = rng.multinomial(counts[rows].astype(np.int64), np.full(BLOCKS, 1 / BLOCKS))
            np.add.at(table, cell_index[rows], split)
        cell_index = np.repeat(cell_index, np.where(counts > _MAX_SINGLE_DRAWS, 0, counts).astype(np.int64))
    flat_index = cell_index * BLOCKS + rng.integers(BLOCKS, size=len(cell_index))
    return (table + np.bincount(flat_index, minlength=table.size).reshape(table.shape)).T


def _gather_evidence(columns: Columns, bucket: Array, *, with_excerpts: bool) -> dict[int, BucketEvidence]:
    """Return the evidence for each occupied bucket of one chunk, given each row's bucket."""
    outcomes = None if columns.text is None else CodedField(*factorise(columns.text))
    documents = None if columns.documents is None else CodedField(*factorise(columns.documents))
    order = np.argsort(bucket.astype(np.uint8), kind="stable")
    starts, _ = find_runs(bucket[order])
    evidence = {}
    for rows in np.split(order, starts[1:]):
        by_outcome = _heaviest_labels(outcomes, rows, columns.weights)
        by_document = _heaviest_labels(documents, rows, columns.weights)
        excerpts: list[tuple[float, Excerpt]] = []
        if with_excerpts and outcomes and documents:
            for label, weight in by_document.most_common(_MAX_EXCERPTS):
                document_rows = rows[documents.codes[rows] == documents.values.tolist().index(label)]
                middle_row = document_rows[len(document_rows) // 2]
                excerpts.append((weight, _excerpt_around(middle_row, columns, bucket, outcomes, documents)))
        evidence[int(bucket[rows[0]])] = BucketEvidence(by_outcome, by_document, tuple(excerpts))
    return evidence


def _heaviest_labels(labels: CodedField | None, rows: Array, weights: Array | None) -> Counter[object]:
    """Return the labels with the most weight in these rows, each with its weight."""
    if labels is None:
        return Counter()
    totals = np.bincount(labels.codes[rows], None if weights is None else weights[rows])
    present = np.flatnonzero(totals)
    heaviest = present[np.argsort(-totals[present], kind="stable")[:MAX_LABELS]]
    return Counter(dict(zip(labels.values[heaviest].tolist(), totals[heaviest].tolist(), strict=True)))


def _excerpt_around(row: int, columns: Columns, bucket: Array, tokens: CodedField, documents: CodedField) -> Excerpt:
    """Return the tokens near a row in its document, and mark those that are in the same bucket as that row."""
    nearby = np.arange(max(row - _CONTEXT_TOKENS, 0), min(row + _CONTEXT_TOKENS + 1, len(bucket)))
    nearby = nearby[documents.codes[nearby] == documents.codes[row]]
    return Excerpt(
        document=str(documents.values[documents.codes[row]]),
        tokens=tuple(str(token)[:200] for token in tokens.values[tokens.codes[nearby]]),
        surprisals=tuple((0.0 - columns.logprob[nearby]).tolist()),
        in_bucket=tuple((bucket[nearby] == bucket[row]).tolist()),
    )
