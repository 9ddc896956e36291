"""What the token scorer needs of a runtime: a vocabulary, a way to encode text, and logits at wanted positions."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from calibrant._base.arrays import Array, Logits, as_array
from calibrant._core.provenance import ModelSize
from calibrant._text.templates import render_template

ComputeLogits: TypeAlias = Callable[[Array, Array], Iterator[Logits]]  # as `Backend.logits` does
NOT_UNICODE = "a text is not valid Unicode (it holds a lone surrogate); mend it"


_LOCKS: WeakKeyDictionary[object, threading.RLock] = WeakKeyDictionary()


def get_lock(shared: object) -> threading.RLock:
    """Return the lock for a network or a tokenizer, which several back ends and threads may share."""
    return _LOCKS.setdefault(shared, threading.RLock())


class Vocabulary(NamedTuple):
    """A vocabulary's size and special tokens."""

    size: int  # the number of ids that the network takes
    beginning: int | None = None  # the BOS token
    end: int | None = None  # the EOS token
    controls: frozenset[int] = frozenset()  # all the tokens that stand for no text
    prepended: int | None = None  # what the tokenizer, left to itself, puts before a text
    separator: int | None = None  # what the network's configuration begins a text with, if that is not the end token


class Tokens(NamedTuple):
    """One text's ids, and for each the number of characters up to its end, if the tokenizer tells."""

    ids: list[int]
    ends: list[int] | None


class WeightsFingerprint(NamedTuple):
    """A fingerprint of a network's weights, which tells it from another of the same name."""

    checksum: str
    dtype: str
    size: ModelSize | None = None


class Backend(ABC):
    """A causal language model in some runtime. `TokenModel` takes care of windows, start tokens, bytes and maps.

    A run checks its data against every model's tokenizer before it scores any. So a large network is best loaded when
    it is first needed, which is not before `weights` or `running`.
    """

    name: str  # in messages and settings
    source: str  # what opens it again from any folder, as written on the command line
    context: float = math.inf  # the most tokens that it can see at once

    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """Return the vocabulary's size and special tokens."""

    @abstractmethod
    def encode(self, texts: list[str]) -> list[Tokens]:
        """Return each text's tokens, with no special one added or recognised."""

    def encode_with_controls(self, texts: list[str]) -> list[Tokens]:
        """Return each text's tokens, reading a control token that the text spells out as that token."""
        return self.encode(texts)

    def chat_template(self) -> str | None:
        """Return the model's own chat template, in Jinja, if it has one."""
        return None

    def render(self, template: str | None, variables: Mapping[str, object]) -> str:
        """Return what a chat template writes, by default the model's own. This adds special tokens to the variables."""
        vocabulary = self.vocabulary()
        tokens = {"bos_token": vocabulary.beginning, "eos_token": vocabulary.end}
        spelled = {name: "".join(self.decode([[token]]) or ()) for name, token in tokens.items() if token is not None}
        return render_template(template or self.chat_template() or "", {**spelled, **variables})

    @abstractmethod
    def logits(self, tokens: Array, wanted: Array) -> Iterator[Logits]:
        """Yield the logits at the positions of right-padded `tokens` where the mask `wanted` is true, in order.

        `tokens` is shaped (sequences, length). The chunks are shaped (positions, vocabulary), and each may overwrite
        the last. The logits at a position predict the token after it.
        """

    def shares_prefixes(self) -> bool:
        """Return whether `run_prefixes` may save any work."""
        return False

    def run_prefixes(self, prefixes: list[Array]) -> Iterator[ComputeLogits]:
        """Yield, for each prefix, a function like `logits` for sequences that start with it and want no logits in it.

        What a prefix shares with the one before is not run again. So each function is valid only until the next is
        asked for, and the network must run nothing else meanwhile.
        """
        return (self.logits for _ in prefixes)

    @abstractmethod
    def weights(self) -> WeightsFingerprint:
        """Return the fingerprint of the weights, which a resumed run and a saved map check."""

    def configuration(self) -> object:
        """Return, as JSON, what decides the logits beside the weights and the options. This loads no weights."""
        return None

    def settings(self) -> dict[str, object]:
        """Return whatever else decides the logits, such as the runtime's version."""
        return {}

    def list_warnings(self) -> tuple[str, ...]:
        """Return what the runtime warned of while it loaded the model, and was not dealt with."""
        return ()

    def decode(self, sequences: list[list[int]]) -> list[str] | None:
        """Return each sequence's text, without unknown tokens.

        A back end that cannot decode returns None, and its tokenizer is then taken to lose no text.
        """
        return None

    def batch_matters(self, window: int) -> bool:
        """Return whether a window's logits depend on the others in its batch."""
        return False

    def token_id(self, token: str) -> int | None:
        """Return the id of a token that the user names, if there is such a token."""
        return None

    def spellings(self) -> list[str] | None:
        """Return how the tokenizer writes each id, which shows whether two back ends have the same tokens."""
        return None

    def accelerated(self) -> bool:
        """Return whether it will run on a GPU or the like, and so takes larger shards. This loads no weights."""
        return False

    def batch_tokens(self) -> int:
        """Return the most tokens in a batch, unless the user sets its size."""
        return 1024

    def running(self, window: int) -> AbstractContextManager[object]:
        """Return a context to enter around every use of `batch_matters`, `batch_tokens` and the network.

        It keeps other threads out. `window` is the length of the longest sequence that will be run.
        """
        return nullcontext()

    def decoder(self) -> Callable[[Array], Logits]:
        """Return a function that takes the next token of each of some sequences, and gives the logits that follow.

        This one runs the whole sequences again at each step, where a runtime with a cache can do better.
        """
        steps: list[Array] = []

        def step(last: Array) -> Logits:
            steps.append(last)
            tokens = np.stack(steps, axis=1)
            mask = np.zeros(tokens.shape, bool)
            mask[:, -1] = True
            return np.concatenate([as_array(chunk).copy() for chunk in self.logits(tokens, mask)])

        return step


class EncoderDecoder(Backend):
    """A model that predicts a completion from a prompt that it has read whole, and so scores nothing else."""

    @abstractmethod
    def encode_pair(self, prompt: str, completion: str) -> tuple[list[int], Tokens]:
        """Return the encoder's input, and the decoder's: its start token, and then all that it is to predict."""

    @abstractmethod
    def logits_given(self, prompts: list[Array], tokens: Array, wanted: Array) -> Iterator[Logits]:
        """Yield logits as `logits` does, given one prompt for each sequence of the decoder's `tokens`."""
