"""The first token of each document, which has no context, and which tools therefore leave blank or write as 0."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant._base.arrays import Array, factorise
from calibrant._core.parquet import to_numpy
from calibrant._files.tabular.frames import Frame
from calibrant._files.tabular.numbers import is_text

LEFT_OUT = "first tokens with no score"
WHOLE_FILE = "(file)"  # in place of a column of documents, for a file of tokens that is one sequence
_BLANKS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")


def _blank(column: pa.Array) -> Array:
    if is_text(column):
        words = pc.utf8_lower(pc.utf8_trim_whitespace(column.fill_null("")))
        return to_numpy(pc.is_in(words, pa.array(_BLANKS, words.type)))
    return to_numpy(column.is_null(nan_is_null=True))


def _starts(frame: Frame, documents: str | None, before: Frame | None) -> Array:
    """Which rows start a sequence of tokens. Where most documents are one row, they are no sequences."""
    starts = np.zeros(len(frame), bool)
    if documents is None or documents == WHOLE_FILE:
        starts[0] = documents == WHOLE_FILE and before is None and len(frame) > 1
        return starts
    labels, codes = factorise(frame.labels(documents))
    if before is None and np.mean(np.bincount(codes) > 1) < 0.5:
        return starts
    first = np.unique(codes, return_index=True)[1]
    earlier = set() if before is None else set(before.labels(documents).tolist())
    starts[first] = [label not in earlier for label in labels.tolist()]
    return starts


def without_blanks(frame: Frame, name: str, documents: str | None, before: Frame | None) -> Frame:
    """The frame without first tokens that have no score. `before` is the frame before it."""
    blank = _blank(frame.columns[name])
    advice = ", or name the documents with --document-column" if documents in (None, WHOLE_FILE) else ""
    why = f"is missing or is not a number, which only a document's first token may be; mend or remove the row{advice}"
    frame.refuse(name, blank & ~_starts(frame, documents, before), why)
    return frame.where(~blank)


def zeros_stand_first(frame: Frame, values: Array, documents: str | None) -> bool:
    """Whether most documents start with a 0, which most other rows are not."""
    zero = values == 0
    if not zero.any():
        return False
    starts = _starts(frame, documents, None)
    return bool(starts.any() and zero[starts].mean() > 0.5 > zero[~starts].mean())
