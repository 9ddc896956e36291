"""Choosing the columns of a long table of candidates: for each set, its items, their scores and the one that came."""

import re
from dataclasses import replace

import numpy as np

from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.tabular.chooser.common import choose_documents, choose_masks, find_sample_weights, list_choices
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.layout import has_header
from calibrant._files.tabular.roles import Roles

_OPTIONS = {"format", "candidates", "item_column", "column", "values", "text_column", "document_column", "mask_column"}
_SCORES = (
    "score",
    "scores",
    *names.CONFIDENCE,
    *names.MODEL_OUTPUT,
    *names.PREDICTED,
    *names.POSITIVE,
    "est",
    "similarity",
)
_LOWER_IS_BETTER = r"distance|^dist$|^l[12]$|^(rank|position|cost|error)s?$"
_LABELS = (*names.TRUE_LABEL, "relevant", "relevance", "click", "clicked", "positive", "ispositive", "chosen")


def choose_candidate_roles(sample: SourceSample, *, labelled: bool) -> Roles:
    """Return the roles of the columns. `labelled` says whether one of them must mark the items that came.

    The kind of the scores is None unless a flag or their name states it.
    """
    options = sample.options
    if options.values not in (None, "logits", "logprob", "prob"):
        raise CalibrantError(f"--values {options.values} does not describe candidates; give logits, logprob or prob")
    roles = Roles(
        header=frozenset(sample.columns),
        sets=names.find_column(sample.columns, (), options.candidates),
        sample_weights=find_sample_weights(sample),
        options_used=frozenset({*_OPTIONS, "decimal", "sample_weight"}),
    )

    def choose(what: str, flag_name: str, flag: str | None, usual: tuple[str, ...], could_be: list[str]) -> str:
        """Return the flagged column, or else the only one with a usual name, or else the only one that could be it."""
        free = sample.scalar_columns(roles.columns)
        found = names.find_columns(free, usual, flag) or [
            name for name in free if name in could_be and has_header(name)
        ]
        if len(found) != 1:
            raise CalibrantError(
                f"it is not clear which column holds {what}; pass {flag_name} {list_choices(found or free)}"
            )
        return found[0]

    numbers = {name: values for name in sample.scalar_columns() if (values := sample.numbers(name)) is not None}
    fractional = [name for name, values in numbers.items() if (values[np.isfinite(values)] % 1 != 0).any()]
    scores = choose("the scores", "--column", options.column, _SCORES, fractional)
    if re.search(_LOWER_IS_BETTER, names.normalise(scores)):
        raise CalibrantError(
            f"a higher score must mean a likelier item, and {quote(scores)} seems to mean the opposite; write its "
            "negative in a column named score"
        )
    stated = "logits" if "logit" in names.normalise(scores) else names.infer_kind(scores)
    roles = replace(roles, values=(scores,), kind=options.values or (None if stated == "count" else stated))
    if labelled:
        binary = [name for name in sample.scalar_columns() if set(sample.labels(name)) <= {"0", "1", "true", "false"}]
        roles = replace(roles, outcomes=choose("the labels", "--text-column", options.text_column, _LABELS, binary))
    if options.item_column != "none":
        others = [name for name in sample.scalar_columns(roles.columns) if has_header(name)]
        usual = names.find_columns(others, names.ITEM, options.item_column)
        unusual = [
            name
            for name in others
            if names.normalise(name) not in names.BOOKKEEPING and (name.lower().endswith("id") or len(others) == 1)
        ]
        roles = replace(roles, items=next(iter(usual or (unusual if len(unusual) == 1 else ())), None))
    roles = choose_masks(roles, [name for name in sample.columns if name not in roles.columns], options.mask_column)
    return replace(choose_documents(sample, roles), ids=None, counter=None)
