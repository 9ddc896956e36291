"""Which columns of a table of data hold the outcomes and their weights."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.tabular.frames import Frame, TableFile
from calibrant._files.tabular.layout import INDEX, UNLABELLED
from calibrant._files.tabular.numbers import is_text, looks_numeric

_LABELS = ("label", "class", "name", "tokenid", "item")
_SURELY_WEIGHTS = ("count", "counts", *names.TARGET_PROB, "unlabelled")
_ALONE_WEIGHTS = ("freq", "frequency", "occurrences", *names.PROB)  # if the table has nothing but them and outcomes


class Use(Enum):
    """What the outcomes are read for."""

    MODEL = auto()
    TRAINING = auto()
    DRAWS = auto()  # held out, for models of whole outcomes
    PROSE = auto()  # held out, for a language model
    VERBATIM = auto()  # the same, but blank lines are kept

    @property
    def is_prose(self) -> bool:
        return self in (Use.PROSE, Use.VERBATIM)


@dataclass(frozen=True)
class Chosen:
    text: str
    weight: str | None
    kind: str | None  # of the weights, as `--values` names it
    base: str | None
    only_if_whole: bool  # the weights are to be trusted only if they add up to 1
    documents: str | None
    ids: str | None
    notes: tuple[str, ...]

    def roles(self) -> dict[str, str]:
        roles = {"outcomes": self.text, "documents": self.documents, "ids": self.ids}
        return {role: name for role, name in roles.items() if name}


def _cells(head: Frame, name: str) -> list[str]:
    """A column's first cells, if it is of text."""
    return [cell or "" for cell in head.columns[name][:100].to_pylist()] if is_text(head.columns[name]) else []


def _are_numbers(head: Frame, name: str) -> bool:
    return all(map(looks_numeric, _cells(head, name)))


def _prose(head: Frame, columns: list[str]) -> list[str]:
    """The columns that are named like running text, or look like it."""
    found = []
    for name in columns:
        cells = _cells(head, name)
        long = sum(len(cell.split()) > 2 or (len(cell) > 15 and not cell.isascii()) for cell in cells)
        named = names.plain(name) in names.PROSE and not _are_numbers(head, name)
        if named or (long > len(cells) / 2 and names.plain(name) not in _LABELS[:3]):
            found.append(name)
    return found


def _flag(given: str | None, columns: list[str], needed: bool) -> str | None:
    """The column that a flag names. One set of flags serves both models and data, so it may be meant for the other."""
    there = any(names.plain(name) == names.plain(given or "") for name in columns)
    return names.first(columns, (), given) if given and (there or needed) else None


def _weight(table: TableFile, use: Use) -> tuple[str | None, bool]:
    """The column of weights, and whether the user named it."""
    read_options, head, present = table.file.read_options, table.head, list(table.head.columns)
    if read_options.weight_column == "none" and use is not Use.MODEL:
        return None, True
    given = None if read_options.weight_column == "none" or UNLABELLED in present else read_options.weight_column
    usual = [*names.COUNT, *names.TARGET_PROB, *names.SCORES, "unlabelled"]
    unexplained = any(names.plain(name) not in (*names.TEXT, *names.DOCUMENT, *names.ID) for name in present)
    if named := _flag(given, present, use is Use.TRAINING or (use is not Use.MODEL and unexplained)):
        return named, True
    if use.is_prose:
        usual = [name for name in usual if names.SCORES.get(name, ("",))[0] not in ("logprob", "nll")]
    found = names.find(present, usual, read_options.column)
    if len(found) > 1:
        raise CalibrantError(
            f"columns {names.listing(found)} could each hold the weights; choose with --weight-column (or --column)"
        )
    by_outcome = len(present) == 2 and present[0] == INDEX and use in (Use.MODEL, Use.TRAINING)
    if not found and by_outcome and _are_numbers(head, present[1]) and not _are_numbers(head, INDEX):
        return present[1], False  # pandas before 2.0 gave value_counts() the name of what it counted
    return next(iter(found), None), bool(read_options.column)


def _text(table: TableFile, use: Use, weight: str | None) -> tuple[str, list[str]]:
    """The column of outcomes, and others that could be it."""
    head, present = table.head, [name for name in table.head.columns if name not in (weight, UNLABELLED)]
    others = [name for name in present if not name.startswith(("(column", "(rank"))] or present[:1]
    usual = names.first(others, names.TEXT) or (others[0] if len(others) == 1 else None)
    if named := _flag(table.file.read_options.text_column, others, use is not Use.MODEL or usual is None):
        return named, []
    if usual and names.plain(usual) == "text":
        return usual, []
    indexed = INDEX in present and not _are_numbers(head, INDEX) and use in (Use.MODEL, Use.TRAINING)
    if indexed and not names.first(others, names.TEXT):
        return INDEX, [name for name in others if name != INDEX and not _are_numbers(head, name)]
    prose, advice = _prose(head, others), "pass --text-column"
    if use.is_prose:
        advice += " or, for a prompt and its reply, name the columns prompt and completion"
    rivals = [name for name in prose if name != usual]
    if (use.is_prose or usual is None) and usual not in prose:
        if len(prose) == 1:
            return prose[0], []
        worded = [name for name in others if name != usual and not _are_numbers(head, name)]
        key = names.plain(usual or "")
        if prose or key in _LABELS[:2] or (key in _LABELS and worded):
            choices = names.listing(prose or others)
            raise CalibrantError(f"it is not clear which of the columns {choices} holds the text; {advice}")
    if usual is None:
        raise CalibrantError(
            f"none of the columns {names.listing(head.columns)} is named text, word or outcome; {advice}"
        )
    return usual, rivals


def choose(table: TableFile, use: Use, sliced: Collection[str]) -> Chosen:
    """The columns' roles, with a note on each that could be otherwise. `sliced` are those that hold fields."""
    read_options, name, present = table.file.read_options, table.file.name, list(table.head.columns)
    if read_options.values in ("positive", "logits"):
        raise CalibrantError(f"--values {read_options.values} is for a classifier's predictions, which take no --data")
    weight, named = _weight(table, use)
    text, rivals = _text(table, use, weight)
    rest = [column for column in present if column not in (text, weight)]
    documents = _flag(read_options.document_column, rest, use is not Use.MODEL) or names.first(rest, names.DOCUMENT)
    ids, key = names.first(rest, names.ID), names.plain(weight or "")
    kind, base = names.SCORES.get(key, (None, None))
    if key in (*names.TARGET_PROB, *names.COUNT):
        kind = "count" if key in names.COUNT else "prob"
    notes = []
    if rivals:
        notes.append(
            f"The outcomes of {name} were read from {quote(text)}. If they are in {names.listing(rivals)}, "
            "pass --text-column."
        )
    if weight == UNLABELLED and not table.file.is_json:
        notes.append(f"{name} has no header, and was read as outcomes with weights (else pass --format lines).")
    unused = [column for column in rest if column not in (documents, ids, *sliced) and not column.startswith("(")]
    if unused and not weight and not named:
        notes.append(f"Columns not used: {names.listing(unused)}. If one holds counts, pass --column.")
    assumed = bool(weight) and not named and not read_options.values and use is not Use.MODEL
    if assumed and key not in _SURELY_WEIGHTS and (unused or key not in _ALONE_WEIGHTS):
        notes.append(
            f"The rows of {name} were weighted by {quote(weight)}. If it is no weight, pass --weight-column none."
        )
    doubted = assumed and kind == "nll"
    return Chosen(
        text, weight, read_options.values or kind, read_options.log_base or base, doubted, documents, ids, tuple(notes)
    )
