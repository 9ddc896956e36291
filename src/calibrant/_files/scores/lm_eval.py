"""Reading the samples that lm-eval writes with `--log_samples`. One observation is a whole sequence."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant._base.arrays import Array, short_checksum
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import FILE_COLUMN
from calibrant._core.provenance import Provenance
from calibrant._core.totals import Origin
from calibrant._files.names import listing
from calibrant._files.open.streams import InputFile
from calibrant._files.scores.batch_builder import NATURAL_LOGS, BatchBuilder, explain_bad_record, parse_logprob
from calibrant._files.scores.classes import CLASSIFIER
from calibrant._files.scores.events import holds_events
from calibrant._files.scores.reader import Batch, ReadRequest
from calibrant._files.tabular.fields import read_record_fields
from calibrant._logits.predictions import Predictions

_ROLLING_KEYS = {"bits_per_byte", "byte_perplexity", "word_perplexity"}  # the metrics of a loglikelihood_rolling task
_SEVERAL_ANSWERS = (
    "the question has several right answers, so no one choice is its outcome; "
    "leave such questions out of the file, or use a task with one right answer"
)
# The keys of a sample that are not metrics, and the metrics by which lm-eval takes `target` for the one right choice.
_SAMPLE_KEYS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}
_CHOICE_METRICS = {"acc", "acc_norm", "acc_bytes", "acc_mutual_info", "exact_match", "mcc", "brier_score"}
_NOT_PER_TOKEN = "Each observation is a whole sequence, so perplexity is not per token."


@dataclass(frozen=True)
class _Question:
    """One sample of a task. A task that scores running text has a single choice in each."""

    where: str  # its place in the file, for messages
    document: str
    logprobs: list[float]  # one for each choice
    continuations: list[str]  # each choice's text
    target: object  # as logged: an index, a choice's text, or a list of either
    accuracy: object  # lm-eval's `acc`, which is 1 if the likeliest choice is the right one
    nbytes: list[float]  # one value, or none if the sample does not say
    checksum: list[float]  # of `doc`: one value, or none if the sample has no `doc_hash`
    doc_answer: int | None  # the right choice according to `doc`, where the layout of that is known
    doc: dict[str, Any]  # the row of the task's dataset
    metrics: dict[str, float]  # those that lm-eval logged as one number

    @property
    def has_shared_ending(self) -> bool:
        """Whether the choices differ in their context, as in Winogrande. The target is then the ending of them all."""
        return len(self.continuations) > 1 and set(self.continuations) == {str(self.target).strip()}

    def fits_accuracy(self, gold: int) -> bool:
        """Return whether the logged `acc`, if there is one, is what it would be if `gold` were the right choice."""
        if self.accuracy not in (0, 1):
            return True
        return (int(np.argmax(self.logprobs)) == gold) == bool(self.accuracy)

    def match_index(self, target: object) -> int | None:
        """Return the choice that the target names, if it is read as an index."""
        return {str(index): index for index in range(len(self.logprobs))}.get(str(target))

    def match_text(self, target: object) -> int | None:
        """Return the choice that the target names, if it is read as the text of exactly one."""
        text = str(target).strip()
        return self.continuations.index(text) if self.continuations.count(text) == 1 else None


def recognises(file: InputFile) -> bool:
    return not holds_events(file) and {"doc_id", "filtered_resps"} <= file.first_record.keys()


def read(file: InputFile, request: ReadRequest) -> Iterator[Batch]:
    """Yield the right choices' scores as one batch, renormalised over each question's choices if that is asked for."""
    renormalise = file.read_options.renormalise
    questions, filters, n_skipped = _read_questions(file, request.prefix)
    golds = _find_gold_choices(questions)
    builder = BatchBuilder(digest_name="lm-eval")
    for question, gold in zip(questions, golds, strict=True):
        builder.add(question.document, [question.logprobs[gold]], nbytes=question.nbytes, checksums=question.checksum)
        if len(question.logprobs) > 1 and not question.fits_accuracy(gold):
            raise CalibrantError(
                f"{question.where}: its acc does not fit the target {quote(question.target)}, so that is not the "
                "index of the one right choice; log that index, counting from 0, as the target"
            )

    notes = []
    if len(filters) > 1:
        notes.append(f"Of {len(filters)} filters only the first, {quote(filters[0])}, was read.")
    if not renormalise and any(len(question.logprobs) > 1 for question in questions):
        notes.append(
            "These are the gold choices' own probabilities. Pass --renormalise to score and audit among the choices."
        )
    source = _describe_reading(questions, n_skipped, renormalise=renormalise)
    scores = builder.take(Origin((*notes, _NOT_PER_TOKEN), source=source, task="strings"))
    fields = read_record_fields([question.doc for question in questions], request.slice_request)
    statistics = {FILE_COLUMN + name: _collect_metric(questions, name) for name in request.needs.columns}
    if not renormalise:
        yield scores.with_columns(fields=fields, statistics=statistics)
        return
    yield Predictions(
        logits=_stack_choices(questions),
        targets=np.array(golds),
        documents=scores.columns.documents,
        digests=scores.columns.digests,
        statistics=statistics,
        is_padded=len({len(question.logprobs) for question in questions}) > 1,
        slice_fields=request.slice_fields(fields, (len(golds),)),
        origin=Origin(tuple(notes), source=source).merge(CLASSIFIER),
    )


def _collect_metric(questions: list[_Question], name: str) -> Array:
    """Return each question's value of a metric that lm-eval logged."""
    for question in questions:
        if not np.isfinite(question.metrics.get(name, np.nan)):
            raise CalibrantError(f"{question.where} has no number {quote(name)}; it has {listing(question.metrics)}")
    return np.array([question.metrics[name] for question in questions], np.float64)


def _stack_choices(questions: list[_Question]) -> Array:
    """Return the choices' log-probabilities, shaped (questions, most choices) and padded with -inf."""
    counts = [len(question.logprobs) for question in questions]
    if min(counts) < 2:
        raise CalibrantError("--renormalise needs a multiple-choice task, but a row has only one continuation")
    width = max(counts)
    return np.array([question.logprobs + [-np.inf] * (width - len(question.logprobs)) for question in questions])


def _describe_reading(questions: list[_Question], n_skipped: int, *, renormalise: bool) -> Provenance:
    columns = {"scores": "filtered_resps", "documents": "doc_id"}
    if any(question.has_shared_ending for question in questions):
        columns["outcomes"] = "acc" if all(question.doc_answer is None for question in questions) else "doc.answer"
    elif any(len(question.logprobs) > 1 for question in questions):
        columns["outcomes"] = "target"
    unit = f"{NATURAL_LOGS}, renormalised over the choices" if renormalise else f"{NATURAL_LOGS} of whole sequences"
    return Provenance("lm-eval", columns, unit, left_out={"rows of other filters": n_skipped} if n_skipped else {})


def _read_questions(file: InputFile, prefix: str) -> tuple[list[_Question], list[str], int]:
    """Return the questions under the file's first filter, every filter's name, and the number of other records.

    A filter is one of lm-eval's ways to post-process responses, and each question is logged once for each filter.
    """
    questions: dict[str, _Question] = {}
    filters: dict[str, None] = {}  # an ordered set
    n_skipped = 0
    for where, record in file.records():
        with explain_bad_record(where, "lm-eval"):
            filter_name = str(record.get("filter"))
            filters.setdefault(filter_name)
            if filter_name != next(iter(filters)):
                n_skipped += 1
                continue
            question = _parse_question(where, record, prefix)
            first = questions.setdefault(question.document, question)
            if first is not question and ("filter" in record or first.logprobs != question.logprobs):
                raise CalibrantError(f"doc_id {quote(record['doc_id'])} comes twice; give each task its own file")
    return list(questions.values()), list(filters), n_skipped


def _parse_question(where: str, record: dict[str, Any], prefix: str) -> _Question:
    """Return one logged sample of lm-evaluation-harness, with a log-probability for each of its continuations."""
    requests = record.get("arguments") or []
    if isinstance(requests, dict):
        requests = [list(request.values()) for request in requests.values()]
    logprobs = _parse_logprobs(record, requests)
    continuations = [str(request[-1]).strip() for request in requests[: len(logprobs)]]
    doc = record["doc"] if isinstance(record.get("doc"), dict) else {}
    if _has_several_answers(doc, continuations):
        raise CalibrantError(_SEVERAL_ANSWERS)
    if len(logprobs) > 1:
        _require_one_right_choice(record)
    loglikelihood_and_bytes = record.get("bits_per_byte") or record.get("byte_perplexity")
    return _Question(
        where=where,
        document=f"{prefix}{record['doc_id']}",
        logprobs=logprobs,
        continuations=continuations,
        target=record.get("target"),
        accuracy=record.get("acc"),
        nbytes=[float(abs(int(loglikelihood_and_bytes[1])))] if loglikelihood_and_bytes else [],
        checksum=[short_checksum(str(record["doc_hash"]))] if "doc_hash" in record else [],
        doc_answer=_find_winogrande_answer(doc, [str(request[0]) for request in requests]),
        doc=doc,
        metrics={
            key: value for key, value in record.items() if key not in _SAMPLE_KEYS and isinstance(value, int | float)
        },
    )


def _parse_logprobs(record: dict[str, Any], requests: list[Any]) -> list[float]:
    """Return each choice's log-probability. A record of generated text is refused."""
    responses = record["filtered_resps"]
    # A loglikelihood task logs [logprob, is_greedy] for each choice, and a rolling task logs one number.
    are_pairs = all(
        isinstance(response, list) and len(response) == 2 and str(response[1]) in ("True", "False")
        for response in responses
    )
    is_rolling = len(responses) == 1 and (_ROLLING_KEYS & record.keys() or list(map(len, requests)) == [1])
    has_generation_options = any(isinstance(argument, dict) for request in requests for argument in request)
    if not responses or not (are_pairs or is_rolling) or has_generation_options:
        raise CalibrantError(
            "it holds generated text (generate_until), not log-probabilities; use a loglikelihood task"
        )
    if "acc_mutual_info" in record or "acc_mutual_info" in (record.get("metrics") or ()):
        responses = responses[: len(responses) // 2]  # The rest score the same choices with no context.
    return [parse_logprob(response[0] if are_pairs else response) for response in responses]


def _require_one_right_choice(record: dict[str, Any]) -> None:
    """Refuse a question whose task judges it by something else than whether one choice is the likeliest."""
    metrics = [key for key in record if key not in _SAMPLE_KEYS and not key.endswith("_hash")]
    accuracy = record.get("acc")
    if isinstance(accuracy, float) and accuracy not in (0, 1):
        raise CalibrantError(f"by its acc of {accuracy:.3g}, {_SEVERAL_ANSWERS}")
    # For a metric such as F1 that is found over all the questions, lm-eval logs the right choice and the likeliest.
    if metrics and not any(key in _CHOICE_METRICS or isinstance(record[key], list) for key in metrics):
        raise CalibrantError(
            f"its task is judged by {listing(metrics)}, which do not show that the target is the one right choice; "
            "use a task that logs acc"
        )


def _has_several_answers(doc: dict[str, Any], continuations: list[str]) -> bool:
    """Return whether this is a question of TruthfulQA's mc2 with several true answers, for which it logs a target of 0.

    The task mc1 has the same `doc`, so the choices are compared too.
    """
    targets = doc.get("mc2_targets")
    if not isinstance(targets, dict) or [str(text).strip() for text in targets["choices"]] != continuations:
        return False
    return list(targets["labels"]).count(1) > 1


def _find_winogrande_answer(doc: dict[str, Any], contexts: list[str]) -> int | None:
    """Return the index of the right choice by Winogrande's `answer`, which counts from 1, or None for another task."""
    if len(contexts) != 2 or not {"option1", "option2", "answer"} <= doc.keys():
        return None
    if not (contexts[0].endswith(str(doc["option1"])) and contexts[1].endswith(str(doc["option2"]))):
        return None
    return {"1": 0, "2": 1}.get(str(doc["answer"]))


def _find_gold_choices(questions: list[_Question]) -> list[int]:
    """Return each question's right choice.

    A target may be an index or a choice's text, and one file keeps to one of the two. If both readings work and they
    differ, the logged `acc` decides.
    """
    by_index = tuple(_find_gold(question, question.match_index) for question in questions)
    by_text = tuple(_find_gold(question, question.match_text) for question in questions)
    readings = [[gold for gold in golds if gold is not None] for golds in {by_index, by_text} if None not in golds]
    if len(readings) > 1:
        readings = [golds for golds in readings if all(map(_Question.fits_accuracy, questions, golds))]
    if len(readings) == 1:
        return readings[0]

    unmatched = (
        question
        for question, index_gold, text_gold in zip(questions, by_index, by_text, strict=True)
        if index_gold is None and text_gold is None
    )
    culprit = next(unmatched, questions[0])
    target = quote(culprit.target)
    if len(_parse_list(culprit.target)) > 1:
        raise CalibrantError(f"{culprit.where}: by its target {target}, {_SEVERAL_ANSWERS}")
    raise CalibrantError(f"{culprit.where}: the target {target} does not single out one choice; log its index")


def _find_gold(question: _Question, match: Callable[[object], int | None]) -> int | None:
    """Return the right choice when targets are read by `match`, or None if that does not single one out."""
    if len(question.logprobs) == 1:
        return 0
    if question.has_shared_ending:
        return _find_gold_context(question)
    if (gold := match(question.target)) is not None:
        return gold
    golds = set(map(match, _parse_list(question.target)))
    return golds.pop() if len(golds) == 1 else None


def _find_gold_context(question: _Question) -> int:
    """Return the only choice that fits both `acc` and `doc`, for a question whose choices differ only in context."""
    golds = [
        gold
        for gold in range(len(question.logprobs))
        if question.fits_accuracy(gold) and question.doc_answer in (None, gold)
    ]
    if len(golds) != 1:
        raise CalibrantError(
            f"{question.where}: the choices differ only in their context, and acc and doc do not single out the right "
            "one; log its index as the target"
        )
    return golds[0]


def _parse_list(target: object) -> list[object]:
    """Return the items of a target that is a list or a list as Python prints it, and [] for any other target."""
    if isinstance(target, str) and target.startswith("[") and len(target) < 10_000:
        try:
            target = ast.literal_eval(target)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return []
    return target if isinstance(target, list) else []
