"""Repairing a model's calibration, with a certificate."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from calibrant._arrays import Array, Seed, as_labels, log, own_stream
from calibrant._errors import CalibrantError, check_fraction, check_whole, quote
from calibrant._models.calibration import partitions
from calibrant._models.calibration.certificate import Certificate
from calibrant._models.calibration.model import CalibratedModel, Grouping, Repair
from calibrant._models.calibration.paper import paper_levels
from calibrant._models.calibration.partitions import Counted
from calibrant._models.calibration.practical import Request, by_counting, distance_moved
from calibrant._models.protocol import log_probs
from calibrant._models.table import Table
from calibrant._scores import weight_columns

DEFAULT_SAMPLES = 200_000


def calibrate(
    model: Any,
    outcomes: Any,
    *,
    counts: Any = None,
    probs: Any = None,
    buckets: int | None = None,
    alpha1: float | None = None,
    alpha2: float | None = None,
    delta: float = 0.05,
    max_length: int | None = None,
    domain_size: int | None = None,
    method: Literal["default", "paper", "temperature"] = "default",
    samples: int = DEFAULT_SAMPLES,
    rng: Seed = 0,
) -> Any:
    """A new model that gives each group of `model`'s outcomes the mass that independent held-out draws show it has.

    Give `buckets`, or the `alpha1` and `alpha2` to be certified with probability 1 - `delta`; by default the number of
    buckets grows with the data. The result has `.certificate` and `.repair`. An unbounded domain needs `max_length`
    (characters) or `domain_size`, or its last group stays uncovered. A model that can only sample and score has its
    groups sized from `samples` of its own draws. `method="paper"` is Theorem 5's algorithm, for tables.

    A language model from `calibrant.hf` gets a `LogitMap` instead, which has no certificate; there `method` may be
    "temperature".

    >>> model = calibrate(Table(["a", "b"], [9, 1]), ["a", "b"], counts=[6000, 4000])
    >>> np.exp(model.log_prob(["a", "b"])).round(2).tolist(), model.certificate.alpha1 < 0.05
    ([0.6, 0.4], True)
    """
    labels = as_labels(outcomes, "outcomes")
    if not len(labels):
        raise CalibrantError("there are no outcomes to calibrate on; give held-out draws")
    if hasattr(model, "_calibrated"):
        if method == "paper" or any(
            item is not None for item in (counts, probs, buckets, alpha1, alpha2, max_length, domain_size)
        ):
            raise CalibrantError(
                "a language model gets a map of its logits, without buckets, weights or a certificate; give only texts"
            )
        return model._calibrated(labels, method == "temperature", rng)
    if not hasattr(model, "log_prob"):
        raise CalibrantError(
            f"a {type(model).__name__} has no method log_prob(outcomes); for a classifier or any other conditional "
            "model, use LogitMap.fit(logits, targets)"
        )
    if method not in ("default", "paper"):
        raise CalibrantError(f"method is {quote(method)}; for a model of whole outcomes give 'default' or 'paper'")
    request = _checked(buckets, alpha1, alpha2, delta, max_length, domain_size, samples, rng)
    columns = weight_columns(len(labels), counts, probs)
    weights = next(iter(columns.values()), np.ones(len(labels)))
    data, weights = labels[weights > 0], weights[weights > 0]
    data = data.tolist() if data.dtype == object else data
    model = model._table if isinstance(model, CalibratedModel) and model._grouping.how == "listed" else model
    before = -log_probs(model, data)
    how = "listed" if isinstance(model, Table) else "sampled"
    if how == "listed" and request.log_domain is not None:
        raise CalibrantError("a table's domain is the outcomes that it lists; leave out max_length and domain_size")
    grouping = Grouping(model, how, np.empty(0), max_length, rescaled=how == "sampled" and request.log_domain is None)
    if step := Counted.finest_step(model, max_length):
        grouping = replace(grouping, how="counted", step=step)
    surprisal = grouping.surprisal(data)
    _check_coverage(grouping, data, weights, surprisal)
    if method == "paper":
        made = _by_the_paper(grouping, surprisal, weights, "probs" in columns, request)
    else:
        made = by_counting(grouping, surprisal, before, weights, "probs" in columns, request)
    if made.repair.loss_after > made.repair.loss_before + 1e-9:
        warnings.warn(
            f"calibration raised the held-out log loss from {made.repair.loss_before:.4f} to "
            f"{made.repair.loss_after:.4f}; "
            "more buckets flatten less, and need more data",
            stacklevel=2,
        )
    if made.certificate.uncovered:
        warnings.warn(
            f"the domain has no bound, so up to {made.certificate.uncovered:.2%} of the true mass lies in a last group "
            "that the certificate does not cover; give max_length or domain_size",
            stacklevel=2,
        )
    return made


def _checked(
    buckets: int | None,
    alpha1: float | None,
    alpha2: float | None,
    delta: float,
    max_length: int | None,
    domain_size: int | None,
    samples: int,
    rng: Seed,
) -> Request:
    for name, share in (("alpha1", alpha1), ("alpha2", alpha2), ("delta", delta)):
        check_fraction(name, 0.5 if share is None else share)
    for name, count in (
        ("buckets", buckets),
        ("max_length", max_length),
        ("domain_size", domain_size),
        ("samples", samples),
    ):
        check_whole(name, 1 if count is None else count)
    if (alpha1 is None) != (alpha2 is None) or (alpha1 and buckets):
        raise CalibrantError("give either buckets, or both alpha1 and alpha2")
    if max_length and (domain_size or max_length > 100_000):
        raise CalibrantError("give either a max_length of at most 100,000 or a domain_size")
    log_domain = partitions.log_strings(max_length) if max_length else math.log(domain_size) if domain_size else None
    return Request(
        buckets, (alpha1, alpha2) if alpha1 and alpha2 else None, delta, log_domain, samples, own_stream(rng)
    )


def _check_coverage(grouping: Grouping, data: Any, weights: Array, surprisal: Array) -> None:
    if np.isnan(surprisal).any():
        odd = quote(data[int(np.argmax(np.isnan(surprisal)))])
        if grouping.how == "listed":
            raise CalibrantError(
                f"the table does not list {odd}, and so gives it probability 0; "
                "list every possible outcome, with weight 0 if need be"
            )
        raise CalibrantError(
            f"{odd} is longer than max_length, {grouping.max_length}; raise it to cover all possible data"
        )
    if (zero := np.isinf(surprisal)).any():
        effect = "without a bound on the domain it stays 0" if grouping.rescaled else "it joins the last group"
        share, odd = weights[zero].sum() / weights.sum(), quote(data[int(np.argmax(zero))])
        warnings.warn(
            f"the model gives probability 0 to {share:.2%} of the data, such as {odd}; {effect}", stacklevel=3
        )


def _by_the_paper(
    grouping: Grouping, surprisal: Array, weights: Array, exact: bool, request: Request
) -> CalibratedModel:
    if grouping.how != "listed" or not request.alphas:
        raise CalibrantError("the paper's algorithm needs a Table, and alpha1 and alpha2")
    edges, levels, sizes = paper_levels(
        -grouping.base._logprob, surprisal, weights, exact, *request.alphas, request.delta
    )
    grouping = replace(grouping, edges=edges)
    certificate = Certificate(*request.alphas, request.delta, request.alphas[0], math.log(sizes.sum()))
    losses = (float(np.average(values, weights=weights)) for values in (surprisal, -grouping.apply(levels, surprisal)))
    repair = Repair(len(np.unique(levels[sizes > 0])), distance_moved(grouping, levels, None, 0.0, request), *losses)
    return CalibratedModel(grouping, levels, log(sizes), certificate, repair)
