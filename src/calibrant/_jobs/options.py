"""Settings for models and for where work runs. This module imports nothing heavy, as `--help` needs it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Running:
    """How to run a model. The first seven are `LanguageModel`'s arguments."""

    device: str | None = None
    dtype: str = "float32"
    batch_size: int | None = None
    window: int | None = None
    stride: int | None = None
    start_token: str = "auto"
    trust_remote_code: bool = False
    temperature: float = 1.0
    first_tokens: int | None = None
    samples: int | None = None


@dataclass(frozen=True)
class Workers:
    """Where shards run. With neither, they run in this process."""

    workers: int | None = None
    scheduler: str | None = None
