"""How far a model's logits are from a reference's logits, or from what was kept of those.

`normalisers` has a pair (anchor, offset) for each row, whose sum is its logsumexp. Padding is the outcomes that only
the wider of the two models has.
"""

import math

import numpy as np
from scipy import special

from calibrant._base.arrays import Array, Logits, as_array, splitmix64
from calibrant._base.errors import CalibrantError
from calibrant._core.grid import Grid, assign_blocks
from calibrant._core.lattice import AUDIT_STARTS
from calibrant._core.reference import (
    WORST_POSITIONS,
    PositionDivergences,
    ReferenceDistribution,
    ReferenceId,
    ReferenceStats,
    select_worst_positions,
)
from calibrant._core.results import Divergence
from calibrant._core.scores import Scores
from calibrant._core.spectrum import MASS
from calibrant._core.totals import Origin
from calibrant._logits.records import GroupIndex
from calibrant._logits.rows import (
    choose_implementation,
    gather_logits,
    recover_normalisers,
    refuse_bad_rows,
    score_rows,
    take_row,
    to_numpy_floats,
)
from calibrant._logits.sketches import compare_with_sketch

_TOP_OUTCOMES = 3  # This many of each side's likeliest outcomes are shown at a position.
_CHECKSUM_OUTCOMES = 32
_MAX_PADDING_MASS = 1e-3  # Outcomes with more probability than this at a position are not mere padding.
_WIDER_MODEL_NOTE = (
    "The model has {:,} outputs and the reference {:,}. The extra ones were taken for padding, and any probability "
    "that the model gives them adds to its KL."
)
_NARROWER_MODEL_NOTE = (
    "The model has {:,} outputs and the reference {:,}. The extra ones were taken for padding: they are left out, and "
    "the reference is renormalised."
)
_HEAVY_PADDING_NOTE = "At some positions that padding holds over {:.1%} of the probability."


def add_divergences(
    scores: Scores, logits: Logits, rows: Array, reference: "Logits | ReferenceDistribution", reference_id: ReferenceId
) -> Scores:
    """Return the scores with the model's divergence from a reference added, at each position and in total.

    `scores` are those of these rows of the logits, with the targets' ids still in their `text` column.
    """
    width = logits.shape[-1]
    normalisers = recover_normalisers(logits, rows, scores.columns)
    block_keys, block_codes, folded = assign_blocks(scores.columns.documents, len(rows))
    blocks = GroupIndex.empty(len(rows)) if scores.spectrum is None else GroupIndex(block_codes, len(block_keys))

    was_kept = isinstance(reference, ReferenceDistribution)
    if isinstance(reference, ReferenceDistribution):
        reference_width = int(reference.width[0])
        checksum = 0
        reference_logprob = reference.logprob
        if reference.ids is None:
            reference = _restore_logits(reference, logits, normalisers)
    else:
        reference_width = reference.shape[-1]
        checksum = _compute_checksum(reference, rows, _target_ids(scores))
        reference_logprob = _score_reference(reference, rows, _target_ids(scores))

    if isinstance(reference, ReferenceDistribution):
        divergences, observed, reference_padding = compare_with_sketch(reference, logits, normalisers, blocks)
    else:
        divergences, observed, reference_padding = _compare_exactly(
            reference, logits, rows, scores=scores, normalisers=normalisers, blocks=blocks
        )
        reference = reference[..., : min(width, reference_width)]

    model_padding = _measure_padding(logits, rows, scores, width=reference_width, name="logits")
    padding_mass = np.maximum(model_padding, reference_padding).max(initial=0.0)
    # What a language model gives to outputs that its reference lacks adds to its KL, and so needs no refusal.
    doubtful_mass = reference_padding.max(initial=0.0) if was_kept else padding_mass
    if doubtful_mass and reference_id.sketch:
        doubtful_mass = np.median(reference_padding)  # The estimate at any one position is too noisy to refuse on.
    if doubtful_mass > _MAX_PADDING_MASS:
        raise CalibrantError(
            f"the logits have {width:,} outcomes and the reference's have {reference_width:,}, and the extra ones are "
            "too likely to be padding; give a reference over the same outcomes"
        )

    masses = np.zeros((2, len(block_keys), 0))
    if scores.spectrum is not None and len(rows):
        expected = np.exp(scores.spectrum.grid.by_bucket(AUDIT_STARTS)[MASS])
        masses = np.stack((observed, expected))
    kl = _choose_position_kl(divergences)
    worst = select_worst_positions(
        _describe_position(index, rows, reference, logits=logits, scores=scores, kl=kl[index])
        for index in _find_worst_positions(kl)
    )
    grid = Grid(block_keys, AUDIT_STARTS[: masses.shape[2]], masses, folded)
    stats = ReferenceStats(reference_id, grid, worst, checksum)
    origin = Origin(_describe_padding(width, reference_width, padding_mass))
    divergences = divergences._replace(reference_logprob=reference_logprob)
    return scores.with_columns(divergences=divergences).with_totals(reference=stats).merge_origin(origin)


def _score_reference(reference: Logits, rows: Array, targets: Array) -> Array:
    """Return the reference's log-probability of each target, which is -inf for one past its outcomes."""
    is_known = targets < reference.shape[-1]
    return np.where(is_known, score_rows(reference, rows, targets * is_known, name="reference").logprob, -np.inf)


def _target_ids(scores: Scores) -> Array:
    assert scores.columns.text is not None
    return scores.columns.text


def _restore_logits(reference: ReferenceDistribution, logits: Logits, normalisers: Array) -> Array:
    """Return the logits of a reference that was kept whole.

    If it was saved with a floor, all that is known of a value under that is the bound. Such a value is taken to be as
    near to the model's log-probability as the bound allows.
    """
    if reference.floor is None:
        return reference.values
    values = reference.values.copy()
    width = min(logits.shape[-1], values.shape[-1])
    for row, model_row, logsumexp, floor in zip(values, logits, normalisers.sum(axis=1), reference.floor, strict=True):
        nearest = np.minimum(as_array(model_row[:width]) - logsumexp, floor)
        np.copyto(row[:width], nearest, where=np.isneginf(row[:width]))
    return values


def _compute_checksum(logits: Logits, rows: Array, targets: Array) -> int:
    """Return a checksum of each row's logits for its target and for some evenly spaced outcomes."""
    width = logits.shape[-1]
    target_ids = np.minimum(targets, width - 1)[:, None]
    spaced_ids = np.linspace(0, width - 1, np.clip(width // 8, 1, _CHECKSUM_OUTCOMES), dtype=np.int64)
    total = 0
    for ids in (target_ids, np.broadcast_to(spaced_ids, (len(rows), len(spaced_ids)))):
        total += int(splitmix64(gather_logits(logits, rows, ids).view(np.uint64) + ids.astype(np.uint64)).sum())
    return total % 2**64


def _compare_exactly(
    reference: Logits, logits: Logits, rows: Array, *, scores: Scores, normalisers: Array, blocks: GroupIndex
) -> tuple[PositionDivergences, Array, Array]:
    """Return what `compare_with_sketch` estimates, computed from all of the reference's logits."""
    width = logits.shape[-1]
    targets = np.minimum(_target_ids(scores), reference.shape[-1] - 1)
    padding_mass = np.zeros(len(rows))
    if reference.shape[-1] > width:
        reference_scores = score_rows(reference, rows, targets, name="reference")
        padding_mass = _measure_padding(reference, rows, reference_scores, width=width, name="reference")
    (kl, total_variation, agrees), masses = choose_implementation(rows, reference, logits).measure_divergence(
        reference[..., :width], logits, rows, targets=targets, normalisers=normalisers, blocks=blocks
    )
    refuse_bad_rows(np.isnan(kl), rows, reference, "reference")
    return PositionDivergences(kl, total_variation, agrees > 0), masses, padding_mass


def _measure_padding(logits: Logits, rows: Array, scores: Scores, *, width: int, name: str) -> Array:
    """Return each row's probability beyond its first `width` outcomes. `scores` are those of the whole rows."""
    if logits.shape[-1] <= width:
        return np.zeros(len(rows))
    truncated = logits[..., :width]
    truncated_scores = score_rows(truncated, rows, np.minimum(_target_ids(scores), width - 1), name=name)
    truncated_logsumexp = recover_normalisers(truncated, rows, truncated_scores.columns).sum(axis=1)
    logsumexp = recover_normalisers(logits, rows, scores.columns).sum(axis=1)
    return np.asarray(-np.expm1(truncated_logsumexp - logsumexp))


def _describe_padding(width: int, reference_width: int, padding_mass: float) -> tuple[str, ...]:
    """Return the notes for a model and a reference with different numbers of outcomes."""
    notes = []
    if width != reference_width:
        template = _WIDER_MODEL_NOTE if width > reference_width else _NARROWER_MODEL_NOTE
        notes.append(template.format(width, reference_width))
    for threshold in (0.1, 0.01, _MAX_PADDING_MASS):
        if padding_mass > threshold:
            notes.append(_HEAVY_PADDING_NOTE.format(threshold))
            break
    return tuple(notes)


def _choose_position_kl(divergences: PositionDivergences) -> Array:
    """Return the best figure for the KL at each single position.

    A sketch gives two estimates. The one of low variance is used, unless the unbiased one is over five standard errors
    from it.
    """
    if divergences.steady_kl is None or divergences.noise is None:
        return divergences.kl
    with np.errstate(invalid="ignore"):
        disagree = (divergences.kl - divergences.steady_kl) ** 2 > 25 * divergences.noise
    return np.where(disagree, divergences.kl, divergences.steady_kl)


def _find_worst_positions(kl: Array) -> list[int]:
    """Return the indices of the few highest positive KLs, highest first."""
    threshold = np.partition(kl, -WORST_POSITIONS)[-WORST_POSITIONS] if len(kl) > WORST_POSITIONS else 0.0
    candidates = np.flatnonzero((kl >= threshold) & (kl > 0))
    return list(candidates[np.argsort(-kl[candidates], kind="stable")[:WORST_POSITIONS]].tolist())


def _describe_position(
    index: int, rows: Array, reference: "Logits | ReferenceDistribution", *, logits: Logits, scores: Scores, kl: float
) -> Divergence:
    """Return what the report shows of the position `rows[index]`, with its outcomes named by their ids."""
    log_q = _log_softmax_row(logits, rows[index])
    if isinstance(reference, ReferenceDistribution):
        assert reference.ids is not None
        is_used = (reference.ids[index] >= 0) & (reference.ids[index] < len(log_q))
        ids = reference.ids[index, is_used]
        log_p = reference.values[index, is_used]
    else:
        ids = None
        log_p = _log_softmax_row(reference, rows[index])
    ruled_out = None
    if kl == np.inf:  # Name the reference's likeliest outcome among those that the model rules out.
        matching_log_q = log_q[: len(log_p)] if ids is None else log_q[ids]
        impossible = _list_likeliest(np.where(matching_log_q < -3e38, log_p, -np.inf), ids)
        ruled_out = impossible[0][0] if impossible else None
    documents = scores.columns.documents
    return Divergence(
        document=None if documents is None else str(documents[index])[:200],
        row=index,
        kl=float(kl),
        context="",
        outcome=str(_target_ids(scores)[index]),
        reference_top=_list_likeliest(log_p, ids),
        model_top=_list_likeliest(log_q, None),
        ruled_out=ruled_out,
    )


def _log_softmax_row(logits: Logits, row: int) -> Array:
    """Return one row's log-probabilities, in float32 unless the logits are float64."""
    values = take_row(logits, row) if logits.ndim > 1 else logits
    with np.errstate(over="ignore"):
        return np.asarray(special.log_softmax(to_numpy_floats(values)))


def _list_likeliest(logprob: Array, ids: Array | None) -> tuple[tuple[str, float], ...]:
    """Return the id and the probability of the few likeliest outcomes. Without `ids`, an outcome's index is its id."""
    remaining = logprob.copy()
    likeliest = []
    for _ in range(_TOP_OUTCOMES):
        best = remaining.argmax()
        if not remaining[best] > -np.inf:
            break
        likeliest.append((str(best if ids is None else ids[best]), math.exp(remaining[best])))
        remaining[best] = -np.inf
    return tuple(likeliest)
