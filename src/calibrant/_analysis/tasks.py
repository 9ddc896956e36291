"""What kind of model some scores are of, which sets the words of a result and the meaning of a percentage."""

import numpy as np

from calibrant._analysis.summary.summary import ModelSummary
from calibrant._core.provenance import Task
from calibrant._core.spectrum import COUNT

_MAX_CLASSES = 10_000  # Logits of more outcomes, from an unknown model, may well be a language model's.


def find_task(model: ModelSummary) -> Task:
    """Return the task that the scores are known to be of, or else "scores"."""
    origin, spectrum = model.origin, model.spectrum
    if origin.task is not None:
        return origin.task
    if origin.words or "first_tokens" in origin.settings:
        return "strings"
    if predicts_tokens(model) or origin.from_server:
        return "language model"
    if spectrum is None or not spectrum.conditional:
        return "strings" if spectrum is not None and "nbytes" in model.layout else "scores"
    classes = model.totals.breakdown.classes
    has_few_outcomes = np.exp(spectrum.grid.values[COUNT]).sum() / model.tallies.weight <= _MAX_CLASSES
    is_named = classes is not None and classes.names is not None
    return "classifier" if is_named or (has_few_outcomes and not model.has_documents) else "scores"


def predicts_tokens(model: ModelSummary) -> bool:
    """Return whether the scores are known to be of tokens: a language model's own, or documents of so many bytes."""
    return "protocol" in model.origin.settings or (model.spectrum is None and {"nbytes", "documents"} <= model.layout)


def is_classifier(model: ModelSummary) -> bool:
    """Return whether each of the scores is known to be of one choice among classes or items."""
    return find_task(model) in ("classifier", "recommender")
