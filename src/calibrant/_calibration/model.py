"""The model that `calibrate` returns: one probability for each group of the original's outcomes."""

import math
import warnings
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, Seed, check_length, log
from calibrant._base.errors import MOST_SAMPLES, CalibrantError, check_whole
from calibrant._calibration.counting import group_of
from calibrant._calibration.groupings import Counted, Grouping, Listed, Sampled, grouping_of
from calibrant._core.spectrum import Spectrum, tally
from calibrant._core.totals import Certificate, Origin
from calibrant._models.protocols import BuiltInModel, Model, Outcomes, Samples
from calibrant._models.sampled import sampled_spectrum
from calibrant._models.table import Table

_MOST_PROPOSALS = 1e9


@dataclass(frozen=True)
class Repair:
    """What a calibration did. Losses are mean log losses, each draw being judged by a fit that left it out."""

    groups: int
    """The number of groups, each of which has one probability for all of its outcomes."""
    distance: float
    """The l1 distance between the old model and the new. It is estimated from samples unless the model is a table."""
    loss_before: float
    """The original model's log loss on the data."""
    loss_after: float
    """The calibrated model's."""


@dataclass(frozen=True, eq=False, repr=False)
class CalibratedModel(BuiltInModel):
    """What `calibrate` makes of a model of whole outcomes."""

    grouping: Grouping
    levels: Array  # for each group, the log-probability of each of its outcomes
    log_sizes: Array  # for each group, the log of its number of outcomes
    certificate: Certificate
    """How well it is calibrated."""
    repair: Repair
    """How far it moved from the original, and what that did to the log loss."""

    def __repr__(self) -> str:
        claim = self.certificate
        return f"CalibratedModel({self.grouping.base!r}, alpha1={claim.alpha1:.3g}, alpha2={claim.alpha2:.3g})"

    def origin(self) -> Origin:
        """Its scores carry the certificate, if that covers the whole domain."""
        claim = self.certificate
        padding = f"About {claim.padding:.1%} of the model's mass is padding, which no outcome has."
        return Origin((padding,) if claim.padding else (), certificate=None if claim.uncovered else claim)

    @property
    def _original(self) -> BuiltInModel:
        """The model that was calibrated or, for a user's own, the defaults that stand for it."""
        return self.grouping.base if isinstance(self.grouping.base, BuiltInModel) else BuiltInModel()

    def origin_of(self, outcomes: Array, weights: Array) -> Origin:
        return self._original.origin_of(outcomes, weights)

    def scored_part(self, outcomes: Array) -> Array:
        return self._original.scored_part(outcomes)

    def log_prob(self, outcomes: Column) -> Array:
        """Return the natural-log probability of each outcome. Outside the domain it is -inf."""
        return self.grouping.apply(self.levels, self.grouping.surprisal(cast(Outcomes, outcomes)))

    @cached_property
    def _table(self) -> Table | None:
        if not isinstance(self.grouping, Listed):
            return None
        return Table.from_logprob(self.grouping.listing.labels, self.levels[self.grouping.members])

    def as_table(self) -> Table | None:
        return self._table

    def sample(self, n: int, rng: Seed = None) -> list[Any]:
        """Return `n` independent draws. Padding is never drawn."""
        check_whole("n", n, 0, MOST_SAMPLES)
        rng = np.random.default_rng(rng)
        if self._table is not None:
            return self._table.sample(n, rng)
        if not isinstance(self.grouping, Counted):
            return self._by_rejection(n, rng)
        mass = np.exp(self.levels + self.log_sizes)
        return self.grouping.counts.sample(rng.choice(len(mass), n, p=mass / mass.sum()), rng)

    def _by_rejection(self, n: int, rng: np.random.Generator) -> list[object]:
        grouping = self.grouping
        ceiling = float(np.max(self.levels + np.append(grouping.edges, 0.0 if grouping.rescaled else -np.inf)))
        if not grouping.rescaled and (left_out := math.exp(self.levels[-1] + self.log_sizes[-1])):
            why = "the original model cannot reach the last group evenly"
            warnings.warn(f"{why}, so samples leave out its mass of {left_out:.2g}", stacklevel=3)
        if not -20 < ceiling < math.log(_MOST_PROPOSALS / max(n, 1)):
            raise CalibrantError(f"{n} samples would take too many from the original model, which is far from this one")
        kept: list[object] = []
        while len(kept) < n:
            batch = int(min((n - len(kept)) * 1.2 * math.exp(ceiling) + 64, 200_000))
            outcomes, surprisal = grouping.own_draws(batch, rng)
            chance = np.nan_to_num(np.exp(grouping.apply(self.levels, surprisal) + surprisal - ceiling))
            reachable = grouping.rescaled | (group_of(grouping.edges, surprisal) < len(grouping.edges))
            kept += [outcomes[at] for at in rng.permutation(np.flatnonzero(reachable & (rng.random(batch) < chance)))]
        return kept[:n]

    def spectrum(self) -> Spectrum:
        """Return the spectrum: exact where the groups were listed or counted, and otherwise from seeded samples."""
        return self._spectrum

    @cached_property
    def _spectrum(self) -> Spectrum:
        if self._table is not None:
            return self._table.spectrum()
        if isinstance(self.grouping, Sampled):
            return sampled_spectrum(self, cast(Samples, self.grouping.base))
        used = self.log_sizes > -np.inf
        return Spectrum(tally(self.levels[used], self.log_sizes[used]), bounded=False)

    def state(self) -> storage.State:
        """What a saved file holds. The original model is in it too, if it can be saved."""
        grouping = self.grouping
        base, inner = self._original.state() or (None, {})
        step = grouping.strings.step if isinstance(grouping, Counted) else None
        header: storage.Header = {"kind": "calibrated", "base": base, "how": grouping.how}
        header |= {"max_length": grouping.max_length, "rescaled": grouping.rescaled, "step": step}
        header |= {"certificate": asdict(self.certificate), "repair": asdict(self.repair)}
        arrays = {"edges": grouping.edges, "levels": self.levels, "log_sizes": self.log_sizes}
        return storage.State(header, arrays | {f"base/{name}": array for name, array in inner.items()})

    @classmethod
    def restore(cls, state: storage.State, base: Model) -> Self:
        """The inverse of `state`, given the original model."""
        header, arrays = state
        grouping: Grouping = Sampled(base=base, max_length=header["max_length"], rescaled=header["rescaled"])
        if header["how"] != Sampled.how:
            grouping = grouping_of(base, header["max_length"], bounded=True, step=header["step"])
        levels, sizes = (check_length(arrays[name], name, len(arrays["edges"]) + 1) for name in ("levels", "log_sizes"))
        sound = not (log(np.exp(levels + sizes).sum()) > 1e-6 or np.isnan(levels).any())
        if not (sound and grouping.how == header["how"] and grouping.fits(arrays["edges"])):
            raise ValueError("the calibrated model is not a distribution")
        claim, repair = Certificate(**header["certificate"]), Repair(**header["repair"])
        return cls(replace(grouping, edges=arrays["edges"]), levels, sizes, claim, repair)
