"""The Parquet files that `Scores.save` and `calibrant score` write."""

from collections.abc import Iterator
from dataclasses import replace

from calibrant._core import parquet
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores, read_saved_scores
from calibrant._files.open.streams import File
from calibrant._files.scores.reader import ReadRequest


def recognises(file: File) -> bool:
    return file.kind == "parquet" and parquet.is_saved_scores(file.path)


def read(file: File, request: ReadRequest) -> Iterator[Scores]:
    for batch in read_saved_scores(file.path, only=request.slice_request.fields):
        made = batch.origin.source
        source = Provenance("saved scores") if made is None else replace(made, format=f"saved scores ({made.format})")
        yield batch.with_origin(source=source) if batch.totals.rows else batch
