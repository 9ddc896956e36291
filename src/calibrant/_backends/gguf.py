"""The back end for GGUF files, which llama.cpp runs, and `calibrant.gguf.LanguageModel`."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Literal

import numpy as np

from calibrant._backends.llama_cpp import LEAST_ROWS, STEP, Context, LlamaModel, library, version
from calibrant._base import usable_cpus
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ModelOptions, PathLike, TextProtocol
from calibrant._text.backend import NOT_UNICODE, Backend, Tokens, Vocabulary, Weights
from calibrant._text.defaults import check_protocol
from calibrant._text.model import TokenModel

_ALL_LAYERS = 999
_TILE = 8  # tokens
_UNKNOWN, _CONTROL = 1, 8  # bits of a token's attributes


class Gguf(Backend):
    def __init__(self, name: str, running: ModelOptions) -> None:
        check_protocol(running)
        self.name, self._path = name, os.path.abspath(os.path.expanduser(name))
        self.source = self._path if self._path.endswith(".gguf") else f"gguf:{self._path}"
        if not os.path.isfile(self._path):
            raise CalibrantError(f"there is no file {quote(name, 200)}; check the path")
        llama, self._words = library(), LlamaModel(self._path, None)
        kind = self._words.metadata("general.architecture")
        if self._words.metadata(f"{kind}.attention.causal") == "false" or llama.llama_model_has_encoder(
            self._words.handle
        ):
            raise CalibrantError(f"{quote(name, 200)} looks at later tokens, so has no perplexity; give a causal model")
        if running.gpu_layers and not llama.llama_supports_gpu_offload():
            raise CalibrantError("this build of llama.cpp finds no GPU; leave out gpu_layers, or build it for yours")
        usual = _ALL_LAYERS if llama.llama_supports_gpu_offload() else 0
        self._layers = usual if running.gpu_layers is None else running.gpu_layers
        shared = os.environ.get("OMP_NUM_THREADS", "")  # as set for workers that share a machine
        self._threads = running.threads or (shared.isdecimal() and int(shared)) or usable_cpus()
        self.context = int(self._words.metadata(f"{kind}.context_length") or 0) or math.inf
        self._piece = cache(self._words.piece)
        self._context: Context | None = None

    @cached_property
    def _attributes(self) -> Array:
        attributes = library().llama_vocab_get_attr
        return np.array([attributes(self._words.vocabulary, token) for token in range(self._words.size)])

    def vocabulary(self) -> Vocabulary:
        llama, words = library(), self._words.vocabulary
        adds = bool(llama.llama_vocab_get_add_bos(words))
        # Where a file names no beginning token, llama.cpp makes one up.
        named = adds or self._words.metadata("tokenizer.ggml.bos_token_id") is not None
        beginning, end = llama.llama_vocab_bos(words) if named else -1, llama.llama_vocab_eos(words)
        controls = frozenset(np.flatnonzero(self._attributes & _CONTROL).tolist())
        beginning, end = (None if token < 0 else token for token in (beginning, end))
        return Vocabulary(self._words.size, beginning, end, controls, adds)

    def token_id(self, token: str) -> int | None:
        spelling, wanted = library().llama_vocab_get_text, token.encode(errors="replace")
        return next((id_ for id_ in range(self._words.size) if spelling(self._words.vocabulary, id_) == wanted), None)

    def spellings(self) -> list[str]:
        spelling, words = library().llama_vocab_get_text, self._words
        return [spelling(words.vocabulary, id_).decode(errors="replace") for id_ in range(words.size)]

    def encode(self, texts: list[str]) -> list[Tokens]:
        return [self._tokens(text, controls=False) for text in texts]

    def encode_with_controls(self, texts: list[str]) -> list[Tokens]:
        return [self._tokens(text, controls=True) for text in texts]

    def _tokens(self, text: str, *, controls: bool) -> Tokens:
        """llama.cpp gives no offsets, so each token's piece is looked for in the text."""
        try:
            raw = text.encode()
        except UnicodeError as error:
            raise CalibrantError(NOT_UNICODE) from error
        ids, ends, at = self._words.tokenize(raw, controls=controls), [], 0
        for piece in map(self._piece, ids):
            if not raw.startswith(piece, at):  # a space was put before it or swallowed, or the text was normalised
                piece = piece.removeprefix(b" ")
                found = raw.find(piece, at, at + len(piece) + 64)
                at, piece = (at, b"") if found < 0 else (found, piece)
            ends.append(at := at + len(piece))
        characters = np.append(0, np.cumsum(np.frombuffer(raw, np.uint8) & 0xC0 != 0x80))
        return Tokens(ids, characters[ends].tolist())

    def decode(self, sequences: list[list[int]]) -> list[str]:
        unknown = set(np.flatnonzero(self._attributes & _UNKNOWN).tolist())
        joined = (b"".join(self._piece(token) for token in ids if token not in unknown) for ids in sequences)
        return [raw.decode(errors="ignore") for raw in joined]

    def chat_template(self) -> str | None:
        return self._words.metadata("tokenizer.chat_template")

    @cached_property
    def _network(self) -> LlamaModel:
        network = LlamaModel(self._path, self._layers)
        if library().llama_model_is_diffusion(network.handle):
            raise CalibrantError(f"{quote(self.name, 200)} is a diffusion model; give a causal one")
        return network

    @cached_property
    def _checksum(self) -> str:
        """Of a spread of blocks from the file."""
        size = os.path.getsize(self._path)
        checksum = hashlib.blake2b(str(size).encode(), digest_size=8)
        with open(self._path, "rb", buffering=0) as file:
            for at in range(0, size, max(size // 8192, 256)):
                file.seek(at)
                checksum.update(file.read(256))
        return checksum.hexdigest()

    def weights(self) -> Weights:
        return Weights(self._checksum, self._network.description().split(" ", 2)[-1])

    def settings(self) -> dict[str, object]:
        return {"runtime": version(), "gpu_layers": self._layers}

    def accelerated(self) -> bool:
        return self._layers > 0

    @contextmanager
    def running(self, window: int) -> Iterator[None]:
        if self._context is None or self._context.window != window:
            self._context = Context(self._network, window, self._threads, on_gpu=self._layers > 0)
        yield

    def batch_tokens(self) -> int:
        return 1

    def logits(self, tokens: Array, wanted: Array) -> Iterator[Array]:
        assert self._context is not None
        for row, asked in zip(tokens, wanted, strict=True):
            # In place of the batch's padding, enough for llama.cpp's faster tiled kernels and for a full last step.
            length = np.flatnonzero(asked)[-1] + 1
            more = max(-length % _TILE, LEAST_ROWS - (length % STEP or STEP))
            padding = 0, min(more, self._context.window - length)
            yield from self._context.logits(np.pad(row[:length], padding, "edge"), np.pad(asked[:length], padding))


class LanguageModel(TokenModel):
    """A GGUF file for `calibrant.score`, run by llama.cpp itself and so with the rounding that its users get.

    `threads` is by default the number of processors. `gpu_layers` is by default all, if llama.cpp was built for a GPU.
    Conversations go through the file's own chat template. The other arguments are as for `calibrant.hf.LanguageModel`.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        threads: int | None = None,
        gpu_layers: int | None = None,
        window: int | None = None,
        stride: int | None = None,
        start_token: str | int | None = "auto",
        temperature: float = 1.0,
        protocol: TextProtocol = "documents",
        score: Literal["replies", "all"] = "replies",
        chat_template: PathLike | None = None,
    ) -> None:
        running = ModelOptions(
            threads=threads,
            gpu_layers=gpu_layers,
            window=window,
            stride=stride,
            start_token=start_token,
            temperature=temperature,
            protocol=protocol,
            score=score,
            chat_template=chat_template,
        )
        super().__init__(Gguf(os.fspath(path), running), running)
        self.backend.weights()


def open_model(source: str, running: ModelOptions) -> LanguageModel:
    return LanguageModel.from_backend(Gguf(source.removeprefix("gguf:"), running), running)
