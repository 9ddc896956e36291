"""A language model's documents that are not independent: copies of a text, and neighbouring windows of one.

See docs/methods.md#repeated-documents and docs/methods.md#protocols.
"""

from dataclasses import replace

import numpy as np

from calibrant._analysis.metrics import NATS, WEIGHT, Quantity, QuantityKind
from calibrant._analysis.summary.summary import ModelSummary, Summary
from calibrant._base.arrays import Array
from calibrant._core.columns import CANDIDATES_DIGEST
from calibrant._stats.intervals import kish_sample_size
from calibrant._stats.totals import document_ratio

_ROUNDING = 0.01  # the share of a text's loss that may depend on its batch, as it does in bfloat16


_LEAST_RUNS = 30  # of windows
_MAX_RUN_TOKENS = 4096  # that are scored, which is about an article


def cluster_related_documents(summary: Summary, *, in_random_order: bool) -> Summary:
    """Return the summary with related documents summed as one, in the whole and in each slice.

    Windows that were drawn `in_random_order` are independent as they stand.
    """
    clustered = summary
    done: set[str] = set()
    for name, model in summary.models.items():
        if name in done or model.sums is None:
            continue
        # Models that are paired must be clustered alike, so one of them decides for all.
        keys = model.sums.grid.keys
        paired = {
            key for key, other in summary.models.items() if other.sums and np.array_equal(other.sums.grid.keys, keys)
        }
        done |= paired
        are_windows = model.origin.settings.get("clusters") == "windows" and not in_random_order
        if (texts := _number_runs(model) if are_windows else _number_texts(model)) is not None:
            clustered = _cluster(clustered, paired, keys, texts)
    return clustered


def _cluster(summary: Summary, names: set[str], keys: Array, texts: Array) -> Summary:
    """Return the summary with these models' documents clustered. `texts` numbers the text of each of the `keys`."""
    models = {
        name: _sum_copies(model, keys, texts) if name in names else model for name, model in summary.models.items()
    }
    fields = {}
    for name, field in summary.fields.items():
        parts = {
            value: replace(part, summary=_cluster(part.summary, names, keys, texts))
            for value, part in field.parts.items()
        }
        fields[name] = replace(field, parts=parts)
    return replace(summary, models=models, fields=fields)


def _number_texts(model: ModelSummary) -> Array | None:
    """Return a number for each document that is the same for the same text, or None if none is known to be repeated.

    Only texts have checksums. Outcomes that repeat among draws have none, and stay independent.
    """
    sums = model.sums
    if sums is None or sums.labels is None or not any(name.kind is QuantityKind.CONTENT for name in sums.names):
        return None
    if Quantity(QuantityKind.CONTENT, CANDIDATES_DIGEST) in sums.names:  # Each set has its own name, so none repeats.
        return None
    kinds = (QuantityKind.CONTENT, QuantityKind.BYTES, QuantityKind.WEIGHT)
    contents = np.column_stack([sums[name] for name in sums.names if name.kind in kinds])
    _, first, index = np.unique(contents, axis=0, return_index=True, return_inverse=True)
    # Checksums are short, and may agree by chance. Copies also have the same loss, but for rounding.
    originals = first[index.ravel()]
    is_copy = np.isclose(sums[NATS], sums[NATS][originals], rtol=_ROUNDING, atol=0)
    numbers = np.arange(len(contents))
    return np.where(is_copy, originals, numbers) if (is_copy & (originals != numbers)).any() else None


def _number_runs(model: ModelSummary) -> Array | None:
    """Return a number for each window that is the same for a run of neighbours, or None if they are too few."""
    assert model.sums is not None
    count = model.sums.count
    length = min(count // _LEAST_RUNS, round(_MAX_RUN_TOKENS * count / model.tallies.observations))
    if model.sums.labels is None or length < 2:
        return None
    return np.array([(int(str(label).removeprefix("window ")) - 1) // length for label in model.sums.labels])


def _sum_copies(model: ModelSummary, keys: Array, texts: Array) -> ModelSummary:
    """Return a summary in which each copy's sums have moved to the first copy, and left the others empty."""
    assert model.sums is not None
    grid = model.sums.grid
    _, first, index = np.unique(texts[np.searchsorted(keys, grid.keys)], return_index=True, return_inverse=True)
    values = np.array([np.bincount(first[index], layer[:, 0], len(index)) for layer in grid.values])[..., None]
    sums = replace(model.sums, grid=replace(model.sums.grid, values=values))
    repetition = kish_sample_size(model.sums[WEIGHT]) / kish_sample_size(sums[WEIGHT]) if sums[WEIGHT].any() else 1.0
    if model.origin.settings.get("clusters") == "windows" and sums.labels is not None:
        # Neighbours are only partly alike, so the design effect is measured, on the log loss.
        apart, together = (document_ratio(each[NATS], each[WEIGHT]).variance for each in (model.sums, sums))
        repetition = max(together / apart, 1.0) if apart > 0 and together > 0 else 1.0
        sums = replace(sums, labels=np.array([f"the run around {label}" for label in sums.labels], object))
    return replace(model, sums=sums, repeated_documents=len(index) - len(first), repetition=repetition)
