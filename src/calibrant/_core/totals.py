"""What scores hold apart from their rows: totals over those rows, which can only be added."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, replace
from typing import Any

from calibrant._base.merging import Mergeable, keep_first
from calibrant._core.breakdown import Breakdown
from calibrant._core.provenance import ModelSize, Provenance, Task, merge_provenance
from calibrant._core.reference import ReferenceStats
from calibrant._core.spectrum import Spectrum


@dataclass(frozen=True)
class Certificate:
    """With probability 1 - `delta` over independent draws, the model is (`alpha1`, `alpha2`)-calibrated."""

    alpha1: float
    """Every level of probability has at least 1 - alpha1 times its true mass."""
    alpha2: float
    """The levels with more than 1 + alpha1 times their true mass hold at most this much of the model's."""
    delta: float
    """The chance that the certificate is false."""
    shortfall: float
    """The least alpha1 for the lower limit alone, which is all that the bounds on losses need."""
    log_domain_size: float
    """The natural log of the number of outcomes that it covers, or inf if the domain has no bound."""
    uncovered: float = 0.0
    """If not 0, nothing is claimed of a last group that has up to this much of the true mass."""
    padding: float = 0.0
    """If not 0, the claim is about the domain enlarged by dummy outcomes, which take about this much of the mass."""


def join_notes(*groups: tuple[str, ...]) -> tuple[str, ...]:
    """Return the notes of all the groups in order, each once."""
    return tuple(dict.fromkeys(note for group in groups for note in group))


@dataclass(frozen=True)
class Origin(Mergeable):
    """Where scores came from, and what the model or the reader found while it made them."""

    notes: tuple[str, ...] = ()  # shown as warnings with every result
    failed: int = 0  # lines of a file that held an error in place of scores
    generated: bool = False  # whether they are scores of the model's own output, not of held-out data
    settings: dict[str, Any] = field(default_factory=dict)
    certificate: Certificate | None = None
    source: Provenance | None = None
    lost_bytes: int = 0  # bytes of the text that its tokens do not decode to
    words: float = 0.0  # the weighted number of words, with sentence ends, where each sentence is one observation

    joined_sentences: bool = False  # whether some outcomes are several sentences, and so are no draws from the model
    excess_mass: float = 0.0  # the most by which the model's probabilities add up to over 1 or, if negative, to under 1
    spells_end_token: bool = False  # whether it was scored on spelling out what ends a reply, as it has no such token
    size: ModelSize | None = None
    task: Task | None = None  # where the scores themselves do not show it
    metrics: tuple[str, ...] = ()  # the names of those that are evaluated unless others are asked for
    has_arbitrary_scale: bool = False  # whether it is a softmax of scores that were only meant to order the outcomes
    # These two say how a file was read in this run, and are not saved.
    options_used: frozenset[str] = frozenset()  # the fields of `ReadOptions` that would have had an effect
    from_server: bool = False

    merge_rules = {
        "notes": join_notes,
        "joined_sentences": operator.or_,
        "spells_end_token": operator.or_,
        "size": lambda first, second: first or second,
        "task": lambda first, second: first or second,
        "metrics": lambda first, second: first or second,
        "has_arbitrary_scale": operator.or_,
        "excess_mass": lambda first, second: first or second,
        "options_used": operator.or_,
        "from_server": operator.or_,
        "generated": operator.or_,
        "settings": keep_first,
        "certificate": keep_first,
        "source": merge_provenance,
    }


@dataclass(frozen=True, eq=False)
class Totals(Mergeable):
    """Totals over `rows` rows of one model's scores.

    Totals cannot be cut. Where rows are read in pieces, the first piece carries the totals of them all, and each later
    piece carries `Totals()`, which covers no rows and so adds nothing.
    """

    rows: int = 0
    spectrum: Spectrum | None = None
    origin: Origin = field(default_factory=Origin)
    reference: ReferenceStats | None = None
    breakdown: Breakdown = field(default_factory=Breakdown)

    def merge(self, other: Totals, offset: int = 0) -> Totals:
        """Return the totals over these rows and the other's. Totals over no rows add only their origin."""
        if not self.rows:
            return replace(other, origin=other.origin.merge(self.origin))
        if not other.rows:
            return replace(self, origin=self.origin.merge(other.origin))
        # The other's rows follow these, so its worst positions are numbered on from here.
        if other.reference is not None:
            other = replace(other, reference=other.reference.renumber_rows(self.rows))
        merged = super().merge(other, offset)
        shared = tuple(name for name in self.origin.metrics if name in other.origin.metrics)
        return replace(merged, origin=replace(merged.origin, metrics=shared))
