"""Repairing a model's calibration, with a certificate."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, TypeVar, overload

import numpy as np

from calibrant._base.arrays import Array, Column, Seed, as_labels, log, own_stream
from calibrant._base.errors import CalibrantError, quote
from calibrant._calibration.groupings import Grouping, Listed, grouping_of
from calibrant._calibration.logit_map import LogitMap, TakesMap
from calibrant._calibration.model import CalibratedModel, Repair
from calibrant._calibration.paper import paper_levels
from calibrant._calibration.practical import CertificateRequest, by_counting, distance_moved
from calibrant._core.class_groups import by_number, checked_groups
from calibrant._core.scores import checked_weights
from calibrant._core.totals import Certificate
from calibrant._models.arpa import Arpa
from calibrant._models.protocols import Model, Outcomes, log_probs
from calibrant._models.table import table_of_model

DEFAULT_SAMPLES = 200_000
Mapped = TypeVar("Mapped", bound=TakesMap)


@overload
def calibrate(
    model: Model,
    outcomes: Column,
    *,
    counts: Column | None = ...,
    probs: Column | None = ...,
    buckets: int | None = ...,
    alpha1: float | None = ...,
    alpha2: float | None = ...,
    delta: float = ...,
    max_length: int | None = ...,
    domain_size: int | None = ...,
    method: Literal["default", "paper"] = ...,
    samples: int = ...,
    rng: Seed = ...,
) -> CalibratedModel: ...
@overload
def calibrate(
    model: Mapped,
    outcomes: Column,
    *,
    method: Literal["default", "temperature"] = ...,
    rng: Seed = ...,
    class_bias: bool = ...,
    class_groups: Mapping[Any, object] | None = ...,
    floor: float | None = ...,
) -> Mapped: ...
def calibrate(
    model: Model | TakesMap,
    outcomes: Column,
    *,
    counts: Column | None = None,
    probs: Column | None = None,
    buckets: int | None = None,
    alpha1: float | None = None,
    alpha2: float | None = None,
    delta: float = 0.05,
    max_length: int | None = None,
    domain_size: int | None = None,
    method: Literal["default", "paper", "temperature"] = "default",
    samples: int = DEFAULT_SAMPLES,
    rng: Seed = 0,
    class_bias: bool = False,
    class_groups: Mapping[Any, object] | None = None,
    floor: float | None = None,
) -> CalibratedModel | TakesMap:
    """A new model that gives each group of `model`'s outcomes the mass that independent held-out draws show it has.

    Give `buckets`, or the `alpha1` and `alpha2` to be certified with probability 1 - `delta`; by default the number of
    buckets grows with the data. The result has `.certificate` and `.repair`. An unbounded domain needs `max_length`
    (characters) or `domain_size`, or its last group stays uncovered. A model that can only sample and score has its
    groups sized from `samples` of its own draws. `method="paper"` is Theorem 5's algorithm, for tables.

    A language model gets a `LogitMap` instead, which has no certificate; there `method` may be "temperature", and
    `class_bias`, `class_groups` (by token) and `floor` are as in `LogitMap.fit`.

    >>> from calibrant import Table
    >>> model = calibrate(Table(["a", "b"], [9, 1]), ["a", "b"], counts=[6000, 4000])
    >>> np.exp(model.log_prob(["a", "b"])).round(2).tolist(), model.certificate.alpha1 < 0.05
    ([0.6, 0.4], True)
    """
    labels = as_labels(outcomes, "outcomes")
    if not len(labels):
        raise CalibrantError("there are no outcomes to calibrate on; give held-out draws")
    if isinstance(model, TakesMap):
        if method == "paper" or any(
            item is not None for item in (counts, probs, buckets, alpha1, alpha2, max_length, domain_size)
        ):
            raise CalibrantError(
                "a language model gets a map of its logits, without buckets, weights or a certificate; give only texts"
            )
        groups = None if class_groups is None else by_number(model.class_names(), checked_groups(class_groups))
        mapping = LogitMap.fit(
            model.logits_and_targets(labels),
            temperature_only=method == "temperature",
            rng=rng,
            class_bias=class_bias,
            class_groups=groups,
            floor=floor,
        )
        return model.with_map(mapping)
    if not isinstance(model, Model):
        raise CalibrantError(
            f"a {type(model).__name__} has no method log_prob(outcomes); for a classifier or any other conditional "
            "model, use LogitMap.fit(logits, targets)"
        )
    if class_bias or class_groups is not None or floor is not None:
        raise CalibrantError("class biases and a floor are for logits and language models; leave them out")
    if isinstance(model, Arpa) and model.improper:
        raise CalibrantError(f"a certificate needs a distribution, and this model's {model.improper}; renormalise it")
    if method not in ("default", "paper"):
        raise CalibrantError(f"method is {quote(method)}; for a model of whole outcomes give 'default' or 'paper'")
    request = CertificateRequest(buckets, alpha1, alpha2, delta, max_length, domain_size, samples, own_stream(rng))
    counts, probs = checked_weights(len(labels), counts, probs)
    given = probs if counts is None else counts
    weights = np.ones(len(labels)) if given is None else given
    data, weights = labels[weights > 0], weights[weights > 0]
    data = data.tolist() if data.dtype == object else data
    model = table_of_model(model) or model
    before = -log_probs(model, data)
    grouping = grouping_of(model, max_length, bounded=request.log_domain is not None)
    if isinstance(grouping, Listed) and request.log_domain is not None:
        raise CalibrantError("a table's domain is the outcomes that it lists; leave out max_length and domain_size")
    surprisal = grouping.surprisal(data)
    _check_coverage(grouping, data, weights, surprisal)
    if method == "paper":
        made = _by_the_paper(grouping, surprisal, weights, probs is not None, request)
    else:
        made = by_counting(grouping, surprisal, before, weights, probs is not None, request)
    was, now = made.repair.loss_before, made.repair.loss_after
    if now > was + 1e-9:
        advice = "more buckets flatten less, and need more data"
        warnings.warn(f"calibration raised the held-out log loss from {was:.4f} to {now:.4f}; {advice}", stacklevel=2)
    if made.certificate.uncovered:
        warnings.warn(
            f"the domain has no bound, so up to {made.certificate.uncovered:.2%} of the true mass lies in a last group "
            "that the certificate does not cover; give max_length or domain_size",
            stacklevel=2,
        )
    return made


def _check_coverage(grouping: Grouping, data: Outcomes, weights: Array, surprisal: Array) -> None:
    if np.isnan(surprisal).any():
        odd = quote(data[int(np.argmax(np.isnan(surprisal)))])
        if isinstance(grouping, Listed):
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
    grouping: Grouping, surprisal: Array, weights: Array, exact: bool, request: CertificateRequest
) -> CalibratedModel:
    if not isinstance(grouping, Listed) or not request.alphas:
        raise CalibrantError("the paper's algorithm needs a Table, and alpha1 and alpha2")
    edges, levels, sizes = paper_levels(
        -grouping.listing.logprob, surprisal, weights, exact, *request.alphas, request.delta
    )
    grouping = replace(grouping, edges=edges)
    certificate = Certificate(*request.alphas, request.delta, request.alphas[0], math.log(sizes.sum()))
    losses = (float(np.average(values, weights=weights)) for values in (surprisal, -grouping.apply(levels, surprisal)))
    repair = Repair(len(np.unique(levels[sizes > 0])), distance_moved(grouping, levels, None, 0.0, request), *losses)
    return CalibratedModel(grouping, levels, log(sizes), certificate, repair)
