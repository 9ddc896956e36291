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
_HEADER_BYTES = len(_MAGIC) + 12
_MAX_CODE = 65535
_CLIPPED_AT = 16.0  # nats under the likeliest token
_DEEPEST_CLIP = 64.0  # Forks of llama.cpp clip further down, as ik_llama.cpp does at 24.


def open_reference(path: str, name: str) -> Reference | None:
    """Open the file as a reference, or return None if llama-perplexity did not write it."""
    with storage.report_read_errors(path), open(path, "rb") as stream:
        is_base_file = stream.read(len(_MAGIC)) == _MAGIC
    return LlamaCppReference(path, name) if is_base_file else None


class LlamaCppReference(Reference):
    """A base file, which is always of the llama.cpp protocol and records its window.

    Its header has the window, the size of the vocabulary and the number of windows, as int32. Every window's tokens
    follow, and then a row for each scored position: a scale and a minimum as float32, and a uint16 code for each token
    of the vocabulary, padded to an even number.
    """

    def __init__(self, path: str, name: str) -> None:
        self._path = path
        with storage.report_read_errors(path), open(path, "rb") as stream:
            stream.seek(len(_MAGIC))
            self.window, self._vocabulary_size, n_windows = np.frombuffer(stream.read(12), "<i4").tolist()
            rows_per_window = self.window - 1 - self.window // 2
            token_bytes = 4 * self.window * n_windows
            self._rows_start = _HEADER_BYTES + token_bytes
            self._row_bytes = 8 + 2 * (self._vocabulary_size + self._vocabulary_size % 2)
            size = os.path.getsize(path)
            expected_size = self._rows_start + n_windows * rows_per_window * self._row_bytes
            if min(rows_per_window, self._vocabulary_size, n_windows) < 1 or size != expected_size:
                raise CalibrantError(
                    f"it has {size:,} bytes where its header calls for {expected_size:,}, so is cut off or damaged; "
                    "let llama-perplexity write it again, to its end"
                )
            self._tokens = np.frombuffer(stream.read(token_bytes), "<i4").reshape(n_windows, self.window)
            first_rows = stream.read(8 * self._row_bytes)
        identity = hashlib.sha256(self._tokens.tobytes() + first_rows).hexdigest()[:16]
        self._id = ReferenceId(name, identity, clipped=True)
        self.windows = n_windows
        self.model_options = ModelOptions(protocol="llama.cpp", window=self.window)

    @property
    def id(self) -> ReferenceId:
        return self._id

    def fingerprint(self, start: int | None) -> InputFingerprint:
        return InputFingerprint.of(self.id.name, self.model_options.settings("input"), self._hash_contexts(start))

    def _hash_contexts(self, start_token: int | None) -> Iterator[Array]:
        """Yield, for each window, a checksum of each scored token with its context. Only its second half is scored.

        A start token replaces the window's first token.
        """
        scored = np.arange(self.window // 2 + 1, self.window)
        for stored_tokens in self._tokens:
            tokens = stored_tokens.astype(np.int64)
            if start_token is not None:
                tokens[0] = start_token
            yield Window(tokens, scored - 1, tokens[scored], 0).contexts()

    def take(self, shard: TokenizedShard) -> ReferenceDistribution:
        """Return the distributions at the shard's positions.

        A log-probability is scale * code + minimum. In a row that was clipped, the code 0 is only an upper limit: such
        entries become -inf, and the row's `floor` holds the limit.
        """
        n_rows = len(shard.numbers)
        logprobs = np.empty((n_rows, self._vocabulary_size), np.float32)
        floor = np.empty(n_rows)
        with storage.report_read_errors(self._path), open(self._path, "rb") as stream:
            for row, number in enumerate(shard.numbers.tolist()):
                stream.seek(self._rows_start + number * self._row_bytes)
                raw = stream.read(self._row_bytes)
                scale, minimum = np.frombuffer(raw, "<f4", count=2)
                codes = np.frombuffer(raw, "<u2", count=self._vocabulary_size, offset=8)
                span = scale * _MAX_CODE
                if not (0 <= span <= _DEEPEST_CLIP and -np.inf < minimum <= 0):
                    raise ValueError(f"position {number} has no distribution")
                logprobs[row] = scale * codes + minimum
                floor[row] = minimum
                if span > _CLIPPED_AT - 1e-3:
                    logprobs[row, codes == 0] = -np.inf
        widths = np.full(n_rows, self._vocabulary_size)
        return ReferenceDistribution(shard.contexts(), widths, logprobs.argmax(axis=1), logprobs, floor=floor)
