"""Reading all the files of one source, for what no single one of them can settle."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from calibrant._base.errors import CalibrantError
from calibrant._base.options import ReadOptions
from calibrant._calibration.logit_map import LogitMap, align_to_classes, floor_notes
from calibrant._core.totals import Origin
from calibrant._files.models.saved import read_map
from calibrant._files.open.streams import open_input
from calibrant._files.scores import candidates
from calibrant._files.scores.reader import NO_LOGITS_FOR_KL, Batch, ReadRequest, read_scores
from calibrant._files.scores.tables import open_score_table
from calibrant._files.tabular.targets import Checklist, load_targets
from calibrant._logits.predictions import Predictions

NO_FIXED_CLASSES = "these rows choose among different items, so their map can have neither class biases nor a floor"


class SourceFile(NamedTuple):
    """One file of a source."""

    name: str
    path: Path  # which for a pipe is that of a copy
    request: ReadRequest


def read_source(files: Sequence[SourceFile], options: ReadOptions) -> Iterator[tuple[str, Batch]]:
    """Yield each batch with the name of its file, after any map that the options name."""
    targets = load_targets(options)
    checklist = None if targets is None else Checklist(targets)
    copied = bool(options.map) or files[0].request.will_be_copied
    files = [file._replace(request=file.request._replace(checklist=checklist, will_be_copied=copied)) for file in files]
    batches: Iterable[tuple[str, Batch]]
    if options.candidates:
        batches = ((files[0].name, batch) for batch in _read_candidates(files, options))
    else:
        batches = (
            (name, batch) for name, path, request in files for batch in read_scores(name, options, request, path)
        )
    yield from _apply_map(batches, read_map(options.map)) if options.map else batches
    if checklist is not None:
        checklist.require_all(files[0].name if len(files) == 1 else f"the source that starts with {files[0].name}")


def _read_candidates(files: Sequence[SourceFile], options: ReadOptions) -> Iterator[Predictions]:
    """Yield the sets of candidates, whose rows may lie in any of the files."""
    first = files[0]
    if first.request.reference:
        raise CalibrantError(f"{first.name}: {NO_LOGITS_FOR_KL}")
    parts: list[candidates.CandidateRows] = []
    roles = None
    for name, path, request in files:
        with open_input(name, options, path) as file:
            table = open_score_table(file)
            later = [other.name for other in files[1:] if os.path.isfile(other.name)]
            roles = roles or candidates.choose_roles(table, later, labelled=request.checklist is None)
            if not roles.holds_for(table.head.columns):
                raise CalibrantError(f"its columns are not those of {first.name}; give all the files the same ones")
            parts += candidates.read_rows(table, roles, request)
    try:
        yield from candidates.to_predictions(candidates.CandidateSets.of(parts), first.request)
    except CalibrantError as error:
        raise CalibrantError(f"{first.name}: {error}" if len(files) == 1 else str(error)) from None


def _apply_map(batches: Iterable[tuple[str, Batch]], mapping: LogitMap) -> Iterator[tuple[str, Batch]]:
    @cache
    def align(classes: tuple[str, ...] | None) -> tuple[LogitMap, tuple[str, ...]]:
        return (mapping, ()) if classes is None else align_to_classes(mapping, classes)

    for name, batch in batches:
        if not isinstance(batch, Predictions):
            if len(batch):
                raise CalibrantError(f"{name}: it holds no logits, so --map cannot apply to it")
            yield name, batch
            continue
        if batch.is_padded and (mapping.biases is not None or mapping.floor is not None):
            raise CalibrantError(f"{name}: {NO_FIXED_CLASSES}; fit one without")
        try:
            aligned, notes = align(batch.classes)
            logits = aligned.apply(batch.logits)
        except CalibrantError as error:
            raise CalibrantError(f"{name}: {error}") from None
        yield name, replace(batch, origin=batch.origin.merge(Origin((*notes, *floor_notes(mapping))))).mapped(logits)
