"""The model that `calibrate` returns: one probability for each group of the original's outcomes."""

import math
import warnings
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array, Column, Seed, check_length, log
from calibrant._base.errors import MAX_SAMPLES, CalibrantError, check_integer
from calibrant._calibration.certificate import assign_groups
from calibrant._calibration.gain import gain_from_header, gain_to_header
from calibrant._calibration.groupings import CountedGrouping, Grouping, ListedGrouping, SampledGrouping, choose_grouping
from calibrant._core.results import Estimate
from calibrant._core.spectrum import Spectrum, count_into_cells
from calibrant._core.totals import Certificate, Origin
from calibrant._models.protocols import BuiltInModel, Model, Outcomes, SamplingModel
from calibrant._models.sampled import sampled_spectrum
from calibrant._models.table import Table

_MAX_PROPOSALS = 1e9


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
    """The calibrated model's log loss on the data."""
    gain: Estimate | None
    """`loss_before` less `loss_after`, with a paired 95% interval. None for a model that 5a84ff0 or earlier saved."""


@dataclass(frozen=True, eq=False, repr=False)
class CalibratedModel(BuiltInModel):
    """The result of `calibrate` for a model of whole outcomes. Each group of outcomes shares one probability."""

    grouping: Grouping
    levels: Array  # for each group, the log-probability of each of its outcomes
    log_sizes: Array  # for each group, the log of its number of outcomes
    certificate: Certificate
    """How well it is calibrated."""
    repair: Repair
    """How far it moved from the original, and what that did to the log loss."""

    def __repr__(self) -> str:
        alphas = f"alpha1={self.certificate.alpha1:.3g}, alpha2={self.certificate.alpha2:.3g}"
        return f"CalibratedModel({self.grouping.base!r}, {alphas})"

    def origin(self) -> Origin:
        """Return the origin of its scores, which carries the certificate if that covers the whole domain."""
        certificate = self.certificate
        note = f"About {certificate.padding:.1%} of the model's mass is padding, which no outcome has."
        return Origin(
            (note,) if certificate.padding else (), certificate=None if certificate.uncovered else certificate
        )

    @property
    def _original(self) -> BuiltInModel:
        """The model that was calibrated or, for a user's own, the defaults that stand for it."""
        return self.grouping.base if isinstance(self.grouping.base, BuiltInModel) else BuiltInModel()

    def outcome_origin(self, outcomes: Array, weights: Array) -> Origin:
        return self._original.outcome_origin(outcomes, weights)

    def scored_part(self, outcomes: Array) -> Array:
        return self._original.scored_part(outcomes)

    def log_prob(self, outcomes: Column) -> Array:
        """Return the natural-log probability of each outcome. Outside the domain it is -inf."""
        return self.grouping.calibrated_logprob(self.levels, self.grouping.surprisal(cast(Outcomes, outcomes)))

    @cached_property
    def _table(self) -> Table | None:
        """The calibrated model as a table, or None if the original is not one."""
        if not isinstance(self.grouping, ListedGrouping):
            return None
        return Table.from_logprob(self.grouping.table.labels, self.levels[self.grouping.group_of_row])

    def as_table(self) -> Table | None:
        return self._table

    def sample(self, n: int, rng: Seed = None) -> list[Any]:
        """Return `n` independent draws. Padding is never drawn."""
        check_integer("n", n, 0, MAX_SAMPLES)
        rng = np.random.default_rng(rng)
        if self._table is not None:
            return self._table.sample(n, rng)
        if not isinstance(self.grouping, CountedGrouping):
            return self._sample_by_rejection(n, rng)
        mass = np.exp(self.levels + self.log_sizes)
        return self.grouping.counts.sample(rng.choice(len(mass), n, p=mass / mass.sum()), rng)

    def _sample_by_rejection(self, n: int, rng: np.random.Generator) -> list[object]:
        """Draw from the original model, and keep each draw in proportion to its new probability over its old."""
        grouping = self.grouping
        max_log_ratio = float(np.max(self.levels + np.append(grouping.edges, 0.0 if grouping.rescaled else -np.inf)))
        left_out = 0.0 if grouping.rescaled else math.exp(self.levels[-1] + self.log_sizes[-1])
        if left_out:
            why = "the original model cannot reach the last group evenly"
            warnings.warn(f"{why}, so samples leave out its mass of {left_out:.2g}", stacklevel=3)
        # Each sample takes about exp(max_log_ratio) draws. A tiny ratio means that hardly any mass can be reached.
        if not -20 < max_log_ratio < math.log(_MAX_PROPOSALS / max(n, 1)):
            raise CalibrantError(f"{n} samples would take too many from the original model, which is far from this one")
        samples: list[object] = []
        while len(samples) < n:
            batch_size = int(min((n - len(samples)) * 1.2 * math.exp(max_log_ratio) + 64, 200_000))
            outcomes, surprisal = grouping.sample_base(batch_size, rng)
            log_ratio = grouping.calibrated_logprob(self.levels, surprisal) + surprisal
            acceptance = np.nan_to_num(np.exp(log_ratio - max_log_ratio))
            reachable = grouping.rescaled | (assign_groups(grouping.edges, surprisal) < len(grouping.edges))
            accepted = np.flatnonzero(reachable & (rng.random(batch_size) < acceptance))
            samples += [outcomes[index] for index in rng.permutation(accepted)]
        return samples[:n]

    def spectrum(self) -> Spectrum:
        """Return the spectrum: exact where the groups were listed or counted, and otherwise from seeded samples."""
        return self._spectrum

    @cached_property
    def _spectrum(self) -> Spectrum:
        if self._table is not None:
            return self._table.spectrum()
        if isinstance(self.grouping, SampledGrouping):
            return sampled_spectrum(self, cast(SamplingModel, self.grouping.base))
        used = self.log_sizes > -np.inf
        return Spectrum(count_into_cells(self.levels[used], self.log_sizes[used]), bounded=False)

    def state(self) -> storage.State:
        """Return what a saved file holds. The original model is in it too, if that can be saved."""
        grouping = self.grouping
        base_header, base_arrays = self._original.state() or (None, {})
        header: storage.Header = {
            "kind": "calibrated",
            "base": base_header,
            "how": grouping.saved_name,
            "max_length": grouping.max_length,
            "rescaled": grouping.rescaled,
            "step": grouping.ngram.step if isinstance(grouping, CountedGrouping) else None,
            "certificate": asdict(self.certificate),
            "repair": {name: value for name, value in vars(self.repair).items() if name != "gain"},
            **gain_to_header(self.repair.gain),
        }
        arrays = {"edges": grouping.edges, "levels": self.levels, "log_sizes": self.log_sizes}
        return storage.State(header, arrays | {f"base/{name}": array for name, array in base_arrays.items()})

    @classmethod
    def restore(cls, state: storage.State, base: Model) -> Self:
        """Return the model that `state` saved, given the original model."""
        header, arrays = state
        grouping: Grouping
        if header["how"] == SampledGrouping.saved_name:
            grouping = SampledGrouping(base=base, max_length=header["max_length"], rescaled=header["rescaled"])
        else:
            grouping = choose_grouping(base, header["max_length"], bounded=True, step=header["step"])
        edges = arrays["edges"]
        levels = check_length(arrays["levels"], "levels", len(edges) + 1)
        log_sizes = check_length(arrays["log_sizes"], "log_sizes", len(edges) + 1)
        has_bad_masses = log(np.exp(levels + log_sizes).sum()) > 1e-6 or np.isnan(levels).any()
        if has_bad_masses or grouping.saved_name != header["how"] or not grouping.fits_in_memory(edges):
            raise ValueError("the calibrated model is not a distribution")
        certificate = Certificate(**header["certificate"])
        repair = Repair(**header["repair"], gain=gain_from_header(header))
        return cls(replace(grouping, edges=edges), levels, log_sizes, certificate, repair)
