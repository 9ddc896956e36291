"""The frozen records that an evaluation is made of. Their fields are the keys of the JSON result."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np

from calibrant._core.provenance import ModelSize, Provenance, Task
from calibrant._core.reasons import Reason

Direction: TypeAlias = Literal["overconfident", "underconfident", "thin tail", "thick tail", "uneven"]


@dataclass(frozen=True)
class Estimate:
    """A value and its interval. NaN, which is null in JSON, stands for undefined."""

    mean: float
    """The estimate itself."""
    low: float = math.nan
    """The interval's lower end. It equals `mean` where nothing was sampled."""
    high: float = math.nan
    """The interval's upper end."""


UNDEFINED = Estimate(math.nan)
INFINITE = Estimate(math.inf, math.inf, math.inf)


def negate_estimate(estimate: Estimate) -> Estimate:
    """Return the estimate of the negative, whose ends are swapped."""
    return Estimate(0.0 - estimate.mean, 0.0 - estimate.high, 0.0 - estimate.low)


def exponentiate(estimate: Estimate) -> Estimate:
    """Return the estimate of the exponential, as a perplexity is of a log loss."""
    with np.errstate(over="ignore"):
        return Estimate(*np.exp([estimate.mean, estimate.low, estimate.high]).tolist())


@dataclass(frozen=True)
class Excerpt:
    """A stretch of a document around a token that fell in some bucket."""

    document: str
    """The document's label."""
    tokens: tuple[str, ...]
    """The text of each token."""
    surprisals: tuple[float, ...]
    """Each token's surprisal, in nats."""
    in_bucket: tuple[bool, ...]
    """Whether each token fell in the bucket."""
    prompt: str | None = None
    """If the document is a conversation or a completion that `run` scored: the start of its prompt."""


class OutcomeShare(TypedDict):
    """A dict of an `outcome` in a bucket, with its `observed` and `expected` shares."""

    outcome: str
    observed: float
    expected: float


class DocumentShare(TypedDict):
    """A dict of a `document` with its `observed` and `expected` shares in a bucket."""

    document: str
    observed: float
    expected: float


@dataclass(frozen=True)
class Bucket:
    """The outcomes with `low <= q < high`; the top bucket also holds q = 1, and the one with `high` 0 holds q = 0."""

    low: float
    """The least probability in it."""
    high: float
    """The probability at which the next bucket up begins."""
    log10_low: float
    """`low` as a power of ten, which does not underflow."""
    log10_high: float
    """`high` as a power of ten."""
    count: float
    """The observations in it, with sample weights scaled to a mean of 1. NaN for a target known exactly."""
    observed: float
    """The share of the data that fell in it."""
    expected: float
    """The mass that the model gives to all of its outcomes, seen or not."""
    ratio: Estimate
    """Observed over expected. The intervals hold for all of a model's buckets at once."""
    status: Literal["outside", "inside", "unclear", "unsampled"]
    """Whether that interval is "outside" or "inside" the tolerance or "unclear"; "unsampled" if no sample got here."""
    outcomes: tuple[OutcomeShare, ...] = ()
    """If it is outside: the outcomes behind that, as dicts of `outcome` and its `observed` and `expected` shares."""
    documents: tuple[DocumentShare, ...] = ()
    """The same for documents, with the key `document`. An expected share that is not known is NaN."""
    excerpts: tuple[Excerpt, ...] = ()
    """If it is outside, and the outcomes are tokens of a text: passages around them."""


@dataclass(frozen=True)
class Audit:
    """Observed against expected mass, bucket by bucket."""

    verdict: Literal["miscalibrated", "calibrated", "inconclusive"]
    """If a bucket is outside, "miscalibrated". If 90% of the mass is inside, and `rare_ratio` too, "calibrated"."""
    total_variation: float
    """Half the sum of the buckets' gaps between observed and expected. Sampling noise alone makes it positive."""
    mass_inside: float
    """The mass of the buckets that are inside: the lesser of observed and expected."""
    expected_surprisal: Estimate
    """The log loss that the model would have on its own outcomes, in nats."""
    method: str
    """How the intervals were found, in words."""
    buckets: tuple[Bucket, ...]
    """The buckets that have any mass, from the likeliest down."""
    samples: int = 0
    """The draws from the model behind the expected masses, or 0 if those were counted."""
    cost: Estimate = UNDEFINED
    """The nats that miscalibration costs: the KL from observed to expected masses, less its sampling bias."""
    direction: Direction | None = None
    """If it is miscalibrated: "overconfident", "underconfident", "thin tail", "thick tail" or else "uneven"."""
    rare_ratio: Estimate | None = None
    """Observed over expected for all outcomes under 1/2 together or, if only those fall short, the rarest classes."""


@dataclass(frozen=True)
class LossResult:
    """One model under one loss. Lower is better."""

    raw: Estimate
    """The mean loss of an observation."""
    calibrated: Estimate | None
    """The mean loss after recalibration. None without a spectrum, on one document, or for a non-local loss."""
    certified: Estimate | None = None
    """The raw loss with the finite-sample interval that a certificate earns, if the model has one."""


@dataclass(frozen=True)
class Divergence:
    """A position at which a model is far from its reference. For a table it is one outcome."""

    document: str | None
    """The document's label, if there are documents."""
    row: int
    """Its place among the scores, or among a table's outcomes, from 0."""
    kl: float
    """The KL there, in nats, or the outcome's term in it."""
    context: str
    """For a language model, the last of the text that it had seen."""
    outcome: str
    """What came next in the data, or the table's outcome."""
    reference_top: tuple[tuple[str, float], ...]
    """The reference's likeliest outcomes there, each with its probability."""
    model_top: tuple[tuple[str, float], ...]
    """The same for the model."""
    ruled_out: str | None = None
    """If the KL is infinite, an outcome to which the model gives probability 0 and the reference does not."""


@dataclass(frozen=True)
class ReferenceResult:
    """How far a model q is from a reference p, on average over the positions of the data."""

    name: str
    """The reference's name."""
    kl: Estimate
    """KL(p || q), in nats: how much more log loss the model has than the reference, on the reference's outcomes."""
    total_variation: Estimate
    """The share of the probability that would have to move to make them equal."""
    top1_agreement: Estimate
    """The share of positions at which they have the same likeliest outcome."""
    kl_quantiles: Mapping[str, float]
    """The KL that these shares of the positions do not pass: "0.5", "0.9", "0.99", "0.999" and "1".

    They are undefined where a sketch would make them much too low.
    """
    calibration: Audit | None
    """The audit, with the reference's probabilities as the observed mass. None without a spectrum."""
    method: str
    """Whether it is exact or from a sketch, in words, and what it can then miss."""
    divergences: tuple[Divergence, ...]
    """The positions with the most KL, from the worst down."""
    loss_change: Estimate | None = None
    """The model's log loss less the reference's, paired. None for a table, and for llama.cpp's clipped base file."""
    loss_verdict: Literal["better", "worse"] | None = None
    """Whether that shows the model to predict the data "better" or "worse" than the reference does."""


@dataclass(frozen=True)
class ClassRow:
    """One class, or one group of classes: how often it came, against the sum of its probabilities over all rows."""

    name: str
    """The class's label, number or token, or the group's name."""
    count: float
    """The observations of it, with sample weights scaled to a mean of 1."""
    observed: float
    """Their share of the data."""
    expected: float
    """The mean probability that the model gave it."""
    ratio: Estimate
    """Observed over expected. The intervals hold for all of a model's classes and groups at once."""
    status: Literal["outside", "inside", "unclear", "sparse"]
    """As for a bucket. A "sparse" class is in too few documents for an interval, so only its group is judged."""


@dataclass(frozen=True)
class ClassAudit:
    """Observed against expected mass, class by class."""

    verdict: Literal["miscalibrated", "calibrated", "inconclusive"]
    """If a row is outside, "miscalibrated"; if 90% of the mass is inside, and the rarest classes too, "calibrated"."""
    groups: tuple[ClassRow, ...]
    """From the one that the model expects most down."""
    items: tuple[ClassRow, ...]
    """The classes, in their own order. Of more than 5,000, only those that came, or were expected, 10 times."""
    by_frequency: bool
    """Whether the groups are ranges of expected frequency, and not the user's own."""


@dataclass(frozen=True)
class ModelResult:
    """Everything about one model alone."""

    observations: int
    """The draws or tokens, censored ones included. For a target known exactly, its outcomes."""
    documents: int
    """The independent groups of observations. Without documents, each observation is one."""
    zero_probability: int
    """The observations to which the model gave probability 0."""
    censored: int
    """The observations for which a server gave no score, or only a limit. The losses then have only limits."""
    failed: int
    """The requests in a file that hold an error in place of scores."""
    perplexity: Estimate
    """The exponential of the raw log loss."""
    bits_per_byte: Estimate | None
    """The total surprisal in bits over the total length in UTF-8 bytes, where that is known."""
    losses: Mapping[str, LossResult]
    """The result under each loss, by its name."""
    calibration: Audit | None
    """The audit, or None without a spectrum."""
    outside_guarantee: float
    """The share of the data in an unbounded last bucket, which calibrated losses rescale and do not flatten."""
    settings: Mapping[str, Any]
    """What is needed to make the scores again, where it is known: the file, or the model, window, data and so on."""
    source: Provenance | None = None
    """How the scores were read or made. None for those that were made in memory."""
    reference: ReferenceResult | None = None
    """How far it is from the reference, if it was scored against one."""
    classes: ClassAudit | None = None
    """The audit by class, if it was asked for or if it shows a fault."""
    metrics: Mapping[str, Estimate] = field(default_factory=dict)
    """Each metric that was asked for, or that is usual for such scores, by its name. "ece" has no interval."""
    size: ModelSize | None = None
    """How large the model is. None for scores that another tool made, and in a slice."""
    ece_if_calibrated: float | None = None
    """With the metric "ece": what a calibrated model of the same confidence would show on this much data."""
    task: Task = "scores"
    """What it is known to be: "language model", "classifier", "recommender", a model of "strings", or else "scores"."""
    arbitrary_scale: bool = False
    """Whether its scores have no stated scale. Its losses then mean nothing, and only its ranks are compared."""
    loss_without_zeros: Estimate | None = None
    """If some observations have probability 0: the log loss of the others."""
    word_perplexity: Estimate | None = None
    """For an ARPA model: the perplexity of each word, counting the ends of sentences as KenLM does."""


@dataclass(frozen=True)
class DocumentDifference:
    """What one document adds to the difference between two models."""

    document: str
    """Its label. Without documents it is a row's id, or else its number from 0."""
    difference: float
    """Its part of the raw difference a - b. The parts of all documents add up to that."""
    tokens: tuple[str, ...] = ()
    """Where the scores have text: the stretch of it that adds most."""
    differences: tuple[float, ...] = ()
    """For each of those tokens, a - b in the loss."""
    prompt: str | None = None
    """If the document is a conversation or a completion that `run` scored: the start of its prompt."""


@dataclass(frozen=True)
class Comparison:
    """Two models under one loss or metric. Differences are a - b, so under a loss a negative one favours a."""

    a: str
    """The first model's name."""
    b: str
    """The second model's name."""
    loss: str
    """The name of the loss or metric. Models with a reference get "kl", and different tokenizers "bits-per-byte"."""
    basis: Literal["raw", "calibrated"]
    """Whether `difference` is of the "raw" or of the "calibrated" losses."""
    difference: Estimate | None
    """a minus b, or None if they cannot be compared. The intervals hold for all pairs of models at once."""
    raw_difference: Estimate | None
    """a minus b in the raw loss, whatever the basis."""
    winner: str | None = None
    """The better model's name, if one is shown to be better."""
    better_after_recalibration: str | None = None
    """The model that is better once both are recalibrated. It is the winner unless it is clearly worse raw."""
    reason: str | None = None
    """Why there is no winner, in words, if it is not just that the interval holds 0."""
    most_different: tuple[DocumentDifference, ...] = ()
    """Up to five documents on either side that add most to the raw difference, the largest in size first."""
    perplexity_change: Estimate | None = None
    """The perplexity of a over that of b, minus 1, whatever the loss. None unless they have the same tokens."""
    documents_to_overturn: int | None = None
    """The fewest documents whose removal reverses the sign of the raw difference, or None if none does.

    It is not counted in a slice, for a target known exactly, for an infinite KL, or past 262,144 documents.
    """
    documents_to_separate: int | None = None
    """About how many documents show a difference of this size, with 80% power. None where no number would."""
    # What `reason` says, for code to test. It is not in the JSON.
    withheld: Reason | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Rank:
    """One model's place among the others. The intervals against the leader hold for all pairs at once."""

    name: str
    """The model's name."""
    loss: str
    """What all are ranked by: `rank_by`, else "kl" for copies, "bits-per-byte" across tokenizers, or the first loss."""
    value: Estimate
    """Its own figure, which under an improper loss is the calibrated one."""
    behind_best: Estimate
    """How much worse that is than the leader's, paired. Undefined if they cannot be compared."""
    could_be_best: bool
    """False only if some other model is shown to beat it."""
    perplexity_change: Estimate | None
    """Its perplexity over the leader's, minus 1. None unless they have the same tokens."""
    reason: str | None
    """Why the leader cannot be shown to beat it, in words, if it is not just that the interval holds 0."""


@dataclass(frozen=True)
class Slice:
    """The rows that have one value of a field. Its intervals hold for all slices at once."""

    by: str
    """The field's name."""
    value: str | None
    """The value as text, or None for the rows that have none."""
    models: Mapping[str, ModelResult]
    """Each model's result on those rows. Losses are raw, as a slice is not recalibrated on its own."""
    comparisons: tuple[Comparison, ...]
    """Each pair under each loss. Of over ten models, the pairs of the first, the leader and the slice's own leader."""


@dataclass(frozen=True)
class SliceMean:
    """One figure over all the slices of a field."""

    by: str
    """The field's name."""
    model: str
    """The model's name."""
    minus: str | None
    """If the figure is a difference, the other model's name."""
    loss: str
    """The name of the loss or metric."""
    pooled: Estimate
    """With each observation counting the same, as in the whole result."""
    unweighted: Estimate
    """With each slice counting the same."""


@dataclass(frozen=True)
class Check:
    """One gate's judgement of one model."""

    name: str
    """The gate's flag, without its dashes in front, such as "require-no-worse"."""
    model: str
    """The model's name."""
    passed: bool | None
    """Whether it passed, or None if the gate cannot judge it."""
    reason: str
    """Why, in words."""
    by: str | None = None
    """Under `every_slice`, the field whose slices it judges. None for a check of all the data."""


@dataclass(frozen=True)
class Gate:
    """The outcome of the gates that a run was given."""

    passed: bool
    """Whether every check passed. One that cannot be judged has not."""
    checks: tuple[Check, ...]
    """One for each gate and candidate, and under `every_slice` one more for each field."""
    smallest: str | None = None
    """Under `max_kl`, the smallest model that is shown to be within it. None if none is, or if one lacks a size."""

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class Caveat:
    """A warning in brief, with how much it should change a decision."""

    summary: str
    """One sentence."""
    importance: Literal["high", "medium", "low"]
    """A "high" one makes a figure untrustworthy, and is always on the first screen. A "low" one never is."""


@dataclass(frozen=True)
class Result:
    """What `evaluate` found."""

    confidence: float
    """The level of the intervals."""
    warnings: tuple[str, ...]
    """What to know before relying on the figures."""
    models: Mapping[str, ModelResult]
    """Each model's result, by its name."""
    comparisons: tuple[Comparison, ...]
    """Each pair of models under each loss."""
    settings: Mapping[str, Any]
    """`losses`, `buckets`, `tolerance`, `comparison_confidence`, `anytime_valid`, `version`, and more if used."""
    gate: Gate | None = None
    """The outcome of the gates, if `run` was given any."""
    slices: tuple[Slice, ...] = ()
    """For each field that was asked for, its slices from the worst down."""
    slice_means: tuple[SliceMean, ...] = ()
    """For each field, each raw figure and difference, pooled and unweighted."""
    ranking: tuple[Rank, ...] = ()
    """One row for each model, the best first."""
    caveats: tuple[Caveat, ...] = ()
    """Each of the `warnings` in brief, in the same order."""
    repairs: Mapping[str, str] = field(default_factory=dict, compare=False)
    """From `run`: for each model that would gain, the command that repairs it. It is not in the JSON."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON values: infinities are "inf" and "-inf", and undefined values are None."""
        return {"format": 1, **_record_to_json(self)}


def _record_to_json(record: Any) -> dict[str, object]:
    """Return a dataclass as JSON values, without the fields that are declared with `compare=False`."""
    return {member.name: to_json_value(getattr(record, member.name)) for member in fields(record) if member.compare}


def to_json_value(value: object) -> object:
    """Return records, mappings and numbers as values that strict JSON can hold."""
    if is_dataclass(value):
        return _record_to_json(value)
    if isinstance(value, Mapping):
        return {key: to_json_value(element) for key, element in value.items()}
    if isinstance(value, tuple | list):
        return [to_json_value(element) for element in value]
    if not isinstance(value, float):
        return value
    if math.isnan(value):
        return None
    return str(float(value)) if math.isinf(value) else float(value)
