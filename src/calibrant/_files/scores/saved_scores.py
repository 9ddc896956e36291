"""Reading the Parquet files that `Scores.save` and `calibrant score` write."""

from collections.abc import Iterator
from dataclasses import replace

from calibrant._core import parquet
from calibrant._core.provenance import Provenance
from calibrant._core.scores import Scores, read_saved_scores
from calibrant._files.open.streams import InputFile
from calibrant._files.scores.reader import ReadRequest


def recognises(file: InputFile) -> bool:
    return file.kind == "parquet" and parquet.is_saved_scores(file.path)


def read(file: InputFile, request: ReadRequest) -> Iterator[Scores]:
    """Yield the saved batches, with a provenance that says both that they were saved and how they were made."""
    for batch in read_saved_scores(file.path, only=request.slice_request.fields):
        if not batch.totals.rows:
            yield batch
        elif (source := batch.origin.source) is None:
            yield batch.with_origin(source=Provenance("saved scores"))
        else:
            yield batch.with_origin(source=replace(source, format=f"saved scores ({source.format})"))
