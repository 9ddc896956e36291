"""The public function `calibrate`, which validates its arguments and chooses the method."""

import warnings
from collections.abc import Mapping
from contextlib import closing
from typing import Any, Literal, TypeVar, overload

import numpy as np

from calibrant._base.arrays import Array, Column, Seed, as_labels, check_length, factorise, independent_rng
from calibrant._base.errors import CalibrantError, quote
from calibrant._calibration.default_method import CertificateRequest, calibrate_by_default_method
from calibrant._calibration.groupings import Grouping, ListedGrouping, choose_grouping
from calibrant._calibration.logit_map import LogitMap, TakesMap
from calibrant._calibration.model import CalibratedModel
from calibrant._calibration.paper_method import calibrate_by_paper_method
from calibrant._core.class_groups import groups_by_class_index, validate_class_groups
from calibrant._core.scores import validate_sample_weights, validate_weights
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
    documents: Column | None = ...,
    sample_weight: Column | None = ...,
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
    documents: Column | None = None,
    sample_weight: Column | None = None,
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
    """Return a new model that gives each group of `model`'s outcomes the mass that held-out draws show it has.

    The result has `.certificate` and `.repair`. A language model gets a `LogitMap` instead, which has no certificate.
    It takes only `documents`, `sample_weight`, `method`, `rng` and the last three arguments.

    Args:
        model: A `Table`, an `NGram`, a `LanguageModel`, or any object with `log_prob(outcomes)` and `sample(n, rng=)`.
        outcomes: Independent draws that the model was not fitted to, or texts for a language model.
        counts: How many times each outcome was drawn.
        probs: The outcomes' true probabilities, for a target that is known exactly.
        documents: A label for each of a language model's texts. Texts with the same label are held out together.
        sample_weight: How much each of a language model's texts matters.
        buckets: The number of groups of about equal mass. By default it grows with the data.
        alpha1: With `alpha2` and in place of `buckets`, the relative error in a group's mass that is to be certified.
        alpha2: The most mass that may lie in groups that have more than 1 + `alpha1` times their true mass.
        delta: The chance that the certificate is false.
        max_length: The most characters in an outcome. An unbounded domain needs this or `domain_size`, or its last
            group stays uncovered.
        domain_size: The number of possible outcomes.
        method: "paper" is the algorithm of Theorem 5, for tables. "temperature" gives a language model's map one slope.
        samples: The number of its own draws that the groups are sized from, for a model that can only sample and score.
        rng: A seed or a NumPy generator.
        class_bias: Whether a language model's map has a bias for each token, as in `LogitMap.fit`.
        class_groups: The group of each token, towards whose bias its own is shrunk.
        floor: The least probability that a language model's map gives to any token.

    >>> from calibrant import Table
    >>> model = calibrate(Table(["a", "b"], [9, 1]), ["a", "b"], counts=[6000, 4000])
    >>> np.exp(model.log_prob(["a", "b"])).round(2).tolist(), model.certificate.alpha1 < 0.05
    ([0.6, 0.4], True)
    """
    labels = as_labels(outcomes, "outcomes")
    if not len(labels):
        raise CalibrantError("there are no outcomes to calibrate on; give held-out draws")
    document_labels = None
    if documents is not None:
        document_labels = check_length(as_labels(documents, "documents"), "documents", len(labels))
    if isinstance(model, TakesMap):
        certificate_options = (counts, probs, buckets, alpha1, alpha2, max_length, domain_size)
        if method == "paper" or any(option is not None for option in certificate_options):
            raise CalibrantError(
                "a language model gets a map of its logits, without buckets, weights or a certificate; give only texts"
            )
        groups = (
            None
            if class_groups is None
            else groups_by_class_index(model.class_names(), validate_class_groups(class_groups))
        )
        text_weights = None if sample_weight is None else validate_sample_weights(sample_weight, len(labels))
        with closing(model.labelled_logits(labels, document_labels, text_weights)) as batches:
            mapping = LogitMap.fit(
                batches,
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
    if sample_weight is not None:
        raise CalibrantError("a certificate needs draws from the target itself, so it takes no sample weights")
    if class_bias or class_groups is not None or floor is not None:
        raise CalibrantError("class biases and a floor are for logits and language models; leave them out")
    if isinstance(model, Arpa) and model.normalisation_error:
        raise CalibrantError(
            f"a certificate needs a distribution, and this model's {model.normalisation_error}; renormalise it"
        )
    if isinstance(model, Arpa) and model.outcome_origin(labels, np.ones(len(labels))).joined_sentences:
        raise CalibrantError("an ARPA model is one of sentences, and some texts have several lines; give one to a row")
    if method not in ("default", "paper"):
        raise CalibrantError(f"method is {quote(method)}; for a model of whole outcomes give 'default' or 'paper'")
    request = CertificateRequest(
        buckets=buckets,
        alpha1=alpha1,
        alpha2=alpha2,
        delta=delta,
        max_length=max_length,
        domain_size=domain_size,
        samples=samples,
        rng=independent_rng(rng),
    )
    data, weights = _weighted_data(labels, counts, probs)
    if document_labels is not None and len(factorise(document_labels)[0]) < len(labels):
        raise CalibrantError(
            "a certificate needs independent draws, and the data has documents of several; keep one draw from each "
            "document or, if the draws are independent, leave the documents out (--document-column none)"
        )
    model = table_of_model(model) or model
    losses = -log_probs(model, data)
    grouping = choose_grouping(model, max_length, bounded=request.log_domain is not None)
    if isinstance(grouping, ListedGrouping) and request.log_domain is not None:
        raise CalibrantError("a table's domain is the outcomes that it lists; leave out max_length and domain_size")
    surprisal = grouping.surprisal(data)
    _refuse_data_outside_domain(grouping, data, surprisal)
    _warn_of_zero_probabilities(data, weights, surprisal, rescaled=grouping.rescaled)
    exact = probs is not None
    # Draws of equal probability are counted together, so that neither their order nor their layout plays any part.
    distinct, index = np.unique(np.column_stack((surprisal, losses)), axis=0, return_inverse=True)
    surprisal, losses = distinct.T
    weights = np.bincount(index.ravel(), weights)
    if method == "paper":
        result = calibrate_by_paper_method(grouping, surprisal, weights, exact=exact, request=request)
    else:
        result = calibrate_by_default_method(grouping, surprisal, weights, losses=losses, exact=exact, request=request)
    _warn_of_weak_result(result)
    return result


def _weighted_data(labels: Array, counts: Column | None, probs: Column | None) -> tuple[Outcomes, Array]:
    """Return the outcomes that have a positive count or probability, and those weights."""
    counts, probs = validate_weights(len(labels), counts, probs)
    given = probs if counts is None else counts
    weights = np.ones(len(labels)) if given is None else given
    data = labels[weights > 0]
    return data.tolist() if data.dtype == object else data, weights[weights > 0]


def _refuse_data_outside_domain(grouping: Grouping, data: Outcomes, surprisal: Array) -> None:
    outside = np.isnan(surprisal)
    if not outside.any():
        return
    example = quote(data[int(np.argmax(outside))])
    if isinstance(grouping, ListedGrouping):
        raise CalibrantError(
            f"the table does not list {example}, and so gives it probability 0; "
            "list every possible outcome, with weight 0 if need be"
        )
    raise CalibrantError(
        f"{example} is longer than max_length, {grouping.max_length}; raise it to cover all possible data"
    )


def _warn_of_zero_probabilities(data: Outcomes, weights: Array, surprisal: Array, *, rescaled: bool) -> None:
    """Warn of data that has probability 0. `rescaled` says that the last group is only multiplied by a factor."""
    impossible = np.isinf(surprisal)
    if impossible.any():
        share = weights[impossible].sum() / weights.sum()
        example = quote(data[int(np.argmax(impossible))])
        effect = "without a bound on the domain it stays 0" if rescaled else "it joins the last group"
        warnings.warn(
            f"the model gives probability 0 to {share:.2%} of the data, such as {example}; {effect}", stacklevel=3
        )


def _warn_of_weak_result(model: CalibratedModel) -> None:
    """Warn if calibration raised the loss, or if the certificate leaves part of the domain uncovered.

    The loss can rise because each group is flattened: all of its outcomes get the same probability.
    """
    before, after = model.repair.loss_before, model.repair.loss_after
    if after > before + 1e-9:
        warnings.warn(
            f"calibration raised the held-out log loss from {before:.4f} to {after:.4f}; "
            "more buckets flatten less, and need more data",
            stacklevel=3,
        )
    if model.certificate.uncovered:
        warnings.warn(
            f"the domain has no bound, so up to {model.certificate.uncovered:.2%} of the true mass lies in a last "
            "group that the certificate does not cover; give max_length or domain_size",
            stacklevel=3,
        )
