"""What a reader of scores is, and how a file finds its reader."""

import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._base.options import ReadOptions
from calibrant._core.columns import NO_NEEDS, RowNeeds
from calibrant._core.fields import FILE, NO_SLICES, SliceFields, SliceRequest
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.open.streams import InputFile, open_input
from calibrant._files.scores.formats import READERS, ReaderEntry
from calibrant._files.tabular.roles import Roles
from calibrant._files.tabular.targets import Checklist
from calibrant._logits.predictions import Predictions

Batch: TypeAlias = Scores | Predictions  # the latter from a file that has every outcome's probability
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

    file_number: int = 0  # among the files of its source
    first_sequence: int = 0  # for files of logits: how many sequences the earlier files have
    roles: Roles | None = None  # of the columns, if they were chosen for a source of several files
    needs: RowNeeds = NO_NEEDS
    checklist: Checklist | None = None  # if a table of targets is to be joined to it
    will_be_copied: bool = False  # whether its logits will be, as by a map, so that batches must be small
    reference: ReferenceFile | None = None
    slice_request: SliceRequest = NO_SLICES  # a reader that has no such fields or classes may ignore it
    file: str = ""  # the value of the built-in field `file`

    @property
    def prefix(self) -> str:
        """What starts the label of each document that has only a number, to keep a source's files apart."""
        return f"{self.file_number}:" if self.file_number else ""

    def slice_fields(self, fields: Mapping[str, Array], shape: tuple[int, ...]) -> SliceFields:
        """Return the fields, with the built-in field `file` in this shape if it is asked for and they lack it."""
        built_in = {FILE: np.full(shape, self.file, object)} if FILE in self.slice_request.fields else {}
        return SliceFields(built_in | dict(fields), self.slice_request)


class Reader(Protocol):
    """A module that has these two functions, and an entry in `formats.READERS`.

    One that reads columns also has `choose_roles(file, later_files)`, which gives their roles in a whole source.
    """

    def recognises(self, file: InputFile) -> bool:
        """Return whether the file is of this format, going by how it starts. The file may be of any kind."""

    def read(self, file: InputFile, request: ReadRequest) -> Iterator[Batch]:
        """Yield batches. Their origin says how the file was read, and has notes on what was assumed."""


def choose_source_roles(names: Sequence[str], read_options: ReadOptions) -> Roles | None:
    """Return the roles of the columns in a source of several files, or None if its format has no columns to choose."""
    first, *later = names
    if not later or not os.path.isfile(first) or read_options.candidates:
        return None
    with open_input(first, read_options) as file:
        _, reader = _choose_reader(file)
        return reader.choose_roles(file, later) if hasattr(reader, "choose_roles") else None


def read_scores(
    name: str, read_options: ReadOptions, request: ReadRequest | None = None, copy: Path | None = None
) -> Iterator[Batch]:
    """Yield one file's batches. For a pipe that has been read already, `copy` holds what came through it.

    A batch without rows only adds to the counts of what failed or was left out.
    """
    request = request or ReadRequest()
    with open_input(name, read_options, copy) as file:
        entry, reader = _choose_reader(file)
        if request.reference and not entry.takes_reference:
            raise CalibrantError(NO_LOGITS_FOR_KL)
        used = Origin(options_used=file.options_used | {"format", *entry.options})
        has_content = bool(request.roles and request.roles.masks)  # A mask may leave out the whole of one shard.
        for batch in reader.read(file, request):
            has_content |= bool(len(batch) or batch.origin.failed)
            if isinstance(batch, Predictions):
                yield replace(batch, origin=batch.origin.merge(used), where=f"{file.name}: {batch.where}")
                continue
            fields = request.slice_fields(batch.columns.fields, (len(batch),)).fields
            yield batch.with_columns(fields=fields).merge_origin(used)
        if not has_content:
            raise CalibrantError("it holds no scores; check that its lists are not empty and its targets not all -100")


def _choose_reader(file: InputFile) -> tuple[ReaderEntry, Reader]:
    """Return the reader that `--format` names for a file of text, or else the first that recognises the file."""
    chosen_format = file.read_options.format if file.kind == "text" else None
    for entry in READERS:
        reader: Reader = importlib.import_module(entry.module)
        if chosen_format in entry.formats if chosen_format else reader.recognises(file):
            return entry, reader
    raise CalibrantError("no reader takes it; name its format with --format")
