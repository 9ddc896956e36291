"""Scoring and reading chosen rows of logits, on whichever device they lie."""

from collections.abc import Mapping
from itertools import islice
from types import ModuleType

import numpy as np

from calibrant._base.arrays import Array, Column, Logits, as_array, factorise, find_runs, is_tensor, log
from calibrant._base.errors import CalibrantError, first_line
from calibrant._core.breakdown import Breakdown, assign_pools, make_bucket_grid, make_class_masses
from calibrant._core.columns import BRIER, RANK_STATISTICS, Columns
from calibrant._core.fields import CodedField
from calibrant._core.grid import Grid, assign_blocks
from calibrant._core.lattice import EDGES
from calibrant._core.scores import Scores
from calibrant._core.spectrum import COUNT, MASS, Spectrum
from calibrant._logits import numpy_twin
from calibrant._logits.records import GroupIndex, RowGroups

_FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
_MAX_JOINT_STRATA = 1 << 14  # each of which takes about 1.5 kB
_MAX_ANCHOR_SURPRISAL = 30  # A target of more nats than this is too poor an anchor for its row.


def as_logits(values: Column, name: str) -> Logits:
    """Return an array or a tensor of floats. One that already holds floats is not copied, unless Apple's GPU has it."""
    try:
        if is_tensor(values):
            if values.device.type == "mps":  # Apple's GPUs have no float64, and some releases wrap integer sums there.
                values = values.cpu()
            return values if str(values.dtype).removeprefix("torch.") in _FLOAT_TYPES else values.double()
        array = as_array(values)
        return array if str(array.dtype) in _FLOAT_TYPES else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise CalibrantError(f"{name} must be a rectangular array of numbers ({first_line(error)})") from error


def choose_implementation(rows: Array, *arrays: Logits) -> ModuleType:
    """Return the module that works on these logits: `device.operations` if any is on a device, or else `cpu.host`.

    With no rows it is `numpy_twin`.
    """
    if not len(rows):
        return numpy_twin
    if any(is_tensor(logits) and logits.device.type != "cpu" for logits in arrays):
        from calibrant._logits.device import operations

        return operations
    from calibrant._logits.cpu import host

    return host


def score_rows(
    logits: Logits,
    rows: Array,
    targets: Array,
    *,
    documents: Array | None = None,
    weights: Array | None = None,
    ranks: bool = False,
    spectrum: bool = False,
    slices: Mapping[str, CodedField] | None = None,
    by_class: bool = False,
    name: str = "logits",
) -> Scores:
    """Return the scores of one target in each of the rows. Their `text` column holds the targets' ids.

    Rows with sample `weights` must have documents. With `ranks` they get the statistics that metrics are found from.
    With `spectrum`, each of the slices gets a spectrum too. `name` is what an error calls the logits.
    """
    block_keys, block_codes, folded = assign_blocks(documents, len(rows))
    slices = slices if slices and spectrum else {}
    ungrouped = GroupIndex.empty(len(rows))
    blocks = GroupIndex(block_codes, len(block_keys)) if spectrum else ungrouped
    strata = _stratify(blocks, slices) if slices and len(rows) else ungrouped
    # The fields' combinations can be as many as the rows. Each field then has a pass of its own.
    is_field_by_field = len(slices) > 1 and strata.n_groups > _MAX_JOINT_STRATA
    if is_field_by_field:
        strata = _stratify(blocks, dict(islice(slices.items(), 1)))
    pools = ungrouped
    if by_class:
        pool_of_block = assign_pools(block_keys, logits.shape[-1], documents)
        pool_keys, pool_codes = np.unique(pool_of_block, return_inverse=True)
        pools = GroupIndex(pool_codes[block_codes], len(pool_keys))
    groups = RowGroups(blocks, strata, pools, weights if spectrum or by_class else None)

    result = choose_implementation(rows, logits).scan(logits, rows, targets, groups, ranks=ranks)
    refuse_bad_rows(np.isnan(result.logprob), rows, logits, name)

    slice_spectra: dict[str, dict[str, Grid]] = {}
    bucket_sums = result.bucket_sums
    for field_name, field in slices.items():
        if is_field_by_field and slice_spectra:
            groups = groups._replace(strata=_stratify(blocks, {field_name: field}), pools=ungrouped)
            bucket_sums = (
                choose_implementation(rows, logits).scan(logits, rows, targets, groups, ranks=False).bucket_sums
            )
        slice_spectra[field_name] = (
            _sum_strata_by_slice(field, groups, bucket_sums, block_keys, folded) if len(rows) else {}
        )
    breakdown = Breakdown(slice_spectra, make_class_masses(pool_keys, result.class_sums) if by_class else None)
    columns = Columns(
        result.logprob,
        text=targets,
        documents=documents,
        sample_weights=weights,
        statistics={} if result.ranks is None else name_rank_statistics(result.ranks, logits.shape[-1]),
        class_ids=targets if by_class else None,
    )
    scores = Scores.of(columns, _build_spectrum(result.spectra, block_keys, folded) if spectrum else None)
    return scores.with_totals(breakdown=breakdown)


def name_rank_statistics(ranks: Array, outcomes: int) -> dict[str, Array]:
    """Return the columns of `ScanResult.ranks` by name. As in scikit-learn, two classes have half the Brier score."""
    statistics = dict(zip(RANK_STATISTICS, np.ascontiguousarray(ranks.T), strict=True))
    return statistics | {BRIER: statistics[BRIER] / 2} if outcomes == 2 else statistics


def _stratify(blocks: GroupIndex, slices: Mapping[str, CodedField]) -> GroupIndex:
    """Return a group for each combination of a block and the fields' values that occurs, numbered block by block."""
    strata = blocks
    for values, codes in slices.values():
        combinations, stratum_codes = factorise(strata.codes * len(values) + codes)
        strata = GroupIndex(stratum_codes, len(combinations))
    return strata


def _sum_strata_by_slice(
    field: CodedField, groups: RowGroups, bucket_sums: Array, block_keys: Array, folded: bool
) -> dict[str, Grid]:
    """Return the spectrum of each of a field's values, by block and bucket, from the sums of its strata."""
    pair_of_stratum = np.empty(groups.strata.n_groups, np.int64)  # A pair is a value and a block, as one number.
    pair_of_stratum[groups.strata.codes] = field.codes * len(block_keys) + groups.blocks.codes
    order = np.argsort(pair_of_stratum, kind="stable")
    pair_starts, _ = find_runs(pair_of_stratum[order])
    sums = bucket_sums[order]
    if len(pair_starts) < len(order):
        sums = np.add.reduceat(sums, pair_starts)
    value_codes, block_codes = np.divmod(pair_of_stratum[order][pair_starts], len(block_keys))
    spectra = {}
    for start, size in zip(*find_runs(value_codes), strict=True):
        pairs = slice(start, start + size)
        value = field.values[value_codes[start]]
        spectra[value] = make_bucket_grid(block_keys[block_codes[pairs]], sums[pairs].swapaxes(0, 1), folded)
    return spectra


def _build_spectrum(spectra: Array, block_keys: Array, folded: bool) -> Spectrum:
    """Return `ScanResult.spectra` as a spectrum, which holds logs and only the cells that are occupied."""
    cells = np.flatnonzero(spectra.sum(axis=0)[:, COUNT])
    logs = log(np.ascontiguousarray(spectra.take(cells, axis=1).transpose(2, 0, 1)))
    logs[MASS] -= EDGES[cells]
    return Spectrum(Grid(block_keys, cells, logs, folded, logs=True), conditional=True)


def to_numpy_floats(logits: Logits) -> Array:
    """Return logits as an array in main memory, in float32 unless they are float64."""
    if is_tensor(logits):
        logits = (logits.float() if logits.element_size() < 4 else logits).detach().cpu().numpy()
    return np.asarray(logits, np.float64 if logits.dtype == np.float64 else np.float32)


def take_row(logits: Logits, row: int) -> Logits:
    """Return a view of the row with this flat index."""
    index = tuple(map(int, np.unravel_index(row, tuple(logits.shape[:-1]))))
    view: Logits = logits[index]
    return view


def gather_logits(logits: Logits, rows: Array, ids: Array) -> Array:
    """Return each row's logits for its own outcomes, in float64. `ids` and the result are shaped (rows, entries)."""
    logits = logits[None] if logits.ndim == 1 else logits
    # NumPy 2.4 unravels a column wrongly past its first 8,192 entries, so the rows go in flat.
    index = (axis[:, None] for axis in np.unravel_index(rows, tuple(logits.shape[:-1])))
    return as_array(logits[(*index, ids.astype(np.int64))]).astype(np.float64, copy=False)


def recover_normalisers(logits: Logits, rows: Array, columns: Columns) -> Array:
    """Return each row's anchor and offset, shaped (rows, 2). The logit x has the log-probability (x - anchor) - offset.

    `columns` are from `score_rows`. A target's logit and surprisal are such a pair, so few rows need another pass.
    Those whose target is very unlikely get the logit and the surprisal of their likeliest outcome.
    """
    assert columns.text is not None
    target_logits = gather_logits(logits, rows, columns.text[:, None])[:, 0]
    normalisers = np.column_stack((target_logits, 0.0 - columns.logprob))
    unlikely = np.flatnonzero(columns.logprob < -_MAX_ANCHOR_SURPRISAL)
    for chunk, surprisal in numpy_twin.iterate_surprisals(logits, rows[unlikely]):
        surprisal = as_array(surprisal)
        redone = unlikely[chunk]
        normalisers[redone, 0] = gather_logits(logits, rows[redone], surprisal.argmin(axis=1)[:, None])[:, 0]
        normalisers[redone, 1] = surprisal.min(axis=1)
    return normalisers


def refuse_bad_rows(bad: Array, rows: Array, logits: Logits, name: str = "logits") -> None:
    """Refuse the logits if `bad` marks any row as having no softmax, and name the first such row."""
    if bad.any():
        raise CalibrantError(
            f"{name}[{format_index(rows[np.argmax(bad)], tuple(logits.shape))}] holds NaN or +inf, or only -inf, so it "
            "is no distribution; if the model overflowed, run it in float32 or bfloat16"
        )


def format_index(row: int, logits_shape: tuple[int, ...]) -> str:
    """Return a row's flat index as a user would write it between brackets, such as "2, 17"."""
    return ", ".join(map(str, np.unravel_index(row, logits_shape[:-1] or (1,))))
