"""The flags that settle what a file leaves open. This module imports nothing heavy, as `--help` needs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

Format: TypeAlias = Literal["table", "lines", "openai", "vllm", "llamacpp", "lm-eval", "kenlm"]
Values: TypeAlias = Literal["logprob", "nll", "prob", "count", "logits"]
LogBase: TypeAlias = Literal["e", "2", "10"]
Decimal: TypeAlias = Literal[".", ","]
TotalRow: TypeAlias = Literal["drop", "keep"]


@dataclass(frozen=True)
class Reading:
    """How to read files. None means to go by the file, and to stop where it is ambiguous."""

    format: Format | None = None
    column: str | None = None
    values: Values | None = None
    log_base: LogBase | None = None
    text_column: str | None = None
    document_column: str | None = None
    decimal: Decimal | None = None
    total_row: TotalRow | None = None
    encoding: str | None = None
    targets: str | None = None
    map: str | None = None
    renormalise: bool = False
