"""What the GGUF back end needs of llama.cpp's C interface. The binding's own classes would copy every logit."""

import ctypes
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, first_line, import_optional, quote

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
            if "unknown" in cause or "unsupported" in cause:
                raise CalibrantError(f"{failure} ({cause}); give a language model, or upgrade llama-cpp-python")
            raise CalibrantError(f"{failure}, which is cut off or damaged ({cause}); download or convert it again")
        weakref.finalize(self, _free, llama.llama_model_free, self.handle)
        self.vocabulary_handle = llama.llama_model_get_vocab(self.handle)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self.vocabulary_handle)

    def get_metadata(self, key: str) -> str | None:
        value = _read_string(partial(load_library().llama_model_meta_val_str, self.handle, key.encode()))
        return None if value is None else value.decode(errors="replace")

    def describe(self) -> str:
        """Return the architecture, the size and the type of the weights, as in "llama 7B Q8_0"."""
        return (_read_string(partial(load_library().llama_model_desc, self.handle)) or b"").decode()

    def tokenize(self, text: bytes, *, controls: bool) -> list[int]:
        """Return the text's ids, with no special token added. With `controls`, those that it spells out are read."""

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


class LlamaContext:
    """llama.cpp's working memory for one sequence of up to `window` tokens."""

    def __init__(self, model: LlamaModel, window: int, *, threads: int, on_gpu: bool) -> None:
        llama = load_library()
        self.window = window
        self._vocabulary_size = model.vocabulary_size
        params = llama.llama_context_default_params()
        params.n_ctx = window
        params.n_batch = params.n_ubatch = STEP_TOKENS
        params.n_threads = params.n_threads_batch = threads
        params.op_offload = on_gpu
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

    def logits(self, tokens: Array, mask: Array) -> Iterator[Array]:
        """Yield a new sequence's logits where `mask` is true, in llama.cpp's own buffer, which each step overwrites."""
        llama = load_library()
        llama.llama_memory_clear(llama.llama_get_memory(self._handle), False)  # Forget the last sequence.
        for start in range(0, len(tokens), STEP_TOKENS):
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
