"""Choosing the arrays of a file that holds a model's output for every outcome, with the targets."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ReadOptions
from calibrant._files import names
from calibrant._files.tabular.chooser.classes import infer_output_kind
from calibrant._files.tabular.chooser.common import choose_masks
from calibrant._files.tabular.chooser.labels import is_clearly_positive
from calibrant._files.tabular.roles import Roles

_SAMPLED_POSITIONS = 1000
_OPTIONS = frozenset(
    ("column", "values", "text_column", "document_column", "mask_column", "weight_column", "targets", "map", "shift")
)


def choose_output(arrays: Mapping[str, Array], options: ReadOptions) -> Roles | None:
    """Return the roles of a model's output and its targets, or None if the arrays are the columns of a table."""
    wide = [name for name, array in arrays.items() if array.ndim > 1 and array.dtype.kind in "fiu"]
    usual = (*names.MODEL_OUTPUT, "unlabelled")
    name = names.find_column(arrays if options.column else wide, usual, options.column)
    if name is None or name not in wide or arrays[name].shape[1:] == (1,) or not arrays[name].size:
        return None
    output = arrays[name]
    rows = output[(0,) * (output.ndim - 2)][:64]
    rows = rows[rows.any(axis=1)] if rows.any() else rows  # Padding may be all zeros.
    kind = "prob" if options.values == "prob" else infer_output_kind(name, rows, options.values)
    targets = names.find_column(arrays, names.TRUE_LABEL, options.text_column)
    has_targets = options.targets or (targets is not None and arrays[targets].size * output.shape[-1] == output.size)
    if kind is None and output.ndim == 2 and not has_targets and (options.values or names.infer_kind(name)):
        return None  # Each row holds the scores of a sequence's tokens.
    if kind is None:
        is_in_unit_range = rows.min() >= 0 and 0 < rows.max() <= 1
        if is_in_unit_range or names.infer_kind(name) or names.find_column(wide, names.LISTED_ITEMS):
            raise CalibrantError(
                f"the rows of {quote(name)} do not add up to 1, so they may be only the top outcomes; save them all "
                "or, if they are logits for every outcome, pass --values logits"
            )
        kind = "logits"
    if options.values in ("positive", "confidence", "nll", "count") or options.weight_column not in (None, "none"):
        raise CalibrantError("it holds a model's whole output, which takes --values prob or logits, and no weights")
    roles = Roles(header=frozenset(arrays), values=(name,), kind=kind, outcomes=targets, options_used=_OPTIONS)
    others = [other for other in arrays if other not in (name, targets)]
    # Ones that give way to zeros along each sequence are a mask under any name.
    by_position = [other for other in others if output.ndim > 2 and arrays[other].shape == output.shape[:-1]]
    unusual = [
        other
        for other in by_position
        if arrays[other].dtype.kind in "fiub"
        and set(np.unique(arrays[other][:64])) == {0, 1}
        and arrays[other][..., 0].all()
    ]
    roles = choose_masks(roles, others, options.mask_column, unusual)
    lengths = names.find_columns(others, ("lengths", "length", "seqlens", "seqlengths")) if output.ndim == 3 else []
    return replace(roles, masks=roles.masks or tuple(lengths if options.mask_column is None else ()))


def compare_with_next_targets(output: Array, targets: Array) -> Array:
    """Return, for the first positions, the sign of the output for the next position's target less that for its own."""
    length = targets.shape[-1]
    flat = targets.reshape(-1)[: 100 * _SAMPLED_POSITIONS].astype(np.int64)
    is_valid = (flat >= 0) & (flat < output.shape[-1])
    positions = np.flatnonzero(is_valid[:-1] & is_valid[1:] & (np.arange(1, len(flat)) % length > 0))
    index = np.unravel_index(positions[:_SAMPLED_POSITIONS], targets.shape)
    following, own = (output[(*index, flat[positions[:_SAMPLED_POSITIONS] + step])] for step in (1, 0))
    return np.asarray((following > own).astype(int) - (following < own))


def choose_shift(roles: Roles, arrays: Mapping[str, Array], targets: Array, signs: Array, flag: bool | None) -> Roles:
    """Return the roles with whether the targets are a causal model's inputs, which belong to the position before.

    `signs` are what `compare_with_next_targets` gives for the source.
    """
    if flag and targets.ndim < 2:
        raise CalibrantError("--shift needs logits of three axes, as it cannot see here where a sequence ends")
    if flag is not None:
        return replace(roles, is_shifted=flag)
    if is_clearly_positive(signs):
        if targets.ndim < 2:
            raise CalibrantError(
                "each row of its output predicts the next row's target, so the labels look unshifted; save "
                "logits[:, :-1] with labels[:, 1:], or pass --no-shift"
            )
        return replace(roles, is_shifted=True)
    inputs = arrays.get(names.find_column(arrays, ["inputids"]) or "")
    are_inputs = inputs is not None and inputs.shape == targets.shape and (inputs == targets)[targets >= 0].all()
    if are_inputs and targets.ndim > 1 and not is_clearly_positive(-signs):
        raise CalibrantError(
            "its targets are its input_ids; pass --shift if each position predicts the next, as in a causal model, or "
            "--no-shift if it predicts its own"
        )
    return roles
