"""Sampling a sketch of each row's distribution on a device (docs/methods.md#a-sketch)."""

import torch
from torch import Tensor

from calibrant._base.arrays import Array, as_array
from calibrant._core.reference import MAX_SKETCH_RATE, MIN_LOG_CHANCE, SKETCH_HEAD_SHARE, SKETCH_TAIL_POWER
from calibrant._logits.device.chunks import to_device

_CHUNK_LOGITS = 1 << 23


def sample_sketch(logits: Tensor, normalisers: Array, uniforms: Array, size: int) -> tuple[Array, Array]:
    """Return what `host.sample_sketch` does. Only the sampled ids and the rates come to the host."""
    n_rows = max(_CHUNK_LOGITS // logits.shape[-1], 1)
    tensors = logits.detach(), to_device(normalisers, logits.device), to_device(uniforms, logits.device)
    chunks = zip(*(tensor.split(n_rows) for tensor in tensors), strict=True)
    ids, rates = zip(*(_sample_chunk(*chunk, size=size) for chunk in chunks), strict=True)
    return as_array(torch.cat(ids).int()), as_array(torch.cat(rates).double())


def _sample_chunk(logits: Tensor, normalisers: Tensor, uniforms: Tensor, *, size: int) -> tuple[Tensor, Tensor]:
    """Return a systematic sample of each row, and its two rates."""
    anchors = normalisers[:, :1].to(torch.promote_types(logits.dtype, torch.float32))
    logprob = (logits - anchors).float() - normalisers[:, 1:].float()
    plain, flatter = (
        torch.where(logs > MIN_LOG_CHANCE, logs.exp(), 0.0) for logs in (logprob, SKETCH_TAIL_POWER * logprob)
    )
    a, b = _solve_rates(plain, size * SKETCH_HEAD_SHARE), _solve_rates(flatter, size * (1 - SKETCH_HEAD_SHARE))
    cumulative = (a * plain + b * flatter).clamp_max(1).cumsum(1, dtype=torch.float64) + uniforms[:, None]
    whole_numbers = torch.arange(1, size + 2, dtype=torch.float64, device=logits.device).repeat(len(logits), 1)
    ids = torch.searchsorted(cumulative, whole_numbers)
    return torch.where(ids < logits.shape[-1], ids, -1), torch.cat((a, b), 1)


def _solve_rates(values: Tensor, size: float) -> Tensor:
    """Return the rate for each row at which min(1, rate * value) adds up to `size`.

    If the k largest values are capped, the rate is (size - k) over the sum of the others. The sum of min(1, rate *
    value) is at most `size` at each such rate, so the true one is the largest of them.
    """
    largest, ids = values.topk(min(int(size) + 1, values.shape[1]))
    rest = values.scatter(1, ids, 0.0).sum(1, keepdim=True, dtype=torch.float64)
    uncapped_sums = largest.flip(1).cumsum(1, dtype=torch.float64).flip(1) + rest
    remaining = size - torch.arange(largest.shape[1], device=values.device)
    rates = torch.where(remaining > 0, remaining / uncapped_sums, 0.0)
    return rates.amax(1, keepdim=True).clamp_max(MAX_SKETCH_RATE).float()
