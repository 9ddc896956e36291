"""Choosing the columns of a table of data that hold the outcomes, their weights and their documents."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.layout import INDEX, UNLABELLED, has_header
from calibrant._files.tabular.numbers import is_text, looks_numeric

# These are usual names of outcomes, but are unlikely to be the text for a language model.
_CLASS_NAMES = ("label", "class")
_NEVER_PROSE = (*_CLASS_NAMES, "name")
_SELDOM_PROSE = (*_NEVER_PROSE, "tokenid", "item")

_SURELY_WEIGHTS = ("count", "counts", *names.TARGET_PROB, "unlabelled")
_WEIGHTS_IF_ALONE = ("freq", "frequency", "occurrences", *names.PROB)  # if no column of the table goes unused


class DataUse(Enum):
    """What the outcomes are read for."""

    MODEL = auto()  # a table that is itself a model
    TRAINING = auto()
    DRAWS = auto()  # held out, for models of whole outcomes
    PROSE = auto()  # held out, for a language model
    VERBATIM = auto()  # like PROSE, but blank lines are kept

    @property
    def is_prose(self) -> bool:
        return self in (DataUse.PROSE, DataUse.VERBATIM)

    @property
    def is_held_out(self) -> bool:
        return self not in (DataUse.MODEL, DataUse.TRAINING)


@dataclass(frozen=True, kw_only=True)
class DataColumns:
    """The name of the column that has each role, and how to read the weights."""

    outcomes: str
    documents: str | None
    ids: str | None
    weights: str | None
    weight_kind: str | None  # as `--values` names it
    log_base: str | None
    must_sum_to_one: bool  # whether the weights are to be trusted only if they add up to 1
    notes: tuple[str, ...]

    def roles(self) -> dict[str, str]:
        """Return the columns by role, as the `read:` line shows them."""
        roles = {"outcomes": self.outcomes, "documents": self.documents, "ids": self.ids}
        return {role: name for role, name in roles.items() if name}


def _sample_texts(head: Frame, name: str) -> list[str]:
    """Return a column's first cells, or none if it is not stored as text."""
    column = head.columns[name]
    return [cell or "" for cell in column[:100].to_pylist()] if is_text(column) else []


def _holds_words(head: Frame, name: str) -> bool:
    """Return whether a column starts with some text that is not a number."""
    return not all(map(looks_numeric, _sample_texts(head, name)))


def _holds_prose(head: Frame, name: str) -> bool:
    """Return whether a column is named like running text, or looks like it."""
    if names.normalise(name) in names.PROSE and _holds_words(head, name):
        return True
    cells = _sample_texts(head, name)
    # Some scripts put no spaces between words.
    long_cells = sum(len(cell.split()) > 2 or (len(cell) > 15 and not cell.isascii()) for cell in cells)
    return long_cells > len(cells) / 2 and names.normalise(name) not in _NEVER_PROSE


def _find_flagged(flag: str | None, columns: list[str], *, required: bool) -> str | None:
    """Return the column that a flag names. If there is none, refuse the flag only if it is `required` here.

    One set of flags serves both models and data, so a flag may be meant for the other.
    """
    if not flag:
        return None
    is_present = any(names.normalise(name) == names.normalise(flag) for name in columns)
    return names.find_column(columns, (), flag) if is_present or required else None


def _choose_weights(table: TableFile, use: DataUse) -> tuple[str | None, bool]:
    """Return the column of weights, if there is one, and whether `--weight-column` settled that."""
    head = table.head
    columns = list(head.columns)
    flag = table.file.read_options.weight_column
    if flag == "none" and use is not DataUse.MODEL:
        return None, True
    if flag != "none" and UNLABELLED not in columns:
        could_have_weights = any(
            names.normalise(name) not in (*names.TEXT, *names.DOCUMENT, *names.ID) for name in columns
        )
        required = use is DataUse.TRAINING or (use.is_held_out and could_have_weights)
        if flagged := _find_flagged(flag, columns, required=required):
            return flagged, True

    # In data for a language model, a log-probability or a loss only describes the row, and is no weight.
    score_names = names.PROB if use.is_prose else names.SCORES
    candidates = names.find_columns(columns, [*names.COUNT, *names.TARGET_PROB, *score_names, "unlabelled"])
    if len(candidates) > 1:
        raise CalibrantError(
            f"columns {names.listing(candidates)} could each hold the weights; choose with --weight-column"
        )
    if candidates:
        return candidates[0], False
    # Before version 2.0, pandas gave the result of value_counts() the name of what it counted.
    is_series = len(columns) == 2 and columns[0] == INDEX
    if is_series and not use.is_held_out and _holds_words(head, INDEX) and not _holds_words(head, columns[1]):
        return columns[1], False
    return None, False


def _choose_outcomes(table: TableFile, use: DataUse, weight_column: str | None) -> tuple[str, list[str]]:
    """Return the column of outcomes, and the others that could be it.

    `--text-column` decides, or else a column named `text`. Failing those, it goes by the other usual names and by which
    columns hold words or running text. An unclear choice is refused.
    """
    head = table.head
    columns = [name for name in head.columns if name not in (weight_column, UNLABELLED)]
    candidates = [name for name in columns if not name.startswith(("(column", "(rank"))] or columns[:1]
    by_name = names.find_column(candidates, names.TEXT)
    default = candidates[0] if len(candidates) == 1 else by_name
    required = use is not DataUse.MODEL or default is None
    if flagged := _find_flagged(table.file.read_options.text_column, candidates, required=required):
        return flagged, []
    default_name = names.normalise(default or "")
    if default and default_name == "text":
        return default, []
    if by_name is None and not use.is_held_out and INDEX in columns and _holds_words(head, INDEX):
        return INDEX, [name for name in candidates if name != INDEX and _holds_words(head, name)]

    advice = "pass --text-column"
    if use.is_prose:
        advice += " or, for a prompt and its reply, name the columns prompt and completion"
    prose = [name for name in candidates if _holds_prose(head, name)]
    if default is None or (use.is_prose and default not in prose):
        if len(prose) == 1:
            return prose[0], []
        has_other_words = any(_holds_words(head, name) for name in candidates if name != default)
        if prose or default_name in _CLASS_NAMES or (default_name in _SELDOM_PROSE and has_other_words):
            choices = names.listing(prose or candidates)
            raise CalibrantError(f"it is not clear which of the columns {choices} holds the text; {advice}")
    if default is None:
        raise CalibrantError(
            f"none of the columns {names.listing(head.columns)} is named text, word or outcome; {advice}"
        )
    return default, [name for name in prose if name != default]


def _infer_weight_kind(normalised_name: str) -> tuple[str | None, str | None]:
    """Return what a column of weights holds and the base of its logarithms, as far as its name tells."""
    if normalised_name in names.COUNT:
        return "count", None
    if normalised_name in names.TARGET_PROB:
        return "prob", None
    return names.SCORES.get(normalised_name, (None, None))


def choose_columns(table: TableFile, use: DataUse, slice_columns: Collection[str]) -> DataColumns:
    """Return the columns' roles, with a note on each choice that could be wrong."""
    file = table.file
    options = file.read_options
    if options.values in ("positive", "logits"):
        raise CalibrantError(f"--values {options.values} is for a classifier's predictions, which take no --data")
    weight_column, is_flagged = _choose_weights(table, use)
    outcome_column, alternatives = _choose_outcomes(table, use, weight_column)
    others = [name for name in table.head.columns if name not in (outcome_column, weight_column)]
    document_column = _find_flagged(options.document_column, others, required=use is not DataUse.MODEL)
    document_column = document_column or names.find_column(others, names.DOCUMENT)
    id_column = names.find_column(others, names.ID)
    unused = [name for name in others if name not in (document_column, id_column, *slice_columns) and has_header(name)]

    weight_name = names.normalise(weight_column or "")
    weight_kind, log_base = _infer_weight_kind(weight_name)
    is_assumed = bool(weight_column) and not is_flagged and not options.values and use is not DataUse.MODEL

    if is_assumed and use.is_held_out and weight_name in ("weight", "weights"):
        raise names.unclear_weights_error(weight_column or "")

    notes = []
    if alternatives:
        notes.append(
            f"The outcomes of {file.name} were read from {quote(outcome_column)}. If they are in "
            f"{names.listing(alternatives)}, pass --text-column."
        )
    if weight_column == UNLABELLED and not file.is_json:
        notes.append(f"{file.name} has no header, and was read as outcomes with weights (else pass --format lines).")
    if unused and not weight_column and not is_flagged:
        notes.append(f"Columns not used: {names.listing(unused)}. If one holds counts, pass --weight-column.")
    if is_assumed and weight_name not in _SURELY_WEIGHTS and (unused or weight_name not in _WEIGHTS_IF_ALONE):
        notes.append(
            f"The rows of {file.name} were weighted by {quote(weight_column)}. If it is no weight, pass "
            "--weight-column none."
        )
    return DataColumns(
        outcomes=outcome_column,
        documents=document_column,
        ids=id_column,
        weights=weight_column,
        weight_kind=options.values or weight_kind,
        log_base=options.log_base or log_base,
        must_sum_to_one=is_assumed and weight_kind == "nll",
        notes=tuple(notes),
    )
