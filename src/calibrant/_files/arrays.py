"""NumPy files: columns of scores, or logits with their targets, mapped into memory and read in chunks."""

from __future__ import annotations

import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from calibrant import _storage
from calibrant._arrays import Array, log
from calibrant._errors import CalibrantError
from calibrant._files import names, plain
from calibrant._files.frames import numbered
from calibrant._files.layout import UNLABELLED
from calibrant._files.streams import File, opened
from calibrant._logits import from_logits, from_probabilities
from calibrant._models.logit_map import LogitMap
from calibrant._scores import CHUNK_ROWS, Origin, Scores

_LOGITS = ("logits", "logprobs", "logprob")
_PROBABILITIES = (*names.PROB, "proba", "yprob", "yproba")
_WHOLE = (*_LOGITS, *_PROBABILITIES, "unlabelled")
_MASKS = ("lossmask", "attentionmask")
_TARGETS = ("targets", "target", "labels", "label", "y", "ytrue")
_CHUNK_LOGITS = 1 << 26


def _mapped(path: Path, stream: IO[bytes], size: int) -> Array:
    shape, fortran, dtype = _storage.array_header(stream, size)
    if not math.prod(shape):
        raise CalibrantError("it holds an empty array")
    return np.asarray(np.memmap(path, dtype, "r", stream.tell(), shape, "F" if fortran else "C"))


def read_arrays(file: File) -> dict[str, Array]:
    """The arrays of an `.npy` or `.npz` file, mapped into memory unless they are compressed."""
    with _storage.opening(file.name), file.path.open("rb") as stream:
        if file.kind == "npy":
            return {UNLABELLED: _mapped(file.path, stream, file.path.stat().st_size)}
        arrays = {}
        with zipfile.ZipFile(file.path) as archive:
            if _storage.HEADER in archive.namelist():
                raise CalibrantError("it is a saved model, not scores; give the held-out data with --data")
            for info in archive.infolist():
                if not info.filename.endswith(".npy"):
                    raise CalibrantError("it is a zip archive or a workbook; unpack it, or save the sheet as CSV")
                if info.compress_type == zipfile.ZIP_STORED:
                    # A member's bytes follow a 30-byte header that ends with the lengths of two more fields.
                    stream.seek(info.header_offset + 26)
                    stream.seek(sum(struct.unpack("<HH", stream.read(4))), 1)
                    arrays[info.filename[:-4]] = _mapped(file.path, stream, info.file_size)
                else:
                    arrays[info.filename[:-4]] = _storage.read_member(archive, info.filename)
        return arrays


class Whole(NamedTuple):
    """A model's whole output, with its targets."""

    output: Array
    targets: Array
    probabilities: bool  # rather than logits
    notes: tuple[str, ...]


def whole_output(file: File, arrays: dict[str, Array]) -> Whole | None:
    """The model's whole output, if the file has it."""
    name = (
        names.first([key for key in arrays if arrays[key].ndim > 1], _WHOLE)
        if not file.how.column
        else names.first(arrays, (), file.how.column)
    )
    key = names.first(arrays, _TARGETS)
    if name is None or arrays[name].ndim < 2:
        return None
    if file.how.targets:
        with opened(file.how.targets, file.how) as other:
            if other.kind != "npy":
                raise CalibrantError("--targets takes an .npy file of integers")
            targets = np.array(read_arrays(other)[UNLABELLED])
    elif key:
        targets = arrays[key]
    else:
        raise CalibrantError(
            f"it holds an array of shape {arrays[name].shape} but no targets; add them, or pass --targets FILE.npy"
        )
    output = arrays[name]
    if output.dtype.kind not in "fiu" or not output.size or targets.shape != output.shape[:-1]:
        raise CalibrantError(
            f"its output is {output.dtype} of shape {output.shape}, and its targets have shape {targets.shape}; "
            "give numbers, with one target for each row"
        )
    if mask := names.first(arrays, _MASKS):
        if arrays[mask].shape != targets.shape or not np.isin(arrays[mask], (0, 1)).all():
            raise CalibrantError(f"its {mask} must hold a 1 or a 0 for each target; mend it, or leave it out")
        targets = np.where(arrays[mask], targets.astype(np.int64) if targets.dtype.kind in "ub" else targets, -100)
    first, named = output[(0,) * (output.ndim - 1)].astype(np.float64), names.plain(name) in (*_LOGITS, *_PROBABILITIES)
    if not named and not file.how.values and first.min() >= 0 and abs(first.sum() - 1) < 1e-2:
        raise CalibrantError("its rows could be probabilities or logits; pass --values prob or --values logits")
    used = (name, key, mask, names.first(arrays, names.DOCUMENT, file.how.document_column))
    unused = [other for other in arrays if other not in used]
    notes = (f"Arrays not used: {names.listing(unused)}. Padding needs a target of -100, or an attention_mask.",)
    probabilities = file.how.values == "prob" if file.how.values else names.plain(name) in _PROBABILITIES
    return Whole(output, targets, probabilities, notes * bool(unused))


def read_scores(file: File, prefix: str, losses: Sequence[str]) -> Iterator[Scores]:
    """Batches of scores. Each sequence of three-dimensional logits is a document, unless the file has its own."""
    arrays = read_arrays(file)
    whole = whole_output(file, arrays)
    if whole is None:
        refuse_map(file)
        shapes = {array.shape for array in arrays.values()}
        if (
            len(shapes) != 1
            or len(shape := shapes.pop()) != 1
            or any(a.dtype.kind not in "fiuUb" for a in arrays.values())
        ):
            raise CalibrantError(
                f"its arrays {names.listing(arrays)} are neither logits with targets nor columns of one length"
            )
        batches = (
            {
                name: pa.array(
                    array[at : at + CHUNK_ROWS].astype(
                        np.float64 if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
                    )
                )
                for name, array in arrays.items()
            }
            for at in range(0, shape[0], CHUNK_ROWS)
        )
        yield from plain.read_scores(file, numbered(batches), ".", prefix)
        return
    output, targets, probabilities, notes = whole
    key = names.first(arrays, names.DOCUMENT, file.how.document_column)
    documents = (
        arrays[key] if key else np.char.add(prefix, np.arange(len(output)).astype(str)) if output.ndim > 2 else None
    )
    if documents is not None and documents.shape[:1] != output.shape[:1]:
        raise CalibrantError(f"its documents have shape {documents.shape}; give one for each of the {len(output)} rows")
    mapping = _logit_map(file.how.map) if file.how.map else None
    read = from_probabilities if probabilities and not mapping else from_logits
    for part in chunks(output, small=bool(probabilities or mapping)):
        values = mapping(log(output[part]) if probabilities else output[part]) if mapping else output[part]
        try:
            scores = read(
                values, targets[part], documents=None if documents is None else documents[part], losses=losses
            )
        except CalibrantError as error:
            raise CalibrantError(f"counting from row {part.start}, {error}" if part.start else str(error)) from None
        scores._origin += Origin(notes)
        yield scores


def refuse_map(file: File) -> None:
    """For a file without logits."""
    if file.how.map:
        raise CalibrantError("it holds no logits, so --map cannot apply to it")


def chunks(output: Array, *, small: bool) -> list[slice]:
    """Slices of the first axis. They are `small` where they will be copied."""
    step = max(1, _CHUNK_LOGITS // output[0].size // (32 if small else 1))
    return [slice(at, at + step) for at in range(0, len(output), step)]


def _logit_map(path: str) -> LogitMap:
    with _storage.opening(path):
        header, arrays = _storage.unpack(path)
        if header["kind"] != "logit-map":
            raise CalibrantError("it is not a map of logits; make one with `calibrant calibrate LOGITS.npz`")
        return LogitMap._restore(header, arrays)
