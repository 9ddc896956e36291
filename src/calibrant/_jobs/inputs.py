"""What a run reads beside its models."""

import os
from collections.abc import Sequence

from calibrant._analysis.summary.pairing import check_same_protocol
from calibrant._base.errors import CalibrantError
from calibrant._base.options import PathLike, ReadOptions
from calibrant._core.fields import NO_SLICES, POSITION, SliceRequest
from calibrant._files.data.dataset import Dataset, read_dataset
from calibrant._files.open.paths import list_data_files, match_glob, split_data_name
from calibrant._files.tabular.roles import DataUse
from calibrant._jobs.sources import Source, refuse_unused_options


def list_inputs(sources: Sequence[Source], data: Sequence[PathLike]) -> list[PathLike]:
    """Return every file and model folder that a run reads, so that no output overwrites one."""
    names: list[PathLike] = [split_data_name(item)[1] for item in data]
    names += [place.path for name in names if os.path.isdir(name) for place in list_data_files([name])]
    for source in sources:
        options = (
            source.read_options.targets,
            source.read_options.map,
            source.model_options.chat_template,
            source.model_options.lora,
        )
        names += [name for name in (source.place, *options) if name]
    patterns = [os.path.expanduser(name) for name in names]
    return [*patterns, *(name for pattern in patterns for name in match_glob(pattern))]


def read_data_for(
    sources: Sequence[Source],
    files: Sequence[PathLike],
    read_options: ReadOptions,
    reference: Source | None = None,
    slice_request: SliceRequest = NO_SLICES,
) -> Dataset:
    """Refuse sources that do not go together, and then read the held-out data in the form that they take."""
    for source in sources:
        source.check()
    refuse_unused_options([*sources, *filter(None, [reference])])
    language_models = [source for source in sources if source.is_language_model()]
    if POSITION in slice_request.fields and language_models and not all(map(Source.scores_tokens, sources)):
        raise CalibrantError("--by position is for language models that are scored token by token; leave it out")
    use = DataUse.DRAWS
    if language_models:
        first, *others = language_models
        for other in others:
            check_same_protocol(first.name, first.task_settings(), other.name, other.task_settings())
        use = DataUse.VERBATIM if first.task_settings()["protocol"] == "llama.cpp" else DataUse.PROSE
    data = read_dataset(files, read_options, use, slice_request)
    used = data.options_used
    for source in [*sources, *filter(None, [reference])]:
        if not read_options.given().keys() <= used:
            used |= source.list_options_used()
    read_options.refuse_unused(used)
    if data.is_wrapped and any(source.has_backend and source.model_options.protocol is None for source in sources):
        raise CalibrantError(
            "the data looks like running text that was wrapped at a margin; pass --protocol joined to score it as one "
            "text, or --protocol documents if each line is a document"
        )
    if not all(isinstance(row, str) for row in data.kinds) and not all(map(Source.scores_tokens, sources)):
        raise CalibrantError(
            "the data has prompts or conversations, which only a language model scores, and not by its first tokens; "
            "for plain texts pass --text-column"
        )
    return data
