"""The fields that rows are sliced by: a short text for each row, which is empty where the value is missing."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np

from calibrant._base.arrays import Array, Column, as_array, check_length, factorise, is_missing
from calibrant._base.errors import CalibrantError, first_line, quote

FILE, POSITION, CLASS = "file", "position", "class"
MISSING = ""
MAX_VALUES = 1000  # distinct values of one field
# A field is kept without being asked for only if every value is a short label, and its name is not that of a secret or
# of a person's details.
_LABEL = re.compile(r"(?!.*(\d{7}|[A-Za-z0-9]{24}|\d+\.\d+\.\d+\.\d+))[^@:=\n]{0,40}")
_PRIVATE_WORDS = frozenset(
    [
        "account",
        "address",
        "annotator",
        "auth",
        "author",
        "cookie",
        "credential",
        "customer",
        "email",
        "ip",
        "key",
        "login",
        "mail",
        "name",
        "owner",
        "password",
        "patient",
        "phone",
        "salary",
        "secret",
        "session",
        "ssn",
        "token",
        "user",
        "username",
        "uuid",
        "worker",
        "apikey",
    ]
)
BY_CLASS_ADVICE = "to ask how each outcome fares, use --by class"

_POSITION_RANGES = np.array(["0", "1", *(f"{2**k}-{2 ** (k + 1) - 1}" for k in range(1, 63))], object)


class SliceRequest(NamedTuple):
    """What the result is to be broken down by, which scoring has to count separately."""

    fields: tuple[str, ...] = ()  # each value of these fields gets a spectrum of its own
    classes: bool = False  # whether each class's probabilities are summed
    keep_categories: bool = False  # whether other fields that are plain categories are kept too, without spectra

    @classmethod
    def of(cls, by: str | Iterable[str] | None) -> "SliceRequest":
        """Return the request that the option `by` stands for."""
        if by is None:
            return cls()
        names = list(by) if isinstance(by, Iterable) and not isinstance(by, str) else [by]
        for name in names:
            if not isinstance(name, str) or not name:
                raise CalibrantError(f"by has {quote(name)}; give the name of a field, or file, position or class")
        return cls(fields=tuple(name for name in dict.fromkeys(names) if name != CLASS), classes=CLASS in names)

    def names(self) -> tuple[str, ...]:
        """Return the request as values of the option `by`."""
        return (*self.fields, CLASS) if self.classes else self.fields


NO_SLICES = SliceRequest()


class SliceFields(NamedTuple):
    """The fields of some rows, with the request that says which of them get spectra."""

    fields: Mapping[str, Array]
    slice_request: SliceRequest


NO_SLICE_FIELDS = SliceFields({}, NO_SLICES)


class CodedField(NamedTuple):
    """A column of labels as its distinct values, and each row's index among them."""

    values: Array
    codes: Array

    def column(self) -> Array:
        """Return each row's value."""
        return np.asarray(self.values[self.codes])


def field_text(value: object) -> str:
    """Return a value as the text that a table would hold, so that 7, 7.0 and "7" are one slice."""
    if isinstance(value, np.datetime64):
        return MISSING if np.isnat(value) else str(np.datetime_as_string(value, "auto"))
    if isinstance(value, np.floating):
        value = float(str(value))  # so that float32's 0.1 stays 0.1
    elif isinstance(value, np.generic):
        value = value.item()
    if is_missing(value):
        return MISSING
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace").strip()
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def factorise_field(values: Array, name: str) -> CodedField:
    """Return a field's distinct values as text, and each row's index among them. Values of equal text are one."""
    try:
        distinct, codes = factorise(values.astype(object) if values.dtype.kind in "US" else values)
    except TypeError as error:
        raise CalibrantError(f"{name} must hold one label for each row ({first_line(error)})") from error
    texts, text_codes = factorise(np.fromiter(map(field_text, distinct), object, len(distinct)))
    return CodedField(texts, text_codes[codes])


def slices_as_arrays(slices: Mapping[str, Column] | None) -> dict[str, Array]:
    """Validate the argument `slices`, and return its values as arrays of any shape."""
    if slices is None:
        return {}
    if not isinstance(slices, Mapping) or not all(isinstance(name, str) and name for name in slices):
        raise CalibrantError('slices must map the name of each field to its values, as in {"domain": labels}')
    if CLASS in slices:
        raise CalibrantError(f"no field can be called {quote(CLASS)}, and slices go by the input; {BY_CLASS_ADVICE}")
    return {name: _as_label_array(column) for name, column in slices.items()}


def _as_label_array(column: Column) -> Array:
    """Return a column as an array of any shape. Masked entries become None, and a list's values keep their types."""
    if np.ma.is_masked(column):
        return np.array(cast(Array, column).tolist(), object)
    if hasattr(column, "__array__"):
        return as_array(column)
    return np.array(list(column) if isinstance(column, Iterable) and not isinstance(column, str) else column, object)


def validate_slices(slices: Mapping[str, Column] | None, length: int) -> dict[str, Array]:
    """Validate the argument `slices`, which must have one value for each of so many rows, and return it as text."""
    fields = {}
    for name, values in slices_as_arrays(slices).items():
        if values.ndim != 1:
            raise CalibrantError(f"slices[{quote(name)}] has shape {values.shape}; give one value for each row")
        fields[name] = factorise_field(check_length(values, f"slices[{quote(name)}]", length), name).column()
    return fields


def _named_values(record: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield (name, value) pairs of a nested record, with names such as `meta.source`, down to four levels.

    Lists are left out.
    """
    for key, value in record.items():
        if isinstance(value, Mapping) and prefix.count(".") < 3:
            yield from _named_values(value, f"{prefix}{key}.")
        elif not isinstance(value, Mapping | list | tuple | np.ndarray):
            yield f"{prefix}{key}", value


def fields_from_records(records: Iterable[Mapping[str, object]]) -> dict[str, Array]:
    """Return up to 1,000 columns of the records' values other than lists, with None where a record lacks one."""
    rows = [dict(_named_values(record)) for record in records]
    keys = list(dict.fromkeys(key for row in rows for key in row))[:1000]
    return {key: np.fromiter((row.get(key) for row in rows), object, len(rows)) for key in keys}


def is_plain_category(name: str, values: Collection[str], rows: int) -> bool:
    """Return whether a field is safe to save without being asked for, given its distinct values over so many rows.

    A category's values repeat, where those that identify a row or a person mostly do not.
    """
    if len(values) > min(max(rows // 2, 1), MAX_VALUES):
        return False
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    is_private = any(
        word.lower().removesuffix("s") in _PRIVATE_WORDS or word.lower() in _PRIVATE_WORDS for word in words
    )
    return not is_private and all(map(_LABEL.fullmatch, values))


def position_ranges(lengths: Array) -> Array:
    """Return the field `position` for these lengths of context: "0", "1", "2-3", "4-7" and so on."""
    return np.asarray(_POSITION_RANGES[np.frexp(lengths)[1]])  # frexp's exponent is the number of binary digits


def missing_field(rows: int) -> Array:
    """Return a field that is missing in each of so many rows."""
    return np.full(rows, MISSING, object)


def fill_missing_fields(fields: Mapping[str, Array], names: Iterable[str], rows: int) -> dict[str, Array]:
    """Return exactly the fields of these names. One that is lacking is missing in every row."""
    return {name: fields[name] if name in fields else missing_field(rows) for name in names}


def check_slice_count(name: str, count: int) -> None:
    """Refuse a field that has too many distinct values to slice by."""
    if count > MAX_VALUES:
        raise CalibrantError(
            f"the field {quote(name)} has more than the limit of {MAX_VALUES:,} values; group them into fewer or, "
            f"{BY_CLASS_ADVICE}"
        )


def unknown_field_error(name: str, where: str, present: Iterable[str]) -> CalibrantError:
    """Return the error for a field that the source called `where` lacks, which lists those that are `present`."""
    listed = ", ".join(quote(field, 30) for field in list(dict.fromkeys(present))[:30])
    return CalibrantError(
        f"{where} has no field {quote(name)} to slice by; "
        + (f"its fields are {listed}" if listed else "it has none, so add a column, or in Python pass slices=")
    )


def sliced_by_outcome_error(name: str) -> CalibrantError:
    """Return the error for slicing by the outcome itself."""
    return CalibrantError(
        f"{quote(name)} is the outcome, and on rows that are chosen by their outcome even the true model fails; "
        f"{BY_CLASS_ADVICE}"
    )


def describe_lookalikes(values: Iterable[str]) -> str | None:
    """Return a warning about the first two values that may be one value typed in two ways, if there are any."""
    first_spelling: dict[str, str] = {}
    for value in values:
        normalised = unicodedata.normalize("NFKC", value).casefold().strip(" .")
        other = first_spelling.setdefault(normalised, value)
        if other != value:
            return f"{quote(other)} and {quote(value)} are kept apart, though they differ only in how they are typed."
    return None
