"""A language model as a reference, and against one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from calibrant._base.arrays import Array, Logits, keys_of, mix
from calibrant._base.errors import CalibrantError
from calibrant._core.batch import Batch
from calibrant._core.reference import ReferenceDistribution, ReferenceId, SketchSpec
from calibrant._core.results import Divergence
from calibrant._logits.divergence import against
from calibrant._logits.sketches import kept_of
from calibrant._text.backend import Backend
from calibrant._text.outlines import InputFingerprint, identity_of
from calibrant._text.windows import TokenizedShard

_CONTEXT_TOKENS = 24
_ENTRIES = 1 << 25  # of a distribution that are held at a time


class ReferenceRows(NamedTuple):
    """A reference's rows for one script."""

    referent: ReferenceId
    kept: ReferenceDistribution


Role: TypeAlias = SketchSpec | ReferenceRows


class Reference(Protocol):
    """Where a reference's rows come from."""

    @property
    def referent(self) -> ReferenceId: ...

    @property
    def windows(self) -> int | None:
        """Their number, if it may cover only the first of a stream's."""

    def take(self, script: TokenizedShard) -> ReferenceDistribution:
        """The rows that have the script's `numbers`."""


class Stored(Reference, Protocol):
    """One that was scored earlier."""

    def outline(self, start: int | None) -> InputFingerprint:
        """`start` is the model's start token, for a reference that does not record its own."""


def referent_of(name: str, settings: Mapping[str, Any]) -> ReferenceId:
    """Of scores that were kept with these settings."""
    sketch = None if settings["sketch"] == "all" else settings["sketch"]
    return ReferenceId(name, identity_of(settings), sketch, settings.get("seed"))


def rows_at_a_time(sketch: int | None, vocabulary: int) -> int:
    return max(_ENTRIES // (vocabulary if sketch is None else min(2 * sketch, vocabulary)), 1)


def in_role(role: Role | None, script: TokenizedShard) -> Callable[[Batch, Logits, Array], Batch]:
    """What completes the scores of a chunk of logits, given the script's rows that they are for."""
    if role is None:
        return lambda batch, _logits, _rows: batch
    contexts = script.contexts()
    if isinstance(role, ReferenceRows):
        if not np.array_equal(role.kept.context, contexts):
            raise CalibrantError("the reference does not fit the data; keep both unchanged during a run")
        # A sketch as large as the vocabulary is all of it.
        referent = replace(role.referent, sketch=None, seed=None) if role.kept.ids is None else role.referent
        return lambda batch, logits, rows: against(batch, logits, np.arange(len(rows)), role.kept.rows(rows), referent)
    keys = mix(contexts ^ mix(keys_of(script.documents) + np.uint64(role.seed % 2**64)))

    def keeping(batch: Batch, logits: Logits, rows: Array) -> Batch:
        kept = kept_of(logits, batch.columns, contexts[rows], role.sketch, keys[rows])
        return replace(batch, columns=replace(batch.columns, kept=kept))

    return keeping


def spelled(
    found: tuple[Divergence, ...], rows: Array, script: TokenizedShard, backend: Backend
) -> Iterator[Divergence]:
    """With text in place of ids. `rows` are the script's, in the order in which they were scored."""
    firsts = [item.first for item in script.windows]

    def text(ids: list[int]) -> str:
        return (backend.decode([ids]) or [""])[0] or " ".join(f"#{token}" for token in ids)

    def likeliest(top: tuple[tuple[str, float], ...]) -> tuple[tuple[str, float], ...]:
        return tuple((text([int(token)]), probability) for token, probability in top)

    for item in found:
        row = int(rows[item.row])
        window = script.windows[np.searchsorted(firsts, row, "right") - 1]
        seen = window.tokens[: window.wanted[row - window.first] + 1]
        yield Divergence(
            item.document,
            row,
            item.kl,
            text(seen[-_CONTEXT_TOKENS:].tolist())[-400:],
            text([int(item.outcome)]),
            likeliest(item.reference_top),
            likeliest(item.model_top),
            item.ruled_out and text([int(item.ruled_out)]),
        )
