"""Choosing the columns of a table of scores, or of a classifier's predictions."""

import shlex
from dataclasses import replace

import numpy as np

from calibrant._base.arrays import Array, find_runs
from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.tabular.chooser import classes
from calibrant._files.tabular.chooser.common import (
    choose_documents,
    choose_masks,
    unclear_base_error,
    unclear_weights_error,
)
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.layout import UNLABELLED
from calibrant._files.tabular.roles import NATS_PER_UNIT, Roles, to_logprob
from calibrant._files.tabular.rows import RowReader

_OPTIONS = {"format", "column", "values", "text_column", "document_column", "weight_column", "mask_column", "decimal"}


def choose_score_roles(sample: SourceSample) -> Roles:
    """Return the roles of the columns in a source that is read without `--data`."""
    options = sample.options
    roles = classes.choose_predictions(sample, _list_score_columns(sample)) or _choose_scores(sample)
    free = [name for name in sample.columns if name not in roles.columns]
    roles = replace(roles, header=frozenset(sample.columns), masks=choose_masks(free, options.mask_column))
    weights = _choose_weights(free, options.weight_column)
    if roles.classes:
        if weights:
            why = "repeat them, or pass --weight-column none"
            raise CalibrantError(f"a classifier's rows cannot be weighted by {quote(weights)}; {why}")
        numbering = {"labels_from"} if roles.first_label is not None else set()
        return choose_documents(sample, replace(roles, options_used=frozenset({*_OPTIONS, *numbering, "map"})))

    if weights and not options.weight_column and names.normalise(weights) not in (*names.DRAWS, *names.TARGET_PROB):
        raise unclear_weights_error(weights)
    base = set() if roles.kind == "prob" else {"log_base"}
    roles = replace(
        roles,
        outcomes=names.find_column(filter(sample.is_list, free) if roles.is_nested else free, names.TEXT),
        weights=weights,
        nbytes=names.find_column(free, names.BYTES),
        options_used=frozenset({*_OPTIONS, *base, "zeros", "total_row"}),
    )
    if options.text_column:
        roles = replace(roles, outcomes=names.find_column(free, (), options.text_column))
    roles = _choose_first_tokens(sample, choose_documents(sample, roles))
    _refuse_model(sample, roles)
    return roles


def _list_score_columns(sample: SourceSample) -> list[str]:
    """Return the columns that are named like scores. Logs are more exact than probabilities, and so displace them."""
    named = names.find_columns(sample.columns, [*names.SCORES, "unlabelled"])
    return [name for name in named if names.infer_kind(name) != "prob"] or named


def _choose_weights(columns: list[str], flag: str | None) -> str | None:
    if flag == "none":
        return None
    candidates = names.find_columns(columns, [*(name for name in names.COUNT if name != "n"), *names.TARGET_PROB], flag)
    if len(candidates) > 1:
        raise CalibrantError(f"{names.listing(candidates)} could each be the weights; choose with --weight-column")
    return next(iter(candidates), None)


def _choose_scores(sample: SourceSample) -> Roles:
    """Return the column of scores with its unit. Several columns are one reading if they agree."""
    options = sample.options
    candidates = (
        names.find_columns(sample.columns, (), options.column) if options.column else _list_score_columns(sample)
    )
    if not candidates:
        advice = "name one with --column or, if this file is a model, give the held-out data with --data"
        if "inst#" in sample.columns:
            advice = "in Weka's output, give each class a heading such as p_NAME, and remove the stars"
        elif names.find_column(sample.columns, names.TRUE_LABEL):
            advice = "for the probability of class 1 pass --values positive, and for logits --values logits"
        raise CalibrantError(f"none of {names.listing(sample.columns)} is named like scores (logprob, nll); {advice}")
    if options.values == "count":
        raise CalibrantError("--values count does not describe a column of scores; use logprob, nll or prob")

    name = min(candidates, key=lambda name: names.infer_base(name) is None)
    kind = options.values or names.infer_kind(name)
    base = options.log_base or names.infer_base(name)
    if base is None and kind != "prob":
        witnesses = names.find_columns(sample.columns, names.SCORES)
        witnesses = [other for other in witnesses if names.infer_kind(other) == "prob" or names.infer_base(other)]
        bases = (_find_base(sample, name, kind, _read_logprob(sample, other)) for other in witnesses)
        base = next(filter(None, bases), None)
        if base is None and "surpris" in names.normalise(name):
            raise unclear_base_error(name)
    values = sample.numbers(name)
    logprob = None if values is None else to_logprob(values, kind, base)
    if not all(other == name or _find_base(sample, other, names.infer_kind(other), logprob) for other in candidates):
        raise CalibrantError(f"columns {names.listing(candidates)} could each hold the scores; choose with --column")
    roles = Roles(values=(name,), kind=None if kind == "count" else kind, base=base, is_nested=sample.is_list(name))
    if roles.is_nested and options.format != "table":
        _refuse_listed_choices(sample, name)
    elif kind == "logprob" and logprob is not None and not options.values and not roles.is_nested:
        classes.refuse_confidence(sample, name, np.exp(np.minimum(logprob, 0)))
    return roles


def _read_logprob(sample: SourceSample, name: str) -> Array | None:
    values = sample.numbers(name)
    return None if values is None else to_logprob(values, names.infer_kind(name), names.infer_base(name))


def _find_base(sample: SourceSample, name: str, kind: str | None, logprob: Array | None) -> str | None:
    """Return the base in which a column gives these log-probabilities, or None if it does so in none."""
    values = sample.numbers(name)
    if values is None or logprob is None or len(values) != len(logprob):
        return None
    is_known = np.isfinite(logprob) & (logprob != 0) & ~np.isnan(values)
    for base in NATS_PER_UNIT if is_known.any() else ():
        if np.median(np.abs(to_logprob(values[is_known], kind, base) / logprob[is_known] - 1)) < 0.01:
            return base
    return None


def _refuse_listed_choices(sample: SourceSample, name: str) -> None:
    """Refuse lists that look like the scores of each row's choices, and not like those of a document's tokens."""
    lists = [other for other in sample.columns if sample.is_list(other)]
    rows = sample.lists(name)
    values = sample.numbers(name)
    have_one_length = len(rows) > 1 and len(set(map(len, rows))) == 1 and len(rows[0]) > 1
    has_label = names.find_column(sample.scalar_columns(), names.TRUE_LABEL) is not None
    is_ranked = False
    if have_one_length and values is not None and len(values) >= 30 and len(values) % len(rows[0]) == 0:
        is_ranked = bool((np.diff(values.reshape(-1, len(rows[0]))) < 0).all()) and len(set(values)) > len(rows[0])
    has_choices = (have_one_length or names.find_column(lists, names.CHOICES)) and has_label
    if is_ranked or (has_choices and not names.find_column(lists, (*names.TOKEN, "tokenids"))):
        raise CalibrantError(
            f"each {quote(name)} looks like a row's top or listed choices, which have no log loss; pass --values "
            "logits if it has a logit for every class, or --format table if it has the scores of a document's tokens"
        )


def _choose_first_tokens(sample: SourceSample, roles: Roles) -> Roles:
    """Return the roles with whether rows are running tokens, and what a tool wrote for first ones that have no score.

    Zeros that gather at the ends of documents are refused, unless each document has just one, at its start.
    """
    (name,) = roles.values
    reader = RowReader(sample.first, roles)
    frames = [reader.select(frame.first_rows(200) if roles.is_nested else frame) for frame in sample.frames]
    values = np.concatenate([sample.parse(frame.columns[name]) for frame in frames])
    if not len(values):
        return roles
    starts = np.zeros(1, int)
    if roles.documents or roles.is_nested:
        starts, lengths = find_runs(np.concatenate([reader.read_documents(frame) for frame in frames if len(frame)]))
        roles = replace(roles, has_sequences=bool(np.mean(lengths > 1) >= 0.5))
    else:
        roles = replace(roles, has_sequences=len(values) > 1 and bool(roles.outcomes) and not roles.ids)
    if sample.options.zeros or not (roles.has_sequences or name == UNLABELLED):
        return roles

    logprob = to_logprob(values, roles.kind, roles.base)
    is_placeholder = values == values[0]
    if len(starts) > 2 and logprob[0] >= 0 and np.array_equal(np.flatnonzero(is_placeholder), starts):
        return replace(roles, placeholder=float(values[0]))
    sequences = [part[~np.isnan(part)] for part in np.split(logprob, starts[1:])]
    trimmed = [np.trim_zeros(part, "fb" if len(starts) > 1 else "f") for part in sequences]
    inner = np.concatenate(trimmed)
    n_padded = sum(len(short) < len(part) for short, part in zip(trimmed, sequences, strict=True))
    if 2 * n_padded >= len(starts) and 10 * np.count_nonzero(inner == 0) < len(inner):
        pandas = "; if the first line is pandas' header, pass --column 0" if sample.columns == [UNLABELLED] else ""
        raise CalibrantError(
            f"{quote(name)} has probability 1 where first tokens or padding would be; pass --zeros drop if those are "
            f"placeholders, or --zeros keep if they are scores{pandas}"
        )
    return roles


def _refuse_model(sample: SourceSample, roles: Roles) -> None:
    """Refuse scores that are one distribution over distinct outcomes, which is a model that was given no data."""
    (name,) = roles.values
    logprob = _read_logprob(sample, name)
    if sample.options.values or roles.weights or roles.documents or roles.is_nested or logprob is None:
        return
    outcomes = roles.outcomes or next(iter(sample.scalar_columns(roles.columns)), None)
    if outcomes is None or len(set(sample.labels(outcomes))) < 0.9 * len(sample) or len(sample) < 2:
        return
    # The first rows of any model that fits in memory hold more than this, so long sequences need no second pass.
    if np.nanmax(logprob) > -16 and sample.adds_up_to_one(
        name, lambda v: np.exp(to_logprob(v, roles.kind, roles.base))
    ):
        raise CalibrantError(
            "its probabilities add up to 1, as a model's do; give the held-out data with --data or, if they are the "
            f"scores of held-out outcomes, pass --values {shlex.quote(roles.kind or 'logprob')}"
        )
