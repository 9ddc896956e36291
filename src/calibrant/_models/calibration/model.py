"""The model that `calibrate` returns: one probability for each group of the original's outcomes."""

from __future__ import annotations

import math
import warnings
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from calibrant import _storage
from calibrant._arrays import Array, Seed, check_length, log
from calibrant._errors import CalibrantError, check_whole
from calibrant._models.calibration.certificate import Certificate
from calibrant._models.calibration.partitions import Counted, group_of, listed_surprisal, own_draws, surprisal_within
from calibrant._models.sampled import sampled_spectrum
from calibrant._models.table import Saved, Table
from calibrant._scores import Origin
from calibrant._spectrum import Spectrum, tally

_MOST_PROPOSALS = 1e9


@dataclass(frozen=True)
class Repair:
    """What a calibration did. Losses are mean log losses, each draw being judged by a fit that left it out."""

    groups: int
    distance: float  # l1 between the old model and the new; estimated from samples unless it is a table
    loss_before: float
    loss_after: float


@dataclass(frozen=True, eq=False)
class Grouping:
    """How outcomes fall into groups. `how` is "listed", "counted" or "sampled"."""

    base: Any
    how: str
    edges: Array
    max_length: int | None = None
    rescaled: bool = False  # whether the last group has no known size, and so keeps its shape
    step: float | None = None  # of the lattice on which strings are counted

    def surprisal(self, outcomes: Any) -> Array:
        """What decides each outcome's group, with NaN outside the domain."""
        if self.how == "listed":
            return listed_surprisal(self.base, outcomes)
        if self.how == "counted":
            return Counted.rounded(self.base, outcomes, self.max_length or 0, self.step or 0)
        return surprisal_within(self.base, outcomes, self.max_length)

    def fits(self, edges: Array) -> bool:
        """Whether groups with these edges can be sized in reasonable memory."""
        return self.how != "counted" or Counted.fits(self.base, self.max_length, self.step or 0, edges.max(initial=0))

    @cached_property
    def counted(self) -> Counted:
        """An n-gram's exact counts."""
        return Counted(self.base, self.max_length or 0, self.edges, self.step or 0)

    @cached_property
    def members(self) -> Array:
        """The group of each row of a table."""
        return group_of(self.edges, -self.base._logprob)

    def apply(self, levels: Array, surprisal: Array) -> Array:
        """The new log-probabilities. A rescaled last group's level is a factor on the old probability."""
        group = group_of(self.edges, surprisal)
        found = levels[group]
        if self.rescaled:
            found = np.where(group == len(self.edges), np.minimum(found - surprisal, 0.0), found)
        return np.where(np.isnan(surprisal), -np.inf, found)


class CalibratedModel(Saved):
    """A model with a `certificate`, and a `repair` that says how far it moved and what that did to the log loss."""

    def __init__(
        self, grouping: Grouping, levels: Array, log_sizes: Array, certificate: Certificate, repair: Repair
    ) -> None:
        self._grouping, self._levels, self._log_sizes = grouping, levels, log_sizes
        self.certificate, self.repair = certificate, repair

    def __repr__(self) -> str:
        claim = self.certificate
        return f"CalibratedModel({self._grouping.base!r}, alpha1={claim.alpha1:.3g}, alpha2={claim.alpha2:.3g})"

    def _origin(self) -> Origin:
        claim = self.certificate
        notes = (f"About {claim.padding:.1%} of the model's mass is padding, which no outcome has.",) * (
            claim.padding > 0
        )
        return Origin(notes, certificate=None if claim.uncovered else asdict(claim))

    def log_prob(self, outcomes: Any) -> Array:
        """The natural-log probability of each outcome. Outside the domain it is -inf."""
        return self._grouping.apply(self._levels, self._grouping.surprisal(outcomes))

    @cached_property
    def _table(self) -> Table:
        table = Table.__new__(Table)
        table._outcomes, table._logprob = self._grouping.base._outcomes, self._levels[self._grouping.members]
        return table

    def sample(self, n: int, rng: Seed = None) -> list[Any]:
        """`n` independent draws. Padding is never drawn."""
        check_whole("n", n, 0)
        generator, grouping = np.random.default_rng(rng), self._grouping
        if grouping.how == "listed":
            return self._table.sample(n, generator)
        if grouping.how == "sampled":
            return self._by_rejection(n, generator)
        mass = np.exp(self._levels + self._log_sizes)
        return grouping.counted.sample(generator.choice(len(mass), n, p=mass / mass.sum()), generator)

    def _by_rejection(self, n: int, rng: np.random.Generator) -> list[Any]:
        grouping = self._grouping
        ceiling = float(np.max(self._levels + np.append(grouping.edges, 0.0 if grouping.rescaled else -np.inf)))
        if not grouping.rescaled and (left_out := math.exp(self._levels[-1] + self._log_sizes[-1])):
            warnings.warn(
                "the original model cannot reach the last group evenly, so samples leave out its mass of "
                f"{left_out:.2g}",
                stacklevel=3,
            )
        if not -20 < ceiling < math.log(_MOST_PROPOSALS / max(n, 1)):
            raise CalibrantError(f"{n} samples would take too many from the original model, which is far from this one")
        kept: list[Any] = []
        while len(kept) < n:
            batch = int(min((n - len(kept)) * 1.2 * math.exp(ceiling) + 64, 200_000))
            outcomes, surprisal = own_draws(grouping.base, batch, grouping.max_length, rng)
            chance = np.nan_to_num(np.exp(grouping.apply(self._levels, surprisal) + surprisal - ceiling))
            reachable = grouping.rescaled | (group_of(grouping.edges, surprisal) < len(grouping.edges))
            kept += [outcomes[at] for at in rng.permutation(np.flatnonzero(reachable & (rng.random(batch) < chance)))]
        return kept[:n]

    @cached_property
    def _spectrum(self) -> Spectrum:
        if self._grouping.how == "listed":
            return self._table.spectrum()
        if self._grouping.how == "sampled":
            return sampled_spectrum(self, base=self._grouping.base)
        used = self._log_sizes > -np.inf
        return Spectrum(tally(self._levels[used], self._log_sizes[used]), _bounded=False)

    def spectrum(self) -> Spectrum:
        """The spectrum: exact where the groups were listed or counted, and otherwise from seeded samples."""
        return self._spectrum

    def _state(self) -> _storage.State:
        grouping = self._grouping
        base, inner = grouping.base._state() if isinstance(grouping.base, Saved) else (None, {})
        header = {
            "kind": "calibrated",
            "base": base,
            "how": grouping.how,
            "max_length": grouping.max_length,
            "rescaled": grouping.rescaled,
            "step": grouping.step,
        }
        arrays = {"edges": grouping.edges, "levels": self._levels, "log_sizes": self._log_sizes}
        header |= {"certificate": asdict(self.certificate), "repair": asdict(self.repair)}
        return header, arrays | {f"base/{name}": array for name, array in inner.items()}

    @classmethod
    def _restore(cls, header: dict[str, Any], arrays: dict[str, Array], base: Any) -> CalibratedModel:
        grouping = Grouping(
            base, header["how"], arrays["edges"], header["max_length"], header["rescaled"], header["step"]
        )
        levels, sizes = (check_length(arrays[name], name, len(grouping.edges) + 1) for name in ("levels", "log_sizes"))
        if not grouping.fits(grouping.edges) or log(np.exp(levels + sizes).sum()) > 1e-6 or np.isnan(levels).any():
            raise ValueError("the calibrated model is not a distribution")
        return cls(grouping, levels, sizes, Certificate(**header["certificate"]), Repair(**header["repair"]))
