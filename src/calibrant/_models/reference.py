"""A model of whole outcomes against a table, whose every outcome is a target of known weight."""

import hashlib

import numpy as np

from calibrant._base.arrays import keys_of
from calibrant._core.grid import Grid
from calibrant._core.lattice import AUDIT_STARTS, audit_bucket, cell_of
from calibrant._core.reference import WORST, ExactDivergence, ReferenceId, ReferenceStats
from calibrant._core.results import Divergence
from calibrant._models.protocols import log_probs
from calibrant._models.table import Table, table_of_model

NOT_A_TABLE = "the reference of a model of whole outcomes must list its own, as a table does"


def against_table(model: object, table: Table, name: str) -> ReferenceStats:
    """Exact, and so the same whatever the data."""
    rows = np.flatnonzero(table.logprob > -np.inf)
    labels, true, listing = table.labels[rows], table.logprob[rows], table_of_model(model)
    if listing is not None and labels.dtype != listing.labels.dtype:  # one was read from a file, as text
        labels = listing.from_text(np.array(list(map(str, labels)), object))
    own, share = log_probs(model, labels), np.exp(true)
    with np.errstate(invalid="ignore"):
        terms = np.where(own > -np.inf, share * (true - own), np.inf)
    # Only a model that lists its outcomes can say which is its likeliest. Of several that tie, any will do.
    agrees = np.nan if listing is None else float(own[true == true.max()].max() == listing.logprob.max())
    whole = ExactDivergence(max(float(terms.sum()), 0.0), float(np.maximum(share - np.exp(own), 0).sum()), agrees)
    masses = np.zeros((2, 1, len(AUDIT_STARTS)))  # the model's own are in its spectrum
    masses[0, 0] = np.bincount(audit_bucket(cell_of(own)), share, len(AUDIT_STARTS))

    def divergence(at: int) -> Divergence:
        outcome = str(labels[at])[:200]
        tops = ((outcome, float(share[at])),), ((outcome, float(np.exp(own[at]))),)
        return Divergence(
            None, int(rows[at]), float(terms[at]), "", outcome, *tops, None if own[at] > -np.inf else outcome
        )

    worst = tuple(divergence(at) for at in np.lexsort((-share, -terms))[:WORST].tolist() if terms[at] > 0)
    keys = keys_of(table.labels[rows])
    identity = hashlib.sha256(np.sort(keys + true.astype(np.float32).view(np.uint32)).tobytes()).hexdigest()[:16]
    return ReferenceStats(
        ReferenceId(name, identity), Grid(np.zeros(1, np.uint64), AUDIT_STARTS, masses), worst, exact=whole
    )
