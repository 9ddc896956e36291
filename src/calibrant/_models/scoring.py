"""Scoring any model on held-out outcomes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from calibrant._arrays import Seed, as_labels, encode
from calibrant._errors import CalibrantError
from calibrant._losses import LossLike, exponents
from calibrant._models.protocol import log_probs
from calibrant._models.sampled import sampled_spectrum
from calibrant._scores import Origin, Scores
from calibrant._spectrum import Spectrum


def score(
    model: Any,
    outcomes: Any,
    *,
    counts: Any = None,
    probs: Any = None,
    documents: Any = None,
    spectrum: bool = True,
    samples: int | None = None,
    rng: Seed = 0,
    losses: LossLike | Iterable[LossLike] = (),
) -> Scores:
    """What `model` says about `outcomes`, with its spectrum where it can give one.

    `counts`, `probs` and `documents` are as in `Scores`. A model that has `sample` but no `spectrum` has its spectrum
    estimated from `samples` draws, seeded by `rng`; giving `samples` asks for that of any model. For a language model
    from `calibrant.hf`, each outcome is a text and each of its tokens is an observation. Name in `losses` any
    non-local loss that you will evaluate on a language model, or on a table's saved scores.

    >>> from calibrant import Table
    >>> score(Table(["a", "b"], [3, 1]), ["a", "b"], counts=[70, 30])
    Scores(2 rows, with a spectrum)
    """
    outcomes = list(outcomes) if isinstance(outcomes, Iterator) else outcomes
    labels = as_labels(outcomes, "outcomes")
    if not len(labels):
        raise CalibrantError("there are no outcomes to score; give at least one")
    if hasattr(model, "_score_tokens"):
        if counts is not None or probs is not None:
            raise CalibrantError(
                "a language model scores documents token by token, without counts or probs; give texts"
            )
        tokens: Scores = model._score_tokens(labels, documents, spectrum, losses)
        return tokens
    logprob = log_probs(model, outcomes)
    labels = model._judged(labels) if hasattr(model, "_judged") else labels
    texts = labels.dtype == object and set(map(type, labels)) == {str}
    nbytes = list(map(len, map(encode, labels))) if texts else None
    scores = Scores(logprob, counts=counts, probs=probs, documents=documents, nbytes=nbytes, text=labels)
    scores._origin = model._origin() if hasattr(model, "_origin") else Origin()
    scores._spectrum = found = _spectrum_of(model, samples, rng) if spectrum else None
    for k in exponents(losses):
        if found and found._listed:
            scores._columns[f"power:{k}"] = np.full(len(scores), np.exp(k * found._listed[1]).sum())
    return scores


def _spectrum_of(model: Any, samples: int | None, rng: Seed) -> Spectrum | None:
    if hasattr(model, "_sampled_spectrum"):
        own: Spectrum = model._sampled_spectrum(samples, rng)
        return own
    if hasattr(model, "spectrum") and (samples is None or not hasattr(model, "sample")):
        found = model.spectrum()
        if not isinstance(found, Spectrum):
            raise CalibrantError(f"{type(model).__name__}.spectrum() must return a Spectrum; see Spectrum.of")
        return found
    if hasattr(model, "sample"):
        return sampled_spectrum(model, rng=rng) if samples is None else sampled_spectrum(model, samples, rng)
    return None
