"""Rows of logits on a device, as surprisals, a chunk at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calibrant._base.arrays import Array
from calibrant._logits.device.slots import exp

CHUNK_LOGITS = {"cpu": 1 << 19}  # which stay in cache
HEAD = 10  # the most outcomes that can have q >= 0.1
_DEVICE_CHUNK_LOGITS = 1 << 24
_SEARCHED_LOGITS = 1 << 22  # at a time, or else a chunk


def on(device: torch.device, values: Array) -> Tensor:
    return torch.from_numpy(np.array(values)).to(device, non_blocking=True)


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """Their places, the top one first. They lie in the groups with the highest tops, which are few to search."""
    width = logits.shape[1]
    size = 1 << max(round(math.log2(width / count) / 2), 4)
    if width < 4 * count * size:
        return logits.topk(min(count, width)).indices
    whole = width // size * size
    groups = logits[:, :whole].unflatten(1, (-1, size)).amax(2).topk(count, sorted=False).indices
    places = torch.add(torch.arange(size, device=logits.device), groups[..., None], alpha=size).flatten(1)
    places = torch.cat((places, torch.arange(whole, width, device=logits.device).expand(len(logits), -1)), 1)
    return places.gather(1, logits.gather(1, places).topk(count).indices)


class Chunk(NamedTuple):
    """Its arrays are overwritten by the next one's."""

    rows: slice
    logits: Tensor
    head: Tensor  # the places of each row's likeliest outcomes, the top one first
    top: Tensor
    rest: Tensor  # the sum of exp(logit - top) over all but the likeliest, which keeps its tiny surprisal exact
    surprisal: Tensor
    spare: Tensor


class Chunks:
    """A bad row has a `top` or a `rest` that is not finite."""

    def __init__(self, logits: Tensor, rows: Array, head: int, step: int | None = None) -> None:
        self._logits, self._rows, self._head = (
            logits.detach()[None] if logits.ndim == 1 else logits.detach(),
            rows,
            head,
        )
        self.device, self.width, self.dtype = (
            logits.device,
            logits.shape[-1],
            torch.promote_types(logits.dtype, torch.float32),
        )
        self.step = step or min(
            max(CHUNK_LOGITS.get(self.device.type, _DEVICE_CHUNK_LOGITS) // self.width, 1), len(rows)
        )
        self._searched = self.step if step else self.step * max(_SEARCHED_LOGITS // (self.step * self.width), 1)

    def _taken(self, rows: Array) -> Tensor:
        """In place, if they are consecutive."""
        shape = tuple(self._logits.shape[:-1])
        *outer, first = map(int, np.unravel_index(rows[0], shape))
        view = self._logits[tuple(outer)][first : first + len(rows)]
        if len(view) == len(rows) and (np.diff(rows) == 1).all():
            return view
        return self._logits[tuple(on(self.device, np.array(np.unravel_index(rows, shape))))]

    def __iter__(self) -> Iterator[Chunk]:
        room = self._logits.new_empty((2, self.step, self.width), dtype=self.dtype)
        for start in range(0, len(self._rows), self._searched):
            taken = self._taken(self._rows[start : start + self._searched])
            heads = _likeliest(taken, self._head)
            tops = taken.gather(1, heads[:, :1]).to(self.dtype)
            for logits, head, top in zip(*(own.split(self.step) for own in (taken, heads, tops)), strict=True):
                gaps, spare = room[:, : len(logits)]
                torch.sub(top, logits if logits.dtype == self.dtype else gaps.copy_(logits), out=gaps)
                rest = exp(gaps, spare, -1).scatter_(1, head[:, :1], 0.0).sum(1, keepdim=True)
                yield Chunk(
                    slice(start, start := start + len(logits)), logits, head, top, rest, gaps.add_(rest.log1p()), spare
                )
