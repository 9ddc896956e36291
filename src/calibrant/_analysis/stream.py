"""One pass over scores, whether they are in memory or arrive in batches."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import zip_longest

from calibrant._analysis import pairing
from calibrant._analysis.summary import Summary, summarise
from calibrant._errors import CalibrantError, quote
from calibrant._losses import Loss
from calibrant._scores import CHUNK_ROWS, Scores

_THREADS = min(os.cpu_count() or 1, 4)


def rechunk(source: Scores | Iterable[Scores]) -> Iterator[Scores]:
    """The same rows in chunks of one size, so that the result does not depend on how they were batched."""
    if not isinstance(source, Scores | Iterable):
        raise CalibrantError(f"expected Scores, not {type(source).__name__}; to evaluate a model, score() it first")
    batches = iter([source] if isinstance(source, Scores) else source)
    held = next(batches, None)

    def fill() -> Iterator[Scores]:
        nonlocal held
        room = CHUNK_ROWS
        while held is not None and room:
            if isinstance(held, Scores) and len(held) > room:
                batch, held = held._split(room)
                yield batch
                return
            yield held
            room -= len(held)
            held = next(batches, None)

    while held is not None:
        if len(chunk := Scores.concat(fill())):
            yield chunk


def summarise_all(
    sources: Mapping[str, Scores | Iterable[Scores]], losses: Sequence[Loss], *, compared: bool = False
) -> Summary:
    """Summarise every model's scores, several chunks at a time, and merge in order."""
    names = list(sources)
    whole = {name: source for name, source in sources.items() if isinstance(source, Scores)}
    streams = [rechunk(source) for source in {**sources, **pairing.order_by_id(whole)}.values()]
    total: Summary | None = None
    running: deque[Future[Summary]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for index, parts in enumerate(zip_longest(*streams)):
            chunk = {name: part for name, part in zip(names, parts, strict=True) if part is not None}
            if not index and len(chunk) < len(names):
                break
            pairing.check_layouts(chunk)
            if not any("documents" in part._columns for part in chunk.values()):
                pairing.check_rows(chunk, names, index * CHUNK_ROWS)
            running.append(pool.submit(summarise, chunk, losses, compared=compared or len(names) > 1))
            if len(running) > _THREADS:
                total = merge(total, running.popleft().result())
        for future in running:
            total = merge(total, future.result())
    if total is None:
        raise CalibrantError(
            f"there are no observations for {' or '.join(map(quote, names))}; "
            "was every target ignored, or an iterator used twice?"
        )
    return total


def merge(total: Summary | None, more: Summary) -> Summary:
    """The running total, with one more summary."""
    return more if total is None else total + more
