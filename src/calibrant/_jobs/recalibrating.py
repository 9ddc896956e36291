"""`--recalibrate` on files: each batch of a source after a map that did not see its documents."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._calibration.cross_fitting import CrossFittedMap
from calibrant._files.scores.reader import Batch
from calibrant._jobs.scoring.spool import Spool
from calibrant._logits.predictions import Predictions
from calibrant._logits.scoring import expand_documents


def keep_predictions(read: Callable[[], Iterable[Batch]], refusal: str) -> Callable[[], Iterable[Predictions]]:
    """Return a function that gives a source's predictions any number of times, though a table is parsed only once.

    A source that does not have every outcome's probability is refused with this message.
    """

    def read_predictions() -> Iterator[Predictions]:
        for batch in read():
            if isinstance(batch, Predictions):
                yield batch
            elif len(batch):
                raise CalibrantError(refusal)

    batches = read_predictions()
    if (first := next(batches, None)) is None:
        raise CalibrantError("a mask leaves out every row; check it, or pass --mask-column none")
    if first.is_cheap_to_read:
        return read_predictions
    spool = Spool(chain([first], batches))
    return lambda: spool


def recalibrate(name: str, read: Callable[[], Iterable[Batch]], seed: int) -> Iterator[Predictions]:
    """Yield a source's predictions after cross-fitted maps."""
    predictions = keep_predictions(
        read,
        f"--recalibrate needs every outcome's logit or probability, and {quote(name)} has only the scores of those "
        "that came; give the logits, or the model with --data",
    )

    def with_documents() -> Iterator[tuple[Predictions, Array]]:
        """Yield each batch with its documents or, if it has none, the numbers of its rows."""
        rows = 0
        for batch in predictions():
            if batch.limits is not None and np.isinf(batch.limits.slack).any():
                raise CalibrantError(
                    "some responses do not list the true choice, so no map can judge them; ask for more top_logprobs, "
                    "or leave out --recalibrate"
                )
            yield batch, rows + np.arange(len(batch)) if batch.documents is None else batch.documents
            rows += len(batch)

    def read_labelled() -> Iterator[object]:
        return (replace(batch, documents=documents).labelled() for batch, documents in with_documents())

    try:
        maps = CrossFittedMap.fit(read_labelled, seed, fit_scale=True)
    except CalibrantError as error:
        raise CalibrantError(f"{name}: {error}") from None
    for batch, documents in with_documents():
        rows = batch.logits.reshape(-1, batch.logits.shape[-1])
        labels = expand_documents(documents, batch.logits.shape[:-1], np.arange(len(rows)))
        yield batch.mapped(np.asarray(maps.apply(rows, labels)).reshape(batch.logits.shape))
