"""Reading a hosted model as a classifier: the first token of each reply is its answer among some choices."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from calibrant._analysis.metrics import CLASSIFIER_METRICS, OUTSIDE_CHOICES
from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import OUTSIDE
from calibrant._core.totals import Origin
from calibrant._files import names
from calibrant._files.open.streams import InputFile
from calibrant._files.scores.reader import ReadRequest
from calibrant._files.scores.servers.replies import Reply
from calibrant._files.scores.servers.tokens import TokenList
from calibrant._files.tabular.chooser.common import choose_documents, find_sample_weights
from calibrant._files.tabular.chooser.sample import SourceSample, normalise_label
from calibrant._files.tabular.fields import FieldReader, find_slice_columns
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.roles import Roles
from calibrant._files.tabular.rows import RowReader
from calibrant._files.tabular.targets import read_ids
from calibrant._logits.predictions import Limits, Predictions

_OPTIONS = frozenset({"targets", "choices", "text_column", "document_column", "sample_weight"})
_ROUNDING = 1e-6  # of a sum of probabilities that a server gives in float32
_NO_SCORE = -9999.0


class Answers(NamedTuple):
    """The replies that did not fail, each with what its first token's list says of the choices."""

    ids: list[str]
    masses: Array  # shaped (replies, choices), with the variants of each choice added up
    is_listed: Array  # likewise
    remainder: Array  # the probability of all the tokens that are not listed
    failed_ids: list[str | None]
    server: str

    @property
    def logits(self) -> Array:
        """The logs of the masses. Where no choice has any, all are equal."""
        return log(np.where(self.masses.any(axis=1, keepdims=True), self.masses, 1.0))


def _normalise_token(text: str) -> str:
    return text.strip().casefold()


def collect_answers(replies: Iterable[Reply], choices: Sequence[str]) -> Answers:
    """Return the mass that each reply puts on each choice, and refuse choices that a first token cannot tell."""
    index = {_normalise_token(choice): at for at, choice in enumerate(choices)}
    if len(index) < max(len(choices), 2) or "" in index:
        raise CalibrantError(
            f"the choices {names.listing(choices)} must be at least two, and differ by more than case or spaces; "
            "give them with --choices A,B,C"
        )
    ids, failed_ids, rows, remainders = [], [], [], []
    other_answers: set[str] = set()
    server = ""
    for reply in replies:
        reply_id = reply.id if reply.custom_id is None else reply.custom_id
        if reply.failed:
            failed_ids.append(reply_id)
            continue
        if reply_id is None:
            raise CalibrantError("a response has no id to join its label on; save each with a custom_id")
        listed = _list_first_tokens(reply_id, next((choice.tokens for choice in reply.choices.values()), TokenList()))
        row = np.full(len(choices), np.nan)
        for text, logprob in listed:
            if (at := index.get(_normalise_token(text))) is not None:
                row[at] = np.nan_to_num(row[at]) + math.exp(logprob)
        other_answers.add(_normalise_token(max(listed, key=lambda token: token[1])[0]))
        ids.append(reply_id)
        rows.append(row)
        remainders.append(1 - sum(math.exp(logprob) for _, logprob in listed))
        server = server or reply.server
    if not rows:
        raise CalibrantError("every request in it failed; send them again")
    is_listed = ~np.isnan(rows)
    _refuse_split_choices(choices, np.asarray(is_listed.any(axis=0)), other_answers - index.keys())
    return Answers(ids, np.nan_to_num(np.array(rows)), is_listed, np.maximum(remainders, 0.0), failed_ids, server)


def _list_first_tokens(reply_id: str, tokens: TokenList) -> list[tuple[str, float]]:
    """Return the likeliest first tokens of a reply, with the one that was drawn if it is not among them."""
    if not tokens.first_alternatives or tokens.unscored_first is not None:
        raise CalibrantError(
            f"the response {quote(reply_id)} lists no alternatives for its first token; ask for logprobs with "
            "top_logprobs: 20 (n_probs in llama.cpp), and do not echo the prompt"
        )
    if tokens.after_sampling:
        raise CalibrantError("its probabilities are the sampler's, not the model's; turn post_sampling_probs off")
    listed = list(tokens.first_alternatives)
    if all(text != tokens.text[0] for text, _ in listed):
        listed.append((tokens.text[0], tokens.logprobs[0]))
    return [token for token in listed if token[1] != _NO_SCORE]


def _refuse_split_choices(choices: Sequence[str], is_ever_listed: Array, other_answers: set[str]) -> None:
    """Refuse a choice that is never listed while its start is given as an answer, and choices of which none is."""
    for choice in np.array(choices, object)[~is_ever_listed]:
        starts = [
            text for text in other_answers if len(text) > choice.isalpha() and _normalise_token(choice).startswith(text)
        ]
        if starts:
            raise CalibrantError(
                f"the choice {quote(choice)} seems to take several tokens, as some responses start with "
                f"{quote(max(starts, key=len))}; ask for answers of one token, such as letters"
            )
    if not is_ever_listed.any():
        raise CalibrantError(
            f"no response lists any of the choices {names.listing(choices)}, and they start with "
            f"{names.listing(sorted(other_answers))}; write the labels as the model gives them, with nothing before"
        )


def read_choices(file: InputFile, replies: Iterable[Reply], request: ReadRequest) -> Iterator[Predictions]:
    """Yield the replies as one batch, with the labels, documents, weights and fields of the table of targets."""
    assert request.checklist is not None
    targets, options = request.checklist.targets, file.read_options
    _, id_column = targets.choose_ids(["custom_id"])
    label_column = targets.choose_labels(id_column, options.text_column)
    spellings = {
        normalise_label(label): label for label in read_ids(targets.table.head, label_column).unique().to_pylist()
    }
    choices = options.list_choices() or sorted(spellings.values())
    answers = collect_answers(replies, choices)

    failed_ids = sorted({reply_id for reply_id in answers.failed_ids if reply_id is not None} - {*answers.ids})
    rows = targets.find_rows(pa.array([*answers.ids, *failed_ids], pa.large_string()), id_column)
    request.checklist.tick(rows, id_column)
    rows = rows[: len(answers.ids)]
    frame = Frame(
        {name: column.take(rows) for name, column in targets.table.head.columns.items()}, last=True, places=rows
    )
    table = targets.table._replace(file=replace(targets.table.file, read_options=options), head=frame)
    try:
        batch = _label_answers(answers, choices, table, Roles(outcomes=label_column, ids=id_column), request)
    except CalibrantError as error:
        raise CalibrantError(f"in {targets.name}, {error}") from None
    assert batch.origin.source is not None
    yield replace(
        batch, origin=replace(batch.origin, source=replace(batch.origin.source, format=file.described(answers.server)))
    )


def _label_answers(
    answers: Answers, choices: list[str], table: TableFile, roles: Roles, request: ReadRequest
) -> Predictions:
    """Return the answers as predictions. The table's one frame has the row of targets for each of them."""
    frame, label_column = table.head, roles.outcomes or ""
    sample = SourceSample(table, (), lambda _: table)
    chosen = choose_documents(
        sample, replace(roles, sample_weights=find_sample_weights(sample), classes=tuple(choices))
    )
    roles = replace(chosen, ids=roles.ids, counter=None)
    index = {normalise_label(choice): at for at, choice in enumerate(choices)}
    labels = np.array([index.get(normalise_label(label), -1) for label in frame.labels(label_column)])
    frame.refuse(label_column, labels < 0, f"is none of the choices {names.listing(choices)}; see --choices")

    rows = RowReader(table, roles, 0, find_slice_columns(frame, request.slice_request), request.needs.columns)
    fields = FieldReader(table, request.slice_request, label_column, roles.columns).read_required(frame)
    request = request._replace(slice_request=request.slice_request._replace(classes=True))
    source = rows.take_provenance(
        f"renormalised over {names.listing(choices)}", scores="the first token's top_logprobs"
    )
    source = replace(source, columns={**source.columns, "outcomes": f"{label_column} in {table.file.name}"})
    return Predictions(
        logits=answers.logits,
        targets=labels,
        documents=rows.read_documents(frame),
        weights=rows.read_sample_weights(frame),
        classes=tuple(choices),
        statistics={OUTSIDE: np.maximum(1 - answers.masses.sum(axis=1), 0), **rows.read_statistics(frame)},
        misses=answers.masses.sum(axis=1) == 0,
        limits=_find_limits(answers, labels),
        slice_fields=request.slice_fields(fields, (len(frame),)),
        origin=Origin(
            failed=len(answers.failed_ids) - len({*answers.failed_ids} & {*answers.ids}),
            source=source,
            task="classifier",
            metrics=(*CLASSIFIER_METRICS, OUTSIDE_CHOICES.name),
            options_used=_OPTIONS,
            from_server=True,
        ),
    )


def _find_limits(answers: Answers, labels: Array) -> Limits:
    """Return the limits that hold if all the probability that is not listed may be on choices that are not."""
    own = np.arange(len(labels)), labels
    total, is_label_listed = answers.masses.sum(axis=1), answers.is_listed[own]
    unlisted = np.where(
        answers.is_listed.all(axis=1) | (answers.remainder <= _ROUNDING * total), 0.0, answers.remainder
    )
    unlisted = np.where(is_label_listed, unlisted, np.maximum(unlisted, _ROUNDING))
    with np.errstate(all="ignore"):
        share = np.where(total > 0, unlisted / (total + unlisted), 1.0)
        ceiling = log(np.where(is_label_listed & (total > 0), answers.masses[own] / total, share))
        return Limits(ceiling, np.where(is_label_listed, -np.log1p(-share), np.inf), share)
