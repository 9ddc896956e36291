"""The file that `llama-perplexity --kl-divergence-base` writes, as a reference (docs/formats.md#references)."""

import hashlib
import os
from collections.abc import Iterator

import numpy as np

from calibrant._base import storage
from calibrant._base.arrays import Array
from calibrant._base.errors import CalibrantError
from calibrant._base.options import ModelOptions
from calibrant._core.reference import ReferenceDistribution, ReferenceId
from calibrant._text.fingerprints import InputFingerprint
from calibrant._text.reference import Reference
from calibrant._text.windows import TokenizedShard, Window

_MAGIC = b"_logits_"
_HEADER = len(_MAGIC) + 12
_CLIPPED_AT = 16.0  # nats under the likeliest token


def open_reference(path: str, name: str) -> Reference | None:
    """Open the file as a reference, or return None if llama-perplexity did not write it."""
    with storage.opening(path), open(path, "rb") as stream:
        is_base_file = stream.read(len(_MAGIC)) == _MAGIC
    return LlamaCppReference(path, name) if is_base_file else None


class LlamaCppReference(Reference):
    """A base file, which is always of the llama.cpp protocol and records its window."""

    def __init__(self, path: str, name: str) -> None:
        self._path = path
        with storage.opening(path), open(path, "rb") as stream:
            stream.seek(len(_MAGIC))
            self.window, self._width, windows = np.frombuffer(stream.read(12), "<i4").tolist()
            self.windows = windows
            self._each = self.window - 1 - self.window // 2  # the scored positions of a window
            self._start, self._step = _HEADER + 4 * self.window * windows, 8 + 2 * (self._width + self._width % 2)
            size, wanted = os.path.getsize(path), self._start + windows * self._each * self._step
            if min(self._each, self._width, windows) < 1 or size != wanted:
                raise CalibrantError(
                    f"it has {size:,} bytes where its header calls for {wanted:,}, so is cut off or damaged; "
                    "let llama-perplexity write it again, to its end"
                )
            self._tokens = np.frombuffer(stream.read(self._start - _HEADER), "<i4").reshape(windows, self.window)
            identity = hashlib.sha256(self._tokens.tobytes() + stream.read(8 * self._step)).hexdigest()[:16]
        self._id = ReferenceId(name, identity, clipped=True)
        self.model_options = ModelOptions(protocol="llama.cpp", window=self.window)

    @property
    def id(self) -> ReferenceId:
        return self._id

    def _contexts(self, start: int | None, windows: Array) -> Iterator[Array]:
        places = np.arange(self.window // 2 + 1, self.window)
        for number in windows:
            tokens = self._tokens[number].astype(np.int64)
            if start is not None:
                tokens[0] = start
            yield Window(tokens, places - 1, tokens[places], 0).contexts()

    def fingerprint(self, start: int | None) -> InputFingerprint:
        contexts = self._contexts(start, np.arange(len(self._tokens)))
        return InputFingerprint.of(self.id.name, self.model_options.settings("input"), contexts)

    def take(self, script: TokenizedShard) -> ReferenceDistribution:
        """A log-probability is scale * code + least. Where the row was clipped, the code 0 is only an upper limit."""
        rows = len(script.numbers)
        values, floor = np.empty((rows, self._width), np.float32), np.empty(rows)
        with storage.opening(self._path), open(self._path, "rb") as stream:
            for at, number in enumerate(script.numbers.tolist()):
                stream.seek(self._start + number * self._step)
                raw = stream.read(self._step)
                (scale, least), codes = np.frombuffer(raw, "<f4", 2), np.frombuffer(raw, "<u2", self._width, 8)
                if not (0 <= scale * 65535 <= _CLIPPED_AT + 1e-3 and -np.inf < least <= 0):
                    raise ValueError(f"position {number} has no distribution")
                values[at], floor[at] = scale * codes + least, least
                if scale * 65535 > _CLIPPED_AT - 1e-3:
                    values[at, codes == 0] = -np.inf
        return ReferenceDistribution(
            script.contexts(), np.full(rows, self._width), values.argmax(axis=1), values, floor=floor
        )
