"""Parsing numbers as people write them: with either decimal mark, with grouped thousands, or in per cent."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array
from calibrant._base.errors import quote

_GAP = "[ \u00a0\u202f\u2009'\u2019]"  # a space or an apostrophe between groups of digits
_NOT_FINITE = r"(?i:inf|infinity|nan)"
_ANY_NUMBER = re.compile(rf"[-+\u2212]?(?:{_NOT_FINITE}|[.,]?\d(?:[\d.,]|{_GAP})*(?:[eE][-+]?\d+)?%?)")
_LIST = r"^\[(?:[-+.,\deE\s]|nan|None|inf|True|False)+\]$"  # as Python, JSON or NumPy print one
_OTHER_MARK = {".": ",", ",": "."}


def looks_numeric(text: str) -> bool:
    """Return whether a text could be a number under some convention."""
    return len(text) < 400 and bool(_ANY_NUMBER.fullmatch(text.strip()))


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_list(column: pa.Array) -> bool:
    """Return whether an Arrow column holds a list in each row."""
    return isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def parse_lists(column: pa.Array) -> pa.Array:
    """Return a column as lists if it holds lists of numbers as text, or Spark's dense vectors, or else as it is."""
    if pa.types.is_struct(column.type) and [field.name for field in column.type] == [
        "type",
        "size",
        "indices",
        "values",
    ]:
        return column.field("values") if pc.all(pc.equal(column.field("type"), 1)).as_py() else column
    if not is_text(column) or not (column[0].as_py() or "").startswith("[") or not _matches(column, _LIST).all():
        return column
    items = pc.utf8_trim(pc.replace_substring(column, "None", "nan"), "[] \n")
    return pc.split_pattern_regex(items, r"\s*,\s*|\s+")


def _matches(column: pa.Array, pattern: str) -> Array:
    """Return a mask of the cells in which a regular expression is found."""
    return np.asarray(pc.match_substring_regex(column, pattern).fill_null(False).to_numpy(zero_copy_only=False))


class BadCellError(Exception):
    """A cell that is not a usable number. Its arguments are its index in the column and the reason."""


class NumberParser:
    """A parser for one column, batch by batch, that keeps to the first decimal mark that its values prove."""

    def __init__(self, decimal: str | None, usual: str | None) -> None:
        """Take the mark that `--decimal` gives, and the `usual` one to assume where no value such as 0.5 settles it."""
        self._mark = decimal
        self._usual_mark = usual

    def __call__(self, column: pa.Array) -> Array:
        """Return the column as float64, or raise `BadCellError`."""
        if column.null_count:
            raise BadCellError(pc.index(column.is_null(), True).as_py(), "is missing; fill it in or remove the row")
        if not is_text(column):
            return _cast_to_float(column)
        if (self._mark or self._usual_mark) == ".":
            with suppress(pa.ArrowInvalid):
                return np.asarray(column.cast(pa.float64()).to_numpy())
        text = pc.replace_substring(pc.utf8_trim_whitespace(column), "\u2212", "-")
        self._mark = self._mark or _infer_decimal_mark(text, self._usual_mark)
        return _parse_numbers(text, self._mark or ".")


def _cast_to_float(column: pa.Array) -> Array:
    if pa.types.is_float64(column.type):
        return np.asarray(column.to_numpy())
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)):
        raise BadCellError(0, "is not a number; choose the scores with --column, or the weights with --weight-column")
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _infer_decimal_mark(text: pa.Array, usual_mark: str | None) -> str | None:
    """Return the decimal mark of these numbers, or None if it makes no difference to them.

    If only numbers such as 1,234 have a mark, it is `usual_mark` if they all have that, and otherwise they are refused.
    """
    for mark, other in _OTHER_MARK.items():
        proofs = (
            rf"^[^{mark}]*[{mark}](?:\d{{0,2}}|\d{{4,}}|\d+[eE].*)%?$",  # not followed by exactly three digits
            rf"^[-+]?(?:0?|\d{{4,}})[{mark}]\d",  # after nothing, a lone 0, or four digits
            rf"[{other}]\d{{3}}[{mark}{other}]\d",  # the other mark groups thousands
        )
        is_not_last_mark = _matches(text, rf"[{mark}].*[{mark}{other}]")
        if (_matches(text, "|".join(proofs)) & ~is_not_last_mark).any():
            return mark
    ambiguous = _matches(text, r"\d[.,]\d{3}")
    if not ambiguous.any():
        return None
    if usual_mark and _matches(text, f"[{usual_mark}]")[ambiguous].all():
        return usual_mark
    raise BadCellError(
        int(np.argmax(ambiguous)),
        "could be a decimal or a number with a thousands separator; settle it with --decimal . or --decimal ,",
    )


def _parse_numbers(text: pa.Array, mark: str) -> Array:
    """Return texts with this decimal mark as float64, or raise `BadCellError`. Per cents are divided by 100."""
    separator = f"(?:[{_OTHER_MARK[mark]}]|{_GAP})"
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:{separator}\d{{2,3}})*{separator}\d{{3}})"  # Indian groups have two digits.
    finite = rf"(?:{integer}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?(?:{_GAP}?%)?"
    valid = _matches(text, rf"^[-+]?(?:{_NOT_FINITE}|{finite})$")
    if not valid.all():
        row = int(np.argmin(valid))
        if text[row].as_py().startswith(("[", "{")):
            raise BadCellError(
                row, "is a list or an object, not a number; give a column for each item, or lists in JSON Lines"
            )
        raise BadCellError(row, f"is not a number with the decimal mark {quote(mark)}; mend it, or see --decimal")
    bare = pc.replace_substring(pc.replace_substring_regex(text, rf"{separator}|%|^\+", ""), ",", ".")
    return np.asarray(bare.cast(pa.float64()).to_numpy() / np.where(_matches(text, "%$"), 100, 1))
