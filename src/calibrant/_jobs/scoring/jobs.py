"""One model's run over the data: cutting the data into shards, scoring those, and keeping them in a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from calibrant._analysis.metrics import Metric, find_needs
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._base.options import DOCUMENTS
from calibrant._calibration.cross_fitting import CrossFittedMap
from calibrant._core.columns import RowNeeds
from calibrant._core.losses import Loss
from calibrant._core.reference import ReferenceStats, SketchSpec
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin, join_notes
from calibrant._files.data.dataset import Dataset
from calibrant._files.data.reading import Data
from calibrant._jobs.runners import Runner, Task, in_order
from calibrant._jobs.scoring import worker
from calibrant._jobs.scoring.checkpoints import Checkpoint
from calibrant._jobs.scoring.spool import Spool
from calibrant._jobs.scoring.table_reference import measure_against_table
from calibrant._jobs.scoring.worker import ModelLease
from calibrant._logits.scoring import NO_WEIGHTS_FOR_KL
from calibrant._models.protocols import Progress
from calibrant._models.table import Table
from calibrant._text.fingerprints import InputFingerprint, require_same_input
from calibrant._text.joined_text import JoinedText
from calibrant._text.model import NO_WEIGHTS_FOR_JOINED, TokenModel
from calibrant._text.reference import Reference
from calibrant._text.windows import TokenizedShard

T = TypeVar("T")
Shard: TypeAlias = Data | TokenizedShard
OUTCOME_SHARD_CHARACTERS = 1 << 22
REFERENCE_ENTRIES = 1 << 25  # of a reference's distributions that are held at a time
_CHARACTERS_PER_TOKEN = 4  # a rough figure, for sizing shards
_CUT_INTO_LINES = (
    "The data looks like running text cut into lines, and each line was scored with no context from the others. For "
    "figures like those that are published, pass --protocol joined or --protocol llama.cpp. Or give whole documents, "
    "as JSON Lines or as a folder of files."
)


@dataclass(eq=False, kw_only=True)
class ScoringJob(ABC):
    """What scoring has in common for every kind of model."""

    name: str
    lease: ModelLease
    data: Dataset
    runner: Runner
    losses: Sequence[Loss] = ()
    metrics: Sequence[Metric] = ()

    @property
    def needs(self) -> RowNeeds:
        return find_needs(self.losses, self.metrics)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function with the model as its first argument, wherever the model lives."""
        return self.runner.call(partial(self.lease.apply, function, *arguments))

    @property
    @abstractmethod
    def origin(self) -> Origin:
        """The model's notes, settings and provenance. Finding them loads the model."""

    @property
    @abstractmethod
    def shard_characters(self) -> int:
        """The rough number of characters in a shard."""

    @abstractmethod
    def task(self, shard: Shard, progress: Progress | None = None) -> Task[Scores]:
        """Return the work of scoring one shard, in a form that can be sent to a worker."""

    def shards(self) -> Iterator[tuple[Shard, float]]:
        """Yield each shard with its share of the work."""
        return self.data.shards(self.shard_characters)

    def fields_of(self, shard: Shard) -> Mapping[str, Array]:
        """Return the fields of the rows that scoring this shard gives."""
        return shard.fields

    def checkpoint_identity(self) -> dict[str, object]:
        """Return all that must be the same for a checkpoint's shards to be used."""
        identity = {**self.origin.settings, "data": self.data.settings["data_checksum"], "shard": self.shard_characters}
        if names := self.data.slice_request.names():
            identity |= {"by": sorted(names), "fields": self.data.fields_checksum}
        return identity | {"ranks for --metric": True} if self.needs.ranks else identity

    def record_origin(self, scores: Scores) -> Scores:
        """Return a shard's scores with the model's notes, and the settings and provenance of the model and the data."""
        assert self.origin.source is not None
        left_out = scores.origin.source.left_out if scores.origin.source else {}
        return scores.with_origin(
            notes=join_notes(self.origin.notes, scores.origin.notes),
            settings={**self.origin.settings, **self.data.settings},
            size=self.origin.size,
            metrics=tuple(metric.name for metric in self.metrics),
            source=replace(self.origin.source, left_out=left_out, data=self.data.source),
        )

    def scores(self, checkpoint: Checkpoint | None = None, progress: Progress | None = None) -> Iterator[Scores]:
        """Yield every shard's scores in order. Those that the checkpoint has are read, and the others added to it."""
        if checkpoint is None:
            yield from in_order(self._score_shards(set(), progress))
            return
        self.losses = checkpoint.open(self.checkpoint_identity(), self.losses)
        finished = checkpoint.finished()
        count = len(finished)
        for index, scores in self._score_shards(finished, progress):
            checkpoint.keep(index, scores)
            count += 1
        for index, (scores, (shard, _)) in enumerate(zip(checkpoint.shards(count), self.shards(), strict=True)):
            if index in finished:
                # The files may have been renamed since, and fields that are not sliced by may have changed.
                scores = self.record_origin(scores.with_columns(fields=self.fields_of(shard)))
            yield scores

    def _score_shards(self, skipped: set[int], progress: Progress | None) -> Iterator[tuple[int, Scores]]:
        """Yield the number and the scores of each shard that is not skipped, as it finishes."""
        submitted: list[tuple[int, float]] = []  # for each task, its shard's number and share of the work
        done = 0.0

        def report(share: float, fraction_of_shard: float) -> None:
            if progress is not None:
                progress(done + share * fraction_of_shard)

        def tasks() -> Iterator[Task[Scores]]:
            nonlocal done
            for index, (shard, share) in enumerate(self.shards()):
                if index in skipped:
                    done += share
                else:
                    submitted.append((index, share))
                    yield self.task(shard, partial(report, share) if self.runner.local else None)

        for number, scores in self.runner.run(tasks()):
            index, share = submitted[number]
            report(share, 1.0)
            done += share
            yield index, self.record_origin(scores)


@dataclass(eq=False, kw_only=True)
class OutcomeJob(ScoringJob):
    """Scoring a model of whole outcomes, with one row for each row of the data."""

    reference: tuple[Table, str] | None = None  # a table, and its name

    @cached_property
    def origin(self) -> Origin:
        return self.call(worker.describe_outcome_model, self.lease.model)

    @property
    def shard_characters(self) -> int:
        return OUTCOME_SHARD_CHARACTERS

    @cached_property
    def _divergence(self) -> ReferenceStats | None:
        """The model's exact divergence from the reference table, or None without one."""
        return None if self.reference is None else self.call(measure_against_table, *self.reference)

    def task(self, shard: Shard, progress: Progress | None = None) -> Task[Scores]:
        return partial(self.lease.apply, worker.score_outcomes, shard, self.needs)

    def record_origin(self, scores: Scores) -> Scores:
        return super().record_origin(scores).with_totals(reference=self._divergence)


@dataclass(eq=False, kw_only=True)
class TokenJob(ScoringJob):
    """Scoring a language model, with one row for each token. The data is tokenised at most once."""

    spectrum: bool = True
    keep: SketchSpec | None = None  # how much of each distribution to keep, if the scores are to be a reference
    reference: Reference | None = None
    recalibration_seed: int | None = None  # if it is to be scored after cross-fitted maps

    @cached_property
    def recalibration(self) -> CrossFittedMap | None:
        """Those maps, which take a run over all the data."""
        if self.recalibration_seed is None:
            return None
        shards = (shard for shard, _ in self.tokenized())
        return self.call(
            TokenModel.cross_fit_map, shards if self.runner.local else list(shards), self.recalibration_seed
        )

    @cached_property
    def origin(self) -> Origin:
        origin = self.call(TokenModel.origin, self.data.kinds)
        if self.keep is None:
            return origin
        kept = self.keep.settings() | self.call(TokenModel.vocabulary_settings)
        return replace(origin, settings=origin.settings | kept)

    @cached_property
    def shard_characters(self) -> int:
        return self.call(TokenModel.shard_characters)

    @cached_property
    def input_settings(self) -> dict[str, Any]:
        """The settings that decide which tokens the network sees."""
        return self.call(TokenModel.input_settings, self.data.kinds)

    @cached_property
    def joined(self) -> JoinedText | None:
        """All the texts as one sequence of tokens, or None under the protocol that scores documents apart."""
        if self.input_settings["protocol"] == DOCUMENTS:
            return None
        whole = _require_unweighted(Data.concat(self.data))
        if whole.sample_weights is not None:
            raise CalibrantError(NO_WEIGHTS_FOR_JOINED)
        documents = np.zeros(len(whole), np.int64) if self.data.cut_into_lines else whole.labels
        joined = self.call(TokenModel.join_texts, list(whole.outcomes), documents, whole.slice_fields)
        joined = joined.first(self.reference.windows if self.reference else None)
        return replace(joined, origin=joined.origin.merge(Origin(whole.notes)))

    @cached_property
    def _tokenized_documents(self) -> Spool[tuple[TokenizedShard, float]]:
        """Every shard, tokenised now and kept on the disk, with its rows numbered through all the data."""
        shares: list[float] = []

        def tasks() -> Iterator[Task[TokenizedShard]]:
            for shard, share in self.data.shards(self.shard_characters):
                shares.append(share)
                yield partial(self.lease.apply, worker.tokenize, _require_unweighted(shard))

        def numbered() -> Iterator[tuple[TokenizedShard, float]]:
            rows = 0
            for index, shard in enumerate(in_order(self.runner.run(tasks()))):
                yield replace(shard, numbers=shard.numbers + rows), shares[index]
                rows += len(shard.numbers)

        return Spool(numbered())

    def tokenized(self) -> Iterable[tuple[TokenizedShard, float]]:
        """Return the tokenised shards, each with its share of the work."""
        joined = self.joined
        if joined is None:
            return self._tokenized_documents
        numbers = np.arange(len(joined))
        per_shard = max(self.shard_characters // (_CHARACTERS_PER_TOKEN * joined.window), 1)
        groups = [numbers] if self.data.is_one_shard else np.split(numbers, numbers[per_shard::per_shard])
        # Only the first shard carries the origin, so that its counts are added once.
        return (
            (joined.take(chosen, Origin() if chosen[0] else joined.origin), len(chosen) / len(numbers))
            for chosen in groups
        )

    @property
    def tokenizes_ahead(self) -> bool:
        """Whether all the data is tokenised before any is scored. Otherwise each shard is, when its turn comes.

        A reference's rows are matched by their numbers, and a prompt that cannot be scored should show at once.
        """
        has_prompts = not all(isinstance(row, str) for row in self.data.kinds)
        others = self.keep, self.reference, self.joined, self.recalibration_seed
        return has_prompts or any(other is not None for other in others)

    def fingerprint(self) -> InputFingerprint:
        """Return a checksum of all the tokens that the network will see, with the settings that decide them."""
        settings = {**self.input_settings, **self.call(TokenModel.vocabulary_settings), **self.data.settings}
        return InputFingerprint.of(self.name, settings, (shard.contexts() for shard, _ in self.tokenized()))

    def validate(self) -> None:
        """Refuse a model that cannot be opened, cannot read the data or does not fit its reference. No weights load."""
        if (self.reference or self.keep) and next(iter(self.data)).sample_weights is not None:
            raise CalibrantError(NO_WEIGHTS_FOR_KL)
        if self.reference is not None:
            fingerprint = self.fingerprint()
            require_same_input(self.reference.fingerprint(self.input_settings["start_token"]), fingerprint)
        elif self.tokenizes_ahead:
            self.tokenized()
        elif not self.data.is_one_shard:  # Try the first record, as the others are tokenised only in their turn.
            self.call(worker.tokenize, _require_unweighted(next(iter(self.data))[:1]))

    @cached_property
    def rows_per_task(self) -> int | None:
        """The most rows whose reference distributions fit in memory, or None where there are no such distributions."""
        if self.keep is not None:
            sketch = self.keep.sketch
        elif self.reference is not None:
            sketch = self.reference.id.sketch
        else:
            return None
        _ = self.origin  # The size of the vocabulary is exact only once the weights are loaded.
        vocabulary = self.call(TokenModel.vocabulary_size)
        numbers_per_row = vocabulary if sketch is None else min(2 * sketch, vocabulary)  # an id and a value an entry
        return max(REFERENCE_ENTRIES // numbers_per_row, 1)

    def shards(self) -> Iterator[tuple[Shard, float]]:
        if not self.tokenizes_ahead:
            yield from ((_require_unweighted(shard), share) for shard, share in self.data.shards(self.shard_characters))
            return
        for shard, share in self.tokenized():
            for part in shard.split(self.rows_per_task):
                yield part, share * len(part.numbers) / max(len(shard.numbers), 1)

    def task(self, shard: Shard, progress: Progress | None = None) -> Task[Scores]:
        reference = None
        if self.reference is not None:
            assert isinstance(shard, TokenizedShard)
            reference = self.reference.id, self.reference.take(shard)
        return partial(
            self.lease.apply,
            worker.score_tokens,
            shard,
            spectrum=self.spectrum,
            needs=self.needs,
            recalibration=self.recalibration,
            keep=self.keep,
            reference=reference,
            progress=progress,
        )

    def fields_of(self, shard: Shard) -> Mapping[str, Array]:
        return (self.call(worker.tokenize, shard) if isinstance(shard, Data) else shard).all_fields()

    def checkpoint_identity(self) -> dict[str, object]:
        identity = super().checkpoint_identity()
        if self.reference is not None:
            reference = self.reference.id
            identity |= {"reference": reference.identity, "sketch": reference.sketch, "seed": reference.seed}
        return identity

    def record_origin(self, scores: Scores) -> Scores:
        scores = super().record_origin(scores)
        if self.joined is not None:
            return scores.with_origin(settings=scores.origin.settings | self.joined.origin.settings)
        return scores.merge_origin(Origin((_CUT_INTO_LINES,))) if self.data.cut_into_lines else scores


def _require_unweighted(data: Data) -> Data:
    """Return the data, and refuse it if it has counts or probabilities."""
    if data.weights is not None:
        raise CalibrantError(
            "a language model scores documents token by token, without counts or probs; pass --weight-column none, or "
            "give the column as --sample-weight"
        )
    return data
