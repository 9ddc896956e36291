"""A language model over any back end, which is scored token by token."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import (
    Array,
    Logits,
    encode_utf8,
    hash_labels,
    short_checksum,
    splitmix64,
)
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import DOCUMENTS, ModelOptions, PathLike
from calibrant._calibration.cross_fitting import CrossFittedMap
from calibrant._calibration.logit_map import (
    LabelledLogits,
    LogitMap,
    find_map_kind,
    floor_notes,
    map_fingerprint,
    map_header,
)
from calibrant._core.columns import RowNeeds
from calibrant._core.fields import NO_SLICE_FIELDS, POSITION, SliceFields
from calibrant._core.provenance import Provenance
from calibrant._core.reference import ReferenceDistribution, ReferenceId, SketchSpec
from calibrant._core.scores import Scores
from calibrant._core.totals import Origin
from calibrant._logits.divergence import add_divergences
from calibrant._logits.sampling import apply_temperature
from calibrant._logits.scoring import score_logits
from calibrant._logits.sketches import build_reference_distribution
from calibrant._models.protocols import Progress
from calibrant._text.backend import Backend, ComputeLogits, EncoderDecoder
from calibrant._text.defaults import (
    check_protocol,
    missing_start_token_error,
    read_chat_template,
    resolve_prompt_window,
    resolve_start_token,
    resolve_window_and_stride,
)
from calibrant._text.fingerprints import json_checksum, vocabulary_checksum
from calibrant._text.first_tokens import FirstTokens
from calibrant._text.joined_text import JoinedText
from calibrant._text.layouts import parse_rows
from calibrant._text.prefixes import MIN_PREFIX, PrefixGroup, group_by_prefix
from calibrant._text.reference import adjust_to_distribution, decode_divergences
from calibrant._text.row_tokenizer import MaskedSequence, RowTokenizer
from calibrant._text.rows import Completion, Conversation, Row
from calibrant._text.windows import TokenizedShard, Window, batch_windows, cut_into_windows

SHARD_CHARACTERS = 1 << 14  # on a CPU
# The kinds of saved file, one for each of `MAP_KINDS`.
MODEL_KINDS = ("language-model", "language-model-with-class-map", "language-model-with-scaled-map")
NO_WEIGHTS_FOR_JOINED = "texts that are joined into one cannot be weighted; leave out --protocol or --sample-weight"
_RUN_ALONE = (
    "The network's scores depend on what else is in a batch, as under dynamic quantisation or LongRoPE, so each "
    "window was run alone. They may still depend on the later tokens of a window, or on its length."
)
_TOKEN_NAMES = WeakKeyDictionary[Backend, Array]()


def _token_names(backend: Backend, count: int) -> Array:
    """Return a distinct name for each of the first `count` tokens, for the audit by class.

    It is the token's text or, if that is not whole characters or is taken, how the tokenizer writes the token. Failing
    both, it is "(token N)".
    """
    if len(_TOKEN_NAMES.get(backend, ())) < count:
        spellings = backend.spellings() or []
        decodable = min(count, len(spellings) or backend.vocabulary().size)
        texts = backend.decode([[token] for token in range(decodable)]) or []
        names: dict[str, None] = {}
        for token in range(count):
            candidates = (*texts[token : token + 1], *spellings[token : token + 1])
            usable = (name for name in candidates if name and "\ufffd" not in name and name not in names)
            names[next(usable, f"(token {token})")] = None
        _TOKEN_NAMES[backend] = np.array(list(names), object)
    cached = _TOKEN_NAMES[backend]
    return cached if len(cached) == count else cached[:count]


class TokenModel:
    """A causal language model. Rows are cut into windows without the network, and then the windows are scored."""

    def __init__(self, backend: Backend, options: ModelOptions) -> None:
        check_protocol(options)
        self.backend = backend
        self.protocol = options.protocol or DOCUMENTS
        self.scores_prompts = options.score == "all"
        if isinstance(backend, EncoderDecoder) and (self.scores_prompts or self.protocol != DOCUMENTS):
            raise CalibrantError(
                f"{backend.name} is an encoder-decoder, which scores only completions; leave out --score and --protocol"
            )
        self.window, self.stride = resolve_window_and_stride(backend, options)
        self._prompt_window, self._prompt_stride = resolve_prompt_window(backend, options)
        self._has_default_window = options.window is None and options.stride is None
        self.start = resolve_start_token(backend, options.start_token, self.protocol)
        self.temperature = options.temperature or 1.0
        self.template = None if options.chat_template is None else read_chat_template(options.chat_template)
        self.options = replace(
            options,
            protocol=self.protocol,
            score=None,
            window=self.window,
            stride=self.stride,
            start_token=self.start,
            chat_template=None,
            temperature=self.temperature,
        )
        self.maps: tuple[LogitMap, ...] = ()
        self.provenance = Provenance("language model")

    @classmethod
    def from_backend(cls, backend: Backend, options: ModelOptions) -> Self:
        """Return a model over a back end that is already open, whatever a subclass's own constructor takes."""
        model = cls.__new__(cls)
        TokenModel.__init__(model, backend, options)
        return model

    def __repr__(self) -> str:
        return f"LanguageModel({self.backend.name!r})"

    def first_tokens(self, k: int) -> FirstTokens:
        """Return the model of a text's first `k` tokens as one outcome, which is audited against its own samples."""
        return FirstTokens(self, k)

    @property
    def logit_map(self) -> LogitMap | None:
        """The map that `calibrate` fitted, if it made this model."""
        return self.maps[-1] if self.maps else None

    def with_map(self, mapping: LogitMap) -> Self:
        """Return a copy that applies one more map to its logits."""
        model = copy.copy(self)
        model.maps = (*self.maps, mapping)
        return model

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the model to a file that `load` and the command line read. It names the weights, and holds none.

        Args:
            path: The file.
            force: Whether to replace a file that Calibrant did not write.
        """
        header = {
            "kind": MODEL_KINDS[max(map(find_map_kind, self.maps), default=0)],
            "source": self.backend.source,
            "settings": self.settings(),
            "score": "all" if self.scores_prompts else None,
            "chat_template": self.template,
            "default_window": self._has_default_window,
            "maps": [map_header(mapping) for mapping in self.maps],
        }
        storage.save(path, storage.State(header, {}), force=force)

    def input_settings(self, rows: Sequence[Row]) -> dict[str, object]:
        """Return the settings that decide which tokens the network sees. `rows` needs one row of each kind."""
        rows = self.row_tokenizer().adapt(rows)
        settings = self.options.settings("input")
        if not all(isinstance(row, str) for row in rows):
            settings["score"] = "all" if self.scores_prompts else "replies"
            settings |= {"window": self._prompt_window, "stride": self._prompt_stride}
        if any(isinstance(row, Conversation) for row in rows):
            template = self.template or self.backend.chat_template() or ""
            settings["chat_template"] = hashlib.sha256(encode_utf8(template)).hexdigest()[:16]
        return settings

    def vocabulary_settings(self) -> dict[str, object]:
        """Return the checksum by which a reference and a model are known to have one vocabulary."""
        return {"tokens": vocabulary_checksum(self.backend.spellings())}

    def settings(self, rows: Sequence[Row] = ()) -> dict[str, object]:
        """Return all that decides the scores of rows of these kinds. This loads the weights."""
        weights = self.backend.weights()
        settings: dict[str, object] = {"model": self.backend.name, "weights": weights.checksum}
        settings |= self.input_settings(rows) | self.options.settings("scores")
        settings |= {"dtype": weights.dtype, "configuration": json_checksum(self.backend.configuration())}
        settings |= self.backend.settings()
        if self.maps:
            settings["maps"] = [map_fingerprint(mapping) for mapping in self.maps]
        return settings

    def origin(self, rows: Sequence[Row] = ()) -> Origin:
        """Return the notes, settings and provenance that go with the scores of rows of these kinds."""
        notes = [*self.backend.list_warnings(), *(note for mapping in self.maps for note in floor_notes(mapping))]
        if self.runs_windows_alone():
            notes.append(_RUN_ALONE)
        source = replace(self.provenance, unit=self._describe_scoring(rows))
        return Origin(tuple(notes), settings=self.settings(rows), source=source, size=self.backend.weights().size)

    def _describe_scoring(self, rows: Sequence[Row]) -> str:
        """Return how such rows are scored, in words: the protocol, the scored part, the windows and the start token."""
        rows = self.row_tokenizer().adapt(rows)
        parts = ["scored token by token", f"{self.protocol} protocol"]
        if not all(isinstance(row, str) for row in rows):
            kind = "completions" if all(isinstance(row, Completion) for row in rows) else "replies"
            parts.append(f"prompts and {kind}" if self.scores_prompts else f"{kind} only")
        if self.protocol != DOCUMENTS:
            parts.append(f"windows of {self.window:,} moved by {self.stride:,}")
        if isinstance(self.backend, EncoderDecoder) or all(isinstance(row, Conversation) for row in rows):
            return ", ".join(parts)
        if self.start is None:
            parts.append("no start token")
        else:
            (text,) = self.backend.decode([[self.start]]) or [""]
            parts.append(f"start token {quote(text or self.start)}")
        return ", ".join(parts)

    def runs_windows_alone(self) -> bool:
        """Return whether each window needs a batch of its own, because its logits would depend on the others."""
        with self.backend.running(self.window):
            return self.backend.batch_matters(self.window)

    def shard_characters(self) -> int:
        """Return the number of characters in a shard, which is some seconds of work, and so larger on a GPU."""
        return 16 * SHARD_CHARACTERS if self.backend.accelerated() else SHARD_CHARACTERS

    def vocabulary_size(self) -> int:
        """Return the number of token ids that the network takes."""
        return self.backend.vocabulary().size

    def class_names(self) -> Array:
        """Return a distinct name for each token, for the audit by class."""
        return _token_names(self.backend, self.vocabulary_size())

    def row_tokenizer(self) -> RowTokenizer:
        """Return a new tokenizer of rows, which collects the notes on the rows that it is given."""
        return RowTokenizer(self.backend, self.start, scores_prompts=self.scores_prompts, template=self.template)

    def join_texts(self, rows: Sequence[Row], documents: Array, slices: SliceFields) -> JoinedText:
        """Tokenise all the texts as one, for a protocol that joins them."""
        texts = [row for row in rows if isinstance(row, str)]
        if len(texts) < len(rows):
            raise CalibrantError(
                f"the {self.protocol} protocol joins plain texts, and the data has prompts or conversations; "
                "leave out --protocol"
            )
        return JoinedText.of(
            self.row_tokenizer(),
            texts,
            documents,
            protocol=self.protocol,
            window=self.window,
            stride=self.stride,
            slices=slices,
        )

    def tokenize(
        self, rows: Sequence[Row], documents: Array, slices: SliceFields = NO_SLICE_FIELDS, weights: Array | None = None
    ) -> TokenizedShard:
        """Cut rows into windows of tokens. This needs no weights, and refuses any row that cannot be scored."""
        if self.protocol != DOCUMENTS:
            if weights is not None:
                raise CalibrantError(NO_WEIGHTS_FOR_JOINED)
            joined = self.join_texts(rows, documents, slices)
            return joined.take(np.arange(len(joined)), joined.origin)
        tokenizer = self.row_tokenizer()
        all_windows: list[Window] = []
        pieces: list[str] = []
        nbytes: list[float] = []
        lengths = np.zeros(len(rows), np.int64)
        truncated_prompts = 0
        for index, sequences in enumerate(tokenizer.tokenize(rows, documents)):
            for sequence in sequences:
                all_windows += self._cut_sequence(sequence, len(pieces), has_prompt=not isinstance(rows[index], str))
                pieces += sequence.pieces
                nbytes += sequence.nbytes
                lengths[index] += len(sequence.scored)
            if not isinstance(rows[index], str) and any(map(self._exceeds_window, sequences)):
                truncated_prompts += 1

        # Each text's checksum stands at its first token, so that a document's sum is the same under any tokenizer.
        checksums = np.zeros(len(pieces))
        scored_rows = np.flatnonzero(lengths)
        checksums[(np.cumsum(lengths) - lengths)[scored_rows]] = [
            short_checksum(str(rows[row])) for row in scored_rows.tolist()
        ]
        origin = tokenizer.origin()
        if truncated_prompts:
            note = (
                f"Some prompts, with their replies, are longer than the window of {self._prompt_window:,} tokens, so "
                "the figures are those of a model that does not see their beginning."
            )
            source = Provenance("language model", left_out={"beginnings of long prompts": truncated_prompts})
            origin = origin.merge(Origin((note,), source=source))
        return TokenizedShard(
            windows=all_windows,
            text=np.array(pieces, object),
            nbytes=np.array(nbytes, np.float64),
            documents=np.repeat(documents, lengths),
            digests={"text": checksums},
            origin=origin,
            numbers=np.arange(len(pieces)),
            fields={name: np.repeat(column, lengths) for name, column in slices.fields.items()},
            slice_request=slices.slice_request,
            weights=None if weights is None else np.repeat(weights, lengths),
        )

    def _exceeds_window(self, sequence: MaskedSequence) -> bool:
        """Return whether the last scored token's context, or an encoder's prompt, is longer than the window."""
        prompt_length = 0 if sequence.prompt is None else len(sequence.prompt)
        return bool(max(sequence.scored[-1], prompt_length) > self._prompt_window)

    def _cut_sequence(self, sequence: MaskedSequence, first: int, *, has_prompt: bool) -> Iterator[Window]:
        """Yield a sequence's windows, with rows from `first` on. An encoder keeps the end of a long prompt."""
        size, stride = (self._prompt_window, self._prompt_stride) if has_prompt else (self.window, self.stride)
        prompt = None if sequence.prompt is None else sequence.prompt[-size:]
        return cut_into_windows(
            sequence.ids,
            sequence.scored,
            first=first,
            size=size,
            stride=stride,
            restart=sequence.restart,
            prompt=prompt,
        )

    def adjust_logits(self, logits: Logits) -> Logits:
        """Apply the temperature and then each map."""
        logits = apply_temperature(logits, self.temperature)
        for mapping in self.maps:
            logits = mapping.apply(logits)
        return logits

    def run_windows(self, windows: list[Window]) -> closing[Generator[tuple[Logits, Array, Array]]]:
        """Return a context that gives chunks of logits with their targets and row numbers, and holds the network."""
        return closing(self._iterate_logits(windows))

    def _iterate_logits(self, windows: list[Window]) -> Generator[tuple[Logits, Array, Array]]:
        if not windows:
            raise CalibrantError("the texts have no token to score; give texts that are not empty")
        backend = self.backend
        longest = max(self.window, *(len(window.tokens) for window in windows))
        with backend.running(longest):
            if self.start is not None and self.start >= backend.vocabulary().size:  # known only once it is loaded
                raise missing_start_token_error(backend, self.start)
            runs_alone = backend.batch_matters(longest)
            batch_size = 1 if runs_alone else self.options.batch_size
            if not runs_alone and backend.shares_prefixes():
                groups, windows = group_by_prefix(windows, overhead=max(backend.batch_tokens() // 16, MIN_PREFIX))
                runs = backend.run_prefixes([group.prefix for group in groups])
                for group, run in zip(groups, runs, strict=True):
                    yield from self._run_group(group, run, batch_size)
            yield from self._run_group(PrefixGroup(0, windows), backend.logits, batch_size)

    def _run_group(
        self, group: PrefixGroup, run: ComputeLogits, batch_size: int | None
    ) -> Iterator[tuple[Logits, Array, Array]]:
        backend = self.backend
        for batch in batch_windows(group.windows, batch_size, backend.batch_tokens(), group.shared):
            if isinstance(backend, EncoderDecoder):
                chunks = backend.logits_given(batch.prompts, batch.tokens, batch.mask)
            else:
                chunks = run(batch.tokens, batch.mask)
            done = 0
            for logits in chunks:
                part = slice(done, done + len(logits))
                done += len(logits)
                yield self.adjust_logits(logits), batch.targets[part], batch.rows[part]

    def labelled_logits(
        self, texts: Array, documents: Array | None, weights: Array | None = None
    ) -> Generator[LabelledLogits]:
        """Yield the batches that a map is fitted to. By default a text is its own document's label."""
        rows = parse_rows(texts)
        contents = hash_labels(np.array([str(row) for row in rows], object)).view(np.int64)
        # Texts that are scored apart go in one order, so that their batches, and so their rounding, are always alike.
        order = np.argsort(contents, kind="stable") if self.protocol == DOCUMENTS else np.arange(len(rows))
        shard = self.tokenize(
            [rows[index] for index in order], order, weights=None if weights is None else weights[order]
        )
        labels = contents if documents is None else documents
        yield from self._label_logits(
            replace(shard, documents=labels[shard.documents]) if self.protocol == DOCUMENTS else shard
        )

    def _label_logits(self, shard: TokenizedShard) -> Generator[LabelledLogits]:
        with self.run_windows(shard.windows) as chunks:
            for logits, targets, rows in chunks:
                yield logits, targets, shard.documents[rows], None if shard.weights is None else shard.weights[rows]

    def cross_fit_map(self, shards: Iterable[TokenizedShard], seed: int) -> CrossFittedMap:
        """Return maps that are cross-fitted to the shards, which are run once."""
        batches = (batch for shard in shards for batch in self._label_logits(shard))
        with closing(batches):
            return CrossFittedMap.fit(lambda: batches, seed, fit_scale=False)

    def score_shard(
        self,
        shard: TokenizedShard,
        *,
        spectrum: bool,
        needs: RowNeeds,
        recalibration: CrossFittedMap | None = None,
        keep: SketchSpec | None = None,
        reference: tuple[ReferenceId, ReferenceDistribution] | None = None,
        progress: Progress | None = None,
    ) -> Scores:
        """Return the scores of a shard's tokens.

        Args:
            shard: The windows to run.
            spectrum: Whether to count the whole vocabulary at each position.
            needs: What the losses and the metrics need of each position.
            recalibration: Maps to apply first.
            keep: How much of each position's distribution to keep, so that the scores can be a reference.
            reference: A reference, with its distributions at the shard's rows.
            progress: Called with the share of the shard that is done.
        """
        contexts = shard.contexts() if keep or reference else np.empty(0, np.uint64)
        if reference and not np.array_equal(reference[1].context, contexts):
            raise CalibrantError("the reference does not fit the data; keep both unchanged during a run")
        sliced_by = [name for name in shard.slice_request.fields if name in shard.fields and name != POSITION]
        order: list[Array] = []

        def score_chunks(chunks: Iterator[tuple[Logits, Array, Array]]) -> Iterator[Scores]:
            """Yield the scores of each chunk of logits, and record in `order` which rows they are."""
            done = 0
            for logits, targets, rows in chunks:
                order.append(rows)
                slices = SliceFields({name: shard.fields[name][rows] for name in sliced_by}, shard.slice_request)
                documents = shard.documents[rows]
                logits = logits if recalibration is None else recalibration.apply(logits, documents)
                weights = None if shard.weights is None else shard.weights[rows]
                scores = score_logits(
                    logits, targets, documents, weights=weights, needs=needs, spectrum=spectrum, slice_fields=slices
                )
                if reference:
                    reference_id = adjust_to_distribution(*reference)
                    scores = add_divergences(
                        scores, logits, np.arange(len(rows)), reference[1].rows(rows), reference_id
                    )
                if keep:
                    # A position's sketch is seeded by its context and its document, and so not by how rows are batched.
                    seeds = splitmix64(
                        contexts[rows] ^ splitmix64(hash_labels(shard.documents[rows]) + np.uint64(keep.seed % 2**64))
                    )
                    kept = build_reference_distribution(logits, scores.columns, contexts[rows], keep.sketch, seeds)
                    scores = scores.with_columns(distribution=kept)
                yield scores
                done += len(rows)
                if progress is not None:
                    progress(done / len(shard.numbers))

        with self.run_windows(shard.windows) as chunks:
            scores = Scores.concat(score_chunks(chunks))
        return self._label_scores(scores, shard, np.concatenate(order))

    def _label_scores(self, scores: Scores, shard: TokenizedShard, rows: Array) -> Scores:
        """Return scores in the shard's order, with text in place of token ids. `rows[i]` is the row scored i-th."""
        scores = scores.take(np.argsort(rows))
        scores = scores.with_columns(
            text=shard.text, nbytes=shard.nbytes, digests=shard.digests, fields=shard.all_fields()
        )
        reference, breakdown = scores.totals.reference, scores.totals.breakdown
        if reference is not None:
            reference = replace(reference, worst=tuple(decode_divergences(reference.worst, rows, shard, self.backend)))
        if breakdown.classes is not None:
            breakdown = breakdown.named(_token_names(self.backend, len(breakdown.classes)))
        return scores.with_totals(origin=shard.origin.merge(scores.origin), reference=reference, breakdown=breakdown)
