"""What the GGUF back end needs of llama.cpp's C interface. The binding's own classes would copy every logit."""

import ctypes
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError, first_line, quote, require

STEP = 512  # tokens that are run at a time, as in llama.cpp's own programs
# For fewer rows llama.cpp turns from BLAS to kernels that round more, so a short reply would get twice the KL.
LEAST_ROWS = 32


@cache
def library() -> Any:
    try:
        llama = require("llama_cpp", "gguf")
    except (OSError, RuntimeError, AttributeError) as error:
        raise CalibrantError(
            f"llama-cpp-python cannot use its library ({first_line(error)}); install it again, or point "
            "LLAMA_CPP_LIB_PATH at a build of llama.cpp that fits it"
        ) from error
    with logged(llama):
        llama.llama_backend_init()
    return llama


@contextmanager
def logged(llama: Any) -> Iterator[list[bytes]]:
    """llama.cpp's messages go to a list, in place of standard error."""
    from llama_cpp._logger import llama_log_callback

    lines: list[bytes] = []
    callback = llama.llama_log_callback(lambda _level, text, _data: lines.append(text))
    llama.llama_log_set(callback, None)
    try:
        yield lines
    finally:
        llama.llama_log_set(llama_log_callback, None)


def _complaint(lines: list[bytes]) -> str:
    said = [line.decode(errors="replace").strip() for line in lines if re.search(rb"error|fail|invalid", line)]
    return re.sub(r"^(\w+: |error loading model: )+", "", said[0])[:300] if said else "no reason given"


def _free(function: Callable[[int], None], handle: int, *_kept: object) -> None:
    with logged(library()):
        function(handle)


def version() -> str:
    """The library that runs need not be the one that the binding came with, so it is asked itself."""
    llama, found = library(), []
    for name in ("ggml_version", "ggml_commit"):
        if function := getattr(llama.llama_cpp._lib, name, None):  # noqa: SLF001 (the binding does not wrap these)
            function.restype = ctypes.c_char_p
            found.append(function().decode())
    return f"llama.cpp (ggml {', '.join(found) or 'unknown'}) through llama-cpp-python {llama.__version__}"


def text_from(function: Callable[[Any, int], int]) -> bytes | None:
    """What a function writes to a buffer, given its size. It returns the size that it needs, or -1 for nothing."""
    size = function(ctypes.create_string_buffer(1), 1)
    if size < 0:
        return None
    function(buffer := ctypes.create_string_buffer(size + 1), size + 1)
    return buffer.raw[:size]


class LlamaModel:
    """A file's vocabulary and metadata, with its weights unless `gpu_layers` is None."""

    def __init__(self, path: str, gpu_layers: int | None) -> None:
        llama = library()
        options = llama.llama_model_default_params()
        options.vocab_only, options.n_gpu_layers = gpu_layers is None, gpu_layers or 0
        with logged(llama) as lines:
            self.handle = llama.llama_model_load_from_file(os.fsencode(path), options)
        if not self.handle:
            why = _complaint(lines)
            newer = "unknown" in why or "unsupported" in why
            advice = "give a language model, or upgrade llama-cpp-python" if newer else "download or convert it again"
            raise CalibrantError(
                f"llama.cpp cannot load {quote(path, 200)}{'' if newer else ', which is cut off or damaged'} ({why}); "
                + advice
            )
        weakref.finalize(self, _free, llama.llama_model_free, self.handle)
        self.vocabulary = llama.llama_model_get_vocab(self.handle)
        self.size: int = llama.llama_vocab_n_tokens(self.vocabulary)

    def metadata(self, key: str) -> str | None:
        found = text_from(lambda *out: library().llama_model_meta_val_str(self.handle, key.encode(), *out))
        return None if found is None else found.decode(errors="replace")

    def description(self) -> str:
        return (text_from(lambda *out: library().llama_model_desc(self.handle, *out)) or b"").decode()

    def tokenize(self, text: bytes, *, controls: bool) -> list[int]:
        def into(room: int) -> tuple[int, Any]:
            ids = (ctypes.c_int32 * room)()
            return library().llama_tokenize(self.vocabulary, text, len(text), ids, room, False, controls), ids

        count, ids = into(len(text) + 8)
        if count < 0:
            count, ids = into(-count)
        return list(ids[:count])

    def piece(self, token: int) -> bytes:
        def write(size: int) -> tuple[int, bytes]:
            buffer = ctypes.create_string_buffer(size)
            return library().llama_token_to_piece(self.vocabulary, token, buffer, size, 0, True), buffer.raw

        size, raw = write(64)
        return raw[:size] if size >= 0 else write(-size)[1]


class Context:
    """The memory of one sequence of up to `window` tokens."""

    def __init__(self, model: LlamaModel, window: int, threads: int, *, on_gpu: bool) -> None:
        llama, self._size, self.window = library(), model.size, window
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = window, STEP, STEP
        options.n_threads = options.n_threads_batch = threads
        options.op_offload = on_gpu
        with logged(llama) as lines:
            self._handle = llama.llama_init_from_model(model.handle, options)
        if not self._handle:
            raise CalibrantError(
                f"llama.cpp cannot make room for {window:,} tokens ({_complaint(lines)}); "
                "lower the window, or the layers on the GPU"
            )
        self._batch = llama.llama_batch_init(STEP, 0, 1)
        weakref.finalize(self, _free, llama.llama_batch_free, self._batch)
        weakref.finalize(self, _free, llama.llama_free, self._handle, model)  # which must outlive it
        for at in range(STEP):
            self._batch.n_seq_id[at], self._batch.seq_id[at][0] = 1, 0

    def logits(self, tokens: Array, wanted: Array) -> Iterator[Array]:
        """Those of the wanted positions of a new sequence, in llama.cpp's own buffer, which each step overwrites."""
        llama, batch = library(), self._batch
        llama.llama_memory_clear(llama.llama_get_memory(self._handle), False)
        for at in range(0, len(tokens), STEP):
            ids, own = tokens[at : at + STEP], wanted[at : at + STEP]
            asked = own | (own.any() & (np.cumsum(~own) <= LEAST_ROWS - own.sum()))
            batch.n_tokens = len(ids)
            for column, values in ((batch.token, ids), (batch.pos, at + np.arange(len(ids))), (batch.logits, asked)):
                np.ctypeslib.as_array(column, (len(ids),))[:] = values
            with logged(llama) as lines:
                if llama.llama_decode(self._handle, batch):
                    raise CalibrantError(f"llama.cpp could not run the model ({_complaint(lines)}); lower the window")
            if asked.any():
                logits = np.ctypeslib.as_array(llama.llama_get_logits(self._handle), (int(asked.sum()), self._size))
                yield logits if own.sum() == len(logits) else logits[own[asked]]
