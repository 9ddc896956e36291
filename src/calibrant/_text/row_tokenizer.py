"""Tokenising rows, and building the loss mask that says which of their tokens are scored."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from jinja2 import TemplateSyntaxError

from calibrant._base.arrays import Array, encode_utf8
from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._core.provenance import Provenance
from calibrant._core.totals import Origin
from calibrant._text.backend import Backend, EncoderDecoder, Tokens, Vocabulary
from calibrant._text.messages import Message
from calibrant._text.rows import Completion, Conversation, Instruction, Row, leading_text
from calibrant._text.templates import (
    RenderedReply,
    common_prefix_length,
    last_reply,
    omits_any_reply_part,
    render_with_calls,
)

_LOSSY_TOKENIZER_NOTE = (
    "The tokens do not decode to the whole text. To compare tokenizers, take out of the data what one tokenizer lacks: "
    "usually control characters, other scripts, capitals, runs of spaces, or accents that are not composed (NFC)."
)
_SHORTENED_REPLY_NOTE = (
    "The chat template leaves out part of some replies, such as reasoning or calls of tools. That part is not scored."
)
_NO_END_TOKEN_NOTE = "The chat template ends a reply with no token, so the model is not scored on knowing when to stop."
_PLAIN_END_TOKEN_NOTE = (
    "The chat template ends a reply with {}, which is no control token of this model. It was scored as text that has "
    "no bytes, so a model that has such a token gets no win over this one."
)
_FEW_REPLIES = 6  # With no more, writing the conversation again for each costs little.
_NO_TOOLS_NOTE = "The chat template does not write the rows' tools, so the model did not see them."


@dataclass(frozen=True, eq=False)
class MaskedSequence:
    """A sequence of tokens with its loss mask."""

    ids: Array
    scored: Array  # the indices in `ids` of the tokens that are scored
    pieces: list[str]  # the text of each scored token
    nbytes: list[float]  # the bytes that each scored token counts for
    restart: bool  # whether its first token is to begin every window
    prompt: Array | None = None  # for an encoder

    def extends(self, earlier: "MaskedSequence") -> bool:
        """Return whether an earlier sequence's scored tokens have the same context here, and come before these."""
        shared = earlier.scored[-1] + 1
        return bool(shared <= self.scored[0]) and np.array_equal(self.ids[:shared], earlier.ids[:shared])

    def merge(self, earlier: "MaskedSequence") -> "MaskedSequence":
        """Return this sequence with the scored tokens of `earlier` added. It must extend `earlier`."""
        scored = np.concatenate([earlier.scored, self.scored])
        return replace(self, scored=scored, pieces=earlier.pieces + self.pieces, nbytes=earlier.nbytes + self.nbytes)


def token_offsets(text: str, tokens: Tokens) -> Array:
    """Return the character at which each token starts, and then the text's end.

    The pieces between these offsets make up the text exactly. If the tokenizer gives no ends, the first token has it
    all.
    """
    ends = [len(text)] * len(tokens.ids) if tokens.ends is None else tokens.ends
    return np.maximum.accumulate([0, *ends[:-1], len(text)][: len(ends) + 1])


def _count_lost_bytes(text: str, decoded: str) -> int:
    """Return the bytes of the characters that decoding does not give back. A tokenizer may drop a first space."""
    if decoded in (text, text.removeprefix(" ")):
        return 0
    return sum(len(encode_utf8(character)) * count for character, count in (Counter(text) - Counter(decoded)).items())


@dataclass
class _Counts:
    """What a tokenizer has found in all the rows so far."""

    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    controls_in_text: set[int] = field(default_factory=set)
    left_out: Counter[str] = field(default_factory=Counter)
    lost_bytes: int = 0
    spells_end_token: bool = False


@dataclass(eq=False)
class RowTokenizer:
    """A tokenizer of rows, which collects warnings about all the rows that it has been given."""

    backend: Backend
    start: int | None  # the token that is put before each text
    scores_prompts: bool = False
    template: str | None = None  # in place of the model's own
    _counts: _Counts = field(default_factory=_Counts)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self.backend.vocabulary()

    def origin(self) -> Origin:
        """Return the warnings so far, and the counts of what was left out or lost."""
        controls = sorted(self._counts.controls_in_text)[:3]
        notes = [
            f"The tokenizer reads {quote(token)} in the text as a control token, and it was scored as one."
            for token in self.backend.decode([[token] for token in controls]) or controls
        ]
        if self._counts.lost_bytes:
            notes.append(_LOSSY_TOKENIZER_NOTE)
        source = Provenance("language model", left_out=dict(self._counts.left_out))
        return Origin(
            (*notes, *self._counts.notes),
            source=source,
            lost_bytes=self._counts.lost_bytes,
            spells_end_token=self._counts.spells_end_token,
        )

    def encode(self, texts: list[str]) -> list[Tokens]:
        """Return the tokens of plain texts, and record any lost bytes. Refuse a text that becomes a control token."""
        encoded = self.backend.encode(texts)
        self._validate_ids(encoded)
        for text, decoded in zip(texts, self.backend.decode([tokens.ids for tokens in encoded]) or texts, strict=True):
            self._counts.lost_bytes += _count_lost_bytes(text, decoded)
        for text, tokens in zip(texts, encoded, strict=True):
            for token in self._vocabulary.controls.intersection(tokens.ids):
                (spelling,) = self.backend.decode([[token]]) or [str(token)]
                raise CalibrantError(
                    f"the tokenizer of {self.backend.name or 'the model'} can read {quote(spelling)} only as a control "
                    f"token, and it is in the text that begins {quote(text, 30)}; take it out of the data"
                )
        return encoded

    def adapt(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Return the rows as this model takes them. Without a chat template, an instruction is a plain prompt."""
        if isinstance(self.backend, EncoderDecoder) or not (self.template or self.backend.chat_template()):
            return [row.as_completion() if isinstance(row, Instruction) else row for row in rows]
        return rows

    def tokenize(self, rows: Sequence[Row], documents: Array) -> Iterator[list[MaskedSequence]]:
        """Yield the sequences of each row: none if it has nothing to score. `documents` name the rows in errors."""
        name = self.backend.name or "the model"
        rows = self.adapt(rows)
        if isinstance(self.backend, EncoderDecoder) and not all(isinstance(row, Completion) for row in rows):
            raise CalibrantError(
                f"{name} is an encoder-decoder, which scores a completion given a prompt; "
                "give rows with `prompt` and `completion`, as text"
            )
        if any(isinstance(row, Conversation) for row in rows) and not (self.template or self.backend.chat_template()):
            raise CalibrantError(
                f"{name} has no chat template, so it cannot read conversations; give one with "
                "--chat-template FILE, such as a fine-tune's chat_template.jinja, or give `prompt` and `completion` "
                "as text"
            )
        encoded_texts = iter(self.encode([row for row in rows if isinstance(row, str)]))
        for row, document in zip(rows, documents, strict=True):
            try:
                if isinstance(row, str):
                    sequences = [self._build_fully_scored(row, next(encoded_texts), start=self.start)]
                elif isinstance(row, Completion):
                    sequences = [self._tokenize_completion(row)]
                else:
                    sequences = self._tokenize_conversation(row)
            except CalibrantError as error:
                where = f"document {quote(document)}, which begins {quote(leading_text(row), 30)}"
                raise CalibrantError(f"{name} cannot score {where}: {error}") from error
            sequences = [sequence for sequence in sequences if len(sequence.scored)]
            if not sequences:
                self._counts.notes["Some texts have no token to score, and are left out."] = None
                self._counts.left_out["texts with no token"] += 1
            yield sequences

    def _validate_ids(self, encoded: list[Tokens]) -> None:
        """Refuse a token id that is beyond the network's vocabulary."""
        largest = max((max(tokens.ids, default=0) for tokens in encoded), default=0)
        if largest >= self._vocabulary.size:
            raise CalibrantError(
                f"the tokenizer gave id {largest}, but the model's ids end at {self._vocabulary.size - 1}; "
                "use its own tokenizer"
            )

    def _record_controls(self, encoded: list[Tokens]) -> None:
        """Record the control tokens in what should be plain text."""
        for tokens in encoded:
            self._counts.controls_in_text |= self._vocabulary.controls.intersection(tokens.ids)

    def _record_lost_bytes(self, text: str, ids: list[int]) -> None:
        """Record what these tokens lose of a text, apart from the space around it."""
        text = text.strip()
        (decoded,) = self.backend.decode([ids]) or [text]
        self._counts.lost_bytes += _count_lost_bytes(text, decoded)

    def _encode_with_controls(self, text: str, boundaries: tuple[int, ...] = ()) -> Tokens:
        """Return the tokens of a text that may spell out control tokens, with the character at which each ends.

        If the tokenizer gives no ends, the text is encoded up to each of the character indices `boundaries`. A token's
        end is then the first boundary that it lies before, or else the text's end.
        """
        (tokens,) = self.backend.encode_with_controls([text])
        self._validate_ids([tokens])
        if tokens.ends is not None:
            return tokens
        ends = np.full(len(tokens.ids), len(text))
        for boundary in sorted(boundaries, reverse=True):
            (prefix,) = self.backend.encode_with_controls([text[:boundary]])
            ends[: common_prefix_length(prefix.ids, tokens.ids)] = boundary
        return Tokens(tokens.ids, ends.tolist())

    def _select_span(self, text: str, tokens: Tokens, span: tuple[int, int]) -> Array:
        """Return the indices of the tokens that hold any of a span of the text, and record what they lose of it."""
        begin, end = span
        offsets = token_offsets(text, tokens)
        # The last term keeps a token with no characters of its own at the span's end.
        indices = np.flatnonzero((offsets[1:] > begin) & ((offsets[:-1] < end) | (offsets[1:] <= end)))
        if len(indices):
            first = indices[0]
            holds_only_space = offsets[first] < begin and text[begin : offsets[first + 1]].isspace()
            if holds_only_space and tokens.ids[first] in self._vocabulary.controls:
                indices = indices[1:]  # it is the last token of a header, and has swallowed a space
        self._record_lost_bytes(text[begin:end], [tokens.ids[index] for index in indices])
        return indices if begin < end else indices[:0]

    def _build_sequence(
        self, text: str, tokens: Tokens, scored: Array, *, span: tuple[int, int], start: int | None
    ) -> MaskedSequence:
        """Return the sequence that scores the tokens at the indices `scored`, with any `start` token put before it.

        Without one, the first token has no context and is left out. Only bytes in the characters of `span` count.
        """
        if start is None and len(scored) and scored[0] == 0:
            scored = scored[1:]
            self._counts.left_out["first tokens with no context"] += 1

        def pieces_at(offsets: Array) -> list[str]:
            return [text[a:b] for a, b in zip(offsets[scored].tolist(), offsets[scored + 1].tolist(), strict=True)]

        offsets = token_offsets(text, tokens)
        pieces = pieces_at(offsets)
        nbytes: list[float] = [len(encode_utf8(piece)) for piece in pieces_at(offsets.clip(*span))]
        if start is None:  # The text may spell out its own start token, which then begins every window.
            restart = self.start is not None and tokens.ids[:1] in ([self.start], [self._vocabulary.beginning])
            return MaskedSequence(np.array(tokens.ids, np.int64), scored, pieces, nbytes, restart=restart)
        return MaskedSequence(np.array([start, *tokens.ids], np.int64), scored + 1, pieces, nbytes, restart=True)

    def _build_fully_scored(self, text: str, tokens: Tokens, *, start: int | None) -> MaskedSequence:
        """Return the sequence that scores every token of a text."""
        return self._build_sequence(text, tokens, np.arange(len(tokens.ids)), span=(0, len(text)), start=start)

    def _tokenize_completion(self, row: Completion) -> MaskedSequence:
        """Return the sequence that scores the completion, and under `--score all` the prompt too."""
        if isinstance(self.backend, EncoderDecoder):
            return self._tokenize_for_encoder_decoder(self.backend, row)
        text = row.prompt + row.completion
        begin = 0 if self.scores_prompts else len(row.prompt)
        span = begin, len(text)
        tokens = self._encode_with_controls(text, (begin,))
        self._record_controls([tokens])
        has_start = tokens.ids[:1] == [self.start]
        scored = self._select_span(text, tokens, span)
        return self._build_sequence(text, tokens, scored, span=span, start=None if has_start else self.start)

    def _tokenize_for_encoder_decoder(self, backend: EncoderDecoder, row: Completion) -> MaskedSequence:
        """Return the decoder's sequence, which scores all the completion, with the prompt's ids for the encoder."""
        prompt, tokens = backend.encode_pair(row.prompt, row.completion)
        self._validate_ids([Tokens(prompt, None), tokens])
        self._record_lost_bytes(row.completion, tokens.ids)
        predicted = Tokens(tokens.ids[1:], None if tokens.ends is None else tokens.ends[1:])
        sequence = self._build_fully_scored(row.completion, predicted, start=tokens.ids[0])
        return replace(sequence, prompt=np.array(prompt, np.int64))

    def _render(self, row: Conversation, messages: list[Message], add_generation_prompt: bool) -> str:
        """Return what the chat template writes for some messages, with a row's tools and other variables."""
        variables = row.variables | {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return render_with_calls(partial(self.backend.render, self.template), variables)
        except CalibrantError:
            raise
        except TemplateSyntaxError as error:
            raise CalibrantError(
                f"its chat template is not valid Jinja at line {error.lineno} ({first_line(error)}); "
                "mend the template, or give another with --chat-template"
            ) from error
        except Exception as error:  # a template is a program, and may raise anything
            raise CalibrantError(
                f"its chat template stops with {quote(first_line(error), 200)}; mend or remove that conversation"
            ) from error

    def _render_whole(self, row: Conversation) -> str:
        return self._render(row, row.messages, add_generation_prompt=False)

    def _tokenize_conversation(self, row: Conversation) -> list[MaskedSequence]:
        """Return one sequence for all the replies, or several if the template rewrites what came before a reply.

        Under `--score all` there is one, which scores the whole conversation.
        """
        self._record_controls(self.backend.encode_with_controls([message["content"] for message in row.messages]))
        if row.variables.get("tools"):
            without_tools = replace(row, variables=row.variables | {"tools": None})
            with suppress(CalibrantError):  # A template that is only for tools fails without them.
                if self._render_whole(row) == self._render_whole(without_tools):
                    self._counts.notes[_NO_TOOLS_NOTE] = None
        if self.scores_prompts:
            return [self._tokenize_whole_conversation(row)]
        if not row.replies:
            raise CalibrantError("it has no reply from the assistant; remove it, or pass --score all")
        if len(row.replies) > _FEW_REPLIES and (whole := self._tokenize_turn_by_turn(row)) is not None:
            return [whole]
        sequences: list[MaskedSequence] = []
        for index in row.replies:
            reply = self._render_reply(row, row.messages[:index], index)
            if reply.own_bytes == 0 and reply.shortened:
                self._counts.notes[_SHORTENED_REPLY_NOTE] = None
                self._counts.left_out["replies that the template drops"] += 1
                continue
            sequence = self._tokenize_reply(reply)
            if not len(sequence.scored):
                continue
            if sequences and sequence.extends(sequences[-1]):
                sequences[-1] = sequence.merge(sequences[-1])
            else:
                sequences.append(sequence)
        return sequences

    def _render_reply(self, row: Conversation, earlier: list[Message], index: int) -> RenderedReply:
        """Render one of a conversation's replies after these messages."""
        following = next(iter(row.messages[index + 1 : index + 2]), None)
        return last_reply(partial(self._render, row), [*earlier, row.messages[index]], following)

    def _tokenize_turn_by_turn(self, row: Conversation) -> MaskedSequence | None:
        """Return one sequence for all the replies in linear time, or None if a turn's tokens depend on its place.

        Each later turn is rendered with only the first exchange as its context. Joined, they must have the tokens of
        the whole conversation.
        """
        trial, check = (replace(self, _counts=copy.deepcopy(self._counts)) for _ in range(2))
        opening, last = row.messages[: row.replies[0] + 1], row.replies[-1]
        contexts = [opening[:-1], *(opening + row.messages[a + 1 : b] for a, b in pairwise(row.replies))]
        turns: list[MaskedSequence] = []
        try:
            for earlier, index in zip(contexts, row.replies, strict=True):
                reply = self._render_reply(row, earlier, index)
                turn = trial._tokenize_reply(reply)  # noqa: SLF001 (a copy of this one)
                if reply.own_bytes == 0 or not len(turn.scored) or (turns and not turn.extends(turns[0])):
                    return None
                turns.append(turn)
            whole = check._tokenize_reply(self._render_reply(row, row.messages[:last], last))  # noqa: SLF001 (a copy of this one)
        except CalibrantError:  # A template may refuse turns that are out of their order.
            return None

        starts = [0, *[turns[0].scored[-1] + 1] * (len(turns) - 1)]
        parts = [turn.ids[start : turn.scored[-1] + 1] for turn, start in zip(turns, starts, strict=True)]
        shifts = np.cumsum([0, *map(len, parts[:-1])]) - starts
        scored = np.concatenate([turn.scored + shift for turn, shift in zip(turns, shifts, strict=True)])
        has_same_end = np.array_equal(whole.scored, turns[-1].scored + shifts[-1])
        if not has_same_end or not np.array_equal(np.concatenate(parts), whole.ids[: scored[-1] + 1]):
            return None
        self._counts = trial._counts  # noqa: SLF001 (a copy of this one)
        pieces = [piece for turn in turns for piece in turn.pieces]
        return replace(whole, scored=scored, pieces=pieces, nbytes=[size for turn in turns for size in turn.nbytes])

    def _tokenize_whole_conversation(self, row: Conversation) -> MaskedSequence:
        """Return the sequence that scores all that the template writes. Control tokens count for no bytes."""
        text = self._render_whole(row)
        if omits_any_reply_part(row.messages, text):
            self._counts.notes[_SHORTENED_REPLY_NOTE] = None
        tokens = self._encode_with_controls(text)
        span = 0, len(text)
        sequence = self._build_sequence(text, tokens, self._select_span(text, tokens, span), span=span, start=None)
        is_control = np.isin(sequence.ids[sequence.scored], list(self._vocabulary.controls))
        return replace(sequence, nbytes=np.where(is_control, 0, sequence.nbytes).tolist())

    def _tokenize_reply(self, reply: RenderedReply) -> MaskedSequence:
        """Return the sequence that scores a reply, and what closes its turn as far as the first control token.

        A newline after that token is not scored.
        """
        end_tokens = self._vocabulary.controls | {self._vocabulary.end}
        text = reply.text
        next_turn = self._encode_with_controls(reply.next_turn)
        if next_turn.ids and next_turn.ids[0] in end_tokens:  # as where the user's own header ends the turn
            text += reply.next_turn[: token_offsets(reply.next_turn, next_turn)[1]]
        turn_end = len(text.rstrip())
        tokens = self._encode_with_controls(text, (reply.generation_start, reply.end, turn_end))
        scored = self._select_span(text, tokens, (reply.generation_start, reply.end)).tolist()
        offsets = token_offsets(text, tokens)
        for index in np.flatnonzero((offsets[1:] > reply.end) & (offsets[:-1] < turn_end)).tolist():
            if index not in scored[-1:]:
                scored.append(index)
            if tokens.ids[index] in end_tokens:
                break
        if not (scored and tokens.ids[scored[-1]] in end_tokens):
            closing = text[reply.end : turn_end]
            self._counts.spells_end_token |= bool(closing)
            self._counts.notes[_PLAIN_END_TOKEN_NOTE.format(quote(closing, 30)) if closing else _NO_END_TOKEN_NOTE] = (
                None
            )
        if reply.shortened:
            self._counts.notes[_SHORTENED_REPLY_NOTE] = None
            self._counts.left_out["replies that the template shortens"] += 1
        span = reply.start, reply.end
        sequence = self._build_sequence(text, tokens, np.array(scored, np.int64), span=span, start=None)
        if reply.own_bytes is None or not (written := sum(sequence.nbytes)):
            return sequence
        # Markup differs between templates, so the reply's own bytes are shared out over all that was written for it.
        return replace(sequence, nbytes=[size * reply.own_bytes / written for size in sequence.nbytes])
