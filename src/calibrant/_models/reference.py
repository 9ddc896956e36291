"""The exact divergence of a model of whole outcomes from a reference that is a table."""

import hashlib

import numpy as np

from calibrant._base.arrays import Array, hash_labels
from calibrant._core.grid import Grid
from calibrant._core.lattice import AUDIT_STARTS, cell_to_audit_bucket, logprob_to_cell
from calibrant._core.reference import WORST_POSITIONS, ExactDivergence, ReferenceId, ReferenceStats
from calibrant._core.results import Divergence
from calibrant._models.protocols import log_probs
from calibrant._models.table import Table, table_of_model

NOT_A_TABLE = "the reference of a model of whole outcomes must list its own, as a table does"


def divergence_from_table(model: object, table: Table, name: str) -> ReferenceStats:
    """Return the KL from a table to a model. It sums over the table's outcomes, so it does not depend on any data."""
    rows = np.flatnonzero(table.logprob > -np.inf)
    labels = table.labels[rows]
    model_table = table_of_model(model)
    if model_table is not None and labels.dtype != model_table.labels.dtype:  # one was read from a file, as text
        labels = model_table.from_text(np.array(list(map(str, labels)), object))
    log_p = table.logprob[rows]
    log_q = log_probs(model, labels)
    p = np.exp(log_p)
    with np.errstate(invalid="ignore"):
        kl_terms = np.where(log_q > -np.inf, p * (log_p - log_q), np.inf)
    kl = max(float(kl_terms.sum()), 0.0)
    total_variation = float(np.maximum(p - np.exp(log_q), 0).sum())
    # Only a model that lists its outcomes can say which is its likeliest. Of several that tie, any will do.
    same_top = np.nan if model_table is None else float(log_q[log_p == log_p.max()].max() == model_table.logprob.max())
    masses = np.zeros((2, 1, len(AUDIT_STARTS)))  # the reference's, then the model's: 0, as its spectrum has them
    masses[0, 0] = np.bincount(cell_to_audit_bucket(logprob_to_cell(log_q)), p, len(AUDIT_STARTS))

    def describe(index: int) -> Divergence:
        outcome = str(labels[index])[:200]
        return Divergence(
            document=None,
            row=int(rows[index]),
            kl=float(kl_terms[index]),
            context="",
            outcome=outcome,
            reference_top=((outcome, float(p[index])),),
            model_top=((outcome, float(np.exp(log_q[index]))),),
            ruled_out=None if log_q[index] > -np.inf else outcome,
        )

    largest_terms = np.lexsort((-p, -kl_terms))[:WORST_POSITIONS].tolist()
    return ReferenceStats(
        ReferenceId(name, _checksum(table.labels[rows], log_p)),
        Grid(np.zeros(1, np.uint64), AUDIT_STARTS, masses),
        tuple(describe(index) for index in largest_terms if kl_terms[index] > 0),
        exact=ExactDivergence(kl, total_variation, same_top),
    )


def _checksum(labels: Array, logprob: Array) -> str:
    """Return a checksum of a distribution that does not depend on the order of its outcomes."""
    entries = hash_labels(labels) + logprob.astype(np.float32).view(np.uint32)
    return hashlib.sha256(np.sort(entries).tobytes()).hexdigest()[:16]
