"""The back end for GGUF files, which llama.cpp runs, and `calibrant.gguf.LanguageModel`."""

import hashlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Literal

import numpy as np

from calibrant._backends.llama_cpp import (
    MIN_STEP_TOKENS,
    STEP_TOKENS,
    LlamaContext,
    LlamaModel,
    RuntimeSettings,
    describe_version,
    load_library,
)
from calibrant._base import usable_cpus
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, quote
from calibrant._base.options import CacheType, ModelOptions, PathLike, TextProtocol
from calibrant._core.provenance import ModelSize
from calibrant._text.backend import (
    NOT_UNICODE,
    Backend,
    ComputeLogits,
    Tokens,
    Vocabulary,
    WeightsFingerprint,
    get_lock,
)
from calibrant._text.defaults import check_protocol
from calibrant._text.model import TokenModel
from calibrant._text.prefixes import count_shared

_ALL_LAYERS = 999  # more than any network has
_FLOAT_CACHES = ("f32", "f16", "bf16")
_BLOCK_VALUES = 32  # in a block of any quantised cache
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
        self._runtime = self._choose_runtime_settings(options, str(architecture))

    def _choose_runtime_settings(self, options: ModelOptions, architecture: str) -> RuntimeSettings:
        """Return the settings to run with, and refuse those at which llama.cpp would stop the process."""
        keys, values = (side or options.cache_type or "f16" for side in (options.cache_type_k, options.cache_type_v))
        needs_flash_attention = values not in _FLOAT_CACHES
        if needs_flash_attention and options.flash_attention is False:
            raise CalibrantError("llama.cpp quantises the values only under flash attention; give cache_type_k alone")

        def get_number(key: str) -> int:
            value = self._header.get_metadata(f"{architecture}.{key}") or ""
            return int(value) if value.isdecimal() else 0

        usual_length = get_number("embedding_length") // max(get_number("attention.head_count"), 1)
        for side, cache_type in (("key", keys), ("value", values)):
            length = get_number(f"attention.{side}_length") or usual_length
            if cache_type not in _FLOAT_CACHES and length % _BLOCK_VALUES:
                raise CalibrantError(
                    f"{cache_type} stores blocks of {_BLOCK_VALUES} numbers, and each {side} of "
                    f"{quote(self.name, 200)} has {length}; give f16 as its cache_type"
                )
        lora = None if options.lora is None else os.path.abspath(os.path.expanduser(options.lora))
        if lora is not None and not os.path.isfile(lora):
            raise CalibrantError(
                f"there is no adapter file {quote(str(options.lora), 200)}; give one from convert_lora_to_gguf.py"
            )
        return RuntimeSettings(keys, values, needs_flash_attention or bool(options.flash_attention), lora)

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
            prepended=beginning if adds_beginning and beginning >= 0 else None,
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
        return self._header.get_metadata("tokenizer.chat_template") or self._get_tool_template()

    def _get_tool_template(self) -> str | None:
        return self._header.get_metadata("tokenizer.chat_template.tool_use")

    def render(self, template: str | None, variables: Mapping[str, object]) -> str:
        return super().render(template or (self._get_tool_template() if variables.get("tools") else None), variables)

    @cached_property
    def _network(self) -> LlamaModel:
        network = LlamaModel(self._path, gpu_layers=self._gpu_layers)
        if load_library().llama_model_is_diffusion(network.handle):
            raise CalibrantError(f"{quote(self.name, 200)} is a diffusion model; give a causal one")
        return network

    def _list_files(self) -> list[str]:
        """Return the file or, for a split model, all of its files."""
        if split := re.fullmatch(r"(.*)-00001(-of-(\d{5})\.gguf)", self._path):
            return [f"{split[1]}-{number:05d}{split[2]}" for number in range(1, int(split[3]) + 1)]
        return [self._path]

    @cached_property
    def _fingerprint(self) -> WeightsFingerprint:
        dtype = self._network.describe().split(" ", 2)[-1]  # as "Q8_0" from "llama 7B Q8_0"
        files = [*self._list_files(), *filter(None, [self._runtime.lora])]
        if self._runtime.lora is not None:
            self._network.load_adapter(self._runtime.lora)
        size = ModelSize(sum(map(os.path.getsize, files)), self._network.measure_bits_per_weight())
        return WeightsFingerprint(_checksum_files(files), dtype, size)

    def weights(self) -> WeightsFingerprint:
        with get_lock(self):
            return self._fingerprint

    def configuration(self) -> object:
        return [self._runtime._replace(lora=None), self._get_tool_template()]

    def settings(self) -> dict[str, object]:
        adapter = {} if self._runtime.lora is None else {"lora": self._runtime.lora}
        return {"runtime": describe_version(), "gpu_layers": self._gpu_layers, **adapter}

    def accelerated(self) -> bool:
        return self._gpu_layers > 0

    @contextmanager
    def running(self, window: int) -> Iterator[None]:
        with get_lock(self):
            if self._llama_context is None or self._llama_context.window < window:
                self._llama_context = None  # This frees its memory first.
                self._llama_context = LlamaContext(
                    self._network, window, self._runtime, threads=self._threads, on_gpu=self.accelerated()
                )
            yield

    def batch_tokens(self) -> int:
        return 1  # which puts each window in a batch of its own

    def shares_prefixes(self) -> bool:
        return not load_library().llama_model_is_recurrent(self._network.handle)

    def run_prefixes(self, prefixes: list[Array]) -> Iterator[ComputeLogits]:
        assert self._llama_context is not None
        previous = np.empty(0, np.int64)
        for whole_prefix in prefixes:
            # Lengths are rounded down, so that the last step is not too short either.
            prefix = whole_prefix[: len(whole_prefix) // MIN_STEP_TOKENS * MIN_STEP_TOKENS]
            kept = self._llama_context.rewind(count_shared(previous, prefix) // MIN_STEP_TOKENS * MIN_STEP_TOKENS)
            list(self._llama_context.logits(prefix, np.zeros(len(prefix), bool), kept))
            previous = prefix
            yield partial(self._run_sequences, len(prefix))

    def logits(self, tokens: Array, wanted: Array) -> Iterator[Array]:
        return self._run_sequences(0, tokens, wanted)

    def _run_sequences(self, shared: int, tokens: Array, wanted: Array) -> Iterator[Array]:
        """Yield the logits of one sequence after another, whose first `shared` tokens are in the cache already.

        Each is cut after its last wanted position. It is then padded, within the window, to a multiple of
        `_TILE_TOKENS` for speed, or to `MIN_STEP_TOKENS` in its last step for precision, whichever needs more.
        """
        assert self._llama_context is not None
        for sequence, mask in zip(tokens, wanted, strict=True):
            length = np.flatnonzero(mask)[-1] + 1
            kept = self._llama_context.rewind(shared)
            last_step = (length - kept) % STEP_TOKENS or STEP_TOKENS
            needed = max(-length % _TILE_TOKENS, MIN_STEP_TOKENS - last_step)
            padding = (0, min(needed, self._llama_context.window - length))
            padded_tokens = np.pad(sequence[:length], padding, "edge")
            yield from self._llama_context.logits(padded_tokens, np.pad(mask[:length], padding), kept)


def _checksum_files(paths: list[str]) -> str:
    """Return a checksum of each file's size, and of evenly spaced blocks from it."""
    checksum = hashlib.blake2b(digest_size=8)
    for path in paths:
        size = os.path.getsize(path)
        checksum.update(str(size).encode())
        with open(path, "rb", buffering=0) as file:
            for offset in range(0, size, max(size // 8192, 256)):
                file.seek(offset)
                checksum.update(file.read(256))
    return checksum.hexdigest()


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
        window: The most tokens that the network sees at once. By default it is the context, for plain text up to 2,048.
        stride: How far the window moves on in a longer document, by default half a window.
        start_token: The token that begins every window. "auto" is what the tokenizer puts before a text, or else the
            one that parts documents. With None, a document's first token is not scored.
        temperature: What the logits are divided by.
        protocol: "documents" scores each text apart. "joined" and "llama.cpp" join the texts, as the transformers
            guide and `llama-perplexity` do.
        score: Whether to score only the "replies" or "all" of rows with `messages`, or with `prompt` and `completion`.
        chat_template: A Jinja file that takes the place of the model's own chat template.
        cache_type: The type of the cache of keys and values, such as "q8_0". By default it is "f16".
        cache_type_k: That of the keys alone.
        cache_type_v: That of the values alone.
        flash_attention: Whether to use flash attention. By default it is used only if the values are quantised.
        lora: The GGUF file of a LoRA adapter.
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
        cache_type: CacheType | None = None,
        cache_type_k: CacheType | None = None,
        cache_type_v: CacheType | None = None,
        flash_attention: bool | None = None,
        lora: PathLike | None = None,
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
            cache_type=cache_type,
            cache_type_k=cache_type_k,
            cache_type_v=cache_type_v,
            flash_attention=flash_attention,
            lora=lora,
        )
        super().__init__(GgufBackend(os.fspath(path), options), options)
        self.backend.weights()  # This loads them, so that a damaged file is refused here.


def open_model(source: str, options: ModelOptions) -> LanguageModel:
    """Open a GGUF source, without loading its weights yet."""
    return LanguageModel.from_backend(GgufBackend(source.removeprefix("gguf:"), options), options)
