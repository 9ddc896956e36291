"""The published protocols, which run all the texts together as one stream (docs/methods.md#protocols)."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from calibrant._base.arrays import Array, encode, factorise
from calibrant._base.errors import CalibrantError
from calibrant._core.fields import SliceFields, SliceRequest
from calibrant._core.provenance import Provenance
from calibrant._core.totals import Origin
from calibrant._stats.intervals import effective_number
from calibrant._text.passages import RowTokenizer, cuts_of
from calibrant._text.windows import TokenizedShard, Window

ENOUGH_DOCUMENTS = 20
_SEPARATORS = {"joined": "\n\n", "llama.cpp": "\n"}
_BY_WINDOW = (
    f"The text is not made of {ENOUGH_DOCUMENTS} or more documents, so each window counts as one. Neighbouring windows "
    "share a subject, which can make the intervals too narrow."
)


@dataclass(frozen=True, eq=False)
class JoinedText:
    """The tokens of the joined texts, and the windows over them. It makes scripts without the model."""

    text: str
    ids: Array
    cuts: Array  # where each token's piece of the text starts, and then the text's end
    spans: Array  # for each window: where it begins, its first target, and where it ends
    start: int | None  # which takes the place of each window's first token
    starts: Array  # of each text
    documents: Array | None  # of each text, or None if there are too few, so that each window stands for one
    origin: Origin
    fields: Mapping[str, Array]  # of each text
    slice_request: SliceRequest

    @classmethod
    def of(
        cls,
        marker: RowTokenizer,
        texts: Sequence[str],
        labels: Array,
        protocol: str,
        window: int,
        stride: int,
        slice_fields: SliceFields,
    ) -> Self:
        separator = _SEPARATORS[protocol]
        text, sizes = separator.join(texts), np.array([len(item) + len(separator) for item in texts])
        (tokens,) = marker.encode([text])
        ids, cuts = np.array(tokens.ids, np.int64), cuts_of(text, tokens)
        if marker.start is not None:
            ids, cuts = np.insert(ids, 0, marker.start), np.insert(cuts, 0, 0)
        spans = _halves(len(ids), window) if protocol == "llama.cpp" else _strided(len(ids), window, stride)
        if not len(spans):
            raise CalibrantError(
                f"the text has {len(ids):,} token(s), too few for a window of {window:,} under the {protocol} "
                "protocol; give more text, or a smaller --window"
            )
        # Blank texts go with the text before them.
        filled = np.array([bool(item.strip()) for item in texts])
        starts, labels = (np.cumsum(sizes) - sizes)[filled], labels[filled]
        enough = filled.any() and len(factorise(labels)[0]) >= ENOUGH_DOCUMENTS
        enough = enough and tokens.ends is not None and _are_even(sizes[filled], labels)
        scored, reach = int((spans[:, 2] - spans[:, 1]).sum()), int(spans[-1, 2])
        left_out = {"tokens that are only context": reach - scored, "tokens after the last window": len(ids) - reach}
        source = Provenance("language model", left_out={what: count for what, count in left_out.items() if count})
        settings = {"text_checksum": hashlib.sha256(encode(text)).hexdigest()[:16]}
        settings["clusters"] = "documents" if enough else "windows"
        origin = replace(
            marker.origin().merge(Origin(() if enough else (_BY_WINDOW,), source=source)), settings=settings
        )
        fields = {name: column[filled] for name, column in slice_fields.fields.items() if filled.any()}
        return cls(
            text,
            ids,
            cuts,
            spans,
            marker.start,
            starts,
            labels if enough else None,
            origin,
            fields,
            slice_fields.slice_request,
        )

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def window(self) -> int:
        return int(self.spans[0, 2] - self.spans[0, 0])

    @cached_property
    def _firsts(self) -> Array:
        return np.append(0, np.cumsum(self.spans[:, 2] - self.spans[:, 1]))

    def first(self, count: int | None) -> Self:
        """Without the windows after so many, where a reference stops."""
        if count is None or count >= len(self):
            return self
        source = Provenance("language model", left_out={"windows past the reference's last": len(self) - count})
        note = f"The reference has only the first {count:,} of the text's {len(self):,} windows, so only those count."
        stream = replace(self, spans=self.spans[:count], origin=self.origin.merge(Origin((note,), source=source)))
        reached = np.searchsorted(self.starts, self.cuts[self.spans[count - 1, 2]])
        if self.documents is None or len(factorise(self.documents[:reached])[0]) >= ENOUGH_DOCUMENTS:
            return stream
        return replace(stream, origin=stream.origin.merge(Origin((_BY_WINDOW,)))).by_window()

    def by_window(self) -> Self:
        """With each window as a document."""
        origin = replace(self.origin, settings=self.origin.settings | {"clusters": "windows"})
        return replace(self, documents=None, origin=origin)

    def take(self, chosen: Array, origin: Origin) -> TokenizedShard:
        """Return a shard of some of the windows, by their numbers, with the origin that it is to carry."""
        windows, first = [], 0
        for begin, target, end in self.spans[chosen].tolist():
            tokens = self.ids[begin:end].copy()
            if self.start is not None:
                tokens[0] = self.start
            windows.append(Window(tokens, np.arange(target, end) - 1 - begin, self.ids[target:end], first))
            first += end - target
        places = np.concatenate([np.arange(target, end) for _, target, end in self.spans[chosen]])
        begins, ends = self.cuts[places], self.cuts[places + 1]
        pieces = np.array([self.text[a:b] for a, b in zip(begins.tolist(), ends.tolist(), strict=True)], object)
        nbytes = np.fromiter(map(len, map(encode, pieces)), np.float64, len(pieces))
        owners = np.maximum(np.searchsorted(self.starts, ends - 1, "right") - 1, 0)  # the text that a token ends in
        if self.documents is None:
            names = np.array([f"window {number + 1}" for number in chosen], object)
            documents = np.repeat(names, [len(item.targets) for item in windows])
        else:
            documents = self.documents[owners]
        numbers = np.concatenate(
            [self._firsts[at] + np.arange(len(item.targets)) for at, item in zip(chosen, windows, strict=True)]
        )
        fields = {name: column[owners] for name, column in self.fields.items()}
        return TokenizedShard(windows, pieces, nbytes, documents, {}, origin, numbers, fields, self.slice_request)


def _are_even(sizes: Array, labels: Array) -> bool:
    """One long document beside many scraps is not enough."""
    return effective_number(np.bincount(factorise(labels)[1], sizes)) >= ENOUGH_DOCUMENTS / 2


def _strided(length: int, window: int, stride: int) -> Array:
    """Each window scores what the one before did not reach, but never its own first token."""
    begins = np.arange(0, max(length - window, 0) + stride, stride)
    ends = np.minimum(begins + window, length)
    targets = np.maximum(np.append(0, ends[:-1]), begins + 1)
    return np.stack([begins, targets, ends], 1).compress(targets < ends, axis=0)


def _halves(length: int, window: int) -> Array:
    """Whole windows only, each scored from the token after its middle."""
    begins = np.arange(length // window) * window
    return np.stack([begins, begins + window // 2 + 1, begins + window], 1)
