"""A language model's repeated documents, which are no new evidence (docs/methods.md#repeated-documents)."""

from dataclasses import replace

import numpy as np

from calibrant._analysis.metrics import NATS, WEIGHT, QuantityKind
from calibrant._analysis.summary.summary import ModelSummary, Summary
from calibrant._base.arrays import Array
from calibrant._stats.intervals import kish_sample_size

_ROUNDING = 0.01  # the share of a text's loss that may depend on its batch, as it does in bfloat16


def cluster_repeated_documents(summary: Summary) -> Summary:
    """Return the summary with all the copies of a text summed as one document, in the whole and in each slice."""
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
        if (texts := _number_texts(model)) is not None:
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
    kinds = (QuantityKind.CONTENT, QuantityKind.BYTES, QuantityKind.WEIGHT)
    contents = np.column_stack([sums[name] for name in sums.names if name.kind in kinds])
    _, first, index = np.unique(contents, axis=0, return_index=True, return_inverse=True)
    # Checksums are short, and may agree by chance. Copies also have the same loss, but for rounding.
    originals = first[index.ravel()]
    is_copy = np.isclose(sums[NATS], sums[NATS][originals], rtol=_ROUNDING, atol=0)
    numbers = np.arange(len(contents))
    return np.where(is_copy, originals, numbers) if (is_copy & (originals != numbers)).any() else None


def _sum_copies(model: ModelSummary, keys: Array, texts: Array) -> ModelSummary:
    """Return a summary in which each copy's sums have moved to the first copy, and left the others empty."""
    assert model.sums is not None
    grid = model.sums.grid
    _, first, index = np.unique(texts[np.searchsorted(keys, grid.keys)], return_index=True, return_inverse=True)
    values = np.array([np.bincount(first[index], layer[:, 0], len(index)) for layer in grid.values])[..., None]
    sums = replace(model.sums, grid=replace(model.sums.grid, values=values))
    return replace(
        model,
        sums=sums,
        repeated_documents=len(index) - len(first),
        repetition=kish_sample_size(model.sums[WEIGHT]) / kish_sample_size(sums[WEIGHT]) if sums[WEIGHT].any() else 1.0,
    )
