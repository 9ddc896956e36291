"""The tasks that need a loaded model. A worker keeps the models of the one turn that it is serving."""

import hashlib
import json
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._calibration.logit_map import LogitMap
from calibrant._core.batch import Batch, Origin
from calibrant._core.fields import SliceFields
from calibrant._core.provenance import Provenance
from calibrant._core.reference import ReferenceStats
from calibrant._files.data.reading import Data
from calibrant._jobs.sources import LoadedModel, Source
from calibrant._models.listing import Listing
from calibrant._models.protocols import Explains, Progress, Saves, ScoresTokens, Tokenises, behind
from calibrant._models.reference import against_table
from calibrant._models.scoring import Scorer
from calibrant._text.model import TokenModel
from calibrant._text.referring import Role
from calibrant._text.rows import Row
from calibrant._text.scorer import TokenScorer
from calibrant._text.streams import JoinedText
from calibrant._text.windows import TokenizedShard

SHARD_CHARACTERS = 1 << 22  # for a model of whole outcomes


class Turn(NamedTuple):
    """Models that are in memory together. In the caller's own process the turn releases them, so turns can overlap."""

    name: str
    local: bool


_loaded: dict[tuple[Turn, Source], tuple[Scorer, LoadedModel]] = {}
_lock = threading.Lock()


class Description(NamedTuple):
    """What identifies a model's scores, and the size of a shard for it."""

    settings: dict[str, object]
    shard_characters: int
    source: Provenance
    vocabulary: int = 0  # of a language model


def _load(source: Source) -> tuple[Scorer, LoadedModel]:
    found = source.load()
    model: object = found.model
    if isinstance(model, LogitMap):
        raise CalibrantError(f"{source.where} is a map of logits, not a model; evaluate a file of logits with --map")
    if source.running.first_tokens is not None:
        if not isinstance(model, TokenModel):
            raise CalibrantError(f"--first-tokens is for language models, and {source.name} is not one")
        model = model.first_tokens(source.running.first_tokens)
    return Scorer(model, samples=source.running.samples), found


def _scorer(turn: Turn, source: Source) -> tuple[Scorer, LoadedModel]:
    if not turn.local and any(other != turn for other, _ in _loaded):
        _loaded.clear()
    if (turn, source) not in _loaded:
        _loaded[turn, source] = _load(source)
    return _loaded[turn, source]


def release(turn: Turn) -> None:
    with _lock:
        for key in [key for key in _loaded if key[0] == turn]:
            del _loaded[key]


def _tokens(turn: Turn, source: Source) -> TokenScorer:
    record = behind(_scorer(turn, source)[0].model)
    assert isinstance(record, TokenScorer)
    return record


def check(turn: Turn, source: Source, data: Data) -> None:
    """Refuse a language model that cannot be opened, or rows that it cannot score, without loading its weights."""
    with _lock:
        record = behind(_scorer(turn, source)[0].model)
        if isinstance(record, TokenScorer):
            record.check(list(data.outcomes), data.labels)


def describe(turn: Turn, source: Source, kinds: Sequence[Row]) -> Description:
    """Load a model, and say what it is, for rows of these kinds."""
    with _lock:
        scorer, found = _scorer(turn, source)
        record = behind(scorer.model)
        if isinstance(record, TokenScorer):
            settings = record.origin(kinds).settings
            settings |= {"samples": source.running.samples} if source.running.samples else {}
            return Description(
                settings,
                record.shard_characters(),
                replace(found.source, unit=record.unit(kinds)),
                record.backend.vocabulary().size,
            )
    settings = record.origin().settings if isinstance(record, Explains) else {}
    if not settings:
        assert isinstance(record, Saves)
        header, arrays = record.state()
        checksum = hashlib.sha256(json.dumps(header).encode())
        for array in arrays.values():
            checksum.update(array.tobytes())
        settings = {"model": source.where, "weights": checksum.hexdigest()[:16]}
    if source.running.samples:
        settings["samples"] = source.running.samples
    first = source.running.first_tokens
    unit = f"scored on the first {first} token(s) of each text" if first else found.source.unit
    return Description(settings, SHARD_CHARACTERS, replace(found.source, unit=unit))


def tokenising(turn: Turn, source: Source, data: Data) -> Origin:
    with _lock:
        record = behind(_scorer(turn, source)[0].model)
        by_token = isinstance(record, ScoresTokens)
        return record.tokenising(data.outcomes) if isinstance(record, Tokenises) and by_token else Origin()


def join(turn: Turn, source: Source, texts: Array, labels: Array, splitting: SliceFields) -> JoinedText:
    with _lock:
        return _tokens(turn, source).stream(list(texts), labels, splitting)


def method(turn: Turn, source: Source, kinds: Sequence[Row]) -> dict[str, object]:
    """What a language model shares with its reference, without its weights."""
    with _lock:
        scorer = _tokens(turn, source)
        return scorer.method(kinds) | scorer.tokens()


def script(turn: Turn, source: Source, data: Data) -> TokenizedShard:
    with _lock:
        made = _tokens(turn, source).script(list(data.outcomes), data.labels, data.splitting)
    return replace(made, origin=made.origin + Origin(data.notes))


def score_script(
    turn: Turn,
    source: Source,
    script: TokenizedShard,
    role: Role | None,
    powers: Sequence[float],
    progress: Progress | None,
) -> Batch:
    with _lock:
        return _tokens(turn, source).perform(script, True, powers, progress, (), role)


def score_table(turn: Turn, source: Source, table: Listing, name: str) -> ReferenceStats:
    with _lock:
        return against_table(_scorer(turn, source)[0].model, table, name)


def score_shard(turn: Turn, source: Source, data: Data, powers: Sequence[float], progress: Progress | None) -> Batch:
    """One shard's scores. For a language model each row is a document, unless the data has its own."""
    with _lock:
        scorer, found = _scorer(turn, source)
        by_token = isinstance(behind(scorer.model), ScoresTokens)
        documents = data.labels if by_token else data.documents
        batch = scorer(
            data.outcomes_for(scorer.model), data.counts, data.probs, documents, powers, progress, data.splitting
        )
    return batch.noting(Origin(found.notes + data.notes))
