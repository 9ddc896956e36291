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
    find_sample_weights,
    find_weights,
    unclear_base_error,
    unclear_weights_error,
)
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.layout import has_header
from calibrant._files.tabular.roles import NATS_PER_UNIT, Roles, to_logprob
from calibrant._files.tabular.rows import RowReader

_OPTIONS = {
    "format",
    "column",
    "values",
    "text_column",
    "document_column",
    "weight_column",
    "mask_column",
    "decimal",
    "sample_weight",
}


def choose_score_roles(sample: SourceSample) -> Roles:
    """Return the roles of the columns in a source that is read without `--data`."""
    options, joined = sample.options, sample.first.joined
    sample_weights = find_sample_weights(sample)
    visible = _view_own_columns(sample).without([sample_weights])
    score_columns = _list_score_columns(visible)
    if len(score_columns) == 1 and not options.values and not sample_weights and not joined:
        _refuse_model(visible, score_columns[0])
    roles = classes.choose_predictions(visible, score_columns) or _choose_scores(visible)
    roles = replace(roles, sample_weights=sample_weights)
    free = [name for name in sample.columns if name not in roles.columns]
    roles = choose_masks(replace(roles, header=frozenset(sample.columns)), free, options.mask_column)
    for name in names.find_columns(sample.columns, names.TRUE_LABEL) if options.mask_column is None else ():
        if (labels := sample.numbers(name)) is not None and -100 in labels:
            roles = replace(roles, masks=(*roles.masks, name))
    weights = find_weights(free, {*names.COUNT, *names.TARGET_PROB} - {"n"}, options.weight_column)
    if roles.classes:
        if weights and (options.weight_column or not sample_weights):
            raise CalibrantError(
                f"a classifier's rows are one draw each, and {quote(weights)} may weight them; pass --sample-weight "
                f"{shlex.quote(weights)} for importance, or --weight-column none to count each once"
            )
        used = {*_OPTIONS, "soft_labels", *(["labels_from"] * (roles.first_label is not None))}
        roles = choose_documents(sample, replace(roles, options_used=frozenset(used | {"targets"} if joined else used)))
        return replace(roles, ids=joined.ids, counter=None) if joined and joined.ids not in roles.documents else roles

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
    return _choose_first_tokens(sample, choose_documents(sample, roles))


def _view_own_columns(sample: SourceSample) -> SourceSample:
    """Return the sample with the labels that `--targets` joined to it, and without the other columns of that table."""
    if (joined := sample.first.joined) is None:
        return sample
    labels = [name for name in joined.added if name == joined.labels or name.startswith(joined.shares or "\0")]
    sample = sample.without(
        {*joined.added, joined.ids} - {*labels}, text_column=joined.labels, soft_labels=joined.shares
    )
    own = [name for name in sample.columns if name not in labels and has_header(name)]
    if len(own) != 1 or sample.is_list(own[0]) or sample.options.values:
        return sample
    # One probability that was given without knowing the label cannot be that of the true class.
    if classes.could_be_probabilities(sample.numbers(own[0])) and names.normalise(own[0]) not in names.NEGATIVE:
        return sample.without((), values="positive", column=own[0])
    if sample.numbers(own[0]) is None:
        raise CalibrantError(f"its {quote(own[0])} holds predicted labels and no probabilities; save each class's")
    return sample


def _list_score_columns(sample: SourceSample) -> list[str]:
    """Return the columns that are named like scores. Logs are more exact than probabilities, and so displace them."""
    named = names.find_columns(sample.columns, [*names.SCORES, "unlabelled"])
    return [name for name in named if names.infer_kind(name) != "prob"] or named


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
        elif names.find_column(sample.columns, names.ITEM) and (sets := names.find_column(sample.columns, names.GROUP)):
            advice = f"if each row is an item to choose from, pass --candidates {shlex.quote(sets)}"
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
    rows = classes.read_list_rows(sample, name)
    has_label = names.find_column(sample.scalar_columns(), names.TRUE_LABEL)
    has_choices = has_label and (names.find_column(lists, names.CHOICES) or (rows is not None and len(rows) > 1))
    if classes.are_ranked(rows) or (has_choices and not names.find_column(lists, (*names.TOKEN, "tokenids"))):
        raise CalibrantError(
            f"each {quote(name)} looks like a row's top or listed choices, which have no log loss; pass --values "
            "logits if it has a logit for every class, or --format table if it has the scores of a document's tokens"
        )


def _choose_first_tokens(sample: SourceSample, roles: Roles) -> Roles:
    """Return the roles with whether rows are running tokens, and what stands for the score of first ones."""
    reader = RowReader(sample.first, roles)
    frames = list(filter(len, (reader.select(f.first_rows(200) if roles.is_nested else f) for f in sample.frames)))
    if not frames or not (roles.documents or roles.is_nested):
        return replace(roles, has_sequences=len(sample) > 1 and bool(roles.outcomes) and not roles.ids)
    values = np.concatenate([sample.parse(frame.columns[roles.values[0]]) for frame in frames])
    starts, lengths = find_runs(np.concatenate([reader.read_documents(frame) for frame in frames]))
    is_certain = not sample.options.zeros and to_logprob(values[:1], roles.kind, None)[0] >= 0
    has_placeholders = len(starts) > 2 and is_certain and np.array_equal(np.flatnonzero(values == values[0]), starts)
    are_tokens = roles.is_nested or roles.outcomes or has_placeholders or np.isnan(values[starts]).mean() > 0.5
    if not are_tokens or np.mean(lengths > 1) < 0.5:
        return roles
    return replace(roles, has_sequences=True, placeholder=float(values[0]) if has_placeholders else None)


def _refuse_model(sample: SourceSample, name: str) -> None:
    """Refuse scores that are one distribution over distinct outcomes, which is a model that was given no data."""
    kind, logprob = names.infer_kind(name), _read_logprob(sample, name)
    if logprob is None or sample.is_list(name) or names.find_column(sample.columns, names.CHANGING_THE_ROWS):
        return
    words = (
        other
        for other in sample.scalar_columns([name])
        if names.normalise(other) in names.TEXT or sample.numbers(other) is None
    )
    lists_outcomes = any(len(set(sample.labels(other))) > max(0.9 * len(sample), 1) for other in words)
    # The first rows of any model that fits in memory hold more than this, so long sequences need no second pass.
    if (
        lists_outcomes
        and (logprob > -16).any()
        and sample.adds_up_to_one(name, kind, sample.options.log_base or names.infer_base(name))
    ):
        raise CalibrantError(
            "its probabilities add up to 1, as a model's do; give the held-out data with --data or, if they are the "
            f"scores of held-out outcomes, pass --values {kind or 'logprob'}"
        )
