"""What the token scorer needs of a runtime: a vocabulary, a way to encode text, and logits at wanted positions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from calibrant._base.arrays import Array, Logits, as_array
from calibrant._text.templates import rendered

NOT_UNICODE = "a text is not valid Unicode (it holds a lone surrogate); mend it"


class Vocabulary(NamedTuple):
    """The number of ids that the network takes, the tokens that begin and end a text, and all that are no text."""

    size: int
    beginning: int | None = None
    end: int | None = None
    controls: frozenset[int] = frozenset()
    adds_beginning: bool = False  # whether the tokenizer, left to itself, puts that token before a text
    separator: int | None = None  # what the network's configuration begins a text with, if that is not the end token


class Tokens(NamedTuple):
    """One text's ids, and for each the number of characters up to its end, if the tokenizer tells."""

    ids: list[int]
    ends: list[int] | None


class Weights(NamedTuple):
    """What tells one network from another of the same name."""

    checksum: str
    dtype: str


class Backend(ABC):
    """A causal language model in some runtime. Windows, start tokens, bytes and maps are the scorer's business.

    A run checks its data against every model's tokenizer before it scores any. So a large network is best loaded when
    it is first needed, which is not before `weights` or `running`.
    """

    name: str  # in messages and settings
    source: str  # what opens it again from any folder, as written on the command line
    context: float = math.inf  # the most tokens that it can see at once

    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """Its size and special tokens."""

    @abstractmethod
    def encode(self, texts: list[str]) -> list[Tokens]:
        """Each text's tokens, with no special one added or recognised."""

    def encode_with_controls(self, texts: list[str]) -> list[Tokens]:
        """The same, but a control token that a text spells out is read as that token."""
        return self.encode(texts)

    def chat_template(self) -> str | None:
        """Its own, in Jinja."""
        return None

    def render(self, template: str | None, variables: Mapping[str, object]) -> str:
        """What this chat template writes, or else its own. The variables lack the tokenizer's special tokens."""
        vocabulary = self.vocabulary()
        tokens = {"bos_token": vocabulary.beginning, "eos_token": vocabulary.end}
        spelled = {name: "".join(self.decode([[token]]) or ()) for name, token in tokens.items() if token is not None}
        return rendered(template or self.chat_template() or "", {**spelled, **variables})

    @abstractmethod
    def logits(self, tokens: Array, wanted: Array) -> Iterator[Logits]:
        """The rows of logits at the `wanted` positions of right-padded `tokens`, in order and in any chunks.

        A row predicts the token after its position. Each chunk may overwrite the last.
        """

    @abstractmethod
    def weights(self) -> Weights:
        """A resumed run and a saved map check these."""

    def settings(self) -> dict[str, object]:
        """Whatever else decides its logits, such as the runtime's version."""
        return {}

    def decode(self, sequences: list[list[int]]) -> list[str] | None:
        """The text that each sequence gives back, less unknown tokens. None only if no text can ever be lost."""
        return None

    def batch_matters(self, window: int) -> bool:
        """Whether a window's logits depend on the others in its batch."""
        return False

    def token_id(self, token: str) -> int | None:
        """The id of a token that the user names."""
        return None

    def spellings(self) -> list[str] | None:
        """How the tokenizer writes each id, which shows whether two back ends have the same tokens."""
        return None

    def accelerated(self) -> bool:
        """Return whether it will run on a GPU or the like, and so takes larger shards. This loads no weights."""
        return False

    def batch_tokens(self) -> int:
        """The most tokens in a batch, unless the user sets its size."""
        return 1024

    def running(self, window: int) -> AbstractContextManager[object]:
        """Entered around every use of `batch_matters`, `batch_tokens`, `logits` and `decoder`."""
        return nullcontext()

    def decoder(self) -> Callable[[Array], Logits]:
        """A function that takes the next token of each of some sequences, and gives the logits that follow.

        This one runs the whole sequences again at each step, where a runtime with a cache can do better.
        """
        steps: list[Array] = []

        def step(last: Array) -> Logits:
            steps.append(last)
            tokens = np.stack(steps, axis=1)
            wanted = np.zeros(tokens.shape, bool)
            wanted[:, -1] = True
            return np.concatenate([as_array(chunk).copy() for chunk in self.logits(tokens, wanted)])

        return step


class EncoderDecoder(Backend):
    """A model that predicts a completion from a prompt that it has read whole, and so scores nothing else."""

    @abstractmethod
    def encode_pair(self, prompt: str, completion: str) -> tuple[list[int], Tokens]:
        """The encoder's input, and the decoder's: the token that starts it, and then all that it is to predict."""

    @abstractmethod
    def logits_given(self, prompts: list[Array], tokens: Array, wanted: Array) -> Iterator[Logits]:
        """As `logits`, with one prompt for each row of the decoder's `tokens`."""
