"""NumPy and safetensors files: columns of scores, or logits with their targets, read in chunks."""

import math
import os
import struct
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from calibrant._base import storage
from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError
from calibrant._calibration.logit_map import floor_notes
from calibrant._core.columns import CHUNK_ROWS
from calibrant._core.fields import is_the_outcome
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.models.saved import read_map
from calibrant._files.open.containers import tensors
from calibrant._files.open.streams import File, opened
from calibrant._files.scores import tables
from calibrant._files.scores.reader import NOT_AGAINST_LOGITS, ReadRequest, ReferenceFile
from calibrant._files.tabular.fields import among, match
from calibrant._files.tabular.frames import TableFile, numbered
from calibrant._files.tabular.layout import UNLABELLED
from calibrant._logits.scoring import logs_of, score_logits

_FORMATS = {"npy": "npy", "zip": "npz", "safetensors": "safetensors"}
_MASKS = ("lossmask", "attentionmask")
_TARGETS = ("targets", "target", "labels", "label", "y", "ytrue", "labelids")
_CHUNK_LOGITS = 1 << 26


def _mapped(path: Path, stream: IO[bytes], size: int) -> Array:
    shape, fortran, dtype = storage.array_header(stream, size)
    if not math.prod(shape):
        raise CalibrantError("it holds an empty array")
    return np.asarray(np.memmap(path, dtype, "r", stream.tell(), shape, "F" if fortran else "C"))


def read_arrays(file: File) -> dict[str, Array]:
    """The file's arrays. NumPy's are mapped into memory unless they are compressed."""
    with storage.opening(file.name), file.path.open("rb") as stream:
        if file.kind == "safetensors":
            return tensors(file.path)
        if file.kind == "npy":
            return {UNLABELLED: _mapped(file.path, stream, file.path.stat().st_size)}
        arrays = {}
        with zipfile.ZipFile(file.path) as archive:
            if storage.HEADER in archive.namelist():
                raise CalibrantError("it is a saved model, not scores; give the held-out data with --data")
            for info in archive.infolist():
                if not info.filename.endswith(".npy"):
                    raise CalibrantError(
                        "it is a zip archive; unpack it or, if it is a workbook, save it as .xlsx or CSV"
                    )
                if info.compress_type == zipfile.ZIP_STORED:
                    # A member's bytes follow a 30-byte header that ends with the lengths of two more fields.
                    stream.seek(info.header_offset + 26)
                    stream.seek(sum(struct.unpack("<HH", stream.read(4))), 1)
                    arrays[info.filename[:-4]] = _mapped(file.path, stream, info.file_size)
                else:
                    arrays[info.filename[:-4]] = storage.read_member(archive, info.filename)
        return arrays


class Whole(NamedTuple):
    """A model's whole output, with its targets."""

    output: Array
    targets: Array
    probabilities: bool  # rather than logits
    notes: tuple[str, ...]
    source: Provenance

    def logits(self, part: slice) -> Array:
        return log(self.output[part]) if self.probabilities else self.output[part]


def whole_output(
    file: File, arrays: dict[str, Array], usual: Array | None = None, by: Sequence[str] = ()
) -> Whole | None:
    """`usual` stands for targets that the file lacks, and `by` names the fields that will be read."""
    choices = list(arrays) if file.read_options.column else [key for key in arrays if arrays[key].ndim > 1]
    name = names.first(
        choices, (*names.LOGITS, *names.PROBABILITIES, "predictions", "unlabelled"), file.read_options.column or None
    )
    key = names.first(arrays, _TARGETS)
    if name is None or arrays[name].ndim < 2:
        return None
    if file.read_options.targets:
        with opened(os.fspath(file.read_options.targets), file.read_options) as other:
            if other.kind != "npy":
                raise CalibrantError("--targets takes an .npy file of integers")
            targets = np.array(read_arrays(other)[UNLABELLED])
    elif key:
        targets = arrays[key]
    elif usual is not None:
        targets = usual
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
    first = output[(0,) * (output.ndim - 1)].astype(np.float64)
    named = names.plain(name) in (*names.LOGITS, *names.PROBABILITIES)
    if (
        not named
        and not file.read_options.values
        and first.min() >= 0
        and abs(first.sum() - 1) < max(min(len(first), 50) / 199, 0.01)
    ):
        raise CalibrantError("its rows could be probabilities or logits; pass --values prob or --values logits")
    if file.read_options.values == "positive" or file.read_options.weight_column not in (None, "none"):
        raise CalibrantError("it holds a model's whole output, which takes no --values positive or --weight-column")
    documents = names.first(arrays, names.DOCUMENT, file.read_options.document_column)
    notes = []
    if unused := [
        other for other in arrays if other not in (name, key, mask, documents, *(match(field, arrays) for field in by))
    ]:
        notes.append(f"Arrays not used: {names.listing(unused)}. Padding needs a target of -100, or an attention_mask.")
    if output.ndim > 2 and (names.plain(key or "") == "labelids" or file.kind == "safetensors"):
        notes.append(
            f"Each target in {file.name} was scored by the logits at its own position. A causal language model's "
            "labels need shifting first: save logits[:, :-1] with labels[:, 1:]."
        )
    probabilities = (
        file.read_options.values == "prob" if file.read_options.values else names.plain(name) in names.PROBABILITIES
    )
    roles = {"scores": name, "outcomes": os.fspath(file.read_options.targets or key or "")}
    roles |= {"documents": documents or "(first axis)"} if documents or output.ndim > 2 else {}
    unit = f"{'probabilities' if probabilities else 'logits'} of {output.shape[-1]:,} outcomes"
    ignored = int(np.count_nonzero(targets == -100)) if targets.dtype.kind == "i" else 0
    left_out = {"padded or masked positions": ignored} if ignored else {}
    source = Provenance(file.described(_FORMATS[file.kind]), roles, unit, left_out=left_out)
    return Whole(output, targets, probabilities, tuple(notes), source)


def recognises(file: File) -> bool:
    return file.kind in _FORMATS


def read(file: File, request: ReadRequest) -> Iterator[Scores]:
    """Batches of scores, from a model's whole output or from columns."""
    arrays = read_arrays(file)
    whole = whole_output(file, arrays, by=request.slice_request.fields)
    return _of_columns(file, arrays, request) if whole is None else _of_output(file, arrays, whole, request)


def _of_columns(file: File, arrays: dict[str, Array], request: ReadRequest) -> Iterator[Scores]:
    if request.reference:
        raise CalibrantError(NOT_AGAINST_LOGITS)
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1 or any(a.dtype.kind not in "fiuUb" for a in arrays.values()):
        raise CalibrantError(
            f"its arrays {names.listing(arrays)} are neither logits with targets nor columns of one length"
        )

    def column(part: Array) -> pa.Array:
        return pa.array(part.astype(np.float64 if part.dtype.kind == "f" else part.dtype.newbyteorder("=")))

    batches = (
        {name: column(array[at : at + CHUNK_ROWS]) for name, array in arrays.items()}
        for at in range(0, shape[0], CHUNK_ROWS)
    )
    frames = numbered(batches)
    return tables.read_table(TableFile(file, file.described(_FORMATS[file.kind]), next(frames), frames), request)


def _of_output(file: File, arrays: dict[str, Array], whole: Whole, request: ReadRequest) -> Iterator[Scores]:
    """Each sequence of three-dimensional logits is a document, unless the file has its own."""
    output, targets, probabilities, notes, source = whole
    origin = Origin(notes, source=source)
    documents = np.char.add(request.prefix, np.arange(len(output)).astype(str)) if output.ndim > 2 else None
    if key := names.first(arrays, names.DOCUMENT, file.read_options.document_column):
        documents = arrays[key]
    if documents is not None and documents.shape[:1] != output.shape[:1]:
        raise CalibrantError(f"its documents have shape {documents.shape}; give one for each of the {len(output)} rows")
    if any(match(name, arrays) == source.columns["outcomes"] for name in request.slice_request.fields):
        raise is_the_outcome(source.columns["outcomes"])
    fields = among(
        {
            name: array
            for name, array in arrays.items()
            if array.shape == targets.shape[: array.ndim] and array.ndim and name != source.columns["outcomes"]
        },
        request.slice_request,
    )
    mapping = read_map(file.read_options.map) if file.read_options.map else None
    origin = origin.merge(Origin(() if mapping is None else floor_notes(mapping)))
    true = request.reference and _reference(request.reference, whole, documents if key else None)
    for part in chunks(output, small=bool(probabilities or mapping or (true and true.probabilities))):
        try:
            values, noted = (mapping(whole.logits(part)), Origin()) if mapping else _checked(whole, part)
            own, reference = None if documents is None else documents[part], true and _checked(true, part)[0]
            slices = {name: column[part] for name, column in fields.items()}
            batch = score_logits(
                values,
                targets[part],
                own,
                request.powers,
                reference=reference,
                slice_fields=request.slice_fields(slices, targets[part].shape[:1]),
            ).merge_origin(noted)
        except CalibrantError as error:
            raise CalibrantError(f"counting from row {part.start}, {error}" if part.start else str(error)) from None
        if batch.totals.reference and request.reference:
            reference_id = replace(batch.totals.reference.reference_id, name=request.reference.name)
            batch = batch.with_totals(reference=replace(batch.totals.reference, reference_id=reference_id))
        if len(batch):
            yield batch.merge_origin(origin)
            origin = Origin()  # the first batch carries it for the whole file


def _checked(whole: Whole, part: slice) -> tuple[Array, Origin]:
    return logs_of(whole.output[part]) if whole.probabilities else (whole.output[part], Origin())


def _reference(referred: ReferenceFile, own: Whole, documents: Array | None) -> Whole:
    """The reference's output for the same positions. Any targets and documents in it show that they are the same."""
    with opened(referred.path, referred.read_options) as file:
        arrays = read_arrays(file) if recognises(file) else {}
        true = whole_output(file, arrays, own.targets) if arrays else None
        if true is None:
            raise CalibrantError("it is no file of logits; to set models against a reference, give --data")
        if true.targets.shape != own.targets.shape or (true.targets != own.targets)[own.targets != -100].any():
            raise CalibrantError("its targets are not those of the model's file; give logits for the same data")
        key = names.first(arrays, names.DOCUMENT, file.read_options.document_column)
        if key and documents is not None and not np.array_equal(arrays[key], documents):
            raise CalibrantError("its documents are not those of the model's file; give logits in the same order")
    return true


def chunks(output: Array, *, small: bool) -> list[slice]:
    """Slices of the first axis. They are `small` where they will be copied."""
    step = max(1, _CHUNK_LOGITS // output[0].size // (32 if small else 1))
    return [slice(at, at + step) for at in range(0, len(output), step)]
