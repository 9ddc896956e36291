"""Reading NumPy and safetensors files, which hold either columns of scores or logits with their targets."""

import math
import os
import struct
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from calibrant._base import ownership, storage
from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ReadOptions
from calibrant._calibration.logit_map import floor_notes
from calibrant._core.columns import CHUNK_ROWS
from calibrant._core.fields import SliceRequest, sliced_by_outcome_error
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.models.saved import read_map
from calibrant._files.open.streams import InputFile, open_input
from calibrant._files.scores import tables
from calibrant._files.scores.reader import NO_LOGITS_FOR_KL, ReadRequest, ReferenceFile
from calibrant._files.tabular.fields import match_field, read_array_fields
from calibrant._files.tabular.frames import TableFile, iterate_frames
from calibrant._files.tabular.layout import UNLABELLED
from calibrant._logits.scoring import probabilities_to_logits, score_logits

_FORMATS = {"npy": "npy", "zip": "npz", "safetensors": "safetensors"}  # for each kind of file, its name in results
_OUTPUT_NAMES = (*names.LOGITS, *names.PROBABILITIES, "predictions", "unlabelled")
_TARGET_NAMES = ("targets", "target", "labels", "label", "y", "ytrue", "labelids")
_MASK_NAMES = ("lossmask", "attentionmask")
_TENSOR_TYPES = ("BOOL", "BF16", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64")
_MAX_CLASSES_ALWAYS_SUMMED = 1000  # A classifier with this few has its classes checked, as one in a table does.
_IGNORED_TARGET = -100
_CHUNK_LOGITS = 1 << 26


def recognises(file: InputFile) -> bool:
    return file.kind in _FORMATS


def read(file: InputFile, request: ReadRequest) -> Iterator[Scores]:
    """Return batches of scores, from the file's logits or probabilities if it has any, and otherwise from columns."""
    arrays = read_arrays(file)
    model_output = find_model_output(file, arrays, fields=request.slice_request.fields)
    if model_output is None:
        return _read_columns(file, arrays, request)
    return _score_output(file, arrays, model_output, request)


def count_sequences(name: str, read_options: ReadOptions) -> int | None:
    """Return the number of sequences in a file of three-dimensional logits, or None for any other file."""
    with open_input(name, read_options) as file:
        model = find_model_output(file, read_arrays(file)) if recognises(file) else None
    return len(model.output) if model is not None and model.output.ndim > 2 else None


def read_arrays(file: InputFile) -> dict[str, Array]:
    """Return the file's arrays by name. NumPy's are memory-mapped unless they are compressed."""
    with storage.report_read_errors(file.name), file.path.open("rb") as stream:
        if file.kind == "safetensors":
            return _read_safetensors(file.path)
        if file.kind == "npy":
            return {UNLABELLED: _memory_map(file.path, stream, file.path.stat().st_size)}
        return _read_npz(file.path, stream)


def _memory_map(path: Path, stream: IO[bytes], size: int) -> Array:
    """Map the `.npy` array that starts at the stream's position and takes `size` bytes."""
    shape, is_fortran, dtype = storage.read_array_header(stream, size)
    if not math.prod(shape):
        raise CalibrantError("it holds an empty array")
    order: Literal["F", "C"] = "F" if is_fortran else "C"
    return np.asarray(np.memmap(path, dtype, mode="r", offset=stream.tell(), shape=shape, order=order))


def _read_npz(path: Path, stream: IO[bytes]) -> dict[str, Array]:
    """Return an .npz file's arrays by name. Those that are not compressed are mapped into memory, not read."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        if ownership.HEADER in archive.namelist():
            raise CalibrantError("it is a saved model, not scores; give the held-out data with --data")
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                raise CalibrantError("it is a zip archive; unpack it or, if it is a workbook, save it as .xlsx or CSV")
            name = member.filename.removesuffix(".npy")
            if member.compress_type == zipfile.ZIP_STORED:
                # A member's bytes follow a 30-byte header and two more fields, whose lengths end that header.
                stream.seek(member.header_offset + 26)
                stream.seek(sum(struct.unpack("<HH", stream.read(4))), os.SEEK_CUR)
                arrays[name] = _memory_map(path, stream, member.file_size)
            else:
                arrays[name] = storage.read_member(archive, member.filename)
    return arrays


def _read_safetensors(path: Path) -> dict[str, Array]:
    """Read every tensor into memory, in order of name. bfloat16 becomes float32, without loss."""
    import ml_dtypes  # Importing it gives NumPy the bfloat16 type that safetensors asks for.
    import safetensors

    if path.stat().st_size > storage.MAX_ARCHIVE_BYTES:
        raise CalibrantError("it is past the limit of 16 GiB; split it, or save it as .npy")
    arrays = {}
    with safetensors.safe_open(path, framework="numpy") as tensors:
        for name in sorted(tensors.keys()):
            dtype = tensors.get_slice(name).get_dtype()
            if dtype not in _TENSOR_TYPES:
                raise CalibrantError(f"its tensor {quote(name)} has the type {dtype}; save it as float32 or bfloat16")
            array = tensors.get_tensor(name)
            arrays[name] = array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array
    return arrays


def _read_columns(file: InputFile, arrays: dict[str, Array], request: ReadRequest) -> Iterator[Scores]:
    """Read one-dimensional arrays of equal length as the columns of a table."""
    if request.reference:
        raise CalibrantError(NO_LOGITS_FOR_KL)
    shapes = {array.shape for array in arrays.values()}
    are_columns = all(array.ndim == 1 and array.dtype.kind in "fiuUb" for array in arrays.values())
    if len(shapes) != 1 or not are_columns:
        raise CalibrantError(
            f"its arrays {names.listing(arrays)} are neither logits with targets nor columns of one length"
        )
    (length,) = shapes.pop()

    def to_arrow(chunk: Array) -> pa.Array:
        return pa.array(chunk.astype(np.float64 if chunk.dtype.kind == "f" else chunk.dtype.newbyteorder("=")))

    frames = iterate_frames(
        {name: to_arrow(array[start : start + CHUNK_ROWS]) for name, array in arrays.items()}
        for start in range(0, length, CHUNK_ROWS)
    )
    table = TableFile(file, file.described(_FORMATS[file.kind]), next(frames), frames)
    return tables.read_table(table, request)


class OutputArrays(NamedTuple):
    """A model's logits or probabilities for every outcome at each position, with the targets."""

    output: Array  # shaped (..., outcomes)
    targets: Array  # shaped (...), with -100 at the positions that are not scored
    documents: Array | None  # if the file has an array of them
    holds_probabilities: bool
    notes: tuple[str, ...]
    source: Provenance

    def logits(self, rows: slice) -> Array:
        """Return these rows as logits, without checking that probabilities add up to 1."""
        return log(self.output[rows]) if self.holds_probabilities else self.output[rows]

    def validated_logits(self, rows: slice) -> tuple[Array, Origin]:
        """Return these rows as logits, with any note on the rounding of probabilities. Those must add up to 1."""
        return probabilities_to_logits(self.output[rows]) if self.holds_probabilities else (self.output[rows], Origin())


def find_model_output(
    file: InputFile, arrays: dict[str, Array], *, default_targets: Array | None = None, fields: Sequence[str] = ()
) -> OutputArrays | None:
    """Return the logits or probabilities among the arrays, with their targets, or None if there are none.

    `default_targets` stand in if the file has no targets. The arrays that `fields` names are not reported as unused.
    """
    options = file.read_options
    candidates = list(arrays) if options.column else [name for name, array in arrays.items() if array.ndim > 1]
    output_name = names.find_column(candidates, _OUTPUT_NAMES, options.column or None)
    if output_name is None or arrays[output_name].ndim < 2:
        return None
    output = arrays[output_name]

    targets_name = names.find_column(arrays, _TARGET_NAMES)
    targets = _find_targets(output, arrays[targets_name] if targets_name else default_targets, options)
    mask_name = names.find_column(arrays, _MASK_NAMES)
    if mask_name:
        targets = _apply_mask(targets, arrays[mask_name], mask_name)

    holds_probabilities = _holds_probabilities(output, output_name, options)
    if options.values == "positive" or options.weight_column not in (None, "none"):
        raise CalibrantError("it holds a model's whole output, which takes no --values positive or --weight-column")
    documents_name = names.find_column(arrays, names.DOCUMENT, options.document_column)

    notes = []
    used = {output_name, targets_name, mask_name, documents_name, *(match_field(field, arrays) for field in fields)}
    if unused := [name for name in arrays if name not in used]:
        notes.append(f"Arrays not used: {names.listing(unused)}. Padding needs a target of -100, or an attention_mask.")
    if output.ndim > 2 and (names.normalise(targets_name or "") == "labelids" or file.kind == "safetensors"):
        notes.append(
            f"Each target in {file.name} was scored by the logits at its own position. A causal language model's "
            "labels need shifting first: save logits[:, :-1] with labels[:, 1:]."
        )

    roles = {"scores": output_name, "outcomes": os.fspath(options.targets or targets_name or "")}
    if documents_name or output.ndim > 2:
        roles["documents"] = documents_name or "(first axis)"
    unit = f"{'probabilities' if holds_probabilities else 'logits'} of {output.shape[-1]:,} outcomes"
    ignored = int(np.count_nonzero(targets == _IGNORED_TARGET)) if targets.dtype.kind == "i" else 0
    left_out = {"padded or masked positions": ignored} if ignored else {}
    source = Provenance(file.described(_FORMATS[file.kind]), roles, unit, left_out=left_out)
    documents = arrays[documents_name] if documents_name else None
    if documents is not None and documents.shape[:1] != output.shape[:1]:
        raise CalibrantError(f"its documents have shape {documents.shape}; give one for each of the {len(output)} rows")
    return OutputArrays(output, targets, documents, holds_probabilities, notes=tuple(notes), source=source)


def _find_targets(output: Array, targets: Array | None, options: ReadOptions) -> Array:
    """Return the targets in the file that `--targets` names, or else those given. They must fit the output."""
    if options.targets:
        with open_input(os.fspath(options.targets), options) as file:
            if file.kind != "npy":
                raise CalibrantError("--targets takes an .npy file of integers")
            targets = np.array(read_arrays(file)[UNLABELLED])
    if targets is None:
        raise CalibrantError(
            f"it holds an array of shape {output.shape} but no targets; add them, or pass --targets FILE.npy"
        )
    if output.dtype.kind not in "fiu" or not output.size or targets.shape != output.shape[:-1]:
        raise CalibrantError(
            f"its output is {output.dtype} of shape {output.shape}, and its targets have shape {targets.shape}; "
            "give numbers, with one target for each row"
        )
    return targets


def _apply_mask(targets: Array, mask: Array, mask_name: str) -> Array:
    """Return the targets with -100 wherever the mask is 0."""
    if mask.shape != targets.shape or not np.isin(mask, (0, 1)).all():
        raise CalibrantError(f"its {mask_name} must hold a 1 or a 0 for each target; mend it, or leave it out")
    signed = targets.astype(np.int64) if targets.dtype.kind in "ub" else targets
    return np.where(mask, signed, _IGNORED_TARGET)


def _holds_probabilities(output: Array, name: str, options: ReadOptions) -> bool:
    """Return whether the output is probabilities and not logits, going by `--values` or else by its name.

    If neither says, it is logits, but it is refused if its first row could be a distribution.
    """
    if options.values:
        return options.values == "prob"
    if names.normalise(name) in (*names.LOGITS, *names.PROBABILITIES):
        return names.normalise(name) in names.PROBABILITIES
    first_row = output[(0,) * (output.ndim - 1)].astype(np.float64)
    # Rounding to 2 decimals moves each entry by up to 0.005. The cap keeps wide rows from all passing as distributions.
    rounding_error = min(len(first_row), 50) / 199
    tolerance = max(rounding_error, 0.01)
    if first_row.min() >= 0 and abs(first_row.sum() - 1) < tolerance:
        raise CalibrantError("its rows could be probabilities or logits; pass --values prob or --values logits")
    return False


def slice_into_chunks(output: Array, *, small: bool) -> list[slice]:
    """Return slices that cut the first axis into chunks. `small` makes them 32 times smaller, for copying."""
    step = max(1, _CHUNK_LOGITS // output[0].size // (32 if small else 1))
    return [slice(start, start + step) for start in range(0, len(output), step)]


def _score_output(
    file: InputFile, arrays: dict[str, Array], model: OutputArrays, request: ReadRequest
) -> Iterator[Scores]:
    """Yield a batch of scores for each chunk of the output.

    Each sequence of three-dimensional logits is a document, unless the file has an array of documents.
    """
    documents = model.documents
    if documents is None and model.output.ndim > 2:
        documents = np.char.add(request.prefix, (request.first_sequence + np.arange(len(model.output))).astype(str))
    fields = _find_fields(arrays, model, request.slice_request)
    if model.output.ndim == 2 and model.output.shape[-1] <= _MAX_CLASSES_ALWAYS_SUMMED:
        request = request._replace(slice_request=request.slice_request._replace(classes=True))
    logit_map = read_map(file.read_options.map) if file.read_options.map else None
    origin = Origin(model.notes, source=model.source).merge(Origin(floor_notes(logit_map) if logit_map else ()))
    reference = _read_reference(request.reference, model.targets, model.documents) if request.reference else None

    is_copied = bool(model.holds_probabilities or logit_map or (reference and reference.holds_probabilities))
    for rows in slice_into_chunks(model.output, small=is_copied):
        targets = model.targets[rows]
        chunk_fields = {name: column[rows] for name, column in fields.items()}
        try:
            if logit_map:
                logits, rounding = logit_map(model.logits(rows)), Origin()
            else:
                logits, rounding = model.validated_logits(rows)
            batch = score_logits(
                logits,
                targets,
                documents=None if documents is None else documents[rows],
                powers=request.powers,
                reference=reference.validated_logits(rows)[0] if reference else None,
                slice_fields=request.slice_fields(chunk_fields, targets.shape[:1]),
            ).merge_origin(rounding)
        except CalibrantError as error:
            raise CalibrantError(f"counting from row {rows.start}, {error}" if rows.start else str(error)) from None
        if batch.totals.reference and request.reference:
            reference_id = replace(batch.totals.reference.reference_id, name=request.reference.name)
            batch = batch.with_totals(reference=replace(batch.totals.reference, reference_id=reference_id))
        if len(batch):
            yield batch.merge_origin(origin)
            origin = Origin()  # The first batch carries it for the whole file.


def _find_fields(arrays: dict[str, Array], model: OutputArrays, slice_request: SliceRequest) -> dict[str, Array]:
    """Return the arrays to slice by. Each has the shape of the targets, or of their leading axes."""
    targets_name = model.source.columns["outcomes"]
    if any(match_field(name, arrays) == targets_name for name in slice_request.fields):
        raise sliced_by_outcome_error(targets_name)
    candidates = {
        name: array
        for name, array in arrays.items()
        if name != targets_name and array.ndim and array.shape == model.targets.shape[: array.ndim]
    }
    return read_array_fields(candidates, slice_request)


def _read_reference(reference_file: ReferenceFile, targets: Array, documents: Array | None) -> OutputArrays:
    """Return the reference's output. Any targets and documents in its file must be the same as the model's."""
    with open_input(reference_file.path, reference_file.read_options) as file:
        arrays = read_arrays(file) if recognises(file) else {}
        reference = find_model_output(file, arrays, default_targets=targets) if arrays else None
        if reference is None:
            raise CalibrantError("it is no file of logits; to set models against a reference, give --data")
        is_scored = targets != _IGNORED_TARGET
        if reference.targets.shape != targets.shape or (reference.targets != targets)[is_scored].any():
            raise CalibrantError("its targets are not those of the model's file; give logits for the same data")
        its_documents = reference.documents
        if its_documents is not None and documents is not None and not np.array_equal(its_documents, documents):
            raise CalibrantError("its documents are not those of the model's file; give logits in the same order")
    return reference
