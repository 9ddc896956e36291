"""The samples that lm-eval writes with `--log_samples`. One observation is a whole sequence."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant._base.arrays import digest
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.streams import File
from calibrant._files.scores.batch_builder import NATURAL_LOGS, BatchBuilder, expecting, logprob_of
from calibrant._files.scores.events import holds_events
from calibrant._files.scores.reader import ReadRequest
from calibrant._files.tabular.fields import in_records
from calibrant._logits.scoring import score_logits

_ROLLING_KEYS = {"bits_per_byte", "byte_perplexity", "word_perplexity"}
_SEVERAL = (
    "the question has several right answers, so no one choice is its outcome; "
    "leave such questions out of the file, or use a task with one right answer"
)


def recognises(file: File) -> bool:
    return not holds_events(file) and {"doc_id", "filtered_resps"} <= file.first_record.keys()


@dataclass(frozen=True)
class _Row:
    where: str
    document: str
    logprobs: list[float]
    continuations: list[str]
    target: object
    correct: object
    nbytes: list[float]  # empty where the row does not say
    checksum: list[float]
    stated: int | None  # the right choice by the row's `doc`, where its layout is known
    doc: dict[str, Any]

    @property
    def shares_ending(self) -> bool:
        """Whether the choices differ in their context, as in Winogrande. The target is then the ending of them all."""
        return len(self.continuations) > 1 and set(self.continuations) == {str(self.target).strip()}


def _row(where: str, record: dict[str, Any], prefix: str) -> _Row:
    requests = record.get("arguments") or []
    if isinstance(requests, dict):
        requests = [list(request.values()) for request in requests.values()]
    answers = record["filtered_resps"]
    pairs = all(isinstance(item, list) and len(item) == 2 and str(item[1]) in ("True", "False") for item in answers)
    rolling = len(answers) == 1 and (_ROLLING_KEYS & record.keys() or [len(request) for request in requests] == [1])
    if not answers or not (pairs or rolling) or any(isinstance(item, dict) for request in requests for item in request):
        raise CalibrantError(
            "it holds generated text (generate_until), not log-probabilities; use a loglikelihood task"
        )
    if "acc_mutual_info" in record or "acc_mutual_info" in (record.get("metrics") or ()):
        answers = answers[: len(answers) // 2]
    checksum = [digest(str(record["doc_hash"]))] if "doc_hash" in record else []
    sizes = record.get("bits_per_byte") or record.get("byte_perplexity")
    nbytes = [float(abs(int(sizes[1])))] if sizes else []
    logprobs = [logprob_of(answer[0] if pairs else answer) for answer in answers]
    continuations = [str(request[-1]).strip() for request in requests[: len(answers)]]
    document = f"{prefix}{record['doc_id']}"
    doc = record["doc"] if isinstance(record.get("doc"), dict) else {}
    if _has_several_truths(doc, continuations):
        raise CalibrantError(_SEVERAL)
    stated = _winogrande(doc, [str(request[0]) for request in requests])
    target, correct = record.get("target"), record.get("acc")
    return _Row(where, document, logprobs, continuations, target, correct, nbytes, checksum, stated, doc)


def _has_several_truths(doc: dict[str, Any], continuations: list[str]) -> bool:
    """TruthfulQA's mc2 logs a target of 0, however many answers are true. Its mc1 has the same `doc`."""
    truths = doc.get("mc2_targets")
    if not isinstance(truths, dict) or [str(text).strip() for text in truths["choices"]] != continuations:
        return False
    return list(truths["labels"]).count(1) > 1


def _winogrande(doc: dict[str, Any], contexts: list[str]) -> int | None:
    """The choice that `answer` names, counting from 1, if the contexts do end with the two options."""
    if len(contexts) != 2 or not {"option1", "option2", "answer"} <= doc.keys():
        return None
    if not all(context.endswith(str(doc[key])) for context, key in zip(contexts, ("option1", "option2"), strict=True)):
        return None
    return {"1": 0, "2": 1}.get(str(doc["answer"]))


def _listed(target: object) -> list[object]:
    """The items of a target that is a list, which lm-eval writes as Python would print it."""
    if isinstance(target, str) and target.startswith("[") and len(target) < 10_000:
        try:
            target = ast.literal_eval(target)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return []
    return target if isinstance(target, list) else []


def _index(row: _Row, target: object) -> int | None:
    return {str(index): index for index in range(len(row.logprobs))}.get(str(target))


def _text(row: _Row, target: object) -> int | None:
    text = str(target).strip()
    return row.continuations.index(text) if row.continuations.count(text) == 1 else None


def _agrees(row: _Row, gold: int) -> bool:
    return row.correct not in (0, 1) or (int(np.argmax(row.logprobs)) == gold) == bool(row.correct)


def _by_context(row: _Row) -> int:
    """The right one of choices that share their ending: the only one that fits both `acc` and the `doc`."""
    fits = [gold for gold in range(len(row.logprobs)) if _agrees(row, gold) and row.stated in (None, gold)]
    if len(fits) != 1:
        raise CalibrantError(
            f"{row.where}: the choices differ only in their context, and acc and doc do not single out the right one; "
            "log its index as the target"
        )
    return fits[0]


def _read_as(row: _Row, way: Callable[[_Row, object], int | None]) -> int | None:
    if len(row.logprobs) == 1:
        return 0
    if row.shares_ending:
        return _by_context(row)
    if (gold := way(row, row.target)) is not None:
        return gold
    listed = {way(row, item) for item in _listed(row.target)}
    return listed.pop() if len(listed) == 1 else None


def _gold(rows: list[_Row]) -> list[int]:
    """Each question's right choice. A target may be an index or a choice's text, and one file keeps to one way."""
    readings = {tuple(_read_as(row, way) for row in rows) for way in (_index, _text)}
    whole = [[gold for gold in reading if gold is not None] for reading in readings if None not in reading]
    if len(whole) > 1:
        whole = [reading for reading in whole if all(map(_agrees, rows, reading))]
    if len(whole) == 1:
        return whole[0]
    row = next((row for row in rows if _read_as(row, _index) is None and _read_as(row, _text) is None), rows[0])
    if len(_listed(row.target)) > 1:
        raise CalibrantError(f"{row.where}: by its target {quote(row.target)}, {_SEVERAL}")
    raise CalibrantError(f"{row.where}: the target {quote(row.target)} does not single out one choice; log its index")


def _source(rows: list[_Row], others: int, renormalised: bool) -> Provenance:
    columns = {"scores": "filtered_resps", "documents": "doc_id"}
    if any(row.shares_ending for row in rows):
        columns["outcomes"] = "acc" if all(row.stated is None for row in rows) else "doc.answer"
    elif any(len(row.logprobs) > 1 for row in rows):
        columns["outcomes"] = "target"
    unit = f"{NATURAL_LOGS}, renormalised over the choices" if renormalised else f"{NATURAL_LOGS} of whole sequences"
    return Provenance("lm-eval", columns, unit, left_out={"rows of other filters": others} if others else {})


def read(file: File, request: ReadRequest) -> Iterator[Scores]:
    """The gold answers' scores, renormalised over each question's choices if that is asked for."""
    rows: dict[str, _Row] = {}
    filters: dict[str, None] = {}
    others = 0
    for where, record in file.records():
        with expecting(where, "lm-eval"):
            filters.setdefault(str(record.get("filter")))
            if str(record.get("filter")) != next(iter(filters)):
                others += 1
            else:
                row = _row(where, record, request.prefix)
                first = rows.setdefault(row.document, row)
                if first is not row and ("filter" in record or first.logprobs != row.logprobs):
                    raise CalibrantError(f"doc_id {quote(record['doc_id'])} comes twice; give each task its own file")
    notes = []
    if len(filters) > 1:
        notes.append(f"Of {len(filters)} filters only the first, {quote(next(iter(filters)))}, was read.")
    found, gathered = list(rows.values()), BatchBuilder(digest="lm-eval")
    gold, width = _gold(found), max((len(row.logprobs) for row in found), default=0)
    for row, answer in zip(found, gold, strict=True):
        gathered.add(row.document, [row.logprobs[answer]], nbytes=row.nbytes, checksums=row.checksum)
    if odd := sum(not _agrees(row, answer) for row, answer in zip(found, gold, strict=True) if len(row.logprobs) > 1):
        notes.append(f"In {odd} question(s) lm-eval's acc does not fit the target; check that it is the right choice.")
    if width > 1 and not file.read_options.renormalise:
        notes.append(
            "These are the gold choices' own probabilities. Pass --renormalise to score and audit among the choices."
        )
    source = _source(found, others, file.read_options.renormalise)
    whole = "Each observation is a whole sequence, so perplexity is not per token."
    scores = gathered.take(Origin((*notes, whole), source=source))
    fields = in_records([row.doc for row in found], request.slice_request)
    if not file.read_options.renormalise:
        yield scores.with_columns(fields=fields)
        return
    if min(len(row.logprobs) for row in found) < 2:
        raise CalibrantError("--renormalise needs a multiple-choice task, but a row has only one continuation")
    logits = np.array([row.logprobs + [-np.inf] * (width - len(row.logprobs)) for row in found])
    among = score_logits(
        logits, gold, scores.columns.documents, request.powers, slice_fields=request.slice_fields(fields, (len(gold),))
    )
    yield among.with_columns(digests=scores.columns.digests).with_totals(
        origin=Origin(tuple(notes), source=source),
    )
