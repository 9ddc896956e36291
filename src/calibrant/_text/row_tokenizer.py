"""Rows as sequences of tokens, with the tokens that are scored marked."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from jinja2 import TemplateSyntaxError

from calibrant._base.arrays import Array, encode
from calibrant._base.errors import CalibrantError, first_line, quote
from calibrant._core.provenance import Provenance
from calibrant._core.totals import Origin
from calibrant._text.backend import Backend, EncoderDecoder, Tokens, Vocabulary
from calibrant._text.rows import Completion, Conversation, Message, Row, opening_of
from calibrant._text.templates import RenderedReply, last_reply, leaves_out, shared_length

_LOSES = (
    "The tokens do not decode to the whole text. To compare tokenizers, take out of the data what one tokenizer lacks: "
    "usually control characters, other scripts, capitals, runs of spaces, or accents that are not composed (NFC)."
)
_SHORTENS = (
    "The chat template leaves out part of some replies, such as reasoning or calls of tools. That part is not scored."
)
_NO_END = "The chat template ends a reply with no token, so the model is not scored on knowing when to stop."
_SPELLED_END = (
    "The chat template ends a reply with {}, which is no control token of this model. It was scored as text that has "
    "no bytes, which counts against the model in a comparison with one that has such a token."
)
_NO_TOOLS = "The chat template does not write the rows' tools, so the model did not see them."


@dataclass(frozen=True, eq=False)
class MaskedSequence:
    """One sequence. For each scored token it has its place, its piece of the text, and the bytes that count."""

    ids: Array
    scored: Array
    pieces: list[str]
    nbytes: list[int]
    restart: bool  # whether its first token is to begin every window
    prompt: Array | None = None  # for an encoder

    def continues(self, earlier: "MaskedSequence") -> bool:
        """Whether the earlier passage's tokens have here the very context that they have there."""
        reach = earlier.scored[-1] + 1
        return bool(reach <= self.scored[0]) and np.array_equal(self.ids[:reach], earlier.ids[:reach])

    def after(self, earlier: "MaskedSequence") -> "MaskedSequence":
        scored = np.concatenate([earlier.scored, self.scored])
        return replace(self, scored=scored, pieces=earlier.pieces + self.pieces, nbytes=earlier.nbytes + self.nbytes)


def cuts_of(text: str, tokens: Tokens) -> Array:
    """Where each token's piece of the text starts, and then the text's end. The pieces join up to it exactly."""
    ends = [len(text)] * len(tokens.ids) if tokens.ends is None else tokens.ends
    return np.maximum.accumulate([0, *ends[:-1], len(text)][: len(ends) + 1])


def lost_bytes(text: str, decoded: str) -> int:
    """The bytes of the characters that do not come back. A first space may stand for the start of the text."""
    if decoded in (text, text.removeprefix(" ")):
        return 0
    return sum(len(encode(character)) * count for character, count in (Counter(text) - Counter(decoded)).items())


@dataclass(eq=False)
class RowTokenizer:
    """Turns rows into passages, and keeps what is to be said of how that went."""

    backend: Backend
    start: int | None
    everything: bool = False  # whether prompts are scored too
    template: str | None = None  # in place of the model's own
    _notes: dict[str, None] = field(default_factory=dict)
    _controls: set[int] = field(default_factory=set)
    _left_out: Counter[str] = field(default_factory=Counter)
    _lost: int = 0

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self.backend.vocabulary()

    @property
    def _name(self) -> str:
        return self.backend.name or "the model"

    def origin(self) -> Origin:
        """What the tokenizer and the template have made of the rows so far that they should not."""
        controls = sorted(self._controls)[:3]
        notes = [
            f"The tokenizer reads {quote(token)} in the text as a control token, and it was scored as one."
            for token in self.backend.decode([[token] for token in controls]) or controls
        ]
        notes += [_LOSES] if self._lost else []
        source = Provenance("language model", left_out=dict(+self._left_out))
        return Origin((*notes, *self._notes), source=source, lost_bytes=self._lost)

    def encode(self, texts: list[str]) -> list[Tokens]:
        """Texts that are scored whole."""
        coded = self._checked(self.backend.encode(texts))
        for text, decoded in zip(texts, self.backend.decode([row.ids for row in coded]) or texts, strict=True):
            self._lost += lost_bytes(text, decoded)
        for row in coded:
            self._controls |= self._vocabulary.controls.intersection(row.ids)
        return coded

    def _checked(self, coded: list[Tokens]) -> list[Tokens]:
        if (top := max((max(row.ids, default=0) for row in coded), default=0)) >= self._vocabulary.size:
            raise CalibrantError(
                f"the tokenizer gave id {top}, but the model's ids end at {self._vocabulary.size - 1}; "
                "use its own tokenizer"
            )
        return coded

    def passages(self, rows: Sequence[Row], names: Array) -> Iterator[list[MaskedSequence]]:
        """Those of each row, of which a row with nothing to score has none. `names` are for messages."""
        if isinstance(self.backend, EncoderDecoder) and not all(isinstance(row, Completion) for row in rows):
            raise CalibrantError(
                f"{self._name} is an encoder-decoder, which scores a completion given a prompt; "
                "give rows with `prompt` and `completion`, as text"
            )
        if any(isinstance(row, Conversation) for row in rows) and not (self.template or self.backend.chat_template()):
            raise CalibrantError(
                f"{self._name} has no chat template, so it cannot read conversations; give one with "
                "--chat-template FILE, such as a fine-tune's chat_template.jinja, or give `prompt` and `completion` "
                "as text"
            )
        coded = iter(self.encode([row for row in rows if isinstance(row, str)]))
        for row, name in zip(rows, names, strict=True):
            try:
                if isinstance(row, Conversation):
                    found = self._conversation(row)
                else:
                    found = [self._text(row, next(coded)) if isinstance(row, str) else self._completion(row)]
            except CalibrantError as error:
                where = f"document {quote(name)}, which begins {quote(opening_of(row), 30)}"
                raise CalibrantError(f"{self._name} cannot score {where}: {error}") from error
            found = [passage for passage in found if len(passage.scored)]
            if not found:
                self._notes["Some texts have no token to score, and are left out."] = None
                self._left_out["texts with no token"] += 1
            yield found

    def _passage(
        self, text: str, tokens: Tokens, places: Array, span: tuple[int, int], start: int | None
    ) -> MaskedSequence:
        """The tokens at these places are scored, after any `start` token. Only the bytes within `span` count."""
        if start is None and len(places) and places[0] == 0:
            places = places[1:]
            self._left_out["first tokens with no context"] += 1
        cuts = cuts_of(text, tokens)
        whole, within = (np.stack([edges[places], edges[places + 1]], 1).tolist() for edges in (cuts, cuts.clip(*span)))
        pieces, nbytes = [text[a:b] for a, b in whole], [len(encode(text[a:b])) for a, b in within]
        if start is None:
            restart = self.start is not None and tokens.ids[:1] in ([self.start], [self._vocabulary.beginning])
            return MaskedSequence(np.array(tokens.ids, np.int64), places, pieces, nbytes, restart)
        return MaskedSequence(np.array([start, *tokens.ids], np.int64), places + 1, pieces, nbytes, restart=True)

    def _text(self, text: str, tokens: Tokens) -> MaskedSequence:
        return self._passage(text, tokens, np.arange(len(tokens.ids)), (0, len(text)), self.start)

    def _with_controls(self, text: str, edges: tuple[int, ...] = ()) -> Tokens:
        """Where the tokenizer gives no offsets, those at the `edges` come from the tokens that the text before has."""
        (tokens,) = self._checked(self.backend.encode_with_controls([text]))
        if tokens.ends is not None:
            return tokens
        ends = np.full(len(tokens.ids), len(text))
        for edge in sorted(edges, reverse=True):
            (before,) = self.backend.encode_with_controls([text[:edge]])
            ends[: shared_length(before.ids, tokens.ids)] = edge
        return Tokens(tokens.ids, ends.tolist())

    def _within(self, text: str, tokens: Tokens, start: int, end: int) -> Array:
        """The places of the tokens that hold any of `text[start:end]`, noting what they lose of it."""
        cuts = cuts_of(text, tokens)
        places = np.flatnonzero((cuts[1:] > start) & ((cuts[:-1] < end) | (cuts[1:] <= end)))
        across = len(places) and cuts[places[0]] < start and text[start : cuts[places[0] + 1]].isspace()
        if across and tokens.ids[places[0]] in self._vocabulary.controls:
            places = places[1:]  # the last of a header, which has swallowed a space
        own = text[start:end].strip()
        self._lost += lost_bytes(own, (self.backend.decode([[tokens.ids[at] for at in places]]) or [own])[0])
        return places if start < end else places[:0]

    def _completion(self, row: Completion) -> MaskedSequence:
        if isinstance(self.backend, EncoderDecoder):
            prompt, tokens = self.backend.encode_pair(row.prompt, row.completion)
            self._checked([Tokens(prompt, None), tokens])
            own = row.completion.strip()
            self._lost += lost_bytes(own, (self.backend.decode([tokens.ids]) or [own])[0])
            rest = Tokens(tokens.ids[1:], tokens.ends and tokens.ends[1:])
            passage = self._passage(row.completion, rest, np.arange(len(rest.ids)), (0, len(row)), tokens.ids[0])
            return replace(passage, prompt=np.array(prompt, np.int64))
        text, join = row.prompt + row.completion, 0 if self.everything else len(row.prompt)
        tokens = self._with_controls(text, (join,))
        self._controls |= self._vocabulary.controls.intersection(tokens.ids)
        started = tokens.ids[:1] == [self.start]
        places = self._within(text, tokens, join, len(text))
        return self._passage(text, tokens, places, (join, len(text)), None if started else self.start)

    def _conversation(self, row: Conversation) -> list[MaskedSequence]:
        """Replies share a passage as long as the template does not rewrite what came before."""

        def render(messages: list[Message], prompting: bool, **instead: object) -> str:
            given = {"messages": messages, "add_generation_prompt": prompting, **instead}
            try:
                return self.backend.render(self.template, row.variables | given)
            except TemplateSyntaxError as error:
                raise CalibrantError(
                    f"its chat template is not valid Jinja at line {error.lineno} ({first_line(error)}); "
                    "mend the template, or give another with --chat-template"
                ) from error
            except Exception as error:  # a template is a program, and may raise anything
                raise CalibrantError(
                    f"its chat template stops with {quote(first_line(error), 200)}; mend or remove that conversation"
                ) from error

        for tokens in self.backend.encode_with_controls([message["content"] for message in row.messages]):
            self._controls |= self._vocabulary.controls.intersection(tokens.ids)
        if row.variables.get("tools") and render(row.messages, False) == render(row.messages, False, tools=None):
            self._notes[_NO_TOOLS] = None
        if self.everything:
            if leaves_out(row.messages, text := render(row.messages, False)):
                self._notes[_SHORTENS] = None
            return [self._whole(text)]
        if not row.replies:
            raise CalibrantError("it has no reply from the assistant; remove it, or pass --score all")
        found: list[MaskedSequence] = []
        for at in row.replies:
            passage = self._reply(last_reply(render, row.messages[: at + 1]))
            if len(passage.scored):
                found.append(passage.after(found.pop()) if found and passage.continues(found[-1]) else passage)
        return found

    def _whole(self, text: str) -> MaskedSequence:
        tokens = self._with_controls(text)
        passage = self._passage(text, tokens, self._within(text, tokens, 0, len(text)), (0, len(text)), None)
        control = np.isin(passage.ids[passage.scored], list(self._vocabulary.controls))
        return replace(passage, nbytes=np.where(control, 0, passage.nbytes).tolist())

    def _reply(self, reply: RenderedReply) -> MaskedSequence:
        """Its text, and what closes the turn as far as the first control token, without a newline after it."""
        text, closers = reply.text, self._vocabulary.controls | {self._vocabulary.end}
        following = self._with_controls(reply.following)
        if following.ids and following.ids[0] in closers:  # as where the user's own header ends the turn
            text += reply.following[: cuts_of(reply.following, following)[1]]
        last = len(text.rstrip())
        tokens = self._with_controls(text, (reply.opening, reply.end, last))
        places, cuts = self._within(text, tokens, reply.opening, reply.end).tolist(), cuts_of(text, tokens)
        for at in np.flatnonzero((cuts[1:] > reply.end) & (cuts[:-1] < last)).tolist():
            if at not in places[-1:]:
                places.append(at)
            if tokens.ids[at] in closers:
                break
        if not (places and tokens.ids[places[-1]] in closers):
            self._notes[_SPELLED_END.format(quote(text[reply.end : last], 30)) if last > reply.end else _NO_END] = None
        if reply.shortened:
            self._notes[_SHORTENS] = None
            self._left_out["replies that the template shortens"] += 1
        return self._passage(text, tokens, np.array(places, np.int64), (reply.start, reply.end), None)
