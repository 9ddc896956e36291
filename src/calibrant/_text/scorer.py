"""The one token scorer: protocols, the start token, temperature and maps, over any back end."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from calibrant._base.arrays import Array, Column, Logits, as_labels, check_length, digest, encode
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import DOCUMENTS, ModelOptions
from calibrant._base.storage import Header, State
from calibrant._calibration.logit_map import LogitMap, floor_notes, identity_of_map, is_plain, map_header
from calibrant._core.batch import Batch, Origin
from calibrant._core.fields import NO_SLICE_FIELDS, POSITION, SliceFields
from calibrant._core.provenance import Provenance
from calibrant._logits.sampling import tempered
from calibrant._logits.scoring import score_logits
from calibrant._models.protocols import Progress, Referring
from calibrant._text import in_memory
from calibrant._text.backend import Backend, EncoderDecoder
from calibrant._text.choices import check_running, start_id, template_in, window_and_stride
from calibrant._text.outlines import tokens_checksum
from calibrant._text.passages import MaskedSequence, RowTokenizer, cuts_of
from calibrant._text.referring import Role, in_role, spelled
from calibrant._text.rows import Completion, Conversation, Row, rows_of, short_fields
from calibrant._text.streams import JoinedText
from calibrant._text.token_names import token_names
from calibrant._text.windows import TokenizedShard, Window, batches, windows

SHARD_CHARACTERS = 1 << 14  # on a CPU
MODEL_KINDS = ("language-model", "language-model-with-class-map")  # the first release refuses the second


@dataclass(frozen=True, eq=False)
class TokenScorer:
    """The record behind a language model."""

    backend: Backend
    window: int
    stride: int
    start: int | None
    temperature: float
    batch_size: int | None
    protocol: str = DOCUMENTS
    everything: bool = False  # whether prompts are scored too
    template: str | None = None  # in place of the model's own
    maps: tuple[LogitMap, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, backend: Backend, running: ModelOptions) -> Self:
        """With the usual settings where none are given."""
        check_running(running)
        protocol, everything = running.protocol or DOCUMENTS, running.score == "all"
        if isinstance(backend, EncoderDecoder) and (everything or protocol != DOCUMENTS):
            raise CalibrantError(
                f"{backend.name} is an encoder-decoder, which scores only completions; leave out --score and --protocol"
            )
        window, stride = window_and_stride(backend, running)
        start, temperature = start_id(backend, running.start_token, protocol), running.temperature or 1.0
        template = None if running.chat_template is None else template_in(running.chat_template)
        return cls(backend, window, stride, start, temperature, running.batch_size, protocol, everything, template)

    def method(self, rows: Sequence[Row]) -> dict[str, object]:
        """What decides the tokens that the network is given, for rows like these."""
        found: dict[str, object] = {"window": self.window, "stride": self.stride, "start_token": self.start}
        found["protocol"] = self.protocol
        if not all(isinstance(row, str) for row in rows):
            found["score"] = "all" if self.everything else "replies"
        if any(isinstance(row, Conversation) for row in rows):
            template = self.template or self.backend.chat_template() or ""
            found["chat_template"] = hashlib.sha256(encode(template)).hexdigest()[:16]
        return found

    def tokens(self) -> dict[str, object]:
        """The setting by which a reference and a model are known to have one vocabulary."""
        return {"tokens": tokens_checksum(self.backend.spellings())}

    def settings(self, rows: Sequence[Row] = ()) -> dict[str, object]:
        """All that decides the scores of rows like these."""
        weights = self.backend.weights()
        found: dict[str, object] = {"model": self.backend.name, "weights": weights.checksum, "dtype": weights.dtype}
        found |= {**self.method(rows), "temperature": self.temperature, **self.backend.settings()}
        if self.maps:
            found["maps"] = list(map(identity_of_map, self.maps))
        return found

    def runs_alone(self) -> bool:
        with self.backend.running(self.window):
            return self.backend.batch_matters(self.window)

    def origin(self, rows: Sequence[Row] = ()) -> Origin:
        note = (
            "The network's scores depend on what else is in a batch, as under dynamic quantisation or LongRoPE, so "
            "each window was run alone. They may still depend on the later tokens of a window, or on its length."
        )
        notes = (*self.notes, *(note for mapping in self.maps for note in floor_notes(mapping)))
        return Origin((*notes, note) if self.runs_alone() else notes, settings=self.settings(rows))

    def unit(self, rows: Sequence[Row]) -> str:
        """In words, how rows like these are scored."""
        parts = ["scored token by token", f"{self.protocol} protocol"]
        if not all(isinstance(row, str) for row in rows):
            kind = "completions" if all(isinstance(row, Completion) for row in rows) else "replies"
            parts.append(f"prompts and {kind}" if self.everything else f"{kind} only")
        if self.protocol != DOCUMENTS:
            parts.append(f"windows of {self.window:,} moved by {self.stride:,}")
        if not isinstance(self.backend, EncoderDecoder) and not all(isinstance(row, Conversation) for row in rows):
            spelled = self.start is not None and self.backend.decode([[self.start]])
            start = quote(spelled[0] or self.start if spelled else self.start)
            parts.append("no start token" if self.start is None else f"start token {start}")
        return ", ".join(parts)

    def state(self) -> State:
        """A saved file holds where the network is, not its weights."""
        header: Header = {
            "kind": MODEL_KINDS[not all(map(is_plain, self.maps))],
            "source": self.backend.source,
            "settings": self.settings(),
        }
        header |= {"score": "all" if self.everything else None, "chat_template": self.template}
        return State(header | {"maps": list(map(map_header, self.maps))}, {})

    def shard_characters(self) -> int:
        return 16 * SHARD_CHARACTERS if self.backend.accelerated() else SHARD_CHARACTERS

    def class_names(self) -> Array:
        return token_names(self.backend, self.backend.vocabulary().size)

    def with_map(self, mapping: LogitMap) -> Self:
        return replace(self, maps=(*self.maps, mapping))

    def adjusted(self, logits: Logits) -> Logits:
        logits = tempered(logits, self.temperature)
        for mapping in self.maps:
            logits = mapping(logits)
        return logits

    def marker(self) -> RowTokenizer:
        return RowTokenizer(self.backend, self.start, self.everything, self.template)

    def encode(self, texts: Array) -> tuple[list[list[int]], list[list[str]]]:
        """Each text's token ids, and the pieces of the text that they cover."""
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise CalibrantError(f"outcomes[{index}] is {quote(text)}; first tokens are those of plain texts")
        coded = self.marker().encode(list(texts))
        cuts = (cuts_of(text, tokens).tolist() for text, tokens in zip(texts, coded, strict=True))
        pieces = [[text[a:b] for a, b in pairwise(edges)] for text, edges in zip(texts, cuts, strict=True)]
        return [tokens.ids for tokens in coded], pieces

    def tokenising(self, texts: Array) -> Origin:
        """What the tokenizer makes of plain texts that it should not."""
        marker = self.marker()
        list(marker.passages(list(texts), np.arange(len(texts))))
        return marker.origin()

    def check(self, rows: Sequence[Row], labels: Array) -> None:
        """Refuse rows that cannot be scored, without the network."""
        if self.protocol == DOCUMENTS:
            list(self.marker().passages(rows, labels))
        else:
            self._plain(rows)

    def _plain(self, rows: Sequence[Row]) -> list[str]:
        texts = [row for row in rows if isinstance(row, str)]
        if len(texts) < len(rows):
            raise CalibrantError(
                f"the {self.protocol} protocol joins plain texts, and the data has prompts or conversations; "
                "leave out --protocol"
            )
        return texts

    def stream(self, rows: Sequence[Row], labels: Array, splitting: SliceFields) -> JoinedText:
        """All the texts together, under a protocol that joins them."""
        return JoinedText.of(
            self.marker(), self._plain(rows), labels, self.protocol, self.window, self.stride, splitting
        )

    def script(self, rows: Sequence[Row], labels: Array, splitting: SliceFields = NO_SLICE_FIELDS) -> TokenizedShard:
        """The work of scoring these rows. It needs no network, and refuses all that is wrong with them."""
        if self.protocol != DOCUMENTS:
            stream = self.stream(rows, labels, splitting)
            return stream.script(np.arange(len(stream)), counted=True)
        marker, items = self.marker(), list[Window]()
        pieces, nbytes, lengths, cut = list[str](), list[int](), np.zeros(len(rows), np.int64), 0
        for index, passages in enumerate(marker.passages(rows, labels)):
            for passage in passages:
                items += self._windows(passage, len(pieces))
                pieces += passage.pieces
                nbytes += passage.nbytes
                lengths[index] += len(passage.scored)
            cut += not isinstance(rows[index], str) and any(map(self._overflows, passages))
        checks = np.zeros(len(pieces))
        kept = np.flatnonzero(lengths)
        checks[(np.cumsum(lengths) - lengths)[kept]] = [digest(str(rows[index])) for index in kept.tolist()]
        origin = marker.origin()
        if cut:
            note = (
                f"Some prompts, with their replies, are longer than the window of {self.window:,} tokens, so the model "
                "did not see their beginning. If its context allows, raise --window."
            )
            origin += Origin((note,), source=Provenance("language model", left_out={"beginnings of long prompts": cut}))
        text, documents = np.array(pieces, object), np.repeat(labels, lengths)
        fields = {name: np.repeat(column, lengths) for name, column in splitting.fields.items()}
        sizes, numbers = np.array(nbytes, np.float64), np.arange(len(text))
        return TokenizedShard(items, text, sizes, documents, {"text": checks}, origin, numbers, fields, splitting.asked)

    def _overflows(self, passage: MaskedSequence) -> bool:
        return bool(max(passage.scored[-1], 0 if passage.prompt is None else len(passage.prompt)) > self.window)

    def _windows(self, passage: MaskedSequence, first: int) -> Iterator[Window]:
        prompt = None if passage.prompt is None else passage.prompt[-self.window :]
        return windows(
            passage.ids, passage.scored, first, self.window, self.stride, restart=passage.restart, prompt=prompt
        )

    def chunks(self, items: list[Window]) -> Iterator[tuple[Logits, Array, Array]]:
        """Logits and targets for every scored token of the windows, with the rows where they belong."""
        if not items:
            raise CalibrantError("the texts have no token to score; give texts that are not empty")
        size, backend = 1 if self.runs_alone() else self.batch_size, self.backend
        with backend.running(self.window):
            for tokens, wanted, prompts, targets, rows in batches(items, size, backend.batch_tokens()):
                given = isinstance(backend, EncoderDecoder) and backend.logits_given(prompts, tokens, wanted)
                at = 0
                for logits in given or backend.logits(tokens, wanted):
                    own = slice(at, at := at + len(logits))
                    yield self.adjusted(logits), targets[own], rows[own]

    def logits_and_targets(self, texts: Array) -> Iterator[tuple[Logits, Array]]:
        """What a map is fitted to."""
        script = self.script(rows_of(texts)[0], np.arange(len(texts)))
        return ((logits, targets) for logits, targets, _ in self.chunks(script.windows))

    def score_tokens(
        self,
        texts: Array,
        documents: Column | None,
        spectrum: bool,
        powers: Sequence[float],
        progress: Progress | None,
        referring: Referring | None,
        splitting: SliceFields,
    ) -> Batch:
        rows, notes = rows_of(texts)
        labels = np.arange(len(rows)) if documents is None else as_labels(documents, "documents")
        splitting = splitting._replace(fields={**short_fields(texts), **splitting.fields})
        script = self.script(rows, check_length(labels, "documents", len(rows)), splitting)
        perform = partial(self.perform, spectrum=spectrum, powers=powers, progress=progress, rows=rows)
        if referring is None:
            batch = perform(script)
        elif referring.reference is None:
            batch = perform(script, role=referring.keeping)
            settings = batch.origin.settings | referring.keeping.settings() | self.tokens()
            batch = replace(batch, origin=replace(batch.origin, settings=settings))
        else:
            given = in_memory.parts(self, script, rows, labels, referring)
            batch = Batch.concat(perform(part, role=role) for part, role in given)
        return batch.noting(Origin(notes))

    def perform(
        self,
        script: TokenizedShard,
        spectrum: bool,
        powers: Sequence[float],
        progress: Progress | None,
        rows: Sequence[Row],
        role: Role | None = None,
    ) -> Batch:
        """The scores of a script that was made from rows like these."""
        order, completed = [], in_role(role, script)
        audited = [name for name in script.asked.fields if name in script.fields and name != POSITION]

        def parts() -> Iterator[Batch]:
            done = 0
            for logits, targets, places in self.chunks(script.windows):
                order.append(places)
                splitting = SliceFields({name: script.fields[name][places] for name in audited}, script.asked)
                batch = score_logits(logits, targets, script.documents[places], powers, spectrum, splitting=splitting)
                yield completed(batch, logits, places)
                done += len(places)
                if progress is not None:
                    progress(done / len(script.documents))

        batch, scored = Batch.concat(parts()), np.concatenate(order)
        columns = replace(
            batch.columns[np.argsort(scored)],
            text=script.text,
            nbytes=script.nbytes,
            digests=script.digests,
            fields=script.all_fields(),
        )
        own = replace(self.origin(rows), source=Provenance("language model", unit=self.unit(rows)))
        origin = replace(own + script.origin + batch.origin, settings=own.settings | script.origin.settings)
        against = batch.against and replace(
            batch.against, worst=tuple(spelled(batch.against.worst, scored, script, self.backend))
        )
        classes = batch.breakdown.classes
        breakdown = (
            batch.breakdown if classes is None else batch.breakdown.named(token_names(self.backend, len(classes)))
        )
        return Batch(columns, batch.census, origin, against, breakdown)
