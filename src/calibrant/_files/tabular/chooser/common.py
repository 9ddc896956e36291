"""Choosing the columns that any kind of table may have: masks, documents and ids."""

import re
import shlex
from collections.abc import Collection
from dataclasses import replace

from calibrant._base.errors import CalibrantError, quote
from calibrant._core.fields import FILE
from calibrant._files import names
from calibrant._files.tabular.chooser.sample import SourceSample
from calibrant._files.tabular.roles import Roles, find_counter


def unclear_weights_error(column: str) -> CalibrantError:
    """Return the error for a column that may weight the rows, and may as well describe them."""
    return CalibrantError(
        f"its column {quote(column)} may say how often each row was drawn, or may only describe it; pass "
        f"--weight-column {shlex.quote(column)} for the first, or --weight-column none to count each row once"
    )


def unclear_base_error(column: str) -> CalibrantError:
    """Return the error for surprisals, which tools write in bits as often as in nats."""
    return CalibrantError(f"its {quote(column)} could be in bits or in nats; pass --log-base 2 or --log-base e")


def choose_masks(columns: Collection[str], flag: str | None) -> tuple[str, ...]:
    """Return the columns that say which rows count. One that is only named like a mask might mark either kind."""
    if flag is not None:
        return () if flag == "none" else tuple(names.find_columns(columns, (), flag))
    usual = names.find_columns(columns, names.MASK)
    unusual = sorted(name for name in columns if re.search("mask(s|ed)?$", names.normalise(name)))
    if unusual and not usual:
        raise CalibrantError(
            f"its {quote(unusual[0])} may be a mask; pass --mask-column {shlex.quote(unusual[0])} if 1 marks what is "
            "scored, or --mask-column none to score everything"
        )
    return tuple(usual)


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
