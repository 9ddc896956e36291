"""How a source was read or run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

Task: TypeAlias = Literal["language model", "classifier", "recommender", "strings", "scores"]


@dataclass(frozen=True)
class Provenance:
    """How a source was read or run. Check it before you rely on the figures."""

    format: str
    """The kind of file, or of model."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """What was read as the `scores`, `outcomes`, `messages`, `documents`, `ids` and so on, where there are any."""
    unit: str | None = None
    """What the scores were taken to be, or for a model what one observation is."""
    weights: str | None = None
    """The column that weights the rows, or None if each counts once."""
    left_out: Mapping[str, int] = field(default_factory=dict)
    """The number of each kind of thing that is not in the figures."""
    data: Provenance | None = None
    """For a model, how the held-out data was read."""
    name: str | None = None
    """What the data was called, as in `--data NAME=FILE`."""


@dataclass(frozen=True)
class ModelSize:
    """How large a model is."""

    bytes: int
    """Of its files or, for a model of transformers, of its weights in the type that they were run in."""
    bits_per_weight: float | None = None
    """For a language model, the mean over all its weights."""


def merge_provenance(first: Provenance | None, more: Provenance | None) -> Provenance | None:
    """Return the provenance of two batches of one source.

    What they left out adds up. Where their files differ, both are named, as in "CSV or Parquet".
    """
    if first is None or more is None:
        return first or more
    if first == more and not more.left_out:
        return first

    def join_with_or(a: str | None, b: str | None) -> str:
        return " or ".join(dict.fromkeys(name for text in (a, b) if text for name in text.split(" or ")))

    return replace(
        first,
        format=join_with_or(first.format, more.format),
        columns={
            role: join_with_or(first.columns.get(role), more.columns.get(role))
            for role in {**first.columns, **more.columns}
        },
        unit=join_with_or(first.unit, more.unit) or None,
        name=join_with_or(first.name, more.name) or None,
        weights=join_with_or(first.weights, more.weights) or None,
        left_out=dict(Counter(first.left_out) + Counter(more.left_out)),
    )


def restore_provenance(saved: dict[str, Any] | None) -> Provenance | None:
    """Return the provenance that `dataclasses.asdict` saved."""
    return None if saved is None else Provenance(**{**saved, "data": restore_provenance(saved["data"])})
