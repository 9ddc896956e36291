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
from calibrant._files.open.streams import InputFile, open_input
from calibrant._files.scores.formats import READERS

NO_LOGITS_FOR_MAP = "it holds no logits, so --map cannot apply to it"
NO_LOGITS_FOR_KL = (
    "it holds no logits, so there is no KL from the reference's; save an .npz of logits or probabilities with targets"
)


class ReferenceFile(NamedTuple):
    """A file of logits from which the KL of another is measured."""

    name: str  # in results
    path: str
    read_options: ReadOptions


class ReadRequest(NamedTuple):
    """What an evaluation needs from one file, besides its scores."""

    prefix: str = ""  # starts the label of each document that has only a number, to keep a source's files apart
    first_sequence: int = 0  # in place of that for files of logits: how many sequences the earlier files have
    powers: Sequence[float] = ()  # the k for which the sum of q ** k is wanted, where the file has all of q
    reference: ReferenceFile | None = None
    slice_request: SliceRequest = NO_SLICES  # a reader that has no such fields or classes may ignore it
    file: str = ""  # the value of the built-in field `file`

    def slice_fields(self, fields: Mapping[str, Array], shape: tuple[int, ...]) -> SliceFields:
        """Return the fields, with the built-in field `file` in this shape if it is asked for and they lack it."""
        built_in = {FILE: np.full(shape, self.file, object)} if FILE in self.slice_request.fields else {}
        return SliceFields(built_in | dict(fields), self.slice_request)


class Reader(Protocol):
    """A module that has these two functions, and an entry in `formats.READERS`."""

    def recognises(self, file: InputFile) -> bool:
        """Return whether the file is of this format, going by how it starts. The file may be of any kind."""

    def read(self, file: InputFile, request: ReadRequest) -> Iterator[Scores]:
        """Yield batches of scores. Their origin says how the file was read, and has notes on what was assumed."""


def read_scores(
    name: str, read_options: ReadOptions, request: ReadRequest | None = None, copy: Path | None = None
) -> Iterator[Scores]:
    """Yield one file's batches of scores. For a pipe that has been read already, `copy` holds what came through it."""
    request = request or ReadRequest()
    with open_input(name, read_options, copy) as file:
        batches = filter(len, _choose_reader(file, request).read(file, request))
        first = next(batches, None)
        if first is None:
            raise CalibrantError("it holds no scores; check that its lists are not empty and its targets not all -100")
        for batch in chain([first], batches):
            fields = request.slice_fields(batch.columns.fields, (len(batch),)).fields
            yield batch.with_columns(fields=fields)


def _choose_reader(file: InputFile, request: ReadRequest) -> Reader:
    """Return the reader that `--format` names for a file of text, or else the first that recognises the file."""
    chosen_format = file.read_options.format if file.kind == "text" else None
    for entry in READERS:
        reader: Reader = importlib.import_module(entry.module)
        is_match = chosen_format in entry.formats if chosen_format else reader.recognises(file)
        if not is_match:
            continue
        if file.read_options.map and not entry.takes_map:
            raise CalibrantError(NO_LOGITS_FOR_MAP)
        if request.reference and not entry.takes_reference:
            raise CalibrantError(NO_LOGITS_FOR_KL)
        return reader
    raise CalibrantError("no reader takes it; name its format with --format")
