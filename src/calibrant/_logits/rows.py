"""Chosen rows of logits, wherever they lie: their scores, their normalisers and single entries."""

from collections.abc import Mapping
from types import ModuleType

import numpy as np

from calibrant._base.arrays import Array, Column, Logits, as_array, is_tensor, log
from calibrant._base.errors import CalibrantError, first_line
from calibrant._core.breakdown import Breakdown, class_masses, pools_of
from calibrant._core.columns import Columns
from calibrant._core.fields import CodedField
from calibrant._core.grid import Grid, blocks_of
from calibrant._core.lattice import EDGES
from calibrant._core.scores import Scores
from calibrant._core.spectrum import COUNT, MASS, Spectrum
from calibrant._logits import numpy_twin
from calibrant._logits.records import GroupIndex, RowGroups, parts_of, spectra_of

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_FAR = 30  # nats of surprisal, beyond which a target is too poor an anchor for its row


def as_logits(values: Column, name: str) -> Logits:
    try:
        if is_tensor(values):
            return values if str(values.dtype).removeprefix("torch.") in _FLOATS else values.double()
        array = as_array(values)
        return array if str(array.dtype) in _FLOATS else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise CalibrantError(f"{name} must be a rectangular array of numbers ({first_line(error)})") from error


def path_for(rows: Array, *sides: Logits) -> ModuleType:
    """The compiled kernels, or the path for tensors on another device."""
    if not len(rows):
        return numpy_twin
    if any(is_tensor(logits) and logits.device.type != "cpu" for logits in sides):
        from calibrant._logits.device import operations

        return operations
    from calibrant._logits.cpu import host

    return host


def scored(
    logits: Logits,
    rows: Array,
    targets: Array,
    documents: Array | None,
    spectrum: bool,
    name: str = "logits",
    *,
    slices: Mapping[str, CodedField] | None = None,
    classes: bool = False,
) -> Scores:
    """The targets' log-probabilities, with the targets as their `text`. Each of the `slices` gets a spectrum too."""
    keys, block, folded = blocks_of(documents, len(rows))
    nowhere, slices = GroupIndex.none(len(rows)), slices if slices and spectrum else {}
    blocks, pools = GroupIndex(block, len(keys)) if spectrum else nowhere, keys[:0]
    if classes:
        pools, pool = np.unique(
            keys * 0 if documents is None else pools_of(keys, logits.shape[-1]), return_inverse=True
        )
    sorting = RowGroups(
        blocks,
        parts_of(blocks, slices) if slices and len(rows) else nowhere,
        GroupIndex(pool[block], len(pools)) if classes else nowhere,
    )
    found = path_for(rows, logits).scan(logits, rows, targets, sorting)
    refuse_bad_rows(np.isnan(found.logprob), rows, logits, name)
    breakdown = Breakdown(
        {
            key: spectra_of(field, sorting, found.coarse, keys, folded) if len(rows) else {}
            for key, field in slices.items()
        },
        class_masses(pools, found.classes) if classes else None,
    )
    columns = Columns(found.logprob, text=targets, documents=documents, class_ids=targets if classes else None)
    return Scores.of(columns, _spectrum(found.spectra, keys, folded) if spectrum else None).with_totals(
        breakdown=breakdown
    )


def _spectrum(spectra: Array, keys: Array, folded: bool) -> Spectrum:
    cells = np.flatnonzero(spectra.sum(axis=0)[:, COUNT])
    logs = log(np.ascontiguousarray(spectra.take(cells, axis=1).transpose(2, 0, 1)))
    logs[MASS] -= EDGES[cells]
    return Spectrum(Grid(keys, cells, logs, folded, logs=True), conditional=True)


def in_floats(logits: Logits) -> Array:
    """In main memory, as float32 unless they are float64."""
    if is_tensor(logits):
        logits = (logits.float() if logits.element_size() < 4 else logits).detach().cpu().numpy()
    return np.asarray(logits, np.float64 if logits.dtype == np.float64 else np.float32)


def row_at(logits: Logits, row: int) -> Logits:
    """One row by its flat number, without a copy."""
    found: Logits = logits[tuple(map(int, np.unravel_index(row, tuple(logits.shape[:-1]))))]
    return found


def entries(logits: Logits, rows: Array, ids: Array) -> Array:
    """In float64, each row's logits at its row of `ids`."""
    logits = logits[None] if logits.ndim == 1 else logits
    # NumPy 2.4 unravels a column wrongly past its first 8,192 entries, so the rows go in flat.
    index = (axis[:, None] for axis in np.unravel_index(rows, tuple(logits.shape[:-1])))
    return as_array(logits[(*index, ids.astype(np.int64))]).astype(np.float64, copy=False)


def normalisers(logits: Logits, rows: Array, columns: Columns) -> Array:
    """For each row that was `scored`, an anchor and an offset: the logit x has the log-probability x less both."""
    assert columns.text is not None
    found = np.column_stack((entries(logits, rows, columns.text[:, None])[:, 0], 0.0 - columns.logprob))
    far = np.flatnonzero(columns.logprob < -_FAR)
    for part, surprisal in numpy_twin.surprisals(logits, rows[far]):
        surprisal = as_array(surprisal)
        found[far[part], 0] = entries(logits, rows[far[part]], surprisal.argmin(axis=1)[:, None])[:, 0]
        found[far[part], 1] = surprisal.min(axis=1)
    return found


def refuse_bad_rows(bad: Array, rows: Array, logits: Logits, name: str = "logits") -> None:
    """Raise for the first row whose softmax is undefined."""
    if bad.any():
        raise CalibrantError(
            f"{name}[{where(rows[np.argmax(bad)], tuple(logits.shape))}] holds NaN or +inf, or only -inf, so it is "
            "no distribution; if the model overflowed, run it in float32 or bfloat16"
        )


def where(row: int, shape: tuple[int, ...]) -> str:
    return ", ".join(map(str, np.unravel_index(row, shape[:-1] or (1,))))
