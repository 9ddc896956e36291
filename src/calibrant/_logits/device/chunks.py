"""Turning rows of logits on a device into surprisals, a chunk of rows at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calibrant._base.arrays import Array
from calibrant._logits.device.slots import exp_into

CHUNK_LOGITS = {"cpu": 1 << 19}  # On a CPU, a chunk of this size stays in cache.
MAX_HEAD_OUTCOMES = 10  # No more outcomes than this can have q >= 0.1, which is the head of the lattice.
_DEVICE_CHUNK_LOGITS = 1 << 24
_SEARCHED_LOGITS = 1 << 22  # The top outcomes are sought in about this many logits at once, and at least in a chunk.


def to_device(values: Array, device: torch.device) -> Tensor:
    """Copy an array to a device without waiting for it."""
    return torch.from_numpy(np.array(values)).to(device, non_blocking=device.type == "cuda")


def _find_top_ids(logits: Tensor, count: int) -> Tensor:
    """Return the ids of each row's `count` highest logits, highest first.

    A wide row is cut into groups. Those logits lie in the groups with the highest maxima, so only these are searched.
    """
    width = logits.shape[1]
    group_size = 1 << max(round(math.log2(width / count) / 2), 4)
    if width < 4 * count * group_size:
        return logits.topk(min(count, width)).indices
    grouped_width = width // group_size * group_size
    groups = logits[:, :grouped_width].unflatten(1, (-1, group_size)).amax(2).topk(count, sorted=False).indices
    ids = torch.add(torch.arange(group_size, device=logits.device), groups[..., None], alpha=group_size).flatten(1)
    leftover_ids = torch.arange(grouped_width, width, device=logits.device).expand(len(logits), -1)
    ids = torch.cat((ids, leftover_ids), 1)
    return ids.gather(1, logits.gather(1, ids).topk(count).indices)


class Chunk(NamedTuple):
    """Some rows' logits and surprisals. The next chunk overwrites `surprisal` and `scratch`."""

    rows: slice  # of the rows that `Chunks` was given
    logits: Tensor
    top_ids: Tensor  # each row's likeliest outcomes, the top one first
    top: Tensor  # each row's highest logit
    others: Tensor  # the sum of exp(logit - top) without the top outcome, which keeps that one's tiny surprisal exact
    surprisal: Tensor
    scratch: Tensor  # shaped like `surprisal`, for the caller to use


class Chunks:
    """The chunks of some rows of logits, each with its rows' `n_top` likeliest outcomes.

    A row that has no softmax gets a `top` or an `others` that is not finite.
    """

    def __init__(self, logits: Tensor, rows: Array, n_top: int, chunk_rows: int | None = None) -> None:
        self._logits = logits.detach()[None] if logits.ndim == 1 else logits.detach()
        self._rows = rows
        self._n_top = n_top
        self.device = logits.device
        self.width = logits.shape[-1]
        self.dtype = torch.promote_types(logits.dtype, torch.float32)
        if chunk_rows:
            self.chunk_rows = self._searched_rows = chunk_rows
        else:
            chunk_logits = CHUNK_LOGITS.get(self.device.type, _DEVICE_CHUNK_LOGITS)
            self.chunk_rows = min(max(chunk_logits // self.width, 1), len(rows))
            self._searched_rows = self.chunk_rows * max(_SEARCHED_LOGITS // (self.chunk_rows * self.width), 1)

    def _take_rows(self, rows: Array) -> Tensor:
        """Return these rows: a view if they are consecutive, and otherwise a copy."""
        shape = tuple(self._logits.shape[:-1])
        *outer, first = map(int, np.unravel_index(rows[0], shape))
        view = self._logits[tuple(outer)][first : first + len(rows)]
        if len(view) == len(rows) and (np.diff(rows) == 1).all():
            return view
        return self._logits[tuple(to_device(np.array(np.unravel_index(rows, shape)), self.device))]

    def __iter__(self) -> Iterator[Chunk]:
        buffers = self._logits.new_empty((2, self.chunk_rows, self.width), dtype=self.dtype)
        for batch_start in range(0, len(self._rows), self._searched_rows):
            batch = self._take_rows(self._rows[batch_start : batch_start + self._searched_rows])
            batch_top_ids = _find_top_ids(batch, self._n_top)
            batch_tops = batch.gather(1, batch_top_ids[:, :1]).to(self.dtype)
            pieces = [tensor.split(self.chunk_rows) for tensor in (batch, batch_top_ids, batch_tops)]
            start = batch_start
            for logits, top_ids, top in zip(*pieces, strict=True):
                below_top, scratch = buffers[:, : len(logits)]
                torch.sub(top, logits if logits.dtype == self.dtype else below_top.copy_(logits), out=below_top)
                others = exp_into(below_top, scratch, -1).scatter_(1, top_ids[:, :1], 0.0).sum(1, keepdim=True)
                yield Chunk(
                    rows=slice(start, start + len(logits)),
                    logits=logits,
                    top_ids=top_ids,
                    top=top,
                    others=others,
                    surprisal=below_top.add_(others.log1p()),
                    scratch=scratch,
                )
                start += len(logits)
