"""Reading NumPy and safetensors files that hold logits or probabilities with their targets."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, refuse_where
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ReadOptions
from calibrant._core.columns import FILE_COLUMN
from calibrant._core.fields import SliceRequest, sliced_by_outcome_error
from calibrant._core.provenance import Provenance
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.open.streams import InputFile, open_input
from calibrant._files.scores import tables
from calibrant._files.scores.classes import CLASSIFIER
from calibrant._files.scores.reader import NO_LOGITS_FOR_KL, Batch, ReadRequest, ReferenceFile
from calibrant._files.tabular.arrays import ARRAY_FORMATS, open_columns, read_arrays, read_targets
from calibrant._files.tabular.chooser.arrays import choose_output, choose_shift, compare_with_next_targets
from calibrant._files.tabular.chooser.common import choose_documents
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.fields import match_field, read_array_fields
from calibrant._files.tabular.frames import TableFile
from calibrant._files.tabular.roles import Roles
from calibrant._files.tabular.rows import RowReader
from calibrant._files.tabular.targets import load_targets
from calibrant._logits.predictions import Predictions
from calibrant._logits.scoring import probabilities_to_logits
from calibrant._logits.soft_labels import validate_soft_labels

_MAX_CLASSES_ALWAYS_SUMMED = 1000  # A classifier with this few has its classes checked, as one in a table does.
_IGNORED_TARGET = -100
_CHUNK_LOGITS = 1 << 26
_ENOUGH_POSITIONS = 200  # to tell whether the targets are shifted


def recognises(file: InputFile) -> bool:
    return file.kind in ARRAY_FORMATS


def choose_roles(file: InputFile, later_files: Sequence[str]) -> Roles:
    return _choose_output_roles(file, read_arrays(file), later_files) or tables.choose_roles(file, later_files)


def read(file: InputFile, request: ReadRequest) -> Iterator[Batch]:
    """Return batches from the file's logits or probabilities if it has any, and otherwise from columns."""
    arrays = read_arrays(file)
    model_output = find_model_output(file, arrays, request)
    if model_output is not None:
        return _cut_output(file, arrays, model_output, request)
    if request.reference:
        raise CalibrantError(NO_LOGITS_FOR_KL)
    return tables.read(file, request)


def count_sequences(name: str, read_options: ReadOptions) -> int | None:
    """Return the number of sequences in a file of three-dimensional logits, or None for any other file."""
    with open_input(name, read_options) as file:
        arrays = read_arrays(file) if recognises(file) else {}
        roles = choose_output(arrays, read_options) if arrays else None
    return len(arrays[roles.values[0]]) if roles is not None and arrays[roles.values[0]].ndim > 2 else None


def _choose_output_roles(
    file: InputFile, arrays: Mapping[str, Array], later_files: Sequence[str], default_targets: Array | None = None
) -> Roles | None:
    """Return the roles of the arrays in a source of logits, or None if its arrays are the columns of a table."""
    options = file.read_options
    if load_targets(options) or (roles := choose_output(arrays, options)) is None:
        return None
    usual = () if options.weight_column else ("sampleweight", "sampleweights")
    weights = names.find_column(arrays, usual, options.sample_weight)
    roles = replace(roles, sample_weights=weights, options_used=roles.options_used | {"sample_weight"})
    (name,) = roles.values
    targets = _read_scored_targets(arrays, roles, options, default_targets)
    if targets.shape == arrays[name].shape:
        targets = targets.argmax(axis=-1)
    signs = compare_with_next_targets(arrays[name], targets)
    for later in filter(os.path.isfile, later_files):
        if len(signs) < _ENOUGH_POSITIONS:
            with open_input(later, options) as other:
                if recognises(other) and (more := read_arrays(other)).keys() == roles.header:
                    more_signs = compare_with_next_targets(more[name], _read_scored_targets(more, roles, options))
                    signs = np.append(signs, more_signs)
    roles = choose_shift(roles, arrays, targets, signs, options.shift)
    if targets.ndim > 1 and options.document_column == "none":  # Each sequence is still a document.
        return roles

    document = options.document_column or names.find_column(arrays, names.DOCUMENT) or ""
    if document in arrays and arrays[document].ndim > 1:
        return replace(roles, documents=(document,))
    table = _open_row_arrays(file, arrays, name)
    if (document in arrays and arrays[document].shape != targets.shape[:1]) or (
        table is None and document not in ("", "none")
    ):
        raise CalibrantError(f"its documents, {quote(document)}, must have one for each row of {quote(name)}")
    if table is None:
        return roles
    sample = SourceSample(table, later_files, lambda other: _open_row_arrays(other, read_arrays(other), name))
    return replace(choose_documents(sample, roles), ids=None)


def _open_row_arrays(file: InputFile, arrays: Mapping[str, Array], output_name: str) -> TableFile | None:
    """Open as a table the arrays that have one value for each row of the output, or return None if none has."""
    shape = arrays[output_name].shape[:1] if output_name in arrays else None
    columns = {name: array for name, array in arrays.items() if array.shape == shape and array.dtype.kind in "fiuUb"}
    return open_columns(file, columns) if columns else None


def _read_scored_targets(
    arrays: Mapping[str, Array], roles: Roles, options: ReadOptions, default: Array | None = None
) -> Array:
    """Return the targets as they were saved, with -100 wherever a mask is 0, or else soft labels."""
    output = arrays[roles.values[0]]
    targets = read_targets(options).get("targets", arrays[roles.outcomes] if roles.outcomes else default)
    if targets is None:
        raise CalibrantError(
            f"it holds an array of shape {output.shape} but no targets; add them, or pass --targets FILE.npy"
        )
    if targets.shape == output.shape and output.ndim == 2 and output.shape[1] > 1 and not roles.masks:
        return validate_soft_labels(targets)
    if targets.shape == (*output.shape[:-1], 1):
        targets = targets[..., 0]
    if targets.dtype.kind == "f" and (targets == np.round(targets)).all():
        targets = targets.astype(np.int64)
    if targets.shape != output.shape[:-1] or targets.dtype.kind not in "iub":
        raise CalibrantError(
            f"its output has shape {output.shape}, and its targets are {targets.dtype} of shape {targets.shape}; "
            "give the index of one target for each row"
        )
    for name in roles.masks:
        mask = arrays[name]
        if targets.ndim == 2 and mask.shape == targets.shape[:1] and "len" in name.lower():
            mask = np.arange(targets.shape[1]) < mask[:, None]
        if mask.shape != targets.shape or not np.isin(mask, (0, 1)).all():
            raise CalibrantError(
                f"its {name} must hold a 1 or a 0 for each target; mend it, or pass --mask-column none"
            )
        targets = np.where(mask != roles.is_mask_inverted, targets.astype(np.int64), _IGNORED_TARGET)
    return targets


class OutputArrays(NamedTuple):
    """A model's logits or probabilities for every outcome at each position, with the targets."""

    output: Array  # shaped (..., outcomes)
    targets: Array  # shaped (...), with -100 at the positions that are not scored
    documents: Array | None  # if the file has an array of them
    roles: Roles
    origin: Origin

    def validated_logits(self, rows: slice) -> tuple[Array, Origin]:
        """Return these rows as logits, with any note on the rounding of probabilities. Those must add up to 1."""
        return (
            probabilities_to_logits(self.output[rows]) if self.roles.kind == "prob" else (self.output[rows], Origin())
        )


def find_model_output(
    file: InputFile, arrays: dict[str, Array], request: ReadRequest, default_targets: Array | None = None
) -> OutputArrays | None:
    """Return the logits or probabilities among the arrays, with their targets, or None if there are none.

    `default_targets` stand in if the file has no targets.
    """
    options = file.read_options
    roles = request.roles
    if roles is None or roles.header != arrays.keys() or "shift" not in roles.options_used:
        roles = _choose_output_roles(file, arrays, (), default_targets)
    if roles is None:
        return None
    (name,) = roles.values
    output = arrays[name]
    targets = _read_scored_targets(arrays, roles, options, default_targets)
    if roles.is_shifted:
        following = np.full(targets.shape, _IGNORED_TARGET)
        following[..., :-1] = targets[..., 1:]
        # Nothing is predicted from padding, which may come first.
        attention = names.find_column(roles.masks, ["attentionmask"])
        targets = np.where(arrays[attention], following, _IGNORED_TARGET) if attention else following

    documents = arrays.get(roles.documents[0]) if roles.documents else None
    if roles.documents and (documents is None or documents.ndim == 1):
        table = _open_row_arrays(file, arrays, name)
        assert table is not None
        rows = RowReader(table, roles, request.file_number)
        documents = np.concatenate([np.asarray(rows.read_documents(frame)) for frame in table.frames()])

    used = {
        *roles.columns,
        *(match_field(field, arrays) for field in (*request.slice_request.fields, *request.needs.columns)),
    }
    unused = [other for other in arrays if other not in used]
    columns = {"scores": name, "outcomes": os.fspath(options.targets or roles.outcomes or "")}
    columns["documents"] = " and ".join(roles.documents) or ("(first axis)" if output.ndim > 2 else "")
    columns["mask"] = " and ".join(roles.masks)
    unit = f"{'probabilities' if roles.kind == 'prob' else 'logits'} of {output.shape[-1]:,} outcomes"
    ignored = int(np.count_nonzero(targets == _IGNORED_TARGET)) if targets.dtype.kind == "i" else 0
    source = Provenance(
        file.described(ARRAY_FORMATS[file.kind]),
        {role: column for role, column in columns.items() if column},
        unit=f"{unit}, each for the next position's target" if roles.is_shifted else unit,
        weights=roles.sample_weights,
        left_out={"padded or masked positions": ignored} if ignored else {},
    )
    notes = (f"Arrays not used: {names.listing(unused)}.",) if unused else ()
    return OutputArrays(
        output, targets, documents, roles, Origin(notes, source=source, options_used=roles.options_used)
    )


def slice_into_chunks(output: Array, *, small: bool) -> list[slice]:
    """Return slices that cut the first axis into chunks. `small` makes them 32 times smaller, for copying."""
    step = max(1, _CHUNK_LOGITS // output[0].size // (32 if small else 1))
    return [slice(start, start + step) for start in range(0, len(output), step)]


def _cut_output(
    file: InputFile, arrays: dict[str, Array], model: OutputArrays, request: ReadRequest
) -> Iterator[Predictions]:
    """Yield each chunk of the output that has a target.

    Each sequence of three-dimensional logits is a document, unless the file has an array of documents.
    """
    documents = model.documents
    if documents is None and model.output.ndim > 2:
        prefix = "" if request.first_sequence else request.prefix
        documents = np.char.add(prefix, (request.first_sequence + np.arange(len(model.output))).astype(str))
    fields = _find_fields(arrays, model, request.slice_request)
    task = Origin()
    if model.output.ndim == 2 and model.output.shape[-1] <= _MAX_CLASSES_ALWAYS_SUMMED:
        request = request._replace(slice_request=request.slice_request._replace(classes=True))
        task = CLASSIFIER if documents is None else replace(CLASSIFIER, task=None)  # They may be a text's tokens.
    origin = model.origin.merge(task)
    reference = _read_reference(request.reference, model) if request.reference else None
    shape = model.output.shape[:-1]
    weights = (
        None
        if model.roles.sample_weights is None
        else _read_numbers(arrays, model.roles.sample_weights, shape, least=0)
    )
    statistics = {FILE_COLUMN + name: _read_numbers(arrays, name, shape) for name in request.needs.columns}

    is_copied = request.will_be_copied or any(each and each.roles.kind == "prob" for each in (model, reference))
    for rows in slice_into_chunks(model.output, small=is_copied or model.targets.shape != shape):
        targets = model.targets[rows]
        if (targets == _IGNORED_TARGET).all():
            continue
        where = f"counting from row {rows.start}, " if rows.start else ""
        try:
            logits, rounding = model.validated_logits(rows)
            reference_logits = reference and reference.validated_logits(rows)[0]
        except CalibrantError as error:
            raise CalibrantError(f"{where}{error}") from None
        yield Predictions(
            logits=logits,
            targets=targets,
            documents=None if documents is None else documents[rows],
            weights=None if weights is None else weights[rows],
            statistics={name: values[rows] for name, values in statistics.items()},
            reference=(request.reference.name, reference_logits)
            if request.reference and reference_logits is not None
            else None,
            slice_fields=request.slice_fields(
                {name: column[rows] for name, column in fields.items()}, targets.shape[:1]
            ),
            origin=rounding.merge(origin),
            where=where,
            is_cheap_to_read=True,
        )
        origin = task  # The first batch carries the rest for the whole file.


def _read_numbers(arrays: dict[str, Array], name: str, shape: tuple[int, ...], least: float = -np.inf) -> Array:
    """Return the finite numbers that an array gives for each position or each sequence, in the shape of the former."""
    values = arrays[names.find_columns(arrays, (), name)[0]]
    if values.dtype.kind not in "fiub" or not values.ndim or values.shape != shape[: values.ndim]:
        raise CalibrantError(f"its {quote(name)} must have a number for each of the targets, which have shape {shape}")
    values = values.astype(np.float64)
    advice = "it must be finite" + " and not negative" * (least == 0)
    refuse_where(~(np.isfinite(values) & (values >= least)).ravel(), values.ravel(), name, advice)
    return np.broadcast_to(values.reshape(values.shape + (1,) * (len(shape) - values.ndim)), shape)


def _find_fields(arrays: dict[str, Array], model: OutputArrays, slice_request: SliceRequest) -> dict[str, Array]:
    """Return the arrays to slice by. Each has the shape of the targets, or of their leading axes."""
    targets_name = model.roles.outcomes
    if targets_name and any(match_field(name, arrays) == targets_name for name in slice_request.fields):
        raise sliced_by_outcome_error(targets_name)
    candidates = {
        name: array
        for name, array in arrays.items()
        if name != targets_name and array.ndim and array.shape == model.targets.shape[: array.ndim]
    }
    return read_array_fields(candidates, slice_request)


def _read_reference(reference_file: ReferenceFile, model: OutputArrays) -> OutputArrays:
    """Return the reference's output. Any targets and documents in its file must be the same as the model's."""
    with open_input(reference_file.path, reference_file.read_options) as file:
        arrays = read_arrays(file) if recognises(file) else {}
        has_targets = file.read_options.targets or names.find_column(arrays, names.TRUE_LABEL)
        file = replace(
            file, read_options=replace(file.read_options, shift=bool(has_targets and model.roles.is_shifted))
        )
        reference = find_model_output(file, arrays, ReadRequest(), model.targets) if arrays else None
        if reference is None:
            raise CalibrantError("it is no file of logits; to set models against a reference, give --data")
        targets, documents = model.targets, model.documents
        if reference.targets.shape != targets.shape or (reference.targets != targets)[targets != _IGNORED_TARGET].any():
            raise CalibrantError("its targets are not those of the model's file; give logits for the same data")
        if not (reference.documents is None or documents is None or np.array_equal(reference.documents, documents)):
            raise CalibrantError("its documents are not those of the model's file; give logits in the same order")
    return reference
