"""The frozen records that an evaluation is made of. Their fields are the keys of the JSON result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

BITS_PER_BYTE = "bits-per-byte"


class Frozen(Mapping[str, Any]):
    """A mapping that cannot be changed and, unlike `MappingProxyType`, can be pickled."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True)
class Estimate:
    """A mean and its interval. NaN, which is null in JSON, stands for undefined."""

    mean: float
    low: float = math.nan
    high: float = math.nan


@dataclass(frozen=True)
class Excerpt:
    """A stretch of a document around a token that fell in some bucket."""

    document: str
    tokens: tuple[str, ...]
    surprisals: tuple[float, ...]
    in_bucket: tuple[bool, ...]


@dataclass(frozen=True)
class Bucket:
    """The outcomes with `low <= q < high`; the top bucket also holds q = 1, and the one with `high` 0 holds q = 0."""

    low: float
    high: float
    log10_low: float
    log10_high: float
    count: float  # observations, or NaN for a target known exactly
    observed: float
    expected: float
    ratio: Estimate  # observed / expected
    status: str  # "outside" or "inside" the tolerance, "unclear", or "unsampled"
    outcomes: tuple[dict[str, Any], ...] = ()
    documents: tuple[dict[str, Any], ...] = ()
    excerpts: tuple[Excerpt, ...] = ()


@dataclass(frozen=True)
class Audit:
    """Observed against expected mass, bucket by bucket."""

    verdict: str
    total_variation: float
    mass_inside: float
    expected_surprisal: Estimate
    method: str
    buckets: tuple[Bucket, ...]


@dataclass(frozen=True)
class LossResult:
    """One model under one loss."""

    raw: Estimate
    calibrated: Estimate | None
    certified: Estimate | None = None  # the finite-sample interval that a certificate earns


@dataclass(frozen=True)
class ModelResult:
    """Everything about one model alone."""

    observations: int
    documents: int
    zero_probability: int
    censored: int
    failed: int
    perplexity: Estimate
    bits_per_byte: Estimate | None
    losses: Mapping[str, LossResult]
    calibration: Audit | None
    outside_guarantee: float  # the observed mass of a last bucket that was rescaled, not flattened
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Comparison:
    """Two models under one loss. Differences are a - b, so a negative one favours a."""

    a: str
    b: str
    loss: str
    basis: str
    difference: Estimate | None
    raw_difference: Estimate | None
    winner: str | None = None
    better_after_recalibration: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Result:
    """What `evaluate` found."""

    confidence: float
    warnings: tuple[str, ...]
    models: Mapping[str, ModelResult]
    comparisons: tuple[Comparison, ...]
    settings: Mapping[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON values: infinities are "inf" and "-inf", and undefined values are None."""
        return {"format": 1, **jsonable(self)}


def jsonable(value: Any) -> Any:
    """Records, mappings and numbers as values that strict JSON can hold."""
    if is_dataclass(value):
        return {field.name: jsonable(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else str(float(value)) if math.isinf(value) else float(value)
    return value
