"""Choosing the columns of soft labels, and matching them to a classifier's classes."""

from dataclasses import replace

import numpy as np

from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.tabular.chooser.labels import PREFIX_END, match_names, read_probabilities
from calibrant._files.tabular.chooser.sample import SourceSample, normalise_label
from calibrant._files.tabular.roles import Roles

_USUAL_NAMES = (*names.TRUE_LABEL, "soft", "softlabel", "softlabels", "softtarget", "softtargets")


def find_soft_labels(sample: SourceSample) -> dict[str, str]:
    """Return the columns that may hold soft labels, each with what its name says of its class.

    Without a flag they are named like true labels, their rows add up to 1, and no column of single labels is so named.
    """
    options = sample.options
    if prefix := options.soft_labels:
        columns = [prefix] if prefix in sample.columns else [name for name in sample.columns if name.startswith(prefix)]
        if not columns:
            raise CalibrantError(
                f"no column's name starts with {quote(prefix)}; the columns are {names.listing(sample.columns)}"
            )
        return {name: name.removeprefix(prefix).lstrip("_-.: ") for name in columns}
    usual = names.find_columns(
        sample.columns, _USUAL_NAMES, options.text_column if options.text_column in sample.columns else None
    )
    if usual:
        is_soft = all(map(sample.is_list, usual)) and sample.numbers(usual[0]) is not None
        return {usual[0]: ""} if is_soft and all(map(_adds_up_to_one, sample.lists(usual[0]))) else {}
    groups: dict[str, dict[str, str]] = {}
    for name in () if options.text_column else sample.scalar_columns():
        ends = [cut.end() for cut in PREFIX_END.finditer(name) if names.normalise(name[: cut.end()]) in _USUAL_NAMES]
        if ends and sample.numbers(name) is not None:
            groups.setdefault(name[: ends[-1]], {})[name] = name[ends[-1] :]
    groups |= {} if options.text_column else {"": _find_columns_beside_predictions(sample)}
    totals = {
        prefix: np.sum([np.asarray(sample.numbers(name)) for name in group], axis=0) for prefix, group in groups.items()
    }
    whole = [
        groups[prefix]
        for prefix, total in totals.items()
        if len(groups[prefix]) > 1 and abs(np.median(total) - 1) < 0.02
    ]
    return whole[0] if len(whole) == 1 else {}


def _find_columns_beside_predictions(sample: SourceSample) -> dict[str, str]:
    """Return the columns that are named after a prediction's, as `prob_home_outcome` is, each with its class."""
    stems = {}
    for name in sample.scalar_columns():
        stem, _, end = name.rpartition("_")
        if stem in sample.columns and end.lower() in ("outcome", *_USUAL_NAMES) and sample.numbers(name) is not None:
            stems[name] = stem
    predictions = [sample.numbers(stem) for stem in stems.values()]
    if (
        not stems
        or any(column is None for column in predictions)
        or np.abs(np.sum(np.array(predictions), axis=0) - 1).max() > 0.03
    ):
        return {}  # They are separate forecasts, and not the classes of one.
    prefixes = {stem.partition("_")[0] for stem in stems.values()}
    return {name: stem.split("_", 1)[-1] if len(prefixes) == 1 else stem for name, stem in stems.items()}


def _adds_up_to_one(cell: list[object]) -> bool:
    return len(cell) > 1 and abs(sum(share for share in cell if isinstance(share, int | float)) - 1) < 0.03


def match_soft_labels(sample: SourceSample, output: Roles, columns: dict[str, str]) -> Roles:
    """Return the roles of a classifier's output with its soft labels, whose columns are put in the classes' order."""
    count = read_probabilities(sample, output).shape[1]
    classes, index = match_names(output, set(map(normalise_label, columns.values())), count)
    roles = replace(output, classes=tuple(classes), class_index=index)
    if len(columns) == 1:
        (name,) = columns
        if (
            not sample.is_list(name)
            and len(output.values) > 1
            and sorted(index.get(label, -1) for label in "01") != [0, 1]
        ):
            raise CalibrantError(
                f"{quote(name)} gives one share, and it is not clear of which class; give a column for each"
            )
        return replace(roles, soft_labels=(name,))
    positions = {index.get(normalise_label(label), -1): name for name, label in columns.items()}
    if sorted(positions) != list(range(count)) or len(columns) != count:
        raise CalibrantError(
            f"the soft labels {names.listing(columns)} are not one for each of the classes {names.listing(classes)}; "
            "end each one's name with its class"
        )
    return replace(roles, soft_labels=tuple(positions[at] for at in range(count)))
