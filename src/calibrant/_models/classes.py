"""A table's outcomes as classes."""

from dataclasses import replace

import numpy as np

from calibrant._base.arrays import keys_of
from calibrant._base.errors import CalibrantError
from calibrant._core.breakdown import Breakdown, class_masses, pools_of
from calibrant._core.scores import Scores
from calibrant._models.table import Table

_MOST_CLASSES = 1 << 20


def with_classes(batch: Scores, listing: Table | None) -> Scores:
    """The last class holds whatever the table does not list."""
    columns = batch.columns
    if listing is None or len(listing.labels) > _MOST_CLASSES or columns.probs is not None:
        raise CalibrantError(
            f"--by class needs draws, and a model that lists its classes: a classifier, a language model, or a table "
            f"of up to {_MOST_CLASSES:,} outcomes; leave it out"
        )
    assert columns.text is not None
    shares = np.append(np.exp(listing.logprob), 0.0)
    keys = np.zeros(len(batch), np.uint64) if columns.documents is None else keys_of(columns.documents)
    pools, pool = np.unique(pools_of(keys, len(shares)), return_inverse=True)
    masses = class_masses(pools, np.outer(np.bincount(pool, columns.counts), shares))
    names = np.array([*map(str, listing.labels.tolist()), "(not in the table)"], object)
    batch = batch.with_columns(class_ids=listing.find(columns.text) % len(shares))
    return batch.with_totals(breakdown=Breakdown(classes=replace(masses, names=names)))
