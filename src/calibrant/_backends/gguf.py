"""The back end for GGUF files, which llama.cpp runs, and `calibrant.gguf.LanguageModel`."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Literal

import numpy as np

from calibrant._backends.llama_cpp import (
    MIN_STEP_TOKENS,
    STEP_TOKENS,
    LlamaContext,
    LlamaModel,
    describe_version,
    load_library,
)
from calibrant._base import usable_cpus
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import ModelOptions, PathLike, TextProtocol
from calibrant._text.backend import NOT_UNICODE, Backend, Tokens, Vocabulary, WeightsFingerprint
from calibrant._text.defaults import check_protocol
from calibrant._text.model import TokenModel

_ALL_LAYERS = 999  # more than any network has
_TILE_TOKENS = 8  # llama.cpp's faster, tiled kernels need a multiple of this
_MOST_SKIPPED_BYTES = 64  # between one token's bytes in the text and the next one's
_UNKNOWN_BIT, _CONTROL_BIT = 1, 8  # of a token's attributes


class GgufBackend(Backend):
    """A GGUF file. Its vocabulary and metadata are read at once, and its weights when they are first needed."""

    def __init__(self, name: str, options: ModelOptions) -> None:
        check_protocol(options)
        self.name = name
        self._path = os.path.abspath(os.path.expanduser(name))
        self.source = self._path if self._path.endswith(".gguf") else f"gguf:{self._path}"
        if not os.path.isfile(self._path):
            raise CalibrantError(f"there is no file {quote(name, 200)}; check the path")
        self._header = LlamaModel(self._path, gpu_layers=None)  # the vocabulary and metadata, without weights
        architecture = self._header.get_metadata("general.architecture")
        is_bidirectional = self._header.get_metadata(f"{architecture}.attention.causal") == "false"
        if is_bidirectional or load_library().llama_model_has_encoder(self._header.handle):
            raise CalibrantError(f"{quote(name, 200)} looks at later tokens, so has no perplexity; give a causal model")
        self.context = int(self._header.get_metadata(f"{architecture}.context_length") or 0) or math.inf
        self._gpu_layers = _choose_gpu_layers(options.gpu_layers)
        self._threads = options.threads or _count_default_threads()
        self._token_bytes = cache(self._header.token_bytes)
        self._llama_context: LlamaContext | None = None

    @cached_property
    def _attributes(self) -> Array:
        """The bits of each token's attributes."""
        get_attributes = partial(load_library().llama_vocab_get_attr, self._header.vocabulary_handle)
        return np.array([get_attributes(token) for token in range(self._header.vocabulary_size)])

    def vocabulary(self) -> Vocabulary:
        llama = load_library()
        handle = self._header.vocabulary_handle
        adds_beginning = bool(llama.llama_vocab_get_add_bos(handle))
        # Where a file names no beginning token, llama.cpp makes one up.
        has_beginning = adds_beginning or self._header.get_metadata("tokenizer.ggml.bos_token_id") is not None
        beginning = llama.llama_vocab_bos(handle) if has_beginning else -1
        end = llama.llama_vocab_eos(handle)
        return Vocabulary(
            size=self._header.vocabulary_size,
            beginning=None if beginning < 0 else beginning,
            end=None if end < 0 else end,
            controls=frozenset(np.flatnonzero(self._attributes & _CONTROL_BIT).tolist()),
            adds_beginning=adds_beginning,
        )

    def _iterate_spellings(self) -> Iterator[bytes]:
        get_text = partial(load_library().llama_vocab_get_text, self._header.vocabulary_handle)
        return map(get_text, range(self._header.vocabulary_size))

    def token_id(self, token: str) -> int | None:
        encoded = token.encode(errors="replace")
        return next((index for index, spelling in enumerate(self._iterate_spellings()) if spelling == encoded), None)

    def spellings(self) -> list[str]:
        return [spelling.decode(errors="replace") for spelling in self._iterate_spellings()]

    def encode(self, texts: list[str]) -> list[Tokens]:
        return [self._tokenize(text, controls=False) for text in texts]

    def encode_with_controls(self, texts: list[str]) -> list[Tokens]:
        return [self._tokenize(text, controls=True) for text in texts]

    def _tokenize(self, text: str, *, controls: bool) -> Tokens:
        """Return the text's tokens. llama.cpp gives no offsets, so each token's bytes are looked for in the text."""
        try:
            raw = text.encode()
        except UnicodeError as error:
            raise CalibrantError(NOT_UNICODE) from error
        ids = self._header.tokenize(raw, controls=controls)
        byte_ends = []
        end = 0
        for piece in map(self._token_bytes, ids):
            if raw.startswith(piece, end):
                end += len(piece)
            else:  # A space was put before the token or was swallowed, or the text was normalised.
                stripped = piece.removeprefix(b" ")
                start = raw.find(stripped, end, end + len(stripped) + _MOST_SKIPPED_BYTES)
                if start >= 0:
                    end = start + len(stripped)
            byte_ends.append(end)
        starts_character = np.frombuffer(raw, np.uint8) & 0xC0 != 0x80  # UTF-8's other bytes are 10xxxxxx.
        characters_before = np.append(0, np.cumsum(starts_character))
        return Tokens(ids, characters_before[byte_ends].tolist())

    def decode(self, sequences: list[list[int]]) -> list[str]:
        unknown = set(np.flatnonzero(self._attributes & _UNKNOWN_BIT).tolist())
        joined = (b"".join(self._token_bytes(token) for token in ids if token not in unknown) for ids in sequences)
        return [raw.decode(errors="ignore") for raw in joined]

    def chat_template(self) -> str | None:
        return self._header.get_metadata("tokenizer.chat_template")

    @cached_property
    def _network(self) -> LlamaModel:
        network = LlamaModel(self._path, gpu_layers=self._gpu_layers)
        if load_library().llama_model_is_diffusion(network.handle):
            raise CalibrantError(f"{quote(self.name, 200)} is a diffusion model; give a causal one")
        return network

    @cached_property
    def _checksum(self) -> str:
        """A checksum of the file's size, and of evenly spaced blocks from it."""
        size = os.path.getsize(self._path)
        checksum = hashlib.blake2b(str(size).encode(), digest_size=8)
        with open(self._path, "rb", buffering=0) as file:
            for offset in range(0, size, max(size // 8192, 256)):
                file.seek(offset)
                checksum.update(file.read(256))
        return checksum.hexdigest()

    def weights(self) -> WeightsFingerprint:
        dtype = self._network.describe().split(" ", 2)[-1]  # as "Q8_0" from "llama 7B Q8_0"
        return WeightsFingerprint(self._checksum, dtype)

    def settings(self) -> dict[str, object]:
        return {"runtime": describe_version(), "gpu_layers": self._gpu_layers}

    def accelerated(self) -> bool:
        return self._gpu_layers > 0

    @contextmanager
    def running(self, window: int) -> Iterator[None]:
        if self._llama_context is None or self._llama_context.window != window:
            self._llama_context = LlamaContext(self._network, window, threads=self._threads, on_gpu=self.accelerated())
        yield

    def batch_tokens(self) -> int:
        return 1  # which puts each window in a batch of its own

    def logits(self, tokens: Array, wanted: Array) -> Iterator[Array]:
        """Yield the logits of one sequence after another.

        Each is cut after its last wanted position. It is then padded, within the window, to a multiple of
        `_TILE_TOKENS` for speed, or to `MIN_STEP_TOKENS` in its last step for precision, whichever needs more.
        """
        assert self._llama_context is not None
        for sequence, mask in zip(tokens, wanted, strict=True):
            length = np.flatnonzero(mask)[-1] + 1
            last_step = length % STEP_TOKENS or STEP_TOKENS
            needed = max(-length % _TILE_TOKENS, MIN_STEP_TOKENS - last_step)
            padding = (0, min(needed, self._llama_context.window - length))
            padded_tokens = np.pad(sequence[:length], padding, "edge")
            yield from self._llama_context.logits(padded_tokens, np.pad(mask[:length], padding))


def _choose_gpu_layers(requested: int | None) -> int:
    """Return the number of layers to put on the GPU, which by default is all if llama.cpp can use one."""
    has_gpu = load_library().llama_supports_gpu_offload()
    if requested is None:
        return _ALL_LAYERS if has_gpu else 0
    if requested and not has_gpu:
        raise CalibrantError("this build of llama.cpp finds no GPU; leave out gpu_layers, or build it for yours")
    return requested


def _count_default_threads() -> int:
    """Return OMP_NUM_THREADS, which is set for workers that share a machine, or else the number of processors."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() and int(limit) > 0 else usable_cpus()


class LanguageModel(TokenModel):
    """A GGUF file for `calibrant.score`, run by llama.cpp itself and so with the rounding that its users get.

    Args:
        path: The GGUF file.
        threads: The number of CPU threads, by default one for each processor.
        gpu_layers: The number of layers on the GPU. By default it is all of them, if llama.cpp was built for a GPU.
        window: The most tokens that the network sees at once. By default it is the context length, up to 2,048.
        stride: How far the window moves on in a longer document, by default half a window.
        start_token: The token that begins every window. "auto" is the tokenizer's beginning token, or else the one
            that ends a document. With None, a document's first token is not scored.
        temperature: What the logits are divided by.
        protocol: "documents" scores each text apart. "joined" and "llama.cpp" join the texts, as the transformers
            guide and `llama-perplexity` do.
        score: Whether to score only the "replies" or "all" of rows with `messages`, or with `prompt` and `completion`.
        chat_template: A Jinja file that takes the place of the model's own chat template.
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
        options = ModelOptions(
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
        super().__init__(GgufBackend(os.fspath(path), options), options)
        self.backend.weights()  # This loads them, so that a damaged file is refused here.


def open_model(source: str, options: ModelOptions) -> LanguageModel:
    """Open a GGUF source, without loading its weights yet."""
    return LanguageModel.from_backend(GgufBackend(source.removeprefix("gguf:"), options), options)
