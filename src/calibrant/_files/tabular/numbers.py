"""Numbers as people write them: either decimal mark, grouped thousands, per cent."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array
from calibrant._base.errors import quote

_GAPS = "[ \u00a0\u202f\u2009'\u2019]"
_SPECIAL = r"(?i:inf|infinity|nan)"
_LOOSE = re.compile(rf"[-+\u2212]?(?:{_SPECIAL}|[.,]?\d(?:[\d.,]|{_GAPS})*(?:[eE][-+]?\d+)?%?)")


def looks_numeric(text: str) -> bool:
    """Whether this could be a number under some convention."""
    return len(text) < 400 and bool(_LOOSE.fullmatch(text.strip()))


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_list(column: pa.Array) -> bool:
    """Whether an Arrow column holds a list in each row."""
    return isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def _where(column: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(column, pattern).to_numpy(zero_copy_only=False))


class BadValue(Exception):
    """A cell that cannot be used: its index in the column, and why."""


class Numbers:
    """Reads one column, batch by batch, keeping to the decimal mark that its values show."""

    def __init__(self, decimal: str | None, usual: str | None) -> None:
        """`usual` is the mark to assume for values such as 1.234 when no other value settles it."""
        self._mark, self._usual = decimal, usual

    def __call__(self, column: pa.Array) -> Array:
        if column.null_count:
            raise BadValue(pc.index(column.is_null(), True).as_py(), "is missing; fill it in or remove the row")
        if pa.types.is_float64(column.type):
            return np.asarray(column.to_numpy())
        if not is_text(column):
            if not (
                pa.types.is_integer(column.type)
                or pa.types.is_floating(column.type)
                or pa.types.is_decimal(column.type)
            ):
                raise BadValue(0, "is not a number; choose another column with --column")
            return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
        if (self._mark or self._usual) == ".":
            try:
                return np.asarray(column.cast(pa.float64()).to_numpy())
            except pa.ArrowInvalid:
                pass
        text = pc.replace_substring(pc.utf8_trim_whitespace(column), "\u2212", "-")
        self._mark = self._mark or self._shown(text)
        mark = self._mark or "."
        group = f"(?:[{',' if mark == '.' else '.'}]|{_GAPS})"
        digits = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}})"
        valid = _where(
            text, rf"^[-+]?(?:{_SPECIAL}|(?:{digits}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?(?:{_GAPS}?%)?)$"
        )
        if not valid.all():
            if text[int(np.argmin(valid))].as_py().startswith(("[", "{")):
                why = "is a list or an object, not a number; give a column for each item, or lists in JSON Lines"
                raise BadValue(int(np.argmin(valid)), why)
            raise BadValue(
                int(np.argmin(valid)), f"is not a number with the decimal mark {quote(mark)}; mend it, or see --decimal"
            )
        bare = pc.replace_substring(pc.replace_substring_regex(text, rf"{group}|%|^\+", ""), ",", ".")
        return np.asarray(bare.cast(pa.float64()).to_numpy() / np.where(_where(text, "%$"), 100, 1))

    def _shown(self, text: pa.Array) -> str | None:
        for mark, other in (".,", ",."):
            # Not followed by exactly three digits, after a lone 0 or four digits, or beside the other mark's groups.
            sure = rf"^[^{mark}]*[{mark}](?:\d{{0,2}}|\d{{4,}}|\d+[eE].*)%?$|^[-+]?(?:0?|\d{{4,}})[{mark}]\d"
            sure += rf"|[{other}]\d{{3}}[{mark}{other}]\d"
            if (_where(text, sure) & ~_where(text, rf"[{mark}].*[{mark}{other}]")).any():
                return mark
        unsure = _where(text, r"\d[.,]\d{3}")
        if not unsure.any():
            return None
        if self._usual and _where(text, f"[{self._usual}]")[unsure].all():
            return self._usual
        raise BadValue(
            int(np.argmax(unsure)),
            "could be a decimal or a number with a thousands separator; settle it with --decimal . or --decimal ,",
        )
