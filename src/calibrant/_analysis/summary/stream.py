"""One pass over scores, whether they are in memory or arrive in batches."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import zip_longest

from calibrant._analysis.summary import pairing
from calibrant._analysis.summary.slicing import sliced, with_positions
from calibrant._analysis.summary.summary import Summary, summarise
from calibrant._base import usable_cpus
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.batch import CHUNK_ROWS, Batch
from calibrant._core.fields import POSITION
from calibrant._core.formula import Formula

_THREADS = min(usable_cpus(), 4)


def rechunk(source: Batch | Iterable[Batch]) -> Iterator[Batch]:
    """The same rows in chunks of one size, so that the result does not depend on how they were batched."""
    batches = iter([source] if isinstance(source, Batch) else source)
    held = next(batches, None)

    def fill() -> Iterator[Batch]:
        nonlocal held
        room = CHUNK_ROWS
        while held is not None and room:
            if len(held) > room:
                batch, held = held.rows(slice(room)), held.continued(held.columns[room:])
                yield batch
                return
            yield held
            room -= len(held)
            held = next(batches, None)

    while held is not None:
        if len(chunk := Batch.concat(fill())):
            yield chunk


def _summarise(
    chunk: Mapping[str, Batch], losses: Sequence[Formula], names: Sequence[str], by: Sequence[str]
) -> Summary:
    return replace(
        summarise(chunk, losses, names=names, skewed=bool(by)),
        fields={field: sliced(chunk, field, losses, names) for field in by},
    )


def summarise_all(
    sources: Mapping[str, Batch | Iterable[Batch]], losses: Sequence[Formula], by: Sequence[str] = ()
) -> Summary:
    """Summarise every model's scores and their slices, several chunks at a time, and merge in order."""
    names = list(sources)
    whole = {name: source for name, source in sources.items() if isinstance(source, Batch)}
    streams = [rechunk(source) for source in {**sources, **pairing.order_by_id(whole)}.values()]
    if POSITION in by:
        streams = list(map(with_positions, names, streams))
    total, running = Summary(), deque[Future[Summary]]()
    with ThreadPoolExecutor(_THREADS) as pool:
        for index, parts in enumerate(zip_longest(*streams)):
            chunk = {name: part for name, part in zip(names, parts, strict=True) if part is not None}
            if not index and len(chunk) < len(names):
                break
            pairing.check_chunk({name: part.columns for name, part in chunk.items()}, names, index * CHUNK_ROWS)
            running.append(pool.submit(_summarise, chunk, losses, names, by))
            if len(running) > _THREADS:
                total += running.popleft().result()
        for future in running:
            total += future.result()
    if not total.models:
        raise CalibrantError(
            f"there are no observations for {' or '.join(map(quote, names))}; "
            "was every target ignored, or an iterator used twice?"
        )
    return total
