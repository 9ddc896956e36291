"""The roles that the columns of a table can have."""

import math
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from calibrant._base.arrays import Array, log
from calibrant._base.errors import CalibrantError, quote
from calibrant._files import names
from calibrant._files.tabular.frames import Frame

NATS_PER_UNIT = {"e": 1.0, "2": math.log(2), "10": math.log(10)}  # for each base of logarithm, the nats in one unit


class DataUse(Enum):
    """What a table of outcomes is read for."""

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
class Roles:
    """The columns that have each role in one source, and how their cells are written."""

    header: frozenset[str] = frozenset()  # all the columns of its first file
    values: tuple[str, ...] = ()  # a column of scores, or the columns of a classifier's output
    kind: str | None = None  # what those hold or, in data, what the weights do, as `--values` names it
    base: str | None = None  # of their logarithms
    outcomes: str | None = None  # or the true labels
    documents: tuple[str, ...] = ()  # Rows that agree in all of these are one document.
    ids: str | None = None
    weights: str | None = None
    sample_weights: str | None = None
    nbytes: str | None = None
    masks: tuple[str, ...] = ()  # Rows count only if all of these are 1 or, for a column of labels, not -100.
    is_mask_inverted: bool = False  # whether they count where it is 0
    counter: str | None = None  # the first of its documents or ids, if those count up from 0 or 1
    options_used: frozenset[str] = frozenset()  # the fields of `ReadOptions` that would have an effect on it

    # These are for a column of scores.
    is_nested: bool = False  # whether each row holds a list of them
    has_sequences: bool = False  # whether they are those of running tokens, of which the first may have none
    placeholder: float | None = None  # what stands for the score of each first token

    # These are for a classifier's output.
    classes: tuple[str, ...] = ()
    class_index: Mapping[str, int] = field(default_factory=dict)  # by normalised label
    first_label: int | None = None  # the label of the first class, if the labels are the classes' positions
    predicted: str | None = None  # the predicted labels, if the output is the confidence in them
    soft_labels: tuple[str, ...] = ()  # in place of `outcomes`: a column for each class, or one laid out as the output
    is_shifted: bool = False  # whether each target belongs to the logits one position before it

    # These are for a table of candidates.
    sets: str | None = None  # Rows that agree in it are one choice.
    items: str | None = None

    @property
    def columns(self) -> set[str]:
        """The columns that have a role."""
        single = (
            self.outcomes,
            self.ids,
            self.weights,
            self.sample_weights,
            self.nbytes,
            self.predicted,
            self.sets,
            self.items,
        )
        return {*self.values, *self.soft_labels, *self.documents, *self.masks, *filter(None, single)}

    def find_new_column(self, columns: Collection[str]) -> str | None:
        """Return a column that would have a role by its name, and that the source's first rows did not have."""
        return names.find_column(set(columns) - self.header, names.CHANGING_THE_ROWS)

    def holds_for(self, columns: Collection[str]) -> bool:
        """Return whether the roles hold for another file of the source, which has these columns."""
        return bool(self.header) and self.columns & self.header <= set(columns) and not self.find_new_column(columns)


def to_logprob(values: Array, kind: str | None, base: str | None) -> Array:
    """Return probabilities, log-probabilities or surprisals as natural-log probabilities."""
    if kind == "prob":
        with np.errstate(invalid="ignore"):
            return log(values)
    logs = 0.0 - values if kind == "nll" else values  # Negation would turn 0 into -0.
    return logs if base in (None, "e") else logs * NATS_PER_UNIT[base or "e"]


def find_counter(frame: Frame, name: str) -> str | None:
    """Return the first label of a column whose labels count up from 0 or 1, and None for any other."""
    labels = frame.cast_to_text(name).drop_null().unique()[:2].to_pylist()
    first, second = (re.fullmatch(r"(.{0,100}?)0*([012])", label) for label in [*labels, "", ""][:2])
    counts_up = first and second and (first[1], int(first[2]) + 1) == (second[1], int(second[2]))
    return first[0] if first and counts_up else None


def restarting_error(name: str) -> CalibrantError:
    """Return the error for labels that come again in a later file, where they may or may not mean the same."""
    return CalibrantError(
        f"its {quote(name)} has the same labels in several files; pass --document-column {shlex.quote(f'file,{name}')} "
        f"if each file has its own documents, or --document-column {shlex.quote(name)} if equal labels are one"
    )
