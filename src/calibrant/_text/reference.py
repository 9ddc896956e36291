"""The interface of a language model's reference: whatever can give its distribution at each scored position."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._base.options import ModelOptions
from calibrant._core.reference import ReferenceDistribution, ReferenceId
from calibrant._core.results import Divergence
from calibrant._core.scores import Scores
from calibrant._text.backend import Backend
from calibrant._text.fingerprints import InputFingerprint, reference_checksum
from calibrant._text.windows import TokenizedShard

_CONTEXT_TOKENS = 24  # of those before a divergence that are shown


class Reference(ABC):
    """A source of the reference's distributions: a model, scores that kept theirs, or another tool's file."""

    windows: int | None = None  # how many windows it has, if it may cover only the beginning of joined texts
    model_options = ModelOptions()  # the options that models have to be run with, if it allows only those

    @property
    @abstractmethod
    def id(self) -> ReferenceId:
        """What tells this reference from others, and how much of each distribution it has."""

    @abstractmethod
    def fingerprint(self, start: int | None) -> InputFingerprint:
        """Return the fingerprint of the tokens that the reference saw.

        `start` is the model's start token, for a reference that does not record its own.
        """

    @abstractmethod
    def take(self, shard: TokenizedShard) -> ReferenceDistribution:
        """Return its distributions at the rows that have the shard's `numbers`."""


class ScoresReference(Reference):
    """Scores in memory that were made with `keep_distribution=True`."""

    def __init__(self, scores: Scores) -> None:
        if scores.columns.distribution is None:
            raise CalibrantError(
                "the reference's scores hold no distribution; make them with score(..., keep_distribution=True)"
            )
        self._distribution = scores.columns.distribution._replace(logprob=scores.logprob)
        self._settings = scores.origin.settings

    @property
    def id(self) -> ReferenceId:
        name = str(self._settings.get("model") or "reference")
        return adjust_to_distribution(reference_id_from_settings(name, self._settings), self._distribution)

    def fingerprint(self, start: int | None) -> InputFingerprint:
        return InputFingerprint.of(self.id.name, self._settings, [self._distribution.context])

    def take(self, shard: TokenizedShard) -> ReferenceDistribution:
        return self._distribution.rows(shard.numbers)


def reference_id_from_settings(name: str, settings: Mapping[str, Any]) -> ReferenceId:
    """Return the id of a reference whose scores were kept with these settings."""
    sketch = None if settings["sketch"] == "all" else settings["sketch"]
    return ReferenceId(name, reference_checksum(settings), sketch, settings.get("seed"))


def adjust_to_distribution(reference: ReferenceId, distribution: ReferenceDistribution) -> ReferenceId:
    """Return the id without its sketch if the whole distribution was kept, as it is for a small vocabulary."""
    return replace(reference, sketch=None, seed=None) if distribution.ids is None else reference


def decode_divergences(
    divergences: tuple[Divergence, ...], rows: Array, shard: TokenizedShard, backend: Backend
) -> Iterator[Divergence]:
    """Yield the divergences with text in place of token ids, and with their rows numbered as in the shard.

    `rows[i]` is the shard's row that was scored i-th.
    """
    firsts = [window.first for window in shard.windows]

    def decode(ids: list[int]) -> str:
        """Return the tokens' text or, if they have none, their ids, as in "#5 #9"."""
        return (backend.decode([ids]) or [""])[0] or " ".join(f"#{token}" for token in ids)

    def decode_top(top: tuple[tuple[str, float], ...]) -> tuple[tuple[str, float], ...]:
        return tuple((decode([int(token)]), probability) for token, probability in top)

    for divergence in divergences:
        row = int(rows[divergence.row])
        window = shard.windows[np.searchsorted(firsts, row, "right") - 1]
        context = window.tokens[: window.positions[row - window.first] + 1]
        yield replace(
            divergence,
            row=row,
            context=decode(context[-_CONTEXT_TOKENS:].tolist())[-400:],
            outcome=decode([int(divergence.outcome)]),
            reference_top=decode_top(divergence.reference_top),
            model_top=decode_top(divergence.model_top),
            ruled_out=None if divergence.ruled_out is None else decode([int(divergence.ruled_out)]),
        )
