"""Choosing the columns that any kind of table may have: masks, documents and ids."""

import re
import shlex
from collections.abc import Collection, Iterable
from dataclasses import replace

from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import FILE
from calibrant._files import names
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.roles import Roles, find_counter, restarting_error


def unclear_weights_error(*columns: str) -> CalibrantError:
    """Return the error for columns that may weight the rows, and may as well describe them."""
    return CalibrantError(
        f"its {names.listing(columns[:4])} may weight the rows; pass --weight-column {list_choices(columns)} for "
        f"counts of draws, --sample-weight {shlex.quote(columns[0])} for importance, or --weight-column none to count "
        "each row once"
    )


def find_sample_weights(sample: SourceSample) -> str | None:
    """Return the column of sample weights: the one that the flag names, or else one that is called just that."""
    options = sample.options
    usual = () if options.weight_column else ("sampleweight", "sampleweights")
    return names.find_column(sample.columns, usual, options.sample_weight)


def list_choices(columns: Iterable[str]) -> str:
    """Return the first four columns as values of a flag, as in "a or b"."""
    return " or ".join(map(shlex.quote, list(columns)[:4]))


def find_weights(columns: Iterable[str], usual: Collection[str], flag: str | None = None) -> str | None:
    """Return the column of weights that the flag names, or else the only one with a usual name, or None."""
    candidates = [] if flag == "none" else names.find_columns(columns, usual, flag)
    if len(candidates) > 1:
        raise CalibrantError(f"several columns could be the weights; pass --weight-column {list_choices(candidates)}")
    return next(iter(candidates), None)


def unclear_base_error(column: str) -> CalibrantError:
    """Return the error for surprisals, which tools write in bits as often as in nats."""
    return CalibrantError(f"its {quote(column)} could be in bits or in nats; pass --log-base 2 or --log-base e")


def choose_masks(roles: Roles, columns: Collection[str], flag: str | None, unusual: Collection[str] = ()) -> Roles:
    """Return the roles with the columns that say which rows count.

    One that is only named like a mask, or that is among the `unusual`, might mark either kind of row.
    """
    if flag is not None:
        masks = [] if flag == "none" else names.find_columns(columns, (), flag.removeprefix("not:"))
        return replace(roles, masks=tuple(masks), is_mask_inverted=flag.startswith("not:"))
    usual = names.find_columns(columns, names.MASK)
    unusual = [name for name in columns if name in unusual or re.search("(mask|pad)(s|d?ed|ding)?$", name.lower())]
    if unusual and not usual:
        name = shlex.quote(min(unusual))
        raise CalibrantError(
            f"its {quote(min(unusual))} may be a mask; pass --mask-column {name} if 1 marks what is scored, "
            f"--mask-column not:{name} if 0 does, or --mask-column none to score everything"
        )
    return replace(roles, masks=tuple(usual))


def choose_documents(sample: SourceSample, roles: Roles) -> Roles:
    """Return the roles with the documents and the rows' ids, from the columns that have no role yet."""
    free = sample.scalar_columns(roles.columns)
    flag = sample.options.document_column
    ids = names.find_column(free, names.ID)
    if flag == "none":
        is_unique = ids is not None and len(set(sample.labels(ids))) == len(sample) and not sample.find_repeating([ids])
        return replace(roles, ids=ids if is_unique else None)
    if flag is not None:
        parts = [flag] if flag in sample.columns else flag.split(",")
        documents = [part if part == FILE else names.find_columns(sample.columns, (), part)[0] for part in parts]
        return replace(roles, documents=tuple(documents), ids=None if ids in documents else ids)

    document = names.find_column(sample.columns, names.DOCUMENT)
    if document is None or document in roles.columns:
        document = _choose_group(sample, free, ids)
    if document is None and ids and names.normalise(ids) in names.EXAMPLE and roles.values and not roles.weights:
        document = ids
    if ids is not None and (ids == document or len(set(sample.labels(ids))) < len(sample)):
        ids = None
    numbered = document or ids
    counter = find_counter(sample.frames[0], numbered) if numbered else None
    return replace(roles, documents=(document,) if document else (), ids=ids, counter=counter)


def _choose_group(sample: SourceSample, free: list[str], ids: str | None) -> str | None:
    """Return the column whose labels group correlated rows, if there is one. Of nested groups it is the largest."""
    # Beside a column of row numbers, as in tidymodels, `id` names the resample.
    other_ids = [name for name in free if name != ids and names.normalise(name) in (*names.ID, "runid")]
    usual = names.find_columns(free, names.GROUP) + ([ids] if ids else [])
    unusual = [
        name
        for name in sorted(set(free) - {*usual, *other_ids})
        if re.search(r"([\W_][iI]|[a-z]I)[dD]$", name) and not names.normalise(name)[:-2].endswith(names.NOT_UNITS)
    ]
    repeating = sample.find_repeating([*usual, *unusual])
    groups = [name for name in usual if name in repeating or names.normalise(name) in names.ALWAYS_GROUP]
    # An id that is in each file once may name the same row again, or only number that file's rows.
    if ids and ids in groups and sample.has_several_files and not _repeats_within_a_file(sample, ids):
        raise restarting_error(ids)
    for name in groups:
        # Each of the other groups must lie within one of this column's.
        pairs = {other: set(zip(sample.labels(other), sample.labels(name), strict=True)) for other in groups}
        if all(len(pairs[other]) == len(set(sample.labels(other))) for other in groups):
            return name
    if candidates := groups or repeating:
        both = f" (or {shlex.quote(','.join(candidates[:2]))} for rows that agree in both)" if candidates[1:] else ""
        raise CalibrantError(
            f"the labels in {names.listing(candidates)} repeat, and may group correlated rows; pass --document-column "
            f"{shlex.quote(candidates[0])}{both}, or --document-column none if the rows are independent"
        )
    return None


def _repeats_within_a_file(sample: SourceSample, name: str) -> bool:
    return any(len(frame.columns[name].unique()) < len(frame) for frame in sample.scan([name]))
