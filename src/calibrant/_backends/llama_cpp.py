"""What the GGUF back end needs of llama.cpp's C interface. The binding's own classes would copy every logit."""

import ctypes
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, first_line, import_optional, quote

_TESTED_VERSIONS = ((0, 3, 16), (0, 3, 38))  # of llama-cpp-python
_GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20, "bf16": 30}
_LOG_LOCK = threading.RLock()  # llama.cpp has one log for the whole process.
# Some of llama.cpp's pre-tokenizers recurse once for each character of a word, so a long one needs a larger stack.
_LONG_WORD = re.compile(rb"\S{2000,}|\s{2000,}")
_STACK_BYTES_PER_BYTE = 2048
_LONGEST_WORD = 250_000  # bytes
STEP_TOKENS = 512  # run at a time, as in llama.cpp's own programs
# For fewer tokens llama.cpp turns from BLAS to kernels that round more, so a short reply would get twice the KL.
MIN_STEP_TOKENS = 32


@cache
def load_library() -> Any:
    """Return the module `llama_cpp`, which is initialised on the first call."""
    try:
        llama = import_optional("llama_cpp", "gguf")
    except (OSError, RuntimeError, AttributeError) as error:
        raise CalibrantError(
            f"llama-cpp-python cannot use its library ({first_line(error)}); install it again, or point "
            "LLAMA_CPP_LIB_PATH at a build of llama.cpp that fits it"
        ) from error
    oldest, newest = _TESTED_VERSIONS
    if not oldest <= tuple(map(int, re.findall(r"\d+", llama.__version__)[:3])) <= newest:
        versions = [".".join(map(str, version)) for version in _TESTED_VERSIONS]
        raise CalibrantError(
            f"llama-cpp-python {llama.__version__} is outside the range that Calibrant is tested with, and llama.cpp's "
            f"interface changes often; run: pip install 'llama-cpp-python>={versions[0]},<={versions[1]}'"
        )
    with _capture_log(llama):
        llama.llama_backend_init()
    return llama


def describe_version() -> str:
    """Return the versions of the binding and of the library, which need not be the one that the binding came with."""
    llama = load_library()
    parts = []
    for name in ("ggml_version", "ggml_commit"):
        if function := getattr(llama.llama_cpp._lib, name, None):  # noqa: SLF001 (the binding does not wrap these)
            function.restype = ctypes.c_char_p
            parts.append(function().decode())
    return f"llama.cpp (ggml {', '.join(parts) or 'unknown'}) through llama-cpp-python {llama.__version__}"


@contextmanager
def _capture_log(llama: Any) -> Iterator[list[bytes]]:
    """Send llama.cpp's messages to a list, in place of standard error."""
    from llama_cpp._logger import llama_log_callback

    log: list[bytes] = []
    callback = llama.llama_log_callback(lambda _level, text, _data: log.append(text))
    with _LOG_LOCK:
        llama.llama_log_set(callback, None)
        try:
            yield log
        finally:
            llama.llama_log_set(llama_log_callback, None)


def _find_error(log: list[bytes]) -> str:
    """Return the first error in the log, without the names of the functions that reported it."""
    errors = [line.decode(errors="replace").strip() for line in log if re.search(rb"error|fail|invalid", line)]
    return re.sub(r"^(\w+: |error loading model: )+", "", errors[0])[:300] if errors else "no reason given"


def _free(free: Callable[[int], None], handle: int, *_keep_alive: object) -> None:
    """Free a handle. As a finaliser's arguments, any further objects stay alive until then."""
    with _capture_log(load_library()):
        free(handle)


def _read_string(write: Callable[[Any, int], int]) -> bytes | None:
    """Return the string that a C function `write(buffer, size)` gives, or None if it has none.

    The function returns the string's length, or -1, so it is called once to measure and once to fill.
    """
    size = write(ctypes.create_string_buffer(1), 1)
    if size < 0:
        return None
    buffer = ctypes.create_string_buffer(size + 1)
    write(buffer, size + 1)
    return buffer.raw[:size]


class LlamaModel:
    """A GGUF file's vocabulary and metadata, with its weights unless `gpu_layers` is None."""

    def __init__(self, path: str, *, gpu_layers: int | None) -> None:
        llama = load_library()
        params = llama.llama_model_default_params()
        params.vocab_only = gpu_layers is None
        params.n_gpu_layers = gpu_layers or 0
        with _capture_log(llama) as log:
            self.handle = llama.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            cause = _find_error(log)
            failure = f"llama.cpp cannot load {quote(path, 200)}"
            if re.search("alloc|memory|mmap", cause):
                raise CalibrantError(
                    f"{failure}, as it does not fit in memory ({cause}); free some, or lower gpu_layers"
                )
            if "split" in cause or "failed to open" in cause:
                raise CalibrantError(f"{failure} ({cause}); give a split model's first file, with the others beside it")
            if "unknown" in cause or "unsupported" in cause:
                raise CalibrantError(f"{failure} ({cause}); give a language model, or upgrade llama-cpp-python")
            raise CalibrantError(f"{failure}, which is cut off or damaged ({cause}); download or convert it again")
        weakref.finalize(self, _free, llama.llama_model_free, self.handle)
        self._adapters: dict[str, Any] = {}
        self.vocabulary_handle = llama.llama_model_get_vocab(self.handle)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self.vocabulary_handle)

    def load_adapter(self, path: str) -> Any:
        """Return the handle of a LoRA adapter, which is loaded once."""
        if path not in self._adapters:
            with _capture_log(load_library()) as log:
                self._adapters[path] = load_library().llama_adapter_lora_init(self.handle, os.fsencode(path))
            if not self._adapters[path]:
                del self._adapters[path]
                raise CalibrantError(
                    f"llama.cpp cannot load {quote(path, 200)} as an adapter of this model ({_find_error(log)}); give "
                    "one that convert_lora_to_gguf.py made for it"
                )
        return self._adapters[path]

    def get_metadata(self, key: str) -> str | None:
        value = _read_string(partial(load_library().llama_model_meta_val_str, self.handle, key.encode()))
        return None if value is None else value.decode(errors="replace")

    def describe(self) -> str:
        """Return the architecture, the size and the type of the weights, as in "llama 7B Q8_0"."""
        return (_read_string(partial(load_library().llama_model_desc, self.handle)) or b"").decode()

    def measure_bits_per_weight(self) -> float:
        llama = load_library()
        return float(8 * llama.llama_model_size(self.handle) / llama.llama_model_n_params(self.handle))

    def tokenize(self, text: bytes, *, controls: bool) -> list[int]:
        """Return the text's ids, with no special token added. With `controls`, those that it spells out are read."""
        longest = max(map(len, _LONG_WORD.findall(text)), default=0)
        if not longest:
            return self._tokenize(text, controls=controls)
        if longest > _LONGEST_WORD:
            raise CalibrantError(
                f"the text that begins {quote(text[:30].decode(errors='ignore'))} has {longest:,} bytes in a row with "
                f"no space, past the limit of {_LONGEST_WORD:,} that llama.cpp can tokenise; split or remove it"
            )
        with _LOG_LOCK, ThreadPoolExecutor(1) as pool:
            usual_size = threading.stack_size((8 << 20) + longest * _STACK_BYTES_PER_BYTE // 4096 * 4096)
            try:
                return pool.submit(self._tokenize, text, controls=controls).result()
            finally:
                threading.stack_size(usual_size)

    def _tokenize(self, text: bytes, *, controls: bool) -> list[int]:

        def attempt(capacity: int) -> tuple[int, Any]:
            ids = (ctypes.c_int32 * capacity)()
            add_special = False
            count = load_library().llama_tokenize(
                self.vocabulary_handle, text, len(text), ids, capacity, add_special, controls
            )
            return count, ids

        count, ids = attempt(len(text) + 8)
        if count < 0:  # It is minus the capacity that is needed.
            count, ids = attempt(-count)
        return list(ids[:count])

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token stands for in text. A control token is spelt out."""

        def attempt(capacity: int) -> tuple[int, bytes]:
            buffer = ctypes.create_string_buffer(capacity)
            lstrip, special = 0, True
            size = load_library().llama_token_to_piece(self.vocabulary_handle, token, buffer, capacity, lstrip, special)
            return size, buffer.raw

        size, raw = attempt(64)
        if size < 0:  # It is minus the capacity that is needed.
            size, raw = attempt(-size)
        return raw[:size]


class RuntimeSettings(NamedTuple):
    """The settings of llama.cpp that change a file's logits."""

    cache_type_k: str
    cache_type_v: str
    flash_attention: bool
    lora: str | None


class LlamaContext:
    """llama.cpp's working memory for one sequence of up to `window` tokens."""

    def __init__(
        self, model: LlamaModel, window: int, settings: RuntimeSettings, *, threads: int, on_gpu: bool
    ) -> None:
        llama = load_library()
        self.window = window
        self._vocabulary_size = model.vocabulary_size
        params = llama.llama_context_default_params()
        params.n_ctx = window
        params.n_batch = params.n_ubatch = STEP_TOKENS
        params.n_threads = params.n_threads_batch = threads
        params.op_offload = on_gpu
        params.type_k, params.type_v = _GGML_TYPES[settings.cache_type_k], _GGML_TYPES[settings.cache_type_v]
        has_flag = hasattr(type(params), "flash_attn")  # Later releases have a choice of off, on or automatic.
        setattr(params, "flash_attn" if has_flag else "flash_attn_type", int(settings.flash_attention))
        with _capture_log(llama) as log:
            self._handle = llama.llama_init_from_model(model.handle, params)
        if not self._handle:
            raise CalibrantError(
                f"llama.cpp cannot make room for {window:,} tokens ({_find_error(log)}); "
                "lower the window, or the layers on the GPU"
            )
        self._batch = llama.llama_batch_init(STEP_TOKENS, 0, 1)
        weakref.finalize(self, _free, llama.llama_batch_free, self._batch)
        weakref.finalize(self, _free, llama.llama_free, self._handle, model)  # The model must outlive the context.
        for index in range(STEP_TOKENS):  # Every token belongs to one sequence, which is number 0.
            self._batch.n_seq_id[index] = 1
            self._batch.seq_id[index][0] = 0
        if settings.lora is not None:
            self._apply_adapter(model.load_adapter(settings.lora))

    def _apply_adapter(self, adapter: Any) -> None:
        llama = load_library()
        with _capture_log(llama) as log:
            if hasattr(llama, "llama_set_adapters_lora"):
                adapters, scales = (llama.llama_adapter_lora_p_ctypes * 1)(adapter), (ctypes.c_float * 1)(1.0)
                has_failed = llama.llama_set_adapters_lora(self._handle, adapters, 1, scales)
            else:
                has_failed = llama.llama_set_adapter_lora(self._handle, adapter, 1.0)
        if has_failed:
            raise CalibrantError(f"llama.cpp cannot apply the adapter ({_find_error(log)}); merge it into the model")

    def rewind(self, length: int) -> int:
        """Forget all but the first `length` tokens, and return how many are kept. A recurrent state keeps none."""
        llama = load_library()
        memory = llama.llama_get_memory(self._handle)
        if length and llama.llama_memory_seq_rm(memory, 0, length, -1):
            first, last = llama.llama_memory_seq_pos_min(memory, 0), llama.llama_memory_seq_pos_max(memory, 0)
            if (first, last) == (0, length - 1):
                return length
        llama.llama_memory_clear(memory, False)
        return 0

    def logits(self, tokens: Array, mask: Array, kept: int) -> Iterator[Array]:
        """Yield a sequence's logits where `mask` is true, in llama.cpp's own buffer, which each step overwrites.

        `kept` is what `rewind` has just returned.
        """
        llama = load_library()
        for start in range(kept, len(tokens), STEP_TOKENS):
            is_wanted = mask[start : start + STEP_TOKENS]
            is_computed = _pad_mask(is_wanted)
            self._decode(tokens[start : start + STEP_TOKENS], start, is_computed)
            if n_positions := int(is_computed.sum()):
                shape = (n_positions, self._vocabulary_size)
                logits = np.ctypeslib.as_array(llama.llama_get_logits(self._handle), shape)
                yield logits if is_wanted.sum() == n_positions else logits[is_wanted[is_computed]]

    def _decode(self, tokens: Array, start: int, mask: Array) -> None:
        """Run one step, whose first token has the position `start`, and compute the logits where `mask` is true."""
        llama = load_library()
        shape = (len(tokens),)
        self._batch.n_tokens = len(tokens)
        np.ctypeslib.as_array(self._batch.token, shape)[:] = tokens
        np.ctypeslib.as_array(self._batch.pos, shape)[:] = start + np.arange(len(tokens))
        np.ctypeslib.as_array(self._batch.logits, shape)[:] = mask
        with _capture_log(llama) as log:
            if llama.llama_decode(self._handle, self._batch):
                raise CalibrantError(f"llama.cpp could not run the model ({_find_error(log)}); lower the window")


def _pad_mask(mask: Array) -> Array:
    """Return the mask with its first false entries set, so that `MIN_STEP_TOKENS` are true, or all if it is shorter.

    A mask with no true entry is left as it is.
    """
    if not mask.any():
        return mask
    return np.asarray(mask | (np.cumsum(~mask) <= MIN_STEP_TOKENS - mask.sum()))
