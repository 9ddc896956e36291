"""The published protocols that join all the texts into one before it is cut up (docs/methods.md#protocols)."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from calibrant._base.arrays import Array, encode_utf8, factorise
from calibrant._base.errors import CalibrantError
from calibrant._core.fields import SliceFields, SliceRequest
from calibrant._core.provenance import Provenance
from calibrant._core.totals import Origin
from calibrant._stats.intervals import kish_sample_size
from calibrant._text.row_tokenizer import RowTokenizer, token_offsets
from calibrant._text.windows import TokenizedShard, Window

_MIN_DOCUMENTS = 20  # for intervals to be clustered by document, rather than by window
_SEPARATORS = {"joined": "\n\n", "llama.cpp": "\n"}
_BY_WINDOW_NOTE = (
    f"The text is not made of {_MIN_DOCUMENTS} or more documents, so its windows stand for them or, where there are "
    "60 or more, runs of neighbouring windows do."
)


@dataclass(frozen=True, eq=False)
class JoinedText:
    """The tokens of the joined texts, and the windows over them. It makes shards without the network."""

    text: str
    ids: Array
    cuts: Array  # where each token's piece of the text starts, and then the text's end
    spans: Array  # a row for each window, of indices in `ids`: its beginning, its first target and its end
    start: int | None  # which takes the place of each window's first token
    text_starts: Array  # the character at which each text starts
    documents: Array | None  # of each text, or None if there are too few, so that each window stands for one
    origin: Origin
    fields: Mapping[str, Array]  # of each text
    slice_request: SliceRequest

    @classmethod
    def of(
        cls,
        tokenizer: RowTokenizer,
        texts: Sequence[str],
        documents: Array,
        *,
        protocol: str,
        window: int,
        stride: int,
        slices: SliceFields,
    ) -> Self:
        """Join and tokenise the texts, and place the protocol's windows over them."""
        separator = _SEPARATORS[protocol]
        joined = separator.join(texts)
        (tokens,) = tokenizer.encode([joined])
        ids = np.array(tokens.ids, np.int64)
        cuts = token_offsets(joined, tokens)
        if tokenizer.start is not None:
            ids = np.insert(ids, 0, tokenizer.start)
            cuts = np.insert(cuts, 0, 0)
        spans = (
            _llama_cpp_spans(len(ids), window) if protocol == "llama.cpp" else _strided_spans(len(ids), window, stride)
        )
        if not len(spans):
            raise CalibrantError(
                f"the text has {len(ids):,} token(s), too few for a window of {window:,} under the {protocol} "
                "protocol; give more text, or a smaller --window"
            )

        # Blank texts go with the text before them.
        not_blank = np.array([bool(text.strip()) for text in texts])
        sizes = np.array([len(text) + len(separator) for text in texts])
        documents = documents[not_blank]
        by_document = tokens.ends is not None and _has_enough_documents(documents, sizes[not_blank])
        source = Provenance("language model", left_out=_count_unscored(spans, len(ids)))
        origin = tokenizer.origin().merge(Origin(() if by_document else (_BY_WINDOW_NOTE,), source=source))
        settings = {
            "text_checksum": hashlib.sha256(encode_utf8(joined)).hexdigest()[:16],
            "clusters": "documents" if by_document else "windows",
        }
        return cls(
            text=joined,
            ids=ids,
            cuts=cuts,
            spans=spans,
            start=tokenizer.start,
            text_starts=(np.cumsum(sizes) - sizes)[not_blank],
            documents=documents if by_document else None,
            origin=replace(origin, settings=settings),
            fields={name: column[not_blank] for name, column in slices.fields.items()} if not_blank.any() else {},
            slice_request=slices.slice_request,
        )

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def window(self) -> int:
        """The number of tokens in the first window."""
        return int(self.spans[0, 2] - self.spans[0, 0])

    @cached_property
    def _first_rows(self) -> Array:
        """The number of tokens that are scored before each window, and then the total."""
        return np.append(0, np.cumsum(self.spans[:, 2] - self.spans[:, 1]))

    def first(self, count: int | None) -> Self:
        """Return the text with only its first `count` windows, for a reference that has no more.

        If those reach too few documents, each window counts as one.
        """
        if count is None or count >= len(self):
            return self
        source = Provenance("language model", left_out={"windows past the reference's last": len(self) - count})
        note = f"The reference has only the first {count:,} of the text's {len(self):,} windows, so only those count."
        kept = replace(self, spans=self.spans[:count], origin=self.origin.merge(Origin((note,), source=source)))
        texts_reached = np.searchsorted(self.text_starts, self.cuts[self.spans[count - 1, 2]])
        if self.documents is None or len(factorise(self.documents[:texts_reached])[0]) >= _MIN_DOCUMENTS:
            return kept
        return replace(kept, origin=kept.origin.merge(Origin((_BY_WINDOW_NOTE,)))).cluster_by_window()

    def cluster_by_window(self) -> Self:
        """Return the text with each window counted as a document."""
        origin = replace(self.origin, settings=self.origin.settings | {"clusters": "windows"})
        return replace(self, documents=None, origin=origin)

    def take(self, chosen: Array, origin: Origin) -> TokenizedShard:
        """Return a shard of some of the windows, by their numbers, with the origin that it is to carry."""
        windows = []
        first = 0
        for begin, target, end in self.spans[chosen].tolist():
            tokens = self.ids[begin:end].copy()
            if self.start is not None:
                tokens[0] = self.start
            windows.append(Window(tokens, np.arange(target, end) - 1 - begin, self.ids[target:end], first))
            first += end - target
        scored = np.concatenate([np.arange(target, end) for _, target, end in self.spans[chosen]])
        begins, ends = self.cuts[scored], self.cuts[scored + 1]
        pieces = np.array([self.text[a:b] for a, b in zip(begins.tolist(), ends.tolist(), strict=True)], object)
        # A token belongs to the text that it ends in.
        text_of_token = np.maximum(np.searchsorted(self.text_starts, ends - 1, "right") - 1, 0)
        if self.documents is None:
            names = np.array([f"window {number + 1}" for number in chosen], object)
            documents = np.repeat(names, [len(window.targets) for window in windows])
        else:
            documents = self.documents[text_of_token]
        return TokenizedShard(
            windows=windows,
            text=pieces,
            nbytes=np.fromiter(map(len, map(encode_utf8, pieces)), np.float64, len(pieces)),
            documents=documents,
            digests={},
            origin=origin,
            numbers=np.concatenate([np.arange(*self._first_rows[number : number + 2]) for number in chosen]),
            fields={name: column[text_of_token] for name, column in self.fields.items()},
            slice_request=self.slice_request,
        )


def _has_enough_documents(documents: Array, sizes: Array) -> bool:
    """Return whether there are `_MIN_DOCUMENTS` documents, and by their sizes effectively at least half as many.

    One long document beside many scraps fails the second test.
    """
    if not len(documents):
        return False
    distinct, codes = factorise(documents)
    return len(distinct) >= _MIN_DOCUMENTS and kish_sample_size(np.bincount(codes, sizes)) >= _MIN_DOCUMENTS / 2


def _count_unscored(spans: Array, tokens: int) -> dict[str, int]:
    """Return the number of tokens that these windows leave unscored, for each reason that applies."""
    scored = int((spans[:, 2] - spans[:, 1]).sum())
    covered = int(spans[-1, 2])
    counts = {"tokens that are only context": covered - scored, "tokens after the last window": tokens - covered}
    return {reason: count for reason, count in counts.items() if count}


def _strided_spans(length: int, window: int, stride: int) -> Array:
    """Return (begin, first target, end) for windows that are `stride` apart over `length` tokens.

    Each scores what the one before did not reach, but never its own first token.
    """
    begins = np.arange(0, max(length - window, 0) + stride, stride)
    ends = np.minimum(begins + window, length)
    targets = np.maximum(np.append(0, ends[:-1]), begins + 1)
    return np.stack([begins, targets, ends], 1).compress(targets < ends, axis=0)


def _llama_cpp_spans(length: int, window: int) -> Array:
    """Return (begin, first target, end) for whole windows that do not overlap, each scored from after its middle."""
    begins = np.arange(length // window) * window
    return np.stack([begins, begins + window // 2 + 1, begins + window], 1)
