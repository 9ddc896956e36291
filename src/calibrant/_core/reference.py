"""What scores hold of a reference: its own distribution, or how far a model is from it (docs/methods.md#references)."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.merging import Mergeable, keep_first
from calibrant._base.storage import Header, State
from calibrant._core.grid import Grid
from calibrant._core.results import Divergence

WORST_POSITIONS = 5  # the number of positions with the most KL that are shown
SKETCH_TAIL_POWER = 0.4  # the power of p in the part of a sketch that reaches the tail
SKETCH_HEAD_SHARE = 208 / 272  # the share of a sketch that is drawn in proportion to p
MIN_LOG_CHANCE = -79.0  # a term of an outcome's chance is 0 where its log is less, as float32 ends soon after
MAX_SKETCH_RATE = 1e30  # so that a rate fits float32
OBSERVED = 0  # the reference's layer of `ReferenceStats.masses`
_DEFAULT_SKETCH_SIZE = 272


@dataclass(frozen=True)
class SketchSpec:
    """How much to keep of a reference's distribution: a sketch of this size or, with None, all."""

    sketch: int | None
    seed: int

    @classmethod
    def of(cls, sketch: int | str | None, seed: int) -> SketchSpec:
        """Return the specification that the option `sketch` stands for."""
        if sketch == "all":
            return cls(None, seed)
        size = str(_DEFAULT_SKETCH_SIZE if sketch is None else sketch)
        if not (size.isdecimal() and len(size) < 10 and int(size) >= 8):
            raise CalibrantError(f"sketch is {quote(sketch)}; give a whole number of entries from 8 up, or all")
        return cls(int(size), seed)

    def settings(self) -> dict[str, object]:
        """Return the entries that record it in a model's settings."""
        return {"sketch": "all"} if self.sketch is None else {"sketch": self.sketch, "seed": self.seed}


class ReferenceDistribution(NamedTuple):
    """A reference's distribution at each position: its logits, or with `ids` a sketch of them."""

    context: Array  # a checksum of the tokens that it saw, and of the one that came
    width: Array  # its number of outcomes
    top: Array  # its likeliest outcome
    values: Array  # [row, entry]: logits, or a sketch's log-probabilities
    ids: Array | None = None  # [row, entry], with -1 after the last
    # [row, 2]: a and b, where an outcome had the chance min(1, a p + b p ** SKETCH_TAIL_POWER) of being in the sketch
    rates: Array | None = None
    floor: Array | None = None  # if given, a log-probability of -inf is only known to be under this
    logprob: Array | None = None  # of the outcome that came. It is saved as the reference's own scores.

    def rows(self, rows: Array | slice) -> ReferenceDistribution:
        """Return the distributions at some of the positions."""
        return ReferenceDistribution(*(None if column is None else column[rows] for column in self))  # type: ignore[arg-type]


class PositionDivergences(NamedTuple):
    """How far a model is from the reference at each position."""

    kl: Array
    total_variation: Array
    agrees: Array  # whether the two have the same likeliest outcome
    steady_kl: Array | None = None  # from a sketch, the estimate of KL that is never negative
    noise: Array | None = None  # the variance that the sketch adds to `kl`
    reference_logprob: Array | None = None  # of the outcome that came, where the reference gives it exactly


@dataclass(frozen=True)
class ReferenceId:
    """Which reference a model was scored against, and how much of its distribution was available."""

    name: str
    identity: str  # of a model. Logits have none, and are known by `ReferenceStats.checksum`.
    sketch: int | None = None  # the sketch's size, or None for the whole distribution
    seed: int | None = None  # of the sketch
    clipped: bool = False  # whether it is llama.cpp's base file, which clips small probabilities


class ExactDivergence(NamedTuple):
    """`PositionDivergences` for a model of whole outcomes, which has one distribution and so nothing to average."""

    kl: float
    total_variation: float
    agrees: float


@dataclass(frozen=True, eq=False)
class ReferenceStats(Mergeable):
    """The totals of a model's comparison with a reference, which go with the `PositionDivergences` in its rows."""

    reference_id: ReferenceId
    masses: Grid  # the reference's and the model's own, by block and by the audit's bucket of the model's probability
    worst: tuple[Divergence, ...] = ()
    checksum: int = 0  # of the reference's logits, and the same in any order of rows
    exact: ExactDivergence | None = None

    merge_rules = {
        "reference_id": keep_first,
        "worst": lambda first, second: select_worst_positions((*first, *second)),
        "checksum": lambda first, second: (first + second) % 2**64,
    }

    def merge(self, other: ReferenceStats, offset: int = 0) -> ReferenceStats:
        """Return the totals over both batches, which must have been scored against one reference."""
        # The name and the sketch's seed may differ.
        if replace(other.reference_id, name=self.reference_id.name, seed=self.reference_id.seed) != self.reference_id:
            raise CalibrantError(
                f"some of one model's scores are against {quote(self.reference_id.name)} and others against another "
                "reference or size of sketch; score them all against one"
            )
        # An exact divergence does not depend on the data, so every batch has the same one.
        return self if self.exact is not None else super().merge(other, offset)

    def renumber_rows(self, first: int) -> ReferenceStats:
        """Return a copy with `first` added to the row number of each worst position."""
        return replace(self, worst=tuple(replace(position, row=position.row + first) for position in self.worst))

    def state(self) -> State:
        """Return the saved form."""
        header: Header = {
            "referent": asdict(self.reference_id),
            "worst": list(map(asdict, self.worst)),
            "whole": self.exact,
            "checksum": self.checksum,
            "folded": self.masses.folded,
        }
        return State(header, {name: getattr(self.masses, name) for name in ("keys", "cells", "values")})

    @classmethod
    def restore(cls, state: State) -> ReferenceStats:
        """Return the totals that `state` saved."""
        header, arrays = state
        masses = Grid(arrays["keys"], arrays["cells"], arrays["values"], header["folded"])
        if masses.values.shape != (2, len(masses.keys), len(masses.cells)) or not (masses.values >= 0).all():
            raise ValueError("the reference's masses are inconsistent")
        worst = []
        for saved in header["worst"]:
            tops = {key: tuple(map(tuple, saved[key])) for key in ("reference_top", "model_top")}  # JSON has lists
            worst.append(Divergence(**saved | tops))
        return cls(
            reference_id=ReferenceId(**header["referent"]),
            masses=masses,
            worst=tuple(worst),
            checksum=header["checksum"],
            exact=ExactDivergence(*header["whole"]) if header["whole"] else None,
        )


def select_worst_positions(positions: Iterable[Divergence]) -> tuple[Divergence, ...]:
    """Return the few positions with the most KL, from the worst down."""
    return tuple(sorted(positions, key=lambda position: (-position.kl, position.row))[:WORST_POSITIONS])
