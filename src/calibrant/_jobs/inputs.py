"""What a run reads beside its models."""

import glob
import os
from collections.abc import Sequence

from calibrant._analysis.summary.pairing import check_method
from calibrant._base.errors import CalibrantError
from calibrant._base.options import DOCUMENTS, PathLike, ReadOptions
from calibrant._core.fields import POSITION
from calibrant._files.data.columns import Use
from calibrant._files.data.dataset import Dataset
from calibrant._files.open.paths import named, places
from calibrant._files.tabular.fields import NO_FIELDS, Wanted
from calibrant._jobs.sources import Source, refuse_idle_flags


def inputs_of(sources: Sequence[Source], data: Sequence[PathLike]) -> list[PathLike]:
    """Every file and model folder that a run reads."""
    names: list[PathLike] = [named(item)[1] for item in data]
    names += [place.path for name in names if os.path.isdir(name) for place in places([name])]
    for source in sources:
        own = (source.place, source.how.targets, source.how.map, source.running.chat_template)
        names += [name for name in own if name]
    patterns = [os.path.expanduser(name) for name in names]
    return [*patterns, *(name for pattern in patterns for name in glob.glob(pattern, recursive=True))]


def data_for(
    sources: Sequence[Source],
    files: Sequence[PathLike],
    how: ReadOptions,
    reference: Source | None = None,
    wanted: Wanted = NO_FIELDS,
) -> Dataset:
    """The held-out data, as these models take it."""
    for source in sources:
        source.check()
    refuse_idle_flags([*sources, reference] if reference and reference.is_language_model() else sources)
    models = [source for source in sources if source.is_language_model()]
    for source in sources:
        if source not in models and source.method() != {"protocol": DOCUMENTS, "score": "replies"}:
            raise CalibrantError(f"--protocol and --score are for language models, and {source.name} is not one")
    if POSITION in wanted.asked.fields and models and not all(map(Source.scores_tokens, sources)):
        raise CalibrantError("--by position is for language models that are scored token by token; leave it out")
    if not models:
        return Dataset(files, how, Use.DRAWS, wanted)
    for other in models[1:]:
        check_method(models[0].name, models[0].method(), other.name, other.method())
    data = Dataset(files, how, Use.VERBATIM if models[0].method()["protocol"] == "llama.cpp" else Use.PROSE, wanted)
    if not all(isinstance(row, str) for row in data.kinds) and not all(map(Source.scores_tokens, sources)):
        raise CalibrantError(
            "the data has prompts or conversations, which only a language model scores, and not by its first tokens; "
            "for plain texts pass --text-column"
        )
    return data
