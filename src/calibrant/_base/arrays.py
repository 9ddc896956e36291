"""Turning users' columns into NumPy arrays, and labels into stable keys."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from calibrant._base.errors import CalibrantError, first_line, quote

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = NDArray[Any]
Column: TypeAlias = ArrayLike | Iterable[object]  # a list, or a NumPy, torch, pandas, Polars or Arrow column
Logits: TypeAlias = "Array | Tensor"
Seed: TypeAlias = int | np.random.Generator | None


def independent_rng(rng: Seed) -> np.random.Generator:
    """Return a generator that follows from this seed, but does not repeat the numbers that the seed itself gives.

    Users draw their data with the same small seeds. A split made from those very numbers would depend on the data.
    """
    return np.random.default_rng(np.random.default_rng(rng).integers(1 << 62, size=4))


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Return whether a value is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def array_namespace(values: object) -> ModuleType:
    """Return the library whose functions take these values: torch or NumPy."""
    return sys.modules["torch"] if is_tensor(values) else np


def as_array(values: Column) -> Array:
    """Return a column as a NumPy array. A tensor of floats becomes float64, and masked entries are refused."""
    if is_tensor(values):
        values = values.detach().cpu()
        return np.asarray((values.double() if values.is_floating_point() else values).numpy())
    if np.ma.is_masked(values):
        raise CalibrantError("a masked array has hidden entries; pass array.compressed() or fill them")
    return np.asarray(list(values) if isinstance(values, Iterator) else values)


def as_floats(values: Column, name: str) -> Array:
    """Return a column as one-dimensional float64. `name` is what messages call it."""
    try:
        array = as_array(values)
        if array.dtype.kind == "c":
            raise TypeError("complex values")
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise CalibrantError(f"{name} must hold numbers ({first_line(error)})") from error
    if array.ndim != 1:
        raise CalibrantError(
            f"{name} has shape {array.shape}; give one value per observation "
            "(for whole distributions use from_logits or from_probabilities)"
        )
    return array


def refuse_where(bad: Array, values: Array, name: str, advice: str) -> None:
    """Refuse the first of the values at which the mask `bad` is true, if there is one."""
    if bad.any():
        index = int(np.argmax(bad))
        raise CalibrantError(f"{name}[{index}] is {quote(values[index])}; {advice}")


def check_length(values: Array, name: str, length: int) -> Array:
    """Return the column, or refuse it if it does not have one entry for each observation."""
    if len(values) != length:
        raise CalibrantError(f"{name} has {len(values)} entries for {length} observations; give one for each")
    return values


def as_weights(values: Column, name: str, length: int, *, whole: bool = False) -> Array:
    """Return a column of weights, which must be finite, not negative, not all zero and, with `whole`, integers."""
    weights = check_length(as_floats(values, name), name, length)
    refuse_where(~np.isfinite(weights) | (weights < 0), weights, name, "it must be finite and not negative")
    if whole:
        refuse_where(weights % 1 != 0, weights, name, "it must be a whole number (shares of a known target are probs)")
    with np.errstate(over="ignore"):
        total = weights.sum()
    if not 0 < total < (2.0**62 if whole else np.inf):
        raise CalibrantError(
            f"{name} add up to {total:g}; the total must be positive and of a size that can be counted"
        )
    return weights


def as_labels(values: Column, name: str) -> Array:
    """Return labels as int64 or, if they are not all integers, as an array of Python objects.

    A matrix's rows, and labels that are lists, become tuples. A missing label is refused.
    """
    if isinstance(values, str | bytes):
        raise CalibrantError(f"{name} is a single string; give a list of them")
    if isinstance(values, Mapping):
        raise CalibrantError(f"{name} is a mapping; give its keys as a list, and its values as counts or weights")
    if hasattr(values, "__array__"):
        array = as_array(values)
        if array.ndim == 2:
            return np.fromiter(map(tuple, array.tolist()), object, len(array))
        if array.ndim != 1:
            raise CalibrantError(f"{name} has shape {array.shape}; give one label per observation")
        if array.dtype.kind in "iub":
            return array.astype(np.int64, copy=False)
        array = array.astype(object, copy=False)
    else:
        try:
            array = np.fromiter(cast(Iterable[object], values), object)
        except TypeError as error:
            raise CalibrantError(f"{name} must be a list or an array, not {type(values).__name__}") from error
    kinds = set(map(type, array))
    if kinds <= {str}:
        return array
    if all(issubclass(kind, int | np.integer) for kind in kinds) and max(map(abs, array)) < 2**63:
        return array.astype(np.int64)
    array = np.fromiter((tuple(label) if isinstance(label, list | np.ndarray) else label for label in array), object)
    missing = np.fromiter(map(is_missing, array), bool)
    refuse_where(missing, array, name, "a label is missing (pandas reads 'null' and 'NA' so: keep_default_na=False)")
    return array


def is_missing(value: object) -> bool:
    """Return whether a value is None, NaN or pandas' NA."""
    if isinstance(value, np.generic):
        value = value.item()
    return value is None or (value != value) is not False  # for NA, the comparison gives NA


def factorise(labels: Array) -> tuple[Array, Array]:
    """Return the distinct labels, and for each entry its index among them."""
    if labels.dtype.kind in "iu" and labels.size and labels.min() >= 0:
        bound = int(labels.max()) + 1
        if bound <= 8 * labels.size:  # A table of every possible label is then faster than a sort.
            occurs = np.zeros(bound, bool)
            occurs[labels] = True
            return np.flatnonzero(occurs).astype(labels.dtype), (np.cumsum(occurs) - 1)[labels]
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    index = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    return np.fromiter(index, object, len(index)), np.fromiter(map(index.__getitem__, labels), np.int64, len(labels))


def splitmix64(numbers: Array) -> Array:
    """Hash integers with SplitMix64's finaliser, a bijection on 64 bits that scatters nearby values."""
    keys = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(keys ^ (keys >> np.uint64(31)))


def _label_to_integer(label: object) -> int:
    """Return the integer that a label spells, if it is short and written plainly, or else a 64-bit hash of its text."""
    text = str(label)
    # 7 and "7" are one label, as they are once a file has been saved as CSV.
    if len(text) < 19 and text.isascii() and text.removeprefix("-").isdigit() and str(int(text)) == text:
        return int(text)
    return int.from_bytes(hashlib.blake2b(encode_utf8(text), digest_size=8).digest(), "little", signed=True)


def hash_labels(labels: Array) -> Array:
    """Return a 64-bit hash of each label, which is the same in every process."""
    if labels.dtype != object:
        return splitmix64(labels)
    distinct, codes = factorise(labels)
    return np.asarray(splitmix64(np.fromiter(map(_label_to_integer, distinct), np.int64, len(distinct)))[codes])


def find_runs(labels: Array) -> tuple[Array, Array]:
    """Return where each run of equal labels starts, and how long it is."""
    starts = np.flatnonzero(np.concatenate(([True], labels[1:] != labels[:-1])))
    return starts, np.diff(starts, append=len(labels))


def encode_utf8(text: str) -> bytes:
    """Encode text as UTF-8, allowing the lone surrogates that JSON can carry."""
    return text.encode("utf-8", "surrogatepass")


def short_checksum(text: str) -> float:
    """Return a 24-bit checksum, which is small enough that sums of them stay exact in float64."""
    return float(int.from_bytes(hashlib.blake2b(encode_utf8(text), digest_size=3).digest(), "little"))


def log(values: ArrayLike) -> Array:
    """Return the natural log, with log 0 = -inf and no warning."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(values))
