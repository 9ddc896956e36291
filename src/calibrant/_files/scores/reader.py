"""What a reader of scores is, and how a file finds its reader."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._base.options import ReadOptions
from calibrant._core.fields import FILE, NO_SLICES, SliceFields, SliceRequest
from calibrant._core.scores import Scores
from calibrant._files.open.streams import File, opened
from calibrant._files.scores.formats import READERS

NO_LOGITS = "it holds no logits, so --map cannot apply to it"
NOT_AGAINST_LOGITS = (
    "it holds no logits, so there is no KL from the reference's; save an .npz of logits or probabilities with targets"
)


class ReferenceFile(NamedTuple):
    """A file of logits that is the reference of another, with its name in results."""

    name: str
    path: str
    read_options: ReadOptions


class ReadRequest(NamedTuple):
    prefix: str = ""  # for the labels of documents that have only a place, to keep a source's files apart
    powers: Sequence[float] = ()  # the k for which the sum of q ** k is wanted, where the file has all of q
    reference: ReferenceFile | None = None
    slice_request: SliceRequest = NO_SLICES  # a reader that has no such fields or classes may ignore it
    file: str = ""  # the value of the field `file`

    def slice_fields(self, fields: Mapping[str, Array], shape: tuple[int, ...]) -> SliceFields:
        """With the field `file`, if that is asked for and the file has none of its own."""
        own = {FILE: np.full(shape, self.file, object)} if FILE in self.slice_request.fields else {}
        return SliceFields(own | dict(fields), self.slice_request)


class Reader(Protocol):
    """A module with these two functions, and an entry in `formats.READERS`."""

    def recognises(self, file: File) -> bool:
        """Whether the file is of its format, going by how it starts. The file may be of any kind."""

    def read(self, file: File, request: ReadRequest) -> Iterator[Scores]:
        """The scores. Each batch's origin has a `source` that says how it was read, and notes on what was assumed."""


def _reader_of(file: File, request: ReadRequest) -> Reader:
    chosen = file.read_options.format if file.kind == "text" else None
    for entry in READERS:
        reader: Reader = importlib.import_module(entry.module)
        if chosen in entry.formats if chosen else reader.recognises(file):
            if file.read_options.map and not entry.takes_map:
                raise CalibrantError(NO_LOGITS)
            if request.reference and not entry.takes_reference:
                raise CalibrantError(NOT_AGAINST_LOGITS)
            return reader
    raise CalibrantError("no reader takes it; name its format with --format")


def read_scores(
    name: str, read_options: ReadOptions, request: ReadRequest | None = None, copy: Path | None = None
) -> Iterator[Scores]:
    """The batches of one file. A pipe that was read already is given as its `copy`."""
    request = request or ReadRequest()
    with opened(name, read_options, copy) as file:
        batches = filter(len, _reader_of(file, request).read(file, request))
        if (first := next(batches, None)) is None:
            raise CalibrantError("it holds no scores; check that its lists are not empty and its targets not all -100")
        for batch in chain([first], batches):
            fields = request.slice_fields(batch.columns.fields, (len(batch),)).fields
            yield batch.with_columns(fields=fields)
