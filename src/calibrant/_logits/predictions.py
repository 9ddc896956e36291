"""A batch of a model's whole output, with all that it takes to score it or to fit a map to it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._core.columns import HIGHER, SLACK, TIED, UNLISTED, RowNeeds
from calibrant._core.fields import NO_SLICE_FIELDS, SliceFields
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._logits.scoring import attach_class_names, score_logits


class Limits(NamedTuple):
    """What is known of rows in which some classes' probabilities were not given."""

    ceiling: Array  # the most that the target's log-probability can be
    slack: Array  # as the statistics of these names
    unlisted: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictions:
    """Logits with their targets. Each of the optional arrays has an entry for each row or sequence of those."""

    logits: Array
    targets: Array  # indices, or soft labels
    documents: Array | None = None
    weights: Array | None = None
    classes: tuple[str, ...] | None = None  # their names, if each column is always the same class
    outcomes: Array | None = None  # the targets' names, if the columns are no classes
    digests: Mapping[str, Array] = field(default_factory=dict)
    statistics: Mapping[str, Array] = field(default_factory=dict)  # those that the file gave
    is_padded: bool = False  # whether rows with fewer outcomes than others are filled up with -inf
    misses: Array | None = None  # a mask of the rows whose target the model did not rank at all
    limits: Limits | None = None
    reference: tuple[str, Array] | None = None  # its name and its logits
    slice_fields: SliceFields = NO_SLICE_FIELDS
    origin: Origin = field(default_factory=Origin)
    where: str = ""  # what starts a message about one of its rows
    is_cheap_to_read: bool = False  # whether reading the file again costs less than keeping a copy

    def __len__(self) -> int:
        return len(self.logits)

    def labelled(self) -> tuple[Array, Array, Array | None, Array | None]:
        """Return the batch as `LogitMap.fit` takes it."""
        return self.logits, self.targets, self.documents, self.weights

    def mapped(self, logits: Array) -> Self:
        """Return the predictions that a map made of these. It goes by what was listed, so nothing stays unknown."""
        return replace(self, logits=logits, limits=None, origin=replace(self.origin, has_arbitrary_scale=False))

    @contextmanager
    def explain_errors(self) -> Iterator[None]:
        """Add to any error where the batch is in its file."""
        try:
            yield
        except CalibrantError as error:
            raise CalibrantError(f"{self.where}{error}") from None

    def score(self, needs: RowNeeds) -> Scores:
        """Return the scores, with what is needed for the metrics that are asked for and for the default ones."""
        with self.explain_errors():
            scores = score_logits(
                self.logits,
                self.targets,
                self.documents,
                weights=self.weights,
                needs=needs._replace(ranks=needs.ranks or bool(self.origin.metrics)),
                reference=self.reference and self.reference[1],
                slice_fields=self.slice_fields,
            )
        if self.reference and (totals := scores.totals.reference):
            reference_id = replace(totals.reference_id, name=self.reference[0])
            scores = scores.with_totals(reference=replace(totals, reference_id=reference_id))
        if self.classes is not None and self.classes != tuple(map(str, range(len(self.classes)))):
            scores = attach_class_names(scores, np.array(self.classes, object))
        return self._add_columns(scores).merge_origin(self.origin)

    def _add_columns(self, scores: Scores) -> Scores:
        """Return the scores with what the file gave beside the logits."""
        is_soft = self.targets.ndim == self.logits.ndim
        positions = np.nonzero(self.targets)[0] if is_soft else np.flatnonzero(self.targets.reshape(-1) >= 0)
        statistics = dict(scores.columns.statistics)
        statistics |= {name: values.reshape(-1)[positions] for name, values in self.statistics.items()}
        if self.misses is not None and HIGHER in statistics:
            statistics[HIGHER] = np.where(self.misses, np.inf, statistics[HIGHER])
            statistics[TIED] = np.where(self.misses, 1.0, statistics[TIED])
        if self.limits is not None:
            statistics |= {SLACK: self.limits.slack, UNLISTED: self.limits.unlisted}
            scores = scores.with_columns(logprob=self.limits.ceiling)
        if self.outcomes is not None:
            scores = scores.with_columns(text=self.outcomes)
        return scores.with_columns(statistics=statistics, digests=self.digests)
