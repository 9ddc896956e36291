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

WORST = 5  # the positions that are shown
FLATTER = 0.4  # the power of p in the part of a sketch that reaches the tail
HEAD = 208 / 272  # the share of a sketch that is drawn in proportion to p
LEAST_LOG = -79.0  # a term of an outcome's chance is 0 where its log is less, as float32 ends soon after
OBSERVED = 0  # the reference's layer of `Against.masses`
_USUAL_SKETCH = 272


@dataclass(frozen=True)
class SketchSpec:
    """How much to keep of a reference's distribution: a sketch of this size or, with None, all."""

    sketch: int | None
    seed: int

    @classmethod
    def of(cls, sketch: int | str | None, seed: int) -> SketchSpec:
        """From the option as users give it."""
        if sketch == "all":
            return cls(None, seed)
        size = _USUAL_SKETCH if sketch is None else str(sketch)
        if not (str(size).isdecimal() and len(str(size)) < 10 and int(size) >= 8):
            raise CalibrantError(f"sketch is {quote(sketch)}; give a whole number of entries from 8 up, or all")
        return cls(int(size), seed)

    def settings(self) -> dict[str, object]:
        return {"sketch": "all"} if self.sketch is None else {"sketch": self.sketch, "seed": self.seed}


class ReferenceDistribution(NamedTuple):
    """A reference's distribution at each position: its logits, or with `ids` a sketch of them."""

    context: Array  # a checksum of the tokens that it saw, and of the one that came
    width: Array  # its number of outcomes
    top: Array  # the likeliest
    values: Array  # [row, entry]: logits, or a sketch's log-probabilities
    ids: Array | None = None  # [row, entry], with -1 after the last
    rates: Array | None = None  # [row, 2]: a and b, where an outcome had the chance min(1, a p + b p ** FLATTER)
    floor: Array | None = None  # if given, a log-probability of -inf is only known to be under this

    def rows(self, rows: Array | slice) -> ReferenceDistribution:
        return ReferenceDistribution(*(None if column is None else column[rows] for column in self))  # type: ignore[arg-type]


class PositionDivergences(NamedTuple):
    """How far a model is from the reference at each position."""

    kl: Array
    total_variation: Array
    agrees: Array  # on the top outcome
    steady_kl: Array | None = None  # from a sketch, the estimate that is never negative
    noise: Array | None = None  # and the variance that it adds to `kl`


@dataclass(frozen=True)
class ReferenceId:
    """Which reference, and how much of it was at hand."""

    name: str
    identity: str  # of a model. Logits have none, and are known by `Against.checksum`.
    sketch: int | None = None  # its size, unless the whole distribution was
    seed: int | None = None  # of the sketch
    clipped: bool = False


class ExactDivergence(NamedTuple):
    """`PositionDivergences` for a model of whole outcomes, which has one distribution and so nothing to average."""

    kl: float
    total_variation: float
    agrees: float


@dataclass(frozen=True, eq=False)
class ReferenceStats(Mergeable):
    """All of a model's standing against a reference that is not in its rows."""

    reference_id: ReferenceId
    masses: Grid  # the reference's and the model's own, by block and by the audit's bucket of the model's probability
    worst: tuple[Divergence, ...] = ()
    checksum: int = 0  # of the reference's logits, and the same in any order of rows
    exact: ExactDivergence | None = None

    merge_rules = {
        "reference_id": keep_first,
        "worst": lambda first, second: worst_of((*first, *second)),
        "checksum": lambda first, second: (first + second) % 2**64,
    }

    def merge(self, other: ReferenceStats, offset: int = 0) -> ReferenceStats:
        """Return the totals over both batches, which must have been scored against one reference."""
        if replace(other.reference_id, name=self.reference_id.name, seed=self.reference_id.seed) != self.reference_id:
            raise CalibrantError(
                f"some of one model's scores are against {quote(self.reference_id.name)} and others against another "
                "reference or size of sketch; score them all against one"
            )
        return self if self.exact is not None else super().merge(other, offset)

    def renumber_rows(self, first: int) -> ReferenceStats:
        """Return a copy whose worst positions are numbered from the row `first`."""
        return replace(self, worst=tuple(replace(item, row=item.row + first) for item in self.worst))

    def state(self) -> State:
        header: Header = {
            "referent": asdict(self.reference_id),
            "worst": list(map(asdict, self.worst)),
            "whole": self.exact,
        }
        header |= {"checksum": self.checksum, "folded": self.masses.folded}
        return State(header, {name: getattr(self.masses, name) for name in ("keys", "cells", "values")})

    @classmethod
    def restore(cls, state: State) -> ReferenceStats:
        header, arrays = state
        masses = Grid(arrays["keys"], arrays["cells"], arrays["values"], header["folded"])
        if masses.values.shape != (2, len(masses.keys), len(masses.cells)) or not (masses.values >= 0).all():
            raise ValueError("the reference's masses are inconsistent")
        tops = ("reference_top", "model_top")
        worst = (Divergence(**item | {key: tuple(map(tuple, item[key])) for key in tops}) for item in header["worst"])
        whole = header["whole"] and ExactDivergence(*header["whole"])
        return cls(ReferenceId(**header["referent"]), masses, tuple(worst), header["checksum"], whole)


def worst_of(found: Iterable[Divergence]) -> tuple[Divergence, ...]:
    return tuple(sorted(found, key=lambda item: (-item.kl, item.row))[:WORST])
