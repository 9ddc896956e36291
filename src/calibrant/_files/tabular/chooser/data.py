"""Choosing the columns of held-out data, of training data, and of a table that is a model."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from calibrant._base.errors import CalibrantError
from calibrant._files import names
from calibrant._files.tabular.chooser.common import (
    choose_documents,
    choose_masks,
    find_sample_weights,
    find_weights,
    list_choices,
    unclear_base_error,
    unclear_weights_error,
)
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.layout import INDEX, UNLABELLED, has_header
from calibrant._files.tabular.roles import DataUse, Roles

_LABELS = ("label", "class", "name")  # usual names of outcomes, but not of the text for a language model


def choose_data_roles(sample: SourceSample, use: DataUse, conversation_columns: Collection[str]) -> Roles:
    """Return the roles of the columns in a table of outcomes, or else of conversations in the given columns.

    One set of flags serves both models and data, so one that names no column here may be meant for the other.
    """
    options = sample.options
    if options.values in ("positive", "confidence", "logits"):
        raise CalibrantError(f"--values {options.values} is for a classifier's predictions, which take no --data")
    used = {"format", "decimal", "total_row", "spaces"}
    sample_weights = find_sample_weights(sample) if use.is_held_out else None
    sample = sample.without(
        [sample_weights], **{"weight_column": options.weight_column or "none"} if sample_weights else {}
    )
    if conversation_columns:
        roles = Roles(values=tuple(conversation_columns))
        used |= {"text_column", "prompt_column", "completion_column"}
    else:
        outcomes = _find_flagged(sample, options.text_column)
        weights = _find_flagged(sample, options.weight_column) or _find_weights(sample, use, outcomes)
        roles = Roles(outcomes=outcomes or _choose_outcomes(sample, use, weights), weights=weights)
        roles = _choose_weighting(sample, use, roles)
        used |= {"text_column"} if outcomes else set()
        used |= {"values", "log_base"} if roles.weights else set()
        is_list_of_counts = UNLABELLED in sample.columns and options.weight_column in ("first", "last")
        used |= {"weight_column"} if is_list_of_counts or _find_flagged(sample, options.weight_column) else set()
    if use is not DataUse.MODEL:
        used |= {"mask_column", "weight_column"} if options.weight_column == "none" else {"mask_column"}
        roles = choose_masks(roles, sample.columns, options.mask_column or "none")
    if use.is_held_out:
        roles = choose_documents(sample, roles)
        used |= {"document_column", "sample_weight"}
    # Rows are numbered in place of ids that might not be unique across files, or that merging would lose.
    has_ids = not roles.weights and options.document_column != "none"
    roles = roles if has_ids else replace(roles, ids=None, counter=roles.counter if roles.documents else None)
    return replace(
        roles, sample_weights=sample_weights, header=frozenset(sample.first.head.columns), options_used=frozenset(used)
    )


def _find_flagged(sample: SourceSample, flag: str | None) -> str | None:
    is_present = flag and flag != "none" and names.find_columns(sample.columns, [names.normalise(flag)])
    return names.find_column(sample.columns, (), flag) if is_present else None


def _holds_prose(sample: SourceSample, name: str) -> bool:
    """Return whether a column is named like running text, or looks like it."""
    if sample.numbers(name) is not None or names.normalise(name) in _LABELS:
        return False
    cells = sample.labels(name)
    # Some scripts put no spaces between words.
    long_cells = sum(len(cell.split(None, 2)) > 2 or (len(cell) > 15 and not cell.isascii()) for cell in cells)
    return names.normalise(name) in names.PROSE or long_cells > len(cells) / 2


def _choose_outcomes(sample: SourceSample, use: DataUse, weights: str | None) -> str:
    """Return the column named `text`, or else the only one that has a usual name or the content of outcomes."""
    columns = [name for name in sample.columns if name not in (weights, UNLABELLED)]
    if text := names.find_column(columns, ["text"]):
        return text
    scalars = [name for name in columns if name in sample.scalar_columns()]
    words = [name for name in scalars if sample.numbers(name) is None and names.normalise(name) not in names.ID]
    prose = [name for name in words if has_header(name) and _holds_prose(sample, name)]
    named = names.find_columns(columns, names.OUTCOME)
    if use.is_prose:
        tiers = [prose, named, [name for name in words if names.normalise(name) not in _LABELS[:2]]]
    else:
        index = [INDEX] if INDEX in words and not use.is_held_out else []
        usual = names.find_columns(columns, names.TEXT)
        tiers = [named and named + names.find_columns(prose, names.PROSE), usual and usual + prose, index, prose, words]
    tiers.append([name for name in columns if has_header(name)] or columns)
    candidates = sorted(set(next(filter(None, tiers), sample.columns)))
    if len(candidates) > 1 or not columns:
        pairs = " or, for a prompt and its reply, --prompt-column and --completion-column" if use.is_prose else ""
        choices = list_choices(candidates)
        raise CalibrantError(f"it is not clear which column holds the outcomes; pass --text-column {choices}{pairs}")
    return candidates[0]


def _find_weights(sample: SourceSample, use: DataUse, outcomes: str | None) -> str | None:
    """Return the one column that is named like weights, if there is one."""
    if sample.options.weight_column == "none" and use is not DataUse.MODEL:
        return None
    # In data for a language model, a probability or a loss only describes the row.
    usual = [*names.COUNT, *names.TARGET_PROB, *(() if use.is_prose else names.SCORES), "unlabelled"]
    name = find_weights(sample.scalar_columns([outcomes]), usual)
    if name is None and sample.columns[0] == INDEX and len(sample.columns) == 2 and not use.is_held_out:
        # Before version 2.0, pandas gave the result of value_counts() the name of what it counted.
        is_series = sample.numbers(INDEX) is None and sample.numbers(sample.columns[1]) is not None
        return sample.columns[1] if is_series else None
    return name


def _choose_weighting(sample: SourceSample, use: DataUse, roles: Roles) -> Roles:
    """Return the roles with what the weights are. A column that could as well describe the rows is refused."""
    options, name = sample.options, roles.weights
    spare = [other for other in sample.scalar_columns(roles.columns) if has_header(other)]
    spare = [other for other in spare if names.normalise(other) not in (*names.BOOKKEEPING, "rank")]
    if name is None:
        if use.is_prose or (options.weight_column == "none" and use is not DataUse.MODEL):
            return roles
        numbers = [other for other in spare if _could_be_weights(sample, other)]
        if use is not DataUse.MODEL:
            is_list_of_types = len(set(sample.labels(roles.outcomes))) == len(sample) > 1
            if numbers and is_list_of_types and not _holds_prose(sample, roles.outcomes or ""):
                totals = {other: np.nansum(np.asarray(sample.numbers(other))) for other in sorted(numbers)}
                raise unclear_weights_error(*sorted(totals, key=totals.__getitem__, reverse=True))
            return roles
        if len(numbers) != 1:
            return roles
        (name,) = numbers

    kind = options.values or ("prob" if names.normalise(name) in names.TARGET_PROB else names.infer_kind(name))
    base = options.log_base or names.infer_base(name)
    values = sample.numbers(name)

    if kind is None:
        kind = (
            "prob"
            if values is not None and (values % 1 > 0).any() and sample.adds_up_to_one(name, "prob", None)
            else "count"
        )
    elif kind in ("logprob", "nll") and base is None:
        base = next((base for base in ("e", "2", "10") if sample.adds_up_to_one(name, kind, base)), None)
        if base is None and "surpris" in names.normalise(name) and (use is DataUse.MODEL or options.weight_column):
            raise unclear_base_error(name)
    is_sure = names.normalise(name) in (*names.DRAWS, *names.TARGET_PROB) or not has_header(name)
    if not (is_sure or use is DataUse.MODEL or options.values or _find_flagged(sample, options.weight_column)):
        if kind == "count":
            # Another corpus's counts stand beside other facts, or are the same each time that an outcome comes.
            outcomes = sample.labels(roles.outcomes)
            is_copied = (
                len(set(zip(outcomes, sample.labels(name), strict=True))) == len(set(outcomes)) < 0.9 * len(sample)
            )
            is_ranked = values is not None and len(values) >= 10 and (np.diff(values) <= 0).all()
            is_unclear = is_copied or (
                use.is_held_out and ((spare and not is_ranked) or "weight" in names.normalise(name))
            )
        else:
            is_unclear = (use.is_held_out or kind != "prob") and not sample.adds_up_to_one(name, kind, base)
        if is_unclear:
            raise unclear_weights_error(name)
    return replace(roles, weights=name, kind=kind, base=base)


def _could_be_weights(sample: SourceSample, name: str) -> bool:
    """Return whether a column holds numbers that are not negative, and that are no labels and no row numbers."""
    values = sample.numbers(name)
    if values is None or names.normalise(name) in names.TRUE_LABEL or not (values >= 0).all():
        return False
    is_row_number = values[0] <= 1 and (np.diff(values) == 1).all()
    return not is_row_number and not np.isin(values, (0, 1)).all()
