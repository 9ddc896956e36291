"""Everything that the statistics need of some scores, in bounded memory. Summaries of consecutive batches add."""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant import _lattice
from calibrant._analysis.evidence import Evidence, gather
from calibrant._analysis.intervals import Mean, effective_number
from calibrant._analysis.totals import DocumentSums, Moments, document_ratio
from calibrant._arrays import Array, factorise, keys_of, own_stream
from calibrant._errors import CalibrantError, quote
from calibrant._grid import BLOCKS, Grid, blocks_of
from calibrant._losses import Loss
from calibrant._scores import Origin, Scores
from calibrant._spectrum import Spectrum

NATS, WEIGHT, BYTES = "nats", "weight", "bytes"
REPEATED_IDS = (
    "repeats an id, so its rows cannot be paired; if ids label groups of rows, give them as documents "
    "(--document-column), and otherwise leave them out"
)
_EXAMPLES = 5


def column_of(loss: Loss) -> str:
    """The name under which a loss is summed. Log loss is always there, for perplexity."""
    return NATS if loss._proper and not loss._pooled else f"loss:{loss.name}"


@dataclass(frozen=True, eq=False)
class Observed:
    """Where the observations fell on the lattice, beside what the model expected."""

    spectrum: Spectrum
    grid: Grid  # observed weight
    surprisal: Array  # weighted sum of surprisal, for every cell
    evidence: dict[int, Evidence]

    def followed_by(self, other: Observed, turn: int | None) -> Observed:
        """With the next batch added. `turn` counts the rows so far, if they lack documents."""
        evidence = {**other.evidence, **self.evidence}
        evidence.update(
            {key: self.evidence[key] + item for key, item in other.evidence.items() if key in self.evidence}
        )
        grid = self.grid + (other.grid if turn is None else other.grid.fold(turn))
        return Observed(
            self.spectrum._followed_by(other.spectrum, turn), grid, self.surprisal + other.surprisal, evidence
        )


@dataclass(frozen=True, eq=False)
class ModelSummary:
    """One model's share of a summary."""

    layout: frozenset[str]
    tallies: Counter[str]  # rows, observations, zero, censored, and infinite values as "+COLUMN" and "-COLUMN"
    top_logprob: float
    total_weight: float
    zeros: tuple[str, ...]
    origin: Origin
    sums: DocumentSums | None
    observed: Observed | None

    @property
    def exact(self) -> bool:
        """Whether the target is known exactly, not sampled."""
        return "probs" in self.layout

    def __add__(self, other: ModelSummary) -> ModelSummary:
        if self.layout != other.layout:
            odd = " and ".join(sorted(self.layout ^ other.layout))
            raise CalibrantError(f"only some of one model's batches or files have {odd}; give it for all or for none")
        turn = None if self.sums else self.tallies["rows"]
        return ModelSummary(
            self.layout,
            self.tallies + other.tallies,
            max(self.top_logprob, other.top_logprob),
            self.total_weight + other.total_weight,
            (self.zeros + other.zeros)[:_EXAMPLES],
            self.origin + other.origin,
            self.sums and other.sums and self.sums + other.sums,
            self.observed and other.observed and self.observed.followed_by(other.observed, turn),
        )


@dataclass(frozen=True, eq=False)
class Summary:
    """Models with documents are summed apart, in any order. Without documents, their rows go side by side."""

    models: dict[str, ModelSummary]
    joint: Moments | None

    def __add__(self, other: Summary) -> Summary:
        models = {**self.models, **other.models}
        models.update({name: self.models[name] + item for name, item in other.models.items() if name in self.models})
        return Summary(models, self.joint and other.joint and self.joint + other.joint)

    def mean(self, column: str, per: str, a: str, b: str | None = None) -> Mean:
        """The total of `column` over the total of `per`, for model a or, paired, for a minus b."""
        signs = {a: 1.0} if b is None else {a: 1.0, b: -1.0}
        infinite = [
            sign * value
            for name, sign in signs.items()
            for mark, value in (("+", math.inf), ("-", -math.inf))
            if self.models[name].tallies[mark + column]
        ]
        if infinite:
            return Mean(sum(infinite))
        if self.joint:
            found = self.joint.ratio({(name, column): sign for name, sign in signs.items()}, (a, per))
        else:
            sums = {name: model.sums for name in signs if (model := self.models[name]).sums}
            found = document_ratio(np.sum([signs[name] * sums[name][column] for name in sums], axis=0), sums[a][per])
        return Mean(found.value) if self.models[a].exact else found

    def units(self, name: str) -> float:
        """How many independent units of equal weight the data is worth."""
        model = self.models[name]
        if model.exact:
            return math.inf
        if model.sums:
            return effective_number(model.sums[WEIGHT]) if model.sums[WEIGHT].any() else 0.0
        return model.tallies["observations"] - model.tallies["censored"]


def summarise(chunk: Mapping[str, Scores], losses: Sequence[Loss], *, compared: bool = False) -> Summary:
    """Summarise one chunk of each model. If they will be `compared`, documents get checksums of their outcomes."""
    models, joint = {}, {}
    in_turn = any(scores._spectrum and scores._spectrum._conditional for scores in chunk.values())
    for name, scores in chunk.items():
        weights, known = scores._weights, scores.logprob
        censored = np.isnan(known) if math.isnan(known.min()) else None
        tallies, columns = _columns(name, scores, losses, censored)
        sums = None
        if "documents" in scores._columns:
            sums = DocumentSums.of(
                {**columns, **(_checksums(scores) if compared else {})}, weights, scores._columns["documents"]
            )
        else:
            joint.update({(name, column): values for column, values in columns.items()})
            ids = scores._columns.get("ids")
            tallies["repeated ids"] = 0 if ids is None else len(ids) - len(factorise(ids)[0])
            if tallies["repeated ids"] and compared:
                raise CalibrantError(f"{quote(name)} {REPEATED_IDS}")
        layout = frozenset(scores._columns) | ({"a spectrum"} if scores._spectrum else set())
        top = np.fmax.reduce(known if weights is None else known[weights > 0], initial=-np.inf)
        zeros = _zeros(scores) if tallies["zero"] else ()
        total = float(len(scores) if weights is None else weights.sum())
        observed = _observe(scores, in_turn)
        models[name] = ModelSummary(layout, tallies, float(top), total, zeros, scores._origin, sums, observed)
    return Summary(models, Moments.of(joint, weights, len(scores)) if joint else None)


def _columns(
    name: str, scores: Scores, losses: Sequence[Loss], censored: Array | None
) -> tuple[Counter[str], dict[str, Array | float]]:
    """The values to be summed. Infinite and censored ones are counted apart, and stand as 0."""
    weights, surprisal = scores._weights, 0.0 - scores.logprob
    draws = scores._columns.get("counts", None if weights is None else weights > 0)

    def count(where: Array) -> int:
        return int(where.sum() if draws is None else draws[where].sum())

    tallies = Counter(rows=len(scores), observations=len(scores) if draws is None else int(draws.sum()))
    values = {NATS: surprisal}
    for loss in losses:
        if column_of(loss) != NATS:
            values[column_of(loss)] = _values(name, scores, loss, surprisal)
    columns: dict[str, Array | float] = {WEIGHT: 1.0}
    if "nbytes" in scores._columns:
        values[BYTES] = scores._columns["nbytes"]
    if censored is not None:
        tallies["censored"], columns[WEIGHT] = count(censored), 1.0 - censored
    for column, terms in values.items():
        terms = terms if censored is None else np.where(censored, 0.0, terms)
        if not np.isfinite(terms).all():
            if np.isnan(terms).any():
                at = scores.logprob[np.argmax(np.isnan(terms))]
                raise CalibrantError(
                    f"{column} is NaN at log-probability {at}; define it for all values from -inf to 0"
                )
            tallies.update({"+" + column: count(terms == np.inf), "-" + column: count(terms == -np.inf)})
            terms = np.where(np.isfinite(terms), terms, 0.0)
        columns[column] = terms
    tallies["zero"] = tallies["+" + NATS]
    return tallies, columns


def _values(name: str, scores: Scores, loss: Loss, surprisal: Array) -> Array:
    values = np.asarray(loss._value(surprisal), np.float64)
    if values.shape != surprisal.shape:
        raise CalibrantError(f"loss {quote(loss.name)} must give one value for each log-probability")
    if not loss._pooled:
        return values
    factor, exponent = loss._pooled
    sums = scores._columns.get(f"power:{exponent}")
    if sums is None and scores._spectrum and scores._spectrum._listed:
        sums = np.exp(exponent * scores._spectrum._listed[1]).sum()
    if sums is None:
        raise CalibrantError(
            f"{loss.name} needs the probability of every outcome, which the scores of {quote(name)} do not hold. "
            f"Use a table, or ask for it while scoring logits: losses=[{loss.name!r}], or --loss {loss.name}"
        )
    return np.asarray(values + factor * sums)


def _checksums(scores: Scores) -> dict[str, Array]:
    sums = {name: column for name, column in scores._columns.items() if name.startswith("digest:")}
    for name in ("text", "ids"):
        if name in scores._columns:
            labels = scores._columns[name]
            kind = "numbers" if name == "text" and labels.dtype != object else name
            sums[f"outcomes:{kind}"] = (keys_of(labels) >> np.uint64(44)).astype(np.float64)
    return sums


def _zeros(scores: Scores) -> tuple[str, ...]:
    hit = (
        np.isneginf(scores.logprob) if scores._weights is None else np.isneginf(scores.logprob) & (scores._weights > 0)
    )
    names = {"text": "", "ids": "id ", "documents": "in document "}
    return tuple(
        " ".join(
            label + quote(scores._columns[name][row], 30) for name, label in names.items() if name in scores._columns
        )
        or f"row {row}"
        for row in np.flatnonzero(hit)[:_EXAMPLES]
    )


def _observe(scores: Scores, in_turn: bool) -> Observed | None:
    """A conditional model's spectrum has its rows dealt `in_turn`, and so must any model that is paired with it."""
    spectrum, columns, weights = scores._spectrum, scores._columns, scores._weights
    if spectrum is None:
        return None
    cell = _lattice.cell_of(scores.logprob)
    occupied = np.bincount(cell, minlength=_lattice.CELLS) > 0
    cells, slot = np.flatnonzero(occupied), (np.cumsum(occupied) - 1)[cell]
    if "documents" in columns or in_turn or "probs" in columns:
        keys, block, folded = blocks_of(columns.get("documents"), len(scores))
        table = np.bincount(block * len(cells) + slot, weights, len(keys) * len(cells)).reshape(len(keys), -1)
    else:
        # Independent draws may come sorted or counted, so they are dealt out at random, the same way for every model.
        keys, folded = np.arange(BLOCKS, dtype=np.uint64), True
        table = _deal(slot, len(cells), weights)
    finite = np.where(cell == _lattice.ZERO, 0.0, -scores.logprob)
    surprisal = np.bincount(cell, finite if weights is None else finite * weights, _lattice.CELLS)
    tokens = spectrum._conditional and "text" in columns and columns["text"].dtype == object
    evidence = gather(columns, weights, _lattice.audit_bucket(cell), tokens=tokens)
    return Observed(spectrum, Grid(keys, cells, table[None].astype(np.float64), folded), surprisal, evidence)


def _deal(slot: Array, cells: int, counts: Array | None) -> Array:
    """Draws by block and cell."""
    rng = own_stream(len(slot) if counts is None else zlib.crc32(counts.tobytes()))
    table = np.zeros((cells, BLOCKS))
    if counts is not None:
        many = np.flatnonzero(counts > 64)
        for rows in np.array_split(many, len(many) // 4096 + 1):
            np.add.at(table, slot[rows], rng.multinomial(counts[rows].astype(np.int64), np.full(BLOCKS, 1 / BLOCKS)))
        slot = np.repeat(slot, np.where(counts > 64, 0, counts).astype(np.int64))
    table += np.bincount(slot * BLOCKS + rng.integers(BLOCKS, size=len(slot)), minlength=table.size).reshape(
        table.shape
    )
    return table.T
