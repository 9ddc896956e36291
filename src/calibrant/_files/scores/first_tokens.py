"""The first token of each document, which has no context, and whose score tools therefore leave blank or write as 0."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array, factorise
from calibrant._core.parquet import to_numpy
from calibrant._files.tabular.frames import Frame
from calibrant._files.tabular.numbers import is_text

LEFT_OUT = "first tokens with no score"
WHOLE_FILE = "(file)"  # stands for the column of sequences in a file of tokens that is one sequence
_BLANKS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")


def drop_unscored(frame: Frame, score_column: str, sequence_column: str | None, previous: Frame | None) -> Frame:
    """Return the frame without first tokens whose score is blank. Any other blank score is refused.

    `previous` is the frame before this one, in which a sequence may have started.
    """
    is_blank = _is_blank(frame.columns[score_column])
    why = "is missing or is not a number, which only a document's first token may be; mend or remove the row"
    if sequence_column in (None, WHOLE_FILE):
        why += ", or name the documents with --document-column"
    frame.refuse(score_column, is_blank & ~_is_first_token(frame, sequence_column, previous), why)
    return frame.where(~is_blank)


def has_leading_zeros(frame: Frame, scores: Array, sequence_column: str | None) -> bool:
    """Return whether most first tokens have a score of 0, while most other tokens do not."""
    is_zero = scores == 0
    if not is_zero.any():
        return False
    is_first = _is_first_token(frame, sequence_column, previous=None)
    return bool(is_first.any() and is_zero[is_first].mean() > 0.5 > is_zero[~is_first].mean())


def _is_blank(column: pa.Array) -> Array:
    if is_text(column):
        words = pc.utf8_lower(pc.utf8_trim_whitespace(column.fill_null("")))
        return to_numpy(pc.is_in(words, pa.array(_BLANKS, words.type)))
    return to_numpy(column.is_null(nan_is_null=True))


def _is_first_token(frame: Frame, sequence_column: str | None, previous: Frame | None) -> Array:
    """Return a mask of the rows that start a sequence.

    None does if there is no `sequence_column`, or if this is the first frame and most of its sequences have one row.
    """
    is_first = np.zeros(len(frame), bool)
    if sequence_column is None or sequence_column == WHOLE_FILE:
        is_first[0] = sequence_column == WHOLE_FILE and previous is None and len(frame) > 1
        return is_first
    labels, codes = factorise(frame.labels(sequence_column))
    if previous is None and np.mean(np.bincount(codes) > 1) < 0.5:
        return is_first
    _, first_rows = np.unique(codes, return_index=True)
    started_earlier = set() if previous is None else set(previous.labels(sequence_column).tolist())
    is_first[first_rows] = [label not in started_earlier for label in labels.tolist()]
    return is_first
