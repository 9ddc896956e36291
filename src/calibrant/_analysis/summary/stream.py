"""One pass over scores, whether they are in memory or arrive in batches."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import zip_longest

from calibrant._analysis.criteria import Criteria
from calibrant._analysis.summary import pairing
from calibrant._analysis.summary.slicing import chunks_with_positions, summarise_field
from calibrant._analysis.summary.summary import Summary, summarise
from calibrant._base import usable_cpus
from calibrant._base.errors import CalibrantError, quote
from calibrant._core.columns import CHUNK_ROWS
from calibrant._core.fields import POSITION
from calibrant._core.scores import Scores, ScoreStream

_THREADS = min(usable_cpus(), 4)


def _summarise_with_slices(chunk: Mapping[str, Scores], criteria: Criteria, names: Sequence[str]) -> Summary:
    fields = {field: summarise_field(chunk, field, criteria, names) for field in criteria.slice_request.fields}
    return replace(summarise(chunk, criteria, names), fields=fields)


def summarise_all(sources: Mapping[str, Scores | Iterable[Scores]], criteria: Criteria) -> Summary:
    """Summarise every model's scores and their slices, several chunks at a time, and merge in order."""
    names = list(sources)
    in_memory = {name: source for name, source in sources.items() if isinstance(source, Scores)}
    ordered = {**sources, **pairing.order_by_id(in_memory)}
    streams = {
        name: ScoreStream([source] if isinstance(source, Scores) else source) for name, source in ordered.items()
    }
    chunks = [
        chunks_with_positions(name, stream) if POSITION in criteria.slice_request.fields else stream.chunks()
        for name, stream in streams.items()
    ]
    total = Summary()
    pending: deque[Future[Summary]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for index, parts in enumerate(zip_longest(*chunks)):
            chunk = {
                name: Scores.from_parts(part, streams[name].totals)
                for name, part in zip(names, parts, strict=True)
                if part is not None
            }
            if index == 0 and len(chunk) < len(names):  # a model has no rows at all
                break
            criteria = criteria.with_default_metrics(stream.totals.origin for stream in streams.values())
            pairing.check_chunk({name: part.columns for name, part in chunk.items()}, names, index * CHUNK_ROWS)
            pending.append(pool.submit(_summarise_with_slices, chunk, criteria, names))
            if len(pending) > _THREADS:
                total = total.merge(pending.popleft().result())
        for future in pending:
            total = total.merge(future.result())
    if not total.models:
        raise CalibrantError(
            f"there are no observations for {' or '.join(map(quote, names))}; "
            "was every target ignored, or an iterator used twice?"
        )
    models = {
        name: replace(model, layout=streams[name].layout, totals=streams[name].totals)
        for name, model in total.models.items()
    }
    return replace(total, models=models)
