"""Rebuilding a saved model from its header and arrays."""

from __future__ import annotations

from typing import Any

from calibrant._arrays import Array
from calibrant._errors import CalibrantError, quote
from calibrant._models.table import Table


def restore(header: dict[str, Any], arrays: dict[str, Array]) -> Any:
    """The model that the header's `kind` names."""
    kinds: dict[str, Any] = {"table": Table}
    if header["kind"] not in kinds:
        raise CalibrantError(
            f"it holds a model of kind {quote(header['kind'])}, unknown to this release; upgrade Calibrant"
        )
    return kinds[header["kind"]]._restore(header, arrays)
