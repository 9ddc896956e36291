"""Scores of logits, set against a reference's logits or against what was kept of them."""

import math

import numpy as np
from scipy import special

from calibrant._base.arrays import Array, Logits, as_array, mix
from calibrant._base.errors import CalibrantError
from calibrant._core.grid import Grid, blocks_of
from calibrant._core.lattice import AUDIT_STARTS
from calibrant._core.reference import (
    WORST,
    PositionDivergences,
    ReferenceDistribution,
    ReferenceId,
    ReferenceStats,
    worst_of,
)
from calibrant._core.results import Divergence
from calibrant._core.scores import Scores
from calibrant._core.spectrum import MASS
from calibrant._core.totals import Origin
from calibrant._logits.rows import entries, in_floats, normalisers, path_for, refuse_bad_rows, row_at, scored
from calibrant._logits.sketches import by_sketch

_SHOWN = 3  # of each side's likeliest outcomes
_CHECKED = 32
_LITTLE = 1e-3  # of a position's mass
_WIDER = (
    "The model has {:,} outputs and the reference {:,}. The extra ones were taken for padding, and any probability "
    "that the model gives them adds to its KL."
)
_NARROWER = (
    "The model has {:,} outputs and the reference {:,}. The extra ones were taken for padding: they are left out, and "
    "the reference is renormalised."
)
_HEAVY = "At some positions that padding holds over {:.1%} of the probability."


def against(
    batch: Scores, logits: Logits, rows: Array, reference: "Logits | ReferenceDistribution", reference_id: ReferenceId
) -> Scores:
    """`batch` is what `scored` made of these rows."""
    widths = (
        logits.shape[-1],
        int(reference.width[0]) if isinstance(reference, ReferenceDistribution) else reference.shape[-1],
    )
    found = normalisers(logits, rows, batch.columns)
    keys, block, folded = blocks_of(batch.columns.documents, len(rows))
    blocks = (np.zeros_like(block), 0) if batch.spectrum is None else (block, len(keys))
    true: Logits | ReferenceDistribution
    if isinstance(reference, ReferenceDistribution) and reference.ids is not None:
        true, (gaps, observed, beyond) = reference, by_sketch(reference, logits, found, *blocks)
    else:
        whole = _unclipped(reference, logits, found) if isinstance(reference, ReferenceDistribution) else reference
        true, (gaps, observed, beyond) = whole[..., : min(widths)], _exactly(whole, logits, rows, batch, found, *blocks)
    padding = np.maximum(_beyond(logits, rows, batch, widths[1], "logits"), beyond).max(initial=0.0)
    if padding > _LITTLE and not isinstance(reference, ReferenceDistribution):
        raise CalibrantError(
            f"the logits have {widths[0]:,} outcomes and the reference's have {widths[1]:,}, and the extra ones are "
            "too likely to be padding; give a reference over the same outcomes"
        )
    masses = np.zeros((2, len(keys), 0))
    if batch.spectrum is not None and len(rows):
        masses = np.stack((observed, np.exp(batch.spectrum.grid.by_bucket(AUDIT_STARTS)[MASS])))
    shown = _for_one_position(gaps)
    worst = worst_of(_divergence(at, rows, true, logits, batch, shown[at]) for at in _worst_rows(shown))
    checksum = 0 if isinstance(reference, ReferenceDistribution) else _checksum(reference, rows, _targets(batch))
    standing = ReferenceStats(
        reference_id, Grid(keys, AUDIT_STARTS[: masses.shape[2]], masses, folded), worst, checksum
    )
    notes = [] if widths[0] == widths[1] else [(_WIDER if widths[0] > widths[1] else _NARROWER).format(*widths)]
    notes += [_HEAVY.format(share) for share in (0.1, 0.01, _LITTLE) if padding > share][:1]
    return batch.with_columns(divergences=gaps).with_totals(reference=standing).merge_origin(Origin(tuple(notes)))


def _targets(batch: Scores) -> Array:
    assert batch.columns.text is not None
    return batch.columns.text


def _exactly(
    whole: Logits, logits: Logits, rows: Array, batch: Scores, found: Array, block: Array, blocks: int
) -> tuple[PositionDivergences, Array, Array]:
    """As `by_sketch`, from the whole of the reference's logits."""
    width, beyond = logits.shape[-1], np.zeros(len(rows))
    targets = np.minimum(_targets(batch), whole.shape[-1] - 1)
    if whole.shape[-1] > width:
        beyond = _beyond(whole, rows, scored(whole, rows, targets, None, False, "reference"), width, "reference")
    diverge = path_for(rows, whole, logits).diverge
    (kl, variation, agrees), masses = diverge(whole[..., :width], logits, rows, targets, found, block, blocks)
    refuse_bad_rows(np.isnan(kl), rows, whole, "reference")
    return PositionDivergences(kl, variation, agrees > 0), masses, beyond


def _beyond(logits: Logits, rows: Array, batch: Scores, width: int, name: str) -> Array:
    """The mass of scored rows past their first `width` outcomes."""
    if logits.shape[-1] <= width:
        return np.zeros(len(rows))
    first = scored(logits[..., :width], rows, np.minimum(_targets(batch), width - 1), None, False, name)
    part, whole = (
        normalisers(*side).sum(axis=1)
        for side in ((logits[..., :width], rows, first.columns), (logits, rows, batch.columns))
    )
    return np.asarray(-np.expm1(part - whole))


def _for_one_position(gaps: PositionDivergences) -> Array:
    """From a sketch, the steady estimate of KL, but where the unbiased one is too far from it for noise."""
    if gaps.steady_kl is None or gaps.noise is None:
        return gaps.kl
    with np.errstate(invalid="ignore"):
        return np.where((gaps.kl - gaps.steady_kl) ** 2 > 25 * gaps.noise, gaps.kl, gaps.steady_kl)


def _unclipped(kept: ReferenceDistribution, logits: Logits, found: Array) -> Array:
    """Its logits. Under any floor, the reference is taken to be as near to the model as it can be."""
    if kept.floor is None:
        return kept.values
    values, width = kept.values.copy(), min(logits.shape[-1], kept.values.shape[-1])
    for row, own, normaliser, floor in zip(values, logits, found.sum(axis=1), kept.floor, strict=True):
        np.copyto(
            row[:width], np.minimum(as_array(own[:width]) - normaliser, floor), "same_kind", np.isneginf(row[:width])
        )
    return values


def _checksum(logits: Logits, rows: Array, targets: Array) -> int:
    """Of each row's logits for its target and for a spread of other outcomes."""
    width, total = logits.shape[-1], 0
    spread = np.linspace(0, width - 1, np.clip(width // 8, 1, _CHECKED), dtype=np.int64)
    for ids in (np.minimum(targets, width - 1)[:, None], np.broadcast_to(spread, (len(rows), len(spread)))):
        total += int(mix(entries(logits, rows, ids).view(np.uint64) + ids.astype(np.uint64)).sum())
    return total % 2**64


def _worst_rows(kl: Array) -> list[int]:
    least = np.partition(kl, -WORST)[-WORST] if len(kl) > WORST else 0.0
    rows = np.flatnonzero((kl >= least) & (kl > 0))
    return list(rows[np.argsort(-kl[rows], kind="stable")[:WORST]].tolist())


def _row(logits: Logits, row: int) -> Array:
    """Its log-probabilities, to the precision of its own type or of float32."""
    values = row_at(logits, row) if logits.ndim > 1 else logits
    with np.errstate(over="ignore"):
        return np.asarray(special.log_softmax(in_floats(values)))


def _likeliest(logprob: Array, ids: Array | None) -> tuple[tuple[str, float], ...]:
    left, found = logprob.copy(), list[tuple[str, float]]()
    while len(found) < _SHOWN and left[at := left.argmax()] > -np.inf:
        found.append((str(at if ids is None else ids[at]), math.exp(left[at])))
        left[at] = -np.inf
    return tuple(found)


def _divergence(
    at: int, rows: Array, true: "Logits | ReferenceDistribution", logits: Logits, batch: Scores, kl: float
) -> Divergence:
    """With outcomes by their ids."""
    own, columns, ids = _row(logits, rows[at]), batch.columns, None
    if isinstance(true, ReferenceDistribution):
        assert true.ids is not None
        used = (true.ids[at] >= 0) & (true.ids[at] < len(own))
        theirs, ids = true.values[at, used], true.ids[at, used]
    else:
        theirs = _row(true, rows[at])
    ruled_out = None
    if kl == np.inf:
        excluded = np.where((own[: len(theirs)] if ids is None else own[ids]) < -3e38, theirs, -np.inf)
        ruled_out = next((outcome for outcome, _ in _likeliest(excluded, ids)), None)
    document = None if columns.documents is None else str(columns.documents[at])[:200]
    tops = _likeliest(theirs, ids), _likeliest(own, None)
    return Divergence(document, at, float(kl), "", str(_targets(batch)[at]), *tops, ruled_out)
