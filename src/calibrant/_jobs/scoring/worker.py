"""Where a model lives while it is scored, and the tasks that run there: in this process, or on a cluster's worker."""

import hashlib
import json
import os
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from calibrant._base.errors import CalibrantError
from calibrant._calibration.logit_map import LogitMap
from calibrant._core.columns import RowNeeds
from calibrant._core.provenance import ModelSize
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._files.data.reading import Data
from calibrant._jobs.sources import Source
from calibrant._models.protocols import BuiltInModel
from calibrant._models.scoring import OutcomeScorer
from calibrant._text.model import TokenModel
from calibrant._text.windows import TokenizedShard

T = TypeVar("T")
_loaded: dict["ModelLease", TokenModel | OutcomeScorer] = {}
_lock = threading.Lock()


def new_group() -> str:
    """Return a name for a group of models that are to be in memory together."""
    return uuid.uuid4().hex


@dataclass(frozen=True)
class ModelLease:
    """A handle on a model that is loaded when it is first used, in whichever process uses it.

    A worker keeps only the models of the group that it last served. In the caller's own process, where several runs
    may overlap, a model stays until its lease is released.
    """

    model: Source | TokenModel  # a source to load, or a model that the user has in memory
    local: bool = True
    group: str = field(default_factory=new_group)

    def apply(self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """Call a function with the model as its first argument."""
        if isinstance(self.model, TokenModel):
            return function(self.model, *arguments, **keywords)
        with _lock:
            if not self.local and any(other.group != self.group for other in _loaded):
                _loaded.clear()
            if self not in _loaded:
                _loaded[self] = _load_for_scoring(self.model)
            return function(_loaded[self], *arguments, **keywords)

    def release(self) -> None:
        """Free the model in this process. It is loaded again if it is used again."""
        if isinstance(self.model, Source):
            with _lock:
                _loaded.pop(self, None)


def _load_for_scoring(source: Source) -> TokenModel | OutcomeScorer:
    """Load a source as a `TokenModel` if it is scored token by token, and otherwise as an `OutcomeScorer`.

    Under `--first-tokens` a language model is of the second kind. A map of logits is refused.
    """
    model, provenance, notes = source.load()
    first_tokens, samples = source.model_options.first_tokens, source.model_options.samples
    if isinstance(model, LogitMap):
        raise CalibrantError(f"{source.where} is a map of logits, not a model; evaluate a file of logits with --map")
    if not isinstance(model, TokenModel):
        if first_tokens is not None:
            raise CalibrantError(f"--first-tokens is for language models, and {source.name} is not one")
        return OutcomeScorer(model, samples=samples, provenance=provenance, notes=notes)
    if first_tokens is None:
        model.provenance = provenance
        return model
    provenance = replace(provenance, unit=f"scored on the first {first_tokens} token(s) of each text")
    return OutcomeScorer(model.first_tokens(first_tokens), samples=samples, provenance=provenance)


def describe_outcome_model(scorer: OutcomeScorer, source: Source) -> Origin:
    """Return the settings that identify a model of whole outcomes, and how it was read."""
    assert isinstance(scorer.model, BuiltInModel)
    origin = scorer.model.origin()
    settings, size = origin.settings, origin.size
    if (state := scorer.model.state()) is not None:
        checksum = hashlib.sha256(json.dumps(state.header).encode())
        for array in state.arrays.values():
            checksum.update(array.tobytes())
        settings = {"model": source.where, "weights": checksum.hexdigest()[:16]}
    size = ModelSize(os.path.getsize(source.where)) if os.path.isfile(source.where) else None
    given = source.model_options.for_source(source.kinds()).settings("scores")
    settings |= {name: value for name, value in given.items() if name not in settings}
    return Origin(settings=settings, source=scorer.provenance, size=size)


def score_outcomes(scorer: OutcomeScorer, data: Data, needs: RowNeeds) -> Scores:
    """Score one shard with a model of whole outcomes."""
    scores = scorer.score(
        data.outcomes_for(scorer.model),
        counts=data.counts,
        probs=data.probs,
        documents=data.documents,
        sample_weight=data.sample_weights,
        needs=needs,
        slices=data.slice_fields,
    )
    return scores.merge_origin(Origin(scorer.notes + data.notes))


def tokenize(model: TokenModel, data: Data) -> TokenizedShard:
    """Cut one shard into windows. Each of its records is a document, unless the data has documents of its own."""
    shard = model.tokenize(list(data.outcomes), data.labels, data.slice_fields, data.sample_weights)
    return replace(shard, origin=shard.origin.merge(Origin(data.notes)))


def score_tokens(model: TokenModel, shard: Data | TokenizedShard, **options: Any) -> Scores:
    """Score one shard with a language model, after tokenising it if that is still to be done."""
    return model.score_shard(tokenize(model, shard) if isinstance(shard, Data) else shard, **options)
